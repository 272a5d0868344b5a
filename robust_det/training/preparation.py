"""All that is checked and settled before a model's first update."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import msgspec
import torch
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from robust_det.core.fingerprint import tensor_digest
from robust_det.core.specs import counted
from robust_det.data.dataset import Dataset
from robust_det.data.labels import ClassMatch, match_classes
from robust_det.data.truth import truth_document
from robust_det.detectors.detector import Detector
from robust_det.detectors.devices import choose_precision
from robust_det.detectors.family import Family
from robust_det.detectors.fit import batch_norms
from robust_det.detectors.trained import Card
from robust_det.runs import provenance
from robust_det.runs.identity import deployment, identify, without
from robust_det.runs.schema import Identity
from robust_det.training.classes import LabelMap, fit_classes
from robust_det.training.recipe import Recipe, default_rate
from robust_det.training.validation import Validation

_STOCK_EPS = 1e-5
_IDLE_HEADS = {"roi_heads.mask_head": "mask", "roi_heads.keypoint_head": "keypoint"}


@dataclass(frozen=True)
class Setup:
    """The model has the data's classes, and the recipe has its precision and learning rate."""

    detector: Detector
    dataset: Dataset
    classes: ClassMatch
    validation: Validation | None
    recipe: Recipe
    settings: dict[str, object]  # what a resumed run must repeat
    notes: list[str]
    warnings: list[str]

    def identity(self) -> Identity:
        """The model's attributes are left to `settings`, since running it changes some."""
        aimed = self.detector.with_objective(self.recipe.objective)
        whole = identify(deployment(aimed) | {"objective": aimed.objective})
        return Identity(whole.code, without(whole, ["adapter"]).values)


def prepare(
    detector: Detector,
    dataset: Dataset,
    val: Dataset | None,
    label_map: LabelMap | None,
    recipe: Recipe,
) -> Setup:
    """It may replace the model's head."""
    model = detector.adapter.model
    _check_model(detector, recipe)
    for each in (dataset, val):
        if each is not None and not (each.labelled and any(len(s.boxes) for s in each.samples)):
            raise ValueError(f"{each.source} has no labelled objects, which training needs")
    notes = [dataset.summary(), *fit_classes(detector, dataset, label_map)]
    detector.with_objective(recipe.objective)  # which checks it
    _restore_stock_eps(model)

    highest = getattr(detector.adapter, "highest_learning_rate", Family.highest_learning_rate)
    rate = recipe.learning_rate or default_rate(sum(map(Tensor.numel, model.parameters())), highest)
    precision = choose_precision(recipe.precision, detector.device)
    recipe = replace(recipe, learning_rate=rate, precision=precision)  # type: ignore[arg-type]
    detector = replace(detector, precision=precision, objective="training", pinned=False)

    classes = match_classes(dataset, detector.classes, detector.labels, label_map)
    settings = {
        **msgspec.to_builtins(provenance.model_settings(detector, None)),
        "weights_sha256": state_digest(model.state_dict()),
        "resize": Card.of(detector.adapter).resize,
        **_data_settings(dataset, classes),
        **recipe.settings(validates=val is not None),
    }
    warnings = [*classes.notes, *_idle_heads(model)]
    validation = None
    if val is not None:
        val_classes = match_classes(val, detector.classes, detector.labels, label_map)
        validation = Validation(val, val_classes, recipe.ball())
        settings |= {f"val_{name}": each for name, each in _data_settings(val, val_classes).items()}
        notes.append(f"Validation on {val.summary()}")
        warnings += [f"In validation: {note}" for note in val_classes.notes]
        warnings += _overlap(dataset, val)
    return Setup(detector, dataset, classes, validation, recipe, settings, notes, warnings)


def state_digest(state: Mapping[str, Tensor]) -> str:
    digests = [tensor_digest(state[name]) for name in sorted(state)]
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def _check_model(detector: Detector, recipe: Recipe) -> None:
    model = detector.adapter.model
    if "losses" not in detector.capabilities:
        raise ValueError(
            f"{detector.name} has no training loss; write losses() or candidates() in its adapter"
        )
    if not any(weight.requires_grad for weight in model.parameters()):
        raise ValueError(
            f"no weight of {detector.name} requires a gradient; call model.requires_grad_() first"
        )
    if any(weight.element_size() < 4 for weight in model.parameters()):
        raise ValueError("training needs weights in float32; call model.float() first")
    if recipe.batch_size == 1 and batch_norms(model) and not recipe.freeze_batch_norm:
        raise ValueError(
            "one image gives batch norm no statistics worth having; "
            "raise --batch-size, or add --freeze-batch-norm"
        )


@torch.no_grad()
def _restore_stock_eps(model: nn.Module) -> None:
    """torchvision runs its first COCO weights without an eps, but no checkpoint can say so."""
    for norm in model.modules():
        if isinstance(norm, FrozenBatchNorm2d) and norm.eps == 0:
            norm.weight *= ((norm.running_var + _STOCK_EPS) / norm.running_var).sqrt()
            norm.eps = _STOCK_EPS


def _data_settings(dataset: Dataset, classes: ClassMatch) -> dict[str, object]:
    return msgspec.to_builtins(provenance.data_settings(dataset, truth_document(dataset, classes)))


def _idle_heads(model: nn.Module) -> list[str]:
    return [
        f"Only boxes are trained, so the {_IDLE_HEADS[name]} head will no longer fit the backbone."
        for name, _ in model.named_modules()
        if name in _IDLE_HEADS
    ]


def _overlap(dataset: Dataset, val: Dataset) -> list[str]:
    if shared := len(set(dataset.digests()) & set(val.digests())):
        seen = counted(shared, "image")
        return [f"The validation data shares {seen} with the training data, so its AP is too high."]
    return []
