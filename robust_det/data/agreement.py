"""Whether two formats in one folder state the same objects."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from robust_det.core.instances import from_xywh
from robust_det.data.assemble import to_sample
from robust_det.data.dataset import Dataset, Sample
from robust_det.data.images import SUFFIXES, portable
from robust_det.data.locate import fold
from robust_det.data.reader import Entry, Parsed

_SLACK = 2.0  # pixels; converters round, and VOC counts from 1


def difference(dataset: Dataset, other: Parsed, listed: list[Entry] | None) -> str | None:
    """The first that is found. `listed` are all the data set's images, unless it is one split."""
    theirs = defaultdict(list)
    for entry in other.entries:
        theirs[_stem(entry.name)].append(entry)
    for sample in dataset.samples:
        twins = theirs.get(_stem(sample.name), [])
        found = [_between(sample, dataset.classes, twin, other.classes) for twin in twins]
        if found and all(found):
            return found[0]
    known = set(theirs) if listed is None else {_stem(entry.name) for entry in listed}
    extra = (entry for entry in other.entries if entry.boxes and _stem(entry.name) not in known)
    return next((f"only the second labels {entry.name}" for entry in extra), None)


def _stem(name: str) -> str:
    path = portable(name)
    return fold(path.stem if path.suffix.lower() in SUFFIXES else path.name)


def _between(sample: Sample, names: list[str], entry: Entry, its_names: list[str]) -> str | None:
    size = (sample.width, sample.height) if sample.width else entry.size
    relative = entry.relative or any(box.is_fraction and all(box[2:4]) for box in entry.boxes)
    if relative and size is None:
        return None  # nothing to compare them by
    twin = to_sample(replace(entry, size=size, relative=relative), len(its_names), Counter())
    sides = ("first", sample, names), ("second", twin, its_names)
    for (which, one, classes), (_, other, other_classes) in (sides, sides[::-1]):
        corners = from_xywh(other.boxes)
        kinds = np.array([fold(other_classes[each]) for each in other.categories], dtype=str)
        # Some formats cannot mark a crowd, and drop it or keep it as an object.
        for box, category in zip(one.boxes[~one.crowd], one.categories[~one.crowd], strict=True):
            near = np.abs(corners - from_xywh(box)).max(1, initial=0) <= _SLACK
            if not (near & (kinds == fold(classes[category]))).any():
                place = f"at x {box[0]:.0f}, y {box[1]:.0f} in {sample.name}"
                return f"only the {which} has a {classes[category]} {place}"
    return None
