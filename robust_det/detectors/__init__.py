"""One small adapter for each family of detectors."""

from robust_det.detectors.adapter import Adapter, Candidates
from robust_det.detectors.registry import list_models

__all__ = ["Adapter", "Candidates", "list_models"]
