"""A model of MAITE's `object_detection.Model` protocol, which is known by its structure."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from robust_det.core.instances import to_numpy
from robust_det.core.registry import FAMILIES
from robust_det.data.maite import is_maite, names_in
from robust_det.detectors.family import Options
from robust_det.detectors.query_only import FunctionAdapter


@FAMILIES.register("maite")
class MaiteAdapter(FunctionAdapter):
    priority = -2
    notes = (
        "MAITE leaves the pixel range open. The model got floats in [0, 1], "
        "unless a preprocessing scales them.",
    )

    @classmethod
    def adapts(cls, model: object) -> bool:
        return callable(model) and is_maite(model)

    def __init__(self, model: Any, options: Options) -> None:
        super().__init__(model, options._replace(classes=options.classes or names_in(model)))
        self.title = str(model.metadata["id"])

    def answer(self, image: Tensor) -> Mapping[str, np.ndarray]:
        targets = list(self.function([image]))
        names = "boxes", "labels", "scores"
        if len(targets) != 1 or not all(hasattr(targets[0], name) for name in names):
            raise ValueError("a MAITE model gives each image a target of boxes, labels and scores")
        found = {name: to_numpy(getattr(targets[0], name)) for name in names}
        if found["scores"].ndim == 2 and found["scores"].shape[1] > 1:  # one for each class
            labels = found["labels"].astype(np.int64).reshape(-1, 1)
            found["scores"] = np.take_along_axis(found["scores"], labels, 1)
        return found
