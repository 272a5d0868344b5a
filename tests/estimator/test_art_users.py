"""Code that was written for ART's own detector estimators, after changing the class name."""

import copy
import inspect
import random

import numpy as np
import pytest
import torch
from art.attacks.evasion import ProjectedGradientDescent, RobustDPatch
from art.defences.preprocessor.preprocessor import Preprocessor, PreprocessorPyTorch
from art.estimators.object_detection import PyTorchFasterRCNN, PyTorchObjectDetector
from art.preprocessing.expectation_over_transformation import EoTImageRotationPyTorch
from PIL import Image
from robust_det import RobustDetector, evaluate, mean_average_precision
from robust_det.attacks import APGD
from torch import nn
from torch.nn import functional as F
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import box_iou

import toy
import zoo

RETINANET_LOSSES = ("classification", "bbox_regression")


@pytest.fixture(scope="module")
def retinanet():
    """It samples no anchors, so ART's loss is the same on every call."""
    return zoo.small_retinanet()


@pytest.fixture(scope="module")
def x():
    photo = zoo.photo(1)[None].numpy()
    return (0.95 * photo + np.random.default_rng(0).uniform(0, 0.05, photo.shape)).astype(np.float32)


@pytest.fixture
def y():
    return [zoo.target()]


def arts(model, kind=PyTorchObjectDetector, **options):
    options = {"clip_values": (0, 1), "channels_first": True, "attack_losses": RETINANET_LOSSES} | options
    return kind(copy.deepcopy(model), device_type="cpu", **options)


def as_floats(losses):
    return {name: float(value) for name, value in losses.items()}


