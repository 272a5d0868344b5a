"""The photos to choose from: a data set's, and those that were added."""

import re
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from robust_det.core.instances import Instances
from robust_det.core.registry import did_you_mean
from robust_det.data.dataset import Dataset
from robust_det.data.discover import SAMPLE, read_folder
from robust_det.data.images import read_pixels
from robust_det.data.labels import LabelMap
from robust_det.detectors.detector import Detector
from robust_det.evaluation.class_order import checked_classes
from robust_det.explorer.steps import as_picture
from robust_det.report.plots.marks import class_name

LONGEST_SIDE = 1333  # of an added photo; COCO's detectors resize to no more


@dataclass(frozen=True)
class Photo:
    name: str
    image: Image.Image
    dataset: Dataset  # of this photo alone
    label_map: LabelMap | None = None
    truth: Instances[np.ndarray] | None = None  # under the model's labels
    labels: tuple[int, ...] | None = None  # those that its data set has


class Album:
    """The photos to choose from, each with a unique name. A data set's photo is read when chosen."""

    def __init__(
        self, detector: Detector, dataset: Dataset, label_map: LabelMap | None, is_sample: bool
    ) -> None:
        try:
            self._match = checked_classes(detector, dataset, label_map)
        except ValueError:
            if label_map or not is_sample:
                raise
            # The bundled labels are no use to a model of other things, but the photos are.
            dataset = read_folder(SAMPLE.parent)
            self._match = checked_classes(detector, dataset, None)
        self._dataset = dataset
        self._label_map = label_map
        self.classes = self._match.names
        self.notes = self._match.notes
        self._uploads = Path(tempfile.mkdtemp())
        weakref.finalize(self, shutil.rmtree, self._uploads, ignore_errors=True)
        self._photos: dict[str, int | Photo] = {}
        for index, sample in enumerate(dataset.samples):
            self._photos[self._free(sample.name)] = index
        self.class_options = _class_options(detector, self.classes)

    @property
    def names(self) -> list[str]:
        return list(self._photos)

    def __getitem__(self, name: str) -> Photo:
        if name not in self._photos:
            raise ValueError(f"there is no photo {name!r}.{did_you_mean(name, self._photos)}")
        if isinstance(index := self._photos[name], Photo):
            return index
        dataset = self._dataset.subset([index])
        image = as_picture(dataset.image(0))
        if not dataset.labelled:
            return Photo(name, image, dataset)
        labels = tuple(sorted({label for label in self._match.labels if label is not None}))
        return Photo(name, image, dataset, self._label_map, dataset.objects(0, self._match), labels)

    def add(self, name: str, content: bytes) -> tuple[str, str]:
        """Add an uploaded photo, and return its name and a sentence on what was done."""
        path = self._uploads / f"{len(self._photos)}.png"  # the reader goes by the content
        path.write_bytes(content)
        try:
            image = Image.fromarray(read_pixels(path))
        except ValueError as error:
            raise ValueError(str(error).replace(str(path), name)) from None
        name = self._free(name)
        width, height = image.size
        image.thumbnail((LONGEST_SIDE, LONGEST_SIDE), Image.Resampling.LANCZOS)
        image.save(path, compress_level=1)
        self._photos[name] = Photo(name, image, read_folder(path))
        if image.size == (width, height):
            return name, f"Added {name}."
        return name, f"Added {name}, scaled from {width}x{height} to {image.width}x{image.height}."

    def _free(self, name: str) -> str:
        free = name
        number = 1
        while free in self._photos:
            number += 1
            free = f"{name} ({number})"
        return free


def _class_options(detector: Detector, classes: Sequence[str | None]) -> dict[str, str]:
    """Return, for each class name, the text that stands for it in an objective's options."""
    options = {}
    for label in detector.labels:
        name = class_name(label, classes)
        if detector.classes is None:
            options[name] = str(label)
        elif detector.classes[label]:
            is_plain = re.fullmatch(r"(?i)(?!true$|false$|none$)[a-z][\w ]*", name)
            options[name] = name if is_plain else repr(name)
    return options
