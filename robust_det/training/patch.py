"""Trains one universal patch on a data set."""

import logging
import math
import warnings
from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from robust_det.attacks.base import Attack
from robust_det.attacks.patches.attacks import choose_placement, opaque, save_patch
from robust_det.attacks.patches.pasting import Scene, chosen_objects, paste
from robust_det.core.instances import Instances
from robust_det.core.messages import Meter
from robust_det.core.randomness import derive_seed
from robust_det.core.settings import PatchOptions
from robust_det.core.traits import Placement
from robust_det.data.dataset import Dataset
from robust_det.detectors.detector import Detector
from robust_det.detectors.fit import shuffled
from robust_det.evaluation.class_order import checked_classes
from robust_det.evaluation.provenance import data_settings, deployment, model_settings
from robust_det.evaluation.replay import evenly_spaced
from robust_det.runs.folder import RunFolder
from robust_det.runs.truth import Truth
from robust_det.training.checkpoint import (
    REPLAYED_IMAGES,
    Checkpoint,
    read_state,
    replayed_losses,
)

logger = logging.getLogger(__name__)
_FILE = "patch.png"


class PatchTraining:
    """Trains a patch with Adam. The state is saved after each batch, so that a later call resumes.

    The patch is pasted on the first detector's objects, and attacks all of the detectors.
    """

    def __init__(
        self, detectors: Sequence[Detector], dataset: Dataset, options: PatchOptions
    ) -> None:
        self.dataset = dataset
        self.options = options
        given = {"classes": options.patch_classes, "physical": float(options.physical)}
        self.placement = choose_placement(vars(options) | given, {})
        for detector in detectors:
            detector.require("candidates", "training a patch")
        self.detectors = detectors
        self.attackers = [
            Attack.with_given_objective(options.objective, detector) for detector in detectors
        ]
        self.classes = [
            checked_classes(detector, dataset, options.label_map) for detector in detectors
        ]
        for model in range(len(detectors)):
            self._objects(model, 0)  # which checks that the model has the patch's classes
        self.usable_images = [
            index
            for index in range(len(dataset))
            if self.placement.at or len(self._objects(0, index))
        ]
        if not dataset.labelled or not self.usable_images:
            raise ValueError(
                f"{dataset.source} has no labelled object to paste a patch on; give other --data"
            )
        first = detectors[0]
        shape = (3, options.size, options.size)
        self.patch = torch.full(shape, 0.5, device=first.device, dtype=first.dtype)
        self.patch.requires_grad_()
        self.optimizer = torch.optim.Adam([self.patch], options.learning_rate, maximize=True)
        self.batch_size = first.batching.limit
        self.images_done = 0
        self.failed_gradients = 0

    def run(self, out: Path, progress: bool) -> Path:
        """Train for the epochs that are left, and return the path of the patch."""
        if progress:
            notes = [self.dataset.summary(), *self.classes[0].notes, f"Writing to {out}"]
            logger.info("\n".join(notes))
        total = self.options.epochs * len(self.usable_images)
        with RunFolder(out).locked(), torch.enable_grad():
            checkpoint = self._checkpoint(out)
            self._resume(checkpoint)
            with Meter(progress).start("training", total, "images", self.images_done) as meter:
                while self.images_done < total:
                    count = self._train_on_next_batch()
                    checkpoint.save(self._state())
                    self._write_patch(out)
                    meter.advance(count)
            self._write_patch(out)
        if self.failed_gradients:
            gradients = self.images_done * len(self.detectors)
            message = f"{self.failed_gradients} of {gradients} gradients were NaN or zero"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return out / _FILE

    def _train_on_next_batch(self) -> int:
        """Take one step of Adam, and return the number of images. No batch spans two epochs."""
        epoch, position = divmod(self.images_done, len(self.usable_images))
        order = shuffled(len(self.usable_images), self.detectors[0].seed, epoch)
        indices = [self.usable_images[row] for row in order[position : position + self.batch_size]]
        gradient = self._gradient(indices)
        if gradient.any():
            self.patch.grad = gradient - self.options.smoothness * self._roughness_gradient()
            self.optimizer.step()
            self.patch.data.clamp_(0, 1)
        self.images_done += len(indices)
        return len(indices)

    def _gradient(self, indices: list[int]) -> Tensor:
        """Return a batch's mean gradient, and count those that are NaN or zero.

        Each has length 1, so that images and models count alike and `smoothness` has one meaning.
        """
        images = [
            self._pasted(self.patch, index, draw)
            for draw, index in enumerate(indices, self.images_done)
        ]
        directions = []
        for model, attacker in enumerate(self.attackers):
            inputs = [image.to(attacker.device, attacker.dtype) for image in images]
            targets = [self._objects(model, index) for index in indices]
            for image, at_image in zip(inputs, attacker.gradients(inputs, targets), strict=True):
                (gradient,) = torch.autograd.grad(image, self.patch, at_image, retain_graph=True)
                length = float(gradient.norm())
                if 0 < length < math.inf:
                    directions.append(gradient / length)
                else:
                    self.failed_gradients += 1
        return sum(directions, torch.zeros_like(self.patch)) / max(len(directions), 1)

    def _roughness_gradient(self) -> Tensor:
        variation = self.patch.diff(dim=1).abs().sum() + self.patch.diff(dim=2).abs().sum()
        return torch.autograd.grad(variation / math.sqrt(self.patch.numel()), self.patch)[0]

    def _pasted(self, patch: Tensor, index: int, draw: int) -> Tensor:
        """Return an image with the patch on it. `draw` seeds the distortions."""
        seed = derive_seed(self.detectors[0].seed, "patch", draw)
        generator = torch.Generator(patch.device).manual_seed(seed)
        image = self.dataset.image(index).to(patch)
        boxes = self._objects(0, index).boxes.tolist()
        return paste([Scene(opaque(patch), image, boxes, generator)], self.placement)[0].image

    def _objects(self, model: int, index: int) -> Instances:
        """Return the objects of an image that get a patch, under one model's labels."""
        detector = self.detectors[model]
        (target,) = detector.targets([self.dataset.objects(index, self.classes[model])])
        return target[chosen_objects(target, self.placement, detector)]

    def _write_patch(self, out: Path) -> None:
        defenses = self.detectors[0].setup.about.get("defenses", ())
        save_patch(self.patch, self.placement, defenses, out / _FILE)

    def _state(self) -> dict[str, object]:
        return {
            "patch": self.patch.detach(),
            "optimizer": self.optimizer.state_dict(),
            "step": self.images_done,
            "failed": self.failed_gradients,
            "batch_size": self.batch_size,
        }

    def _resume(self, checkpoint: Checkpoint) -> None:
        """Load the folder's state, if it has one. A training keeps the batch size that it began with."""
        state = read_state(checkpoint.folder)
        if not state:
            if (checkpoint.folder / _FILE).exists():
                raise ValueError(
                    f"{checkpoint.folder} holds a {_FILE} but no training state; give another --out"
                )
            return
        checkpoint.resume(state)
        self.patch.data.copy_(state["patch"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.images_done = state["step"]
        self.failed_gradients = state["failed"]
        self.batch_size = state["batch_size"]

    def _checkpoint(self, out: Path) -> Checkpoint:
        options = self.options
        truth = Truth.of(self.dataset, self.classes[0])
        first, *others = (model_settings(model, options.objective) for model in self.detectors)
        settings = {
            **msgspec.to_builtins(first),
            **msgspec.to_builtins(data_settings(self.dataset, truth)),
            **{name: getattr(options, name) for name in ("size", "learning_rate", "smoothness")},
            "placement": _without_defaults(self.placement),
            "other_models": msgspec.to_builtins(others) or None,
        }
        parts = {
            f"model {number}": deployment(attacker) | {"objective": attacker.objective}
            for number, attacker in enumerate(self.attackers, 1)
        }
        return Checkpoint(out, settings, parts, self._replayed_losses(), self.patch.device)

    def _replayed_losses(self) -> list[float]:
        """Return each model's losses on a few images, clean and with a patch of noise."""
        generator = torch.Generator().manual_seed(0)
        # Finer noise would turn grey when it is scaled down to an object.
        noise = torch.randint(2, (3, 4, 4), generator=generator, device="cpu").to(self.patch)
        losses = []
        for index in evenly_spaced(self.usable_images, REPLAYED_IMAGES):
            images = [self.dataset.image(index), self._pasted(noise, index, draw=0)]
            for model, detector in enumerate(self.detectors):
                losses += replayed_losses(detector, images, self._objects(model, index))
        return losses


def _without_defaults(placement: Placement) -> dict[str, object]:
    """Return the fields that differ from their defaults, so that a new field blocks no resume."""
    return {
        field.name: getattr(placement, field.name)
        for field in msgspec.structs.fields(placement)
        if getattr(placement, field.name) != field.default
    }
