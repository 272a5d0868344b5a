"""Reads any torch `Dataset` of (image, target) pairs."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from robust_det.core.instances import to_numpy, to_xywh
from robust_det.core.messages import counted
from robust_det.core.settings import DataOptions
from robust_det.core.shapes import COCO_SIGMAS, Shape, as_column, read_shapes
from robust_det.core.targets import corner_boxes, shape_columns
from robust_det.data.assemble import assemble
from robust_det.data.dataset import Dataset, as_tensor
from robust_det.data.entries import Box, Entry, Size
from robust_det.data.formats.coco import read_bbox
from robust_det.data.images import check_16_bits, is_turned, peak_of_16_bits, rgb_pixels
from robust_det.data.locate import Locator
from robust_det.data.reader import Parsed, stated_size
from robust_det.data.selection import chosen_rows
from robust_det.data.shapes import read_coco_shape
from robust_det.data.text import flag, identity, number, reading

_MOST_LABELS = 1_000_000


@dataclass(repr=False)
class PairDataset(Dataset):
    """A data set that reads each image from the caller's pairs when it is needed."""

    pairs: Any = None
    given_classes: Sequence[str | None] = ()  # also those without a box, which `classes` lacks
    pixel_digests: list[str] = field(default_factory=list)
    channels: Collection[int] = (3,)

    def image(self, index: int) -> Tensor:
        pixels, _, _ = _pixels(self.pairs[index][0], self.samples[index].upright, self.channels)
        image = as_tensor(pixels)
        if _digest(image) != self.pixel_digests[index]:
            raise ValueError(
                "the data set returned a different image this time; turn its random transforms off"
            )
        return image

    def digests(self) -> list[str]:
        return self.pixel_digests

    def subset(self, indices: Sequence[int]) -> Dataset:
        pairs = torch.utils.data.Subset(self.pairs, indices)
        digests = [self.pixel_digests[index] for index in indices]
        return Dataset.subset(replace(self, pairs=pairs, pixel_digests=digests), indices)

    def training_classes(self) -> list[str]:
        start = 0 if 0 in self.category_ids else 1  # an unused label 0 is the background
        return [name for name in self.given_classes[start:] if name]


def unwrapped(data: object) -> object:
    """Turn a torch `Subset` of our data set into our data set, which keeps its ids, areas and classes."""
    if isinstance(data, torch.utils.data.Subset):
        whole = unwrapped(data.dataset)
        if isinstance(whole, Dataset):
            return whole.subset(data.indices)
    return data


def from_pairs(
    pairs: Any,
    classes: Sequence[str | None] | None,
    limit: int | None,
    channels: Collection[int] = (3,),
) -> PairDataset:
    """Build a data set from pairs, with the same checks as for images and boxes in files.

    Args:
        pairs: a sequence or an iterable of (image, target), or a MAITE data set.
        classes: the name of each label. Without it they are taken to be the model's own.
        limit: how many to take.
        channels: the numbers of channels that the model takes. Any other image becomes RGB.

    Examples:
        >>> target = {"boxes": [[4, 4, 20, 20]], "labels": [1]}
        >>> data = from_pairs([(torch.rand(3, 32, 32), target)], [None, "cat"], None)
    """
    source = type(pairs).__name__
    if is_maite(pairs) and hasattr(pairs, "__getitem__"):
        source = str(pairs.metadata["id"])
        classes = classes or names_in(pairs)
        pairs = MaitePairs(pairs)
    if isinstance(pairs, torch.utils.data.IterableDataset) or not hasattr(pairs, "__getitem__"):
        pairs = list(islice(pairs, limit))
    entries, digests = _read_pairs(pairs, limit, channels, source)
    if isinstance(pairs, MaitePairs) and len(set(pairs.ids.values())) == len(entries):
        for entry, key in zip(entries, pairs.ids.values(), strict=True):
            entry.id = key

    used = sorted({box.category for entry in entries for box in entry.boxes})
    ids: dict[int | str, int] = {label: index for index, label in enumerate(used)}
    for entry in entries:
        entry.boxes = [box._replace(category=ids[box.category]) for box in entry.boxes]
    names = list(map(str, used)) if classes is None else _names(used, classes)
    notes = Counter(entry.note for entry in entries if entry.note)
    parsed = Parsed(Path(source), entries, names, ids, notes, Locator([Path()]))
    parsed.may_be_corners = hasattr(pairs, "coco")
    dataset = assemble(parsed, DataOptions(with_images=False))
    dataset.named = classes is not None
    return PairDataset(
        **vars(dataset),
        pairs=pairs,
        given_classes=() if classes is None else list(classes),
        pixel_digests=digests,
        channels=channels,
    )


