"""`RobustDetector`: the one place that knows ART's estimator conventions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from art.estimators.estimator import BaseEstimator, LossGradientsMixin, NeuralNetworkMixin
from art.estimators.object_detection.object_detector import ObjectDetectorMixin
from art.preprocessing.standardisation_mean_std import (
    StandardisationMeanStd,
    StandardisationMeanStdPyTorch,
)
from torch import Tensor

from robust_det.core.instances import Instances
from robust_det.core.randomness import seeded
from robust_det.core.specs import describe
from robust_det.core.targets import read_targets
from robust_det.defenses import Stage, read_defense
from robust_det.detectors.fit import default_optimizer, train_epoch
from robust_det.detectors.pipeline import PRECISIONS, Batching, Pipeline, check_loss_names
from robust_det.detectors.registry import load_adapter
from robust_det.detectors.transform import normalize
from robust_det.detectors.twin import Twins
from robust_det.estimator.pixels import Pixels
from robust_det.objectives import Objective, read_objective

_GPU_BATCH_SIZE = 8


class RobustDetector(ObjectDetectorMixin, LossGradientsMixin, NeuralNetworkMixin, BaseEstimator):
    """An object detector that ART's attacks accept. docs/api.md describes every option.

    `model` is a name from `list_models()`, a Hugging Face id or folder, an Ultralytics `.pt` file,
    `package.module:factory`, a module, or an `Adapter`. Only `fit` ever changes it.
    """

    estimator_params = (
        *BaseEstimator.estimator_params,
        *NeuralNetworkMixin.estimator_params,
        *(
            "attack_losses",
            "objective",
            "optimizer",
            "input_shape",
            "seed",
            "tuned",
            "precision",
            "draws",
        ),
    )

    def __init__(
        self,
        model: Any = "fasterrcnn_resnet50_fpn",
        *,
        weights: str | Path | None = "DEFAULT",
        classes: Sequence[str | None] | None = None,
        min_size: int | None = None,
        max_size: int | None = None,
        clip_values: tuple[float, float] | None = (0, 1),
        channels_first: bool = True,
        objective: str | Objective = "training",
        attack_losses: Sequence[str] | None = None,
        preprocessing: Any = None,
        preprocessing_defences: Any = None,
        device: str | torch.device = "auto",
        batch_size: int | None = None,
        precision: str = "fp32",
        tuned: bool = True,
        draws: int = 4,
        seed: int = 0,
        optimizer: torch.optim.Optimizer | None = None,
        input_shape: tuple[int, ...] | None = None,
        device_type: str | None = None,
        postprocessing_defences: None = None,
    ) -> None:
        self._device = _choose_device("cpu" if device_type == "cpu" else device)
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be 1 or more, not {batch_size}")
        model = "fasterrcnn_resnet50_fpn" if model is None else model
        with seeded(seed), torch.inference_mode(False):
            self._adapter = load_adapter(model, weights, min_size, max_size, classes)
        if isinstance(model, str | Path):
            self._adapter.model.eval().to(self._device)
        name = str(model) if isinstance(model, str | Path) else describe(type(model))
        sizes = {"min_size": min_size, "max_size": max_size}
        self._origin: dict[str, Any] = {"model": name, "weights": weights and str(weights), **sizes}
        self._twins = Twins(self._adapter.model, self._device)
        self._batching = Batching(
            batch_size or (_GPU_BATCH_SIZE if self._device.type == "cuda" else 1)
        )
        self._input_shape = input_shape or ((3, -1, -1) if channels_first else (-1, -1, 3))
        self._epochs_trained = 0
        self.objective, self.attack_losses, self.optimizer = objective, attack_losses, optimizer
        self.seed, self.tuned, self.precision, self.draws = seed, tuned, precision, draws
        super().__init__(
            model=self._adapter.model,
            clip_values=(0, 1) if clip_values is None else clip_values,
            channels_first=channels_first,
            preprocessing=preprocessing,
            preprocessing_defences=_read_defenses(preprocessing_defences),
            postprocessing_defences=postprocessing_defences,
        )
        self._check_params()

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self._input_shape

    @property
    def native_label_is_pytorch_format(self) -> bool:
        return True

    @property
    def classes(self) -> list[str | None] | None:
        """The class name of each label, where the model or the caller has told them."""
        return self._adapter.classes

    def predict(
        self, x: Any, batch_size: int | None = None, **kwargs: Any
    ) -> list[dict[str, np.ndarray]]:
        """Each image's `boxes` (xyxy), `labels` and `scores`, from the model as it is deployed."""
        pipeline = self._pipeline()
        if batch_size is not None and 0 < batch_size < self._batching.size:
            pipeline = replace(pipeline, batching=Batching(batch_size))
        with torch.no_grad():
            return [found.as_dict() for found in pipeline.detect(self._pixels.read(x))]

    def loss_gradient(self, x: Any, y: Any, **kwargs: Any) -> Any:
        """The gradient of `compute_loss` at `x`, in the type, layout and units of `x`."""
        with torch.inference_mode(False), torch.no_grad():
            images = self._pixels.read(x)
            return self._pixels.write_gradients(
                self._gradients(images, self._targets(y, len(images))), x
            )

    def compute_loss(self, x: Any, y: Any, **kwargs: Any) -> Any:
        """The objective summed over the images: a tensor on the graph of a tensor `x`, else a NumPy scalar."""
        pipeline, terms = self._terms(x, y)
        return _for_caller(torch.stack([pipeline.total(each) for each in terms]).sum(), x)

    def compute_losses(self, x: Any, y: Any, **kwargs: Any) -> dict[str, Any]:
        """Every named term, summed over the images."""
        terms = self._terms(x, y)[1]
        return {
            name: _for_caller(torch.stack([each[name] for each in terms]).sum(), x)
            for name in terms[0]
        }

    def fit(
        self,
        x: Any,
        y: Any,
        batch_size: int = 128,
        nb_epochs: int = 10,
        drop_last: bool = False,
        scheduler: Any = None,
        **kwargs: Any,
    ) -> list[float]:
        """Train the model in place with `optimizer` (by default AdamW). Returns each epoch's mean loss."""
        pipeline = replace(self._pipeline(fitting=True), objective=None)
        with torch.inference_mode(False), torch.no_grad():
            images = replace(self._pixels, device=torch.device("cpu")).read(x)
            targets = self._targets(y, len(images))
        self.optimizer = self.optimizer or default_optimizer(self.model)
        history = []
        for _ in range(nb_epochs):
            self._epochs_trained += 1
            epoch = self._epochs_trained
            history.append(
                train_epoch(pipeline, self.optimizer, images, targets, batch_size, drop_last, epoch)
            )
            if scheduler is not None:
                scheduler.step()
        return history

    def get_activations(
        self, x: Any, layer: Any, batch_size: int, framework: bool = False
    ) -> np.ndarray:
        raise NotImplementedError(
            "like ART's own detectors, RobustDetector does not expose activations"
        )

    def __repr__(self) -> str:
        return f"RobustDetector({self._origin['model']!r}, device='{self._device}')"

    # The rest is for this package's attacks and evaluator, which work on tensors.

    @property
    def _pixels(self) -> Pixels:
        low, high = (float(bound) for bound in self.clip_values)
        weights = (each.dtype for each in self.model.parameters() if each.is_floating_point())
        return Pixels(self.channels_first, low, high, self._device, next(weights, torch.float32))

    def _targets(self, y: Any, count: int) -> list[Instances]:
        return read_targets(y, count, self._adapter.labels, self._device, self._pixels.dtype)

    def _gradients(self, images: list[Tensor], targets: list[Instances]) -> list[Tensor]:
        return [step.gradient for step in self._pipeline().step(images, targets)]

    def _terms(self, x: Any, y: Any) -> tuple[Pipeline, list[dict[str, Tensor]]]:
        pipeline, images = self._pipeline(), self._pixels.read(x)
        if not images:
            raise ValueError("x holds no images")
        return pipeline, pipeline.terms(images, self._targets(y, len(images)))

    def _pipeline(self, fitting: bool = False) -> Pipeline:
        """The current settings and weights."""
        self._twins.refresh()
        pixels = self._pixels
        stage = partial(
            Stage, channels_first=self.channels_first, clip_values=(pixels.low, pixels.high)
        )
        defenses = _read_defenses(self.preprocessing_defences) or []
        preprocessing: Any = self.preprocessing and stage(self.preprocessing)
        if isinstance(self.preprocessing, StandardisationMeanStd | StandardisationMeanStdPyTorch):
            mean, std = (
                np.ravel(part).tolist()
                for part in (self.preprocessing.mean, self.preprocessing.std)
            )
            preprocessing = partial(normalize, mean=mean, std=std)
        return Pipeline(
            self._adapter,
            self._twins,
            self._device,
            pixels.dtype,
            self._batching,
            objective=read_objective(self.objective, self.classes),
            attack_losses=_loss_names(self.attack_losses),
            defenses=[
                stage(each)
                for each in defenses
                if (each.apply_fit if fitting else each.apply_predict)
            ],
            preprocessing=preprocessing,
            seed=self.seed,
            tuned=self.tuned,
            precision=self.precision,
            draws=self.draws,
        )

    def _check_params(self) -> None:
        super()._check_params()
        if self.model is not self._adapter.model:
            raise ValueError("a RobustDetector keeps its model; make a new one for another model")
        if self.postprocessing_defences:
            raise ValueError(
                "ART's postprocessing defences are for classifiers; drop postprocessing_defences"
            )
        if np.ndim(self.clip_values) != 1:
            raise ValueError("clip_values must be two numbers, such as (0, 1) or (0, 255)")
        if self.precision not in PRECISIONS:
            raise ValueError(f"unknown precision {self.precision!r}; use {', '.join(PRECISIONS)}")
        if self.draws < 1:
            raise ValueError(f"draws must be 1 or more, not {self.draws}")
        read_objective(self.objective, self.classes)
        if (chosen := _loss_names(self.attack_losses)) and self._adapter.loss_names:
            check_loss_names(chosen, self._adapter.loss_names)


def _loss_names(names: Sequence[str] | None) -> tuple[str, ...] | None:
    if names is not None and not len(names):
        raise ValueError("attack_losses is empty; name at least one loss, or pass None for all")
    return None if names is None else (names,) if isinstance(names, str) else tuple(names)


def _read_defenses(defenses: Any) -> list[Any] | None:
    if defenses is None:
        return None
    return [
        read_defense(each)
        for each in (defenses if isinstance(defenses, list | tuple) else [defenses])
    ]


def _for_caller(value: Tensor, x: Any) -> Any:
    return value if isinstance(x[0], Tensor) else value.detach().cpu().numpy()[()]


def _choose_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N") from None
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"the device {name} is not supported; use auto, cpu, cuda or cuda:N")
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"there is no {device}: torch sees {torch.cuda.device_count()} GPUs. Use the device cpu."
        )
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
