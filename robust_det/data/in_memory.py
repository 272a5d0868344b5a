"""Any torch `Dataset` of (image, target) pairs."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robust_det.core.instances import to_numpy
from robust_det.core.targets import corner_boxes
from robust_det.data.assemble import Box, Entry, assemble
from robust_det.data.dataset import Dataset
from robust_det.data.text import reading


@dataclass(repr=False)
class PairDataset(Dataset):
    pairs: Any = None
    named: bool = False
    digests: list[str] = field(default_factory=list)

    def image(self, index: int) -> Tensor:
        image = _as_image(self.pairs[index][0])
        if _digest(image) != self.digests[index]:
            raise ValueError(
                "the data set gave another image this time; turn its random transforms off"
            )
        return image


def from_pairs(pairs: Any, classes: Sequence[str | None] | None, limit: int | None) -> PairDataset:
    """`classes` names the data's labels. Without it they are numbered, and taken to be the model's own."""
    if isinstance(pairs, torch.utils.data.IterableDataset) or not hasattr(pairs, "__getitem__"):
        pairs = list(islice(pairs, limit))
    entries, digests = [], []
    for index in range(len(pairs))[:limit]:
        with reading(f"image {index}"):
            image, target = pairs[index]
            image = _as_image(image)
            entries.append(
                Entry(index, f"{index:06d}.png", (image.shape[2], image.shape[1]), _boxes(target))
            )
            digests.append(_digest(image))
    used = sorted({box.category for entry in entries for box in entry.boxes})
    if classes is not None and (unnamed := [n for n in used if n not in range(len(classes))]):
        raise ValueError(
            f"the data has label {unnamed[0]}, but only {len(classes)} class names were given"
        )
    ids: dict[int | str, int] = {label: index for index, label in enumerate(used)}
    for entry in entries:
        entry.boxes = [box._replace(category=ids[box.category]) for box in entry.boxes]
    names = [str((classes and classes[label]) or label) for label in used]
    read = assemble(Path(type(pairs).__name__), entries, names, ids, Counter(), None)
    return PairDataset(**vars(read), pairs=pairs, named=classes is not None, digests=digests)


def _digest(image: Tensor) -> str:
    return hashlib.sha256(image.numpy().tobytes()).hexdigest()


def _as_image(image: Any) -> Tensor:
    pixels = to_numpy(image.convert("RGB") if isinstance(image, Image.Image) else image)
    if (
        pixels.ndim == 3
        and pixels.shape[2] == 3
        and not (isinstance(image, Tensor) and len(pixels) == 3)
    ):
        pixels = pixels.transpose(2, 0, 1)
    if pixels.ndim != 3 or len(pixels) not in (1, 3):
        raise ValueError(f"its shape is {pixels.shape}; give (3, H, W) tensors or PIL images")
    tensor = torch.from_numpy(pixels.astype(np.float32, order="C")) / (
        255 if pixels.dtype == np.uint8 else 1
    )
    if not (tensor.min() >= -1e-4 and tensor.max() <= 1 + 1e-4):
        raise ValueError(
            "its pixels are outside [0, 1]; give uint8 or floats in [0, 1], not normalised"
        )
    return (
        tensor.expand(3, -1, -1) * 255
    ).round().contiguous() / 255  # the stored image has 8 bits


def _boxes(target: Any) -> list[Box]:
    if isinstance(target, list):  # torchvision's CocoDetection
        return [
            Box(*a["bbox"], a["category_id"], bool(a.get("iscrowd")), a.get("area")) for a in target
        ]  # type: ignore
    if (
        not isinstance(target, Mapping)
        or ("boxes" in target) != ("labels" in target)
        or (
            "boxes" not in target
            and set(target) != {"image_id"}  # torchvision's v2 wrapper, for an empty image
        )
    ):
        raise ValueError("its target must be a dict with 'boxes' (xyxy) and 'labels'")
    boxes, labels = (
        corner_boxes(target.get("boxes", [])),
        to_numpy(target.get("labels", [])).reshape(-1),
    )
    crowd, areas = (
        to_numpy(target.get(key, np.zeros(len(boxes)))).reshape(-1) for key in ("iscrowd", "area")
    )
    if not len(boxes) == len(labels) == len(crowd) == len(areas):
        raise ValueError(
            f"it has {len(boxes)} boxes, but another number of labels, crowd flags or areas"
        )
    if not np.isfinite(boxes).all() or (boxes[:, 2:] < boxes[:, :2]).any():
        raise ValueError("a box is NaN or inverted; boxes are x1, y1, x2, y2")
    rows = zip(boxes.tolist(), labels.tolist(), crowd.tolist(), areas.tolist(), strict=True)
    return [
        Box(x, y, r - x, b - y, int(label), bool(flag), area)
        for (x, y, r, b), label, flag, area in rows
    ]
