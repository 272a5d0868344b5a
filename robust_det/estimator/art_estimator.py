"""`RobustDetector`: a `Detector` behind ART's estimator interface."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from art.defences.preprocessor.preprocessor import Preprocessor
from art.estimators.estimator import BaseEstimator, LossGradientsMixin, NeuralNetworkMixin
from art.estimators.object_detection.object_detector import ObjectDetectorMixin
from art.preprocessing import standardisation_mean_std as standardisation
from torch import Tensor, nn

from robust_det.core.instances import Instances
from robust_det.core.options import check_keys, check_value, warn_ignored
from robust_det.core.settings import ModelOptions
from robust_det.core.specs import describe
from robust_det.core.targets import read_targets
from robust_det.defenses import read_defense
from robust_det.defenses.chain import Transform
from robust_det.defenses.stage import Stage
from robust_det.detectors.detector import Detector
from robust_det.detectors.devices import Batching
from robust_det.detectors.fit import default_optimizer, train_epoch
from robust_det.detectors.loading import load_detector, with_precision
from robust_det.detectors.stack.base import check_loss_names
from robust_det.detectors.transform import normalize
from robust_det.detectors.wrappers.functions import FunctionAdapter
from robust_det.detectors.wrappers.user_code import DROPOUT
from robust_det.estimator.overrides import SuperCall, current_call, overrides_of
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
        clip_values, channels_first: the units and layout of the images.
        objective: what the loss is: "training", an objective's name, or a function.
        attack_losses: the training losses that are summed; by default all.
        preprocessing: (mean, std), applied before the model's own normalisation.
        preprocessing_defences: ART's preprocessors, their names, or functions.
        tuned: whether gradients run through fast layers.
        options: the command line's model options, such as `weights`, `classes`, `min_size`,
            `device`, `precision` and `seed`.
        optimizer: for `fit`.
        input_shape, device_type, postprocessing_defences: as in ART, in the same positions.

    Examples:
        >>> detector = RobustDetector("retinanet_resnet50_fpn", min_size=320)
        >>> x = np.zeros((1, 3, 120, 160), np.float32)
        >>> gradient = detector.loss_gradient(x, [{"boxes": [[10, 20, 70, 100]], "labels": [1]}])
    """

    estimator_params = (
        *BaseEstimator.estimator_params,
        *NeuralNetworkMixin.estimator_params,
        *("attack_losses", "objective", "optimizer", "input_shape", "device_type"),
        *("seed", "tuned", "precision", "draws"),
    )

    @ModelOptions.as_keywords
    def __init__(
        self,
        model: object = _DEFAULT_MODEL,
        input_shape: tuple[int, ...] | None = None,
        optimizer: torch.optim.Optimizer | None = None,
        clip_values: tuple[float, float] | None = (0, 1),
        channels_first: bool = True,
        preprocessing_defences: object = None,
        postprocessing_defences: None = None,
        preprocessing: object = None,
        attack_losses: Sequence[str] | None = None,
        device_type: str | None = None,
        *,
        objective: object = "training",
        tuned: bool = True,
        **options: Any,
    ) -> None:
        """Load the model."""
        check_value(device_type, Literal["cpu", "gpu"] | None, "device_type")
        check_keys(options, ModelOptions.declared(without="flags"), str)
        given_before = set(vars(self))  # by a subclass
        channels_first = check_value(channels_first, bool, "channels_first")
        options["model"] = _DEFAULT_MODEL if model is None else model
        if device_type == "cpu":
            options["device"] = "cpu"
        chosen = ModelOptions.read(options)
        self._loaded = load_detector(replace(chosen, precision="fp32"))
        self._is_internal = False  # made by `around`, for one of ART's attacks inside a run
        adapter = self._loaded.adapter
        channels = 3 if 3 in adapter.channels else max(adapter.channels)
        self._input_shape = input_shape or (
            (channels, -1, -1) if channels_first else (-1, -1, channels)
        )
        self._device_type = device_type or ("gpu" if self.device.type == "cuda" else "cpu")
        self._loss_names: tuple[str, ...] | None = None
        self._base_attributes: frozenset[str] = frozenset()
        self._epochs_trained = 0
        self.objective = objective
        self.attack_losses = attack_losses
        self.optimizer = optimizer
        self.seed = chosen.seed
        self.precision: str = chosen.precision
        self.draws = chosen.draws
        self.tuned = tuned
        super().__init__(
            model=adapter.model,
            clip_values=(0, 1) if clip_values is None else clip_values,
            channels_first=channels_first,
            preprocessing=preprocessing,
            preprocessing_defences=_read_defenses(preprocessing_defences) or None,
            postprocessing_defences=postprocessing_defences,
        )
        self._base_attributes = frozenset(vars(self).keys() - given_before)
        self._check_params()

    @classmethod
    def from_function(
        cls, predict: Callable[[Tensor], object], classes: Sequence[str | None], **options: Any
    ) -> "RobustDetector":
        """Make a detector from a function. One that calls a service is a black box.

        Args:
            predict: from one (3, H, W) RGB tensor in [0, 1] on the CPU, to a dict of `boxes`
                (xyxy in its pixels), `labels` (numbers or names) and `scores`.
            classes: the name of each label, from 0 on.
            options: as for `RobustDetector`.

        Examples:
            >>> service = RobustDetector.from_function(predict, classes=[None, "person"])
        """
        return cls(FunctionAdapter(predict, ModelOptions(classes=classes)), **options)

    @classmethod
    def around(cls, detector: Detector, **conventions: Any) -> "RobustDetector":
        """Wrap an existing `Detector` as an estimator, with the given units, layout and input shape."""
        estimator = RobustDetector(detector.adapter, device=detector.device, **conventions)
        estimator._loaded = detector
        estimator._is_internal = True
        estimator.objective = detector.objective
        estimator.attack_losses = detector.attack_losses
        estimator.seed = detector.seed
        estimator.tuned = detector.setup.tuned
        estimator.precision = detector.setup.precision
        estimator.draws = detector.setup.draws
        return estimator

    @property
    def detector(self) -> Detector:
        """The `Detector` with the current settings, for work on tensors."""
        overrides = overrides_of(self, RobustDetector, self._base_attributes)
        if overrides is None or self._running_override:
            return self._configured()
        return self._configured().with_setup(overrides=overrides)

    @property
    def attack_losses(self) -> tuple[str, ...]:
        """The training losses that are summed: those that were given, or else all the model's."""
        return self._chosen_losses() or self._known_losses()

    @attack_losses.setter
    def attack_losses(self, names: Sequence[str] | None) -> None:
        self._attack_losses = names

    @property
    def device_type(self) -> str:
        return self._device_type

    @property
    def pixels(self) -> Pixels:
        """The converter between this estimator's images and the detector's."""
        return Pixels(
            self.channels_first,
            *self._range,
            self.device,
            self._loaded.dtype,
            self._loaded.adapter.channels,
        )

    @property
    def device(self) -> torch.device:
        return self._loaded.device

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self._input_shape

    @property
    def native_label_is_pytorch_format(self) -> bool:
        return True

    @property
    def classes(self) -> list[str | None] | None:
        """The name of each label, if the model or the caller provides names."""
        return self._loaded.classes

    @property
    def labels(self) -> range:
        return self._loaded.labels

    def predict(
        self, x: Images, batch_size: int | None = None, **kwargs: object
    ) -> list[dict[str, np.ndarray]]:
        """Return each image's `boxes` (xyxy), `labels` and `scores`, from the model as it is deployed.

        A model that has them also gives `masks` as (N, H, W) and `keypoints` as (N, K, 3).
        """
        warn_of_ignored(kwargs, "predict")
        with torch.no_grad():
            images = self.pixels.read(x)
            if call := self._running_override:
                # Copies, since the override may change the arrays that it gets in place.
                return [copy.deepcopy(detections.as_dict()) for detections in call.detect(images)]
            detector = self._configured()
            if batch_size is not None and 0 < batch_size < detector.batching.size:
                detector = replace(detector, batching=Batching(batch_size))
            if self._is_internal:
                results = detector.detect(images, draw="attack")
            else:
                results = detector.with_setup(predicts_like_art=True).detect(images, draw="score")
        predictions = [detections.as_dict() for detections in results]
        if "segm" in (detector.adapter.iou_types or ()) and not self._is_internal:
            for prediction, image in zip(predictions, images, strict=True):
                if not len(prediction["labels"]):
                    prediction.setdefault("masks", np.zeros((0, *image.shape[1:]), np.uint8))
        return predictions

    def loss_gradient(self, x: Images, y: Targets, **kwargs: object) -> Images:
        """Return the gradient of `compute_loss` at `x`, in the type, layout and units of `x`."""
        warn_of_ignored(kwargs, "loss_gradient")
        with torch.inference_mode(False), torch.no_grad():
            gradients = self._configured().gradients(*self.read(x, y))
            return self.pixels.write_gradients(gradients, x)

    def compute_loss(self, x: Images, y: Targets, **kwargs: object) -> Tensor | np.floating:
        """Return the objective summed over the images: a differentiable tensor if `x` is one, else a scalar."""
        warn_of_ignored(kwargs, "compute_loss")
        return _summed(list(map(self._configured().total, self._losses(x, y))), x)

    def compute_losses(
        self, x: Images, y: Targets, **kwargs: object
    ) -> dict[str, Tensor | np.floating]:
        """Return each term of `compute_loss` by its name, summed over the images."""
        warn_of_ignored(kwargs, "compute_losses")
        losses = self._losses(x, y)
        detector = self._configured()
        names = list(losses[0])
        if detector.objective == "training" and detector.attack_losses:
            check_loss_names(detector.attack_losses, names)
            names = list(detector.attack_losses)
        return {name: _summed([terms[name] for terms in losses], x) for name in names}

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

    def set_params(self, **kwargs: Any) -> None:
        """Change any of `estimator_params`. If this raises, none of them changes."""
        before = dict(vars(self))
        before["preprocessing_operations"] = list(self.preprocessing_operations)
        if "preprocessing_defences" in kwargs:
            defenses = _read_defenses(kwargs["preprocessing_defences"])
            kwargs["preprocessing_defences"] = defenses or None
        if kwargs.get("clip_values", ()) is None:
            kwargs["clip_values"] = 0, 1
        try:
            if kwargs.get("device_type", self.device_type) != self.device_type:
                raise ValueError(
                    "a RobustDetector keeps its device; make a new one for another device"
                )
            super().set_params(**kwargs)
        except Exception:
            self.__dict__.update(before)
            raise

    def set_batchnorm(self, train: bool) -> None:
        """Set the mode of the model's batch norms. Predictions and gradients always use eval mode."""
        self._set_mode(nn.modules.batchnorm._BatchNorm, train)

    def set_dropout(self, train: bool) -> None:
        """Set the mode of the model's dropout. In a model in eval mode, it then stays on."""
        self._set_mode(DROPOUT, train)

    def set_multihead_attention(self, train: bool) -> None:
        """Set the mode of the model's attention. Predictions and gradients always use eval mode."""
        self._set_mode(nn.MultiheadAttention, train)

    def get_activations(
        self, x: Images, layer: int | str, batch_size: int, framework: bool = False
    ) -> np.ndarray:
        raise NotImplementedError("like ART's own detectors, RobustDetector has no activations")

    def read(self, x: Images, y: Targets) -> tuple[list[Tensor], list[Instances]]:
        """Validate ART's arguments, and return copies in the form that the `Detector` takes."""
        images = self.pixels.read(x)
        targets = self._targets(y, len(images))
        for index, (image, target) in enumerate(zip(images, targets, strict=True)):
            if "segm" in target.iou_types and target.shapes[0].rle.size != image.shape[1:]:
                raise ValueError(f"image {index}: its masks must have its height and width")
        return images, targets

    def __repr__(self) -> str:
        return f"Robust{self._loaded!r}"

    @property
    def _running_override(self) -> SuperCall | None:
        """The call of one of this estimator's overrides that is under way, if there is one."""
        call = current_call.get()
        return call if call and call.estimator is self else None

    @property
    def _range(self) -> tuple[float, float]:
        return float(self.clip_values[0]), float(self.clip_values[1])

    def _targets(self, y: Targets, count: int) -> list[Instances]:
        targets = read_targets(
            y, count, self.labels, self.device, self._loaded.dtype, self._loaded.may_have_shapes
        )
        is_inside_override = current_call.get() is not None
        if self.objective == "training" and not is_inside_override:
            return targets  # the training loss accepts boxes that are labelled as background
        first_object_label = self.labels.start
        return [target[target.labels >= first_object_label] for target in targets]

    def _set_mode(self, kind: type[nn.Module], train: bool) -> None:
        for module in self.model.modules():
            if isinstance(module, kind):
                module.train(train)

    def _known_losses(self) -> tuple[str, ...]:
        """Name the model's training losses. Where its family does not know them, try an image."""
        self._loss_names = self._loss_names or self._loaded.adapter.loss_names
        if self._loss_names is None and "losses" in self._loaded.capabilities:
            self._loss_names = self._loss_names_on_grey_image()
        return self._loss_names or ()

    @torch.no_grad()
    def _loss_names_on_grey_image(self) -> tuple[str, ...]:
        detector = self._loaded.with_setup(tuned=False)
        shape = self.input_shape
        if not self.channels_first:
            shape = (shape[-1], *shape[:-1])
        # A side of -1 may have any length.
        sides = zip(shape, (3, 128, 128), strict=True)
        channels, height, width = (side if side > 0 else usual for side, usual in sides)
        image = torch.full((channels, height, width), 0.5, device=self.device, dtype=detector.dtype)
        label = min(1, self.labels[-1])  # 0 may be the background, unless it is the only label
        target = {"boxes": [[0, 0, width / 2, height / 2]], "labels": [label]}
        (losses,) = detector.losses([image], detector.targets([target]))
        return tuple(losses.keys())

    def _chosen_losses(self) -> tuple[str, ...] | None:
        """Return the losses that the user chose, or None. Setting the default value again counts as None."""
        names = self._attack_losses
        if names is self._loss_names:  # the very tuple that `attack_losses` gives by default
            return None
        if names == () and not self._known_losses():  # the default of a model without losses
            return None
        return _read_loss_names(names)

    def _losses(self, x: Images, y: Targets) -> list[dict[str, Tensor]]:
        if not (losses := self._configured().losses(*self.read(x, y))):
            raise ValueError("x holds no images")
        return losses

    def _configured(self, applies: str = "apply_predict") -> Detector:
        """Return the loaded detector under ART's parameters, which the user may set at any time.

        The base class's methods run this one, so that an override does not call itself.
        """
        if call := self._running_override:
            return call.detector
        loaded = self._loaded
        defenses = _read_defenses(self.preprocessing_defences)
        detector = loaded.behind(defenses, self.channels_first, self._range, applies)
        about = dict(detector.setup.about)
        if self.objective is not loaded.objective:
            about["objective"] = self.objective
            detector = detector.with_objective(self.objective)
        if self.preprocessing:
            about["preprocessing"] = describe(self.preprocessing)
            detector = detector.with_setup(preprocessing=self._standardisation_or_stage(applies))
        tuned = check_value(self.tuned, bool, "tuned")
        detector = detector.with_setup(tuned=tuned, draws=self.draws, about=about)
        if self.precision != loaded.setup.precision:
            detector = with_precision(detector, self.precision)
        return replace(detector, attack_losses=self._chosen_losses(), seed=self.seed)

    def _standardisation_or_stage(self, applies: str) -> Stage | Transform | None:
        step = self.preprocessing
        if not getattr(step, applies, False):
            return None
        if isinstance(step, _STANDARDISATIONS):
            mean = np.ravel(step.mean).tolist()
            std = np.ravel(step.std).tolist()
            return partial(normalize, mean=mean, std=std)
        return step and Stage(step, self.channels_first, self._range)

    def _check_params(self) -> None:
        super()._check_params()
        if self.model is not self._loaded.adapter.model:
            raise ValueError("a RobustDetector keeps its model; make a new one for another model")
        if self.postprocessing_defences:
            raise ValueError(
                "ART's postprocessing defences are for classifiers; drop postprocessing_defences"
            )
        if np.ndim(self.clip_values) != 1:
            raise ValueError("clip_values must be two numbers, such as (0, 1) or (0, 255)")
        _ = self.detector  # which checks the rest


