"""Trains one universal patch on a data set.

A patch's strength depends on the local optimum that it falls into. So several starts are trained
on the same batches. Each time that the training has doubled in length, they are scored on images
that were set aside, and the weaker half is dropped.
"""

import logging
import math
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from robust_det.attacks.base import Attack
from robust_det.attacks.patches.attacks import choose_placement, save_patch
from robust_det.core import defaults
from robust_det.core.messages import Meter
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
    State,
    read_state,
    replayed_losses,
)
from robust_det.training.patches.data import Example, PatchData
from robust_det.training.patches.starts import Judge, Start, first_starts

logger = logging.getLogger(__name__)
_FILE = "patch.png"
_SECONDS_BETWEEN_SAVES = 2.0
_FIRST_CHECK = 150  # images; each further check comes after twice as many
_LEAST_GAIN = 0.02  # of all that the objective has gained, for a further doubling to be worthwhile
_COUNTERS = ("position", "images_done", "images_at_last_check", "gradients", "failed_gradients")


class PatchRecipe(msgspec.Struct, frozen=True):
    """How a patch is trained. A folder stores this, so that its training goes on as it began.

    Args:
        epochs: the default of `--epochs`.
        batch_size: the images of one update.
        starts: the patches that begin the training.
        augments: whether the images are flipped and cropped at random.
        averaged_share: about this last share of the updates is averaged into the result.
        rate_halves_after: the images after which the learning rate is halved. After twice as many
            it is a third, and so on, so that it does not depend on `--epochs`.
        converges_after: the fewest images after which the training may stop by itself.
        physical: the strength of the simulated printing. Patches gain nothing from it.
    """

    epochs: int = defaults.PATCH_EPOCHS
    batch_size: int = 4
    starts: int = 4
    augments: bool = True
    averaged_share: float = 0.1
    rate_halves_after: float = 400
    converges_after: float = 2400
    physical: float = 0.0


