#!/usr/bin/env python3
"""Wall time to the AP that ART's PGD-10 reaches with ART's estimator, against apgd with ever more steps."""

import argparse
import time
from typing import Any

import numpy as np
from art.attacks.evasion import ProjectedGradientDescent
from rivals import add_model_arguments, art_estimator, describe_machine, our_estimator, read_cases

from robust_det import Instances, RobustDetector
from robust_det.attacks import APGD
from robust_det.core.specs import parse_number
from robust_det.metrics.ap import average_precision
from robust_det.metrics.matching import matched


def ap_of(detector: RobustDetector, images: list[np.ndarray], targets: list[Any]) -> float:
    answers = detector.predict([np.rint(image * 255) / 255 for image in images])
    pairs = zip(map(Instances.from_dict, answers), map(Instances.from_dict, targets), strict=True)
    return 100 * average_precision([matched(found, truth) for found, truth in pairs])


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
        "ART's PGD-10": ProjectedGradientDescent(
            rival, eps=args.eps, eps_step=args.eps / 4, max_iter=10, verbose=False
        )
    }
    attacks |= {
        f"apgd, {steps} steps": APGD(detector, args.eps, steps=steps) for steps in args.steps
    }
    seconds = dict.fromkeys(attacks, 0.0)
    attacked: dict[str, list[np.ndarray]] = {name: [] for name in attacks}
    for image, target in cases:  # in turns, so that a busy moment hits all alike
        for name, attack in attacks.items():
            start = time.perf_counter()
            attacked[name].append(attack.generate(x=image[None], y=[target])[0])
            seconds[name] += time.perf_counter() - start
    clean, targets = map(list, zip(*cases, strict=True))
    print(f"{'clean':<16} AP {ap_of(detector, clean, targets):5.2f}")
    for name, images in attacked.items():
        ap = ap_of(detector, images, targets)
        ratio = seconds["ART's PGD-10"] / seconds[name]
        print(f"{name:<16} AP {ap:5.2f} {seconds[name]:7.1f} s {ratio:5.1f} times as fast")
    print(f"{args.model}, {len(cases)} images, {describe_machine(detector)}")


if __name__ == "__main__":
    main()
