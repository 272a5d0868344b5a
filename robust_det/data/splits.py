"""Recognises the splits of a data set by their names, and chooses among them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from robust_det.core.settings import DataOptions

LEFT_OUT = "splits ({}) left out; --split chooses"
_WORD = re.compile(
    r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?:set|data|images|annotations)?(?![a-z])"
)
# These are other things too, as in test-dev, so they count only as a whole name.
_SYNONYMS = {"eval": "val", "evaluation": "val", "dev": "val", "holdout": "test"}


def split_named(name: str) -> str:
    """Return the split that a name such as `valid` or `instances_val2017` stands for, or ""."""
    splits = set(_WORD.findall(name.lower()))
    return splits.pop() if len(splits) == 1 else _SYNONYMS.get(name.lower(), "")


def is_split(name: str) -> bool:
    """Check whether a name is nothing but a split's, such as `valid` or `val2017`."""
    return bool(_WORD.fullmatch(name.lower().rstrip("0123456789_-")))


def split_of(names: Iterable[str]) -> str:
    """Return the split of a path's parts: the first that is only a split's name, or else the last with one."""
    split = ""
    for name in filter(split_named, names):
        split = split_named(name)
        if is_split(name):
            break
    return split


def kept_splits(splits: Iterable[str], request: DataOptions, notes: Counter[str]) -> list[str]:
    """Given the split of each image, or "" where it has none, return those to keep."""
    counts = Counter(splits)
    named = list(filter(None, counts))
    if request.split == "all" or (len(counts) < 2 and not request.split):
        return list(counts)
    if len(named) == 1 and not request.split:
        # The others may be another split, or the one may be a class, such as trains.
        raise ValueError(
            f"some of its images are in the split {named[0]!r}, and the others in none that is known. "
            f"Give --split {named[0]}, --split all, or one folder as --data"
        )
    if not named:
        raise ValueError("it has no splits; drop --split, or give the split's own file as --data")
    notes["images of no split, left out"] += counts[""]
    return choose_splits(named, request, notes)


def choose_splits(
    available: Collection[str], request: DataOptions, notes: Counter[str]
) -> list[str]:
    """Return those of the `available` splits that are asked for, or else the default one."""
    canonical = {name: split_named(name) or name.lower() for name in available}
    wanted = [request.default_split]
    if request.split == "all":
        return list(available)
    if request.split == "trainval" and "trainval" not in canonical.values():
        wanted = ["train", "val"] if "val" in canonical.values() else ["train"]
    elif request.split:
        wanted = [split_named(name) or name.strip() for name in request.split.lower().split(",")]
    elif wanted == ["val"] and len(available) == 1:
        return list(available)
    elif wanted == ["val"] and {"val", "test"}.intersection(canonical.values()) == {"test"}:
        wanted = ["test"]
    if missing := [name for name in wanted if name not in canonical.values()]:
        has = ", ".join(available) or "none"
        raise ValueError(f"it has no split {missing[0]!r}; it has {has}. Choose with --split")
    chosen = [name for split in wanted for name in available if canonical[name] == split]
    if not request.split:
        notes.update(LEFT_OUT.format(canonical[name]) for name in available if name not in chosen)
    return chosen
