"""Runs ART's preprocessors on (3, H, W) images in [0, 1], with a gradient through each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from art.defences import preprocessor as art_defenses
from art.defences.preprocessor.preprocessor import Preprocessor, PreprocessorPyTorch
from torch import Tensor

from robust_det.core.specs import is_reference, parse_options, resolve_reference

_UNIT = {"clip_values": (0.0, 1.0)}
NAMED: dict[str, tuple[type, dict[str, Any]]] = {
    "jpeg": (art_defenses.JpegCompression, _UNIT | {"quality": 75}),
    "smoothing": (art_defenses.SpatialSmoothing, _UNIT | {"window_size": 3}),
    "squeezing": (art_defenses.FeatureSqueezing, _UNIT | {"bit_depth": 4}),
    "gaussian": (
        art_defenses.GaussianAugmentation,
        _UNIT | {"sigma": 0.03, "augmentation": False, "apply_predict": True},
    ),
}


class _Function(PreprocessorPyTorch):
    """A user's function on (N, 3, H, W) tensors. Where it gives no gradient, the identity stands in (BPDA)."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor, y: Any = None) -> tuple[Tensor, Any]:
        return self.function(x), y


def read_defense(defense: Any) -> Preprocessor:
    """From an ART preprocessor, a function on tensors, `jpeg:quality=50` or `package.module:name`."""
    if isinstance(defense, str) and defense.partition(":")[0] in NAMED:
        name, options = parse_options(defense)
        kind, defaults = NAMED[name]
        try:
            return kind(**defaults | options)
        except (TypeError, ValueError) as error:
            raise ValueError(f"bad option for the defense {name}: {error}") from None
    if isinstance(defense, str) and is_reference(defense):
        defense = resolve_reference(defense)
    if isinstance(defense, type):
        defense = defense()
    if isinstance(defense, Preprocessor):
        return defense
    if not callable(defense):
        raise ValueError(
            f"unknown defense {defense!r}; use {', '.join(NAMED)} or package.module:name"
        )
    return _Function(defense)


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
        in_torch = isinstance(self.defense, PreprocessorPyTorch)
        channels_first = getattr(self.defense, "channels_first", in_torch or self.channels_first)
        declared = getattr(self.defense, "clip_values", None)
        if declared is None:
            declared = (0, 1) if in_torch else self.clip_values
        low, high = float(np.min(declared[0])), float(np.max(declared[1]))
        x = (image if channels_first else image.permute(1, 2, 0))[None] * (high - low) + low
        out = (
            self._through_torch(x) if in_torch else _ThroughNumpy.apply(x, self.defense, low, high)
        )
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


class _ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, defense: Any, low: float, high: float) -> Tensor:
        ctx.defense, ctx.x = defense, x.detach().cpu().numpy().copy()
        pixels = ctx.x.copy()
        if isinstance(defense, art_defenses.JpegCompression):
            # It refuses pixels out of range and truncates to 8 bits, which would turn a stray 1e-7 into a level.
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
