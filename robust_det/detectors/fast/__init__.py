"""Faster layers for a frozen model. They compute the same function, and the gradient at the input alone."""

import torch
from torch import nn

from robust_det.detectors.fast.rewrite import tune


def speed_up(model: nn.Module, device: torch.device, dtype: torch.dtype | None) -> nn.Module:
    return tune(model, device)
