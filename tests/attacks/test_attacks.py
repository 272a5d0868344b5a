import coco_oracle
import numpy as np
import pytest
import torch
from art.attacks.attack import EvasionAttack
from hypothesis import given
from hypothesis import strategies as st
from robust_det.attacks import APGD, Auto, Color, Noise, Spatial, Square
from robust_det.attacks.threat import Budget
from robust_det.attacks.transforms import in_frame
from robust_det.core.instances import Instances
from robust_det.objectives.image_score import image_score

import toy

PIXEL_ATTACKS = [APGD, Square, Noise, Auto]


def coco_ap(detector, x, y):
    """By pycocotools, which no attack optimises."""
    found = (Instances.from_arrays(**each) for each in detector.predict(x))
    truths = (target.numpy() for target in detector.detector.targets(y))
    return coco_oracle.figures(list(zip(found, truths, strict=True)))["AP"]


def as_target(boxes, labels):
    boxes, labels = torch.tensor(boxes, dtype=torch.float32).view(-1, 4), torch.tensor(labels, dtype=torch.int64)
    return Instances(boxes, labels)


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "eps"), [("inf", 6 / 255), (2, 1.0)])
@pytest.mark.parametrize("kind", PIXEL_ATTACKS)
def test_mixed_sizes_stay_in_budget_on_the_8_bit_grid_and_in_the_mask(kind, norm, eps, detector):
    (small, y), (large, more) = toy.batch(1), toy.batch(1, height=64)
    x, y, attack = [small[0], large[0]], y + more, kind(detector, eps, norm=norm)
    assert isinstance(attack, EvasionAttack)
    for attacked, image, target in zip(attack.generate(x, y, mask="objects"), x, y, strict=True):
        delta = attacked - image
        assert 0.4 * eps < np.linalg.norm(delta.ravel(), np.inf if norm == "inf" else 2) <= eps * (1 + 1e-5)
        assert np.abs(attacked * 255 - np.rint(attacked * 255)).max() < 1e-3
        for left, top, right, bottom in target["boxes"].astype(int):
            delta[:, top:bottom, left:right] = 0
        assert not delta.any()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "most"), [(APGD, 0.01), (Auto, 0.01), (Square, 0.5)])
def test_ap_falls_further_than_under_noise(kind, most, detector):
    x, y = toy.batch()
    noisy = coco_ap(detector, Noise(detector, 6 / 255).generate(x, y), y)
    assert coco_ap(detector, kind(detector, 6 / 255).generate(x, y), y) < most < noisy


def test_apgd_finds_the_toys_known_optimum(detector):
    x, y = toy.batch(1)
    attacked = APGD(detector, 1 / 255, objective="vanish").generate(x, y)
    before, after = (torch.tensor(detector.predict(each)[0]["scores"][:2]).logit().sum() for each in (x, attacked))
    assert float(before - after) == pytest.approx(2 * 2, abs=0.05)  # two objects, two logits each


def test_apgd_keeps_the_best_iterate_even_under_a_misleading_objective(detector):
    x, y = toy.batch()

    def helpful(candidates, target):
        return candidates.logits.amax(0).clamp(max=20).sum()

    attacked = APGD(detector, 1 / 255, objective=helpful).generate(x, y)
    assert coco_ap(detector, attacked, y) <= coco_ap(detector, x, y)
    pairs = zip(detector.predict(attacked), detector.predict(x), strict=True)
    assert all(after["scores"][0] <= before["scores"][0] for after, before in pairs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [lambda d: APGD(d, 3 / 255, steps=2, random_start=True), Noise, lambda d: Square(d, queries=9), Spatial, Color],
)
def test_randomness_depends_on_the_seed_and_the_image_alone(build, make):
    x, y = toy.batch()
    state, attacked = torch.get_rng_state(), build(make(batch_size=3)).generate(x, y)
    np.testing.assert_allclose(build(make()).generate(x[2:], y[2:])[0], attacked[2], atol=1.1 / 255)
    assert np.mean(build(make()).generate(x[2:], y[2:])[0] == attacked[2]) > 0.99
    assert not np.array_equal(build(make(seed=1)).generate(x, y), attacked)
    assert torch.equal(torch.get_rng_state(), state)


def test_eps_is_in_the_estimators_units_and_y_is_optional(make, detector):
    x, _ = toy.batch(2)
    other = make(clip_values=(0, 255), channels_first=False)
    attacked = APGD(other, eps=4).generate(x.transpose(0, 2, 3, 1) * 255)
    assert np.abs(attacked - x.transpose(0, 2, 3, 1) * 255).max() == pytest.approx(4, abs=1e-3)
    assert all((found["scores"] < 0.5).all() for found in other.predict(attacked))


