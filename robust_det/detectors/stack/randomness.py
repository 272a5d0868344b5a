"""Seeds a random model, and averages its gradient over several draws."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.padded import ImageBatch, InstanceBatch
from robust_det.core.randomness import seeded
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.stack.base import Draw, Losses, Request, WrappingAdapter
from robust_det.detectors.steps import StepBatch

Result = TypeVar("Result")


class Seeded(WrappingAdapter):
    """Runs a random model on one image at a time, each under a seed of its own."""

    def __init__(self, inner: Adapter, draw: Draw) -> None:
        super().__init__(inner)
        self._draw = draw

    def detect(self, images: list[Tensor]) -> list[Instances]:
        return [self._run(self.inner.detect, image) for image in images]

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        return [self._run(self.inner.candidates, image) for image in images]

    def features(self, images: list[Tensor]) -> list[list[Tensor]]:
        return [self._run(self.inner.features, image) for image in images]

    def losses(self, images: list[Tensor], targets: list[Instances]) -> Losses:
        pairs = zip(images, targets, strict=True)
        return [self._run(self.inner.losses, image, [target]) for image, target in pairs]

    def _run(self, method: Callable[..., list[Result]], image: Tensor, *rest: object) -> Result:
        with seeded(self._draw.seed_for(image, "model"), image.device):
            return method([image], *rest)[0]


class Averaged(WrappingAdapter):
    """Averages the step over one adapter for each draw: expectation over transformation (EOT)."""

    def __init__(self, draws: Sequence[WrappingAdapter]) -> None:
        super().__init__(draws[0])
        self._draws = draws

    def step(self, images: ImageBatch, targets: InstanceBatch, request: Request) -> StepBatch:
        # Each draw has its own backward pass, so that only one graph is in memory at a time.
        return StepBatch.mean([draw.step(images, targets, request) for draw in self._draws])
