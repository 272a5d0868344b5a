"""The operating point against a count by plain loops, and the intervals against simulations."""

import numpy as np
import pytest
from robust_det.core.instances import Instances
from robust_det.metrics.matching import matched
from robust_det.metrics.operating import Counts, mean, share
from robust_det.metrics.outcomes import changes_at, confident

NAMES = {0: "a", 1: "b"}  # class 2 is the model's alone


def overlap(box, other, in_crowd=False):
    sides = [min(box[n + 2], other[n + 2]) - max(box[n], other[n]) for n in (0, 1)]
    shared = max(sides[0], 0) * max(sides[1], 0)
    own, theirs = ((each[2] - each[0]) * (each[3] - each[1]) for each in (box, other))
    return shared / (own if in_crowd else own + theirs - shared)


def count_by_loops(found, truth, threshold, label):
    """Objects, hits, false alarms, and the objects that were hit."""
    objects = [tuple(box) for box, own in zip(truth.boxes, truth.labels, strict=True) if own == label]
    crowds = truth.crowd_boxes[truth.crowd_labels == label]
    rows = zip(found.scores, found.boxes.tolist(), found.labels, strict=True)
    boxes = [box for score, box, own in sorted(rows, reverse=True) if own == label and score >= threshold]
    free, false = list(objects), 0
    for box in boxes:
        best = max(free, key=lambda each: overlap(box, each), default=None)
        if best and overlap(box, best) >= 0.5:
            free.remove(best)
        elif not any(overlap(box, crowd, in_crowd=True) >= 0.5 for crowd in crowds):
            false += 1
    seen = set(objects) - set(free)
    return len(objects), len(objects) - len(free), false, seen


def scene(random):
    corners = random.uniform(0, 80, (random.integers(7), 2))
    boxes = np.hstack([corners, corners + random.uniform(15, 50, corners.shape)])
    labels = random.integers(2, size=len(boxes))
    truth = Instances.from_arrays(boxes, labels, crowd=random.random(len(boxes)) < 0.2)

    def answer(error):
        rows = random.integers(len(boxes), size=3 * len(boxes)) if len(boxes) else []
        named = np.where(random.random(len(rows)) < 0.8, labels[rows], random.integers(3, size=len(rows)))
        moved = boxes[rows] + random.uniform(-error, error, (len(rows), 4))
        return Instances.from_arrays(moved, named, random.random(len(rows)))

    return answer(3), answer(7), truth


def point_of(scenes, threshold):
    matches = [matched(after, truth) for _, after, truth in scenes]
    changed = [
        changes_at(threshold, before, after, truth).labels(confident(after, threshold), truth)
        for before, after, truth in scenes
    ]
    return Counts(matches, changed, threshold, NAMES).operating_point()


@pytest.mark.parametrize("threshold", [0.0, 0.3, 0.5, 0.9])
def test_the_figures_equal_an_independent_count(threshold):
    random = np.random.default_rng(0)
    scenes = [scene(random) for _ in range(60)]
    point = point_of(scenes, threshold)
    for rates, labels in ((point, [0, 1]), (point.per_class["a"], [0]), (point.per_class["b"], [1])):
        totals = np.zeros(5)
        for before, after, truth in scenes:
            for label in labels:
                *counts, seen = count_by_loops(after, truth, threshold, label)
                seen_clean = count_by_loops(before, truth, threshold, label)[3]
                totals += [*counts, len(seen_clean), len(seen_clean - seen)]
        objects, hits, false, found_clean, lost = totals
        assert 0 < hits < objects and false and lost
        ours = rates.precision, rates.recall, rates.false_alarms, rates.success_rate
        assert ours == pytest.approx((hits / (hits + false), hits / objects, false / 60, lost / found_clean))
        assert rates.vanished + rates.mislabelled + rates.mislocalised == pytest.approx(rates.success_rate)
        assert all(low <= getattr(rates, name) <= high for name, (low, high) in rates.intervals.items())


def test_each_point_of_the_curve_is_the_operating_point_there():
    random = np.random.default_rng(1)
    scenes = [scene(random) for _ in range(10)]
    curve = point_of(scenes, 0.5).curve
    assert len(curve.thresholds) > 10
    for threshold, *figures in list(zip(curve.thresholds, curve.precision, curve.recall, strict=True))[::4]:
        point = point_of(scenes, threshold)
        assert figures == pytest.approx([point.precision, point.recall], abs=1e-4)


def test_precision_without_detections_is_undefined():
    random = np.random.default_rng(2)
    point = point_of([scene(random) for _ in range(10)], 1.0)
    assert (point.precision, point.recall, point.false_alarms, point.success_rate) == (None, 0, 0, None)
    assert "precision" not in point.intervals and point.intervals["recall"][1] > 0


@pytest.mark.parametrize(("images", "rate"), [(10, 0.5), (40, 0.5), (40, 0.95)])
def test_the_intervals_cover_when_an_images_objects_fare_alike(images, rate):
    random, held = np.random.default_rng(images), []
    for _ in range(400):
        objects = random.poisson(8 * random.exponential(size=images))
        hits = random.binomial(objects, random.beta(4 * rate, 4 * (1 - rate), images))
        alarms = random.negative_binomial(1, 1 / 3, images)  # with a mean of 2
        (_, (low, high)), (_, (fewest, most)) = share(hits, objects), mean(alarms, images)
        held.append((low <= rate <= high, fewest <= 2 <= most))
    assert all(0.91 <= each <= 0.995 for each in np.mean(held, axis=0))
