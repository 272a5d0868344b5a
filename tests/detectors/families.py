"""A small model of each listed name, and what its own library detects."""

import copy
import re
from functools import partial

import torch
from robust_det import list_models
from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES

import zoo

BUILDERS = {"torchvision": zoo.torchvision_model, "transformers": zoo.hugging_face_model, "ultralytics": zoo.yolo_model}
LISTED = [info for info in list_models() if not re.search("owl|grounding", info.name)]  # see test_open_vocabulary.py
MODELS = {info.name: (info.library, lambda info=info: BUILDERS[info.library](info.name)) for info in LISTED}
MODELS |= {build.__name__: ("torchvision", build) for build in (zoo.small_faster_rcnn, zoo.small_retinanet)}
KINDS = ["small_retinanet", "facebook/detr-resnet-50", "yolov8n.pt"]
HUGGING_FACE = [name for name, (library, _) in MODELS.items() if library == "transformers"]

# Whatever else the installed transformers lists must work too, unless it is known to be refused.
REFUSED_TYPES = [kind for kind in MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES if kind.startswith("pp_")]
OTHER_TYPES = MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES.keys() - {"detr", *zoo.MODEL_TYPES.values(), *REFUSED_TYPES}
MODELS |= {kind: ("transformers", partial(zoo.transformers_model, kind)) for kind in sorted(OTHER_TYPES)}


def own_detections(library, model, image, folder, device="cpu"):
    if library == "torchvision":  # on the same device, since each breaks ties among proposals in its own way
        (found,) = copy.deepcopy(model).to(device)([image.to(device)])
        return {name: values.cpu() for name, values in found.items()}
    pixels = (image * 255).round().byte()
    if library == "transformers":
        network, processor = model
        outputs = network(**processor(images=pixels, return_tensors="pt"))
        return processor.post_process_object_detection(outputs, threshold=0.0, target_sizes=[image.shape[1:]])[0]
    from ultralytics import YOLO

    torch.save({"model": model, "train_args": model.args}, folder / "model.pt")
    bgr = pixels.permute(1, 2, 0).flip(2).numpy()
    found = YOLO(folder / "model.pt").predict(bgr, conf=0.001, device="cpu", verbose=False)[0].boxes
    return {"boxes": found.xyxy, "labels": found.cls.long(), "scores": found.conf}