def distance(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def mirrored(boxes, width):
    return np.float32(np.asarray(boxes)[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [width, 0, width, 0])


class Mirror(PreprocessorPyTorch):
    def __init__(self):
        super().__init__(device_type="cpu", is_fitted=True, apply_fit=True, apply_predict=True)

    def forward(self, x, y=None):
        moved = y and [{**each, "boxes": torch.tensor(mirrored(each["boxes"].cpu(), x.shape[-1]))} for each in y]
        return x.flip(-1), moved


class NumpyMirror(Preprocessor):
    def __call__(self, x, y=None):
        return x[..., ::-1], y and [{**each, "boxes": mirrored(each["boxes"], x.shape[-1])} for each in y]

    def estimate_gradient(self, x, grad):
        return grad[..., ::-1]


class BothWays(Mirror):
    """Gives two samples of each image, as ART's EoT preprocessors do with `nb_samples=2`."""

    def forward(self, x, y=None):
        flipped, moved = super().forward(x, y)
        return torch.cat([x, flipped]), y and [*y, *moved]


@pytest.mark.parametrize("mirror", [Mirror, NumpyMirror])
def test_loss_and_gradient_use_the_boxes_that_a_preprocessor_returns(mirror, retinanet, x, y, make):
    seen, moved = x[..., ::-1].copy(), [{**y[0], "boxes": mirrored(y[0]["boxes"], x.shape[-1])}]
    detector, oracle = make(retinanet, preprocessing_defences=mirror()), make(retinanet)
    assert detector.compute_loss(x, y) == pytest.approx(oracle.compute_loss(seen, moved), rel=1e-5)
    assert distance(detector.loss_gradient(x, y), oracle.loss_gradient(seen, moved)[..., ::-1]) < 1e-3
    assert distance(detector.loss_gradient(x, y), oracle.loss_gradient(seen, y)[..., ::-1]) > 0.3


def test_several_samples_of_an_image_are_averaged(retinanet, x, y, make):
    plain, mirror, both = (make(retinanet, preprocessing_defences=step) for step in (None, Mirror(), BothWays()))
    assert both.compute_loss(x, y) == pytest.approx((plain.compute_loss(x, y) + mirror.compute_loss(x, y)) / 2, 1e-5)
    assert distance(both.loss_gradient(x, y), (plain.loss_gradient(x, y) + mirror.loss_gradient(x, y)) / 2) < 1e-3


def test_arts_eot_preprocessor_runs_with_several_samples(retinanet, x, y, make):
    turn = EoTImageRotationPyTorch(nb_samples=3, clip_values=(0, 1), angles=[0, 90, 180], label_type="object_detection")
    x = x[..., :72].transpose(0, 2, 3, 1).copy()  # it takes only square images, with channels last
    y = [{"boxes": np.float32([[10, 8, 52, 60]]), "labels": np.array([1])}]
    gradient = make(retinanet, preprocessing_defences=turn, channels_first=False).loss_gradient(x, y)
    assert gradient.shape == x.shape and np.isfinite(gradient).all() and gradient.any()


def test_a_run_behind_a_mirror_scores_boxes_in_the_frame_of_the_labels(make, run):
    plain, behind = (run("none", make(preprocessing_defences=step))["clean"]["AP50"] for step in (None, Mirror()))
    assert behind == plain > 0.9


def test_evaluate_scores_the_predict_of_a_subclass(run, device):
    class OnlyRed(RobustDetector):
        def predict(self, x, **options):
            found = super().predict(x, **options)
            return [{name: values[each["labels"] == 0] for name, values in each.items()} for each in found]

    x, y = toy.batch(4)
    detector = OnlyRed(toy.adapter(), device=device)
    expected = mean_average_precision(detector.predict(x), y)["AP"]
    assert 0 < expected <= 0.5
    assert run("none", detector, (x, y))["clean"]["AP"] == pytest.approx(expected)


class Mirroring(RobustDetector):
    def predict(self, x, **options):
        found = super().predict(x[..., ::-1].copy(), **options)
        return [each | {"boxes": mirrored(each["boxes"], x.shape[-1])} for each in found]


class Padding(RobustDetector):
    def predict(self, x, **options):
        found = super().predict(np.pad(x, ((0, 0), (0, 0), (4, 0), (6, 0)), "edge"), **options)
        for each in found:
            each["boxes"] -= [6, 4, 6, 4]
        return found


class Squeezing(RobustDetector):
    def predict(self, x, **options):
        found = super().predict(np.round(x[:, ::-1] * 255)[:, ::-1] / 255 + 1 / 512, **options)
        return [{name: values[each["scores"] > 0.1] for name, values in each.items()} for each in found]


def test_a_run_through_a_predict_that_preprocesses_and_filters_is_as_strong_and_says_what_it_did(run, device):
    data = toy.batch(3)
    plain = run("ap-descent", data=data)
    through = run("ap-descent", Squeezing(toy.adapter(), device=device), data)
    assert through["attacks"][0]["metrics"]["AP"] <= plain["attacks"][0]["metrics"]["AP"] + 0.02
    assert "Squeezing.predict" in str(through)
    assert "defense-unaware" in str(through)


@pytest.mark.parametrize("objective", ["training", "vanish"])
def test_the_gradient_through_such_a_predict_is_the_models(objective, make, device):
    x, y = toy.batch(1)
    detector = Squeezing(toy.adapter(), device=device, objective=objective).detector
    (gradient,) = detector.gradients([torch.tensor(x[0], device=device)], detector.targets(y))
    assert distance(gradient.cpu().numpy(), make(objective=objective).loss_gradient(x, y)[0]) < 0.1


@pytest.mark.parametrize("kind", [Mirroring, Padding])
def test_a_predict_that_moves_boxes_in_numpy_is_refused_before_the_run(kind, run, device):
    with pytest.raises(ValueError, match=r"test_art_users.py, line \d+, where predict changes.*--black-box"):
        run("ap-descent", kind(toy.adapter(), device=device))


def test_a_random_predict_is_scored_on_several_draws(run, device):
    class Noisy(RobustDetector):
        def predict(self, x, **options):
            return super().predict(np.float32(x + np.random.normal(0, 0.03, x.shape)), **options)

    results = run("none", Noisy(toy.adapter(), device=device), toy.batch(3))
    assert len(set(results["clean_details"]["ap_by_draw"])) > 2


def test_a_numpy_preprocessor_that_swaps_the_channels_swaps_the_gradient(retinanet, x, y, make):
    class ToBGR(Preprocessor):
        def __call__(self, x, y=None):
            return x[:, ::-1].copy(), y

    wanted = make(retinanet).loss_gradient(x[:, ::-1].copy(), y)[:, ::-1]
    assert distance(make(retinanet, preprocessing_defences=ToBGR()).loss_gradient(x, y), wanted) < 1e-3


@pytest.mark.parametrize("where", ["model", "defense"])
def test_a_step_that_seldom_runs_counts_as_random(where, make):
    def seldom(images):
        return images * 0.9 if random.random() < 0.1 else images

    estimator = make(toy.Toy(seldom)) if where == "model" else make(preprocessing_defences=seldom)
    image = torch.tensor(toy.batch(1)[0][0], device=estimator.device)
    assert len(estimator.detector.detect_draws([image], "score")) > 1


@pytest.mark.parametrize("attack", ["pgd", "apgd", "ap-descent"])
def test_attacks_follow_the_loss_gradient_of_a_subclass(attack, run, device, tmp_path):
    class OnlyBlue(RobustDetector):
        def loss_gradient(self, x, y, **options):
            return super().loss_gradient(x, y, **options) * np.float32([0, 0, 1])[:, None, None]

    x, y = toy.batch(1)
    run(attack, OnlyBlue(toy.adapter(), device=device), (x, y), steps=6, save_images=True, out=tmp_path)
    (saved,) = tmp_path.glob("images/**/*.png")
    changed = np.asarray(Image.open(saved)) != toy.scene(0)[0]
    assert changed.any((0, 1)).tolist() == [False, False, True]


@pytest.mark.parametrize("kind", [PyTorchObjectDetector, PyTorchFasterRCNN])
def test_every_public_member_and_argument_of_arts_estimators_exists(kind, detector):
    assert {name for name in dir(kind) if name[0] != "_"} <= set(dir(detector))
    theirs = [name for name in inspect.signature(kind).parameters if name != "is_yolov8"]
    assert list(inspect.signature(RobustDetector).parameters)[: len(theirs)] == theirs


@pytest.mark.parametrize(
    "name", ["attack_losses", "channels_first", "device", "device_type", "optimizer", "input_shape"]
)
def test_a_property_is_that_of_arts_estimator(name, retinanet):
    theirs = arts(retinanet, input_shape=(3, 72, 100))
    ours = RobustDetector(retinanet, (3, 72, 100), device_type="cpu")
    assert getattr(ours, name) == getattr(theirs, name)


def test_predictions_losses_and_gradient_are_those_of_arts_estimator(retinanet, x, y, make):
    ours, theirs = make(retinanet), arts(retinanet)
    zoo.assert_same_detections(ours.predict(x)[0], {k: torch.tensor(v) for k, v in theirs.predict(x)[0].items()})
    assert ours.compute_loss(x, y) == pytest.approx(theirs.compute_loss(x, y), rel=1e-4)
    assert ours.compute_losses(x, y) == pytest.approx(as_floats(theirs.compute_losses(x, y)), rel=1e-4)
    assert distance(ours.loss_gradient(x, y), theirs.loss_gradient(x, y)) < 0.02


def test_named_losses_follow_attack_losses(retinanet, x, y, make):
    ours, theirs = make(retinanet, attack_losses=["classification"]), arts(retinanet, attack_losses=["classification"])
    assert ours.compute_losses(x, y) == pytest.approx(as_floats(theirs.compute_losses(x, y)), rel=1e-4)


def test_parameters_can_be_set_again_and_a_refused_one_changes_nothing(retinanet, x, y, make):
    detector, standardisation = make(retinanet), ([0.1, 0.2, 0.0], [0.5, 2.0, 1.0])
    before = detector.compute_loss(x, y)
    detector.set_params(**detector.get_params())
    with pytest.raises(ValueError, match="unknown loss"):
        detector.set_params(seed=5, attack_losses=["typo"])
    assert detector.compute_loss(x, y) == before
    detector.set_params(preprocessing=standardisation)
    assert detector.compute_loss(x, y) == make(retinanet, preprocessing=standardisation).compute_loss(x, y) != before


@pytest.mark.parametrize(("method", "layer"), [("set_batchnorm", nn.BatchNorm2d), ("set_dropout", nn.Dropout)])
def test_the_mode_of_layers_is_set_as_by_art(method, layer, retinanet):
    model = copy.deepcopy(retinanet)
    model.unused = nn.Dropout().eval()
    for estimator in (arts(model), RobustDetector(model, device="cpu")):
        getattr(estimator, method)(train=True)
        assert {type(each) for each in estimator.model.modules() if each.training} == {layer}


def test_mask_rcnn_predicts_masks_as_in_art(x, make):
    model = zoo.torchvision_model("maskrcnn_resnet50_fpn")
    np.testing.assert_allclose(make(model).predict(x)[0]["masks"], arts(model).predict(x)[0]["masks"], atol=1e-3)


def test_background_labels_are_targets_of_an_rcnn_as_in_torchvision(x, y, make):
    detector = make(zoo.small_faster_rcnn())
    as_background = [{**y[0], "labels": np.zeros(2, int)}]
    assert (
        detector.compute_losses(x, as_background)["loss_box_reg"] == 0 < detector.compute_losses(x, y)["loss_box_reg"]
    )


def test_robust_dpatch_may_brighten_an_image_but_wrong_units_are_refused(retinanet, x, y, make):
    attack = RobustDPatch(
        make(retinanet), patch_shape=(3, 8, 8), brightness_range=(1.9, 1.9), max_iter=1, verbose=False
    )
    attack.learning_rate = 1 / 255
    assert attack.generate(x).shape == (3, 8, 8)
    with pytest.raises(ValueError, match="clip_values"):
        make(retinanet).predict(x * 255)


class Homemade(nn.Module):
    """A detector of no known family that follows torchvision's convention."""

    def __init__(self):
        super().__init__()
        self.norm, self.dropout, self.network = nn.BatchNorm2d(3, eps=0), nn.Dropout(), toy.Network()

    def forward(self, images, targets=None):
        boxes, logits = self.network(self.dropout(self.norm(torch.stack(list(images)))))
        if self.training:
            return {"missed": -F.logsigmoid(logits.amax(1)[0, targets[0]["labels"]]).sum()}
        kept = [(each > 2).nonzero().T for each in logits]
        return [
            {"boxes": boxes[n, rows], "labels": labels, "scores": logits[n, rows, labels].sigmoid()}
            for n, (rows, labels) in enumerate(kept)
        ]


def test_a_module_of_no_known_family_needs_no_adapter(make):
    model, (x, y) = Homemade().eval(), toy.batch(1)
    detector, state = make(model, classes=toy.CLASSES), copy.deepcopy(model.state_dict())
    assert sorted(detector.predict(x)[0]["scores"]) == pytest.approx(
        sorted(model(torch.tensor(x))[0]["scores"].tolist())
    )

    image, oracle = torch.tensor(x, requires_grad=True), copy.deepcopy(model)
    oracle.training = True
    oracle(image, y)["missed"].backward()
    assert distance(detector.loss_gradient(x, y), image.grad.numpy()) < 1e-3
    assert detector.attack_losses == ("missed",)

    attacked = ProjectedGradientDescent(detector, eps=4 / 255, eps_step=2 / 255, max_iter=4, verbose=False).generate(
        x, y
    )
    assert len(detector.predict(attacked)[0]["scores"]) == 0
    torch.testing.assert_close(model.state_dict(), state)


@pytest.mark.parametrize("attack", ["pgd", "ap-descent"])
def test_such_a_module_is_attacked_through_its_losses_or_its_detections(attack, make, run):
    results = run(attack, make(Homemade().eval(), classes=toy.CLASSES), steps=4)
    assert results["attacks"][0]["metrics"]["AP50"] < 0.2 < 0.8 < results["clean"]["AP50"]


@pytest.mark.parametrize("channels", [1, 4, 6])
def test_images_have_as_many_channels_as_the_model_takes(channels, make, run):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(channels, 32, 8, 8), nn.Softplus())
    backbone.out_channels = 32
    sizes = {"min_size": 48, "max_size": 64, "image_mean": [0.5] * channels, "image_std": [0.2] * channels}
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    model = detection.RetinaNet(backbone, 2, anchor_generator=anchors, score_thresh=0.001, **sizes).eval()
    for layer in model.head.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, a=1)  # or scores and overlaps would tie
    x, y = np.random.default_rng(0).integers(256, size=(2, channels, 48, 64)).astype(np.float32) / 255, toy.batch(2)[1]
    detector = make(model, classes=toy.CLASSES)

    assert distance(detector.loss_gradient(x[:1], y[:1]), arts(model).loss_gradient(x[:1], y[:1])) < 0.01
    change = np.abs(APGD(detector, eps="2/255", steps=2, keep="objective").generate(x, y) - x)
    assert change.max((0, 2, 3)) == pytest.approx([2 / 255] * channels, abs=1e-6)
    results = run("pgd", detector, list(zip(torch.tensor(x), y, strict=True)))
    assert results["clean"]["AP"] == pytest.approx(mean_average_precision(detector.predict(x), y)["AP"])


