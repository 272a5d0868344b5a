"""Probes a model on real images, to learn whether it is random and how to take its gradients.

Gradients come from a rebuilt forward pass, from fast layers, or from tracing the user's call. Each
is compared with the model as the user calls it before an attack relies on it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.randomness import image_generator, seeded, varies
from robust_det.core.specs import LEVELS
from robust_det.detectors.adapter import Adapter, capabilities_of
from robust_det.detectors.family import Family
from robust_det.detectors.wrappers.called import CalledAdapter, CopiedResults
from robust_det.detectors.wrappers.modules import ModuleAdapter
from robust_det.detectors.wrappers.user_code import differentiable, has_user_code, trying_user_code
from robust_det.objectives.terms import MATCH, around, overlap

_COMPARED = 10  # of the best detections
_TOLERANCE = 2e-3
_GRADIENT_TOLERANCE = 0.3  # rounding flips ReLUs, proposals, and max pooling in flat regions
_SIZES = (1 / LEVELS, 4 / LEVELS)  # the second is for a defense that rounds small changes away
_RANDOM_STEPS = 3
_MARGIN = 3  # by which the gradient's gain must exceed the spread among the random steps
_UNDERESTIMATE = 20  # the most by which the true gain may exceed the predicted one
_LOST = -7.0  # the logit of a score of 0.001


@dataclass(frozen=True)
class GradientPath:
    """How gradients are taken for one model.

    Args:
        has_user_code: the model runs user code, whose non-differentiable steps must be crossed.
        traces_call: the rebuilt forward pass gave other detections, so the real one is traced.
        skips_preprocessing: the gradient treats all steps before the detector as the identity.
        is_blocked: no gradient reaches the image in any way.
        is_faithful: the candidates hold the model's own detections. None if it found nothing.
        fast_layers_fault: why the fast layers are not used, if they failed the comparison.
        is_service: the image leaves torch before any weights, so the model is a black box.
        copy_error: the message for a model that copies its results off the autograd graph.
        nms_ious: the thresholds of the last NMS calls in a model that is traced.
    """

    has_user_code: bool = False
    traces_call: bool = False
    skips_preprocessing: bool = False
    is_blocked: bool = False
    is_faithful: bool | None = None
    fast_layers_fault: str | None = None
    is_service: bool = False
    copy_error: str | None = None
    nms_ious: frozenset[float] | None = None

    @classmethod
    def assumed(cls, adapter: Adapter) -> "GradientPath":
        """Return the path that follows from the model's classes, before any call."""
        if isinstance(adapter, CalledAdapter):
            return cls(has_user_code=True, nms_ious=frozenset())
        return cls(has_user_code(adapter.model))

    @property
    def is_traced(self) -> bool:
        """Whether gradients come from the detections that the user's own call returns."""
        return self.nms_ious is not None


Adapt = Callable[[GradientPath, bool], Adapter]
"""Returns the adapter for a path, on the fast layers or on the stock ones."""


class _Measurement(NamedTuple):
    outputs: Tensor
    gradient: Tensor


def may_be_random(adapter: Adapter) -> bool:
    """Check whether the model is anything other than a library's own network in eval mode."""
    is_network = isinstance(adapter, Family) and "candidates" in capabilities_of(adapter)
    is_network = is_network and not isinstance(adapter, CalledAdapter)
    modules = adapter.model.modules()
    return (
        not is_network or has_user_code(adapter.model) or any(module.training for module in modules)
    )


@torch.no_grad()
def is_random(adapter: Adapter, image: Tensor) -> bool:
    """Check whether calls on one image differ."""

    has_candidates = "candidates" in capabilities_of(adapter)

    def outputs() -> Tensor:
        logits = image.new_zeros(0)
        if isinstance(adapter, CalledAdapter) or not has_candidates:
            (detections,) = adapter.detect([image.clone()])
            if isinstance(adapter, ModuleAdapter) and not len(detections):
                logits = adapter.candidates([image.clone()])[0].logits
        else:
            (candidates,) = adapter.candidates([image.clone()])
            detections = candidates.detections()
            logits = candidates.logits
        # Sorted, since near ties may swap rows. Boxes are scaled to the size of the other values.
        parts = logits, detections.scores, detections.boxes / 100
        return torch.cat([part.flatten().sort().values for part in parts])

    return varies(outputs, partial(_are_close, tolerance=1e-4), image.device)


def find_gradient_path(adapt: Adapt, image: Tensor, tries_fast_layers: bool) -> GradientPath | None:
    """Choose the most exact way to a gradient that agrees with the model's own call.

    Returns None if a model that must be traced finds nothing in this image.
    """
    adapter = adapt(GradientPath(), False)
    path = GradientPath.assumed(adapter)
    if not capabilities_of(adapter) & {"candidates", "losses"}:
        return path
    if isinstance(adapter, CalledAdapter):
        return _traced_path(adapt, path, image, tries_fast_layers)
    real = _detect(adapter, image)
    is_stock = isinstance(adapter, Family) and not path.has_user_code
    if is_stock and _holds(real, adapt, path, tries_fast_layers, image):
        return replace(path, is_faithful=True)
    path = replace(path, is_faithful=_holds(real, adapt, path, False, image))
    if path.is_faithful is False and hasattr(adapter, "as_wrapper"):
        return _traced_path(
            adapt, replace(path, has_user_code=True, traces_call=True), image, tries_fast_layers
        )
    return _checked_path(adapt, path, image, real, tries_fast_layers)