def test_square_spends_its_queries_and_no_gradient(make):
    calls = []
    attack = Square(make(toy.Toy(lambda x: calls.append(x.requires_grad) or x)), queries=7)
    attack.generate(*toy.batch(1))  # the first call also tries the model out
    assert not any(calls)
    calls.clear()
    attack.generate(*toy.batch(1))
    assert calls == [False] * 7


def test_a_failed_attack_warns(make):
    with pytest.warns(RuntimeWarning, match="do not show robustness"):
        APGD(make(toy.Toy(lambda x: x.detach())), steps=2).generate(*toy.batch(1))


@given(seed=st.integers(0, 999), eps=st.floats(0.004, 0.99), norm=st.sampled_from(["inf", "2"]))
def test_enforcing_a_ball_is_safe_and_settles(seed, eps, norm):
    generator, ball = torch.Generator().manual_seed(seed), Budget(eps, norm)
    image = torch.randint(256, (3, 9, 11), generator=generator) / 255
    allowed = ball.enforce(image + torch.randn(image.shape, generator=generator), image)
    assert ball.size(allowed - image) <= eps + 5e-6
    assert allowed.min() >= 0 and allowed.max() <= 1
    torch.testing.assert_close(allowed * 255, (allowed * 255).round(), atol=1e-3, rtol=0)
    torch.testing.assert_close(ball.enforce(allowed, image), allowed)


def test_image_score_falls_with_each_kind_of_harm():
    target, hit, elsewhere = as_target([[0, 0, 10, 10]], [1]), [0.0, 0, 10, 10], [50.0, 50, 60, 60]

    def score(boxes, labels, confidences):
        return float(image_score(Instances(*map(torch.tensor, (boxes, labels, confidences))), target))

    assert score([hit], [1], [1.0]) == 1
    assert score([hit], [1], [0.4]) == pytest.approx(0.4)
    assert score([[0.0, 0, 10, 7.2]], [1], [1.0]) == pytest.approx(0.5)
    assert score([hit], [0], [1.0]) == 0
    assert score([elsewhere, hit], [1, 1], [1.0, 0.9]) == pytest.approx(0.45, abs=0.001)


@pytest.mark.parametrize("kind", [Spatial, Color])
def test_transform_attacks_beat_one_draw_within_their_bounds(kind, detector):
    x, y = toy.batch(6)
    left = []
    for attack in (kind(detector, corners=0, steps=0, restarts=1), kind(detector)):
        left.append(coco_ap(detector, attack.generate(x, y), attack.targets))
        assert all(
            abs(value) <= attack.bounds[name] + 1e-6 for each in attack.parameters for name, value in each.items()
        )
    assert left[1] < left[0] - 0.05


def test_the_worst_corner_is_the_start(detector):
    x, y = toy.batch(3)
    others = dict.fromkeys(("contrast", "saturation", "hue", "gamma"), 0)
    attack = Color(detector, brightness=0.6, **others, corners=32, steps=0, restarts=1)
    ends = [coco_ap(detector, np.rint((x * factor).clip(0, 1) * 255) / 255, y) for factor in (0.4, 1.6)]
    assert coco_ap(detector, attack.generate(x, y), y) == pytest.approx(min(ends), abs=0.01) != max(ends)
    assert [abs(each["brightness"]) for each in attack.parameters] == pytest.approx([0.6] * 3)


def test_spatial_gains_nothing_by_pushing_an_object_out_of_the_frame(detector):
    x = np.full((1, 3, 96, 128), 0.5, np.float32)
    x[0, 0, 40:56, 4:20] += toy.STRENGTH / 255
    y = [{"boxes": [[4, 40, 20, 56]], "labels": [0]}]
    assert coco_ap(detector, x, y) > 0.9
    attack = Spatial(detector, shift=0.2)
    attack.generate(x, y)
    assert attack.targets[0]["iscrowd"].tolist() == [False]


def test_spatial_boxes_follow_the_pixels(detector):
    x = np.full((1, 3, 96, 128), 0.5, np.float32)
    x[0, 0, 20:36, 80:96] = 1
    attack = Spatial(detector, degrees=30, shift=0.1, corners=0, steps=0, restarts=1)
    rows, columns = np.nonzero(attack.generate(x, [{"boxes": [[80, 20, 96, 36]], "labels": [0]}])[0, 0] > 0.75)
    (box,) = attack.targets[0]["boxes"]
    assert (box[:2] + box[2:]) / 2 == pytest.approx([columns.mean() + 0.5, rows.mean() + 0.5], abs=0.3)
    assert box[2] - box[0] == pytest.approx(16 * (1 + attack.parameters[0]["scale"]), abs=0.01)


def test_objects_that_leave_the_frame_are_not_counted_as_misses():
    moved = in_frame(as_target([[-1, 0, 9, 10], [-5, 0, 5, 10], [-20, 0, -10, 10]], [0, 1, 2]), [50, 50])
    assert (moved.boxes.tolist(), moved.crowd_boxes.tolist()) == ([[0, 0, 9, 10]], [[0, 0, 5, 10]])
