"""Detects a threshold below the model's own score cut-off, where lowering it has no effect."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

from robust_det.core import defaults
from robust_det.core.instances import reach
from robust_det.runs.notes import Note

_STATED_AS = ("score_thresh", "roi_heads.score_thresh")  # by torchvision's models
_TELLING = 20  # detections, of which a model without a cut-off would score some low


class CutOff:
    """A model's score cut-off, as the model states it or as its scores suggest."""

    def __init__(self, model_options: Mapping[str, str]) -> None:
        self.stated = 0.0
        for name in model_options.keys() & _STATED_AS:
            with suppress(ValueError):
                self.stated = float(model_options[name])
        self.lowest, self.seen = math.inf, 0

    def add(self, scores: Sequence[float]) -> None:
        self.lowest = min(self.lowest, min(scores, default=math.inf))
        self.seen += len(scores)

    def note(self, threshold: float) -> Note | None:
        if threshold < self.stated:
            return Note("under cut-off", threshold=threshold, cutoff=self.stated)
        is_telling = self.seen >= _TELLING or (self.seen and threshold != defaults.THRESHOLD)
        if not self.stated and is_telling and not reach(threshold, self.lowest):
            lowest = math.floor(1000 * self.lowest) / 1000
            return Note("likely cut-off", threshold=threshold, cutoff=lowest)
        return None