def test_evaluate_takes_arts_arrays_in_the_estimators_units_and_layout(make, tmp_path):
    x, y = toy.batch(3)
    options = {"attacks": "pgd", "eps": "1/255", "steps": 2, "progress": False}
    usual = evaluate(make(), list(zip(torch.tensor(x), y, strict=True)), out=tmp_path / "a", **options)
    detector = make(clip_values=(0, 255), channels_first=False)
    other = evaluate(detector, (np.rint(x.transpose(0, 2, 3, 1) * 255), y), out=tmp_path / "b", **options)
    assert other["clean"] == usual["clean"] and other["attacks"][0]["metrics"] == usual["attacks"][0]["metrics"]


def counted_by_hand(detector, attacked, y, source, label):
    turned = []
    for found, target in zip(detector.predict(attacked), y, strict=True):
        sure = found["scores"] >= 0.5
        on = box_iou(torch.tensor(target["boxes"]), torch.tensor(found["boxes"][sure])).numpy() >= 0.5
        turned += [set(found["labels"][sure][row]) == {label} for row in on[target["labels"] == source]]
    return np.mean(turned)


@pytest.mark.parametrize(("eps", "rate"), [("3/255", 0), ("16/255", 1)])
def test_the_targeted_rate_counts_source_objects_that_have_turned(eps, rate, make, run, tmp_path):
    (x, y), objective = toy.batch(4), "mislabel:source=red,label=green"
    results = run("apgd", data=(x, y), objective=objective, eps=eps, steps=8, save_images=True, out=tmp_path)
    saved = sorted(tmp_path.glob("images/**/*.png"))
    assert results["attacks"][0]["operating_point"]["targeted_success_rate"] == rate
    assert counted_by_hand(make(), saved, y, source=0, label=1) == rate
    assert counted_by_hand(make(), saved, y, source=1, label=0) == 0


@pytest.mark.parametrize("form", ["markdown", "latex"])
def test_a_row_names_an_objective_that_is_not_its_attacks_own(form, run, shell, tmp_path):
    assert "box-loss" in str(run("pgd", objective="box-loss", out=tmp_path))
    assert "box-loss" in shell("report", tmp_path, "--format", form)[1]
