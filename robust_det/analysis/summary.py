"""Computes a run's figures from its records, with neither the model nor the data."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import UNSET
from msgspec.structs import asdict, replace

from robust_det.analysis import notes
from robust_det.analysis.checks import has_converged, self_checks
from robust_det.analysis.exports import Exports
from robust_det.analysis.gates import judge
from robust_det.analysis.grades import grade_run
from robust_det.analysis.job_kinds import summarise_corruptions, summarise_patch, summarise_search
from robust_det.analysis.shapes import ShapeScorer
from robust_det.analysis.tally import EFFORT, Tally, mean_of_draws, widened
from robust_det.core.instances import Instances
from robust_det.core.messages import counted, listed
from robust_det.core.shapes import IouType
from robust_det.metrics.ap import average_precision, class_ap
from robust_det.metrics.coco import id_order
from robust_det.metrics.errors import error_costs
from robust_det.metrics.interval import interval
from robust_det.metrics.matching import Matches
from robust_det.metrics.operating import Counts
from robust_det.metrics.selection import View, choose
from robust_det.runs.folder import RunFolder, json_digest
from robust_det.runs.records import Location, Records
from robust_det.runs.results import (
    CleanDetails,
    Failure,
    Figures,
    Metrics,
    PatchFigures,
    Row,
    Summary,
    shape_metrics,
)
from robust_det.runs.schema import CLEAN, IDLE_DEFAULTS, Job, Settings

WORST_SHOWN = 4
_HASH_OF_NO_WEIGHTS = hashlib.sha256().hexdigest()
Watcher = Callable[[str, Tally, Counts], None]
ShapeWatcher = Callable[[str, IouType, list[list[Matches]]], None]


def summarise(
    folder: RunFolder,
    export: bool = True,
    threshold: float | None = None,
    watch: Watcher | None = None,
    watch_shapes: ShapeWatcher | None = None,
) -> Summary:
    """Compute all the figures of a run, check them and grade them.

    Args:
        export: also write the COCO files, and drop the previews that are not needed.
        threshold: the operating point's score; by default the last launch's.
        watch: gets each row's key and images, of which the summary keeps nothing.
        watch_shapes: likewise gets the matches of its masks or keypoints, in each draw.
    """
    summary = _Summariser(folder, export, threshold, watch, watch_shapes).summary()
    if summary.gates and summary.threshold != folder.manifest().threshold:
        summary.gates = summarise(folder, export=False).gates  # a verdict stays as it was given
    return summary


class _Single(NamedTuple):
    """One attack's row, with what a suite needs to choose among such attacks."""

    row: Row
    locations: list[Location]
    views: list[View]


