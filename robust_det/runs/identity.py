"""Whether the objects of this launch are those that made a folder's records, as far as hashes tell."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping

from robust_det.core.fingerprint import Fingerprint
from robust_det.detectors.detector import Detector
from robust_det.runs.schema import Identity


def deployment(detector: Detector) -> dict[str, object]:
    """All that decides a detector's answers."""
    return {
        "adapter": detector.adapter,
        "defenses": tuple(detector.defenses),
        "preprocessing": detector.preprocessing,
    }


def identify(parts: Mapping[str, object]) -> Identity:
    """A hash for each path into each part. What lies within a torch module is hashed together."""
    identity = Identity()
    for name, part in parts.items():
        found = Fingerprint({name: part})
        for hashes, contents in ((identity.code, found.code), (identity.values, found.values)):
            digests: dict[str, hashlib._Hash] = defaultdict(hashlib.sha256)
            for path, value in contents.items():
                module = next(filter(found.modules.__contains__, _prefixes(path)), path)
                digests[module].update(repr((path, value)).encode())
            hashes |= {path: digest.hexdigest()[:12] for path, digest in digests.items()}
    return identity


def changed_paths(
    old: Mapping[str, str], new: Mapping[str, str], volatile: Iterable[str]
) -> list[str]:
    """Among the parts that both have."""
    shared = set(map(_part, old)) & set(map(_part, new))
    ignored = set(volatile)
    return [
        path
        for path in {**old, **new}
        if _part(path) in shared and old.get(path) != new.get(path)
        if ignored.isdisjoint(_prefixes(path))
    ]


def merged(stored: Identity, current: Identity) -> Identity:
    """The current hashes, and the stored ones of the parts that this launch lacks."""
    present = set(map(_part, {**current.code, **current.values}))

    def absent(hashes: Mapping[str, str]) -> dict[str, str]:
        return {p: h for p, h in hashes.items() if _part(p) not in present}

    code, values = absent(stored.code) | current.code, absent(stored.values) | current.values
    return Identity(code, values, stored.volatile, current.probes | stored.probes)


def _part(path: str) -> str:
    return path.partition(".")[0]


def _prefixes(path: str) -> list[str]:
    pieces = path.split(".")
    return [".".join(pieces[:count]) for count in range(1, len(pieces) + 1)]
