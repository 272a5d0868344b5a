"""A fixed set of attacks, and the worst that any of them does to each image."""

from typing import Any

from torch import Tensor

from robust_det.attacks.apgd import APGD
from robust_det.attacks.base import DetectorAttack, PixelAttack
from robust_det.attacks.black_box import Noise, Square
from robust_det.attacks.bridge import ArtAttack, art_class
from robust_det.attacks.outcome import Outcome, image_score
from robust_det.attacks.threat import Ball
from robust_det.core.instances import Instances
from robust_det.core.specs import parse_options
from robust_det.detectors.pipeline import Pipeline
from robust_det.estimator import RobustDetector

SUITE_VERSION = 1
"""Published figures cite this. Any change to the members, or to how they work, makes a new version."""
SUITE = (
    "apgd:objective=ap,steps=20",
    "apgd:objective=vanish,steps=10",
    "apgd:objective=mislocalise,steps=10",
    "fgsm:objective=training",
    "square:queries=30",
    "noise",
)
_OURS = {"apgd": APGD, "square": Square, "noise": Noise}


def pixel_attack(
    estimator: RobustDetector, name: str, ball: Ball, **options: Any
) -> DetectorAttack:
    if name not in _OURS:
        return ArtAttack(estimator, art_class(name), ball, **options)
    low, high = estimator.clip_values
    return _OURS[name](
        estimator, ball.eps * float(high - low), norm=ball.norm, quantize=ball.quantize, **options
    )


class Auto(PixelAttack):
    """Runs the suite and keeps, for each image, the result with the lowest `image_score`."""

    def _attack(
        self, pipeline: Pipeline, images: list[Tensor], targets: list[Instances], masks: list[Any]
    ) -> list[Outcome]:
        ball = self._ball()
        worst = [Outcome(image) for image in images]
        lowest = [float("inf")] * len(images)
        for name, options in map(parse_options, SUITE):
            outcomes = pixel_attack(self.estimator, name, ball, **options)._run(
                pipeline, images, targets, masks
            )
            attacked = [
                ball.enforce(each.image, image)
                for each, image in zip(outcomes, images, strict=True)
            ]
            for i, found in enumerate(pipeline.detect(attacked, draw="choose")):
                worst[i].nan_gradients += outcomes[i].nan_gradients
                worst[i].zero_gradients += outcomes[i].zero_gradients
                if (score := float(image_score(found, targets[i]))) < lowest[i]:
                    lowest[i], worst[i].image = score, attacked[i]
        return worst
