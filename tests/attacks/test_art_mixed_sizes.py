"""ART's own attack classes take images of different sizes as an object array, and not as a list."""

import numpy as np
import pytest
from art.attacks import evasion

import toy

EPS = 4 / 255
STEPS = {"max_iter": 3, "eps_step": EPS / 2, "verbose": False}
ATTACKS = {
    evasion.FastGradientMethod: {},
    evasion.ProjectedGradientDescent: STEPS,
    evasion.BasicIterativeMethod: STEPS,
}


def scenes():
    batches = [toy.batch(1, height=height) for height in (48, 64, 56)]
    return [x[0] for x, _ in batches], [y[0] for _, y in batches]


@pytest.mark.parametrize("kind", ATTACKS)
def test_each_image_of_an_object_array_is_attacked_as_it_is_alone(kind, detector):
    images, targets = scenes()
    attack = kind(detector, eps=EPS, **ATTACKS[kind])
    x = np.empty(len(images), dtype=object)
    x[:] = images
    attacked = attack.generate(x=x, y=targets)
    for image, target, result in zip(images, targets, attacked, strict=True):
        assert np.abs(result - image).max() == pytest.approx(EPS, abs=1e-6)
        np.testing.assert_allclose(result, attack.generate(x=image[None], y=[target])[0], atol=1e-6)


def test_arts_momentum_method_refuses_an_object_array_too(detector):
    images, targets = scenes()
    x = np.empty(len(images), dtype=object)
    x[:] = images
    with pytest.raises(NotImplementedError, match="object type"):
        evasion.MomentumIterativeMethod(detector, eps=EPS, **STEPS).generate(x=x, y=targets)


@pytest.mark.parametrize("kind", ATTACKS)
def test_art_refuses_a_list(kind, detector):
    images, targets = scenes()
    with pytest.raises((AttributeError, ValueError)):
        kind(detector, eps=EPS, **ATTACKS[kind]).generate(x=images, y=targets)
