"""`RobustDetector`: ART's face on a `Detector`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from art.defences.preprocessor.preprocessor import Preprocessor
from art.estimators.estimator import BaseEstimator, LossGradientsMixin, NeuralNetworkMixin
from art.estimators.object_detection.object_detector import ObjectDetectorMixin
from art.preprocessing import standardisation_mean_std as standardisation
from torch import Tensor

from robust_det.core import defaults
from robust_det.core.instances import Instances
from robust_det.core.options import Count, check_value
from robust_det.core.randomness import seeded
from robust_det.core.specs import describe
from robust_det.core.targets import read_targets
from robust_det.defenses import describe_defense, read_defense
from robust_det.defenses.stage import Stage
from robust_det.detectors.batching import Batching
from robust_det.detectors.detector import Detector, Transform
from robust_det.detectors.devices import choose_device, choose_precision
from robust_det.detectors.family import Options
from robust_det.detectors.fit import default_optimizer, train_epoch
from robust_det.detectors.query_only import FunctionAdapter
from robust_det.detectors.registry import load_adapter, title_of
from robust_det.detectors.transform import normalize
from robust_det.estimator.pixels import Images, Pixels

Targets = Sequence[Mapping[str, object]] | np.ndarray
_DEFAULT_MODEL = "fasterrcnn_resnet50_fpn"
_STANDARDISATIONS = (
    standardisation.StandardisationMeanStd,
    standardisation.StandardisationMeanStdPyTorch,
)
# ART's own attacks pass these to every estimator.
_ART_KEYWORDS = {"training_mode", "standardise_output", "batch_size", "reduction", "verbose"}


class RobustDetector(ObjectDetectorMixin, LossGradientsMixin, NeuralNetworkMixin, BaseEstimator):
    """An object detector that ART's attacks accept. Only `fit` ever changes the model.

    Args:
        model: a name from `list_models()`, a Hugging Face id or folder, an Ultralytics `.pt` file,
            an `.onnx` file, `package.module:factory`, a module, a MAITE model, or an `Adapter`.
        weights: a checkpoint for a named model, or None for random weights.
        classes: the name of each label, where the weights do not tell them.
        min_size, max_size: the model's resize.
        prompt: for an open-vocabulary model, the text for a class, with {} for its name.
        onnx_input, onnx_output: what an ONNX file takes and gives, where it does not tell.
        clip_values, channels_first: the units and layout of the images.
        objective: what the loss is: "training", an objective's name, or a function.
        attack_losses: the training losses that are summed; by default all.
        preprocessing: (mean, std), applied before the model's own normalisation.
        preprocessing_defences: ART's preprocessors, their names, or functions.
        device: "auto", "cpu", "cuda" or "cuda:N".
        batch_size: by default 8 on a GPU and 1 on the CPU.
        precision: of gradients, and never of scores: "fp32", "bf16" or "fp16".
        tuned: whether gradients run through fast layers.
        draws: of a random defense, for each gradient.
        seed: for anchor sampling, random starts and random defenses.
        optimizer: for `fit`.
        input_shape, device_type, postprocessing_defences: as in ART.

    Examples:
        >>> detector = RobustDetector("retinanet_resnet50_fpn", min_size=320)
        >>> x = np.zeros((1, 3, 120, 160), np.float32)
        >>> gradient = detector.loss_gradient(x, [{"boxes": [[10, 20, 70, 100]], "labels": [1]}])
    """

    estimator_params = (
        *BaseEstimator.estimator_params,
        *NeuralNetworkMixin.estimator_params,
        *("attack_losses", "objective", "optimizer", "input_shape"),
        *("seed", "tuned", "precision", "draws"),
    )

    def __init__(
        self,
        model: object = _DEFAULT_MODEL,
        *,
        weights: str | Path | None = "DEFAULT",
        classes: Sequence[str | None] | None = None,
        min_size: int | None = None,
        max_size: int | None = None,
        prompt: str | None = None,
        onnx_input: str | None = None,
        onnx_output: str | None = None,
        clip_values: tuple[float, float] | None = (0, 1),
        channels_first: bool = True,
        objective: object = "training",
        attack_losses: Sequence[str] | None = None,
        preprocessing: object = None,
        preprocessing_defences: object = None,
        device: str | torch.device = "auto",
        batch_size: int | None = None,
        precision: str = "fp32",
        tuned: bool = True,
        draws: int = defaults.DRAWS,
        seed: int = 0,
        optimizer: torch.optim.Optimizer | None = None,
        input_shape: tuple[int, ...] | None = None,
        device_type: str | None = None,
        postprocessing_defences: None = None,
    ) -> None:
        device = choose_device("cpu" if device_type == "cpu" else device)
        batch_size = check_value(batch_size, Count | None, "the detector: batch_size")
        channels_first = check_value(channels_first, bool, "the detector: channels_first")
        model = _DEFAULT_MODEL if model is None else model
        own = {"prompt": prompt, "onnx_input": onnx_input, "onnx_output": onnx_output}
        given = {name: text for name, text in own.items() if text is not None}
        with seeded(check_value(seed, int, "the detector: seed")), torch.inference_mode(False):
            adapter = load_adapter(model, weights, min_size, max_size, classes, **given)
        is_named = isinstance(model, str | Path)
        if is_named:
            adapter.model.eval().to(device)
        about = {
            "model": title_of(model, adapter),
            "weights": weights and str(weights),
            "min_size": min_size,
            "max_size": max_size,
            **given,
            "is_named": is_named,  # so the other entries build it again
        }
        batching = Batching(batch_size or (defaults.GPU_BATCH_SIZE if device.type == "cuda" else 1))
        self._bare = Detector(adapter, device, about=about, batching=batching)
        self._fixed: Detector | None = None
        self._input_shape = input_shape or ((3, -1, -1) if channels_first else (-1, -1, 3))
        self._epochs_trained = 0
        self.objective, self.attack_losses, self.optimizer = objective, attack_losses, optimizer
        self.seed, self.tuned, self.precision, self.draws = seed, tuned, precision, draws
        super().__init__(
            model=adapter.model,
            clip_values=(0, 1) if clip_values is None else clip_values,
            channels_first=channels_first,
            preprocessing=preprocessing,
            preprocessing_defences=_read_defenses(preprocessing_defences) or None,
            postprocessing_defences=postprocessing_defences,
        )
        self._check_params()

    @classmethod
    def from_function(
        cls, predict: Callable[[Tensor], object], classes: Sequence[str | None], **options: Any
    ) -> "RobustDetector":
        """A detector that can only be asked, such as a service.

        Args:
            predict: from one (3, H, W) RGB tensor in [0, 1] on the CPU, to a dict of `boxes`
                (xyxy in its pixels), `labels` (numbers or names) and `scores`.
            classes: the name of each label, from 0 on.
            options: as for `RobustDetector`.

        Examples:
            >>> service = RobustDetector.from_function(predict, classes=[None, "person"])
        """
        return cls(FunctionAdapter(predict, Options(classes=classes)), **options)

    @classmethod
    def around(cls, detector: Detector, **conventions: Any) -> "RobustDetector":
        """ART's face on this very detector, in the given units, layout and input shape."""
        estimator = cls(detector.adapter, device=detector.device, **conventions)
        estimator._fixed = detector
        estimator.objective, estimator.attack_losses = detector.objective, detector.attack_losses
        return estimator

    @property
    def detector(self) -> Detector:
        """The `Detector` with the current settings, for work on tensors."""
        if (fixed := self._fixed) is None:
            return self._configured("apply_predict").with_objective(self.objective)
        if self.objective is fixed.objective and self.attack_losses is fixed.attack_losses:
            return fixed
        aimed = fixed.with_objective(self.objective)  # an attack has called `set_params`
        return replace(aimed, attack_losses=_loss_names(self.attack_losses))

    @property
    def pixels(self) -> Pixels:
        """Converts between this estimator's images and the detector's."""
        return Pixels(self.channels_first, *self._range, self.device, self._bare.dtype)

    @property
    def device(self) -> torch.device:
        return self._bare.device

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self._input_shape

    @property
    def native_label_is_pytorch_format(self) -> bool:
        return True

    @property
    def classes(self) -> list[str | None] | None:
        """The name of each label, where the model or the caller has told them."""
        return self._bare.classes

    @property
    def labels(self) -> range:
        return self._bare.labels

    def predict(
        self, x: Images, batch_size: int | None = None, **kwargs: object
    ) -> list[dict[str, np.ndarray]]:
        """Each image's `boxes` (xyxy), `labels` and `scores`, from the model as it is deployed."""
        warn_of_ignored(kwargs, "predict")
        detector = self.detector
        if batch_size is not None and 0 < batch_size < detector.batching.size:
            detector = replace(detector, batching=Batching(batch_size))
        draw = "attack" if self._fixed else "score"
        with torch.no_grad():
            return [found.as_dict() for found in detector.detect(self.pixels.read(x), draw)]

    def loss_gradient(self, x: Images, y: Targets, **kwargs: object) -> Images:
        """The gradient of `compute_loss` at `x`, in the type, layout and units of `x`."""
        warn_of_ignored(kwargs, "loss_gradient")
        with torch.inference_mode(False), torch.no_grad():
            gradients = self.detector.gradients(*self.read(x, y))
            return self.pixels.write_gradients(gradients, x)

    def compute_loss(self, x: Images, y: Targets, **kwargs: object) -> Tensor | np.floating:
        """The objective summed over the images: on the graph of a tensor `x`, else a scalar."""
        warn_of_ignored(kwargs, "compute_loss")
        return _summed(list(map(self.detector.total, self._losses(x, y))), x)

    def compute_losses(
        self, x: Images, y: Targets, **kwargs: object
    ) -> dict[str, Tensor | np.floating]:
        """Every named term, summed over the images."""
        warn_of_ignored(kwargs, "compute_losses")
        losses = self._losses(x, y)
        return {name: _summed([each[name] for each in losses], x) for name in losses[0]}

    def fit(
        self,
        x: Images,
        y: Targets,
        batch_size: int = 128,
        nb_epochs: int = 10,
        drop_last: bool = False,
        scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
        **kwargs: object,
    ) -> list[float]:
        """Train the model in place with `optimizer` (AdamW). Returns each epoch's mean loss."""
        warn_of_ignored(kwargs, "fit")
        detector = self._configured("apply_fit")
        with torch.inference_mode(False), torch.no_grad():
            images = replace(self.pixels, device=torch.device("cpu")).read(x)
            targets = self._targets(y, len(images))
        self.optimizer = self.optimizer or default_optimizer(self.model)
        one_epoch = partial(train_epoch, detector, self.optimizer, images, targets, batch_size)
        history = []
        for _ in range(nb_epochs):
            self._epochs_trained += 1
            history.append(one_epoch(drop_last, self._epochs_trained))
            if scheduler is not None:
                scheduler.step()
        return history

    def get_activations(
        self, x: Images, layer: int | str, batch_size: int, framework: bool = False
    ) -> np.ndarray:
        raise NotImplementedError("like ART's own detectors, RobustDetector has no activations")

    def read(self, x: Images, y: Targets) -> tuple[list[Tensor], list[Instances]]:
        """Checked copies of ART's arguments, as the `Detector` takes them."""
        images = self.pixels.read(x)
        return images, self._targets(y, len(images))

    def __repr__(self) -> str:
        return f"Robust{self._bare!r}"

    @property
    def _range(self) -> tuple[float, float]:
        return float(self.clip_values[0]), float(self.clip_values[1])

    def _targets(self, y: Targets, count: int) -> list[Instances]:
        return read_targets(y, count, self.labels, self.device, self._bare.dtype)

    def _losses(self, x: Images, y: Targets) -> list[dict[str, Tensor]]:
        if not (losses := self.detector.losses(*self.read(x, y))):
            raise ValueError("x holds no images")
        return losses

    def _configured(self, applies: str) -> Detector:
        defenses = _read_defenses(self.preprocessing_defences)
        defenses = [each for each in defenses if getattr(each, applies)]
        about = {
            "objective": self.objective,
            "preprocessing": self.preprocessing and describe(self.preprocessing),
            "defenses": list(map(describe_defense, defenses)),
        }
        return replace(
            self._bare,
            attack_losses=_loss_names(self.attack_losses),
            defenses=[Stage(each, self.channels_first, self._range) for each in defenses],
            preprocessing=self._preprocessing(),
            seed=self.seed,
            tuned=check_value(self.tuned, bool, "the detector: tuned"),
            precision=choose_precision(self.precision, self.device),
            draws=self.draws,
            about={**self._bare.about, **about},
        )

    def _preprocessing(self) -> Transform | None:
        step = self.preprocessing
        if isinstance(step, _STANDARDISATIONS):
            mean, std = np.ravel(step.mean).tolist(), np.ravel(step.std).tolist()
            return partial(normalize, mean=mean, std=std)
        return step and Stage(step, self.channels_first, self._range)

    def _check_params(self) -> None:
        super()._check_params()
        if self.model is not self._bare.adapter.model:
            raise ValueError("a RobustDetector keeps its model; make a new one for another model")
        if self.postprocessing_defences:
            raise ValueError(
                "ART's postprocessing defences are for classifiers; drop postprocessing_defences"
            )
        if np.ndim(self.clip_values) != 1:
            raise ValueError("clip_values must be two numbers, such as (0, 1) or (0, 255)")
        _ = self.detector  # which checks the rest


def note_weights(estimator: RobustDetector, path: Path) -> None:
    """After training, reports must not name the weights that the model started from."""
    estimator._bare = replace(
        estimator._bare, about={**estimator._bare.about, "weights": str(path)}
    )


def warn_of_ignored(keywords: Mapping[str, object], call: str) -> None:
    if ignored := sorted(keywords.keys() - _ART_KEYWORDS):
        warnings.warn(f"{call} has no option {', '.join(ignored)}, and ignores it", stacklevel=3)


def _loss_names(names: Sequence[str] | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    if not len(names):
        raise ValueError("attack_losses is empty; name at least one loss, or pass None for all")
    return (names,) if isinstance(names, str) else tuple(names)


def _read_defenses(defenses: object) -> list[Preprocessor]:
    listed = defenses if isinstance(defenses, list | tuple) else [defenses]
    return [read_defense(each) for each in listed if each is not None]


def _summed(values: list[Tensor], x: Images) -> Tensor | np.floating:
    total = torch.stack(values).sum()
    is_on_graph = hasattr(x, "__getitem__") and isinstance(x[0], Tensor)
    return total if is_on_graph else total.detach().cpu().numpy().flat[0]
