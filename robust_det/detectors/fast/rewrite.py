"""Swaps the layers of a frozen copy for faster ones. Layers that it does not recognise stay."""

from typing import Any

import torch
from torch import nn
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.retinanet import RetinaNetClassificationHead
from torchvision.ops import MultiScaleRoIAlign

from robust_det.detectors.fast import buffers, patterns
from robust_det.detectors.fast.focal import StripwiseFocalHead
from robust_det.detectors.fast.layers import FrozenBlock, FrozenConv, FrozenStage
from robust_det.detectors.fast.layout import confine_channels_last
from robust_det.detectors.fast.maps import LeanMaxPool, LeanPyramid
from robust_det.detectors.fast.patterns import is_conv, is_norm, is_stock
from robust_det.detectors.fast.regions import FrozenLinear, GatheringRoIAlign
from robust_det.detectors.wrappers.user_code import set_eval

# These hold no state of their own, so a stock module can take their class.
_ON_THE_CPU: dict[type[nn.Module], type[nn.Module]] = {
    nn.MaxPool2d: LeanMaxPool,
    MultiScaleRoIAlign: GatheringRoIAlign,
    RetinaNetClassificationHead: StripwiseFocalHead,
}


def speed_up(twin: nn.Module, device: torch.device, dtype: torch.dtype | None) -> nn.Module:
    """Rewrite a frozen copy of a model, in eval mode and on `device`, in place.

    With a `dtype`, call the result under autocast. A CPU with no instructions for that type would
    emulate it dozens of times slower, so there the rewritten layers stay in float32.
    """
    native = device.type != "cpu" or (dtype == torch.bfloat16 and buffers.has_native_bf16(device))
    double = any(weight.dtype == torch.float64 for weight in twin.parameters())  # as in autocast
    leaner = [(module, _leaner(module)) for module in twin.modules() if device.type == "cpu"]
    _rewrite(twin, "", dtype if native and not double else None)
    for module, kind in leaner:
        if kind is not None:
            module.__class__ = kind
    confine_channels_last(twin)
    return set_eval(twin)


def _leaner(module: nn.Module) -> type[nn.Module] | None:
    if patterns.is_plain_pyramid(module):
        return LeanPyramid
    return _ON_THE_CPU.get(type(module)) if is_stock(module, type(module)) else None


def _rewrite(parent: nn.Module, path: str, dtype: torch.dtype | None) -> None:
    if isinstance(parent, torch.jit.ScriptModule | torch.fx.GraphModule):
        return  # its graph reads the weights, and does not call the layers
    in_head = "head" in path or "layer_blocks" in path
    if patterns.runs_in_order(parent):
        _fuse_chain(parent, dtype, in_head)
    for name, child in list(parent._modules.items()):
        if child is None:
            continue
        if block := patterns.residual_block(child):
            pairs, shortcut = block
            around = shortcut and FrozenConv(*shortcut, False, dtype)
            child = FrozenBlock([FrozenConv(*pair, True, dtype) for pair in pairs], around)
        elif patterns.is_yolo_conv(child):
            _fuse_yolo_conv(child, dtype, in_head)
        elif is_conv(child) and patterns.only_calls_children(parent):
            child = FrozenConv(child, None, False, dtype, in_head)
        elif is_stock(child, nn.Linear) and type(parent) is TwoMLPHead:
            child = FrozenLinear(child, dtype)
        elif is_stock(child, nn.Linear) and type(parent) is FastRCNNPredictor:
            child = FrozenLinear(child, None)  # boxes and logits in full precision
        else:
            _rewrite(child, f"{path}.{'head' if patterns.is_yolo_head(child) else name}", dtype)
        parent._modules[name] = child
    if is_stock(parent, nn.Sequential) and set(map(type, parent)) == {FrozenBlock}:
        parent.__class__ = FrozenStage


def _fuse_yolo_conv(block: Any, dtype: torch.dtype | None, in_head: bool) -> None:
    silu = is_stock(block.act, nn.SiLU)
    block.conv = FrozenConv(block.conv, getattr(block, "bn", None), False, dtype, in_head, silu)
    block.bn = nn.Identity()
    block.act = nn.Identity() if silu else block.act
    vars(block).pop("forward", None)


def _fuse_chain(chain: nn.Module, dtype: torch.dtype | None, in_head: bool) -> None:
    """Merge each run of convolution, batch norm and ReLU, leaving identities so that names hold."""
    names = list(chain._modules)
    layers = [*chain._modules.values(), None, None]
    tapped = getattr(chain, "return_layers", ())
    for start, conv in enumerate(layers):
        if not is_conv(conv):
            continue
        last = start
        norm = layers[last + 1] if names[last] not in tapped and is_norm(layers[last + 1]) else None
        last += norm is not None
        relu = names[last] not in tapped and is_stock(layers[last + 1], nn.ReLU)
        last += relu
        setattr(chain, names[start], FrozenConv(conv, norm, relu, dtype, in_head))
        for merged in names[start + 1 : last + 1]:
            setattr(chain, merged, nn.Identity())
