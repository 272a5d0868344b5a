"""An attack on AP itself, which weighs each true and false positive by its effect on AP."""

import copy
from dataclasses import replace
from typing import ClassVar

from torch import Tensor

from robust_det.attacks.ascent import Schedule, ascend
from robust_det.attacks.base import PASSES_PER_GRADIENT, Attack, Batch, Batched, PixelAttack
from robust_det.attacks.batch import Outcome
from robust_det.attacks.rounds import TELLING_STEPS, History, Round, converging_round
from robust_det.attacks.threat import PixelSpace
from robust_det.core import defaults
from robust_det.core.options import Count, SmallCount
from robust_det.core.padded import InstanceBatch
from robust_det.core.shapes import IouType
from robust_det.core.traits import Traits
from robust_det.detectors.detector import Detector
from robust_det.detectors.devices import grouped
from robust_det.detectors.steps import StepBatch
from robust_det.estimator.art_estimator import RobustDetector, Targets
from robust_det.estimator.pixels import Images
from robust_det.metrics.matching import Matches
from robust_det.metrics.prices import LOGITS, Prices
from robust_det.objectives.ap_contribution import LowerContribution, PriceTable, ap_contributions
from robust_det.objectives.similarity import scored_target

# Over a round, each falls from a smooth approximation towards the model's own behaviour.
_TEMPERATURES = 0.4, 0.15
_WIDTHS = 0.06, 0.025
_BLUR = 0.25  # logits
_SCHEDULE = Schedule(0, momentum=0.5, first_size=1.5, last_size=0.5)
_SHORT_ROUND = 2  # steps
_ONE_MORE_ROUND_FROM = 30  # steps
_EXTRA_ROUND_DIVISOR = 6  # that round takes a sixth of the steps
_STEPS_UNTIL_CONVERGED = (0, _SHORT_ROUND, 5, TELLING_STEPS, 40, 80)  # by round
MOST_STEPS = sum(_STEPS_UNTIL_CONVERGED)


