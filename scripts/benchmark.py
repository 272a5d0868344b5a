#!/usr/bin/env python3
"""Times robust_det beside ART's own estimator: in turns, in one process, on the same model and images.

ART's estimator cannot run a Hugging Face detector, so there the baseline is plain autograd.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from art.attacks.evasion import ProjectedGradientDescent
from rivals import add_model_arguments, art_estimator, describe_machine, our_estimator, read_cases
from torch.utils.flop_counter import FlopCounterMode

from robust_det import RobustDetector
from robust_det.cli.allocator import keep_freed_memory

TASKS = ("gradient", "predict", "pgd", "memory")


class PlainAutograd:
    """What one would write without an estimator: the library's own forward pass, and `backward()`."""

    def __init__(self, detector: RobustDetector) -> None:
        self.adapter, self.detector = detector.detector.adapter, detector

    def loss_gradient(self, x: np.ndarray, y: Any) -> np.ndarray:
        pixels = torch.tensor(x, device=self.detector.device, requires_grad=True)
        self.adapter.model.zero_grad()
        losses = self.adapter.losses(list(pixels), self.detector.detector.targets(y))
        torch.stack([term for terms in losses for term in terms.values()]).sum().backward()
        assert pixels.grad is not None
        return pixels.grad.cpu().numpy()


def contestant(args: argparse.Namespace, ours: bool) -> tuple[Any, np.ndarray, list[Any]]:
    if args.keep_freed_memory:
        keep_freed_memory()
    detector = our_estimator(args, batch_size=args.batch_size, objective=args.objective)
    ((image, target),) = read_cases(args.data, detector, 1)
    x, y = np.stack([image] * args.batch_size), [target] * args.batch_size
    return detector if ours else art_estimator(detector) or PlainAutograd(detector), x, y


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()  # each task ends in NumPy, and so has waited for the GPU
    return time.perf_counter() - start


def peak_megabytes(args: argparse.Namespace, ours: bool) -> tuple[float, float]:
    """In a process of its own: what two gradients add to the peak, and the peak with torch and the weights."""

    def peak() -> float:
        if torch.cuda.is_initialized():
            return torch.cuda.max_memory_allocated() / 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10

    estimator, x, y = contestant(args, ours)
    loaded = peak()
    for _ in range(2):
        estimator.loss_gradient(x, y)
    return peak() - loaded, peak()


def report_memory(args: argparse.Namespace) -> None:
    peaks = []
    for ours in (False, True):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            peaks.append(fresh.submit(peak_megabytes, args, ours).result())
    for name, theirs, own in zip(("memory added", "whole process"), *peaks, strict=True):
        print(f"{name:<14}{theirs:>8.0f} MB{own:>8.0f} MB   {own / theirs:.2f} of the baseline's")


def report_floor(ours: RobustDetector, x: np.ndarray, y: list[Any], fast: np.ndarray) -> None:
    detector = ours.detector
    stock = RobustDetector.around(replace(detector, tuned=False, precision="fp32"))
    with FlopCounterMode(display=False) as counter:
        plain = stock.loss_gradient(x[:1], y[:1])
    matrix = torch.rand(2048, 2048, device=detector.device)
    rate = 2 * 2048**3 / min(seconds(lambda: float((matrix @ matrix).sum())) for _ in range(8))
    work, agreement = counter.get_total_flops(), np.mean(np.sign(plain[0]) == np.sign(fast[0]))
    print(f"a gradient is {work / 1e9:.0f} GFLOP; torch multiplies at {rate / 1e9:.0f} GFLOP/s")
    print(f"{agreement:.2%} of the gradient's signs are those of the stock layers in float32")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument(
        "--rounds", type=int, default=3, help="turns for each; the whole PGD-10 has one"
    )
    parser.add_argument(
        "--batch-size", type=int, default=1, help="copies of the data's first image"
    )
    parser.add_argument("--objective", default="training", help="ours; ART has only training")
    parser.add_argument(
        "--keep-freed-memory", action="store_true", help="the CLI's allocator setting, for both"
    )
    args = parser.parse_args()

    print(f"{'':<14}{'baseline':>11}{'ours':>11}")
    if "memory" in args.tasks:
        report_memory(args)  # first, because a child's peak starts from its parent's
    (baseline, x, y), (detector, _, _) = contestant(args, False), contestant(args, True)

    def pgd(estimator: Any) -> Any:
        attack = ProjectedGradientDescent(
            estimator, eps=2 / 255, eps_step=0.5 / 255, max_iter=10, verbose=False
        )
        return attack.generate(x=x, y=y)

    tasks: dict[str, Callable[[Any], Any]] = {
        "gradient": lambda estimator: estimator.loss_gradient(x, y)
    }
    if not isinstance(baseline, PlainAutograd):
        tasks |= {"predict": lambda estimator: estimator.predict(x), "pgd": pgd}
    _, fast = (
        estimator.loss_gradient(x, y) for estimator in (baseline, detector)
    )  # and warms both up
    for name in (name for name in tasks if name in args.tasks):
        rounds = range(1 if name == "pgd" else args.rounds)
        turns = [
            [seconds(partial(tasks[name], each)) for each in (baseline, detector)] for _ in rounds
        ]
        theirs, ours = map(statistics.median, zip(*turns, strict=True))
        each_turn = ", ".join(f"{slow / fast:.2f}" for slow, fast in turns)
        print(
            f"{name:<14}{theirs:>9.2f} s{ours:>9.2f} s   {theirs / ours:.2f} times as fast ({each_turn})",
            flush=True,
        )
    report_floor(detector, x, y, fast)
    print(
        f"{args.model} against {type(baseline).__name__}, images {x.shape}, {describe_machine(detector)}"
    )


if __name__ == "__main__":
    main()