class _Summariser:
    """Reads the clean pass at once, and compares each attack's records with it."""

    def __init__(
        self,
        folder: RunFolder,
        export: bool,
        threshold: float | None,
        watch: Watcher | None,
        watch_shapes: ShapeWatcher | None,
    ) -> None:
        truth = folder.truth()
        self.manifest = folder.manifest()
        self.settings = self.manifest.settings
        self.threshold = self.manifest.threshold if threshold is None else threshold
        self.queries = folder.queries_path.stat().st_size if folder.queries_path.exists() else None
        self.watch = watch
        self.watch_shapes = watch_shapes
        self.records = Records(folder, self.manifest).refresh()
        self.exports = Exports(folder, truth) if export else None
        self.jobs = {job.key: job for job in self.manifest.attacks}
        self.images = truth.images
        self.order = id_order([image.id for image in truth.images])
        self.names = {category.label: category.name for category in truth.categories}
        # Every attack is scored on the same resamples, so that differences can be judged too.
        self.resampled: dict[str, np.ndarray] = {}
        self.lowest_score = math.inf
        self.detections = 0

        locations = self.records.places(CLEAN)
        if len(locations) < len(self.order):
            cause = "".join(f" ({problem})" for problem in self.records.rejected[:1])
            raise ValueError(
                f"{folder.path} has {len(locations)} of {counted(len(self.order), 'images')} so far"
                f"{cause}; run its evaluate command again to finish"
            )
        self.clean_locations = self._ordered(locations)
        self.clean = self._tally(CLEAN, self.clean_locations, list(map(truth.objects, self.order)))
        self.clean_metrics = self.clean.metrics()
        self.groups = truth.frame_groups(self.order, self.clean.truths)
        self.shape_scorers = [
            ShapeScorer(
                kind,
                self.records,
                self.exports,
                [truth.counted_labels(index, kind) for index in self.order],
                self.names,
                len(self.clean.draws),
                self.settings.seed,
                self.groups,
            )
            for kind in self.manifest.iou_types
        ]

    def summary(self) -> Summary:
        """Compute the row of each finished job, and then the notes, checks, grades and gates."""
        manifest = self.manifest
        clean_details = self._clean_details()
        self._add_shapes(CLEAN, clean_details, self.clean_metrics, [self.clean_locations])
        jobs = [job for job in manifest.attacks if not job.member]
        finished = [job for job in jobs if job.key not in manifest.dropped and self._is_done(job)]
        rows = [self._suite(job) if job.suite else self._single(job).row for job in finished]
        left_out = [job.key for job in jobs if job not in finished]
        commands = [launch.command for launch in manifest.launches if launch.command]
        last_launch = asdict(manifest.launches[-1])
        could_query = not self.settings.source or any(job.on_scored_model for job in jobs)
        summary = Summary(
            format=manifest.format,
            images=len(self.order),
            boxes=manifest.data.boxes,
            clean=self.clean_metrics,
            clean_details=clean_details,
            attacks=[row for row in rows if row.kind != "corruption"],
            unfinished=[key for key in left_out if key in manifest.asked],
            settings=self._effective_settings(),
            data=manifest.data,
            commands=list(dict.fromkeys(commands)),
            checks=[],
            threshold=self.threshold,
            adaptation=manifest.adaptation,
            black_box=manifest.is_black_box and could_query,
            queries=self.queries,
            truth_asked=manifest.truth_asked,
            **{name: last_launch[name] for name in last_launch.keys() & Summary.__struct_fields__},
        )
        if summary.black_box:
            for row in summary.attacks:
                # A suite also queries the model with each member's result, to choose among them.
                row.queries += len(row.members or ()) * summary.images
        if corrupted := [row for row in rows if row.kind == "corruption"]:
            summary.corruptions = summarise_corruptions(corrupted, summary.clean_row)
        dropped = [key for key in left_out if key not in manifest.asked]
        summary.notes = list(filter(None, self._notes(summary, dropped)))
        summary.checks = self_checks(summary, self.jobs, self.resampled)
        grade_run(summary, self.jobs)
        summary.gates = [judge(gate, summary) for gate in manifest.gates]
        return summary

    def _clean_details(self) -> CleanDetails:
        """Compute the clean figures. Without labels, also hash the detections that stand in for them."""
        digest = None
        if not self.manifest.data.labelled:
            truths = self.clean.truths
            objects = [(truth.boxes.round().tolist(), truth.labels.tolist()) for truth in truths]
            digest = json_digest(sorted(objects))
        return CleanDetails(
            **asdict(self._figures(CLEAN, self.clean)),
            repeatable=self.clean.repeatable,
            located=float(np.mean(self.clean.located)) if self.clean.located else None,
            truth_sha256=digest,
        )

    def _effective_settings(self) -> Settings:
        """Return the settings, with each option that no attack used reset to its default."""
        used = {option for job in self.manifest.attacks for option in job.uses}
        changes = {name: usual for name, usual in IDLE_DEFAULTS.items() if name not in used}
        if self.settings.weights_sha256 == _HASH_OF_NO_WEIGHTS:  # a service
            changes["weights_sha256"] = None
        return replace(self.settings, **changes)

    def _notes(self, summary: Summary, dropped: list[str]) -> Iterator[str | None]:
        """Yield what qualifies every figure. `dropped` are the jobs that are no longer asked for."""
        manifest = self.manifest
        yield from manifest.notes
        yield from notes.of_scoring(manifest, self.clean)
        yield from notes.of_adaptation(manifest.adaptation)
        if summary.queries is not None:
            yield notes.of_queries(summary.queries, summary.images)
        if self.groups is not None:
            blocks = self.groups.max() + 1
            yield (
                f"The images are frames of video, so the intervals count them as {blocks} videos "
                "or blocks of frames."
            )
        machines = dict.fromkeys(launch.hardware for launch in manifest.launches)
        if len(machines) > 1 and summary.attacks:
            yield f"The run was launched on {listed(machines)}, so its times may be of either."
        if rejected := self.records.rejected:
            yield f"{counted(len(rejected), 'records')} left out: {rejected[0]}."
        if dropped:
            yield f"Begun earlier, no longer asked for, and left out: {listed(dropped)}."
        if manifest.gates and self.threshold != manifest.threshold:
            yield f"The gates stay judged at the run's own threshold of {manifest.threshold:g}."
        if self.lowest_score == 1:
            yield notes.NO_SCORES
        else:
            yield notes.of_cutoff(self.settings, self.threshold, self.lowest_score, self.detections)
        yield notes.of_bias([row for row in summary.rows if row.kind != "min-eps"])

    def _members(self, suite: Job) -> list[Job]:
        return [job for job in self.manifest.attacks if job.suite_work == suite.work]

    def _is_done(self, job: Job) -> bool:
        parts = self._members(job) if job.suite else [job]
        return all(len(self.records.results(part)) == len(self.order) for part in parts)

    def _ordered(self, locations: dict[int, Location]) -> list[Location]:
        return [locations[index] for index in self.order]

    def _tally(
        self, key: str, locations: Sequence[Location], truths: Sequence[Instances[np.ndarray]]
    ) -> Tally:
        """Read one record of each image into a tally, and export its detections."""
        draws = self.manifest.adaptation.scored_draws
        clean_draws = [None] * draws if key == CLEAN else self.clean.draws
        target = None if key == CLEAN else self.jobs[key].target
        tally, *other_draws = (
            Tally(self.settings.max_detections, self.names, self.threshold, clean, target)
            for clean in clean_draws
        )
        tally.other_draws = other_draws
        records = self.records.read_each(locations)
        if self.exports:
            records = self.exports.write_boxes(key, records)
        for record, truth in zip(records, truths, strict=True):
            tally.add(record, truth)
            self.lowest_score = min([self.lowest_score, *record.scores])
            self.detections += len(record.scores)
        return tally

    def _single(self, job: Job) -> _Single:
        """Compute the row of an attack that is no suite, with the effort of all its rounds."""
        *earlier, last = (locations for _, locations in self.records.rounds(job))
        locations = self._ordered(last)
        tally = self._tally(job.key, locations, self.clean.truths)
        for round_locations in earlier:
            for record in self.records.read_each(round_locations.values()):
                tally.add_effort(record)
        row = self._row(job, tally)
        self._add_shapes(job.key, row, row.metrics, [locations])
        row.converged = tally.converged if job.converges else has_converged(row)
        ranked = self._worst_first(tally)
        row.worst = ranked[:WORST_SHOWN]
        row.severity = job.severity or UNSET
        if job.kind == "min-eps":
            self._add_search(row, locations, tally)
        if job.traits.patch:
            row.patch = self._patch_figures(locations)
        if self.exports:
            self.exports.keep_previews(job.key, ranked, WORST_SHOWN)
        return _Single(row, locations, tally.views)

    def _add_shapes(
        self, key: str, row: Figures, metrics: Metrics, members: Sequence[Sequence[Location]]
    ) -> None:
        """Add the mask and keypoint figures of a pass, or of the worst of several on each image."""
        for scorer in self.shape_scorers:
            score = scorer.score(key, scorer.worst_of(members) if members[1:] else members[0])
            name = shape_metrics(scorer.iou_type)["AP"]
            if key != CLEAN and (clean_ap := self.clean_metrics[name]):
                score.figures.retained = (score.metrics[name] or 0) / clean_ap
            metrics.update(score.metrics)
            row.shapes[scorer.iou_type] = score.figures
            if self.watch_shapes:
                self.watch_shapes(key, scorer.iou_type, score.draws)

    def _add_search(self, row: Row, locations: Sequence[Location], tally: Tally) -> None:
        names = (self.images[index].name for index in self.order)
        clean = self.records.read_each(self.clean_locations)
        attacked = self.records.read_each(locations)
        if search := summarise_search(zip(names, clean, attacked, self.clean.truths, strict=True)):
            row.min_eps = search
            # An image also counts as failed if the search left it unchanged.
            row.has_effect = search.failed <= len({*tally.errors, *self.clean.errors})

    def _patch_figures(self, locations: Sequence[Location]) -> PatchFigures:
        sides = [max(self.images[index].width, self.images[index].height) for index in self.order]
        draws = []
        for draw in range(len(self.clean.draws)):
            clean = [record.draw(draw) for record in self.records.read_each(self.clean_locations)]
            attacked = [record.draw(draw) for record in self.records.read_each(locations)]
            images = zip(clean, attacked, self.clean.truths, sides, strict=True)
            draws.append(summarise_patch(images, self.threshold, self.groups))
        return mean_of_draws(draws)

    def _suite(self, job: Job) -> Row:
        """Return a suite's row, which takes each image from the member that harmed it most."""
        members = list(map(self._single, self._members(job)))
        chosen = choose([member.views for member in members], by_worth=not job.by_image_score)
        locations = [members[number].locations[position] for position, number in enumerate(chosen)]
        row = self._row(job, self._tally(job.key, locations, self.clean.truths))
        self._add_shapes(job.key, row, row.metrics, [member.locations for member in members])
        row.members = [member.row for member in members]
        for number, member in enumerate(row.members):
            member.chosen = chosen.count(number)
        in_data_order = sorted(zip(self.order, chosen, strict=True))
        row.chosen_members = [row.members[number].key for _, number in in_data_order]
        for name in EFFORT:
            setattr(row, name, sum(getattr(member, name) for member in row.members))
        checked = [member.masked for member in row.members if member.masked is not None]
        row.masked = max(checked, default=None)
        row.ap_by_step = None
        row.ap_by_query = None
        row.objective_by_step = None
        row.suite_version = job.digest
        row.converged = has_converged(row)
        return row

    def _row(self, job: Job, tally: Tally) -> Row:
        """Build the part of a row that a single attack and a suite have in common."""
        metrics = tally.metrics()
        clean_ap = self.clean_metrics["AP"]
        figures = asdict(self._figures(job.key, tally))
        figures.update({name: tally.effort[name] for name in EFFORT})
        uses_objective = "objective" in job.uses and job.traits.gradients and not job.suite
        curve = tally.ap_by_step()
        row = Row(
            **figures,
            name=job.name,
            spec=job.spec,
            key=job.key,
            norm=None if job.eps is None else self.settings.norm,
            eps=job.eps,
            unaware=job.unaware,
            metrics=metrics,
            retained=metrics["AP"] / clean_ap if clean_ap and metrics["AP"] is not None else None,
            ap_by_step=None if job.traits.queries else curve,
            ap_by_query=curve if job.traits.queries else None,
            source=self._source_of(job),
            objective_by_step=tally.objective_by_step(),
            norms=tally.norms(),
            distortion=tally.distortion(),
            traits=job.traits,
            objective=self.settings.objective if uses_objective else None,
            masked=2 * sum(tally.masked) > len(tally.masked) if tally.masked else None,
            converges=job.converges,
            iou_type=job.iou_type,
        )
        if self.settings.source and not job.on_scored_model:
            row.queries = 0  # they were passes of the source model
        self._count_unchanged(row, job, tally)
        if job.eps:
            row.notes += notes.of_budget(job.eps, self.settings)
        return row

    def _source_of(self, job: Job) -> str | None:
        if self.settings.source and not job.on_scored_model:
            return self.settings.source.model
        # A member has its suite's sources in its job, also if it takes no gradients of them.
        return (job.source or None) if job.suite or job.traits.features else None

    def _count_unchanged(self, row: Row, job: Job, tally: Tally) -> None:
        """Count the images of which no pixel changed. Only those with clean hits had to change."""
        scored = [position for position, score in enumerate(tally.scores) if score is not None]
        unchanged = tally.unchanged
        at_stake = {position for position in scored if (self.clean.scores[position] or 0) > 0}
        row.unchanged = len(unchanged)
        # A member may leave the work to another, and the others need not change every image.
        if job.kind != "attack" or job.member or not unchanged:
            return
        row.has_effect = not unchanged.issuperset(at_stake or scored)
        spared = len(unchanged & at_stake)
        if row.has_effect and spared and not job.traits.patch:  # which may be for one class alone
            row.notes.append(f"The attack left {counted(spared, 'images')} unchanged.")

    def _figures(self, key: str, tally: Tally) -> Figures:
        """Return the figures as the mean over the draws, and keep the AP of each resample."""
        by_draw = [self._figures_of_draw(key, draw) for draw in tally.draws]
        draws, resamples = zip(*by_draw, strict=True)
        self.resampled[key] = np.mean(resamples, axis=0)
        figures = mean_of_draws(draws)
        if len(draws) > 1:
            figures.ap_by_draw = [average_precision(draw.matches) for draw in tally.draws]
            figures.interval = figures.interval and widened(figures.interval, figures.ap_by_draw)
            if figures.operating_point and draws[0].operating_point:
                figures.operating_point.curve = draws[0].operating_point.curve
        return figures

    def _figures_of_draw(self, key: str, tally: Tally) -> tuple[Figures, np.ndarray]:
        """Return the figures, and the AP of each bootstrap resample."""
        bounds = interval(tally.matches, self.settings.seed, self.groups)
        per_class = class_ap(tally.matches)
        counts = tally.counts(self.groups)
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
            failed=[
                Failure(self.images[index].name, error) for index, error in tally.errors.items()
            ],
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
