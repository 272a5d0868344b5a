import copy
import random

import numpy as np
import pytest
import torch
from art.estimators.classification.classifier import ClassifierMixin
from art.estimators.object_detection import PyTorchFasterRCNN
from robust_det import RobustDetector
from torchvision import tv_tensors
from torchvision.ops import box_convert

import toy
import zoo


@pytest.fixture(params=[zoo.small_faster_rcnn, zoo.small_retinanet], scope="module")
def model(request):
    return request.param()


@pytest.fixture(scope="module")
def x():
    """With a little noise, because flat regions tie in max pooling, where the gradient has two values."""
    photos = torch.stack([zoo.photo(0), zoo.photo(1)]).numpy()
    return (0.95 * photos + np.random.default_rng(0).uniform(0, 0.05, photos.shape)).astype(np.float32)


@pytest.fixture
def y():
    return [zoo.target(), zoo.target()]


def assert_close(ours, theirs, share=1e-3):
    theirs = np.asarray(theirs)
    assert np.abs(theirs).max() > 0
    assert np.linalg.norm(np.asarray(ours) - theirs) <= share * np.linalg.norm(theirs)


def test_losses_and_gradient_are_stock_torchvisions(model, x, y, make, device):
    stock = copy.deepcopy(model).to(device).train()
    stock.backbone.eval()
    image = torch.tensor(x[0], device=device, requires_grad=True)
    stock.transform.register_forward_hook(lambda *_: torch.manual_seed(3) and None)  # it draws a size first
    losses = stock([image], [{name: torch.tensor(value, device=device) for name, value in y[0].items()}])
    sum(losses.values()).backward()
    detector = make(model, seed=3)
    assert detector.compute_losses(x[:1], y[:1]) == pytest.approx({k: v.item() for k, v in losses.items()}, rel=1e-4)
    assert_close(detector.loss_gradient(x[:1], y[:1])[0], image.grad.cpu(), 0.02)


def test_training_gradient_agrees_with_finite_differences_through_preprocessing(model, x, y, make):
    def blur(images):
        return torch.nn.functional.avg_pool2d(images, 3, 1, 1)

    options = {"preprocessing": ([0.1, 0.2, 0.0], [0.5, 2.0, 1.0]), "preprocessing_defences": blur}
    detector = make(zoo.with_fixed_proposals(copy.deepcopy(model)).double(), clip_values=(0, 255), **options)
    x = x.astype(np.float64) * 255
    gradient = detector.loss_gradient(x, y)
    for seed in range(3):
        step = 1e-6 * np.random.default_rng(seed).normal(size=x.shape)
        slope = (detector.compute_loss(x + step, y) - detector.compute_loss(x - step, y)) / 2
        assert slope == pytest.approx((gradient * step).sum(), rel=2e-3, abs=0)


def test_repeatable_and_independent_of_batch_mates(model, x, y, make, device):
    detector = make(model, batch_size=4)
    mixed = [x[0], zoo.photo(2, 90, 60).numpy(), x[1], zoo.photo(3, 70, 100).numpy()]
    together = detector.loss_gradient(mixed, y * 2)
    for image, gradient in zip(mixed, together, strict=True):
        assert_close(gradient, detector.loss_gradient([image], y[:1])[0], 0.02)
    if device == "cpu":
        assert all(map(np.array_equal, detector.loss_gradient(mixed, y * 2), together))
    alone = sum(detector.compute_loss([image], y[:1]) for image in mixed)
    assert detector.compute_loss(mixed, y * 2) == pytest.approx(alone, rel=1e-4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_works_where_gradients_are_off(model, x, y, make, mode):
    wanted = make(model).loss_gradient(x, y)
    with mode():
        assert_close(make(model).loss_gradient(torch.tensor(x), y), wanted)


def test_nothing_of_the_callers_changes(model, x, make):
    model = copy.deepcopy(model).train()
    weights = copy.deepcopy(model.state_dict())
    images = torch.tensor(x)
    y = [{name: torch.tensor(value) for name, value in zoo.target().items()}]
    boxes = y[0]["boxes"]
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    detector = make(model)
    for _ in range(20):
        detector.loss_gradient(images[:1], y)
    detector.predict(images)
    assert y[0]["boxes"] is boxes and np.array_equal(boxes, zoo.target()["boxes"])
    assert np.array_equal(images, x) and not images.requires_grad
    assert all(module.training for module in model.modules())
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), states[0])
    assert np.array_equal(np.random.get_state()[1], states[1]) and random.getstate() == states[2]


def test_images_without_objects(model, x, make):
    for empty in ({"boxes": np.zeros((0,)), "labels": np.zeros((0,))}, {"boxes": np.zeros((0, 4)), "labels": []}):
        gradient = make(model).loss_gradient(x[:1], [empty])
        assert np.isfinite(gradient).all() and gradient.any()


