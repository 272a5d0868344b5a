from dataclasses import replace

import coco_oracle
import numpy as np
import pytest
from robust_det.core.instances import Instances, from_xywh
from robust_det.metrics.matching import IGNORED_SHIFT, match, matched
from robust_det.metrics.outcomes import changes_at


def squares(lefts, labels, scores=None, crowd=None):
    boxes = from_xywh([[left, 0, 10, 10] for left in lefts])
    return Instances.from_arrays(boxes, labels, scores, crowd=crowd)


@pytest.mark.parametrize("cap", [3, 100])
@pytest.mark.parametrize("seed", range(12))
def test_each_bit_is_pycocotools(seed, cap):
    images = coco_oracle.random_images(seed)
    bits = np.concatenate([match(found, truth, cap) for found, truth in images])

    wanted = np.full(len(bits), 1023 << IGNORED_SHIFT)  # those over the cap are not listed
    powers = 1 << np.arange(10)
    for entry in coco_oracle.evaluation(images, cap).evalImgs:
        if entry and entry["aRng"] == [0, 1e10] and entry["dtIds"]:
            ignored = entry["dtIgnore"].astype(bool)
            hits = (entry["dtMatches"] > 0) & ~ignored
            wanted[np.array(entry["dtIds"]) - 1] = powers @ hits | powers @ ignored << IGNORED_SHIFT
    assert bits.tolist() == wanted.tolist()


def test_a_crowd_is_no_object():
    truth = squares([0, 100], [1, 2], crowd=[False, True])
    assert matched(squares([], [], []), truth).objects.tolist() == [1]


def test_empty_and_nan_boxes_hit_nothing():
    found = Instances.from_arrays([[0, 0, 0, 0], [np.nan, 0, 10, 10]], [0, 0], [0.9, 0.8])
    with np.errstate(divide="raise"):
        assert match(found, squares([0, 0], [0, 0], crowd=[False, True])).tolist() == [0, 0]


def changes(after, truth, before=None, threshold=0.5, labels=None):
    before = replace(truth, scores=np.ones(len(truth))) if before is None else before
    return changes_at(threshold, before, after, truth, labels=labels)


def test_what_became_of_each_object():
    truth = squares([0, 100, 200, 300, 400], [0] * 5, crowd=[0, 0, 0, 0, 1])
    objects, detections = changes(squares([0, 100, 206, 402, 500], [0, 1, 0, 0, 0], [1] * 5), truth)
    assert list(objects) == ["kept", "mislabelled", "mislocalised", "vanished"]
    assert list(detections) == ["kept", "mislabelled", "mislocalised", "ignored", "fabricated"]


def test_a_stray_box_beside_a_kept_object_is_fabricated():
    objects, detections = changes(squares([0, 6], [0, 0], [1, 1]), squares([0], [0]))
    assert (list(objects), list(detections)) == (["kept"], ["kept", "fabricated"])


def test_duplicates_count_as_one_object():
    truth, after = squares([0, 100, 200, 300], [0] * 4), squares([0, 1, 2, 100], [0] * 4, [0.9] * 4)
    assert changes(after, truth).counts() == {"kept": 2, "vanished": 2, "other false positive": 2}


def test_only_objects_found_before_and_detections_of_known_classes_count():
    truth = squares([0, 100], [0, 0])
    before = squares([0, 100], [0, 0], [0.9, 0.4])
    after = squares([0, 100, 500, 600], [0, 0, 0, 7], [0.4, 0.9, 0.9, 0.9])
    assert changes(after, truth, before).counts() == {"vanished": 1, "newly found": 1, "fabricated": 2}
    assert changes(after, truth, before, 0.4, [0]).counts() == {"kept": 2, "fabricated": 1, "unlabelled class": 1}


def test_a_false_positive_of_the_clean_image_is_not_fabricated():
    before, after = squares([0, 500], [0, 0], [1, 1]), squares([0, 501, 502, 700], [0] * 4, [1, 0.9, 0.8, 0.7])
    kinds = changes(after, squares([0], [0]), before).detections
    assert list(kinds) == ["kept", "false when clean", "fabricated", "fabricated"]
