#!/usr/bin/env python3
"""Wall time to the AP that ART's PGD-10 reaches with ART's estimator, against apgd with ever more steps.

A race can take an hour, so the table so far is printed after each image.
"""

import argparse
import time
from collections import defaultdict

import numpy as np
from art.attacks.evasion import ProjectedGradientDescent
from rivals import add_model_arguments, art_estimator, describe_machine, our_estimator, read_cases

from robust_det import Instances, RobustDetector
from robust_det.attacks import APGD
from robust_det.core.specs import parse_number
from robust_det.metrics.ap import average_precision
from robust_det.metrics.interval import difference, estimate_ap
from robust_det.metrics.matching import Matches, matched

RIVAL = "ART's PGD-10"


def scored(detector: RobustDetector, image: np.ndarray, target: dict[str, np.ndarray]) -> Matches:
    (found,) = detector.predict([np.rint(image * 255) / 255])
    return matched(Instances.from_dict(found), Instances.from_dict(target))


def report(matches: dict[str, list[Matches]], seconds: dict[str, float]) -> None:
    estimates = {name: estimate_ap(each, average_precision(each)) for name, each in matches.items()}
    for name, estimate in estimates.items():
        row = f"{name:<16} AP {100 * estimate.value:5.2f}"
        if name in seconds:
            row += f" {seconds[name]:7.1f} s {seconds[RIVAL] / seconds[name]:5.1f} times as fast"
            gap, low, high = difference(estimates[RIVAL], estimate)
            if name != RIVAL and low is not None and high is not None:
                row += f", {100 * gap:+.2f} on ART's AP ({100 * low:+.2f} to {100 * high:+.2f})"
        print(row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_arguments(parser)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--eps", type=parse_number, default=1 / 255)
    parser.add_argument("--steps", type=int, nargs="+", default=[2, 3, 4, 5], help="apgd's runs")
    args = parser.parse_args()

    detector = our_estimator(args)
    cases, rival = read_cases(args.data, detector, args.limit), art_estimator(detector)
    if rival is None:
        parser.error("ART's estimator runs torchvision's detectors only")
    attacks = {
        RIVAL: ProjectedGradientDescent(
            rival, eps=args.eps, eps_step=args.eps / 4, max_iter=10, verbose=False
        )
    }
    attacks |= {
        f"apgd, {steps} steps": APGD(detector, args.eps, steps=steps) for steps in args.steps
    }
    seconds = dict.fromkeys(attacks, 0.0)
    matches: dict[str, list[Matches]] = defaultdict(list)
    for done, (image, target) in enumerate(cases, 1):
        matches["clean"].append(scored(detector, image, target))
        for name, attack in attacks.items():  # in turns, so that a busy moment hits all alike
            start = time.perf_counter()
            (attacked,) = attack.generate(x=image[None], y=[target])
            seconds[name] += time.perf_counter() - start
            matches[name].append(scored(detector, attacked, target))
        report(matches, seconds)
        machine = describe_machine(detector)
        print(f"{args.model}, {done} of {len(cases)} images, {machine}", end="\n\n", flush=True)


if __name__ == "__main__":
    main()
