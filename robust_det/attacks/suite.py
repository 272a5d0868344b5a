"""A fixed set of attacks, and the worst that any of them does to each image."""

from collections.abc import Sequence
from typing import Literal

from robust_det.attacks.base import Attack, Batch, Batched, PixelAttack, view_of
from robust_det.attacks.batch import Outcome
from robust_det.attacks.resolve import resolve_attack
from robust_det.core.instances import Instances
from robust_det.detectors.detector import Detector
from robust_det.estimator import RobustDetector
from robust_det.metrics.selection import View, choose

MEMBERS = (
    "ap-descent:steps=59,early_stop=true",
    "ap-descent:steps=20,random_start=true,early_stop=true",
    "apgd:objective=ap,steps=20,early_stop=true",
    "fgsm:objective=training",
    "square:queries=30",
    "noise",
)
"""Published figures cite a version. Any change to a member, or to how it works, makes a new one."""

# For a model with a training loss and no candidates, these replace the members that need those.
_ON_THE_TRAINING_LOSS = (
    "apgd:objective=training,steps=49",
    "pgd:objective=training,steps=50",
    "fgsm:objective=training",
)


class Auto(Batched, PixelAttack):
    """The suite: several attacks, and for each image the one that does most harm.

    Args:
        estimator, eps, norm, quantize: as for `PixelAttack`.
        version: of the suite. Only the current one runs.

    Examples:
        >>> attacked = Auto(detector, eps=4 / 255).generate(x, y)
    """

    version: Literal[2] = 2

    def members(self, estimator: RobustDetector) -> list[tuple[str, Attack]]:
        return self._members(estimator.detector)

    def _members(self, detector: Detector) -> list[tuple[str, Attack]]:
        ball = self.ball
        run = {"eps": ball.eps, "norm": ball.norm, "quantize": ball.quantize}
        on_shapes = [f"ap-descent:iou_type={kind}" for kind in detector.attackable_iou_types()]
        members = [resolve_attack(spec, detector, run) for spec in (*MEMBERS, *on_shapes)]
        if "candidates" in detector.capabilities:
            return members
        runnable = [pair for pair in members if not pair[1].traits.gradients]
        specs = _ON_THE_TRAINING_LOSS if "losses" in detector.capabilities else ()
        return [*(resolve_attack(spec, detector, run) for spec in specs), *runnable]

    def with_objective(self, detector: Detector) -> Detector:
        return detector  # each member has its own objective

    def run(self, detector: Detector, batch: Batch) -> list[Outcome]:
        members = self._members(detector)
        results = [attack.run_alone(detector, batch) for _, attack in members]
        worst = []
        for target, outcomes in zip(batch.targets, zip(*results, strict=True), strict=True):
            member = worst_outcome(detector, outcomes, target)
            worst.append(Outcome(outcomes[member].image))
            for outcome in outcomes:
                worst[-1].add_effort(outcome)
        return worst


def worst_outcome(detector: Detector, outcomes: Sequence[Outcome], target: Instances) -> int:
    """Return the index of the outcome that harms one image most, as the attacker sees it."""
    draws = detector.detect_draws([outcome.image for outcome in outcomes], "choose")
    members = []
    for detections_by_draw in zip(*draws, strict=True):
        views = [view_of(detections, target) for detections in detections_by_draw]
        members.append([View.mean(views)])
    return choose(members, whole_set=False)[0]
