"""The models of the stored folders. Their code is hashed in those folders, so it must not change."""

import torch
from robust_det import Adapter, Candidates
from torch import nn
from torchvision.models.detection import FasterRCNN, faster_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator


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


def squares():
    return Squares()


def rcnn():
    """Its weights come from integers, so that every processor makes the same ones."""
    backbone = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU())
    backbone.out_channels = 4
    model = FasterRCNN(
        backbone,
        min_size=48,
        max_size=64,
        rpn_anchor_generator=AnchorGenerator(((16,),), ((1.0,),)),
        box_head=faster_rcnn.TwoMLPHead(4 * 7 * 7, 8),
        box_predictor=faster_rcnn.FastRCNNPredictor(8, 3),
        box_detections_per_img=5,
    )
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data = torch.randint(-8, 9, weight.shape, generator=generator) / 32
    return model.eval()
