"""Trains one universal patch on a data set."""

import logging
import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from robust_det.attacks.base import Attack
from robust_det.attacks.patch import Placement, save_patch
from robust_det.core.options import Count, NonNegative, Positive, check_fields
from robust_det.core.randomness import derive_seed
from robust_det.data.dataset import Dataset
from robust_det.data.labels import match_classes
from robust_det.data.truth import truth_document
from robust_det.detectors.detector import Detector
from robust_det.detectors.fit import shuffled
from robust_det.runs import provenance
from robust_det.runs.folder import RunFolder
from robust_det.runs.identity import deployment, identify
from robust_det.training.checkpoint import Checkpoint, progress_bar

logger = logging.getLogger(__name__)


@dataclass
class PatchTraining:
    """Adam, one image a step. The state is saved after each, so that a later call goes on."""

    detector: Detector
    dataset: Dataset
    label_map: Mapping[str, str | None] | None
    placement: Placement
    size: Count
    epochs: Count
    learning_rate: Positive
    smoothness: NonNegative
    objective: object

    def __post_init__(self) -> None:
        check_fields(self, "train_patch", ("size", "epochs", "learning_rate", "smoothness"))
        detector, dataset = self.detector, self.dataset
        detector.require("candidates", "training a patch")
        self.aimed = Attack.aimed_at(self.objective, detector)
        self.classes = match_classes(dataset, detector.classes, detector.labels, self.label_map)
        self.usable = [
            index
            for index in range(len(dataset))
            if self.placement.at or len(dataset.objects(index, self.classes))
        ]
        if not dataset.labelled or not self.usable:
            raise ValueError(
                f"{dataset.source} has no labels; a patch is trained on labelled images"
            )

    def run(self, out: Path, progress: bool) -> Path:
        if progress:
            notes = self.dataset.summary(), *self.classes.notes, f"Writing to {out}"
            logger.info("\n".join(notes))
        shape, detector = (3, self.size, self.size), self.detector
        patch = torch.full(shape, 0.5, device=detector.device, dtype=detector.dtype)
        optimizer = torch.optim.Adam([patch.requires_grad_()], self.learning_rate, maximize=True)
        with RunFolder(out).locked(), torch.enable_grad():
            checkpoint = self._checkpoint(out)
            state = _resumed(checkpoint, patch, optimizer)
            total = self.epochs * len(self.usable)
            with progress_bar(state["step"], total, "step", progress) as bar:
                for step in range(state["step"], total):
                    gradient = self._gradient(patch, step)
                    state["failed"] += not self._climb(patch, optimizer, gradient)
                    state |= {"step": step + 1, "optimizer": optimizer.state_dict()}
                    checkpoint.save(state | {"patch": patch.detach()})
                    save_patch(patch, self.placement, out / "patch.png")
                    bar.update()
            save_patch(patch, self.placement, out / "patch.png")
        if state["failed"]:
            message = f"{state['failed']} of {state['step']} gradients were NaN or zero"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return out / "patch.png"

    def _checkpoint(self, out: Path) -> Checkpoint:
        truth = truth_document(self.dataset, self.classes)
        settings = {
            **msgspec.to_builtins(provenance.model_settings(self.detector, self.objective)),
            **msgspec.to_builtins(provenance.data_settings(self.dataset, truth)),
            **{name: getattr(self, name) for name in ("size", "learning_rate", "smoothness")},
            "placement": asdict(self.placement),
        }
        identity = identify(deployment(self.detector) | {"objective": self.aimed.objective})
        return Checkpoint(out, settings, identity)

    def _gradient(self, patch: Tensor, step: int) -> Tensor:
        seed, (epoch, position) = self.detector.seed, divmod(step, len(self.usable))
        index = self.usable[shuffled(len(self.usable), seed, epoch)[position]]
        (target,) = self.detector.targets([self.dataset.objects(index, self.classes)])
        draws = torch.Generator(patch.device).manual_seed(derive_seed(seed, "patch", step))
        image = self.placement.paste(patch, self.dataset.image(index).to(patch), target, draws)
        return torch.autograd.grad(image, patch, self.aimed.gradients([image], [target]))[0]

    def _climb(self, patch: Tensor, optimizer: torch.optim.Optimizer, gradient: Tensor) -> bool:
        """Each gradient has length 1, so that images count alike and `smoothness` has one meaning."""
        length = float(gradient.norm())
        if not 0 < length < math.inf:
            return False
        variation = patch.diff(dim=1).abs().sum() + patch.diff(dim=2).abs().sum()
        (roughness,) = torch.autograd.grad(variation / math.sqrt(patch.numel()), patch)
        patch.grad = gradient / length - self.smoothness * roughness
        optimizer.step()
        patch.data.clamp_(0, 1)
        return True


def _resumed(checkpoint: Checkpoint, patch: Tensor, optimizer: torch.optim.Optimizer) -> dict:
    if (state := checkpoint.load()) is not None:
        patch.data.copy_(state["patch"])
        optimizer.load_state_dict(state["optimizer"])
        return state
    if (checkpoint.folder / "patch.png").exists():
        raise ValueError(
            f"{checkpoint.folder} holds a patch.png but no training state; give another --out"
        )
    return {"step": 0, "failed": 0}
