"""Reads and checks the detections that a user's module or function returns for one image."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torchvision import tv_tensors

from robust_det.core.instances import Instances, to_numpy
from robust_det.core.targets import corner_boxes

_KEYS = ("boxes", "labels", "scores")
_LARGEST_FRACTION = 1.5


class WrongOutput(ValueError):
    """A model has returned something other than valid detections."""

    def __init__(self, cause: object) -> None:
        super().__init__(f"the model's output is invalid: {cause}")


def only_result(output: object) -> Mapping:
    """Return the dict of detections from what a module has returned for a batch of one image."""
    if isinstance(output, tuple) and len(output) == 2 and isinstance(output[0], dict):
        output = output[1]  # in TorchScript, torchvision's detectors return their losses first
    if isinstance(output, list | tuple) and len(output) == 1:
        output = output[0]
    # With any further key, the scores may be there under another name.
    if isinstance(output, Mapping) and output.keys() == {"boxes", "labels"}:
        return {**output, "scores": np.ones(len(output["labels"]))}
    if not isinstance(output, Mapping) or not all(key in output for key in _KEYS):
        raise WrongOutput(
            "it must be one dict with 'boxes', 'labels' and 'scores' for each image, "
            "or with only 'boxes' and 'labels' if the model gives no scores"
        )
    return output


def read_detections(
    output: object, image: Tensor, classes: Sequence[str | None] | None = None
) -> Instances[Tensor]:
    """Return one image's detections on its device, best first. Tensors stay attached to their graph.

    Labels may be names, if they are among `classes`.
    """
    result = only_result(output)
    try:
        boxes = _as_boxes(result["boxes"]).to(image)
        labels = _as_labels(result["labels"], classes or ()).to(image.device)
        scores = _as_floats(result["scores"]).reshape(-1).to(image)
    except (TypeError, ValueError) as error:
        raise WrongOutput(error) from None
    if not len(boxes) == len(labels) == len(scores):
        counts = f"{len(boxes)} boxes, {len(labels)} labels and {len(scores)} scores"
        raise WrongOutput(f"it has {counts}; give one label and one score for each box")
    detections = Instances(boxes, labels, scores)
    if result.get("masks") is not None:
        masks = torch.as_tensor(result["masks"], device=image.device)
        detections = replace(detections, masks=masks[:, 0] if masks.ndim == 4 else masks)
    with suppress(KeyError, TypeError, ValueError):  # keypoints in another convention are not read
        keypoints = _as_floats(result["keypoints"]).to(image)
        if keypoints.ndim == 3 and len(keypoints) == len(boxes):
            detections = replace(detections, keypoints=keypoints)
    return detections[scores.argsort(descending=True, stable=True)]


def check_detections(detections: Instances[Tensor], image: Tensor, labels: range) -> None:
    """Raise if the detections cannot be those of a model that follows the convention."""
    if not len(detections):
        return
    arrays = detections.numpy()
    if not (np.isfinite(arrays.boxes).all() and np.isfinite(arrays.scores).all()):
        raise WrongOutput("it holds NaN or infinity")
    if arrays.scores.min() < 0 or arrays.scores.max() > 1 + 1e-4:
        extreme = max(arrays.scores, key=abs)
        raise WrongOutput(f"its scores run to {extreme:g}; they must be from 0 to 1")
    if unknown := set(arrays.labels.tolist()) - set(labels):
        raise WrongOutput(
            f"its label {max(unknown)} is not one of {labels.start} to {labels.stop - 1}; name every "
            "class that it returns, with an empty name first if the labels count from 1"
        )
    if fault := box_fault(arrays.boxes, *image.shape[1:]):
        raise WrongOutput(fault)


def box_fault(boxes: np.ndarray, height: int, width: int) -> str | None:
    """Say why these are not x1, y1, x2, y2 in the pixels of an image, or return None if they may be."""
    is_inverted = (boxes[:, 2:] < boxes[:, :2] - 1e-3).any(1)
    if is_inverted.mean() > 0.2:  # a correct model may give a few
        box = boxes[is_inverted.argmax()].astype(float).round(2).tolist()
        return f"its box {box} is inverted; boxes must be x1, y1, x2, y2"
    have_area = (boxes[:, 2:] > boxes[:, :2]).all()
    if have_area and np.abs(boxes).max() <= _LARGEST_FRACTION and min(height, width) > 2:
        return "its boxes look like fractions; give them in the image's pixels"
    if (boxes[:, :2] > np.array([width, height]) * 1.25).any(1).mean() > 0.5:
        return "its boxes lie outside the image; scale them back to the image given"
    return None


def _as_floats(values: object) -> Tensor:
    if isinstance(values, Tensor):
        return values
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        return torch.stack(list(values))
    return torch.from_numpy(np.array(values, np.float64))


def _as_boxes(values: object) -> Tensor:
    if isinstance(values, tv_tensors.BoundingBoxes) and values.format.name != "XYXY":
        return torch.from_numpy(corner_boxes(values))
    boxes = _as_floats(values).as_subclass(Tensor)
    if boxes.numel() and (boxes.ndim != 2 or boxes.shape[1] != 4):
        raise ValueError(
            f"boxes have shape {tuple(boxes.shape)}; expected (N, 4) as x1, y1, x2, y2"
        )
    return boxes.reshape(-1, 4)


def _as_labels(values: object, classes: Sequence[str | None]) -> Tensor:
    labels = to_numpy(values).reshape(-1).tolist()
    for index, label in enumerate(labels):
        if isinstance(label, str) and label not in classes:
            raise ValueError(f"its label {label!r} is none of the classes; add it to them")
        if isinstance(label, str):
            labels[index] = classes.index(label)
        elif label != int(label):
            raise ValueError(f"its label {label:g} is not a whole number")
    return torch.tensor(labels, device="cpu").long()
