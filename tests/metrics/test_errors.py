import tracemalloc

import numpy as np
import pytest
from robust_det.core.instances import Instances, to_xywh
from robust_det.metrics.errors import ERROR_TYPES, HIT, error_costs, find_errors
from robust_det.metrics.outcomes import changes_at
from tidecv import TIDE, Data

THEIR_NAMES = dict(zip(ERROR_TYPES, ["Cls", "Loc", "Both", "Dupe", "Bkg", "Miss"], strict=True))


def random_image(random):
    count = random.integers(7)
    corners = random.uniform(0, 150, (count, 2))
    boxes = np.hstack([corners, corners + random.uniform(20, 60, (count, 2))])
    labels = random.integers(3, size=count)
    near = random.integers(count, size=2 * count) if count else []
    stray = random.uniform(0, 200, (3, 2))
    found = boxes[near] + random.normal(0, 1, (len(near), 4)) * random.choice([1, 7], (len(near), 1))
    found = np.vstack([found, np.hstack([stray, stray + 30])])
    found[:, 2:] = np.maximum(found[:, 2:], found[:, :2] + 1)
    own = np.where(random.random(len(near)) < 0.7, labels[near], random.integers(3, size=len(near)))
    detections = Instances.from_arrays(found, [*own, *random.integers(3, size=3)], random.random(len(found)))
    return detections, Instances.from_arrays(boxes, labels, crowd=random.random(count) < 0.1)


@pytest.mark.parametrize("seed", range(8))
def test_each_cost_is_tidecvs(seed):
    random = np.random.default_rng(seed)
    images = [random_image(random) for _ in range(25)]
    truth, predictions = Data("truth"), Data("predictions")
    for number, (found, objects) in enumerate(images):
        truth.add_image(number, str(number))
        for box, label in zip(to_xywh(objects.boxes).tolist(), objects.labels.tolist(), strict=True):
            truth.add_ground_truth(number, label, box)
        for box, label in zip(to_xywh(objects.crowd_boxes).tolist(), objects.crowd_labels.tolist(), strict=True):
            truth.add_ignore_region(number, label, box)
        for box, label, score in zip(to_xywh(found.boxes).tolist(), found.labels.tolist(), found.scores, strict=True):
            predictions.add_detection(number, label, score, box)
    tide = TIDE()
    tide.evaluate(truth, predictions, mode=TIDE.BOX, name="run")
    theirs = tide.get_main_errors()["run"]
    ours = error_costs([find_errors(*image) for image in images])
    assert all(ours.values())
    assert ours == pytest.approx({name: theirs[short] / 100 for name, short in THEIR_NAMES.items()}, abs=1.5e-3)


def test_each_type_by_hand():
    truth = Instances.from_arrays([[x, 0, x + 10, 10] for x in (0, 100, 200, 300)], [0] * 4)
    lefts, labels = (0, 100, 206, 306, 1, 500), [0, 1, 0, 1, 0, 0]
    found = Instances.from_arrays([[x, 0, x + 10, 10] for x in lefts], labels, np.linspace(0.9, 0.5, 6))
    errors = find_errors(found, truth)
    assert errors.types.tolist() == [HIT, 0, 1, 2, 3, 4] and errors.is_missed.tolist() == [False, False, False, True]


def test_a_model_that_finds_nothing_loses_all_to_misses():
    nothing, truth = Instances.from_arrays([], [], []), Instances.from_arrays([[0, 0, 9, 9]], [0])
    assert error_costs([find_errors(nothing, truth)]) == dict.fromkeys(ERROR_TYPES, 0) | {"missed": 1}
    assert error_costs([find_errors(nothing, truth[:0])]) is None


def test_a_crowded_image_needs_no_table_of_all_pairs():
    corners = 10.0 * np.indices((50, 60)).reshape(2, -1).T
    truth = Instances(np.hstack([corners, corners + 8]), np.zeros(len(corners), int))
    detections = Instances(truth.boxes + 0.5, truth.labels, np.ones(len(truth)))
    tracemalloc.start()
    errors = find_errors(detections, truth)
    changes = changes_at(0.5, detections, detections, truth)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert not errors.is_missed.any()
    assert set(changes.objects) == {"kept"}
    assert peak_bytes < 4 * len(truth) * len(detections)  # half of one table of IoUs