def _traced_path(
    adapt: Adapt, path: GradientPath, image: Tensor, tries_fast_layers: bool
) -> GradientPath | None:
    """Find the path through the detections that the model's own call returns."""
    adapter = adapt(path, False)
    assert isinstance(adapter, CalledAdapter)
    try:
        with seeded(0, image.device):
            probe = adapter.probe(image)
    except CopiedResults as error:
        return replace(path, copy_error=str(error))
    if probe is None:
        return None
    if probe.is_service:
        return replace(path, is_service=True)
    path = replace(path, nms_ious=probe.nms_ious)
    real = _detect(adapter, image)
    path = replace(path, is_faithful=_holds(real, adapt, path, False, image))
    return _checked_path(adapt, path, image, real, tries_fast_layers)


def _checked_path(
    adapt: Adapt, path: GradientPath, image: Tensor, real: Instances, tries_fast_layers: bool
) -> GradientPath:
    """Choose how the gradient crosses the user's code, and compare the fast layers with the model's."""
    adapter = adapt(path, False)
    target = _as_target(real, adapter, image)
    if isinstance(adapter, Family) and path.has_user_code:
        path = _with_best_crossing(adapt, path, image, target)
    if tries_fast_layers and not path.is_blocked:
        path = replace(path, fast_layers_fault=_fast_layers_fault(adapt, path, image, target))
    return path


def _detect(adapter: Adapter, image: Tensor) -> Instances:
    with torch.no_grad(), seeded(0, image.device):
        return adapter.detect([image.clone()])[0]


@torch.no_grad()
def _holds(
    real: Instances, adapt: Adapt, path: GradientPath, fast: bool, image: Tensor
) -> bool | None:
    """Check that most of the model's best detections are among the candidates."""
    best = _best_detections(real)
    with trying_user_code():  # a rebuilt pass may not suit the user's layers
        adapter = adapt(path, fast)
        if not len(best) or "candidates" not in capabilities_of(adapter):
            return None
        candidates = _candidates(adapter, image)
        # An adapter's postprocessing may merge boxes and change scores, but a rebuilt pass must be exact.
        is_exact = hasattr(adapter, "as_wrapper") or fast
        held = [_is_among(best[n : n + 1], candidates, is_exact) for n in range(len(best))]
        return sum(held) >= len(held) * (0.8 if is_exact else 0.5)
    return False


def _best_detections(detections: Instances) -> Instances:
    """Return the first few detections that are over a pixel wide and high."""
    sides = detections.boxes[:, 2:] - detections.boxes[:, :2]
    return detections[(sides > 1).all(1)][:_COMPARED]


def _is_among(detection: Instances, candidates: Candidates, is_exact: bool) -> bool:
    label = int(detection.labels)
    if not 0 <= label < candidates.logits.shape[1]:
        return False
    iou = overlap(candidates.boxes_of(slice(None), label), detection.boxes)
    scores = candidates.logits[:, label].sigmoid()
    if is_exact:
        return bool(((iou > 0.95) & ((scores - detection.scores).abs() < _TOLERANCE)).any())
    return bool(((iou > 0.5) & (scores > detection.scores / 100)).any())


def _as_target(real: Instances, adapter: Adapter, image: Tensor) -> Instances:
    """Use the best detections as ground truth, or the middle of the image if there are none."""
    best = _best_detections(real)
    if len(best):
        return Instances(best.boxes, best.labels)
    height, width = image.shape[1:]
    middle = image.new_tensor([[width / 4, height / 4, 3 * width / 4, 3 * height / 4]])
    return Instances(middle, best.labels.new_tensor([adapter.labels[-1]]))


def _with_best_crossing(
    adapt: Adapt, path: GradientPath, image: Tensor, target: Instances
) -> GradientPath:
    """Choose how the gradient crosses the user's code: step by step, unless that gradient is masked."""
    trials = [path]
    if getattr(adapt(path, False), "members", None):
        trials.append(replace(path, skips_preprocessing=True))
    usable = []
    for trial in trials:
        adapter = adapt(trial, False)
        gradient = torch.zeros_like(image)
        with trying_user_code():  # autograd cannot undo some in-place steps
            gradient = _measure(adapter, image, target).gradient
        if gradient.any() and gradient.isfinite().all():
            if len(trials) == 1 or not _has_masked_gradient(adapter, gradient, image, target):
                return trial
            usable.append(trial)
    return usable[0] if usable else replace(path, is_blocked=True)


@torch.no_grad()
def _has_masked_gradient(
    adapter: Adapter, gradient: Tensor, image: Tensor, target: Instances
) -> bool:
    def values(images: list[Tensor]) -> list[float]:
        return [float(_objective(adapter, trial, target)[0]) for trial in images]

    return bool(misleads(gradient, image, values, seed=0))


