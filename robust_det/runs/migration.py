"""Converts what earlier formats stored to the current one. Nothing else knows of old formats."""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from robust_det.core.files import sha256
from robust_det.core.messages import listed
from robust_det.core.privacy import DIGEST, hidden_values, public_error
from robust_det.core.traits import Traits
from robust_det.runs.identity import REVISION
from robust_det.runs.results import Summary
from robust_det.runs.schema import (
    FORMAT,
    IDLE_DEFAULTS,
    Identity,
    Job,
    Manifest,
    ModelSettings,
    validated,
)

S = TypeVar("S", bound=ModelSettings)

_BLIND = Traits(gradients=False, baseline=True)
_PATCH = Traits(gradients=False, power="paste a patch on each image")
_TRAITS_IN_FORMAT_1 = {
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

_BLACK_BOX = "The model gives no gradients"  # how format 2's note on that began
_NOTES_IN_FORMAT_3 = {
    "text": "{text}",
    "black box": _BLACK_BOX,
    "classes left out": "Not scored: the boxes ({boxes}) of classes that the model lacks ({names}). See --label-map.",
    "source lacks classes": "The source model lacks these classes, and so does not attack them: {names}.",
    "model cap": "The model reports at most {cap} detections per image, but an image has {objects} objects.",
    "tiled": "The model ran on tiles of {width}x{height} that overlap by {overlap:.0%}, and on the whole image.",
    "half weights": "The weights are in half precision, and were run in float32.",
    "random weights": "The weights are random.",
}


def read_manifest(stored: dict, path: Path) -> Manifest:
    """Convert the contents of a run.json of any format. Its `format` stays as it was stored."""
    if stored["format"] <= 3:
        notes = list(map(_as_sentence, stored.get("notes", [])))
        stored = stored | {"notes": notes, "asked": stored.get("asked") or []}
    manifest = validated(with_current_identity(stored), Manifest, path)
    for last_format, upgrade in enumerate([_from_format_1, _from_format_2, _from_format_3], 1):
        if manifest.format <= last_format:
            manifest = upgrade(manifest)
    return manifest


def is_ungraded(summary: Summary) -> bool:
    """Check whether a results.json is older than grades, and so must be computed again."""
    return summary.worst_cases is None


def is_unsealed(records: Path, manifest: Manifest) -> bool:
    """Check whether a file of records is from format 1, which had no seals."""
    if manifest.format == 1:
        return True
    return records.name in manifest.unsealed and sha256(records) == manifest.unsealed[records.name]


def _from_format_1(manifest: Manifest) -> Manifest:
    """Fill in what format 1 only implied by names."""
    jobs = [
        replace(
            job,
            traits=_TRAITS_IN_FORMAT_1.get(job.name, Traits()),
            suite=job.name == "auto",
            uses=tuple(IDLE_DEFAULTS),  # it did not record which had an effect
        )
        for job in manifest.attacks
    ]
    notes = [note for note in manifest.data.notes if note.startswith(("Left out", "The "))]
    if manifest.settings.source and any(job.suite for job in jobs):
        notes.append(
            "The suite chose among its attacks by the scored detections, which the attacker cannot "
            "see, so its AP may be too low."
        )
    return replace(manifest, attacks=jobs, notes=notes)


def _from_format_2(manifest: Manifest) -> Manifest:
    settings = _without_secrets(manifest.settings)
    settings = replace(settings, source=settings.source and _without_secrets(settings.source))
    launches = [
        replace(launch, command=launch.command and public_error(launch.command))
        for launch in manifest.launches
    ]
    jobs = [_with_suite(job, manifest.attacks) for job in manifest.attacks]
    if settings.defenses:  # nothing tells that a patch of that time was trained through them
        jobs = [replace(job, unaware=True) if job.name == "patch" else job for job in jobs]
    elif not manifest.data.labelled:  # behind a defense, it took the defended detections
        settings = replace(settings, truth="clean")
    asked = [job.key for job in jobs]
    return replace(manifest, settings=settings, launches=launches, attacks=jobs, asked=asked)


def _with_suite(job: Job, jobs: list[Job]) -> Job:
    """Fill in a member's suite, which format 2 only implied by its eps and version."""
    if not job.member:
        return job
    suites = [other for other in jobs if other.suite and other.eps == job.eps]
    specs = [suite.spec for suite in suites if suite.digest == job.digest]
    return replace(job, parent=specs[0] if specs else "auto")


def _without_secrets(settings: S) -> S:
    """Hide the strings that format 2 stored from a user's objects, so that reports omit them."""

    def public(text: str) -> str:
        return re.sub(r"\(.*'.*\)", "([hidden])", public_error(text))

    return replace(
        settings,
        defenses=list(map(public, settings.defenses)),
        preprocessing=settings.preprocessing and public(settings.preprocessing),
        objective=settings.objective and public(settings.objective),
    )


def _as_sentence(note: object) -> object:
    """Put a note of format 3, which is a kind with its values, into words."""
    if not isinstance(note, dict) or note.get("kind") not in _NOTES_IN_FORMAT_3:
        return note
    return _NOTES_IN_FORMAT_3[note["kind"]].format(
        **note | {"names": listed(note.get("names", []))}
    )


def _from_format_3(manifest: Manifest) -> Manifest:
    """Fill in what the grade needs, from the notes and the last command."""
    command = manifest.launches[-1].command or ""
    has_flags = command.startswith("robust-det evaluate")
    lost_gradients = any(note.startswith("The graph gives no gradients") for note in manifest.notes)
    jobs = []
    for job in manifest.attacks:
        steps = (
            job.options.get("steps", manifest.settings.steps) if job.name == "ap-descent" else None
        )
        is_default = job.spec == "square" and has_flags and "square" not in command
        jobs.append(
            replace(
                job,
                descends_ap=job.name == "ap-descent",
                steps=steps,
                fallback=lost_gradients and (job.suite or is_default),
                by_image_score=job.suite and job.name == "auto" and job.digest == "v1",
            )
        )
    notes = [note for note in manifest.notes if not note.startswith(_BLACK_BOX)]
    return replace(
        manifest,
        attacks=jobs,
        notes=notes,
        is_black_box=notes != manifest.notes,
        truth_asked=not has_flags or "--truth" in command,
    )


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
        if "method" in settings:  # a model's training, and not a patch's
            settings |= {"distillation": 0.0, "averaged_share": 0.0}
        if settings.get("method") == "ap-descent":
            settings["pgd_share"] = 0.0
        state = state | {"settings": settings, "identity": {}, "losses": {}}
    elif state["format"] > FORMAT:
        raise ValueError(f"{folder} is from a later release; continue it with that")
    return _with_one_start(state) if "patch" in state else state


def _with_one_start(state: dict) -> dict:
    """Convert a patch's state of format 3, which had one start, a fixed rate and no average."""
    recipe = {
        "epochs": 10,
        "batch_size": state["batch_size"],
        "starts": 1,
        "augments": False,
        "averaged_share": 0,
        "rate_halves_after": math.inf,
        "converges_after": math.inf,
        "physical": state["settings"]["placement"].get("physical", 0.0),
    }
    start = {
        "patch": state["patch"],
        "average": state["patch"],
        "optimizer": state["optimizer"],
        "objective_means": [],
        "objective_sum": 0.0,
    }
    model_count = 1 + len(state["settings"].get("other_models") or ())
    return state | {
        "recipe": recipe,
        "starts": [start],
        "position": state["step"],
        "images_done": state["step"],
        "images_at_last_check": state["step"],
        "gradients": state["step"] * model_count,
        "failed_gradients": state["failed"],
    }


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
