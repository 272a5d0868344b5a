"""The gradients of one source model, each taken on another random view of the image."""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from robust_det.attacks.black_box.memory import ObjectMemory
from robust_det.attacks.black_box.sources import feature_maps, scaled_gradient
from robust_det.core.candidates import NEVER, Candidates
from robust_det.core.instances import Instances
from robust_det.detectors.detector import Detector
from robust_det.objectives.terms import MATCH, around, overlap

_AMPLIFICATION = 3  # the maps are moved away from this multiple of the clean ones
_TURN = math.radians(10)
_ZOOM = 1.4
_STRETCH = 1.2
_NOISE = 3 / 255
_STRIDE = 32  # a view's sides are multiples of this, so that a source does not pad it
_LABELLING_CANDIDATES = 1000
_OTHER_CLASS_WEIGHT = 0.5


class SourceViews:
    """Distorts a source's feature maps and, if it is a detector, makes it mislabel the objects."""

    def __init__(
        self, source: Detector, image: Tensor, objects: ObjectMemory, generator: torch.Generator
    ) -> None:
        self._source = source
        self._objects = objects
        self._generator = generator
        # Views are made at the source's own resolution, where that is lower than the image's.
        resized = image if source.setup.tiling else source.adapter.resize(image.to(source.device))
        scale = min(max(resized.shape[1:]) / max(image.shape[1:]), 1)
        self._size = [_STRIDE * max(round(scale * side / _STRIDE), 1) for side in image.shape[1:]]
        with torch.no_grad():
            clean = self._shrunk(image)[0]
            self._clean_maps = feature_maps(source, clean)
            self._labels = self._labels_by_source(clean) if _has_heads(source) else None

    def gradient(self, image: Tensor) -> Tensor:
        """Return the sum of the losses' gradients on a new view, each with a mean size of 1."""
        matrix = self._random_matrix()
        losses = (
            [self._distortion] if self._labels is None else [self._distortion, self._mislabelling]
        )
        gradients = [
            scaled_gradient(partial(loss, matrix), image, self._source)[1] for loss in losses
        ]
        return torch.stack(gradients).sum(0)

    def _distortion(self, matrix: Tensor, image: Tensor) -> Tensor:
        """Return the distance of the view's maps from the amplified clean ones, seen in the same view."""
        maps = feature_maps(self._source, self._view(image, matrix))
        weight_map = _warped(self._objects.weight_map(), matrix)
        distances = []
        for attacked, clean in zip(maps, self._clean_maps, strict=True):
            avoided = _AMPLIFICATION * _warped(clean[None], matrix)
            weights = F.interpolate(weight_map, clean.shape[1:], mode="area").to(clean)
            distances.append((weights * (attacked - avoided).square()).mean())
        return torch.stack(distances).sum()

    def _mislabelling(self, matrix: Tensor, image: Tensor) -> Tensor:
        """Return a loss that rises as each object's class gives way to another."""
        labels = self._labels
        assert labels is not None
        candidates = self._candidates(self._view(image, matrix))
        linear, shift = matrix[0].split(2, dim=1)
        centres = torch.linalg.solve(linear, self._objects.centres.T - shift).T
        boxes = self._boxes(centres, self._objects.half_sides / linear.diagonal())
        rows, iou = around(candidates, Instances(boxes, labels.clamp(min=0)))
        on_object = F.logsigmoid(20 * (iou.detach() - MATCH))
        logits = candidates.logits[rows].float()  # (objects, rows, classes)
        is_its_class = torch.arange(logits.shape[2], device=labels.device) == labels[:, None, None]
        its_class = logits.masked_fill(~is_its_class, NEVER).amax(2) + on_object
        other_class = logits.masked_fill(is_its_class, NEVER).amax(2) + on_object
        gains = _OTHER_CLASS_WEIGHT * other_class.logsumexp(1) - its_class.logsumexp(1)
        weights = self._objects.weights.to(gains) * (labels >= 0)
        return (weights * gains).sum() / weights.sum().clamp(min=1e-12)

    def _labels_by_source(self, clean: Tensor) -> Tensor:
        """Return the class that the source sees in each object, or -1. It need not be the target's."""
        candidates = self._candidates(clean)
        best_logits, best_labels = candidates.logits.max(1)
        rows = best_logits.topk(min(_LABELLING_CANDIDATES, len(best_logits))).indices
        boxes = self._boxes(self._objects.centres, self._objects.half_sides)
        iou = overlap(boxes[:, None], candidates.boxes_of(rows, best_labels[rows]))
        votes, labels = ((iou > MATCH).float() @ candidates.logits[rows].float().sigmoid()).max(1)
        return labels.masked_fill(votes == 0, -1)

    def _candidates(self, view: Tensor) -> Candidates:
        return self._source.candidates([view.to(self._source.device, self._source.dtype)])[0]

    def _boxes(self, centres: Tensor, half_sides: Tensor) -> Tensor:
        """Turn positions from -1 to 1 into boxes in a view's pixels."""
        corners = torch.cat([centres - half_sides, centres + half_sides], 1)
        boxes = (corners + 1) / 2 * corners.new_tensor(self._size[::-1] * 2)
        return boxes.to(self._source.device, self._source.dtype)

    def _view(self, image: Tensor, matrix: Tensor) -> Tensor:
        view = _warped(self._shrunk(image), matrix)[0]
        noise = torch.empty_like(view).normal_(generator=self._generator)
        return (view + _NOISE * noise).clamp(0, 1)

    def _shrunk(self, image: Tensor) -> Tensor:
        # Antialiasing spreads the gradient over all pixels, whichever of them the target samples.
        return F.interpolate(image[None], self._size, mode="bilinear", antialias=True)

    def _random_matrix(self) -> Tensor:
        """Return the (1, 2, 3) matrix of a turn, zoom and stretch, about an object drawn by its weight."""
        chosen = torch.multinomial(self._objects.weights + 1e-6, 1, generator=self._generator)
        pivot = self._objects.centres[chosen].T
        turn, zoom, stretch = pivot.new_empty(3).uniform_(-1, 1, generator=self._generator)
        cos = torch.cos(_TURN * turn)
        sin = torch.sin(_TURN * turn)
        aspect = self._size[1] / self._size[0]
        rotation = torch.stack([cos, -sin / aspect, sin * aspect, cos]).view(2, 2)
        scales = _ZOOM**zoom * _STRETCH ** torch.stack([stretch, -stretch])
        linear = scales[:, None] * rotation
        return torch.cat([linear, pivot - linear @ pivot], 1)[None]


def _has_heads(source: Detector) -> bool:
    if "candidates" not in source.capabilities:
        return False
    path = source.gradient_path()
    return not (path.is_blocked or path.copy_error)


def _warped(batch: Tensor, matrix: Tensor) -> Tensor:
    grid = F.affine_grid(matrix.to(batch), list(batch.shape), align_corners=False)
    return F.grid_sample(batch, grid, padding_mode="border", align_corners=False)
