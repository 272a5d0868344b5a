"""The source models of an attacker who lacks the scored model's gradients."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from robust_det.core import defaults
from robust_det.core.options import as_list
from robust_det.core.settings import ModelOptions
from robust_det.detectors.detector import Detector
from robust_det.detectors.devices import without_tf32
from robust_det.detectors.loading import load_detector
from robust_det.detectors.wrappers.ensemble import members_of
from robust_det.estimator.art_estimator import as_detector

_LOSS_SCALE = 2.0**12  # a mean over a map has gradients too small for float16


def source_detectors(source: object, device: torch.device) -> list[Detector]:
    """Return the detectors of an attack's `source`: a name, a model, a list of those, or "none"."""
    detectors = []
    for given in _given(source):
        detector = _loaded(given, device) if isinstance(given, str) else as_detector(given)
        detectors += members_of(detector)
    return detectors


def source_names(source: object) -> str:
    """Name the models of an attack's `source`, without loading any."""
    names = (
        given if isinstance(given, str) else as_detector(given).name for given in _given(source)
    )
    return " and ".join(names)


def feature_maps(source: Detector, image: Tensor) -> list[Tensor]:
    (maps,) = source.features([image.to(source.device, source.dtype)])
    return [feature_map.to(source.dtype) for feature_map in maps]


def scaled_gradient(
    loss: Callable[[Tensor], Tensor], image: Tensor, source: Detector
) -> tuple[Tensor, Tensor]:
    """Return a source's loss, and its gradient with a mean size of 1.

    That size makes the sources count alike, whatever the scale of their maps.
    """
    leaf = image.detach().requires_grad_()
    with without_tf32(source.device), torch.autograd.set_multithreading_enabled(False):
        value = loss(leaf).to(image)
        (gradient,) = torch.autograd.grad(value * _LOSS_SCALE, leaf, materialize_grads=True)
    return value.detach(), gradient / gradient.abs().mean().clamp(min=1e-30)


def _given(source: object) -> Sequence[object]:
    return [] if source in (None, defaults.NO_SOURCE) else as_list(source)


@lru_cache(maxsize=2)
def _loaded(name: str, device: torch.device) -> Detector:
    return load_detector(ModelOptions(model=name, device=str(device))).pin()
