"""Works out what kind of data a path holds."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from robust_det.data.assemble import Entry, assemble
from robust_det.data.coco import read_coco
from robust_det.data.dataset import Dataset, first
from robust_det.data.images import SUFFIXES, Locator, files_under
from robust_det.data.text import read_text
from robust_det.data.val2017 import read_val2017
from robust_det.data.voc import read_voc
from robust_det.data.yolo import read_yolo

SAMPLE = Path(__file__).with_name("photos") / "instances.json"
logger = logging.getLogger(__name__)


def load_dataset(
    data: str | Path | None = None,
    images: str | Path | None = None,
    limit: int | None = None,
    *,
    split: str | None = None,
    with_images: bool = True,
) -> Dataset:
    """Read and check a data set: a label file, a folder, "coco-val2017", or by default the bundled sample.

    `images` names the folder of the images, `limit` takes the first so many, and `split` is for YOLO.
    """
    if images is not None and not Path(images).is_dir():
        raise FileNotFoundError(f"there is no folder {images}; check --images")
    if str(data) == "coco-val2017":
        return read_val2017(images, limit, with_images)
    if data is None or (str(data) == "sample" and not Path(data).exists()):
        return replace(read_coco(SAMPLE, images, limit, with_images=with_images), source="sample")
    path = Path(data).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}; check --data")
    labels = _labels_in(path) if path.is_dir() else path
    suffix = labels.suffix.lower() if labels and labels.is_file() else None
    if labels is not None and suffix in (".yaml", ".yml"):
        return read_yolo(labels, images, limit, split=split)
    if split:
        raise ValueError(
            "--split is for a YOLO data.yaml; give the split's own file or folder as --data"
        )
    if labels is None or suffix in SUFFIXES:
        return read_folder(path, limit)
    if suffix == ".json":
        return read_coco(labels, images, limit, with_images=with_images)
    if suffix in (None, ".xml", ".txt"):
        return read_voc(labels, images, limit, with_images=with_images)
    raise ValueError(
        f"cannot read {path}; give a COCO .json, a YOLO data.yaml or a folder, unpacked if it is a zip"
    )


def as_dataset(
    data: object, limit: int | None = None, data_classes: Sequence[str | None] | None = None
) -> Dataset:
    """Whatever `evaluate` takes as its data.

    Args:
        data: what `load_dataset` takes, a `Dataset`, or (image, target) pairs.
        limit: how many images to take.
        data_classes: the name of each label of the pairs.

    Example:
        >>> len(as_dataset(None, limit=2))
        2
    """
    if isinstance(data, Dataset):
        dataset = data.head(limit)
    elif data is None or isinstance(data, str | os.PathLike):
        dataset = load_dataset(data and os.fspath(data), limit=limit)
    else:
        from robust_det.data.in_memory import from_pairs  # it imports torch

        return from_pairs(data, data_classes, limit)
    if data_classes is not None:
        logger.warning(
            "data_classes has no effect on %s: it is for (image, target) pairs. "
            "To rename classes, use label_map.",
            dataset.source,
        )
    return dataset


def read_folder(path: str | Path, limit: int | None = None) -> Dataset:
    """Unlabelled images: a folder of them, or one. A model is scored against its own confident detections."""
    path = Path(path)
    root, files = (path, files_under(path, SUFFIXES)) if path.is_dir() else (path.parent, [path])
    entries = [
        Entry(n, file.relative_to(root).as_posix(), path=file) for n, file in enumerate(files, 1)
    ]
    return replace(
        assemble(path, first(entries, limit), [], {}, Counter(), Locator([root])), labelled=False
    )


def _labels_in(folder: Path) -> Path | None:
    """The one label file in the folder, the folder itself for VOC, or None where it has no labels."""
    files = files_under(folder, {".json", ".yaml", ".yml", ".xml", ".txt"}, depth=3)

    def holding(suffixes: tuple[str, ...], *words: str) -> list[Path]:
        texts = ((file, read_text(file)) for file in files if file.suffix.lower() in suffixes)
        return [file for file, text in texts if all(word in text for word in words)]

    found = holding((".json",), '"images"', '"annotations"') + holding((".yaml", ".yml"), "names")
    if len(found) > 1:
        listed = ", ".join(str(file.relative_to(folder)) for file in found[:6])
        raise ValueError(f"{folder} holds several data sets ({listed}); give one of them as --data")
    if found:
        return found[0]
    if any(file.suffix.lower() == ".xml" for file in files):
        return folder
    stems = {image.stem for image in files_under(folder, SUFFIXES)}
    if stray := next((file for file in files if file.stem in stems), None):
        raise ValueError(
            f"{folder} has label files such as {stray.name}, but no data.yaml or COCO JSON. Add a data.yaml "
            "with `val:` and `names:` for YOLO labels, or give a folder that holds only the images."
        )
    return None
