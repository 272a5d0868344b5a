"""Collects what decides how an object behaves: its code, its values and what it has captured.

Names and `repr` will not do, since an edited function or a retrained module keeps both. The code of
installed packages is not walked through: it counts by its name.
"""

import argparse
import ast
import dis
import functools
import hashlib
import inspect
import logging
import os
import re
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import PurePath

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

_SCALARS = (bool, int, float, str)
_PLAIN: tuple[type, ...] = (*_SCALARS, type(None), complex, bytes, bytearray, range, slice)
_PLAIN += (np.generic, Enum, PurePath, re.Pattern, torch.dtype)
_NOT_ENTERED = (*_PLAIN, Tensor, Image.Image, torch.fx.Graph)
_NOT_ENTERED += (types.ModuleType, logging.Logger, type(os.environ))
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_PYTHON_BOOKKEEPING = re.compile(r"__\w+__|_abc_impl|_[a-z2_]+_")  # the last is of an Enum
_TORCH_BOOKKEEPING = frozenset(vars(nn.Module()))
_ART_BOOKKEEPING = frozenset(["_estimator", "estimator", "_batch_id", "_i_max_iter"])
_WRAPPED_FUNCTION = {staticmethod: "__func__", classmethod: "__func__", property: "fget"}


class Contents:
    """Everything that can be reached from some named objects, in a fixed order.

    `items` pairs each object with the name of what holds it, such as "Guard.limit". That name is None
    where a library holds it, since a library also keeps caches, connections and counters.
    """

    def __init__(self, named: Mapping[str, object]) -> None:
        self.items: list[tuple[str | None, object]] = []
        self._entered: set[int] = set()  # `items` keeps each alive, so that no id is used twice
        for name, thing in named.items():
            self._visit(name, thing)

    def _visit(self, name: str | None, thing: object) -> None:
        self.items.append((name, thing))
        # A model has thousands of items and is visited at each call, so the quickest tests come first.
        if type(thing) in _SCALARS or id(thing) in self._entered:
            return
        # Python shares equal tuples or not as it likes, so one is entered each time that it is met.
        if type(thing) is tuple:
            for member in thing:
                self._visit(name, member)
            return
        if isinstance(thing, _NOT_ENTERED):
            return
        if not isinstance(thing, tuple):
            self._entered.add(id(thing))
        for member in _members(thing):
            self._visit(name, member)
        for attribute_name, value in _named_parts(thing):
            self._visit(attribute_name, value)


def modules_in(thing: object) -> list[nn.Module]:
    """Return the torch modules that an object is, holds or has captured."""
    items = Contents({"": thing}).items
    return list({id(item): item for _, item in items if isinstance(item, nn.Module)}.values())


def are_alike(one: object, other: object) -> bool:
    """Check whether two objects of this process have the same code, values and weights."""

    def summaries(thing: object) -> list[object]:
        return [summary_of(item) for _, item in Contents({"": thing}).items]

    return summaries(one) == summaries(other)


def summary_of(item: object) -> object:
    """Return a value that is equal for equal items of `Contents`, apart from what they hold."""
    if isinstance(item, _PLAIN):
        return repr(item)
    if isinstance(item, Tensor):
        return tuple(item.shape), tensor_digest(item)
    if isinstance(item, list | tuple | deque | dict | set | frozenset):
        return len(item)
    if isinstance(item, Image.Image | np.ndarray) and np.asarray(item).dtype != object:
        array = np.asarray(item)
        return array.shape, hashlib.sha256(array.tobytes()).hexdigest()
    if isinstance(item, types.CodeType):
        return item
    is_named = isinstance(item, type | types.FunctionType | types.BuiltinFunctionType | np.ufunc)
    definition = item if is_named else type(item)
    return getattr(definition, "__qualname__", None) or getattr(definition, "__name__", "")


def source_of(code: types.CodeType) -> object:
    """Return a function's source as a tree, without its comments, docstrings and layout.

    Code that has no source, such as that of `python -c`, counts by its names and constants.
    """
    try:
        definitions = _definitions_by_line("".join(inspect.findsource(code)[0]))
        return list(map(_outline, definitions[code.co_firstlineno]))
    except (OSError, SyntaxError, KeyError):
        constants = code.co_consts[1:]  # the first is the docstring
        return code.co_names, [value for value in constants if isinstance(value, _SCALARS)]


@functools.lru_cache(16)
def _definitions_by_line(source: str) -> dict[int, list[ast.AST]]:
    definitions: dict[int, list[ast.AST]] = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            decorators = getattr(node, "decorator_list", [])
            first_line = decorators[0].lineno if decorators else node.lineno
            definitions.setdefault(first_line, []).append(node)
    return definitions


def _outline(node: object) -> object:
    """Return a syntax tree as lists. Unlike `ast.dump`, this is the same in each version of Python."""
    if isinstance(node, list):
        return [_outline(child) for child in node if not _is_docstring(child)]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.JoinedStr):  # to which Python 3.12 adds empty pieces
        return _outline([piece for piece in node.values if getattr(piece, "value", None) != ""])
    fields = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
    return type(node).__name__, [(name, _outline(value)) for name, value in fields]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def tensor_digest(tensor: Tensor) -> str:
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    flat = dense.cpu().contiguous().reshape(-1)
    return hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()


