"""From a run folder's records to its figures. It needs neither the model nor the data."""

import heapq
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import chain

import numpy as np
from msgspec.structs import asdict, replace

from robust_det.core import defaults
from robust_det.core.instances import CONFIDENT
from robust_det.core.specs import LEVELS, counted, format_eps, whole_levels
from robust_det.evaluation.access import note_queries
from robust_det.evaluation.checks import self_checks
from robust_det.evaluation.corruptions import summarise_corruptions
from robust_det.evaluation.cutoff import CutOff
from robust_det.evaluation.exports import Exports
from robust_det.evaluation.gates import judge
from robust_det.evaluation.min_eps import summarise_search
from robust_det.evaluation.tally import EFFORT, Tally
from robust_det.metrics.ap import class_ap
from robust_det.metrics.coco import id_order
from robust_det.metrics.interval import interval, leans_high
from robust_det.metrics.operating import Counts
from robust_det.metrics.score_file import cap_note
from robust_det.metrics.selection import View, choose
from robust_det.runs.folder import RunFolder
from robust_det.runs.records import Place, Records
from robust_det.runs.results import CleanDetails, Entry, Failure, Figures, Summary
from robust_det.runs.schema import CLEAN, IDLE_DEFAULTS, Job, Settings

WORST_SHOWN = 4
MODELS_CAP = "The model reports at most"
_FEWEST_L2_LEVELS = 100  # squared; under this, an L2 budget moves next to nothing
Watcher = Callable[[str, Tally, Counts], None]


