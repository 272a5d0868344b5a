"""The public `Detector`, and that nothing of the caller's changes."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from robust_det import Detector, check_adapter
from robust_det.attacks import APGD
from torch import nn

import toy
import users_code as mine


def test_the_detector_gives_what_its_art_face_gives(make):
    (x, y), estimator = toy.batch(2), make(objective="vanish", clip_values=(0, 255))
    detector = estimator.detector
    images, targets = list(torch.from_numpy(x).to(detector.device)), detector.targets(y)
    gradients = torch.stack(detector.gradients(images, targets)).cpu()
    np.testing.assert_allclose(gradients, estimator.loss_gradient(x * 255, y) * 255, rtol=1e-3, atol=1e-6)
    for ours, theirs in zip(detector.detect(images), estimator.predict(x * 255), strict=True):
        np.testing.assert_allclose(ours.boxes.cpu(), theirs["boxes"], atol=1e-3)
    (found,) = detector.candidates([images[0].requires_grad_()])
    assert torch.autograd.grad(found.logits.max(), images[0])[0].count_nonzero() == 2 * toy.SIDE**2


def test_a_detector_says_what_it_can_do_and_needs_no_art_face(run):
    assert Detector(toy.Toy()).capabilities == {"detect", "candidates", "losses"}
    assert Detector(mine.Oracle()).capabilities == {"detect"}
    with pytest.raises(ValueError, match="needs the model's features"):
        Detector(toy.Toy()).features([torch.zeros(3, 32, 32)])
    bare, faced = run("pgd", Detector(toy.Toy())), run("pgd")
    assert bare["attacks"][0]["metrics"] == faced["attacks"][0]["metrics"]


def test_an_adapter_that_only_detects_is_checked_as_such():
    class InFractions(mine.Oracle):
        def detect(self, images):
            return [found.with_boxes(lambda boxes: boxes / 64) for found in super().detect(images)]

    images = list(torch.from_numpy(toy.batch(1)[0]))
    (note,) = check_adapter(InFractions(), images)
    assert "look like fractions" in note and check_adapter(mine.Oracle(), images) == []


@pytest.mark.parametrize("given", [lambda module: module, lambda module: lambda x: module(x)], ids=["bare", "captured"])
def test_a_defenses_module_is_left_as_it_was(run, make, given):
    module = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), nn.ReLU().eval())
    before, detector = copy.deepcopy(module.state_dict()), make(preprocessing_defences=given(module))
    assert run("fgsm", detector)["clean"] == pytest.approx(run("none")["clean"])
    x, y = toy.batch(1)
    detector.compute_loss(torch.from_numpy(x).requires_grad_(), y).backward()
    torch.testing.assert_close(module.state_dict(), before)
    assert [each.training for each in module.modules()] == [True, True, True, False]
    assert all(weight.requires_grad and weight.grad is None for weight in module.parameters())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_a_defense_runs_in_its_own_precision(make, detector, dtype):
    (x, y), identity = toy.batch(1), nn.Conv2d(3, 3, 1, bias=False)
    nn.init.dirac_(identity.weight)
    gradient = make(preprocessing_defences=identity.to(dtype)).loss_gradient(x, y)
    assert gradient.dtype == np.float32
    assert np.corrcoef(gradient.ravel(), detector.loss_gradient(x, y).ravel())[0, 1] > 0.99


def test_threads_that_share_a_detector_get_what_one_gets(make):
    (x, y), detector = toy.batch(1), make(preprocessing_defences="gaussian", draws=2)
    calls = [lambda: detector.loss_gradient(x, y), lambda: APGD(detector, steps=1, random_start=True).generate(x, y)]
    wanted, state = [call() for call in calls], torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(lambda call: call(), calls * 12)), wanted * 12)
    assert torch.equal(torch.get_rng_state(), state)
