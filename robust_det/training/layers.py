"""Speeds up a torchvision model while it trains. The fast copy cannot, since its weights are frozen."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torchvision.ops import MultiScaleRoIAlign

from robust_det.detectors.detector import Detector
from robust_det.detectors.fast.patterns import is_stock, takes_any_layout
from robust_det.detectors.fast.regions import GatheringRoIAlign


@contextmanager
def faster_layers(detector: Detector) -> Iterator[None]:
    """Use the channels-last layout and the faster RoIAlign inside the block, where they gain."""
    model = detector.adapter.model
    is_torchvision = type(model).__module__.startswith("torchvision.models.detection.")
    on_cpu = detector.device.type == "cpu"
    with ExitStack() as undo:
        if detector.setup.tuned and is_torchvision and all(map(takes_any_layout, model.modules())):
            if on_cpu or detector.setup.precision != "fp32":
                model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
                undo.callback(model.to, memory_format=torch.contiguous_format)  # type: ignore[call-overload]
            for module in model.modules():
                if on_cpu and is_stock(module, MultiScaleRoIAlign):
                    module.__class__ = GatheringRoIAlign
                    undo.callback(setattr, module, "__class__", MultiScaleRoIAlign)
        yield
