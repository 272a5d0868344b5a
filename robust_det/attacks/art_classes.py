"""Runs ART's attack classes, working around the bugs that they have with detectors."""

import copy
import inspect
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import field, replace
from typing import Any, ClassVar

import numpy as np
import torch
from art.attacks import evasion
from art.attacks.attack import EvasionAttack
from art.estimators.estimator import LossGradientsMixin
from torch import Tensor

from robust_det.attacks.base import Attack, Batch, GradientLog, unstated_traits
from robust_det.attacks.threat import Budget, PixelSpace
from robust_det.core import defaults
from robust_det.core.options import MOST, Count, Share, check_options, parameters
from robust_det.core.randomness import image_generator, seeded
from robust_det.core.specs import parse_norm
from robust_det.core.traits import Traits
from robust_det.detectors.detector import Detector
from robust_det.estimator import RobustDetector
from robust_det.objectives.image_score import image_score

_PGD = evasion.ProjectedGradientDescent
_FGM = evasion.FastGradientMethod
_OWN_OPTIONS = ("steps", "objective", "every_step", "random_start", "scale")
_TRAITS = {
    _FGM: Traits(baseline=True),
    evasion.SquareAttack: Traits(gradients=False, baseline=True),
}


def art_class(name: str) -> type | None:
    kind = getattr(evasion, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, EvasionAttack) else None


def _traits_of(kind: type[EvasionAttack], estimator: RobustDetector) -> Traits:
    needs = kind._estimator_requirements or ()
    is_known = kind.__module__.startswith("art.") or LossGradientsMixin in needs
    return _TRAITS.get(kind, Traits()) if is_known else unstated_traits(estimator)


def _keywords(kind: type) -> set[str]:
    """Return the constructor's keywords, with those of the bases that it passes **kwargs to."""
    names: set[str] = set()
    for base in kind.__mro__[: kind.__mro__.index(EvasionAttack)]:
        declared = parameters(base).values()
        names |= {parameter.name for parameter in declared}
        if all(parameter.kind != inspect.Parameter.VAR_KEYWORD for parameter in declared):
            break
    return names


def _own_budget(attack: EvasionAttack, span: float, quantize: bool) -> Budget | None:
    if (eps := getattr(attack, "eps", None)) is None:
        return None
    if np.ndim(eps):
        raise ValueError("an eps for each pixel or image cannot be enforced; give one number")
    return Budget(float(eps) / span, parse_norm(getattr(attack, "norm", "inf")), quantize)


