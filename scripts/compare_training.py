"""Trains one model by each method, and prints what each costs and what attacks leave of it.

    python scripts/compare_training.py TRAIN TEST OUT --attack pgd --attack auto

Whatever OUT already holds is not done again, so an attack can be added later.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from tabulate import tabulate

from robust_det import RobustDetector, evaluate

METHODS = ("plain", "free", "pgd", "ap-descent")


def cost_of_training(method: str, flags: argparse.Namespace) -> dict[str, float]:
    """The seconds of the whole command. Of one that was interrupted, only its last part counts."""
    record = flags.out / f"{method}.cost.json"
    if not record.exists():
        options = {"model": flags.model, "data": flags.train, "method": method}
        options |= {"epochs": flags.epochs, "out": flags.out / method}
        options |= {"weights": flags.weights} if flags.weights else {}
        options |= {} if method == "plain" else {"eps": flags.eps}
        words = [f"--{name}={value}" for name, value in options.items()]
        paths = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
        command = [sys.executable, "-m", "robust_det", "train", *words]
        before, started = os.times(), time.perf_counter()
        subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": paths})
        wall, after = time.perf_counter() - started, os.times()
        cpu = after.children_user + after.children_system
        cpu -= before.children_user + before.children_system
        record.write_text(json.dumps({"cpu": cpu, "wall": wall}))
    return json.loads(record.read_text())


def scores(method: str, flags: argparse.Namespace) -> list[float]:
    detector = RobustDetector(flags.model, weights=flags.out / method / "weights.safetensors")
    figures = []
    for number, attack in enumerate(flags.attack):
        out = flags.out / f"{method}-under-{attack.partition(':')[0]}"
        results = evaluate(detector, flags.test, attacks=attack, eps=flags.eps, out=out)
        for reason in results.shortfalls(None):
            print(f"{method}: {reason}", file=sys.stderr)
        figures += [results["clean"]["AP"]] * (number == 0)
        figures.append(min(each["metrics"]["AP"] for each in results["attacks"]))
    return [100 * figure for figure in figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "test", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="small_rcnn:build")
    parser.add_argument("--weights", help="a checkpoint to start from")
    parser.add_argument("--method", action="append", choices=METHODS)
    parser.add_argument("--attack", action="append", required=True)
    parser.add_argument("--eps", default="4/255")
    parser.add_argument("--epochs", type=int, default=12)
    flags, rows = parser.parse_args(), []
    for method in flags.method or METHODS:
        cost = cost_of_training(method, flags)
        rows.append([method, *scores(method, flags), round(cost["cpu"]), round(cost["wall"])])
    header = ["method", "clean", *flags.attack, "CPU seconds", "wall seconds"]
    print(tabulate(rows, header, "pipe", floatfmt=".1f"))


if __name__ == "__main__":
    main()
