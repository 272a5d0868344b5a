"""The real architectures, small and with random weights, arranged so that they have detections to compare."""

import inspect
from functools import cache

import numpy as np
import torch
from robust_det.core.settings import ModelOptions
from robust_det.data import load_dataset
from robust_det.detectors.huggingface.processor import listed_processor
from robust_det.detectors.loading import load_adapter
from robust_det.ops.resizing import resize
from torch import nn
from torchvision.models import detection, get_model, resnet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN

_RCNN = {"rpn_post_nms_top_n_test": 24, "box_batch_size_per_image": 24, "rpn_score_thresh": 0.0}
_BEFORE_NMS = 200  # on each level; with the stock 1,000, NMS takes longer than these small networks
_RCNN |= {"rpn_pre_nms_top_n_test": _BEFORE_NMS, "rpn_pre_nms_top_n_train": _BEFORE_NMS}
_SIZES = {"min_size": 96, "max_size": 160}


_sample = cache(load_dataset)


def photo(index=1, height=72, width=100):
    return (resize(_sample().image(index), height, width, antialias=True).clamp(0, 1) * 255).round() / 255


def target():
    return {"boxes": np.float32([[10, 8, 52, 60], [48, 20, 90, 56]]), "labels": np.array([1, 2])}


def _settled(model, run):
    """Give batch norm real statistics, or activations would vanish or explode over fifty layers."""
    with_biases(model)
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


def with_biases(model):
    """Replace the biases that libraries start at zero, or code that dropped a bias would go unnoticed."""
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        is_layer = isinstance(module, nn.Linear | nn.Conv2d | nn.LayerNorm | nn.GroupNorm)
        if is_layer and module.bias is not None and not module.bias.any():
            module.bias.data.normal_(0, 0.05, generator=generator)
    return model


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
    options = {"anchor_generator": anchors, "score_thresh": 0.01, "topk_candidates": _BEFORE_NMS}
    return arranged(detection.RetinaNet(_small_backbone(), classes, **options, **_SIZES))


def with_fixed_proposals(model):
    """As in torchvision, no gradient passes through the proposals' corners; finite differences would see one.

    Their choice is fixed as well: with random weights the least change would reshuffle them, and the loss would jump.
    """
    if hasattr(model, "rpn"):
        nn.init.zeros_(model.rpn.head.bbox_pred.weight)
        nn.init.zeros_(model.rpn.head.cls_logits.weight)
    return model


MODEL_TYPES = {
    "yolos": "yolos",
    "rtdetr": "rt_detr",
    "dfine": "d_fine",
    "conditional": "conditional_detr",
    "deformable": "deformable_detr",
}


def hugging_face_model(name, **labels):
    """The model and its processor, for a name on the hub."""
    return transformers_model(next((kind for word, kind in MODEL_TYPES.items() if word in name), "detr"), **labels)


def _small_config(model_type, labels):
    """Shrink whichever of the usual sizes this kind of model has."""
    import transformers as hf

    kind = hf.CONFIG_MAPPING[model_type]
    known = inspect.signature(kind).parameters
    stages = {"depths": [1] * 4, "hidden_sizes": [8, 16, 32, 64], "embedding_size": 8, "out_indices": [2, 3, 4]}
    tower = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    patches = {"image_size": 96, "patch_size": 8, "out_indices": [1, 2]}
    if model_type == "rf_detr":
        backbone = hf.RfDetrDinov2Config(**tower, **patches, num_windows=2)
    elif model_type == "lw_detr":
        backbone = hf.LwDetrViTConfig(**tower, **patches, pretrain_image_size=96, num_windows=4)
    else:
        backbone = (hf.RTDetrResNetConfig if "encoder_in_channels" in known else hf.ResNetConfig)(**stages)
    sizes = tower | {"backbone_config": backbone, "image_size": [96, 160], "projector_scale_factors": [1.0]}
    sizes |= {"d_model": 32, "encoder_hidden_dim": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    sizes |= {"encoder_in_channels": [16, 32, 64], "decoder_in_channels": [32] * 3}
    sizes |= {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 40, "num_detection_tokens": 40, "group_detr": 2}
    sizes |= {f"{part}_attention_heads": 2 for part in ("encoder", "decoder", "decoder_self", "decoder_cross")}
    sizes |= {"backbone": None, "use_timm_backbone": False, "use_pretrained_backbone": False}  # for transformers 5.0
    return kind(**{name: size for name, size in sizes.items() if name in known}, **labels or {"num_labels": 4})


def transformers_model(model_type, **labels):
    """The model and its processor, for one of transformers' model types."""
    import transformers as hf

    torch.manual_seed(0)
    model = hf.AutoModelForObjectDetection.from_config(_small_config(model_type, labels))
    listed = listed_processor(model_type)
    is_square = "height" in dict(listed.size) or model_type in ("rf_detr", "lw_detr")
    size = {"height": 96, "width": 96} if is_square else {"shortest_edge": 96, "longest_edge": 160}
    processor = type(listed)(size=size)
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
