"""Builds torchvision's detectors from their published weights or from a checkpoint file."""

import argparse
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import get_model, get_model_weights
from torchvision.ops import FrozenBatchNorm2d

from robust_det.core.download import download
from robust_det.core.files import sha256

# These published weights predate the eps of FrozenBatchNorm2d, and torchvision runs them without one.
_WITHOUT_EPS = {
    (f"{family}_resnet50_fpn", "COCO_V1")
    for family in ("fasterrcnn", "maskrcnn", "keypointrcnn", "retinanet")
}
_WRAPPER_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net")


def build(name: str, weights: str | Path | None) -> tuple[nn.Module, list[str | None] | None]:
    """The model, and its class names where the weights tell them."""
    if weights is None:
        return get_model(name, weights=None, weights_backbone=None), None
    releases = get_model_weights(name).__members__
    path = (
        _fetch(releases[str(weights)]) if str(weights) in releases else Path(weights).expanduser()
    )
    state, names = read_checkpoint(path)
    digest = sha256(path)
    release = next((r for r in releases.values() if digest.startswith(_hash_prefix(r))), None)
    model = get_model(name, weights=None, weights_backbone=None, **_head_sizes(state, name, path))
    without_eps = release is not None and (name, release.name) in _WITHOUT_EPS
    if without_eps or not any(key.endswith("num_batches_tracked") for key in state):
        freeze_batch_norm(model, without_eps)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise _misfit(path, name, str(error).splitlines()[1].strip()[:160]) from error
    if release is not None:
        names = release.meta["categories"]
    return model, [None if each == "N/A" else each for each in names] if names else None


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], list[str] | None]:
    """The state dict inside the usual wrappings, and any class names stored beside it."""
    if not path.is_file():
        raise FileNotFoundError(
            f"there is no weights file {path}; check the path given as --weights"
        )
    try:
        # torchvision's training script stores its command line beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler raises many kinds
        raise ValueError(
            f"{path} is damaged, or holds Python objects that are not safe to load. "
            "Save the weights alone: torch.save(model.state_dict(), path)."
        ) from error
    names = None
    while isinstance(stored, Mapping):
        names = names or next(
            (stored[key] for key in ("classes", "class_names") if key in stored), None
        )
        inner = next(
            (stored[key] for key in _WRAPPER_KEYS if isinstance(stored.get(key), Mapping)), None
        )
        if inner is None:
            break
        stored = inner
    if (
        not isinstance(stored, Mapping)
        or not stored
        or not all(map(torch.is_tensor, stored.values()))
    ):
        raise ValueError(
            f"{path} holds no state dict; save one with torch.save(model.state_dict(), path)"
        )
    state = {
        re.sub(r"^((module|model|_orig_mod)\.)+", "", str(key)): value
        for key, value in stored.items()
    }
    return state, list(names) if isinstance(names, list | tuple) else None


def _fetch(release: Any) -> Path:
    path = Path(torch.hub.get_dir(), "checkpoints", release.url.rsplit("/", 1)[1])
    mend = "Fetch the file another way and give it with --weights FILE (in Python, weights=FILE)."
    return download(release.url, path, hash_prefix=_hash_prefix(release), mend=mend)


def _hash_prefix(release: Any) -> str:
    return release.url.rsplit("-", 1)[1].removesuffix(".pth")


def _head_sizes(state: dict[str, Tensor], name: str, path: Path) -> dict[str, int]:
    def rows(pattern: str) -> int:
        found = [len(value) for key, value in state.items() if re.fullmatch(pattern, key)]
        if not found:
            raise _misfit(path, name, "it has no such detection head")
        return found[-1]

    if "rcnn" not in name:
        last = r"(cls_logits|bbox_reg|module_list\.0(\.1)?)\.weight"
        anchors = max(rows(rf"head\.regression_head\.{last}") // 4, 1)
        return {"num_classes": rows(rf"head\.classification_head\.{last}") // anchors}
    sizes = {"num_classes": rows(r"roi_heads\.box_predictor\.cls_score\.weight")}
    if name.startswith("keypoint"):
        sizes["num_keypoints"] = rows(r"roi_heads\.keypoint_predictor\.kps_score_lowres\.bias")
    return sizes


def _misfit(path: Path, name: str, cause: str) -> ValueError:
    return ValueError(
        f"{path} does not fit {name} ({cause}). Name the architecture that it was trained with, "
        "or build the module yourself and give --model package.module:factory."
    )


def freeze_batch_norm(module: nn.Module, without_eps: bool) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.BatchNorm2d):
            setattr(
                module,
                name,
                FrozenBatchNorm2d(child.num_features, 0.0 if without_eps else child.eps),
            )
        else:
            freeze_batch_norm(child, without_eps)
