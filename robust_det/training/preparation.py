"""Checks and settles everything before a model's first update."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec
import torch
from torch import Tensor, nn

from robust_det.core.fingerprint import tensor_digest
from robust_det.core.messages import counted
from robust_det.core.settings import Recipe
from robust_det.data.dataset import Dataset
from robust_det.data.labels import ClassMatch, coco_names, match_classes
from robust_det.detectors.detector import Detector
from robust_det.detectors.family import Family, Names
from robust_det.detectors.fit import batch_norms
from robust_det.detectors.heads import Relabelling
from robust_det.detectors.loading import with_precision
from robust_det.detectors.trained import STOCK_EPS, WeightsInfo, norms_without_eps, replace_head
from robust_det.evaluation.provenance import data_settings, deployment, identify, model_settings
from robust_det.runs.identity import without
from robust_det.runs.schema import Identity
from robust_det.runs.truth import Truth
from robust_det.training.schedule import budget_at, default_rate, stored_settings
from robust_det.training.validation import Validation

_IDLE_HEADS = {"roi_heads.mask_head": "mask", "roi_heads.keypoint_head": "keypoint"}
LabelMap = Mapping[str, str | None]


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
        each = (self.dataset.objects(row, self.classes).labels for row in range(len(self.dataset)))
        return sorted({label for labels in each for label in labels.tolist()})

    def identity(self) -> Identity:
        """Hash the code and objective, but not the model's attributes, which running changes."""
        aimed = self.detector.with_objective(self.recipe.objective)
        whole = identify(deployment(aimed) | {"objective": aimed.objective})
        return msgspec.structs.replace(whole, values=without(whole, ["adapter"]).values)


def prepare(
    detector: Detector,
    dataset: Dataset,
    val: Dataset | None,
    label_map: LabelMap | None,
    recipe: Recipe,
    stored: Mapping[str, object],
) -> Setup:
    """Check and settle everything, which may replace the model's head.

    `stored` has the settings of the run that is resumed, if there is one.
    """
    model = detector.adapter.model
    _check_model(detector, recipe)
    for each in filter(None, (dataset, val)):
        if not each.labelled or all(sample.crowd.all() for sample in each.samples):
            raise ValueError(f"{each.source} has no labelled objects, which training needs")
    notes = [dataset.summary(), *fit_classes(detector, dataset, label_map)]
    detector.with_objective(recipe.objective)  # which checks it
    rescaled = _restore_stock_eps(model)

    highest = getattr(detector.adapter, "highest_learning_rate", Family.highest_learning_rate)
    rate = recipe.learning_rate or default_rate(sum(map(Tensor.numel, model.parameters())), highest)
    detector = detector.with_setup(examples=[dataset.image(0).to(detector.device, detector.dtype)])
    # Training runs the model's own layers, so those are timed.
    precision = with_precision(detector.with_setup(tuned=False), recipe.precision).setup.precision
    recipe = replace(recipe, learning_rate=rate, precision=precision)  # type: ignore[arg-type]
    detector = replace(detector, objective="training").with_setup(precision=precision, pinned=False)

    _check_outputs(detector)
    if not any(detector.adapter.in_backbone(name) for name, _ in model.named_parameters()):
        recipe.warn_if_given(
            ["backbone_factor"], "no weight of this model is named as a backbone's"
        )

    classes = match_classes(dataset, detector.classes, detector.labels, label_map)
    settings = {
        **msgspec.to_builtins(model_settings(detector, None)),
        "weights_sha256": state_digest(model.state_dict()),
        "resize": WeightsInfo.of(detector.adapter).resize,
        **_data_settings(dataset, classes),
        **stored_settings(recipe, validates=val is not None),
    }
    warnings = [*classes.notes, *_idle_heads(model)]
    validation = None
    if val is not None:
        val_classes = match_classes(val, detector.classes, detector.labels, label_map)
        if not any(len(val.objects(row, val_classes)) for row in range(len(val))):
            raise ValueError(f"{val.source} has no objects of the model's classes; check --val")
        # A run that began without this setting chooses its epoch by pgd.
        is_new = "val_attack" in stored or not stored
        if is_new and "candidates" in detector.capabilities:
            settings["val_attack"] = "ap-descent"
        validation = Validation(val, val_classes, budget_at(recipe), "val_attack" in settings)
        settings |= {f"val_{name}": each for name, each in _data_settings(val, val_classes).items()}
        notes.append(f"Validation on {val.summary()}")
        warnings += [f"In validation: {note}" for note in val_classes.notes]
        warnings += _overlap(dataset, val)
    return Setup(
        detector, dataset, classes, validation, recipe, settings, notes, warnings, rescaled
    )