class ArtClass(Attack):
    """An ART attack class. It builds `kind` for each batch, for NCHW images in [0, 1]."""

    kind: Any = None
    budget: Budget | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    steps: Count = defaults.STEPS
    objective: object = None
    every_step: bool = False
    random_start: bool = False
    scale: Share = defaults.PATCH_SCALES["centre"]

    default_objective: ClassVar[object] = "training"
    inherits: ClassVar[tuple[str, ...]] = ("steps", "objective", "every_step")

    @classmethod
    def build(
        cls,
        estimator: RobustDetector,
        options: Mapping[str, object],
        run: Mapping[str, Any],
        kind: Any = None,
    ) -> "ArtClass":
        kind = kind or cls.kind
        art_options = dict(options)
        if not cls.is_estimator_valid(estimator, kind._estimator_requirements or ()):
            raise ValueError(f"{kind.__name__} does not accept an object detector; see docs/art.md")
        takes = _keywords(kind)
        if art_options.pop("num_random_init", 0):
            art_options["random_start"] = True
        our_options = {name: run[name] for name in cls.inherits if name in run}
        our_options |= {
            name: art_options.pop(name)
            for name in _OWN_OPTIONS
            if name in art_options.keys() - takes
        }
        budget = Budget(run["eps"], run["norm"], run["quantize"]) if "eps" in takes else None
        attack = cls(estimator, kind=kind, budget=budget, options=art_options, **our_options)
        if attack.random_start and not attack.uses("random_start"):
            raise ValueError(f"{kind.__name__} has no random start; drop it, or use pgd or fgsm")
        with seeded(0):
            trial = RobustDetector.around(estimator.detector, input_shape=(3, 256, 256))
            built = attack._build(trial, 1)
        attack.budget = budget or _own_budget(built, 1.0, run["quantize"])
        return attack

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return _traits_of(self.kind, self.estimator)

    @property
    def ball(self) -> Budget | None:
        return self.budget

    def uses(self, option: str) -> bool:
        takes = _keywords(self.kind)
        return {
            "eps": "eps" in takes,
            "steps": bool({"max_iter", "steps"} & (takes - self.options.keys())),
            "objective": self.traits.gradients,
            "every_step": self.traits.gradients,
            "random_start": self.kind in (_PGD, _FGM),
            "scale": "scale" in parameters(getattr(self.kind, "apply_patch", self.kind)),
        }.get(option, False)

    def ignores(self, option: str) -> bool:
        """Check whether an option is accepted but changes nothing."""
        is_ours = option in _OWN_OPTIONS and option not in self.options
        return option == "batch_size" or (is_ours and not self.uses(option))

    def batch_key(self, image: Tensor) -> Hashable:
        # ART projects mixed sizes channel by channel, and its random attacks draw once for a batch.
        is_arts_own = self.kind.__module__.startswith("art.")
        return image.shape if is_arts_own and issubclass(self.kind, (_PGD, _FGM)) else id(image)

    def run(self, detector: Detector, batch: Batch) -> Sequence[Tensor]:
        estimator = RobustDetector.around(detector, input_shape=tuple(batch.images[0].shape))
        y = np.array([target.as_dict() for target in batch.targets])
        if self.random_start:
            return list(self._from_random_start(estimator, batch, y))
        return list(self._generate(self._build(estimator, len(y)), torch.stack(batch.images), y))

    def _gradient_log(self, batch: Batch) -> GradientLog:
        return GradientLog(batch.masks, self.every_step)  # ART's FGM would ignore a mask

    def _arguments(self, estimator: RobustDetector, count: int) -> dict[str, object]:
        takes = _keywords(self.kind)
        ball = self.budget
        offered: dict[str, object] = {"verbose": False, "max_iter": self.steps, "steps": self.steps}
        if "patch_shape" in takes:  # ART's default learning rate assumes pixels of 0 to 255
            offered |= {
                "patch_shape": (estimator.input_shape[0], 40, 40),
                "learning_rate": 5 / 255,
                "targeted": False,
            }
        if ball is not None and "eps" in takes:
            if ball.norm != "inf" and "norm" not in takes:
                raise ValueError(f"{self.kind.__name__} supports only the L-inf norm; drop --norm")
            steps = max(self.options.get("max_iter", self.steps), 1)
            offered |= {"eps": ball.eps, "quantize": ball.quantize}
            offered["eps_step"] = ball.eps if self.kind is _FGM else 2.5 * ball.eps / steps
            offered["norm"] = np.inf if ball.norm == "inf" else 2
        if self.kind is evasion.SquareAttack:
            short, long = sorted(estimator.input_shape[1:])
            offered["p_init"] = 0.8 * short / long  # its first square would not fit a wide image
            offered["loss"] = lambda x, y: _scores(estimator, x, y)
            offered["adv_criterion"] = lambda found, y: np.zeros(len(y), bool)
        arguments = {name: value for name, value in offered.items() if name in takes}
        arguments.update(self.options)
        if "batch_size" in takes:
            arguments["batch_size"] = count  # ART's momentum breaks when a batch is split
        return arguments

    def _build(self, estimator: RobustDetector, count: int, **changes: object) -> EvasionAttack:
        name = self.kind.__name__
        arguments = check_options(self.kind, self._arguments(estimator, count), name, given=1)
        if arguments.get("targeted"):
            raise ValueError(f"a targeted {name} would move towards the true labels; drop targeted")
        for key, value in arguments.items():
            # NaN passes ART's range checks, and they have no upper limits.
            if isinstance(value, int | float) and key != "norm" and not abs(value) <= MOST:
                raise ValueError(f"{name}: {key} cannot be {value}; the limit is {MOST:,}")
        try:
            return self.kind(estimator, **arguments | changes)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} refuses these options: {error}") from None

    def _generate(self, attack: EvasionAttack, images: Tensor, y: np.ndarray) -> Tensor:
        x = images.cpu().numpy().astype(np.float32)
        return images.new_tensor(np.asarray(_generate(attack, x, y, self.scale)))

    def _from_random_start(self, estimator: RobustDetector, batch: Batch, y: np.ndarray) -> Tensor:
        """Attack from a random start. ART refuses one for a detector, so call it step by step."""
        assert self.budget is not None
        ball = replace(self.budget, quantize=False)
        seed = estimator.detector.seed
        starts = []
        for image, target, mask in zip(batch.images, batch.targets, batch.masks, strict=True):
            generator = image_generator(image, seed, "start")
            starts.append(image + PixelSpace(image, target, ball, mask).start(generator))
        current = torch.stack(starts)
        iterates = self.kind is _PGD
        attack = self._build(estimator, len(y), **({"max_iter": 1} if iterates else {}))
        for _ in range(self.options.get("max_iter", self.steps) if iterates else 1):
            moved = zip(self._generate(attack, current, y), batch.images, strict=True)
            current = torch.stack([old + ball.project(new - old, old) for new, old in moved])
        return current


