"""Decides whether a run scores masks or keypoints beside boxes, before any work."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from robust_det.core.randomness import seeded
from robust_det.core.shapes import SHAPE_NAMES, IouType, Shape
from robust_det.data.dataset import Dataset
from robust_det.defenses.stage import MOVES_SHAPES
from robust_det.detectors.detector import Detector
from robust_det.detectors.family import boxes_only
from robust_det.detectors.wrappers.user_code import trying_user_code
from robust_det.evaluation.plan import Plan

_TRIED_SEEDS = 8  # a random preprocessor may move the boxes only now and then


class _Example(NamedTuple):
    """The shape of one of the model's detections, if it has any, and the size of that image."""

    shape: Shape | None = None
    size: tuple[int, ...] = ()

    @property
    def iou_types(self) -> list[IouType]:
        shape = self.shape or Shape()
        parts = shape.segmentation, shape.keypoints
        return [kind for kind, part in zip(SHAPE_NAMES, parts, strict=True) if part]


def with_shapes(plan: Plan, dataset: Dataset) -> tuple[Plan, list[str]]:
    """Return the plan with the IoU types that the model and the labels share, and notes on the rest."""
    detector = plan.detector
    labelled = [kind for kind in SHAPE_NAMES if detector.may_have_shapes and dataset.has(kind)]
    example = _example(detector) if labelled else _Example()
    scored: list[IouType] = []
    notes = []
    for kind in detector.adapter.iou_types or example.iou_types:
        obstacle = next(_obstacles(kind, plan, dataset, example), None)
        if obstacle is None:
            scored.append(kind)
        else:
            notes.append(f"{boxes_only(f'{SHAPE_NAMES[kind]}s')} {obstacle}".strip())
    if not scored:
        return plan, notes
    _check(detector, dataset, scored)
    return replace(plan, detector=detector.with_setup(iou_types=tuple(scored))), notes


def _example(detector: Detector) -> _Example:
    """Call the model as `predict` does, until it detects something."""
    for image in detector.setup.examples:
        with trying_user_code():
            (detections,) = detector.with_setup(predicts_like_art=True).detect([image], "score")
            if len(detections):
                (shape,) = detections[:1].compact().every_shape() or [Shape()]
                return _Example(shape, tuple(image.shape[1:]))
    return _Example()


def _obstacles(iou_type: IouType, plan: Plan, dataset: Dataset, example: _Example) -> Iterator[str]:
    """Yield the reasons why an IoU type of the model is not scored."""
    if plan.options.boxes_only:
        yield ""
    if not dataset.has(iou_type):
        yield "The labels lack some or all of them."
    if plan.detector.setup.tiling or plan.options.threat == "resized":
        yield "They are not scored with --tile or --threat resized."
    if example.shape is None:
        return
    if iou_type not in example.iou_types:
        yield "Its call does not return them."
    elif iou_type == "segm" and example.shape.rle.size != example.size:
        yield "They do not have the size of the image."
    elif iou_type == "keypoints":
        count = len(example.shape.points)
        shapes = (shape for sample in dataset.samples for shape in sample.every_shape())
        if others := {len(shape.points) for shape in shapes if shape.keypoints} - {count}:
            yield f"It has {count} keypoints, and the labels have {min(others)}."


def _check(detector: Detector, dataset: Dataset, iou_types: list[IouType]) -> None:
    """Refuse a skeleton without sigmas, and a preprocessor that moves the objects."""
    shapes = (shape for sample in dataset.samples for shape in sample.every_shape())
    unknown = (shape for shape in shapes if shape.has("keypoints") and not shape.sigmas)
    if "keypoints" in iou_types and (shape := next(unknown, None)):
        raise ValueError(
            f"the labels' {len(shape.points)} keypoints are not COCO's, so OKS needs a sigma for "
            "each. Give them as --keypoint-sigmas 0.05,0.05,..., or give --boxes-only."
        )
    chain = detector.setup.chain
    for seed in range(_TRIED_SEEDS if chain.has_stages else 0):
        for image in detector.setup.examples[:1]:
            with torch.no_grad(), seeded(seed, detector.device):
                _, box_map = chain.first_sample(image)
            if box_map:
                raise ValueError(MOVES_SHAPES)
