"""Saves the pictures of a run: the clean images, the worst-hit ones, and any that were asked for."""

import heapq
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from robust_det.analysis.summary import WORST_SHOWN
from robust_det.core.files import replacing, write_json
from robust_det.core.specs import LEVELS
from robust_det.data.annotations import Sample
from robust_det.data.dataset import Dataset
from robust_det.detectors.transform import resize
from robust_det.evaluation.worker import Prepared
from robust_det.metrics.outcomes import changes_at
from robust_det.runs.folder import RunFolder
from robust_det.runs.schema import Record

_CLEAN_PICTURES = 100
_CLEAN_SIDE, _PREVIEW_SIDE = 640, 480


def save_clean_pictures(dataset: Dataset, folder: RunFolder) -> None:
    """Save the first images for the report to embed, and record where all of them are."""
    for index in range(min(len(dataset), _CLEAN_PICTURES)):
        if not (path := folder.clean_picture_path(index)).exists():
            try:
                picture = _as_picture(_as_rgb(dataset.image(index)))
            except Exception:  # the run itself has met this too, and reports it for that image
                continue
            picture.thumbnail((_CLEAN_SIDE, _CLEAN_SIDE))
            with replacing(path) as scratch:
                picture.save(scratch, "JPEG", quality=70)
    write_json(folder.sources_path, [_source(each, folder.path) for each in dataset.samples])


class AttackedPictures:
    """Keeps a preview of each attack's worst-hit images."""

    def __init__(self, folder: RunFolder, threshold: float) -> None:
        self._folder, self._threshold = folder, threshold
        self._worst: dict[str, list[tuple[int, float, int]]] = defaultdict(list)

    def add(self, before: Record, after: Record, prepared: Prepared, attacked: Tensor) -> None:
        moved = after.truth.instances() if after.truth and after.moved else None
        found = before.detections(), after.detections()
        changes = changes_at(self._threshold, *found, prepared.scored.truth, moved)
        harm, key = (changes.lost, before.score - after.score, -prepared.index), after.attack
        # An image among the whole run's worst was also among this worker's worst when it was seen.
        self._worst[key] = heapq.nlargest(WORST_SHOWN, [*self._worst[key], harm])
        if harm in self._worst[key]:
            path = self._folder.preview_path(key, after.image)
            save_png(_preview(prepared.image, attacked), path)


def save_png(image: Tensor, path: Path) -> None:
    with replacing(path) as scratch:
        _as_picture(image).save(scratch, "PNG", compress_level=1)


def _source(sample: Sample, folder: Path) -> str | None:
    """Return an image's relative path, unless a browser would rotate it away from its boxes."""
    if sample.path and sample.upright:
        with suppress(ValueError):  # on another drive
            return Path(os.path.relpath(sample.path.resolve(), folder.resolve())).as_posix()
    return None


def _preview(clean: Tensor, attacked: Tensor) -> Tensor:
    """Return both images side by side, shrunk. The change is sampled, as averaging would cancel it."""
    clean, attacked = _as_rgb(clean), _as_rgb(attacked)
    scale = min(_PREVIEW_SIDE / max(clean.shape[1:]), 1)
    height, width = (max(round(side * scale), 1) for side in clean.shape[1:])
    small = (resize(clean, height, width, antialias=True) * LEVELS).round() / LEVELS
    change = F.interpolate((attacked - clean)[None], (height, width))[0]
    return torch.cat([small, small + change], dim=2).clamp(0, 1)


def _as_rgb(image: Tensor) -> Tensor:
    return (image if len(image) >= 3 else image.repeat(3, 1, 1))[:3].cpu()


def _as_picture(image: Tensor) -> Image.Image:
    pixels = (image * LEVELS).round().byte().permute(1, 2, 0).squeeze(2)
    return Image.fromarray(pixels.cpu().numpy())
