"""Runs one of ART's preprocessors on a (3, H, W) image in [0, 1], with a gradient through it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from art.defences.preprocessor import JpegCompression
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from torch import Tensor, nn

from robust_det.core.fingerprint import Fingerprint
from robust_det.core.randomness import GLOBAL_STATE


@dataclass(frozen=True)
class Stage:
    """A preprocessor, fed the layout and range that it declares.

    One that declares neither gets what ART's detectors give it: NCHW in [0, 1] if it is written in
    PyTorch, and otherwise the caller's `channels_first` and `clip_values`.
    """

    defense: Any
    channels_first: bool
    clip_values: tuple[float, float]

    def __call__(self, image: Tensor) -> Tensor:
        weights = [weight for module in self._cached_modules for weight in module.parameters(False)]
        with _frozen(self._cached_modules, weights):
            return self._run(image.to(weights[0].device) if weights else image).to(image.device)

    @cached_property
    def _cached_modules(self) -> list[nn.Module]:
        return list(Fingerprint({"defense": self.defense}, read_tensor=id).modules.values())

    def _run(self, image: Tensor) -> Tensor:
        in_torch = isinstance(self.defense, PreprocessorPyTorch)
        channels_first = getattr(self.defense, "channels_first", in_torch or self.channels_first)
        declared = getattr(self.defense, "clip_values", None)
        if declared is None:
            declared = (0, 1) if in_torch else self.clip_values
        low, high = float(np.min(declared[0])), float(np.max(declared[1]))
        x = (image if channels_first else image.permute(1, 2, 0))[None] * (high - low) + low
        numpy_arguments = self.defense, low, high
        out = self._through_torch(x) if in_torch else _ThroughNumpy.apply(x, *numpy_arguments)
        out = (out[0] - low) / (high - low)
        return out if channels_first else out.permute(2, 0, 1)

    def _through_torch(self, x: Tensor) -> Tensor:
        out = _same_shape(self.defense.forward(x, None)[0], x, self.defense).to(x)
        if not x.requires_grad:
            return out
        estimates = type(self.defense).estimate_forward is not PreprocessorPyTorch.estimate_forward
        if out.requires_grad and not estimates:
            # Rounding stays on the graph but hands back zeros, so there too the identity stands in.
            arrived: list[Tensor] = []
            out.register_hook(arrived.append)
            x.register_hook(lambda gradient: torch.where(gradient.any(), gradient, arrived.pop()))
            return out
        surrogate = self.defense.estimate_forward(x) if estimates else x
        return out.detach() + (surrogate - surrogate.detach())


@contextmanager
def _frozen(modules: Sequence[nn.Module], weights: Sequence[Tensor]) -> Iterator[None]:
    """In eval mode and without weight gradients, so that the caller's modules learn nothing."""
    with GLOBAL_STATE:
        training = [module for module in modules if module.training]
        trainable = [weight for weight in weights if weight.requires_grad]

        def switch(on: bool) -> None:
            for module in training:
                module.training = on
            for weight in trainable:
                weight.requires_grad_(on)

        switch(False)
        try:
            yield
        finally:
            switch(True)


class _ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, defense: Any, low: float, high: float) -> Tensor:
        ctx.defense, ctx.x = defense, x.detach().cpu().numpy().copy()
        pixels = ctx.x.copy()
        if isinstance(defense, JpegCompression):
            # It refuses pixels out of range, and truncates: a stray 1e-7 would cost a level.
            levels = np.clip(np.rint((pixels - low) / (high - low) * 255) + 0.25, 0, 255)
            pixels = levels / 255 * (high - low) + low
        out = np.ascontiguousarray(defense(pixels, None)[0])
        return torch.tensor(_same_shape(out, x, defense), dtype=x.dtype, device=x.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        estimate = ctx.defense.estimate_gradient(ctx.x, gradient.cpu().numpy().copy())
        return gradient.new_tensor(np.ascontiguousarray(estimate)), None, None, None


def _same_shape(out: Any, x: Tensor, defense: Any) -> Any:
    if tuple(out.shape) != tuple(x.shape):
        raise ValueError(
            f"{type(defense).__name__} turned shape {tuple(x.shape)} into {tuple(out.shape)}; "
            "a defense must keep the shape, or the boxes would no longer fit"
        )
    return out
