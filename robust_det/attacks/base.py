"""From ART's `generate(x, y)` to tensors on the device, and back."""

import warnings
from abc import abstractmethod
from dataclasses import replace
from typing import Any

import torch
from art.attacks.attack import EvasionAttack
from torch import Tensor

from robust_det.attacks.outcome import Outcome
from robust_det.attacks.threat import Ball, PixelSpace, object_mask, read_norm
from robust_det.core.instances import Instances
from robust_det.detectors.pipeline import Pipeline
from robust_det.estimator import RobustDetector
from robust_det.objectives import LowerAP, read_objective


class DetectorAttack(EvasionAttack):
    _estimator_requirements = (RobustDetector,)
    objective: Any = None

    def __init__(self, estimator: RobustDetector) -> None:
        super().__init__(estimator=estimator)

    def generate(self, x: Any, y: Any = None, **kwargs: Any) -> Any:
        """The attacked images, in the type, layout and units of `x`.

        Without `y`, the targets are the model's own confident detections. `mask` confines the change:
        it is "objects", one (H, W) array, or one for each image.
        """
        estimator, mask = self.estimator, kwargs.get("mask")
        with torch.inference_mode(False):
            images = [image.detach().clamp(0, 1) for image in estimator._pixels.read(x)]
            targets = estimator._targets(estimator.predict(x) if y is None else y, len(images))
            if mask is not None and not isinstance(mask, str):
                mask = estimator._pixels.read_masks(mask, images)
            outcomes = self._run(estimator._pipeline(), images, targets, mask)
        if failed := sum(each.nan_gradients + each.zero_gradients for each in outcomes):
            message = (
                f"{failed} gradients were NaN or all zero, so these images do not show robustness"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._finish(outcomes)
        return estimator._pixels.write_images([each.image for each in outcomes], x)

    def _run(
        self, pipeline: Pipeline, images: list[Tensor], targets: list[Instances], mask: Any
    ) -> list[Outcome]:
        if isinstance(mask, str):
            if mask != "objects":
                raise ValueError(f"unknown mask {mask!r}; use 'objects' or arrays")
            mask = [object_mask(*pair) for pair in zip(images, targets, strict=True)]
        with torch.enable_grad():
            return self._attack(
                self._aimed(pipeline), images, targets, mask or [None] * len(images)
            )

    @abstractmethod
    def _attack(
        self, pipeline: Pipeline, images: list[Tensor], targets: list[Instances], masks: list[Any]
    ) -> list[Outcome]: ...

    def _finish(self, outcomes: list[Outcome]) -> None:
        """A place to keep what `generate` does not return."""

    def _aimed(self, pipeline: Pipeline) -> Pipeline:
        """The attack's own objective, else the estimator's; the training loss must be asked for."""
        if self.objective is not None:
            return replace(
                pipeline, objective=read_objective(self.objective, self.estimator.classes)
            )
        return replace(pipeline, objective=pipeline.objective or LowerAP())


class PixelAttack(DetectorAttack):
    """`eps` is in the estimator's units, as in ART; by default it is 2 of 255 levels."""

    attack_params = [*EvasionAttack.attack_params, "eps", "norm", "quantize"]  # noqa: RUF012

    def __init__(
        self,
        estimator: RobustDetector,
        eps: float | None = None,
        *,
        norm: Any = "inf",
        quantize: bool = True,
    ) -> None:
        super().__init__(estimator)
        self.eps = self._span * 2 / 255 if eps is None else eps
        self.norm, self.quantize = norm, quantize
        self._ball()

    @property
    def _span(self) -> float:
        low, high = self.estimator.clip_values
        return float(high - low)

    def _ball(self) -> Ball:
        return Ball(self.eps / self._span, read_norm(self.norm), self.quantize)

    def _spaces(
        self, images: list[Tensor], targets: list[Instances], masks: list[Any]
    ) -> list[PixelSpace]:
        ball = self._ball()
        return [
            PixelSpace(x, target, ball, mask)
            for x, target, mask in zip(images, targets, masks, strict=True)
        ]
