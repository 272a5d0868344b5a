"""Matches a data set's classes to a model's labels, by name."""

import difflib
import os
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from robust_det.core.messages import counted, listed
from robust_det.core.registry import did_you_mean
from robust_det.data.annotations import Annotations, Sample, is_symbol, without_respellings
from robust_det.data.text import fold, identity, read_json, read_lines, read_yaml

LabelMap = Mapping[str, str | int | None] | Mapping[int, str | int | None]
Names = Sequence[str | None]

_COCO_OUTPUTS = 91
_NEARLY_ALIKE = 0.8  # difflib's ratio
_NO_CLASS = ("", "background", "n/a")
_SPELLINGS = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "hairdryer": "hairdrier",
    "doughnut": "donut",
}


@dataclass(frozen=True)
class ClassMatch:
    """The mapping from a data set's classes to a model's labels.

    Args:
        labels: the model's label for each class of the data, or None.
        names: the model's name for each label.
        notes: all that the user should be told, in full.
        left_out: for each class that is not scored, its number of boxes.
        assumed: one short sentence, where the numbering was not known from names.
        unmatched: those of `left_out` that no label map left out on purpose.

    Examples:
        >>> match_classes(load_dataset(), [None, "cup"], range(1, 2)).left_out["spoon"]
        1
    """

    labels: list[int | None]
    names: list[str | None]
    notes: list[str]
    left_out: dict[str, int] = field(default_factory=dict)
    assumed: str | None = None
    unmatched: tuple[str, ...] = ()

    def relabel(self, sample: Sample) -> Sample:
        """Return the sample with the model's labels as its categories, and without unmatched objects."""
        table = np.array([-1 if label is None else label for label in self.labels], np.int64)
        mapped = replace(sample, categories=table[sample.categories])
        if sample.verified is not None:
            # Where several classes share a label, it is verified only if all of them are.
            unverified = np.delete(table, sample.verified)
            mapped.verified = np.setdiff1d(table[table >= 0], unverified).tolist()
        return mapped.with_rows(mapped.categories >= 0)


def match_classes(
    dataset: Annotations, names: Names | None, labels: range, label_map: LabelMap | None = None
) -> ClassMatch:
    """Pair the data's classes with a model's.

    Args:
        names: the model's name for each label, where it has any.
        labels: the labels that the model can give.
        label_map: from the data's classes to the model's names or labels; None drops a class.

    Examples:
        >>> match = match_classes(load_dataset(), coco_names(), range(91), {"cup": "bowl"})
    """
    guesses: dict[str, str] = {}  # what was assumed, and the detail
    if not dataset.named:
        guesses["The data's labels are taken to be the model's own"] = " (see data_classes)."
        names = names or _numbered(labels)
    elif names is None:
        names = _assumed_names(dataset, labels, guesses)
    labels_by_key: dict[str, list[int]] = {}
    for label in labels:
        if (key := class_key(names[label])) not in _NO_CLASS:
            labels_by_key.setdefault(key, []).append(label)

    box_counts = Counter[int]()
    for sample in dataset.samples:
        box_counts.update(sample.categories[: len(sample.categories) - sample.copies].tolist())
    wanted = _wanted(dataset, names, labels_by_key, label_map or {})
    matched: list[int | None] = []
    left_out = Counter[str]()
    unmatched = []
    for index, name in enumerate(dataset.classes):
        fitting = _fitting_labels(wanted[index], names, labels_by_key)
        if len(fitting) > 1:
            fitting = _among_namesakes(dataset, index, fitting, box_counts[index], guesses)
        matched.append(fitting[0] if fitting else None)
        if box_counts[index] and not fitting:
            left_out[name] += box_counts[index]
            if wanted[index] is not None:
                unmatched.append(name)

    _refuse_near_misses(unmatched, [names[label] for label in labels if label not in matched])
    not_renamed = [index for index in box_counts if wanted[index] == dataset.classes[index]]
    _refuse_merged_symbols({dataset.classes[index]: matched[index] for index in not_renamed}, names)
    if left_out and left_out.total() == box_counts.total():
        raise ValueError(
            f"none of the data's classes ({listed(left_out)}) is one of the model's "
            f"({listed(names)}). "
            f"Pair them with --label-map '{next(iter(left_out))}=MODEL_CLASS,...'"
        )
    notes = [guess + detail for guess, detail in guesses.items()]
    if left_out:
        notes.append(_left_out_note(left_out))
    assumed = " ".join(f"{guess}." for guess in guesses) if dataset.labelled else ""
    return ClassMatch(
        matched, list(names), notes, dict(left_out), assumed or None, tuple(unmatched)
    )


