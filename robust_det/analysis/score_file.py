"""Scores a COCO results file. It refuses one that would be misread, and says what qualifies the rest."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from robust_det.core.instances import Instances, from_xywh, ignoring_unverified
from robust_det.core.messages import counted, listed
from robust_det.data.annotations import Sample
from robust_det.data.dataset import Dataset
from robust_det.data.formats.coco import read_bbox
from robust_det.data.labels import class_key, read_classes
from robust_det.data.text import identity, number, read_json, reading
from robust_det.metrics.ap import average_precision
from robust_det.metrics.class_order import better_order
from robust_det.metrics.coco import CocoMetrics, id_order
from robust_det.metrics.matching import MAX_DETECTIONS, class_ranks, matched
from robust_det.runs.folder import RunFolder

_Id = int | str
_Numbering = Mapping[_Id, int]  # from a category id to an index into the data's classes
_FIELDS = {"image_id", "category_id", "bbox", "score"}
_NO_CLASS = -1
_IMAGES_TRIED = 200  # enough to tell a misread file from a weak detector
_VISIBLE_AP = 0.0005  # half of the last digit printed
_LARGEST_FRACTION = 1.5  # an unclipped box may pass the image's edge
_NAME_THE_IDS = "name the class of each category id in order, as --classes name,name,..."
_CONVERT = "write them as COCO's x, y, width, height"


class _Image(NamedTuple):
    """An image's objects, and its detections as the file states them."""

    sample: Sample
    truth: Instances[np.ndarray]
    categories: list[_Id]
    boxes: np.ndarray
    scores: np.ndarray

    def detections(self, numbering: _Numbering) -> Instances[np.ndarray]:
        """Return the detections whose category is in the numbering."""
        labels = [numbering.get(category, _NO_CLASS) for category in self.categories]
        areas = self.boxes[:, 2:].prod(1)
        detections = Instances.from_arrays(from_xywh(self.boxes), labels, self.scores, areas)
        return detections[detections.labels != _NO_CLASS]


def score_file(
    dataset: Dataset,
    path: Path,
    limited: bool = False,
    max_detections: int = MAX_DETECTIONS,
    classes: str | None = None,
) -> tuple[dict[str, float | None], list[str]]:
    """Return COCO's 12 figures for a results file, and the notes that qualify them.

    Args:
        dataset: the labels. Its images are not read.
        path: a JSON list of `image_id`, `category_id`, `bbox` and `score`.
        limited: whether the data set was cut short, so that the file may hold other images too.
        max_detections: how many detections of a class count in an image.
        classes: the name of each category id in order, as `read_classes` takes them.
    """
    if not dataset.labelled:
        raise ValueError(
            f"{dataset.source} has no labels to score against; give its label file as --data"
        )
    dataset.check_scorable()
    metrics = CocoMetrics(max_detections)
    in_data_order = _read(dataset, path, limited)
    images = [in_data_order[index] for index in id_order([sample.id for sample in dataset.samples])]
    with reading(path):
        _refuse_fractions(images)
        numbering = _checked_numbering(dataset, path, images, classes)

    for image in images:
        metrics.add(image.detections(numbering), image.truth)
    figures = metrics.figures()
    crowded = cap_note((image.truth for image in images), max_detections)
    notes = [
        *dataset.caveats,
        crowded or _cut_note(images, numbering, max_detections, figures["AP"] or 0.0),
        cap_in_use(max_detections),
        _coverage_note(in_data_order),
        _unknown_categories_note(images, numbering),
        _inverted_boxes_note(images),
    ]
    return figures, [note for note in notes if note]


def _read(dataset: Dataset, path: Path, limited: bool) -> list[_Image]:
    """Read a results file, and return each image of the data with its detections."""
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
            image_id = identity(item["image_id"])
            if image_id in rows:
                categories[image_id].append(identity(item["category_id"]))
                rows[image_id].append([*read_bbox(item["bbox"]), number(item["score"], "score")])
            elif not limited:
                raise ValueError(
                    f"its image_id {image_id!r} is not in {dataset.source}; "
                    "score it against its own data"
                )
    if items and not any(rows.values()):
        raise ValueError(
            f"{path}: no image_id in it is one of {dataset.source} ({listed(rows, 3)}); "
            "score it against its own data"
        )
    images = []
    for sample in dataset.samples:
        table = np.array(rows[sample.id]).reshape(-1, 5)
        truth = _truth(sample, from_xywh(sample.boxes), len(dataset.classes))
        images.append(_Image(sample, truth, categories[sample.id], table[:, :4], table[:, 4]))
    return images


def _truth(sample: Sample, corners: np.ndarray, classes: int) -> Instances[np.ndarray]:
    objects = Instances.from_arrays(
        corners, sample.categories, areas=sample.areas, crowd=sample.crowd
    )
    return ignoring_unverified(objects, sample.verified, range(classes))


