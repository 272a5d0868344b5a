"""Builds torchvision's detectors from their published weights or from a checkpoint file."""

import argparse
import re
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import WeightsEnum, get_model, get_model_weights, mobilenet_v3_large
from torchvision.models.detection import FCOS, RetinaNet, fcos, mask_rcnn, ssd, ssdlite
from torchvision.models.detection.ssd import SSD
from torchvision.ops import FrozenBatchNorm2d

from robust_det.core.files import download, sha256
from robust_det.detectors.adapter import first_conv
from robust_det.detectors.family import Resizing
from robust_det.detectors.trained import WeightsInfo, is_safetensors, read_safetensors

State = dict[str, Tensor]

# These published weights predate FrozenBatchNorm2d's eps, and torchvision runs them without one.
_WITHOUT_EPS = {
    (f"{family}_resnet50_fpn", "COCO_V1")
    for family in ("fasterrcnn", "maskrcnn", "keypointrcnn", "retinanet")
}
_WRAPPER_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net")
_SSDLITE_NORM = partial(nn.BatchNorm2d, eps=0.001, momentum=0.03)


def build(name: str, weights: str | Path | None) -> tuple[nn.Module, list[str | None] | None]:
    """Build the model, and return it with its class names if the weights include them."""
    if weights is None:
        return get_model(name, weights=None, weights_backbone=None), None
    releases = get_model_weights(name).__members__
    published = releases.get(str(weights))
    path = Path(weights).expanduser() if published is None else _fetch(published)
    state, info = read_checkpoint(path)
    digest = sha256(path)
    release = next((r for r in releases.values() if digest.startswith(_hash_prefix(r))), None)
    try:
        model = _shaped_like(state, name)
    except KeyError as error:
        raise _misfit(path, name, "it has no such detection head") from error
    without_eps = release is not None and (name, release.name) in _WITHOUT_EPS
    if without_eps or not any(key.endswith("num_batches_tracked") for key in state):
        freeze_batch_norm(model, without_eps)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise _misfit(path, name, str(error).splitlines()[1].strip()[:160]) from error
    if len(model.transform.image_mean) == 1:
        mean = model.transform.image_mean
        std = model.transform.image_std
        warnings.warn(
            f"{path} takes one channel, and does not say how it is normalised; assuming "
            f"image_mean={mean} and image_std={std}. If yours differ, pass the module itself.",
            stacklevel=2,
        )
    set_sizes(model, info.resize or {})
    names = info.classes if release is None else release.meta["categories"]
    return model, [None if each == "N/A" else each for each in names] if names else None


def is_bare(name: str, weights: str | Path | None) -> bool:
    """Check whether the weights are a user's state dict, which says nothing of its model's settings."""
    releases = get_model_weights(name).__members__
    if weights is None or str(weights) in releases:
        return False
    path = Path(weights).expanduser()
    if not path.is_file() or (is_safetensors(path) and read_safetensors(path)[1].resize):
        return False
    return not sha256(path).startswith(tuple(map(_hash_prefix, releases.values())))


def set_sizes(model: Any, resizing: Resizing) -> nn.Module:
    transform = model.transform
    if "min_size" in resizing:
        transform.min_size = (resizing["min_size"],)
    transform.max_size = resizing.get("max_size", transform.max_size)
    return model


def read_checkpoint(path: Path) -> tuple[State, WeightsInfo]:
    """Return the state dict inside the usual checkpoint wrappers, and the metadata stored with it."""
    state, info = read_safetensors(path) if is_safetensors(path) else _read_pickle(path)
    prefixes = re.compile(r"^((module|model|_orig_mod)\.)+")
    return {prefixes.sub("", str(key)): value for key, value in state.items()}, info


def _read_pickle(path: Path) -> tuple[State, WeightsInfo]:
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
        for key in ("classes", "class_names"):
            if not names and isinstance(stored.get(key), list | tuple):
                names = list(stored[key])
        wrappers = [key for key in _WRAPPER_KEYS if isinstance(stored.get(key), Mapping)]
        if not wrappers:
            break
        stored = stored[wrappers[0]]
    values = list(stored.values()) if isinstance(stored, Mapping) else []
    if not values or not all(map(torch.is_tensor, values)):
        raise ValueError(
            f"{path} holds no state dict; save one with torch.save(model.state_dict(), path)"
        )
    return stored, WeightsInfo(names)


def _fetch(release: WeightsEnum) -> Path:
    path = Path(torch.hub.get_dir(), "checkpoints", release.url.rsplit("/", 1)[1])
    fix = "Fetch the file another way and give it with --weights FILE (in Python, weights=FILE)."
    return download(release.url, path, hash_prefix=_hash_prefix(release), fix=fix)


def _hash_prefix(release: WeightsEnum) -> str:
    return release.url.rsplit("-", 1)[1].removesuffix(".pth")


