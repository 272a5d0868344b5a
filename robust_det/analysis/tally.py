"""One pass's records, read one at a time, and the figures that follow from them."""

import math
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np
from scipy.special import stdtrit

from robust_det.core.instances import Instances
from robust_det.core.privacy import public_error
from robust_det.metrics import voc
from robust_det.metrics.ap import average_precision
from robust_det.metrics.coco import CocoMetrics
from robust_det.metrics.errors import Errors, find_errors
from robust_det.metrics.interval import Groups
from robust_det.metrics.matching import Matches, class_ranks, located_objects, matched
from robust_det.metrics.operating import Counts
from robust_det.metrics.outcomes import Baseline, Outcomes, confident, find_changes, turned_objects
from robust_det.metrics.selection import View
from robust_det.runs.records import as_matches, attackers_view
from robust_det.runs.results import Distortion
from robust_det.runs.schema import Record, Target

MOST_TRACED = 500
"""On more images, a suite's members record no AP by step, which would outweigh all else."""
EFFORT = ("gradients", "nan_gradients", "zero_gradients", "queries", "over_budget", "seconds")
T = TypeVar("T")


class _Size(NamedTuple):
    """How far an attacked image is from the clean one."""

    linf: float
    l2: float
    psnr: float | None
    ssim: float | None


class Tally:
    """Accumulates one pass's records, one list entry per image. `clean` is None for the clean pass."""

    def __init__(
        self,
        max_detections: int,
        names: Mapping[int, str],
        threshold: float,
        clean: "Tally | None",
        target: Target | None = None,
    ) -> None:
        self.clean = clean or self
        self.target = target
        self.other_draws: list[Tally] = []
        self.coco = CocoMetrics(max_detections)
        self.voc = voc.Voc07()
        self.names = names  # of the classes that the data has
        self.threshold = threshold
        self.truths: list[Instances] = []
        self.matches: list[Matches] = []
        self.views: list[View] = []
        self.converged: bool | None = None  # as a converging attack has recorded it
        self.scores: list[float | None] = []  # the image score, or None after a failure
        self.errors: dict[int, str] = {}
        self.effort = Counter[str]()
        self.masked: list[bool] = []
        self.repeatable = True
        self.located: list[bool] = []  # for each object, in the clean pass alone
        self.unchanged: set[int] = set()  # the positions of the images of which no pixel changed
        self._sizes: list[_Size] = []  # of the images that did not fail
        self.lost: list[int] = []  # how many of the objects found clean are lost
        self.error_types: list[Errors] = []
        self._baselines: list[Baseline] = []  # in the clean pass alone
        self._changes: list[Outcomes] = []
        self._uncapped: list[Matches] = []
        self._moved = False
        self._steps: list[list[Matches]] = []
        self._values: list[list[float | None]] = []

    @property
    def draws(self) -> list["Tally"]:
        return [self, *self.other_draws]

    def add(self, record: Record, truth: Instances[np.ndarray]) -> None:
        """Add the next image. `truth` is its labels, unless the record has objects of its own."""
        for number, tally in enumerate(self.other_draws, 1):
            tally.add(record.draw(number), truth)
        truth = record.truth.instances() if record.truth else truth
        matches = as_matches(record, truth.labels)
        self.truths.append(truth)
        self.matches.append(matches)
        self.views.append(attackers_view(record, matches))
        self._add_detections(record.detections(), truth, record.moved)
        self.scores.append(None if record.error else record.score)
        if record.error:
            self.errors[record.image] = public_error(record.error)  # earlier formats kept it all
        else:
            self._sizes.append(
                _Size(record.linf or 0.0, record.l2 or 0.0, record.psnr, record.ssim)
            )
            if not record.linf:
                self.unchanged.add(len(self.scores) - 1)
        if record.converged is not None:
            self.converged = record.converged
        self.repeatable &= record.repeatable is not False
        steps: list[Matches] = []
        for step in record.steps:
            steps.append(steps[-1] if step is None else _compact(as_matches(step, truth.labels)))
        self._steps.append(steps)
        self._values.append(record.values)
        self.add_effort(record)

    def _add_detections(self, detections: Instances, truth: Instances, moved: bool) -> None:
        self.coco.add(detections, truth)
        self.voc.add(detections, truth)
        if self.clean is self:
            self.located += located_objects(detections, truth).tolist()
        self._add_changes(confident(detections, self.threshold), truth, moved)
        # COCO's cap on detections belongs to AP. A deployed model has none.
        cap = self.coco.max_detections
        if len(detections) > cap and (ranks := class_ranks(detections)).max() >= cap:
            self._uncapped.append(matched(detections, truth, len(detections)))
            detections = detections[ranks < cap]
        else:
            self._uncapped.append(self.matches[-1])
        self.error_types.append(find_errors(detections, truth))

    def add_effort(self, record: Record) -> None:
        for name in EFFORT:
            self.effort[name] += getattr(record, name)
        if record.masked is not None:
            self.masked.append(record.masked)

    def metrics(self) -> dict[str, float | None]:
        """Return COCO's 12 figures and VOC's, as the mean over the draws."""
        return mean_of_draws(
            [draw.coco.figures() | {voc.NAME: draw.voc.ap()} for draw in self.draws]
        )

    def ap_by_step(self) -> list[float] | None:
        """Return AP after 0, 1, ... steps. An image that failed or stopped counts as at its end."""
        if not (count := max(map(len, self._steps))):
            return None
        images = list(zip(self._steps, self.matches, strict=True))
        curve: list[float] = []
        before: list[Matches] = []
        for step in range(count + 1):
            matches = [steps[step] if step < len(steps) else last for steps, last in images]
            is_repeat = curve and all(map(operator.is_, matches, before))
            curve.append(curve[-1] if is_repeat else average_precision(matches))
            before = matches
        return curve

    def objective_by_step(self) -> list[float] | None:
        count = max(map(len, self._values))
        whole = [values for values in self._values if len(values) == count and None not in values]
        return np.mean(np.array(whole), axis=0).tolist() if count and whole else None

    def norms(self) -> dict[str, dict[str, float]]:
        """Return the largest and the mean change in each norm, which are 0 if every image failed."""
        norms = {}
        for norm in ("linf", "l2"):
            values = [getattr(size, norm) for size in self._sizes] or [0.0]
            norms[norm] = {"max": max(values), "mean": fmean(values)}
        return norms

    def distortion(self) -> Distortion | None:
        """Return the mean distortion, or None if every image failed."""
        if not self._sizes:
            return None
        return Distortion(
            psnr=_mean_if_known([size.psnr for size in self._sizes if size.l2]),
            ssim=_mean_if_known([size.ssim for size in self._sizes]),
            l2=fmean(size.l2 for size in self._sizes),
        )

    def counts(self, groups: Groups) -> Counts:
        """Count the hits, false positives and lost objects at the threshold."""
        changed = None if self._moved else self._changes
        return Counts(self._uncapped, changed, self.threshold, self.names, groups)

    def _add_changes(self, detections: Instances, truth: Instances, moved: bool) -> None:
        """Record what became of the objects that are found on the clean image."""
        image = len(self._changes)
        if self.clean is self:
            self._baselines.append(Baseline.of(detections, truth))
        before = self.clean._baselines[image]
        if moved:
            before = before.with_every_object(truth)
        elif self.clean is not self:
            truth = self.clean.truths[image]
        changes = find_changes(before, detections, truth)
        self.lost.append(changes.lost)
        self._changes.append(changes.labels(detections, truth))
        if target := self.target:
            turned = turned_objects(before.is_found, detections, truth, target.label, target.source)
            self._changes[-1] |= turned
        self._moved |= moved


