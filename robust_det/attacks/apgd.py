"""Projected gradient ascent with no step size to choose."""

from functools import partial
from typing import Literal

from torch import Tensor

from robust_det.attacks.ascent import Schedule, ascend, by_detections, by_objective
from robust_det.attacks.base import Batch, Batched, PixelAttack
from robust_det.attacks.batch import Outcome
from robust_det.core import defaults
from robust_det.core.options import Natural, Share, SmallCount
from robust_det.core.padded import InstanceBatch
from robust_det.detectors.detector import Detector
from robust_det.detectors.steps import StepBatch
from robust_det.objectives.standard import Mislabel, as_targeted


class APGD(Batched, PixelAttack):
    """Gradient ascent with momentum on any objective, keeping the best iterate.

    Every gradient is taken at an image already rounded to 8 bits.

    Args:
        estimator, eps, norm, quantize: as for `PixelAttack`.
        steps: gradients per run.
        objective: by default the estimator's, or else "ap".
        momentum: the share of the last step's direction that the next one keeps.
        random_start: whether the first run starts from noise, as later ones do.
        restarts: the total number of runs.
        early_stop: stop on an image once none of its objects is found.
        keep: the iterate whose "detections" are worst, or whose "objective" is highest. The
            second is the default for an objective that does not aim at a lower AP. A targeted
            attack keeps the iterate with the most successes.

    Examples:
        >>> attacked = APGD(detector, eps=2 / 255, objective="vanish").generate(x, y)
    """

    steps: Natural = defaults.STEPS
    objective: object = None
    momentum: Share = Schedule.momentum
    random_start: bool = False
    restarts: SmallCount = 1
    early_stop: bool = False
    keep: Literal["detections", "objective"] | None = None

    def run(self, detector: Detector, batch: Batch) -> list[Outcome]:
        lowers_ap = getattr(detector.objective, "lowers_ap", True)
        keep = self.keep or ("detections" if lowers_ap else "objective")
        judge = by_detections if keep == "detections" else by_objective
        if self.keep is None and (targeted := as_targeted(detector.objective)):
            judge = partial(_by_success, targeted, detector.threshold)
        schedule = Schedule(
            self.steps, self.restarts, self.random_start, self.momentum, early_stop=self.early_stop
        )
        return [outcome for outcome, _ in ascend(detector, self.spaces(batch), schedule, judge)]


def _by_success(
    objective: Mislabel, threshold: float, step: StepBatch, moved: InstanceBatch, _: InstanceBatch
) -> Tensor:
    """Score an iterate by its number of mislabelled objects, breaking ties by the objective."""
    assert step.detections is not None
    return -objective.successes(step.detections, moved, threshold) - 1 / (2 - step.value)
