"""A universal patch: where it goes, how it is distorted on the way, and its PNG file."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from torch import Tensor
from torch.nn import functional as F

from robust_det import ops
from robust_det.attacks.base import DetectorAttack
from robust_det.attacks.outcome import Outcome
from robust_det.core.files import replacing
from robust_det.core.instances import Instances
from robust_det.core.randomness import image_generator
from robust_det.data.images import read_pixels
from robust_det.detectors.pipeline import Pipeline
from robust_det.detectors.transform import resize
from robust_det.estimator import RobustDetector

_PNG_KEY = "robust_det.placement"
_DEGREES, _SHIFT, _ZOOM, _COLOR = 10.0, 0.1, 0.1, 0.1


@dataclass(frozen=True)
class Placement:
    """On each object's centre, with a side of `scale` times the root of the box's area; or at a fixed spot.

    `at` is that spot's centre (x, y) as fractions of the image, and `scale` is then of the shorter side.
    """

    scale: float = 0.3
    at: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if not 0 < self.scale <= 1 or (
            self.at and (len(self.at) != 2 or not all(0 <= v <= 1 for v in self.at))
        ):
            raise ValueError(
                "a patch's scale, and the x and y of its spot, are fractions from 0 to 1"
            )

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
            left, top = round(x - sticker.shape[2] / 2), round(y - sticker.shape[1] / 2)
            if -sticker.shape[2] < left < width and -sticker.shape[1] < top < height:
                layer = F.pad(
                    sticker,
                    (left, width - left - sticker.shape[2], top, height - top - sticker.shape[1]),
                )
                image = image * (1 - layer[3:]) + layer[:3]
        return image


def _distorted(patch: Tensor, side: int, generator: torch.Generator) -> Tensor:
    """RGBA, with the colours already multiplied by the opacity."""
    draw = patch.new_empty(6).uniform_(-1, 1, generator=generator)
    patch = ops.adjust_contrast(
        ops.adjust_brightness(patch, 1 + _COLOR * draw[0]), 1 + _COLOR * draw[1]
    )
    patch = resize(patch, side, side, antialias=True)
    sticker = F.pad(torch.cat([patch, torch.ones_like(patch[:1])]), [side // 3 + 1] * 4)
    return ops.affine(
        sticker, _DEGREES * draw[2], _SHIFT * side * draw[3:5], 1 + _ZOOM * draw[5], 0.0
    )


def random_patch(size: int, seed: int) -> Tensor:
    return torch.rand(3, size, size, generator=torch.Generator().manual_seed(seed), device="cpu")


def save_patch(patch: Tensor, placement: Placement, path: Path) -> None:
    notes = PngImagePlugin.PngInfo()
    notes.add_text(_PNG_KEY, json.dumps(asdict(placement)))
    pixels = (patch.detach() * 255).round().byte().permute(1, 2, 0).cpu().numpy()
    with replacing(path) as scratch:
        Image.fromarray(pixels).save(scratch, "PNG", pnginfo=notes)


class Patch(DetectorAttack):
    """Applies the patch in an image file, placed as it was in training unless `scale` or `at` is given.

    With `random`, noise of the same size takes its place: covering an object lowers AP by itself.
    """

    def __init__(
        self,
        estimator: RobustDetector,
        file: str | Path,
        *,
        scale: float | None = None,
        at: tuple[float, float] | None = None,
        random: bool = False,
    ) -> None:
        super().__init__(estimator)
        self.patch = torch.from_numpy(np.array(read_pixels(Path(file)))).permute(2, 0, 1) / 255
        with Image.open(file) as picture:
            stored = json.loads(picture.info.get(_PNG_KEY, "{}"))
        self.placement = Placement(
            scale or stored.get("scale", Placement.scale), at or stored.get("at")
        )
        if random:
            self.patch = random_patch(max(self.patch.shape[1:]), estimator.seed)

    def _attack(
        self, pipeline: Pipeline, images: list[Tensor], targets: list[Instances], masks: list[Any]
    ) -> list[Outcome]:
        if any(mask is not None for mask in masks):
            raise ValueError("a patch has its own placement; drop the mask")
        return [
            Outcome(
                self.placement.paste(
                    self.patch.to(x), x, target, image_generator(x, pipeline.seed)
                ).clamp(0, 1)
            )
            for x, target in zip(images, targets, strict=True)
        ]
