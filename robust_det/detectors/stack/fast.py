"""Takes gradients through the model's fast copy, in the chosen precision."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.padded import CandidateBatch, ImageBatch, InstanceBatch
from robust_det.core.randomness import GLOBAL_STATE
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.stack.base import Losses, Request, WrappingAdapter
from robust_det.detectors.steps import StepBatch
from robust_det.detectors.wrappers.user_code import differentiable

_LOSS_SCALES = (2.0**12, 2.0**4, 2.0**20)


class Fast(WrappingAdapter):
    """Runs the model's adapter so that its outputs can be differentiated.

    Args:
        in_precision: returns the adapter whose copy of the model has weights of this type.
        half: the type for autocast, or None for full precision.
        device: where the model runs.
        crosses_user_code: whether steps that block the gradient get a stand-in.
    """

    def __init__(
        self,
        in_precision: Callable[[torch.dtype | None], Adapter],
        half: torch.dtype | None,
        device: torch.device,
        crosses_user_code: bool,
    ) -> None:
        super().__init__(in_precision(half))
        self._in_precision = in_precision
        self._half = half
        self._device = device
        self._crosses_user_code = crosses_user_code

    def detect(self, images: list[Tensor]) -> list[Instances]:
        return self._in_precision(None).detect(images)

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        with self._differentiating():
            return self.inner.candidates(images)

    def candidate_batch(self, images: ImageBatch) -> CandidateBatch:
        with self._differentiating():
            return self.inner.candidate_batch(images)

    def features(self, images: list[Tensor]) -> list[list[Tensor]]:
        with self._differentiating():
            return self.inner.features(images)

    def losses(self, images: list[Tensor], targets: list[Instances]) -> Losses:
        with self._differentiating():
            return self.inner.losses(images, targets)

    @contextmanager
    def _differentiating(self) -> Iterator[None]:
        autocast = torch.autocast(self._device.type, self._half, enabled=self._half is not None)
        with GLOBAL_STATE, differentiable(self.model, self._crosses_user_code), autocast:
            yield


class LossScaled(WrappingAdapter):
    """Scales the loss for float16, which has a narrow range.

    An image whose gradient underflows or overflows even so is tried with other scales, and then
    in float32.
    """

    inner: WrappingAdapter

    def __init__(self, inner: WrappingAdapter, in_float32: Callable[[], WrappingAdapter]) -> None:
        super().__init__(inner)
        self._in_float32 = in_float32

    def step(self, images: ImageBatch, targets: InstanceBatch, request: Request) -> StepBatch:
        batch = self.inner.step(images, targets, replace(request, loss_scale=_LOSS_SCALES[0]))
        for scale in (*_LOSS_SCALES[1:], 1.0):
            failed_rows = self._failed_rows(batch.gradient, images)
            if not failed_rows:
                break
            adapter = self._in_float32() if scale == 1 else self.inner
            retry = replace(request, loss_scale=scale)
            steps = batch.each(images.shapes)
            for row in failed_rows:
                (steps[row],) = adapter.steps([images.each()[row]], [targets.given[row]], retry)
            batch = StepBatch.of(steps)
        return batch

    def _failed_rows(self, gradients: Tensor, images: ImageBatch) -> list[int]:
        """List the images whose gradient is not finite, or is zero in most of the pixels that are read."""
        # A strong downscale reads only some pixels, and the others rightly have no gradient.
        pixels_read = {
            shape: min(self.resize(gradients.new_zeros(shape)).numel(), math.prod(shape))
            for shape in set(images.shapes)
        }
        is_finite = gradients.isfinite().flatten(1).all(1)
        nonzero_counts = (gradients.count_nonzero((1, 2, 3)) * is_finite).tolist()
        return [
            row
            for row, shape in enumerate(images.shapes)
            if nonzero_counts[row] <= pixels_read[shape] // 2
        ]
