"""Resize, normalise and pad: differentiable, out of place, and the same when scripted or exported."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def resize_within(image: Tensor, min_size: int, max_size: int) -> Tensor:
    """Scale a (C, H, W) image to the size that torchvision's eager mode gives.

    That size is the floor of a float64 product. Integers and float32 each differ from it by a pixel
    now and then, and exporters keep float64 only in tensors with a dimension, so the arithmetic is done in those.
    """
    height = torch.ones(image.shape[-2], dtype=torch.float64, device="cpu").sum(0, keepdim=True)
    width = torch.ones(image.shape[-1], dtype=torch.float64, device="cpu").sum(0, keepdim=True)
    scale = torch.minimum(
        torch.full_like(height, min_size) / torch.minimum(height, width),
        torch.full_like(height, max_size) / torch.maximum(height, width),
    )
    return _resize_to(
        image, (height * scale).floor().clamp(min=1), (width * scale).floor().clamp(min=1)
    )


@torch.jit.script_if_tracing  # a trace would record the example's size as a constant
def _resize_to(image: Tensor, height: Tensor, width: Tensor) -> Tensor:
    size = [
        torch.jit.annotate(int, height.long()[0].item()),
        torch.jit.annotate(int, width.long()[0].item()),
    ]
    return F.interpolate(image[None], size=size, mode="bilinear", align_corners=False)[0]


def resize(
    image: Tensor, height: int, width: int, mode: str = "bilinear", antialias: bool = False
) -> Tensor:
    return F.interpolate(
        image[None], [height, width], mode=mode, align_corners=False, antialias=antialias
    )[0]


def normalize(image: Tensor, mean: list[float], std: list[float]) -> Tensor:
    shift = torch.tensor(mean, dtype=image.dtype, device=image.device)
    spread = torch.tensor(std, dtype=image.dtype, device=image.device)
    return (image - shift[:, None, None]) / spread[:, None, None]


def round_up(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor * divisor


def pad_and_stack(images: list[Tensor], divisor: int) -> Tensor:
    """Pad below and to the right. Copying into a blank batch would cut the gradient under tracing."""
    height = round_up(max([image.shape[-2] for image in images]), divisor)
    width = round_up(max([image.shape[-1] for image in images]), divisor)
    return torch.stack(
        [F.pad(x, [0, width - x.shape[-1], 0, height - x.shape[-2]]) for x in images]
    )


def scale_boxes(boxes: Tensor, old: tuple[int, ...], new: tuple[int, ...]) -> Tensor:
    """Move (..., 4) xyxy boxes from one (height, width) to another, rounding as torchvision does."""
    ratio = boxes.new_tensor([new[1], new[0]] * 2) / boxes.new_tensor([old[1], old[0]] * 2)
    return boxes * ratio


class DetectionTransform(nn.Module):
    """What torchvision's detectors do to their input. Takes (C, H, W) images; returns a batch and sizes."""

    def __init__(
        self,
        min_size: int,
        max_size: int,
        mean: list[float],
        std: list[float],
        size_divisible: int = 32,
        fixed_size: tuple[int, int] | None = None,
    ) -> None:
        super().__init__()
        self.min_size, self.max_size = min_size, max_size
        self.mean, self.std = [float(value) for value in mean], [float(value) for value in std]
        self.size_divisible = size_divisible
        self.fixed_width, self.fixed_height = fixed_size or (0, 0)

    def resize(self, image: Tensor) -> Tensor:
        if self.fixed_width > 0:
            return resize(image, self.fixed_height, self.fixed_width)
        return resize_within(image, self.min_size, self.max_size)

    def forward(self, images: list[Tensor]) -> tuple[Tensor, list[tuple[int, int]]]:
        resized = [self.resize(normalize(image, self.mean, self.std)) for image in images]
        sizes = [(image.shape[-2], image.shape[-1]) for image in resized]
        return pad_and_stack(resized, self.size_divisible), sizes
