"""Runs ART's own attack classes, stepping around the faults that they have with detectors."""

import inspect
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from art.attacks import evasion
from art.attacks.attack import EvasionAttack
from torch import Tensor

from robust_det.attacks.base import DetectorAttack
from robust_det.attacks.outcome import Outcome, gradient_faults, image_score
from robust_det.attacks.threat import Ball, PixelSpace
from robust_det.core.instances import Instances
from robust_det.core.randomness import image_generator, image_seed, seeded
from robust_det.detectors.pipeline import Pipeline
from robust_det.estimator import RobustDetector
from robust_det.objectives import read_objective

_PGD, _FGM = evasion.ProjectedGradientDescent, evasion.FastGradientMethod
SHORT_NAMES = {
    "pgd": _PGD,
    "fgsm": _FGM,
    "bim": evasion.BasicIterativeMethod,
    "mim": evasion.MomentumIterativeMethod,
}


def art_class(name: str) -> Any:
    """The evasion attack of this name, or None."""
    kind = SHORT_NAMES.get(name) or getattr(evasion, name, None)
    return kind if isinstance(kind, type) and issubclass(kind, EvasionAttack) else None


def takes(kind: Any, parameter: str) -> bool:
    return parameter in inspect.signature(kind).parameters


class _Watched(RobustDetector):
    """What ART's class sees: NCHW in [0, 1], with each gradient masked and recorded."""

    def __init__(
        self, estimator: RobustDetector, pipeline: Pipeline, shape: tuple[int, ...]
    ) -> None:
        self.__dict__.update(vars(estimator))
        self._clip_values, self._channels_first, self._input_shape = (
            np.array([0, 1], np.float32),
            True,
            shape,
        )
        self._fixed = pipeline
        self.masks: list[Any] = []
        self.every_step = False
        self.log: list[list[Any]] = []

    def _pipeline(self, fitting: bool = False) -> Pipeline:
        return self._fixed

    def _gradients(self, images: list[Tensor], targets: list[Instances]) -> list[Tensor]:
        steps = self._fixed.step(images, targets, detections=self.every_step)
        pairs = zip(steps, targets, strict=True)
        self.log.append(
            [(s.value, gradient_faults(s.gradient, target), s.detections) for s, target in pairs]
        )
        masked = zip(steps, self.masks, strict=False)  # ART's FGM would ignore a mask
        return [step.gradient if mask is None else step.gradient * mask for step, mask in masked]


