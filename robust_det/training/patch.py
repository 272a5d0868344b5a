"""Trains one universal patch on a data set."""

import math
import warnings
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from robust_det.attacks.patch import Placement, save_patch
from robust_det.core.files import replacing
from robust_det.core.randomness import derive_seed
from robust_det.data.dataset import Dataset
from robust_det.detectors.pipeline import Pipeline
from robust_det.estimator import RobustDetector
from robust_det.evaluation.matching import Truth
from robust_det.objectives import LowerAP, read_objective
from robust_det.runs.folder import RunFolder, check_settings


@dataclass(frozen=True)
class Recipe:
    placement: Placement
    size: int
    learning_rate: float
    smoothness: float
    objective: Any

    def __post_init__(self) -> None:
        if self.size < 2 or self.learning_rate <= 0 or self.smoothness < 0:
            raise ValueError(
                "a patch needs a size of 2 or more, a learning rate above 0 and a smoothness of 0 or more"
            )


def train(
    detector: RobustDetector,
    dataset: Dataset,
    truths: list[Truth],
    recipe: Recipe,
    epochs: int,
    out: Path,
    settings: dict[str, Any],
    progress: bool,
) -> Path:
    """Adam, one image a step. The state is saved after each, so that a later call goes on from there."""
    pipeline = detector._pipeline()
    aim = (
        read_objective(recipe.objective, detector.classes)
        if recipe.objective
        else pipeline.objective or LowerAP()
    )
    pipeline = replace(pipeline, objective=aim)
    usable = [i for i, truth in enumerate(truths) if recipe.placement.at or not truth.crowd.all()]
    if not usable or epochs < 1:
        raise ValueError("a patch needs at least one epoch, and labelled objects to be placed on")
    settings = settings | {
        name: value for name, value in asdict(recipe).items() if name != "objective"
    }
    patch = torch.full(
        (3, recipe.size, recipe.size), 0.5, device=pipeline.device, dtype=pipeline.dtype
    )
    optimizer = torch.optim.Adam([patch.requires_grad_()], recipe.learning_rate, maximize=True)
    with RunFolder(out).locked(), torch.enable_grad():
        state = {"settings": settings, "step": 0, "failed": 0}
        if (out / "state.pt").exists():
            state = torch.load(out / "state.pt", map_location="cpu", weights_only=True)
            check_settings(out, state["settings"], settings)
            patch.data.copy_(state["patch"])
            optimizer.load_state_dict(state["optimizer"])
        elif (out / "patch.png").exists():
            raise ValueError(f"{out} holds a patch.png but no training state; give another --out")
        start, total = state["step"], epochs * len(usable)
        for step in tqdm(
            range(start, total), "training", total, initial=start, unit="step", disable=not progress
        ):  # type: ignore
            epoch, position = divmod(step, len(usable))
            order = torch.Generator().manual_seed(derive_seed(pipeline.seed, epoch))
            index = usable[torch.randperm(len(usable), generator=order, device="cpu")[position]]
            (target,) = detector._targets([truths[index].as_target()], 1)
            draws = torch.Generator(pipeline.device).manual_seed(
                derive_seed(pipeline.seed, "patch", step)
            )
            image = recipe.placement.paste(patch, dataset.image(index).to(patch), target, draws)
            state["failed"] += not _climb(
                patch, optimizer, _gradient(pipeline, patch, image, target), recipe
            )  # type: ignore
            state |= {
                "step": step + 1,
                "patch": patch.detach(),
                "optimizer": optimizer.state_dict(),
            }
            with replacing(out / "state.pt") as scratch, scratch.open("wb") as file:
                torch.save(state, file)
            save_patch(patch, recipe.placement, out / "patch.png")
        save_patch(patch, recipe.placement, out / "patch.png")
    if state["failed"]:
        warnings.warn(
            f"{state['failed']} of {state['step']} gradients were NaN or zero",
            RuntimeWarning,
            stacklevel=2,
        )
    return out / "patch.png"


def _gradient(pipeline: Pipeline, patch: Tensor, image: Tensor, target: Any) -> Tensor:
    (step,) = pipeline.step([image], [target])
    return torch.autograd.grad(image, patch, step.gradient)[0]


def _climb(
    patch: Tensor, optimizer: torch.optim.Optimizer, gradient: Tensor, recipe: Recipe
) -> bool:
    """Each gradient is scaled to length 1, so that every image counts alike and `smoothness` has one meaning."""
    length = float(gradient.norm())
    if not 0 < length < math.inf:
        return False
    variation = patch.diff(dim=1).abs().sum() + patch.diff(dim=2).abs().sum()
    (roughness,) = torch.autograd.grad(variation / math.sqrt(patch.numel()), patch)
    patch.grad = gradient / length - recipe.smoothness * roughness
    optimizer.step()
    patch.data.clamp_(0, 1)
    return True
