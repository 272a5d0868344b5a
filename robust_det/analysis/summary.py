"""Computes a run's figures from its records, with neither the model nor the data."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain

import numpy as np
from msgspec import UNSET
from msgspec.structs import asdict, replace

from robust_det.analysis.checks import self_checks
from robust_det.analysis.cutoff import CutOff
from robust_det.analysis.exports import Exports
from robust_det.analysis.gates import judge
from robust_det.analysis.job_kinds import summarise_corruptions, summarise_patch, summarise_search
from robust_det.analysis.score_file import cap_in_use, cap_note
from robust_det.analysis.tally import EFFORT, Tally, mean_of_draws, widened
from robust_det.core.instances import CONFIDENT
from robust_det.core.messages import counted
from robust_det.core.specs import LEVELS, format_eps, whole_levels
from robust_det.metrics.ap import average_precision, class_ap
from robust_det.metrics.coco import id_order
from robust_det.metrics.errors import error_costs
from robust_det.metrics.interval import NOTABLE_BIAS, interval
from robust_det.metrics.operating import Counts
from robust_det.metrics.selection import View, choose
from robust_det.runs.folder import RunFolder, json_digest
from robust_det.runs.notes import Note
from robust_det.runs.records import Location, Records
from robust_det.runs.results import CleanDetails, Failure, Figures, PatchFigures, Row, Summary
from robust_det.runs.schema import CLEAN, IDLE_DEFAULTS, Job, Settings

WORST_SHOWN = 4
_FEWEST_L2_LEVELS = 100  # squared; under this, an L2 budget moves next to nothing
Watcher = Callable[[str, Tally, Counts], None]


def summarise(
    folder: RunFolder,
    export: bool = True,
    threshold: float | None = None,
    watch: Watcher | None = None,
) -> Summary:
    """Compute all the figures of a run.

    Args:
        export: also write the COCO files, and drop the previews that are not needed.
        threshold: the operating point's score; by default the last launch's.
        watch: gets each row's key and images, of which the summary keeps nothing.
    """
    summary = _Summariser(folder, export, threshold, watch).summary()
    if summary.gates and summary.threshold != folder.manifest().threshold:
        summary.gates = summarise(folder, export=False).gates  # a verdict stays as it was given
    return summary


class _Summariser:
    def __init__(
        self, folder: RunFolder, export: bool, threshold: float | None, watch: Watcher | None
    ) -> None:
        self.manifest, truth = folder.manifest(), folder.truth()
        self.settings = self.manifest.settings
        self.threshold = self.manifest.threshold if threshold is None else threshold
        self.cutoff, self.watch = CutOff(self.settings.model_options), watch
        self.records = Records(folder, self.manifest).refresh()
        self.exports = Exports(folder, truth) if export else None
        self.images = truth.images
        self.order = id_order([image.id for image in truth.images])
        self.names = {category.label: category.name for category in truth.categories}
        # Every attack is scored on the same resamples, so that differences can be judged too.
        self.resampled: dict[str, np.ndarray] = {}
        locations = self.records.places(CLEAN)
        if len(locations) < len(self.order):
            cause = "".join(f" ({each})" for each in self.records.rejected[:1])
            raise ValueError(
                f"{folder.path} has {len(locations)} of {counted(len(self.order), 'images')} so far"
                f"{cause}; run its evaluate command again to finish"
            )
        truths = [truth.objects(index) for index in self.order]
        self.clean_locations = self._ordered(locations)
        self.clean = self._tally(CLEAN, self.clean_locations, truths)
        self.clean_metrics = self.clean.metrics()

    def summary(self) -> Summary:
        clean = asdict(self._figures(CLEAN, self.clean))
        jobs = [job for job in self.manifest.attacks if not job.member]
        finished = [job for job in jobs if all(map(self._is_finished, self._members(job) or [job]))]
        entries = [self._suite(job) if job.suite else self._single(job)[0] for job in finished]
        unfinished = [job.key for job in jobs if job not in finished]
        asked = unfinished if self.manifest.asked is None else self.manifest.asked
        dropped = [key for key in unfinished if key not in asked]
        launches = self.manifest.launches
        located = float(np.mean(self.clean.located)) if self.clean.located else None
        summary = Summary(
            format=self.manifest.format,
            images=len(self.order),
            boxes=self.manifest.data.boxes,
            clean=self.clean_metrics,
            clean_details=CleanDetails(
                **clean,
                repeatable=self.clean.repeatable,
                located=located,
                truth_sha256=self._truth_digest(),
            ),
            attacks=[entry for entry in entries if entry.kind != "corruption"],
            unfinished=[key for key in unfinished if key in asked],
            settings=self._effective_settings(),
            data=self.manifest.data,
            notes=list(filter(None, self._notes(dropped))),
            commands=list(dict.fromkeys(each.command for each in launches if each.command)),
            checks=[],
            threshold=self.threshold,
            adaptation=self.manifest.adaptation,
            **{name: value for name, value in asdict(launches[-1]).items() if name != "command"},
        )
        if summary.is_black_box:
            for row in summary.attacks:
                # A suite also queries the model with each member's result, to choose among them.
                row.queries += len(row.members or ()) * summary.images
        if rows := [entry for entry in entries if entry.kind == "corruption"]:
            before = summary.clean["AP"], summary.clean_details.per_class
            summary.corruptions = summarise_corruptions(rows, *before)
        summary.checks = self_checks(summary, self.resampled, self.records.rejected)
        summary.gates = [judge(gate, summary) for gate in self.manifest.gates]
        return summary

    def _effective_settings(self) -> Settings:
        """Return the settings, with each option that no attack used reset to its default."""
        used = {option for job in self.manifest.attacks for option in job.uses}
        idle = {name: usual for name, usual in IDLE_DEFAULTS.items() if name not in used}
        return replace(self.settings, **idle)

    def _notes(self, dropped: list[str]) -> Iterator[Note | None]:
        cap, adaptation = self.settings.max_detections, self.manifest.adaptation
        yield from self.manifest.notes
        yield from (cap_note(self.clean.truths, cap), self._unstated_cap(), cap_in_use(cap))
        if self.clean_metrics["AP"] is None:
            yield Note("no objects")
        if not self.manifest.data.labelled:
            yield Note("own detections", score=CONFIDENT)
        if adaptation.approximated:
            yield Note("approximated", steps="; ".join(adaptation.approximated))
        if adaptation.scored_draws > 1:
            yield Note("random model", draws=adaptation.scored_draws)
        if adaptation.gradient_draws > 1:
            yield Note("averaged gradients", draws=adaptation.gradient_draws)
        if adaptation.blocked:
            yield Note("blocked gradient")
        if adaptation.fast_layers_fault:
            yield Note("fast layers unused", fault=adaptation.fast_layers_fault)
        if dropped:
            yield Note("dropped jobs", keys=dropped)
        if self.manifest.gates and self.threshold != self.manifest.threshold:
            yield Note("gates kept", threshold=self.manifest.threshold)
        yield self.cutoff.note(self.threshold)

    def _unstated_cap(self) -> Note | None:
        """Note a likely cap: a round maximum number of detections, on an image with more objects."""
        if any(note.kind == "model cap" for note in self.manifest.notes):
            return None
        found, objects = max((len(each.scores), len(each.objects)) for each in self.clean.matches)
        is_capped = 0 < found < objects and found % 50 == 0
        return Note("likely model cap", cap=found, objects=objects) if is_capped else None

    def _truth_digest(self) -> str | None:
        if self.manifest.data.labelled:
            return None
        objects = [
            (each.boxes.round().tolist(), each.labels.tolist()) for each in self.clean.truths
        ]
        return json_digest(sorted(objects))

    def _members(self, suite: Job) -> list[Job]:
        jobs = [job for job in self.manifest.attacks if job.member and suite.suite]
        return [
            job for job in jobs if Job(job.parent, job.eps, digest=job.digest).work == suite.work
        ]

    def _is_finished(self, job: Job) -> bool:
        return all(len(locations) == len(self.order) for _, locations in self.records.rounds(job))

    def _ordered(self, locations: dict[int, Location]) -> list[Location]:
        return [locations[index] for index in self.order]

    def _rounds(self, job: Job) -> list[list[Location]]:
        return [self._ordered(locations) for _, locations in self.records.rounds(job)]

    def _tally(self, key: str, locations: Sequence[Location], truths: Sequence) -> Tally:
        draws = self.manifest.adaptation.scored_draws
        cleans = [None] * draws if key == CLEAN else self.clean.draws
        cap = self.settings.max_detections
        target = next((job.target for job in self.manifest.attacks if job.key == key), None)
        tally, *others = (Tally(cap, self.names, self.threshold, clean, target) for clean in cleans)
        tally.other_draws = others
        with self.exports.writing(key) if self.exports else nullcontext() as export:
            for record, truth in zip(self.records.read_each(locations), truths, strict=True):
                tally.add(record, truth)
                self.cutoff.add(record.scores)
                if export:
                    export(record)
        return tally

    def _single(self, job: Job) -> tuple[Row, list[View], bool]:
        """Return one attack's row, with its tally's `views` and `blind` for a suite to choose by."""
        *earlier, last = self._rounds(job)
        tally = self._tally(job.key, last, self.clean.truths)
        for record in self.records.read_each(chain(*earlier)):
            tally.add_effort(record)
        entry = self._entry(job, tally)
        ranked = self._worst_first(tally)
        entry.worst = ranked[:WORST_SHOWN]
        entry.severity = job.severity or UNSET
        if job.kind == "min-eps":
            self._add_search(entry, last, tally)
        if job.traits.patch:
            entry.patch = self._patch_figures(last)
        if self.exports:
            self.exports.keep_previews(job.key, ranked, WORST_SHOWN)
        return entry, tally.views, tally.blind

    def _add_search(self, entry: Row, locations: Sequence[Location], tally: Tally) -> None:
        names = (self.images[index].name for index in self.order)
        clean = self.records.read_each(self.clean_locations)
        images = zip(
            names, clean, self.records.read_each(locations), self.clean.truths, strict=True
        )
        if search := summarise_search(images):
            entry.min_eps = search
            if search.failed > len({*tally.errors, *self.clean.errors}):
                entry.faults.append(Note("no pixel changed"))
        entry.notes = []  # they are about an AP, which this row does not show

    def _patch_figures(self, locations: Sequence[Location]) -> PatchFigures:
        sides = [max(self.images[index].width, self.images[index].height) for index in self.order]

        def of_draw(draw: int) -> PatchFigures:
            clean, attacked = (
                (each.draw(draw) for each in self.records.read_each(own))
                for own in (self.clean_locations, locations)
            )
            images = zip(clean, attacked, self.clean.truths, sides, strict=True)
            return summarise_patch(images, self.threshold)

        return mean_of_draws(list(map(of_draw, range(len(self.clean.draws)))))

    def _suite(self, job: Job) -> Row:
        members = self._members(job)
        entries, views, blind = zip(*map(self._single, members), strict=True)
        locations = [self._rounds(member)[-1] for member in members]
        chosen = choose(views, by_worth=(job.name, job.digest) != ("auto", "v1"))
        picked = [locations[member][position] for position, member in enumerate(chosen)]
        entry = self._entry(job, self._tally(job.key, picked, self.clean.truths))
        for name in EFFORT:
            setattr(entry, name, sum(getattr(member, name) for member in entries))
        checked = [each.masked for each in entries if each.masked is not None]
        entry.masked = max(checked, default=None)
        entry.faults = list(dict.fromkeys(entry.faults + [f for m in entries for f in m.faults]))
        if not all(blind) and (self.settings.source or not self.clean.repeatable):
            entry.notes.append(Note("chosen by scored answers"))
        members_with_counts = [
            replace(each, chosen=chosen.count(n)) for n, each in enumerate(entries)
        ]
        return replace(
            entry,
            ap_by_step=None,
            objective_by_step=None,
            suite_version=job.digest,
            members=members_with_counts,
            chosen_members=[
                members[member].key for _, member in sorted(zip(self.order, chosen, strict=True))
            ],
        )

    def _entry(self, job: Job, tally: Tally) -> Row:
        metrics = tally.metrics()
        before, after = self.clean_metrics["AP"], metrics["AP"]
        figures = asdict(self._figures(job.key, tally))
        figures.update({name: tally.effort[name] for name in EFFORT})
        uses_objective = "objective" in job.uses and job.traits.gradients and not job.suite
        entry = Row(
            **figures,
            name=job.name,
            spec=job.spec,
            key=job.key,
            norm=None if job.eps is None else self.settings.norm,
            eps=job.eps,
            unaware=job.unaware,
            metrics=metrics,
            retained=after / before if before and after is not None else None,
            ap_by_step=tally.ap_by_step(),
            objective_by_step=tally.objective_by_step(),
            norms=tally.norms(),
            worst=[],
            traits=job.traits,
            objective=self.settings.objective if uses_objective else None,
            masked=2 * sum(tally.masked) > len(tally.masked) if tally.masked else None,
        )
        self._qualify(entry, job, tally)
        return entry

    def _qualify(self, entry: Row, job: Job, tally: Tally) -> None:
        if entry.nan_gradients or entry.zero_gradients:
            entry.faults.append(Note("bad gradients"))
        if entry.masked:
            entry.faults.append(Note("masked gradients"))
        rows = zip(tally.sizes["linf"], tally.scores, self.clean.scores, strict=True)
        scored = [
            (size == 0, (before or 0) > 0) for size, score, before in rows if score is not None
        ]
        entry.unchanged = sum(same for same, _ in scored)
        at_stake = [same for same, had_hits in scored if had_hits]
        # A member may leave the work to another, and the others need not change every image.
        if job.kind == "attack" and not job.member:
            if entry.unchanged and all(at_stake or [same for same, _ in scored]):
                entry.faults.append(Note("no pixel changed"))
            elif any(at_stake) and not job.traits.patch:  # which may be for one class alone
                entry.notes.append(Note("images unchanged", count=sum(at_stake)))
        if job.eps and self.settings.norm == "2" and (job.eps * LEVELS) ** 2 < _FEWEST_L2_LEVELS:
            entry.notes.append(Note("small L2 budget", values=_FEWEST_L2_LEVELS))
        if job.eps and (self.settings.norm, self.settings.threat) == ("inf", "stored"):
            used = whole_levels(job.eps) / LEVELS
            if (job.eps - used) * LEVELS > 0.01:
                entry.notes.append(Note("eps on the grid", eps=format_eps(used)))

    def _figures(self, key: str, tally: Tally) -> Figures:
        results = [self._figures_of_draw(key, draw) for draw in tally.draws]
        draws, samples = zip(*results, strict=True)
        self.resampled[key] = np.mean(samples, axis=0)
        figures = mean_of_draws(draws)
        if len(draws) > 1:
            figures.ap_by_draw = [average_precision(draw.matches) for draw in tally.draws]
            figures.interval = figures.interval and widened(figures.interval, figures.ap_by_draw)
            if figures.operating_point and draws[0].operating_point:
                figures.operating_point.curve = draws[0].operating_point.curve
        if figures.failed:
            figures.faults.append(Note("images failed"))
        if figures.bias and figures.bias >= NOTABLE_BIAS:
            # Rounding must not make the bias look larger than the AP itself.
            most = max(int(100 * np.mean([*figures.per_class.values()])), 1)
            figures.notes.append(Note("biased", points=min(round(100 * figures.bias), most)))
        return figures

    def _figures_of_draw(self, key: str, tally: Tally) -> tuple[Figures, np.ndarray]:
        """Return the figures, and the AP of each bootstrap resample."""
        bounds = interval(tally.matches, self.settings.seed)
        per_class, counts = class_ap(tally.matches), tally.counts()
        if self.watch:
            self.watch(key, tally, counts)
        point = counts.operating_point(attacked=key != CLEAN)
        figures = Figures(
            interval=bounds and [bounds.low, bounds.high],
            bias=bounds and bounds.bias,
            per_class={self.names[label]: float(ap.mean()) for label, ap in per_class.items()},
            errors=error_costs(tally.error_types),
            ap_by_iou=np.mean([*per_class.values()], 0)[:, 0].tolist() if per_class else [],
            rates=point.outcomes(),
            operating_point=point,
            failed=[Failure(self.images[n].name, error) for n, error in tally.errors.items()],
            detections=f"detections/{key}.json",
        )
        return figures, bounds.samples if bounds else np.zeros(0)

    def _worst_first(self, tally: Tally) -> list[int]:
        """Order the images by the objects that they lost, and then by the fall of their image score."""
        images = zip(self.order, tally.lost, self.clean.scores, tally.scores, strict=True)
        harms = [
            (lost, before - after, -index)
            for index, lost, before, after in images
            if before is not None and after is not None
        ]
        return [-index for *_, index in sorted(harms, reverse=True)]
