"""Finds where one image lies in another that was made from it by a shift, crop, padding or resize."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from robust_det.ops.resizing import resize

_COARSEST_SIDE, _FINEST_SIDE = 12, 96  # in pixels, of the scaled-down images that are compared
_STEPS, _SETTLED = 8, 0.02  # at each of those sizes: the most steps, and a last one, in pixels
_MOST_ZOOM = 4


class Region(NamedTuple):
    """The part of a result that its source covers. After a crop, it reaches past the result's edges."""

    top: int
    left: int
    height: int
    width: int


def placed(source: Tensor, region: Region, size: torch.Size) -> Tensor:
    """Return a (C, H, W) source resized into its region, on a canvas of zeros of this size."""
    top, left, height, width = region
    source = resize(source, height, width, antialias=True)
    return F.pad(source, (left, size[1] - left - width, top, size[0] - top - height))


def usual_regions(image: Tensor, source: Tensor) -> list[Region]:
    """List where a resize may put the source: all over, letterboxed, or in the top left corner."""
    (rows, columns) = image.shape[1:]
    (height, width) = source.shape[1:]
    scale = min(rows / height, columns / width)
    height = max(round(height * scale), 1)
    width = max(round(width * scale), 1)
    centred = Region((rows - height) // 2, (columns - width) // 2, height, width)
    return list(dict.fromkeys([Region(0, 0, rows, columns), centred, Region(0, 0, height, width)]))


def unpadded_region(image: Tensor) -> Region:
    """Return the part of the image inside its borders of one colour."""
    rows, columns = ((image.amax(axis) > image.amin(axis)).any(0).int() for axis in (2, 1))
    top, left, bottom, right = (
        int(each.argmax()) for each in (rows, columns, rows.flip(0), columns.flip(0))
    )
    return Region(top, left, len(rows) - top - bottom, len(columns) - left - right)


def shifted_region(image: Tensor, source: Tensor) -> Region:
    """Find the source in the image at its own size, by phase correlation."""
    (rows, columns) = image.shape[1:]
    (height, width) = source.shape[1:]
    size = rows + height, columns + width
    seen, original = (torch.fft.rfft2(_windowed(each), size) for each in (image, source))
    spectrum = seen * original.conj_physical()
    peak = torch.fft.irfft2(spectrum / spectrum.abs().clamp(min=1e-12).sqrt(), size).argmax()
    top, left = divmod(int(peak), size[1])
    # Shifts up and to the left wrap around.
    top = top if top < rows else top - size[0]
    left = left if left < columns else left - size[1]
    return Region(top, left, height, width)


def _windowed(image: Tensor) -> Tensor:
    """Return the image in grey, faded out towards its edges, which would otherwise match each other."""
    grey = image.float().mean(0)
    rows, columns = (torch.hann_window(side, device=grey.device).sqrt() for side in grey.shape)
    return (grey - grey.mean()) * rows[:, None] * columns


def fitted_region(image: Tensor, source: Tensor, start: Region) -> Region:
    """Fit the source's shift and scale in the image, from coarse to fine (Lucas and Kanade 1981).

    Returns `start` if the fit runs away.
    """
    size = torch.tensor(image.shape[1:], dtype=torch.float32, device="cpu")
    corner, sides = torch.tensor(start, dtype=torch.float32, device="cpu").view(2, 2)
    # With both images spanning -1 to 1, the point p of the image is `scale * p + shift` of the source.
    scale = size / sides
    shift = (size - 2 * corner) / sides - 1
    greys = [each.float().mean(0)[None, None].cpu() for each in (image, source)]
    side = _COARSEST_SIDE
    while side < 2 * min(_FINEST_SIDE, *image.shape[1:]):
        shrink = min(side / float(size.min()), 1)
        seen, original = (
            F.interpolate(grey, own.mul(shrink).round().clamp(min=2).int().tolist(), mode="area")
            for grey, own in zip(greys, (size, size / scale), strict=True)
        )
        for _ in range(_STEPS):
            change = _gauss_newton_step(seen[0, 0], original, scale, shift)
            scale, shift = scale * (1 + change[2:]), shift + scale * change[:2]
            if not ((scale > 1 / _MOST_ZOOM) & (scale < _MOST_ZOOM) & (shift.abs() < 1)).all():
                return start
            if change.abs().max() * side < _SETTLED:
                break
        side *= 2
    first, last = ((size * (1 + (edge - shift) / scale) / 2).round().int() for edge in (-1, 1))
    return Region(*first.tolist(), *(last - first).tolist())


def _gauss_newton_step(seen: Tensor, original: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Return the shifts and the stretches, in y and x, that best take the original to what is seen."""
    centres = [(2 * torch.arange(n, device="cpu") + 1) / n - 1 for n in seen.shape]
    points = torch.stack(torch.meshgrid(*centres, indexing="ij"), 2)
    grid = points * scale + shift
    moved = F.grid_sample(original, grid.flip(2)[None], "bilinear", "border", False)[0, 0]
    slopes = torch.stack(torch.gradient(moved, spacing=[2 / n for n in seen.shape]), 2)
    # The first two terms allow for another contrast and brightness.
    lighting = torch.stack([moved, torch.ones_like(moved)], 2)
    inside = (grid.abs() < 1).all(2)
    terms = torch.cat([lighting, slopes, slopes * points], 2)[inside].double()
    solution = torch.linalg.pinv(terms.T @ terms) @ (terms.T @ seen[inside].double())
    return (solution[2:] / solution[0]).float()
