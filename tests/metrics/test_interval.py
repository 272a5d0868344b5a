import runpy
from pathlib import Path

import numpy as np
import pytest
from robust_det.metrics.ap import average_precision
from robust_det.metrics.interval import NOTABLE_BIAS, interval
from robust_det.metrics.matching import Matches

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "interval_coverage.py"))
Simulator, coverage = SCRIPT["Simulator"], SCRIPT["coverage"]


def image(bits, objects=1):
    """Objects and detections of one class."""
    scores = np.full(len(bits), 0.9)
    return Matches(np.zeros(len(bits), int), scores, np.array(bits, int), np.zeros(objects, int))


def measured(simulator, images, trials):
    random = np.random.default_rng(0)
    population = simulator.images(8000, random)
    return coverage(population, average_precision(population), images, trials, random)


def test_it_covers_for_a_weak_detector_where_the_percentile_interval_does_not():
    weak = Simulator(classes=25, objects=2, skill=0.3, iou_error=0.25, false_boxes=6)
    result = measured(weak, images=100, trials=40)
    assert result.held >= 0.9
    assert result.percentile_held < 0.4
    assert result.width < 2 * result.percentile_width
    assert result.estimated_bias == pytest.approx(result.bias, rel=0.3)


def test_it_is_hardly_wider_than_the_percentile_interval_where_that_is_sound():
    result = measured(Simulator(classes=1, objects=4, image_spread=1), images=100, trials=100)
    assert result.held >= 0.9
    assert result.width < 1.15 * result.percentile_width


@pytest.mark.parametrize("images", [2, 5, 20])
@pytest.mark.parametrize("skill", [-4, 0, 8])
def test_it_holds_the_samples_ap_and_stays_within_0_and_1(images, skill):
    sample = Simulator(classes=5, skill=skill).images(images, np.random.default_rng(0))
    result = interval(sample, seed=0)
    assert 0 <= result.low <= average_precision(sample) <= result.high <= 1
    assert 0 <= result.bias <= average_precision(sample)


def test_no_hit_and_no_miss_leave_the_room_of_the_rule_of_three():
    assert interval([image([0])] * 100, 0)[:3] == pytest.approx((0, 0.03, 0))
    assert interval([image([1023])] * 100, 0)[:3] == pytest.approx((0.97, 1, 0))


def test_it_takes_two_images_with_objects():
    assert interval([], 0) is None
    assert interval([image([1023, 0], objects=2)], 0) is None
    assert interval([image([1023]), image([0], objects=0)], 0) is None


def test_the_seed_alone_fixes_the_resamples():
    first = [image([1023])] * 10 + [image([])] * 10
    opposite = first[::-1]
    samples = interval(first, seed=-3).samples
    assert samples + interval(opposite, seed=-3).samples == pytest.approx(1, abs=0.02)
    assert samples.tolist() != interval(first, seed=4).samples.tolist()


def test_only_few_objects_a_class_lean_high():
    random = np.random.default_rng(0)
    assert interval(Simulator(classes=80).images(100, random), 0).bias >= NOTABLE_BIAS
    assert interval(Simulator(classes=1).images(100, random), 0).bias < NOTABLE_BIAS
