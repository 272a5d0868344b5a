"""The base classes of attacks: declared options, traits, and one method on tensors."""

import inspect
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import ClassVar, dataclass_transform

import torch
from art.attacks.attack import EvasionAttack
from torch import Tensor

from robust_det.attacks.batch import Batch, GradientLog, Outcome
from robust_det.attacks.rounds import History, Round, matches_of
from robust_det.attacks.threat import Budget, PixelSpace
from robust_det.core import defaults
from robust_det.core.instances import Instances
from robust_det.core.options import Positive, check_fields, check_options, parameters
from robust_det.core.randomness import image_seed, seeded_unlocked
from robust_det.core.shapes import IouType
from robust_det.core.specs import LEVELS, format_eps, parse_norm, parse_number
from robust_det.core.traits import Traits
from robust_det.detectors.detector import Detector
from robust_det.detectors.devices import grouped
from robust_det.estimator import RobustDetector
from robust_det.estimator.art_estimator import Targets, warn_of_ignored
from robust_det.estimator.pixels import Images
from robust_det.metrics.matching import Matches, matched
from robust_det.metrics.selection import View
from robust_det.objectives.image_score import image_score

PASSES_PER_GRADIENT = 2.5  # the time of a gradient, in forward passes


def unstated_traits(estimator: RobustDetector) -> Traits:
    """Return the traits of an attack that declares none: it uses gradients if the model has them."""
    return Traits(gradients=bool(estimator.detector.capabilities & {"candidates", "losses"}))


@dataclass_transform(eq_default=False, kw_only_default=True)
class _Declared(EvasionAttack):
    """Makes each subclass a dataclass, whose annotated attributes are its options."""

    def __init_subclass__(cls) -> None:
        if "__init__" not in vars(cls) and inspect.get_annotations(cls):
            dataclass(cls, eq=False, repr=False, kw_only=True)
        cls.attack_params = [name for name in parameters(cls) if name != "estimator"]


