import numpy as np
import pytest
import torch
from robust_det import Candidates, RobustDetector, evaluate
from robust_det.attacks import APGD
from robust_det.core.instances import Instances
from robust_det.objectives.standard import Hide, LowerAP, Mislabel, Vanish

import toy


@pytest.fixture(scope="module")
def rates(squares, tmp_path_factory, device):
    names = ("vanish", "fabricate", "mislabel", "mislocalise", "ap")
    attacks, out = [f"apgd:objective={name}" for name in names], tmp_path_factory.mktemp("run")
    results = evaluate(RobustDetector(toy.adapter(), device=device), squares, attacks=attacks, eps="8/255", out=out)
    return {name: entry["rates"] | entry["metrics"] for name, entry in zip(names, results["attacks"], strict=True)}


@pytest.mark.parametrize(
    ("name", "rate", "least"),
    [
        ("vanish", "vanished", 0.9),
        ("fabricate", "fabricated_per_image", 4),
        ("mislabel", "mislabelled", 0.7),
        ("mislocalise", "mislocalised", 0.7),
    ],
)
def test_each_does_what_its_name_says(rates, name, rate, least):
    assert rates[name][rate] >= least
    assert all(rates[name][rate] > other[rate] for key, other in rates.items() if key not in (name, "ap"))


def test_the_combined_one_leaves_no_ap(rates):
    assert rates["ap"]["AP"] < 0.01


def test_mislabel_as_a_chosen_class(detector):
    x, y = toy.batch(4)
    assert any(0 in target["labels"] for target in y)
    for found in detector.predict(APGD(detector, 12 / 255, objective="mislabel:label=green").generate(x, y)):
        assert set(found["labels"][found["scores"] > 0.5]) == {1}
    with pytest.raises(ValueError, match="no class named 'blue'"):
        detector.set_params(objective="mislabel:label=blue")


def test_the_users_own(make):
    x, y = toy.batch(1)
    gradient = make(objective=lambda candidates, target: candidates.logits[0, 1]).loss_gradient(x, y)[0]
    np.testing.assert_allclose(gradient[:, :16, :16].sum((1, 2)), [0, 255, -255], rtol=1e-4)
    with pytest.raises(ValueError, match="one number"):
        make(objective=lambda candidates, target: candidates.logits).loss_gradient(x, y)


def slopes(objective, labels, logits):
    """Each object has one exact candidate; returns the gradient at its logit."""
    left = torch.arange(len(labels))[:, None] * 100.0
    boxes, labels = left + torch.tensor([0, 0, 20, 20]), torch.tensor(labels)
    logits = torch.tensor(logits, requires_grad=True)
    table = torch.full((len(labels), 3), -20.0).scatter(1, labels[:, None], logits[:, None])
    objective(Candidates(boxes, table), Instances(boxes, labels)).backward()
    return -logits.grad


@pytest.mark.parametrize("objective", [Vanish(), Mislabel(), LowerAP()])
def test_a_crowded_class_gets_no_more_than_a_lone_object(objective):
    gradient = slopes(objective, [0, 0, 0, 0, 1], [2.0] * 5)
    assert float(gradient[:4].sum()) == pytest.approx(float(gradient[4]), rel=0.05)


@pytest.mark.parametrize("objective", [Vanish(), Mislabel(), LowerAP()])
def test_nothing_is_spent_on_what_is_won_and_no_more_on_the_surest(objective):
    won, usual, surest = slopes(objective, [0, 0, 0], [-14.0, 2.0, 12.0]).tolist()
    assert abs(won) < 0.01 * usual
    assert usual == pytest.approx(surest, rel=0.05)


def test_softmax_scores_survive_as_logits():
    logits = torch.tensor([[0.0, 1, 2], [-40, 40, 0], [40, 0, -40]], requires_grad=True)
    odds = Candidates.from_softmax(torch.zeros(3, 4), logits, background=0).logits
    torch.testing.assert_close(odds.sigmoid()[:, 1:], logits.softmax(1)[:, 1:])
    assert odds.sigmoid()[:, 0].max() == 0
    assert torch.autograd.grad(odds[1, 1], logits)[0][1].tolist() == pytest.approx([0, 1, -1], abs=1e-6)


@pytest.mark.parametrize(("objective", "lowered"), [(Vanish(), [0]), (Hide(), [0, 1])])
def test_only_hide_lowers_a_box_on_a_part_of_an_object(objective, lowered):
    boxes = torch.tensor([[0.0, 0, 40, 100], [10, 20, 20, 40], [200, 0, 240, 100]])
    logits = torch.zeros(3, 1, requires_grad=True)
    objective(Candidates(boxes, logits), Instances(boxes[:1], torch.tensor([0]))).backward()
    assert (logits.grad[:, 0] < -0.01).nonzero()[:, 0].tolist() == lowered
