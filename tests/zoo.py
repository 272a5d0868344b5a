"""The real architectures, small and with random weights, arranged so that they have detections to compare."""

import inspect
from functools import cache

import numpy as np
import torch
from robust_det.core.settings import ModelOptions
from robust_det.data import load_dataset
from robust_det.detectors.loading import load_adapter
from robust_det.detectors.transform import resize
from torch import nn
from torchvision.models import detection, get_model, resnet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN

_RCNN = {"rpn_post_nms_top_n_test": 24, "box_batch_size_per_image": 24, "rpn_score_thresh": 0.0}
_SIZES = {"min_size": 96, "max_size": 160}


_sample = cache(load_dataset)


def photo(index=1, height=72, width=100):
    return (resize(_sample().image(index), height, width, antialias=True).clamp(0, 1) * 255).round() / 255


def target():
    return {"boxes": np.float32([[10, 8, 52, 60], [48, 20, 90, 56]]), "labels": np.array([1, 2])}


def _settled(model, run):
    """Give batch norm real statistics, or activations would vanish or explode over fifty layers."""
    for name, module in model.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
            module.reset_running_stats()
            nn.init.constant_(module.weight, 0.2 if name.endswith("bn3") else 0.7)
            nn.init.normal_(module.bias, 0.3, 0.1)
            module.train()
        else:
            module.training = False
    with torch.no_grad():
        run()
    return model.eval()


def arranged(model):
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv2d) and name.startswith(("head.", "rpn.head.conv")):
            nn.init.kaiming_normal_(module.weight, a=3 if "regression" in name else 0)
    return _settled(model, lambda: model([photo(0), photo(1), photo(2)]))


def torchvision_model(name):
    torch.manual_seed(0)
    options = {"score_thresh": 0.01} if "rcnn" not in name else _RCNN | {"box_detections_per_img": 8}
    options |= {} if name.startswith("ssd") else _SIZES
    model = get_model(name, weights=None, weights_backbone=None, num_classes=4, **options)
    return arranged(for_small_images(model) if name == "ssd300_vgg16" else model)


def for_small_images(ssd):
    ssd.transform.fixed_size = (96, 96)
    for layer in (ssd.backbone.extra[3][2], ssd.backbone.extra[4][2]):
        layer.padding = (1, 1)  # so that it accepts so small an image
    return ssd


def _small_backbone(**options):
    body = resnet.ResNet(resnet.Bottleneck, [2, 1, 1, 1], width_per_group=16)
    return BackboneWithFPN(body, {"layer1": "0", "layer2": "1"}, [256, 512], 32, **options)


def small_faster_rcnn(classes=4):
    """As users assemble one: their own backbone, anchors, predictor, means and sizes."""
    torch.manual_seed(0)
    anchors = AnchorGenerator(((16, 24), (40, 56), (72, 96)), ((0.7, 1.4),) * 3)
    options = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.25], "rpn_anchor_generator": anchors}
    model = detection.FasterRCNN(_small_backbone(), 91, **options, **_RCNN, **_SIZES)
    model.roi_heads.box_predictor = detection.faster_rcnn.FastRCNNPredictor(1024, classes)
    return arranged(model)


def small_retinanet(classes=4):
    torch.manual_seed(0)
    anchors = AnchorGenerator(((16, 24), (40, 56), (72, 96)), ((0.7, 1.4),) * 3)
    return arranged(
        detection.RetinaNet(_small_backbone(), classes, anchor_generator=anchors, score_thresh=0.01, **_SIZES)
    )


def with_fixed_proposals(model):
    """As in torchvision, no gradient passes through the proposals' corners; finite differences would see one.

    Their choice is fixed as well: with random weights the least change would reshuffle them, and the loss would jump.
    """
    if hasattr(model, "rpn"):
        nn.init.zeros_(model.rpn.head.bbox_pred.weight)
        nn.init.zeros_(model.rpn.head.cls_logits.weight)
    return model


