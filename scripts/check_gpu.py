#!/usr/bin/env python3
"""Checks robust_det on a GPU, in a few minutes and with no download, and writes one JSON file.

For Faster R-CNN and RetinaNet with random weights: agreement with the CPU, every attack, each
precision, and speed and memory beside ART. It exits with 1 if a check fails.
"""

import argparse
import json
import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from art.attacks.evasion import ProjectedGradientDescent
from memory import peak_memory_mib
from rivals import art_estimator, describe_machine, untrained_model
from torch import nn

from robust_det import RobustDetector, evaluate, train_patch
from robust_det.attacks import APGD, APDescent, Prices
from robust_det.core.registry import ATTACKS
from robust_det.data import load_dataset
from robust_det.detectors.devices import choose_device
from robust_det.detectors.transform import resize

MODELS = ("fasterrcnn_resnet50_fpn", "retinanet_resnet50_fpn")
EPS = 2 / 255
SHORT = {
    "square": ":queries=3",
    "guided": ":queries=2",
    "spatial": ":corners=1,steps=1",
    "color": ":corners=1,steps=1",
    "transfer": ":steps=2",
    "min-eps": ":max_eps=2/255",
}
LEFT_OUT = ("random-patch", "corruption")  # one runs beside `patch`, and the other in NumPy
Findings = dict[str, object]


