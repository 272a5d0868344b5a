"""The gradient-ascent loop that the attacks share. Its tensors stay on the device until it ends."""

from robust_det.attacks.ascent.judges import Judge, by_detections, by_objective, last_iterate
from robust_det.attacks.ascent.loop import Schedule, ascend, maximise
from robust_det.attacks.ascent.spaces import Space

__all__ = [
    "Judge",
    "Schedule",
    "Space",
    "ascend",
    "by_detections",
    "by_objective",
    "last_iterate",
    "maximise",
]
