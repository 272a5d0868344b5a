"""The smallest change that breaks each image."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, ClassVar

import numpy as np
from msgspec import Meta
from torch import Tensor

from robust_det.attacks.base import Attack, Batch, Batched
from robust_det.attacks.batch import Outcome
from robust_det.attacks.resolve import resolve_attack
from robust_det.attacks.threat import Budget
from robust_det.core import defaults
from robust_det.core.instances import Instances, reach
from robust_det.core.options import Count, Share
from robust_det.core.registry import ATTACKS
from robust_det.core.specs import LEVELS, Spec, whole_levels
from robust_det.core.traits import Traits
from robust_det.detectors.detector import Detector
from robust_det.detectors.devices import grouped
from robust_det.metrics.matching import found_objects, object_scores
from robust_det.metrics.survival import is_broken, must_lose


def next_level(tried: Mapping[int, bool], top: int) -> int | None:
    """Return the next eps to try, in 8-bit levels, given whether each so far broke the image.

    An attack can fail at one eps and succeed at a smaller one, so bisection from the top would
    wrongly rule out everything below a failure. The search doubles from below instead. It tries
    between the doublings before it gives up, and below the last failure before it settles.
    """
    best = min((level for level, broke in tried.items() if broke), default=None)
    if best is None:
        doublings = [2**power for power in range(top.bit_length())]
        wanted = [*doublings, top, *(3 * level // 2 for level in doublings)]
    else:
        failure = max((level for level in tried if level < best), default=0)
        wanted = [(failure + best) // 2, best - 2]
    return next((level for level in wanted if 1 <= level <= top and level not in tried), None)


class MinEps(Batched, Attack):
    """For each image, the smallest eps on the 8-bit grid at which the model loses its objects.

    An image is broken once it loses `share` of the objects found on the clean image. An image with
    no found objects is returned unchanged; one that never breaks is returned attacked at `max_eps`.
    Another attack may need less, so each eps is an upper bound.

    Args:
        estimator: the detector that `generate` attacks.
        attack: the name of the attack to run at each eps. "square" needs no gradients.
        steps: its gradients at each eps.
        objective: by default the estimator's, or else "vanish".
        threshold: the score from which an object counts as found.
        share: 0 asks for any one object, and 1 for all.
        max_eps: the largest eps to try, for pixels in [0, 1].

    Examples:
        >>> attacked = MinEps(detector, threshold=0.3, share=1).generate(x, y)
    """

    attack: str = "apgd"
    steps: Count = defaults.STEPS
    objective: object = None
    threshold: Share = defaults.THRESHOLD
    share: Share = 0.5
    max_eps: Annotated[float, Meta(gt=0, lt=1)] = 32 / LEVELS

    default_objective: ClassVar[object] = "vanish"
    inherits: ClassVar[tuple[str, ...]] = ("steps", "objective", "threshold")

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        inner = ATTACKS[Spec.parse(self.attack, ATTACKS).name].traits
        gradients = inner.gradients if isinstance(inner, Traits) else True
        power = "seek the smallest change in the L-inf norm that breaks each stored 8-bit image"
        return Traits(gradients=gradients, minimal=True, power=power)

    @property
    def ball(self) -> Budget:
        return Budget(self.max_eps)

    @property
    def digest(self) -> str:
        return f"threshold={self.threshold:g}"  # which the run may change between launches

    def uses(self, option: str) -> bool:
        return option == "threshold" or (self.traits.gradients and super().uses(option))

    def passes(self, round_index: int) -> float:
        """Count the passes for an image that never breaks, which takes about the most."""
        tried: dict[int, bool] = {}
        while level := next_level(tried, whole_levels(self.max_eps)):
            tried[level] = False
        return 1 + len(tried) * (self._at(1, self.estimator.detector).passes(0) + 1)

    def run(self, detector: Detector, batch: Batch) -> list[Outcome]:
        clean_detections = detector.detect(batch.images, "choose")
        searches = list(map(self._start, batch.images, batch.targets, clean_detections))
        batch = replace(batch, targets=list(map(self._weakest, searches)))
        top = whole_levels(self.max_eps)
        while any(levels := [search.next_level(top) for search in searches]):
            for rows in grouped(levels):
                if level := levels[rows[0]]:
                    self._try(level, detector, batch.select(rows), [searches[row] for row in rows])
        return [search.outcome for search in searches]

    def _start(self, image: Tensor, target: Instances, detections: Instances) -> "_Bisection":
        """Begin the search on an image, with the objects that are found on it when it is clean."""
        facts = {"threshold": self.threshold, "share": self.share, "max_eps": self.max_eps}
        scores = object_scores(detections.numpy(), target.numpy())
        missed = (~reach(scores, self.threshold)).sum()
        found_rows = np.argsort(scores, kind="stable")[missed:]
        at_stake = target[target.labels.new_tensor(found_rows)]
        return _Bisection(at_stake, Outcome(image, queries=1, parameters=facts))

    def _weakest(self, search: "_Bisection") -> Instances:
        """Return the objects to attack: those nearest to being lost, and a few to spare."""
        needed = must_lose(len(search.target), self.share)
        return search.target[: needed + math.ceil(needed / 2)]

    def _try(
        self, level: int, detector: Detector, batch: Batch, searches: list["_Bisection"]
    ) -> None:
        """Attack the images at one level, and tell each search whether its image broke."""
        outcomes = self._at(level, detector).run_alone(detector, batch)
        answers = detector.detect([outcome.image for outcome in outcomes], "choose")
        for search, outcome, detections in zip(searches, outcomes, answers, strict=True):
            is_found = found_objects(detections.numpy(), search.target.numpy(), self.threshold)
            search.add(level, outcome, is_broken(np.ones_like(is_found), is_found, self.share))

    def _at(self, level: int, detector: Detector) -> Attack:
        threat = {"eps": level / LEVELS, "norm": "inf", "quantize": True}
        objective = self.with_objective(detector).objective
        run = {**threat, "steps": self.steps, "objective": objective, "every_step": False}
        run["source"] = defaults.NO_SOURCE  # a row of min-eps names no source model
        return resolve_attack(self.attack, detector, run)[1]

    def _check_params(self) -> None:
        if (name := Spec.parse(str(self.attack), ATTACKS).name) not in ATTACKS:
            raise ATTACKS.unknown(name)
        if name == "guided":
            raise ValueError("min-eps takes no source model, which guided needs; use attack=square")
        super()._check_params()
        _ = self.ball  # which checks that it is a level or more
        if self.estimator is not None:
            ball = self._at(1, self.estimator.detector).ball
            if ball is None or ball.eps != 1 / LEVELS or name == ATTACKS.name_of(type(self)):
                raise ValueError(
                    f"min-eps chooses the eps of its attack, which {self.attack} does not allow; "
                    "use an attack such as apgd or square"
                )


@dataclass
class _Bisection:
    """The search on one image. `outcome` holds the smallest success, or else the largest failure."""

    target: Instances  # the objects that are found on the clean image, from the lowest score up
    outcome: Outcome
    tried: dict[int, bool] = field(default_factory=dict)

    def next_level(self, top: int) -> int | None:
        return next_level(self.tried, top) if len(self.target) else None

    def add(self, level: int, attempt: Outcome, broke: bool) -> None:
        self.tried[level] = broke
        self.outcome.add_effort(attempt)
        self.outcome.queries += 1
        if broke:  # after a success, only smaller levels are tried
            self.outcome.parameters["eps"] = level / LEVELS
        if broke or (not any(self.tried.values()) and level == max(self.tried)):
            self.outcome.image = attempt.image
