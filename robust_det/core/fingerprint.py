"""Hashes whatever decides how an object behaves: its code, its values and what it has captured.

Names and `repr` will not do, since an edited function or a retrained module keeps both. Installed
code is not walked through: it counts by its name.
"""

import dis
import functools
import hashlib
import logging
import os
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from robust_det.core.privacy import public_error
from robust_det.core.registry import versioned_name

_PLAIN = (bool, int, float, complex, str, bytes, range, slice, type(None), np.generic)
_NAMED_VALUES = (Enum, PurePath, re.Pattern, bytearray, torch.dtype, torch.device)
_TRUSTED = ("robust_det", "art", "torch", "numpy", "msgspec")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_OF_ART = {"_estimator", "estimator", "_batch_id", "_i_max_iter"}
_IGNORED = frozenset({*vars(nn.Module()), "_abc_impl", *_OF_ART})
_WRAPPERS = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}


def tensor_digest(tensor: Tensor) -> str:
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    flat = dense.cpu().contiguous().reshape(-1)
    return hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()


class Fingerprint:
    """A record of all that decides how some objects behave.

    `code`, `values` and `arrays` map each attribute path within `parts` to what is found there.
    `built_in` has robust_det's own classes and functions, by their registered names if they have any.
    `modules` are the torch modules that were met. `has_foreign_code` says whether any of the code is
    neither robust_det's, ART's, torch's nor Python's, and so may depend on what no hash sees.
    """

    def __init__(
        self, parts: Mapping[str, object], read_tensor: Callable[[Tensor], object] = tensor_digest
    ) -> None:
        self.code: dict[str, str] = {}
        self.raw_code: dict[str, str] = {}  # function hashes with docstrings, as in run format 2
        self.built_in: dict[str, str] = {}
        self.values: dict[str, object] = {}
        self.arrays: dict[str, object] = {}
        self.modules: dict[str, nn.Module] = {}
        self.has_foreign_code = False
        self._read_tensor = read_tensor
        self._seen: dict[int, object] = {}  # holds each object, so that no id is used twice
        for path, thing in parts.items():
            self._visit(path, thing)

    def _visit(self, path: str, thing: Any) -> None:
        if _is_plain(thing):
            self.values[path] = repr(thing)
        elif isinstance(thing, Tensor):
            self.arrays[path] = (tuple(thing.shape), self._read_tensor(thing))
        elif isinstance(thing, Image.Image):
            self._visit(path, np.asarray(thing))
        elif isinstance(thing, np.ndarray) and thing.dtype != object:
            self.arrays[path] = (thing.shape, hashlib.sha256(thing.tobytes()).hexdigest())
        elif isinstance(thing, tuple) or id(thing) not in self._seen:
            self._seen[id(thing)] = thing
            for name, part in self._parts(path, thing):
                self._visit(f"{path}.{name}", part)

    def _parts(self, path: str, thing: Any) -> Iterator[tuple[object, object]]:
        if isinstance(thing, set | frozenset):
            self.values[path] = sorted(map(repr, filter(_is_plain_key, thing)))
        elif isinstance(thing, list | tuple | deque | np.ndarray):
            self.values[path] = len(thing)
            yield from enumerate(list(thing))
        elif isinstance(thing, dict | types.MappingProxyType):
            self.values[path] = len(thing)
            for position, (key, value) in enumerate(list(thing.items())):
                is_public = _is_plain_key(key) and public_error(str(key)) == str(key)
                yield key if is_public else position, value
        elif type(thing) in _WRAPPERS:
            yield from ((name, getattr(thing, name)) for name in _WRAPPERS[type(thing)])
        elif isinstance(thing, types.FunctionType):
            yield from self._function_parts(path, thing)
        elif isinstance(thing, types.BuiltinFunctionType):
            self.code[path] = thing.__qualname__
            yield "self", thing.__self__
        elif isinstance(thing, type):
            self._note_name(path, thing)
            for base in thing.__mro__:
                if not _is_library(base.__module__):
                    yield from _class_members(base)
        elif not isinstance(thing, types.ModuleType | logging.Logger | type(os.environ)):
            yield from self._object_parts(path, thing)

    def _object_parts(self, path: str, thing: object) -> Iterator[tuple[object, object]]:
        self._note_name(path, type(thing))
        if not _is_library(type(thing).__module__):
            yield "class", type(thing)
        if isinstance(thing, nn.Module):
            self.modules[path] = thing
            yield from (thing._parameters | thing._buffers | thing._modules).items()
            for name in _HOOKS:
                if hooks := getattr(thing, name):
                    yield name.strip("_"), tuple(hooks.values())
        slots = {name: getattr(thing, name, None) for name in _slots(type(thing))}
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
            self._note_name(path, function)
            return
        blocks, self.has_foreign_code = list(_blocks(code)), True
        for hashes, read in ((self.code, _instructions), (self.raw_code, _bytecode)):
            hashes[path] = hashlib.sha256(repr(list(map(read, blocks))).encode()).hexdigest()
        yield "defaults", (function.__defaults__, function.__kwdefaults__, vars(function))
        names = sorted({name for block in blocks for name in block.co_names})
        for name in filter(function.__globals__.__contains__, names):
            value = function.__globals__[name]
            if isinstance(value, types.ModuleType) and not _is_library(value.__name__):
                value = {each: vars(value)[each] for each in names if each in vars(value)}
            yield name, value

    def _note_name(self, path: str, thing: type | types.FunctionType) -> None:
        top = (thing.__module__ or "").partition(".")[0]
        self.has_foreign_code |= top not in _TRUSTED and top not in sys.stdlib_module_names
        if top == "robust_det":
            self.built_in[path] = versioned_name(thing) or ""
            return
        self.code[path] = thing.__qualname__
        for base in getattr(thing, "__mro__", ())[1:]:
            if base.__module__.startswith("robust_det.") and (name := versioned_name(base)):
                self.built_in.setdefault(f"{path}.base", name)


def _is_plain(thing: object) -> bool:
    return isinstance(thing, _PLAIN + _NAMED_VALUES)


def _is_plain_key(thing: object) -> bool:
    return all(map(_is_plain_key, thing)) if isinstance(thing, tuple) else _is_plain(thing)


def _slots(kind: type) -> list[str]:
    declared = (vars(base).get("__slots__", ()) for base in kind.__mro__)
    names = [name for each in declared for name in ([each] if isinstance(each, str) else each)]
    return [name for name in names if name not in ("__dict__", "__weakref__")]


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


def _instructions(code: types.CodeType) -> object:
    """Return what the code does, without its docstring, file name and line numbers."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "NOP"]
    positions = {each.offset: position for position, each in enumerate(steps)}

    def argument(step: dis.Instruction) -> object:
        if step.opcode in dis.hasjrel:
            return positions.get(step.argval, step.argval - step.offset)
        return "code" if isinstance(step.argval, types.CodeType) else _constant(step.argval)

    return [(step.opname, argument(step)) for step in steps]


def _bytecode(code: types.CodeType) -> object:
    constants = [_constant(each) for each in code.co_consts if not isinstance(each, types.CodeType)]
    return code.co_code, code.co_names, constants


def _constant(value: object) -> object:
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _is_library(module: str | None) -> bool:
    top = (module or "").partition(".")[0]
    return top == "robust_det" or top in sys.stdlib_module_names or _is_installed(top)


def _is_installed(package: str) -> bool:
    file = getattr(sys.modules.get(package), "__dict__", {}).get("__file__") or ""
    return package != "__main__" and ("site-packages" in file or "dist-packages" in file)
