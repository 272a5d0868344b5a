import itertools

import numpy as np
import pytest
import torch
from robust_det.attacks.min_eps import MinEps, next_level
from robust_det.metrics.survival import ImageEps, survival
from robust_det.report.plots import charts

import toy


def search(breaks, top=32):
    tried = {}
    while level := next_level(tried, top):
        tried[level] = breaks(level)
    return min((level for level, broke in tried.items() if broke), default=None), len(tried)


@pytest.mark.parametrize("top", [1, 5, 32, 50])
def test_the_search_finds_each_boundary_in_few_tries(top):
    for least in range(1, top + 2):
        found, tries = search(lambda level: level >= least, top)  # noqa: B023
        assert found == (least if least <= top else None) and tries <= 2 * top.bit_length() + 1


def test_a_failure_at_a_larger_eps_hides_no_success():
    for least, failing in itertools.combinations(range(1, 20), 2):
        assert search(lambda level: least <= level != failing)[0] == least  # noqa: B023
    assert search(lambda level: 3 <= level <= 5)[0] == 3
    assert search(lambda level: level in (11, 12, 13))[0] == 11


def square(strength, labelled=True):
    """Its logit is strength - 9.5, and each level of eps takes 2 off it."""
    image = torch.full((3, 16, 16), 128 / 255)
    image[0] += strength / 255
    boxes = torch.tensor([[0.0, 0, 16, 16]])[: int(labelled)]
    return image, {"boxes": boxes, "labels": torch.zeros(len(boxes)).long()}


class Still(toy.Toy):
    """Its box cannot be moved, so the score alone decides."""

    def __init__(self):
        super().__init__()
        self.model.head.weight.data[2:] = 0


@pytest.mark.parametrize(("threshold", "levels"), [(0.5, [1, 3, 6]), (0.1, [2, 4, 7])])
def test_the_smallest_eps_is_the_one_that_arithmetic_gives(run, make, threshold, levels):
    data = [*map(square, (11, 15, 20, 60, 3)), square(0, labelled=False)]
    results = run("min-eps:max_eps=10/255", make(Still(), batch_size=4), data, threshold=threshold)
    found = results["attacks"][0]["min_eps"]
    assert [each["eps"] and round(each["eps"] * 255) for each in found["images"]] == [*levels, None, None, None]
    counts = [found[name] for name in ("broken", "never_broke", "wrong_when_clean", "without_objects")]
    assert counts == [3, 1, 1, 1] and found["median"] == pytest.approx(levels[1] / 255)
    assert found["survival"] == [sum(level > eps for level in [*levels, 99]) / 4 for eps in range(11)]
    text = " ".join(str(results).split())
    assert f"breaks an image: {levels[1]}/255" in text and f"a score of {threshold} and an IoU" in text
    assert "1 never broke up to 10/255" in text and "Robust mAP" not in text and not results.shortfalls(0.3)
    assert list(charts.plot_survival(results).axes[0].lines[0].get_ydata()) == [100 * x for x in found["survival"]]


def test_generate_returns_the_least_change_also_without_gradients(make):
    images, targets = zip(square(15), square(3), strict=True)
    for attack in ("apgd", "fgsm", "square:queries=40"):
        attacked = MinEps(make(Still()), attack=attack, steps=2, max_eps=12 / 255).generate(list(images), targets)
        changes = [round(float((new - old).abs().max()) * 255) for new, old in zip(attacked, images, strict=True)]
        assert changes == [3, 0] if "square" not in attack else 3 <= changes[0] <= 12
        assert not (make(Still()).predict(attacked[:1])[0]["scores"] >= 0.5).any()


def test_the_share_says_how_many_objects_must_go(run, make):
    image = torch.cat([square(strength)[0] for strength in (11, 0, 0, 20)], 2)
    data = [(image, {"boxes": torch.tensor([[0.0, 0, 16, 16], [48, 0, 64, 16]]), "labels": torch.tensor([0, 0])})]
    results = run(["min-eps:share=0", "min-eps:share=1"], make(Still()), data)
    assert [round(each["min_eps"]["median"] * 255) for each in results["attacks"]] == [1, 6]


def test_another_threshold_is_another_search(run, make, tmp_path):
    for threshold in (0.5, 0.1, 0.5):
        results = run("min-eps", make(Still()), [square(15)], threshold=threshold, out=tmp_path)
    assert [round(each["min_eps"]["median"] * 255) for each in results["attacks"]] == [3, 4]


def test_the_medians_interval_covers():
    random, held = np.random.default_rng(0), []
    for _ in range(300):
        images = [ImageEps("", "broken", eps) for eps in random.exponential(0.01, 20)]
        low, high = survival(images, 0.5, 0.5, 1 / 255).median_interval
        held.append(low <= 0.01 * np.log(2) <= high)
    assert 0.93 <= np.mean(held) < 0.99


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("min-eps", {"norm": 2, "eps": 1}, "drop --norm"),
        ("min-eps", {"threat": "resized"}, "drop --threat"),
        ("min-eps:attack=spatial", {}, "chooses the eps"),
        ("min-eps:attack=apdg", {}, "Did you mean apgd"),
        ("min-eps:max_eps=0.001", {}, "under one 8-bit level"),
    ],
)
def test_what_has_no_meaning_is_refused(run, spec, options, message):
    with pytest.raises(ValueError, match=message):
        run(spec, **options)


def test_it_needs_the_scored_models_one_answer(run, make):
    with pytest.raises(ValueError, match="drop --source-model"):
        run("min-eps", source=make())
    with pytest.raises(ValueError, match="the defense is random"):
        run("min-eps", make(preprocessing_defences="gaussian:sigma=0.01"))
