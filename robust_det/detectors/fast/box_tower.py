"""RetinaNet's box tower, run only around the anchors that its training loss looks at."""

from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection.retinanet import RetinaNetHead

from robust_det.detectors.fast.buffers import runs_tuned


class LazyBoxHead(RetinaNetHead):
    """For a box tower of 3x3 convolutions alone, where each output depends only on the pixels near it."""

    def outputs_for_loss(self, maps: list[Tensor]) -> dict[str, Tensor]:
        """The feature maps stand in for the boxes until `compute_loss` knows the matches."""
        if not runs_tuned(maps[0]):
            return self(maps)
        return {
            "cls_logits": self.classification_head(maps),
            **{f"map{i}": each for i, each in enumerate(maps)},
        }

    def compute_loss(
        self,
        targets: list[Any],
        outputs: dict[str, Tensor],
        anchors: list[Tensor],
        matches: list[Tensor],
    ) -> dict[str, Tensor]:
        if "bbox_regression" not in outputs:
            maps = [each for name, each in outputs.items() if name.startswith("map")]
            pixels = [each[0, 0].numel() for each in maps]
            wanted = (torch.stack(matches) >= 0).any(0).view(sum(pixels), -1).any(1)
            wanted[
                -1
            ] |= ~wanted.any()  # with no objects, the loss must still be attached to the image
            deltas = [
                self._deltas(*pair).flatten(1, 2)
                for pair in zip(maps, wanted.split(pixels), strict=True)
            ]
            outputs = outputs | {"bbox_regression": torch.cat(deltas, 1).view(len(matches), -1, 4)}
        return super().compute_loss(targets, outputs, anchors, matches)

    def _deltas(self, x: Tensor, wanted: Tensor) -> Tensor:
        """As (N, H, W, 4 * anchors), right at the `wanted` pixels and meaningless elsewhere."""
        tower = self.regression_head
        reach = len(tower.conv) + 1
        out = x.new_zeros(len(x), *x.shape[2:], len(tower.bbox_reg.weight))
        if not wanted.any():
            return out
        rows, columns = (
            slice(max(int(places.min()) - reach, 0), int(places.max()) + reach + 1)
            for places in wanted.view(x.shape[2:]).nonzero(as_tuple=True)
        )
        out[:, rows, columns] = tower.bbox_reg(tower.conv(x[:, :, rows, columns])).permute(
            0, 2, 3, 1
        )
        return out
