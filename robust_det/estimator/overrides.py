"""Lets `evaluate` and the attacks go through the methods that a user's subclass overrides."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.padded import ImageBatch, InstanceBatch, stack
from robust_det.core.randomness import image_seed, seeded
from robust_det.defenses.straight_through import rejoin
from robust_det.detectors.adapter import FIXES, capabilities_of
from robust_det.detectors.detector import Detector
from robust_det.detectors.family import Losses
from robust_det.detectors.stack.base import Request, WrappingAdapter
from robust_det.detectors.stack.defended import mean_terms
from robust_det.detectors.stack.setup import DetectorSetup
from robust_det.detectors.steps import StepBatch
from robust_det.detectors.wrappers.called import CalledAdapter, Probe
from robust_det.detectors.wrappers.outputs import read_detections
from robust_det.detectors.wrappers.tracing import Copy, Tracer
from robust_det.estimator.pixels import Pixels
from robust_det.objectives.terms import overlap

_ROUNDING = 1e-6  # of the conversion to the estimator's units and back
_MOST_CANDIDATES = 1000
_LIKE_ART = np.zeros((1, 1, 1, 1), np.float32)


class Estimator(Protocol):
    predict: Callable
    loss_gradient: Callable

    @property
    def pixels(self) -> Pixels: ...


@dataclass
class SuperCall:
    """What the base class's methods do while an override is running.

    Args:
        estimator: the one whose override is running.
        detector: what `super().loss_gradient` runs.
        detect: gives what `super().predict` returns.
    """

    estimator: Estimator
    detector: Detector
    detect: Callable[[list[Tensor]], list[Instances]]

    @contextmanager
    def running(self) -> Iterator[None]:
        token = current_call.set(self)
        try:
            yield
        finally:
            current_call.reset(token)


current_call: ContextVar[SuperCall | None] = ContextVar("call", default=None)


@dataclass(frozen=True)
class SubclassCalls:
    """The methods that an estimator overrides."""

    estimator: Estimator
    overridden: frozenset[str]
    code: object

    def predicting(self, setup: DetectorSetup) -> "PredictAdapter":
        # A query is a call of the override, however often that calls `super()`.
        inner = replace(setup, overrides=None, pinned=True, queries=None)
        adapter = PredictAdapter(self.estimator, inner)
        if setup.queries:
            adapter.on_call = setup.queries.add  # type: ignore[method-assign]
        return adapter

    def differentiating(self, inner: WrappingAdapter, setup: DetectorSetup) -> "OverriddenGradient":
        return OverriddenGradient(
            inner, self.estimator, replace(setup, overrides=None, pinned=True)
        )


def overrides_of(
    estimator: Estimator, base: type, base_attributes: frozenset[str]
) -> SubclassCalls | None:
    """Find the methods that the estimator overrides, and the attributes that it adds to the base's."""
    methods = {"predict": estimator.predict, "loss_gradient": estimator.loss_gradient}
    overridden = frozenset(
        name
        for name, method in methods.items()
        if getattr(method, "__func__", method) is not getattr(base, name)
    )
    if not overridden:
        return None
    added = {name: value for name, value in vars(estimator).items() if name not in base_attributes}
    return SubclassCalls(estimator, overridden, (type(estimator), added))


class OverriddenGradient(WrappingAdapter):
    """Takes the gradient from the subclass, in which `super()` gives that of the attack's objective."""

    inner: WrappingAdapter

    def __init__(self, inner: WrappingAdapter, estimator: Estimator, setup: DetectorSetup) -> None:
        super().__init__(inner)
        self._estimator = estimator
        self._setup = setup

    def step(self, images: ImageBatch, targets: InstanceBatch, request: Request) -> StepBatch:
        detector = Detector(
            setup=self._setup,
            objective=request.objective,
            attack_losses=request.attack_losses,
            seed=request.seed,
        )
        pixels = self._estimator.pixels
        gradients = []
        for image, target in zip(images.each(), targets.each(), strict=True):
            x = pixels.write_images([image], _LIKE_ART)
            seeding = seeded(image_seed(image, request.seed, "attack", "override"), image.device)
            with seeding, SuperCall(self._estimator, detector, detector.detect).running():
                (gradient,) = self._estimator.loss_gradient(x, [target.as_dict()])
            gradients.append(pixels.read_gradient(gradient, image))
        step = self.inner.step(images, targets, replace(request, gradient=False))
        return step._replace(gradient=stack(gradients))


