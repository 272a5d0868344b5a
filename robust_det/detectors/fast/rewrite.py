"""Swaps the layers of a frozen twin for faster ones. Whatever it does not recognise stays as it is."""

from typing import Any

import torch
from torch import nn
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.models.detection.retinanet import (
    RetinaNet,
    RetinaNetClassificationHead,
    RetinaNetHead,
    RetinaNetRegressionHead,
)
from torchvision.models.detection.rpn import RPNHead
from torchvision.models.resnet import Bottleneck
from torchvision.ops import FeaturePyramidNetwork, FrozenBatchNorm2d, MultiScaleRoIAlign

from robust_det.detectors.fast.box_tower import LazyBoxHead
from robust_det.detectors.fast.conv import FrozenConv
from robust_det.detectors.fast.focal import StripwiseFocalHead
from robust_det.detectors.fast.pyramid import InPlacePyramid, SparseProposalHead
from robust_det.detectors.fast.regions import FrozenLinear, GatheringRoIAlign
from robust_det.detectors.fast.resnet import FrozenStage, FrozenStem

# Only these libraries' modules are known to do nothing with a convolution but call it.
_KNOWN_LIBRARIES = ("torch", "torchvision")
_TIMM_EXTRAS = ("se", "drop_block", "aa", "drop_path")


def tune(twin: nn.Module, device: torch.device) -> nn.Module:
    _rewrite(twin, path="")
    if _has_local_box_tower(twin):
        twin.head.__class__ = LazyBoxHead
    return twin.to(memory_format=torch.channels_last) if device.type == "cuda" else twin  # type: ignore


def _rewrite(parent: nn.Module, path: str) -> None:
    sparse = "head" in path or "layer_blocks" in path
    if _runs_in_order(parent):
        _fuse_chain(parent, sparse)
    known = type(parent).__module__.split(".")[0] in _KNOWN_LIBRARIES and not isinstance(
        parent, nn.ModuleList
    )
    for name, child in list(parent._modules.items()):
        if child is None:
            continue
        if _is_bottleneck(child):
            setattr(parent, name, FrozenStage([child]))
        elif _runs_in_order(parent) and _is_stage(child):
            setattr(parent, name, FrozenStage(child._modules.values()))
        elif known and _is_conv(child):
            setattr(parent, name, FrozenConv(child, sparse=sparse))
        elif type(parent) is TwoMLPHead and _is(child, nn.Linear):
            setattr(parent, name, FrozenLinear(child))  # type: ignore[arg-type]
        elif _is(child, MultiScaleRoIAlign) and child.sampling_ratio > 0:  # type: ignore[operator]
            setattr(parent, name, GatheringRoIAlign(child))
        else:
            _rewrite(child, f"{path}.{name}")
            if (faster := _with_own_forward(child)) is not child:
                setattr(parent, name, faster)


def _with_own_forward(module: Any) -> nn.Module:
    """For a module whose layers have been rewritten already."""
    if _is(module, RetinaNetClassificationHead):
        module.__class__ = StripwiseFocalHead
    elif _is(module, FeaturePyramidNetwork):
        if all(conv is not None and not conv.relu for conv in map(_only_conv, module.inner_blocks)):
            module.__class__ = InPlacePyramid
    elif _is(module, RPNHead):
        hidden, *outputs = map(_only_conv, (module.conv, module.cls_logits, module.bbox_pred))
        plain = [
            conv
            for conv in outputs
            if conv and conv.pointwise and not conv.strided and not conv.relu
        ]
        if hidden and hidden.same_3x3 and hidden.relu and len(plain) == 2:
            return SparseProposalHead(hidden, *plain)
    return module


def _has_local_box_tower(model: Any) -> bool:
    if not (_is(model, RetinaNet) and _is(model.head, RetinaNetHead)):
        return False
    tower = model.head.regression_head
    if not (
        _is(tower, RetinaNetRegressionHead)
        and _is(tower.conv, nn.Sequential)
        and _is(tower.bbox_reg, FrozenConv)
    ):
        return False
    return all(conv and conv.same_3x3 for conv in map(_only_conv, [*tower.conv, tower.bbox_reg]))


