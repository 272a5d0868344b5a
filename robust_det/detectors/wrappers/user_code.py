"""Tells the user's code in a model from a library's, and patches modules for the length of a call."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from robust_det.core.messages import is_out_of_memory
from robust_det.defenses.straight_through import guard_batch_norm, straight_through

Route = tuple[str | int, ...]
"""The attributes and keys that lead from a model to one of its modules."""

DROPOUT = nn.modules.dropout._DropoutNd
_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "ultralytics", "robust_det")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_ABSENT = object()


def submodules(model: nn.Module) -> dict[Route, nn.Module]:
    """Return the model and all its modules, also those that it keeps in plain lists and dicts."""
    routes_by_id: dict[int, tuple[Route, nn.Module]] = {}

    def visit(route: Route, module: nn.Module) -> None:
        routes_by_id[id(module)] = route, module
        for steps, child in _children(module):
            if isinstance(child, nn.Module) and id(child) not in routes_by_id:
                visit((*route, *steps), child)

    visit((), model)
    return dict(routes_by_id.values())


def _children(module: nn.Module) -> Iterator[tuple[Route, object]]:
    yield from (((name,), child) for name, child in module._modules.items())
    if isinstance(module, torch.jit.ScriptModule) or _is_library_class(type(module)):
        return
    for name, value in vars(module).items():
        if isinstance(value, list | tuple):
            yield from (((name, index), item) for index, item in enumerate(value))
        elif isinstance(value, dict) and name != "_modules":
            yield from (((name, key), item) for key, item in value.items())


def follow(model: nn.Module, route: Route) -> nn.Module:
    """Return the module at the end of a route, in the model or in a copy of it."""
    reached: Any = model
    for step in route:
        reached = getattr(reached, str(step)) if isinstance(reached, nn.Module) else reached[step]
    return reached


def runs_user_code(module: nn.Module) -> bool:
    """Check whether calling this module, apart from its children, runs any code but a library's."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return True
    if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
        return True  # its class is torch's, but its code may be anyone's
    kind = type(module)
    attributes = vars(module)
    hooks = [hook for name in _HOOKS for hook in attributes.get(name, {}).values()]
    methods = [
        value for name, value in attributes.items() if callable(value) and hasattr(kind, name)
    ]
    return not (_is_library_class(kind) and all(map(_is_library_function, hooks + methods)))


def has_user_code(model: nn.Module) -> bool:
    return any(map(runs_user_code, model.modules()))


def _is_library_class(kind: type[nn.Module]) -> bool:
    return _is_unpatched(kind, kind.forward)  # type: ignore[arg-type]  # a class is hashable


@lru_cache(1024)
def _is_unpatched(kind: type, forward: object) -> bool:
    """Check that a class and its methods are a library's. `forward` keys the cache, as it may be patched."""
    methods = filter(inspect.isfunction, [forward, *vars(kind).values()])
    return _is_library(kind.__module__) and all(map(_is_library_function, methods))


def _is_library_function(function: object) -> bool:
    if isinstance(function, partial):
        return _is_library_function(function.func)
    # Unlike `__module__`, a function's globals are not copied by `functools.wraps`.
    names = getattr(function, "__globals__", None)
    return _is_library(names.get("__name__", "") if names else type(function).__module__)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


@contextmanager
def trying_user_code(failures: list[Exception] | None = None) -> Iterator[None]:
    """Suppress whatever a trial call raises, and add it to `failures`.

    Running out of memory says nothing about the model, so that error is raised.
    """
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if failures is not None:
            failures.append(error)


@contextmanager
def patched(owner: object, **values: object) -> Iterator[None]:
    """Set attributes of one object for the length of a block."""
    attributes = vars(owner)
    before = {name: attributes.get(name, _ABSENT) for name in values}
    attributes.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = value


@contextmanager
def intercepted(owner: object, method: str, around: Callable[..., object]) -> Iterator[None]:
    """Send calls of one object's method to `around`, which gets the method as its first argument."""
    with patched(owner, **{method: partial(around, getattr(owner, method))}):
        yield


@contextmanager
def differentiable(model: nn.Module, crosses_user_code: bool) -> Iterator[None]:
    """Guard the model's batch norm, and optionally cross the user's non-differentiable steps."""
    with ExitStack() as stack:
        for module in submodules(model).values() if crosses_user_code else model.modules():
            if isinstance(module, torch.jit.ScriptModule):
                continue  # no mode can see its operations
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                stack.enter_context(intercepted(module, "_call_impl", _guarded))
            if crosses_user_code and runs_user_code(module):
                stack.enter_context(intercepted(module, "_call_impl", straight_through))
        yield


def _guarded(call: Callable, *args: object, **kwargs: object) -> object:
    return guard_batch_norm(call(*args, **kwargs))


def set_eval(model: nn.Module) -> nn.Module:
    """Put a model into eval mode as its user would have it.

    Dropout that was switched back on in a model in eval mode is a defense, and stays on.
    """
    modules = list(model.modules())
    dropouts = (dropout for dropout in modules if isinstance(dropout, DROPOUT))
    kept = [dropout for dropout in dropouts if dropout.training and not model.training]
    with ExitStack() as stack:
        for module in modules:
            # On Ultralytics' YOLO object train() starts a training run, and an export's raises.
            is_yolo = hasattr(module, "trainer") and hasattr(module, "predictor")
            if is_yolo or isinstance(module, torch.fx.GraphModule):
                stack.enter_context(patched(module, train=partial(nn.Module.train, module)))
        model.train(False)
    for module in kept:
        module.train()
    return model
