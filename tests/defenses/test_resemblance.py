"""An image that was moved outside torch gets the gradient that the same move has in torch."""

import pytest
import torch
from robust_det.defenses.resemblance import rejoined
from torch.nn import functional as F

import zoo


def resized(image, height, width):
    return F.interpolate(image[None], (height, width), mode="bilinear")[0]


MOVES = {
    "BGR": lambda x: x.flip(0),
    "padded by reflection": lambda x: F.pad(x, (6, 0, 4, 0), mode="reflect"),
    "padded, in BGR": lambda x: F.pad(x, (16, 9, 30, 3)).flip(0),
    "shifted by a pixel": lambda x: x.roll((1, -1), (1, 2)),
    "mirrored and shifted": lambda x: x.flip(2).roll(5, 2),
    "a tile": lambda x: x[:, 40:110, 60:150],
    "cropped and enlarged": lambda x: resized(x[:, 8:-8, 16:-8], 144, 216),
    "enlarged and padded": lambda x: F.pad(resized(x, 139, 205), (4, 21, 17, 3)),
}


def cosine(ours, wanted):
    return float(F.cosine_similarity(ours.flatten(), wanted.flatten(), 0))


@pytest.mark.parametrize("photo", [0, 1, 2])
@pytest.mark.parametrize("name", MOVES)
def test_a_move_is_found_to_the_pixel(name, photo, device):
    image = zoo.photo(photo, 144, 216).to(device).requires_grad_()
    moved = MOVES[name](image)
    # A weight of its own for each pixel, so that one pixel's error would leave no correlation.
    weights = torch.randn(moved.shape, generator=torch.Generator().manual_seed(0)).to(device)
    joined = rejoined((moved.detach() * 255).round() / 255, [image])
    assert cosine(*(torch.autograd.grad(each, image, weights)[0] for each in (joined, moved))) > 0.9


def test_noise_and_smoothing_are_not_taken_for_a_move(device):
    image = zoo.photo(1, 144, 216).to(device).requires_grad_()
    weights = torch.randn(image.shape, generator=torch.Generator().manual_seed(0)).to(device)
    for changed in (image + 0.1 * weights, F.avg_pool2d(image, 5, 1, 2, count_include_pad=False)):
        assert torch.equal(torch.autograd.grad(rejoined(changed.detach(), [image]), image, weights)[0], weights)


def test_a_mask_is_no_image(device):
    mask = (torch.hann_window(144)[:, None] * torch.hann_window(216)).expand(3, -1, -1).to(device)
    noise = torch.rand(mask.shape, generator=torch.Generator().manual_seed(0)).to(device)
    assert rejoined(noise, [zoo.photo(1, 144, 216).to(device).requires_grad_()]) is None
    assert rejoined(mask, [noise.requires_grad_()]) is None
