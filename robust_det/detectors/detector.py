"""Defenses, model and objective joined up, on lists of (3, H, W) tensors in [0, 1]."""

import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from robust_det.core import defaults
from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.options import Count, check_value
from robust_det.core.padded import CandidateBatch, ImageBatch, InstanceBatch
from robust_det.core.randomness import derive_seed, image_seed, seeded
from robust_det.core.targets import read_targets
from robust_det.detectors.adapter import MENDS, Adapter, Capability, capabilities_of
from robust_det.detectors.batching import Batching
from robust_det.detectors.devices import without_tf32
from robust_det.detectors.frozen import FrozenCopies
from robust_det.detectors.steps import Step, StepBatch
from robust_det.objectives import Objective, read_objective, values_of

T = TypeVar("T")
Transform = Callable[[Tensor], Tensor]

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_FP16_SCALES = (2.0**12, 2.0**4, 2.0**20)


@dataclass(frozen=True, eq=False, repr=False)
class Detector:
    """A detector as attacks see it. `RobustDetector(...).detector` gives one.

    Images are lists of (3, H, W) tensors in [0, 1] on `device`, and targets are `Instances` under
    the model's labels. An image's result never depends on the others in the list.

    Args:
        adapter: the model, behind its family's adapter.
        device: where it runs.
        objective: what `loss` and `gradients` are of.

    Examples:
        >>> detector = RobustDetector("fasterrcnn_resnet50_fpn").detector
        >>> images = [torch.rand(3, 240, 320, device=detector.device)]
        >>> targets = detector.targets([{"boxes": [[10, 20, 70, 100]], "labels": [1]}])
        >>> (gradient,) = detector.with_objective("vanish").gradients(images, targets)
    """

    adapter: Adapter
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    objective: Objective = "training"
    attack_losses: tuple[str, ...] | None = None
    defenses: Sequence[Transform] = ()
    preprocessing: Transform | None = None
    seed: int = 0
    tuned: bool = True
    precision: str = "fp32"
    draws: int = defaults.DRAWS
    resizes: bool = True  # False for images that have been through `adapter.resize` already
    through_proposals: bool = False  # see `Adapter`
    same_draws: bool = False  # a random defense draws alike for every image
    pinned: bool = False  # trusts that the caller leaves the model as it is
    about: Mapping[str, object] = field(default_factory=dict)  # how the user named it all
    batching: Batching = field(default_factory=lambda: Batching(1))
    copies: FrozenCopies = None  # type: ignore[assignment]
    on_step: Callable[[list[Instances], list[Step]], None] | None = None  # after each gradient
    traces: bool = False  # every step has detections, for `on_step` to record

    def __post_init__(self) -> None:
        if self.copies is None:
            object.__setattr__(self, "copies", FrozenCopies(self.adapter.model, self.device))
        if self.precision not in PRECISIONS:
            raise ValueError(
                f"unknown precision {self.precision!r}; use auto, {', '.join(PRECISIONS)}"
            )
        check_value(self.draws, Count, "the detector: draws")
        if self.attack_losses and self.adapter.loss_names:
            _check_loss_names(self.attack_losses, self.adapter.loss_names)

    def __repr__(self) -> str:
        return f"Detector({self.name!r}, device='{self.device}')"

    @property
    def name(self) -> str:
        return str(self.about.get("model", type(self.adapter).__name__))

    @property
    def classes(self) -> list[str | None] | None:
        """The name of each label, where the model or the caller has told them."""
        return self.adapter.classes

    @property
    def labels(self) -> range:
        return self.adapter.labels

    @property
    def dtype(self) -> torch.dtype:
        """Of the pixels: at least float32, since half precision cannot hold every 8-bit level."""
        weights = (
            each.dtype for each in self.adapter.model.parameters() if each.is_floating_point()
        )
        return torch.promote_types(next(weights, torch.float32), torch.float32)

    @property
    def capabilities(self) -> frozenset[Capability]:
        """What the adapter can do, of "detect", "candidates", "losses" and "features"."""
        return capabilities_of(self.adapter)

    def require(self, capability: Capability, purpose: str) -> None:
        if capability not in self.capabilities:
            problem = f"{purpose} needs the model's {capability}, which {self.name} does not give"
            raise ValueError(f"{problem}. {MENDS[capability]}")

    def with_objective(self, objective: object) -> "Detector":
        """The same detector, with an objective given by its name or as a function."""
        return replace(self, objective=read_objective(objective, self.classes, self.labels))

    def pin(self) -> "Detector":
        """A detector that takes the model as it is now, and does not check it again on each call."""
        self._refresh()
        return replace(self, pinned=True)

    def targets(self, y: Sequence[object]) -> list[Instances]:
        """Checked copies of torchvision's or ART's target dicts, on the device."""
        return read_targets(y, len(y), self.labels, self.device, self.dtype)

    def detect(
        self, images: list[Tensor], draw: object = "attack", fast: bool = False
    ) -> list[Instances]:
        """The deployed model's answers. `draw` names a draw of a random defense."""
        self.require("detect", "detecting")

        def run(batch: list[int]) -> list[Instances]:
            seed = derive_seed(self.seed, draw)
            with torch.no_grad(), seeded(seed, self.device), without_tf32(self.device):
                inputs = [self.defend(images[i], draw) for i in batch]
                return self._adapter(fast).detect(inputs)

        return self._in_batches(images, run)

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        """Boxes and logits before thresholding and NMS, attached to the graph of `images`."""
        return self._attached("candidates", images)

    def features(self, images: list[Tensor]) -> list[list[Tensor]]:
        """Each image's backbone maps, attached to the graph of `images`."""
        return self._attached("features", images, PRECISIONS[self.precision])

    def losses(self, images: list[Tensor], targets: list[Instances]) -> list[dict[str, Tensor]]:
        """Each image's named terms of the objective, attached to the graph of `images`."""

        def run(batch: list[int]) -> list[dict[str, Tensor]]:
            mine = _padded(images, targets, batch)
            if self.objective == "training":
                return self._training_losses(*mine, 0)
            return [{"objective": value} for value in self._forward(*mine, 0)[0]]

        return self._in_batches(images, run)

    def total(self, terms: Mapping[str, Tensor]) -> Tensor:
        """The sum of one image's terms that attacks maximise."""
        chosen = (self.objective == "training" and self.attack_losses) or tuple(terms)
        _check_loss_names(chosen, tuple(terms))
        return torch.stack([terms[name] for name in chosen]).sum()

    def gradients(self, images: list[Tensor], targets: list[Instances]) -> list[Tensor]:
        """The objective's gradient at each image."""
        return [step.gradient for step in self.step(images, targets)]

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
            pixels, objects = _padded(images, targets, batch)
            steps = self.step_batch(pixels, objects, detections or self.traces, gradient)
            return steps.each(pixels.shapes)

        with torch.inference_mode(False):
            steps = self._in_batches(images, run)
        if gradient and self.on_step is not None:
            self.on_step(targets, steps)
        return steps

    def step_batch(
        self, images: ImageBatch, targets: InstanceBatch, detections: bool, gradient: bool
    ) -> StepBatch:
        """`step` for one batch of a pinned detector: images that share a `batch_key`, and fit."""
        with torch.inference_mode(False), torch.set_grad_enabled(gradient):
            if not gradient and "candidates" not in self.capabilities:
                return StepBatch.without_gradient(images, self.detect(images.each()))
            if not gradient:
                return self._step(images, targets, 0, detections, 1.0)
            draws = range(self.draws if self.is_random else 1)
            steps = [self._guarded_step(images, targets, n, detections and n == 0) for n in draws]
            return StepBatch.mean(steps)

    def defend(self, image: Tensor, draw: object) -> Tensor:
        """The image as the model gets it."""
        if self.defenses:
            seed = self.seed, draw
            own = derive_seed(*seed) if self.same_draws else image_seed(image, *seed)
            with seeded(own, self.device):
                for defense in self.defenses:
                    image = defense(image)
        return image if self.preprocessing is None else self.preprocessing(image)

    @cached_property
    def is_random(self) -> bool:
        """Whether a defense is."""
        if not self.defenses:
            return False
        probe = torch.linspace(0, 1, 3 * 64 * 64, device=self.device, dtype=self.dtype)
        draws = (self.defend(probe.view(3, 64, 64), draw) for draw in range(8))
        first = next(draws)
        return any(not torch.equal(first, other) for other in draws)

    def batch_key(self, height: int, width: int) -> Hashable:
        """Images with equal keys may share a batch."""
        return self.batching.limit > 1 and self._adapter(fast=False).batch_key(height, width)

    def _attached(
        self, capability: Capability, images: list[Tensor], half: torch.dtype | None = None
    ) -> list:
        self.require(capability, "this attack")

        def run(batch: list[int]) -> list:
            inputs = [self.defend(images[i], 0) for i in batch]
            work = getattr(self._adapter(fast=True, half=half), capability)
            with seeded(self.seed, self.device), self._autocast(half):
                return work(inputs)

        return self._in_batches(images, run)

    def _guarded_step(
        self, images: ImageBatch, targets: InstanceBatch, draw: int, detect: bool
    ) -> StepBatch:
        """Where float16 underflows or overflows, try other loss scales and then float32."""
        if self.precision != "fp16":  # the others have float32's range
            return self._step(images, targets, draw, detect, 1.0)
        batch = self._step(images, targets, draw, detect, _FP16_SCALES[0])
        attempts = [(self, scale) for scale in _FP16_SCALES[1:]]
        for detector, scale in [*attempts, (replace(self, precision="fp32"), 1.0)]:
            if not (failed := self._failed(batch.gradient, images)):
                break
            steps = batch.each(images.shapes)
            for i in failed:
                image, target = _padded(images.each(), targets.given, [i])
                (steps[i],) = detector._step(image, target, draw, detect, scale).each(image.shapes)
            batch = StepBatch.of(steps)
        return batch

    def _failed(self, gradients: Tensor, images: ImageBatch) -> list[int]:
        # A strong downscale reads only some pixels, and the others rightly have no gradient.
        resize, read = self._adapter(fast=False).resize, {}
        for shape in set(images.shapes):
            read[shape] = min(resize(gradients.new_zeros(shape)).numel(), math.prod(shape))
        counts = gradients.count_nonzero((1, 2, 3)) * gradients.isfinite().flatten(1).all(1)
        return [
            i for i, count in enumerate(counts.tolist()) if count <= read[images.shapes[i]] // 2
        ]

    def _step(
        self, images: ImageBatch, targets: InstanceBatch, draw: int, detect: bool, scale: float
    ) -> StepBatch:
        leaf = images.pixels.detach().clone().requires_grad_()
        half = PRECISIONS[self.precision]
        values, candidates = self._forward(replace(images, pixels=leaf), targets, draw, half)
        if values.requires_grad:
            (gradient,) = torch.autograd.grad(values.sum() * scale, leaf, materialize_grads=True)
        else:
            gradient = torch.zeros_like(leaf)
        found = None
        if detect and candidates is not None:
            found = candidates.detections()
        elif detect:
            found = InstanceBatch.of(self.detect(images.each(), draw, fast=True))
        return StepBatch(values.detach(), gradient / scale, found)

    def _forward(
        self, images: ImageBatch, targets: InstanceBatch, draw: int, half: torch.dtype | None = None
    ) -> tuple[Tensor, CandidateBatch | None]:
        if self.objective == "training":
            losses = self._training_losses(images, targets, draw, half)
            return torch.stack([self.total(terms) for terms in losses]), None
        self.require("candidates", "a gradient")
        adapter = self._adapter(fast=True, half=half)
        if self.defenses or self.preprocessing is not None:
            images = ImageBatch.of([self.defend(image, draw) for image in images.each()])
        with seeded(self.seed, self.device):
            with self._autocast(half):
                candidates = adapter.candidate_batch(images)
            return values_of(self.objective, candidates, targets), candidates

    def _training_losses(
        self, images: ImageBatch, targets: InstanceBatch, draw: int, half: torch.dtype | None = None
    ) -> list[dict[str, Tensor]]:
        self.require("losses", "a gradient")
        adapter = self._adapter(fast=True, half=half)
        inputs = [self.defend(image, draw) for image in images.each()]
        with seeded(self.seed, self.device), self._autocast(half):
            return adapter.losses(inputs, targets.each())

    def _adapter(self, fast: bool, half: torch.dtype | None = None) -> Adapter:
        adapter = copy.copy(self.adapter)
        adapter.model = self.copies.fast(half) if fast and self.tuned else self.copies.stock()
        adapter.through_proposals = self.through_proposals
        if not self.resizes:
            adapter.resize = lambda image: image  # type: ignore[method-assign]
        return adapter

    def _autocast(self, half: torch.dtype | None) -> torch.autocast:
        return torch.autocast(self.device.type, half, enabled=half is not None)

    def _refresh(self) -> None:
        if not self.pinned:
            self.copies.refresh()

    def _in_batches(self, images: list[Tensor], run: Callable[[list[int]], list[T]]) -> list[T]:
        self._refresh()
        keys = [len(images) > 1 and self.batch_key(*image.shape[1:]) for image in images]
        return self.batching.run(keys, run)


def _padded(
    images: Sequence[Tensor], targets: Sequence[Instances], rows: list[int]
) -> tuple[ImageBatch, InstanceBatch]:
    return ImageBatch.of([images[i] for i in rows]), InstanceBatch.of([targets[i] for i in rows])


def _check_loss_names(chosen: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [name for name in chosen if name not in known]:
        raise ValueError(
            f"unknown loss {unknown[0]!r} in attack_losses; this model has {', '.join(known)}"
        )
