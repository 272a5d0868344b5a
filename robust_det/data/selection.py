"""Decides which images a data set consists of, by the same rules for every format."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from robust_det.core.messages import counted, listed
from robust_det.core.settings import DataOptions
from robust_det.data.entries import Entry
from robust_det.data.images import SUFFIXES, files_under, image_stem
from robust_det.data.locate import LABEL_FOLDER, absolute
from robust_det.data.reader import NO_LABELS, NoLabelsError, Parsed, images_given
from robust_det.data.splits import is_split, kept_splits, split_named, split_of
from robust_det.data.text import fold, identity, read_text, reading


def select_images(parsed: Parsed, request: DataOptions) -> None:
    """Keep the images of one split, find their files, and settle those that have no labels."""
    given = images_given(parsed.source, request)
    entries = entries_under(given, parsed) if given else parsed.entries
    # A folder that has only val or test is not trained on, unless the user names that split.
    is_held_out = all(split_named(entry.split) in ("val", "test") for entry in entries)
    is_folder = not given and absolute(request.data or "").is_dir()
    if is_held_out and is_folder and request.default_split == "train":
        request = replace(request, split=request.split or "train")
    with reading(parsed.source):
        splits = kept_splits((entry.split for entry in entries), request, parsed.notes)
    parsed.entries = [entry for entry in entries if entry.split in splits]
    if request.with_images or not parsed.lists_images:
        parsed.locator.locate(parsed.entries)
    if not (given and given.is_file()):
        _settle_unlabelled(parsed, entries, request)


def chosen_rows(
    count: int, limit: int | None, sample: int | None = None, seed: int = 0
) -> list[int]:
    """Return the first `limit` of `count` rows, or a random `sample` of those in their order."""
    if any(size is not None and size < 1 for size in (limit, sample)):
        raise ValueError("the limit and the sample must be 1 or more")
    # NumPy keeps RandomState's streams the same in every release.
    shuffled = np.random.RandomState(seed % 2**32).permutation(min(count, limit or count))
    return sorted(shuffled[:sample].tolist())


def sample_caveats(count: int, sample: int | None, seed: int) -> tuple[str, ...]:
    """Say how a sample of `count` images was drawn, if it leaves any out."""
    if sample is None or sample >= count:
        return ()
    return (f"The images are a random sample of {sample:,} from {count:,}, with seed {seed}.",)


def entries_under(given: Path, parsed: Parsed) -> list[Entry]:
    """Keep the entries of the images that `--data` names, and the missing ones that belong there."""
    for split in {entry.split for entry in parsed.entries}:  # each may have a folder of its own
        parsed.locator.locate([entry for entry in parsed.entries if entry.split == split])
    inside = [entry for entry in parsed.entries if entry.path and entry.path.is_relative_to(given)]
    if not inside:
        raise NoLabelsError(f"{parsed.source} labels no image of {given}")
    splits = {entry.split for entry in inside}
    of_those_splits = [entry for entry in parsed.entries if entry.split in splits]
    has_all = len(inside) == sum(entry.path is not None for entry in of_those_splits)
    return of_those_splits if has_all and given.is_dir() else inside


def _settle_unlabelled(parsed: Parsed, of_all_splits: list[Entry], request: DataOptions) -> None:
    """Add or leave out the images that lie among the data set's, but that no labels name."""
    images = _unlabelled_images(parsed, of_all_splits)
    if parsed.lists_images or request.unlabelled_images == "skip":
        parsed.notes["images that the labels do not list, left out"] += len(images)
    elif images and request.unlabelled_images is None:
        raise ValueError(
            f"{parsed.source} has no labels for {counted(len(images), 'images')} in "
            f"{images[0].parent} ({listed((image.name for image in images), 3)}). If those show no "
            "object, add --unlabelled-images empty, so that false positives on them count. If "
            "they are not part of the data, add --unlabelled-images skip"
        )
    elif images:
        taken = {entry.id for entry in parsed.entries}
        for image in images:
            key = identity(image.stem)
            key = f"{image.parent.name}/{image.name}" if key in taken else key
            taken.add(key)
            parsed.entries.append(Entry(key, image.name, path=image, note=NO_LABELS))
        # They go among the others, so that --limit takes some of them too.
        parsed.entries.sort(key=lambda entry: entry.path or Path())


def _unlabelled_images(parsed: Parsed, of_all_splits: list[Entry]) -> list[Path]:
    """Return the images beside the labelled ones that belong to this split, but have no labels."""
    used = {(entry.path.parent, entry.path.stem) for entry in parsed.entries if entry.path}
    homes = sorted({home for home, _ in used})
    images = [image for home in homes for image in files_under(home, SUFFIXES, depth=0)]
    # A file of a labelled image's stem is its mask, or a copy in another format.
    images = [image for image in images if (image.parent, image.stem) not in used]
    splits = {split_named(entry.split) for entry in parsed.entries} - {""}
    if not images:
        return images
    # A folder that holds the labels of several splits is not one split's, whatever its name.
    holds_all_labels = (
        len(of_all_splits) > len(parsed.entries) and absolute(parsed.source).parent == homes[0]
    )
    if split_of(homes[0].parts[-2:]) in splits and not holds_all_labels:
        return images
    # One folder may hold the images of all the splits.
    names = [entry.name for entry in of_all_splits if not entry.path]
    if not parsed.lists_images:
        names += _named_by_other_splits(absolute(parsed.entries[0].label_file or parsed.source))
    stems = {fold(image_stem(name)) for name in names}
    return [image for image in images if fold(image.stem) not in stems]


def _named_by_other_splits(labels: Path) -> Iterator[str]:
    """Yield the images that are named by the label files around this one, where those are of a split."""
    root = labels.parent
    while LABEL_FOLDER.fullmatch(root.name) or is_split(root.name):
        root = root.parent
    for file in files_under(root, [labels.suffix.lower()], depth=2):
        if split_of(file.relative_to(root).parts):
            is_table = file.suffix.lower() in (".csv", ".tsv")
            yield from re.split(r'[,;\t|"\r\n]+', read_text(file)) if is_table else [file.stem]
