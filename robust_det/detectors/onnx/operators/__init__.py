"""The ONNX operators that detectors use, in torch. Importing this package fills the table."""

from robust_det.detectors.onnx.operators import (
    arithmetic,
    control,
    indexing,
    layers,
    quantised,
    sampling,
)
from robust_det.detectors.onnx.operators.table import OPERATORS

__all__ = ["OPERATORS", "arithmetic", "control", "indexing", "layers", "quantised", "sampling"]
