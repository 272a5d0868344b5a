"""`Detector` joins the defenses, the model and the objective. Images are (3, H, W) in [0, 1]."""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from robust_det.core import defaults
from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.options import SmallCount, check_value
from robust_det.core.padded import CandidateBatch, ImageBatch, InstanceBatch, stack
from robust_det.core.randomness import derive_seed, seeded
from robust_det.core.targets import read_targets
from robust_det.defenses import describe_defense
from robust_det.defenses.stage import Sample, Stage
from robust_det.defenses.straight_through import recording_approximations
from robust_det.detectors.adapter import Capability
from robust_det.detectors.defended import PRECISIONS, DefendedModel, Images
from robust_det.detectors.devices import without_tf32
from robust_det.detectors.inspection import (
    missed_objects,
    outputs_vary,
)
from robust_det.detectors.steps import Step, StepBatch, StepWatcher
from robust_det.detectors.wrappers.modules import ModuleAdapter
from robust_det.objectives import Objective, read_objective, values_of

T = TypeVar("T")

_FP16_SCALES = (2.0**12, 2.0**4, 2.0**20)


class Overrides(Protocol):
    """The methods of ART's estimator that a user's subclass has replaced."""

    @property
    def overridden(self) -> frozenset[str]: ...

    def detect(self, detector: "Detector", image: Tensor, draw: object) -> Instances: ...

    def views(
        self, detector: "Detector", image: Tensor, target: Instances, draw: object
    ) -> list[Sample]: ...

    def gradient(self, detector: "Detector", image: Tensor, target: Instances) -> Tensor: ...