def _refuse_fractions(images: list[_Image]) -> None:
    detected = max((image.boxes.max(initial=0) for image in images), default=0)
    labelled = max((image.truth.boxes.max(initial=0) for image in images), default=0)
    if 0 < detected <= _LARGEST_FRACTION < labelled:
        raise ValueError(
            f"no value in a bbox is over {detected:.3g}, so they look like fractions of "
            "the image; write x, y, width and height in pixels"
        )


def _checked_numbering(
    dataset: Dataset, path: Path, images: list[_Image], classes: str | None
) -> _Numbering:
    """Return the class of each category id, unless the file fits far better when read otherwise."""
    ids = {category for image in images for category in image.categories}
    run = RunFolder(path.absolute().parent.parent)
    if classes is None and path.absolute().parent.name == "detections" and run.started:
        # Its form is known, and an attack may well have moved its boxes or swapped its classes.
        names = {category.id: category.name for category in run.truth().categories}
        by_name = _by_name(dataset, names)
        is_complete = len(by_name) == len(names)
        return by_name if is_complete and not dataset.ordered else dataset.category_ids

    if classes is not None:
        numbering = _as_listed(dataset, read_classes(classes), images)
    elif ids.isdisjoint(dataset.category_ids) and all(isinstance(key, str) for key in ids):
        numbering = _by_name(dataset, {key: str(key) for key in ids})
    elif dataset.ordered or len(dataset.classes) == 1 or all(map(str.isdigit, dataset.classes)):
        numbering = dataset.category_ids
    else:
        raise ValueError(
            f"{dataset.source} does not number its classes ({listed(dataset.classes)}), so the "
            f"category ids could mean any of them; {_NAME_THE_IDS}"
        )
    tried = [image for image in images if len(image.scores)][:_IMAGES_TRIED]
    if tried:
        _refuse_other_layouts(tried, numbering, len(dataset.classes))
    if tried and numbering is dataset.category_ids:
        _refuse_other_numberings(tried, dataset)
    return numbering


def _by_name(dataset: Dataset, names: Mapping[_Id, str]) -> _Numbering:
    """Number the categories whose names are among the data's classes. The exact name comes first."""
    indices = {class_key(name): index for index, name in enumerate(dataset.classes)}
    indices |= {name: index for index, name in enumerate(dataset.classes)}
    spellings = {key: name if name in indices else class_key(name) for key, name in names.items()}
    return {key: indices[name] for key, name in spellings.items() if name in indices}


def _as_listed(dataset: Dataset, names: list[str | None], images: list[_Image]) -> _Numbering:
    """Number the categories by their places in `--classes`, which may count from 0 or from 1."""
    ids = {category for image in images for category in image.categories}
    from_zero, from_one = (
        _by_name(dataset, {key: name for key, name in enumerate(names, first) if name})
        for first in (0, 1)
    )
    if 0 in ids or class_key(names[0]) in ("", "background"):
        numbering = from_zero
    elif len(names) in ids:
        numbering = from_one
    else:  # neither the first class nor the last was detected, so only the fit can tell
        numbering = max(from_one, from_zero, key=lambda numbering: _ap(images, numbering))
    with_objects = {index for sample in dataset.samples for index in sample.categories.tolist()}
    if lacking := with_objects - set(numbering.values()):
        missing = listed(dataset.classes[index] for index in sorted(lacking))
        raise ValueError(f"--classes lacks the data's {missing}; add them, spelt as there")
    return numbering


def _refuse_other_layouts(images: list[_Image], numbering: _Numbering, classes: int) -> None:
    """Refuse a file whose AP is far higher if its boxes, or the labels', are read in another form."""
    as_corners = []
    as_centres = []
    labels_as_corners = []
    for image in images:
        start, size = np.hsplit(image.boxes, 2)
        as_corners.append(image._replace(boxes=np.hstack([start, size - start])))
        as_centres.append(image._replace(boxes=np.hstack([start - size / 2, size])))
        truth = _truth(image.sample, image.sample.boxes, classes)
        labels_as_corners.append(image._replace(truth=truth))
    readings = {
        f"its boxes look like x1, y1, x2, y2 (xyxy); {_CONVERT}": as_corners,
        f"its boxes look like a centre and a size (cxcywh); {_CONVERT}": as_centres,
        f"the labels' boxes look like x1, y1, x2, y2 (xyxy); {_CONVERT}": labels_as_corners,
    }
    aps = {mistake: _ap(reading, numbering) for mistake, reading in readings.items()}
    _refuse_best(aps, _ap(images, numbering), len(images))