class PatchTraining:
    """Trains a patch against all of the detectors. A later call with the same folder resumes."""

    def __init__(
        self, detectors: Sequence[Detector], dataset: Dataset, options: PatchOptions, stored: State
    ) -> None:
        self.options = options
        self.recipe = PatchRecipe(**stored.get("recipe", {}))
        given = {"classes": options.patch_classes, "physical": self.recipe.physical}
        self.placement = choose_placement(vars(options) | given, {})
        for detector in detectors:
            detector.require("candidates", "training a patch")
        self.detectors = detectors
        self.attackers = [
            Attack.with_given_objective(options.objective, detector) for detector in detectors
        ]
        classes = [checked_classes(detector, dataset, options.label_map) for detector in detectors]
        self.data = PatchData(dataset, detectors, classes, self.placement)
        self.judge = Judge(self.data, self.attackers, self._order(epoch=0))
        start_count = self.recipe.starts if self.judge.set_aside else 1
        self.starts = first_starts(self.data, self._order(epoch=0), start_count, options.size)
        self.position = 0  # in the epochs' images, of which those set aside are skipped
        self.images_done = 0  # by each start
        self.images_at_last_check = 0
        self.gradients = 0
        self.failed_gradients = 0

    def run(self, out: Path, progress: bool) -> Path:
        """Train until the patch has converged or the epochs are over, and return its path."""
        if progress:
            notes = [self.data.dataset.summary(), *self.data.classes[0].notes, f"Writing to {out}"]
            logger.info("\n".join(notes))
        total = (self.options.epochs or self.recipe.epochs) * len(self.data.usable_images)
        with RunFolder(out).locked(), torch.enable_grad():
            checkpoint = self._checkpoint(out)
            self._resume(checkpoint)
            with Meter(progress).start("training", total, "images", self.position) as meter:
                while self.position < total and not self._has_converged():
                    meter.advance(self._train_on_next_batch())
                    if self.images_done >= _FIRST_CHECK * 2 ** len(self.starts[0].objective_means):
                        self._check()
                    if time.monotonic() - checkpoint.saved_at >= _SECONDS_BETWEEN_SAVES:
                        self._save(checkpoint, self.starts[0])
            self._save(checkpoint, self._strongest_first()[0])
        if progress:
            logger.info(self._ending())
        if self.failed_gradients:
            message = f"{self.failed_gradients} of {self.gradients} gradients were NaN or zero"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return out / _FILE

    def _order(self, epoch: int) -> list[int]:
        images = self.data.usable_images
        return [
            images[row] for row in shuffled(len(images), self.detectors[0].seed, epoch).tolist()
        ]

    def _train_on_next_batch(self) -> int:
        """Update each start, and return how far the position has moved. No batch spans two epochs."""
        epoch, first_row = divmod(self.position, len(self.data.usable_images))
        examples: list[Example] = []
        moved = 0
        for index in self._order(epoch)[first_row:]:
            if len(self.starts) == 1 or index not in self.judge.set_aside:
                if len(examples) == self.recipe.batch_size:
                    break
                draw = self.position + moved
                examples.append(self.data.example(index, draw, self.recipe.augments))
            moved += 1
        if examples:
            self._update_starts(examples)
        self.position += moved
        return moved

    def _update_starts(self, examples: list[Example]) -> None:
        """Move each start along the mean of its gradients on these examples.

        Each gradient has length 1, so that images and models count alike and `smoothness` has one
        meaning. Those that are NaN or zero are counted and left out.
        """
        gradients, values = self._gradients(examples)
        lengths = torch.linalg.vector_norm(gradients, dim=(2, 3, 4), keepdim=True)
        is_usable = (lengths > 0) & lengths.isfinite()
        direction_sums = (gradients / lengths).where(is_usable, 0).sum(1)
        usable_counts = is_usable.flatten(1).sum(1).tolist()
        self.gradients += is_usable.numel()
        self.failed_gradients += is_usable.numel() - sum(usable_counts)

        rate = self.options.learning_rate / (1 + self.images_done / self.recipe.rate_halves_after)
        weight = len(examples) / (len(examples) + self.recipe.averaged_share * self.images_done)
        for start, direction_sum, count, value in zip(
            self.starts, direction_sums, usable_counts, values.tolist(), strict=True
        ):
            start.objective_sum += value
            if count:
                start.update(direction_sum / count, rate, self.options.smoothness, weight)
        self.images_done += len(examples)

    def _gradients(self, examples: list[Example]) -> tuple[Tensor, Tensor]:
        """Return the (starts, models * examples, 3, H, W) gradients, and each start's summed objective."""
        # Each image has a copy of its own, so that one backward pass gives each image's gradient.
        patches = torch.stack([start.patch.detach() for start in self.starts])
        copies = patches.repeat_interleave(len(examples), 0).requires_grad_()
        repeated_examples = examples * len(self.starts)
        images = self.data.pasted(copies.unbind(), repeated_examples)
        gradients = []
        values = []
        for model, attacker in enumerate(self.attackers):
            inputs = [image.to(attacker.device, attacker.dtype) for image in images]
            targets = [example.targets[model] for example in repeated_examples]
            steps = attacker.step(inputs, targets)
            at_images = [step.gradient for step in steps]
            (at_copies,) = torch.autograd.grad(inputs, copies, at_images, retain_graph=True)
            gradients.append(at_copies.unflatten(0, (len(self.starts), -1)))
            model_values = torch.stack([step.value for step in steps]).to(copies)
            values.append(model_values.view(len(self.starts), -1))
        return torch.cat(gradients, 1), torch.cat(values, 1).nan_to_num(0, 0, 0).sum(1)

    def _check(self) -> None:
        """Note each start's mean objective since the last check, and drop the weaker half."""
        image_count = self.images_done - self.images_at_last_check
        self.images_at_last_check = self.images_done
        for start in self.starts:
            start.objective_means.append(start.objective_sum / image_count)
            start.objective_sum = 0.0
        self.starts = self._strongest_first()[: math.ceil(len(self.starts) / 2)]

    def _has_converged(self) -> bool:
        """Check whether the last doubling of the training added hardly anything to the objective."""
        if self.images_at_last_check < self.recipe.converges_after:
            return False
        first, *_, previous, last = self.starts[0].objective_means
        return last - previous <= _LEAST_GAIN * abs(last - first)

    def _strongest_first(self) -> list[Start]:
        if len(self.starts) == 1:
            return self.starts
        return sorted(self.starts, key=lambda start: self.judge.weakness(start.average))

    def _ending(self) -> str:
        epochs = self.position / len(self.data.usable_images)
        if self._has_converged():
            return f"The patch converged in epoch {math.ceil(epochs)}."
        return f"Stopped after epoch {epochs:g}. With more --epochs, the same --out trains further."

    def _save(self, checkpoint: Checkpoint, best: Start) -> None:
        counters = {name: getattr(self, name) for name in _COUNTERS}
        starts = [start.state() for start in self.starts]
        checkpoint.save(
            {"recipe": msgspec.structs.asdict(self.recipe), "starts": starts, **counters}
        )
        defenses = self.detectors[0].setup.about.get("defenses", ())
        save_patch(best.average, self.placement, defenses, checkpoint.folder / _FILE)

    def _resume(self, checkpoint: Checkpoint) -> None:
        """Load the folder's state, if it has one."""
        state = read_state(checkpoint.folder)
        if not state:
            if (checkpoint.folder / _FILE).exists():
                raise ValueError(
                    f"{checkpoint.folder} holds a {_FILE} but no training state; give another --out"
                )
            return
        checkpoint.resume(state)
        like = self.starts[0].average
        self.starts = [Start.restored(start, like) for start in state["starts"]]
        for name in _COUNTERS:
            setattr(self, name, state[name])

    def _checkpoint(self, out: Path) -> Checkpoint:
        options = self.options
        dataset = self.data.dataset
        truth = Truth.of(dataset, self.data.classes[0])
        first, *others = (model_settings(model, options.objective) for model in self.detectors)
        settings = {
            **msgspec.to_builtins(first),
            **msgspec.to_builtins(data_settings(dataset, truth)),
            **{name: getattr(options, name) for name in ("size", "learning_rate", "smoothness")},
            "placement": _without_defaults(self.placement),
            "other_models": msgspec.to_builtins(others) or None,
        }
        parts = {
            f"model {number}": deployment(attacker) | {"objective": attacker.objective}
            for number, attacker in enumerate(self.attackers, 1)
        }
        return Checkpoint(out, settings, parts, self._replayed_losses(), self.detectors[0].device)

    def _replayed_losses(self) -> list[float]:
        """Return each model's losses on a few images, clean and with a patch of noise."""
        generator = torch.Generator().manual_seed(0)
        # Finer noise would turn grey when it is scaled down to an object.
        noise = torch.randint(2, (3, 4, 4), generator=generator, device="cpu")
        losses = []
        for index in evenly_spaced(self.data.usable_images, REPLAYED_IMAGES):
            example = self.data.example(index, draw=0, augments=False)
            images = [example.image, *self.data.pasted([noise.to(example.image)], [example])]
            for detector, target in zip(self.detectors, example.targets, strict=True):
                losses += replayed_losses(detector, images, target)
        return losses


def _without_defaults(placement: Placement) -> dict[str, object]:
    """Return the fields that differ from their defaults, so that a new field blocks no resume."""
    return {
        field.name: getattr(placement, field.name)
        for field in msgspec.structs.fields(placement)
        if getattr(placement, field.name) != field.default
    }
