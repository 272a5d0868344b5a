"""Where a detector runs, and in what precision."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from robust_det.core.randomness import GLOBAL_STATE
from robust_det.detectors.fast import has_native_bf16


def choose_device(name: str | torch.device) -> torch.device:
    """Under torchrun, `auto` and `cuda` are the GPU of the worker's local rank."""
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


def choose_precision(name: str, device: torch.device) -> str:
    """`auto` is bf16 where the hardware multiplies in it."""
    if name != "auto":
        return name
    return "bf16" if has_native_bf16(device) else "fp32"


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """TF32 keeps three digits, so that with it a score would depend on the batch's size."""
    if device.type != "cuda":
        yield
        return
    backends: list = [torch.backends.cudnn, torch.backends.cuda.matmul]
    with GLOBAL_STATE:
        allowed = [backend for backend in backends if backend.allow_tf32]
        for backend in allowed:
            backend.allow_tf32 = False
        try:
            yield
        finally:
            for backend in allowed:
                backend.allow_tf32 = True


def check_alive(device: torch.device) -> None:
    """After some CUDA errors every later call fails, which says nothing of the later images."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            raise OSError(
                f"{device} has failed and needs a new process ({str(error).splitlines()[0]}). "
                "What has finished is kept, and the same --out goes on from there."
            ) from error
