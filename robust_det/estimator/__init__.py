"""ART's estimator conventions, and nothing else."""

from robust_det.estimator.art_estimator import RobustDetector

__all__ = ["RobustDetector"]
