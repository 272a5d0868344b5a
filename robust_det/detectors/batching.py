"""Runs images in batches that are padded alike, as large as memory allows."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch

T = TypeVar("T")
_PATIENCE = 16  # batches that must fit before a larger one is tried


@dataclass
class Batching:
    """Shared by every variant of a detector, so that all learn from one out-of-memory error."""

    limit: int
    size: int = 0
    _fitted: int = 0

    def __post_init__(self) -> None:
        self.size = self.limit

    def run(self, keys: Iterable[Hashable], work: Callable[[list[int]], list[T]]) -> list[T]:
        """`work`'s result for each position. Only positions with equal keys go together."""
        results: dict[int, T] = {}
        for waiting in grouped(keys):
            while waiting:
                batch = waiting[: self.size]
                try:
                    results.update(zip(batch, work(batch), strict=True))
                except torch.OutOfMemoryError:
                    if len(batch) == 1:
                        raise
                    self.size, self._fitted = len(batch) // 2, 0
                else:
                    del waiting[: len(batch)]
                    self._grow()
        return [results[position] for position in range(len(results))]

    def _grow(self) -> None:
        """One crowded image, or another program, may have been the cause."""
        self._fitted += 1
        if self._fitted % _PATIENCE == 0:
            self.size = min(2 * self.size, self.limit)


def grouped(keys: Iterable[Hashable]) -> list[list[int]]:
    """The positions of each key."""
    groups = defaultdict(list)
    for position, key in enumerate(keys):
        groups[key].append(position)
    return list(groups.values())
