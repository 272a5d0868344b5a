"""OSFD: Ding et al., "Transferable Adversarial Attacks for Object Detection Using Object-Aware
Significant Feature Distortion", 2024.

It departs from the paper in taking one view for each gradient, in making that view with one affine
map, and in taking longer steps where there are too few to reach eps otherwise.
"""

from dataclasses import replace
from functools import partial
from typing import Annotated, ClassVar

import torch
from msgspec import Meta
from torch import Tensor
from torch.nn import functional as F

from robust_det import ops
from robust_det.attacks.ascent import Schedule, maximise
from robust_det.attacks.base import Batch, PixelAttack
from robust_det.attacks.batch import Outcome
from robust_det.attacks.black_box.sources import feature_maps, scaled_gradient, source_detectors
from robust_det.attacks.threat import PixelSpace
from robust_det.core.options import Count, NonNegative
from robust_det.core.padded import ImageBatch, InstanceBatch
from robust_det.core.randomness import image_generator
from robust_det.core.traits import Traits
from robust_det.detectors.detector import Detector
from robust_det.detectors.steps import StepBatch

_STEP = 0.2  # of eps, as the paper's 1/255 is of 5/255


class Transfer(PixelAttack):
    """A black-box attack without queries, which distorts the feature maps of other models.

    It suppresses the features that the clean image excites, and excites the others, over random
    views. Neither classes nor heads take part, so a source may detect anything.

    Args:
        estimator: the source model that `generate` attacks.
        eps, norm, quantize: as for `PixelAttack`.
        steps: gradients per source model. The paper takes 200.
        amplification: the maps are moved away from this multiple of the clean ones.
        degrees: the largest rotation of a view, about one of the objects.
        scale: the most by which a view grows or shrinks.
        noise: the standard deviation of the noise on a view, for pixels in [0, 1].
        source: models to attack in place of the estimator, as for `Guided`.

    Examples:
        >>> attacked = Transfer(source, eps=8 / 255, steps=5).generate(x, y)
    """

    steps: Count = 50
    amplification: NonNegative = 3.0
    degrees: NonNegative = 10.0
    scale: Annotated[float, Meta(ge=1, le=10)] = 1.1
    noise: NonNegative = 6 / 255
    source: object = None

    inherits: ClassVar[tuple[str, ...]] = ("eps", "norm", "quantize", "source")

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return Traits(gradients=self.source is None, features=True)

    def run(self, detector: Detector, batch: Batch) -> list[Outcome]:
        (space,) = self.spaces(batch)
        sources = source_detectors(self.source or detector, detector.device)
        distortion = _Distortion(self, sources, space, detector.seed)
        size = max(_STEP, 1 / self.steps)
        schedule = replace(Schedule.constant(self.steps, size), momentum=1)
        starts = [schedule.starts(space, detector.seed)]
        ((outcome, _),) = maximise(distortion.step, [space], starts, schedule, judge=None)
        # Each step used a different view, so the values cannot be compared in a curve.
        outcome.values = []
        outcome.gradients *= len(sources)
        return [outcome]


class _Distortion:
    """The distance of a view's feature maps from the amplified clean ones, with its gradient."""

    def __init__(
        self, attack: Transfer, sources: list[Detector], space: PixelSpace, seed: int
    ) -> None:
        self.attack = attack
        self.sources = sources
        self.generator = image_generator(space.image, seed, "transfer")
        height, width = space.image.shape[1:]
        boxes = torch.cat([space.image.new_tensor([[0, 0, width, height]]), space.target.boxes])
        self.pivots = (boxes[:, :2] + boxes[:, 2:]) / 2
        with torch.no_grad():
            clean = [feature_maps(source, space.image) for source in sources]
        self.avoided = [
            [attack.amplification * feature_map for feature_map in maps] for maps in clean
        ]

    def step(self, images: ImageBatch, targets: InstanceBatch, index: int) -> StepBatch:
        """Return the mean distance over the sources, each on a view of its own, and its gradient."""
        (image,) = images.pixels
        values = []
        gradients = []
        for source, avoided in zip(self.sources, self.avoided, strict=True):
            value, gradient = scaled_gradient(
                partial(self._distance, source, avoided), image, source
            )
            values.append(value)
            gradients.append(gradient)
        return StepBatch(
            torch.stack(values).mean()[None], torch.stack(gradients).mean(0)[None], None
        )

    def _distance(self, source: Detector, avoided: list[Tensor], image: Tensor) -> Tensor:
        maps = feature_maps(source, self._view(image))
        return torch.stack(list(map(F.mse_loss, maps, avoided))).sum()

    def _view(self, image: Tensor) -> Tensor:
        attack = self.attack
        generator = self.generator
        turn, zoom = image.new_empty(2).uniform_(-1, 1, generator=generator)
        chosen = torch.randint(len(self.pivots), (1,), device=image.device, generator=generator)
        angle = attack.degrees * turn
        scale = attack.scale**zoom
        moved = ops.affine(image, angle, 0.0, scale, 0.0, center=self.pivots[chosen])
        noise = torch.empty_like(image).normal_(generator=generator)
        return (moved + attack.noise * noise).clamp(0, 1)
