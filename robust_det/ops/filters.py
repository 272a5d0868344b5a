"""Operations on each pixel's neighbourhood."""

import torch
from torch import Tensor
from torch.nn import functional as F

from robust_det.ops.arguments import (
    Parameter,
    as_batch,
    as_tensor,
    blend,
    pair_per_image,
    per_image,
)


def adjust_sharpness(img: Tensor, sharpness_factor: Parameter) -> Tensor:
    batch = as_batch(img)
    factor = per_image(sharpness_factor, batch, "sharpness_factor", 0.0)
    if batch.shape[2] <= 2 or batch.shape[3] <= 2:
        return (batch + 0 * factor).view_as(img)
    # Pillow's smoothing: weight 5 in the centre and 1 around it, with the border left alone.
    change = (F.avg_pool2d(batch, 3, 1) - batch[:, :, 1:-1, 1:-1]) * (9 / 13)
    return blend(batch, batch + F.pad(change, [1, 1, 1, 1]), factor).view_as(img)


def gaussian_blur(img: Tensor, kernel_size: Parameter, sigma: Parameter | None = None) -> Tensor:
    """`kernel_size` and `sigma` are one value or (x, y). For a sigma for each image, give (N, 1) or (N, 2)."""
    batch = as_batch(img)
    sizes = as_tensor(kernel_size, batch).reshape(-1).expand(2)
    if bool((sizes % 2 != 1).any()) or bool((sizes < 1).any()):
        raise ValueError("kernel_size must be odd and positive")
    if sigma is None:
        spread = pair_per_image(sizes * 0.15 + 0.35, batch, "sigma", True)
    else:
        spread = pair_per_image(as_tensor(sigma, batch), batch, "sigma", True)
    if bool((spread <= 0).any()):
        raise ValueError("sigma must be above 0")
    width, height, channels = int(sizes[0]), int(sizes[1]), batch.shape[1]
    planes = F.pad(
        batch, [width // 2, width // 2, height // 2, height // 2], mode="reflect"
    ).flatten(0, 1)
    planes = F.conv2d(
        planes, _kernels(width, spread[:, 0], channels)[:, None, None, :], groups=len(planes)
    )
    planes = F.conv2d(
        planes, _kernels(height, spread[:, 1], channels)[:, None, :, None], groups=len(planes)
    )
    return planes.view_as(img)


def _kernels(size: int, sigma: Tensor, channels: int) -> Tensor:
    offsets = torch.arange(size, dtype=sigma.dtype, device=sigma.device) - size // 2
    return (
        (-0.5 * (offsets / sigma.clamp(min=1e-3)[:, None]) ** 2)
        .softmax(1)
        .repeat_interleave(channels, 0)
    )
