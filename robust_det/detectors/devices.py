"""Where a detector runs, in what precision, and on how many images at once."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch

from robust_det.core.messages import is_out_of_memory
from robust_det.core.randomness import GLOBAL_STATE

T = TypeVar("T")
_PATIENCE = 16  # batches that must fit before a larger one is tried


def choose_device(name: str | torch.device) -> torch.device:
    """Resolve a device name. Under torchrun, `auto` and `cuda` mean the GPU of the worker's local rank."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"the device {name} is not supported; use auto, cpu, cuda or cuda:N")
    count = torch.cuda.device_count()
    if device.index is None and count > 1:
        device = torch.device(
            "cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        )
    if (device.index or 0) >= count:
        raise ValueError(f"there is no {device}: torch sees {count} GPUs. Use the device cpu.")
    return torch.device("cuda", device.index or 0)


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """Turn TF32 off in a block, which must hold the backward pass too if there is one.

    TF32 keeps three digits, so scores and float32 gradients would depend on the batch size.
    """
    if device.type != "cuda":
        yield
        return
    with GLOBAL_STATE, ExitStack() as undo:
        if (precision := _older_tf32_setting()) is None:
            _turn_off_newer_switches(undo)
        else:
            undo.callback(_restore_matmul_precision, precision)
            for switch in (torch.backends.cudnn, torch.backends.cuda.matmul):
                if switch.allow_tf32:
                    switch.allow_tf32 = False  # type: ignore[union-attr]
                    undo.callback(setattr, switch, "allow_tf32", True)
        yield


def _turn_off_newer_switches(undo: ExitStack) -> None:
    for switch in (torch.backends.cudnn.conv, torch.backends.cuda.matmul):  # type: ignore[attr-defined]
        if switch.fp32_precision == "tf32":
            switch.fp32_precision = "none"  # to see whether it was inherited
            before = "none" if switch.fp32_precision == "tf32" else "tf32"
            switch.fp32_precision = "ieee"
            undo.callback(setattr, switch, "fp32_precision", before)


def _older_tf32_setting() -> str | None:
    """Return the matmul precision, or None if the caller uses `fp32_precision`.

    torch 2.9 added that second set of switches, and raises once the two sets have been mixed.
    """
    levels = torch.backends, torch.backends.cudnn
    if any(getattr(level, "fp32_precision", "none") != "none" for level in levels):
        return None
    try:
        _ = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        return None


def _restore_matmul_precision(precision: str) -> None:
    if precision == "medium":  # which allow_tf32 cannot express
        torch.set_float32_matmul_precision(precision)


def check_alive(device: torch.device) -> None:
    """Raise if the GPU has failed. After some CUDA errors every later call fails, whatever the image."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            raise OSError(
                f"{device} has failed and needs a new process ({str(error).splitlines()[0]}). "
                "Finished work is kept: run again with the same --out to resume."
            ) from error


@dataclass
class Batching:
    """An adaptive batch size. A detector's variants share it, so one out-of-memory error lowers it for all."""

    limit: int
    size: int = 0
    _fitted: int = 0

    def __post_init__(self) -> None:
        self.size = self.limit

    def run(self, keys: Iterable[Hashable], work: Callable[[list[int]], list[T]]) -> list[T]:
        """Run `work` on batches of positions with equal keys, and return the results in order."""
        results: dict[int, T] = {}
        for waiting in grouped(keys):
            while waiting:
                batch = waiting[: self.size]
                try:
                    results.update(zip(batch, work(batch), strict=True))
                except (RuntimeError, MemoryError) as error:
                    if len(batch) == 1 or not is_out_of_memory(error):
                        raise
                    self.size = len(batch) // 2
                    self._fitted = 0
                else:
                    del waiting[: len(batch)]
                    self._grow()
        return [results[position] for position in range(len(results))]

    def map(
        self, function: Callable[..., list[T]], keys: Iterable[Hashable], *columns: Sequence
    ) -> list[T]:
        """Call `function` on batches of the columns' rows with equal keys, and return the results in order."""

        def work(rows: list[int]) -> list[T]:
            return function(*([column[row] for row in rows] for column in columns))

        return self.run(keys, work)

    def _grow(self) -> None:
        """Try a larger batch now and then: one crowded image or another program may have used the memory."""
        self._fitted += 1
        if self._fitted % _PATIENCE == 0:
            self.size = min(2 * self.size, self.limit)


def grouped(keys: Iterable[Hashable]) -> list[list[int]]:
    """Group the positions of equal keys."""
    groups = defaultdict(list)
    for position, key in enumerate(keys):
        groups[key].append(position)
    return list(groups.values())
