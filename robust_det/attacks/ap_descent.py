"""An attack on AP itself, which weighs each true and false positive by its effect on AP."""

import copy
from dataclasses import replace
from typing import ClassVar

from torch import Tensor

from robust_det.attacks.ascent import Schedule, ascend
from robust_det.attacks.base import PASSES_PER_GRADIENT, Batch, Batched, PixelAttack
from robust_det.attacks.batch import Outcome
from robust_det.attacks.threat import PixelSpace
from robust_det.core import defaults
from robust_det.core.options import Count, SmallCount
from robust_det.core.padded import InstanceBatch
from robust_det.core.traits import Traits
from robust_det.detectors.detector import Detector
from robust_det.detectors.devices import grouped
from robust_det.detectors.steps import StepBatch
from robust_det.estimator.art_estimator import Targets
from robust_det.estimator.pixels import Images
from robust_det.metrics.matching import Matches
from robust_det.metrics.prices import LOGITS, Prices
from robust_det.objectives.worth import LowerWorth, PriceTable, exact_worth

# Over a round, each falls from a smooth approximation towards the model's own behaviour.
_TEMPERATURES = 0.4, 0.15
_WIDTHS = 0.06, 0.025
_BLUR = 0.25  # logits
_SCHEDULE = Schedule(0, momentum=0.5, first_size=1.5, last_size=0.5)
_SHORT_ROUND = 2  # steps
_ONE_MORE_ROUND_FROM = 30  # steps


class APDescent(Batched, PixelAttack):
    """Lowers the whole data set's AP, weighing each detection by its effect on it.

    A detection's "price" is its effect on AP. The first round only scores the clean images. An
    attack shifts the whole ranking, so clean prices are poor, and a short round corrects them.
    Each round starts from the clean image, with the prices from the round before.

    Args:
        estimator, eps, norm, quantize: as for `PixelAttack`.
        steps: gradients per image, over all rounds.
        random_start: whether each round starts from noise.
        restarts: runs in the last round, which share its steps.
        early_stop: stop on an image once none of its objects is found.

    Examples:
        >>> attacked = APDescent(detector, eps=4 / 255, steps=20).generate(x, y)
    """

    steps: Count = defaults.STEPS
    random_start: bool = False
    restarts: SmallCount = 1
    early_stop: bool = False

    _given: ClassVar[Prices | None] = None

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return Traits(rounds=len(self._steps_by_round))

    def generate(self, x: Images, y: Targets | None = None, **kwargs: object) -> Images:
        """Return `x` attacked so as to lower each image's own AP, or with `prices` a whole data set's AP."""
        prices = kwargs.pop("prices", None)
        if not isinstance(prices, Prices | None):
            raise ValueError("prices must come from Prices.from_predictions(predictions, targets)")
        attack = copy.copy(self)
        attack._given = prices  # type: ignore[misc]
        return super(APDescent, attack).generate(x, y, **kwargs)

    def aim(self, detector: Detector) -> Detector:
        return detector.with_objective("ap").with_setup(through_proposals=True)

    def passes(self, round_index: int) -> float:
        return PASSES_PER_GRADIENT * self._steps_by_round[round_index]

    def review(self, rounds: list[list[Matches]]) -> Prices:
        return Prices.of(rounds[-1])

    def run(self, detector: Detector, batch: Batch) -> list[Outcome]:
        if not (steps := self._steps_by_round[batch.round]):
            return [Outcome(image, queries=1) for image in batch.images]
        is_last = batch.round == self.traits.rounds - 1
        restarts = self.restarts if is_last else 1
        schedule = replace(
            _SCHEDULE,
            steps=steps // restarts,
            restarts=restarts,
            random_start=self.random_start,
            early_stop=self.early_stop,
        )
        lessons = [self._given or each for each in batch.lessons]
        outcomes: dict[int, Outcome] = {}
        for rows in grouped(map(id, lessons)):
            results = _descend(
                detector, self.spaces(batch.select(rows)), schedule, lessons[rows[0]]
            )
            outcomes |= dict(zip(rows, results, strict=True))
        return [outcomes[row] for row in sorted(outcomes)]

    @property
    def _steps_by_round(self) -> list[int]:
        if self._given is not None:
            return [self.steps]
        earlier = [_SHORT_ROUND] if self.steps > 2 * _SHORT_ROUND else []
        if self.steps >= _ONE_MORE_ROUND_FROM:
            earlier.append(self.steps // 6)
        return [0, *earlier, self.steps - sum(earlier)]

    def _check_params(self) -> None:
        super()._check_params()
        if self.restarts > self._steps_by_round[-1]:
            raise ValueError(
                f"{self.steps} steps are too few for {self.restarts} restarts; raise steps"
            )


def _descend(
    detector: Detector, spaces: list[PixelSpace], schedule: Schedule, prices: Prices
) -> list[Outcome]:
    exact, smooth = (
        PriceTable.of(each.gains, each.costs, LOGITS, spaces[0].image)
        for each in (prices, prices.blurred(_BLUR))
    )

    def objective_at(progress: float) -> LowerWorth:
        temperature, width = (a * (b / a) ** progress for a, b in (_TEMPERATURES, _WIDTHS))
        return LowerWorth(smooth, detector.adapter.nms_iou, temperature, width)

    def by_worth(step: StepBatch, moved: InstanceBatch, original: InstanceBatch) -> Tensor:
        assert step.detections is not None
        return exact_worth(step.detections, original, exact)

    results = ascend(detector, spaces, schedule, by_worth, objective_at)
    # The objective sharpens at each step, so its values cannot be compared in a curve.
    return [replace(outcome, values=[]) for outcome, _ in results]
