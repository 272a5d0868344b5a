"""Recognises stock layers. One that is hooked, subclassed or unknown matches nothing."""

from typing import Any, TypeGuard, TypeVar

from torch import nn
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import Conv2dNormActivation, FeaturePyramidNetwork, FrozenBatchNorm2d
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool, LastLevelP6P7

M = TypeVar("M", bound=nn.Module)
ConvNorm = tuple[nn.Conv2d, nn.Module]

_IN_ORDER = (
    "timm.models._features.FeatureListNet",
    "transformers.models.resnet.modeling_resnet.ResNetConvLayer",
    "transformers.models.resnet.modeling_resnet.ResNetShortCut",
)
_ANY_LAYOUT = (
    "torch.nn.modules.",
    "torchvision.",
    "timm.models._features.",
    "transformers.models.resnet.",
    "ultralytics.nn.",
    f"{__package__}.",
)
_YOLO_CONVS = ("ultralytics.nn.modules.conv.Conv", "ultralytics.nn.modules.conv.DWConv")
_EXTRA_LEVELS = (LastLevelMaxPool, LastLevelP6P7)
_TIMM_BLOCKS = ("timm.models.resnet.BasicBlock", "timm.models.resnet.Bottleneck")
_TIMM_EXTRAS = ("se", "drop_block", "aa", "drop_path")


def is_stock(module: nn.Module | None, kind: type[M]) -> TypeGuard[M]:
    return type(module) is kind and _unhooked(module)


def is_conv(module: nn.Module | None) -> TypeGuard[nn.Conv2d]:
    return (
        is_stock(module, nn.Conv2d)
        and module.padding_mode == "zeros"
        and not isinstance(module.padding, str)
    )


def is_norm(module: nn.Module | None) -> bool:
    if is_stock(module, nn.BatchNorm2d):
        return module.affine and module.track_running_stats
    name = _name(module)
    if module is not None and name.startswith("transformers."):
        return name.endswith("FrozenBatchNorm2d") and _unhooked(module)
    return is_stock(module, FrozenBatchNorm2d)


def is_plain_pyramid(module: nn.Module) -> bool:
    """Check for a stock pyramid whose lateral layers each give a new map that backward does not need."""
    if not (is_stock(module, BackboneWithFPN) and is_stock(module.fpn, FeaturePyramidNetwork)):
        return False
    fpn = module.fpn
    return any(is_stock(fpn.extra_blocks, kind) for kind in _EXTRA_LEVELS) and all(
        is_stock(lateral, Conv2dNormActivation) and (is_conv(lateral[-1]) or is_norm(lateral[-1]))
        for lateral in fpn.inner_blocks
    )


def runs_in_order(module: nn.Module) -> bool:
    in_order = type(module).forward in (nn.Sequential.forward, IntermediateLayerGetter.forward)
    return (in_order or _name(module) in _IN_ORDER) and "forward" not in vars(module)


def only_calls_children(module: nn.Module) -> bool:
    """Check for a torchvision module. Other libraries may read a layer's weights, and anyone may hold a list."""
    return _name(module).startswith("torchvision.")


def is_yolo_conv(module: Any) -> bool:
    """Check for Ultralytics' block of a convolution, a batch norm unless it is fused, and an activation."""
    if _name(module) not in _YOLO_CONVS or module._forward_hooks or module._forward_pre_hooks:
        return False
    norm = getattr(module, "bn", None)
    is_fused = norm is None and vars(module).get("forward") == module.forward_fuse
    return is_conv(module.conv) and (is_fused or (is_norm(norm) and _unhooked(module)))


def is_yolo_head(module: nn.Module) -> bool:
    return _name(module).startswith("ultralytics.nn.modules.head.")


def takes_any_layout(module: nn.Module) -> bool:
    return (_name(module).startswith(_ANY_LAYOUT) or is_norm(module)) and _unhooked(module)


def residual_block(block: Any) -> tuple[list[ConvNorm], ConvNorm | None] | None:
    """Return the main path and the shortcut of a torchvision or timm ResNet block, or None."""
    if type(block) not in (BasicBlock, Bottleneck) and _name(block) not in _TIMM_BLOCKS:
        return None
    parts = {name: part for name, part in block._modules.items() if part is not None}
    steps = "123" if "conv3" in parts else "12"
    path = [(parts[f"conv{step}"], parts[f"bn{step}"]) for step in steps]
    activations = [parts.get(f"act{step}", parts.get("relu")) for step in steps]
    extras = [parts[name] for name in _TIMM_EXTRAS if name in parts]
    pairs = path
    shortcut: Any = None
    if block.downsample is not None:
        if not is_stock(block.downsample, nn.Sequential) or len(block.downsample) != 2:
            return None
        shortcut = block.downsample[0], block.downsample[1]
        pairs = [*path, shortcut]
    plain = (
        _unhooked(block)
        and all(is_conv(conv) and is_norm(norm) for conv, norm in pairs)
        and all(is_stock(activation, nn.ReLU) for activation in activations)
        and all(is_stock(extra, nn.Identity) for extra in extras)
    )
    return (path, shortcut) if plain else None


def _name(module: object) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _unhooked(module: nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return not (forward or module._backward_hooks or module._backward_pre_hooks)
