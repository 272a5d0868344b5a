import coco_oracle
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from robust_det.metrics.ap import average_precision, class_ap, mean_ap
from robust_det.metrics.interval import resample
from robust_det.metrics.matching import Matches, matched


@given(st.integers(0, 10**6))
def test_ap_from_matches_is_pycocotools(seed):
    images = coco_oracle.random_images(seed)
    ap = average_precision([matched(*image) for image in images])
    assert ap == pytest.approx(coco_oracle.figures(images)["AP"], abs=1e-12)


def test_a_resample_scores_as_that_many_copies_of_each_image():
    random = np.random.default_rng(0)
    images = coco_oracle.random_images(1)
    for found, _ in images:
        found.scores[:] = random.random(len(found))  # no ties, which copies would rank in turns
    weights = resample(len(images), seed=0, count=5)
    assert (weights.sum(0) == len(images)).all()
    samples = mean_ap(class_ap([matched(*image) for image in images], weights))
    for column, ap in zip(weights.T.astype(int), samples, strict=True):
        copies = [images[index] for index in np.repeat(range(len(images)), column)]
        assert ap == pytest.approx(coco_oracle.figures(copies)["AP"], abs=1e-6)


def test_a_resample_leaves_out_the_classes_that_it_does_not_draw():
    hit = Matches(np.array([0]), np.array([0.9]), np.array([1023]), np.array([0]))
    miss = Matches(np.array([0]), np.array([0.1]), np.array([0]), np.array([1]))
    weights = np.array([[1, 2, 0, 0], [1, 0, 2, 0]], np.float32)
    assert mean_ap(class_ap([hit, miss], weights)).tolist() == [0.5, 1, 0]


def test_ap_without_objects_is_zero():
    false_box = Matches(np.array([0]), np.array([0.9]), np.array([0]), np.zeros(0, int))
    assert average_precision([false_box]) == average_precision([]) == 0
