"""ART's preprocessors that have a short name. Each also takes the other options of its class."""

from collections.abc import Mapping
from typing import Annotated

from art.defences import preprocessor as art
from art.defences.preprocessor.preprocessor import Preprocessor
from msgspec import Meta

from robust_det.core.options import Positive, check_options


def jpeg(quality: Annotated[int, Meta(ge=1, le=100)] = 75, **options: object) -> Preprocessor:
    """ART's `JpegCompression`."""
    return _build(art.JpegCompression, {"quality": quality} | options)


def smoothing(
    window_size: Annotated[int, Meta(ge=1, le=31)] = 3, **options: object
) -> Preprocessor:
    """ART's `SpatialSmoothing`, a median filter."""
    return _build(art.SpatialSmoothing, {"window_size": window_size} | options)


def squeezing(bit_depth: Annotated[int, Meta(ge=1, le=16)] = 4, **options: object) -> Preprocessor:
    """ART's `FeatureSqueezing`."""
    return _build(art.FeatureSqueezing, {"bit_depth": bit_depth} | options)


def gaussian(sigma: Positive = 0.03, **options: object) -> Preprocessor:
    """ART's `GaussianAugmentation`, as noise on each image."""
    as_noise = {"sigma": sigma, "augmentation": False, "apply_predict": True}
    return _build(art.GaussianAugmentation, as_noise | options)


def _build(kind: type, options: Mapping[str, object]) -> Preprocessor:
    return kind(**check_options(kind, {"clip_values": (0.0, 1.0), **options}, kind.__name__))
