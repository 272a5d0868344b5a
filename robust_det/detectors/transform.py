"""Resize, normalise and pad: differentiable, out of place, and alike when scripted or exported."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robust_det.ops.resizing import resize as resize


def resize_within(image: Tensor, min_size: int, max_size: int) -> Tensor:
    """Scale a (C, H, W) image to the size that torchvision's eager mode gives.

    That size is the floor of a float64 product. Integers and float32 each differ from it by a
    pixel now and then, and exporters keep float64 only in tensors with a dimension.
    """
    height = torch.ones(image.shape[-2], dtype=torch.float64, device="cpu").sum(0, keepdim=True)
    width = torch.ones(image.shape[-1], dtype=torch.float64, device="cpu").sum(0, keepdim=True)
    scale = torch.minimum(
        torch.full_like(height, min_size) / torch.minimum(height, width),
        torch.full_like(height, max_size) / torch.maximum(height, width),
    )
    height = (height * scale).floor().clamp(min=1)
    width = (width * scale).floor().clamp(min=1)
    return _resize_to(image, height, width)


@torch.jit.script_if_tracing  # a trace would record the example's size as a constant
def _resize_to(image: Tensor, height: Tensor, width: Tensor) -> Tensor:
    size = [
        torch.jit.annotate(int, height.long()[0].item()),
        torch.jit.annotate(int, width.long()[0].item()),
    ]
    return F.interpolate(image[None], size=size, mode="bilinear", align_corners=False)[0]


def constant(values: list[float], like: Tensor) -> Tensor:
    """Return `values` as a cached, read-only tensor like `like`. An upload on each call would stall a GPU."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a test that stands alone)
        if not (torch.jit.is_tracing() or torch.compiler.is_compiling()):
            return _uploaded(tuple(values), like.dtype, like.device)
    return torch.tensor(values, dtype=like.dtype, device=like.device)


@lru_cache(4096)
def _uploaded(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a later call may need it in a graph
        return torch.tensor(values, dtype=dtype, device=device)


def normalize(image: Tensor, mean: list[float], std: list[float]) -> Tensor:
    return (image - constant(mean, image)[:, None, None]) / constant(std, image)[:, None, None]


def luma(image: Tensor) -> Tensor:
    """Convert to (1, H, W) grey as Pillow and OpenCV do, in a form that leaves a grey image unchanged."""
    if image.shape[-3] == 1:
        return image
    red = image.narrow(-3, 0, 1)
    green = image.narrow(-3, 1, 1)
    blue = image.narrow(-3, 2, 1)
    return green + 0.299 * (red - green) + 0.114 * (blue - green)


def round_up(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor * divisor


def pad_and_stack(images: list[Tensor], divisor: int) -> Tensor:
    """Pad below and to the right. Copying into a blank batch would cut the gradient under tracing."""
    height = round_up(max([image.shape[-2] for image in images]), divisor)
    width = round_up(max([image.shape[-1] for image in images]), divisor)
    padded = [F.pad(x, [0, width - x.shape[-1], 0, height - x.shape[-2]]) for x in images]
    return torch.stack(padded)


def scale_boxes(boxes: Tensor, old: Sequence[float], new: Sequence[float]) -> Tensor:
    """Move (..., 4) xyxy boxes from one (height, width) to another, rounding like torchvision."""
    ratio = constant([new[1], new[0]] * 2, boxes) / constant([old[1], old[0]] * 2, boxes)
    return boxes * ratio


class DetectionTransform(nn.Module):
    """The input transform of torchvision's detectors: from (C, H, W) images to a batch and sizes.

    Args:
        min_size: the shorter side after resizing.
        max_size: the upper limit on the longer side.
        mean: subtracted from each channel.
        std: divides each channel.
        size_divisible: the batch is padded to a multiple of this.
        fixed_size: (width, height) to resize to, in place of the two limits.
        grey: whether the model takes the luma of an RGB image.

    Examples:
        >>> DetectionTransform(40, 80, [0.5], [0.2])([torch.rand(3, 20, 30)])[1]
        [(40, 60)]
    """

    def __init__(
        self,
        min_size: int,
        max_size: int,
        mean: list[float],
        std: list[float],
        size_divisible: int = 32,
        fixed_size: tuple[int, int] | None = None,
        grey: bool = False,
    ) -> None:
        super().__init__()
        self.min_size = min_size
        self.max_size = max_size
        self.mean = [float(value) for value in mean]
        self.std = [float(value) for value in std]
        self.size_divisible = size_divisible
        self.fixed_width, self.fixed_height = fixed_size or (0, 0)
        self.grey = grey

    def resize(self, image: Tensor) -> Tensor:
        if self.fixed_width > 0:
            return resize(image, self.fixed_height, self.fixed_width)
        return resize_within(image, self.min_size, self.max_size)

    def resized_size(self, height: int, width: int) -> tuple[int, int]:
        if self.fixed_width > 0:
            return self.fixed_height, self.fixed_width
        scale = min(self.min_size / min(height, width), self.max_size / max(height, width))
        return max(int(height * scale), 1), max(int(width * scale), 1)

    def forward(self, images: list[Tensor]) -> tuple[Tensor, list[tuple[int, int]]]:
        if self.grey:
            images = [luma(image) for image in images]
        resized = [self.resize(normalize(image, self.mean, self.std)) for image in images]
        sizes = [(image.shape[-2], image.shape[-1]) for image in resized]
        return pad_and_stack(resized, self.size_divisible), sizes
