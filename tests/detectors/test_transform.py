import io

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from robust_det.detectors.transform import DetectionTransform, normalize, scale_boxes
from torchvision import tv_tensors
from torchvision.models.detection.transform import GeneralizedRCNNTransform

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]


class Resize(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.transform = DetectionTransform(800, 1333, MEAN, STD)

    def forward(self, image):
        return self.transform.resize(image)


@pytest.fixture(scope="module")
def modes():
    file = io.BytesIO()
    axes = {"image": {1: "height", 2: "width"}}
    torch.onnx.export(Resize(), (torch.rand(1, 30, 40),), file, input_names=["image"], dynamic_axes=axes, dynamo=False)
    session = onnxruntime.InferenceSession(file.getvalue())
    dynamic = dict.fromkeys((1, 2), torch.export.Dim.DYNAMIC)
    program = torch.onnx.export(Resize().eval(), (torch.rand(1, 30, 40),), dynamic_shapes=[dynamic], dynamo=True)
    exported = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    return {
        "onnx by torch.export": lambda image: torch.from_numpy(exported.run(None, {"image": image.numpy()})[0]),
        "eager": Resize(),
        "script": torch.jit.script(Resize()),
        "trace": torch.jit.trace(Resize(), torch.rand(1, 30, 40)),
        "onnx": lambda image: torch.from_numpy(session.run(None, {"image": image.numpy()})[0]),
    }


@pytest.mark.slow
@given(height=st.integers(8, 1400), width=st.integers(8, 1400))
@example(height=427, width=640)
@example(height=375, width=500)
@example(height=8, width=1145)
@example(height=612, width=612)
def test_every_mode_resizes_as_torchvisions_eager_mode(modes, height, width):
    image = torch.linspace(0, 1, height * width).view(1, height, width)
    wanted, _ = GeneralizedRCNNTransform(800, 1333, MEAN, STD).eval().resize(image)
    assert modes["eager"].transform.resized_size(height, width) == wanted.shape[1:]
    for name, resize in modes.items():
        resized = resize(image)
        assert resized.shape == wanted.shape, name
        assert (resized - wanted).abs().max() < 1e-4, name


@pytest.mark.parametrize("prepare", [lambda module: module, torch.jit.script], ids=["eager", "script"])
def test_a_mixed_batch_is_torchvisions_and_every_image_gets_a_gradient(prepare, device):
    images = [torch.rand(3, *size, device=device, requires_grad=True) for size in ((40, 70), (65, 33))]
    batch, sizes = prepare(DetectionTransform(50, 80, MEAN, STD))([images[0], images[1] * 1])
    stock, _ = GeneralizedRCNNTransform(50, 80, MEAN, STD).eval()(images)
    assert torch.equal(batch, stock.tensors) and sizes == stock.image_sizes
    batch.sum().backward()
    assert all(image.grad.abs().min() > 0 for image in images)


@pytest.mark.parametrize("flag", [False, True])
def test_tv_images_keep_their_flag(flag):
    image = tv_tensors.Image(np.ones((3, 20, 30), np.float32), requires_grad=flag)
    batch, _ = DetectionTransform(50, 80, MEAN, STD)([image])
    assert image.requires_grad == batch.requires_grad == flag
    assert torch.equal(image, torch.ones(3, 20, 30))


@pytest.mark.parametrize("prepare", [lambda module: module, torch.jit.script], ids=["eager", "script"])
def test_a_grey_image_is_not_changed_by_taking_its_luma(prepare):
    image = torch.rand(1, 40, 70)
    batch, _ = prepare(DetectionTransform(50, 80, [0.4], [0.2], grey=True))([image.expand(3, -1, -1)])
    assert torch.equal(batch, GeneralizedRCNNTransform(50, 80, [0.4], [0.2]).eval()([image])[0].tensors)


def test_constants_are_uploaded_once_and_serve_any_mode(device, monkeypatch):
    def run(x):
        return normalize(x, [0.11], [0.37]).sum() + scale_boxes(x, (7, 11), (13, 17)).sum()

    x = torch.rand(1, 2, 4, device=device, requires_grad=True)
    with torch.inference_mode():
        run(x)
    monkeypatch.setattr(torch, "tensor", None)
    run(x).backward()


def test_exporting_leaves_no_fake_constant_behind():
    class Normalize(torch.nn.Module):
        def forward(self, image):
            return normalize(image, [0.13], [0.29])

    image = torch.rand(1, 4, 4)
    exported = torch.export.export(Normalize(), (image,)).module()
    assert torch.equal(exported(image), Normalize()(image))