def _members(thing: object) -> list[object]:
    """Return what a container holds, or the function that a method wraps."""
    if isinstance(thing, set | frozenset):
        return sorted(thing, key=repr)
    if isinstance(thing, list | tuple | deque):
        return list(thing)
    if isinstance(thing, np.ndarray) and thing.dtype == object:
        return list(thing.flat)
    if isinstance(thing, dict | types.MappingProxyType):
        return [*thing, *thing.values()]
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, types.BuiltinFunctionType):
        return [thing.__self__]
    if type(thing) in _WRAPPED_FUNCTION:
        return [getattr(thing, _WRAPPED_FUNCTION[type(thing)])]
    return []


def _named_parts(thing: object) -> Iterator[tuple[str | None, object]]:
    if isinstance(thing, types.FunctionType):
        yield from _function_parts(thing)
    elif isinstance(thing, functools.partial):
        yield f"the arguments of {summary_of(thing.func)}", (thing.func, thing.args, thing.keywords)
    elif isinstance(thing, type):
        yield from () if _is_library(thing.__module__) else _class_parts(thing)
    elif type(thing).__module__ != "builtins":
        yield None, type(thing)
        if isinstance(thing, nn.Module):
            yield from _module_parts(thing)
        yield from _attributes(thing)


def _function_parts(function: types.FunctionType) -> Iterator[tuple[str | None, object]]:
    code = function.__code__
    is_users = not _is_library(function.__globals__.get("__name__"))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():  # which is one that has not been assigned yet
            yield name if is_users else None, cell.cell_contents
    if not is_users:
        return
    yield f"the code of {code.co_qualname}", code
    defaults = function.__defaults__, function.__kwdefaults__, vars(function)
    yield f"the defaults of {code.co_qualname}", defaults
    global_names, attribute_names = _names_used(code)
    for name in filter(function.__globals__.__contains__, global_names):
        value = function.__globals__[name]
        yield name, value
        if isinstance(value, types.ModuleType) and not _is_library(value.__name__):
            for attribute in filter(vars(value).__contains__, attribute_names):
                yield f"{name}.{attribute}", vars(value)[attribute]


@functools.lru_cache(1024)
def _names_used(code: types.CodeType) -> tuple[list[str], list[str]]:
    """Return the global names that some code reads, and all names, which include attributes."""
    instructions = dis.get_instructions(code)
    global_names = {step.argval for step in instructions if step.opname == "LOAD_GLOBAL"}
    all_names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner_globals, inner_names = _names_used(constant)
            global_names.update(inner_globals)
            all_names.update(inner_names)
    return sorted(global_names), sorted(all_names)


def _class_parts(kind: type) -> Iterator[tuple[str | None, object]]:
    """Yield the methods and attributes of a user's class. What `__init__` does shows in its objects."""
    for base in kind.__mro__:
        if _is_library(base.__module__):
            yield None, base
            continue
        for name, member in list(vars(base).items()):
            if name == "__call__" or not _PYTHON_BOOKKEEPING.fullmatch(name):
                yield f"{kind.__name__}.{name}", member


def _module_parts(module: nn.Module) -> Iterator[tuple[str, object]]:
    kind = type(module).__name__
    yield f"the layers of {kind}", tuple(module._modules.values())
    yield f"the weights of {kind}", (*module._parameters.values(), *module._buffers.values())
    hooks = [hook for name in _HOOKS for hook in getattr(module, name).values()]
    yield f"the hooks of {kind}", tuple(hooks)


def _attributes(thing: object) -> Iterator[tuple[str | None, object]]:
    kind: type = type(thing)
    is_users = isinstance(thing, _NAMESPACES) or not _is_library(kind.__module__)
    is_module = isinstance(thing, nn.Module)
    package = kind.__module__.partition(".")[0]
    attributes = {name: getattr(thing, name, None) for name in _slots(kind)}
    attributes.update(getattr(thing, "__dict__", {}))
    if isinstance(thing, torch.jit.ScriptModule):  # which keeps its attributes outside Python
        names = vars(getattr(thing, "_actual_script_module", thing))[
            "_concrete_type"
        ].get_attributes()
        attributes = {name: getattr(thing, name) for name in sorted(names)}
    for name, value in attributes.items():
        is_bookkeeping = (
            (is_module and name in _TORCH_BOOKKEEPING)
            or (name in _ART_BOOKKEEPING and _is_art_class(kind))
            or (package == "robust_det" and name.startswith("_cached"))
        )
        if not is_bookkeeping:
            is_layer_option = is_module and package != "robust_det" and isinstance(value, _SCALARS)
            yield f"{kind.__name__}.{name}" if is_users or is_layer_option else None, value


def _is_art_class(kind: type) -> bool:
    return any(base.__module__.startswith("art.") for base in kind.__mro__)


@functools.lru_cache(1024)
def _slots(kind: type) -> list[str]:
    members = (member for base in kind.__mro__ for member in vars(base).items())
    return [name for name, value in members if isinstance(value, types.MemberDescriptorType)]


def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    if package == "robust_det" or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(package), "__dict__", {}).get("__file__") or ""
    return package != "__main__" and ("site-packages" in file or "dist-packages" in file)
