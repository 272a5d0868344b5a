#!/usr/bin/env python3
"""Times robust_det beside ART's own estimator: in turns, in one process, on the same model and images.

For a Hugging Face detector or a YOLO the baseline is plain autograd, and for an ONNX file it is
ONNX Runtime's forward pass. `--tasks step` times a whole step of an attack instead.
"""

import argparse
import copy
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from art.attacks.evasion import ProjectedGradientDescent
from memory import peak_memory_mib
from rivals import (
    add_model_arguments,
    art_estimator,
    art_yolo,
    describe_machine,
    our_estimator,
    read_cases,
    timed,
)
from torch.utils.flop_counter import FlopCounterMode

from robust_det import Adapter, Candidates, RobustDetector
from robust_det.attacks import APGD
from robust_det.cli import keep_freed_memory
from robust_det.data.labels import coco_names
from robust_det.detectors.fast import has_native_bf16
from robust_det.detectors.onnx.adapter import OnnxAdapter
from robust_det.detectors.yolo import YoloAdapter

TASKS = ("gradient", "predict", "pgd", "memory", "work")
STEPS = 4


class PlainAutograd:
    """One gradient as one would write it: the stock model with frozen weights, at our input size."""

    def __init__(self, detector: RobustDetector) -> None:
        self.model = copy.deepcopy(detector.model).eval().requires_grad_(False)
        self.device = detector.device
        self.adapter = detector.detector.adapter

    def loss_gradient(self, x: np.ndarray, y: Any) -> np.ndarray:
        pixels = torch.tensor(x, device=self.device, requires_grad=True)
        resized = torch.stack([self.adapter.resize(image) for image in pixels])
        height, width = cast("tuple[int, int]", self.adapter.batch_key(*x.shape[2:]))
        padding = [0, width - resized.shape[3], 0, height - resized.shape[2]]
        outputs = self.model(torch.nn.functional.pad(resized, padding))
        scores = (
            outputs.logits.sum() + outputs.pred_boxes.sum()
            if hasattr(outputs, "logits")
            else outputs[0].sum()
        )
        return torch.autograd.grad(scores, pixels)[0].cpu().numpy()


class OnnxForward:
    """ONNX Runtime's forward pass alone, in the place of a gradient."""

    def __init__(self, adapter: OnnxAdapter, image: np.ndarray) -> None:
        self.graph = adapter._cached_graph
        self.pixels = adapter.input.fitted(torch.tensor(image)).pixels

    def loss_gradient(self, x: np.ndarray, y: Any) -> None:
        for _ in x:
            self.graph.run(self.pixels)


class Costless(Adapter):
    """A model that takes no time, with as many candidates as a YOLO: `--model benchmark:Costless`."""

    def __init__(self) -> None:
        random, model = torch.Generator().manual_seed(0), torch.nn.Module()
        corners, sides = 400 * torch.rand(2, 6300, 2, generator=random)
        model.register_buffer("boxes", torch.cat([corners, corners + 20 + sides / 3], 1))
        model.register_buffer("logits", torch.randn(6300, 80, generator=random) - 7)
        super().__init__(model, [name for name in coco_names() if name and name[0] != "_"][:80])

    def candidates(self, images: list[torch.Tensor]) -> list[Candidates]:
        model: Any = self.model
        shifts = (image.flatten()[:6300, None] for image in images)
        return [Candidates(model.boxes + each, model.logits + each) for each in shifts]


def report_step(args: argparse.Namespace) -> None:
    """Time a whole step of apgd in each precision, beside one gradient of each baseline."""
    detector, x, y = contestant(args, True)

    def step(estimator: RobustDetector) -> float:
        long, short = (
            seconds(partial(APGD(estimator, steps=steps).generate, x, y))
            for steps in (1 + STEPS, 1)
        )
        return (long - short) / STEPS

    timers: dict[str, Callable[[], float]] = {"our step": partial(step, detector)}
    untuned = RobustDetector.around(detector.detector.with_setup(tuned=False))
    timers["our step, --no-tuning"] = partial(step, untuned)
    if has_native_bf16(detector.device):
        for name in ("fp32", "bf16"):
            own = RobustDetector.around(detector.detector.with_setup(precision=name))
            timers[f"our step in {name}"] = partial(step, own)
    adapter = detector.detector.adapter
    baselines = [] if type(adapter).__name__ == "Costless" else [contestant(args, False)[0]]
    if isinstance(adapter, YoloAdapter):
        baselines.append(art_yolo(detector, x.shape[1:]))
    for baseline in baselines:
        gradient = partial(baseline.loss_gradient, x, y)
        timers[type(baseline).__name__] = partial(seconds, gradient)
    _, *turns = [[timer() for timer in timers.values()] for _ in range(1 + args.rounds)]
    medians = list(map(statistics.median, zip(*turns, strict=True)))
    for name, median in zip(timers, medians, strict=True):
        print(f"{name:<36}{median:>8.3f} s   {median / medians[0]:.2f} times our step's")
    print(
        f"{args.model} in {detector.detector.setup.precision}, images {x.shape}, {describe_machine(detector)}"
    )


def contestant(args: argparse.Namespace, ours: bool) -> tuple[Any, np.ndarray, list[Any]]:
    if args.keep_freed_memory:
        keep_freed_memory()
    detector = our_estimator(args, batch_size=args.batch_size, objective=args.objective)
    image, target = read_cases(args.data, detector, args.image + 1)[-1]
    x, y = np.stack([image] * args.batch_size), [target] * args.batch_size
    if ours:
        return detector, x, y
    if isinstance(adapter := detector.detector.adapter, OnnxAdapter):
        return OnnxForward(adapter, image), x, y
    return art_estimator(detector) or PlainAutograd(detector), x, y


def seconds(run: Callable[[], Any]) -> float:
    return timed(run)[1]


def peak_megabytes(args: argparse.Namespace, ours: bool) -> tuple[float, float]:
    """In a process of its own: what two gradients add to the peak, and the peak with torch and the weights."""

    def peak() -> float:
        if torch.cuda.is_initialized():
            return torch.cuda.max_memory_allocated() / 2**20
        return peak_memory_mib()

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
    stock = RobustDetector.around(detector.with_setup(tuned=False, precision="fp32"))
    stock.loss_gradient(x[:1], y[:1])  # the first call also checks the model, which must not count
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
    parser.add_argument("--tasks", nargs="+", choices=(*TASKS, "step"), default=TASKS)
    parser.add_argument(
        "--rounds", type=int, default=3, help="turns for each; the whole PGD-10 has one"
    )
    parser.add_argument("--batch-size", type=int, default=1, help="copies of the image")
    parser.add_argument("--image", type=int, default=0, help="its place in the data, from 0")
    parser.add_argument("--objective", default="training", help="ours; ART has only training")
    parser.add_argument(
        "--keep-freed-memory", action="store_true", help="the CLI's allocator setting, for both"
    )
    args = parser.parse_args()

    if "step" in args.tasks:
        report_step(args)
        return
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
    if not isinstance(baseline, PlainAutograd | OnnxForward):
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
            f"{name:<14}{theirs:>9.3f} s{ours:>9.3f} s   {theirs / ours:.2f} times as fast ({each_turn})",
            flush=True,
        )
    if "work" in args.tasks:
        report_floor(detector, x, y, fast)
    print(
        f"{args.model} against {type(baseline).__name__}, images {x.shape}, {describe_machine(detector)}"
    )


if __name__ == "__main__":
    main()
