"""Withholds everything but a model's detections, and counts the calls that ask for those."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from robust_det.core.instances import Instances
from robust_det.core.padded import ImageBatch, InstanceBatch
from robust_det.detectors.stack.base import Request, WrappingAdapter
from robust_det.detectors.steps import StepBatch


class BlackBox(WrappingAdapter):
    """Answers a step with the detections, and with zeros for the objective and its gradient."""

    @torch.no_grad()
    def step(self, images: ImageBatch, targets: InstanceBatch, request: Request) -> StepBatch:
        gradient = torch.zeros_like(images.pixels)
        values = gradient[:, 0, 0, 0]
        return StepBatch(values, gradient, InstanceBatch.of(self.detect(images.each())))


Detect = Callable[[list[Tensor]], list[Instances]]


class QueryCounter:
    """Counts the calls of a model, each before it is made, since one that fails may be charged too.

    Its file grows by one byte for each call. So the count survives a kill, and workers can share it.
    """

    def __init__(self) -> None:
        self._unstored = 0
        self._path: Path | None = None

    @property
    def count(self) -> int:
        return self._path.stat().st_size if self._path else self._unstored

    def add(self, calls: int = 1) -> None:
        self._unstored += calls
        if self._path:
            with self._path.open("ab") as file:
                file.write(b"." * self._unstored)
            self._unstored = 0

    def store_in(self, path: Path) -> None:
        """Add the calls so far, and all later ones, to this file."""
        self._path = path
        self.add(0)

    def counting(self, detect: Detect) -> Detect:
        def counted(images: list[Tensor]) -> list[Instances]:
            self.add(len(images))
            return detect(images)

        return counted
