"""The properties of an attack, which the rest of the package checks instead of its name."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from robust_det.core.options import Count, Share

JobKind = Literal["attack", "corruption", "min-eps"]
PatchPosition = Literal["centre", "chest"]
PatchScale = Annotated[float, Meta(gt=0, le=1)]
Strength = Annotated[float, Meta(ge=0, le=2)]


class Placement(Struct, frozen=True):
    """Where a patch is pasted, and how it is distorted. A trained patch's PNG stores this.

    Args:
        scale: the patch's longer side, as a share of the root of the box's area (`centre`), of the
            box's diagonal (`chest`), or of the image's shorter side (`at`).
        at: a fixed centre (x, y) as fractions of the image, or None for a patch on each object.
        placement: the centre of each box, or a tenth of the box's height above it.
        classes: the classes of the objects that get a patch; empty for all.
        jitter: the strength of the random rotation, shift, zoom and lighting.
        physical: the strength of the simulated printing and camera.
    """

    scale: PatchScale
    at: tuple[Share, Share] | None
    placement: PatchPosition = "centre"
    classes: tuple[str | int, ...] = ()
    jitter: Strength = 1.0
    physical: Strength = 0.0


class PastedPatch(Struct, frozen=True):
    """What a patch attack pastes."""

    origin: Literal["file", "noise", "optimised"]
    width: int
    height: int
    placement: Placement


class Traits(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The properties of an attack. Each run stores them, so that a report needs none of the attack's code.

    Args:
        gradients: it needs the model's gradient.
        features: it takes gradients of a source model's backbone maps.
        queries: its steps are queries, and it reads only the model's detections.
        baseline: it is simple, and should not beat an iterative attack.
        moves_boxes: it moves the objects, so the ground truth moves too.
        rounds: passes over the data, each of which may read what the earlier ones found.
        corruption: it stands for bad conditions, not an attacker, and is reported apart.
        minimal: it seeks each image's smallest eps, so its AP belongs to no single budget.
        power: what the attacker may do, in words, if no eps bounds it.
        patch: its size and placement, if it pastes one.

    Examples:
        >>> class Blur(Attack):
        ...     traits = Traits(gradients=False, power="blur each image")
    """

    gradients: bool = True
    features: bool = False
    queries: bool = False
    baseline: bool = False
    moves_boxes: bool = False
    rounds: Count = 1
    corruption: bool = False
    minimal: bool = False
    power: str = ""
    patch: PastedPatch | None = None

    @property
    def kind(self) -> JobKind:
        """The kind of job, which decides how it is checked, summarised and reported."""
        if self.corruption:
            return "corruption"
        return "min-eps" if self.minimal else "attack"
