"""Gives a gradient to the steps of a user's code that block it (BPDA, Athalye et al. 2018).

The code computes the same values as always. Only the blocking step gets a stand-in in the backward
pass, and the differentiable steps around it keep their true gradient:

- Rounding and `detach` count as the identity, and `no_grad` is ignored.
- A comparison or a sign that becomes a number counts as a sigmoid.
- An image that comes back from integers, NumPy or Pillow is joined to the one that it resembles.
"""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from robust_det.core.messages import is_out_of_memory
from robust_det.core.randomness import saved_state
from robust_det.defenses.resemblance import is_image, rejoined, with_gradient_of

# A library's network detaches and rounds on purpose, such as for proposals and indices.
_NETWORK_CODE = re.compile(
    r"torchvision\.(models|ops)|ultralytics\.nn|timm\.|transformers\..*modeling_"
)
_OUR_CODE = re.compile(r"robust_det\.(core|detectors|objectives)")
_ROUNDINGS = {"round", "floor", "ceil", "trunc", "fix"}
_DIVISIONS = {"floor_divide", "floordiv", "ifloordiv"}
_REMAINDERS = {"remainder", "fmod", "mod", "imod", "frac"}
_ABOVE = {"gt", "ge", "greater", "greater_equal"}
_BELOW = {"lt", "le", "less", "less_equal"}
_CASTS = {"to", "type", "type_as", "float", "double", "half"}
_RANGES = {"arange", "linspace"}
_ARITHMETIC = re.compile(r"[ir]?(add|sub|mul|div|truediv)|where|lerp")
_MOST_SOURCES = 16
_SIGMOID_WIDTH = 0.25  # in standard deviations of what is compared

_active: ContextVar["_StraightThrough | None"] = ContextVar("straight-through mode", default=None)
_log: ContextVar[dict[str, None] | None] = ContextVar("approximated steps", default=None)