def _mean_if_known(values: Sequence[float | None]) -> float | None:
    """Average the values, unless one is missing, as in the records of an earlier release."""
    known = [value for value in values if value is not None]
    return fmean(known) if known and len(known) == len(values) else None


def _compact(matches: Matches) -> Matches:
    """Store the scores in float32, since every step is held until the last image is read."""
    return matches._replace(scores=matches.scores.astype(np.float32))


def mean_of_draws(draws: Sequence[T]) -> T:
    """Average every number in the same structure of figures. Counts are rounded."""
    if len(draws) == 1:
        return draws[0]
    return msgspec.convert(_mean(msgspec.to_builtins(list(draws))), type(draws[0]))


def widened(bounds: Sequence[float], aps: Sequence[float]) -> list[float]:
    """Add the uncertainty of the mean over the draws to an interval for the images."""
    mean = fmean(aps)
    margin = float(stdtrit(len(aps) - 1, 0.975)) * stdev(aps) / math.sqrt(len(aps))
    below, above = (math.hypot(bound - mean, margin) for bound in bounds)
    return [max(mean - below, 0.0), min(mean + above, 1.0)]


def _mean(values: list) -> object:
    """Average JSON values of one structure, number by number. A None is left out."""
    values = [value for value in values if value is not None]
    first = next(iter(values), None)
    if all(value == first for value in values):
        return first
    if isinstance(first, dict):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: _mean([value.get(key) for value in values]) for key in keys}
    if isinstance(first, list) and len(set(map(len, values))) == 1:
        return [_mean(list(column)) for column in zip(*values, strict=True)]
    if all(type(value) is int for value in values):
        return round(fmean(values))
    return fmean(values) if isinstance(first, int | float) else first
