"""The records of a run: appended one by one, and indexed so that few are in memory at a time."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from robust_det.metrics.matching import Matches
from robust_det.metrics.selection import View
from robust_det.runs.folder import RunFolder, new_id
from robust_det.runs.migration import is_unsealed
from robust_det.runs.schema import CLEAN, Job, Manifest, Record, Scored

_SEAL = re.compile(rb',"seal":"([0-9a-f]{16})"\}')
_SEAL_LENGTH = len(b',"seal":""}') + 16
_DECODER = msgspec.json.Decoder(Record)


class _Head(msgspec.Struct):
    """What the index needs of a record."""

    attack: str
    image: int
    score: float
    scores: msgspec.Raw
    matches: msgspec.Raw
    view: msgspec.Raw = msgspec.Raw(b"")
    basis: str = ""
    error: str | None = None


class Location(NamedTuple):
    path: Path
    offset: int
    score: float
    failed: bool
    digest: bytes  # of what later rounds read


def as_matches(scored: Scored, objects: np.ndarray) -> Matches:
    labels = np.array(scored.labels, np.int32)
    bits = np.array(scored.matches, np.int32)
    return Matches(labels, np.array(scored.scores, np.float64), bits, objects)


def attackers_view(record: Record, scored: Matches) -> View:
    """Return the matches as the attacker saw them in each draw, which may be as they were `scored`."""

    def one_draw(draw: Record) -> View:
        view = draw.view
        failed = draw.error is not None
        if view is not None:
            return View(as_matches(view, np.array(view.objects, np.int64)), view.score, failed)
        matches = scored if draw is record else as_matches(draw, scored.objects)
        return View(matches, draw.score, failed)

    return View.mean([one_draw(draw) for draw in (record, *record.draws)])


class Records:
    """An index of a run's records. Damaged or foreign lines count as missing, and are `rejected`."""

    def __init__(self, folder: RunFolder, manifest: Manifest) -> None:
        self._folder = folder.path / "records"
        self._manifest = manifest
        self._ids = {CLEAN: manifest.id}
        for job in manifest.attacks:
            self._ids |= {job.round_key(index): job.id for index in range(job.traits.rounds)}
        self._places: dict[tuple[str, str], dict[int, Location]] = defaultdict(dict)
        self._read_up_to: dict[Path, tuple[int, int]] = defaultdict(lambda: (0, 0))
        self.rejected: list[str] = []

    def refresh(self) -> "Records":
        """Index what has been written since the last call."""
        for path in sorted(self._folder.glob("*.jsonl"), key=self._age):
            may_lack_seal = is_unsealed(path, self._manifest)
            offset, number = self._read_up_to[path]
            with path.open("rb") as file:
                file.seek(offset)
                # A last line without a newline was cut short by a kill or a full disk.
                while (line := file.readline()).endswith(b"\n"):
                    number += 1
                    if problem := line.strip() and self._add(
                        line.strip(), path, offset, may_lack_seal
                    ):
                        self.rejected.append(f"records/{path.name}, line {number}, {problem}")
                    offset += len(line)
            self._read_up_to[path] = offset, number
        return self

    def places(self, key: str, basis: str = "") -> dict[int, Location]:
        return self._places[key, basis]

    def rounds(self, job: Job) -> Iterator[tuple[str, dict[int, Location]]]:
        """Yield each round's basis and records, skipping those built on outdated earlier rounds."""
        basis = ""
        for index in range(job.traits.rounds):
            locations = self.places(job.round_key(index), basis)
            yield basis, locations
            digests = b"".join(locations[image].digest for image in sorted(locations))
            basis = hashlib.sha256(basis.encode() + digests).hexdigest()[:16]

    def results(self, job: Job) -> dict[int, Location]:
        """Return the records of a job's last round, which are the ones that are scored."""
        return [locations for _, locations in self.rounds(job)][-1]

    def count_done(self, job: Job) -> int:
        """Count the finished images of all rounds. A round that was not needed counts as finished."""
        counts = [
            sum(not location.failed for location in locations.values())
            for _, locations in self.rounds(job)
        ]
        return max(sum(counts), counts[-1] * len(counts))

    def read(self, location: Location) -> Record:
        (record,) = self.read_each([location])
        return record

    def read_each(self, locations: Iterable[Location]) -> Iterator[Record]:
        for path, in_one_file in groupby(locations, attrgetter("path")):
            with path.open("rb") as file:
                for location in in_one_file:
                    file.seek(location.offset)
                    yield _DECODER.decode(file.readline())

    @contextmanager
    def appending(self) -> Iterator[Callable[[Record], None]]:
        """Yield a function that appends a record, to a new file so that none follows a torn line."""
        self._folder.mkdir(exist_ok=True)
        path = self._folder / f"{len(self._manifest.launches):04d}-{new_id()}.jsonl"
        with path.open("xb") as file:

            def append(record: Record) -> None:
                body = msgspec.json.encode(record)[:-1]
                file.write(b'%s,"seal":"%s"}\n' % (body, self._seal(record.attack, body)))
                file.flush()
                os.fsync(file.fileno())

            yield append
        if not path.stat().st_size:
            path.unlink()

    def _seal(self, key: str, body: bytes) -> bytes:
        secret = f"{self._manifest.id}/{self._ids.get(key)}".encode()
        return hashlib.sha256(secret + body).hexdigest()[:16].encode()

    def _age(self, path: Path) -> tuple[bool, float, str]:
        """Return a key that sorts files oldest first. Current names start with the launch's number."""
        is_numbered = re.match(r"\d{4,}-", path.name) is not None
        return is_numbered, 0 if is_numbered else path.stat().st_mtime, path.name

    def _add(self, line: bytes, path: Path, offset: int, may_lack_seal: bool) -> str | None:
        """Index a line, or return what is wrong with it. A success is never replaced by a failure."""
        seal = _SEAL.fullmatch(line[-_SEAL_LENGTH:])
        try:
            head = msgspec.json.decode(line, type=_Head)
            is_sealed = seal and seal[1] == self._seal(head.attack, line[:-_SEAL_LENGTH])
            unsealed = None if is_sealed else _DECODER.decode(line)
        except msgspec.DecodeError as error:
            return f"is damaged ({error})"
        if unsealed and (seal or not may_lack_seal or not self._is_plausible(unsealed)):
            return "has been edited, or is from another run"
        digest = hashlib.sha256(b"".join([head.scores, head.matches, head.view])).digest()[:8]
        location = Location(path, offset, head.score, head.error is not None, digest)
        locations = self.places(head.attack, head.basis)
        earlier = locations.get(head.image)
        if earlier and not earlier.failed:
            if location.failed:
                return None
            if unsealed and earlier.digest != digest:  # no seal tells which of them is this run's
                raise ValueError(
                    f"{path} and {earlier.path} disagree on image {head.image} under "
                    f"{head.attack}; remove the one that is from another run"
                )
        locations[head.image] = location
        return None

    def _is_plausible(self, record: Record) -> bool:
        """Check a record as far as is possible without a seal."""
        settings = self._manifest.settings
        eps = next((job.eps for job in self._manifest.attacks if job.key == record.attack), None)
        size = (record.linf if settings.norm == "inf" else record.l2) or 0
        in_budget = eps is None or size <= eps * 1.002 + 1e-5
        return in_budget and record.attack in self._ids and record.image < settings.images
