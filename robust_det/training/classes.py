"""Gives a model the classes of the data that it is about to learn."""

from collections.abc import Mapping, Sequence

from robust_det.data.dataset import Dataset
from robust_det.data.labels import coco_names, match_classes
from robust_det.detectors.detector import Detector
from robust_det.detectors.family import Names
from robust_det.detectors.heads import Relabelling
from robust_det.detectors.trained import replace_head

LabelMap = Mapping[str, str | None]


def fit_classes(detector: Detector, dataset: Dataset, label_map: LabelMap | None) -> list[str]:
    """Name the labels or, where a class is lacking, replace the head. Returns what to tell."""
    adapter = detector.adapter
    by_number = any(isinstance(new, int) for new in (label_map or {}).values())
    if not dataset.named or by_number:  # both speak of the model's labels as they are
        return []
    wanted, with_boxes = _wanted(dataset, label_map or {})
    count, names = adapter.labels.stop, adapter.classes
    skips_zero = adapter.first_label > 0 or getattr(adapter, "may_skip_zero", False)
    if names is None:
        is_trained = detector.about.get("weights", "given") is not None
        if count == len(wanted) + 1 or (count == len(wanted) and not adapter.first_label):
            adapter.classes = [None] * (count - len(wanted)) + [*wanted]
            return [f"The model's labels are now the data's classes: {_numbered(adapter.classes)}"]
        names = coco_names() if is_trained and count == len(coco_names()) else [None] * count

    sources = _labels_of(wanted, names, adapter.labels)
    kept = [name for name, source in zip(wanted, sources, strict=True) if source is not None]
    if with_boxes.issubset(kept):
        guess = ["The weights name no classes, so COCO's names are used."]
        notes, adapter.classes = guess * (adapter.classes is None), list(names)
        return notes
    trained = [label for label in adapter.labels if names[label]] or adapter.labels
    change = Relabelling(
        [None] * skips_zero + [*wanted], [0] * skips_zero + sources, count, trained
    )
    replace_head(adapter, change)
    learnt = f" It keeps what it knew of {', '.join(kept)}." * bool(kept)
    return [f"The model has a new head, for {_numbered(change.names)}.{learnt}"]


def _wanted(dataset: Dataset, label_map: LabelMap) -> tuple[list[str], set[str]]:
    """The data's classes once they are renamed, in order, and those of them that have boxes."""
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
    """The model's label for each class, matched as `evaluate` would."""
    return match_classes(Dataset("", [], classes, {}), names, labels).labels


def _numbered(names: Sequence[str | None], most: int = 20) -> str:
    pairs = [f"{label} = {name}" for label, name in enumerate(names) if name]
    return ", ".join(pairs[:most]) + f" and {len(pairs) - most} more" * (len(pairs) > most)
