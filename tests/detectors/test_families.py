"""What holds for every detector that `robust-det models` lists, and for the ones that users assemble."""

import copy
import logging
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from art.attacks.evasion import ProjectedGradientDescent
from families import KINDS, MODELS, own_detections
from robust_det import check_adapter, list_models
from robust_det.attacks import APGD
from robust_det.core.registry import OBJECTIVES
from robust_det.detectors.loading import needs

import toy
import zoo
from zoo import assert_same_detections


def snapshot(module):
    flags = [each.training for each in module.modules()], [(p.requires_grad, p.grad) for p in module.parameters()]
    return flags, [float(value.double().sum()) for value in module.state_dict().values()]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_family(name, make, device, tmp_path, request, monkeypatch):
    library, build = MODELS[name]
    model = build()
    network = zoo.with_fixed_proposals(model[0] if isinstance(model, tuple) else model)
    # These libraries round to 8 bits after resizing, so they are compared at a size that needs none.
    size = {"torchvision": (72, 100), "ultralytics": (80, 128)}.get(library, (96, 96))
    x, y = zoo.photo(1, *size)[None].numpy(), [zoo.target()]
    with torch.no_grad():
        theirs = own_detections(library, model, torch.from_numpy(x[0]), tmp_path, device)
    before, detector = snapshot(network.train()), make(model)

    assert_same_detections(detector.predict(x)[0], theirs)
    cap = zoo.adapter_of(model).max_detections
    assert len(theirs["scores"]) == cap if library == "transformers" else len(theirs["scores"]) <= cap
    for objective in ("training", smooth_objective):
        detector.set_params(objective=objective)
        # With random weights the loss can be so rough that the longer step overshoots.
        attacks = (
            ProjectedGradientDescent(detector, eps=eps, eps_step=eps, max_iter=1, verbose=False) for eps in (2e-5, 2e-6)
        )
        clean = detector.compute_loss(x, y)
        assert any(detector.compute_loss(attack.generate(x=x, y=y), y) > clean for attack in attacks)
    assert snapshot(network) == before

    network.double()
    for kind in {type(module) for module in network.modules() if type(module).__name__.endswith("RMSNorm")}:
        monkeypatch.setattr(kind, "forward", rms_norm_in_any_precision)  # transformers' own rounds to float32
    if name == "dab-detr":  # which makes its queries in the default type
        torch.set_default_dtype(torch.float64)
        request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    x = x.astype(np.float64) * 0.98 + np.random.default_rng(0).uniform(0, 0.02, x.shape)  # no ties in max pooling
    gradient = detector.loss_gradient(x, y)
    step = 1e-8 * (np.sign(gradient) + np.random.default_rng(1).normal(size=x.shape))
    slope = (detector.compute_loss(x + step, y) - detector.compute_loss(x - step, y)) / 2
    assert slope == pytest.approx((gradient * step).sum(), rel=0.01, abs=0)
    assert slope > 0


def rms_norm_in_any_precision(norm, x):
    return norm.weight * x * (x.square().mean(-1, keepdim=True) + norm.variance_epsilon).rsqrt()


def smooth_objective(candidates, target):
    return candidates.logits[:, 1:].logsumexp((0, 1)) + candidates.boxes.mean() / 100


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["small_faster_rcnn", "fcos_resnet50_fpn", "facebook/detr-resnet-50", "PekingU/rtdetr_r18vd", "yolo26n.pt"]
)
def test_each_kind_of_adapter_conforms_and_takes_every_objective(name, make):
    model = zoo.with_fixed_proposals(MODELS[name][1]())
    if "rtdetr" in name:  # objectives weigh scores by overlaps without a gradient, and its random boxes move wildly
        for key, weight in model[0].named_parameters():
            if "bbox" in key:
                weight.data *= 0.1
    detector = make(model)
    x, y = [zoo.photo().numpy()], [{"boxes": [[10, 8, 45, 50]], "labels": [1]}]

    def rises(objective, eps):
        attack = APGD(detector, eps, steps=1, objective=objective, keep="objective", quantize=False)
        (attacked,) = attack.generate(x, y)
        assert np.abs(attacked - x[0]).max() <= eps + 1e-7
        return detector.compute_loss([attacked], y) > detector.compute_loss(x, y)

    assert check_adapter(detector, [zoo.photo()]) == []
    for objective in OBJECTIVES:
        detector.set_params(objective=objective)
        assert np.abs(detector.loss_gradient(x, y)[0]).sum() > 0
        # A long step can reorder the candidates, and a short one is lost in float32.
        assert any(rises(objective, eps) for eps in (1e-4, 1e-5, 1e-3, 1e-6)), objective
    detector.set_params(objective="training")
    assert np.isfinite(detector.loss_gradient(x, [{"boxes": [], "labels": []}])[0]).all()


def test_hugging_face_folder_and_its_own_loss(make, tmp_path):
    model, processor = zoo.hugging_face_model("facebook/detr-resnet-50")
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    image, target = zoo.photo(1, 96, 96), {"boxes": np.float32([[12, 24, 60, 48]]), "labels": [2]}
    labels = [{"class_labels": torch.tensor([2]), "boxes": torch.tensor([[36, 36, 48, 24]]) / 96}]
    own = model(**processor(images=(image * 255).round().byte(), return_tensors="pt"), labels=labels).loss
    assert make(str(tmp_path)).compute_loss([image.numpy()], [target]) == pytest.approx(own.item(), rel=1e-4)


