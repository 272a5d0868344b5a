"""Checks and settles everything before a model's first update."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import msgspec
import torch
from torch import Tensor, nn

from robust_det.core.fingerprint import tensor_digest
from robust_det.core.messages import counted
from robust_det.core.settings import Precision, Recipe
from robust_det.data.dataset import Dataset
from robust_det.data.labels import ClassMatch, LabelMap, match_classes
from robust_det.detectors.detector import Detector
from robust_det.detectors.family import Family
from robust_det.detectors.fit import batch_norms
from robust_det.detectors.loading import with_precision
from robust_det.detectors.trained import STOCK_EPS, WeightsInfo, norms_without_eps
from robust_det.evaluation.class_order import check_class_order
from robust_det.evaluation.provenance import data_settings, deployment, model_settings
from robust_det.evaluation.replay import evenly_spaced
from robust_det.metrics.ap import average_precision
from robust_det.metrics.matching import matched
from robust_det.runs.truth import Truth
from robust_det.training.checkpoint import REPLAYED_IMAGES, Checkpoint, replayed_losses
from robust_det.training.classes import fit_classes
from robust_det.training.distillation import has_shape_head
from robust_det.training.schedule import budget_at, default_rate, stored_settings
from robust_det.training.validation import Validation

_TRIED_IMAGES = 16
_LEAST_TRAINED_AP = 0.1
_PGD_SHARE = 0.4


@dataclass(frozen=True)
class Setup:
    """A training that is ready to run: the model has the data's classes, and the recipe is settled."""

    detector: Detector
    dataset: Dataset
    classes: ClassMatch
    validation: Validation | None
    recipe: Recipe
    settings: dict[str, object]  # what a resumed run must repeat
    notes: list[str]
    warnings: list[str]
    rescaled_norms: list[str]  # the batch norms that came without an eps

    def labels_with_objects(self) -> list[int]:
        labels = set()
        for row in range(len(self.dataset)):
            labels.update(self.dataset.objects(row, self.classes).labels.tolist())
        return sorted(labels)

    def checkpoint(self, folder: Path, workers: int) -> Checkpoint:
        """Return the checkpoint of this work. Call it before any training."""
        attacker = self.detector.with_objective(self.recipe.objective)
        parts = {"model": deployment(attacker) | {"objective": attacker.objective}}
        generator = torch.Generator().manual_seed(0)
        budget = budget_at(self.recipe)
        losses = []
        for row in evenly_spaced(range(len(self.dataset)), REPLAYED_IMAGES):
            image = self.dataset.image(row)
            signs = torch.randn(image.shape, generator=generator, device="cpu").sign()
            noisy = budget.enforce(image + budget.eps * signs, image)
            objects = self.dataset.objects(row, self.classes)
            losses += replayed_losses(self.detector, [image, noisy], objects)
        settings = self.settings | {"workers": workers}
        return Checkpoint(folder, settings, parts, losses, self.detector.device)


def prepare(
    detector: Detector,
    dataset: Dataset,
    val: Dataset | None,
    label_map: LabelMap | None,
    recipe: Recipe,
) -> Setup:
    """Settle everything for a model that `check_trainable` has passed. This may replace its head."""
    model = detector.adapter.model
    was_nameless = detector.classes is None
    notes = [dataset.summary(), *fit_classes(detector, dataset, label_map)]
    detector.with_objective(recipe.objective)  # which checks it
    rescaled_norms = _restore_stock_eps(model)

    example = dataset.image(0).to(detector.device, detector.dtype)
    detector = replace(detector, objective="training").with_setup(examples=[example], pinned=False)
    recipe = _with_rate_and_precision(recipe, detector)
    detector = detector.with_setup(precision=recipe.precision)
    _check_outputs(detector)
    if not any(detector.adapter.in_backbone(name) for name, _ in model.named_parameters()):
        recipe.warn_if_given(
            ["backbone_factor"], "no weight of this model is named as a backbone's"
        )

    classes = match_classes(dataset, detector.classes, detector.labels, label_map)
    if was_nameless and dataset.named:  # a wrong order would undo what the head has learnt
        check_class_order(detector.pin(), dataset, classes)
    if recipe.method == "ap-descent" and recipe.pgd_share is None:
        recipe = replace(recipe, pgd_share=_default_pgd_share(detector.pin(), dataset, classes))
    settings = {
        **msgspec.to_builtins(model_settings(detector, None)),
        "weights_sha256": state_digest(model.state_dict()),
        "resize": WeightsInfo.of(detector.adapter).resize,
        **_data_settings(dataset, classes),
        **stored_settings(recipe, validates=val is not None),
    }
    warnings = list(classes.notes)
    if recipe.distillation:
        notes.append(
            "The features are held near the starting model's, so that its mask or keypoint head "
            "keeps working. If you need only boxes, --distillation 0 lets them move freely."
        )
    elif has_shape_head(model):
        warnings.append(
            "Only boxes are trained, so the masks or keypoints of these weights will be poor."
        )
    validation = None
    if val is not None:
        val_classes = match_classes(val, detector.classes, detector.labels, label_map)
        if not any(len(val.objects(row, val_classes)) for row in range(len(val))):
            raise ValueError(f"{val.source} has no objects of the model's classes; check --val")
        validation = Validation(val, val_classes, budget_at(recipe))
        for name, value in _data_settings(val, val_classes).items():
            settings[f"val_{name}"] = value
        notes.append(f"Validation on {val.summary()}")
        warnings += [f"In validation: {note}" for note in val_classes.notes]
        warnings += _overlap(dataset, val)
    return Setup(
        detector, dataset, classes, validation, recipe, settings, notes, warnings, rescaled_norms
    )


