"""Tiled inference against SAHI's slices, and its gradients against plain autograd."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from robust_det import evaluate
from robust_det.detectors.stack.tiles import Tiling
from sahi.slicing import get_slice_bboxes
from torchvision.ops import batched_nms

import zoo
from zoo import assert_same_detections


@given(st.integers(20, 900), st.integers(20, 900), st.integers(16, 300), st.sampled_from([0, 0.2, 0.35]))
def test_the_tiles_are_sahis(height, width, side, overlap):
    theirs = get_slice_bboxes(height, width, side, side + 8, False, overlap, overlap)
    assert Tiling(side + 8, side, overlap).windows(height, width)[: len(theirs)] == list(map(tuple, theirs))


def test_detections_are_the_models_own_on_each_tile_merged(make):
    model, image = zoo.small_retinanet(), zoo.photo(1, 72, 180)
    with torch.no_grad():
        found = [model([image[:, :, left:right]])[0] for left, right in ((0, 100), (80, 180), (0, 180))]
    found[1]["boxes"] += torch.tensor([80, 0, 80, 0])
    joined = {name: torch.cat([each[name] for each in found]) for name in found[0]}
    kept = batched_nms(joined["boxes"], joined["scores"], joined["labels"], 0.5)
    ours = make(model, tile="100x72").predict([image])[0]
    assert_same_detections(ours, {name: each[kept] for name, each in joined.items()})


def test_the_gradient_is_the_sum_over_the_tiles(make):
    model = zoo.small_retinanet()
    tiled, plain = make(model, tile="100x72").detector, make(model).detector
    image = zoo.photo(1, 72, 180).to(plain.device).requires_grad_()

    def strength(detector, pixels):
        return detector.candidates([pixels])[0].logits.amax(1).topk(400).values.sum()

    (ours,) = torch.autograd.grad(tiled.candidates([image])[0].logits.amax(1).sum(), image)
    parts = image[:, :, :100], image[:, :, 80:], image
    (theirs,) = torch.autograd.grad(sum(strength(plain, each) for each in parts), image)
    np.testing.assert_allclose(ours.cpu(), theirs.cpu(), atol=1e-3 * theirs.abs().max().item())


def test_what_is_kept_for_the_backward_pass_does_not_grow_with_the_tiles(make):
    detector = make(zoo.small_retinanet(), tile=64).detector
    image, kept = zoo.photo(1, 200, 300).to(detector.device).requires_grad_(), []

    class Kept:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            kept.append(tensor.numel())

        def __del__(self):
            kept.remove(self.tensor.numel())

    detector.candidates([image])  # the first call also tries the model
    with torch.autograd.graph.saved_tensors_hooks(Kept, lambda each: each.tensor):
        found = detector.candidates([image])
    assert found and image.numel() <= sum(kept) < 2 * image.numel()


@pytest.mark.slow
def test_a_tiled_model_is_attacked_and_its_run_is_not_resumed_untiled(make, pair, tmp_path):
    options = {"attacks": ["pgd", "ap-descent"], "eps": 0.3, "out": tmp_path, "progress": False}
    results = evaluate(make(tile=40, tile_overlap=0.5), pair, **options)
    assert results["clean"]["AP50"] > 0.5 > results["attacks"][1]["metrics"]["AP50"]
    with pytest.raises(ValueError, match="til"):
        evaluate(make(), pair, **options)
