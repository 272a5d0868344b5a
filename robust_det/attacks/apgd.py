"""Projected gradient ascent with no step size to choose."""

from typing import Any

from torch import Tensor

from robust_det.attacks.base import PixelAttack
from robust_det.attacks.loop import Schedule, ascend
from robust_det.attacks.outcome import Outcome
from robust_det.core.instances import Instances
from robust_det.detectors.pipeline import Pipeline
from robust_det.estimator import RobustDetector
from robust_det.objectives import Fabricate, Mislabel


class APGD(PixelAttack):
    """The strongest single attack here. It takes `steps` gradients for each of `restarts` runs.

    Every gradient is taken at an image already rounded to 8 bits, and the iterate kept is the one whose
    real detections are worst. With `keep="objective"` it is the one with the highest objective, which is
    the default where the aim is not a lower AP: for `fabricate`, and `mislabel` with a chosen class.
    """

    attack_params = [  # noqa: RUF012
        *PixelAttack.attack_params,
        *("steps", "objective", "momentum", "random_start", "restarts", "keep"),
    ]

    def __init__(
        self,
        estimator: RobustDetector,
        eps: float | None = None,
        *,
        norm: Any = "inf",
        steps: int = 10,
        objective: Any = None,
        momentum: float = Schedule.momentum,
        random_start: bool = False,
        restarts: int = 1,
        keep: str | None = None,
        quantize: bool = True,
    ) -> None:
        super().__init__(estimator, eps, norm=norm, quantize=quantize)
        self.steps, self.objective, self.momentum = steps, objective, momentum
        self.random_start, self.restarts, self.keep = random_start, restarts, keep
        self._schedule()

    def _schedule(self) -> Schedule:
        if self.keep not in (None, "detections", "objective"):
            raise ValueError(f"keep must be 'detections' or 'objective', not {self.keep!r}")
        return Schedule(self.steps, self.restarts, self.random_start, self.momentum)

    def _attack(
        self, pipeline: Pipeline, images: list[Tensor], targets: list[Instances], masks: list[Any]
    ) -> list[Outcome]:
        aim = pipeline.objective
        beside_ap = isinstance(aim, Fabricate) or (
            isinstance(aim, Mislabel) and aim.label is not None
        )
        by_objective = self.keep == "objective" if self.keep else beside_ap
        results = ascend(
            pipeline, self._spaces(images, targets, masks), self._schedule(), by_objective
        )
        return [outcome for outcome, _ in results]
