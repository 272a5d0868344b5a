"""Each row of the table of ART's attack classes in docs/art.md, with the real class and a real architecture."""

import numpy as np
import pytest
import torch
from art.attacks import evasion, poisoning
from art.attacks.poisoning.perturbations import add_pattern_bd
from PIL import Image
from robust_det import evaluate

import toy
import zoo


@pytest.fixture(scope="module")
def case():
    return torch.stack([zoo.photo(0), zoo.photo(1)]).numpy(), [zoo.target(), zoo.target()]


@pytest.mark.slow
@pytest.mark.parametrize("build", [zoo.small_faster_rcnn, zoo.small_retinanet])
@pytest.mark.parametrize(
    "kind",
    [
        evasion.FastGradientMethod,
        evasion.ProjectedGradientDescent,
        evasion.BasicIterativeMethod,
        evasion.MomentumIterativeMethod,
    ],
)
def test_gradient_attacks_raise_the_loss(kind, build, make, case):
    detector, (x, y) = make(zoo.with_fixed_proposals(build())), case
    steps = {} if kind is evasion.FastGradientMethod else {"max_iter": 2, "eps_step": 0.0005, "verbose": False}
    attacked = kind(detector, eps=0.001, **steps).generate(x=x, y=y)
    assert np.abs(attacked - x).max() == pytest.approx(0.001, abs=1e-6)
    assert detector.compute_loss(attacked, y) > detector.compute_loss(x, y)


@pytest.mark.parametrize("kind", [evasion.FastGradientMethod, evasion.ProjectedGradientDescent])
def test_mixed_sizes_without_labels(kind, detector):
    x = np.empty(2, object)
    x[:] = [toy.batch(1)[0][0], toy.batch(1, height=64)[0][0]]
    steps = {} if kind is evasion.FastGradientMethod else {"max_iter": 3, "verbose": False}
    attacked = kind(detector, eps=0.03, eps_step=0.01, **steps).generate(x=x)
    y = detector.predict(x)
    assert detector.compute_loss(attacked, y) > 2 * detector.compute_loss(x, y)


@pytest.mark.parametrize("kind", [evasion.DPatch, evasion.RobustDPatch])
def test_dpatches_raise_the_loss(kind, make):
    detector, (x, y) = make(clip_values=(0, 255)), toy.batch(2)
    x, attacks = x * 255, []
    for steps in (1, 12):
        np.random.seed(0)
        attacks.append(kind(detector, patch_shape=(3, 16, 16), learning_rate=1.0, max_iter=steps, verbose=False))
        attacks[-1]._patch[:] = 128
        attacks[-1].generate(x=x)
    short, long = (detector.compute_loss(np.concatenate([a.apply_patch(x) for _ in range(4)]), y * 4) for a in attacks)
    assert long > short + 1


def test_adversarial_patch_raises_the_loss(make):
    detector, (x, y) = make(input_shape=(3, 64, 64)), toy.batch(2, height=64)
    fixed = {"rotation_max": 0.0, "scale_min": 0.4, "scale_max": 0.41, "patch_location": (8, 8), "patch_type": "square"}
    options = {"patch_shape": (3, 24, 24), "learning_rate": 0.01, "max_iter": 8, "batch_size": 2, "verbose": False}
    attack = evasion.AdversarialPatchPyTorch(detector, targeted=False, **fixed, **options)
    before = detector.compute_loss(attack.apply_patch(x, scale=0.4), y)
    attack.generate(x=x, y=[target | {"scores": np.ones(2)} for target in y])
    assert detector.compute_loss(attack.apply_patch(x, scale=0.4), y) > before + 1


def test_square_attack_lowers_the_loss_that_it_is_given(make):
    detector, (x, y) = make(input_shape=(3, 48, 64)), toy.batch(1)

    def confidence(images, _):
        return np.array([found["scores"].sum() for found in detector.predict(images)])

    np.random.seed(0)
    never = lambda found, y: np.zeros(len(y), bool)  # noqa: E731
    attack = evasion.SquareAttack(
        detector, loss=confidence, adv_criterion=never, p_init=0.3, eps=0.02, max_iter=40, verbose=False
    )
    assert confidence(attack.generate(x=x, y=np.array(y)), y) < confidence(x, y) / 2


def test_baddet_poisoning_then_fit(make):
    detector, (x, y) = make(), toy.batch(8)
    detector.set_params(optimizer=torch.optim.Adam(detector.model.parameters(), 1e-3))
    trigger = poisoning.PoisoningAttackBackdoor(add_pattern_bd)
    attack = poisoning.BadDetGlobalMisclassificationAttack(trigger, 1, percent_poison=1.0, channels_first=True)
    x, y = attack.poison(x, y)
    before = detector.compute_loss(x, y)
    history = detector.fit(x, y, batch_size=4, nb_epochs=40)
    assert history[-1] < history[0] and detector.compute_loss(x, y) < 0.9 * before


def test_the_cli_names_arts_classes_and_steps_around_their_faults(make, squares, tmp_path):
    names = ["fgsm", "pgd:num_random_init=1", "bim", "MomentumIterativeMethod:decay=0.5", "SquareAttack:max_iter=20"]
    options = {"eps": "6/255", "steps": 4, "mask": "objects", "limit": 4, "objective": "vanish"}
    results = evaluate(make(batch_size=2), squares, attacks=names, out=tmp_path, **options)
    for entry in results["attacks"]:
        assert not entry["failed"] and not entry["strayed"]
        assert entry["metrics"]["AP"] < 0.8 * results["clean"]["AP"]
        assert entry["norms"]["l2"]["max"] <= 6 / 255 * (2 * 3 * 16 * 16) ** 0.5 + 1e-4  # the objects alone


def test_the_cli_runs_arts_patch_classes(detector, squares, tmp_path):
    names = [f"{name}:patch_shape=(3,24,24)" for name in ("DPatch", "RobustDPatch", "AdversarialPatchPyTorch")]
    for entry in evaluate(detector, squares, attacks=names, steps=2, limit=2, out=tmp_path)["attacks"]:
        assert entry["failed"] == [] and entry["eps"] is None and entry["norms"]["linf"]["max"] > 0


def test_pgd_in_a_run_is_arts_own(detector, squares, tmp_path):
    evaluate(detector, squares, attacks="pgd", eps="4/255", limit=1, save_images=True, out=tmp_path)
    x, y = toy.batch(1)
    attack = evasion.ProjectedGradientDescent(detector, eps=4 / 255, eps_step=1 / 255, max_iter=10, verbose=False)
    wanted = np.rint(attack.generate(x=x, y=y)[0] * 255).transpose(1, 2, 0)
    assert np.array_equal(Image.open(tmp_path / "images" / "pgd" / "0.png"), wanted)


def test_a_classifier_attack_is_refused(detector, squares, tmp_path):
    with pytest.raises(ValueError, match="DeepFool does not accept an object detector"):
        evaluate(detector, squares, attacks="DeepFool", out=tmp_path)
