"""Frozen copies of the caller's model, so that no call changes its mode, buffers or gradients."""

import copy
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from robust_det.core.fingerprint import Fingerprint
from robust_det.core.randomness import GLOBAL_STATE
from robust_det.detectors.fast import speed_up

_ROW = 4096
_GROUP = 1 << 21  # values that are joined for one product


class FrozenCopies:
    """The stock copy runs the model's own layers; a fast one has the same function."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._cached_state: object = None
        self._cached: dict[object, nn.Module] = {}

    def refresh(self) -> None:
        """Drop the copies if the caller has changed the model since they were made."""
        with GLOBAL_STATE:
            state = _state_of(self._model)
            if state != self._cached_state:
                self._cached_state = state
                self._cached.clear()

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
    """No copy at all, for attacking a model between two updates. The caller sets its mode."""

    def refresh(self) -> None:
        pass

    def stock(self) -> nn.Module:
        return self._model

    def fast(self, dtype: torch.dtype | None) -> nn.Module:
        return self._model


def _frozen_copy(model: nn.Module, device: torch.device) -> nn.Module:
    """In eval mode. Weights share the model's memory where they need no move or widening."""

    def moved(tensor: Tensor, copy: bool) -> Tensor:
        wide = torch.promote_types(tensor.dtype, torch.float32)
        dtype = wide if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(device, dtype, copy=copy)

    memo: dict[int, object] = {}
    for weight in model.parameters():
        memo[id(weight)] = nn.Parameter(moved(weight, weight.is_inference()), requires_grad=False)
    for module in model.modules():
        for value in chain(vars(module).values(), module.buffers(recurse=False)):
            if isinstance(value, Tensor):  # deepcopy refuses one that is part of a graph
                memo[id(value)] = moved(value, copy=True)
    return copy.deepcopy(model, memo).eval()


def _state_of(model: nn.Module) -> object:
    tensors: list[Tensor] = []

    def read(tensor: Tensor) -> object:
        if tensor.layout != torch.strided:
            return id(tensor)
        tensors.append(tensor.detach())
        return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version

    found = Fingerprint({"model": model}, read)
    # A write through `.data` leaves the version as it was, so the values are checked as well.
    return found.code, found.values, found.arrays, _checksums(tensors)


def _checksums(tensors: list[Tensor]) -> list[bytes]:
    """Rows of values times a fixed vector: unlike a sum, that notices values changing places."""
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
