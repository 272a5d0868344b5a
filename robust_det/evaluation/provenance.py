"""What a run records about its model, data and software, to repeat it and to refuse a changed one."""

import hashlib
import json
import os
import platform
import re
from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from robust_det.core.files import sha256
from robust_det.core.specs import describe
from robust_det.data.dataset import Dataset
from robust_det.data.images import portable
from robust_det.data.in_memory import PairDataset
from robust_det.data.labels import ClassMatch, match_classes
from robust_det.estimator import RobustDetector
from robust_det.evaluation.matching import Truth
from robust_det.version import __version__

_PACKAGES = (
    *("torch", "torchvision", "adversarial-robustness-toolbox", "pycocotools"),
    *("numpy", "pillow", "transformers", "timm", "ultralytics"),
)
_MODEL_OPTIONS = (
    *("score_thresh", "nms_thresh", "detections_per_img", "topk_candidates", "_post_nms_top_n"),
    *("min_size", "max_size", "fixed_size", "image_mean", "image_std", "_end2end"),
)


def match_model(
    dataset: Dataset, detector: RobustDetector, label_map: Mapping[str, Any] | None
) -> ClassMatch:
    labels = detector._adapter.labels
    if isinstance(dataset, PairDataset) and not dataset.named:
        numbers = [int(name) for name in dataset.classes]
        if strangers := [number for number in numbers if number not in labels]:
            raise ValueError(
                f"the data has label {strangers[0]}, which the model lacks; pass data_classes=[...]"
            )
        names = detector.classes or [f"class {label}" for label in range(labels.stop)]
        note = "The data names no classes, so its labels are taken to be the model's own (see data_classes)."
        return ClassMatch([*numbers], names, [note])
    return match_classes(dataset, detector.classes, labels, label_map)


def truths_of(dataset: Dataset, classes: ClassMatch) -> list[Truth]:
    table = np.array([-1 if label is None else label for label in classes.labels], np.int64)
    truths = []
    for sample in dataset.samples:
        labels = table[sample.categories]
        truths.append(
            Truth(
                *(each[labels >= 0] for each in (sample.boxes, labels, sample.crowd, sample.areas))
            )
        )
    return truths


def truth_document(dataset: Dataset, classes: ClassMatch, truths: list[Truth]) -> dict[str, Any]:
    categories: dict[int, Any] = {}
    for key, index in dataset.category_ids.items():
        if (label := classes.labels[index]) is not None:
            categories.setdefault(
                label, {"label": label, "id": key, "name": classes.names[label] or str(label)}
            )
    if not dataset.labelled:
        categories = {
            n: {"label": n, "id": n, "name": name or str(n)} for n, name in enumerate(classes.names)
        }
    images = [
        {
            "id": s.id,
            "name": s.name,
            "png": png,
            "width": s.width,
            "height": s.height,
            **truth.to_json(),
        }
        for s, png, truth in zip(
            dataset.samples, png_names(s.name for s in dataset.samples), truths, strict=True
        )
    ]
    return {
        "model_classes": classes.names,
        "categories": list(categories.values()),
        "images": images,
    }


def png_names(names: Iterable[str]) -> list[str]:
    """Plain file names, so none can leave its folder, and all different, whatever a disk makes of letter case."""
    taken: set[str] = set()
    result = []
    for index, name in enumerate(names):
        stem = re.sub(r'[\x00-\x1f<>:"|?*]', "_", portable(name).stem).lstrip(".")
        stem = stem.encode(errors="replace")[:180].decode(errors="ignore") or "image"
        while stem.casefold() in taken:
            stem += f"-{index}"
        taken.add(stem.casefold())
        result.append(f"{stem}.png")
    return result


def data_settings(dataset: Dataset, truth: dict[str, Any]) -> dict[str, Any]:
    if isinstance(dataset, PairDataset):
        digests = dataset.digests
    else:
        digests = [sha256(sample.path) for sample in dataset.samples if sample.path]
    # The objects apart from any model's numbering of them, which is what makes two runs comparable.
    ids = {category["label"]: category["id"] for category in truth["categories"]}
    objects = [
        (each["boxes"], each["crowd"], [ids[label] for label in each["labels"]])
        for each in truth["images"]
    ]
    return {
        "images": len(dataset),
        "data_objects_sha256": hashlib.sha256(json.dumps(objects).encode()).hexdigest(),
        "data_names_and_classes_sha256": hashlib.sha256(json.dumps(truth).encode()).hexdigest(),
        "data_pixels_sha256": hashlib.sha256("".join(digests).encode()).hexdigest(),
    }


def model_settings(detector: RobustDetector) -> dict[str, Any]:
    digest = hashlib.sha256()
    for _, tensor in sorted(detector.model.state_dict().items()):
        if isinstance(tensor, torch.Tensor):
            digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    options = {
        f"{path}.{name}".lstrip("."): repr(vars(module)[name])
        for path, module in detector.model.named_modules()
        for name in _MODEL_OPTIONS
        if name in vars(module)
    }
    return {
        **{name: detector._origin[name] for name in ("model", "min_size", "max_size")},
        "weights_sha256": digest.hexdigest(),
        "model_options": options,
        "preprocessing": detector.preprocessing and describe(detector.preprocessing),
        "defenses": [
            describe(getattr(each, "function", each))
            for each in detector.preprocessing_defences or ()
        ],
    }


def launch_facts(detector: RobustDetector, command: str | None, workers: int) -> dict[str, Any]:
    """What may differ between the launches of one run."""
    versions = {"robust_det": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with_version = next(iter(metadata.distributions(name=package)), None)
        if with_version:
            versions[package] = with_version.version
    on_gpu, weights = detector.device.type == "cuda", detector._origin["weights"]
    return {
        "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "command": command,
        "device": str(detector.device),
        "hardware": torch.cuda.get_device_name(detector.device)
        if on_gpu
        else f"{os.cpu_count()} CPU cores",
        "batch_size": detector._batching.size,
        "workers": workers,
        "weights": weights,
        "weights_file_sha256": sha256(Path(weights))
        if weights and Path(weights).is_file()
        else None,
        "versions": versions,
    }
