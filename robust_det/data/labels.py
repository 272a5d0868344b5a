"""Matches a data set's classes to a model's labels, by name."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from robust_det.data.dataset import Dataset
from robust_det.data.text import read_json, read_text, read_yaml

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
    labels: list[int | None]  # the model's label for each class of the data, or None
    names: list[str | None]  # the model's name for each label
    notes: list[str]


def match_classes(
    dataset: Dataset,
    names: Sequence[str | None] | None,
    labels: range,
    label_map: Mapping[str, str | None] | None = None,
) -> ClassMatch:
    """`names` are the model's, where it has any. `label_map` renames the data's classes, or drops them."""
    counts = np.bincount(
        np.concatenate([s.categories for s in dataset.samples]), minlength=len(dataset.classes)
    )
    notes: list[str] = []
    if names is None:
        names = _assumed_names(dataset, labels, counts, notes)
    known: dict[str, int] = {}
    for label in labels:
        if names[label] and _key(names[label]) != "background":
            known.setdefault(_key(names[label]), label)
    exact = {names[label]: label for label in reversed(labels) if _key(names[label]) in known}
    renamed = {_key(old): new for old, new in (label_map or {}).items()}
    for old, new in (label_map or {}).items():
        if _key(old) not in map(_key, dataset.classes):
            raise ValueError(
                f"--label-map renames {old!r}, but the data has {_listed(dataset.classes)}"
            )
        if new and _key(new) not in known:
            raise ValueError(f"--label-map gives {new!r}, but the model has {_listed(names)}")
    wanted = [renamed.get(_key(name), name) for name in dataset.classes]
    matched = [exact.get(name, known.get(_key(name))) if name else None for name in wanted]
    left = {
        name: n
        for name, label, n in zip(dataset.classes, matched, counts, strict=True)
        if label is None and n
    }
    if left and sum(left.values()) == counts.sum():
        raise ValueError(
            f"none of the data's classes ({_listed(list(left))}) is one of the model's ({_listed(names)}). "
            f"Pair them with --label-map '{next(iter(left))}=MODEL_CLASS,...'"
        )
    if left:
        listed = ", ".join(f"{name} ({count})" for name, count in left.items())
        notes.append(
            f"Left out {sum(left.values())} boxes of classes that the model lacks (see --label-map): {listed}"
        )
    return ClassMatch(matched, list(names), notes)


def _assumed_names(
    dataset: Dataset, labels: range, counts: np.ndarray, notes: list[str]
) -> list[str | None]:
    """For a checkpoint that carries no names."""
    # An unused first class with id 0 is a tool's background or, from Roboflow, the project's name.
    placeholder = {0} if dataset.category_ids.get(0) == 0 and not counts[0] else set()
    placeholder |= {i for i, name in enumerate(dataset.classes) if _key(name) == "background"}
    real: list[str | None] = [
        name for i, name in enumerate(dataset.classes) if i not in placeholder
    ]
    if len(real) == labels.stop - 1 and dataset.labelled:
        pairs = [f"{label} = {name}" for label, name in enumerate(real, 1)]
        notes.append(
            f"The weights name no classes, so they are taken to be the data's, in order: {', '.join(pairs)}"
        )
        return [None, *real]
    if labels.stop == len(coco_names()):
        notes.append(
            "The weights name no classes. They have COCO's 91 outputs, so COCO's names are used."
        )
        return coco_names()
    if not dataset.labelled:
        return [f"class {label}" for label in range(labels.stop)]
    raise ValueError(
        f"the weights name no classes, and their {labels.stop} outputs are not a background plus the data's "
        f"{len(real)} classes ({_listed(real)}). Give the model's in order, as --classes name,name,..."
    )


def coco_names() -> list[str | None]:
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

    names = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    return [None if name in ("N/A", "__background__") else name for name in names]


def read_classes(text: str) -> list[str | None]:
    """From `a,b,c`, a file with a name on each line, or `coco`."""
    if text == "coco":
        return coco_names()
    is_file = text.endswith((".txt", ".names")) or (len(text) < 250 and Path(text).is_file())
    return [
        name.strip()
        for name in (read_text(Path(text)).splitlines() if is_file else text.split(","))
        if name.strip()
    ]


def read_label_map(text: str) -> dict[str, str | None]:
    """From `data=model,data=model`, or a JSON or YAML file of the same pairs."""
    if "=" in text and not (len(text) < 250 and Path(text).is_file()):
        pairs = dict(item.partition("=")[::2] for item in text.split(","))
    else:
        pairs = (read_json if text.endswith(".json") else read_yaml)(Path(text))
    if not isinstance(pairs, dict) or not all(
        isinstance(new, str | None) for new in pairs.values()
    ):
        raise ValueError(
            f"{text} must map the data's class names to the model's, such as human: person"
        )
    return {old.strip(): (new or "").strip() or None for old, new in pairs.items()}


def _key(name: str | None) -> str:
    plain = re.sub(r"[\s_-]+", "", (name or "").casefold())
    return _SPELLINGS.get(plain, plain)


def _listed(names: Sequence[str | None], most: int = 100) -> str:
    real = [name for name in names if name]
    return ", ".join(real[:most]) + (f" and {len(real) - most} more" if len(real) > most else "")
