"""Attacks from the literature, as baselines. Each file says where it departs from its paper."""

from torch import Tensor

from robust_det.core.instances import Instances, least_confident
from robust_det.detectors.detector import Detector


def own_detections(detector: Detector, images: list[Tensor]) -> list[Instances]:
    """Return the model's confident detections, as targets."""
    targets = []
    for found in detector.detect(images):
        has_area = (found.boxes[:, 2:] > found.boxes[:, :2]).all(1)
        found = found[(found.scores >= least_confident(found.scores)) & has_area]
        targets.append(Instances(found.boxes, found.labels))
    return targets
