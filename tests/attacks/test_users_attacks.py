"""Whatever form an attack has, it gets what ours get."""

import copy
import json
import threading
from functools import partial

import numpy as np
import pytest
import torch
from art.attacks.evasion import CarliniL2Method, FastGradientMethod, ProjectedGradientDescent
from robust_det import Results
from robust_det.attacks import APGD, Attack, Noise, PixelAttack, Traits

import toy
import users_code as mine


def detections(results, row=0):
    return json.loads((results.path / results["attacks"][row]["detections"]).read_text())


def levels(results):
    return [round(entry["norms"]["linf"]["max"] * 255) for entry in results["attacks"]]


def warned(results):
    return {check["name"] for check in results["checks"] if check["passed"] is False}


ONE_STEP = {
    "function": lambda make: mine.one_step,
    "function with its own backward pass": lambda make: mine.by_autograd,
    "function by name": lambda make: "users_code:one_step",
    "our class": lambda make: mine.OneStep,
    "our class by name": lambda make: "users_code:OneStep:share=1",
    "our object": lambda make: mine.OneStep(make(), 4 / 255),
    "our object without an estimator": lambda make: mine.OneStep(eps=4 / 255),
    "our object in levels": lambda make: mine.OneStep(make(clip_values=(0, 255)), 4),
    "ART's class": lambda make: FastGradientMethod,
    "ART's object": lambda make: FastGradientMethod(make(), eps=4 / 255),
    "ART's object in levels, NHWC": lambda make: FastGradientMethod(
        make(clip_values=(0, 255), channels_first=False), eps=4
    ),
    "ART's object from -1 to 1": lambda make: FastGradientMethod(make(clip_values=(-1, 1)), eps=8 / 255),
    "own EvasionAttack": lambda make: mine.ArtStep(make(), 4 / 255),
    "own EvasionAttack class": lambda make: "users_code:ArtStep",
    "subclass that passes its options on": lambda make: "users_code:QuietPGD:max_iter=1",
}


@pytest.mark.slow
@pytest.mark.parametrize("form", ONE_STEP)
def test_every_form_of_one_step_is_fgsm_and_resumes(form, run, make, tmp_path):
    def launch():
        attacks = [ONE_STEP[form](lambda **units: make(objective="vanish", **units)), "fgsm"]
        return run(attacks, make(objective="vanish"), out=tmp_path)

    results = launch()
    ours, fgsm = results["attacks"]
    assert detections(results, 0) == detections(results, 1)
    for key in ("eps", "metrics", "interval", "rates", "gradients", "masked", "strayed"):
        assert ours[key] == pytest.approx(fgsm[key]), key
    assert ours["metrics"]["AP"] < results["clean"]["AP"] and not warned(results)
    assert launch()["attacks"] == results["attacks"]
    assert len(list(tmp_path.glob("records/*"))) == 1


def test_options_from_the_command_line(shell, pair, tmp_path):
    attacks = [f"--attack=users_code:{name}:share=0.5" for name in ("one_step", "OneStep", "ArtStep")]
    attacks += ["--attack=users_code:one_step:eps=8/255,share=0.75"]
    status, text = shell("evaluate", "--model=toy:adapter", "--data", pair, "--eps=4/255", "--out", tmp_path, *attacks)
    assert status == 0 and "users_code:OneStep:share=0.5" in text
    assert levels(Results(tmp_path)) == [2, 2, 2, 6]


def test_a_class_takes_each_eps_and_an_object_keeps_its_own(run, detector):
    attacks = [mine.ArtStep, mine.ArtStep(detector, 3 / 255), Noise(detector, 5 / 255)]
    results = run(attacks, detector, eps=["1/255", "2/255"])
    assert levels(results) == [round(each["eps"] * 255) for each in results["attacks"]] == [1, 2, 3, 5]


def test_what_a_partial_has_bound_is_kept(run):
    results = run([partial(mine.one_step, eps=2 / 255), partial(APGD, steps=1)])
    assert levels(results) == [2, 4] and results["attacks"][0]["eps"] == pytest.approx(2 / 255)
    assert results["attacks"][1]["gradients"] == 2


def test_an_object_without_an_objective_takes_the_runs(run):
    results = run([mine.OneStep(eps=4 / 255), "fgsm"], objective="vanish")
    assert detections(results, 0) == detections(results, 1)


