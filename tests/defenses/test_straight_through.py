"""Each blocking step is crossed, and the gradient equals that of the same code without the step."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from robust_det.defenses.straight_through import recording_approximations, straight_through
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as transforms

import toy
import zoo


def blur(x):
    return F.avg_pool2d(x, 3, 1, 1)


def through_pillow(x, change=lambda picture: picture):
    pixels, file = (x.detach().cpu() * 255).round().byte().permute(1, 2, 0).numpy(), io.BytesIO()
    change(Image.fromarray(pixels)).save(file, "JPEG", quality=60)
    return torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1).to(x) / 255


def rounded_in_place(x):
    x = x * 7
    x.round_()
    return x / 7


def nearest_colour(x):
    palette = torch.cartesian_prod(*[torch.linspace(0, 1, 5)] * 3).to(x)
    return palette[torch.cdist(x.flatten(1).T, palette).argmin(1)].T.reshape(x.shape)


def without_grad(x):
    with torch.no_grad():
        return x * 1


@torch.inference_mode()
def in_inference_mode(x):
    return x * torch.ones_like(x)


BLOCKERS = {
    "round": lambda x: (x * 7).round() / 7,
    "torch.floor": lambda x: torch.floor(x * 16) / 16,
    "in place": rounded_in_place,
    "floor division": lambda x: x // 0.125 * 0.125,
    "rounding_mode": lambda x: torch.div(x, 0.125, rounding_mode="trunc") * 0.125,
    "remainder": lambda x: x - x % 0.125,
    "detach": lambda x: x.detach(),
    "data": lambda x: x.data,
    "no_grad": without_grad,
    "inference_mode": in_inference_mode,
    "bit shifts": lambda x: ((x * 255).to(torch.uint8) >> 4 << 4).float() / 255,
    "numpy": lambda x: torch.tensor(np.round(x.cpu().numpy(), 1), device=x.device),
    "pillow": through_pillow,
    "torchvision": lambda x: (transforms.pil_to_tensor(transforms.to_pil_image(x)) / 255).to(x),
    "palette": nearest_colour,
    "own estimator": lambda x: x + ((x * 7).round() / 7 - x).detach(),
    "own estimator, reordered": lambda x: through_pillow(x).detach() + (x - x.detach()),
}


def gradient(function, image):
    leaf = image.clone().requires_grad_()
    out = function(leaf * 1)
    weights = torch.rand(out.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(out)
    return out.detach(), torch.autograd.grad(out, leaf, weights)[0]


def crossed(function, image):
    out, slope = gradient(lambda x: straight_through(function, x), image)
    with torch.no_grad():
        assert torch.equal(out, function(image.clone()))
    return slope


@pytest.fixture
def image(device):
    return zoo.photo().to(device)


@pytest.mark.parametrize("name", BLOCKERS)
def test_only_the_blocking_step_becomes_the_identity(name, image):
    def defense(x, step=BLOCKERS[name]):
        return blur(step(blur(x.flip(2))[:, 4:])).roll(3, 1)

    _, wanted = gradient(lambda x: defense(x, step=lambda x: x), image)
    torch.testing.assert_close(crossed(defense, image), wanted)


def test_a_mirror_and_a_resize_inside_pillow_are_followed(image):
    def change(picture):
        return picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT).resize((50, 36), Image.Resampling.BILINEAR)

    _, wanted = gradient(lambda x: F.interpolate(x.flip(2)[None], (36, 50), mode="bilinear", antialias=True)[0], image)
    torch.testing.assert_close(crossed(lambda x: through_pillow(x, change), image), wanted)


@pytest.mark.parametrize(
    "exact",
    [
        lambda x: x * (x > 0.4).float(),
        lambda x: x * (1 - (x < 0.4).to(x.dtype)),
        lambda x: x + torch.tensor(np.random.default_rng(int(x.argmax())).random(x.shape)).to(x),
    ],
    ids=["mask", "inverted mask", "noise from NumPy"],
)
def test_a_true_gradient_is_left_alone(exact, image):
    with recording_approximations() as steps:
        torch.testing.assert_close(crossed(exact, image), gradient(exact, image)[1])
    assert not steps


def test_thermometer_coding_gets_a_gradient_of_the_right_sign(image):
    levels = torch.linspace(0.05, 0.95, 10, device=image.device).view(-1, 1, 1, 1)
    assert (crossed(lambda x: (x > levels).float().flatten(0, 1), image) > 0).all()


def test_code_that_runs_its_own_optimiser_is_crossed_as_a_whole(image):
    def denoise(x):
        with torch.enable_grad():
            clean = x.detach().clone().requires_grad_()
            optimizer = torch.optim.SGD([clean], lr=0.01)
            clean.diff().abs().sum().backward()
            optimizer.step()
        return clean.detach()

    with recording_approximations() as steps:
        torch.testing.assert_close(crossed(denoise, image), gradient(lambda x: x, image)[1])
    assert list(steps) == ["all of denoise"]


def test_the_approximated_step_is_named(image):
    with recording_approximations() as steps:
        crossed(rounded_in_place, image)
    assert list(steps) == ["round in test_straight_through.rounded_in_place"]


def test_a_defense_keeps_the_gradient_of_the_steps_beside_its_rounding(make):
    x, y = toy.batch()
    defended = make(preprocessing_defences=lambda images: (images.flip(3) * 64).round() / 64)
    wanted = make().loss_gradient(np.rint(x[..., ::-1] * 64) / 64, y)[..., ::-1]
    np.testing.assert_allclose(defended.loss_gradient(x, y), wanted, atol=1e-5)
