"""The model, defense and attack of the stored folders."""

import torch
from robust_det import Adapter, Candidates
from torch import nn


class Squares(Adapter):
    def __init__(self):
        head = nn.Conv2d(3, 2, 16, 4)
        weight = torch.zeros(2, 3, 16, 16)
        weight[0, 0] = weight[1, 1] = 1
        weight[:, 2] = -1
        head.load_state_dict({"weight": weight * 255 / 256, "bias": torch.tensor([-9.5, -9.5])})
        super().__init__(head, ["red", "green"])

    def candidates(self, images):
        logits = self.model(torch.stack(images) - 0.5)
        rows, columns = (torch.arange(size, device=logits.device) * 4.0 for size in logits.shape[2:])
        corners = torch.cartesian_prod(rows, columns).flip(1)
        return [Candidates(torch.cat([corners, corners + 16], 1), each) for each in logits.flatten(2).mT]


def denoise(images, mode="mild", api_key=None):
    return images * 1.0


def bluer(detector, images, targets, account=None):
    return [image + image.new_tensor([0, 0, 1 / 255])[:, None, None] for image in images]
