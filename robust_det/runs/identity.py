"""Compares the hashes of the code and values that made a folder's records with the current ones."""

import re
from collections.abc import Container, Mapping
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from robust_det.runs.schema import Identity

T = TypeVar("T")
_BY_PATH = ("code", "raw_code", "values", "built_in", "releases", "probes")


class Differences(NamedTuple):
    """The paths at which two identities differ."""

    code: list[str]
    values: list[str]


def differences(old: Identity, new: Identity) -> Differences:
    """Compare the parts that both identities have, leaving out what the run itself changes."""
    shared = part_names(old) & part_names(new)
    older = {part for part in shared if old.releases.get(part) != new.releases.get(part)}
    # Another release may have added or renamed the attributes of a built-in object.
    owners = {path.removesuffix(".class") for path in new.built_in if part_of(path) in older}
    ignored = set(old.volatile) | (_attributes(old, owners) ^ _attributes(new, owners))

    def differing(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
        paths = [path for path in {**before, **after} if before.get(path) != after.get(path)]
        return [p for p in paths if part_of(p) in shared and ignored.isdisjoint(prefixes(p))]

    # Format 2 had only first revisions. It hashed our class names, also into a module's code.
    unnamed = [path for path in new.built_in if part_of(path) not in old.releases]
    first_revisions = {path: re.sub(r"\d+$", "1", new.built_in[path]) for path in unnamed}
    hashed = {*unnamed, *(f"{prefix}.code" for path in unnamed for prefix in prefixes(path))}
    code = differing(old.built_in | first_revisions, new.built_in)
    # It also hashed docstrings.
    hashed |= {path for path, each in new.raw_code.items() if old.code.get(path) == each}
    code += [path for path in differing(old.code, new.code) if path not in hashed]
    values = [path for path in differing(old.values, new.values) if path not in owners]
    return Differences(code, values)


def _attributes(identity: Identity, owners: Container[str]) -> set[str]:
    """Return the paths of the attributes of the objects at the paths `owners`."""
    paths = {**identity.code, **identity.values, **identity.built_in}
    every = {prefix for path in paths for prefix in prefixes(path)}
    return {prefix for prefix in every if prefix.rpartition(".")[0] in owners}


def part_names(identity: Identity) -> set[str]:
    return set(map(part_of, {**identity.code, **identity.values, **identity.built_in}))


def without(identity: Identity, parts: Container[str]) -> Identity:
    """Return the identity without these parts."""

    def others(by_path: Mapping[str, T]) -> dict[str, T]:
        return {path: each for path, each in by_path.items() if part_of(path) not in parts}

    return replace(identity, **{kind: others(getattr(identity, kind)) for kind in _BY_PATH})


def merged(stored: Identity, current: Identity) -> Identity:
    """Update a folder's code hashes, keeping those of attacks that the present command does not run."""
    absent = without(stored, part_names(current))
    joined = {kind: getattr(absent, kind) | getattr(current, kind) for kind in _BY_PATH}
    return replace(stored, **joined | {"probes": current.probes | stored.probes})


def part_of(path: str) -> str:
    return path.partition(".")[0]


def prefixes(path: str) -> list[str]:
    pieces = path.split(".")
    return [".".join(pieces[:count]) for count in range(1, len(pieces) + 1)]


def attack_part(key: str) -> str:
    """Return the name of the part that holds an attack's hashes."""
    return f"attack {key.replace('.', '_')}"


def are_same_attack(one: Identity, key: str, other: Identity, other_key: str) -> bool:
    """Check that two runs' attacks had the same code and values, as far as their hashes tell."""

    def alone(identity: Identity, part: str) -> Identity:
        def renamed(by_path: Mapping[str, T]) -> dict[str, T]:
            own = (path for path in by_path if part_of(path) == part)
            return {"attack" + path.removeprefix(part): by_path[path] for path in own}

        own = replace(identity, **{kind: renamed(getattr(identity, kind)) for kind in _BY_PATH})
        return replace(own, volatile=list(renamed(dict.fromkeys(identity.volatile))))

    ours, theirs = alone(one, attack_part(key)), alone(other, attack_part(other_key))
    if key != other_key and not (ours.code or theirs.code):
        # A hash covers its path too. A built-in attack's options are in its name anyway.
        return ours.built_in == theirs.built_in
    older, newer = sorted([ours, theirs], key=lambda identity: bool(identity.releases))
    code, values = differences(replace(older, volatile=ours.volatile + theirs.volatile), newer)
    if "attack.objective" in newer.built_in:  # which holds the labels of its own model
        values = [path for path in values if not path.startswith("attack.objective.")]
    return not code and not values
