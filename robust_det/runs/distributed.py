"""The processes that torchrun starts for one run. Alone, a process is a group of one."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
from torch import Tensor, distributed, nn

T = TypeVar("T")
_PATIENCE = timedelta(days=7)  # a worker that is done waits for the slowest


@dataclass(frozen=True)
class ProcessGroup:
    """The workers of one run. Python objects travel over gloo, even between GPUs."""

    rank: int = 0
    size: int = 1
    gloo: distributed.ProcessGroup | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def broadcast(self, compute: Callable[[], T]) -> T:
        """Wait for all workers, run `compute` on the main one, and share its result or its error."""
        if self.size == 1:
            return compute()
        distributed.barrier(self.gloo)
        message: list = [None, None]
        if self.is_main:
            try:
                message[0] = compute()
            except (OSError, ValueError) as error:
                message[1] = error
        distributed.broadcast_object_list(message, group=self.gloo)
        if message[1] is not None:
            raise message[1]
        return message[0]

    def gather(self, value: T) -> list[T]:
        """Return every worker's value, in order of rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value, self.gloo)
        return values

    def concatenate(self, items: list[T]) -> list[T]:
        """Return every worker's items as one list, in order of rank."""
        return [item for share in self.gather(items) for item in share]

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Set each tensor, in place, to its mean over the workers."""
        if self.size > 1 and tensors:
            joined = nn.utils.parameters_to_vector(tensors).cpu()
            distributed.all_reduce(joined, group=self.gloo)
            means = (joined / self.size).to(tensors[0].device).split([*map(Tensor.numel, tensors)])
            for tensor, mean in zip(tensors, means, strict=True):
                tensor.copy_(mean.view_as(tensor))

    def parallel(self, module: nn.Module, device: torch.device) -> nn.Module:
        """Wrap a module so that its gradients are averaged over the workers, by NCCL between GPUs."""
        if self.size == 1:
            return module
        peers: object = self.gloo
        if device.type == "cuda":
            peers = distributed.new_group(backend="nccl")
        # A mask head, or a pyramid level that a batch does not use, gets no gradient.
        return nn.parallel.DistributedDataParallel(
            module, process_group=peers, broadcast_buffers=False, find_unused_parameters=True
        )


@contextmanager
def current_device(device: torch.device) -> Iterator[None]:
    """Make "cuda" mean this worker's GPU for a block, also in the user's code and in ART's."""
    with ExitStack() as undo:
        if device.type == "cuda":
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())
            torch.cuda.set_device(device)
        yield


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


@contextmanager
def joined() -> Iterator[ProcessGroup]:
    """Join the workers that torchrun has started, or the process group that the caller has made."""
    if distributed.is_available() and distributed.is_initialized():
        gloo = distributed.new_group(backend="gloo", timeout=_PATIENCE)
        assert isinstance(gloo, distributed.ProcessGroup)
        yield ProcessGroup(distributed.get_rank(), distributed.get_world_size(), gloo)
    elif world_size() == 1:
        yield ProcessGroup()
    else:
        store, rank, size = next(distributed.rendezvous("env://", timeout=_PATIENCE))
        # torchrun keeps its store across restarts, with the dead workers' addresses still in it.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = distributed.PrefixStore(f"robust_det/{attempt}", store)
        distributed.init_process_group("gloo", None, _PATIENCE, size, rank, store)
        try:
            yield ProcessGroup(rank, size)
        finally:
            distributed.destroy_process_group()
