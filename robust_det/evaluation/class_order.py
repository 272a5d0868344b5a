"""Matches a data set's classes to a model's, and tries an assumed order on the clean images."""

import math
import shlex

from robust_det.data.dataset import Dataset
from robust_det.data.labels import ClassMatch, LabelMap, match_classes
from robust_det.detectors.detector import Detector
from robust_det.metrics.class_order import better_order

_MOST_IMAGES = 50


def checked_classes(detector: Detector, dataset: Dataset, label_map: LabelMap | None) -> ClassMatch:
    """Match the classes by name. Where either side has no names, check the order that is assumed."""
    match = match_classes(dataset, detector.classes, detector.labels, label_map)
    if detector.classes is None or not dataset.named:
        check_class_order(detector, dataset, match)
    return match


def check_class_order(detector: Detector, dataset: Dataset, match: ClassMatch) -> None:
    """Refuse a match if the model's clean detections fit the objects clearly better in another order."""
    if len(detector.labels) < 2:
        return
    with_objects = [index for index, sample in enumerate(dataset.samples) if len(sample.boxes)]
    # Data is often sorted by class, so the images are taken from all over it.
    stride = math.ceil(len(with_objects) / _MOST_IMAGES) or 1
    detections = []
    truths = []
    for index in with_objects[::stride]:
        try:
            image = dataset.image(index).to(detector.device, detector.dtype)
            (detected,) = detector.detect([image], "score")
        except Exception:  # the work itself meets this too, and reports it for that image
            continue
        detections.append(detected.numpy())
        truths.append(dataset.objects(index, match))
    reordering = better_order(detections, truths) if truths else None
    if reordering is None:
        return
    if dataset.named:
        cause = "the weights name no classes"
        fix = f"--classes {_in_order(match, reordering.moves, detector.labels)}"
    else:
        cause = "the data names no classes"
        label_map = {new: old for old, new in reordering.moves.items() if new in match.labels}
        fix = f"label_map={label_map}, or name them with data_classes"
    raise ValueError(
        f"{cause}, and their assumed order looks wrong: AP on {len(truths)} clean images is "
        f"{100 * reordering.assumed_ap:.1f} with it, and {100 * reordering.ap:.1f} with another. "
        f"State the order in which the model was trained; the one that fits is {fix}"
    )


def _in_order(match: ClassMatch, moves: dict[int, int], labels: range) -> str:
    """Return the value of --classes that names each label for the objects that it was found on."""
    names = [match.names[moves.get(label, label)] or "" for label in labels]
    if labels.start == 0 and not names[0]:
        names[0] = "background"
    return shlex.quote(",".join(names))
