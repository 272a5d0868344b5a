"""Sets up robust_det's estimator and ART's on the same model and data, for the benchmarks."""

import argparse
import copy
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from art.estimators.object_detection import PyTorchObjectDetector, PyTorchYolo
from torch import nn
from torchvision.models import get_model

from robust_det import RobustDetector
from robust_det.data import load_dataset
from robust_det.detectors.torchvision.base import TorchvisionAdapter
from robust_det.detectors.torchvision.weights import freeze_batch_norm
from robust_det.detectors.transform import resize
from robust_det.evaluation.provenance import launch_facts

Case = tuple[np.ndarray, dict[str, np.ndarray]]
Result = TypeVar("Result")
_UNLIKELY = -10.0  # a logit


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default="fasterrcnn_resnet50_fpn")
    add("--weights", default="DEFAULT")
    add("--widen", action="store_true", help="give a checkpoint's class layer COCO's 91 outputs")
    add("--data", help="default: the bundled sample")
    for name in ("--classes", "--onnx-input", "--onnx-output"):
        add(name)
    add("--min-size", type=int)
    add("--max-size", type=int)
    add("--device", default="auto")
    add("--precision", default="fp32", choices=("fp32", "bf16", "fp16", "auto"))


def our_estimator(args: argparse.Namespace, **options: Any) -> RobustDetector:
    options |= {
        name: getattr(args, name) for name in ("min_size", "max_size", "device", "precision")
    }
    given = {name: getattr(args, name, None) for name in ("classes", "onnx_input", "onnx_output")}
    weights = None if args.weights == "none" else args.weights
    detector = RobustDetector(
        args.model,
        weights=weights,
        **options,
        **{name: each for name, each in given.items() if each},
    )
    if args.widen:
        return RobustDetector(_widened(detector.model, args.model), **options)
    return detector


def _widened(model: Any, name: str) -> nn.Module:
    """The trained classes keep their weights, and the added ones get random weights and a low score."""
    freeze_batch_norm(model, without_eps=False)  # as the COCO weights have it
    torch.manual_seed(0)
    fresh = get_model(name, weights=None, weights_backbone=None, num_classes=91)
    if hasattr(model, "roi_heads"):
        old, new = model.roi_heads.box_predictor, fresh.roi_heads.box_predictor
        nn.init.constant_(new.cls_score.bias, _UNLIKELY)
        _keep_classes(old.cls_score, new.cls_score, 1)
        _keep_classes(old.bbox_pred, new.bbox_pred, 1)
        model.roi_heads.box_predictor = new
    else:
        old, new = model.head.classification_head, fresh.head.classification_head
        nn.init.constant_(new.cls_logits.bias, _UNLIKELY)
        _keep_classes(old.cls_logits, new.cls_logits, old.num_anchors)
        new.conv, model.head.classification_head = old.conv, new
    return model


def _keep_classes(old: nn.Module, new: nn.Module, anchors: int) -> None:
    for trained, wider in zip(old.parameters(), new.parameters(), strict=True):
        rows = trained.detach().unflatten(0, (anchors, -1))
        wider.detach().unflatten(0, (anchors, -1))[:, : rows.shape[1]] = rows


def untrained_model(name: str, device: torch.device, **options: int) -> nn.Module:
    """Random weights, arranged so that activations keep their size and some scores are high."""
    torch.manual_seed(0)
    model = get_model(name, weights=None, weights_backbone=None, **options).to(device).eval()
    for path, module in model.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = None
            nn.init.constant_(module.weight, 0.2 if path.endswith("bn3") else 0.7)
            nn.init.normal_(module.bias, 0.3, 0.1)
        elif isinstance(module, nn.Conv2d | nn.Linear) and "head" in path and "reg" not in path:
            nn.init.kaiming_normal_(module.weight, a=10 if "bbox" in path else 0.4)
    photos = load_dataset()
    with torch.no_grad():
        batch = torch.stack([resize(photos.image(n), 256, 320) for n in range(len(photos))])
        model.backbone((batch.to(device) - 0.45) / 0.225)
    freeze_batch_norm(model, without_eps=False)
    return model.cpu().eval()


def art_estimator(detector: RobustDetector) -> PyTorchObjectDetector | None:
    """On a copy of the model, which it would change; None where it cannot run the model."""
    adapter = detector.detector.adapter
    if not isinstance(adapter, TorchvisionAdapter):
        return None
    model = copy.deepcopy(detector.model)
    for name, weight in model.named_parameters():
        # torchvision freezes these for trained weights, which spares ART work.
        weight.requires_grad_(not name.startswith(("backbone.body.conv1", "backbone.body.layer1")))
    model.transform.min_size = (adapter.transform.min_size,)
    model.transform.max_size = adapter.transform.max_size
    return PyTorchObjectDetector(
        model,
        clip_values=(0, 1),
        channels_first=True,
        attack_losses=adapter.loss_names,
        device_type="gpu" if detector.device.type == "cuda" else "cpu",
    )


def art_yolo(detector: RobustDetector, shape: tuple[int, ...]) -> PyTorchYolo:
    """Return ART's estimator for a copy of an Ultralytics model. It takes images of one shape."""
    model: Any = copy.deepcopy(detector.model)

    def loss(batch: dict, own: Any = model.loss) -> tuple[torch.Tensor, torch.Tensor]:
        terms = own(batch)[0]  # ART indexes the second result, which Ultralytics has made a dict
        return terms, terms

    model.loss = loss
    return PyTorchYolo(
        model,
        input_shape=shape,
        clip_values=(0, 1),
        attack_losses=("loss_total",),
        device_type="gpu" if detector.device.type == "cuda" else "cpu",
        is_ultralytics=True,
        model_name=detector.detector.name,
    )


def read_cases(data: str | None, detector: RobustDetector, limit: int | None) -> list[Case]:
    """Without crowds, which ART does not know."""
    dataset = load_dataset(data, limit=limit)
    return [
        (dataset.image(index).numpy(), {key: y[key][~y["iscrowd"]] for key in ("boxes", "labels")})
        for index, y in enumerate(dataset.targets(detector))
    ]


def timed(run: Callable[[], Result]) -> tuple[Result, float]:
    """Return a call's result and its seconds. The result must be in NumPy, so that a GPU has finished.

    With one thread and no GPU, these are the processor's seconds, which other programs affect least.
    """
    is_one_thread = torch.get_num_threads() == 1 and not torch.cuda.is_initialized()
    clock = time.process_time if is_one_thread else time.perf_counter
    start = clock()
    result = run()
    return result, clock() - start


def describe_machine(detector: RobustDetector) -> str:
    launch = launch_facts(detector.detector)
    art = launch.versions["adversarial-robustness-toolbox"]
    return f"{launch.hardware}, torch {launch.versions['torch']}, ART {art}"
