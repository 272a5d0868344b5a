"""Black-box models: functions, services and MAITE models. Each of their outputs is checked."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robust_det.core.instances import Instances, to_numpy
from robust_det.core.options import warn_ignored
from robust_det.core.settings import ModelOptions
from robust_det.core.specs import describe
from robust_det.core.targets import corner_boxes
from robust_det.data.in_memory import is_maite, names_in
from robust_det.detectors.family import Family, Names

_KEYS = ("boxes", "labels", "scores")
_LARGEST_FRACTION = 1.5
_ATTEMPTS = 3


class QueryOnly(Family):
    """A black-box model, which gives only detections. A subclass implements `predict`."""

    _cached_attempts = 1

    def retrying(self) -> "QueryOnly":
        """Return a copy that retries a failed call, since a remote service may fail now and then."""
        adapter = copy.copy(self)
        adapter._cached_attempts = _ATTEMPTS
        return adapter

    def predict(self, image: Tensor) -> object:
        """Return a mapping of `boxes`, `labels` and `scores` for a float32 image on the CPU."""
        raise NotImplementedError

    def detect(self, images: list[Tensor]) -> list[Instances]:
        found = []
        for image in images:
            output = self._query(image)
            try:
                found.append(self._checked(output, image).to(image.device, image.dtype))
            except (TypeError, ValueError) as error:
                raise ValueError(f"the model's output is invalid: {error}") from None
        return found

    def _query(self, image: Tensor) -> object:
        for _ in range(self._cached_attempts - 1):
            with suppress(Exception):  # the last attempt reports it
                return self.predict(image.detach().to("cpu", torch.float32, copy=True))
        return self.predict(image.detach().to("cpu", torch.float32, copy=True))

    def _checked(self, output: object, image: Tensor) -> Instances[np.ndarray]:
        if not isinstance(output, Mapping) or not all(key in output for key in _KEYS):
            raise ValueError("it must be one dict with 'boxes', 'labels' and 'scores'")
        boxes = corner_boxes(output["boxes"])
        labels, scores = (to_numpy(output[key]).reshape(-1) for key in _KEYS[1:])
        if not len(boxes) == len(labels) == len(scores):
            counts = f"{len(boxes)} boxes, {len(labels)} labels and {len(scores)} scores"
            raise ValueError(f"it has {counts}; give one label and one score for each box")
        scores = scores.astype(np.float64)
        if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
            raise ValueError("it holds NaN or infinity")
        if ((scores < 0) | (scores > 1 + 1e-4)).any():
            raise ValueError(
                f"its scores run to {max(scores, key=abs):g}; they must be from 0 to 1"
            )
        if len(boxes):
            _check_boxes(boxes, *image.shape[1:])
        found = Instances.from_arrays(boxes, list(map(self._label, labels.tolist())), scores)
        return found[np.argsort(-scores, kind="stable")]

    def _label(self, given: object) -> int:
        if isinstance(given, str):
            if given not in (self.classes or ()):
                raise ValueError(f"its label {given!r} is none of the classes; add it to them")
            return (self.classes or []).index(given)
        if given not in self.labels:
            raise ValueError(
                f"its label {given} is not one of 0 to {self.labels.stop - 1}; name every class, "
                "with an empty name first if the labels count from 1"
            )
        return int(given)  # type: ignore[call-overload]


def _check_boxes(boxes: np.ndarray, height: int, width: int) -> None:
    inverted = (boxes[:, 2:] < boxes[:, :2] - 1e-3).any(1)
    if inverted.mean() > 0.2:  # a correct model may give a few
        box = boxes[inverted.argmax()].round(2).tolist()
        raise ValueError(f"its box {box} is inverted; boxes must be x1, y1, x2, y2")
    is_fraction = np.abs(boxes).max() <= _LARGEST_FRACTION and (boxes[:, 2:] > boxes[:, :2]).all()
    if is_fraction and min(height, width) > 2:
        raise ValueError("its boxes look like fractions; give them in the image's pixels")
    if (boxes[:, :2] > np.array([width, height]) * 1.25).any(1).mean() > 0.5:
        raise ValueError("its boxes lie outside the image; scale them back to the image given")


class FunctionAdapter(QueryOnly):
    priority = -3  # it takes whatever can be called

    @classmethod
    def adapts(cls, model: object) -> bool:
        return callable(model) and not isinstance(model, nn.Module | type)

    def __init__(self, function: Callable, options: ModelOptions) -> None:
        if not callable(function):
            raise ValueError(f"a {type(function).__name__} cannot be called; give a function")
        if options.min_size or options.max_size:
            warn_ignored("min_size" if options.min_size else "max_size", "the model resizes")
        super().__init__(nn.Module(), _named(options.classes))
        self.function = function
        is_function = hasattr(function, "__qualname__")
        self.title = describe(function if is_function else type(function))

    def predict(self, image: Tensor) -> object:
        return self.function(image)


def _named(classes: Names | None) -> Names:
    if not classes or isinstance(classes, str):
        raise ValueError(
            "the class names of a black-box model are unknown; list them from label 0 on, "
            "as classes=[...] or --classes name,name,..."
        )
    return classes


class MaiteAdapter(FunctionAdapter):
    priority = -2
    notes = (
        "MAITE leaves the pixel range open. The model got floats in [0, 1], "
        "unless a preprocessing scales them.",
    )

    @classmethod
    def adapts(cls, model: object) -> bool:
        return callable(model) and is_maite(model)

    def __init__(self, model: Any, options: ModelOptions) -> None:
        super().__init__(model, replace(options, classes=options.classes or names_in(model)))
        self.title = str(model.metadata["id"])

    def predict(self, image: Tensor) -> Mapping[str, np.ndarray]:
        targets = list(self.function([image]))
        names = "boxes", "labels", "scores"
        if len(targets) != 1 or not all(hasattr(targets[0], name) for name in names):
            raise ValueError(
                "a MAITE model must return one target per image, with boxes, labels and scores"
            )
        found = {name: to_numpy(getattr(targets[0], name)) for name in names}
        if found["scores"].ndim == 2 and found["scores"].shape[1] > 1:  # one for each class
            labels = found["labels"].astype(np.int64).reshape(-1, 1)
            found["scores"] = np.take_along_axis(found["scores"], labels, 1)
        return found
