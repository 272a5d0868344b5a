"""torchvision's functional transforms, differentiable in the image and in their parameters.

Images are floating-point (C, H, W) or (N, C, H, W) tensors in [0, 1]. A parameter is a number, a tensor,
or one value for each image. Every function can be compiled with `torch.jit.script`.
"""

from robust_det.ops.color import (
    adjust_brightness,
    adjust_contrast,
    adjust_gamma,
    adjust_hue,
    adjust_saturation,
    adjust_sharpness,
    autocontrast,
    gaussian_blur,
    posterize,
    solarize,
)
from robust_det.ops.geometry import affine, affine_boxes, rotate, rotate_boxes

__all__ = [
    "adjust_brightness",
    "adjust_contrast",
    "adjust_gamma",
    "adjust_hue",
    "adjust_saturation",
    "adjust_sharpness",
    "affine",
    "affine_boxes",
    "autocontrast",
    "gaussian_blur",
    "posterize",
    "rotate",
    "rotate_boxes",
    "solarize",
]
