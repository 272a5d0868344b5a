"""Converts the run.json and results.json of earlier formats to the current one."""

from typing import TypeVar

from msgspec.structs import replace

from robust_det.core.privacy import public_description, public_spec
from robust_det.core.traits import Traits
from robust_det.runs.notes import Note
from robust_det.runs.results import Summary
from robust_det.runs.schema import IDLE_DEFAULTS, Job, Manifest, ModelSettings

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
DESCRIBED = ("defenses", "preprocessing", "objective")
"""The settings that describe an object of the user's."""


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
