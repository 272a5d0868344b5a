import contextlib
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from robust_det.data import read_coco
from robust_det.evaluation.bootstrap import Matches, class_ap, mean_ap, resample
from robust_det.evaluation.coco_metrics import NAMES, coco_metrics, score_file
from robust_det.evaluation.matching import Found, Truth, fates, match


def random_images(seed, count=6):
    """With crowds, empty images, tied scores and, now and then, over 100 detections of a class."""
    random, truths, found = np.random.default_rng(seed), [], []
    for index in range(count):
        objects, detections = random.integers(index == 0, 6), random.choice([0, 5, 20, 20, 330])
        boxes = np.hstack([random.integers(0, 60, (6, 2)), random.integers(8, 120, (6, 2))]).astype(float)
        labels, crowd = random.integers(3, size=6), (random.random(6) < 0.15) & (np.arange(6) > 0)
        truths.append(Truth.from_json({"boxes": boxes[:objects], "labels": labels[:objects], "crowd": crowd[:objects]}))
        near = random.integers(6, size=detections)
        guesses = np.where(random.random(detections) < 0.8, labels[near], 0)
        found.append(
            Found(boxes[near] + random.integers(-5, 6, (detections, 4)), guesses, random.random(detections).round(2))
        )
    return truths, found


def matched(truths, found):
    return [Matches(each.labels, each.scores, match(each, truth)) for each, truth in zip(found, truths, strict=True)]


@given(st.integers(0, 10**6))
def test_ap_from_stored_matches_is_pycocotools(seed):
    truths, found = random_images(seed)
    assert mean_ap(class_ap(truths, matched(truths, found))) == pytest.approx(
        [coco_metrics(truths, found)["AP"]], abs=1e-6
    )


def test_a_resample_scores_as_that_many_copies_of_each_image():
    truths, found = random_images(1)
    found = [
        Found(each.boxes, each.labels, np.random.default_rng(n).random(len(each.labels)))
        for n, each in enumerate(found)
    ]
    weights = resample(len(truths), seed=0, count=5)
    assert (weights.sum(0) == len(truths)).all()
    for column, ap in zip(weights.T, mean_ap(class_ap(truths, matched(truths, found), weights)), strict=True):
        copies = np.repeat(range(len(truths)), column.astype(int))
        assert ap == pytest.approx(
            coco_metrics([truths[n] for n in copies], [found[n] for n in copies])["AP"], abs=1e-6
        )


def test_score_is_pycocotools_on_the_same_files(tmp_path):
    truths, found = random_images(2)
    annotations = [
        {"image_id": image, "bbox": box, "category_id": label + 5, "iscrowd": int(crowd), "area": area * 0.7}
        for image, truth in enumerate(truths)
        for box, label, crowd, area in zip(*truth.to_json().values(), strict=True)
    ]
    detections = [
        {"image_id": image, "bbox": box, "category_id": label + 5, "score": score}
        for image, each in enumerate(found)
        for box, label, score in zip(*(part.tolist() for part in vars(each).values()), strict=True)
    ]
    document = {
        "info": {},
        "images": [{"id": n, "file_name": f"{n}.jpg"} for n in reversed(range(len(truths)))],
        "categories": [{"id": n + 5, "name": f"class {n}"} for n in range(3)],
        "annotations": [each | {"id": n} for n, each in enumerate(annotations, 1)],
    }
    for name, value in (("truth", document), ("found", detections), ("nothing", [])):
        (tmp_path / name).write_text(json.dumps(value))
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(tmp_path / "truth")
        evaluation = COCOeval(truth, truth.loadRes(detections), "bbox")
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    dataset = read_coco(tmp_path / "truth", with_images=False)
    wanted = {name: None if value < 0 else value for name, value in zip(NAMES, evaluation.stats, strict=True)}
    assert score_file(dataset, tmp_path / "found") == pytest.approx(wanted)
    assert score_file(dataset, tmp_path / "nothing")["AP"] == 0


def test_fates():
    boxes = [[x, 0, 10, 10] for x in (0, 100, 200, 300, 400)]
    truth = Truth.from_json({"boxes": boxes, "labels": [0] * 5, "crowd": [0, 0, 0, 0, 1]})
    seen = [boxes[0], boxes[1], [206, 0, 10, 10], [402, 2, 3, 3], [500, 0, 10, 10]]
    objects, detections = fates(Found.from_json({"boxes": seen, "labels": [0, 1, 0, 0, 0], "scores": [1] * 5}), truth)
    assert list(objects) == ["kept", "mislabelled", "mislocalised", "vanished", "ignored"]
    assert list(detections) == ["kept", "mislabelled", "mislocalised", "ignored", "fabricated"]
