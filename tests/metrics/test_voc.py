import numpy as np
import pytest
from robust_det.core.instances import Instances
from robust_det.metrics.voc import Voc07


def voc_ap(images):
    metric = Voc07()
    for detections, truth in images:
        metric.add(detections, truth)
    return metric.ap()


def iou(one, other):
    sides = np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2])
    shared = sides.clip(0).prod()
    return shared / ((one[2:] - one[:2]).prod() + (other[2:] - other[:2]).prod() - shared)


def by_the_rules(images, label):
    """One class's AP, a detection at a time, as the VOC challenge describes it."""
    ranked = [
        (score, index, box)
        for index, (detections, _) in enumerate(images)
        for score, box in zip(
            *(v[detections.labels == label] for v in (detections.scores, detections.boxes)), strict=True
        )
    ]
    objects = sum((truth.labels == label).sum() for _, truth in images)
    taken, judged, curve = set(), 0, [(0, 0)]
    for _, index, box in sorted(ranked, key=lambda row: -row[0]):
        truth = images[index][1].as_dict()
        overlap = [
            iou(box, other) * (name == label) for other, name in zip(truth["boxes"], truth["labels"], strict=True)
        ]
        nearest = int(np.argmax(overlap))
        if overlap[nearest] >= 0.5:
            if truth["iscrowd"][nearest]:
                continue
            taken.add((index, nearest))
        judged += 1
        curve.append((len(taken) / objects, len(taken) / judged))
    return np.mean([max([p for r, p in curve if r >= level / 10], default=0) for level in range(11)])


def test_it_equals_the_rules_applied_one_detection_at_a_time():
    random = np.random.default_rng(0)
    images = []
    for _ in range(20):
        corners = random.uniform(0, 30, (6, 2))
        boxes = np.hstack([corners, corners + 30])
        labels = random.integers(2, size=6)
        truth = Instances.from_arrays(boxes, labels, crowd=random.random(6) < 0.3)
        rows = random.integers(6, size=10)
        detections = Instances.from_arrays(boxes[rows] + random.normal(0, 4, (10, 4)), labels[rows], random.random(10))
        images.append((detections, truth))
    assert voc_ap(images) == pytest.approx(np.mean([by_the_rules(images, label) for label in (0, 1)]))


def test_a_duplicate_is_false_even_where_coco_would_give_it_the_next_object():
    truth = Instances.from_arrays([[0, 0, 10, 10], [2, 0, 12, 10]], [0, 0])
    detections = Instances.from_arrays([[0, 0, 10, 10]] * 2, [0, 0], [0.9, 0.8])
    assert voc_ap([(detections, truth)]) == pytest.approx(6 / 11)


def test_no_objects_give_no_figure_and_no_detections_give_zero():
    nothing = Instances.from_arrays([], [], [])
    assert voc_ap([(Instances.from_arrays([[0, 0, 9, 9]], [0], [1]), nothing)]) is None
    assert voc_ap([(nothing, Instances.from_arrays([[0, 0, 9, 9]], [0]))]) == 0
