"""Frozen copies of the caller's model, so that no call changes its mode, buffers or gradients."""

import copy
from collections import defaultdict
from collections.abc import Callable, Container
from functools import cache, partial
from itertools import chain
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robust_det.core.fingerprint import Contents, modules_in, summary_of
from robust_det.core.randomness import GLOBAL_STATE
from robust_det.detectors.fast import speed_up
from robust_det.detectors.wrappers.user_code import DROPOUT, runs_user_code, set_eval, submodules

T = TypeVar("T")
_ROW = 4096
_LARGE = 1 << 17  # values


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

    memo: dict[int, object] = {}
    modules = list(submodules(model).values())
    for module in modules:
        for weight in module.parameters(recurse=False):
            shared = moved(weight, copy=weight.is_inference())
            memo[id(weight)] = nn.Parameter(shared, requires_grad=False)
        for value in chain(vars(module).values(), module.buffers(recurse=False)):
            if isinstance(value, Tensor):  # deepcopy refuses one that is part of a graph
                memo[id(value)] = moved(value, copy=True)
    functions = _FunctionCopier(modules, memo)
    for module in filter(runs_user_code, modules):
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        for value in [*vars(module).values(), *hooks]:
            functions.prepare(value)
    frozen = copy.deepcopy(model, memo)
    functions.fill()
    for module in submodules(frozen).values():
        if isinstance(module, torch.jit.ScriptModule):  # which is copied without the memo
            for tensor in chain(module.parameters(), module.buffers()):
                tensor.detach_().data = moved(tensor, copy=False)
    return set_eval(frozen)


class _FunctionCopier:
    """Copies the functions that refer to a model, which `deepcopy` would share with the original.

    An assigned `forward` or a hook would otherwise run the caller's modules, on their own device.
    """

    def __init__(self, modules: list[nn.Module], memo: dict[int, object]) -> None:
        self._modules = set(map(id, modules))
        self._memo = memo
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
        function_copy = FunctionType(function.__code__, dict(function.__globals__), closure=closure)
        self._memo[id(function)] = function_copy
        for n in owned:
            self._copy(partial(setattr, closure[n], "cell_contents"), cells[n].cell_contents)
        for name in ("__defaults__", "__kwdefaults__"):
            self._copy(partial(setattr, function_copy, name), getattr(function, name))
        for name in function.__globals__.keys() & set(function.__code__.co_names):
            self._copy(
                partial(function_copy.__globals__.__setitem__, name), function.__globals__[name]
            )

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
        return not self._modules.isdisjoint(map(id, modules_in(value)))


def _state_of(model: nn.Module) -> object:
    """Return a value that differs once anything in the model has been changed or replaced."""
    summaries: list[object] = []
    tensors = []
    for _, item in Contents({"model": model}).items:
        # The first two are most of the items, for which a summary would take too long.
        if type(item) in (int, str, bool, type):
            summaries.append(item)
        elif type(item) is tuple:
            summaries.append(len(item))
        elif not isinstance(item, Tensor):
            # Python cannot look into every object, but it can tell that one was replaced.
            is_opaque = type(item).__module__ != "builtins" and not isinstance(item, Container)
            summaries.append((summary_of(item), (id(item), item) if is_opaque else None))
        elif item.layout == torch.strided:
            summaries.append((item.shape, item.data_ptr(), item.is_inference() or item._version))
            tensors.append(item.detach())
        else:
            summaries.append(id(item))
    dropouts = [module.training for module in model.modules() if isinstance(module, DROPOUT)]
    # A write through `.data` leaves the version as it was, so the values are checked as well.
    return summaries, _checksums(tensors), not model.training and dropouts


def _checksums(tensors: list[Tensor]) -> list[bytes]:
    """Checksum the tensors as rows times a fixed vector, which unlike a sum detects swapped values."""
    checksums = []
    for group in _groups(tensors):
        device = group[0].device
        factors = _factors(device)
        values = (torch.cat(group) if len(group) > 1 else group[0]).float()
        in_whole_rows = len(values) // _ROW * _ROW
        last_row = F.pad(values[in_whole_rows:], (0, in_whole_rows + _ROW - len(values)))
        with torch.autocast(device.type, enabled=False):
            sums = [part.view(-1, _ROW) @ factors for part in (values[:in_whole_rows], last_row)]
        checksums.append(torch.cat(sums).cpu().numpy().tobytes())
    return checksums


@cache
def _factors(device: torch.device) -> Tensor:
    return torch.arange(_ROW, device=device).float().sin() + 2


def _groups(tensors: list[Tensor]) -> list[list[Tensor]]:
    """Flatten the tensors, and group them by device. On the CPU, a large one is not worth copying."""
    groups: dict[object, list[Tensor]] = defaultdict(list)
    for position, tensor in enumerate(tensors):
        stays_alone = tensor.is_cpu and tensor.numel() >= _LARGE
        groups[position if stays_alone else tensor.device].append(tensor.reshape(-1))
    return list(groups.values())
