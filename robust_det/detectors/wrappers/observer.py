"""Observes a known detector that the user's code calls: its input, and the scores that it gives."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from robust_det.core.instances import Instances

_COMPARED_DETECTIONS = 10


@dataclass
class Observer:
    """Collects what the known detectors compute during one call of the user's module.

    Args:
        enter: gets each image or batch on its way into a detector, and returns the one to use.
    """

    enter: Callable[[Tensor], Tensor] = lambda images: images
    _reports: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def check_finite(self, *outputs: Tensor) -> None:
        """Raise on NaN, which a threshold would drop, so that the model would seem to find nothing."""
        is_scoring = not torch.is_grad_enabled()
        if is_scoring and any(output.isnan().any() for output in outputs):
            raise ValueError("the model's scores or boxes hold NaN; check its weights")

    def report(self, scores: Tensor, labels: Tensor) -> None:
        """Note a detector's scores and their labels. The user's code may then change them in place."""
        self._reports.append((scores.detach().clone(), labels.clone()))

    def report_table(self, scores: Tensor) -> None:
        """Note scores whose last dimension is the label."""
        self.report(scores, torch.arange(scores.shape[-1], device=scores.device))

    def keeps_labels(self, returned: Instances) -> bool | None:
        """Check whether the module has returned its detectors' scores under the same labels.

        Returns None if that cannot be seen, because it has changed the scores or returned none.
        """
        best = returned[:_COMPARED_DETECTIONS]
        is_kept = None
        for score, label in zip(best.scores, best.labels, strict=True):
            labels_with_score = [
                labels.expand_as(scores)[torch.isclose(scores, score.to(scores), 1e-6, 0)]
                for scores, labels in self._reports
            ]
            if not any(map(len, labels_with_score)):
                return None
            is_kept = is_kept is not False and bool(label in torch.cat(labels_with_score))
        return is_kept
