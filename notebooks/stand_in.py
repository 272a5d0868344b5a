"""For a machine that can reach Hugging Face, but cannot download torchvision's COCO weights."""

import torch
from huggingface_hub import hf_hub_download
from robust_det import RobustDetector
from safetensors.torch import load_file
from torchvision.models.detection import fasterrcnn_resnet50_fpn

FEW_REGIONS = {"box_batch_size_per_image": 48, "rpn_post_nms_top_n_train": 100, "rpn_post_nms_top_n_test": 100}


def learnt_by_heart(data, index, min_size, steps=60):
    """A `fasterrcnn_resnet50_fpn` on DETR's ResNet-50, whose heads are trained on one image and know no other."""
    torch.manual_seed(0)
    classes, (image, target) = [None, *data.classes], data[index]
    model = fasterrcnn_resnet50_fpn(num_classes=len(classes), weights_backbone=None, min_size=min_size, **FEW_REGIONS)
    detr = load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
    resnet = {key.partition("conv_encoder.model.")[2]: value for key, value in detr.items() if "conv_encoder" in key}
    model.backbone.body.load_state_dict(resnet)

    images, targets = model.transform([image], [{"boxes": target["boxes"], "labels": target["labels"] + 1}])
    with torch.no_grad():
        maps = model.backbone.eval()(images.tensors)
    optimizer = torch.optim.Adam([*model.rpn.parameters(), *model.roi_heads.parameters()], 5e-4, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        proposals, losses = model.rpn(images, maps, targets)
        losses |= model.roi_heads(maps, proposals, images.image_sizes, targets)[1]
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
        schedule.step()
    return RobustDetector(model.eval(), classes=classes)
