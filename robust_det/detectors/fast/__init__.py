"""Faster layers for a frozen model: the same function, and a gradient for the input alone."""

from robust_det.detectors.fast.buffers import has_native_bf16
from robust_det.detectors.fast.rewrite import speed_up

__all__ = ["has_native_bf16", "speed_up"]
