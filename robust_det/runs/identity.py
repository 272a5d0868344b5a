"""Whether the objects of this launch are those that made a folder's records, as far as hashes tell."""

import hashlib
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from robust_det.core.fingerprint import Fingerprint
from robust_det.detectors.detector import Detector
from robust_det.runs.schema import Identity

T = TypeVar("T")


def deployment(detector: Detector) -> dict[str, object]:
    """All that decides a detector's answers."""
    return {
        "adapter": detector.adapter,
        "defenses": tuple(detector.defenses),
        "preprocessing": detector.preprocessing,
    }


def identify(parts: Mapping[str, object]) -> Identity:
    """A hash for each path into each part."""
    identity = Identity()
    for name, part in parts.items():
        found = Fingerprint({name: part})
        identity.code |= _hashes(found.code, found.modules, "code")
        identity.values |= _hashes(found.values, found.modules, "attributes")
        identity.values |= _hashes(found.arrays, found.modules, "weights")
        identity.surroundings |= _hashes(found.surroundings(), found.modules, "surroundings")
    return identity


def _hashes(contents: Mapping[str, object], modules: Container[str], kind: str) -> dict[str, str]:
    """Within a torch module, all of one kind share a hash. A counter there then hides no weight."""
    groups = defaultdict(list)
    for path, value in contents.items():
        module = next((each for each in _prefixes(path) if each in modules), None)
        groups[f"{module}.{kind}" if module else path].append((path, value))
    return {
        path: hashlib.sha256(repr(group).encode()).hexdigest()[:12]
        for path, group in groups.items()
    }


class Changes(NamedTuple):
    """The paths that differ, in the parts that both identities have."""

    code: list[str]
    values: list[str]
    surroundings: list[str]


def changes(old: Identity, new: Identity) -> Changes:
    shared, volatile = part_names(old) & part_names(new), set(old.volatile)

    def differing(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
        paths = [path for path in {**before, **after} if before.get(path) != after.get(path)]
        return [p for p in paths if part_of(p) in shared and volatile.isdisjoint(_prefixes(p))]

    return Changes(*(differing(getattr(old, kind), getattr(new, kind)) for kind in Changes._fields))


def part_names(identity: Identity) -> set[str]:
    return set(map(part_of, {**identity.code, **identity.values}))


def without(identity: Identity, parts: Container[str]) -> Identity:
    """What it says of the other parts."""

    def others(by_path: Mapping[str, T]) -> dict[str, T]:
        return {path: each for path, each in by_path.items() if part_of(path) not in parts}

    kinds = *Changes._fields, "probes"
    return replace(identity, **{kind: others(getattr(identity, kind)) for kind in kinds})


def merged(stored: Identity, current: Identity) -> Identity:
    """The current hashes, and the stored ones of the parts that this launch lacks."""
    absent = without(stored, part_names(current))
    hashes = {kind: getattr(absent, kind) | getattr(current, kind) for kind in Changes._fields}
    return Identity(**hashes, volatile=stored.volatile, probes=current.probes | stored.probes)


def part_of(path: str) -> str:
    return path.partition(".")[0]


def _prefixes(path: str) -> list[str]:
    pieces = path.split(".")
    return [".".join(pieces[:count]) for count in range(1, len(pieces) + 1)]
