"""Awkward random images, and their figures by pycocotools."""

import contextlib
import io

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from robust_det.core.instances import Instances, from_xywh, to_xywh
from robust_det.metrics.coco import NAMES


def random_images(seed, count=6):
    """(found, truth) pairs with crowds, empty images, ties, stated areas and many detections."""
    random = np.random.default_rng(seed)
    images = []
    for index in range(count):
        # A coarse grid gives equal IoUs, IoUs at a threshold and areas at the end of a range.
        boxes = 8 * np.hstack([random.integers(0, 5, (6, 2)), random.integers(2, 15, (6, 2))])
        boxes[5] = boxes[4] + [8, 0, 0, 0]
        labels = random.integers(3, size=6)
        crowd = (random.random(6) < 0.15) & (np.arange(6) > 0)
        areas = boxes[:, 2] * boxes[:, 3] * random.choice([0.5, 1], 6)
        kept = slice(random.integers(index == 0, 7))
        corners = from_xywh(boxes[kept])
        truth = Instances.from_arrays(corners, labels[kept], None, areas[kept], crowd[kept])

        detections = random.choice([0, 5, 20, 20, 330])
        near = random.integers(6, size=detections)
        guesses = np.where(random.random(detections) < 0.8, labels[near], 0)
        moved = from_xywh(boxes[near] + 4 * random.integers(-1, 2, (detections, 4)))
        found = Instances.from_arrays(moved, guesses, random.random(detections).round(2))
        images.append((found, truth))
    return images


def annotations(instances, image_id):
    """As a COCO file has them."""
    boxes = to_xywh(np.concatenate([instances.boxes, instances.crowd_boxes]))
    labels = np.concatenate([instances.labels, instances.crowd_labels])
    for row, (box, label) in enumerate(zip(boxes.tolist(), labels.tolist(), strict=True)):
        crowd = row >= len(instances)
        area = box[2] * box[3] if crowd or instances.areas is None else instances.areas[row]
        entry = {"image_id": image_id, "category_id": label, "bbox": box, "area": float(area)}
        if instances.scores is None:
            yield entry | {"iscrowd": int(crowd)}
        else:
            yield entry | {"score": float(instances.scores[row])}


def document(instances):
    """A COCO file of one `Instances` an image."""
    entries = [each for image, part in enumerate(instances) for each in annotations(part, image)]
    return {
        "images": [{"id": image, "file_name": f"{image}.jpg"} for image in range(len(instances))],
        "categories": [{"id": label, "name": f"class {label}"} for label in range(3)],
        "annotations": [each | {"id": number} for number, each in enumerate(entries, 1)],
    }


def evaluation(images, cap=100):
    found, truth = COCO(), COCO()
    found.dataset, truth.dataset = map(document, zip(*images, strict=True))
    with contextlib.redirect_stdout(io.StringIO()):
        found.createIndex()
        truth.createIndex()
        result = COCOeval(truth, found, "bbox")
        result.params.maxDets = sorted([min(1, cap), min(10, cap), cap])
        result.evaluate()
        result.accumulate()
    return result


def figures(images, cap=100):
    """Read from the arrays, because pycocotools' own summary looks for a cap of 100."""
    arrays = evaluation(images, cap).eval
    precision, recall = arrays["precision"][..., 2], arrays["recall"]
    parts = [precision[..., 0], precision[0, ..., 0], precision[5, ..., 0]]
    parts += [precision[..., size] for size in (1, 2, 3)]
    parts += [recall[..., 0, place] for place in (0, 1, 2)]
    parts += [recall[..., size, 2] for size in (1, 2, 3)]
    means = [part[part >= 0].mean() if (part >= 0).any() else None for part in parts]
    return dict(zip(NAMES, means, strict=True))
