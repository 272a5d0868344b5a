"""What makes a training faster must leave its updates as they are."""

from contextlib import nullcontext

import pytest
import tiny
import torch
from robust_det import train
from robust_det.training import run
from robust_det.training.batch_loss import BatchLoss, _LastBackbonePass
from torchvision.ops import MultiScaleRoIAlign


@pytest.fixture
def first_update(make, pair, tmp_path_factory, monkeypatch):
    def first_update(model, precision="fp32"):
        """Return the gradient of a training's only update, and the passes through the backbone that it took."""
        passes = []
        gradients = []
        layer_forward = torch.nn.Conv2d.forward
        loss_forward = BatchLoss.forward

        def counted(layer, pixels):
            passes.append(layer is model.backbone[0][0])
            return layer_forward(layer, pixels)

        def watched(loss_of, images, batch, *rest):
            with monkeypatch.context() as patches:
                patches.setattr(torch.nn.Conv2d, "forward", counted)
                loss = loss_forward(loss_of, batch.images, batch, *rest)
            parts = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
            gradients.append(torch.cat([part.flatten() for part in parts]))
            return loss

        with monkeypatch.context() as patches:
            patches.setattr(BatchLoss, "forward", watched)
            out = tmp_path_factory.mktemp("training")
            train(make(model), pair, epochs=1, pgd_share=0, precision=precision, out=out, progress=False)
        (gradient,) = gradients
        return gradient, sum(passes)

    return first_update


def test_an_update_takes_one_backbone_pass_and_has_the_gradient_of_the_stock_layers(first_update, monkeypatch):
    model = tiny.rcnn()
    gradient, passes = first_update(model)
    monkeypatch.setattr(_LastBackbonePass, "reuse", lambda self, backbone, pixels: backbone(pixels))
    monkeypatch.setattr(run, "faster_layers", lambda detector: nullcontext())
    stock_gradient, stock_passes = first_update(tiny.rcnn())
    assert (passes, stock_passes) == (1, 2)
    assert (gradient - stock_gradient).norm() < 1e-4 * stock_gradient.norm()
    assert type(model.roi_heads.box_roi_pool) is MultiScaleRoIAlign
    assert all(weight.is_contiguous() for weight in model.parameters())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_an_update_in_half_precision_shares_the_pass_and_keeps_the_gradients_direction(precision, first_update):
    gradient, passes = first_update(tiny.rcnn(), precision)
    exact_gradient, _ = first_update(tiny.rcnn())
    assert passes == 1
    assert torch.cosine_similarity(gradient, exact_gradient, dim=0) > 0.9


def test_other_pixels_get_a_backbone_pass_of_their_own():
    last_pass = _LastBackbonePass()
    pixels = torch.rand(2, 3, 4, 4)
    last_pass.record(torch.neg, pixels)
    assert torch.equal(last_pass.reuse(torch.neg, pixels.flip(0)), -pixels.flip(0))
    assert torch.equal(last_pass.reuse(torch.neg, pixels[:1]), -pixels[:1])
