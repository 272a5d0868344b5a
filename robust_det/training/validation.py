"""Scores a model between two epochs, with the attacks that `evaluate` calls fgsm and pgd."""

from collections import defaultdict
from dataclasses import dataclass, replace

from tqdm.auto import tqdm

from robust_det.attacks.art_classes import FGSM, PGD
from robust_det.attacks.base import Batch
from robust_det.attacks.threat import Ball
from robust_det.data.dataset import Dataset
from robust_det.data.labels import ClassMatch
from robust_det.detectors.detector import Detector
from robust_det.estimator import RobustDetector
from robust_det.metrics.ap import average_precision
from robust_det.metrics.matching import Matches, matched
from robust_det.runs.distributed import ProcessGroup
from robust_det.training.history import Scores


@dataclass(frozen=True)
class Validation:
    dataset: Dataset
    classes: ClassMatch
    ball: Ball

    def scores(self, detector: Detector, group: ProcessGroup, progress: bool) -> Scores:
        """Each worker takes its share of the images, and all get the same figures."""
        detector = replace(detector, objective="training").pin()
        mine, size = range(group.rank, len(self.dataset), group.size), detector.batching.limit
        by_image: dict[int, dict[str, Matches]] = defaultdict(dict)
        failed = 0
        starts = range(0, len(mine), size)
        for start in tqdm(starts, "validating", leave=False, unit="batch", disable=not progress):
            failed += self._match(detector, mine[start : start + size], by_image)
        shares = group.gather((dict(by_image), failed))
        every = {row: each for share, _ in shares for row, each in share.items()}
        figures = {
            name: average_precision([every[row][name] for row in sorted(every)])
            for name in every[0]
        }
        return Scores(**figures, failed_gradients=sum(count for _, count in shares))

    def _match(self, detector: Detector, rows: range, into: dict[int, dict[str, Matches]]) -> int:
        """Returns the number of gradients that failed."""
        truths = [self.dataset.objects(row, self.classes) for row in rows]
        images = [self.dataset.image(row).to(detector.device, detector.dtype) for row in rows]
        batch, versions, failed = Batch.of(images, detector.targets(truths)), {"clean": images}, 0
        threat = {"eps": self.ball.eps, "norm": self.ball.norm, "quantize": True}
        for name, kind in (("fgsm", FGSM), ("pgd", PGD)):
            attack = kind.build(RobustDetector.around(detector), {}, threat)
            outcomes = attack.run_alone(detector, batch)
            failed += sum(each.nan_gradients + each.zero_gradients for each in outcomes)
            versions[name] = [each.image for each in outcomes]
        for name, shown in versions.items():
            answers = detector.detect(shown, "score")
            for row, found, truth in zip(rows, answers, truths, strict=True):
                into[row][name] = matched(found.numpy(), truth)
        return failed
