"""Projected gradient ascent with no step size to choose."""

from typing import Literal

from robust_det.attacks.base import Batch, Batched, PixelAttack
from robust_det.attacks.loop import Schedule, ascend, by_detections, by_objective
from robust_det.attacks.outcome import Outcome
from robust_det.core import defaults
from robust_det.core.options import Count, Natural, Share
from robust_det.core.registry import ATTACKS
from robust_det.detectors.detector import Detector


@ATTACKS.register("apgd")
class APGD(Batched, PixelAttack):
    """Gradient ascent with momentum on any objective, keeping the best iterate.

    Every gradient is taken at an image already rounded to 8 bits.

    Args:
        estimator, eps, norm, quantize: as for `PixelAttack`.
        steps: gradients for each run.
        objective: by default the estimator's, or else "ap".
        momentum: the share of the last step's direction that the next one keeps.
        random_start: whether the first run starts from noise, as later ones do.
        restarts: runs in all.
        early_stop: stop on an image once none of its objects is found.
        keep: the iterate whose "detections" are worst, or whose "objective" is highest. The
            second is the default for an objective that does not aim at a lower AP.

    Examples:
        >>> attacked = APGD(detector, eps=2 / 255, objective="vanish").generate(x, y)
    """

    steps: Natural = defaults.STEPS
    objective: object = None
    momentum: Share = Schedule.momentum
    random_start: bool = False
    restarts: Count = 1
    early_stop: bool = False
    keep: Literal["detections", "objective"] | None = None

    def run(self, detector: Detector, batch: Batch) -> list[Outcome]:
        lowers_ap = getattr(detector.objective, "lowers_ap", True)
        keep = self.keep or ("detections" if lowers_ap else "objective")
        judge = by_detections if keep == "detections" else by_objective
        schedule = Schedule(
            self.steps, self.restarts, self.random_start, self.momentum, early_stop=self.early_stop
        )
        return [outcome for outcome, _ in ascend(detector, self.spaces(batch), schedule, judge)]
