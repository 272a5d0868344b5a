"""What an attack made of one image, and what that cost."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from robust_det.core.instances import Instances
from robust_det.core.padded import InstanceBatch
from robust_det.detectors.steps import Step, StepBatch

_SPENT = 1e-6  # an objective this near 0 has nothing left to gain


@dataclass
class Outcome:
    image: Tensor
    target: Instances | None = None  # where the objects now are, if the attack moves them
    trace: list[Instances] = field(default_factory=list)  # detections after 0, 1, ... steps
    values: list[float] = field(default_factory=list)  # the objective at each gradient
    gradients: int = 0
    nan_gradients: int = 0
    zero_gradients: int = 0
    queries: int = 0  # forward passes beyond those of the gradients
    parameters: dict[str, float] = field(default_factory=dict)

    def count(self, health: list[Tensor]) -> None:
        """Take in what `gradient_health` gave at each step."""
        self.gradients += len(health)
        if health:
            values, nan, zero = torch.stack(health).T.tolist()
            self.values += values
            self.nan_gradients += int(sum(nan))
            self.zero_gradients += int(sum(zero))

    def add_effort(self, other: "Outcome") -> None:
        for name in ("gradients", "nan_gradients", "zero_gradients", "queries"):
            setattr(self, name, getattr(self, name) + getattr(other, name))


def gradient_health(step: Step | StepBatch, target: Instances | InstanceBatch) -> Tensor:
    """The objective, whether the gradient is NaN, and whether it is zero with something to gain."""
    has_objects = target.valid.any(1) if isinstance(target, InstanceBatch) else len(target) > 0
    steepest = step.gradient.abs().amax((-3, -2, -1))
    zero = (steepest == 0) & (step.value.abs() > _SPENT) & has_objects
    return torch.stack([step.value, ~steepest.isfinite(), zero], -1)
