"""What each method does with one batch."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from robust_det.attacks.loop import Schedule, ascend
from robust_det.attacks.threat import PixelSpace
from robust_det.detectors.batching import Batching
from robust_det.detectors.detector import PRECISIONS, Detector
from robust_det.detectors.fast.patterns import takes_any_layout
from robust_det.detectors.fit import TrainingLoss, batch_norms, kept_modes
from robust_det.detectors.frozen import LiveModel
from robust_det.runs.distributed import ProcessGroup
from robust_det.training.batches import TrainingBatch
from robust_det.training.recipe import Recipe

_STATEFUL = ("model", "optimizer", "scaler")
_REFUSED_NAN = re.compile(r"\bnan\b|invalid numeric")  # by DETR's matcher, before there is a loss
_LONGEST_GRADIENT = 1.0
_PGD_REACH, _LONGEST_STEP = 2.5, 1.25  # in radii: Madry et al.'s in all, and Wong et al.'s for one


class Diverged(ValueError):
    """The weights were not updated, since they would have become NaN."""


class Trainer:
    """Updates `detector`'s model in place. The recipe's precision and learning rate are settled."""

    def __init__(self, detector: Detector, recipe: Recipe, group: ProcessGroup, batches: int):
        self.recipe, self.group, self.batches = recipe, group, batches
        self.model, self.device = detector.adapter.model, detector.device
        self.attacker = replace(
            detector.with_objective(recipe.objective),
            copies=LiveModel(self.model, self.device),
            batching=Batching(recipe.batch_size),
        )
        loss = TrainingLoss(replace(detector, attack_losses=None), PRECISIONS[recipe.precision])
        self.loss_of = group.parallel(loss, self.device)
        groups = _weight_groups(self.model, recipe)
        self.optimizer = torch.optim.AdamW(groups, fused=True)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=recipe.precision == "fp16")
        self.updates = 0

    def state_dict(self) -> dict[str, object]:
        parts = {name: getattr(self, name).state_dict() for name in _STATEFUL}
        return parts | {"updates": self.updates}

    def load_state_dict(self, state: dict) -> None:
        for name in _STATEFUL:
            getattr(self, name).load_state_dict(state[name])
        self.updates = state["updates"]

    def share_done(self, batch: int) -> float:
        return (batch + 0.5) / self.batches

    def learn(self, batch: TrainingBatch) -> float:
        """The loss at the batch's last update, over all workers."""
        done = self.share_done(batch.number)
        for group in self.optimizer.param_groups:
            group["lr"] = group["factor"] * self.recipe.rate(done)
        ball = self.recipe.ball(done)
        spaces = [PixelSpace(batch.images[i], batch.targets[i], ball) for i in batch.attacked]
        method: Callable[..., float] = getattr(self, f"_{self.recipe.method}")
        try:
            loss = method(batch, spaces)
        except ValueError as error:
            if not _REFUSED_NAN.search(str(error)) or isinstance(error, Diverged):
                raise
            raise Diverged("the model's outputs hold NaN") from error
        live = [norm for norm in batch_norms(self.model) if norm.training]
        self.group.average([each for n in live for each in n.buffers() if each.is_floating_point()])
        return loss

    def _plain(self, batch: TrainingBatch, spaces: list[PixelSpace]) -> float:
        return self._update(batch, [batch.images[i] for i in batch.attacked])

    def _pgd(self, batch: TrainingBatch, spaces: list[PixelSpace]) -> float:
        """Madry et al. 2018. The attack meets the model as it would be deployed."""
        steps = self.recipe.steps
        schedule = Schedule.constant(steps, min(_PGD_REACH / steps, _LONGEST_STEP), True)
        with kept_modes(self.model):
            self.model.eval()
            ends = ascend(replace(self.attacker, seed=batch.seed), spaces, schedule, judge=None)
        return self._update(batch, [outcome.image.detach() for outcome, _ in ends])

    def _free(self, batch: TrainingBatch, spaces: list[PixelSpace]) -> float:
        """Shafahi et al. 2019. One backward pass steps the weights and the perturbation."""
        generator = torch.Generator(self.device).manual_seed(batch.seed)
        points = [space.start(generator) for space in spaces]
        for replay in range(self.recipe.replays):
            pairs = list(zip(spaces, points, strict=True))
            images = [space.render(point.requires_grad_())[0] for space, point in pairs]
            loss = self._update(batch, images, replay)
            points = [_advanced(space, point) for space, point in pairs]
        return loss

    def _update(self, batch: TrainingBatch, attacked: list[Tensor], replay: int = 0) -> float:
        changed = dict(zip(batch.attacked, attacked, strict=True))
        images = [changed.get(i, image) for i, image in enumerate(batch.images)]
        self.optimizer.zero_grad()
        loss = self.loss_of(images, batch.targets, batch.number, replay, self.group.rank)
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        length = nn.utils.clip_grad_norm_(self.model.parameters(), _LONGEST_GRADIENT)
        mean = sum(self.group.gather(loss.item())) / self.group.size
        if not math.isfinite(mean):
            raise Diverged(f"the loss is {mean}")
        # In float16 an overflow is routine: the scaler skips that update and lowers its scale.
        if not (self.scaler.is_enabled() or length.isfinite()):
            raise Diverged(f"the loss is {mean:.3g}, and its gradient is {length.item()}")
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.updates += 1
        return mean


def _advanced(space: PixelSpace, point: Tensor) -> Tensor:
    """A step of the whole radius, since there are few."""
    if point.grad is None:
        raise ValueError("no gradient reaches the image, so no attack can be trained against")
    return space.advance(point.detach(), point.grad.nan_to_num(0, 0, 0), 1.0)


@contextmanager
def channels_last(detector: Detector) -> Iterator[None]:
    """Faster in half precision, for a model whose every layer is known to accept it."""
    model = detector.adapter.model
    is_stock = type(model).__module__.startswith("torchvision.models.detection.")
    gains = detector.tuned and detector.precision != "fp32"
    if not (gains and is_stock and all(map(takes_any_layout, model.modules()))):
        yield
        return
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    try:
        yield
    finally:
        model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]


def in_backbone(name: str) -> bool:
    """By a weight's name. A feature pyramid is new wherever the head is."""
    parts = name.split(".")
    return not {"backbone", "vit"}.isdisjoint(parts) and "fpn" not in parts


def _weight_groups(model: nn.Module, recipe: Recipe) -> list[dict[str, object]]:
    """Biases and norms do not decay."""
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            factor = recipe.backbone_factor if in_backbone(name) else 1
            groups.setdefault((factor, recipe.weight_decay * (weight.ndim > 1)), []).append(weight)
    return [
        {"params": weights, "factor": factor, "weight_decay": decay}
        for (factor, decay), weights in groups.items()
    ]
