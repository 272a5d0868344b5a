"""`Detector` joins a model's stack of adapters with an objective. Images are (3, H, W) in [0, 1]."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import TypeVar

import torch
from art.defences.preprocessor.preprocessor import Preprocessor
from torch import Tensor

from robust_det.core import defaults
from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.padded import ImageBatch, InstanceBatch
from robust_det.core.randomness import derive_seed, seeded
from robust_det.core.shapes import SHAPE_NAMES, IouType
from robust_det.core.targets import read_targets
from robust_det.defenses import describe_defense
from robust_det.defenses.stage import Sample, Stage
from robust_det.defenses.straight_through import recording_approximations
from robust_det.detectors.adapter import Adapter, Capability
from robust_det.detectors.devices import Batching, without_tf32
from robust_det.detectors.frozen import FrozenCopies
from robust_det.detectors.inspection import GradientPath, missed_objects
from robust_det.detectors.stack.base import Draw, Losses, Request, WrappingAdapter, check_loss_names
from robust_det.detectors.stack.black_box import BlackBox
from robust_det.detectors.stack.building import (
    batch_key,
    differentiable_stack,
    scoring_stack,
    step_stack,
)
from robust_det.detectors.stack.defended import Defended
from robust_det.detectors.stack.findings import Findings
from robust_det.detectors.stack.setup import PRECISIONS as PRECISIONS
from robust_det.detectors.stack.setup import DetectorSetup
from robust_det.detectors.steps import Step, StepBatch, StepWatcher
from robust_det.detectors.wrappers.user_code import trying_user_code
from robust_det.objectives import Objective, read_objective

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Detector:
    """A detector as attacks see it. `RobustDetector(...).detector` gives one.

    Images are lists of (3, H, W) tensors in [0, 1] on `device`, and targets are `Instances` under
    the model's labels. An image's result never depends on the others in the list.

    Args:
        adapter: the model, behind its family's adapter.
        device: where it runs.
        objective: the function that attacks maximise, and that `gradients` differentiates.
        setup: in place of `adapter` and `device`, with all that the stack of adapters is built from.
        attack_losses: the training losses that are summed, or None for all.
        threshold: the score at which a targeted attack succeeds.
        seed: for everything that is random.
        batching: how many images run at once.
        watchers: are told of each call.

    Examples:
        >>> detector = RobustDetector("fasterrcnn_resnet50_fpn").detector
        >>> images = [torch.rand(3, 240, 320, device=detector.device)]
        >>> targets = detector.targets([{"boxes": [[10, 20, 70, 100]], "labels": [1]}])
        >>> (gradient,) = detector.with_objective("vanish").gradients(images, targets)
    """

    setup: DetectorSetup
    objective: Objective
    attack_losses: Sequence[str] | None
    threshold: float
    seed: int
    batching: Batching
    watchers: Sequence[StepWatcher]

    def __init__(
        self,
        adapter: Adapter | None = None,
        device: torch.device | str = "cpu",
        objective: Objective = "training",
        *,
        setup: DetectorSetup | None = None,
        attack_losses: Sequence[str] | None = None,
        threshold: float = defaults.THRESHOLD,
        seed: int = 0,
        batching: Batching | None = None,
        watchers: Sequence[StepWatcher] = (),
    ) -> None:
        if setup is None:
            assert adapter is not None, "give an adapter"
            setup = DetectorSetup.of(adapter, torch.device(device))
        if attack_losses and setup.adapter.loss_names:
            of_shapes = [f"loss_{SHAPE_NAMES[kind]}" for kind in setup.adapter.iou_types or ()]
            check_loss_names(attack_losses, [*setup.adapter.loss_names, *of_shapes])
        vars(self).update(
            setup=setup,
            objective=objective,
            attack_losses=attack_losses,
            threshold=threshold,
            seed=seed,
            batching=batching or Batching(1),
            watchers=watchers,
        )

    def __repr__(self) -> str:
        return f"Detector({self.name!r}, device='{self.device}')"

    # Running the model.

    def targets(self, y: Sequence[object]) -> list[Instances]:
        """Validate torchvision's or ART's target dicts, and return copies on the device."""
        return read_targets(y, len(y), self.labels, self.device, self.dtype, self.may_have_shapes)

    def detect(
        self, images: list[Tensor], draw: object = "attack", fast: bool = False
    ) -> list[Instances]:
        """Return the deployed model's detections.

        `draw` seeds a random model or defense. With `fast`, they come from the layers that
        gradients go through, which is close enough to steer an attack but not to score one.
        """
        self._refresh()
        for watcher in self.watchers:
            watcher.on_detect(images)
        build = differentiable_stack if fast and not self.setup.black_box else scoring_stack
        stack = build(
            replace(self.setup, precision="fp32"), images[: self.batching.limit], self._draw(draw)
        )
        with torch.no_grad():
            results = self._in_batches(stack.detect, images, seed=derive_seed(self.seed, draw))
        if self.setup.iou_types:
            return [detections.compact() for detections in results]
        return results

    def detect_draws(
        self, images: list[Tensor], purpose: str, count: int | None = None
    ) -> list[list[Instances]]:
        """Detect `count` times with different seeds. The default is once, unless anything is random."""
        if count is None:
            count = defaults.SCORED_DRAWS if Findings(self.setup, images).is_random else 1
        draws = [purpose, *((purpose, number) for number in range(1, count))]
        return [self.detect(images, draw) for draw in draws]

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
        self._refresh()
        detections = detections or any(watcher.wants_detections for watcher in self.watchers)
        with torch.inference_mode(False):
            stack = self._step_stack(images, gradient)
            run = partial(stack.steps, request=self._request(detections, gradient))
            steps = self.batching.map(run, self._batch_keys(images), images, targets)
        if gradient:
            for watcher in self.watchers:
                watcher.on_step(images, targets, steps)
        return steps

    def step_batch(
        self, images: ImageBatch, targets: InstanceBatch, detections: bool, gradient: bool
    ) -> StepBatch:
        """Run `step` on one batch of a pinned detector. The images must share a `batch_key` and fit in memory."""
        with torch.inference_mode(False):
            stack = self._step_stack([images.first()], gradient)
            step = stack.step(images, targets, self._request(detections, gradient))
        if gradient:
            for watcher in self.watchers:
                watcher.on_step(images.each(), targets.each(), step.each(images.shapes))
        return step

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        """Return boxes and logits before thresholding and NMS, attached to the graph of `images`."""
        stack = self._attached_stack("candidates", images, "fp32")
        return self._in_batches(stack.candidates, self._watched(images), seed=self.seed)

    def features(self, images: list[Tensor]) -> list[list[Tensor]]:
        """Return each image's backbone feature maps, attached to the graph of `images`."""
        stack = self._attached_stack("features", images, self.setup.precision)
        return self._in_batches(stack.features, self._watched(images), seed=self.seed)

    def losses(self, images: list[Tensor], targets: list[Instances]) -> Losses:
        """Return each image's named terms of the objective, attached to the graph of `images`."""
        stack = self._attached_stack(self._objective_needs, images, "fp32")
        run = partial(stack.terms, request=self._request())
        return self._in_batches(run, self._watched(images), targets, seed=self.seed)

    def total(self, terms: Mapping[str, Tensor]) -> Tensor:
        """Sum those of one image's loss terms that attacks maximise."""
        return self._request().total(terms)

    def samples(self, image: Tensor, target: Instances, draw: object) -> list[Sample]:
        """Return the preprocessed image with its ground truth. ART's EoT gives several such samples."""
        chain = replace(self.setup, overrides=None).chain
        return Defended(self.adapter, chain, self._draw(draw)).samples(image, target)

    def batch_key(self, height: int, width: int) -> Hashable:
        """Return a key for the image size. Images with equal keys may share a batch."""
        return batch_key(self.setup, height, width) if self.batching.limit > 1 else None

    # Variants.

    def with_objective(self, objective: object) -> "Detector":
        """Return the same detector with another objective, given by name or as a function."""
        return replace(self, objective=read_objective(objective, self.classes, self.labels))

    def with_setup(self, **changes: object) -> "Detector":
        """Return the same detector with these fields of its setup changed."""
        if "examples" in changes:  # a new job inspects the defenses again
            changes["findings"] = {}
        return replace(self, setup=replace(self.setup, **changes))  # type: ignore[arg-type]

    def behind(
        self,
        defenses: Iterable[Preprocessor],
        channels_first: bool = True,
        clip_values: tuple[float, float] = (0.0, 1.0),
        applies: str = "apply_predict",
    ) -> "Detector":
        """Return the detector with these of ART's preprocessors after its own defenses."""
        added = [defense for defense in defenses if getattr(defense, applies)]
        stages = [Stage(defense, channels_first, clip_values) for defense in added]
        names = [*self.setup.about.get("defenses", ()), *map(describe_defense, added)]
        about = {**self.setup.about, "defenses": names}
        return self.with_setup(defenses=[*self.setup.defenses, *stages], about=about)

    def undefended(self) -> "Detector":
        """Return the detector without its defenses, and without the user's code around the model."""
        bare = self.with_setup(defenses=(), findings={})
        if self.setup.overrides_method("predict"):
            # With the defenses gone, only the override can need an approximate gradient.
            override_changes_images = bool(bare.approximated_steps())
            if not override_changes_images:  # so it is no defense
                return bare
            return bare.with_setup(overrides=None).undefended()
        adapter = self.adapter.undefended()
        has_code_around_detector = adapter is not self.adapter and self.gradient_path().is_traced
        if not has_code_around_detector:
            return bare
        copies = FrozenCopies(adapter.model, self.device)
        return bare.with_setup(adapter=adapter, copies=copies, pinned=False).pin()

    def watched_by(self, watcher: StepWatcher) -> "Detector":
        return replace(self, watchers=(*self.watchers, watcher))

    def pin(self) -> "Detector":
        """Return a detector that assumes the model stays as it is, and skips the check on each call."""
        self._refresh()
        return self if self.setup.pinned else self.with_setup(pinned=True)

    # Facts about the model.

    @property
    def adapter(self) -> Adapter:
        return self.setup.adapter

    @property
    def device(self) -> torch.device:
        return self.setup.device

    @property
    def dtype(self) -> torch.dtype:
        return self.setup.dtype

    @property
    def name(self) -> str:
        return self.setup.name

    @property
    def classes(self) -> list[str | None] | None:
        """The name of each label, if the model or the caller provides names."""
        return self.adapter.classes

    @property
    def labels(self) -> range:
        return self.adapter.labels

    @property
    def may_have_shapes(self) -> bool:
        """Whether the model predicts masks or keypoints, or only a call can tell."""
        return self.adapter.iou_types is None or bool(self.adapter.iou_types)

    def attackable_iou_types(self) -> list[IouType]:
        """List those of the setup's `iou_types` that the candidates have a gradient for."""
        wanted = self.setup.iou_types
        if not wanted or "candidates" not in self.capabilities or self.gradient_path().is_blocked:
            return []
        for image in self.setup.examples:
            with torch.enable_grad(), trying_user_code():
                (candidates,) = self.candidates([image.clone().requires_grad_()])
                if candidates.iou_types:
                    return [kind for kind in wanted if kind in candidates.iou_types]
        return []

    @property
    def nms_iou(self) -> float | None:
        """The IoU above which NMS suppresses one of the candidates, or None if it suppresses none."""
        traced_ious = self.gradient_path().nms_ious
        return self.adapter.nms_iou if traced_ious is None else min(traced_ious, default=None)

    @property
    def is_random(self) -> bool:
        """Whether a defense or the model gives different results from call to call."""
        return Findings(self.setup).is_random

    @property
    def capabilities(self) -> frozenset[Capability]:
        """What the model supports, out of "detect", "candidates", "losses" and "features"."""
        return Findings(self.setup).capabilities

    @property
    def is_black_box(self) -> bool:
        """Whether the model gives its detections and nothing else."""
        return self.capabilities == {"detect"}

    def gradient_path(self) -> GradientPath:
        """Return how gradients are taken. The first call inspects the model to find out."""
        return Findings(self.setup).gradient_path

    def require(self, capability: Capability, purpose: str) -> None:
        """Raise a `ValueError` that says what to do, unless the model has this capability."""
        Findings(self.setup).require(capability, purpose)

    def approximated_steps(self) -> list[str]:
        """List the steps that the gradient crosses straight-through, as seen on the first example."""
        setup = self.setup
        path = self.gradient_path()
        has_gradient = not (path.is_blocked or path.is_service)
        runs_user_code = setup.chain.steps or path.has_user_code
        if not (has_gradient and runs_user_code):
            return []
        # One gradient is taken and thrown away, to see which steps it approximates.
        trial = replace(self, objective=missed_objects, watchers=()).with_setup(draws=1)
        no_objects = self.targets([{"boxes": [], "labels": []}])
        with recording_approximations() as steps, trying_user_code():
            trial.gradients(list(setup.examples[:1]), no_objects)
        return sorted(steps)

    # The stack.

    @property
    def _objective_needs(self) -> Capability:
        """The capability that the objective is computed from."""
        return "losses" if self.objective == "training" else "candidates"

    def _request(self, detections: bool = False, gradient: bool = True) -> Request:
        return Request(self.objective, self.attack_losses, self.seed, detections, gradient)

    def _draw(self, name: object) -> Draw:
        return Draw(self.seed, name, self.setup.same_draws)

    def _step_stack(self, images: Sequence[Tensor], gradient: bool) -> WrappingAdapter:
        """Return the stack for a step. A model without candidates can still answer one without a gradient."""
        findings = Findings(self.setup, images)
        if gradient:
            findings.require_gradient(self._objective_needs)
        elif "candidates" not in findings.capabilities:
            return BlackBox(scoring_stack(self.setup, images, self._draw("attack")))
        return step_stack(self.setup, images, self.seed, gradient)

    def _attached_stack(
        self, capability: Capability, images: Sequence[Tensor], precision: str
    ) -> WrappingAdapter:
        """Return the stack whose results stay on the graph, for the caller's own backward pass."""
        self._refresh()
        findings = Findings(self.setup, images)
        if torch.is_grad_enabled() and any(image.requires_grad for image in images):
            findings.require_gradient(capability)
        else:
            findings.require(capability, "this attack")
        return differentiable_stack(replace(self.setup, precision=precision), images, self._draw(0))

    def _in_batches(
        self,
        run: Callable[..., list[Result]],
        images: list[Tensor],
        *targets: list[Instances],
        seed: int,
    ) -> list[Result]:
        def run_seeded(*batch: list) -> list[Result]:
            with seeded(seed, self.device), without_tf32(self.device):
                return run(*batch)

        return self.batching.map(run_seeded, self._batch_keys(images), images, *targets)

    def _batch_keys(self, images: list[Tensor]) -> list[Hashable]:
        return [self.batch_key(*image.shape[1:]) if len(images) > 1 else None for image in images]

    def _watched(self, images: list[Tensor]) -> list[Tensor]:
        """Hook the images, so that each watcher is told of any gradient that reaches them."""
        if not (self.watchers and torch.is_grad_enabled()):
            return images
        aliases = [image.view_as(image) for image in images]
        for alias, watcher in product(aliases, self.watchers):
            if alias.requires_grad:
                alias.register_hook(partial(watcher.on_backward, alias.detach()))
        return aliases

    def _refresh(self) -> None:
        """Drop the frozen copies if the caller has changed the model."""
        if not self.setup.pinned:
            self.setup.copies.refresh()