def _fast_layers_fault(
    adapt: Adapt, path: GradientPath, image: Tensor, target: Instances
) -> str | None:
    """Say how the fast layers differ from the model's own, or return None if they agree."""
    stock_types = list(map(type, adapt(path, False).model.modules()))
    fast_types = list(map(type, adapt(path, True).model.modules()))
    if fast_types == stock_types:  # nothing was replaced
        return None
    stock = _measure(adapt(path, False), image, target)
    failures: list[Exception] = []
    with trying_user_code(failures):  # it may read a layer that was replaced
        fast = _measure(adapt(path, True), image, target)
    if failures:
        return f"raised {type(failures[0]).__name__}"
    if not _are_close(stock.outputs, fast.outputs, _TOLERANCE):
        return "gave other outputs"
    error_size = (fast.gradient - stock.gradient).norm()
    if error_size > _GRADIENT_TOLERANCE * stock.gradient.norm():
        return "gave another gradient"
    return None


def _measure(adapter: Adapter, image: Tensor, target: Instances) -> _Measurement:
    """Return a summary of the model's outputs on the image, and the gradient of an objective."""
    leaf = image.clone().requires_grad_()
    with torch.enable_grad(), differentiable(adapter.model, has_user_code(adapter.model)):
        value, outputs = _objective(adapter, leaf * 1, target)
    if "features" in capabilities_of(adapter) and not isinstance(adapter, Family):
        with torch.no_grad(), seeded(0, image.device):
            outputs = torch.cat([outputs, *map(_quantiles, adapter.features([image.clone()])[0])])
    if not value.requires_grad:
        return _Measurement(outputs, torch.zeros_like(image))
    return _Measurement(outputs, *torch.autograd.grad(value, leaf, materialize_grads=True))


def _objective(adapter: Adapter, image: Tensor, target: Instances) -> tuple[Tensor, Tensor]:
    """Return a number to differentiate, and a summary of the outputs behind it."""
    if "candidates" in capabilities_of(adapter):
        candidates = _candidates(adapter, image)
        logits = candidates.logits.detach().flatten().clamp(min=-100)
        best = logits.topk(min(3, len(logits))).values
        outputs = best, _quantiles(logits), _quantiles(candidates.boxes / 100)
        return missed_objects(candidates, target), torch.cat(outputs)
    with seeded(0, image.device):
        terms = torch.stack(list(adapter.losses([image], [target])[0].values()))
    return terms.sum(), terms.detach()


def _candidates(adapter: Adapter, image: Tensor) -> Candidates:
    with seeded(0, image.device):
        return adapter.candidates([image.clone()])[0]


def _quantiles(values: Tensor) -> Tensor:
    """Summarise values in a way that neither their order nor one more proposal changes much."""
    ordered = values.detach().flatten().float().sort().values
    if not len(ordered):
        return ordered
    return torch.stack([part.mean() for part in ordered.tensor_split(min(4, len(ordered)))])


def _are_close(one: Tensor, other: Tensor, tolerance: float) -> bool:
    same_shape = one.shape == other.shape
    return same_shape and torch.allclose(one, other, tolerance, tolerance, equal_nan=True)


def missed_objects(candidates: Candidates, target: Instances) -> Tensor:
    """A smooth objective for checking gradients: it rises as the objects' candidates lose score and overlap."""
    if not len(target):
        return -candidates.logits.logsumexp((0, 1))
    rows, iou = around(candidates, target)
    logits = candidates.logits[rows, target.labels[:, None]]
    evidence = (logits + F.logsigmoid((iou - MATCH) * 10)).logsumexp(1)
    # Without a floor, the value would jump where a traced model stops returning an object's boxes.
    return -(F.softplus(evidence - _LOST) + _LOST).mean()


def misleads(
    gradient: Tensor, image: Tensor, values: Callable[[list[Tensor]], list[float]], seed: int
) -> bool | None:
    """Check whether a gradient fails to predict `values`, the objective at nearby images.

    Returns None where the objective hardly moves in any direction, so that the test is inconclusive.
    """
    signs = gradient.nan_to_num(0, 0, 0).sign()
    generator = image_generator(image, seed, "slope")
    random_signs = [
        torch.empty_like(image).normal_(generator=generator).sign() for _ in range(_RANDOM_STEPS)
    ]
    verdict = None
    for size in _SIZES:
        trials = [
            (image + size * direction).clamp(0, 1) for direction in (signs, -signs, *random_signs)
        ]
        uphill, downhill, *at_random = values(trials)
        gain = uphill - downhill
        random_spread = max(at_random) - min(at_random)
        predicted_gain = float((gradient * (trials[0] - trials[1])).sum())
        if max(abs(gain), random_spread) < 1e-4 * max(abs(uphill), 1e-2):
            continue
        if _MARGIN * random_spread < gain < _UNDERESTIMATE * predicted_gain:
            return False
        verdict = True
    return verdict