def note_weights(estimator: RobustDetector, path: Path) -> None:
    """Record the path of the trained weights, so that reports do not name the initial ones."""
    about = {**estimator._loaded.setup.about, "weights": str(path)}
    estimator._loaded = estimator._loaded.with_setup(about=about)


def warn_of_ignored(keywords: Mapping[str, object], call: str) -> None:
    for name in sorted(keywords.keys() - _ART_KEYWORDS):
        warn_ignored(name, f"{call} has no such option")


def _read_loss_names(names: Sequence[str] | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    if not len(names):
        raise ValueError("attack_losses is empty; name at least one loss, or pass None for all")
    return (names,) if isinstance(names, str) else tuple(names)


def _read_defenses(defenses: object) -> list[Preprocessor]:
    listed = defenses if isinstance(defenses, list | tuple) else [defenses]
    return [read_defense(defense) for defense in listed if defense is not None]


def _summed(values: list[Tensor], x: Images) -> Tensor | np.floating:
    total = torch.stack(values).sum()
    is_indexable = hasattr(x, "__getitem__")  # a single path or PIL image is not
    if is_indexable and isinstance(x[0], Tensor):
        return total
    return total.detach().cpu().numpy().flat[0]  # a NumPy scalar


def as_detector(given: object) -> Detector:
    """Return the `Detector` of what a user passed as a model."""
    detector = given.detector if isinstance(given, RobustDetector) else given
    if not isinstance(detector, Detector):
        raise ValueError("this takes a RobustDetector; wrap your model as RobustDetector(model)")
    return detector