class Attack(_Declared):
    """The base class of attacks: declare options as annotated attributes, and write `run`.

    It is an ART `EvasionAttack`. For a change bounded by eps, subclass `PixelAttack`.

    Args:
        estimator: the detector that `generate` attacks. `evaluate` needs none.

    Examples:
        >>> class Darken(Attack):
        ...     traits = Traits(gradients=False, power="darken each image")
        ...     factor: float = 0.5
        ...
        ...     def run(self, detector, batch):
        ...         return [image * self.factor for image in batch.images]
    """

    estimator: RobustDetector = field(default=None, kw_only=False)  # type: ignore[assignment]

    traits: ClassVar[Traits] = Traits()
    default_objective: ClassVar[object] = "ap"
    inherits: ClassVar[tuple[str, ...]] = ("eps", "norm", "quantize", "steps", "objective")
    """The options that it takes from the run, where it has them and they are not given."""
    needs_rgb: ClassVar[bool] = False
    controls: ClassVar[tuple[str, ...]] = ()
    """Attacks that are always run beside it, with the same options."""
    _estimator_requirements = (RobustDetector,)

    def __post_init__(self) -> None:
        if not isinstance(self.estimator, RobustDetector | None):
            raise ValueError("an attack takes a RobustDetector; wrap the model in one")
        self._estimator = self.estimator
        self._targeted = False
        self._summary_writer_arg = False
        self._summary_writer = None
        self._check_params()

    @classmethod
    def build(
        cls, estimator: RobustDetector, options: Mapping[str, object], run: Mapping[str, object]
    ) -> "Attack":
        """Build the attack from the user's options and those that it inherits from `run`."""
        inherited = {name: run[name] for name in cls.inherits if name in run}
        inherited = {name: value for name, value in inherited.items() if name in cls.attack_params}
        checked = check_options(cls, {**inherited, **options}, cls.__name__, given=1)
        return cls(estimator, **checked)

    def run(self, detector: Detector, batch: Batch) -> Sequence[Tensor | Outcome]:
        """Return the attacked images. `detector` already has this attack's objective."""
        raise NotImplementedError(f"{type(self).__name__} must define run(self, detector, batch)")

    def review(self, rounds: list[list[Matches]]) -> object:
        """Return what the next round gets in `batch.lessons`, given the earlier rounds' matches."""
        return None

    def next_round(self, history: History) -> Round:
        """Decide what the next round does. Whatever runs an attack's rounds asks this."""
        lessons = self.review(list(map(matches_of, history))) if history else None
        return Round(len(history), lessons)

    def passes(self, round_index: int) -> float:
        """Estimate the forward passes that a round takes for one image, to forecast a run's time."""
        if not self.traits.gradients:
            return getattr(self, "queries", 0)
        steps = getattr(self, "steps", None) or 1
        return PASSES_PER_GRADIENT * steps * getattr(self, "restarts", 1) / self.traits.rounds

    def batch_key(self, image: Tensor) -> Hashable:
        """Return a key; images with equal keys share a call of `run`. By default none do."""
        return id(image)

    @property
    def ball(self) -> Budget | None:
        """The budget, for pixels in [0, 1], if it has one."""
        return None

    @property
    def attacked_iou_type(self) -> IouType:
        """The similarity by which its rounds are scored."""
        return "bbox"

    @property
    def digest(self) -> str | None:
        """A string that tells this attack from another with the same options."""
        return f"v{self.version}" if hasattr(self, "version") else None

    @property
    def used_source(self) -> object:
        """The source models that it brings along, which are not the detector that `run` gets."""
        return getattr(self, "source", None) if self.traits.features else None

    def uses(self, option: str) -> bool:
        """Check whether an option of the run has any effect on this attack."""
        return option in self.inherits and option in self.attack_params

    def ignores(self, option: str) -> bool:
        """Check whether an option of the attack is accepted but changes nothing."""
        return False

    def is_unaware_of(self, detector: Detector) -> bool:
        """Check whether the attack was prepared beforehand, without the detector's defenses."""
        return False

    def members(self, estimator: RobustDetector) -> list[tuple[str, "Attack"]]:
        """Return the attacks that a suite chooses among, each with its spec."""
        return []

    def with_objective(self, detector: Detector) -> Detector:
        """Return the detector with this attack's objective, as `run` gets it."""
        return self.with_given_objective(getattr(self, "objective", None), detector)

    @classmethod
    def with_given_objective(cls, objective: object, detector: Detector) -> Detector:
        """Set the detector's objective to the first there is of `objective`, its own and the default."""
        if objective is None and detector.objective != "training":
            return detector
        return detector.with_objective(cls.default_objective if objective is None else objective)

    def generate(self, x: Images, y: Targets | None = None, **kwargs: object) -> Images:
        """Return the attacked images, in the type, layout and units of `x`.

        Without `y`, the targets are the model's own confident detections. `mask` confines the
        change: it is "objects", one (H, W) array, or one for each image.
        """
        if (estimator := self.estimator) is None:
            raise ValueError(f"generate needs a detector: write {type(self).__name__}(detector)")
        mask = kwargs.pop("mask", None)
        warn_of_ignored(kwargs, "generate")
        # Pixels may hardly leave their range here, because clipping them would use up the budget.
        pixels = replace(estimator.pixels, slack=(1e-3, 1e-3))
        with torch.inference_mode(False):
            images = [image.detach().clamp(0, 1) for image in pixels.read(x)]
            detector = estimator.detector.pin()
            if self.attacked_iou_type != "bbox":
                detector = detector.with_setup(iou_types=[self.attacked_iou_type])
            if y is None:
                targets = detector.targets(detector.detect(images, "score"))
            else:
                _, targets = estimator.read(x, y)
            # A label below the model's first class is the background, and no object.
            targets = [target[target.labels >= detector.labels.start] for target in targets]
            if mask is not None and not isinstance(mask, str):
                mask = pixels.read_masks(mask, images)
            outcomes = self.run_alone(detector, Batch.of(images, targets, mask))
        self._report(outcomes)
        return pixels.write_images([outcome.image for outcome in outcomes], x)

    def run_alone(self, detector: Detector, batch: Batch) -> list[Outcome]:
        """Run every round, treating each image as its own data set, and enforce the budget."""
        histories: list[list[dict[int, View]]] = [[] for _ in batch.images]
        outcomes_by_round: list[dict[int, Outcome]] = []
        for index in range(self.traits.rounds):
            rounds = [self.next_round(history) for history in histories]
            rows = [row for row, round_ in enumerate(rounds) if round_.attacks(row)]
            batch = replace(batch, lessons=[round_.lessons for round_ in rounds], round=index)
            outcomes = dict(zip(rows, self.run_enforced(detector, batch.select(rows)), strict=True))
            outcomes_by_round.append(outcomes)
            if index == self.traits.rounds - 1:
                break
            for history in histories:
                history.append({})
            images = [outcome.image for outcome in outcomes.values()]
            answers = detector.detect(images, "choose") if images else []
            for row, detections in zip(rows, answers, strict=True):
                histories[row][index][row] = view_of(
                    detections, batch.targets[row], self.attacked_iou_type
                )
        return [_result_of(row, round_, outcomes_by_round) for row, round_ in enumerate(rounds)]

    def run_enforced(self, detector: Detector, batch: Batch) -> list[Outcome]:
        """Run one round, and project its images onto the budget."""
        outcomes = self.run_round(detector, batch)
        if self.ball:
            for outcome, image in zip(outcomes, batch.images, strict=True):
                outcome.image = self.ball.enforce(outcome.image, image)
        return outcomes

    def run_round(self, detector: Detector, batch: Batch) -> list[Outcome]:
        """Call `run` with a seed from the image, count its gradients and check its result."""
        self.check_channels(batch.images)
        detector = self.with_objective(detector)
        outcomes = {}
        for rows in grouped(map(self.batch_key, batch.images)):
            part = batch.select(rows)
            log = self._gradient_log(part)
            watched = detector if isinstance(self, Batched) else detector.watched_by(log)
            seed = image_seed(part.images[0], detector.seed)
            with torch.enable_grad(), seeded_unlocked(seed, detector.device):
                results = self.run(watched, part.copy())
            if results is None or len(results) != len(rows):
                raise ValueError("an attack must return one image for each that it is given")
            for index, (row, result) in enumerate(zip(rows, results, strict=True)):
                outcomes[row] = self._outcome(result, part, index, log)
        return [outcomes[row] for row in range(len(outcomes))]

    def check_channels(self, images: Sequence[Tensor]) -> None:
        if self.needs_rgb and (others := {len(image) for image in images} - {3}):
            raise ValueError(
                f"{type(self).__name__} is for RGB images, and these have {min(others)} channels"
            )

    def _gradient_log(self, batch: Batch) -> GradientLog:
        return GradientLog()

    def _outcome(self, result: object, batch: Batch, index: int, log: GradientLog) -> Outcome:
        image = batch.images[index]
        mask = batch.masks[index]
        outcome = result
        if not isinstance(outcome, Outcome):
            outcome = Outcome(torch.as_tensor(result, device=image.device).detach().to(image))
            log.fill(outcome, index if len(batch.images) > 1 else None)
        if outcome.image.shape != image.shape or not outcome.image.isfinite().all():
            raise ValueError("the attack returned an image with NaN in it, or of another shape")
        if mask is not None:
            outcome.image = torch.where(mask, outcome.image, image)
        return outcome

    def _report(self, outcomes: list[Outcome]) -> None:
        """Warn about problems that the returned images do not show."""
        if failed := sum(outcome.nan_gradients + outcome.zero_gradients for outcome in outcomes):
            message = f"{failed} gradients were NaN or zero, so these images do not show robustness"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _check_params(self) -> None:
        check_fields(self, type(self).__name__)
        if self.estimator is not None and self.traits.gradients:
            self.with_objective(self.estimator.detector)  # which checks the objective


