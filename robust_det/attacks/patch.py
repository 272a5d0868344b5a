"""A universal patch: where it goes, how it is distorted on the way, and its PNG file."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from torch import Tensor
from torch.nn import functional as F

from robust_det import ops
from robust_det.attacks.base import Attack, Batch, Batched
from robust_det.attacks.outcome import Outcome
from robust_det.core import defaults
from robust_det.core.files import replacing, sha256
from robust_det.core.instances import Instances
from robust_det.core.options import Positive, Share
from robust_det.core.randomness import image_generator
from robust_det.core.registry import ATTACKS
from robust_det.core.traits import Traits
from robust_det.data.images import read_pixels
from robust_det.detectors.detector import Detector
from robust_det.detectors.transform import resize

_PNG_KEY = "robust_det.placement"
_DEGREES, _SHIFT, _ZOOM, _COLOR = 10.0, 0.1, 0.1, 0.1


@dataclass(frozen=True)
class Placement:
    """On each object's centre, with a side of `scale` times the root of the box's area; or at a fixed spot.

    `at` is that spot's centre (x, y) as fractions of the image, and `scale` is then of the shorter side.
    """

    scale: float = defaults.PATCH_SCALE
    at: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "at", self.at and tuple(self.at))
        at = self.at or (0, 0)
        if not 0 < self.scale <= 1 or len(at) != 2 or not all(0 <= each <= 1 for each in at):
            raise ValueError("a patch's scale, and its spot's x and y, are fractions from 0 to 1")

    def paste(
        self, patch: Tensor, image: Tensor, target: Instances, generator: torch.Generator
    ) -> Tensor:
        """The image with the patch on it, each copy turned, shifted, zoomed and lit at random."""
        height, width = image.shape[1:]
        if self.at:
            spots = [(self.at[0] * width, self.at[1] * height, float(min(height, width)))]
        else:
            boxes = target.boxes.tolist()
            spots = [
                ((x + r) / 2, (y + b) / 2, math.sqrt((r - x) * (b - y))) for x, y, r, b in boxes
            ]
        for x, y, extent in sorted(spots, key=lambda spot: -spot[2]):
            sticker = _distorted(patch, max(round(self.scale * extent), 1), generator)
            side = sticker.shape[2]
            left, top = round(x - side / 2), round(y - side / 2)
            if -side < left < width and -side < top < height:
                layer = F.pad(sticker, (left, width - left - side, top, height - top - side))
                image = image * (1 - layer[3:]) + layer[:3]
        return image


def _distorted(patch: Tensor, side: int, generator: torch.Generator) -> Tensor:
    """RGBA, with the colours already multiplied by the opacity."""
    draw = patch.new_empty(6).uniform_(-1, 1, generator=generator)
    patch = ops.adjust_brightness(patch, 1 + _COLOR * draw[0])
    patch = ops.adjust_contrast(patch, 1 + _COLOR * draw[1])
    patch = resize(patch, side, side, antialias=True)
    sticker = F.pad(torch.cat([patch, torch.ones_like(patch[:1])]), [side // 3 + 1] * 4)
    angle, shift, zoom = _DEGREES * draw[2], _SHIFT * side * draw[3:5], 1 + _ZOOM * draw[5]
    return ops.affine(sticker, angle, shift, zoom, 0.0)


def random_patch(size: int, seed: int) -> Tensor:
    return torch.rand(3, size, size, generator=torch.Generator().manual_seed(seed), device="cpu")


def save_patch(patch: Tensor, placement: Placement, path: Path) -> None:
    notes = PngImagePlugin.PngInfo()
    notes.add_text(_PNG_KEY, json.dumps(asdict(placement)))
    pixels = (patch.detach() * 255).round().byte().permute(1, 2, 0).cpu().numpy()
    with replacing(path) as scratch:
        Image.fromarray(pixels).save(scratch, "PNG", pnginfo=notes)


@ATTACKS.register("patch")
class Patch(Batched, Attack):
    """Pastes the patch in an image file, placed as it was in training.

    Args:
        estimator: the detector that `generate` attacks.
        file: the patch, as `train_patch` writes it.
        scale, at: another size, or another fixed spot.
        random: noise takes the patch's place, since covering an object lowers AP by itself.

    Examples:
        >>> attacked = Patch(detector, "runs/patch/patch.png").generate(x, y)
    """

    file: str | Path | None = field(default=None, kw_only=False)
    scale: Positive | None = None
    at: tuple[Share, Share] | None = None
    random: bool = False

    traits: ClassVar[Traits] = Traits(gradients=False, power="paste a patch on each image")
    inherits: ClassVar[tuple[str, ...]] = ("file",)
    controls: ClassVar[tuple[str, ...]] = ("random-patch",)

    @property
    def digest(self) -> str:
        return sha256(Path(str(self.file)))

    def run(self, detector: Detector, batch: Batch) -> list[Outcome]:
        if any(mask is not None for mask in batch.masks):
            raise ValueError("a patch has its own placement; drop the mask")
        side = max(self.patch.shape[1:])
        patch = random_patch(side, detector.seed) if self.random else self.patch
        outcomes = []
        for image, target in zip(batch.images, batch.targets, strict=True):
            generator = image_generator(image, detector.seed)
            pasted = self.placement.paste(patch.to(image), image, target, generator)
            outcomes.append(Outcome(pasted.clamp(0, 1)))
        return outcomes

    def _check_params(self) -> None:
        super()._check_params()
        if self.file is None:
            raise ValueError("--attack patch needs --patch FILE; `robust-det patch` trains one")
        self.patch = torch.from_numpy(np.array(read_pixels(Path(self.file)))).permute(2, 0, 1) / 255
        with Image.open(self.file) as picture:
            stored = json.loads(picture.info.get(_PNG_KEY, "{}"))
        scale = self.scale or stored.get("scale", Placement.scale)
        self.placement = Placement(scale, self.at or stored.get("at"))


@ATTACKS.register("random-patch")
class RandomPatch(Patch):
    """Noise in the patch's place; it is run beside every `patch`."""

    random: bool = True

    controls: ClassVar[tuple[str, ...]] = ()