def test_the_objective_of_an_objects_estimator_is_recorded(run, make):
    detector = make(objective="vanish")
    assert run(FastGradientMethod(detector, eps=4 / 255), detector)["settings"]["objective"] == "vanish"


def test_a_class_with_a_fixed_eps_is_measured_against_it(run):
    class Fixed(mine.ArtStep):
        def __init__(self, estimator):
            super().__init__(estimator, 2 / 255, share=3)

    results = run(Fixed)
    assert levels(results) == [2] and warned(results) == {"budget"}


@pytest.mark.parametrize(("norm", "eps"), [("inf", 4 / 255), (2, 0.5)])
@pytest.mark.parametrize("name", ["one_step", "OneStep"])
def test_the_budget_and_the_mask_are_enforced(run, name, norm, eps):
    results = run(f"users_code:{name}:share=9", norm=norm, eps=eps, mask="objects")
    (entry,) = results["attacks"]
    assert 0.9 * eps < entry["norms"][f"l{norm}"]["max"] <= eps * 1.00001
    assert entry["norms"]["l2"]["max"] <= eps * (2 * 3 * toy.SIDE**2) ** 0.5 + 1e-6
    assert entry["strayed"] == 2 and "budget" in warned(results)


def test_an_attack_cannot_spoil_what_it_is_given(run):
    class Careless(PixelAttack):
        def run(self, detector, batch):
            batch.targets[0].boxes.add_(20)
            batch.targets[0].labels.zero_()
            batch.masks[0].fill_(True)
            return [image.add_(self.ball.eps) for image in batch.images]

    after, alone = run([Careless, "fgsm"], mask="objects"), run("fgsm", mask="objects")
    assert detections(after, 1) == detections(alone)
    assert after["attacks"][0]["norms"]["l2"]["max"] == pytest.approx(4 / 255 * (2 * 3 * toy.SIDE**2) ** 0.5, rel=1e-4)


def test_the_callers_attack_is_left_as_it_was(run, detector):
    theirs, ours = ProjectedGradientDescent(detector, eps=4 / 255, max_iter=1, verbose=False), APGD(detector, steps=1)
    before = [copy.copy(vars(each)) for each in (theirs, ours)]
    run([theirs, ours], detector, objective="vanish")
    assert [vars(theirs), vars(ours)] == before


def test_options_may_be_tensors_and_a_version_may_be_no_option(run, tmp_path):
    class Shift(PixelAttack):
        traits = Traits(gradients=False)
        version = 3
        delta: torch.Tensor = None

        def run(self, detector, batch):
            return [image + torch.as_tensor(self.delta).to(image) for image in batch.images]

    assert levels(run(Shift(delta=np.full((3, 1, 1), 1 / 255)), out=tmp_path)) == [1]
    with pytest.raises(ValueError, match="delta has changed"):
        run(Shift(delta=np.full((3, 1, 1), 2 / 255)), out=tmp_path)


def test_an_option_named_version_tells_attacks_apart(run, monkeypatch, tmp_path):
    def versioned(detector, images, targets, version=1):
        return mine.bluer(detector, images, targets, version)

    monkeypatch.setattr(mine, "versioned", versioned, raising=False)
    monkeypatch.setattr(mine.OneStep, "version", 3, raising=False)
    attacks = ["users_code:versioned:version=1", "users_code:versioned:version=2", "users_code:OneStep"]
    for _ in range(2):
        assert levels(run(attacks, out=tmp_path)) == [1, 2, 4]


def test_two_attacks_of_one_name_are_not_merged(run):
    def noise(detector, images, targets):
        return mine.bluer(detector, images, targets, 1)

    results = run(["noise", noise, noise])
    assert [entry["spec"] for entry in results["attacks"]] == ["noise", "noise-2"] and levels(results) == [4, 1]
    with pytest.raises(ValueError, match="two different attacks are both called noise"):
        run([noise, "noise"])


def test_a_subclass_that_writes_generate_is_run_through_it(run, detector):
    class Halved(APGD):
        def generate(self, x, y=None, **kwargs):
            return (x + super().generate(x, y)) / 2

    assert levels(run([Halved, Halved(detector, 2 / 255, steps=1)], detector)) == [2, 1]


