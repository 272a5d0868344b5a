#!/usr/bin/env python3
"""Time to the AP that ART's PGD-10 reaches with ART's estimator, against the default attack.

AP descent runs with each of several numbers of steps, in float32 and in `--precision`. Its time
includes its pass over the clean images. A race can take an hour, so the table so far is printed after each image.
"""

import argparse
from collections import defaultdict
from functools import partial
from itertools import product

import numpy as np
from art.attacks.evasion import ProjectedGradientDescent
from rivals import (
    add_model_arguments,
    art_estimator,
    describe_machine,
    our_estimator,
    read_cases,
    timed,
)

from robust_det import Instances, RobustDetector
from robust_det.attacks import APDescent, Prices
from robust_det.core.specs import parse_number
from robust_det.metrics.ap import average_precision
from robust_det.metrics.interval import difference, estimate_ap
from robust_det.metrics.matching import Matches, matched

RIVAL = "ART's PGD-10"


def matches_of(detections: dict[str, np.ndarray], target: dict[str, np.ndarray]) -> Matches:
    return matched(Instances.from_dict(detections), Instances.from_dict(target))


def report(matches: dict[str, list[Matches]], seconds: dict[str, float]) -> None:
    estimates = {
        name: estimate_ap(images, average_precision(images)) for name, images in matches.items()
    }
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
    parser.add_argument("--steps", type=int, nargs="+", default=[1, 2, 3, 4], help="AP descent's")
    args = parser.parse_args()

    detector = our_estimator(args)
    cases = read_cases(args.data, detector, args.limit)
    rival = art_estimator(detector)
    if rival is None:
        parser.error("ART's estimator runs torchvision's detectors only")
    pgd = ProjectedGradientDescent(
        rival, eps=args.eps, eps_step=args.eps / 4, max_iter=10, verbose=False
    )
    images, targets = zip(*cases, strict=True)
    estimators = {
        precision: RobustDetector.around(detector.detector.with_setup(precision=precision))
        for precision in ("fp32", detector.detector.setup.precision)
    }
    for estimator in (rival, *estimators.values()):  # the first call also prepares the model
        estimator.loss_gradient(images[0][None], [targets[0]])
    predictions, clean_seconds = timed(partial(detector.predict, images))
    prices = Prices.from_predictions(predictions, targets)
    attacks = {RIVAL: pgd.generate}
    for (precision, estimator), steps in product(estimators.items(), args.steps):
        attack = APDescent(estimator, args.eps, steps=steps)
        attacks[f"{precision}, steps={steps}"] = partial(attack.generate, prices=prices)

    seconds = dict.fromkeys(attacks, 0.0)
    matches: dict[str, list[Matches]] = defaultdict(list)
    for done, (image, target, clean) in enumerate(
        zip(images, targets, predictions, strict=True), 1
    ):
        matches["clean"].append(matches_of(clean, target))
        for name, generate in attacks.items():  # alternately, so that a busy moment hits all alike
            (attacked,), attack_seconds = timed(partial(generate, x=image[None], y=[target]))
            seconds[name] += attack_seconds + (0 if name == RIVAL else clean_seconds / len(images))
            (detections,) = detector.predict([np.rint(attacked * 255) / 255])
            matches[name].append(matches_of(detections, target))
        report(matches, seconds)
        machine = describe_machine(detector)
        print(f"{args.model}, {done} of {len(cases)} images, {machine}", end="\n\n", flush=True)


if __name__ == "__main__":
    main()
