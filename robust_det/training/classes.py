"""Gives a model the classes of its training data, by naming its labels or replacing its head."""

from collections.abc import Sequence

from robust_det.core.messages import listed
from robust_det.data.dataset import Dataset
from robust_det.data.labels import LabelMap, coco_names, match_classes
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.detector import Detector
from robust_det.detectors.heads import Relabelling
from robust_det.detectors.trained import replace_head


def fit_classes(detector: Detector, dataset: Dataset, label_map: LabelMap | None) -> list[str]:
    """Name the model's labels, or replace its head if it lacks a class. Return notes for the user."""
    adapter = detector.adapter
    label_map = label_map or {}
    maps_to_numbers = any(isinstance(new_name, int) for new_name in label_map.values())
    if not dataset.named or maps_to_numbers:  # both refer to the model's labels as they are
        return []
    wanted, with_boxes = _wanted_classes(dataset, label_map)
    count = adapter.labels.stop
    names = adapter.classes
    if names is None:
        spare_labels = count - len(wanted)
        if spare_labels == 1 or (spare_labels == 0 and not adapter.first_label):
            adapter.classes = [None] * spare_labels + [*wanted]
            return [f"The model's labels are now the data's classes: {_numbered(adapter.classes)}"]
        is_trained = detector.setup.about.get("weights", "given") is not None
        names = coco_names() if is_trained and count == len(coco_names()) else [None] * count

    # Classes are matched as `evaluate` would match them.
    old_labels = match_classes(Dataset("", [], wanted, {}), names, adapter.labels).labels
    known = [name for name, label in zip(wanted, old_labels, strict=True) if label is not None]
    if with_boxes.issubset(known):
        was_nameless = adapter.classes is None
        adapter.classes = list(names)
        return ["The weights name no classes, so COCO's names are used."] if was_nameless else []
    change = _relabelling(adapter, names, wanted, old_labels)
    replace_head(adapter, change)
    kept = f" It keeps what it knew of {', '.join(known)}." if known else ""
    return [f"The model has a new head, for {_numbered(change.names)}.{kept}"]


def _wanted_classes(dataset: Dataset, label_map: LabelMap) -> tuple[list[str], set[str]]:
    """Return the data's classes after renaming, in order, and the set of those that have boxes."""
    training_classes = dataset.training_classes()
    mapped_names = [str(name) for name in label_map.values() if name]
    possible_names = list(dict.fromkeys([*training_classes, *mapped_names]))
    labels = match_classes(dataset, possible_names, range(len(possible_names)), label_map).labels
    new_names = {
        category: possible_names[label]
        for category, label in enumerate(labels)
        if label is not None and dataset.classes[category] in training_classes
    }
    used = {category for sample in dataset.samples for category in sample.categories.tolist()}
    with_boxes = {name for category, name in new_names.items() if category in used}
    return list(dict.fromkeys(new_names.values())), with_boxes


def _relabelling(
    adapter: Adapter,
    old_names: Sequence[str | None],
    new_names: Sequence[str | None],
    old_labels: Sequence[int | None],
) -> Relabelling:
    """Describe a head for the new classes, each of which starts from its old label if it has one."""
    if adapter.first_label > 0 or getattr(adapter, "may_skip_zero", False):
        new_names = [None, *new_names]
        old_labels = [0, *old_labels]
    trained_labels = [label for label in adapter.labels if old_names[label]] or adapter.labels
    return Relabelling(new_names, old_labels, adapter.labels.stop, trained_labels)


def _numbered(names: Sequence[str | None]) -> str:
    return listed((f"{label} = {name}" for label, name in enumerate(names) if name), most=20)
