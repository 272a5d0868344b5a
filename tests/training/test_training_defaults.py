"""What training does without being asked: validation, crowds, other heads and its record of defenses."""

import copy
import json

import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from robust_det import train, train_patch
from robust_det.data import load_dataset
from robust_det.detectors.fit import TrainingLoss
from robust_det.report import training as page
from robust_det.training.batches import without_crowds
from robust_det.training.distillation import Distillation
from safetensors.torch import load_file
from torch import nn
from torchvision.models.detection import keypoint_rcnn, mask_rcnn
from torchvision.ops import MultiScaleRoIAlign

import toy
import zoo


@pytest.fixture
def fit(make, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_charts", lambda account: ())

    def fit(data, detector=None, **options):
        defaults = {"epochs": 1, "method": "plain", "precision": "fp32", "out": tmp_path / "out", "progress": False}
        return train(detector or make(), data, **defaults | options)

    return fit


@pytest.fixture
def with_splits(tmp_path):
    """Writes YOLO labels. Each split is given by the seeds of its scenes."""

    def write(**splits):
        for split, seeds in splits.items():
            for kind in ("images", "labels"):
                (tmp_path / kind / split).mkdir(parents=True)
            for seed in seeds:
                Image.fromarray(toy.scene(seed)[0]).save(tmp_path / "images" / split / f"{seed}.png")
                (tmp_path / "labels" / split / f"{seed}.txt").write_text("0 .5 .5 .2 .2\n1 .2 .2 .2 .2")
        (tmp_path / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [red, green]")
        return tmp_path / "data.yaml"

    return write


def stored_settings(result):
    return torch.load(result.with_name("state.pt"))["settings"]


def test_the_split_val_is_validated_on(fit, with_splits):
    settings = stored_settings(fit(with_splits(train=[0, 1, 2], val=[3])))
    assert (settings["images"], settings["val_images"]) == (3, 1)


def test_a_training_that_began_without_validation_goes_on_without(fit, with_splits):
    data = with_splits(train=[0, 1], val=[3])
    fit(load_dataset(data, split="train"))
    assert "val_images" not in stored_settings(fit(data))


def test_the_training_data_is_not_validated_on(fit, with_splits):
    data = with_splits(train=[0, 1], val=[0, 1])
    with pytest.raises(ValueError, match="--val is the training data"):
        fit(data, val=data)
    assert "val_images" not in stored_settings(fit(data))


def test_a_patch_is_trained_on_the_split_train(make, with_splits, tmp_path):
    patch = train_patch(make(), with_splits(train=[0, 1, 2], val=[3]), epochs=1, out=tmp_path / "out", progress=False)
    assert stored_settings(patch)["images"] == 3


@pytest.mark.parametrize(("build", "batches_on_ap"), [(toy.Toy, 4), (tiny.retinanet, 2)], ids=["trained", "random"])
def test_only_a_model_that_finds_nothing_starts_with_pgd(build, batches_on_ap, fit, make, squares):
    weights = fit(squares, make(build()), method="ap-descent", steps=1, batch_size=2)
    images_on_ap = torch.load(weights.with_name("state.pt"))["trainer"]["ap_loss"]
    assert len(images_on_ap) == 2 * batches_on_ap


def test_the_first_share_of_a_run_is_the_method_pgd(fit, make, pair, tmp_path):
    by_pgd = fit(pair, make(tiny.retinanet()), method="pgd", out=tmp_path / "pgd")
    by_default = fit(pair, make(tiny.retinanet()), method="ap-descent", pgd_share=0.9)
    torch.testing.assert_close(load_file(by_default), load_file(by_pgd))


def test_a_crowd_is_painted_over_except_for_the_objects_in_it():
    image = torch.rand(3, 20, 30, generator=torch.Generator().manual_seed(0))
    painted = without_crowds(image, np.array([[4.0, 4, 8, 8], [2, 2, 20, 12]]), np.array([False, True]))
    expected = torch.zeros(20, 30, dtype=torch.bool)
    expected[2:12, 2:20] = True
    expected[4:8, 4:8] = False
    assert torch.equal((painted != image).all(0), expected)


def test_the_model_is_not_shown_a_crowd(fit, make, pair):
    data = load_dataset(pair)
    for sample in data.samples:
        sample.crowd[0] = True
    seen = []
    detector = make(toy.Toy(lambda images: seen.append(images.detach()) or images))
    fit(data, detector, batch_size=1, flip="none", crop=0)
    last = seen[-1][0]
    (sample,) = (sample for sample in data.samples if sample.height == last.shape[1])
    left, top, width, height = sample.boxes[0].astype(int)
    assert last[:, top : top + height, left : left + width].flatten(1).std(1).max() < 1e-6


def rcnn_with_both_heads():
    model = tiny.rcnn()
    heads = model.roi_heads
    heads.mask_roi_pool = heads.keypoint_roi_pool = MultiScaleRoIAlign(["0"], 4, 1)
    heads.mask_head = mask_rcnn.MaskRCNNHeads(32, [8], 1)
    heads.mask_predictor = mask_rcnn.MaskRCNNPredictor(8, 8, 3)
    heads.keypoint_head = keypoint_rcnn.KeypointRCNNHeads(32, [8])
    heads.keypoint_predictor = keypoint_rcnn.KeypointRCNNPredictor(8, 2)
    return model.eval()


def head_outputs(model, name):
    """A head's logits on fixed boxes of an image, by torchvision's own forward pass."""
    x, y = toy.batch(1)
    outputs = []
    boxes, labels = torch.tensor(y[0]["boxes"]), torch.ones(2, dtype=torch.long)
    model = copy.deepcopy(model).cpu().eval()
    model.roi_heads.postprocess_detections = lambda *_: ([boxes], [labels.float()], [labels])
    model.get_submodule(f"roi_heads.{name}_predictor").register_forward_hook(lambda _, __, out: outputs.append(out))
    with torch.no_grad():
        model([torch.from_numpy(x[0])])
    return outputs[0][:, 1:].sigmoid() if name == "mask" else outputs[0].flatten(2).softmax(2)


class Wrapper(nn.Module):
    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, images, targets=None):
        return self.detector(images, targets)


@pytest.mark.slow
def test_mask_and_keypoint_heads_keep_their_outputs(fit, make, squares, tmp_path):
    def drift(out, **options):
        model = rcnn_with_both_heads()
        fit(squares, make(model), epochs=4, learning_rate=3e-3, out=tmp_path / out, **options)
        start = rcnn_with_both_heads()
        return [(head_outputs(model, name) - head_outputs(start, name)).abs().mean() for name in ("mask", "keypoint")]

    masks, keypoints = drift("kept")
    spoilt_masks, spoilt_keypoints = drift("spoilt", distillation=0, freeze_batch_norm=True)
    assert masks < spoilt_masks / 2
    assert keypoints < spoilt_keypoints / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov8n-seg.pt", "yolov8n-pose.pt"])
def test_a_yolo_pays_for_drift_below_its_head_and_not_within_it(name, make):
    detector = make(copy.deepcopy(zoo.yolo_model(name)), max_size=64, device="cpu").detector
    training_loss = TrainingLoss(detector)
    distillation = Distillation(training_loss, weight=1)
    images = [zoo.photo(0, 48, 64)]
    targets = detector.targets([{"boxes": [[8, 8, 56, 40]], "labels": [0]}])

    @torch.no_grad()
    def drift_after_changing(layer):
        next(layer.parameters()).mul_(2)
        return distillation(images, images, targets, 0) - training_loss(images, targets, 0)

    *_, last_of_neck, head = detector.adapter.model.model
    assert drift_after_changing(head) == 0
    assert drift_after_changing(last_of_neck) > 1e-3


def test_a_head_inside_the_users_module_is_kept_too(fit, make, pair):
    detector = make(Wrapper(rcnn_with_both_heads()).eval(), classes=toy.CLASSES)
    assert stored_settings(fit(pair, detector))["distillation"] > 0


def test_a_random_defense_adds_nothing_to_the_drift_of_the_features(fit, make, pair, tmp_path):
    def first_loss(distillation):
        detector = make(rcnn_with_both_heads(), preprocessing_defences="gaussian")
        slight_attack = {"method": "pgd", "steps": 1, "eps_warm_up": 0, "norm": 2, "eps": 0.02}
        out = tmp_path / str(distillation)
        weights = fit(pair, detector, distillation=distillation, batch_size=2, out=out, **slight_attack)
        return torch.load(weights.with_name("state.pt"))["progress"]["epochs"][0]["loss"]

    assert 0 < first_loss(2) - first_loss(1) < 0.01


def test_a_head_that_is_not_kept_is_warned_of(fit, make, pair, caplog):
    fit(pair, make(rcnn_with_both_heads()), distillation=0)
    assert "the masks or keypoints of these weights will be poor" in caplog.text


def test_weights_are_scored_without_their_defense_only_on_request(fit, run, make, pair):
    weights = fit(pair, make(preprocessing_defences="jpeg:quality=90"))
    assert run("none", make("toy:adapter", weights=weights), without_defense=True)["images"] == 2
    assert run("none", make("toy:adapter", weights=weights, preprocessing_defences="jpeg:quality=90"))["images"] == 2
    with pytest.raises(ValueError, match=r"trained behind the defense JpegCompression.*--without-defense"):
        run("none", make("toy:adapter", weights=weights))


def test_a_sample_is_chosen_by_the_detectors_seed(run, make, squares):
    def names(data, seed):
        truth = json.loads((run("none", make(seed=seed), data, sample=3).path / "truth.json").read_text())
        return [image["name"] for image in truth["images"]]

    assert names(squares, 1) == [sample.name for sample in load_dataset(squares, sample=3, seed=1).samples]
    assert names(load_dataset(squares), 1) == names(squares, 1)
    assert names(squares, 2) != names(squares, 1)