def _read_pairs(
    pairs: Sequence[object], limit: int | None, channels: Collection[int], source: str
) -> tuple[list[Entry], list[str]]:
    """Check each pair, and return the entries and the digests of their pixels."""
    entries = []
    digests = []
    peaks_by_type = defaultdict[str, float](float)
    for index in chosen_rows(len(pairs), limit):
        with reading(f"image {index}"):
            image, entry = _read_pair(pairs, index)
            pixels, pixel_type, peak = _pixels(image, entry.upright, channels)
            size = pixels.shape[1], pixels.shape[0]
            if entry.boxes and entry.size not in (None, size):
                raise ValueError(
                    f"its width and height are {size}, but its boxes are for {entry.size}; "
                    "resize both or neither"
                )
        entries.append(replace(entry, size=size))
        digests.append(_digest(as_tensor(pixels)))
        peaks_by_type[pixel_type] = max(peak, peaks_by_type[pixel_type])
    _check_scale(source, peaks_by_type)
    return entries, digests


def _read_pair(pairs: Sequence[object], index: int) -> tuple[object, Entry]:
    """Return a pair's image, and an entry with its boxes and the size that they state."""
    pair = pairs[index]
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError(f"it is a {type(pair).__name__}; give an (image, target) pair")
    image, target = pair
    entry = Entry(index, f"{index:06d}.png", _stated_size(pairs, target), _boxes(target))
    if isinstance(image, Image.Image) and is_turned(image):
        entry.note = entry.orient(image.size[::-1])
    return image, entry


def _names(used: list[int], classes: Sequence[str | None]) -> list[str]:
    """Return the name of each label that is used, or refuse `classes` if they do not fit those."""
    if isinstance(classes, str | Mapping):
        raise ValueError("data_classes must be a list, with the name of label 0 first")
    if unnamed := [label for label in used if label not in range(len(classes))]:
        raise ValueError(
            f"the data has label {unnamed[0]}, but data_classes has only "
            f"{counted(len(classes), 'classes')}. If the labels count from 1, put None first"
        )
    if 0 in used and str(classes[0]).strip("_").lower() in ("none", "", "background"):
        raise ValueError(
            f"the data has boxes with label 0, which data_classes calls {classes[0]!r}. "
            "If the labels count from 0, start with the first real class"
        )
    return [str(classes[label] or label) for label in used]


def _digest(image: Tensor) -> str:
    return hashlib.sha256(image.numpy().tobytes()).hexdigest()


def _pixels(
    image: object, upright: bool, channels: Collection[int]
) -> tuple[np.ndarray, str, float]:
    """Return (H, W, C) uint8 pixels, their original type, and their highest 8-bit level."""
    if isinstance(image, Image.Image):
        peak = peak_of_16_bits(image)
        return rgb_pixels(image, upright), "uint16", peak / 257
    values = _channels_last(to_numpy(image), isinstance(image, Tensor), channels)
    low = float(values.min())
    high = float(values.max())
    if values.dtype.kind in "fb":
        if not (low >= -1e-4 and high <= 1 + 1e-4):
            raise ValueError(
                f"its pixels are outside [0, 1], from {low:.3g} to {high:.3g}; "
                "give uint8 or floats in [0, 1], not normalised"
            )
        kind = "floats"
        levels = values.astype(np.float32) * 255
    elif low < 0 or high > 65535:
        raise ValueError(f"its pixels run from {low:g} to {high:g}; give 8 or 16 unsigned bits")
    else:
        kind = values.dtype.name
        if kind not in ("uint8", "uint16"):  # the type does not tell the depth
            kind = "16-bit" if high > 255 else "8-bit"
        levels = values / 257 if "16" in kind else values
    pixels = np.rint(levels).astype(np.uint8)  # the stored image has 8 bits
    count = pixels.shape[2] if pixels.shape[2] in channels else 3
    return np.broadcast_to(pixels, (*pixels.shape[:2], count)), kind, float(levels.max())


def _channels_last(values: np.ndarray, is_tensor: bool, channels: Collection[int]) -> np.ndarray:
    """Move the channels last. Transparency is dropped, as from files, unless the model takes it."""
    given = values.shape
    values = values[None] if values.ndim == 2 else values
    is_image = values.ndim == 3 and values.size and values.dtype.kind in "fbiu"
    if not is_image or min(len(values), values.shape[2]) > max(4, *channels):
        raise ValueError(f"its shape is {given}; give (3, H, W) tensors or PIL images")
    # The likelier a number of channels is, the lower its rank.
    rank = {3: 0, 1: 1, 4: 2, 2: 3} | dict.fromkeys(channels, 0)
    front, back = (rank.get(values.shape[axis], 4) for axis in (0, 2))
    if len(given) == 2 or front < back or (front == back and is_tensor):
        values = values.transpose(1, 2, 0)
    if values.shape[2] in channels:
        return values
    return values[..., : 3 if values.shape[2] >= 3 else 1]


