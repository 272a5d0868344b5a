"""The run folder: its manifest, its lock, and where its files go."""

import hashlib
import json
import re
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout
from msgspec.structs import replace

from robust_det.core.files import write_json, write_text
from robust_det.core.specs import format_eps
from robust_det.data.text import read_json
from robust_det.runs import format1
from robust_det.runs.results import Summary
from robust_det.runs.schema import CLEAN, FORMAT, Job, Manifest, Truth, validated


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _read_ours(path: Path) -> dict:
    stored = read_json(path)
    if not isinstance(stored, dict) or stored.get("format") not in range(1, FORMAT + 1):
        raise ValueError(
            f"{path} is not in a run format that this release knows: its `format` is not 1 to "
            f"{FORMAT}. If a later release wrote it, open it with that."
        )
    return stored


class RunFolder:
    """Files are sealed with a hash, by which an edit shows. It is no defense against forgery."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def started(self) -> bool:
        return (self.path / "run.json").is_file()

    def manifest(self) -> Manifest:
        if not self.started:
            raise FileNotFoundError(f"{self.path} is not a run folder: it has no run.json")
        stored = _read_ours(self.path / "run.json")
        seal = stored.pop("seal", None)
        manifest = validated(stored, Manifest, self.path / "run.json")
        if seal != json_digest(stored) and (seal or manifest.format > 1):
            raise _edited(self.path / "run.json")
        return format1.migrate(manifest) if manifest.format == 1 else manifest

    def truth(self) -> Truth:
        stored = read_json(self.path / "truth.json")
        truth = validated(stored, Truth, self.path / "truth.json")
        if json_digest(stored) != self.manifest().settings.data_names_and_classes_sha256:
            raise _edited(self.path / "truth.json")
        return truth

    def save(self, manifest: Manifest) -> None:
        contents = msgspec.to_builtins(manifest)
        write_json(self.path / "run.json", contents | {"seal": json_digest(contents)}, indent=1)

    def summary(self) -> Summary:
        manifest, path = self.manifest(), self.path / "results.json"
        stored = _read_ours(path)
        summary = validated(stored, Summary, path)
        if (seal := self.path / "results.seal").exists():
            intact = seal.read_bytes().strip() == _summary_seal(manifest, stored).encode()
        else:
            intact = manifest.format == 1
        if not intact:
            raise ValueError(
                f"{path} has been edited, or is not of this folder's last launch; "
                f"`robust-det report {self.path}` writes it again"
            )
        return summary

    def save_summary(self, summary: Summary) -> None:
        """Its seal lies beside it, so that results.json holds the results and nothing else."""
        contents = msgspec.to_builtins(summary)
        write_json(self.path / "results.json", contents, indent=1)
        write_text(self.path / "results.seal", _summary_seal(self.manifest(), contents) + "\n")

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
            raise ValueError(
                f"another run is writing to {self.path}; wait for it, or give another --out"
            ) from None
        try:
            yield
        finally:
            lock.release()

    def check_unused(self) -> None:
        """A scheduler's logs may be there before the run is."""
        for entry in self.path.iterdir():
            if not entry.name.startswith(".") and entry.suffix not in (".log", ".out", ".err"):
                raise ValueError(
                    f"{self.path} holds other files and no run; give a new or empty folder as --out"
                )

    def own(self, name: str) -> Path:
        """A subfolder that may be written to, which a link to elsewhere is not."""
        if not (self.path / name).resolve().is_relative_to(self.path.resolve()):
            raise ValueError(f"{self.path / name} is a link out of the run folder; remove the link")
        return self.path / name

    def image_path(self, key: str, png: str) -> Path:
        return self.path / "images" / key / png

    def preview_path(self, key: str, image: int) -> Path:
        return self.own("previews") / f"{key}-{image}.png"


def with_jobs(known: Sequence[Job], wanted: Sequence[Job]) -> list[Job]:
    """The known jobs, and then the wanted ones that are new, each with a key and an id."""
    jobs = list(known)
    several_eps = len({job.eps for job in wanted} - {None}) > 1
    for job in wanted:
        if all(job.work != each.work for each in jobs):
            jobs.append(replace(job, key=_new_key(job, jobs, several_eps), id=new_id()))
    return jobs


def file_name(name: str) -> str:
    """A user's name as one part of a path, on any system."""
    plain = re.sub(r"[^\w+=@.-]+", "_", name).strip("._") or "_"
    return plain if len(plain) <= 60 else f"{plain[:50]}-{json_digest(name)[:8]}"


def new_id() -> str:
    return uuid.uuid4().hex[:12]


def check_settings(
    path: Path,
    stored: Mapping[str, object],
    wanted: Mapping[str, object],
    free: Collection[str] = (),
) -> None:
    old, new = json.loads(json.dumps([stored, wanted]))
    changed = [name for name in old | new if old.get(name) != new.get(name) and name not in free]
    if changed:
        listed = "".join(
            f"\n  {name}: was {old.get(name)}, now {new.get(name)}" for name in changed
        )
        raise ValueError(
            f"{path} holds a run with other settings:{listed}\n"
            "Repeat its settings, or give another --out."
        )


def _summary_seal(manifest: Manifest, summary: object) -> str:
    return json_digest([manifest.id, len(manifest.launches), summary])


def _edited(path: Path) -> ValueError:
    return ValueError(
        f"{path} has been edited, or is from another run, so the records no longer vouch for it. "
        "Restore it, or use a new --out."
    )


def _new_key(job: Job, known: list[Job], several_eps: bool) -> str:
    """The attack's name, with its eps and then a number where the name is not enough."""
    taken = {CLEAN, *(each.key.lower() for each in known)}
    name = re.sub(r"[^\w-]", "_", job.name.rpartition(":")[2])[:60].lstrip("-") or "attack"
    key = "auto-" * job.member + name + "-unaware" * job.unaware
    if job.traits.corruption and isinstance(severity := job.options.get("severity"), int):
        key += f"-{severity}"
    at_other_eps = any(each.key == key and each.eps != job.eps for each in known)
    if job.eps is not None and (several_eps or at_other_eps):
        key += "-eps" + format_eps(job.eps).replace("/", "_")
    numbered = (f"{key}-{number}" for number in range(2, len(taken) + 3))
    return next(each for each in (key, *numbered) if each.lower() not in taken)