def hugging_face_model(name, **labels):
    """The model and its processor."""
    import transformers as hf

    torch.manual_seed(0)
    stages = {"depths": [1] * 4, "hidden_sizes": [8, 16, 32, 64], "embedding_size": 8}
    last_three = {"out_features": ["stage2", "stage3", "stage4"]}
    small = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 40} | (labels or {"num_labels": 4})
    small |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    within, square = {"size": {"shortest_edge": 96, "longest_edge": 160}}, {"size": {"height": 96, "width": 96}}
    real_time = small | {"encoder_hidden_dim": 32, "encoder_in_channels": [16, 32, 64], "decoder_in_channels": [32] * 3}
    real_time |= {"backbone_config": hf.RTDetrResNetConfig(**stages, **last_three)}
    if "yolos" in name:
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
        config = hf.YolosConfig(**sizes, image_size=[96, 160], num_detection_tokens=40, num_labels=4)
        processor = hf.YolosImageProcessor(**within)
    elif "rtdetr" in name or "dfine" in name:
        config = (hf.RTDetrConfig if "rtdetr" in name else hf.DFineConfig)(**real_time)
        processor = hf.RTDetrImageProcessor(**square)
    else:
        family = "ConditionalDetr" if "conditional" in name else "DeformableDetr" if "deformable" in name else "Detr"
        backbone = hf.ResNetConfig(**stages, **last_three)
        no_named_backbone = {}
        if "backbone" in inspect.signature(getattr(hf, f"{family}Config")).parameters:  # as in transformers 5.0
            no_named_backbone = {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}
        config = getattr(hf, f"{family}Config")(**small, backbone_config=backbone, **no_named_backbone)
        processor = getattr(hf, f"{family}ImageProcessor")(**within)
    model = hf.AutoModelForObjectDetection.from_config(config)
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, a=1.5)
        elif isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight)
    pixels = processor(images=[(photo(n) * 255).byte() for n in range(3)], return_tensors="pt")
    return _settled(model, lambda: model(**pixels)), processor


def yolo_model(name, channels=3):
    from ultralytics.nn import tasks

    torch.manual_seed(0)
    task = {"seg.pt": "segment", "pose.pt": "pose", "obb.pt": "obb"}.get(name.rpartition("-")[2], "detect")
    kinds = {"segment": tasks.SegmentationModel, "pose": tasks.PoseModel, "obb": tasks.OBBModel}
    kind = kinds.get(task, tasks.DetectionModel)
    model = kind(name.replace(".pt", ".yaml"), ch=channels, nc=4, verbose=False)
    for key, module in model.model[-1].named_modules():
        if isinstance(module, nn.Conv2d) and module.bias is not None and "cv3" in key:
            nn.init.constant_(module.bias, -4)
    model.args = {"imgsz": 128, "task": task}
    return _settled(model, lambda: model(torch.stack([photo(n, 96, 128)[:channels] for n in range(3)])))


def with_one_channel(model):
    """The same network, with a first layer that takes grey images."""
    stem = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    stem.in_channels, stem.weight = 1, nn.Parameter(stem.weight.sum(1, keepdim=True))
    for module in model.modules():
        if getattr(module, "num_channels", None) == 3:
            module.num_channels = 1
    return model


def assert_same_detections(ours, theirs):
    ours = {name: torch.from_numpy(value) for name, value in ours.items()}
    assert len(ours["scores"]) == len(theirs["scores"]) >= 5
    for index in theirs["scores"].argsort(descending=True)[:20]:  # near ties may come in either order
        twins = (ours["labels"] == theirs["labels"][index]) & ((ours["scores"] - theirs["scores"][index]).abs() < 1e-4)
        assert ((ours["boxes"][twins] - theirs["boxes"][index]).abs().amax(1) < 0.02).any()


def squares_retinanet():
    """A stock RetinaNet, with weights set by hand so that it finds the squares of `toy`."""
    window = nn.Conv2d(3, 2, 16, 4)
    backbone = nn.Sequential(nn.ZeroPad2d((8, 4, 8, 4)), window, nn.ReLU())
    backbone.out_channels = 2
    sizes = {"min_size": 48, "max_size": 64, "image_mean": [0.5] * 3, "image_std": [1.0] * 3}
    model = detection.RetinaNet(backbone, 2, anchor_generator=AnchorGenerator(((16,),), ((1.0,),)), **sizes)
    scores, boxes = model.head.classification_head, model.head.regression_head
    scores.conv, boxes.conv = nn.Identity(), nn.Identity()
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
        window.weight[0, 0] = window.weight[1, 1] = 255 / 256
        window.weight[:, 2], window.bias[:] = -255 / 256, 20
        scores.cls_logits.weight[:, :, 1, 1], scores.cls_logits.bias[:] = torch.eye(2), -29.5
    return model.eval()


def adapter_of(model, **options):
    return load_adapter(ModelOptions.read({"model": model} | options))
