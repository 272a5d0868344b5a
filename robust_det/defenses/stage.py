"""Runs one of ART's preprocessors on a (3, H, W) image in [0, 1], with a gradient through it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from art.defences.preprocessor import (
    FeatureSqueezing,
    GaussianAugmentation,
    JpegCompression,
    SpatialSmoothing,
)
from art.defences.preprocessor.preprocessor import Preprocessor, PreprocessorPyTorch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from robust_det.core.fingerprint import modules_in
from robust_det.core.instances import Instances, to_numpy
from robust_det.core.randomness import GLOBAL_STATE
from robust_det.defenses.resemblance import rejoined, with_gradient_of
from robust_det.defenses.straight_through import approximated, recorder, straight_through

_Targets = Sequence[Mapping[str, ArrayLike]] | None  # as a preprocessor returns them
Sample = tuple[Tensor, Instances]
"""An image as a preprocessor leaves it, and its objects."""
_KEEP_PIXELS_IN_PLACE = (FeatureSqueezing, GaussianAugmentation, JpegCompression, SpatialSmoothing)

MOVES_SHAPES = (
    "a preprocessor moves the boxes, and ART's preprocessors do not move masks or keypoints with "
    "them; give --boxes-only, or in Python leave `masks` and `keypoints` out of y"
)


@dataclass(frozen=True)
class Stage:
    """A preprocessor, fed the layout and range that it declares.

    One that declares neither gets what ART's detectors give it: NCHW in [0, 1] if it is written in
    PyTorch, and otherwise the caller's `channels_first` and `clip_values`.
    """

    defense: Preprocessor
    channels_first: bool
    clip_values: tuple[float, float]

    def __call__(self, image: Tensor, target: Instances) -> list[Sample]:
        """Return each sample that the preprocessor makes of the image, with the objects in it."""
        weights = [weight for module in self._cached_modules for weight in module.parameters(False)]
        with frozen(self._cached_modules, weights):
            samples = self._run(image.to(weights[0].device) if weights else image, target)
        return [(pixels.to(image.device), objects) for pixels, objects in samples]

    @cached_property
    def _cached_modules(self) -> list[nn.Module]:
        return modules_in(self.defense)

    def _run(self, image: Tensor, target: Instances) -> list[Sample]:
        in_torch = isinstance(self.defense, PreprocessorPyTorch)
        channels_first = getattr(self.defense, "channels_first", in_torch or self.channels_first)
        declared = getattr(self.defense, "clip_values", None)
        if declared is None:
            declared = (0, 1) if in_torch else self.clip_values
        low = float(np.min(declared[0]))
        high = float(np.max(declared[1]))
        x = (image if channels_first else image.permute(1, 2, 0))[None] * (high - low) + low
        y = {"boxes": target.boxes.to(x).clone(), "labels": target.labels.to(x.device, copy=True)}
        if in_torch:
            out, returned = self._through_torch(x, y)
        else:
            out, returned = self._through_numpy(x, y, low, high)
        targets = _returned_targets(returned, target, len(out))
        if out.shape[1:] != x.shape[1:] and targets[0] is target and len(target):
            raise ValueError(
                f"{_name(self.defense)} turned shape {tuple(x.shape)} into {tuple(out.shape)}; a "
                "defense must keep the shape, or be an ART preprocessor that returns the moved boxes"
            )
        images = (out - low) / (high - low)
        return list(zip(images if channels_first else images.movedim(3, 1), targets, strict=True))

    def _through_torch(self, x: Tensor, y: dict[str, Tensor]) -> tuple[Tensor, _Targets]:
        defense = self.defense
        name = _name(self.defense)
        if type(defense).estimate_forward is not PreprocessorPyTorch.estimate_forward:
            out, returned = defense.forward(x.detach().clone(), [y])
            if x.requires_grad:
                out = with_gradient_of(out.to(x), defense.estimate_forward(x))
            return approximated(out.to(x), f"{name}, by its estimate_forward"), returned
        out, returned = straight_through(defense.forward, x.clone(), [y])
        if x.requires_grad and out.shape == x.shape:
            return _identity_if_blocked(out.to(x), x, f"all of {name}"), returned
        return out.to(x), returned

    def _through_numpy(
        self, x: Tensor, y: dict[str, Tensor], low: float, high: float
    ) -> tuple[Tensor, _Targets]:
        defense = self.defense
        pixels = to_numpy(x).copy()
        if isinstance(defense, JpegCompression):
            # It refuses pixels out of range, and truncates: a stray 1e-7 would cost a level.
            levels = np.clip(np.rint((pixels - low) / (high - low) * 255) + 0.25, 0, 255)
            pixels = levels / 255 * (high - low) + low
        given = {name: to_numpy(column).copy() for name, column in y.items()}
        values, returned = defense(pixels, [given])
        out = x.new_tensor(np.ascontiguousarray(values))
        if not x.requires_grad:
            return out, returned
        if type(defense) in _KEEP_PIXELS_IN_PLACE:  # which spares the search below
            return approximated(with_gradient_of(out, x), f"all of {_name(defense)}"), returned
        # ART's default estimate is the identity, which is wrong if pixels or channels have moved.
        estimates = type(defense).estimate_gradient is not Preprocessor.estimate_gradient
        if not estimates and (joined := rejoined(out, [x])) is not None:
            return approximated(joined, f"all of {_name(defense)}"), returned
        step = f"{_name(defense)}, by its estimate_gradient"
        return approximated(_Estimated.apply(x, out, defense), step), returned


def _returned_targets(y: _Targets, target: Instances, count: int) -> list[Instances]:
    """Read the `y` that a preprocessor returned. Where nothing has moved, that is `target` itself."""
    if y is None:
        return [target] * count
    if len(y) not in (1, count):
        raise ValueError(f"a preprocessor returned {count} images and {len(y)} targets")
    targets = []
    for entry in y:
        boxes = torch.as_tensor(entry["boxes"], device=target.boxes.device)
        boxes = boxes.detach().to(target.boxes).reshape(-1, 4)
        labels = torch.as_tensor(entry["labels"], device=boxes.device).long()
        if torch.equal(boxes, target.boxes) and torch.equal(labels, target.labels):
            targets.append(target)
        elif target.iou_types:
            raise ValueError(MOVES_SHAPES)
        else:  # a crop may leave nothing of a box
            targets.append(Instances(boxes, labels)[(boxes[:, 2:] > boxes[:, :2]).all(1)])
    return targets * (count // len(targets))


def _identity_if_blocked(out: Tensor, x: Tensor, step: str) -> Tensor:
    """Use the identity where `out` has no gradient in `x`, or only zeros, as compiled code may."""
    record = recorder(step)
    arrived = list[Tensor]()

    def or_identity(gradient: Tensor) -> Tensor:
        if gradient.any() or not arrived[-1].any():
            return gradient
        record()
        return arrived[-1]

    out = out + 0 * x
    out.register_hook(arrived.append)
    x.register_hook(or_identity)
    return out


def _name(defense: object) -> str:
    function = getattr(defense, "function", defense)
    return getattr(function, "__name__", type(function).__name__)


@contextmanager
def frozen(modules: Sequence[nn.Module], weights: Sequence[Tensor]) -> Iterator[None]:
    """Switch to eval mode and turn off weight gradients, so that the caller's modules learn nothing."""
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


class _Estimated(torch.autograd.Function):
    """Gives a NumPy preprocessor's result the gradient that the preprocessor estimates."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, out: Tensor, defense: Preprocessor) -> Tensor:
        ctx.defense = defense
        ctx.x = to_numpy(x).copy()
        return out.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        estimate = ctx.defense.estimate_gradient(ctx.x, gradient.cpu().numpy().copy())
        total = gradient.new_tensor(np.ascontiguousarray(estimate)).sum(0, keepdim=True)
        return total, None, None