def _with_rate_and_precision(recipe: Recipe, detector: Detector) -> Recipe:
    """Choose the learning rate and the precision, where they were left open."""
    rate = recipe.learning_rate or default_rate(recipe, detector.adapter)
    # Training runs the model's own layers, so those are timed.
    precision = with_precision(detector.with_setup(tuned=False), recipe.precision).setup.precision
    return replace(recipe, learning_rate=rate, precision=cast(Precision, precision))


def _default_pgd_share(detector: Detector, dataset: Dataset, classes: ClassMatch) -> float:
    """Start with pgd if the model finds few objects, since AP then tells it little about the rest."""
    rows = [row for row in range(len(dataset)) if len(dataset.objects(row, classes))]
    matches = []
    for row in evenly_spaced(rows, _TRIED_IMAGES):
        image = dataset.image(row).to(detector.device, detector.dtype)
        (detections,) = detector.detect([image], "score")
        matches.append(matched(detections.numpy(), dataset.objects(row, classes)))
    return _PGD_SHARE if average_precision(matches) < _LEAST_TRAINED_AP else 0.0


def state_digest(state: Mapping[str, Tensor]) -> str:
    digests = [tensor_digest(state[name]) for name in sorted(state)]
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def check_trainable(detector: Detector, recipe: Recipe, datasets: Iterable[Dataset]) -> None:
    """Refuse a model, a recipe or data with which no training is possible."""
    model = detector.adapter.model
    if detector.setup.tiling:
        raise ValueError(
            "train takes whole images; drop --tile, and cut large images up beforehand"
        )
    if "losses" not in detector.capabilities:
        raise ValueError(
            f"{detector.name} has no training loss; write losses() or candidates() in its adapter"
        )
    if recipe.method == "ap-descent":
        detector.require("candidates", "--method ap-descent")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise ValueError(
            f"no weight of {detector.name} requires a gradient; call model.requires_grad_() first"
        )
    if any(weight.element_size() < 4 for weight in model.parameters()):
        raise ValueError("training needs weights in float32; call model.float() first")
    if recipe.batch_size == 1 and batch_norms(model) and not recipe.freeze_batch_norm:
        raise ValueError(
            "one image is too few for batch norm's statistics; "
            "raise --batch-size, or add --freeze-batch-norm"
        )
    for dataset in datasets:
        if not dataset.labelled or all(sample.crowd.all() for sample in dataset.samples):
            raise ValueError(f"{dataset.source} has no labelled objects, which training needs")


def _check_outputs(detector: Detector) -> None:
    if "candidates" in detector.capabilities and not isinstance(detector.adapter, Family):
        with torch.no_grad():
            (candidates,) = detector.candidates(list(detector.setup.examples))
        count = candidates.logits.shape[1]
        if count < detector.labels.stop:
            raise ValueError(
                f"{detector.name} names {detector.labels.stop} classes, but its candidates have "
                f"{count} logits; give the model an output for each class"
            )


@torch.no_grad()
def _restore_stock_eps(model: nn.Module) -> list[str]:
    """Give frozen batch norms without an eps the stock one, and return their names."""
    norms = norms_without_eps(model)
    for norm in norms.values():
        norm.weight *= ((norm.running_var + STOCK_EPS) / norm.running_var).sqrt()
        norm.eps = STOCK_EPS
    return list(norms)


def _data_settings(dataset: Dataset, classes: ClassMatch) -> dict[str, object]:
    return msgspec.to_builtins(data_settings(dataset, Truth.of(dataset, classes)))


def _overlap(dataset: Dataset, val: Dataset) -> list[str]:
    shared = set(dataset.digests()) & set(val.digests())
    if not shared:
        return []
    images = counted(len(shared), "images")
    return [f"The validation data shares {images} with the training data, so its AP is too high."]


def is_same_data(dataset: Dataset, val: Dataset) -> bool:
    """Check whether two data sets have the same images, apart from a limit on either."""
    training_images = set(dataset.digests())
    val_images = set(val.digests())
    is_part = val_images <= training_images or training_images <= val_images
    return val_images == training_images or (is_part and val.source == dataset.source)
