"""The run folder, format 1. docs/run-folder.md describes it."""

import json
import os
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from robust_det.data.text import read_json
from robust_det.core.files import write_json
from robust_det.core.specs import format_eps

FORMAT = 1
CLEAN = "clean"
Record = dict[str, Any]
# These shape attacks alone, so they may change for as long as the folder holds none.
_ATTACK_SETTINGS = ("steps", "objective", "attack_losses", "norm", "mask", "every_step", "precision", "source")


@dataclass(frozen=True)
class Row:
    """One attack at one budget: a row of the table. `key` names its records and files."""

    spec: str
    eps: float | None = None
    unaware: bool = False  # crafted without the defense
    member: bool = False  # part of the suite
    digest: str | None = None  # of the patch file, or the suite's version
    key: str = ""

    @property
    def name(self) -> str:
        return self.spec.partition(":")[0]

    def same_work(self, other: "Row") -> bool:
        return replace(self, key="") == replace(other, key="")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def manifest(self) -> dict[str, Any]:
        if not (self.path / "run.json").is_file():
            raise FileNotFoundError(f"{self.path} is not a run folder: it has no run.json")
        manifest = read_json(self.path / "run.json")
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise ValueError(f"{self.path} is not in run format {FORMAT}; open it with the release that wrote it")
        return manifest

    def rows(self) -> list[Row]:
        return [Row(**row) for row in self.manifest()["attacks"]]

    def truth(self) -> dict[str, Any]:
        return read_json(self.path / "truth.json")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its holder dies, so a killed run leaves none behind."""
        if self.path.exists() and not self.path.is_dir():
            raise ValueError(f"{self.path} is a file; give a folder as --out")
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise ValueError(f"another run is writing to {self.path}; wait for it, or give another --out") from None
        try:
            yield
        finally:
            lock.release()

    def begin(self, header: dict[str, Any], launch: dict[str, Any], truth: dict[str, Any], rows: list[Row]) -> None:
        """Start a run, or check that this launch continues the one here. Adds the rows that are new."""
        known: list[Row] = []
        launches = []
        if (self.path / "run.json").exists():
            known, stored = self.rows(), self.manifest()
            launches = stored["launches"]
            check_settings(self.path, stored["settings"], header["settings"], () if known else _ATTACK_SETTINGS)
        elif any(
            not entry.name.startswith(".")
            for entry in self.path.iterdir()
            if entry.suffix not in (".log", ".out", ".err")
        ):
            raise ValueError(f"{self.path} holds other files and no run; give a new or empty folder as --out")
        several = len({row.eps for row in rows} - {None}) > 1
        for row in rows:
            if not any(map(row.same_work, known)):
                known.append(replace(row, key=_new_key(row, known, several)))
        manifest = {"format": FORMAT, **header, "attacks": [asdict(row) for row in known]}
        write_json(self.path / "run.json", manifest | {"launches": [*launches, launch]}, indent=1)
        write_json(self.path / "truth.json", truth)

    @contextmanager
    def appending(self) -> Iterator[Callable[[Record], None]]:
        """Each worker of each launch has a file of its own, so nothing is ever written after a torn line."""
        (self.path / "records").mkdir(exist_ok=True)
        path = self.path / "records" / f"{uuid.uuid4().hex[:12]}.jsonl"
        with path.open("xb") as file:

            def append(record: Record) -> None:
                file.write(json.dumps(record, separators=(",", ":"), allow_nan=False).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())

            yield append
        if not path.stat().st_size:
            path.unlink()

    def image_path(self, key: str, png: str) -> Path:
        return self.path / "images" / key / png

    def preview_path(self, key: str, image: int) -> Path:
        return self.path / "previews" / f"{key}-{image}.png"


class Records:
    """An index of a folder's records. They are read on demand, so that one attack's are in memory at a time."""

    def __init__(self, folder: RunFolder) -> None:
        self._places: dict[str, dict[int, tuple[Path, int]]] = defaultdict(dict)
        self.done: dict[str, dict[int, float]] = defaultdict(dict)  # each finished image's image_score
        for path in sorted((folder.path / "records").glob("*.jsonl"), key=lambda p: (p.stat().st_mtime, p)):
            with path.open("rb") as file:
                offset = 0
                for line in file:
                    self._add(line, path, offset)
                    offset += len(line)

    def _add(self, line: bytes, path: Path, offset: int) -> None:
        try:
            record = json.loads(line)
            key, image = record["attack"], record["image"]
        except (ValueError, KeyError, TypeError):
            return  # torn by a kill or a full disk; the image is simply done again
        if image not in self.done[key] or "error" not in record:
            self._places[key][image] = path, offset
        if "error" not in record:
            self.done[key][image] = record["score"]

    def count(self, key: str) -> int:
        return len(self._places[key])

    def read(self, key: str, image: int) -> Record:
        path, offset = self._places[key][image]
        with path.open("rb") as file:
            file.seek(offset)
            return json.loads(file.readline())


def check_settings(path: Path, stored: dict[str, Any], wanted: dict[str, Any], free: tuple[str, ...] = ()) -> None:
    stored, wanted = json.loads(json.dumps([stored, wanted]))
    changed = [name for name in stored | wanted if stored.get(name) != wanted.get(name) and name not in free]
    if changed:
        listed = "".join(f"\n  {name}: was {stored.get(name)}, now {wanted.get(name)}" for name in changed)
        raise ValueError(
            f"{path} holds a run with other settings:{listed}\nRepeat its settings, or give another --out."
        )


def _new_key(row: Row, known: list[Row], several_eps: bool) -> str:
    """The attack's name, with its eps and then a number where the name alone would not tell rows apart."""
    taken = {CLEAN, *(each.key for each in known)}
    key = "auto-" * row.member + row.name + "-unaware" * row.unaware
    if row.eps is not None and (several_eps or any(k.key == key and k.eps != row.eps for k in known)):
        key += "-eps" + format_eps(row.eps).replace("/", "_")
    return next(each for each in (key, *(f"{key}-{n}" for n in range(2, len(taken) + 3))) if each not in taken)
