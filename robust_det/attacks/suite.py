"""A fixed set of attacks, and the worst that any of them does to each image."""

from typing import Literal

from robust_det.attacks.base import Attack, Batch, Batched, PixelAttack
from robust_det.attacks.outcome import Outcome
from robust_det.attacks.resolve import resolve_attack
from robust_det.core.registry import ATTACKS
from robust_det.detectors.detector import Detector
from robust_det.estimator import RobustDetector
from robust_det.metrics.matching import matched
from robust_det.metrics.selection import View, choose
from robust_det.objectives.image_score import image_score

SUITES = {
    1: (
        "apgd:objective=ap,steps=20",
        "apgd:objective=vanish,steps=10",
        "apgd:objective=mislocalise,steps=10",
        "fgsm:objective=training",
        "square:queries=30",
        "noise",
    ),
    2: (
        "ap-descent:steps=59,early_stop=true",
        "ap-descent:steps=20,random_start=true,early_stop=true",
        "apgd:objective=ap,steps=20,early_stop=true",
        "fgsm:objective=training",
        "square:queries=30",
        "noise",
    ),
}
"""Published figures cite a version. Any change to a member, or to how it works, makes a new one."""


@ATTACKS.register("auto")
class Auto(Batched, PixelAttack):
    """The suite: several attacks, and for each image the one that does most harm.

    Args:
        estimator, eps, norm, quantize: as for `PixelAttack`.
        version: of the suite.

    Examples:
        >>> attacked = Auto(detector, eps=4 / 255).generate(x, y)
    """

    version: Literal[1, 2] = 2

    def members(self, estimator: RobustDetector) -> list[tuple[str, Attack]]:
        ball = self.ball
        run = {"eps": ball.eps, "norm": ball.norm, "quantize": ball.quantize}
        members = [resolve_attack(spec, estimator, run) for spec in SUITES[self.version]]
        has_gradients = "candidates" in estimator.detector.capabilities
        return [pair for pair in members if has_gradients or not pair[1].traits.gradients]

    def aim(self, detector: Detector) -> Detector:
        return detector  # each member has its own objective

    def run(self, detector: Detector, batch: Batch) -> list[Outcome]:
        members = self.members(RobustDetector.around(detector))
        results = [attack.run_alone(detector, batch) for _, attack in members]
        worst = []
        for target, outcomes in zip(batch.targets, zip(*results, strict=True), strict=True):
            views = [
                [View(matched(found.numpy(), target.numpy()), float(image_score(found, target)))]
                for found in detector.detect([each.image for each in outcomes], "choose")
            ]
            (member,) = choose(views, self.version, whole_set=False)
            worst.append(Outcome(outcomes[member].image))
            for outcome in outcomes:
                worst[-1].add_effort(outcome)
        return worst
