import numpy as np
import pytest
import torch
from art.defences.preprocessor import JpegCompression, SpatialSmoothing
from art.defences.preprocessor.preprocessor import Preprocessor
from robust_det import evaluate
from robust_det.core.registry import DEFENSES

import toy


class Mirror(Preprocessor):
    def __call__(self, x, y=None):
        return x[..., ::-1], y

    def estimate_gradient(self, x, grad):
        return grad[..., ::-1]


def test_a_numpy_defense_is_crossed_by_its_own_estimate(make, detector):
    x, y = toy.batch()
    wanted = detector.loss_gradient(x[..., ::-1], y)[..., ::-1]
    np.testing.assert_allclose(make(preprocessing_defences=Mirror()).loss_gradient(x, y), wanted, atol=1e-6)


@pytest.mark.parametrize("channels_first", [True, False])
def test_a_defense_gets_the_layout_and_range_that_it_declares(make, detector, channels_first):
    x, y = toy.batch()
    smoothed, _ = SpatialSmoothing(channels_first=True)(x)
    defended = make(preprocessing_defences=SpatialSmoothing(channels_first=channels_first, clip_values=(0, 255)))
    np.testing.assert_allclose(defended.loss_gradient(x, y), detector.loss_gradient(smoothed, y), atol=1e-4)


def test_jpeg_is_arts(make, detector):
    x, y = toy.batch()
    compressed, _ = JpegCompression((0, 255), 75, channels_first=True)(np.rint(x * 255))
    wanted = detector.compute_loss(compressed / 255, y)
    assert make(preprocessing_defences="jpeg").compute_loss(x, y) == pytest.approx(wanted, rel=1e-4)


def test_a_function_that_cuts_the_graph_is_crossed_as_the_identity(make, detector):
    x, y = toy.batch()
    defended = make(preprocessing_defences=lambda images: (images.detach() * 64).round() / 64)
    np.testing.assert_allclose(defended.loss_gradient(x, y), detector.loss_gradient(np.rint(x * 64) / 64, y), atol=1e-5)


def test_a_function_that_rounds_is_crossed_as_the_identity(make, detector):
    x, y = toy.batch()
    defended = make(preprocessing_defences=lambda images: (images * 64).round() / 64)
    np.testing.assert_allclose(defended.loss_gradient(x, y), detector.loss_gradient(np.rint(x * 64) / 64, y), atol=1e-5)


def test_a_random_defense_is_averaged_over_draws(make):
    x, y = toy.batch(1)
    one, some, many = (
        make(preprocessing_defences="gaussian", draws=n, seed=n).loss_gradient(x, y) for n in (1, 16, 64)
    )
    assert np.linalg.norm(some - many) < np.linalg.norm(one - many) / 2
    assert np.array_equal(one, make(preprocessing_defences="gaussian", draws=1, seed=1).loss_gradient(x, y))


@pytest.mark.slow
@pytest.mark.parametrize("name", DEFENSES)
def test_each_named_defense_is_attacked_adaptively_beside_the_unaware_figure(name, make, squares, tmp_path):
    results = evaluate(make(preprocessing_defences=name), squares, eps="8/255", steps=3, limit=3, out=tmp_path)
    adaptive, unaware = results["attacks"]
    assert unaware["unaware"] and not adaptive["unaware"]
    assert adaptive["metrics"]["AP"] < 0.1 and not adaptive["failed"]


def test_the_adaptive_attack_breaks_a_defense_that_stops_the_unaware_one(make, squares, tmp_path):
    def mirror_the_change(images):
        clean = torch.stack([torch.tensor(toy.scene(0)[0]).permute(2, 0, 1)]).to(images) / 255
        return images if images.shape != clean.shape else 2 * clean - images

    defended = make(preprocessing_defences=mirror_the_change)
    adaptive, unaware = evaluate(defended, squares, eps="4/255", objective="vanish", limit=1, out=tmp_path)["attacks"]
    assert adaptive["metrics"]["AP"] == 0 and unaware["metrics"]["AP"] > 0.4
