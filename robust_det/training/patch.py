"""Trains one universal patch on a data set."""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from robust_det.attacks.base import Attack
from robust_det.attacks.patches.attacks import choose_placement, opaque, save_patch
from robust_det.attacks.patches.pasting import chosen_objects, paste
from robust_det.core.instances import Instances
from robust_det.core.messages import Meter
from robust_det.core.randomness import derive_seed
from robust_det.core.settings import PatchOptions
from robust_det.core.traits import Placement
from robust_det.data.dataset import Dataset
from robust_det.detectors.detector import Detector
from robust_det.detectors.fit import shuffled
from robust_det.evaluation.class_order import checked_classes
from robust_det.evaluation.provenance import data_settings, deployment, identify, model_settings
from robust_det.runs.folder import RunFolder
from robust_det.runs.truth import Truth
from robust_det.training.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


@dataclass
class PatchTraining:
    """Trains a patch with Adam. The state is saved after each batch, so that a later call resumes.

    The patch is pasted on the first detector's objects, and attacks all of the detectors.
    """

    detectors: Sequence[Detector]
    dataset: Dataset
    options: PatchOptions

    def __post_init__(self) -> None:
        options, dataset = self.options, self.dataset
        given = {"classes": options.patch_classes, "physical": float(options.physical)}
        self.placement = choose_placement(vars(options) | given, {})
        for each in self.detectors:
            each.require("candidates", "training a patch")
        self.aimed = [Attack.aimed_at(options.objective, each) for each in self.detectors]
        self.classes = [
            checked_classes(each, dataset, options.label_map) for each in self.detectors
        ]
        for model in range(len(self.detectors)):
            self._objects(model, 0)  # which checks that the model has the patch's classes
        self.usable = [
            index
            for index in range(len(dataset))
            if self.placement.at or len(self._objects(0, index))
        ]
        if not dataset.labelled or not self.usable:
            raise ValueError(
                f"{dataset.source} has no labelled object to paste a patch on; give other --data"
            )

    def run(self, out: Path, progress: bool) -> Path:
        if progress:
            notes = self.dataset.summary(), *self.classes[0].notes, f"Writing to {out}"
            logger.info("\n".join(notes))
        first, size = self.detectors[0], self.options.size
        patch = torch.full((3, size, size), 0.5, device=first.device, dtype=first.dtype)
        optimizer = torch.optim.Adam(
            [patch.requires_grad_()], self.options.learning_rate, maximize=True
        )
        saved = self.placement, first.setup.about.get("defenses", ()), out / "patch.png"
        with RunFolder(out).locked(), torch.enable_grad():
            checkpoint = self._checkpoint(out)
            state = _resumed(checkpoint, patch, optimizer, first.batching.limit)
            total = self.options.epochs * len(self.usable)
            with Meter(progress).start("training", total, "images", state["step"]) as meter:
                while (done := state["step"]) < total:
                    epoch_end = (done // len(self.usable) + 1) * len(self.usable)
                    steps = range(done, min(done + state["batch_size"], epoch_end))
                    gradient, failed = self._gradient(patch, steps)
                    if gradient.any():
                        self._climb(patch, optimizer, gradient)
                    state |= {"step": steps.stop, "failed": state["failed"] + failed}
                    state["optimizer"] = optimizer.state_dict()
                    checkpoint.save(state | {"patch": patch.detach()})
                    save_patch(patch, *saved)
                    meter.advance(len(steps))
            save_patch(patch, *saved)
        if state["failed"]:
            count = state["step"] * len(self.detectors)
            message = f"{state['failed']} of {count} gradients were NaN or zero"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return out / "patch.png"

    def _objects(self, model: int, index: int) -> Instances:
        """Return the objects of an image that get a patch, under one model's labels."""
        detector = self.detectors[model]
        (target,) = detector.targets([self.dataset.objects(index, self.classes[model])])
        return target[chosen_objects(target, self.placement, detector)]

    def _checkpoint(self, out: Path) -> Checkpoint:
        truth, options = Truth.of(self.dataset, self.classes[0]), self.options
        first, *others = (model_settings(each, options.objective) for each in self.detectors)
        settings = {
            **msgspec.to_builtins(first),
            **msgspec.to_builtins(data_settings(self.dataset, truth)),
            **{name: getattr(options, name) for name in ("size", "learning_rate", "smoothness")},
            "placement": _without_defaults(self.placement),
            "other_models": msgspec.to_builtins(others) or None,
        }
        parts = deployment(self.detectors[0]) | {"objective": self.aimed[0].objective}
        for number, each in enumerate(self.detectors[1:], 2):
            parts[f"model {number}"] = deployment(each)
        return Checkpoint(out, settings, identify(parts))

    def _gradient(self, patch: Tensor, steps: range) -> tuple[Tensor, int]:
        """Return a batch's mean gradient, and how many of its gradients were NaN or zero.

        Each has length 1, so that images and models count alike and `smoothness` has one meaning.
        """
        seed, count = self.detectors[0].seed, len(self.usable)
        order = shuffled(count, seed, steps.start // count)
        indices = [self.usable[order[step % count]] for step in steps]
        images = []
        for step, index in zip(steps, indices, strict=True):
            draws = torch.Generator(patch.device).manual_seed(derive_seed(seed, "patch", step))
            image, boxes = self.dataset.image(index).to(patch), self._objects(0, index).boxes
            images.append(paste(opaque(patch), image, boxes.tolist(), self.placement, draws).image)
        total, attempts, failed = torch.zeros_like(patch), len(images) * len(self.aimed), 0
        for model, detector in enumerate(self.aimed):
            shown = [image.to(detector.device, detector.dtype) for image in images]
            targets = [self._objects(model, index) for index in indices]
            for image, at_image in zip(shown, detector.gradients(shown, targets), strict=True):
                (gradient,) = torch.autograd.grad(image, patch, at_image, retain_graph=True)
                if 0 < (length := float(gradient.norm())) < math.inf:
                    total += gradient / length
                else:
                    failed += 1
        return total / max(attempts - failed, 1), failed

    def _climb(self, patch: Tensor, optimizer: torch.optim.Optimizer, gradient: Tensor) -> None:
        variation = patch.diff(dim=1).abs().sum() + patch.diff(dim=2).abs().sum()
        (roughness,) = torch.autograd.grad(variation / math.sqrt(patch.numel()), patch)
        patch.grad = gradient - self.options.smoothness * roughness
        optimizer.step()
        patch.data.clamp_(0, 1)


def _without_defaults(placement: Placement) -> dict[str, object]:
    """Return the fields that differ from their defaults, so that a new field blocks no resume."""
    values = ((each, getattr(placement, each.name)) for each in msgspec.structs.fields(placement))
    return {each.name: value for each, value in values if value != each.default}


def _resumed(
    checkpoint: Checkpoint, patch: Tensor, optimizer: torch.optim.Optimizer, batch_size: int
) -> dict:
    """Return the state to resume from. A stored training keeps the batch size that it began with."""
    if (state := checkpoint.load()) is not None:
        patch.data.copy_(state["patch"])
        optimizer.load_state_dict(state["optimizer"])
        return {"batch_size": 1} | state
    if (checkpoint.folder / "patch.png").exists():
        raise ValueError(
            f"{checkpoint.folder} holds a patch.png but no training state; give another --out"
        )
    return {"step": 0, "failed": 0, "batch_size": batch_size}
