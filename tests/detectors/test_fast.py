"""The fast layers against the stock ones."""

import copy
import mmap
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import torch
from robust_det.detectors.fast import buffers, has_native_bf16, kernels, speed_up, winograd
from torch import nn
from torchvision.models import resnet
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.feature_pyramid_network import ExtraFPNBlock, LastLevelP6P7

import zoo


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """So that these small maps take the paths of large ones."""
    torch.manual_seed(0)
    monkeypatch.setattr(buffers, "_STRIP", 4096)
    monkeypatch.setattr(buffers, "_HUGE_BYTES", 40_000)
    monkeypatch.setattr(buffers, "_PAGE_BYTES", mmap.PAGESIZE)
    monkeypatch.setattr(buffers, "_slabs", {})
    monkeypatch.setattr(kernels, "_GROUP", 7)
    monkeypatch.setattr(winograd, "_STRIP", 8000)
    monkeypatch.setattr(winograd, "_LEAST_WORK", 100_000)
    monkeypatch.setattr(winograd, "_LEAST_CHANNELS", 16)


@pytest.fixture(autouse=True)
def buffers_come_full_of_nan(monkeypatch):
    def lease(size, clean=buffers._lease):
        values = clean(size)
        values.fill(255)
        return values

    monkeypatch.setattr(buffers, "_lease", lease)


@pytest.fixture(params=["this one", "without oneDNN"])
def platform(request, monkeypatch):
    if request.param == "without oneDNN":
        monkeypatch.setattr(buffers, "has_onednn", lambda: False)


def both(stock, device, dtype=None):
    for layer in stock.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for values in (layer.weight.data, layer.running_var):
                values.uniform_(0.5, 1.5)
            for values in (layer.bias.data, layer.running_mean):
                values.normal_(0, 0.2)
    stock.to(device).eval().requires_grad_(False)
    return speed_up(copy.deepcopy(stock), torch.device(device), dtype), stock


def maps(device, *shape):
    return torch.randn(*shape).to(device).requires_grad_()


def assert_same_function(fast, stock, inputs, share=1.0, tolerance=1e-4):
    wanted, ours = stock(*inputs), fast(*inputs)
    weights = torch.randn_like(wanted) * (torch.rand_like(wanted[:, :1]) < share)
    gradients = [torch.autograd.grad(out, inputs, weights.to(out)) for out in (ours, wanted)]
    for mine, theirs in [(ours, wanted), *zip(*gradients, strict=True)]:
        assert (mine - theirs).norm() <= tolerance * theirs.norm()


def holds_stock_convs(module):
    return nn.Conv2d in map(type, module.modules())


def small_resnet(block):
    shortcut = nn.Sequential(nn.Conv2d(16, 16, 1, 2), nn.BatchNorm2d(16))
    width = 16 // block.expansion
    stem = nn.Conv2d(3, 16, 7, 2, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    first = nn.Sequential(block(16, width), block(16, width))
    return nn.Sequential(*stem, first, nn.Sequential(block(16, width, 2, shortcut), block(16, width)))


@pytest.mark.parametrize("share", [1, 0.05, 0])
@pytest.mark.parametrize(
    "geometry",
    [(1,), (1, 2), (3, 1, 1), (3, 2, 1), (3, 1, 2, 2), (3, 1, 1, 1, 4), (7, 2, 3), (3, (1, 2), 2)],
)
def test_convolution_at_changing_shapes(geometry, share, platform, device):
    model = nn.Module()
    model.head = nn.Sequential(nn.Conv2d(16, 24, *geometry), nn.BatchNorm2d(24), nn.ReLU())
    fast, stock = both(model, device)
    assert not holds_stock_convs(fast)
    for count, *size in [(2, 23, 30), (1, 8, 5), (1, 1, 1)]:
        assert_same_function(fast.head, stock.head, [maps(device, count, 16, *size)], share)


def test_buffers_are_reused_but_never_while_a_view_lives():
    def leased(rows):
        return buffers.empty((rows, 5000), torch.float32)

    def churn(seed):
        random, held = np.random.default_rng(seed), {}
        for turn in range(300):
            rows = random.choice([2, 9, 30, 80])  # the last is more than a slab
            held[random.integers(4)] = leased(rows).fill_(seed + turn).T[1:], seed + turn
            assert all((view == value).all() for view, value in held.values())

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(churn, [0, 1000, 2000]))
    assert not any(map(any, buffers._slabs.values()))
    assert len({leased(30).data_ptr() for _ in range(3)}) == 1
    assert not buffers.zeros((30, 5000), torch.float32).any()


