"""The tuned layers against the stock ones."""

import numpy as np
import pytest
import torch
import zoo
from torch import nn
from torchvision.ops import MultiScaleRoIAlign

from robust_det.detectors.tuned import conv
from robust_det.detectors.tuned.bottleneck import FrozenBottleneck
from robust_det.detectors.tuned.regions import GatheringRoIAlign


def assert_same_function(tuned, stock, inputs, sparse=False):
    wanted = stock(*inputs)
    weights = torch.randn_like(wanted) * (torch.rand_like(wanted[:, :1]) < (0.05 if sparse else 1))
    ours = tuned(*inputs)
    torch.testing.assert_close(ours, wanted, atol=2e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(out, inputs, weights, materialize_grads=True) for out in (ours, wanted))
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("winograd", [True, False])
@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize(
    "geometry", [(1, 1, 0), (1, 2, 0), (3, 1, 1), (3, 2, 1), (3, 1, 2, 2), (3, 1, 1, 1, 4), (7, 2, 3)]
)
def test_convolution(geometry, sparse, winograd, monkeypatch):
    if not winograd:
        monkeypatch.setattr(conv, "has_winograd", lambda: False)
    torch.manual_seed(0)
    layer, norm = nn.Conv2d(16, 24, *geometry), nn.BatchNorm2d(24).eval().requires_grad_(False)
    for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        values.uniform_(0.5, 1.5)
    x = torch.randn(1 if sparse else 2, 16, 23, 30, requires_grad=True)
    tuned = conv.FrozenConv(layer, norm, relu=True, sparse=sparse)
    assert_same_function(tuned, nn.Sequential(layer, norm, nn.ReLU()), [x], sparse)


def test_roi_align_also_past_the_edge():
    torch.manual_seed(0)
    maps = [torch.randn(1, 8, 320 // stride, 384 // stride, requires_grad=True) for stride in (4, 8, 16)]
    corners = torch.rand(60, 2) * 380 - 20
    boxes = [torch.cat([corners, corners + torch.rand(60, 2) ** 2 * 400], 1)]
    stock = MultiScaleRoIAlign(["0", "1", "2"], 7, 2)

    def pooled(pool):
        return lambda *maps: pool(dict(zip("012", maps, strict=True)), boxes, [(320, 384)])

    assert_same_function(pooled(GatheringRoIAlign(stock)), pooled(stock), maps)


@pytest.mark.parametrize("objective", ["training", "ap"])
@pytest.mark.parametrize("build", [zoo.small_faster_rcnn, zoo.small_retinanet])
def test_whole_models_agree_on_gradient_signs(build, objective, make):
    model, x, y = build(), zoo.photo()[None].numpy(), [zoo.target()]
    tuned, plain = (make(model, objective=objective, tuned=switch) for switch in (True, False))
    ours, wanted = tuned.loss_gradient(x, y), plain.loss_gradient(x, y)
    assert np.mean((np.sign(ours) == np.sign(wanted))[wanted != 0]) >= 0.995  # a shallow model sees only so far
    for detector, fused in ((tuned, True), (plain, False)):
        layers = detector._pipeline()._adapter(tuned=True).model.modules()
        assert any(isinstance(layer, FrozenBottleneck) for layer in layers) == fused
    assert not any(isinstance(layer, conv.FrozenConv) for layer in model.modules())


@pytest.mark.parametrize(
    "change",
    [
        lambda body: body.conv1.weight.data.mul_(1.3),
        lambda body: body.bn1.running_mean.add_(0.2),
        lambda body: body.load_state_dict({"conv1.weight": body.conv1.weight.flip(3)}, strict=False),
        lambda body: setattr(body.bn1, "eps", 0.1),
        lambda body: body.layer1.__setitem__(1, nn.Identity()),
        lambda body: body.layer1[0].conv2.register_forward_hook(lambda module, inputs, out: out * 2),
    ],
)
def test_it_follows_the_callers_changes(change, make):
    model, x, y = zoo.small_retinanet(), zoo.photo()[None].numpy(), [zoo.target()]
    detector = make(model)
    before = detector.compute_loss(x, y)
    change(model.backbone.body)
    wanted = make(model, tuned=False).compute_loss(x, y)
    assert detector.compute_loss(x, y) == pytest.approx(wanted, rel=1e-5)
    assert before != pytest.approx(wanted, rel=1e-4)
