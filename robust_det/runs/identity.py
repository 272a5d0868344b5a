"""Compares the hashes of the code and values that made a folder's contents with the current ones."""

from collections.abc import Mapping

from robust_det.runs.schema import Identity

CODE = "the code of "
REVISION = "the revision of "
_VOLATILE = ""  # in place of the hash of a value that the job itself changes, such as a counter


def changed_names(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Return the names whose hashes differ, with those of code first.

    A name on only one side is no change, since another release of a library may add an attribute.
    """
    shared = [name for name in old if name in new and _VOLATILE not in (old[name], new[name])]
    changed = [name for name in shared if old[name] != new[name]]
    return sorted(changed, key=is_code, reverse=True)


def is_code(name: str) -> bool:
    return name.startswith((CODE, REVISION))


def marked_volatile(start: Identity, end: Identity) -> Identity:
    """Return the identity from a job's start, with a mark on each value that the job has changed."""
    marked = {}
    for part, hashes in start.items():
        changed = changed_names(hashes, end.get(part, {}))
        marked[part] = hashes | {name: _VOLATILE for name in changed if not is_code(name)}
    return marked


def merged(stored: Identity, current: Identity) -> Identity:
    """Bring a folder's identity up to date. It keeps its marks, and the parts that are not run now."""
    result = dict(stored)
    for part, hashes in current.items():
        marks = {name: value for name, value in stored.get(part, {}).items() if value == _VOLATILE}
        result[part] = hashes | marks
    return result


def attack_part(key: str) -> str:
    """Return the name of the part that holds an attack's hashes."""
    return f"attack {key.replace('.', '_')}"
