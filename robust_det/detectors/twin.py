"""Frozen twins of the caller's model, so that no call changes its mode, buffers, device or gradients."""

import copy
from itertools import chain
from typing import Any

import torch
from torch import nn

from robust_det.detectors.fast.rewrite import tune

_SETTINGS = (bool, int, float, str, type(None))


class Twins:
    """The plain twin runs the stock layers; the tuned one runs faster layers with the same function."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._seen: list[Any] = []
        self._built: dict[bool, nn.Module] = {}

    def refresh(self) -> None:
        """Drop the twins if the caller has changed the model since they were made."""
        state = _fingerprint(self._model)
        if state != self._seen:
            self._seen = state
            self._built.clear()

    def get(self, tuned: bool) -> nn.Module:
        if tuned not in self._built:
            with torch.inference_mode(False), torch.no_grad():
                twin = _frozen_copy(self.get(False) if tuned else self._model, self._device)
                self._built[tuned] = tune(twin, self._device) if tuned else twin
        return self._built[tuned]


def _frozen_copy(model: nn.Module, device: torch.device) -> nn.Module:
    """A copy in eval mode. Its weights share the model's memory where they are on `device` already."""
    memo: dict[int, Any] = {}
    for weight in model.parameters():
        data = weight.detach().to(device, copy=weight.is_inference())
        memo[id(weight)] = nn.Parameter(data, requires_grad=False)
    for module in model.modules():
        for value in chain(vars(module).values(), module.buffers(recurse=False)):
            if isinstance(
                value, torch.Tensor
            ):  # deepcopy refuses a cached tensor that is part of a graph
                memo[id(value)] = value.detach().to(device, copy=True)
    return copy.deepcopy(model, memo).eval()


def _fingerprint(model: nn.Module) -> list[Any]:
    state: list[Any] = []
    for module in model.modules():
        state += [id(module), len(module._forward_hooks), len(module._forward_pre_hooks)]
        state += [
            value
            for name, value in vars(module).items()
            if name != "training" and _is_setting(value)
        ]
    sums: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in chain(model.parameters(), model.buffers()):
        state += [tensor.data_ptr(), tensor.shape, 0 if tensor.is_inference() else tensor._version]
        # A write through `.data` leaves the version as it was, so the values are summed as well.
        sums.setdefault(tensor.device, []).append(tensor.detach().sum().float())
    return [copy.deepcopy(v) if isinstance(v, list | dict) else v for v in state] + [
        torch.stack(group).view(torch.int32).tolist() for group in sums.values()
    ]


def _is_setting(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return bool(value) and all(
            map(_is_setting, value.values() if isinstance(value, dict) else value)
        )
    return isinstance(value, _SETTINGS)