class Bench:
    def __init__(self, model: nn.Module, args: argparse.Namespace) -> None:
        self.model, self.args, self.device = model, args, choose_device(args.device)
        photos, height = load_dataset(), args.size * 3 // 5
        images = [
            resize(photos.image(n % 4), height, height * 4 // 3) for n in range(args.batch_size)
        ]
        self.x = (torch.stack(images) * 255).round().numpy() / 255
        corners = np.random.default_rng(0).uniform(0, height / 2, (len(images), 7, 2))
        boxes = np.concatenate([corners, corners + height / 3], 2).astype(np.float32)
        self.y = [{"boxes": each, "labels": np.array([1, 1, 1, 2, 2, 3, 4])} for each in boxes]

    def estimator(self, size: int, **options: object) -> RobustDetector:
        options = {"device": self.device, "batch_size": self.args.batch_size} | options
        return RobustDetector(self.model, min_size=size, max_size=size * 5 // 3, **options)  # type: ignore[arg-type]

    def agreement(self) -> Findings:
        """Scores and gradients against the CPU's, and one image's against its own in a batch."""
        size, x, y = min(self.args.size, 320), self.x[:2], self.y[:2]
        ours, cpu = (
            self.estimator(size, objective="vanish", device=d) for d in (self.device, "cpu")
        )
        best, alone, wanted = (
            np.sort(found[0]["scores"])[-10:]
            for found in (ours.predict(x), ours.predict(x[:1]), cpu.predict(x[:1]))
        )
        gradient, signs = cpu.loss_gradient(x, y), {}
        for precision in self.args.precisions:
            ours.set_params(precision=precision)
            signs[precision] = float(
                np.mean(np.sign(ours.loss_gradient(x, y)) == np.sign(gradient))
            )
        errors = [float(np.abs(best - other).max()) for other in (wanted, alone)]
        return {
            "score_error_against_cpu": errors[0],
            "score_error_between_batch_sizes": errors[1],
            "gradient_signs_equal_to_cpu": signs,
            "passed": max(errors) < 1e-3 and min(signs.values()) > 0.6,
        }

    def attacks(self) -> Findings:
        """Each runs through `evaluate` on every image, with gradients that work, in its budget."""
        detector = self.estimator(min(self.args.size, 128))
        data = list(zip(torch.from_numpy(self.x[:2]), self.y, strict=False))
        faults = {}
        for name in self.args.attacks:
            try:
                faults[name] = faults_of(name, detector, data)
            except Exception as error:  # the other attacks are still worth having
                faults[name] = [f"{type(error).__name__}: {error}"]
        return {"faults": faults, "passed": not any(faults.values())}

    def speed(self) -> Findings:
        """Images a second through an attack of `--steps` gradients, in turns."""
        size, steps, x, y = self.args.size, self.args.steps, self.x, self.y
        options = {"eps": EPS, "eps_step": EPS / 4, "max_iter": steps, "verbose": False}
        pgd = partial(ProjectedGradientDescent, batch_size=len(x), **options)
        plain = self.estimator(size)
        prices = Prices.from_predictions(plain.predict(x), y)
        runs: dict[str, Callable[[], object]] = {
            "ART's PGD, ART's estimator": partial(pgd(art_estimator(plain)).generate, x=x, y=y),
            "ART's PGD, fp32": partial(pgd(plain).generate, x=x, y=y),
        }
        for precision in self.args.precisions:
            ours = self.estimator(size, precision=precision)
            runs[f"apgd, {precision}"] = partial(APGD(ours, EPS, steps=steps).generate, x, y)
            descent = APDescent(ours, EPS, steps=steps)
            runs[f"ap-descent, {precision}"] = partial(descent.generate, x, y, prices=prices)
        _, *turns = (
            [self._measure(run) for run in runs.values()] for _ in range(self.args.turns + 1)
        )
        rows: Findings = {}
        baseline = statistics.median(turn[0][0] for turn in turns)
        for name, measured in zip(runs, zip(*turns, strict=True), strict=True):
            seconds, megabytes = map(statistics.median, zip(*measured, strict=True))
            rows[name] = {
                "images_a_second": round(len(x) / seconds, 3),
                "times_art": round(baseline / seconds, 2),
                "megabytes": round(megabytes),
            }
        return rows

    def _measure(self, run: Callable[[], object]) -> tuple[float, float]:
        """On a GPU, the memory that the run adds at its peak; on the CPU, the process's peak."""
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(self.device)
        before, start = on_gpu and torch.cuda.memory_allocated(self.device), time.perf_counter()
        run()  # which ends in NumPy, and so has waited for the GPU
        seconds = time.perf_counter() - start
        if on_gpu:
            return seconds, (torch.cuda.max_memory_allocated(self.device) - before) / 2**20
        return seconds, peak_memory_mib()


def faults_of(attack: str, detector: RobustDetector, data: object) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"steps": 2, "out": f"{folder}/run", "progress": False}
        if attack == "patch":
            out = f"{folder}/patch"
            options["patch"] = train_patch(detector, data, epochs=1, out=out, progress=False)
        if attack in ("transfer", "guided"):
            options["source"] = detector
        spec = attack + SHORT.get(attack, "")
        entries = evaluate(detector, data, attacks=spec, **options)["attacks"]
    errors = [each["error"] for entry in entries for each in entry["failed"]]
    errors += ["it left its budget" for entry in entries if entry["strayed"]]
    if attack not in (
        "square",
        "guided",
    ):  # whose few queries may rightly find nothing that beats the clean image
        errors += [fault for entry in entries for fault in entry["faults"]]
    # The weights are random, so the model is not expected to find the objects.
    return [error for error in errors if "on clean images" not in error]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda")
    add("--out", type=Path, default=Path("gpu-check.json"))
    add("--models", nargs="+", default=MODELS)
    add("--checks", nargs="+", default=["agreement", "attacks", "speed"])
    add("--attacks", nargs="+", default=[name for name in ATTACKS if name not in LEFT_OUT])
    add("--precisions", nargs="+", help="default: all three on a GPU, else fp32")
    add("--size", type=int, help="of the model's input; default: 800 on a GPU, else 64")
    add("--batch-size", type=int, help="default: 8 on a GPU, else 2")
    add("--steps", type=int, default=10)
    add("--turns", type=int, default=2, help="timed ones, after one to warm up")
    args = parser.parse_args()
    try:
        device = choose_device(args.device)
    except ValueError as error:
        parser.error(str(error))
    logging.getLogger("robust_det.evaluation.plan").disabled = True  # some attacks have no steps
    on_gpu = device.type == "cuda"
    args.precisions = args.precisions or ["fp32", "bf16", "fp16"][: 3 if on_gpu else 1]
    args.size = args.size or (800 if on_gpu else 64)
    args.batch_size = args.batch_size or (8 if on_gpu else 2)

    report: dict[str, object] = {"settings": {k: str(v) for k, v in vars(args).items()}}
    passed = True
    for name in args.models:
        bench = Bench(untrained_model(name, device), args)
        report["machine"] = describe_machine(bench.estimator(args.size))
        for check in args.checks:
            try:
                findings = getattr(bench, check)()
            except Exception as error:  # the other checks are still worth having
                findings = {"passed": False, "error": f"{type(error).__name__}: {error}"}
            passed &= findings.get("passed", True)
            report[f"{name}: {check}"] = findings
            print(f"{name}: {check}", json.dumps(findings), flush=True)
            args.out.write_text(json.dumps(report | {"passed": passed}, indent=1) + "\n")
    print(f"{'Passed' if passed else 'FAILED'}. Wrote {args.out}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