class ArtInstance(Attack):
    """An attack that the user has built. It keeps its own options, units and layout."""

    instance: EvasionAttack
    quantize: bool = True

    default_objective: ClassVar[object] = "training"
    inherits: ClassVar[tuple[str, ...]] = ()

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return _traits_of(type(self.instance), self.estimator)

    @property
    def ball(self) -> Budget | None:
        return _own_budget(self.instance, self.estimator.pixels.span, self.quantize)

    def run(self, detector: Detector, batch: Batch) -> Sequence[Tensor]:
        users_estimator = self.estimator
        pixels = self.estimator.pixels
        x = pixels.write_images(batch.images, np.zeros((1, 1, 1, 1), np.float32))
        conventions = {
            "clip_values": users_estimator.clip_values,
            "channels_first": users_estimator.channels_first,
        }
        estimator = RobustDetector.around(detector, input_shape=x.shape[1:], **conventions)
        attack = self._copy_on(estimator)
        y = np.array([target.as_dict() for target in batch.targets])
        attacked = _generate(attack, x, y, defaults.PATCH_SCALES["centre"])
        return replace(pixels, slack=(np.inf, np.inf)).read(attacked)

    def _copy_on(self, estimator: RobustDetector) -> EvasionAttack:
        """Copy the attack onto `estimator`, so that the user's object and later images are unaffected."""
        attack = copy.copy(self.instance)
        replaced = {id(self.instance): attack, id(self.estimator): estimator}
        for name, value in vars(self.instance).items():
            with suppress(TypeError, RuntimeError):  # a lock or an open file is shared
                vars(attack)[name] = copy.deepcopy(value, replaced)
        return attack

    def _check_params(self) -> None:
        super()._check_params()
        if getattr(self.instance, "targeted", False):
            raise ValueError("a targeted attack would move towards the true labels; drop targeted")


def _generate(attack: EvasionAttack, x: np.ndarray, y: np.ndarray, scale: float) -> np.ndarray:
    if not hasattr(attack, "apply_patch"):
        return attack.generate(x=x, y=y)
    if isinstance(attack, evasion.RobustDPatch):
        attack.generate(x=x)  # it refuses true labels
    else:
        attack.generate(x=x, y=list(map(_as_prediction, y)))
    placed = {"scale": scale} if "scale" in parameters(attack.apply_patch) else {}
    return attack.apply_patch(x, **placed)


def _scores(estimator: RobustDetector, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    images, targets = estimator.read(x, y)
    detections = estimator.detector.detect(images, draw=0, fast=True)
    return np.array([float(score) for score in map(image_score, detections, targets)])


def _as_prediction(target: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    real = ~target["iscrowd"]
    boxes = target["boxes"][real]
    labels = target["labels"][real]
    return {"boxes": boxes, "labels": labels, "scores": np.ones(len(labels))}


class FGSM(ArtClass):
    """ART's `FastGradientMethod`: one step of the whole budget."""

    kind: type[EvasionAttack] = _FGM


class PGD(ArtClass):
    """ART's `ProjectedGradientDescent`, stepping by 2.5 eps / steps."""

    kind: type[EvasionAttack] = _PGD


class BIM(ArtClass):
    """ART's `BasicIterativeMethod`."""

    kind: type[EvasionAttack] = evasion.BasicIterativeMethod


class MIM(ArtClass):
    """ART's `MomentumIterativeMethod`."""

    kind: type[EvasionAttack] = evasion.MomentumIterativeMethod
