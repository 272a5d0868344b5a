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
from robust_det.defenses.stage import Stage
from robust_det.detectors.black_box import FunctionAdapter
from robust_det.detectors.detector import Detector
from robust_det.detectors.devices import Batching
from robust_det.detectors.fit import default_optimizer, train_epoch
from robust_det.detectors.loading import load_detector, with_precision
from robust_det.detectors.transform import normalize
from robust_det.detectors.wrappers.preprocessing import Transform
from robust_det.detectors.wrappers.user_code import DROPOUT
from robust_det.estimator.overrides import Call, current_call, overrides_of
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
        self._bare = load_detector(replace(chosen, precision="fp32"))
        adapter, device = self._bare.adapter, self._bare.device
        self._fixed: Detector | None = None
        channels = 3 if 3 in adapter.channels else max(adapter.channels)
        self._input_shape = input_shape or (
            (channels, -1, -1) if channels_first else (-1, -1, channels)
        )
        self._device_type = device_type or ("gpu" if device.type == "cuda" else "cpu")
        self._loss_names: tuple[str, ...] | None = None
        self._own: frozenset[str] = frozenset()
        self._epochs_trained = 0
        self.objective, self.attack_losses, self.optimizer = objective, attack_losses, optimizer
        self.seed, self.precision, self.draws = chosen.seed, chosen.precision, chosen.draws
        self.tuned = tuned
        super().__init__(
            model=adapter.model,
            clip_values=(0, 1) if clip_values is None else clip_values,
            channels_first=channels_first,
            preprocessing=preprocessing,
            preprocessing_defences=_read_defenses(preprocessing_defences) or None,
            postprocessing_defences=postprocessing_defences,
        )
        self._own = frozenset(vars(self).keys() - given_before)
        self._check_params()

    @classmethod
    def from_function(
        cls, predict: Callable[[Tensor], object], classes: Sequence[str | None], **options: Any
    ) -> "RobustDetector":
        """Make a black-box detector from a function, such as a call to a service.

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
        estimator._fixed = detector
        estimator.objective, estimator.attack_losses = detector.objective, detector.attack_losses
        return estimator

    @property
    def detector(self) -> Detector:
        """The `Detector` with the current settings, for work on tensors."""
        if call := self._own_call:
            return call.detector
        fixed = self._fixed
        overrides = fixed.overrides if fixed else overrides_of(self, RobustDetector, self._own)
        return replace(self._plain_detector, overrides=overrides)

    @property
    def _plain_detector(self) -> Detector:
        """The detector that the base class's methods run, so that an override does not call itself."""
        if call := self._own_call:
            return call.detector
        if (fixed := self._fixed) is None:
            return self._configured("apply_predict").with_objective(self.objective)
        if self.objective is fixed.objective and self._attack_losses is fixed.attack_losses:
            return fixed
        aimed = fixed.with_objective(self.objective)  # an attack has called `set_params`
        return replace(aimed, attack_losses=self._chosen_losses())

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
            self._bare.dtype,
            self._bare.adapter.channels,
        )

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
        """The name of each label, if the model or the caller provides names."""
        return self._bare.classes

    @property
    def labels(self) -> range:
        return self._bare.labels

    def predict(
        self, x: Images, batch_size: int | None = None, **kwargs: object
    ) -> list[dict[str, np.ndarray]]:
        """Return each image's `boxes` (xyxy), `labels` and `scores`, from the model as it is deployed."""
        warn_of_ignored(kwargs, "predict")
        detector, call = self._plain_detector, self._own_call
        if batch_size is not None and 0 < batch_size < detector.batching.size:
            detector = replace(detector, batching=Batching(batch_size))
        if call:
            draw = call.draw
        elif self._fixed:
            draw = "attack"
        else:  # match the output of ART's own estimator
            draw, detector = "score", replace(detector, restores_boxes=False, with_masks=True)
        with torch.no_grad():
            images = self.pixels.read(x)
            found = detector.detect(images, draw)
        if call:
            # Copies, since the override may change the arrays that it gets in place.
            call.predicted.extend(zip(images, copy.deepcopy(found), strict=True))
        return [each.as_dict() for each in found]

    def loss_gradient(self, x: Images, y: Targets, **kwargs: object) -> Images:
        """Return the gradient of `compute_loss` at `x`, in the type, layout and units of `x`."""
        warn_of_ignored(kwargs, "loss_gradient")
        with torch.inference_mode(False), torch.no_grad():
            gradients = self._plain_detector.gradients(*self.read(x, y))
            return self.pixels.write_gradients(gradients, x)

    def compute_loss(self, x: Images, y: Targets, **kwargs: object) -> Tensor | np.floating:
        """Return the objective summed over the images: a differentiable tensor if `x` is one, else a scalar."""
        warn_of_ignored(kwargs, "compute_loss")
        return _summed(list(map(self._plain_detector.total, self._losses(x, y))), x)

    def compute_losses(
        self, x: Images, y: Targets, **kwargs: object
    ) -> dict[str, Tensor | np.floating]:
        """Return each term of `compute_loss` by its name, summed over the images."""
        warn_of_ignored(kwargs, "compute_losses")
        losses, detector = self._losses(x, y), self._plain_detector
        detector.total(losses[0])  # which checks the names
        names = (detector.objective == "training" and detector.attack_losses) or losses[0]
        return {name: _summed([each[name] for each in losses], x) for name in names}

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
        return images, self._targets(y, len(images))

    def __repr__(self) -> str:
        return f"Robust{self._bare!r}"

    @property
    def _own_call(self) -> Call | None:
        """The call of one of this estimator's overrides that is under way, if there is one."""
        call = current_call.get()
        return call if call and call.estimator is self else None

    @property
    def _range(self) -> tuple[float, float]:
        return float(self.clip_values[0]), float(self.clip_values[1])

    def _targets(self, y: Targets, count: int) -> list[Instances]:
        targets = read_targets(y, count, self.labels, self.device, self._bare.dtype)
        if self.objective == "training" and not current_call.get():
            return targets  # in which the background's label is a target like any other
        return [target[target.labels >= self.labels.start] for target in targets]

    def _set_mode(self, kind: type[nn.Module], train: bool) -> None:
        for module in self.model.modules():
            if isinstance(module, kind):
                module.train(train)

    def _known_losses(self) -> tuple[str, ...]:
        """Name the model's training losses. Where its family does not know them, try an image."""
        detector = self._bare
        self._loss_names = self._loss_names or detector.adapter.loss_names
        if self._loss_names is None and "losses" in detector.capabilities:
            shape = self.input_shape if self.channels_first else np.roll(self.input_shape, 1)
            sides = [
                side if side > 0 else usual
                for side, usual in zip(shape, (3, 128, 128), strict=True)
            ]
            image = torch.full(sides, 0.5, device=self.device, dtype=detector.dtype)
            target = {
                "boxes": [[0, 0, sides[2] / 2, sides[1] / 2]],
                "labels": [min(1, self.labels[-1])],
            }
            with torch.no_grad():
                untuned = replace(detector, tuned=False)
                self._loss_names = tuple(untuned.losses([image], detector.targets([target]))[0])
        return self._loss_names or ()

    def _chosen_losses(self) -> tuple[str, ...] | None:
        """Return the losses that the user chose, or None. Setting the default value again counts as None."""
        names = self._attack_losses
        is_default = names is self._loss_names or (names == () and not self._known_losses())
        return None if is_default else _loss_names(names)

    def _losses(self, x: Images, y: Targets) -> list[dict[str, Tensor]]:
        if not (losses := self._plain_detector.losses(*self.read(x, y))):
            raise ValueError("x holds no images")
        return losses

    def _configured(self, applies: str) -> Detector:
        defenses = _read_defenses(self.preprocessing_defences)
        defended = self._bare.behind(defenses, self.channels_first, self._range, applies)
        about = {
            "objective": self.objective,
            "preprocessing": self.preprocessing and describe(self.preprocessing),
        }
        configured = replace(
            defended,
            attack_losses=self._chosen_losses(),
            preprocessing=self._standardisation_or_stage(applies),
            seed=self.seed,
            tuned=check_value(self.tuned, bool, "tuned"),
            draws=self.draws,
            about={**defended.about, **about},
        )
        return with_precision(configured, self.precision)

    def _standardisation_or_stage(self, applies: str) -> Stage | Transform | None:
        step = self.preprocessing
        if not getattr(step, applies, False):
            return None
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
    """Record the path of the trained weights, so that reports do not name the initial ones."""
    about = {**estimator._bare.about, "weights": str(path)}
    estimator._bare = replace(estimator._bare, about=about)


def warn_of_ignored(keywords: Mapping[str, object], call: str) -> None:
    for name in sorted(keywords.keys() - _ART_KEYWORDS):
        warn_ignored(name, f"{call} has no such option")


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


def as_detector(given: object) -> Detector:
    """Return the `Detector` of what a user passed as a model."""
    detector = given.detector if isinstance(given, RobustDetector) else given
    if not isinstance(detector, Detector):
        raise ValueError("this takes a RobustDetector; wrap your model as RobustDetector(model)")
    return detector
