"""A model drops detections under its own cut-off, so a lower threshold cannot bring them back."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

from robust_det.core import defaults

_STATED_AS = ("score_thresh", "roi_heads.score_thresh")  # by torchvision's models
_TELLING = 20  # detections, of which a model without a cut-off would score some low


class CutOff:
    """As the model states it, or else as its scores suggest."""

    def __init__(self, model_options: Mapping[str, str]) -> None:
        self.stated = 0.0
        for name in model_options.keys() & _STATED_AS:
            with suppress(ValueError):
                self.stated = float(model_options[name])
        self.lowest, self.seen = math.inf, 0

    def add(self, scores: Sequence[float]) -> None:
        self.lowest = min(self.lowest, min(scores, default=math.inf))
        self.seen += len(scores)

    def note(self, threshold: float) -> str | None:
        if threshold < self.stated:
            return (
                f"The threshold {threshold:g} is under the model's own cut-off of {self.stated:g}, "
                f"so precision, recall and the rates are those at {self.stated:g}."
            )
        is_telling = self.seen >= _TELLING or (self.seen and threshold != defaults.THRESHOLD)
        if not self.stated and is_telling and threshold < self.lowest:
            return (
                f"No detection scores under {math.floor(1000 * self.lowest) / 1000:g}. If the "
                f"model's own cut-off is there, the threshold {threshold:g} is under it, and "
                "precision, recall and the rates are those at the cut-off."
            )
        return None
