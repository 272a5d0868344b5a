"""What a run records about its model, data and software, for people and to refuse a changed one."""

import hashlib
import os
import platform
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path

import torch

from robust_det.core.files import sha256
from robust_det.core.specs import describe
from robust_det.data.dataset import Dataset
from robust_det.data.truth import TruthDocument
from robust_det.detectors.detector import Detector
from robust_det.runs.folder import json_digest
from robust_det.runs.schema import DataSettings, Launch, ModelSettings, validated
from robust_det.version import __version__

_PACKAGES = (
    *("torch", "torchvision", "adversarial-robustness-toolbox"),
    *("numpy", "pillow", "transformers", "timm", "ultralytics", "pycocotools"),
    *("imagecorruptions-imaug", "scikit-image"),
)
_MODEL_OPTIONS = (
    *("score_thresh", "nms_thresh", "detections_per_img", "topk_candidates", "_post_nms_top_n"),
    *("min_size", "max_size", "fixed_size", "image_mean", "image_std", "_end2end"),
)


def data_settings(dataset: Dataset, truth: TruthDocument) -> DataSettings:
    # The objects apart from any model's numbering of them, which is what makes two runs comparable.
    ids = {category["label"]: category["id"] for category in truth["categories"]}
    objects = [
        (image["boxes"], image["crowd"], [ids[label] for label in image["labels"]])
        for image in truth["images"]
    ]
    return DataSettings(
        images=len(dataset),
        data_objects_sha256=json_digest(objects),
        data_names_and_classes_sha256=json_digest(truth),
        data_pixels_sha256=hashlib.sha256("".join(dataset.digests()).encode()).hexdigest(),
    )


def model_settings(detector: Detector, objective: object) -> ModelSettings:
    """`objective` is the run's, as the user gave it."""
    model, weights = detector.adapter.model, hashlib.sha256()
    for _, tensor in sorted(model.state_dict().items()):
        if isinstance(tensor, torch.Tensor):
            weights.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    options = {
        f"{path}.{name}".lstrip("."): repr(vars(module)[name])
        for path, module in model.named_modules()
        for name in _MODEL_OPTIONS
        if name in vars(module)
    }
    if objective is None and detector.objective != "training":
        objective = detector.about.get("objective", detector.objective)
    about = detector.about
    settings = {
        "model": detector.name,
        "weights_sha256": weights.hexdigest(),
        "model_options": options,
        "defenses": about.get("defenses", list(map(describe, detector.defenses))),
        "objective": objective and describe(objective),
        **{name: about.get(name) for name in ("min_size", "max_size", "preprocessing")},
        **{name: getattr(detector, name) for name in ("seed", "precision", "tuned", "draws")},
        "attack_losses": detector.attack_losses,
    }
    return validated(settings, ModelSettings, "the detector")


def launch_facts(detector: Detector, command: str | None = None, workers: int = 1) -> Launch:
    versions = {"robust_det": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        if installed := next(iter(metadata.distributions(name=package)), None):
            versions[package] = installed.version
    device, weights = detector.device, detector.about.get("weights")
    on_gpu, weights_file = device.type == "cuda", Path(str(weights))
    return Launch(
        started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        command=command,
        device=str(device),
        hardware=torch.cuda.get_device_name(device) if on_gpu else f"{os.cpu_count()} CPU cores",
        batch_size=detector.batching.limit,
        workers=workers,
        weights=str(weights) if weights else None,
        weights_file_sha256=sha256(weights_file) if weights and weights_file.is_file() else None,
        versions=versions,
    )
