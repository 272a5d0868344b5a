"""A fixed set of attacks, and the worst that any of them does to each image."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from robust_det.attacks.base import Attack, Batch, Batched, PixelAttack, view_of
from robust_det.attacks.batch import Outcome
from robust_det.attacks.black_box.sources import source_names
from robust_det.attacks.resolve import resolve_attack
from robust_det.core import defaults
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
BLACK_BOX_MEMBERS = ("guided", "square:queries=20")
"""Version 3. With the clean pass and the scoring, it stays under 100 queries for each image."""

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
        version: of the suite. It is 3 on a black box, and otherwise 2.
        source: on a black box, as for `Guided`.

    Examples:
        >>> attacked = Auto(detector, eps=4 / 255).generate(x, y)
    """

    version: Literal[2, 3] | None = None
    source: object = defaults.SOURCE

    inherits: ClassVar[tuple[str, ...]] = ("eps", "norm", "quantize", "source")

    def _check_params(self) -> None:
        super()._check_params()
        if self.estimator is None:
            return
        is_black_box = self.estimator.detector.is_black_box
        version: Literal[2, 3] = 3 if is_black_box else 2
        if self.version not in (None, version):
            kind = "a black box" if is_black_box else "a model with gradients"
            raise ValueError(f"on {kind}, only version {version} of auto runs; drop version")
        self.version = version

    @property
    def digest(self) -> str:
        lacks_source = self.version == 3 and not source_names(self.source)
        return f"v{self.version}-no-source" if lacks_source else f"v{self.version}"

    @property
    def used_source(self) -> object:
        return self.source if self.version == 3 else None

    def members(self, estimator: RobustDetector) -> list[tuple[str, Attack]]:
        return self._members(estimator.detector)

    def _members(self, detector: Detector) -> list[tuple[str, Attack]]:
        ball = self.ball
        run = {"eps": ball.eps, "norm": ball.norm, "quantize": ball.quantize}
        if detector.is_black_box:
            # Without a source, `guided` would only repeat the other member's search.
            specs = BLACK_BOX_MEMBERS if source_names(self.source) else ("square",)
            return [resolve_attack(spec, detector, run | {"source": self.source}) for spec in specs]
        on_shapes = [f"ap-descent:iou_type={kind}" for kind in detector.attackable_iou_types()]
        members = [resolve_attack(spec, detector, run) for spec in (*MEMBERS, *on_shapes)]
        if "candidates" in detector.capabilities:
            return members
        runnable = [pair for pair in members if not pair[1].traits.gradients]
        return [*(resolve_attack(spec, detector, run) for spec in _ON_THE_TRAINING_LOSS), *runnable]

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
