import importlib
from pathlib import Path

import numpy as np
import pytest
from robust_det.metrics.ap import average_precision
from robust_det.metrics.interval import difference, estimate_ap, estimate_share, interval
from robust_det.metrics.matching import Matches


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return importlib.import_module("paired_coverage")


def population(script, harms, count=2000):
    random = np.random.default_rng(0)
    scenes = script.SIMULATORS["3 classes, dense"].images(count, random)
    return [tuple(script.weakened(each, harm, random) for harm in harms) for each in scenes], random


def paired(first, second):
    return difference(*(estimate_ap(side, average_precision(side)) for side in (first, second)))


@pytest.mark.parametrize(("harms", "called"), [((0.1, 0.1), (0, 0.1)), ((0.0, 0.5), (0.95, 1))])
def test_it_covers_and_tells_a_real_difference_from_none(script, harms, called):
    pairs, random = population(script, harms)
    _, held, _, not_noise = script.coverage(pairs, images=20, trials=30, random=random)
    assert held >= 0.9 and called[0] <= not_noise <= called[1]


def test_pairing_sees_a_drop_that_two_overlapping_intervals_hide(script):
    first, second = zip(*population(script, (0.0, 0.04), count=100)[0], strict=True)
    assert interval(first, 0).low < interval(second, 0).high
    assert paired(first, second).high < 0 < paired(second, first).low


def test_a_result_differs_from_itself_by_nothing(script):
    images = [each for each, _ in population(script, (0.1, 0.1), count=20)[0]]
    assert paired(images, images) == (0, 0, 0) and not paired(images, images).exceeds_noise


def test_a_few_objects_that_all_change_alike_prove_nothing():
    def images(count, bits):
        return [Matches(np.zeros(1, int), np.ones(1), np.array([bits]), np.zeros(1, int))] * count

    assert [paired(images(n, 1023), images(n, 0)).exceeds_noise for n in (1, 2, 3, 20)] == [False] * 3 + [True]


def test_the_interval_of_a_difference_in_recall_covers():
    random, held = np.random.default_rng(0), []
    for _ in range(100):
        objects = random.poisson(6, 30)
        hits = random.binomial(objects, random.beta(3, 1, 30))  # three quarters
        kept = random.binomial(hits, random.beta(4, 1, 30))  # of which a fifth is lost
        found = difference(estimate_share(hits, objects), estimate_share(kept, objects))
        held.append(found.low <= -0.15 <= found.high)
    assert 0.9 <= np.mean(held) < 1
