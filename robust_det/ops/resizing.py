"""Resizes an image, alike on every device."""

import torch
from torch import Tensor
from torch.nn import functional as F


def resize(
    image: Tensor, height: int, width: int, mode: str = "bilinear", antialias: bool = False
) -> Tensor:
    """Resize a (C, H, W) image. With `antialias` it shrinks as in Pillow, and otherwise as in OpenCV."""
    size = [height, width]
    if not (torch.jit.is_scripting() or torch.jit.is_tracing()) and list(image.shape[1:]) == size:
        return image
    batch = image[None]
    # CUDA keeps the filter in shared memory, which a 47-fold bicubic shrink fills in float32.
    if antialias and image.is_cuda and max(image.shape[1] / height, image.shape[2] / width) > 16:
        batch = batch.cpu()
    resized = F.interpolate(batch, size, mode=mode, align_corners=False, antialias=antialias)
    return resized[0].to(image.device)
