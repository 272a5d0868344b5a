"""A running average of a model's weights, which is more robust than the weights of any one update."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from robust_det.detectors.fit import batch_norms


class WeightAverage:
    """Averages all that training changes, over about the last `share` of the batches so far."""

    def __init__(self, model: nn.Module, share: float) -> None:
        self._share = share
        self._live = [weight.detach() for weight in model.parameters() if weight.requires_grad]
        self._live += running_statistics(model)
        self._average = [tensor.clone() for tensor in self._live]

    def state_dict(self) -> list[Tensor]:
        return self._average

    def load_state_dict(self, state: list[Tensor]) -> None:
        _copy(state, self._average)

    def update(self, batches_done: int) -> None:
        torch._foreach_lerp_(self._average, self._live, 1 / max(self._share * batches_done, 1))

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """Give the model the averaged weights inside the block."""
        latest = [tensor.clone() for tensor in self._live]
        _copy(self._average, self._live)
        try:
            yield
        finally:
            _copy(latest, self._live)


def running_statistics(model: nn.Module) -> list[Tensor]:
    """Return the means and variances of the batch norms that are not frozen."""
    buffers = (buffer for norm in batch_norms(model) if norm.training for buffer in norm.buffers())
    return [buffer for buffer in buffers if buffer.is_floating_point()]


def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