@pytest.mark.skipif(not buffers.has_onednn(), reason="it needs oneDNN")
@pytest.mark.parametrize("strip", [1, 2000, 10**6])
def test_winograd_at_every_edge_of_a_tile_and_a_strip(strip, monkeypatch):
    monkeypatch.setattr(winograd, "_STRIP", strip)
    weight, bias = torch.randn(7, 5, 3, 3), torch.randn(7)
    for height, width in product([*range(1, 14), 17, 21, 37], [1, 4, 5, 10, 15]):
        x, residual = (torch.randn(2, height, width, n).permute(0, 3, 1, 2) for n in (5, 7))
        wanted = nn.functional.conv2d(x.double(), weight.double(), bias.double(), padding=1)
        transformed = winograd.transformed(weight, x)
        ours = winograd.convolve(x, transformed, bias, None)
        assert (ours - wanted).abs().max() < 2e-5 * wanted.abs().max()
        assert torch.equal(ours[1:], winograd.convolve(x[1:], transformed, bias, None))
        assert torch.equal(ours + residual, winograd.convolve(x, transformed, bias, residual))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("block", [resnet.BasicBlock, resnet.Bottleneck])
def test_resnet_stages_leave_their_input_alone(block, dtype, platform, device):
    fast, stock = both(small_resnet(block).to(dtype), device)
    assert not holds_stock_convs(fast)

    def with_skip(model):
        def run(x):
            stem = model[:4](x)
            return torch.cat([model[4:](stem).flatten(2), stem.flatten(2)], 2)

        return run

    x = maps(device, 2, 3, 85, 98).to(dtype)
    assert_same_function(with_skip(fast), with_skip(stock), [x], tolerance=5e-3)


@pytest.mark.parametrize("name", ["resnet10t", "resnet18", "resnet26"])
def test_timm_backbones(name, device):
    timm = pytest.importorskip("timm")
    fast, stock = both(timm.create_model(name, features_only=True), device)
    x = maps(device, 1, 3, 64, 64)
    assert_same_function(lambda x: fast(x)[-1], lambda x: stock(x)[-1], [x], tolerance=2e-2)


@pytest.mark.parametrize("block", [resnet.BasicBlock, resnet.Bottleneck])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(block, dtype, platform, device):
    fast, stock = both(small_resnet(block), device, dtype)
    native = device != "cpu" or (dtype == torch.bfloat16 and has_native_bf16(device))
    assert {each.dtype for each in fast.buffers()} == {dtype if native else torch.float32}
    run = torch.autocast(torch.device(device).type, dtype)(fast)
    assert_same_function(run, stock, [maps(device, 2, 3, 85, 98)], tolerance=0.3)


@pytest.mark.parametrize("build", [zoo.small_faster_rcnn, zoo.small_retinanet])
def test_bf16_maps_with_onednn_emulated(build, make, monkeypatch):
    """So that the code around the kernels is tested on processors without bfloat16 too."""

    def convolve(kernel, x, add_to=None):
        assert x.dtype == kernel.weight.dtype
        bias = None if kernel.bias is None else kernel.bias.float()
        out = nn.functional.conv2d(x.float(), kernel.weight.float(), bias, *kernel.geometry)
        out = out.to(x.dtype).contiguous(memory_format=torch.channels_last)
        out = out if add_to is None else add_to.add_(out)
        return out.relu_() if kernel.relu else out

    monkeypatch.setattr(buffers, "has_native_bf16", lambda device: True)
    monkeypatch.setattr(kernels.Kernel, "convolve", torch.autocast("cpu", enabled=False)(convolve))
    model, x, y = zoo.with_fixed_proposals(build()), zoo.photo()[None].numpy(), [zoo.target()]
    ours = make(model, precision="bf16", device="cpu").loss_gradient(x, y)
    wanted = make(model, tuned=False, device="cpu").loss_gradient(x, y)
    assert np.mean((np.sign(ours) == np.sign(wanted))[wanted != 0]) >= 0.88  # bfloat16 has 8 bits
    assert np.abs(ours - wanted).max() > 1e-3 * np.abs(wanted).max()  # not retaken in float32


@pytest.mark.parametrize("share", [1.0, 0.002])
@pytest.mark.parametrize("name", ["yolov8n", "yolo11n"])
def test_a_yolo_with_its_activations_fused(name, share, platform, device):
    stock = zoo.yolo_model(f"{name}.yaml").to(device).eval().requires_grad_(False)
    fast = speed_up(copy.deepcopy(stock), torch.device(device), None)
    assert nn.SiLU not in map(type, fast.modules())
    x = torch.rand(2, 3, 128, 160).to(device).requires_grad_()
    assert_same_function(lambda x: fast(x)[0], lambda x: stock(x)[0], [x], share, tolerance=2e-3)


