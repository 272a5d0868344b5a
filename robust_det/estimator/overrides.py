"""Lets `evaluate` and the attacks go through the methods that a user's subclass overrides."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robust_det.core.instances import Instances
from robust_det.defenses.stage import Sample
from robust_det.defenses.straight_through import rejoin
from robust_det.detectors.detector import Detector
from robust_det.detectors.wrappers.outputs import read_detections
from robust_det.detectors.wrappers.views import BoxMap, fit_box_map, frame, in_view

_ROUNDING = 1e-6  # of the conversion to the estimator's units and back
_LIKE_ART = np.zeros((1, 1, 1, 1), np.float32)


class Call(NamedTuple):
    """A running override: the detector and the draw that `super()` is to use, and what it was asked."""

    estimator: object
    detector: Detector
    draw: object
    predicted: list[tuple[Tensor, Instances]]


current_call: ContextVar[Call | None] = ContextVar("call", default=None)


@dataclass(frozen=True)
class SubclassCalls:
    """Calls `predict` and `loss_gradient` as ART would: on arrays, in the estimator's units."""

    estimator: Any
    overridden: frozenset[str]
    code: object  # what a run folder hashes

    def detect(self, detector: Detector, image: Tensor, draw: object) -> Instances:
        return self._predict(detector, image, draw)[0]

    def views(
        self, detector: Detector, image: Tensor, target: Instances, draw: object
    ) -> list[Sample]:
        """Return the images that `predict` gives to `super()`, joined to the graph, with their objects."""
        output, predicted = self._predict(detector, image.detach(), draw)
        size, samples = image.shape[1:], []
        for view, found in predicted:
            joined = image
            if view.shape != image.shape or not torch.allclose(view, image, 0, _ROUNDING):
                joined = rejoin(view, image, f"all of {type(self.estimator).__name__}.predict")
            own = view.shape[1:]
            box_map = None if joined is image else fit_box_map(own, found, output, size)
            if box_map is None and own != size:
                box_map = BoxMap.between(frame(own, image), frame(size, image))
            samples.append((joined, in_view(target, box_map, own) if box_map else target))
        return samples or [(image, target)]

    def gradient(self, detector: Detector, image: Tensor, target: Instances) -> Tensor:
        with self._as_super(detector, "attack"):
            pixels = self.estimator.pixels
            x, y = pixels.write_images([image], _LIKE_ART), [target.as_dict()]
            return pixels.read_gradient(self.estimator.loss_gradient(x, y)[0], image)

    def _predict(
        self, detector: Detector, image: Tensor, draw: object
    ) -> tuple[Instances, list[tuple[Tensor, Instances]]]:
        with self._as_super(detector, draw) as call:
            x = self.estimator.pixels.write_images([image], _LIKE_ART)
            return read_detections(self.estimator.predict(x), image), call.predicted

    @contextmanager
    def _as_super(self, detector: Detector, draw: object) -> Iterator[Call]:
        call = Call(self.estimator, replace(detector, overrides=None, watchers=()), draw, [])
        token = current_call.set(call)
        try:
            yield call
        finally:
            current_call.reset(token)


def overrides_of(estimator: Any, base: type, own: frozenset[str]) -> SubclassCalls | None:
    """Find what the estimator overrides. `own` are the attributes that the base class sets."""
    methods = {name: getattr(estimator, name) for name in ("predict", "loss_gradient")}
    overridden = frozenset(
        name
        for name, method in methods.items()
        if getattr(method, "__func__", method) is not getattr(base, name)
    )
    if not overridden:
        return None
    added = {name: value for name, value in vars(estimator).items() if name not in own}
    return SubclassCalls(estimator, overridden, (type(estimator), added))
