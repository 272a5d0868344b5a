"""Patch attacks: a stored patch, noise in its place, and a patch optimised for each image."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import msgspec
import numpy as np
import torch
from PIL import Image, PngImagePlugin
from torch import Tensor

from robust_det.attacks.ascent import Schedule, ascend
from robust_det.attacks.base import Attack, Batch, Batched
from robust_det.attacks.batch import Outcome
from robust_det.attacks.patches.pasting import Pasted, Scene, chosen_objects, paste, patched_labels
from robust_det.core import defaults
from robust_det.core.files import replacing, sha256
from robust_det.core.instances import Instances
from robust_det.core.options import Count, Share, as_list
from robust_det.core.randomness import image_generator
from robust_det.core.specs import LEVELS
from robust_det.core.traits import (
    PastedPatch,
    PatchPosition,
    PatchScale,
    Placement,
    Strength,
    Traits,
)
from robust_det.data.images import read_opacity, read_pixels
from robust_det.detectors.detector import Detector

_PLACEMENT_KEY = "robust_det.placement"
_DEFENSES_KEY = "robust_det.defenses"
_LARGEST_SIDE = 4096


def choose_placement(given: Mapping[str, Any], stored: Mapping[str, Any]) -> Placement:
    """Return the stored placement, overridden by each of the given options that is not None."""
    chosen = {
        name: given[name] for name in Placement.__struct_fields__ if given.get(name) is not None
    }
    if "at" in chosen and "placement" in chosen:
        raise ValueError("a patch goes on a fixed spot or on each object; give at or placement")
    if "classes" in chosen:
        chosen["classes"] = as_list(chosen["classes"])
    values = {"at": None, "placement": "centre", **stored}
    if "placement" in chosen and (values["at"] or chosen["placement"] != values["placement"]):
        values["at"] = None
        values.pop("scale", None)  # which was a share of another length
    values |= chosen
    values.setdefault("scale", defaults.PATCH_SCALES.get(values["placement"]))
    return msgspec.convert(values, Placement)


def opaque(colours: Tensor) -> Tensor:
    """Return an RGB patch as RGBA."""
    return torch.cat([colours, torch.ones_like(colours[:1])])


def save_patch(patch: Tensor, placement: Placement, defenses: Sequence[str], path: Path) -> None:
    """Write a patch as a PNG that names its placement, and the defenses that it was trained through."""
    notes = PngImagePlugin.PngInfo()
    notes.add_text(_PLACEMENT_KEY, json.dumps(msgspec.to_builtins(placement)))
    notes.add_text(_DEFENSES_KEY, json.dumps(list(defenses)))
    pixels = (patch.detach() * LEVELS).round().byte().permute(1, 2, 0).cpu().numpy()
    with replacing(path) as scratch:
        Image.fromarray(pixels).save(scratch, "PNG", pnginfo=notes)


def _read_patch(path: Path) -> tuple[Tensor, dict[str, Any], list[str]]:
    """Return a file's RGBA pixels, its stored placement, and the defenses that it was trained through."""
    pixels = np.dstack([read_pixels(path), read_opacity(path)])
    if max(pixels.shape) > _LARGEST_SIDE:
        raise ValueError(f"{path} has a side over {_LARGEST_SIDE} pixels, the limit; scale it down")
    if not pixels[..., 3].any():
        raise ValueError(f"{path} is wholly transparent, so it would change nothing")
    with Image.open(path) as picture:
        try:
            placement = msgspec.json.decode(picture.info.get(_PLACEMENT_KEY, "{}"), type=dict)
            defenses = msgspec.json.decode(picture.info.get(_DEFENSES_KEY, "[]"), type=list[str])
            choose_placement({}, placement)
        except (msgspec.MsgspecError, TypeError) as error:
            raise ValueError(f"{path} holds a damaged placement ({error}); save it again") from None
    return torch.from_numpy(pixels).permute(2, 0, 1) / LEVELS, placement, defenses


