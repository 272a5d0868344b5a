"""Saves the pictures of a run: the clean images, the worst-hit ones, and any that were asked for."""

import heapq
import shutil
from collections import defaultdict
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from robust_det.analysis.summary import WORST_SHOWN
from robust_det.core.files import replacing, write_json
from robust_det.core.settings import EvaluateOptions
from robust_det.core.specs import LEVELS
from robust_det.data.annotations import Sample
from robust_det.data.dataset import Dataset
from robust_det.detectors.transform import resize
from robust_det.evaluation.worker.prepared import Prepared
from robust_det.metrics.outcomes import changes_at
from robust_det.runs.folder import RunFolder
from robust_det.runs.schema import Job, Record
from robust_det.runs.sharing import relative_path

_CLEAN_PICTURES = 100
_CLEAN_SIDE = 640
_PREVIEW_SIDE = 480


class Pictures:
    """Keeps a preview of each attack's worst-hit images, and with `save_images` every attacked one.

    Args:
        pngs: the name that each image is saved under.
        jobs: those of this launch.
    """

    def __init__(
        self, folder: RunFolder, pngs: list[str], jobs: list[Job], options: EvaluateOptions
    ) -> None:
        self._folder = folder
        self._pngs = pngs
        self._options = options
        self._saved_keys = {
            job.round_key(index)
            for job in jobs
            if options.save_images or (options.transfer_matrix and job.kind == "attack")
            for index in range(job.traits.rounds)
        }
        self._worst: dict[str, list[tuple[int, float, int]]] = defaultdict(list)

    def unsaved(self, key: str) -> set[int]:
        """Return the images that are to be saved under this key, and are not."""
        images = range(len(self._pngs)) if key in self._saved_keys else ()
        return {image for image in images if not self._png_path(key, image).exists()}

    def add(self, before: Record, after: Record, prepared: Prepared, attacked: Tensor) -> None:
        """Save an attacked image if that was asked for, and its preview if it is among the worst hit."""
        key = after.attack
        if key in self._saved_keys:
            save_png(attacked, self._png_path(key, after.image))
        if self._options.no_pictures:
            return
        moved = after.truth.instances() if after.truth and after.moved else None
        truth = prepared.scored.truth
        threshold = self._options.threshold
        changes = changes_at(threshold, before.detections(), after.detections(), truth, moved)
        harm = changes.lost, before.score - after.score, -prepared.index
        # An image among the whole run's worst was also among this worker's worst when it was seen.
        self._worst[key] = heapq.nlargest(WORST_SHOWN, [*self._worst[key], harm])
        if harm in self._worst[key]:
            path = self._folder.preview_path(key, after.image)
            save_png(_preview(prepared.image, attacked), path)

    def remove(self, key: str, image: int) -> None:
        """Remove an image's pictures from an earlier launch, which are of another result."""
        for path in self._paths(key, image):
            path.unlink(missing_ok=True)

    def copy(self, old_key: str, new_key: str, image: int) -> None:
        for old, new in zip(self._paths(old_key, image), self._paths(new_key, image), strict=True):
            if old.exists():
                with replacing(new) as scratch:
                    shutil.copyfile(old, scratch)

    def remove_rounds(self, job: Job) -> None:
        """Remove the pictures of a job's rounds, once those that stand have been copied."""
        for key in map(job.round_key, range(job.traits.rounds - 1)):
            shutil.rmtree(self._folder.own(f"images/{key}"), ignore_errors=True)
            for path in self._folder.own("previews").glob(f"{key}-*.png"):
                path.unlink()

    def finish(self, dataset: Dataset) -> None:
        """Save the first clean images for the report to embed, and record where all of them are."""
        folder = self._folder
        if self._options.no_pictures:
            if folder.own("previews").exists():  # from an earlier launch
                shutil.rmtree(folder.own("previews"))
            return
        for index in range(min(len(dataset), _CLEAN_PICTURES)):
            if not (path := folder.clean_picture_path(index)).exists():
                _save_clean_picture(dataset, index, path)
        sources = [_source(sample, folder.path) for sample in dataset.samples]
        write_json(folder.sources_path, sources)

    def _png_path(self, key: str, image: int) -> Path:
        return self._folder.image_path(key, self._pngs[image])

    def _paths(self, key: str, image: int) -> list[Path]:
        return [self._png_path(key, image), self._folder.preview_path(key, image)]


def _save_clean_picture(dataset: Dataset, index: int, path: Path) -> None:
    try:
        picture = _as_picture(_as_rgb(dataset.image(index)))
    except Exception:  # the run itself has met this too, and reports it for that image
        return
    picture.thumbnail((_CLEAN_SIDE, _CLEAN_SIDE))
    with replacing(path) as scratch:
        picture.save(scratch, "JPEG", quality=70)


def save_png(image: Tensor, path: Path) -> None:
    with replacing(path) as scratch:
        _as_picture(image).save(scratch, "PNG", compress_level=1)


def _source(sample: Sample, folder: Path) -> str | None:
    """Return an image's relative path, unless a browser would rotate it away from its boxes."""
    if sample.path and sample.upright:
        return relative_path(sample.path, folder)
    return None


def _preview(clean: Tensor, attacked: Tensor) -> Tensor:
    """Return both images side by side, shrunk. The change is sampled, as averaging would cancel it."""
    clean = _as_rgb(clean)
    attacked = _as_rgb(attacked)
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
