"""Score a COCO results file, and say whatever qualifies its figures."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from robust_det.core.instances import Instances, from_xywh, ignoring_unverified
from robust_det.data.annotations import Sample
from robust_det.data.dataset import Dataset
from robust_det.data.formats.coco import read_bbox
from robust_det.data.text import identity, number, read_json, reading
from robust_det.metrics.ap import average_precision
from robust_det.metrics.coco import CocoMetrics, id_order
from robust_det.metrics.matching import MAX_DETECTIONS, class_ranks, matched
from robust_det.runs.notes import Note

_Id = int | str
_FIELDS = {"image_id", "category_id", "bbox", "score"}
_NO_CLASS = -1
_IMAGES_TRIED = 200  # enough to tell a misread file from a weak detector
_VISIBLE_AP = 0.0005  # half of the last digit printed
_LARGEST_FRACTION = 1.5  # an unclipped box may pass the image's edge


class _Image(NamedTuple):
    """An image's objects, and its detections as the file states them."""

    truth: Instances[np.ndarray]
    categories: list[_Id]
    boxes: np.ndarray
    scores: np.ndarray

    def found(self, classes: Mapping[_Id, int], layout: str = "xywh") -> Instances[np.ndarray]:
        """Return the detections whose category is among `classes`."""
        start, size = self.boxes[:, :2], self.boxes[:, 2:]
        if layout == "xyxy":
            size = size - start
        elif layout == "cxcywh":
            start = start - size / 2
        labels = [classes.get(category, _NO_CLASS) for category in self.categories]
        corners = from_xywh(np.hstack([start, size]))
        found = Instances.from_arrays(corners, labels, self.scores, areas=size.prod(1))
        return found[found.labels != _NO_CLASS]


def score_file(
    dataset: Dataset, path: Path, limited: bool = False, max_detections: int = MAX_DETECTIONS
) -> tuple[dict[str, float | None], list[Note]]:
    """Return COCO's 12 figures for a results file, and the notes that qualify them.

    Args:
        dataset: the labels. Its images are not read.
        path: a JSON list of `image_id`, `category_id`, `bbox` and `score`.
        limited: whether the data set was cut short, so that the file may hold other images too.
        max_detections: how many detections of a class count in an image.
    """
    if not dataset.labelled:
        raise ValueError(
            f"{dataset.source} has no labels to score against; give its label file as --data"
        )
    dataset.check_scorable()
    metrics = CocoMetrics(max_detections)
    in_data_order = _read(dataset, path, limited)
    images = [in_data_order[index] for index in id_order([each.id for each in dataset.samples])]
    _refuse_fractions(images, path)

    classes = dataset.category_ids
    cut = 0
    for image in images:
        found = image.found(classes)
        metrics.add(found, image.truth)
        cut += int((class_ranks(found) >= max_detections).sum())
    figures = metrics.figures()

    capped = cap_note((image.truth for image in images), max_detections)
    if cut and not capped:
        capped = _cut_note(images, classes, cut, max_detections, figures["AP"] or 0.0)
    notes = [
        *map(Note.text, dataset.caveats),
        capped,
        cap_in_use(max_detections),
        _coverage_note(in_data_order),
        _unknown_categories_note(images, classes),
        _inverted_boxes_note(images),
        _misreading_note(images, classes, max_detections),
    ]
    return figures, [note for note in notes if note]


def cap_note(truths: Iterable[Instances[np.ndarray]], max_detections: int) -> Note | None:
    """Return a note if an image has more objects of one class than the cap on detections."""
    largest = [np.unique(each.labels, return_counts=True)[1].max(initial=0) for each in truths]
    over = sum(count > max_detections for count in largest)
    if not over:
        return None
    return Note("crowded images", count=int(over), most=int(max(largest)), cap=max_detections)


def cap_in_use(max_detections: int) -> Note | None:
    return Note("other cap", cap=max_detections) if max_detections != MAX_DETECTIONS else None


def _read(dataset: Dataset, path: Path, limited: bool) -> list[_Image]:
    items = read_json(path)
    if isinstance(items, dict):
        items = items.get("annotations", [items])
    if not isinstance(items, list):
        raise ValueError(
            f"{path}: a COCO results file is a list of image_id, category_id, bbox and score"
        )
    categories: dict[_Id, list[_Id]] = {sample.id: [] for sample in dataset.samples}
    rows: dict[_Id, list[list[float]]] = {sample.id: [] for sample in dataset.samples}
    for position, item in enumerate(items):
        with reading(f"{path}, detection {position}"):
            if not isinstance(item, dict) or not item.keys() >= _FIELDS:
                raise ValueError("it needs 'image_id', 'category_id', 'bbox' and 'score'")
            image = identity(item["image_id"])
            if image in rows:
                categories[image].append(identity(item["category_id"]))
                rows[image].append([*read_bbox(item["bbox"]), number(item["score"], "score")])
            elif not limited:
                raise ValueError(
                    f"its image_id {image!r} is not in {dataset.source}; "
                    "score it against its own data"
                )
    images = []
    for sample in dataset.samples:
        table = np.array(rows[sample.id]).reshape(-1, 5)
        truth = _truth(sample, len(dataset.classes))
        images.append(_Image(truth, categories[sample.id], table[:, :4], table[:, 4]))
    return images