class Patch(Batched, Attack):
    """Pastes the patch in an image file, placed as it was in training.

    The patch keeps its shape and its transparency. Each option overrides the file's own.

    Args:
        estimator: the detector that `generate` attacks.
        file: the patch, as `train_patch` writes it, or any other image.
        scale: its longer side, as a share of the object's size, or with `at` of the image's.
        at: a fixed centre, as fractions of the image.
        placement: "centre", or "chest" as in the papers.
        classes: the class, or the classes, of the objects that get a patch.
        jitter: the strength of the random rotation, shift, zoom and lighting; 0 for none.
        physical: the strength of the simulated printing and camera; 1 is the usual one.
        random: noise takes the patch's place, since covering an object lowers AP by itself.

    Examples:
        >>> attacked = Patch(detector, "runs/patch/patch.png").generate(x, y)
    """

    file: str | Path | None = field(default=None, kw_only=False)
    scale: PatchScale | None = None
    at: tuple[Share, Share] | None = None
    placement: PatchPosition | None = None
    classes: str | int | tuple[str | int, ...] | None = None
    jitter: Strength | None = None
    physical: Strength | None = None
    random: bool = False

    needs_rgb: ClassVar[bool] = True
    inherits: ClassVar[tuple[str, ...]] = ("file",)
    controls: ClassVar[tuple[str, ...]] = ("random-patch",)

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        height, width = self.patch.shape[1:]
        pasted = PastedPatch(self._origin, width, height, self.chosen_placement)
        return Traits(gradients=self._origin == "optimised", patch=pasted)

    @property
    def digest(self) -> str | None:
        return None if self.file is None else sha256(Path(self.file))

    def is_unaware_of(self, detector: Detector) -> bool:
        defenses = list(detector.setup.about.get("defenses", ()))
        return self._origin == "file" and bool(defenses) and defenses != self.trained_through

    def run(self, detector: Detector, batch: Batch) -> list[Outcome]:
        if any(mask is not None for mask in batch.masks):
            raise ValueError("a patch has its own placement; drop the mask")
        patch = self.patch
        if self.random:
            generator = torch.Generator().manual_seed(detector.seed)
            noise = torch.rand(patch[:3].shape, generator=generator, device="cpu")
            patch = torch.cat([noise, patch[3:]])
        chosen = [
            chosen_objects(target, self.chosen_placement, detector) for target in batch.targets
        ]
        spaces = [
            _PatchSpace(
                image, target[is_patched], patch.to(image), self.chosen_placement, detector.seed
            )
            for image, target, is_patched in zip(batch.images, batch.targets, chosen, strict=True)
        ]
        outcomes = []
        for space, is_patched, (outcome, colours) in zip(
            spaces, chosen, self._search(detector, spaces), strict=True
        ):
            image, sides, angle = space.pasted(colours)
            remaining = iter(sides)
            outcome.patch_sides = [
                next(remaining) if has_patch else 0 for has_patch in is_patched.tolist()
            ]
            outcome.parameters = {} if angle is None else {"viewing_angle": angle}
            outcomes.append(replace(outcome, image=image))
        return outcomes

    @property
    def _origin(self) -> Literal["file", "noise", "optimised"]:
        return "noise" if self.random else "file"

    def _search(
        self, detector: Detector, spaces: list["_PatchSpace"]
    ) -> list[tuple[Outcome, Tensor]]:
        """Choose each image's patch colours, and count the gradients used. A stored patch needs none."""
        return [(Outcome(space.image), space.start(None)) for space in spaces]

    def _check_params(self) -> None:
        """Check the options, and then load the patch and its placement."""
        # The base class reads `traits`, which needs a patch and a placement. Defaults stand in.
        stored: dict[str, Any] = {}
        side = defaults.PATCH_SIZE
        self.patch = opaque(torch.full((3, side, side), 0.5, device="cpu"))
        self.chosen_placement = choose_placement({}, stored)
        super()._check_params()
        if self.file is not None:
            self.patch, stored, self.trained_through = _read_patch(Path(self.file))
        elif self._origin == "file":
            raise ValueError("--attack patch needs --patch FILE; `robust-det patch` trains one")
        self.chosen_placement = choose_placement(vars(self), stored)
        if self.estimator is not None:
            # This raises for a class that the model lacks.
            patched_labels(self.chosen_placement, self.estimator.detector)


class RandomPatch(Patch):
    """Noise in the patch's place; it is run beside every `patch`."""

    random: bool = True

    controls: ClassVar[tuple[str, ...]] = ()


class AdaptivePatch(Patch):
    """Optimises a patch for each image, through the model's defenses.

    It is the worst case for a patch of this size and placement.

    Args:
        estimator, scale, at, placement, classes, jitter, physical: as for `Patch`. Each image has
            one draw of the distortions, which the attack knows.
        file: a patch to start from, with its placement; by default a grey one.
        steps: gradients per image.
        objective: by default the estimator's, or else "ap".

    Examples:
        >>> attacked = AdaptivePatch(detector, steps=20).generate(x, y)
    """

    steps: Count = 40
    objective: object = None

    inherits: ClassVar[tuple[str, ...]] = ("file", "objective")

    @property
    def _origin(self) -> Literal["optimised"]:
        return "optimised"

    def _search(
        self, detector: Detector, spaces: list["_PatchSpace"]
    ) -> list[tuple[Outcome, Tensor]]:
        results = super()._search(detector, spaces)
        rows = [
            n for n, space in enumerate(spaces) if len(space.target) or self.chosen_placement.at
        ]
        schedule = Schedule(self.steps, first_size=0.3, last_size=0.03)
        ends = ascend(detector, [spaces[row] for row in rows], schedule)
        for row, end in zip(rows, ends, strict=True):
            results[row] = end
        return results


@dataclass
class _PatchSpace:
    """The colours that a patch can take on one image, as the ascent loop sees them."""

    image: Tensor
    target: Instances  # the objects that get a patch
    patch: Tensor
    placement: Placement
    seed: int

    def start(self, generator: torch.Generator | None) -> Tensor:
        return self.patch[:3]

    def advance(self, point: Tensor, gradient: Tensor, size: float) -> Tensor:
        return (point + size * gradient.sign()).clamp(0, 1)

    def render(self, point: Tensor) -> tuple[Tensor, Instances]:
        image = self.pasted(point).image
        return image + ((image * LEVELS).round() / LEVELS - image).detach(), self.target

    def pasted(self, colours: Tensor) -> Pasted:
        patch = torch.cat([colours, self.patch[3:]])
        boxes = self.target.boxes.tolist()
        generator = image_generator(self.image, self.seed)
        (pasted,) = paste([Scene(patch, self.image, boxes, generator)], self.placement)
        return pasted