class ArtAttack(DetectorAttack):
    """`kind` is ART's class. `ball` is None for one that has no eps, such as a patch attack."""

    def __init__(
        self,
        estimator: RobustDetector,
        kind: Any,
        ball: Ball | None,
        steps: int = 10,
        objective: Any = None,
        every_step: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(estimator)
        if not self.is_estimator_valid(estimator, kind._estimator_requirements):
            raise ValueError(
                f"ART's {kind.__name__} does not accept an object detector; see docs/attacks.md"
            )
        self.kind, self.ball, self.objective, self.every_step = kind, ball, objective, every_step
        self.random_start = bool(
            options.pop("random_start", 0) or options.pop("num_random_init", 0)
        )
        self.patch_scale = options.pop("scale", 0.3)
        if self.random_start and kind not in (_PGD, _FGM):
            raise ValueError(
                f"a random start is offered for pgd, fgsm and apgd, not for {kind.__name__}"
            )
        defaults: dict[str, Any] = {"verbose": False, "max_iter": steps, "patch_shape": (3, 40, 40)}
        if takes(kind, "patch_shape"):
            defaults |= {
                "learning_rate": 5 / 255,
                "targeted": False,
            }  # ART's default assumes 0 to 255
        if ball is not None:
            if ball.norm != "inf" and not takes(kind, "norm"):
                raise ValueError(f"ART's {kind.__name__} is for the norm inf alone")
            size = (
                ball.eps
                if kind is _FGM
                else 2.5 * ball.eps / max(options.get("max_iter", steps), 1)
            )
            defaults |= {
                "eps": ball.eps,
                "eps_step": size,
                "norm": np.inf if ball.norm == "inf" else 2,
            }
        self.options = {
            name: value for name, value in defaults.items() if takes(kind, name)
        } | options
        with seeded(0):
            self._build(_Watched(estimator, estimator._pipeline(), (3, 256, 256)), 1)

    def _aimed(self, pipeline: Pipeline) -> Pipeline:
        if self.objective is None:
            return pipeline
        return replace(pipeline, objective=read_objective(self.objective, self.estimator.classes))

    def _attack(
        self, pipeline: Pipeline, images: list[Tensor], targets: list[Instances], masks: list[Any]
    ) -> list[Outcome]:
        # ART projects mixed sizes channel by channel, and its random attacks draw once for a whole batch.
        together = issubclass(self.kind, (_PGD, _FGM))
        groups: dict[Any, list[int]] = {}
        for index, image in enumerate(images):
            groups.setdefault(image.shape if together else index, []).append(index)
        outcomes: dict[int, Outcome] = {}
        for group in groups.values():
            chosen = ([each[index] for index in group] for each in (images, targets, masks))
            outcomes.update(zip(group, self._attack_alike(pipeline, *chosen), strict=True))  # type: ignore
        return [outcomes[index] for index in range(len(images))]

    def _attack_alike(
        self, pipeline: Pipeline, images: list[Tensor], targets: list[Instances], masks: list[Any]
    ) -> list[Outcome]:
        watched = _Watched(self.estimator, pipeline, tuple(images[0].shape))
        watched.masks, watched.every_step = masks, self.every_step
        y = np.array([target.as_dict() for target in targets])
        with seeded(image_seed(images[0], pipeline.seed), pipeline.device):
            if self.random_start:
                attacked = self._from_random_start(watched, images, targets, y)
            else:
                attacked = self._generate(self._build(watched, len(images)), torch.stack(images), y)
        outcomes = []
        for index, (image, result, mask) in enumerate(zip(images, attacked, masks, strict=True)):
            outcome = Outcome(result if mask is None else torch.where(mask, result, image))
            if watched.log:
                values, faults, found = zip(*(call[index] for call in watched.log), strict=True)
                outcome.count(list(values), list(faults))
                if self.every_step:
                    outcome.trace = [*found, *pipeline.detect([result], draw=0, tuned=True)]
            outcomes.append(outcome)
        return outcomes

    def _build(self, watched: _Watched, count: int, **changes: Any) -> Any:
        options = self.options | changes
        if takes(self.kind, "batch_size"):
            options["batch_size"] = count  # ART's momentum breaks when a batch is split
        if self.kind is evasion.SquareAttack:
            short, long = sorted(
                watched.input_shape[1:]
            )  # its first square would not fit a wide image
            options = {
                "loss": lambda x, y: _scores(watched, x, y),
                "p_init": 0.8 * short / long,
            } | options
            options.setdefault("adv_criterion", lambda found, y: np.zeros(len(y), bool))
        try:
            return self.kind(watched, **options)
        except (TypeError, ValueError) as error:
            raise ValueError(f"ART's {self.kind.__name__} refuses these options: {error}") from None

    def _generate(self, attack: Any, batch: Tensor, y: np.ndarray) -> Tensor:
        x = batch.cpu().numpy().astype(np.float32)
        if not hasattr(attack, "apply_patch"):
            return batch.new_tensor(attack.generate(x=x, y=y))
        if self.kind is evasion.RobustDPatch:
            attack.generate(x=x)  # it refuses true labels
        else:
            attack.generate(x=x, y=[_as_prediction(target) for target in y])
        scale = {"scale": self.patch_scale} if takes(attack.apply_patch, "scale") else {}
        return batch.new_tensor(attack.apply_patch(x, **scale))

    def _from_random_start(
        self, watched: _Watched, images: list[Tensor], targets: list[Instances], y: np.ndarray
    ) -> Tensor:
        """ART refuses a random start for a detector, so it takes one step at a time from ours."""
        assert self.ball is not None
        ball, seed = replace(self.ball, quantize=False), watched._pipeline().seed
        spaces = [
            PixelSpace(x, t, ball, mask)
            for x, t, mask in zip(images, targets, watched.masks, strict=True)
        ]
        batch = torch.stack(
            [s.image + s.start(image_generator(s.image, seed, "start")) for s in spaces]
        )
        attack = self._build(watched, len(images), **({"max_iter": 1} if self.kind is _PGD else {}))
        for _ in range(self.options.get("max_iter", 1)):
            moved = zip(self._generate(attack, batch, y), images, strict=True)
            batch = torch.stack(
                [image + ball.project(result - image, image) for result, image in moved]
            )
        return batch


def _scores(watched: _Watched, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    found = watched._pipeline().detect(watched._pixels.read(x), draw=0, tuned=True)
    return np.array(
        [float(image_score(*pair)) for pair in zip(found, watched._targets(y, len(y)), strict=True)]
    )


def _as_prediction(target: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    real = ~target["iscrowd"]
    return {
        "boxes": target["boxes"][real],
        "labels": target["labels"][real],
        "scores": np.ones(real.sum()),
    }