class APDescent(Batched, PixelAttack):
    """Lowers the whole data set's AP, weighing each detection by its effect on it.

    A detection's "price" is its effect on AP. The first round only scores the clean images. An
    attack shifts the whole ranking, so clean prices are poor, and a short round corrects them.
    Each round starts from the clean image, with the prices from the round before.

    Without `steps`, ever longer rounds follow until the set's AP stops falling, or for 147
    gradients at most. They attack only the images that can still lose AP, and the result is the
    lowest AP that was reached.

    Args:
        estimator, eps, norm, quantize: as for `PixelAttack`.
        steps: a fixed number of gradients per image, over all rounds.
        random_start: whether each round starts from noise.
        restarts: runs that share the steps of the last round, or without `steps` of each long one.
        early_stop: stop on an image once none of its objects is found.
        iou_type: the AP to lower: of boxes, masks or keypoints. By default `generate` attacks
            boxes, and a run attacks each one that it scores, as a suite.

    Examples:
        >>> attacked = APDescent(detector, eps=4 / 255, steps=20).generate(x, y)
    """

    steps: Count | None = None
    random_start: bool = False
    restarts: SmallCount = 1
    early_stop: bool = False
    iou_type: IouType | None = None

    _given_prices: ClassVar[Prices | None] = None

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        closing_rounds = 1 if self.converges else 0
        return Traits(rounds=len(self._steps_by_round) + closing_rounds)

    @property
    def converges(self) -> bool:
        return self.steps is None and self._given_prices is None

    @property
    def attacked_iou_type(self) -> IouType:
        return self.iou_type or "bbox"

    def members(self, estimator: RobustDetector) -> list[tuple[str, Attack]]:
        is_open = self.iou_type is None and type(self) is APDescent
        iou_types = estimator.detector.attackable_iou_types() if is_open else []
        kinds: list[IouType] = ["bbox", *iou_types] if iou_types else []
        return [(f"ap-descent:iou_type={kind}", replace(self, iou_type=kind)) for kind in kinds]

    def generate(self, x: Images, y: Targets | None = None, **kwargs: object) -> Images:
        """Return `x` attacked so as to lower each image's own AP, or with `prices` a whole data set's AP."""
        prices = kwargs.pop("prices", None)
        if not isinstance(prices, Prices | None):
            raise ValueError("prices must come from Prices.from_predictions(predictions, targets)")
        attack = copy.copy(self)
        attack._given_prices = prices  # type: ignore[misc]
        return super(APDescent, attack).generate(x, y, **kwargs)

    def with_objective(self, detector: Detector) -> Detector:
        return detector.with_objective("ap").with_setup(through_proposals=True)

    def passes(self, round_index: int) -> float:
        return PASSES_PER_GRADIENT * [*self._steps_by_round, 0][round_index]

    def review(self, rounds: list[list[Matches]]) -> Prices:
        return Prices.of(rounds[-1])

    def next_round(self, history: History) -> Round:
        if self.converges and len(history) > 1:
            return converging_round(history, self._steps_by_round)
        return super().next_round(history)

    def run(self, detector: Detector, batch: Batch) -> list[Outcome]:
        if not (steps := self._steps_by_round[batch.round]):
            return [Outcome(image, queries=1) for image in batch.images]
        is_long = (
            steps >= TELLING_STEPS if self.converges else batch.round == self.traits.rounds - 1
        )
        restarts = self.restarts if is_long else 1
        schedule = replace(
            _SCHEDULE,
            steps=steps // restarts,
            restarts=restarts,
            random_start=self.random_start,
            early_stop=self.early_stop,
        )
        prices = [self._given_prices or lesson for lesson in batch.lessons]
        iou_type = self.attacked_iou_type
        batch = replace(
            batch, targets=[scored_target(iou_type, target) for target in batch.targets]
        )
        outcomes: dict[int, Outcome] = {}
        for rows in grouped(map(id, prices)):
            results = _descend(
                detector, self.spaces(batch.select(rows)), schedule, prices[rows[0]], iou_type
            )
            outcomes |= dict(zip(rows, results, strict=True))
        return [outcomes[row] for row in sorted(outcomes)]

    @property
    def _steps_by_round(self) -> list[int]:
        """The steps of each round. The first scores the clean images, and short ones correct the prices."""
        if self._given_prices is not None:
            return [self.steps or defaults.STEPS]
        if self.steps is None:
            return list(_STEPS_UNTIL_CONVERGED)
        short_rounds = [_SHORT_ROUND] if self.steps > 2 * _SHORT_ROUND else []
        if self.steps >= _ONE_MORE_ROUND_FROM:
            short_rounds.append(self.steps // _EXTRA_ROUND_DIVISOR)
        return [0, *short_rounds, self.steps - sum(short_rounds)]

    def _check_params(self) -> None:
        super()._check_params()
        shared_steps = TELLING_STEPS if self.converges else self._steps_by_round[-1]
        if self.restarts > shared_steps:
            raise ValueError(
                f"{self.steps or shared_steps} steps are too few for {self.restarts} restarts; "
                "raise steps"
            )


def _descend(
    detector: Detector,
    spaces: list[PixelSpace],
    schedule: Schedule,
    prices: Prices,
    iou_type: IouType,
) -> list[Outcome]:
    exact, smooth = (
        PriceTable.of(each.gains, each.costs, LOGITS, spaces[0].image)
        for each in (prices, prices.blurred(_BLUR))
    )

    def objective_at(progress: float) -> LowerContribution:
        temperature, width = (a * (b / a) ** progress for a, b in (_TEMPERATURES, _WIDTHS))
        return LowerContribution(smooth, detector.nms_iou, temperature, width, iou_type)

    def by_contribution(step: StepBatch, moved: InstanceBatch, original: InstanceBatch) -> Tensor:
        assert step.detections is not None
        return ap_contributions(step.detections, original, exact)

    results = ascend(detector, spaces, schedule, by_contribution, objective_at)
    # The objective sharpens at each step, so its values cannot be compared in a curve.
    return [replace(outcome, values=[]) for outcome, _ in results]