def test_a_script_for_arts_estimator_needs_only_the_name_changed(x, y):
    options = {"clip_values": (0, 255), "channels_first": False, "device_type": "cpu", "input_shape": (72, 100, 3)}
    options["attack_losses"] = ("loss_classifier", "loss_box_reg")
    pixels = np.ascontiguousarray(x.transpose(0, 2, 3, 1)) * 255
    kinds = (PyTorchFasterRCNN, RobustDetector)
    theirs, ours = (kind(model=zoo.small_faster_rcnn(), **options) for kind in kinds)
    for found, wanted in zip(ours.predict(x=pixels), theirs.predict(x=pixels), strict=True):
        np.testing.assert_allclose(found["boxes"], wanted["boxes"], atol=0.01)
    terms = ours.compute_losses(x=pixels, y=y)
    assert ours.compute_loss(x=pixels, y=y) == pytest.approx(terms["loss_classifier"] + terms["loss_box_reg"])
    assert not isinstance(ours, ClassifierMixin) and not hasattr(ours, "nb_classes")


def as_objects(images):
    mixed = np.empty(len(images), object)
    mixed[:] = list(images)
    return mixed


@pytest.mark.parametrize(
    "wrap",
    [
        list,
        as_objects,
        torch.tensor,
        lambda x: x.astype(np.float64),
        lambda x: x[..., ::-1].copy()[..., ::-1],
        lambda x: [tv_tensors.Image(image) for image in x],
    ],
)
def test_gradient_comes_back_in_the_callers_container(detector, wrap):
    x, y = toy.batch()
    given = wrap(x)
    gradient = detector.loss_gradient(given, y)
    assert type(gradient) is type(given) and gradient[0].dtype == given[0].dtype
    assert_close(np.stack(list(gradient)), detector.loss_gradient(x, y))


def test_gradient_comes_back_in_the_callers_layout_and_units(detector, make):
    x, y = toy.batch()
    other = make(clip_values=(0, 255), channels_first=False)
    wanted = detector.loss_gradient(x, y).transpose(0, 2, 3, 1) / 255
    for dtype in (np.float32, np.uint8):
        assert_close(other.loss_gradient(np.rint(x.transpose(0, 2, 3, 1) * 255).astype(dtype), y), wanted)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda leaf: leaf,
        lambda leaf: leaf * 1,
        lambda leaf: tv_tensors.wrap(leaf * 1, like=tv_tensors.Image(leaf.detach())),
    ],
)
def test_compute_loss_stays_on_the_graph(model, x, y, make, wrap):
    detector, leaf = make(model), torch.tensor(x, requires_grad=True)
    detector.compute_loss(wrap(leaf), y).backward()
    assert_close(leaf.grad, detector.loss_gradient(x, y))
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("form", ["xyxy", "xywh", "cxcywh"])
def test_bounding_boxes_of_any_format(detector, form):
    x, (target,) = toy.batch(1)
    boxes = box_convert(torch.tensor(target["boxes"]), "xyxy", form)
    wrapped = target | {"boxes": tv_tensors.BoundingBoxes(boxes, format=form.upper(), canvas_size=(48, 64))}
    assert detector.compute_loss(x, [wrapped]) == detector.compute_loss(x, [target])


def test_predictions_as_targets_keep_the_confident_ones(detector):
    x, (target,) = toy.batch(1)
    first = {name: value[:1] for name, value in target.items()}
    assert detector.compute_loss(x, [target | {"scores": [0.9, 0.2]}]) == detector.compute_loss(x, [first])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"boxes": [[0, 0, np.nan, 5], [0, 0, 5, 5]]}, "box 0 .* NaN"),
        ({"boxes": [[0, 0, 5, 5], [9, 0, 5, 5]]}, "box 1 .* inverted"),
        ({"boxes": [[0, 0, 5], [0, 0, 5]]}, "boxes have shape"),
        ({"labels": [0, -1]}, "label -1 is out of range"),
        ({"labels": [0, 2]}, "label 2 is out of range"),
        ({"labels": [0, 0.5]}, "label 0.5 is out of range"),
        ({"labels": [0]}, "2 boxes but 1 labels"),
    ],
)
def test_bad_targets_name_the_image_and_the_cause(detector, change, cause):
    x, y = toy.batch(2)
    with pytest.raises(ValueError, match=f"image 1: {cause}"):
        detector.loss_gradient(x, [y[0], y[1] | change])


def test_bad_images(detector):
    x, y = toy.batch(2)
    for given, cause in (
        (x[:1], "1 image but 2 targets"),
        (x[0], "wrap a single image"),
        (x * 255, r"clip_values=\(0, 255\)"),
        (x.transpose(0, 2, 3, 1), "channels_first"),
        ([x[0], x[1] * np.nan], "image 1: .*NaN"),
    ):
        with pytest.raises(ValueError, match=cause):
            detector.loss_gradient(given, y)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"attack_losses": ["loss_nothing"]}, "unknown loss 'loss_nothing'.* this model has"),
        ({"objective": "vanishh"}, "unknown objective"),
        ({"precision": "int8"}, "precision cannot be"),
        ({"device": "cuda:99"}, "there is no cuda:99"),
        ({"classes": ["a"]}, "1 class names for a model with 4"),
        ({"weights": "some.pth"}, "only to a model given by name"),
    ],
)
def test_bad_options(model, make, options, cause):
    with pytest.raises(ValueError, match=cause):
        make(model, **options)