def _refuse_other_numberings(images: list[_Image], dataset: Dataset) -> None:
    """Refuse a file whose AP is far higher if its category ids are shifted or reordered."""
    fix = f"renumber them, or {_NAME_THE_IDS}"
    aps = {
        f"its category ids look {mistake}; {fix}": _ap(images, numbering)
        for mistake, numbering in _usual_renumberings(dataset.category_ids)
    }
    _refuse_best(aps, _ap(images, dataset.category_ids), len(images))

    detections = [image.detections(dataset.category_ids) for image in images]
    if reordering := better_order(detections, [image.truth for image in images]):
        pairs = (
            f"{dataset.ids_of(old)[0]} for {dataset.classes[new]}"
            for old, new in reordering.moves.items()
        )
        mistake = f"its category ids look like another export's, with {listed(pairs)}; {fix}"
        raise _misread(mistake, len(images), reordering.ap, reordering.assumed_ap)


def _usual_renumberings(numbering: _Numbering) -> Iterator[tuple[str, _Numbering]]:
    numbered = {key: index for key, index in numbering.items() if isinstance(key, int)}
    yield "off by one, too low", {key - 1: index for key, index in numbered.items()}
    yield "off by one, too high", {key + 1: index for key, index in numbered.items()}
    # COCO's 80 classes have ids up to 90, and many models number them without the gaps.
    in_order = [numbered[key] for key in sorted(numbered)]
    for first in (0, 1):
        places: dict[_Id, int] = dict(enumerate(in_order, first))
        yield f"like places in the list of classes, from {first}", places


def _refuse_best(aps: Mapping[str, float], as_written: float, images: int) -> None:
    """Name the mistake whose fix would raise AP most, if it would raise it by much."""
    mistake = max(aps, key=aps.__getitem__)
    if aps[mistake] >= 1.25 * as_written + 0.01:
        raise _misread(mistake, images, aps[mistake], as_written)


def _misread(mistake: str, images: int, ap: float, as_written: float) -> ValueError:
    gain = f"Read so, AP on {counted(images, 'images')} is {ap:.3f} and not {as_written:.3f}"
    return ValueError(f"{mistake}\n{gain}.")


def _ap(images: list[_Image], numbering: _Numbering, cap: int = MAX_DETECTIONS) -> float:
    return average_precision(
        [matched(image.detections(numbering), image.truth, cap) for image in images]
    )


def cap_note(truths: Iterable[Instances[np.ndarray]], max_detections: int) -> str | None:
    """Return a note if an image has more objects of one class than the cap on detections."""
    largest = [np.unique(truth.labels, return_counts=True)[1].max(initial=0) for truth in truths]
    crowded = sum(count > max_detections for count in largest)
    if not crowded:
        return None
    return (
        f"In {counted(crowded, 'images')}, a class has more objects (up to {max(largest)}) than the "
        f"{max_detections} detections that count, so even a perfect detector misses some; "
        f"raise --max-detections to {max(largest)} or more."
    )


def cap_in_use(max_detections: int) -> str | None:
    if max_detections == MAX_DETECTIONS:
        return None
    return f"Up to {max_detections} detections of a class count in an image, not COCO's 100."


def _cut_note(images: list[_Image], numbering: _Numbering, cap: int, ap: float) -> str | None:
    """Return a note if the detections over the cap would change AP."""
    cut = sum((class_ranks(image.detections(numbering)) >= cap).sum() for image in images)
    most = max(len(image.scores) for image in images)
    uncapped = _ap(images, numbering, most) if cut else ap
    if abs(uncapped - ap) < _VISIBLE_AP:
        return None
    return (
        f"Only the best {cap} detections of a class count in an image, which leaves out {cut}; "
        f"with --max-detections {most} all would count, and AP would be {uncapped:.3f}."
    )


def _coverage_note(images: list[_Image]) -> str | None:
    """Note images that lack detections. `images` must be in the data's order, as for --limit."""
    if not any(len(image.truth) and not len(image.scores) for image in images):
        return None
    covered = [count for count, image in enumerate(images, 1) if len(image.scores)]
    fix = "If only some were run, score against those alone, with --data, --limit or --sample."
    if covered and covered[-1] < len(images):
        fix = f"If only the first {covered[-1]} were run, score with --limit {covered[-1]}."
    return (
        f"The detections cover {len(covered)} of the {counted(len(images), 'images')}, and every "
        f"object in the others counts as missed. {fix}"
    )


def _unknown_categories_note(images: list[_Image], numbering: _Numbering) -> str | None:
    unknown = [key for image in images for key in image.categories if key not in numbering]
    if not unknown:
        return None
    return (
        f"Detections of categories that the data lacks are left out: {len(unknown)}, with "
        f"category_id {listed(map(repr, dict.fromkeys(unknown)))}."
    )


def _inverted_boxes_note(images: list[_Image]) -> str | None:
    inverted = sum((image.boxes[:, 2:] < 0).any(1).sum() for image in images)
    if not inverted:
        return None
    return f"Detections with a negative width or height can hit nothing; the file has {inverted}."
