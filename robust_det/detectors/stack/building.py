"""Builds a detector's stack of adapters, from its setup and from one inspection of its model.

From the outside in, and each only where it is needed:

    the subclass's loss_gradient > Averaged > LossScaled > Defended > Seeded > Tiled > Fast > the model
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from robust_det.detectors.adapter import Adapter
from robust_det.detectors.stack.base import Draw, WrappingAdapter
from robust_det.detectors.stack.defended import Defended
from robust_det.detectors.stack.fast import Fast, LossScaled
from robust_det.detectors.stack.findings import Findings, model_adapter
from robust_det.detectors.stack.randomness import Averaged, Seeded
from robust_det.detectors.stack.setup import PRECISIONS, DetectorSetup
from robust_det.detectors.stack.tiles import Tiled


def scoring_stack(setup: DetectorSetup, images: Sequence[Tensor], draw: Draw) -> Adapter:
    """Return the model as it is deployed, with its own layers."""
    findings = Findings(setup, images)
    # Seeding a single image costs nothing, so a prediction need not inspect the model first.
    needs_seeds = findings.model_may_be_random if len(images) == 1 else findings.model_is_random
    return _deployed(model_adapter(setup), setup, draw, needs_seeds)


def differentiable_stack(
    setup: DetectorSetup, images: Sequence[Tensor], draw: Draw
) -> WrappingAdapter:
    """Return the deployed model for one draw, on the layers that gradients go through."""
    findings = Findings(setup, images)
    path = findings.gradient_path
    half = (
        PRECISIONS[setup.precision]
        if setup.adapter.takes_half_precision and not path.is_traced
        else None
    )

    def in_precision(dtype: torch.dtype | None) -> Adapter:
        return model_adapter(setup, path, fast=True, half=dtype)

    fast = Fast(in_precision, half, setup.device, crosses_user_code=path.has_user_code)
    return _deployed(fast, setup, draw, findings.model_is_random)  # type: ignore[return-value]


def step_stack(
    setup: DetectorSetup, images: Sequence[Tensor], seed: int, gradient: bool
) -> WrappingAdapter:
    """Return the stack whose `step` gives the objective and its gradient, over all draws."""

    def for_draw(number: int) -> WrappingAdapter:
        draw = Draw(seed, number, setup.same_draws)
        stack = differentiable_stack(setup, images, draw)
        if setup.precision != "fp16" or not gradient:  # the other types have float32's range
            return stack
        return LossScaled(
            stack, partial(differentiable_stack, replace(setup, precision="fp32"), images, draw)
        )

    if gradient and setup.overrides and setup.overrides_method("loss_gradient"):
        return setup.overrides.differentiating(for_draw(0), setup)
    if Findings(setup, images).is_random:
        return Averaged([for_draw(number) for number in range(setup.draws)])
    return for_draw(0)


def batch_key(setup: DetectorSetup, height: int, width: int) -> Hashable:
    """Return a key for the image size. Images with equal keys may share a batch."""
    return _deployed(model_adapter(setup), setup, Draw(0, 0), needs_seeds=False).batch_key(
        height, width
    )


def _deployed(adapter: Adapter, setup: DetectorSetup, draw: Draw, needs_seeds: bool) -> Adapter:
    if setup.tiling and not setup.overrides_method("predict"):
        adapter = Tiled(adapter, setup.tiling)
    if needs_seeds:
        adapter = Seeded(adapter, draw)
    if setup.chain.steps:
        adapter = Defended(
            adapter, setup.chain, draw, not setup.predicts_like_art, bool(setup.iou_types)
        )
    return adapter
