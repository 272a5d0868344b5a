"""Finds the tensor that an image came from after it has left the autograd graph.

Nothing records what NumPy or Pillow did to an image. But a defense keeps the picture recognisable,
so the result can be compared with each tensor that left the graph, under the usual changes of
layout, scale, size, position and orientation. The closest one then supplies the gradient.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from robust_det.defenses.alignment import (
    Region,
    fitted_region,
    placed,
    shifted_region,
    unpadded_region,
    usual_regions,
)

_LEAST_SIDE = 8
_MOST_TRAILING_CHANNELS = 4
_THUMBNAIL_SIDE = 64
_LEAST_CORRELATION = 0.3
_HEAD_START = 0.02  # in correlation, for a later source and for the simpler geometry
_EXACT = 0.999  # the correlation, pixel by pixel, above which no better position is looked for
_LEAST_ALIGNED = 0.7  # a free shift and scale can fit a smooth mask to any image a little
_FLIPS = ((), (2,), (1,), (0,), (0, 2))  # of channels, rows and columns
_USUAL_GAINS = (1.0, 255.0, 1 / 255)


class _Match(NamedTuple):
    correlation: float
    gain: float
    source: Tensor
    region: Region
    flips: tuple[int, ...]


def is_image(tensor: Tensor) -> bool:
    """Check whether a tensor could hold images or feature maps, in either layout."""
    if tensor.ndim < 2 or not tensor.is_floating_point():
        return False
    sides = tensor.shape[-3:-1] if _has_channels_last(tensor) else tensor.shape[-2:]
    return min(sides) >= _LEAST_SIDE and tensor.numel() > 0


def with_gradient_of(value: Tensor, surrogate: Tensor) -> Tensor:
    """Return `value` unchanged, with the gradient of `surrogate`."""
    return value.detach() + (surrogate - surrogate.detach())


def rejoined(result: Tensor, sources: Sequence[Tensor]) -> Tensor | None:
    """Return `result` with the gradient of the sources that it resembles, or None if there are none.

    Args:
        result: images that are not on the graph.
        sources: images that are, from the oldest to the newest.
    """
    known = [image for source in reversed(sources) for image in _as_batch(source)]
    surrogates = []
    for image in _as_batch(result.detach()):
        match = _best_match(image, known)
        if match is None:
            return None
        surrogates.append(_surrogate(image, match))
    batch = torch.stack(surrogates)
    batch = batch.movedim(1, -1) if _has_channels_last(result) else batch
    return with_gradient_of(result, batch.reshape(result.shape))


def _has_channels_last(tensor: Tensor) -> bool:
    return tensor.ndim > 2 and tensor.shape[-1] <= _MOST_TRAILING_CHANNELS


def _as_batch(tensor: Tensor) -> Tensor:
    """View a tensor as (N, C, H, W)."""
    tensor = tensor.movedim(-1, -3) if _has_channels_last(tensor) else tensor
    return tensor[None, None] if tensor.ndim == 2 else tensor.reshape(-1, *tensor.shape[-3:])


@torch.no_grad()
def _best_match(image: Tensor, sources: Sequence[Tensor]) -> _Match | None:
    best = None
    needed = _LEAST_CORRELATION
    for source in sources:
        if len(source) != len(image) and 1 not in (len(source), len(image)):
            continue
        for match in _matches(image, source):
            if match.correlation > needed:
                best = match
                needed = _to_beat(match.correlation)
    if len(image) > _MOST_TRAILING_CHANNELS:  # feature maps are not moved
        return best
    fitting = (source for source in sources if len(source) in (1, len(image)))
    likeliest = next(fitting, None) if best is None else best.source
    return best if likeliest is None else _aligned(image, likeliest, best)


def _to_beat(correlation: float) -> float:
    """Return what a later match needs. Near 1, it is enough to halve what is unexplained."""
    return correlation + min(_HEAD_START, (1 - correlation) / 2) + 1e-5


def _matches(image: Tensor, source: Tensor) -> Iterator[_Match]:
    """Regress the image on the source in thumbnails, for each usual region and orientation."""
    side = min(_THUMBNAIL_SIDE, *image.shape[1:], *source.shape[1:])
    original = F.adaptive_avg_pool2d(_like(source, image).float(), side)
    for region in usual_regions(image, source):
        seen = F.adaptive_avg_pool2d(_within(image, region).float(), side)
        for flips in _FLIPS:
            if fit := _regression(seen, original.flip(flips)):
                yield _Match(*fit, source, region, flips)
            elif source.shape == image.shape and not original.diff(dim=1).any():
                yield _Match(2 * _LEAST_CORRELATION, 1.0, source, region, flips)  # a blank image


def _aligned(image: Tensor, source: Tensor, rough: _Match | None) -> _Match | None:
    """Look for a shift, crop or padding that explains the image clearly better than the rough match.

    A gradient is so fine-grained that it is of little use once it is a pixel out of place.
    """
    start, flips = (rough.region, rough.flips) if rough else (usual_regions(image, source)[0], ())
    best = rough
    needed = _LEAST_ALIGNED
    if rough is not None:
        exact = _full_size_match(image, source, start, flips)
        if exact is None or exact.correlation > _EXACT:
            return rough
        needed = max(needed, (1 + exact.correlation) / 2)
    # A rough match that is out of place may have the wrong orientation too.
    for own in dict.fromkeys([(), flips]):
        turned = _like(source, image).flip(own)
        shifted = shifted_region(image, turned)
        fitted = (fitted_region(image, turned, each) for each in dict.fromkeys([start, shifted]))
        regions = dict.fromkeys([shifted, unpadded_region(image), *fitted])
        other_order = tuple(sorted({*own} ^ {0}))
        for region, each in product(regions, (own, other_order)):
            match = _full_size_match(image, source, region, each)
            if match is not None and match.correlation > needed:
                best = match
                needed = _to_beat(match.correlation)
    return best


def _full_size_match(
    image: Tensor, source: Tensor, region: Region, flips: tuple[int, ...]
) -> _Match | None:
    """Regress the image on the source pixel by pixel. None if they hardly overlap."""
    seen = _within(image, region)
    if 2 * seen[0].numel() < min(image[0].numel(), region.height * region.width):
        return None
    expected = placed(_like(source, image).flip(flips), region, image.shape[1:])
    fit = _regression(seen, _within(expected, region))
    return None if fit is None else _Match(*fit, source, region, flips)


def _regression(seen: Tensor, expected: Tensor) -> tuple[float, float] | None:
    """Return the size of the correlation and the gain, or None if either image is blank."""
    seen, expected = (x.float() - x.float().mean((1, 2), keepdim=True) for x in (seen, expected))
    sums = [(seen * expected).sum(), expected.square().sum(), seen.square().sum()]
    covariance, variance, own_variance = torch.stack(sums).tolist()
    if not variance * own_variance > 0:
        return None
    return abs(covariance) / (variance * own_variance) ** 0.5, covariance / variance


def _within(image: Tensor, region: Region) -> Tensor:
    top, left, height, width = region
    return image[:, max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]


def _like(source: Tensor, image: Tensor) -> Tensor:
    """Give the source the image's device, type and number of channels."""
    source = source.to(image)
    if len(source) == len(image):
        return source
    return source.mean(0, keepdim=True).expand(len(image), -1, -1)


def _surrogate(image: Tensor, match: _Match) -> Tensor:
    # Compression lowers the contrast a little, which is no reason to scale the gradient.
    gain = next((each for each in _USUAL_GAINS if 0.5 < match.gain / each < 1.5), match.gain)
    source = _like(match.source, image).flip(match.flips)
    return placed(source * gain, match.region, image.shape[1:])
