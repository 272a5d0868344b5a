"""Records a run's model, data and software, for readers and to refuse a mismatched resume."""

import hashlib
import os
import platform
from collections import defaultdict
from collections.abc import Container, Mapping
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import msgspec
import torch

from robust_det.core.files import sha256
from robust_det.core.fingerprint import Fingerprint
from robust_det.core.privacy import public_spec
from robust_det.core.specs import describe
from robust_det.data.dataset import Dataset
from robust_det.detectors.detector import Detector
from robust_det.runs.folder import json_digest
from robust_det.runs.identity import prefixes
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
    return {
        "adapter": detector.adapter,
        "defenses": tuple(detector.setup.defenses),
        "preprocessing": detector.setup.preprocessing,
    } | ({"overrides": detector.setup.overrides} if detector.setup.overrides else {})


def identify(parts: Mapping[str, object]) -> Identity:
    """Hash the code and the values at each attribute path of each part."""
    identity = Identity(releases=dict.fromkeys(parts, __version__))
    for name, part in parts.items():
        found = Fingerprint({name: part})
        identity.code |= _hashes(found.code, found.modules, "code")
        if found.raw_code:
            identity.raw_code |= _hashes(found.code | found.raw_code, found.modules, "code")
        identity.values |= _hashes(found.values, found.modules, "attributes")
        identity.values |= _hashes(found.arrays, found.modules, "weights")
        identity.built_in |= found.built_in
    return identity


def _hashes(contents: Mapping[str, object], modules: Container[str], kind: str) -> dict[str, str]:
    """Hash each path. A torch module has one hash per kind, so that a counter hides no weight."""
    groups = defaultdict(list)
    for path, value in contents.items():
        module = next((each for each in prefixes(path) if each in modules), None)
        groups[f"{module}.{kind}" if module else path].append((path, value))
    return {
        path: hashlib.sha256(repr(group).encode()).hexdigest()[:12]
        for path, group in groups.items()
    }


def data_settings(dataset: Dataset, truth: Truth) -> DataSettings:
    # Objects are hashed by the data's class ids, not the model's, so that runs can be compared.
    ids = {category.label: category.id for category in truth.categories}
    objects = [
        (image.boxes, image.crowd, [ids[label] for label in image.labels]) for image in truth.images
    ]
    return DataSettings(
        images=len(dataset),
        data_objects_sha256=json_digest(objects),
        data_names_and_classes_sha256=json_digest(msgspec.to_builtins(truth)),
        data_pixels_sha256=hashlib.sha256("".join(dataset.digests()).encode()).hexdigest(),
    )


def model_settings(detector: Detector, objective: object) -> ModelSettings:
    """Collect what a run folder stores about the model: its name, weight hash, sizes and defenses."""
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
    device, weights = detector.device, detector.setup.about.get("weights")
    on_gpu, weights_file = device.type == "cuda", Path(str(weights))
    cores = f"{os.cpu_count()} CPU cores ({torch.backends.cpu.get_cpu_capability()})"
    return Launch(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        command=command and public_spec(command),
        device=str(device),
        hardware=torch.cuda.get_device_name(device) if on_gpu else cores,
        batch_size=detector.batching.limit,
        workers=workers,
        weights=str(weights) if weights else None,
        weights_file_sha256=sha256(weights_file) if weights and weights_file.is_file() else None,
        versions=versions,
    )