def _shaped_like(state: State, name: str) -> Any:
    """Build the architecture, with the layers that fine-tuning replaces shaped as in the checkpoint."""
    model = get_model(name, weights=None, weights_backbone=None, **_head_sizes(state, name))
    if name.startswith("maskrcnn"):  # it keeps COCO's classes when only the box predictor is new
        masks = _under(state, "roi_heads.mask_predictor.")
        sizes = *masks["conv5_mask.weight"].shape[:2], len(masks["mask_fcn_logits.weight"])
        model.roi_heads.mask_predictor = mask_rcnn.MaskRCNNPredictor(*sizes)
    if name.startswith("ssdlite") and any(value.shape == (960,) for value in state.values()):
        # From ImageNet's weights, the last stage is not halved to 480 channels.
        layers = mobilenet_v3_large(norm_layer=_SSDLITE_NORM).features
        model.backbone = ssdlite.SSDLiteFeatureExtractorMobileNet(layers, 13, _SSDLITE_NORM)
    if "rcnn" not in name:
        shaped_head = _ssd_head if name.startswith("ssd") else _tower_head
        for key, head in list(model.head.named_children()):
            setattr(model.head, key, shaped_head(model, head, _under(state, f"head.{key}.")))
    stem = first_conv(model)
    key = next(key for key, module in model.named_modules() if module is stem)
    weight = state.get(f"{key}.weight")
    if stem is not None and weight is not None and weight.shape[1:2] == (1,):
        stem.in_channels = 1
        stem.weight = nn.Parameter(stem.weight.detach()[:, :1].clone())
        transform = model.transform
        transform.image_mean = [round(sum(transform.image_mean) / 3, 6)]
        transform.image_std = [round(sum(transform.image_std) / 3, 6)]
    return model


def _under(state: State, prefix: str) -> State:
    return {k.removeprefix(prefix): value for k, value in state.items() if k.startswith(prefix)}


def _head_sizes(state: State, name: str) -> dict[str, int]:
    def rows(pattern: str) -> int:
        found = [len(value) for key, value in state.items() if re.fullmatch(pattern, key)]
        if not found:
            raise KeyError(pattern)
        return found[-1]

    if "rcnn" not in name:
        last = r"(cls_logits|bbox_reg|module_list\.0(\.1)?)\.weight"
        anchors = max(rows(rf"head\.regression_head\.{last}") // 4, 1)
        return {"num_classes": rows(rf"head\.classification_head\.{last}") // anchors}
    sizes = {"num_classes": rows(r"roi_heads\.box_predictor\.cls_score\.weight")}
    if name.startswith("keypoint"):
        sizes["num_keypoints"] = rows(r"roi_heads\.keypoint_predictor\.kps_score_lowres\.bias")
    return sizes


def _tower_head(model: RetinaNet | FCOS, head: nn.Module, state: State) -> nn.Module:
    """Build a RetinaNet or FCOS head with the checkpoint's kind of norm layer, if it has one."""
    sizes = [model.backbone.out_channels, model.anchor_generator.num_anchors_per_location()[0]]
    sizes += [head.num_classes] if hasattr(head, "num_classes") else []
    tower = _under(state, "conv.")
    weights = [value for key, value in tower.items() if key.endswith("weight")]
    norm: object = None
    if any(key.endswith("running_mean") for key in tower):
        norm = nn.BatchNorm2d
    elif any(weight.ndim == 1 for weight in weights):
        norm = partial(nn.GroupNorm, 32)
    if isinstance(model, fcos.FCOS):
        depth = sum(weight.ndim == 4 for weight in weights)
        return type(head)(*sizes, num_convs=depth, norm_layer=norm or nn.Identity)
    return type(head)(*sizes, norm_layer=norm)


def _ssd_head(model: SSD, head: nn.Module, state: State) -> nn.Module:
    """Build SSD's plain head or SSDlite's separable one, whichever the checkpoint holds."""
    anchors = model.anchor_generator.num_anchors_per_location()
    plain = "module_list.0.weight" in state
    last = "weight" if plain else "1.weight"
    channels = [state[f"module_list.{level}.{last}"].shape[1] for level in range(len(anchors))]
    if head is model.head.regression_head:
        if plain:
            return ssd.SSDRegressionHead(channels, anchors)
        return ssdlite.SSDLiteRegressionHead(channels, anchors, _SSDLITE_NORM)
    if plain:
        return ssd.SSDClassificationHead(channels, anchors, head.num_columns)
    return ssdlite.SSDLiteClassificationHead(channels, anchors, head.num_columns, _SSDLITE_NORM)


def _misfit(path: Path, name: str, cause: str) -> ValueError:
    return ValueError(
        f"{path} does not fit {name} ({cause}). Name the architecture that it was trained with, "
        "or build the module yourself and give --model package.module:factory."
    )


def freeze_batch_norm(module: nn.Module, without_eps: bool) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.BatchNorm2d):
            frozen = FrozenBatchNorm2d(child.num_features, 0.0 if without_eps else child.eps)
            frozen.load_state_dict(child.state_dict())
            setattr(module, name, frozen)
        else:
            freeze_batch_norm(child, without_eps)