def test_a_users_view_works_however_the_layers_are_called(platform, device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = small_resnet(resnet.BasicBlock)

        def forward(self, x):
            parts = self.body(x), self.body[0:3](x), self.body[4][0](self.body[:4](x))
            return torch.cat([part.view(len(x), -1) for part in parts], 1)

    assert_same_function(*both(Model(), device), [maps(device, 2, 3, 40, 40)], tolerance=5e-3)


class FromTheFinest(ExtraFPNBlock):
    def forward(self, results, maps, names):
        return [*results, maps[0].repeat(1, 4, 1, 1)], [*names, "extra"]


@pytest.mark.parametrize(
    "change",
    [
        lambda fpn: None,
        lambda fpn: setattr(fpn, "extra_blocks", LastLevelP6P7(6, 16)),
        lambda fpn: setattr(fpn, "extra_blocks", FromTheFinest()),
        lambda fpn: fpn.inner_blocks[0].append(nn.BatchNorm2d(16)),
        lambda fpn: fpn.inner_blocks[0].append(nn.Sigmoid()),
    ],
)
@pytest.mark.parametrize("size", [(24, 32), (23, 30)])
def test_pyramid_and_proposal_head(size, change, platform, device):
    body = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 5, 1, 2), nn.Conv2d(5, 6, 1, 2))
    pyramid = BackboneWithFPN(body, {n: n for n in "012"}, [4, 5, 6], 16)
    change(pyramid.fpn)
    model = nn.ModuleDict({"pyramid": pyramid, "head": RPNHead(16, 3)})

    def outputs(model):
        def run(x):
            pairs = zip(*model.head(list(model.pyramid(x).values())), strict=True)
            return torch.cat([torch.cat(pair, 1).flatten(2) for pair in pairs], 2)

        return run

    x = maps(device, 2, 3, *size)
    assert_same_function(*map(outputs, both(model, device)), [x], 0.05, 5e-3)


def test_roi_align_of_a_batch_also_past_the_edge(device):
    levels = [maps(device, 3, 8, 320 // stride, 384 // stride) for stride in (4, 8, 16)]
    corners = torch.rand(200, 2) * 380 - 20
    boxes = torch.cat([corners, corners + torch.rand(200, 2) ** 2 * 400], 1).to(device)
    boxes = list(boxes.split([150, 0, 50]))

    def pooled(pool):
        return lambda *levels: pool(dict(zip("012", levels, strict=True)), boxes, [(320, 384)] * 3)

    pools = both(MultiScaleRoIAlign(["0", "1", "2"], 7, 2), device)
    assert_same_function(*map(pooled, pools), levels)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("objective", ["training", "ap"])
@pytest.mark.parametrize("build", [zoo.small_faster_rcnn, zoo.small_retinanet])
def test_whole_models_agree_in_a_batch(build, objective, precision, make, device):
    model, y = zoo.with_fixed_proposals(build()), [zoo.target()] * 2
    x = np.stack([zoo.photo(n).numpy() for n in range(2)])
    fast = make(model, objective=objective, precision=precision)
    plain = make(model, objective=objective, tuned=False)
    ours = fast.loss_gradient(x, y)
    for image, gradient in zip(x, ours, strict=True):
        (wanted,) = plain.loss_gradient(image[None], y[:1])
        agreement = np.mean((np.sign(gradient) == np.sign(wanted))[wanted != 0])
        is_rounded = precision == "bf16" and has_native_bf16(torch.device(device))
        assert agreement >= (0.8 if is_rounded else 0.99)
    assert device != "cpu" or np.array_equal(ours, fast.loss_gradient(x, y))


def double(module, inputs, out):
    return out * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda body: body.conv1.weight.data.mul_(1.3),
        lambda body: body.bn1.running_mean.add_(0.2),
        lambda body: setattr(body.bn1, "eps", 0.1),
        lambda body: body.layer1.__setitem__(1, nn.Identity()),
        lambda body: body.layer1[0].conv2.register_forward_hook(double),
        lambda body: body.layer1.register_forward_hook(double),
        lambda body: body.maxpool.register_forward_hook(double),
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


@pytest.mark.skipif(not buffers.has_onednn(), reason="it needs oneDNN")
def test_kept_weights_have_the_layout_that_each_map_needs():
    """oneDNN is 20 times slower with weights that were laid out for another shape."""
    layout_of = torch.ops.mkldnn._get_mkldnn_serialized_md
    geometry = kernels.Geometry((1, 1), (1, 1), (1, 1), 1)
    kernel = kernels.Kernel(torch.randn(128, 128, 3, 3), None, geometry, in_head=True)
    for height, width in (28, 64), (40, 48), (4, 4), (28, 40), (28, 64):
        x = torch.zeros(1, 128, height, width)
        assert torch.equal(layout_of(kernel._pack(x)), layout_of(kernel._reordered(x)))
