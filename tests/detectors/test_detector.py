"""The logic of the GPU path, which runs on the CPU too."""

import sys

import numpy as np
import pytest
import torch
from robust_det import attacks, evaluate, train, train_patch
from robust_det.core.registry import OBJECTIVES
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

import toy
import zoo


def test_batches_hold_one_size_and_halve_when_memory_runs_out(make, detector):
    seen = []

    def scarce(images):
        seen.append(len(images))
        if len(images) > 2:
            raise torch.OutOfMemoryError
        return images

    (small, y), (large, more) = toy.batch(5), toy.batch(2, height=64)
    x, y = [large[0], *small, large[1]], [more[0], *y, more[1]]
    gradients = make(toy.Toy(scarce), batch_size=8).loss_gradient(x, y)
    assert seen[-5:] == [2, 5, 2, 2, 1] and set(seen[:-5]) == {1}  # it is tried out on one image
    for ours, wanted in zip(gradients, detector.loss_gradient(x, y), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("build", [zoo.small_faster_rcnn, zoo.small_retinanet])
@pytest.mark.parametrize("tuned", [True, False])
def test_half_precision_steps_and_full_precision_scores(build, precision, tuned, make):
    model, x, y = zoo.with_fixed_proposals(build()), zoo.photo()[None].numpy(), [zoo.target()]
    model.transform.min_size = (32,)  # most processors only emulate half precision
    half, full = make(model, precision=precision, tuned=tuned), make(model, tuned=tuned)
    ours, wanted = half.loss_gradient(x, y), full.loss_gradient(x, y)
    assert np.mean(np.sign(ours) == np.sign(wanted)) > 0.65
    if not tuned:  # the fast layers stay in float32 on a processor that would emulate
        assert np.mean(np.sign(ours) == np.sign(wanted)) < 1
    assert np.array_equal(half.predict(x)[0]["scores"], full.predict(x)[0]["scores"])


@pytest.mark.parametrize("size", [1e-14, 1e6])
def test_fp16_survives_underflow_and_overflow(make, size):
    x, y = toy.batch(1)

    def objective(candidates, target):
        return candidates.logits.sum() * size

    wanted = make(objective=objective).loss_gradient(x, y)
    np.testing.assert_allclose(make(objective=objective, precision="fp16").loss_gradient(x, y), wanted, rtol=0.02)


def test_the_attack_loop_copies_no_image_to_the_host(detector):
    class HostCopies(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in ("cpu", "numpy", "tolist", "item", "__float__")
            return function(*args, **kwargs or {})

    attacks.APGD(detector, 4 / 255, steps=1).generate(*toy.batch(2))  # the first call also tests for randomness
    counts = []
    for steps in (2, 6):
        with HostCopies() as copies:
            attacks.APGD(detector, 4 / 255, steps=steps).generate(*toy.batch(2))
        counts.append(copies.count)
    assert counts[0] == counts[1] > 0


class OurDefaultIsMeta(TorchFunctionMode):
    """A tensor that this package makes without naming its device fails, as it would beside a GPU's."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, caller = kwargs or {}, sys._getframe(1).f_globals["__name__"]
        if function in _device_constructors() and caller.startswith("robust_det.") and kwargs.get("device") is None:
            kwargs["device"] = "meta"
        return function(*args, **kwargs)


def test_the_meta_check_can_fail():
    with OurDefaultIsMeta():
        assert eval("torch.ones(2)", {"torch": torch, "__name__": "robust_det.careless"}).is_meta


@pytest.mark.parametrize("objective", ["training", *OBJECTIVES])
def test_objectives_make_no_tensor_on_the_default_device(make, objective):
    detector, (x, y) = make(objective=objective, preprocessing=(0, 1.0), preprocessing_defences="jpeg"), toy.batch(2)
    wanted = detector.loss_gradient(x, y)
    with OurDefaultIsMeta():
        np.testing.assert_allclose(detector.loss_gradient(x, y), wanted, atol=1e-6)


@pytest.mark.parametrize("build", [zoo.small_faster_rcnn, zoo.small_retinanet])
def test_adapters_make_no_tensor_on_the_default_device(make, build):
    model, x, y = build(), zoo.photo()[None].numpy(), [zoo.target()]
    detector, wanted = make(model), make(model).compute_loss(x, y)
    with OurDefaultIsMeta():
        assert detector.compute_loss(x, y) == pytest.approx(wanted)
        assert detector.loss_gradient(x, y).any()
        assert attacks.APGD(detector, steps=1).generate(x, y).shape == x.shape


@pytest.mark.slow
def test_runs_make_no_tensor_on_the_default_device(detector, squares, tmp_path):
    names = ["pgd:random_start=1", "apgd:restarts=2", "square:queries=3", "noise", "spatial", "color", "patch"]
    names += ["ap-descent", "tog", "dag", "cwa", "afog", "min-eps:max_eps=2/255"]
    options = {"limit": 2, "progress": False}
    with OurDefaultIsMeta():
        patch = train_patch(detector, squares, epochs=1, out=tmp_path / "patch", **options)
        results = evaluate(detector, squares, attacks=names, patch=patch, steps=2, out=tmp_path / "run", **options)
    assert [entry["failed"] for entry in results["attacks"]] == [[]] * 14


def test_transfer_makes_no_tensor_on_the_default_device(make, run):
    source = make(zoo.small_retinanet())
    with OurDefaultIsMeta():
        results = run("transfer:steps=1", source=source, corruptions="fog:severity=1")
    assert not results["attacks"][0]["failed"] and not results["corruptions"]["rows"][0]["failed"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["free", "pgd"])
def test_training_makes_no_tensor_on_the_default_device(make, pair, tmp_path, tmp_path_factory, method):
    detector, val = make(zoo.small_retinanet()), toy.write_coco(tmp_path_factory.mktemp("val"), 3)
    with OurDefaultIsMeta():
        weights = train(detector, pair, method=method, epochs=1, batch_size=2, val=val, out=tmp_path, progress=False)
    assert weights.exists()
