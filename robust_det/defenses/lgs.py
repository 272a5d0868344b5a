"""A defense against patches, which darkens the parts of an image that change fastest."""

from dataclasses import dataclass
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor
from torch.nn import functional as F

from robust_det.core.options import Positive, Share

_TINY = 1e-12  # keeps the square root's gradient finite where the image is flat


@dataclass(frozen=True)
class LocalGradientSmoothing:
    """Local gradient smoothing (Naseer et al. 2019), against patches.

    Args:
        window, overlap: the side of the windows, and how far each overlaps the next, in pixels.
        threshold: the mean gradient, on a scale from 0 to 1, above which a window is smoothed.
        factor: how strongly it is smoothed.
    """

    window: Annotated[int, Meta(ge=2, le=1024)] = 15
    overlap: Annotated[int, Meta(ge=0, le=1023)] = 5
    threshold: Share = 0.1
    factor: Positive = 2.3

    def __post_init__(self) -> None:
        if self.overlap >= self.window:
            raise ValueError(f"lgs: overlap must be under the window's {self.window} pixels")

    def __call__(self, images: Tensor) -> Tensor:
        slope = _gradient_magnitude(images)
        return images * (1 - (self.factor * slope * self._busy_windows(slope)).clamp(0, 1))

    @torch.no_grad()
    def _busy_windows(self, slope: Tensor) -> Tensor:
        """Return a mask of the pixels in a window whose mean is over the threshold."""
        stride, (height, width) = self.window - self.overlap, slope.shape[2:]
        # The last window of each row and column may pass the edge, and is averaged inside it.
        padded = F.pad(slope, (0, max(self.window - width, 0), 0, max(self.window - height, 0)))
        means = F.avg_pool2d(padded, self.window, stride, ceil_mode=True)
        square = slope.new_ones(1, 1, self.window, self.window)
        covered = F.conv_transpose2d((means > self.threshold).to(slope), square, stride=stride)
        return covered[..., :height, :width] > 0


def _gradient_magnitude(images: Tensor) -> Tensor:
    """Return the size of the grey image's gradient, scaled to run from 0 to 1 in each image."""
    down, across = torch.gradient(images.mean(1, keepdim=True), dim=(2, 3))
    size = (down.square() + across.square() + _TINY).sqrt()
    low, high = size.amin((2, 3), keepdim=True), size.amax((2, 3), keepdim=True)
    return (size - low) / (high - low).clamp(min=_TINY)
