"""One pass's records, read one at a time, and the figures that follow from them."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from robust_det.core.instances import Instances
from robust_det.metrics.ap import average_precision
from robust_det.metrics.coco import CocoMetrics
from robust_det.metrics.matching import Changes, Matches, changes, found_objects
from robust_det.metrics.operating import Counts
from robust_det.metrics.selection import View
from robust_det.runs.records import as_matches, attackers_view
from robust_det.runs.schema import Record

MOST_TRACED = 500
"""On more images, a suite's members record no AP by step, which would outweigh all else."""
EFFORT = ("gradients", "nan_gradients", "zero_gradients", "queries", "strayed", "seconds")


class Tally:
    """Each list has an entry for each image that was added. The `clean` pass has none before it."""

    def __init__(
        self, max_detections: int, names: Mapping[int, str], threshold: float, clean: "Tally | None"
    ) -> None:
        self.clean = clean or self
        self.coco = CocoMetrics(max_detections)
        self.names = names  # of the classes that the data has
        self.threshold = threshold
        self.truths: list[Instances] = []
        self.matches: list[Matches] = []
        self.views: list[View] = []
        self.blind = True  # whether the attacker's own view was stored for each image
        self.scores: list[float | None] = []  # the image score, or None after a failure
        self.errors: dict[int, str] = {}
        self.effort = Counter[str]()
        self.masked: list[bool] = []
        self.repeatable = True
        self.sizes: dict[str, list[float]] = {"linf": [], "l2": []}
        self._found: list[np.ndarray] = []  # for each object, in the clean pass alone
        self._changes: list[Changes] = []
        self._moved = False
        self._steps: list[list[Matches]] = []
        self._values: list[list[float | None]] = []

    def add(self, record: Record, truth: Instances) -> None:
        truth = record.truth.instances() if record.truth else truth
        found = record.detections()
        self.coco.add(found, truth)
        self._add_changes(found[found.scores >= self.threshold], truth, record.moved)
        self.truths.append(truth)
        self.matches.append(as_matches(record, truth.labels))
        self.views.append(attackers_view(record, self.matches[-1]))
        self.blind &= bool(record.view or record.error)
        self.scores.append(None if record.error else record.score)
        if record.error:
            self.errors[record.image] = record.error
        self.repeatable &= record.repeatable is not False
        for norm, sizes in self.sizes.items():
            sizes.append(getattr(record, norm) or 0.0)
        steps: list[Matches] = []
        for step in record.steps:
            steps.append(steps[-1] if step is None else _compact(as_matches(step, truth.labels)))
        self._steps.append(steps)
        self._values.append(record.values)
        self.add_effort(record)

    def add_effort(self, record: Record) -> None:
        for name in EFFORT:
            self.effort[name] += getattr(record, name)
        if record.masked is not None:
            self.masked.append(record.masked)

    def ap_by_step(self) -> list[float] | None:
        """After 0, 1, ... steps. An image that has failed or stopped counts as it does at the end."""
        if not (count := max(map(len, self._steps))):
            return None
        pairs = list(zip(self._steps, self.matches, strict=True))
        return [
            average_precision([steps[n] if n < len(steps) else last for steps, last in pairs])
            for n in range(count + 1)
        ]

    def objective_by_step(self) -> list[float] | None:
        count = max(map(len, self._values))
        whole = [each for each in self._values if len(each) == count and None not in each]
        return np.mean(np.array(whole), axis=0).tolist() if count and whole else None

    def norms(self) -> dict[str, dict[str, float]]:
        scored = [score is not None for score in self.scores]
        norms = {}
        for norm, sizes in self.sizes.items():
            measured = np.array(sizes)[scored] if any(scored) else np.zeros(1)
            norms[norm] = {"max": float(measured.max()), "mean": float(measured.mean())}
        return norms

    def counts(self) -> Counts:
        """Hits, false alarms and losses at the threshold."""
        changed = None if self._moved else self._changes
        return Counts(self.matches, changed, self.threshold, self.names)

    def _add_changes(self, confident: Instances, truth: Instances, moved: bool) -> None:
        image = len(self._changes)
        if self.clean is self:
            self._found.append(found_objects(confident, truth, self.threshold))
        else:
            truth = self.clean.truths[image]
        self._changes.append(changes(self.clean._found[image], confident, truth))
        self._moved |= moved


def _compact(matches: Matches) -> Matches:
    """An attack has many steps, and all are held until the last image is read."""
    return matches._replace(scores=matches.scores.astype(np.float32))
