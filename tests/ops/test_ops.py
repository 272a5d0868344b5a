import pytest
import torch
from robust_det import ops
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as stock

import zoo

BILINEAR = {"interpolation": InterpolationMode.BILINEAR}
# name: the differentiable parameters, and the other arguments
CASES = [
    ("rotate", {"angle": 23.0}, BILINEAR),
    ("rotate", {"angle": -71.0, "center": [3.3, 5.1]}, BILINEAR | {"fill": [0.2, 0.4, 0.6]}),
    ("affine", {"angle": 17.0, "translate": [1.3, -0.6], "scale": 1.1, "shear": [7.0, -4.0]}, BILINEAR),
    ("affine", {"angle": -40.0, "translate": [0.2, 2.1], "scale": 0.8, "shear": 9.0, "center": [2.2, 3.1]}, BILINEAR),
    ("adjust_brightness", {"brightness_factor": 1.3}, {}),
    ("adjust_contrast", {"contrast_factor": 1.4}, {}),
    ("adjust_saturation", {"saturation_factor": 0.4}, {}),
    ("adjust_hue", {"hue_factor": -0.23}, {}),
    ("adjust_gamma", {"gamma": 0.6, "gain": 0.9}, {}),
    ("adjust_sharpness", {"sharpness_factor": 1.8}, {}),
    ("gaussian_blur", {"sigma": [0.7, 1.6]}, {"kernel_size": [3, 5]}),
    ("gaussian_blur", {}, {"kernel_size": [5, 5]}),
    ("autocontrast", {}, {}),
    ("solarize", {"threshold": 0.6}, {}),
    ("posterize", {"bits": 3}, {}),
]
SURROGATES = ("solarize", "posterize")
each_case = pytest.mark.parametrize(("name", "parameters", "others"), CASES, ids=[case[0] for case in CASES])


@pytest.fixture
def images(device):
    return torch.rand(2, 3, 7, 9, generator=torch.Generator().manual_seed(0), dtype=torch.float64).to(device)


def as_leaves(parameters, like):
    return {name: like.new_tensor(value).requires_grad_() for name, value in parameters.items()}


@each_case
def test_values_are_torchvisions_eager_and_scripted(name, parameters, others, images):
    images = images.float()
    wanted = getattr(stock, name)(images, **parameters, **others)
    for op in (getattr(ops, name), torch.jit.script(getattr(ops, name))):
        for given in (parameters, as_leaves(parameters, images)):
            torch.testing.assert_close(op(images, **given, **others), wanted, atol=1e-5, rtol=0)
            torch.testing.assert_close(op(images[1], **given, **others), wanted[1], atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "parameters", "others"), [case for case in CASES if case[0] not in SURROGATES])
def test_gradcheck_in_the_image_and_the_parameters(name, parameters, others, images):
    def op(image, *values):
        return getattr(ops, name)(image, **dict(zip(parameters, values, strict=True)), **others)

    inputs = images[:1].requires_grad_(), *as_leaves(parameters, images).values()
    assert torch.autograd.gradcheck(op, inputs, nondet_tol=1e-9)


@each_case
def test_one_parameter_for_each_image(name, parameters, others, images):
    op = getattr(ops, name)
    second = {key: images.new_tensor(value) * 0.7 for key, value in parameters.items()}
    both = {key: torch.stack([images.new_tensor(value), second[key]]).view(2, -1) for key, value in parameters.items()}
    wanted = torch.stack([op(images[0], **parameters, **others), op(images[1], **second, **others)])
    torch.testing.assert_close(op(images, **both, **others), wanted)


@each_case
@pytest.mark.parametrize("level", [0.0, 0.5, 1.0])
def test_constant_channels_and_the_edges_of_the_range(name, parameters, others, images, level):
    images = images.float()
    images[0], images[1, 1] = level, level
    wanted = getattr(stock, name)(images, **parameters, **others)
    leaves = as_leaves(parameters, images)
    out = getattr(ops, name)(images.requires_grad_(), **leaves, **others)
    torch.testing.assert_close(out, wanted, atol=1e-5, rtol=0)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(out.sum(), [images, *leaves.values()]))


@pytest.mark.parametrize(("name", "value", "step"), [("solarize", 0.7, 0.05), ("posterize", 3.0, 1.0)])
def test_surrogate_gradients_follow_the_mean_effect(name, value, step):
    op, ramp = getattr(ops, name), torch.linspace(0, 1, 10000).view(1, 100, 100)
    parameter = torch.tensor(value, requires_grad=True)
    op(ramp, parameter).mean().backward()
    secant = (op(ramp, value + step) - op(ramp, value - step)).mean() / (2 * step)
    assert float(parameter.grad) == pytest.approx(float(secant), rel=0.15)


@pytest.mark.parametrize("angle", [30.0, 90.0, -125.0])
@pytest.mark.parametrize("mode", [InterpolationMode.BILINEAR, InterpolationMode.NEAREST])
def test_expand(angle, mode):
    image = torch.rand(3, 20, 32, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(
        ops.rotate(image, angle, mode, True), stock.rotate(image, angle, mode, True), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("form", ["XYXY", "XYWH", "CXCYWH"])
def test_boxes_move_as_torchvisions(form):
    boxes = tv_tensors.BoundingBoxes([[30.0, 25, 45, 40], [20, 22, 26, 29]], format=form, canvas_size=(80, 100))
    arguments = (20.0, [3.0, -2.0], 1.1, [5.0, 2.0])
    torch.testing.assert_close(ops.affine(boxes, *arguments), stock.affine(boxes, *arguments), atol=1e-3, rtol=0)
    torch.testing.assert_close(ops.rotate(boxes, 33.0), stock.rotate(boxes, 33.0), atol=1e-3, rtol=0)


def test_box_functions_are_differentiable_and_scriptable():
    boxes, angle = (
        torch.tensor([[30.0, 25, 45, 40]]).double().requires_grad_(),
        torch.tensor(20.0).double().requires_grad_(),
    )
    scripted = torch.jit.script(ops.rotate_boxes)
    torch.testing.assert_close(scripted(boxes, [80, 100], angle), ops.rotate_boxes(boxes, [80, 100], angle))
    assert torch.autograd.gradcheck(lambda b, a: ops.rotate_boxes(b, [80, 100], a, ellipse=True), (boxes, angle))


def test_gradient_descent_recovers_a_hidden_angle_and_brightness():
    image = zoo.photo(0, 48, 48)
    observed = ops.adjust_brightness(ops.rotate(image, 12.0), 0.7)
    angle, brightness = torch.tensor(0.0, requires_grad=True), torch.tensor(1.0, requires_grad=True)
    optimizer = torch.optim.Adam([{"params": [angle], "lr": 0.5}, {"params": [brightness], "lr": 0.02}])
    for _ in range(200):
        optimizer.zero_grad()
        (ops.adjust_brightness(ops.rotate(image, angle), brightness) - observed).square().mean().backward()
        optimizer.step()
    assert (angle.item(), brightness.item()) == pytest.approx((12, 0.7), abs=0.01)


def test_bad_arguments(images):
    for call, cause in (
        (lambda: ops.rotate(images.byte(), 3.0), "integer image"),
        (lambda: ops.rotate(images, [1.0, 2.0, 3.0]), "3 values for 2 images"),
        (lambda: ops.adjust_gamma(images, -1.0), "gamma must be 0"),
        (lambda: ops.gaussian_blur(images, 4), "odd"),
    ):
        with pytest.raises(ValueError, match=cause):
            call()