def _only_conv(module: nn.Module) -> FrozenConv | None:
    """The convolution in a module that does nothing else."""
    layers = [
        layer
        for layer in module.modules()
        if not (_runs_in_order(layer) or type(layer) is nn.Identity)
    ]
    alone = len(layers) == 1 and all(map(_unhooked, module.modules()))
    return layers[0] if alone and isinstance(layers[0], FrozenConv) else None


def _fuse_chain(chain: Any, sparse: bool) -> None:
    """Merge each run of convolution, batch norm, ReLU and pooling, leaving identities so that names hold."""
    names = list(chain._modules)
    layers: list[Any] = [*chain._modules.values(), None, None, None]
    tapped = getattr(chain, "return_layers", ())
    for i, name in enumerate(names):
        if not _is_conv(layers[i]):
            continue
        end = i + 1
        norm = layers[end] if _is_norm(layers[end]) and names[end - 1] not in tapped else None
        end += norm is not None
        relu = _is(layers[end], nn.ReLU) and names[end - 1] not in tapped
        end += relu
        stem = (
            relu
            and layers[i].stride != (1, 1)
            and _is_pool(layers[end])
            and names[end - 1] not in tapped
        )
        fused = (
            FrozenStem(layers[i], norm, layers[end])
            if stem
            else FrozenConv(layers[i], norm, relu, sparse)
        )
        setattr(chain, name, fused)
        for merged in names[i + 1 : end + stem]:
            setattr(chain, merged, nn.Identity())


def _runs_in_order(module: nn.Module) -> bool:
    return type(module).forward in (nn.Sequential.forward, IntermediateLayerGetter.forward) or (
        _origin(module) == "timm.models._features.FeatureListNet"
    )


def _origin(module: Any) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _unhooked(module: Any) -> bool:
    return not (module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def _is(module: Any, kind: type) -> bool:
    return type(module) is kind and _unhooked(module)


def _is_conv(module: Any) -> bool:
    return (
        _is(module, nn.Conv2d)
        and module.padding_mode == "zeros"
        and not isinstance(module.padding, str)
    )


def _is_pool(module: Any) -> bool:
    return _is(module, nn.MaxPool2d) and not module.return_indices


def _is_norm(module: Any) -> bool:
    origin = _origin(module)
    frozen = (
        origin.startswith("transformers.")
        and origin.endswith("FrozenBatchNorm2d")
        and _unhooked(module)
    )
    if _is(module, nn.BatchNorm2d):
        return module.affine and module.track_running_stats
    return frozen or _is(module, FrozenBatchNorm2d)


def _is_stage(module: Any) -> bool:
    return _is(module, nn.Sequential) and len(module) > 0 and all(map(_is_bottleneck, module))


def _is_bottleneck(block: Any) -> bool:
    if type(block) is Bottleneck:
        activations = [block.relu]
    elif _origin(block) == "timm.models.resnet.Bottleneck":
        if any(
            type(getattr(block, extra, None)) not in (type(None), nn.Identity)
            for extra in _TIMM_EXTRAS
        ):
            return False
        activations = [block.act1, block.act2, block.act3]
    else:
        return False
    pointwise = [(block.conv1, block.bn1), (block.conv3, block.bn3)]
    if block.downsample is not None:
        if not _is(block.downsample, nn.Sequential) or len(block.downsample) != 2:
            return False
        pointwise.append(tuple(block.downsample))
    return (
        _unhooked(block)
        and all(_is(activation, nn.ReLU) for activation in activations)
        and all(
            _is_conv(conv) and _is_norm(norm)
            for conv, norm in [*pointwise, (block.conv2, block.bn2)]
        )
        and all(
            conv.kernel_size == (1, 1) and conv.padding == (0, 0) and conv.groups == 1
            for conv, _ in pointwise
        )
    )