def _fitting_labels(
    wanted: str | int | None, names: Names, labels_by_key: dict[str, list[int]]
) -> list[int]:
    """Return the model's labels for a name or a label. The exact spelling comes before any other."""
    if isinstance(wanted, int):
        return [wanted]
    labels = labels_by_key.get(class_key(wanted), [])
    return [label for label in labels if names[label] == wanted] or labels


def _left_out_note(box_counts: Counter[str]) -> str:
    boxes = counted(box_counts.total(), "boxes")
    classes = ", ".join(f"{name} ({count})" for name, count in box_counts.items())
    return f"Left out {boxes} of classes that the model lacks (see --label-map): {classes}"


def _refuse_near_misses(unmatched: list[str], free: list[str | None]) -> None:
    """Refuse a class whose name is nearly one of the model's, since that is most likely a typo."""
    spellings = {class_key(name): name for name in free if class_key(name) not in _NO_CLASS}
    pairs = [
        (name, spellings[close])
        for name in unmatched
        for close in difflib.get_close_matches(class_key(name), spellings, 1, _NEARLY_ALIKE)
        if re.findall(r"\d+", name) == re.findall(r"\d+", close)  # class 1 is not class 11
    ]
    if pairs:
        in_data, in_model = pairs[0]
        paired = shlex.quote(",".join(f"{old}={new}" for old, new in pairs))
        raise ValueError(
            f"the data has the class {in_data!r}, and the model {in_model!r}. If they are the same, add "
            f"--label-map {paired}; to leave it out, add --label-map {shlex.quote(f'{in_data}=')}"
        )


def _refuse_merged_symbols(matches: dict[str, int | None], names: Names) -> None:
    """Refuse to merge short names that differ in case: Car and car are one class, but K and k may be two."""
    first_names: dict[int, str] = {}
    for name, label in matches.items():
        if label is None or not is_symbol(name):
            continue
        if (other := first_names.setdefault(label, name)) != name:
            raise ValueError(
                f"the data's classes {other!r} and {name!r} differ only in case, and the model has "
                f"only {names[label]!r}. Merge them with --label-map, or leave one out"
            )


def wanted_names(dataset: Annotations, label_map: LabelMap | None) -> list[str]:
    """Return the classes that a model needs for this data, under the names that `label_map` gives."""
    renamed = {class_key(old): new for old, new in (label_map or {}).items()}
    classes = dataset.training_classes() if dataset.named else []
    names = (renamed.get(class_key(name), name) for name in classes)
    return without_respellings([str(name) for name in names if class_key(name) not in _NO_CLASS])


def _wanted(
    dataset: Annotations, names: Names, labels_by_key: dict[str, list[int]], label_map: LabelMap
) -> list[str | int | None]:
    """Return, for each class of the data, the name to look for in the model, or its label, or None."""
    known = {label for labels in labels_by_key.values() for label in labels}
    wanted: list[str | int | None] = list(dataset.classes)
    aliases = [{class_key(name)} for name in dataset.classes]
    if not dataset.named:
        wanted = [int(name) for name in dataset.classes]
        for alias, label in zip(aliases, wanted, strict=True):
            alias.update(key for key, labels in labels_by_key.items() if label in labels)
    for old, new in label_map.items():
        renamed = [index for index, alias in enumerate(aliases) if class_key(old) in alias]
        if is_symbol(str(old)) and old in dataset.classes:  # k does not rename K as well
            renamed = [dataset.classes.index(old)]
        if not renamed and class_key(old) not in map(class_key, dataset.training_classes()):
            raise ValueError(
                f"--label-map renames {old!r}, but the data has {listed(dataset.classes) or 'no labels'}."
                + did_you_mean(str(old), dataset.classes)
            )
        if new in (None, ""):
            new = None
        elif not isinstance(new, str) or class_key(new) not in labels_by_key:
            if identity(new) not in known:
                raise ValueError(
                    f"--label-map gives {new!r}, but the model has {listed(names)}."
                    + did_you_mean(str(new), filter(None, names))
                )
            new = identity(new)
        for index in renamed:
            wanted[index] = new
    for target in wanted:
        if isinstance(target, int) and target not in known:
            raise ValueError(
                f"the data has label {target}, which is none of the model's classes; "
                "name the data's labels with data_classes=[...]"
            )
    return wanted


