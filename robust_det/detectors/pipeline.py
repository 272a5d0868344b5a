"""Defenses, adapter and objective joined up, on lists of (3, H, W) tensors in [0, 1]."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from robust_det.core.instances import Instances
from robust_det.core.randomness import derive_seed, image_seed, seeded
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.twin import Twins
from robust_det.objectives import Objective

T = TypeVar("T")

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_FP16_SCALES = (2.0**12, 2.0**4, 2.0**20)


class Step(NamedTuple):
    """What one forward and backward pass tells about an image."""

    value: Tensor
    gradient: Tensor
    detections: Instances | None


@dataclass
class Batching:
    """Shared by every variant of a pipeline, so that all of them learn from one out-of-memory error."""

    size: int


@dataclass(frozen=True)
class Pipeline:
    adapter: Adapter
    twins: Twins
    device: torch.device
    dtype: torch.dtype
    batching: Batching
    objective: Objective | None = None  # None is the training loss
    attack_losses: tuple[str, ...] | None = None
    defenses: Sequence[Callable[[Tensor], Tensor]] = ()
    preprocessing: Callable[[Tensor], Tensor] | None = None
    seed: int = 0
    tuned: bool = True
    precision: str = "fp32"
    draws: int = 4
    resizes: bool = True  # False for images that have been through `adapter.resize` already

    def detect(
        self, images: list[Tensor], draw: object = "score", tuned: bool = False
    ) -> list[Instances]:
        """By default the deployed model's answer: stock layers, full precision, and a draw no attack has seen."""

        def run(batch: list[int]) -> list[Instances]:
            with torch.no_grad(), seeded(derive_seed(self.seed, draw), self.device):
                inputs = [self.defend(images[i], draw) for i in batch]
                return [each.detections() for each in self._adapter(tuned).candidates(inputs)]

        return self._in_batches(images, run)

    def terms(self, images: list[Tensor], targets: list[Instances]) -> list[dict[str, Tensor]]:
        """Each image's named terms, attached to the graph of `images`."""

        def run(batch: list[int]) -> list[dict[str, Tensor]]:
            return self._forward([images[i] for i in batch], [targets[i] for i in batch], 0, False)[
                0
            ]

        return self._in_batches(images, run)

    def total(self, terms: dict[str, Tensor]) -> Tensor:
        chosen = (
            self.attack_losses if self.objective is None and self.attack_losses else tuple(terms)
        )
        check_loss_names(chosen, tuple(terms))
        return torch.stack([terms[name] for name in chosen]).sum()

    def step(
        self,
        images: list[Tensor],
        targets: list[Instances],
        detections: bool = False,
        gradient: bool = True,
    ) -> list[Step]:
        """The objective's value and gradient, averaged over draws where a defense is random.

        Without `gradient` there is no backward pass, and the gradients are zeros.
        """

        def run(batch: list[int]) -> list[Step]:
            mine = [images[i] for i in batch], [targets[i] for i in batch]
            if not gradient:
                with torch.no_grad():
                    return self._step(*mine, 0, detections, 1.0)
            count = self.draws if self.is_random else 1
            draws = [
                self._guarded_step(*mine, draw, detections and draw == 0) for draw in range(count)
            ]
            return [_mean(steps) for steps in zip(*draws, strict=True)]

        with torch.inference_mode(False), torch.enable_grad():
            return self._in_batches(images, run)

    def defend(self, image: Tensor, draw: object) -> Tensor:
        if self.defenses:
            with seeded(image_seed(image, self.seed, draw), self.device):
                for defense in self.defenses:
                    image = defense(image)
        return image if self.preprocessing is None else self.preprocessing(image)

    @cached_property
    def is_random(self) -> bool:
        probe = torch.linspace(0, 1, 3 * 64 * 64, device=self.device, dtype=self.dtype).view(
            3, 64, 64
        )
        first = self.defend(probe, 0) if self.defenses else None
        return first is not None and any(
            not torch.equal(first, self.defend(probe, n)) for n in range(1, 8)
        )

    def _guarded_step(
        self, images: list[Tensor], targets: list[Instances], draw: int, detect: bool
    ) -> list[Step]:
        """Where half precision underflows or overflows, try other loss scales and then full precision."""
        scales = _FP16_SCALES if self.precision == "fp16" else (1.0,)
        steps = self._step(images, targets, draw, detect, scales[0])
        if self.precision == "fp32":
            return steps
        attempts = [(self, scale) for scale in scales[1:]] + [
            (replace(self, precision="fp32"), 1.0)
        ]
        for i in range(len(steps)):
            for pipeline, scale in attempts:
                gradient = steps[i].gradient
                if gradient.isfinite().all() and gradient.count_nonzero() > gradient.numel() // 2:
                    break
                (steps[i],) = pipeline._step([images[i]], [targets[i]], draw, detect, scale)
        return steps

    def _step(
        self, images: list[Tensor], targets: list[Instances], draw: int, detect: bool, scale: float
    ) -> list[Step]:
        leaves = [image.detach().clone().requires_grad_() for image in images]
        with self._autocast():
            terms, found = self._forward(leaves, targets, draw, detect)
        values = torch.stack([self.total(each) for each in terms])
        if values.requires_grad:
            gradients = torch.autograd.grad(values.sum() * scale, leaves, materialize_grads=True)
        else:
            gradients = tuple(map(torch.zeros_like, leaves))
        return [
            Step(*step)
            for step in zip(values.detach(), (g / scale for g in gradients), found, strict=True)
        ]

    def _forward(
        self, images: list[Tensor], targets: list[Instances], draw: int, detect: bool
    ) -> tuple[list[dict[str, Tensor]], list[Any]]:
        adapter, found = self._adapter(tuned=True), [None] * len(images)
        inputs = [self.defend(image, draw) for image in images]
        with seeded(self.seed, self.device):
            if self.objective is None:
                terms = adapter.losses(inputs, targets)
                return terms, self.detect(images, draw, tuned=True) if detect else found
            candidates = adapter.candidates(inputs)
            values = [self.objective(*pair) for pair in zip(candidates, targets, strict=True)]
        if any(not isinstance(value, Tensor) or value.numel() != 1 for value in values):
            raise ValueError("an objective must return one number, as a tensor, for each image")
        terms = [{"objective": value.reshape(())} for value in values]
        return terms, [each.detections() for each in candidates] if detect else found

    def _adapter(self, tuned: bool) -> Adapter:
        adapter: Any = copy.copy(self.adapter)
        adapter.model = self.twins.get(tuned and self.tuned)
        if not self.resizes:
            adapter.resize = lambda image: image
        return adapter

    @contextmanager
    def _autocast(self) -> Iterator[None]:
        dtype = PRECISIONS[self.precision]
        with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
            yield

    def batch_key(self, height: int, width: int) -> Any:
        return self._adapter(tuned=False).batch_key(height, width)

    def _in_batches(self, images: list[Tensor], run: Callable[[list[int]], list[T]]) -> list[T]:
        """Run together only images that are padded alike, and halve the batch when memory runs out."""
        buckets = defaultdict(list)
        for index, image in enumerate(images):
            alone = self.batching.size == 1 or len(images) == 1
            buckets[None if alone else self.batch_key(*image.shape[1:])].append(index)
        results: dict[int, T] = {}
        for waiting in buckets.values():
            while waiting:
                batch = waiting[: self.batching.size]
                try:
                    results.update(zip(batch, run(batch), strict=True))
                    del waiting[: len(batch)]
                except torch.OutOfMemoryError:
                    if len(batch) == 1:
                        raise
                    self.batching.size = len(batch) // 2
        return [results[index] for index in range(len(images))]


def check_loss_names(chosen: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [name for name in chosen if name not in known]:
        raise ValueError(
            f"unknown loss {unknown[0]!r} in attack_losses; this model has {', '.join(known)}"
        )


def _mean(steps: Sequence[Step]) -> Step:
    if len(steps) == 1:
        return steps[0]
    values, gradients, found = zip(*steps, strict=True)
    return Step(torch.stack(values).mean(), torch.stack(gradients).mean(0), found[0])
