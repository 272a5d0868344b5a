"""A black-box attack that joins the gradients of source models with the target's answers."""

from typing import Annotated, ClassVar

import torch
from msgspec import Meta
from torch import Tensor

from robust_det.attacks.base import Batch, PixelAttack
from robust_det.attacks.batch import Outcome
from robust_det.attacks.black_box.memory import ObjectMemory
from robust_det.attacks.black_box.random_search import BestAnswer, square_search
from robust_det.attacks.black_box.sources import source_detectors
from robust_det.attacks.black_box.views import SourceViews
from robust_det.core import defaults
from robust_det.core.options import MOST
from robust_det.core.randomness import image_generator
from robust_det.core.traits import Traits
from robust_det.detectors.detector import Detector

_MOMENTUM = 0.9
_STEP = 0.4  # of eps
_FIRST_QUERIES = 10  # which all follow a gradient, and are made even if every object is lost


class Guided(PixelAttack):
    """A black-box attack by the gradients of source models, steered by the target's detections.

    Each step distorts the sources' feature maps on a random view, and makes those that are detectors
    mislabel the objects. The objects that the target still finds count most. Every other query tries
    a mosaic, in which each object has the change that has harmed it most. The trial with the worst
    answer is the result.

    Args:
        estimator: the target, of which only the detections are read.
        eps, norm, quantize: as for `PixelAttack`.
        queries: the most for each image. It stops once no object is found.
        source: a `RobustDetector`, a list of them or a model's name. With "none", it is `square`.

    Examples:
        >>> attacked = Guided(detector, eps=8 / 255, queries=5).generate(x, y)
    """

    queries: Annotated[int, Meta(ge=2, le=MOST)] = 75
    source: object = defaults.SOURCE

    traits: ClassVar[Traits] = Traits(gradients=False, features=True, queries=True)
    inherits: ClassVar[tuple[str, ...]] = ("eps", "norm", "quantize", "source")

    def run(self, detector: Detector, batch: Batch) -> list[Outcome]:
        (space,) = self.spaces(batch)
        sources = source_detectors(self.source, detector.device)
        if not sources:
            return square_search(detector, [space], self.queries)
        generator = image_generator(space.image, detector.seed, "guided")
        objects = ObjectMemory(space.image, space.target)
        views = [SourceViews(source, space.image, objects, generator) for source in sources]
        best = BestAnswer(space)
        point = space.start(None)
        velocity = torch.zeros_like(point)
        health = []
        for query in range(self.queries):
            tries_mosaic = query >= _FIRST_QUERIES and query % 2 == 1
            if not tries_mosaic:
                gradients = [source.gradient(space.image + point) for source in views]
                health += [_health(gradient) for gradient in gradients]
                velocity = _MOMENTUM * velocity + torch.stack(gradients).nan_to_num(0, 0, 0).mean(0)
                # The first step is a whole one, so that every query spends the whole budget.
                point = space.advance(point, velocity, _STEP if query else 1)
            change = space.ball.project(objects.mosaic, space.image) if tries_mosaic else point
            trial, _ = space.render(change)
            (detections,) = detector.detect([trial], draw=query)
            is_best = best.add(trial, detections)
            objects.learn(change, detections, is_best, is_mosaic=tries_mosaic)
            if query + 1 >= _FIRST_QUERIES and is_best and objects.are_lost:
                break
        outcome = best.outcome()
        outcome.count(health)
        outcome.values = []
        return [outcome]


def _health(gradient: Tensor) -> Tensor:
    """Return what `Outcome.count` takes: no value, and whether the gradient is NaN or zero."""
    is_nan = ~gradient.isfinite().all()
    return torch.stack([gradient.new_zeros(()), is_nan, ~gradient.any()])