def summarise(
    folder: RunFolder,
    export: bool = True,
    threshold: float | None = None,
    watch: Watcher | None = None,
) -> Summary:
    """All the figures of a run.

    Args:
        export: also write the COCO files, and drop the previews that are not needed.
        threshold: another score than the last launch's, for the operating point.
        watch: gets each row's key and images, of which the summary keeps nothing.
    """
    return _Summariser(folder, export, threshold, watch).summary()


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
        places = self.records.places(CLEAN)
        if len(places) < len(self.order):
            cause = "".join(f" ({each})" for each in self.records.rejected[:1])
            raise ValueError(
                f"{folder.path} has {len(places)} of {counted(len(self.order), 'image')} so far"
                f"{cause}; run its evaluate command again to finish"
            )
        truths = [truth.images[index].instances() for index in self.order]
        self.clean = self._tally(CLEAN, self._ordered(places), truths)
        self.clean_metrics = self.clean.coco.figures()

    def summary(self) -> Summary:
        clean = asdict(self._figures(CLEAN, self.clean))
        jobs = [job for job in self.manifest.attacks if not job.member]
        finished = [job for job in jobs if all(map(self._is_finished, self._members(job) or [job]))]
        entries = [self._suite(job) if job.suite else self._single(job)[0] for job in finished]
        launches = self.manifest.launches
        summary = Summary(
            format=self.manifest.format,
            images=len(self.order),
            boxes=self.manifest.data.boxes,
            clean=self.clean_metrics,
            clean_details=CleanDetails(**clean, repeatable=self.clean.repeatable),
            attacks=[entry for entry in entries if not entry.traits.corruption],
            unfinished=[job.key for job in jobs if job not in finished],
            settings=self._effective_settings(),
            data=self.manifest.data,
            notes=self._notes(),
            commands=list(dict.fromkeys(each.command for each in launches if each.command)),
            checks=[],
            threshold=self.threshold,
            **{name: value for name, value in asdict(launches[-1]).items() if name != "command"},
        )
        note_queries(summary)
        if rows := [entry for entry in entries if entry.traits.corruption]:
            before = summary.clean["AP"], summary.clean_details.per_class
            summary.corruptions = summarise_corruptions(rows, *before)
        summary.checks = self_checks(summary, self.resampled, self.records.rejected)
        summary.gates = [judge(gate, summary) for gate in self.manifest.gates]
        return summary

    def _effective_settings(self) -> Settings:
        """An option that no attack used is not shown as if it had been."""
        used = {option for job in self.manifest.attacks for option in job.uses}
        idle = {name: usual for name, usual in IDLE_DEFAULTS.items() if name not in used}
        return replace(self.settings, **idle)

    def _notes(self) -> list[str]:
        cap = self.settings.max_detections
        notes = [*self.manifest.notes, cap_note(self.clean.truths, cap), self._unstated_cap()]
        if cap != defaults.MAX_DETECTIONS:
            notes.append(f"Up to {cap} detections of a class count in an image, not COCO's 100.")
        if not self.manifest.data.labelled:
            notes.append("UNLABELLED: the model is scored against its own confident detections.")
        if not self.manifest.data.labelled and self.threshold != CONFIDENT:
            notes.append(f"Those score {CONFIDENT} or more, whatever the threshold.")
        notes.append(self.cutoff.note(self.threshold))
        return [note for note in notes if note]

    def _unstated_cap(self) -> str | None:
        """A round number of detections, never exceeded, on an image that has more objects."""
        if any(note.startswith(MODELS_CAP) for note in self.manifest.notes):
            return None
        found, objects = max((len(each.scores), len(each.objects)) for each in self.clean.matches)
        if not 0 < found < objects or found % 50:
            return None
        return (
            f"{MODELS_CAP} {found} detections an image here, even on one with {objects} objects. "
            "If that is its own cap, raise it, and --max-detections with it."
        )

    def _members(self, suite: Job) -> list[Job]:
        jobs = self.manifest.attacks if suite.suite else []
        return [
            job for job in jobs if job.member and (job.eps, job.digest) == (suite.eps, suite.digest)
        ]

    def _is_finished(self, job: Job) -> bool:
        return all(len(places) == len(self.order) for _, places in self.records.rounds(job))

    def _ordered(self, places: dict[int, Place]) -> list[Place]:
        return [places[index] for index in self.order]

    def _rounds(self, job: Job) -> list[list[Place]]:
        return [self._ordered(places) for _, places in self.records.rounds(job)]

    def _tally(self, key: str, places: Sequence[Place], truths: Sequence) -> Tally:
        clean = None if key == CLEAN else self.clean
        tally = Tally(self.settings.max_detections, self.names, self.threshold, clean)
        with self.exports.writing(key) if self.exports else nullcontext() as export:
            for record, truth in zip(self.records.read_each(places), truths, strict=True):
                tally.add(record, truth)
                self.cutoff.add(record.scores)
                if export:
                    export(record)
        return tally

    def _single(self, job: Job) -> tuple[Entry, list[View], bool]:
        """And, for a suite to choose by, its tally's `views` and whether they are `blind`."""
        *earlier, last = self._rounds(job)
        tally = self._tally(job.key, last, self.clean.truths)
        for record in self.records.read_each(chain(*earlier)):
            tally.add_effort(record)
        entry = self._entry(job, tally)
        entry.worst = self._worst(tally)
        if job.traits.corruption and isinstance(severity := job.options.get("severity"), int):
            entry.severity = severity
        if job.traits.minimal:
            self._add_search(entry, last)
        if self.exports:
            self.exports.keep_previews(job.key, entry.worst)
        return entry, tally.views, tally.blind

    def _add_search(self, entry: Entry, places: Sequence[Place]) -> None:
        names = (self.images[index].name for index in self.order)
        clean = self.records.read_each(self._ordered(self.records.places(CLEAN)))
        images = zip(names, clean, self.records.read_each(places), self.clean.truths, strict=True)
        if search := summarise_search(images):
            entry.min_eps = search
        entry.notes = ["each image has its own eps, so its AP is not shown"]

    def _suite(self, job: Job) -> Entry:
        members = self._members(job)
        entries, views, blind = zip(*map(self._single, members), strict=True)
        places = [self._rounds(member)[-1] for member in members]
        chosen = choose(views, version=int(str(job.digest).removeprefix("v")))
        picked = [places[member][position] for position, member in enumerate(chosen)]
        entry = self._entry(job, self._tally(job.key, picked, self.clean.truths))
        for name in EFFORT:
            setattr(entry, name, sum(getattr(member, name) for member in entries))
        entry.masked = max(
            (each.masked for each in entries if each.masked is not None), default=None
        )
        entry.faults = list(dict.fromkeys(entry.faults + [f for m in entries for f in m.faults]))
        if not all(blind) and (self.settings.source or not self.clean.repeatable):
            entry.notes.append(
                "its members were chosen by the scored answers, which the attacker cannot see, "
                "so it may be too low"
            )
        members_with_counts = [
            replace(each, chosen=chosen.count(n)) for n, each in enumerate(entries)
        ]
        return replace(
            entry,
            ap_by_step=None,
            objective_by_step=None,
            suite_version=job.digest,
            members=members_with_counts,
        )

    def _entry(self, job: Job, tally: Tally) -> Entry:
        metrics = tally.coco.figures()
        before, after = self.clean_metrics["AP"], metrics["AP"]
        figures = asdict(self._figures(job.key, tally))
        figures.update({name: tally.effort[name] for name in EFFORT})
        entry = Entry(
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
            masked=2 * sum(tally.masked) > len(tally.masked) if tally.masked else None,
        )
        self._qualify(entry, job, tally)
        return entry

    def _qualify(self, entry: Entry, job: Job, tally: Tally) -> None:
        if entry.nan_gradients or entry.zero_gradients:
            entry.faults.append("NaN or zero gradients")
        if entry.masked:
            entry.faults.append("masked gradients")
        rows = zip(tally.sizes["linf"], tally.scores, self.clean.scores, strict=True)
        scored = [
            (size == 0, (before or 0) > 0) for size, score, before in rows if score is not None
        ]
        entry.unchanged = sum(same for same, _ in scored)
        at_stake = [same for same, had_hits in scored if had_hits]
        # A member may leave the work to another, and the others need not change every image.
        if not (job.member or job.traits.corruption or job.traits.minimal):
            if entry.unchanged and all(at_stake or [same for same, _ in scored]):
                entry.faults.append("no pixel changed")
            elif any(at_stake):
                entry.notes.append(f"it left {counted(sum(at_stake), 'image')} unchanged")
        if job.eps and self.settings.norm == "2" and (job.eps * LEVELS) ** 2 < _FEWEST_L2_LEVELS:
            entry.notes.append(f"this L2 budget is under {_FEWEST_L2_LEVELS} values by one level")
        if job.eps and (self.settings.norm, self.settings.threat) == ("inf", "stored"):
            used = whole_levels(job.eps) / LEVELS
            if (job.eps - used) * LEVELS > 0.01:
                entry.notes.append(f"on the 8-bit grid, this eps is {format_eps(used)}")

    def _figures(self, key: str, tally: Tally) -> Figures:
        bounds = interval(tally.matches, self.settings.seed)
        self.resampled[key] = bounds.samples if bounds else np.zeros(0)
        per_class, counts = class_ap(tally.matches), tally.counts()
        if self.watch:
            self.watch(key, tally, counts)
        figures = Figures(
            interval=bounds and [bounds.low, bounds.high],
            bias=bounds and bounds.bias,
            per_class={self.names[label]: float(ap.mean()) for label, ap in per_class.items()},
            rates=counts.fates(),
            operating_point=counts.operating_point(attacked=key != CLEAN),
            failed=[Failure(self.images[n].name, error) for n, error in tally.errors.items()],
            detections=f"detections/{key}.json",
        )
        if figures.failed:
            figures.faults.append("images failed")
        if bounds and leans_high(bounds):
            points = f"{100 * bounds.bias:.0f}"
            figures.notes.append(
                f"with so few objects a class, AP is biased upward by about {points}"
            )
        return figures

    def _worst(self, tally: Tally) -> list[int]:
        """The images whose image score fell most."""
        drops = [
            (before - after, -index)
            for index, before, after in zip(
                self.order, self.clean.scores, tally.scores, strict=True
            )
            if before is not None and after is not None
        ]
        return [-index for _, index in heapq.nlargest(WORST_SHOWN, drops)]
