"""Reads format 1 as today's: fills in what that format left to be known from names."""

from msgspec.structs import replace

from robust_det.core.traits import Traits
from robust_det.runs.schema import IDLE_DEFAULTS, Job, Manifest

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


def migrate(manifest: Manifest) -> Manifest:
    qualifiers = [note for note in manifest.data.notes if note.startswith(("Left out", "The "))]
    return replace(manifest, attacks=list(map(_job, manifest.attacks)), notes=qualifiers)


def _job(job: Job) -> Job:
    traits = _TRAITS.get(job.name, Traits())
    uses = tuple(IDLE_DEFAULTS)  # it did not record which had an effect
    return replace(job, traits=traits, suite=job.name == "auto", uses=uses)