def view_of(detections: Instances, target: Instances, iou_type: IouType = "bbox") -> View:
    """Score one image's detections, for an attacker who chooses among results."""
    matches = matched(detections.numpy(), target.numpy(), iou_type=iou_type)
    return View(matches, float(image_score(detections, target)))


def _result_of(row: int, last: Round, outcomes_by_round: list[dict[int, Outcome]]) -> Outcome:
    """Return the outcome that stands for an image, with the effort of all its rounds."""
    index = last.choices[-1][row] if last.choices else last.index
    result = outcomes_by_round[index][row]
    for outcomes in outcomes_by_round:
        if row in outcomes and outcomes[row] is not result:
            result.add_effort(outcomes[row])
    return result


class PixelAttack(Attack):
    """An attack whose change is bounded by eps. What `run` returns is projected onto the budget.

    Args:
        estimator: the detector that `generate` attacks. `evaluate` needs none.
        eps: in the estimator's units, as in ART; by default 2 of 255 levels. A fraction as text,
            such as "8/255", is of the pixel range. Inside `run`, `self.ball.eps` has it for
            pixels in [0, 1].
        norm: "inf" or 2.
        quantize: whether the change is in whole 8-bit levels.

    Examples:
        >>> class Brighten(PixelAttack):
        ...     def run(self, detector, batch):
        ...         return [image + self.ball.eps for image in batch.images]
    """

    eps: Positive | str | None = field(default=None, kw_only=False)
    _: KW_ONLY
    norm: str | float = defaults.NORM
    quantize: bool = True

    def __post_init__(self) -> None:
        if self.eps is None:
            if parse_norm(self.norm) != "inf":
                raise ValueError(
                    "in the L2 norm, give an eps for the whole image's change, such as 1"
                )
            self.eps = self._span * parse_number(defaults.EPS)
        super().__post_init__()

    @property
    def ball(self) -> Budget:
        return Budget(float(self.eps or 0) / self._span, parse_norm(self.norm), self.quantize)

    def spaces(self, batch: Batch, kind: type[PixelSpace] = PixelSpace) -> list[PixelSpace]:
        """Return each image's allowed perturbations, for the ascent loop."""
        rows = zip(batch.images, batch.targets, batch.masks, strict=True)
        return [kind(image, target, self.ball, mask) for image, target, mask in rows]

    @property
    def _span(self) -> float:
        return 1.0 if self.estimator is None else self.estimator.pixels.span

    def _report(self, outcomes: list[Outcome]) -> None:
        super()._report(outcomes)
        if (self.ball.eps - self.ball.radius) * LEVELS > 0.01:
            used = format_eps(self.ball.radius)
            message = f"eps is {used} on the 8-bit grid; pass quantize=False to use all of it"
            warnings.warn(message, stacklevel=3)

    def _check_params(self) -> None:
        if isinstance(self.eps, str):
            self.eps = parse_number(self.eps) * (self._span if "/" in self.eps else 1)
        super()._check_params()
        _ = self.ball  # which checks eps and the norm


class Batched:
    """A mixin for attacks that take whole batches, treat images independently and return `Outcome`s."""

    def batch_key(self, image: Tensor) -> Hashable:
        return None
