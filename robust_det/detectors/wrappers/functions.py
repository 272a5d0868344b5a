"""Models that are functions of one image: local ones, services and MAITE models."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from robust_det.core.fingerprint import modules_in
from robust_det.core.instances import Instances, to_numpy
from robust_det.core.options import warn_ignored
from robust_det.core.settings import ModelOptions
from robust_det.core.specs import describe
from robust_det.data.in_memory import is_maite, names_in
from robust_det.defenses.stage import frozen
from robust_det.detectors.family import Names
from robust_det.detectors.wrappers.called import CalledAdapter
from robust_det.detectors.wrappers.tracing import Tracer

_ATTEMPTS = 3


class FunctionAdapter(CalledAdapter):
    """A function from a float32 image on the CPU to its `boxes`, `labels` and `scores`."""

    priority = -3  # it takes whatever can be called
    _cached_attempts = 1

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
        self._cached_modules = modules_in(function)
        is_function = hasattr(function, "__qualname__")
        self.title = describe(function if is_function else type(function))

    def retrying(self) -> "FunctionAdapter":
        """Return a copy that retries a failed call, since a remote service may fail now and then."""
        adapter = copy.copy(self)
        adapter._cached_attempts = _ATTEMPTS
        return adapter

    def call(self, image: Tensor) -> object:
        for _ in range(self._cached_attempts - 1):
            with suppress(Exception):  # the last attempt reports it
                return self._attempt(image)
        return self._attempt(image)

    def _attempt(self, image: Tensor) -> object:
        self.on_call()
        return self._predict(image.to("cpu", torch.float32, copy=True))

    def is_service(self, tracer: Tracer) -> bool:
        # Weights that a function runs after that may stand in for a server, as in a mock.
        return tracer.pixels_left_first or not tracer.has_reached_weights

    def _traced(self, image: Tensor, tracer: Tracer) -> Instances:
        # A function cannot be copied, so its own weights are kept off the graph for the call.
        weights = [weight for module in self._cached_modules for weight in module.parameters(False)]
        with frozen([], weights):
            return super()._traced(image, tracer)

    def _predict(self, image: Tensor) -> object:
        return self.function(image)


def _named(classes: Names | None) -> Names:
    if not classes or isinstance(classes, str):
        raise ValueError(
            "the class names of a function are unknown; list them from label 0 on, "
            "as classes=[...] or --classes name,name,..."
        )
    return classes


class MaiteAdapter(FunctionAdapter):
    """A MAITE model. Its protocol gives arrays, so it is a black box."""

    priority = -2
    withheld = frozenset(["candidates", "losses"])
    notes = (
        "MAITE leaves the pixel range open. The model got floats in [0, 1], "
        "unless a preprocessing scales them.",
    )

    @classmethod
    def adapts(cls, model: object) -> bool:
        return callable(model) and is_maite(model)

    def __init__(self, model: Callable, options: ModelOptions) -> None:
        super().__init__(model, replace(options, classes=options.classes or names_in(model)))
        self.title = str(model.metadata["id"])  # type: ignore[attr-defined]

    def _predict(self, image: Tensor) -> Mapping[str, np.ndarray]:
        targets = list(self.function([image]))
        names = "boxes", "labels", "scores"
        if len(targets) != 1 or not all(hasattr(targets[0], name) for name in names):
            raise ValueError(
                "a MAITE model must return one target per image, with boxes, labels and scores"
            )
        result = {name: to_numpy(getattr(targets[0], name)) for name in names}
        if result["scores"].ndim == 2 and result["scores"].shape[1] > 1:  # one for each class
            labels = result["labels"].astype(np.int64).reshape(-1, 1)
            result["scores"] = np.take_along_axis(result["scores"], labels, 1)
        return result
