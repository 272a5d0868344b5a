"""The smooth AP that `--method ap-descent` trains on, priced by the model's recent detections."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.padded import CandidateBatch, InstanceBatch
from robust_det.metrics.matching import Matches, matched
from robust_det.metrics.prices import LOGITS, Prices
from robust_det.objectives.ap_contribution import LowerContribution, PriceTable
from robust_det.runs.distributed import ProcessGroup

_RECENT = 128  # images
# As at the start of the attack ap-descent.
_TEMPERATURE = 0.4
_WIDTH = 0.06
_BLUR = 0.25
_WEIGHT = 8.0  # beside the model's own training loss


class APLoss:
    """A smooth AP loss. It tracks the ranking of recent attacked images, which shifts in training.

    Args:
        labels: the classes that the training data has objects of.
        nms_iou: the model's, or None if it has no NMS.
    """

    def __init__(self, labels: Sequence[int], nms_iou: float | None) -> None:
        self.nms_iou = nms_iou
        self.recent: list[Matches] = []
        self._seen: list[Matches] = []
        # One unfound object of each class gives a price to the classes that recent images lack.
        nothing = np.zeros(0, np.int32)
        self._every_class = Matches(nothing, np.zeros(0), nothing, np.array(labels))

    def state_dict(self) -> list[list[Tensor]]:
        return [list(map(torch.tensor, matches)) for matches in self.recent]

    def load_state_dict(self, state: list[list[Tensor]]) -> None:
        self.recent = [Matches(*(column.numpy() for column in columns)) for columns in state]

    def set_prices(self, like: Tensor) -> None:
        """Set `objective` for the next batch, on the device of `like`."""
        prices = Prices.of([self._every_class, *self.recent]).blurred(_BLUR)
        table = PriceTable.of(prices.gains, prices.costs, LOGITS, like)
        self.objective = LowerContribution(table, self.nms_iou, _TEMPERATURE, _WIDTH)

    def remember(self, group: ProcessGroup) -> None:
        """Store the detections that every worker made on the last batch."""
        self.recent = [*self.recent, *group.concatenate(self._seen)][-_RECENT:]

    def __call__(self, candidates: list[Candidates], targets: list[Instances]) -> Tensor:
        """Return the weighted loss, as a share of the AP that the batch's objects could give."""
        self._seen = [
            matched(in_image.detections().numpy(), target.numpy())
            for in_image, target in zip(candidates, targets, strict=True)
        ]
        objects = InstanceBatch.of(targets)
        table = self.objective.table
        gains, _ = table.at(objects.labels, torch.full_like(objects.boxes[..., 0], LOGITS[-1]))
        attainable = (gains.sum(2) * objects.valid).sum()
        if not attainable:
            return attainable
        return (
            _WEIGHT
            * self.objective.batch(CandidateBatch.of(candidates), objects).sum()
            / attainable
        )