def test_yolo_file_and_wrapper(make, tmp_path):
    from ultralytics import YOLO

    model, x = zoo.yolo_model("yolov8n.pt"), [zoo.photo()]
    torch.save({"model": model, "train_args": model.args}, tmp_path / "best.pt")
    wanted = make(model).predict(x)[0]["scores"]
    for given in (str(tmp_path / "best.pt"), YOLO(tmp_path / "best.pt")):
        np.testing.assert_allclose(make(given).predict(x)[0]["scores"], wanted, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["small_faster_rcnn", "small_retinanet", "facebook/detr-resnet-50", "yolov8n.pt"])
def test_fit_trains_and_later_gradients_use_the_new_weights(name, make):
    model = MODELS[name][1]()
    detector, x, y = make(model), zoo.photo()[None].numpy(), [zoo.target()]
    loss, gradient = detector.compute_loss(x, y), detector.loss_gradient(x, y)
    detector.fit(x, y, nb_epochs=4)
    assert detector.compute_loss(x, y) < loss
    fresh = make(copy.deepcopy(model)).loss_gradient(x, y)
    np.testing.assert_allclose(detector.loss_gradient(x, y), fresh, atol=1e-3 * np.abs(fresh).max())
    assert not np.allclose(fresh, gradient, atol=1e-3 * np.abs(fresh).max())
    assert not detector.model.training


def test_the_registry_has_all_of_torchvision_with_its_published_ap():
    published = {info.name: info.published_ap for info in list_models() if info.library == "torchvision"}
    assert len(published) == 12
    assert (published["fasterrcnn_resnet50_fpn"], published["retinanet_resnet50_fpn"]) == (37.0, 36.4)


def test_the_list_says_what_each_model_needs():
    extras = {info.library: needs(info) for info in list_models()}
    assert extras == {"torchvision": "", "transformers": "the hf extra", "ultralytics": "the yolo extra (AGPL-3.0)"}


@pytest.mark.slow
def test_a_new_family_is_one_new_file(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "extend.md").read_text()
    (tmp_path / "grid.py").write_text(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1])
    script = """
import torch
from robust_det import RobustDetector, list_models
import grid
assert ("grid-tiny", "grid", None) in list_models()
named = RobustDetector("grid-tiny", device="cpu")
for detector in (named, RobustDetector(named.model, device="cpu")):
    assert len(detector.predict([torch.rand(3, 32, 32)])[0]["boxes"])
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


def test_a_yolo_with_two_heads_says_which_is_scored(make):
    assert not zoo.adapter_of(zoo.yolo_model("yolov8n.pt")).notes
    model, image = zoo.yolo_model("yolo26n.pt"), zoo.photo(1, 96, 128)
    for model.end2end, head in ((False, "one-to-many"), (True, "one-to-one")):
        assert head in zoo.adapter_of(model).notes[0]
    with torch.no_grad():
        theirs = model(image[None])[0][0, :10, 4]
    np.testing.assert_allclose(make(model).predict([image])[0]["scores"][:10], theirs, atol=1e-5)


@pytest.mark.parametrize("name", ["yolov8n.pt", "yolo26n.pt"])
def test_autocast_does_not_move_yolos_boxes(name):
    model, image = zoo.yolo_model(name), zoo.photo(1, 32, 1280)
    for tower in model.model[-1].cv2:  # boxes that no precision of the network changes
        tower[-1].weight.data.zero_()
        tower[-1].bias.data = torch.randint(1, 9, tower[-1].bias.shape) / 8
    adapter = zoo.adapter_of(model, max_size=1280)
    with torch.no_grad():
        with torch.autocast("cpu", torch.bfloat16):
            (half,) = adapter.candidates([image])
        (full,) = adapter.candidates([image])
    assert torch.equal(half.boxes, full.boxes)


def test_class_names_never_shift_by_one():
    three = ["a", "b", "c"]
    for name in ("small_faster_rcnn", "small_retinanet"):
        model = MODELS[name][1]()
        assert zoo.adapter_of(model, classes=three).classes == [None, *three]
        with pytest.raises(ValueError, match="3 class names for a model with 4"):
            zoo.adapter_of(model, classes=["__background__", "a", "b"])
    for name in ("facebook/detr-resnet-50", "yolov8n.pt"):
        with pytest.raises(ValueError, match="list of 4, from label 0 on"):
            zoo.adapter_of(MODELS[name][1](), classes=three)


def test_a_callers_adapter_keeps_its_names():
    mine = toy.Toy(classes=["red", "green"])
    assert zoo.adapter_of(mine, classes=["a", "b"]).classes == ["a", "b"]
    assert mine.classes == ["red", "green"]


@pytest.mark.parametrize("name", [*KINDS, "PekingU/rtdetr_r18vd"])
def test_a_size_that_has_no_effect_is_warned_of(name, caplog):
    zoo.adapter_of(MODELS[name][1](), min_size=128, max_size=64)
    assert "_size has no effect" in caplog.text


def test_a_processor_that_has_no_effect_is_warned_of(caplog):
    zoo.adapter_of((zoo.small_retinanet(), object()))
    assert "processor has no effect" in caplog.text


def test_only_keys_that_matter_are_reported(tmp_path, caplog, monkeypatch):
    from safetensors.torch import load_file, save_file

    for part in zoo.hugging_face_model("facebook/detr-resnet-50"):
        part.save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    state = {key: value.clone() for key, value in state.items()}
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)

    def load_with(key):
        save_file(state | {key: torch.zeros(1)}, tmp_path / "model.safetensors")
        return zoo.adapter_of(tmp_path)

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        load_with("norm.num_batches_tracked")
    with pytest.warns(UserWarning, match="does not use spare"):
        load_with("spare.weight")
    with pytest.raises(ValueError, match="no weights that fit class_labels_classifier"):
        load_with("class_labels_classifier.bias")
    assert "LOAD REPORT" not in caplog.text
