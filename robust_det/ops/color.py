"""Operations on each pixel's colour."""

import torch
from torch import Tensor

from robust_det.ops.arguments import Parameter, as_batch, blend, per_image


def adjust_brightness(img: Tensor, brightness_factor: Parameter) -> Tensor:
    batch = as_batch(img)
    return (
        (batch * per_image(brightness_factor, batch, "brightness_factor", 0.0))
        .clamp(0, 1)
        .view_as(img)
    )


def adjust_contrast(img: Tensor, contrast_factor: Parameter) -> Tensor:
    batch = as_batch(img)
    mean = _grey(batch).mean([1, 2, 3], keepdim=True)
    return blend(batch, mean, per_image(contrast_factor, batch, "contrast_factor", 0.0)).view_as(
        img
    )


def adjust_saturation(img: Tensor, saturation_factor: Parameter) -> Tensor:
    batch = as_batch(img)
    return blend(
        batch, _grey(batch), per_image(saturation_factor, batch, "saturation_factor", 0.0)
    ).view_as(img)


def adjust_hue(img: Tensor, hue_factor: Parameter) -> Tensor:
    """Turn the hue by a fraction of the circle. Any value is allowed, so that an optimiser may cross 0.5."""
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
    """At black, where the slope is infinite for gamma under 1, the gradient is taken as 0."""
    batch = as_batch(img)
    exponent = per_image(gamma, batch, "gamma", 0.0)
    powered = batch.clamp(min=1e-20) ** exponent * ((batch > 0) | (exponent == 0))
    return (per_image(gain, batch, "gain") * powered).clamp(0, 1).view_as(img)


def solarize(img: Tensor, threshold: Parameter) -> Tensor:
    """Exact values. In the threshold, the gradient is that of a sigmoid step 0.05 wide."""
    batch = as_batch(img)
    limit = per_image(threshold, batch, "threshold")
    soft = torch.sigmoid((batch.detach() - limit) / 0.05) * (1 - 2 * batch.detach())
    return (torch.where(batch >= limit, 1 - batch, batch) + (soft - soft.detach())).view_as(img)


def posterize(img: Tensor, bits: Parameter) -> Tensor:
    """Exact values, for `bits` rounded to a whole number. The gradient is that of `img - 2**-bits / 2`."""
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
    return (
        ((batch - low.masked_fill(flat, 0)) / spread.masked_fill(flat, 1)).clamp(0, 1).view_as(img)
    )


def _channels(batch: Tensor) -> int:
    if batch.shape[1] != 1 and batch.shape[1] != 3:
        raise ValueError(f"a colour operation needs 1 or 3 channels, not {batch.shape[1]}")
    return batch.shape[1]


def _grey(batch: Tensor) -> Tensor:
    if _channels(batch) == 1:
        return batch
    red, green, blue = batch.split(1, 1)
    return 0.2989 * red + 0.587 * green + 0.114 * blue
