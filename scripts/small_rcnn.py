"""Two detectors of 3 million weights, for images of about 256x192.

`--model small_rcnn:build` is a Faster R-CNN, and `small_rcnn:one_stage` an FCOS.
"""

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torchvision.models import resnet18
from torchvision.models.detection import FCOS, FasterRCNN, faster_rcnn, fcos
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import MultiScaleRoIAlign

CHANNELS, BINS, HIDDEN = 64, 5, 128


def backbone() -> BackboneWithFPN:
    """Return ImageNet's ResNet-18 up to its third stage, under a random feature pyramid."""
    body = resnet18()
    body.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return BackboneWithFPN(body, {"layer2": "0", "layer3": "1"}, [128, 256], CHANNELS)


def one_stage() -> FCOS:
    """Return an FCOS with random heads for three classes."""
    anchors = AnchorGenerator(((8,), (16,), (32,)), ((1.0,),) * 3)
    head = fcos.FCOSHead(CHANNELS, 1, 4, num_convs=2)
    return FCOS(backbone(), 4, min_size=192, max_size=256, anchor_generator=anchors, head=head)


def build() -> FasterRCNN:
    """Return a Faster R-CNN with random heads for three classes."""
    return FasterRCNN(
        backbone(),
        min_size=192,
        max_size=256,
        rpn_anchor_generator=AnchorGenerator(((16, 24), (40, 56), (72, 96)), ((1.0,),) * 3),
        rpn_pre_nms_top_n_train=200,
        rpn_post_nms_top_n_train=100,
        rpn_pre_nms_top_n_test=300,
        rpn_post_nms_top_n_test=150,
        box_roi_pool=MultiScaleRoIAlign(["0"], BINS, 2),
        box_head=faster_rcnn.TwoMLPHead(CHANNELS * BINS**2, HIDDEN),
        box_predictor=faster_rcnn.FastRCNNPredictor(HIDDEN, 4),
        box_batch_size_per_image=64,
    )