class PredictAdapter(CalledAdapter):
    """An overridden `predict`, as one more function that returns detections.

    It works on arrays, which have no graph. So for a gradient, `super().predict` returns the
    model's candidates, and those that the override passes on unchanged get their graph back.
    """

    def __init__(self, estimator: Estimator, setup: DetectorSetup) -> None:
        super().__init__(setup.adapter.model, setup.adapter.labels.stop)
        self.classes = setup.adapter.classes
        self.withheld = frozenset(FIXES) - capabilities_of(setup.adapter)
        self._estimator = estimator
        self._setup = setup

    @property
    def _detector(self) -> Detector:
        """The detector behind `super()`, with the draw that the surrounding adapters have seeded."""
        return Detector(setup=self._setup, seed=torch.initial_seed())

    def call(self, image: Tensor) -> object:
        self.on_call()
        return self._predict(image, partial(self._detector.detect, draw=0))

    def probe(self, image: Tensor) -> Probe | None:
        if "candidates" not in self._detector.capabilities:
            return Probe(is_service=True)
        nms_iou = self._detector.nms_iou
        if super().probe(image) is None:  # the model has found nothing
            return None
        return Probe() if nms_iou is None else Probe(nms_ious=frozenset([nms_iou]))

    def features(self, images: list[Tensor]) -> list[list[Tensor]]:
        return self._detector.features(images)

    def losses(self, images: list[Tensor], targets: list[Instances]) -> Losses:
        """Return the model's own losses, on the images that the override gives to `super()`."""
        return list(map(self._losses, images, targets))

    def _losses(self, image: Tensor, target: Instances) -> dict[str, Tensor]:
        inputs: list[Tensor] = []

        def detect(images: list[Tensor]) -> list[Instances]:
            inputs.extend(self._rejoined(changed, image) for changed in images)
            return self._detector.detect(images, draw=0)

        self._predict(image, detect)
        inputs = inputs or [image]
        return mean_terms(self._detector.losses(inputs, [target] * len(inputs)))

    def _traced(self, image: Tensor, tracer: Tracer) -> Instances:
        """Run the override on the model's candidates, and put those that it returns back on the graph."""
        attached = image if image.requires_grad else image.clone().requires_grad_()
        offered: list[Instances] = []  # what `super().predict` gave the override, with its graph

        @torch.enable_grad()
        def detect(images: list[Tensor]) -> list[Instances]:
            inputs = [self._rejoined(changed, attached) for changed in images]
            results = [
                _as_detections(candidates, tracer.widens)
                for candidates in self._detector.candidates(inputs)
            ]
            offered.extend(results)
            return results

        returned = read_detections(self._predict(image, detect), image)
        # The tracer cannot follow NumPy, so it is told what it would have seen.
        tracer.has_reached_weights = bool(offered)
        tracer.has_widened = tracer.widens
        # If the scores come back without a graph, the error message points at the override.
        code = inspect.unwrap(self._estimator.predict).__code__
        location = f"{code.co_filename}, line {code.co_firstlineno}, where predict changes its detections in NumPy"
        tracer.copies.append(Copy(returned.scores, location))
        with torch.enable_grad():
            return _reattached(returned, offered)

    def _predict(self, image: Tensor, detect: Callable[[list[Tensor]], list[Instances]]) -> object:
        with SuperCall(self._estimator, self._detector, detect).running():
            return self._estimator.predict(self._estimator.pixels.write_images([image], _LIKE_ART))

    def _rejoined(self, changed: Tensor, image: Tensor) -> Tensor:
        if changed.shape == image.shape and torch.allclose(changed, image, 0, _ROUNDING):
            return image
        return rejoin(changed, image, f"all of {type(self._estimator).__name__}.predict")


def _as_detections(candidates: Candidates, widens: bool) -> Instances:
    """Return the candidates that are the model's detections, and with `widens` the best others after them."""
    detections = candidates.detections()
    class_count = candidates.logits.shape[1]
    scores = candidates.logits.sigmoid()
    with torch.no_grad():
        pairs = []  # of a row and a label, as indices into the flattened scores
        for box, label, score in zip(
            detections.boxes, detections.labels, detections.scores, strict=True
        ):
            likeness = (
                overlap(candidates.boxes_of(slice(None), label), box)
                - (scores[:, label] - score).abs()
            )
            pairs.append(int(likeness.argmax()) * class_count + int(label))
        if widens:
            best = scores.flatten().topk(min(_MOST_CANDIDATES, scores.numel()))
            pairs += best.indices[best.values > 1e-3].tolist()
    chosen = detections.labels.new_tensor(list(dict.fromkeys(pairs)))
    rows = chosen // class_count
    labels = chosen % class_count
    return Instances(candidates.boxes_of(rows, labels), labels, scores[rows, labels])


def _reattached(returned: Instances, offered: list[Instances]) -> Instances:
    """Return the offered rows that equal the returned ones. If any has no equal, nothing has a graph."""
    if not offered or not len(returned):
        return returned
    table = torch.cat([_as_rows(part) for part in offered])
    is_equal = (_as_rows(returned)[:, None] == table).all(2)
    if not is_equal.any(1).all():
        return returned
    rows = table[is_equal.byte().argmax(1)]
    return Instances(rows[:, :4], returned.labels, rows[:, 4])


def _as_rows(detections: Instances) -> Tensor:
    return torch.cat([detections.boxes, detections.scores[:, None], detections.labels[:, None]], 1)