def straight_through(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` so that the gradient crosses its blocking steps. Calls may be nested."""
    inputs = [each for each in _tensors((args, kwargs)) if each.requires_grad]
    outer = _active.get()
    if not inputs or not (outer or torch.is_grad_enabled()):
        return function(*args, **kwargs)
    mode = outer or _StraightThrough()
    mode.sources += filter(is_image, inputs)
    restore_random_state = saved_state(inputs[0].device)
    try:
        with mode.running(is_outermost=outer is None):
            result = function(*args, **kwargs)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        # Code that runs an optimiser, say, cannot be followed. A real error is raised again.
        with mode.pausing():
            result = _call_plainly(function, args, kwargs, restore_random_state)
    with mode.pausing():
        return tree_map_only(Tensor, lambda each: mode.rejoin(each, _name_of(function)), result)


def rejoin(view: Tensor, image: Tensor, step: str) -> Tensor:
    """Put `view`, which was made from `image`, back on the graph if it has left it."""
    mode = _active.get() or _StraightThrough()
    with mode.pausing(), torch.inference_mode(False), torch.enable_grad():
        mode.sources = [image, *mode.sources]
        return mode.rejoin(view, step)


def follow_detached() -> None:
    """Give what the running code has detached so far its full gradient, wherever it is used next."""
    if mode := _active.get():
        mode._provisional.clear()


@contextmanager
def recording_approximations() -> Iterator[dict[str, None]]:
    """Collect, as keys, the names of the steps whose stand-in a backward pass goes through."""
    token = _log.set({})
    try:
        yield _log.get()  # type: ignore[misc]
    finally:
        _log.reset(token)


def recorder(step: str) -> Callable[..., None]:
    """Return a function that records `step` as approximated, from any thread of a backward pass."""
    log = _log.get()
    return lambda *_: None if log is None else log.update({step: None})


def approximated(tensor: Tensor, step: str) -> Tensor:
    """Record `step` once a gradient reaches `tensor`."""
    if _log.get() is not None and tensor.requires_grad:
        tensor.register_hook(recorder(step))
    return tensor


def guard_batch_norm(output: Tensor) -> Tensor:
    """Avoid a fault of torch 2.14 on the CPU, in the backward pass of the batch norm before `output`.

    It trusts the batch stride of the gradient, which for a batch of one can have any value.
    """

    def restride(gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        return gradient.as_strided(gradient.shape, (gradient.numel(), *gradient.stride()[1:]))

    if output.requires_grad and len(output) == 1:
        output.register_hook(restride)
    return output


class _OwnAutograd(Exception):
    """The user's code takes gradients itself, which the stand-ins would change."""


class _StraightThrough(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.sources: list[Tensor] = []  # images on the graph, which may come back from outside it
        self._latest_image: list[Tensor] = []
        self._paused = False
        self._has_left_graph = False
        self._rejoined = WeakIdKeyDictionary()
        self._comparisons = WeakIdKeyDictionary()
        # A mask, or a detached term of the user's own straight-through estimator, is meant to be a
        # constant. So these tensors lose their stand-in where they meet a true gradient.
        self._provisional = WeakIdKeyDictionary()
        # A grid of coordinates may resemble a photo, but was not made from it.
        self._grids = WeakIdKeyDictionary()

    @contextmanager
    def running(self, is_outermost: bool) -> Iterator[None]:
        token = _active.set(self)
        try:
            with self.pausing(False), self if is_outermost else nullcontext():
                yield
        finally:
            _active.reset(token)

    @contextmanager
    def pausing(self, paused: bool = True) -> Iterator[None]:
        before, self._paused = self._paused, paused
        try:
            yield
        finally:
            self._paused = before

    def rejoin(self, tensor: Tensor, step: str) -> Tensor:
        """Return an image that is off the graph joined to its source, and anything else as it is."""
        if tensor.requires_grad or isinstance(tensor, nn.Parameter) or not is_image(tensor):
            return tensor
        if tensor in self._grids:
            return tensor
        if tensor not in self._rejoined:
            sources = [*self.sources[:1], *self.sources[1:][-_MOST_SOURCES:]]
            with torch.inference_mode(False), torch.enable_grad():
                joined = rejoined(tensor, sources)
            self._rejoined[tensor] = joined if joined is None else approximated(joined, step)
            if joined is not None and ((tensor == 0) | (tensor == 1)).all():
                self._provisional[joined] = True
        return tensor if self._rejoined[tensor] is None else self._rejoined[tensor]

    def __torch_function__(
        self, function: Callable, types: object, args: Sequence = (), kwargs: dict | None = None
    ) -> object:
        kwargs, name = kwargs or {}, operation_name(function)
        if self._paused or not name or _is_in_custom_function():
            return function(*args, **kwargs)
        module, caller = calling_code()
        if _OUR_CODE.match(module):
            return function(*args, **kwargs)
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self._apply(function, name, args, kwargs, module, caller)
        return self._apply(function, name, args, kwargs, module, caller)

    def _apply(
        self, function: Callable, name: str, args: Sequence, kwargs: dict, module: str, caller: str
    ) -> object:
        is_network = _NETWORK_CODE.match(module)
        if self._has_left_graph and not is_network:
            step = f"a round trip through integers, NumPy or Pillow in {caller}"
            args, kwargs = tree_map_only(Tensor, lambda x: self.rejoin(x, step), (args, kwargs))
        if not torch.is_grad_enabled() and any(x.requires_grad for x in _tensors((args, kwargs))):
            torch.set_grad_enabled(True)  # until the user's no_grad block ends
        if is_network:
            return function(*args, **kwargs)
        if name in ("requires_grad", "backward", "grad"):
            raise _OwnAutograd
        if name in _CASTS and isinstance(args[0], Tensor) and args[0] in self._comparisons:
            return self._smooth_step(function(*args, **kwargs), *self._comparisons[args[0]])
        attached = [each for each in _tensors((args, kwargs)) if each.requires_grad]
        if not attached:
            result = function(*args, **kwargs)
            inputs = _tensors((args, kwargs))
            if name in _RANGES or (inputs and all(tensor in self._grids for tensor in inputs)):
                self._grids.update((tensor, True) for tensor in _tensors(result))
            return result
        provisional = [tensor in self._provisional for tensor in attached]
        activations = [tensor for tensor in attached if not isinstance(tensor, nn.Parameter)]
        meets_true_gradient = any(tensor not in self._provisional for tensor in activations)
        if any(provisional) and meets_true_gradient and _ARITHMETIC.fullmatch(name):
            args = tree_map_only(
                Tensor, lambda x: x.detach() if x in self._provisional else x, args
            )
        result = self._cross(function, name, args, kwargs, f"{name} in {caller}")
        if all(provisional):
            self._provisional.update((each, True) for each in _tensors(result))
        images = [each for each in attached if is_image(each)]
        self._latest_image = [each for each in images if each.ndim > 2][:1] or self._latest_image
        if _leaves_graph(result):
            self._has_left_graph = True
            self.sources += {id(each): each for each in self._latest_image + images}.values()
        return result

    def _cross(
        self, function: Callable, name: str, args: Sequence, kwargs: dict, step: str
    ) -> object:
        """Run one operation of the user's on a tensor that is on the graph."""
        if not args:
            return function(*args, **kwargs)
        first = args[0]
        if name in ("detach", "data"):
            alias = first.view_as(first)
            self._provisional[alias] = True
            return alias
        if name in ("numpy", "array"):
            return function(first.detach(), *args[1:], **kwargs)
        if name in _DIVISIONS or (name == "div" and kwargs.get("rounding_mode")):
            return _replaced(function, args, kwargs, first / args[1], step)
        if name in _ROUNDINGS:
            return _replaced(function, args, kwargs, first.clone(), step)
        if name in _REMAINDERS:  # x - x % step is a rounding too
            return _replaced(function, args, kwargs, first * 0, step)
        result = function(*args, **kwargs)
        if name in ("sign", "sgn"):
            return self._smooth_step(result, first, 0, step)
        if name in _ABOVE | _BELOW and len(args) == 2:
            larger, smaller = args if name in _ABOVE else args[::-1]
            self._comparisons[result] = larger, smaller, step.replace(name, "a threshold", 1)
        return guard_batch_norm(result) if name == "batch_norm" else result

    def _smooth_step(self, result: Tensor, larger: Any, smaller: Any, step: str) -> Tensor:
        if not result.is_floating_point() or result.numel() < 2:
            return result
        margin = (larger - smaller).to(result)
        width = (_SIGMOID_WIDTH * margin.detach().std()).nan_to_num(1).clamp(min=1e-12)
        smooth = approximated(with_gradient_of(result, (margin / width).sigmoid()), step)
        self._provisional[smooth] = True
        return smooth


def _replaced(
    function: Callable, args: Sequence, kwargs: dict, surrogate: Tensor, step: str
) -> Tensor:
    """Run an operation, which may be in place, and give its result the surrogate's gradient."""
    first, *rest = tree_map_only(Tensor, lambda each: each.detach().clone(), tuple(args))
    value = function(first, *rest, **kwargs)
    result = approximated(with_gradient_of(value, surrogate), step)
    return args[0].copy_(result) if value is first else result


def _call_plainly(
    function: Callable, args: Sequence, kwargs: dict, restore_random_state: Callable[[], None]
) -> object:
    restore_random_state()
    with suppress(RuntimeError):  # such as for calling numpy() on a tensor that is on the graph
        return function(*args, **kwargs)
    restore_random_state()
    args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
    return function(*args, **kwargs)


def _tensors(values: object) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _leaves_graph(result: object) -> bool:
    if isinstance(result, np.ndarray | list):
        return not _tensors(result[:1] if isinstance(result, list) else ())
    return any(not each.is_floating_point() for each in _tensors(result))


def operation_name(function: Callable) -> str:
    """Name an operation, alike for its in-place and operator forms. Reading `shape` has no name."""
    name = getattr(function, "__name__", "an operation")
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", "")  # type: ignore[attr-defined]
        watched = ("data", "T", "mT") if name == "__get__" else ("requires_grad",)
        return attribute if attribute in watched else ""
    return name.partition(".")[0].strip("_")  # an exported graph calls `detach.default`


def _is_in_custom_function() -> bool:
    """Check for the forward pass of an `autograd.Function`, which brings its own gradient."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def calling_code() -> tuple[str, str]:
    """Return the module and the function, outside torch, that asked for the current operation.

    Call it from a mode's `__torch_function__`.
    """
    frame: Any = sys._getframe(1)
    while True:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module.partition(".")[0] != "torch" and function != "__torch_function__":
            return module, f"{module}.{function}"
        frame = frame.f_back


def _name_of(function: Callable) -> str:
    owner = getattr(function, "__self__", function)
    return f"all of {getattr(owner, '__name__', type(owner).__name__)}"
