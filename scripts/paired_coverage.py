"""How often the paired 95% interval holds a simulated population's difference in AP, as a table."""

import argparse
from collections.abc import Callable

import numpy as np
from interval_coverage import SIMULATORS
from tabulate import tabulate

from robust_det.metrics.ap import average_precision
from robust_det.metrics.interval import difference, estimate_ap
from robust_det.metrics.matching import Matches

Pair = tuple[Matches, Matches]
HARMS = {"equal": (0.1, 0.1), "a little worse": (0.1, 0.15), "far worse": (0.0, 0.7)}
"""The share of hits that each of two detectors loses, on average."""


def weakened(image: Matches, harm: float, random: np.random.Generator) -> Matches:
    """Another detector's answer: its scores differ, and on some images it loses more than on others."""
    share = random.beta(4 * harm, 4 * (1 - harm)) if harm else 0
    lost = random.random(len(image.bits)) < share
    scores = image.scores + random.normal(0, 0.3, len(lost))
    return image._replace(scores=scores, bits=np.where(lost, 0, image.bits))


def coverage(
    population: list[Pair], images: int, trials: int, random: np.random.Generator
) -> tuple[float, float, float, float]:
    """The true difference, how often it is held, the mean width, and how often 0 is left out."""
    first, second = (average_precision(side) for side in zip(*population, strict=True))
    rows = []
    for _ in range(trials):
        sample = [population[n] for n in random.choice(len(population), images, False)]
        sides = [estimate_ap(side, average_precision(side)) for side in zip(*sample, strict=True)]
        found = difference(*sides)
        low, high = found.low or 0, found.high or 0
        rows.append((low <= second - first <= high, high - low, found.exceeds_noise))
    held, width, called = np.mean(rows, axis=0).tolist()
    return second - first, held, width, called


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add: Callable[..., object] = parser.add_argument
    add("--images", type=int, nargs="+", default=[20, 100])
    add("--trials", type=int, default=100, help="samples for each row")
    add("--population", type=int, default=10_000, help="images")
    add(
        "--only",
        nargs="+",
        default=["80 classes, strong", "3 classes, dense", "1 class, clustered"],
    )
    add("--seed", type=int, default=0)
    args = parser.parse_args()

    rows, random = [], np.random.default_rng(args.seed)
    for name in args.only:
        scenes = SIMULATORS[name].images(args.population, random)
        for case, (one, other) in HARMS.items():
            pairs = [
                (weakened(each, one, random), weakened(each, other, random)) for each in scenes
            ]
            for images in args.images:
                figures = coverage(pairs, images, args.trials, random)
                rows.append([name, case, images, *(100 * each for each in figures)])
    headers = ["Simulator", "B is", "Images", "True difference", "Held, %", "Width", "Not noise, %"]
    print(tabulate(rows, headers, "pipe", floatfmt=["", "", "", ".1f", ".0f", ".1f", ".0f"]))


if __name__ == "__main__":
    main()