def _check_scale(source: str, peaks: defaultdict[str, float]) -> None:
    """Refuse a set whose brightest pixels show that its type does not tell its range."""
    if {"8-bit", "16-bit"} <= set(peaks):
        raise ValueError(
            "some images have integers over 255 and some do not, so their depth is unknown; "
            "give them as uint8 or uint16"
        )
    check_16_bits(source, 257 * max(peaks["uint16"], peaks["16-bit"]))
    for kind, peak in peaks.items():
        if 0 < peak < 1.01:
            raise ValueError(
                f"read as {kind}, no pixel is brighter than 1/255. Give uint8 up to 255, "
                "uint16 up to 65535, or floats up to 1, divided by 255 only once"
            )


def _stated_size(pairs: object, target: object) -> Size | None:
    """Return the width and height of the image that the boxes were drawn on, if the target states them."""
    if isinstance(target, Mapping):
        canvas = getattr(target.get("boxes"), "canvas_size", None)
        return canvas and (canvas[1], canvas[0])
    coco = getattr(pairs, "coco", None)
    if coco and isinstance(target, list) and target:
        key = target[0].get("image_id")
        image = coco.imgs.get(key, {})
        if target == coco.imgToAnns.get(key):
            return stated_size(image.get("width"), image.get("height"))
    return None


def _boxes(target: object) -> list[Box]:
    """Read a target: a dict of boxes and labels, or a list of COCO's annotations."""
    if isinstance(target, list) and all(isinstance(item, Mapping) for item in target):
        return [_coco_box(annotation) for annotation in target]  # torchvision's CocoDetection
    if isinstance(target, Mapping) and set(target) == {"image_id"}:
        return []  # torchvision's v2 wrapper, for an empty image
    if not isinstance(target, Mapping) or not {"boxes", "labels"} <= set(target):
        raise ValueError("its target must be a dict with 'boxes' (xyxy) and 'labels'")
    boxes = to_xywh(corner_boxes(target["boxes"]))
    columns = [target.get(key, np.zeros(len(boxes))) for key in ("labels", "iscrowd", "area")]
    labels, crowd, areas = (to_numpy(column).reshape(-1).tolist() for column in columns)
    if not len(boxes) == len(labels) == len(crowd) == len(areas):
        raise ValueError(
            f"it has {counted(len(boxes), 'boxes')}, but a different number of labels, crowd flags or areas"
        )
    if not np.isfinite(boxes).all() or (boxes[:, 2:] < 0).any():
        raise ValueError("a box is NaN or inverted; boxes are x1, y1, x2, y2")
    shapes = None
    with suppress(TypeError, ValueError):  # boxes need none, so a malformed one counts as absent
        shapes = read_shapes(shape_columns(target), len(boxes))
    shapes = as_column([Shape()] * len(boxes)) if shapes is None else shapes
    rows = zip(boxes.tolist(), map(_label, labels), map(bool, crowd), areas, shapes, strict=True)
    return [Box._make((*box, *rest)) for box, *rest in rows]


def _coco_box(annotation: Mapping[str, object]) -> Box:
    box = read_bbox(to_numpy(annotation.get("bbox")).tolist())
    crowd = flag(to_numpy(annotation.get("iscrowd")).item(), "iscrowd")
    area = number(annotation.get("area") or 0, "area")
    label = _label(to_numpy(annotation.get("category_id")).item())
    return Box._make((*box, label, crowd, area, read_coco_shape(annotation, COCO_SIGMAS)))


def _label(value: object) -> int:
    if not isinstance(label := identity(value), int):
        raise ValueError(f"its label {value!r} is not an integer; name them with data_classes")
    return label


def is_maite(component: object) -> bool:
    """Check whether this is a MAITE component, all of which have `metadata` with an id."""
    metadata = getattr(component, "metadata", None)
    return isinstance(metadata, Mapping) and "id" in metadata


def names_in(component: Any) -> list[str | None] | None:
    """Return the name of each label, from MAITE's optional `index2label`."""
    stated = component.metadata.get("index2label") or {}
    names = {identity(key): str(name) for key, name in stated.items()}
    labels = [key for key in names if isinstance(key, int) and 0 <= key < _MOST_LABELS]
    if len(labels) < len(names):
        raise ValueError(f"the keys of index2label must be labels, from 0 to {_MOST_LABELS - 1}")
    return [names.get(label) for label in range(max(labels) + 1)] if labels else None


class MaitePairs:
    """A view of MAITE's (image, target, metadata) as pairs. It records each datum's id as it is read."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.ids: dict[int, int | str] = {}

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[object, object]:
        datum = self.dataset[index]
        if len(datum) != 3:  # a torch Dataset that happens to have metadata
            return datum
        image, target, metadata = datum
        if not (hasattr(target, "boxes") and hasattr(target, "labels") and "id" in metadata):
            raise ValueError("a MAITE datum needs a target with boxes and labels, and an id")
        self.ids[index] = identity(metadata["id"])
        pixels = to_numpy(image)
        if pixels.ndim == 3 and min(pixels.shape[1:]) <= 4:  # only a tensor says channels first
            pixels = torch.tensor(pixels.copy())  # type: ignore[assignment]
        return pixels, {"boxes": target.boxes, "labels": target.labels}
