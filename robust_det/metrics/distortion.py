"""Measures how visible a change of an image is, by PSNR and SSIM. Images are (C, H, W) in [0, 1]."""

import math

import torch
from torch import Tensor

# The constants of Wang et al., "Image Quality Assessment: From Error Visibility to Structural
# Similarity", 2004: a Gaussian window of 11 pixels with a sigma of 1.5, and two stabilisers.
_GAUSSIAN = [math.exp(-0.5 * (offset / 1.5) ** 2) for offset in range(-5, 6)]
_WINDOW = [weight / sum(_GAUSSIAN) for weight in _GAUSSIAN]
_C1 = 0.01**2
_C2 = 0.03**2


def psnr(l2: float, values: int) -> float | None:
    """Return the PSNR in dB of a change with this L2 norm. None stands for infinity, at no change."""
    return 10 * math.log10(values / l2**2) if l2 else None


def ssim(clean: Tensor, changed: Tensor) -> float | None:
    """Return the mean SSIM over channels and windows, or None if no window fits in the image."""
    if min(clean.shape[1:]) < len(_WINDOW):
        return None
    # One channel at a time fits in a CPU's cache, which halves the time.
    by_channel = list(map(_channel_ssim, clean.float(), changed.float()))
    return float(torch.stack(by_channel).mean())


def _channel_ssim(clean: Tensor, changed: Tensor) -> Tensor:
    """Compute SSIM as its distance from 1, which stays exact in float32 for a faint change."""
    change = changed - clean
    products = torch.stack([clean, changed, clean**2 + changed**2, change**2])
    clean_mean, changed_mean, mean_of_squares, mean_squared_change = _local_means(products)
    squared_means = clean_mean**2 + changed_mean**2
    squared_shift = (changed_mean - clean_mean) ** 2
    sum_of_variances = mean_of_squares - squared_means
    variance_of_change = mean_squared_change - squared_shift
    luminance = 1 - squared_shift / (squared_means + _C1)
    structure = 1 - variance_of_change / (sum_of_variances + _C2)
    return (luminance * structure).mean()


def _local_means(maps: Tensor) -> Tensor:
    """Average under each whole window. A convolution would be slower, and rounded to TF32 on a GPU."""
    for axis in (-1, -2):
        length = maps.shape[axis] - len(_WINDOW) + 1
        total = maps.narrow(axis, 0, length) * _WINDOW[0]
        for offset in range(1, len(_WINDOW)):
            total.add_(maps.narrow(axis, offset, length), alpha=_WINDOW[offset])
        maps = total
    return maps
