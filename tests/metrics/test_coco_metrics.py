from dataclasses import replace

import coco_oracle
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from robust_det import mean_average_precision
from robust_det.metrics.coco import NAMES, CocoMetrics, id_order


def figures(images, *cap):
    metrics = CocoMetrics(*cap)
    for found, truth in images:
        metrics.add(found, truth)
    return metrics.figures()


@given(st.integers(0, 10**6))
def test_the_figures_are_pycocotools_summary(seed):
    images = coco_oracle.random_images(seed)
    oracle = coco_oracle.evaluation(images)
    oracle.summarize()
    ours = figures(images)
    assert tuple(ours) == NAMES
    assert [-1 if each is None else each for each in ours.values()] == pytest.approx(oracle.stats)


@pytest.mark.parametrize("cap", [1, 4, 30, 1000])
@pytest.mark.parametrize("seed", range(4))
def test_another_cap_takes_the_place_of_100(seed, cap):
    images = coco_oracle.random_images(seed)
    assert figures(images, cap) == pytest.approx(coco_oracle.figures(images, cap))


@pytest.mark.parametrize("pairs", [0, 300, 3000])
def test_the_figures_do_not_depend_on_which_images_are_matched_together(pairs, monkeypatch):
    monkeypatch.setattr("robust_det.metrics.coco._MOST_PAIRS", pairs)
    images = [image for seed in range(3) for image in coco_oracle.random_images(seed)]
    assert figures(images) == pytest.approx(coco_oracle.figures(images, 100))


def test_the_stated_areas_of_detections_count():
    images = coco_oracle.random_images(3)
    stated = [(replace(found, areas=np.full(len(found), 50.0)), truth) for found, truth in images]
    assert figures(stated) == pytest.approx(coco_oracle.figures(stated))
    assert figures(stated) != pytest.approx(figures(images))


def test_no_detections_give_zero_and_no_objects_give_no_figure():
    images = coco_oracle.random_images(0)
    assert set(figures([(found[:0], truth) for found, truth in images]).values()) <= {0, None}
    assert figures([(found, truth[:0]) for found, truth in images]) == dict.fromkeys(NAMES)
    assert figures([]) == dict.fromkeys(NAMES)


def test_a_cap_under_one_is_refused():
    with pytest.raises(ValueError, match="--max-detections"):
        CocoMetrics(0)


def test_numbers_come_before_names():
    assert id_order(["b", 10, "a", 9]) == [3, 1, 2, 0]


@pytest.mark.parametrize("seed", range(5))
def test_mean_average_precision_of_plain_dicts_is_pycocotools(seed):
    images = coco_oracle.random_images(seed)
    targets = [
        {
            "boxes": np.concatenate([truth.boxes, truth.crowd_boxes]),
            "labels": np.concatenate([truth.labels, truth.crowd_labels]),
            "area": np.concatenate([truth.areas, np.ones(len(truth.crowd_boxes))]),
            "iscrowd": [0] * len(truth) + [1] * len(truth.crowd_boxes),
        }
        for _, truth in images
    ]
    predictions = [found.as_dict() for found, _ in images]
    assert mean_average_precision(predictions, targets) == pytest.approx(coco_oracle.figures(images))
    with pytest.raises(ValueError, match="one for each image"):
        mean_average_precision(predictions, targets[1:])
