"""Works out what kind of data a path holds."""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from robust_det.core.registry import READERS
from robust_det.data.assemble import Entry, Reader, assemble
from robust_det.data.coco import read_coco
from robust_det.data.dataset import Dataset
from robust_det.data.images import SUFFIXES, files_under
from robust_det.data.locate import Locator
from robust_det.data.text import read_text
from robust_det.data.unread import refuse_unread_labels, warn_of_labels_nearby
from robust_det.data.val2017 import read_val2017

SAMPLE = Path(__file__).with_name("photos") / "instances.json"
logger = logging.getLogger(__name__)


def load_dataset(
    data: str | Path | None = None,
    images: str | Path | None = None,
    limit: int | None = None,
    *,
    split: str | None = None,
    with_images: bool = True,
) -> Dataset:
    """Read and check a data set.

    Args:
        data: a label file, a folder, "coco-val2017", or by default the bundled sample.
        images: the folder of the images.
        limit: how many images to take, from the first.
        split: for YOLO, such as "val" or "val,test".
        with_images: False reads only the labels, which is enough for scoring detections.

    Example:
        >>> print(load_dataset().summary())
        sample: 4 images, 6 boxes in 5 classes
    """
    if images is not None and not Path(images).expanduser().is_dir():
        raise FileNotFoundError(f"there is no folder {images}; check --images")
    is_sample = data is None or (str(data) == "sample" and not Path(data).exists())
    if is_sample or str(data) == "coco-val2017":
        if split:
            logger.warning("--split has no effect on %s, which is one split.", data or "the sample")
        if not is_sample:
            return read_val2017(images, limit, with_images)
        return replace(read_coco(SAMPLE, images, limit, with_images=with_images), source="sample")
    path = Path(str(data)).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}; check --data")
    reader, labels = _labels_in(path) if path.is_dir() else (_reader_of(path), path)
    if reader and reader.has_splits:
        return reader.read(labels, images, limit, split=split)
    if split:
        raise ValueError("--split is for a YOLO data.yaml; give the split's own file as --data")
    if images and not (reader and with_images):
        why = "only the labels are read" if reader else f"{path} has no labels that name images"
        logger.warning("--images has no effect: %s.", why)
    if reader:
        return reader.read(labels, images, limit, with_images=with_images)
    warn_of_labels_nearby(path)
    return read_folder(path, limit)


def split_of(data: object, split: str) -> str | None:
    """`split` where `data` names a file or folder that has several, and else None."""
    path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
    if path is None or not path.exists():
        return None
    reader = _labels_in(path)[0] if path.is_dir() else _reader_of(path)
    return split if reader and reader.has_splits else None


def as_dataset(
    data: object, limit: int | None = None, data_classes: Sequence[str | None] | None = None
) -> Dataset:
    """Whatever `evaluate` takes as its data.

    Args:
        data: what `load_dataset` takes, a `Dataset`, or (image, target) pairs.
        limit: how many images to take.
        data_classes: the name of each label of the pairs.

    Example:
        >>> len(as_dataset(None, limit=2))
        2
    """
    if isinstance(data, Dataset):
        dataset = data.head(limit)
    elif data is None or isinstance(data, str | os.PathLike):
        dataset = load_dataset(None if data is None else os.fspath(data), limit=limit)
    else:
        from robust_det.data.in_memory import from_pairs  # it imports torch

        return from_pairs(data, data_classes, limit)
    if data_classes is not None:
        logger.warning(
            "data_classes has no effect on %s: it is for (image, target) pairs. "
            "To rename classes, use label_map.",
            dataset.source,
        )
    return dataset


def read_folder(path: str | Path, limit: int | None = None) -> Dataset:
    """Unlabelled images, on which a model is scored against its own confident detections.

    Args:
        path: a folder of images, whatever else it holds, or one image.
        limit: how many images to take.

    Example:
        >>> read_folder("photos").labelled
        False
    """
    path = Path(path)
    root, files = (path, files_under(path, SUFFIXES)) if path.is_dir() else (path.parent, [path])
    names = (file.relative_to(root).as_posix() for file in files)
    entries = [Entry(n, name, path=root / name) for n, name in enumerate(names, 1)]
    dataset = assemble(path, entries, [], {}, Counter(), Locator([root]), limit)
    return replace(dataset, labelled=False)


def _reader_of(file: Path) -> type[Reader] | None:
    """None for an image."""
    suffix = file.suffix.lower()
    reader = next((each for each in READERS.values() if suffix in each.suffixes), None)
    if reader is None and suffix not in SUFFIXES:
        known = ", ".join(suffix for each in READERS.values() for suffix in each.suffixes)
        mend = f"give a label file ({known}) or a folder, unpacked if it is a zip"
        raise ValueError(f"cannot read {file}; {mend}")
    return reader


def _labels_in(folder: Path) -> tuple[type[Reader] | None, Path]:
    """The folder's format and what to give its reader, or None where it has no labels."""
    readers: list[type[Reader]] = list(READERS.values())
    for precedence in sorted({reader.precedence for reader in readers}):
        peers = [reader for reader in readers if reader.precedence == precedence]
        found = [(reader, path) for reader in peers for path in _found_by(reader, folder)]
        if len(found) > 1:
            listed = ", ".join(str(path.relative_to(folder)) for _, path in found[:6])
            raise ValueError(f"{folder} holds several data sets ({listed}); give one as --data")
        if found:
            return found[0]
    refuse_unread_labels(folder)
    return None, folder


def _found_by(reader: type[Reader], folder: Path) -> list[Path]:
    def is_marked(file: Path) -> bool:
        text = read_text(file)
        return all(re.search(mark, text) for mark in reader.marks)

    # Of a format with a file for each image, the other suffixes are lists of those files.
    suffixes = reader.suffixes[:1] if reader.file_per_image else reader.suffixes
    marked = filter(is_marked, files_under(folder, set(suffixes), depth=3))
    if reader.file_per_image:
        return [folder] if any(marked) else []
    return list(marked)