def _truth(sample: Sample, classes: int) -> Instances[np.ndarray]:
    corners = from_xywh(sample.boxes)
    objects = Instances.from_arrays(
        corners, sample.categories, areas=sample.areas, crowd=sample.crowd
    )
    return ignoring_unverified(objects, sample.verified, range(classes))


def _refuse_fractions(images: list[_Image], path: Path) -> None:
    detected = max((image.boxes.max(initial=0) for image in images), default=0)
    labelled = max((image.truth.boxes.max(initial=0) for image in images), default=0)
    if 0 < detected <= _LARGEST_FRACTION < labelled:
        raise ValueError(
            f"{path}: no value in a bbox is over {detected:.3g}, so they look like fractions of "
            "the image; write x, y, width and height in pixels"
        )


def _cut_note(
    images: list[_Image], classes: Mapping[_Id, int], cut: int, max_detections: int, ap: float
) -> Note | None:
    most = max(len(image.scores) for image in images)
    uncapped = _ap(images, classes, "xywh", most)
    if abs(uncapped - ap) < _VISIBLE_AP:
        return None
    return Note("detections cut", cap=max_detections, cut=cut, most=most, ap=uncapped)


def _coverage_note(images: list[_Image]) -> Note | None:
    """Note images that lack detections. `images` must be in the data's order, as for --limit."""
    covered = [index for index, image in enumerate(images) if len(image.scores)]
    missed = sum(len(image.truth) > 0 and not len(image.scores) for image in images)
    if not missed:
        return None
    counts = {"covered": len(covered), "images": len(images)}
    if covered and covered[-1] + 1 < len(images):
        return Note("first images covered", **counts, first=covered[-1] + 1)
    return Note("some images covered", **counts)


def _unknown_categories_note(images: list[_Image], classes: Mapping[_Id, int]) -> Note | None:
    unknown = [each for image in images for each in image.categories if each not in classes]
    if not unknown:
        return None
    ids = list(map(repr, dict.fromkeys(unknown)))
    return Note("unknown categories", count=len(unknown), ids=ids)


def _inverted_boxes_note(images: list[_Image]) -> Note | None:
    inverted = sum(int((image.boxes[:, 2:] < 0).any(1).sum()) for image in images)
    if not inverted:
        return None
    return Note("inverted boxes", count=inverted)


def _misreading_note(
    images: list[_Image], classes: Mapping[_Id, int], max_detections: int
) -> Note | None:
    """Name the common format mistake whose fix would raise AP most, if it would raise it by much."""
    tried = [image for image in images if len(image.scores)][:_IMAGES_TRIED]
    as_written = _ap(tried, classes, "xywh", max_detections)
    readings = {
        mistake: _ap(tried, other_classes, layout, max_detections)
        for mistake, other_classes, layout in _other_readings(classes)
    }
    mistake = max(readings, key=readings.__getitem__)
    if readings[mistake] < 1.25 * as_written + 0.01:
        return None
    return Note(
        "misread", mistake=mistake, images=len(tried), ap=readings[mistake], written=as_written
    )


def _other_readings(classes: Mapping[_Id, int]) -> Iterator[tuple[Note, Mapping[_Id, int], str]]:
    yield Note("boxes xyxy"), classes, "xyxy"
    yield Note("boxes cxcywh"), classes, "cxcywh"
    numbered = {key: label for key, label in classes.items() if isinstance(key, int)}
    for shift, side in ((-1, "low"), (1, "high")):
        shifted: dict[_Id, int] = {key + shift: label for key, label in numbered.items()}
        yield Note("ids shifted", side=side), shifted, "xywh"
    # COCO's 80 classes have ids up to 90, and many models number them without the gaps.
    in_order = [numbered[key] for key in sorted(numbered)]
    for first in (0, 1):
        places: dict[_Id, int] = dict(enumerate(in_order, first))
        yield Note("ids are positions", first=first), places, "xywh"


def _ap(images: list[_Image], classes: Mapping[_Id, int], layout: str, cap: int) -> float:
    matches = [matched(image.found(classes, layout), image.truth, cap) for image in images]
    return average_precision(matches)
