"""The tuned layers against the stock ones."""

import copy

import numpy as np
import pytest
import torch
from robust_det.detectors.fast import box_tower, buffers, conv, kernels, pyramid, resnet
from robust_det.detectors.fast.regions import GatheringRoIAlign
from robust_det.detectors.fast.rewrite import tune
from torch import nn
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.rpn import RPNHead
from torchvision.models.resnet import Bottleneck
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign

import zoo


@pytest.fixture(autouse=True)
def small_strips(monkeypatch):
    """So that these small maps take the paths of large ones."""
    torch.manual_seed(0)
    monkeypatch.setattr(buffers, "_STRIP", 4096)
    monkeypatch.setattr(buffers, "_HUGE_BYTES", 4096)
    monkeypatch.setattr(kernels, "_STRIP_VALUES", 12_000)
    monkeypatch.setattr(kernels, "_PRODUCT_PIXELS", 200)
    monkeypatch.setattr(conv, "_WINOGRAD_PIXELS", 400)


def tuned_copy(module):
    return tune(nn.Sequential(copy.deepcopy(module.eval().requires_grad_(False))), torch.device("cpu"))[0]


def holds(module, kind):
    return any(isinstance(layer, kind) for layer in module.modules())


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
    "geometry",
    [(1, 1, 0), (1, 2, 0), (3, 1, 1), (3, 2, 1), (3, 1, 2, 2), (3, 1, 1, 1, 4), (7, 2, 3), (4, 3, 0), (3, (1, 2), 2)],
)
def test_convolution(geometry, sparse, winograd, monkeypatch):
    if not winograd:
        monkeypatch.setattr(kernels, "has_winograd", lambda: False)
    layer, norm = nn.Conv2d(16, 24, *geometry), nn.BatchNorm2d(24).eval().requires_grad_(False)
    for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        values.uniform_(0.5, 1.5)
    x = torch.randn(1 if sparse else 2, 16, 23, 30, requires_grad=True)
    tuned = conv.FrozenConv(layer, norm, relu=True, sparse=sparse)
    assert_same_function(tuned, nn.Sequential(layer, norm, nn.ReLU()), [x], sparse)


@pytest.mark.parametrize("with_shortcut", [True, False])
def test_resnet_stem_and_stage_leave_their_input_alone(with_shortcut):
    shortcut = nn.Sequential(nn.Conv2d(16, 16, 1, 2), nn.BatchNorm2d(16))
    stage = nn.Sequential(Bottleneck(16, 4, 2, shortcut) if with_shortcut else Bottleneck(16, 4), Bottleneck(16, 4))
    stock = nn.Sequential(nn.Conv2d(3, 16, 7, 2, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1), stage)
    tuned = tuned_copy(stock)
    assert holds(tuned, resnet.FrozenStem) and holds(tuned, resnet.FrozenStage)

    def with_skip(model):
        def run(x):
            stem = model[:4](x)
            return torch.cat([model[4](stem).flatten(2), stem.flatten(2)], 2)

        return run

    assert_same_function(with_skip(tuned), with_skip(stock), [torch.randn(2, 3, 45, 62, requires_grad=True)])


@pytest.mark.parametrize(("norm", "depth"), [(None, 1), (nn.BatchNorm2d, 2)])
@pytest.mark.parametrize("sizes", [[(24, 32), (12, 16), (6, 8)], [(23, 32), (12, 15), (6, 8)]])
def test_pyramid_and_proposal_head(norm, depth, sizes):
    stock = nn.ModuleList([FeaturePyramidNetwork([4, 5, 6], 16, norm_layer=norm), RPNHead(16, 3, depth)])
    for layer in stock[1].modules():
        if isinstance(layer, nn.Conv2d):
            layer.reset_parameters()  # torchvision's tiny weights would hide an error under the tolerance
    tuned = tuned_copy(nn.Sequential(*stock))
    assert holds(tuned, pyramid.InPlacePyramid) and holds(tuned, pyramid.SparseProposalHead) == (depth == 1)

    def outputs(fpn, head):
        def run(*maps):
            levels = zip(*head(list(fpn(dict(zip("012", maps, strict=True))).values())), strict=True)
            return torch.cat([torch.cat(pair, 1).flatten(2) for pair in levels], 2)

        return run

    maps = [torch.randn(2, 4 + level, *size, requires_grad=True) for level, size in enumerate(sizes)]
    assert_same_function(outputs(*tuned), outputs(*stock), maps, sparse=True)


@pytest.mark.parametrize("boxes", [[], [[70, 80, 86, 96]], [[0, 0, 16, 16], [100, 20, 128, 44]]])
def test_the_box_tower_gives_the_same_loss_from_a_crop(boxes, make):
    backbone = nn.Conv2d(3, 16, 4, 4)
    model = RetinaNet(backbone, 2, 128, 128, anchor_generator=AnchorGenerator(((16, 24),), ((1.0,),)))
    for layer in model.head.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    x = torch.rand(1, 3, 128, 128).numpy()
    y = [{"boxes": np.array(boxes, np.float32).reshape(-1, 4), "labels": np.ones(len(boxes), int)}]
    tuned, plain = (make(model, attack_losses=["bbox_regression"], tuned=switch) for switch in (True, False))
    assert holds(tuned.detector._adapter(fast=True).model, box_tower.LazyBoxHead)
    wanted = plain.loss_gradient(x, y)
    assert wanted.any() == bool(boxes)
    np.testing.assert_allclose(tuned.loss_gradient(x, y), wanted, atol=1e-3 * np.abs(wanted).max())
    assert tuned.compute_loss(torch.tensor(x, requires_grad=True), y).requires_grad


def test_roi_align_also_past_the_edge():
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
        twin = detector.detector._adapter(fast=True).model
        assert holds(twin, resnet.FrozenStage) == fused and holds(twin, nn.Conv2d) != fused
    assert not holds(model, conv.FrozenConv)


@pytest.mark.parametrize(
    "change",
    [
        lambda body: body.conv1.weight.data.mul_(1.3),
        lambda body: body.bn1.running_mean.add_(0.2),
        lambda body: body.load_state_dict({"conv1.weight": body.conv1.weight.flip(3)}, strict=False),
        lambda body: setattr(body.bn1, "eps", 0.1),
        lambda body: body.layer1.__setitem__(1, nn.Identity()),
        lambda body: body.layer1[0].conv2.register_forward_hook(lambda module, inputs, out: out * 2),
        lambda body: body.layer1.register_forward_hook(lambda module, inputs, out: out * 2),
        lambda body: body.maxpool.register_forward_hook(lambda module, inputs, out: out * 2),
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
