"""Keeps channels-last maps away from code that may not expect them, such as `x.view(N, -1)`."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from robust_det.detectors.fast.layers import FrozenConv
from robust_det.detectors.fast.patterns import takes_any_layout

_READ_BY_ADAPTERS = ("torchvision.models.detection.", "ultralytics.nn.tasks")
_inside = ContextVar("inside a module that takes any layout", default=False)


def confine_channels_last(twin: nn.Module) -> None:
    """Make the fast layers return contiguous tensors. Any part may be called directly, so the outermost does it."""
    detector = type(twin).__module__.startswith(_READ_BY_ADAPTERS)
    if detector and all(map(takes_any_layout, twin.modules())):
        return
    for module in twin.modules():  # parents first, since a wrapped layer counts as hooked
        layers = list(module.modules())
        if FrozenConv in map(type, layers) and all(map(takes_any_layout, layers)):
            module.forward = partial(_confined, module.forward)


def _confined(forward: Callable[..., object], *args: object, **kwargs: object) -> object:
    if _inside.get():
        return forward(*args, **kwargs)
    token = _inside.set(True)
    try:
        return tree_map_only(Tensor, Tensor.contiguous, forward(*args, **kwargs))
    finally:
        _inside.reset(token)
