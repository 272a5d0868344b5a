"""Hashes whatever decides how an object behaves: its code, its values and what it has captured.

Names and `repr` will not do, since an edited function or a retrained module keeps both. An installed
library's code counts by its name alone.
"""

import functools
import hashlib
import logging
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_PLAIN = (bool, int, float, complex, str, bytes, range, slice, type(None), np.generic)
_NAMED_VALUES = (Enum, PurePath, torch.dtype, torch.device)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_IGNORED = frozenset(vars(nn.Module())) | {"_abc_impl", "_estimator", "estimator"}
_WRAPPERS = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}


def tensor_digest(tensor: Tensor) -> str:
    flat = tensor.detach().cpu().contiguous().reshape(-1)
    return hashlib.sha256(flat.view(torch.uint8).numpy()).hexdigest()


class Fingerprint:
    """`code` and `values` map each part's path to its contents; `modules` are those met on the way."""

    def __init__(
        self, parts: Mapping[str, object], read_tensor: Callable[[Tensor], object] = tensor_digest
    ) -> None:
        self.code: dict[str, str] = {}
        self.values: dict[str, object] = {}
        self.modules: dict[str, nn.Module] = {}
        self._read_tensor = read_tensor
        self._seen: dict[int, object] = {}  # holds each object, so that no id is used twice
        for path, thing in parts.items():
            self._visit(path, thing)

    def _visit(self, path: str, thing: Any) -> None:
        if isinstance(thing, _PLAIN + _NAMED_VALUES):
            self.values[path] = repr(thing)
        elif isinstance(thing, Tensor):
            self.values[path] = (tuple(thing.shape), self._read_tensor(thing))
        elif isinstance(thing, np.ndarray) and thing.dtype != object:
            self.values[path] = (thing.shape, hashlib.sha256(thing.tobytes()).hexdigest())
        elif isinstance(thing, tuple) or id(thing) not in self._seen:
            self._seen[id(thing)] = thing
            for name, part in self._parts(path, thing):
                self._visit(f"{path}.{name}", part)

    def _parts(self, path: str, thing: Any) -> Iterator[tuple[object, object]]:
        if isinstance(thing, set | frozenset):
            self.values[path] = sorted(repr(each) for each in thing if isinstance(each, _PLAIN))
        elif isinstance(thing, list | tuple | np.ndarray):
            self.values[path] = len(thing)
            yield from enumerate(thing)
        elif isinstance(thing, dict):
            self.values[path] = len(thing)
            for position, (key, value) in enumerate(list(thing.items())):
                yield key if isinstance(key, _PLAIN) else position, value
        elif type(thing) in _WRAPPERS:
            yield from ((name, getattr(thing, name)) for name in _WRAPPERS[type(thing)])
        elif isinstance(thing, types.FunctionType):
            yield from self._function_parts(path, thing)
        elif isinstance(thing, type | types.BuiltinFunctionType):
            self.code[path] = thing.__qualname__
            for base in getattr(thing, "__mro__", ()):
                if not _is_library(base.__module__):
                    yield from _class_members(base)
        elif not isinstance(thing, types.ModuleType | logging.Logger):
            yield from self._object_parts(path, thing)

    def _object_parts(self, path: str, thing: object) -> Iterator[tuple[object, object]]:
        self.code[path] = type(thing).__qualname__
        if not _is_library(type(thing).__module__):
            yield "class", type(thing)
        if isinstance(thing, nn.Module):
            self.modules[path] = thing
            yield from (thing._parameters | thing._buffers | thing._modules).items()
            for name in _HOOKS:
                if hooks := getattr(thing, name):
                    yield name.strip("_"), tuple(hooks.values())
        slots = {name: getattr(thing, name, None) for name in getattr(thing, "__slots__", ())}
        for name, value in (slots | dict(getattr(thing, "__dict__", {}))).items():
            if name not in _IGNORED and not name.startswith("_cached"):
                yield name, value

    def _function_parts(
        self, path: str, function: types.FunctionType
    ) -> Iterator[tuple[object, object]]:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                yield name, cell.cell_contents
            except ValueError:  # not assigned yet
                continue
        if _is_library(function.__globals__.get("__name__")):
            self.code[path] = function.__qualname__
            return
        blocks = list(_blocks(code))
        self.code[path] = hashlib.sha256(repr(list(map(_bytecode, blocks))).encode()).hexdigest()
        yield "defaults", (function.__defaults__, function.__kwdefaults__, vars(function))
        names = sorted({name for block in blocks for name in block.co_names})
        for name in filter(function.__globals__.__contains__, names):
            value = function.__globals__[name]
            if isinstance(value, types.ModuleType) and not _is_library(value.__name__):
                value = {each: vars(value)[each] for each in names if each in vars(value)}
            yield name, value


def _class_members(kind: type) -> Iterator[tuple[str, object]]:
    for name, member in list(vars(kind).items()):
        is_bookkeeping = name.startswith("__") and not isinstance(member, types.FunctionType)
        if not is_bookkeeping and name not in _IGNORED:
            yield f"{kind.__name__}.{name}", member


def _blocks(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _blocks(constant)


def _bytecode(code: types.CodeType) -> object:
    """Without file names and line numbers, which differ from one notebook cell to the next."""
    constants = [
        sorted(map(repr, each)) if isinstance(each, frozenset) else each
        for each in code.co_consts
        if not isinstance(each, types.CodeType)
    ]
    return code.co_code, code.co_names, constants


@functools.cache
def _is_library(module: str | None) -> bool:
    top = (module or "").partition(".")[0]
    if top == "robust_det" or top in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(top), "__file__", None) or ""
    return top != "__main__" and bool({"site-packages", "dist-packages"} & set(Path(file).parts))
