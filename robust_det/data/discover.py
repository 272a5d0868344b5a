"""Works out what kind of data a path holds."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from robust_det.core.options import warn_ignored
from robust_det.core.registry import READERS
from robust_det.core.settings import DataOptions
from robust_det.data.assemble import assemble
from robust_det.data.conflicts import difference, refuse_unread_labels, refuse_videos
from robust_det.data.dataset import Dataset
from robust_det.data.entries import Entry
from robust_det.data.images import SUFFIXES, files_under
from robust_det.data.locate import IMAGE_FOLDER, LABEL_FOLDER, Locator, absolute
from robust_det.data.reader import NoLabelsError, Parsed, Reader
from robust_det.data.selection import entries_under
from robust_det.data.splits import choose_splits, is_split, split_of
from robust_det.data.text import reading
from robust_det.data.val2017 import read_val2017

SAMPLE = Path(__file__).with_name("photos") / "instances.json"
logger = logging.getLogger(__name__)


class Labels(NamedTuple):
    """A file or folder of labels, with the split that its path names."""

    reader: type[Reader]
    path: Path
    split: str = ""

    def parse(self, request: DataOptions) -> Parsed:
        parsed = self.reader.parse(self.path, request)
        for entry in parsed.entries:
            entry.split = entry.split or self.split
        return parsed


@DataOptions.as_keywords
def load_dataset(
    data: str | Path | None = None,
    images: str | Path | None = None,
    limit: int | None = None,
    **options: object,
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
    """Read the data set that the options name: a bundled or downloaded one, a file or a folder."""
    if request.images is not None and not absolute(request.images).is_dir():
        raise FileNotFoundError(f"there is no folder {request.images}; check --images")
    if request.data_format is not None and request.data_format not in READERS:
        raise READERS.unknown(request.data_format)
    path = Path(request.data or "sample").expanduser()
    is_sample = request.data is None or (str(path) == "sample" and not path.exists())
    if is_sample or str(path) == "coco-val2017":
        request.warn_if_given(["split", "data_format"], f"{path} has only one")
        request = replace(request, data=None, split=None)
        if not is_sample:
            return read_val2017(request)
        return replace(assemble(READERS["coco"].parse(SAMPLE, request), request), source="sample")
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}; check --data")
    if request.with_images and not request.images:
        refuse_videos(path)
    if path.is_file() and path.suffix.lower() not in SUFFIXES:
        return _read_file(path, request)
    if labels := (path.is_dir() and _labels_in(path, request)) or _labels_beside(path, request):
        return _read(labels, request)
    if request.data_format:
        raise ValueError(
            f"{path} has no {request.data_format} labels; check --data-format, or give a label file "
            "as --data to see what is wrong with it"
        )
    refuse_unread_labels(path, [folder for home in _homes(path) for folder in _label_folders(home)])
    request.warn_if_given(["images"], f"{path} has no labels that name images")
    return _unlabelled(path, request)


def as_dataset(
    data: object,
    limit: int | None = None,
    data_classes: Sequence[str | None] | None = None,
    channels: Collection[int] = (3,),
) -> Dataset:
    """Convert anything that `evaluate` takes as its data to a `Dataset`.

    Args:
        data: what `load_dataset` takes, a `Dataset` or a torch `Subset` of one, or (image, target) pairs.
        limit: how many images to take.
        data_classes: the name of each label of the pairs.
        channels: the numbers of channels that the pairs' images may keep.

    Examples:
        >>> len(as_dataset(None, limit=2))
        2
    """
    from robust_det.data.in_memory import from_pairs, unwrapped  # it imports torch

    data = unwrapped(data)
    if isinstance(data, Dataset):
        dataset = data.head(limit)
    elif data is None or isinstance(data, str | os.PathLike):
        dataset = load_dataset(None if data is None else os.fspath(data), limit=limit)
    else:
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
    root = path if path.is_dir() else path.parent
    entries = []
    for key, file in enumerate(files_under(path, SUFFIXES), 1):
        name = file.relative_to(root)
        entries.append(Entry(key, name.as_posix(), path=file, split=split_of(name.parts[:-1])))
    parsed = Parsed(path, entries, [], {}, Counter(), Locator([root]))
    return replace(assemble(parsed, replace(request, with_images=True)), labelled=False)


def _read_file(file: Path, request: DataOptions) -> Dataset:
    """Read a label file, with the reader that recognises it."""
    suffix = file.suffix.lower()
    readers = _readers(request)
    fitting = [reader for reader in readers if request.data_format or suffix in reader.suffixes]
    if not fitting:
        known = ", ".join(dict.fromkeys(end for reader in readers for end in reader.suffixes))
        raise ValueError(
            f"cannot read {file}; give a label file ({known}) or a folder, unpacked if it is a zip"
        )
    # If none claims it, the first says what is wrong with it.
    reader = next((reader for reader in fitting if reader.claims(file)), fitting[0])
    return _read([Labels(reader, file, split_of([file.stem]))], request)


def _read(candidates: list[Labels], request: DataOptions) -> Dataset:
    """Read the labels of the first format, and check that those of the others agree with them."""
    notes = Counter[str]()
    labels, *others = _of_one_split(candidates, request, notes)
    try:
        parsed = labels.parse(request)
    except NoLabelsError:
        # A data.yaml or a list of classes may come with labels of another format.
        folder = labels.path if labels.path.is_dir() else labels.path.parent
        nearby = _labels_in(folder, request)
        if others := [
            other for other in nearby if other.reader.precedence > labels.reader.precedence
        ]:
            return _read(others, replace(request, data=str(folder)))
        raise
    parsed.notes += notes
    dataset = assemble(parsed, request)
    if not dataset.samples[0].path:
        request.warn_if_given(["images", "skip_unreadable"], "only the labels are read")
    for other in others:
        first = READERS.name_of(labels.reader)
        second = READERS.name_of(other.reader)
        try:
            cause = difference(dataset, parsed, other.parse(replace(request, with_images=False)))
        except (OSError, ValueError) as error:
            logger.warning(
                "The %s labels are read. The %s ones cannot be: %s", first, second, error
            )
            continue
        if cause:
            raise ValueError(
                f"the {first} labels at {labels.path} and the {second} labels at {other.path} "
                f"disagree: {cause}. Choose with --data-format {first} or --data-format {second}"
            )
    return dataset


def _of_one_split(
    candidates: list[Labels], request: DataOptions, notes: Counter[str]
) -> list[Labels]:
    """Keep the labels of one split, where the first format has a file or a folder for each."""
    peers = [labels for labels in candidates if labels.reader is candidates[0].reader]
    if len(peers) == 1:
        return candidates
    if all(labels.split for labels in peers):
        with reading(request.data):
            chosen = choose_splits(dict.fromkeys(labels.split for labels in peers), request, notes)
        candidates = [labels for labels in candidates if labels.split in chosen]
        peers = [labels for labels in peers if labels.split in chosen]
    # COCO's download has a file of keypoints beside each file of instances.
    stems = [labels.path.stem for labels in peers if "instances" in labels.path.stem]
    twins = {stem.replace("instances", "person_keypoints") for stem in stems}
    candidates = [labels for labels in candidates if labels.path.stem not in twins]
    peers = [labels for labels in peers if labels in candidates]
    if len(peers) > 1:
        paths = ", ".join(os.path.relpath(labels.path, request.data) for labels in peers[:6])
        raise ValueError(f"{request.data} has several data sets ({paths}); give one as --data")
    return candidates


def _readers(request: DataOptions) -> list[type[Reader]]:
    readers = [READERS[request.data_format]] if request.data_format else READERS.values()
    return sorted(readers, key=lambda reader: reader.precedence)


def _labels_in(folder: Path, request: DataOptions, depth: int = 3) -> list[Labels]:
    """Find each format's labels in a folder, with the preferred format first."""
    return [
        Labels(reader, path, split_of(path.relative_to(folder).parts))
        for reader in _readers(request)
        for path in reader.found_in(folder, depth)
    ]


