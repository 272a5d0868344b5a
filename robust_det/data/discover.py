"""Works out what kind of data a path holds."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from robust_det.core.options import warn_ignored
from robust_det.core.registry import READERS
from robust_det.core.settings import DataOptions
from robust_det.data.assemble import assemble
from robust_det.data.conflicts import (
    difference,
    refuse_unread_labels,
    refuse_videos,
    warn_of_labels_nearby,
)
from robust_det.data.dataset import Dataset
from robust_det.data.images import SUFFIXES, files_under
from robust_det.data.locate import Locator
from robust_det.data.reader import (
    Entry,
    Parsed,
    Reader,
    choose_splits,
    one_split,
    split_named,
    split_of_folders,
)
from robust_det.data.text import reading
from robust_det.data.val2017 import read_val2017

SAMPLE = Path(__file__).with_name("photos") / "instances.json"
logger = logging.getLogger(__name__)
Found = tuple[type[Reader], Path]


@DataOptions.as_keywords
def load_dataset(
    data: str | Path | None = None,
    images: str | Path | None = None,
    limit: int | None = None,
    **options: Any,
) -> Dataset:
    """Read and check a data set.

    Args:
        data: a label file, a folder, "coco-val2017", or by default the bundled sample.
        images: the folder of the images.
        limit: how many images to take, from the first.

    Examples:
        >>> print(load_dataset().summary())
        sample: 4 images, 6 boxes in 5 classes
    """
    return read_dataset(
        DataOptions.read({"data": data, "images": images, "limit": limit} | options)
    )


def read_dataset(request: DataOptions) -> Dataset:
    data, images, data_format = request.data, request.images, request.data_format
    if images is not None and not Path(images).expanduser().is_dir():
        raise FileNotFoundError(f"there is no folder {images}; check --images")
    if data_format is not None and data_format not in READERS:
        raise READERS.unknown(data_format)
    is_sample = data is None or (str(data) == "sample" and not Path(data).exists())
    if is_sample or str(data) == "coco-val2017":
        request.warn_if_given(["split", "data_format"], f"{data or 'the sample'} has only one")
        if not is_sample:
            return read_val2017(request)
        return replace(assemble(READERS["coco"].parse(SAMPLE, request), request), source="sample")
    path = Path(str(data)).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}; check --data")
    if request.with_images and not images:
        refuse_videos(path)
    found = (_labels_in if path.is_dir() else _labels_at)(path, data_format)
    dataset = _read(path, found, request) if found else _unlabelled(path, request)
    if not found:
        warn_of_labels_nearby(path)
        request.warn_if_given(["images"], f"{path} has no labels that name images")
    elif not dataset.samples[0].path:
        request.warn_if_given(["images", "skip_unreadable"], "only the labels are read")
    return dataset


def as_dataset(
    data: object,
    limit: int | None = None,
    data_classes: Sequence[str | None] | None = None,
    channels: Collection[int] = (3,),
) -> Dataset:
    """Convert anything that `evaluate` takes as its data to a `Dataset`.

    Args:
        data: what `load_dataset` takes, a `Dataset`, or (image, target) pairs.
        limit: how many images to take.
        data_classes: the name of each label of the pairs.
        channels: the numbers of channels that the pairs' images may keep.

    Examples:
        >>> len(as_dataset(None, limit=2))
        2
    """
    if isinstance(data, Dataset):
        dataset = data.head(limit)
    elif data is None or isinstance(data, str | os.PathLike):
        dataset = load_dataset(None if data is None else os.fspath(data), limit=limit)
    else:
        from robust_det.data.in_memory import from_pairs  # it imports torch

        return from_pairs(data, data_classes, limit, channels)
    if data_classes is not None:
        warn_ignored("data_classes", "it is for (image, target) pairs; rename with label_map")
    return dataset


def read_folder(path: str | Path, limit: int | None = None) -> Dataset:
    """Read unlabelled images, on which a model is scored against its own confident detections.

    Args:
        path: a folder of images, whatever else it holds, or one image.
        limit: how many images to take.

    Examples:
        >>> read_folder("photos").labelled
        False
    """
    return _unlabelled(Path(path), DataOptions(limit=limit))


def _unlabelled(path: Path, request: DataOptions) -> Dataset:
    root, files = (path, files_under(path, SUFFIXES)) if path.is_dir() else (path.parent, [path])
    names = (file.relative_to(root).as_posix() for file in files)
    entries = [Entry(n, name, path=root / name) for n, name in enumerate(names, 1)]
    for entry in entries:
        entry.split = split_of_folders(entry.name.split("/")[:-1])
    with reading(path):
        parsed = one_split(Parsed(path, entries, [], {}, Counter(), Locator([root])), request)
    return replace(assemble(parsed, replace(request, with_images=True)), labelled=False)


def _read(given: Path, found: list[Found], request: DataOptions) -> Dataset:
    """Read the first set of labels, and check that the others agree with it."""
    notes = Counter[str]()
    found, is_split = _of_one_split(given, found, request, notes)

    def parse(reader: type[Reader], path: Path, request: DataOptions) -> Parsed:
        parsed = reader.parse(path, replace(request, split=None) if is_split else request)
        with reading(path):
            return parsed if is_split else one_split(parsed, request)

    (reader, path), *others = found
    parsed = parse(reader, path, request)
    parsed.notes += notes
    dataset = assemble(parsed, request)
    for other, place in others:
        ours, theirs = READERS.name_of(reader), READERS.name_of(other)
        try:
            second = parse(other, place, replace(request, limit=None, with_images=False))
        except (OSError, ValueError) as error:
            logger.warning("The %s labels are read. The %s ones cannot be: %s", ours, theirs, error)
            continue
        if cause := difference(dataset, second, None if reader.has_splits else parsed.entries):
            raise ValueError(
                f"the {ours} labels at {path} and the {theirs} labels at {place} disagree: "
                f"{cause}. Choose with --data-format {ours} or --data-format {theirs}"
            )
    return dataset


def _of_one_split(
    folder: Path, found: list[Found], request: DataOptions, notes: Counter[str]
) -> tuple[list[Found], bool]:
    """Keep one split's label file if there is one per split. Also return whether a split was chosen."""
    peers = [path for reader, path in found if reader is found[0][0]]
    if len(peers) == 1:
        return found, False
    splits = {path: split_named(path.relative_to(folder).as_posix()) for _, path in found}
    if all(splits[path] for path in peers):
        with reading(folder):
            chosen = choose_splits(dict.fromkeys(splits[path] for path in peers), request, notes)
        found = [(reader, path) for reader, path in found if splits[path] in chosen]
        peers = [path for path in peers if splits[path] in chosen]
    if len(peers) > 1:
        listed = ", ".join(str(path.relative_to(folder)) for path in peers[:6])
        raise ValueError(f"{folder} holds several data sets ({listed}); give one as --data")
    return found, True


