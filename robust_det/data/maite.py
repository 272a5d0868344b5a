"""A data set of MAITE's `object_detection.Dataset` protocol, which is known by its structure."""

from collections.abc import Mapping
from typing import Any

from robust_det.core.instances import to_numpy
from robust_det.data.text import identity

_MOST_LABELS = 1_000_000


def is_maite(thing: object) -> bool:
    """Each of its components has `metadata` with an id."""
    metadata = getattr(thing, "metadata", None)
    return isinstance(metadata, Mapping) and "id" in metadata


def names_in(component: Any) -> list[str | None] | None:
    """The name of each label, from the optional `index2label`."""
    stated = component.metadata.get("index2label") or {}
    names = {identity(key): str(name) for key, name in stated.items()}
    labels = [key for key in names if isinstance(key, int) and 0 <= key < _MOST_LABELS]
    if len(labels) < len(names):
        raise ValueError(f"the keys of index2label must be labels, from 0 to {_MOST_LABELS - 1}")
    return [names.get(label) for label in range(max(labels) + 1)] if labels else None


class MaitePairs:
    """Its (image, target, metadata) as (image, target). Each datum's id is noted as it is read."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.ids: dict[int, int | str] = {}

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[object, object]:
        import torch

        datum = self.dataset[index]
        if len(datum) != 3:  # a torch Dataset that happens to have metadata
            return datum
        image, target, metadata = datum
        if not (hasattr(target, "boxes") and hasattr(target, "labels") and "id" in metadata):
            raise ValueError("a MAITE datum has a target with boxes and labels, and an id")
        self.ids[index] = identity(metadata["id"])
        pixels = to_numpy(image)
        if pixels.ndim == 3 and min(pixels.shape[1:]) <= 4:  # only a tensor says channels first
            pixels = torch.tensor(pixels.copy())  # type: ignore[assignment]
        return pixels, {"boxes": target.boxes, "labels": target.labels}
