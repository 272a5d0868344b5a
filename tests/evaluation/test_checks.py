"""Each self-check speaks up for a model broken on purpose, and none does for a sound one."""

import pytest
import torch
from robust_det import evaluate
from robust_det.attacks import APGD
from robust_det.attacks.batch import Outcome

import toy
import zoo


@pytest.fixture
def run(make, squares, tmp_path):
    def run(before=lambda images: images, **options):
        results = evaluate(make(toy.Toy(before)), squares, **{"eps": "6/255", "out": tmp_path} | options)
        return results, {check["name"]: check["message"] for check in results["checks"] if check["passed"] is False}

    return run


def with_gradient(change):
    """The same answers, with another gradient."""

    def before(images):
        images = images * 1
        if images.requires_grad:
            images.register_hook(change)
        return images

    return before


def test_all_run_and_stay_quiet_on_a_sound_model(run):
    results, warnings = run(attacks=["apgd", "fgsm", "noise", "square:queries=10"], eps=["1/255", "6/255"])
    assert warnings == {}
    assert all(check["passed"] for check in results["checks"])


@pytest.mark.parametrize("attack", ["apgd", "pgd"])
@pytest.mark.parametrize(("factor", "message"), [(0, "0 NaN and 16 zero"), (torch.nan, "16 NaN")])
def test_zero_and_nan_gradients(run, attack, factor, message):
    results, warnings = run(with_gradient(lambda gradient: gradient * factor), attacks=attack, steps=2)
    assert message in warnings["gradients"]
    assert "FAULTY" in str(results) and results.shortfalls(0.0)


@pytest.mark.parametrize("every_step", [False, True], ids=["by the objective", "by AP"])
def test_still_improving(run, every_step):
    _, warnings = run(attacks="pgd:eps_step=0.002", objective="ap", steps=3, every_step=every_step)
    assert "still improving" in warnings["convergence"]


def test_black_box_beating_the_iterative_attack(run):
    _, warnings = run(with_gradient(torch.neg), attacks=["apgd:objective=vanish", "square"], steps=2, eps="3/255")
    assert "square at 3/255 left" in warnings["weaker attacks"]


def test_ap_rising_with_eps(run):
    clean = [torch.tensor(toy.scene(n, height=48 + 8 * (n % 2))[0]).permute(2, 0, 1) / 255 for n in range(8)]

    def undo_large_changes(images):
        alike = torch.stack([each for each in clean if each.shape == images.shape[1:]]).to(images)
        nearest = alike[torch.cdist(images.flatten(1), alike.flatten(1)).argmin(1)]
        return torch.where((images - nearest).abs() > 5.5 / 255, nearest, images)

    _, warnings = run(undo_large_changes, attacks="fgsm", objective="vanish", eps=["5/255", "9/255"])
    assert "fgsm on vanish at 9/255 left" in warnings["rising eps"]


def test_a_model_that_seldom_answers_differently(run):
    calls = []

    def seldom(images):
        """It is steady while it is tried out, and changes on the second image."""
        calls.append(images.shape[2] == 56)
        return images + 0.02 * torch.randn_like(images) * calls[-1]

    _, warnings = run(seldom, attacks="none")
    assert list(warnings) == ["repeatability"]


def test_an_attack_that_cheats_is_pulled_back_and_named(run, monkeypatch):
    monkeypatch.setattr(APGD, "run", lambda self, detector, batch: [Outcome(x * 0) for x in batch.images])
    results, warnings = run(attacks="apgd")
    assert "left its budget or the pixel range on 8 images" in warnings["budget"]
    assert results["attacks"][0]["norms"]["linf"]["max"] == pytest.approx(6 / 255, abs=1e-6)


def test_the_jumps_of_a_training_loss_are_not_taken_for_masking(make, pair, tmp_path, monkeypatch):
    detector = make(zoo.squares_retinanet(), classes=toy.CLASSES)
    kind, stock = type(detector.detector.adapter), type(detector.detector.adapter).losses

    def jumping(self, images, targets):
        jump = 1000 * (1e3 * images[0].detach().double().sum()).sin().float()
        return [{name: term + jump for name, term in each.items()} for each in stock(self, images, targets)]

    monkeypatch.setattr(kind, "losses", jumping)
    assert evaluate(detector, pair, attacks="fgsm", out=tmp_path)["attacks"][0]["masked"] is False
