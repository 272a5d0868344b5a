"""Operations on each pixel's colour, and on its neighbourhood."""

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


def adjust_brightness(img: Tensor, brightness_factor: Parameter) -> Tensor:
    batch = as_batch(img)
    factor = per_image(brightness_factor, batch, "brightness_factor", 0.0)
    return (batch * factor).clamp(0, 1).view_as(img)


def adjust_contrast(img: Tensor, contrast_factor: Parameter) -> Tensor:
    batch = as_batch(img)
    mean = _grey(batch).mean([1, 2, 3], keepdim=True)
    factor = per_image(contrast_factor, batch, "contrast_factor", 0.0)
    return blend(batch, mean, factor).view_as(img)


def adjust_saturation(img: Tensor, saturation_factor: Parameter) -> Tensor:
    batch = as_batch(img)
    grey = _grey(batch)
    factor = per_image(saturation_factor, batch, "saturation_factor", 0.0)
    return blend(batch, grey, factor).view_as(img)


def adjust_hue(img: Tensor, hue_factor: Parameter) -> Tensor:
    """Rotate the hue by a fraction of the circle. Any value is allowed, so that an optimiser may cross 0.5."""
    batch = as_batch(img)
    turn = per_image(hue_factor, batch, "hue_factor")
    if _channels(batch) == 1:
        return (batch + 0 * turn).view_as(img)
    red, green, blue = batch.split(1, 1)
    value = batch.amax(1, keepdim=True)
    chroma = value - batch.amin(1, keepdim=True)
    divisor = chroma.clamp(min=1e-12)  # grey has no hue, and any will do
    sextant = torch.where(value == green, (blue - red) / divisor + 2, (red - green) / divisor + 4)
    sextant = torch.where(value == red, (green - blue) / divisor, sextant) + 6 * turn
    phase = torch.cat([sextant + 5, sextant + 3, sextant + 1], 1) % 6
    return (value - chroma * torch.minimum(phase, 4 - phase).clamp(0, 1)).view_as(img)


def adjust_gamma(img: Tensor, gamma: Parameter, gain: Parameter = 1.0) -> Tensor:
    """Apply gamma correction. At black, where the slope is infinite for gamma under 1, the gradient is 0."""
    batch = as_batch(img)
    exponent = per_image(gamma, batch, "gamma", 0.0)
    powered = batch.clamp(min=1e-20) ** exponent * ((batch > 0) | (exponent == 0))
    return (per_image(gain, batch, "gain") * powered).clamp(0, 1).view_as(img)


def solarize(img: Tensor, threshold: Parameter) -> Tensor:
    """Invert the pixels from `threshold` up. The threshold gets the gradient of a sigmoid step 0.05 wide."""
    batch = as_batch(img)
    limit = per_image(threshold, batch, "threshold")
    soft = torch.sigmoid((batch.detach() - limit) / 0.05) * (1 - 2 * batch.detach())
    return (torch.where(batch >= limit, 1 - batch, batch) + (soft - soft.detach())).view_as(img)


def posterize(img: Tensor, bits: Parameter) -> Tensor:
    """Keep `bits` bits per channel, rounded to a whole number. The gradient is that of `img - 2**-bits / 2`."""
    batch = as_batch(img)
    depth = per_image(bits, batch, "bits", 0.0)
    levels = torch.exp2(depth.detach().round())
    exact = (batch.detach() * levels).floor().clamp(min=0).minimum(levels - 1) / levels
    average = batch - torch.exp2(-depth) / 2
    return (exact + (average - average.detach())).view_as(img)


def autocontrast(img: Tensor) -> Tensor:
    """Stretch each channel of each image to [0, 1]. A constant channel stays as it is."""
    batch = as_batch(img)
    low = batch.amin([2, 3], keepdim=True)
    spread = batch.amax([2, 3], keepdim=True) - low
    flat = spread == 0
    stretched = (batch - low.masked_fill(flat, 0)) / spread.masked_fill(flat, 1)
    return stretched.clamp(0, 1).view_as(img)


def _channels(batch: Tensor) -> int:
    if batch.shape[1] != 1 and batch.shape[1] != 3:
        raise ValueError(f"a colour operation needs 1 or 3 channels, not {batch.shape[1]}")
    return batch.shape[1]


def _grey(batch: Tensor) -> Tensor:
    if _channels(batch) == 1:
        return batch
    red, green, blue = batch.split(1, 1)
    return 0.2989 * red + 0.587 * green + 0.114 * blue


def adjust_sharpness(img: Tensor, sharpness_factor: Parameter) -> Tensor:
    batch = as_batch(img)
    factor = per_image(sharpness_factor, batch, "sharpness_factor", 0.0)
    if batch.shape[2] <= 2 or batch.shape[3] <= 2:
        return (batch + 0 * factor).view_as(img)
    # Pillow's smoothing: weight 5 in the centre and 1 around it, with the border left alone.
    change = (F.avg_pool2d(batch, 3, 1) - batch[:, :, 1:-1, 1:-1]) * (9 / 13)
    return blend(batch, batch + F.pad(change, [1, 1, 1, 1]), factor).view_as(img)


def gaussian_blur(img: Tensor, kernel_size: Parameter, sigma: Parameter | None = None) -> Tensor:
    """Blur an image. `kernel_size` and `sigma` are one value or (x, y); a sigma per image is (N, 1) or (N, 2)."""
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
    return blur_batch(batch, int(sizes[0]), int(sizes[1]), spread).view_as(img)


def blur_batch(batch: Tensor, width: int, height: int, sigmas: Tensor) -> Tensor:
    """Blur (N, C, H, W) images by (N, 2) sigmas. It checks nothing, so it never waits for a GPU."""
    channels = batch.shape[1]
    padding = [width // 2, width // 2, height // 2, height // 2]
    planes = F.pad(batch, padding, mode="reflect").flatten(0, 1)
    across = _kernels(width, sigmas[:, 0], channels)[:, None, None, :]
    planes = F.conv2d(planes, across, groups=len(planes))
    down = _kernels(height, sigmas[:, 1], channels)[:, None, :, None]
    planes = F.conv2d(planes, down, groups=len(planes))
    return planes.view_as(batch)


def _kernels(size: int, sigma: Tensor, channels: int) -> Tensor:
    offsets = torch.arange(size, dtype=sigma.dtype, device=sigma.device) - size // 2
    exponents = -0.5 * (offsets / sigma.clamp(min=1e-3)[:, None]) ** 2
    return exponents.softmax(1).repeat_interleave(channels, 0)
