import numpy as np
import pytest
from robust_det.metrics.ap import average_precision
from robust_det.metrics.matching import Matches
from robust_det.metrics.prices import Prices
from robust_det.metrics.selection import View, choose

HIT = 2**10 - 1


def image(*detections, objects=(0,)):
    """Each detection is (label, logit, whether it is a hit)."""
    labels, logits, hits = np.array(detections, float).reshape(-1, 3).T
    return Matches(labels.astype(int), 1 / (1 + np.exp(-logits)), hits.astype(int) * HIT, np.array(objects, int))


def population(count=3000):
    random = np.random.default_rng(0)
    return [
        image((0, random.normal(1.5, 1.5), random.random() < 0.8), (0, random.normal(-0.5, 1.5), False))
        for _ in range(count)
    ]


@pytest.mark.parametrize("logit", [-1, 1, 3])
@pytest.mark.parametrize("is_hit", [True, False])
def test_a_price_predicts_the_change_in_ap(logit, is_hit):
    others, added = population(), 150
    before, after = (others + [each] * added for each in (image(), image((0, logit, is_hit))))
    halfway = others + [image(), image((0, logit, is_hit))] * (added // 2)
    predicted = added * Prices.of(halfway).worth(after)[-1] / 10  # AP is the mean of ten thresholds
    assert average_precision(after) - average_precision(before) == pytest.approx(predicted, rel=0.2)


def test_order_changes_nothing():
    images = population(50)
    assert np.array_equal(Prices.of(images).costs, Prices.of(images[::-1]).costs)


def test_a_rare_class_is_dearer_and_a_class_without_objects_is_free():
    prices = Prices.of([*population(100), image((2, 1, True), objects=[2])])
    common, absent, rare, unknown = prices.worth([image((label, 2, True)) for label in (0, 1, 2, 9)])
    assert rare > 20 * common > 0
    assert absent == unknown == 0


def test_sets_without_objects_or_detections_have_finite_prices():
    for images in ([], [image(objects=[])], [image()], [image((0, 1, False), objects=[])]):
        assert np.isfinite([Prices.of(images).gains, Prices.of(images).costs]).all()


def test_version_2_chooses_by_the_whole_set_where_version_1_sees_one_image():
    """On the image without objects, only the sure false box outranks other images' hits."""
    hits = [View(image((0, 2, True)), 0.9)] * 5
    sure = View(image((0, 5, False), objects=[]), -0.01)
    many_faint = View(image(*[(0, 0, False)] * 9, objects=[]), -0.02)
    lost = View(image(), 0)
    members = [[lost, *hits, many_faint], [hits[0], *hits, sure]]
    assert choose(members, by_worth=False, whole_set=False)[::6] == [0, 0]
    assert choose(members)[::6] == [0, 1]
