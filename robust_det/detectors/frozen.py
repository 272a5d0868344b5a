"""Frozen copies of the caller's model, so that no call changes its mode, buffers or gradients."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import chain
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robust_det.core.fingerprint import Fingerprint
from robust_det.core.randomness import GLOBAL_STATE
from robust_det.detectors.fast import speed_up
from robust_det.detectors.wrappers.user_code import DROPOUT, runs_user_code, set_eval, submodules

T = TypeVar("T")
_ROW = 4096
_GROUP = 1 << 21  # values that are joined for one product


class FrozenCopies:
    """A cache of frozen copies: `stock` has the model's own layers, `fast` has faster equivalents."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._cached_state: object = None
        self._cached: dict[object, Any] = {}

    def refresh(self) -> None:
        """Drop the copies if the caller has changed the model since they were made."""
        with GLOBAL_STATE:
            state = _state_of(self._model)
            if state != self._cached_state:
                self._cached_state = state
                self._cached.clear()

    def remembered(self, name: str, find: Callable[[], T | None]) -> T | None:
        """Return the cached result of `find`, until the model changes. None is not cached."""
        with GLOBAL_STATE:
            if self._cached.get(name) is None:
                self._cached[name] = find()
            return self._cached[name]

    def drop_fast(self) -> None:
        """Free the float32 fast copy, for when attacks use another precision."""
        self._cached.pop(None, None)

    def stock(self) -> nn.Module:
        with GLOBAL_STATE, torch.inference_mode(False), torch.no_grad():
            if "stock" not in self._cached:
                self._cached["stock"] = _frozen_copy(self._model, self._device)
            return self._cached["stock"]

    def fast(self, dtype: torch.dtype | None) -> nn.Module:
        with GLOBAL_STATE, torch.inference_mode(False), torch.no_grad():
            if dtype not in self._cached:
                model = _frozen_copy(self.stock(), self._device)
                self._cached[dtype] = speed_up(model, self._device, dtype)
            return self._cached[dtype]


class LiveModel(FrozenCopies):
    """The model itself in place of copies, for attacks during training. The caller sets its mode."""

    def refresh(self) -> None:
        pass

    def stock(self) -> nn.Module:
        return self._model

    def fast(self, dtype: torch.dtype | None) -> nn.Module:
        return self._model


def _frozen_copy(model: nn.Module, device: torch.device) -> nn.Module:
    """Copy the model in eval mode. Weights that keep their device and dtype share the model's memory."""

    def moved(tensor: Tensor, copy: bool) -> Tensor:
        wide = torch.promote_types(tensor.dtype, torch.float32)
        dtype = wide if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(device, dtype, copy=copy)

    memo: dict[int, Any] = {}
    modules = list(submodules(model).values())
    for module in modules:
        for weight in module.parameters(recurse=False):
            memo[id(weight)] = nn.Parameter(
                moved(weight, weight.is_inference()), requires_grad=False
            )
        for value in chain(vars(module).values(), module.buffers(recurse=False)):
            if isinstance(value, Tensor):  # deepcopy refuses one that is part of a graph
                memo[id(value)] = moved(value, copy=True)
    functions = _FunctionCopier(modules, memo)
    for module in filter(runs_user_code, modules):
        hooks = module._forward_pre_hooks, module._forward_hooks
        for value in chain(vars(module).values(), *(each.values() for each in hooks)):
            functions.prepare(value)
    twin = copy.deepcopy(model, memo)
    functions.fill()
    return set_eval(twin)


class _FunctionCopier:
    """Copies the functions that refer to a model, which `deepcopy` would share with the original.

    An assigned `forward` or a hook would otherwise run the caller's modules, on their own device.
    """

    def __init__(self, modules: list[nn.Module], memo: dict[int, Any]) -> None:
        self._modules, self._memo = set(map(id, modules)), memo
        self._pending: list[tuple[Callable[[object], None], object]] = []

    def prepare(self, function: object) -> None:
        """Put a copy of the function in the memo. `fill` sets its references later."""
        if isinstance(function, MethodType):  # its `self` is copied with the model
            return
        if isinstance(function, partial):
            for part in (function.func, *function.args, *function.keywords.values()):
                self.prepare(part)
        if not isinstance(function, FunctionType) or id(function) in self._memo:
            return
        if not self._refers_to_model(function):
            return
        cells = list(function.__closure__ or ())
        owned = [n for n, cell in enumerate(cells) if self._holds_model(cell)]
        closure = tuple(CellType() if n in owned else cell for n, cell in enumerate(cells))
        twin = FunctionType(function.__code__, dict(function.__globals__), closure=closure)
        self._memo[id(function)] = twin
        for n in owned:
            self._copy(partial(setattr, closure[n], "cell_contents"), cells[n].cell_contents)
        for name in ("__defaults__", "__kwdefaults__"):
            self._copy(partial(setattr, twin, name), getattr(function, name))
        for name in function.__globals__.keys() & set(function.__code__.co_names):
            self._copy(partial(twin.__globals__.__setitem__, name), function.__globals__[name])

    def fill(self) -> None:
        for assign, value in self._pending:
            assign(copy.deepcopy(value, self._memo))

    def _copy(self, assign: Callable[[object], None], value: object) -> None:
        if self._refers_to_model(value):
            self.prepare(value)
            self._pending.append((assign, value))
        else:
            assign(value)

    def _holds_model(self, cell: CellType) -> bool:
        is_assigned = cell != CellType()
        return is_assigned and self._refers_to_model(cell.cell_contents)

    def _refers_to_model(self, value: object) -> bool:
        reached = Fingerprint({"": value}, read_tensor=id).modules.values()
        return not self._modules.isdisjoint(map(id, reached))


def _state_of(model: nn.Module) -> object:
    tensors: list[Tensor] = []

    def read(tensor: Tensor) -> object:
        if tensor.layout != torch.strided:
            return id(tensor)
        tensors.append(tensor.detach())
        return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version

    found = Fingerprint({"model": model}, read)
    # A write through `.data` leaves the version as it was, so the values are checked as well.
    dropouts = [each.training for each in model.modules() if isinstance(each, DROPOUT)]
    return (
        found.code,
        found.values,
        found.arrays,
        _checksums(tensors),
        not model.training and dropouts,
    )


def _checksums(tensors: list[Tensor]) -> list[bytes]:
    """Checksum the tensors as rows times a fixed vector, which unlike a sum detects swapped values."""
    groups: dict[torch.device, list[list[Tensor]]] = {}
    filled = 0
    for tensor in tensors:
        mine = groups.setdefault(tensor.device, [[]])
        filled += tensor.numel()
        if filled > _GROUP and tensor.is_cpu and mine[-1]:  # a GPU takes all at once
            mine.append([])
            filled = tensor.numel()
        mine[-1].append(tensor.reshape(-1))
    sums = []
    for device, mine in groups.items():
        weights = torch.arange(_ROW, device=device).float().sin() + 2
        for group in mine:
            values = (torch.cat(group) if len(group) > 1 else group[0]).float()
            whole = len(values) // _ROW * _ROW
            parts = values[:whole], F.pad(values[whole:], (0, whole + _ROW - len(values)))
            with torch.autocast(device.type, enabled=False):
                rows = torch.cat([part.view(-1, _ROW) @ weights for part in parts])
            sums.append(rows.cpu().numpy().tobytes())
    return sums
