"""A module of no known family that follows torchvision's convention, as ART's estimator needs it.

In eval mode it returns detections, and in training mode, given targets, a dict of losses.
"""

import inspect
from collections.abc import Hashable, Mapping
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from robust_det.core.instances import Instances
from robust_det.core.options import warn_ignored
from robust_det.core.settings import ModelOptions
from robust_det.core.targets import read_detections
from robust_det.data import load_dataset
from robust_det.detectors.family import Family, Losses
from robust_det.detectors.frozen import FrozenCopies
from robust_det.detectors.wrappers.user_code import patched

_MOST_UNNAMED_LABELS = 2048
_AS_IN_EVAL_MODE = (
    nn.modules.batchnorm._NormBase,
    nn.modules.dropout._DropoutNd,
    nn.MultiheadAttention,
)


class CalledAdapter(Family):
    """Takes detections from calling the module. Without losses, it is a black box."""

    takes_half_precision = False

    def __init__(self, model: nn.Module, options: ModelOptions) -> None:
        if options.min_size or options.max_size:
            warn_ignored("min_size" if options.min_size else "max_size", "the module resizes")
        super().__init__(model, options.classes or _MOST_UNNAMED_LABELS)

    def batch_key(self, height: int, width: int) -> Hashable:
        return object()

    def detect(self, images: list[Tensor]) -> list[Instances]:
        found = [read_detections(call(self.model, image[None]), image) for image in images]
        for label in torch.cat([each.labels for each in found]).unique().tolist():
            if label not in self.labels:
                raise ValueError(
                    f"the model gave the label {label}, but has only {self.labels.stop} classes; name "
                    "every class, with None first if the labels count from 1"
                )
        return found


class ConventionalAdapter(CalledAdapter):
    """Takes gradients from the losses that the module returns in training mode."""

    def losses(self, images: list[Tensor], targets: list[Instances]) -> Losses:
        pairs = zip(images, targets, strict=True)
        return [training_losses(self.model, image[None], [target]) for image, target in pairs]


def adapt_unknown(model: nn.Module, options: ModelOptions) -> Family | None:
    """Return an adapter if the module takes targets, or else returns detections for a photo."""
    try:
        inspect.signature(model.forward).bind("images", "targets")
    except (TypeError, ValueError):
        pass
    else:
        has_forward = type(model).forward is not nn.Module.forward or "forward" in vars(model)
        return ConventionalAdapter(model, options) if has_forward else None
    device = next(model.parameters(), torch.empty(0, device="cpu")).device
    try:
        with torch.no_grad():
            photo = load_dataset(limit=1).image(0).to(device)
            read_detections(call(FrozenCopies(model, device).stock(), photo[None]), photo)
    except Exception:  # the user's code may raise anything
        return None
    return CalledAdapter(model, options)


def call(model: nn.Module, images: Tensor | list[Tensor], *targets: object) -> object:
    """Call a module on images. ART gives it a batch tensor, but it may insist on a list."""
    try:
        return model(images.clone() if isinstance(images, Tensor) else images, *targets)
    except (TypeError, AttributeError, AssertionError):
        if isinstance(images, list):
            raise
        return model(list(images.clone()), *targets)


def training_losses(
    model: nn.Module, images: Tensor | list[Tensor], targets: list[Instances]
) -> dict[str, Tensor]:
    """Call the module in training mode. In a frozen model, norms and dropout stay as they are."""
    given = [{"boxes": each.boxes.clone(), "labels": each.labels.clone()} for each in targets]
    with ExitStack() as stack:
        for module in model.modules():
            if not isinstance(module, _AS_IN_EVAL_MODE):
                stack.enter_context(patched(module, training=True))
        losses = call(model, images, given)
    if not isinstance(losses, Mapping) or not all(map(torch.is_tensor, losses.values())):
        raise ValueError(
            "in training mode the model must return a dict of losses, as torchvision's detectors "
            "do; without them, use --attack square"
        )
    return {name: loss.sum() for name, loss in losses.items()}
