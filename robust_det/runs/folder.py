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

from robust_det.core.files import unreserved, write_json, write_text
from robust_det.core.specs import format_eps
from robust_det.data.text import read_json
from robust_det.runs.migration import is_same_setting, read_manifest
from robust_det.runs.results import Summary
from robust_det.runs.schema import CLEAN, FORMAT, Job, Manifest, validated
from robust_det.runs.truth import Truth

PLAN_COPY = "plan.used.toml"  # which marks a folder as a plan's


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def truth_digest(truth: Mapping[str, object], iou_types: Collection[str]) -> str:
    """Hash the contents of truth.json. Masks and keypoints count only in a run that scores them."""
    return json_digest({name: truth[name] for name in truth if iou_types or name != "shapes"})


def _read_ours(path: Path) -> dict:
    stored = read_json(path)
    if not isinstance(stored, dict) or stored.get("format") not in range(1, FORMAT + 1):
        raise ValueError(
            f"{path} is not in a run format that this release knows: its `format` is not 1 to "
            f"{FORMAT}. If a later release wrote it, open it with that."
        )
    return stored


class RunFolder:
    """A run's folder. Its files are sealed with a hash, which reveals edits but not forgery."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def started(self) -> bool:
        return (self.path / "run.json").is_file()

    @property
    def name(self) -> str:
        """The run's name in every output: the one that a plan gave it, or else the folder's."""
        return self.manifest().name or self.path.resolve().name

    def manifest(self) -> Manifest:
        if not self.started:
            raise FileNotFoundError(f"{self.path} is not a run folder: it has no run.json")
        stored = _read_ours(self.path / "run.json")
        seal = stored.pop("seal", None)
        manifest = read_manifest(stored, self.path / "run.json")
        if seal != json_digest(stored) and (seal or manifest.format > 1):
            raise _edited(self.path / "run.json")
        return manifest

    def truth(self) -> Truth:
        stored = read_json(self.path / "truth.json")
        truth = validated(stored, Truth, self.path / "truth.json")
        manifest = self.manifest()
        if (
            truth_digest(stored, manifest.iou_types)
            != manifest.settings.data_names_and_classes_sha256
        ):
            raise _edited(self.path / "truth.json")
        return truth

    def save(self, manifest: Manifest) -> None:
        contents = msgspec.to_builtins(manifest)
        write_json(self.path / "run.json", contents | {"seal": json_digest(contents)}, indent=1)

    def summary(self) -> Summary:
        manifest = self.manifest()
        path = self.path / "results.json"
        if not path.exists():
            raise FileNotFoundError(
                f"the run in {self.path} has not finished; repeat its command with the same --out"
            )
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

    def save_summary(self, contents: Mapping[str, object]) -> None:
        """Write results.json. Its seal is a separate file, so that it holds only the results."""
        write_json(self.path / "results.json", contents, indent=1)
        write_text(self.path / "results.seal", _summary_seal(self.manifest(), contents) + "\n")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder. The system drops the lock when its holder dies, so none is left stale."""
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
        """Refuse a folder that holds other files. Hidden files and a scheduler's logs are allowed."""
        for entry in self.path.glob("*"):
            if not entry.name.startswith(".") and entry.suffix not in (".log", ".out", ".err"):
                raise ValueError(
                    f"{self.path} holds other files and no run; give a new or empty folder as --out"
                )

    def own(self, name: str) -> Path:
        """Return a subfolder to write to, refusing one that is a link out of the run folder."""
        if not (self.path / name).resolve().is_relative_to(self.path.resolve()):
            raise ValueError(f"{self.path / name} is a link out of the run folder; remove the link")
        return self.path / name

    @property
    def queries_path(self) -> Path:
        """The file that has one byte for each call of a black box."""
        return self.own("queries.count")

    def image_path(self, key: str, png: str) -> Path:
        return self.path / "images" / key / png

    def preview_path(self, key: str, image: int) -> Path:
        return self.own("previews") / f"{key}-{image}.png"

    def clean_picture_path(self, image: int) -> Path:
        return self.own("previews") / f"clean-{image}.jpg"

    @property
    def sources_path(self) -> Path:
        """The file that lists where each image lies, relative to this folder."""
        return self.own("previews") / "sources.json"


def with_jobs(known: Sequence[Job], wanted: Sequence[Job], norm: str) -> list[Job]:
    """Return the known jobs, followed by the new wanted ones, each given a key and an id."""
    # Whether a job is a fallback depends on what the latest launch asked for.
    fallbacks = [(job.work, job.fallback) for job in wanted]
    jobs = [
        replace(job, fallback=not job.fallback)
        if (job.work, not job.fallback) in fallbacks
        else job
        for job in known
    ]
    several_eps = len({job.eps for job in wanted} - {None}) > 1
    for job in wanted:
        if all(job.work != other.work for other in jobs):
            jobs.append(replace(job, key=_new_key(job, jobs, several_eps, norm), id=new_id()))
    return jobs


def file_name(name: str) -> str:
    """Turn a user's name into a file name that is valid on any system."""
    plain = unreserved(re.sub(r"[^\w+=@.-]+", "_", name).strip("._") or "_")
    return plain if len(plain) <= 60 else f"{plain[:50]}-{json_digest(name)[:8]}"


def new_id() -> str:
    return uuid.uuid4().hex[:12]


def check_settings(
    path: Path,
    stored: Mapping[str, object],
    wanted: Mapping[str, object],
    may_differ: Collection[str] = (),
) -> None:
    """Refuse to continue a folder with other settings, and name each difference."""
    old, new = json.loads(json.dumps([stored, wanted]))  # so that tuples equal lists
    differences = [
        f"\n  {name}: was {old.get(name)}, now {new.get(name)}"
        for name in old | new
        if name not in may_differ and not is_same_setting(old.get(name), new.get(name))
    ]
    if differences:
        raise ValueError(
            f"{path} holds a run with other settings:{''.join(differences)}\n"
            "Repeat its settings, or give another --out."
        )


def _summary_seal(manifest: Manifest, summary: object) -> str:
    return json_digest([manifest.id, len(manifest.launches), summary])


def _edited(path: Path) -> ValueError:
    return ValueError(
        f"{path} has been edited, or is from another run, so it no longer matches the records. "
        "Restore it, or use a new --out."
    )


def _new_key(job: Job, known: list[Job], several_eps: bool, norm: str) -> str:
    """Return a unique key: the attack's name, plus its eps and then a number if needed."""
    taken = {CLEAN, *(other.key.lower() for other in known)}
    names = [Job(job.parent).name, job.name] if job.member else [job.name]
    parts = [
        re.sub(r"[^\w-]", "_", name.rpartition(":")[2])[:60].lstrip("-") or "attack"
        for name in names
    ]
    if job.member and parts[0] == parts[1]:  # one attack, which runs for each IoU type
        parts[1] = job.iou_type
    elif job.iou_type != "bbox":
        parts.append(job.iou_type)
    if job.unaware:
        parts.append("unaware")
    if job.severity:
        parts.append(str(job.severity))
    key = unreserved("-".join(parts))
    at_other_eps = any(other.key == key and other.eps != job.eps for other in known)
    if job.eps is not None and (several_eps or at_other_eps):
        key += "-eps" + format_eps(job.eps, norm).replace("/", "_")
    numbered = (f"{key}-{number}" for number in range(2, len(taken) + 3))
    return next(name for name in (key, *numbered) if name.lower() not in taken)
