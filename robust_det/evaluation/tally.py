"""One pass's records, read one at a time, and the figures that follow from them."""

from collections import Counter
from collections.abc import Collection

import numpy as np

from robust_det.core.instances import CONFIDENT, Instances
from robust_det.metrics.ap import average_precision
from robust_det.metrics.coco import CocoMetrics
from robust_det.metrics.matching import FATES, Matches, count_fates
from robust_det.runs.records import as_matches
from robust_det.runs.schema import Record

MOST_TRACED = 500
"""On more images, a suite's members record no AP by step, which would outweigh all else."""
EFFORT = ("gradients", "nan_gradients", "zero_gradients", "queries", "strayed", "seconds")


class Tally:
    """Each list has an entry for each image that was added."""

    def __init__(self, max_detections: int, labels: Collection[int]) -> None:
        self.coco = CocoMetrics(max_detections)
        self.labels = labels  # those that the data has
        self.truths: list[Instances] = []
        self.confident: list[Instances] = []
        self.matches: list[Matches] = []
        self.scores: list[float | None] = []  # the image score, or None after a failure
        self.errors: dict[int, str] = {}
        self.effort = Counter[str]()
        self.masked: list[bool] = []
        self.repeatable = True
        self.moved = False
        self.sizes: dict[str, list[float]] = {"linf": [], "l2": []}
        self._steps: list[list[Matches]] = []
        self._values: list[list[float | None]] = []

    def add(self, record: Record, truth: Instances) -> None:
        truth = record.truth.instances() if record.truth else truth
        found = record.detections()
        self.coco.add(found, truth)
        self.truths.append(truth)
        self.confident.append(found[found.scores >= CONFIDENT])
        self.matches.append(as_matches(record, truth.labels))
        self.scores.append(None if record.error else record.score)
        if record.error:
            self.errors[record.image] = record.error
        self.repeatable &= record.repeatable is not False
        self.moved |= record.moved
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
        count = max(map(len, self._steps))
        pairs = list(zip(self._steps, self.matches, strict=True))
        curve = [
            average_precision([steps[n] if n < len(steps) else last for steps, last in pairs])
            for n in range(count + 1)
        ]
        return curve if count else None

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

    def rates(self, clean: "Tally") -> dict[str, int | float | None] | None:
        """What became of the objects that the clean model finds, and false detections an image."""
        if self.moved:
            return None
        counts = Counter[str]()
        for images in zip(clean.confident, self.confident, clean.truths, strict=True):
            counts.update(count_fates(*images, labels=self.labels))
        objects = sum(counts[fate] for fate in FATES)
        return {
            "objects": objects,
            **{fate: counts[fate] / objects if objects else None for fate in FATES},
            "fabricated_per_image": counts["fabricated"] / len(self.confident),
        }


def _compact(matches: Matches) -> Matches:
    """An attack has many steps, and all are held until the last image is read."""
    return matches._replace(scores=matches.scores.astype(np.float32))
