"""The base class of adapters that wrap another, and the forward and backward pass that they share."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.padded import CandidateBatch, ImageBatch, InstanceBatch
from robust_det.core.randomness import derive_seed, image_seed, seeded
from robust_det.core.shapes import IouType
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.devices import without_tf32
from robust_det.detectors.steps import Step, StepBatch
from robust_det.objectives import Objective, values_of
from robust_det.objectives.similarity import with_nearest

Losses = list[dict[str, Tensor]]


class Draw(NamedTuple):
    """One sample of a random model or defense.

    Args:
        seed: the detector's seed.
        name: tells this sample from the others.
        is_shared: whether all images get the same random numbers.
    """

    seed: int
    name: object
    is_shared: bool = False

    def seed_for(self, image: Tensor, *purpose: object) -> int:
        """Derive a seed from the pixels, so that it does not depend on the other images or their order."""
        parts = self.seed, self.name, *purpose
        return derive_seed(*parts) if self.is_shared else image_seed(image, *parts)


@dataclass(frozen=True)
class Request:
    """What a step is to compute.

    Args:
        objective: the function to evaluate, or "training" for the model's losses.
        attack_losses: the training losses that are summed, or None for all.
        seed: for whatever the model's loss samples, such as its regions.
        detections: whether to return the detections too.
        gradient: whether to run the backward pass. Without it, the gradient is zeros.
        loss_scale: multiplies the objective during the backward pass.
    """

    objective: Objective
    attack_losses: Sequence[str] | None
    seed: int
    detections: bool = False
    gradient: bool = True
    loss_scale: float = 1.0

    def total(self, terms: Mapping[str, Tensor]) -> Tensor:
        """Sum those of one image's loss terms that attacks maximise."""
        names: Sequence[str] = tuple(terms)
        if self.objective == "training" and self.attack_losses:
            names = self.attack_losses
        check_loss_names(names, tuple(terms))
        return torch.stack([terms[name] for name in names]).sum()


class WrappingAdapter(Adapter):
    """Passes every call on to `inner`. A subclass overrides the calls that it changes."""

    def __init__(self, inner: Adapter) -> None:
        super().__init__(inner.model, classes=0)
        self.inner = inner

    def batch_key(self, height: int, width: int) -> Hashable:
        return self.inner.batch_key(height, width)

    def resize(self, image: Tensor) -> Tensor:
        return self.inner.resize(image)

    def detect(self, images: list[Tensor]) -> list[Instances]:
        return self.inner.detect(images)

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        return self.inner.candidates(images)

    def features(self, images: list[Tensor]) -> list[list[Tensor]]:
        return self.inner.features(images)

    def losses(self, images: list[Tensor], targets: list[Instances]) -> Losses:
        return self.inner.losses(images, targets)

    def steps(self, images: list[Tensor], targets: list[Instances], request: Request) -> list[Step]:
        """Run `step` on images that may share a batch, and return each one's result."""
        batch = ImageBatch.of(images)
        return self.step(batch, InstanceBatch.of(targets), request).each(batch.shapes)

    def terms(self, images: list[Tensor], targets: list[Instances], request: Request) -> Losses:
        """Return the named terms of each image's objective."""
        if request.objective == "training":
            return self.losses(images, targets)
        values, _ = self.evaluate(ImageBatch.of(images), InstanceBatch.of(targets), request)
        return [{"objective": value} for value in values]

    def step(self, images: ImageBatch, targets: InstanceBatch, request: Request) -> StepBatch:
        """Evaluate the objective on each image, and take its gradient at the pixels."""
        pixels = images.pixels.detach().clone().requires_grad_(request.gradient)
        gradient = None
        with torch.set_grad_enabled(request.gradient), without_tf32(pixels.device):
            values, candidates = self.evaluate(replace(images, pixels=pixels), targets, request)
            if values.requires_grad:
                # On this thread, because a tile's backward pass takes a lock that is held already.
                with torch.autograd.set_multithreading_enabled(False):
                    total = values.sum() * request.loss_scale
                    (gradient,) = torch.autograd.grad(total, pixels, allow_unused=True)
            detections = self._detections(images, candidates, request)
        iou_type: IouType = getattr(request.objective, "iou_type", "bbox")
        if iou_type != "bbox" and detections and candidates:
            with torch.no_grad():
                detections = with_nearest(iou_type, detections, candidates, targets)
        if gradient is None:
            gradient = torch.zeros_like(pixels)
        elif request.loss_scale != 1:
            gradient = gradient / request.loss_scale
        return StepBatch(values.detach(), gradient, detections)

    def evaluate(
        self, images: ImageBatch, targets: InstanceBatch, request: Request
    ) -> tuple[Tensor, CandidateBatch | None]:
        """Return each image's objective, and the candidates if they are in the image's own frame."""
        with seeded(request.seed, images.pixels.device):
            if request.objective == "training":
                losses = self.losses(images.each(), targets.each())
                return torch.stack([request.total(terms) for terms in losses]), None
            candidates = self.candidate_batch(images)
            return values_of(request.objective, candidates, targets), candidates

    @torch.no_grad()
    def _detections(
        self, images: ImageBatch, candidates: CandidateBatch | None, request: Request
    ) -> InstanceBatch | None:
        if not request.detections:
            return None
        if candidates is not None:
            return candidates.detections()
        with seeded(request.seed, images.pixels.device):
            return InstanceBatch.of(self.detect(images.each()))


def check_loss_names(chosen: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [name for name in chosen if name not in known]:
        raise ValueError(
            f"unknown loss {unknown[0]!r} in attack_losses; this model has {', '.join(known)}"
        )
