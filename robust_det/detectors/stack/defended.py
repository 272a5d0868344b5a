"""Runs the defenses and the preprocessing before the model, and maps back the boxes that they move."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import torch
from torch import Tensor

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.padded import CandidateBatch, ImageBatch, InstanceBatch
from robust_det.core.randomness import seeded
from robust_det.defenses.chain import BoxMap, Chain
from robust_det.defenses.stage import MOVES_SHAPES, Sample
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.stack.base import Draw, Losses, Request, WrappingAdapter

Result = TypeVar("Result")
Boxed = TypeVar("Boxed", Instances, Candidates)


class Defended(WrappingAdapter):
    """A model behind a chain of preprocessors.

    A preprocessor may make several samples of an image, as ART's EoT does. The objective is then
    their mean, and the detections are those of the first.

    Args:
        inner: the model.
        chain: the preprocessors.
        draw: seeds the random ones.
        restores_boxes: whether detections are mapped back to the image that was given.
        has_shapes: whether masks or keypoints are wanted, which cannot be mapped back.
    """

    def __init__(
        self,
        inner: Adapter,
        chain: Chain,
        draw: Draw,
        restores_boxes: bool = True,
        has_shapes: bool = False,
    ) -> None:
        super().__init__(inner)
        self._chain = chain
        self._draw = draw
        self._restores_boxes = restores_boxes
        self._has_shapes = has_shapes

    def samples(self, image: Tensor, target: Instances) -> list[Sample]:
        """Return each preprocessed sample of the image, with the objects in it."""
        with self._preprocessing(image):
            return self._chain.samples(image, target)

    def detect(self, images: list[Tensor]) -> list[Instances]:
        return self._in_original_frame(self.inner.detect, images, self._restores_boxes)

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        return self._in_original_frame(self.inner.candidates, images, restores_boxes=True)

    def features(self, images: list[Tensor]) -> list[list[Tensor]]:
        inputs = [self._first_sample(image)[0] for image in images]
        return self._run(self.inner.features, images, inputs)

    def losses(self, images: list[Tensor], targets: list[Instances]) -> Losses:
        inputs, moved_targets = self._all_samples(images, targets)
        losses = self._run(self.inner.losses, images, inputs, moved_targets)
        count = len(inputs) // len(images)
        by_image = [losses[start : start + count] for start in range(0, len(losses), count)]
        return [mean_terms(samples) for samples in by_image]

    def evaluate(
        self, images: ImageBatch, targets: InstanceBatch, request: Request
    ) -> tuple[Tensor, CandidateBatch | None]:
        if request.objective == "training":
            return super().evaluate(images, targets, request)
        assert isinstance(self.inner, WrappingAdapter)
        inputs, moved_targets = self._all_samples(images.each(), targets.each())
        is_unmoved = all(map(operator.is_, moved_targets, targets.given))
        if is_unmoved and [sample.shape for sample in inputs] == list(images.shapes):
            return self.inner.evaluate(ImageBatch.of(inputs), targets, request)
        # The samples have other sizes or objects, so each is evaluated alone, and averaged by image.
        values = [
            self.inner.evaluate(ImageBatch.of([sample]), InstanceBatch.of([target]), request)[0]
            for sample, target in zip(inputs, moved_targets, strict=True)
        ]
        return torch.cat(values).view(len(images.shapes), -1).mean(1), None

    def _in_original_frame(
        self, method: Callable[..., list[Boxed]], images: list[Tensor], restores_boxes: bool
    ) -> list[Boxed]:
        inputs, box_maps = zip(*map(self._first_sample, images), strict=True)
        results = self._run(method, images, list(inputs))
        if restores_boxes and any(box_maps) and self._has_shapes:
            raise ValueError(MOVES_SHAPES)
        return [
            result.with_boxes(box_map) if box_map and restores_boxes else result
            for result, box_map in zip(results, box_maps, strict=True)
        ]

    def _run(
        self,
        method: Callable[..., list[Result]],
        images: list[Tensor],
        inputs: list[Tensor],
        *targets: list[Instances],
    ) -> list[Result]:
        """Call the model on the preprocessed images: together, unless their sizes have changed."""
        original_sizes = {image.shape[1:] for image in images}
        if all(sample.shape[1:] in original_sizes for sample in inputs):
            return method(inputs, *targets)
        results = []
        for index, sample in enumerate(inputs):
            # `targets` holds one list for `losses`, and none for the other methods.
            its_target = [per_sample[index : index + 1] for per_sample in targets]
            with seeded(self._draw.seed, sample.device):
                results += method([sample], *its_target)
        return results

    def _first_sample(self, image: Tensor) -> tuple[Tensor, BoxMap | None]:
        with self._preprocessing(image):
            return self._chain.first_sample(image)

    def _all_samples(
        self, images: list[Tensor], targets: list[Instances]
    ) -> tuple[list[Tensor], list[Instances]]:
        pairs = zip(images, targets, strict=True)
        samples = [sample for image, target in pairs for sample in self.samples(image, target)]
        return [image for image, _ in samples], [target for _, target in samples]

    @contextmanager
    def _preprocessing(self, image: Tensor) -> Iterator[None]:
        # Seeding from the pixels makes the host wait for a GPU, so it is skipped where nothing is random.
        may_be_random = self._chain.has_stages
        seeding = (
            seeded(self._draw.seed_for(image), image.device) if may_be_random else nullcontext()
        )
        with seeding, torch.autocast(image.device.type, enabled=False):
            yield


def mean_terms(samples: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Average each loss term over the samples of one image."""
    return {name: torch.stack([terms[name] for terms in samples]).mean() for name in samples[0]}
