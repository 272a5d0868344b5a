"""Works out what kind of data a path holds."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from robust_det.core.registry import READERS
from robust_det.data.agreement import difference
from robust_det.data.assemble import assemble
from robust_det.data.dataset import Dataset
from robust_det.data.images import SUFFIXES, files_under
from robust_det.data.locate import Locator
from robust_det.data.reader import Entry, Parsed, Reader, Request
from robust_det.data.unread import refuse_unread_labels, warn_of_labels_nearby
from robust_det.data.val2017 import read_val2017

SAMPLE = Path(__file__).with_name("photos") / "instances.json"
logger = logging.getLogger(__name__)
Found = tuple[type[Reader], Path]


def load_dataset(
    data: str | Path | None = None,
    images: str | Path | None = None,
    limit: int | None = None,
    *,
    split: str | None = None,
    with_images: bool = True,
    data_format: str | None = None,
    skip_unreadable: bool = False,
) -> Dataset:
    """Read and check a data set.

    Args:
        data: a label file, a folder, "coco-val2017", or by default the bundled sample.
        images: the folder of the images.
        limit: how many images to take, from the first.
        split: for YOLO and Darknet, such as "val" or "val,test".
        with_images: False reads only the labels, which is enough for scoring detections.
        data_format: such as "voc", where a folder holds several formats that disagree.
        skip_unreadable: leave out the images that are missing or do not decode, and say so.

    Examples:
        >>> print(load_dataset().summary())
        sample: 4 images, 6 boxes in 5 classes
    """
    if images is not None and not Path(images).expanduser().is_dir():
        raise FileNotFoundError(f"there is no folder {images}; check --images")
    if data_format is not None and data_format not in READERS:
        raise READERS.unknown(data_format)
    request = Request(images, limit, split, with_images, skip_unreadable)
    is_sample = data is None or (str(data) == "sample" and not Path(data).exists())
    if is_sample or str(data) == "coco-val2017":
        for flag in filter(None, [split and "--split", data_format and "--data-format"]):
            logger.warning("%s has no effect on %s.", flag, data or "the sample")
        if not is_sample:
            return read_val2017(request)
        return replace(assemble(READERS["coco"].parse(SAMPLE, request), request), source="sample")
    path = Path(str(data)).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}; check --data")
    found = (_labels_in if path.is_dir() else _labels_at)(path, data_format)
    if split and not (found and found[0][0].has_splits):
        raise ValueError("--split is for YOLO and Darknet; give the split's own file as --data")
    dataset = _read(found, request) if found else _unlabelled(path, request)
    if not found:
        warn_of_labels_nearby(path)
    if images and not (found and dataset.samples[0].path):
        why = "only the labels are read" if found else f"{path} has no labels that name images"
        logger.warning("--images has no effect: %s.", why)
    if skip_unreadable and not dataset.samples[0].path:
        logger.warning("--skip-unreadable has no effect: only the labels are read.")
    return dataset


def split_of(data: object, split: str, data_format: str | None = None) -> str | None:
    """`split` where `data` names a file or folder that has several, and else None."""
    path = Path(data).expanduser() if isinstance(data, str | os.PathLike) else None
    if path is None or not path.exists():
        return None
    found = (_labels_in if path.is_dir() else _labels_at)(path, data_format)
    return split if found and found[0][0].has_splits else None


def as_dataset(
    data: object, limit: int | None = None, data_classes: Sequence[str | None] | None = None
) -> Dataset:
    """Whatever `evaluate` takes as its data.

    Args:
        data: what `load_dataset` takes, a `Dataset`, or (image, target) pairs.
        limit: how many images to take.
        data_classes: the name of each label of the pairs.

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

    Examples:
        >>> read_folder("photos").labelled
        False
    """
    return _unlabelled(Path(path), Request(limit=limit))


def _unlabelled(path: Path, request: Request) -> Dataset:
    root, files = (path, files_under(path, SUFFIXES)) if path.is_dir() else (path.parent, [path])
    names = (file.relative_to(root).as_posix() for file in files)
    entries = [Entry(n, name, path=root / name) for n, name in enumerate(names, 1)]
    parsed = Parsed(path, entries, [], {}, Counter(), Locator([root]))
    return replace(assemble(parsed, replace(request, with_images=True)), labelled=False)


def _read(found: list[Found], request: Request) -> Dataset:
    """The first, once the others are seen to state the same."""
    (reader, path), *others = found
    parsed = reader.parse(path, request)
    dataset = assemble(parsed, request)
    for other, place in others:
        ours, theirs = READERS.name_of(reader), READERS.name_of(other)
        try:
            second = other.parse(place, Request(request.images, with_images=False))
        except (OSError, ValueError) as error:
            logger.warning("The %s labels are read. The %s ones cannot be: %s", ours, theirs, error)
            continue
        if cause := difference(dataset, second, None if reader.has_splits else parsed.entries):
            raise ValueError(
                f"the {ours} labels at {path} and the {theirs} labels at {place} disagree: "
                f"{cause}. Which are meant? Say --data-format {ours} or --data-format {theirs}"
            )
    return dataset


def _readers(data_format: str | None) -> list[type[Reader]]:
    readers = [READERS[data_format]] if data_format else READERS.values()
    return sorted(readers, key=lambda reader: reader.precedence)


def _labels_at(file: Path, data_format: str | None) -> list[Found]:
    """None for an image."""
    suffix, readers = file.suffix.lower(), _readers(data_format)
    fitting = readers if data_format else [each for each in readers if suffix in each.suffixes]
    if not fitting and suffix not in SUFFIXES:
        known = ", ".join(dict.fromkeys(end for each in readers for end in each.suffixes))
        mend = f"give a label file ({known}) or a folder, unpacked if it is a zip"
        raise ValueError(f"cannot read {file}; {mend}")
    if len(fitting) > 1:  # if none claims it, the first says what is wrong with it
        fitting = [next((each for each in fitting if each.claims(file)), fitting[0])]
    return [(reader, file) for reader in fitting]


def _labels_in(folder: Path, data_format: str | None) -> list[Found]:
    """Each format's labels, with the ones to read first. None where it has no labels."""
    found = [(each, path) for each in _readers(data_format) for path in each.found_in(folder)]
    if data_format and not found:
        raise ValueError(f"{folder} has no {data_format} labels; check --data-format")
    if not found:
        refuse_unread_labels(folder)
    if len(peers := [path for reader, path in found if reader is found[0][0]]) > 1:
        listed = ", ".join(str(path.relative_to(folder)) for path in peers[:6])
        raise ValueError(f"{folder} holds several data sets ({listed}); give one as --data")
    return found