def _readers(data_format: str | None) -> list[type[Reader]]:
    readers = [READERS[data_format]] if data_format else READERS.values()
    return sorted(readers, key=lambda reader: reader.precedence)


def _labels_at(file: Path, data_format: str | None) -> list[Found]:
    """List the label formats that can read this file, which for an image is none."""
    suffix, readers = file.suffix.lower(), _readers(data_format)
    fitting = readers if data_format else [each for each in readers if suffix in each.suffixes]
    if not fitting and suffix not in SUFFIXES:
        known = ", ".join(dict.fromkeys(end for each in readers for end in each.suffixes))
        fix = f"give a label file ({known}) or a folder, unpacked if it is a zip"
        raise ValueError(f"cannot read {file}; {fix}")
    if len(fitting) > 1:  # if none claims it, the first says what is wrong with it
        fitting = [next((each for each in fitting if each.claims(file)), fitting[0])]
    return [(reader, file) for reader in fitting]


def _labels_in(folder: Path, data_format: str | None) -> list[Found]:
    """Find each format's labels in a folder, with the preferred format first. The list may be empty."""
    found = [(each, path) for each in _readers(data_format) for path in each.found_in(folder)]
    if data_format and not found:
        raise ValueError(f"{folder} has no {data_format} labels; check --data-format")
    if not found:
        refuse_unread_labels(folder)
    return found
