"""Lets inference code overwrite tensors that the backward pass still needs.

Code that was written for `no_grad` does so freely, as in YOLOv5's `x[:, 5:] *= x[:, 4:5]`.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

# An exported graph calls `mul_.Tensor`.
_IN_PLACE = re.compile(r"[a-z]\w*[^_]_(\..*)?|__(setitem|i(add|sub|mul|div|truediv|pow))__")


class _Saved:
    """A tensor that autograd has saved for the backward pass."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.version = tensor._version

    def copy(self) -> None:
        self.tensor = self.tensor.clone()
        self.version = self.tensor._version

    def read(self) -> Tensor:
        # Under hooks, autograd leaves this check to them.
        if self.tensor._version != self.version:
            raise RuntimeError("a tensor that the gradient needs has been changed in place")
        return self.tensor


class CopyOnWrite:
    """Copies a saved tensor just before it is overwritten. All others cost no extra memory."""

    def __init__(self) -> None:
        self._by_storage: dict[int, WeakSet[_Saved]] = {}
        self._overwritten_storage: int | None = None

    def saving(self) -> saved_tensors_hooks:
        """Return the context in which the tensors that autograd saves are protected."""
        return saved_tensors_hooks(self._save, _Saved.read)

    @contextmanager
    def overwriting(self, tensor: Tensor) -> Iterator[None]:
        """Protect what has been saved of a tensor, for the length of one in-place operation on it."""
        self._overwritten_storage = _storage_of(tensor)
        with torch._C.DisableTorchFunction():
            for saved in self._by_storage.pop(self._overwritten_storage, ()):
                saved.copy()
        try:
            yield
        finally:
            self._overwritten_storage = None

    def _save(self, tensor: Tensor) -> _Saved:
        with torch._C.DisableTorchFunction():  # these are not the user's operations
            saved = _Saved(tensor.detach())
            storage = _storage_of(tensor)
            if storage == self._overwritten_storage:
                saved.copy()
            else:
                self._by_storage.setdefault(storage, WeakSet()).add(saved)
        return saved


def is_in_place(function: Callable) -> bool:
    """Check whether an operation overwrites its first argument."""
    return bool(_IN_PLACE.fullmatch(getattr(function, "__name__", "")))


def as_slices(whole: Tensor, parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Return the parts from a `split` or an `unbind` as views that autograd lets the code change."""
    return tuple(
        whole.as_strided(part.shape, part.stride(), part.storage_offset()) for part in parts
    )


def _storage_of(tensor: Tensor) -> int:
    """Return a number that a tensor shares with all its views."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)
