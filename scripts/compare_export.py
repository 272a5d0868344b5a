#!/usr/bin/env python
"""Compare a model with its ONNX export: the AP that an attack leaves, and a gradient's time and memory.

Each side is given as the flags of `robust-det evaluate` that load it, in quotes.
"""

import argparse
import multiprocessing
import shlex
import statistics
import time
from pathlib import Path

from memory import peak_memory_mib

from robust_det import Results
from robust_det.cli import main
from robust_det.cli.arguments import parser as command_line
from robust_det.core.settings import ModelOptions
from robust_det.data import load_dataset
from robust_det.detectors.loading import load_detector


def gradient_cost(flags: list[str], data: str) -> tuple[float, float]:
    """Return the median seconds of a gradient, and the peak memory of the process in MiB."""
    given = vars(command_line().parse_args(["evaluate", *flags]))
    detector = load_detector(ModelOptions.take(given)).with_objective("vanish").pin()
    images, seconds = [load_dataset(data, limit=1).image(0)], []
    targets = [found[:5] for found in detector.detect(images)]
    for _ in range(7):
        start = time.perf_counter()
        detector.gradients(images, targets)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[2:]), peak_memory_mib()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("original", "export", "data", "out"):
        parser.add_argument(f"--{name}", required=True)
    arguments, shared = parser.parse_known_args()
    rows = ["| | Clean | Attacked | Seconds per gradient | Peak MiB |", "|---|--:|--:|--:|--:|"]
    models = {side: shlex.split(getattr(arguments, side)) for side in ("original", "export")}
    # First, and each in a new process, because a child's peak starts from its parent's.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        costs = [pool.apply(gradient_cost, (flags, arguments.data)) for flags in models.values()]
    for (side, flags), (seconds, memory) in zip(models.items(), costs, strict=True):
        out = Path(arguments.out, side)
        main(["evaluate", *flags, *shared, "--data", arguments.data, "--out", str(out)])
        results = Results(out)
        clean, attacked = results["clean"]["AP"], results["attacks"][0]["metrics"]["AP"]
        rows.append(
            f"| {side} | {100 * clean:.1f} | {100 * attacked:.1f} | {seconds:.2f} | {memory:.0f} |"
        )
    print("\n".join(rows))
