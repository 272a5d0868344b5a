"""The processes that torchrun starts for one run. Alone, a process is a team of one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

_PATIENCE = timedelta(days=7)  # a worker that is done waits for the slowest


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def from_leader(self, compute: Callable[[], Any]) -> Any:
        """Run `compute` on the leader alone, and give everyone its result or its refusal."""
        if self.size == 1:
            return compute()
        message: list[Any] = [None, None]
        if self.leads:
            try:
                message[0] = compute()
            except (OSError, ValueError) as error:
                message[1] = error
        distributed.broadcast_object_list(message)
        if message[1] is not None:
            raise message[1]
        return message[0]

    def wait(self) -> None:
        if self.size > 1:
            distributed.barrier()


def team_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


def own_device(device: str) -> str:
    """Under torchrun, each worker takes the GPU of its local rank."""
    if team_size() > 1 and device in ("auto", "cuda") and torch.cuda.is_available():
        return f"cuda:{int(os.environ.get('LOCAL_RANK', '0'))}"
    return device


@contextmanager
def joined(device: torch.device) -> Iterator[Team]:
    if distributed.is_available() and distributed.is_initialized():
        yield Team(distributed.get_rank(), distributed.get_world_size())
    elif team_size() == 1:
        yield Team()
    else:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        store, rank, size = next(distributed.rendezvous("env://", timeout=_PATIENCE))
        # torchrun keeps its store across restarts, with the addresses of the dead workers still in it.
        store = distributed.PrefixStore(f"robust_det/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)
        try:
            yield Team(rank, size)
        finally:
            distributed.destroy_process_group()
