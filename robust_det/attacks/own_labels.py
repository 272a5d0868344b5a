"""For attacks that know no labels, and aim at what the model itself finds."""

from torch import Tensor

from robust_det.core.instances import CONFIDENT, Instances
from robust_det.detectors.detector import Detector


def own_detections(detector: Detector, images: list[Tensor]) -> list[Instances]:
    """The confident ones, as targets."""
    targets = []
    for found in detector.detect(images):
        has_area = (found.boxes[:, 2:] > found.boxes[:, :2]).all(1)
        found = found[(found.scores >= CONFIDENT) & has_area]
        targets.append(Instances(found.boxes, found.labels))
    return targets
