"""COCO's 12 figures, by pycocotools."""

import contextlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from robust_det.data.coco import read_bbox
from robust_det.data.dataset import Dataset
from robust_det.data.text import identity, number, read_json, reading
from robust_det.evaluation.matching import Found, Truth

NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")


def id_order(ids: Sequence[int | str]) -> list[int]:
    """Equal scores rank by image id, as in pycocotools, so that the order of the images does not matter."""
    return sorted(range(len(ids)), key=lambda index: (isinstance(ids[index], str), ids[index]))


def coco_metrics(truths: Sequence[Truth], found: Sequence[Found]) -> dict[str, float | None]:
    """For images in `id_order`. A figure is None where there is no object of that size."""
    labels = sorted({label for truth in truths for label in truth.labels.tolist()})
    if not labels:
        return dict.fromkeys(NAMES)
    objects, detections = [], []
    for image, (truth, each) in enumerate(zip(truths, found, strict=True), 1):
        for box, label, crowd, area in zip(*truth.to_json().values(), strict=True):
            objects.append(
                {
                    "image_id": image,
                    "category_id": label,
                    "bbox": box,
                    "iscrowd": crowd,
                    "area": area,
                }
            )
        for box, label, score in zip(
            each.boxes.tolist(), each.labels.tolist(), each.scores.tolist(), strict=True
        ):
            area = box[2] * box[3]
            detections.append(
                {"image_id": image, "category_id": label, "bbox": box, "score": score, "area": area}
            )
    with contextlib.redirect_stdout(io.StringIO()):
        # Built by hand, because loadRes raises on the empty list that a complete attack leaves.
        evaluation = COCOeval(
            *(_coco(items, len(truths), labels) for items in (objects, detections)), "bbox"
        )
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {
        name: None if value < 0 else float(value)
        for name, value in zip(NAMES, evaluation.stats, strict=True)
    }


def _coco(annotations: list[dict[str, Any]], images: int, labels: list[int]) -> Any:
    for key, annotation in enumerate(annotations, 1):  # an id of 0 would count as a miss
        annotation["id"] = key
    coco: Any = COCO()
    coco.dataset = {
        "images": [{"id": image} for image in range(1, images + 1)],
        "categories": [{"id": label} for label in labels],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def score_file(dataset: Dataset, path: Path, limited: bool = False) -> dict[str, float | None]:
    """Score a COCO results file. If the data set was `limited`, detections on other images are passed over."""
    if not dataset.labelled:
        raise ValueError(
            f"{dataset.source} has no labels to score against; give its label file as --data"
        )
    items = read_json(path)
    items = items.get("annotations", [items]) if isinstance(items, dict) else items
    if not isinstance(items, list):
        raise ValueError(
            f"{path}: a COCO results file is a list of image_id, category_id, bbox and score"
        )
    rows: dict[int | str, list[list[float]]] = {sample.id: [] for sample in dataset.samples}
    strangers = 0
    for position, item in enumerate(items):
        with reading(f"{path}, detection {position}"):
            if not isinstance(item, dict) or not {
                "image_id",
                "category_id",
                "bbox",
                "score",
            } <= set(item):
                raise ValueError("it needs 'image_id', 'category_id', 'bbox' and 'score'")
            image, category = (
                identity(item["image_id"]),
                dataset.category_ids.get(identity(item["category_id"])),
            )
            if image not in rows and not limited:
                raise ValueError(
                    f"its image_id {image!r} is not in {dataset.source}; score it against its own data"
                )
            strangers += category is None
            if image in rows and category is not None:
                rows[image].append(
                    [*read_bbox(item["bbox"]), category, number(item["score"], "score")]
                )
    if strangers:
        dataset.notes["detections of categories that the data lacks, left out"] = strangers
    samples = [dataset.samples[index] for index in id_order(list(rows))]
    tables = (np.array(rows[sample.id]).reshape(-1, 6) for sample in samples)
    return coco_metrics(
        [Truth(sample.boxes, sample.categories, sample.crowd, sample.areas) for sample in samples],
        [Found(table[:, :4], table[:, 4].astype(np.int64), table[:, 5]) for table in tables],
    )