def test_an_art_attack_may_hold_a_lock_and_set_its_estimators_objective(run, detector):
    class Aims(mine.ArtStep):
        def generate(self, x, y=None):
            with self.lock:
                self.estimator.set_params(objective="vanish")
                return super().generate(x, y)

    attack = Aims(detector, 4 / 255)
    attack.lock = threading.Lock()
    results = run([attack, "fgsm:objective=vanish"], detector)
    assert results["attacks"][0]["objective_by_step"] == results["attacks"][1]["objective_by_step"]
    assert detector.objective == "training"


def test_an_art_object_resumes_after_the_caller_has_used_it(run, detector, tmp_path):
    attack = ProjectedGradientDescent(detector, eps=4 / 255, max_iter=2, verbose=False)
    first = run(attack, detector, out=tmp_path)
    attack.generate(*toy.batch(1))
    assert run(attack, detector, out=tmp_path)["attacks"] == first["attacks"]


def test_one_attack_written_in_several_ways_runs_once(run, detector):
    attacks = ["apgd", APGD, APGD(detector, 4 / 255, steps=2), "apgd:eps=4/255"]
    assert len(run(attacks, detector)["attacks"]) == 1


def test_an_attack_without_a_budget_says_what_it_may_do(run):
    class Darken(Attack):
        traits = Traits(gradients=False, power="darken each image")

        def run(self, detector, batch):
            return [image / 2 for image in batch.images]

    results = run(Darken, eps="2/255")
    assert results["attacks"][0]["eps"] is None and "may darken each image" in str(results).replace("\n", " ")


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        (lambda make: "users_code:one_step:shar=2", "Did you mean share"),
        (lambda make: "users_code:OneStep:share=much", "share cannot be 'much'"),
        (lambda make: "users_code:ArtStep:norm=2", "belongs to the whole run"),
        (lambda make: "users_code:nothing", "cannot load users_code:nothing"),
        (lambda make: "users_code:Lower", "must subclass"),
        (lambda make: lambda x: x, r"must take \(detector, images, targets\)"),
        (lambda make: 3, "unknown attack"),
        (lambda make: CarliniL2Method, "does not accept an object detector"),
        (lambda make: APGD(make(), 1.0, norm=2), "has the norm 2"),
        (lambda make: APGD(make(), quantize=False), "at odds with the threat model"),
        (lambda make: APGD(make(preprocessing_defences="jpeg")), "another estimator"),
        (lambda make: FastGradientMethod(make(toy.Toy(torch.relu)), eps=0.02), "another estimator"),
        (lambda make: FastGradientMethod(make(), eps=0.02, targeted=True), "targeted"),
        (lambda make: FastGradientMethod(make(), eps=0.02, norm=1), "unknown norm"),
        (lambda make: FastGradientMethod(make(), eps=8), "write 8 / 255"),
    ],
)
def test_refusals_come_before_any_work(run, make, tmp_path, attack, message):
    with pytest.raises(ValueError, match=message):
        run(attack(make), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "answer",
    [lambda x: None, lambda x: [], lambda x: [x[0] * torch.nan], lambda x: [x[0][:, :8]]],
    ids=["nothing", "too few", "NaN", "another shape"],
)
def test_a_bad_answer_is_a_failure_and_no_strong_attack(run, answer):
    results = run(lambda detector, images, targets: answer(images))
    assert len(results["attacks"][0]["failed"]) == 2 and "FAULTY" in str(results) and results.shortfalls(None)


@pytest.mark.parametrize("attack", ["users_code:bluer", "users_code:ArtBluer", "square:queries=3", "noise"])
def test_a_model_without_gradients_takes_attacks_that_need_none(run, make, attack):
    blind, sighted = run(attack, make(mine.Oracle())), run(attack)
    assert detections(blind) == detections(sighted) and not warned(blind)


@pytest.mark.parametrize("attack", ["apgd", "pgd", "ap-descent", "spatial", "users_code:OneStep"])
def test_a_model_without_gradients_refuses_the_others(run, make, tmp_path, attack):
    with pytest.raises(ValueError, match="needs the model's"):
        run(attack, make(mine.Oracle()), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_model_without_gradients_can_be_the_target_of_a_transfer(run, make):
    assert detections(run("fgsm", make(mine.Oracle()), source=make())) == detections(run("fgsm"))
