"""Keeps a mask or keypoint head working while the layers below it are trained on boxes alone.

The head itself does not change. The feature maps that it reads on an attacked image are pulled
towards those that the starting model gave on the clean image.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from robust_det.core.instances import Instances
from robust_det.core.shapes import SHAPE_NAMES
from robust_det.detectors.fit import TrainingLoss

_LEAST_VARIANCE = 1e-8


class Distillation:
    """Adds `weight` times the drift of the features, since this was built, to a training loss."""

    def __init__(self, training_loss: TrainingLoss, weight: float) -> None:
        self._training_loss = training_loss
        self._weight = weight
        tensors = chain(training_loss.named_parameters(), training_loss.named_buffers())
        self._starting_state = {name: tensor.detach().clone() for name, tensor in tensors}

    def __call__(
        self, images: list[Tensor], clean: list[Tensor], targets: list[Instances], *draw: int
    ) -> Tensor:
        model = self._training_loss.model
        # The same call, with the starting weights, gives maps that are padded and batched alike.
        with _recorded_features(model) as starting_maps, torch.no_grad():
            functional_call(self._training_loss, self._starting_state, (clean, targets, *draw))
        with _recorded_features(model) as maps:
            loss = self._training_loss(images, targets, *draw)
        errors = [_relative_error(*pair) for pair in zip(maps, starting_maps, strict=True)]
        return loss + self._weight * sum(errors) / max(len(errors), 1)


def has_shape_head(model: nn.Module) -> bool:
    """Check whether the model, or a detector inside it, predicts masks or keypoints."""
    return any(_is_rcnn_with_shapes(part) or _is_yolo_shape_head(part) for part in model.modules())


def _is_rcnn_with_shapes(module: nn.Module) -> bool:
    heads = getattr(module, "roi_heads", None)
    has_head = any(getattr(heads, f"{name}_head", None) for name in SHAPE_NAMES.values())
    return has_head and hasattr(module, "backbone")


def _is_yolo_shape_head(module: nn.Module) -> bool:
    is_head = type(module).__module__ == "ultralytics.nn.modules.head"
    return is_head and (hasattr(module, "proto") or hasattr(module, "kpt_shape"))


@contextmanager
def _recorded_features(model: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that collects the feature maps which the model's mask and keypoint heads read."""
    maps: list[Tensor] = []

    def record_inputs(module: nn.Module, inputs: object) -> None:
        maps.extend(tree_leaves(inputs))

    def record_outputs(module: nn.Module, inputs: object, outputs: object) -> None:
        maps.extend(tree_leaves(outputs))

    with ExitStack() as hooks:
        for module in model.modules():
            if _is_yolo_shape_head(module):
                hooks.enter_context(module.register_forward_pre_hook(record_inputs))
            elif _is_rcnn_with_shapes(module):
                backbone = module.get_submodule("backbone")
                hooks.enter_context(backbone.register_forward_hook(record_outputs))
        yield maps


def _relative_error(features: Tensor, wanted: Tensor) -> Tensor:
    """Return the mean squared error over the variance, so that every map of every model counts alike."""
    wanted = wanted.float()
    return F.mse_loss(features.float(), wanted) / wanted.var().clamp(min=_LEAST_VARIANCE)
