"""Measures how far an object detector's accuracy falls under adversarial attack.

>>> from robust_det import RobustDetector, attacks, evaluate, explore, report
>>> detector = RobustDetector("fasterrcnn_resnet50_fpn")
>>> attacked = attacks.APGD(detector, eps="2/255").generate("cat.jpg")
>>> report.plot_detections(attacked, detector.predict(attacked), classes=detector.classes)
>>> report.save_image(attacked, "attacked.png")
>>> evaluate(detector, "labels.json", attacks="auto")  # the robust mAP, with a report
>>> explore(detector)  # in Jupyter
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from robust_det.version import __version__

if TYPE_CHECKING:
    from robust_det.api import evaluate, train, train_patch
    from robust_det.core.instances import Instances
    from robust_det.detectors import Adapter, Candidates, Detector, list_models
    from robust_det.detectors.conformance import check_adapter
    from robust_det.estimator import RobustDetector
    from robust_det.explorer import explore
    from robust_det.metrics.coco import mean_average_precision
    from robust_det.plans import run_plan
    from robust_det.report.results import Results

__all__ = [
    "Adapter",
    "Candidates",
    "Detector",
    "Instances",
    "Results",
    "RobustDetector",
    "__version__",
    "check_adapter",
    "evaluate",
    "explore",
    "list_models",
    "mean_average_precision",
    "run_plan",
    "train",
    "train_patch",
]

# Loaded on first use, so that `robust-det --help` does not wait for torch.
_PACKAGES = ("attacks", "data", "ops", "report")
_HOMES = {
    "Adapter": "detectors",
    "Candidates": "detectors",
    "Detector": "detectors",
    "Instances": "core.instances",
    "Results": "report.results",
    "RobustDetector": "estimator",
    "check_adapter": "detectors.conformance",
    "evaluate": "api",
    "explore": "explorer",
    "list_models": "detectors",
    "mean_average_precision": "metrics.coco",
    "run_plan": "plans",
    "train": "api",
    "train_patch": "api",
}


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"robust_det.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'robust_det' has no attribute {name!r}")
    return getattr(import_module(f"robust_det.{_HOMES[name]}"), name)