def _among_namesakes(
    dataset: Annotations, index: int, options: list[int], boxes: int, guesses: dict[str, str]
) -> list[int]:
    """Choose the label for this class, among several of the model's labels that share its name."""
    name = dataset.classes[index]
    used = [label for label in options if label not in dataset.unused_ids]
    same_numbering = set(dataset.ids_of(index)) == set(options)
    if same_numbering and len(used) == 1:
        return used
    # Roboflow's category 0 is the project, and often has the name of a class.
    real = [label for label in options if label != 0]
    if boxes and (len(real) > 1 or same_numbering):
        raise ValueError(
            f"the model's labels {listed(map(str, options))} have one name, so {name!r} could "
            f"be either. Choose with --label-map '{name}={options[-1]}', or rename with --classes"
        )
    if boxes:
        guess = f"{name} is taken to be the model's label {real[0]}"
        guesses[guess] = ", though label 0 has the same name."
    return real


def _assumed_names(dataset: Annotations, labels: range, guesses: dict[str, str]) -> Names:
    """Guess the class names of a checkpoint that stores none."""
    real = [name for name in dataset.training_classes() if class_key(name) not in _NO_CLASS]
    if dataset.labelled and len(real) == labels.stop - 1:
        if not dataset.ordered and len(real) > 1:
            raise ValueError(
                f"the weights name no classes, and the labels do not state the order of theirs "
                f"({listed(real)}). Give the model's classes in order, as --classes name,name,..."
            )
        pairs = ", ".join(f"{label} = {name}" for label, name in enumerate(real, 1))
        guess = "The weights name no classes, so they are taken to be the data's, in order"
        guesses[guess] = f": {pairs}"
        return [None, *real]
    if labels.stop == _COCO_OUTPUTS:
        guess = "The weights name no classes, so COCO's names are used"
        guesses[guess] = ": they have COCO's 91 outputs."
        return coco_names()
    if not dataset.labelled:
        return _numbered(labels)
    raise ValueError(
        f"the weights name no classes, and their {labels.stop} outputs are not a background plus "
        f"the data's {counted(len(real), 'classes')} ({listed(real)}). "
        "Give the model's classes in order, as --classes name,name,..."
    )


def _numbered(labels: range) -> Names:
    return [f"class {label}" for label in range(labels.stop)]


def coco_names() -> list[str | None]:
    """Return COCO's name for each of its 91 labels, with None for the unused ones."""
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

    names = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    return [None if class_key(name) in _NO_CLASS else name for name in names]


def read_classes(text: str) -> list[str | None]:
    """Read a model's class names.

    Args:
        text: `a,b,c`, a file with a name on each line, or `coco`.

    Examples:
        >>> read_classes("cat,,dog")  # an empty place keeps its label
        ['cat', None, 'dog']
    """
    if text == "coco":
        return coco_names()
    # Path.is_file raises on a name too long.
    if text.endswith((".txt", ".names")) or os.path.isfile(text):  # noqa: PTH113
        names = read_lines(Path(text), str)
        if not names:
            raise ValueError(f"{text} is empty; write a class name on each line")
        return list(names)
    return [name.strip() or None for name in text.rstrip(", ").split(",")]


def read_label_map(text: str) -> dict[str, str | None]:
    """Read a `label_map` from text or from a file.

    Args:
        text: `data=model,data=model`, or a JSON or YAML file of the same pairs.

    Examples:
        >>> read_label_map("human=person,auto=")
        {'human': 'person', 'auto': None}
    """
    if "=" in text and not os.path.isfile(text):  # noqa: PTH113
        items = [item for item in text.split(",") if item.strip()]
        if bare := [item for item in items if "=" not in item]:
            raise ValueError(f"--label-map has {bare[0]!r} without `=`; write data=model")
        pairs: object = dict(item.split("=", 1) for item in items)
    else:
        pairs = (read_json if text.endswith(".json") else read_yaml)(Path(text))
    if not isinstance(pairs, dict) or any(isinstance(new, list | dict) for new in pairs.values()):
        raise ValueError(
            f"{text} must map the data's class names to the model's, such as human: person"
        )
    texts = {old.strip(): "" if new is None else str(new).strip() for old, new in pairs.items()}
    return {old: new or None for old, new in texts.items()}


def class_key(name: str | int | None) -> str:
    """Return the form in which class names are compared: without case, spaces or joining hyphens."""
    folded = "" if name is None else fold(str(name)).strip()
    plain = re.sub(r"[\s_]|\b\s*-+\s*\b", "", folded) or folded
    return _SPELLINGS.get(plain, plain)
