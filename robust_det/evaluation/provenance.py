"""Records a run's model, data and software, for readers and to refuse a mismatched resume."""

import hashlib
import os
import platform
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from types import CodeType, FunctionType

import msgspec
import torch

from robust_det.core.files import sha256
from robust_det.core.fingerprint import Contents, source_of, summary_of
from robust_det.core.privacy import salted_digest
from robust_det.core.registry import versioned_name
from robust_det.core.shapes import IouType
from robust_det.core.specs import describe, public_command
from robust_det.data.dataset import Dataset
from robust_det.detectors.detector import Detector
from robust_det.runs.folder import json_digest, truth_digest
from robust_det.runs.identity import REVISION
from robust_det.runs.schema import DataSettings, Identity, Launch, ModelSettings, validated
from robust_det.runs.truth import Truth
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


def deployment(detector: Detector) -> dict[str, object]:
    """Return everything that determines a detector's detections."""
    setup = detector.setup
    return {
        "the adapter": detector.adapter,
        "the defenses": tuple(setup.defenses),
        "the preprocessing": setup.preprocessing,
        "the estimator's subclass": setup.overrides and setup.overrides.code,
    }


def identify(parts: Mapping[str, Mapping[str, object]]) -> Identity:
    """Hash the user's code and values in each part, and name the revisions of our own code."""
    return {part: _hashes(things) for part, things in parts.items()}


def _hashes(things: Mapping[str, object]) -> dict[str, str]:
    hashes = {}
    items_by_name = defaultdict(list)
    for name, item in Contents(things).items:
        definition = item if isinstance(item, type | FunctionType) else type(item)
        is_ours = str(definition.__module__).startswith("robust_det.")
        if is_ours and (versioned := versioned_name(item)):
            registered_name, revision = versioned.split()
            hashes[REVISION + registered_name] = revision
        if name is not None:
            items_by_name[name].append(None if is_ours else item)  # so that ours may be renamed
    for name, items in items_by_name.items():
        summaries = [
            source_of(item) if isinstance(item, CodeType) else summary_of(item) for item in items
        ]
        hashes[name] = hashlib.sha256(ascii(summaries).encode()).hexdigest()[:12]
        if any(isinstance(item, str | bytes) for item in items):  # a text may be a secret
            hashes[name] = salted_digest(hashes[name], name)
    return hashes


def data_settings(
    dataset: Dataset, truth: Truth, iou_types: Sequence[IouType] = ()
) -> DataSettings:
    # Objects are hashed by the data's class ids, not the model's, so that runs can be compared.
    ids = {category.label: category.id for category in truth.categories}
    objects = [
        (image.boxes, image.crowd, [ids[label] for label in image.labels]) for image in truth.images
    ]
    return DataSettings(
        images=len(dataset),
        data_objects_sha256=json_digest(objects),
        data_names_and_classes_sha256=truth_digest(msgspec.to_builtins(truth), iou_types),
        data_pixels_sha256=hashlib.sha256("".join(dataset.digests()).encode()).hexdigest(),
    )


def model_settings(detector: Detector, objective: object) -> ModelSettings:
    """Collect what a run folder stores about the model: its name, weight hash, sizes and defenses."""
    model = detector.adapter.model
    weights = hashlib.sha256()
    for _, tensor in sorted(model.state_dict().items()):
        if isinstance(tensor, torch.Tensor):
            weights.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
    options = {
        f"{path}.{name}".lstrip("."): repr(vars(module)[name])
        for path, module in model.named_modules()
        for name in _MODEL_OPTIONS
        if name in vars(module)
    }
    if tiling := detector.setup.tiling:
        options["tile"] = f"{tiling.width}x{tiling.height}, overlap {tiling.overlap:g}"
    if objective is None and detector.objective != "training":
        objective = detector.setup.about.get("objective", detector.objective)
    about = detector.setup.about
    settings = {
        "model": detector.name,
        "weights_sha256": weights.hexdigest(),
        "model_options": options,
        "defenses": about.get("defenses", list(map(describe, detector.setup.defenses))),
        "objective": objective and describe(objective),
        **{name: about.get(name) for name in ("min_size", "max_size", "preprocessing")},
        **{name: getattr(detector.setup, name) for name in ("precision", "tuned", "draws")},
        "seed": detector.seed,
        "attack_losses": detector.attack_losses,
    }
    return validated(settings, ModelSettings, "the detector")


def launch_facts(detector: Detector, command: str | None = None, workers: int = 1) -> Launch:
    versions = {"robust_det": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        if installed := next(iter(metadata.distributions(name=package)), None):
            versions[package] = installed.version
    device = detector.device
    weights = detector.setup.about.get("weights")
    weights_file = Path(str(weights))
    cores = f"{os.cpu_count()} CPU cores ({torch.backends.cpu.get_cpu_capability()})"
    return Launch(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        command=command and public_command(command),
        device=str(device),
        hardware=torch.cuda.get_device_name(device) if device.type == "cuda" else cores,
        batch_size=detector.batching.limit,
        workers=workers,
        weights=str(weights) if weights else None,
        weights_file_sha256=sha256(weights_file) if weights and weights_file.is_file() else None,
        versions=versions,
    )
