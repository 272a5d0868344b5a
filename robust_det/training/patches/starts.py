"""The patches that compete in one training: how they begin, learn and are compared."""

import math
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from robust_det.detectors.detector import Detector
from robust_det.metrics.ap import class_ap
from robust_det.metrics.matching import Matches, matched
from robust_det.metrics.outcomes import confident
from robust_det.training.checkpoint import State
from robust_det.training.patches.data import Example, PatchData

_SET_ASIDE_SHARE = 0.25
_FEWEST_SET_ASIDE = 5  # images; fewer cannot tell the starts apart
_JUDGED_VIEWS = 40  # of the images that are set aside, with augmentation


class Start:
    """One of the patches in training, with its optimiser and its running average."""

    def __init__(self, picture: Tensor) -> None:
        self.patch = picture.clone().requires_grad_()
        self.average = picture.clone()
        self.optimizer = torch.optim.Adam([self.patch], maximize=True)
        self.objective_means: list[float] = []  # from one check to the next
        self.objective_sum = 0.0  # since the last check

    def update(self, gradient: Tensor, rate: float, smoothness: float, weight: float) -> None:
        """Take one step of Adam, and give the result this weight in the average."""
        variation = self.patch.diff(dim=1).abs().sum() + self.patch.diff(dim=2).abs().sum()
        roughness = variation / math.sqrt(self.patch.numel())
        self.patch.grad = gradient - smoothness * torch.autograd.grad(roughness, self.patch)[0]
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.average.lerp_(self.patch.detach().clamp_(0, 1), weight)

    def state(self) -> State:
        return vars(self) | {"patch": self.patch.detach(), "optimizer": self.optimizer.state_dict()}

    @classmethod
    def restored(cls, state: State, like: Tensor) -> "Start":
        start = cls(state["patch"].to(like))
        start.average.copy_(state["average"])
        start.optimizer.load_state_dict(state["optimizer"])
        start.objective_means = state["objective_means"]
        start.objective_sum = state["objective_sum"]
        return start


def first_starts(data: PatchData, order: Sequence[int], count: int, size: int) -> list[Start]:
    """Return a grey start, and collages of 2, 3 and more objects from the first images of `order`.

    A detector may take a collage for small objects, and move its boxes onto them. From grey, that
    strong optimum is only found by luck.
    """
    pictures = [torch.full((3, size, size), 0.5, device="cpu")]
    images = cycle(order)
    for object_count in range(2, count + 1):
        pictures.append(data.collage(list(islice(images, object_count)), size))
    detector = data.detectors[0]
    return [Start(picture.to(detector.device, detector.dtype)) for picture in pictures]


class Weakness(NamedTuple):
    """A patch's result on the images that are set aside. The lower one is the stronger patch."""

    ap50: float  # as the papers report it, or 0 if the objective does not aim to lower AP
    minus_objective: float  # which breaks a tie


class Judge:
    """Scores patches on the last images of `order`. It sets none aside if there are too few."""

    def __init__(self, data: PatchData, attackers: Sequence[Detector], order: list[int]) -> None:
        self.data = data
        self.attackers = attackers
        count = min(int(_SET_ASIDE_SHARE * len(order)), _JUDGED_VIEWS)
        self.set_aside = order[::-1][:count] if count >= _FEWEST_SET_ASIDE else []

    def weakness(self, patch: Tensor) -> Weakness:
        matches_by_model: list[list[Matches]] = [[] for _ in self.attackers]
        objective_sum = 0.0
        for examples in self._batches():
            images = self.data.pasted([patch] * len(examples), examples)
            for model, attacker in enumerate(self.attackers):
                inputs = [image.to(attacker.device, attacker.dtype) for image in images]
                targets = [example.targets[model] for example in examples]
                steps = attacker.step(inputs, targets, detections=True, gradient=False)
                for step, target in zip(steps, targets, strict=True):
                    assert step.detections is not None
                    detections = confident(step.detections.numpy(), attacker.threshold)
                    matches_by_model[model].append(matched(detections, target.numpy()))
                    objective_sum += float(step.value.nan_to_num(0, 0, 0))
        # A class's first AP is that at an IoU of 0.5.
        ap50s = [ap[0, 0] for matches in matches_by_model for ap in class_ap(matches).values()]
        lowers_ap = getattr(self.attackers[0].objective, "lowers_ap", True)
        ap50 = float(np.mean(ap50s)) if ap50s and lowers_ap else 0.0
        return Weakness(ap50, -objective_sum)

    def _batches(self) -> Iterator[list[Example]]:
        """Yield the same views for every patch: each image as it is, and then augmented."""
        views = range(_JUDGED_VIEWS)
        batch_size = self.attackers[0].batching.limit
        for first in views[::batch_size]:
            yield [self._example(view) for view in views[first : first + batch_size]]

    def _example(self, view: int) -> Example:
        turn, row = divmod(view, len(self.set_aside))
        # Training never uses a negative draw.
        return self.data.example(self.set_aside[row], draw=-1 - view, augments=turn > 0)
