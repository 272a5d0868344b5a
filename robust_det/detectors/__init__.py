"""One small adapter for each family of detectors."""

from robust_det.core.candidates import Candidates
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.detector import Detector
from robust_det.detectors.loading import list_models

__all__ = ["Adapter", "Candidates", "Detector", "list_models"]