def _labels_beside(images: Path, request: DataOptions) -> list[Labels]:
    """Find the labels of an image or a folder of images, in the nearest folder above that has any."""
    for home in _homes(images):
        split = split_of(absolute(images).relative_to(absolute(home)).parts)
        nearby = _labels_in(home, request, depth=0)
        for folder in _label_folders(home):
            for labels in _labels_in(folder, request):
                nearby.append(labels._replace(split=labels.split or split_of([folder.name])))
        fitting = []
        for labels in sorted(nearby, key=lambda labels: labels.reader.precedence):
            if not split or labels.split in ("", split):
                with suppress(NoLabelsError):
                    entries_under(absolute(images), labels.parse(request))
                    fitting.append(labels)
        if fitting:
            return fitting
    return []


def _homes(images: Path) -> Iterator[Path]:
    """Yield the folders above an image or a folder of images, as far as they may be one data set's."""
    home = images
    for step, folder in enumerate(absolute(images).parents[:4]):
        home = Path(os.path.normpath(home / ".."))
        yield home
        holds_only_images = step == 0 and (images.is_file() or is_split(absolute(images).name))
        if not (holds_only_images or IMAGE_FOLDER.fullmatch(folder.name) or is_split(folder.name)):
            return


def _label_folders(home: Path) -> list[Path]:
    return sorted(folder for folder in home.glob("*/") if LABEL_FOLDER.fullmatch(folder.name))
