"""A data set as a run stores it. Runs are resumed by its hash, so its form is fixed."""

import re
from collections.abc import Iterable
from typing import TypedDict

from robust_det.data.dataset import Dataset, Sample
from robust_det.data.images import portable
from robust_det.data.labels import ClassMatch


class Category(TypedDict):
    label: int  # the model's
    id: int | str  # the label file's
    name: str


class StoredImage(TypedDict):
    id: int | str
    name: str
    png: str
    width: int
    height: int
    boxes: list[list[float]]  # x, y, width, height
    labels: list[int]
    crowd: list[bool]
    areas: list[float]


class TruthDocument(TypedDict):
    model_classes: list[str | None]
    categories: list[Category]
    images: list[StoredImage]


def truth_document(dataset: Dataset, match: ClassMatch) -> TruthDocument:
    """What a run's `truth.json` holds.

    Args:
        dataset: the images and their objects.
        match: gives the objects the model's labels.

    Examples:
        >>> truth_document(data, match)["images"][0]["png"]
        'astronaut.png'
    """
    pngs = png_names(sample.name for sample in dataset.samples)
    samples = map(match.relabel, dataset.samples)
    categories = [
        Category(label=label, id=key, name=match.names[label] or str(label))
        for label, key in _ids_by_label(dataset, match).items()
    ]
    images = list(map(_stored, samples, pngs))
    return TruthDocument(model_classes=match.names, categories=categories, images=images)


def _ids_by_label(dataset: Dataset, match: ClassMatch) -> dict[int, int | str]:
    """The id that exported detections carry: of several, the first that annotations use."""
    if not dataset.labelled:
        return {label: label for label in range(len(match.names))}
    ids: dict[int, list[int | str]] = {}
    for key, index in dataset.category_ids.items():
        if (label := match.labels[index]) is not None:
            ids.setdefault(label, []).append(key)
    unused = dataset.unused_ids
    return {label: min(keys, key=lambda key: key in unused) for label, keys in ids.items()}


def _stored(sample: Sample, png: str) -> StoredImage:
    return StoredImage(
        id=sample.id,
        name=sample.name,
        png=png,
        width=sample.width,
        height=sample.height,
        boxes=sample.boxes.tolist(),
        labels=sample.categories.tolist(),
        crowd=sample.crowd.tolist(),
        areas=sample.areas.tolist(),
    )


def png_names(names: Iterable[str]) -> list[str]:
    """Plain file names, so none can leave its folder, and all different, even ignoring case."""
    taken: set[str] = set()
    result = []
    for index, name in enumerate(names):
        stem = re.sub(r'[\x00-\x1f<>:"|?*]', "_", portable(name).stem).lstrip(".")
        stem = stem.encode(errors="replace")[:180].decode(errors="ignore") or "image"
        while stem.casefold() in taken:
            stem += f"-{index}"
        taken.add(stem.casefold())
        result.append(f"{stem}.png")
    return result