def state_digest(state: Mapping[str, Tensor]) -> str:
    digests = [tensor_digest(state[name]) for name in sorted(state)]
    return hashlib.sha256("".join(digests).encode()).hexdigest()


def _check_model(detector: Detector, recipe: Recipe) -> None:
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


def _check_outputs(detector: Detector) -> None:
    if "candidates" in detector.capabilities and not isinstance(detector.adapter, Family):
        with torch.no_grad():
            (found,) = detector.candidates(list(detector.setup.examples))
        if (count := found.logits.shape[1]) < detector.labels.stop:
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


def _idle_heads(model: nn.Module) -> list[str]:
    return [
        f"Only boxes are trained, so the {_IDLE_HEADS[name]} head will no longer fit the backbone."
        for name, _ in model.named_modules()
        if name in _IDLE_HEADS
    ]


def _overlap(dataset: Dataset, val: Dataset) -> list[str]:
    if shared := len(set(dataset.digests()) & set(val.digests())):
        seen = counted(shared, "images")
        return [f"The validation data shares {seen} with the training data, so its AP is too high."]
    return []


def fit_classes(detector: Detector, dataset: Dataset, label_map: LabelMap | None) -> list[str]:
    """Name the model's labels, or replace its head if it lacks a class. Return notes for the user."""
    adapter = detector.adapter
    by_number = any(isinstance(new, int) for new in (label_map or {}).values())
    if not dataset.named or by_number:  # both refer to the model's labels as they are
        return []
    wanted, with_boxes = _wanted(dataset, label_map or {})
    count, names = adapter.labels.stop, adapter.classes
    skips_zero = adapter.first_label > 0 or getattr(adapter, "may_skip_zero", False)
    if names is None:
        is_trained = detector.setup.about.get("weights", "given") is not None
        if count == len(wanted) + 1 or (count == len(wanted) and not adapter.first_label):
            adapter.classes = [None] * (count - len(wanted)) + [*wanted]
            return [f"The model's labels are now the data's classes: {_numbered(adapter.classes)}"]
        names = coco_names() if is_trained and count == len(coco_names()) else [None] * count

    sources = _labels_of(wanted, names, adapter.labels)
    kept = [name for name, source in zip(wanted, sources, strict=True) if source is not None]
    if with_boxes.issubset(kept):
        notes = []
        if adapter.classes is None:
            notes.append("The weights name no classes, so COCO's names are used.")
        adapter.classes = list(names)
        return notes
    trained = [label for label in adapter.labels if names[label]] or adapter.labels
    change = Relabelling(
        [None] * skips_zero + [*wanted], [0] * skips_zero + sources, count, trained
    )
    replace_head(adapter, change)
    learnt = f" It keeps what it knew of {', '.join(kept)}." if kept else ""
    return [f"The model has a new head, for {_numbered(change.names)}.{learnt}"]


def _wanted(dataset: Dataset, label_map: LabelMap) -> tuple[list[str], set[str]]:
    """Return the data's classes after renaming, in order, and the set of those that have boxes."""
    own = dataset.training_classes()
    possible = list(dict.fromkeys([*own, *filter(None, label_map.values())]))
    labels = match_classes(dataset, possible, range(len(possible)), label_map).labels
    renamed = {
        index: possible[label]
        for index, label in enumerate(labels)
        if label is not None and dataset.classes[index] in own
    }
    used = {index for sample in dataset.samples for index in sample.categories.tolist()}
    return list(dict.fromkeys(renamed.values())), {renamed[each] for each in used & renamed.keys()}


def _labels_of(classes: list[str], names: Names, labels: range) -> list[int | None]:
    """Return the model's label for each class, matched as `evaluate` would."""
    return match_classes(Dataset("", [], classes, {}), names, labels).labels


def _numbered(names: Sequence[str | None], most: int = 20) -> str:
    pairs = [f"{label} = {name}" for label, name in enumerate(names) if name]
    rest = f" and {len(pairs) - most} more" if len(pairs) > most else ""
    return ", ".join(pairs[:most]) + rest
