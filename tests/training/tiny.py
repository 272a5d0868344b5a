"""Stock torchvision detectors of a few thousand weights, with batch norm, for `toy`'s images."""

import os
import signal

import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign

SIZES = {"min_size": 48, "max_size": 64, "image_mean": [0.5] * 3, "image_std": [0.05] * 3}


def backbone(**options):
    layers = nn.Sequential(Conv2dNormActivation(3, 8, 4, 4, 0, **options), Conv2dNormActivation(8, 32, 5, **options))
    layers.out_channels = 32
    return layers


def anchors():
    return AnchorGenerator(((16,),), ((1.0,),))


def rcnn(classes=3, **options):
    torch.manual_seed(0)
    return detection.FasterRCNN(
        backbone(**options),
        rpn_anchor_generator=anchors(),
        rpn_post_nms_top_n_train=12,
        rpn_post_nms_top_n_test=12,
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 1),
        box_head=detection.faster_rcnn.TwoMLPHead(128, 16),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, classes),
        box_batch_size_per_image=8,
        **SIZES,
    )


def retinanet(classes=3):
    torch.manual_seed(0)
    return detection.RetinaNet(backbone(), classes, anchor_generator=anchors(), score_thresh=0.001, **SIZES)


def fcos(classes=3):
    torch.manual_seed(0)
    return detection.FCOS(backbone(), classes, anchor_generator=anchors(), score_thresh=0.001, **SIZES)


def ssd(classes=3):
    torch.manual_seed(0)
    body, boxes = backbone(), detection.anchor_utils.DefaultBoxGenerator([[2]], scales=[0.25, 0.3])
    body.out_channels = [32]
    return detection.ssd.SSD(body, boxes, (64, 64), classes)


def mortal():
    """Its process is killed at the pass that KILL_AT counts."""
    passes = []

    def count(module, _):
        passes.extend([1] * module.training)
        if len(passes) == int(os.environ.get("KILL_AT", -1)):
            os.kill(os.getpid(), signal.SIGKILL)

    model = rcnn()
    model.backbone.register_forward_pre_hook(count)
    return model
