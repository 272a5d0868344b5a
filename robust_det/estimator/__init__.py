"""The estimator that makes a detector work with ART (the Adversarial Robustness Toolbox)."""

from robust_det.estimator.art_estimator import RobustDetector

__all__ = ["RobustDetector"]
