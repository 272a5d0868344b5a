"""Sets up robust_det's estimator and ART's on the same model and data, for the benchmarks."""

import argparse
import copy
from typing import Any

import numpy as np
import torch
from art.estimators.object_detection import PyTorchObjectDetector
from torchvision.models import get_model

from robust_det import RobustDetector
from robust_det.data import load_dataset
from robust_det.detectors.torchvision_base import TorchvisionAdapter
from robust_det.detectors.weights import freeze_batch_norm
from robust_det.evaluation import provenance


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="fasterrcnn_resnet50_fpn")
    parser.add_argument("--weights", default="DEFAULT")
    parser.add_argument(
        "--widen", action="store_true", help="give a checkpoint's class layer COCO's 91 outputs"
    )
    parser.add_argument("--data", help="default: the bundled sample")
    parser.add_argument("--min-size", type=int)
    parser.add_argument("--max-size", type=int)
    parser.add_argument("--device", default="auto")


def our_estimator(args: argparse.Namespace, **options: Any) -> RobustDetector:
    options |= {"min_size": args.min_size, "max_size": args.max_size, "device": args.device}
    detector = RobustDetector(args.model, weights=args.weights, **options)
    return (
        RobustDetector(_widened(detector.model, args.model), **options) if args.widen else detector
    )


def _widened(model: Any, name: str) -> Any:
    """The trained trunk under fresh class layers. Random weights throughout would give no realistic proposals."""
    freeze_batch_norm(model, without_eps=False)  # as with the COCO weights
    torch.manual_seed(0)
    fresh = get_model(name, weights=None, weights_backbone=None, num_classes=91)
    if hasattr(model, "roi_heads"):
        model.roi_heads.box_predictor = fresh.roi_heads.box_predictor
    else:
        fresh.head.classification_head.conv = model.head.classification_head.conv
        model.head.classification_head = fresh.head.classification_head
    return model


def art_estimator(detector: RobustDetector) -> Any:
    """ART's estimator on a copy of the model, which it would change; None where it cannot run the model."""
    adapter = detector._adapter
    if not isinstance(adapter, TorchvisionAdapter):
        return None
    model = copy.deepcopy(detector.model)
    for name, weight in model.named_parameters():
        # torchvision freezes these for trained weights, which spares ART work.
        weight.requires_grad_(not name.startswith(("backbone.body.conv1", "backbone.body.layer1")))
    model.transform.min_size, model.transform.max_size = (
        (adapter.transform.min_size,),
        adapter.transform.max_size,
    )
    return PyTorchObjectDetector(
        model,
        clip_values=(0, 1),
        channels_first=True,
        attack_losses=adapter.loss_names,
        device_type="gpu" if detector.device.type == "cuda" else "cpu",
    )


def read_cases(
    args: argparse.Namespace, detector: RobustDetector, limit: int | None
) -> list[tuple[np.ndarray, Any]]:
    dataset = load_dataset(args.data, limit=limit)
    cases = []
    for index, truth in enumerate(
        provenance.truths_of(dataset, provenance.match_model(dataset, detector, None))
    ):
        target = {
            name: value[~truth.crowd]
            for name, value in truth.as_target().items()
            if name != "iscrowd"
        }
        cases.append(
            (dataset.image(index).numpy(), target | {"boxes": target["boxes"].astype(np.float32)})
        )
    return cases


def describe_machine(detector: RobustDetector) -> str:
    facts = provenance.launch_facts(detector, None, 1)
    versions = facts["versions"]
    return f"{facts['hardware']}, torch {versions['torch']}, ART {versions['adversarial-robustness-toolbox']}"