@dataclass(frozen=True, eq=False, repr=False)
class Detector(DefendedModel):
    """A detector as attacks see it. `RobustDetector(...).detector` gives one.

    Images are lists of (3, H, W) tensors in [0, 1] on `device`, and targets are `Instances` under
    the model's labels. An image's result never depends on the others in the list.

    Args:
        adapter: the model, behind its family's adapter.
        device: where it runs.
        objective: the function that attacks maximise, and that `gradients` differentiates.

    Examples:
        >>> detector = RobustDetector("fasterrcnn_resnet50_fpn").detector
        >>> images = [torch.rand(3, 240, 320, device=detector.device)]
        >>> targets = detector.targets([{"boxes": [[10, 20, 70, 100]], "labels": [1]}])
        >>> (gradient,) = detector.with_objective("vanish").gradients(images, targets)
    """

    objective: Objective = "training"
    attack_losses: tuple[str, ...] | None = None
    overrides: Overrides | None = None
    threshold: float = defaults.THRESHOLD  # the score at which a targeted attack succeeds
    restores_boxes: bool = True  # map boxes back if a preprocessor has moved them
    chose_precision: bool = False  # chosen by timing, so a resumed run uses the stored one
    draws: int = defaults.DRAWS
    watchers: Sequence[StepWatcher] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_value(self.draws, SmallCount, "draws")
        if self.attack_losses and self.adapter.loss_names:
            _check_loss_names(self.attack_losses, self.adapter.loss_names)

    def __repr__(self) -> str:
        return f"Detector({self.name!r}, device='{self.device}')"

    @property
    def setup(self) -> "Detector":
        """The model and the options that decide how it is run."""
        return self

    def with_setup(self, **changes: Any) -> "Detector":
        """Return the same detector with these fields of its setup changed."""
        return replace(self, **changes)

    def with_objective(self, objective: object) -> "Detector":
        """Return the same detector with another objective, given by name or as a function."""
        return replace(self, objective=read_objective(objective, self.classes, self.labels))

    def behind(
        self,
        defenses: Iterable[Any],
        channels_first: bool = True,
        clip_values: tuple[float, float] = (0.0, 1.0),
        applies: str = "apply_predict",
    ) -> "Detector":
        """Return the detector with these of ART's preprocessors after its own defenses."""
        added = [each for each in defenses if getattr(each, applies)]
        stages = [*self.defenses, *(Stage(each, channels_first, clip_values) for each in added)]
        names = [*self.about.get("defenses", ()), *map(describe_defense, added)]
        about = {**self.about, "defenses": names}
        return replace(self, defenses=stages, tried_defenses={}, about=about)

    def watched_by(self, watcher: StepWatcher) -> "Detector":
        return replace(self, watchers=(*self.watchers, watcher))

    def pin(self) -> "Detector":
        """Return a detector that assumes the model stays as it is, and skips the check on each call."""
        self._refresh()
        return replace(self, pinned=True)

    def targets(self, y: Sequence[object]) -> list[Instances]:
        """Validate torchvision's or ART's target dicts, and return copies on the device."""
        return read_targets(y, len(y), self.labels, self.device, self.dtype)

    def detect(
        self, images: list[Tensor], draw: object = "attack", fast: bool = False
    ) -> list[Instances]:
        """Return the deployed model's detections. `draw` seeds a random model or defense."""
        self.require("detect", "detecting")
        for watcher in self.watchers:
            watcher.on_detect(images)
        if own := self._overriding("predict"):
            return [self._through(own.detect, image.detach(), draw, draw=draw) for image in images]

        def run(batch: list[int]) -> list[Instances]:
            mine = [images[i] for i in batch]
            adapter = self._tiled(self._adapter(self.gradient_path(mine) if fast else None, fast))
            with torch.no_grad(), without_tf32(self.device):
                inputs, maps = zip(
                    *(self._first_sample(image, draw) for image in mine), strict=True
                )
                found = self._seeded(
                    adapter.detect, mine, inputs, draw=draw, seed=derive_seed(self.seed, draw)
                )
            pairs = zip(found, maps, strict=True)
            return [
                each.with_boxes(back) if back and self.restores_boxes else each
                for each, back in pairs
            ]

        return self._in_batches(images, run)

    def detect_draws(
        self, images: list[Tensor], purpose: str, count: int | None = None
    ) -> list[list[Instances]]:
        """Detect `count` times with different seeds. The default is once, unless anything is random."""
        if count is None:
            count = defaults.SCORED_DRAWS if self._is_random_on(images) else 1
        return [self.detect(images, (purpose, n) if n else purpose) for n in range(count)]

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        """Return boxes and logits before thresholding and NMS, attached to the graph of `images`."""
        found, maps = self._attached("candidates", images), [None] * len(images)
        if self._has_stages:
            with torch.no_grad():
                maps = [self._first_sample(image, 0)[1] for image in images]  # type: ignore[misc]
        return [
            each.with_boxes(back) if back else each for each, back in zip(found, maps, strict=True)
        ]

    def features(self, images: list[Tensor]) -> list[list[Tensor]]:
        """Return each image's backbone feature maps, attached to the graph of `images`."""
        return self._attached("features", images, PRECISIONS[self.precision])

    def losses(self, images: list[Tensor], targets: list[Instances]) -> list[dict[str, Tensor]]:
        """Return each image's named terms of the objective, attached to the graph of `images`."""
        images = list(map(self._watched, images))

        def run(batch: list[int]) -> list[dict[str, Tensor]]:
            mine = _padded(images, targets, batch)
            if self.objective == "training":
                return self._training_losses(*mine, 0)
            return [{"objective": value} for value in self._forward(*mine, 0)[0]]

        return self._in_batches(images, run)

    def total(self, terms: Mapping[str, Tensor]) -> Tensor:
        """Sum those of one image's loss terms that attacks maximise."""
        chosen = (self.objective == "training" and self.attack_losses) or tuple(terms)
        _check_loss_names(chosen, tuple(terms))
        return torch.stack([terms[name] for name in chosen]).sum()

    def gradients(self, images: list[Tensor], targets: list[Instances]) -> list[Tensor]:
        """Return the objective's gradient at each image."""
        return [step.gradient for step in self.step(images, targets)]

    def step(
        self,
        images: list[Tensor],
        targets: list[Instances],
        detections: bool = False,
        gradient: bool = True,
    ) -> list[Step]:
        """Return the objective's value and gradient, averaged over draws if anything is random.

        Without `gradient` there is no backward pass, and the gradients are zeros.
        """
        detections = detections or any(each.wants_detections for each in self.watchers)

        def run(batch: list[int]) -> list[Step]:
            pixels, objects = _padded(images, targets, batch)
            steps = self._mean_step(pixels, objects, detections, gradient)
            return steps.each(pixels.shapes)

        with torch.inference_mode(False):
            steps = self._in_batches(images, run)
        for watcher in self.watchers if gradient else ():
            watcher.on_step(images, targets, steps)
        return steps

    def step_batch(
        self, images: ImageBatch, targets: InstanceBatch, detections: bool, gradient: bool
    ) -> StepBatch:
        """Run `step` on one batch of a pinned detector. The images must share a `batch_key` and fit in memory."""
        step = self._mean_step(images, targets, detections, gradient)
        for watcher in self.watchers if gradient else ():
            watcher.on_step(images.each(), targets.each(), step.each(images.shapes))
        return step

    def _mean_step(
        self, images: ImageBatch, targets: InstanceBatch, detections: bool, gradient: bool
    ) -> StepBatch:
        with torch.inference_mode(False), torch.set_grad_enabled(gradient):
            if not gradient and "candidates" not in self.capabilities:
                return StepBatch.without_gradient(images, self.detect(images.each()))
            if gradient and (own := self._overriding("loss_gradient")):
                pairs = zip(images.each(), targets.each(), strict=True)
                gradients = [self._through(own.gradient, x.detach(), y) for x, y in pairs]
                with torch.no_grad():
                    return self._step(images, targets, 0, detections, 1.0)._replace(
                        gradient=stack(gradients)
                    )
            draws = range(self.draws if self._is_random_on(images.each) else 1)
            if not gradient:
                return StepBatch.mean(
                    [self._step(images, targets, n, detections, 1.0) for n in draws]
                )
            return StepBatch.mean(
                [self._guarded_step(images, targets, n, detections) for n in draws]
            )

    def _overriding(self, method: str) -> Overrides | None:
        return self.overrides if self.overrides and method in self.overrides.overridden else None

    def _through(
        self, override: Callable[..., T], image: Tensor, *arguments: object, draw: object = "attack"
    ) -> T:
        with seeded(self._own_seed(image, draw, "override"), self.device):
            return override(self, image, *arguments)

    def _is_random_on(self, images: Images) -> bool:
        if super()._is_random_on(images):
            return True
        if (own := self._overriding("predict")) is None:
            return False

        def find(image: Tensor) -> bool:
            return outputs_vary(lambda: (own.detect(self, image, 0), image[:0, 0, 0]), self.device)

        if self.tried_defenses.get("overrides") is None:
            self.tried_defenses["overrides"] = self._tried(find, images)
        return bool(self.tried_defenses["overrides"])

    def batch_key(self, height: int, width: int) -> Hashable:
        """Return a key for the image size. Images with equal keys may share a batch."""
        # An override may call the model more often for one image than for another.
        return object() if self._overriding("predict") else super().batch_key(height, width)

    def undefended(self) -> "Detector":
        """Return the detector without its defenses, and without the user's code around the model."""
        if self._overriding("predict") and replace(self, defenses=()).approximated_steps():
            return replace(self, overrides=None).undefended()
        wrapper = self._adapter(self.gradient_path())
        if not isinstance(wrapper, ModuleAdapter):
            return replace(self, defenses=())
        adapter = self.adapter.undefended()
        return replace(self, defenses=(), adapter=adapter, copies=None, pinned=False).pin()  # type: ignore[arg-type]

    def approximated_steps(self) -> list[str]:
        """List the steps that the gradient crosses straight-through, as seen on the first example."""
        path = self.gradient_path()
        may_hide = self.defenses or self.preprocessing or path.has_user_code or self.overrides
        if path.is_blocked or path.is_service or not may_hide:
            return []
        exact = replace(self, objective=missed_objects, draws=1, watchers=())
        (nothing,) = self.targets([{"boxes": [], "labels": []}])
        with recording_approximations() as steps:
            for image in self.examples[:1]:
                with suppress(Exception):  # the run will hit the same error, and report it
                    exact.gradients([image], [nothing])
        return sorted(steps)

    def _attached(
        self, capability: Capability, images: list[Tensor], half: torch.dtype | None = None
    ) -> list:
        self.require(capability, "this attack")
        images = list(map(self._watched, images))

        def run(batch: list[int]) -> list:
            mine = [images[i] for i in batch]
            inputs = [self.defend(image, 0) for image in mine]
            with self._differentiating(mine, half) as adapter:
                work = getattr(adapter, capability)
                return self._seeded(work, mine, inputs, draw=0, seed=self.seed)

        return self._in_batches(images, run)

    def _watched(self, image: Tensor) -> Tensor:
        """Hook the image, so that each `StepWatcher` is told of any gradient that reaches it."""
        if self.watchers and image.requires_grad and torch.is_grad_enabled():
            image = image.view_as(image)
            for watcher in self.watchers:
                image.register_hook(partial(watcher.on_backward, image.detach()))
        return image

    def _guarded_step(
        self, images: ImageBatch, targets: InstanceBatch, draw: int, detect: bool
    ) -> StepBatch:
        """Take a step. If float16 underflows or overflows, retry with other loss scales, then in float32."""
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
        resize, read = self._adapter().resize, {}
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
            # On this thread: a tile's backward pass takes a lock that the caller may hold already.
            with torch.autograd.set_multithreading_enabled(False):
                total = values.sum() * scale
                (gradient,) = torch.autograd.grad(total, leaf, materialize_grads=True)
        else:
            gradient = torch.zeros_like(leaf)
        found = None
        if detect and candidates is not None and not self.overrides:
            found = candidates.detections()
        elif detect:
            found = InstanceBatch.of(self.detect(images.each(), draw, fast=True))
        return StepBatch(values.detach(), gradient if scale == 1 else gradient / scale, found)

    def _forward(
        self, images: ImageBatch, targets: InstanceBatch, draw: int, half: torch.dtype | None = None
    ) -> tuple[Tensor, CandidateBatch | None]:
        if self.objective == "training":
            losses = self._training_losses(images, targets, draw, half)
            return torch.stack([self.total(terms) for terms in losses]), None
        self.require("candidates", "a gradient")
        inputs, objects, count = images, targets, 1
        if self.defenses or self.preprocessing or self._overriding("predict"):
            samples, moved, count = self._all_samples(images, targets, draw)
            inputs = ImageBatch.of(samples)
            if count > 1 or not all(map(operator.is_, moved, targets.given)):
                objects = InstanceBatch.of(moved)
        with self._differentiating(images.each, half) as adapter:
            if self._model_is_random(images.each) or list(inputs.shapes) != list(images.shapes):
                work, given = adapter.candidates, (images.each(), inputs.each())
                candidates = CandidateBatch.of(
                    self._seeded(work, *given, draw=draw, seed=self.seed)
                )
            else:
                with seeded(self.seed, self.device):
                    candidates = adapter.candidate_batch(inputs)
        with seeded(self.seed, self.device):
            values = values_of(self.objective, candidates, objects)
        if objects is targets:
            return values, candidates
        return values.view(-1, count).mean(1), None  # those candidates are in other frames

    def _training_losses(
        self, images: ImageBatch, targets: InstanceBatch, draw: int, half: torch.dtype | None = None
    ) -> list[dict[str, Tensor]]:
        self.require("losses", "a gradient")
        inputs, objects, count = self._all_samples(images, targets, draw)
        with self._differentiating(images.each, half) as adapter:
            given = images.each(), inputs, objects
            losses = self._seeded(adapter.losses, *given, draw=draw, seed=self.seed)
        if count == 1:
            return losses
        groups = (losses[start : start + count] for start in range(0, len(losses), count))
        return [
            {name: torch.stack([each[name] for each in own]).mean() for name in own[0]}
            for own in groups
        ]

    def _all_samples(
        self, images: ImageBatch, targets: InstanceBatch, draw: int
    ) -> tuple[list[Tensor], list[Instances], int]:
        """Return all images' samples as one list, their ground truth, and the number of samples per image."""
        each = []
        for image, target in zip(images.each(), targets.each(), strict=True):
            views = [(image, target)]
            if own := self._overriding("predict"):
                views = self._through(own.views, image, target, draw, draw=draw)
            each.append([sample for view in views for sample in self.samples(*view, draw)])
        inputs, objects = zip(*chain(*each), strict=True)
        return list(inputs), list(objects), len(each[0])


def _padded(
    images: Sequence[Tensor], targets: Sequence[Instances], rows: list[int]
) -> tuple[ImageBatch, InstanceBatch]:
    return ImageBatch.of([images[i] for i in rows]), InstanceBatch.of([targets[i] for i in rows])


def _check_loss_names(chosen: Sequence[str], known: Sequence[str]) -> None:
    if unknown := [name for name in chosen if name not in known]:
        raise ValueError(
            f"unknown loss {unknown[0]!r} in attack_losses; this model has {', '.join(known)}"
        )
