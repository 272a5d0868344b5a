"""Converts the run.json and results.json of earlier formats to the current one."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from robust_det.core.privacy import DIGEST, hidden_values, public_description, public_spec
from robust_det.core.traits import Traits
from robust_det.runs.identity import REVISION
from robust_det.runs.notes import Note
from robust_det.runs.results import Summary
from robust_det.runs.schema import FORMAT, IDLE_DEFAULTS, Identity, Job, Manifest, ModelSettings

S = TypeVar("S", bound=ModelSettings)
_BLIND = Traits(gradients=False, baseline=True)
_PATCH = Traits(gradients=False, power="paste a patch on each image")
_TRAITS = {
    "fgsm": Traits(baseline=True),
    "FastGradientMethod": Traits(baseline=True),
    "noise": _BLIND,
    "square": _BLIND,
    "SquareAttack": _BLIND,
    "patch": _PATCH,
    "random-patch": _PATCH,
    "spatial": Traits(moves_boxes=True, power="rotate, shift and scale each image within bounds"),
    "color": Traits(power="change each image's colours within bounds"),
}


_NOTE_KINDS = {
    "The model gives no gradients": "black box",
    "The model reports at most": "model cap",
}


def migrate(manifest: Manifest) -> Manifest:
    if manifest.format == 1:
        manifest = _from_format_1(manifest)
    if manifest.format <= 2:
        settings = _without_secrets(manifest.settings)
        settings = replace(settings, source=settings.source and _without_secrets(settings.source))
        launches = [
            replace(each, command=each.command and public_spec(each.command))
            for each in manifest.launches
        ]
        jobs = [_with_suite(job, manifest.attacks) for job in manifest.attacks]
        if settings.defenses:  # nothing tells that a patch of that time was trained through them
            jobs = [replace(job, unaware=True) if job.name == "patch" else job for job in jobs]
        elif not manifest.data.labelled:  # behind a defense, it took the defended detections
            settings = replace(settings, truth="clean")
        manifest = replace(manifest, settings=settings, launches=launches, attacks=jobs)
    return manifest


def read_note(stored: object) -> Note:
    """Read a note. Formats 1 and 2 held sentences, of which two decide how runs are compared."""
    if not isinstance(stored, str):
        return Note.load(stored)
    kinds = (kind for start, kind in _NOTE_KINDS.items() if stored.startswith(start))
    return Note(next(kinds, "text"), text=stored)


def migrate_summary(summary: Summary) -> Summary:
    """List each row's faults, which format 1 only implied by its counts."""
    for row in (summary.clean_details, *summary.attacks, *summary.single_attacks):
        if row.failed and not row.faults:
            row.faults.append(Note("images failed"))
    for row in (*summary.attacks, *summary.single_attacks):
        if (row.nan_gradients or row.zero_gradients) and not row.faults:
            row.faults.append(Note("bad gradients"))
    return summary


def _with_suite(job: Job, jobs: list[Job]) -> Job:
    """Fill in a member's suite, which format 2 only implied by its eps and version."""
    suites = (
        each for each in jobs if each.suite and (each.eps, each.digest) == (job.eps, job.digest)
    )
    return replace(job, parent=next((each.spec for each in suites), "auto")) if job.member else job


def _without_secrets(settings: S) -> S:
    """Hide the strings that format 2 stored from a user's objects, so that reports omit them."""

    def public(text: str) -> str:
        return public_description(text) if "'" in text else public_spec(text)

    return replace(
        settings,
        defenses=list(map(public, settings.defenses)),
        preprocessing=settings.preprocessing and public(settings.preprocessing),
        objective=settings.objective and public(settings.objective),
    )


def _from_format_1(manifest: Manifest) -> Manifest:
    """Fill in what format 1 only implied by names."""
    qualifiers = [
        Note.text(note) for note in manifest.data.notes if note.startswith(("Left out", "The "))
    ]
    return replace(manifest, attacks=list(map(_job, manifest.attacks)), notes=qualifiers)


def _job(job: Job) -> Job:
    traits = _TRAITS.get(job.name, Traits())
    uses = tuple(IDLE_DEFAULTS)  # it did not record which had an effect
    return replace(job, traits=traits, suite=job.name == "auto", uses=uses)


# Continuing a folder of format 3, which hashed bytecode and showed more of the user's text.


def check_continuable(stored_format: int, folder: Path) -> None:
    if stored_format < 3:
        raise ValueError(
            f"{folder} is of format {stored_format}, which can be read but not continued; "
            "give a new --out"
        )


def with_current_identity(stored: dict) -> dict:
    """Convert the identity in run.json. Hashes of bytecode can only be compared with each other."""
    old = stored.get("identity") or {}
    if not isinstance(old, dict) or (old and "volatile" not in old):
        return stored
    identity: Identity = defaultdict(dict)
    for path, name in old.get("built_in", {}).items():
        if name:
            registered_name, _, revision = name.partition(" ")
            identity[path.partition(".")[0]][REVISION + registered_name] = revision
    for path, code_hash in old.get("code", {}).items() if "releases" in old else ():
        part, _, attribute = path.partition(".")
        identity[part][f"the bytecode of {attribute}"] = code_hash
    return stored | {"identity": dict(identity)}


def continuable_state(state: dict, folder: Path) -> dict:
    """Convert the contents of a training's state.pt, or refuse those that are too old."""
    if "format" not in state:
        check_continuable(3 if "releases" in state else 2, folder)
        settings = dict(state["settings"])
        settings.pop("val_attack", None)  # which now follows from the model
        return state | {"settings": settings, "identity": {}, "losses": {}}
    if state["format"] > FORMAT:
        raise ValueError(f"{folder} is from a later release; continue it with that")
    return state


def with_current_specs(stored_jobs: Sequence[Job], asked_jobs: Sequence[Job]) -> list[Job]:
    """Give stored jobs the specs that they have now, in which the user's text is hidden."""

    def current(spec: str) -> str:
        return next((job.spec for job in asked_jobs if is_same_setting(spec, job.spec)), spec)

    return [replace(job, spec=current(job.spec), parent=current(job.parent)) for job in stored_jobs]


def is_same_setting(stored: object, current: object) -> bool:
    """Compare a stored setting with the current one, in which more of the user's text may be hidden."""
    if isinstance(stored, dict) and isinstance(current, dict) and stored.keys() == current.keys():
        return all(is_same_setting(stored[name], current[name]) for name in stored)
    if isinstance(stored, list) and isinstance(current, list) and len(stored) == len(current):
        return all(map(is_same_setting, stored, current))
    if not (isinstance(stored, str) and isinstance(current, str)) or stored == current:
        return stored == current
    if re.search(r"\(#[0-9a-f]{8}\)", stored):  # an object, with one digest for all its values
        return re.sub(r"\(.*\)", "", stored) == re.sub(r"\(.*\)", "", current)
    pieces = re.split(f"({DIGEST.pattern})", current)
    return re.fullmatch("".join(map(_format_3_pattern, pieces)), stored) is not None


def _format_3_pattern(piece: str) -> str:
    """Return a pattern for a piece of a spec. Format 3 had a hidden text itself, or a short hash."""
    if piece not in hidden_values:
        return re.escape(piece)
    text = str(hidden_values[piece])
    spellings = [text, f"'{text}'", f'"{text}"']
    address, _, query = text.partition("?")
    forms = [*spellings, *map(_short_hash, spellings), address + _short_hash(query)]
    return f"(?:{'|'.join(map(re.escape, forms))})"


def _short_hash(text: str) -> str:
    return "#" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
