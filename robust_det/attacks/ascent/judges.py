"""Judges decide which iterate of an attack is kept for each image."""

from collections.abc import Callable

import torch
from torch import Tensor

from robust_det.core.padded import InstanceBatch
from robust_det.detectors.steps import StepBatch
from robust_det.objectives.image_score import moved_scores

Judge = Callable[[StepBatch, InstanceBatch, InstanceBatch], Tensor]
"""Scores each image's iterate, given its moved and its original ground truth.

The iterate with the lowest score is kept; in a tie, the latest.
"""


def by_detections(step: StepBatch, moved: InstanceBatch, original: InstanceBatch) -> Tensor:
    """Keep the iterate on which the model's detections are worst."""
    assert step.detections is not None
    return moved_scores(step.detections, moved, original)


def by_objective(step: StepBatch, moved: InstanceBatch, original: InstanceBatch) -> Tensor:
    """Keep the iterate with the highest objective."""
    return -step.value


def last_iterate(step: StepBatch, moved: InstanceBatch, original: InstanceBatch) -> Tensor:
    """Keep the last iterate, as all tie."""
    return torch.zeros_like(step.value)
