"""Updates a model on one batch, by each training method."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from robust_det.attacks.ascent import Schedule, ascend
from robust_det.attacks.threat import PixelSpace
from robust_det.detectors.detector import Detector
from robust_det.detectors.devices import Batching
from robust_det.detectors.fit import kept_modes
from robust_det.detectors.frozen import LiveModel
from robust_det.detectors.wrappers.user_code import set_eval
from robust_det.runs.distributed import ProcessGroup
from robust_det.training.ap_loss import APLoss
from robust_det.training.averaging import WeightAverage, running_statistics
from robust_det.training.batch_loss import BatchLoss
from robust_det.training.batches import TrainingBatch
from robust_det.training.checkpoint import State
from robust_det.training.preparation import Setup
from robust_det.training.schedule import budget_at, method_at, rate_at

_REFUSED_NAN = re.compile(r"\bnan\b|invalid numeric")  # raised by DETR's matcher, before any loss
_LONGEST_GRADIENT = 1.0
_MOST_UNATTACKED = 10  # batches in a row
_AP_SCHEDULE = Schedule(0, random_start=True, momentum=0, first_size=1.25, last_size=0.3)
# In radii: the total over all steps (Madry et al.), and the longest single step (Wong et al.).
_PGD_REACH = 2.5
_LONGEST_STEP = 1.25


class Diverged(ValueError):
    """The weights were not updated, since they would have become NaN."""


class Trainer:
    """Updates the setup's model in place, one batch at a time."""

    def __init__(self, setup: Setup, group: ProcessGroup, batches: int):
        detector = replace(setup.detector, batching=Batching(setup.recipe.batch_size))
        self.recipe = setup.recipe
        self.group = group
        self.batches = batches
        self.model = detector.adapter.model
        self.device = detector.device
        live = detector.with_setup(copies=LiveModel(self.model, self.device))
        objective = self.recipe.objective if self.recipe.method == "pgd" else "training"
        self.attacker = live.with_objective(objective)
        self.ap_loss = None
        if self.recipe.method == "ap-descent":
            self.ap_loss = APLoss(setup.labels_with_objects(), detector.nms_iou)
        self.loss_of = group.parallel(BatchLoss(live, self.recipe), self.device)
        self.optimizer = self._optimizer(detector.adapter.in_backbone)
        self.scaler = torch.amp.GradScaler(
            self.device.type, enabled=self.recipe.precision == "fp16"
        )
        self.average = WeightAverage(self.model, self.recipe.averaged_share or 0)
        self.updates = 0
        self.unattacked_batches = 0  # in a row, on which the attack had no gradient
        self._needs_own_pass = self.recipe.method == "free" and _may_block_gradients(detector)

    def state_dict(self) -> State:
        states = {name: part.state_dict() for name, part in self._stateful_parts().items()}
        return states | {"updates": self.updates}

    def load_state_dict(self, state: State) -> None:
        for name, part in self._stateful_parts().items():
            part.load_state_dict(state[name])
        self.updates = state["updates"]

    def _stateful_parts(self) -> State:
        parts: State = {"model": self.model, "optimizer": self.optimizer, "scaler": self.scaler}
        if self.recipe.averaged_share:  # else it equals the model after each batch
            parts["average"] = self.average
        return parts if self.ap_loss is None else parts | {"ap_loss": self.ap_loss}

    def _optimizer(self, in_backbone: Callable[[str], bool]) -> torch.optim.Optimizer:
        """Build AdamW, grouping weights by learning rate and decay. Biases and norms do not decay."""
        groups: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
        for name, weight in self.model.named_parameters():
            if weight.requires_grad:
                factor = self.recipe.backbone_factor if in_backbone(name) else 1
                groups[factor, self.recipe.weight_decay if weight.ndim > 1 else 0.0].append(weight)
        settings = [
            {"params": weights, "factor": factor, "weight_decay": decay}
            for (factor, decay), weights in groups.items()
        ]
        return torch.optim.AdamW(settings, fused=True)

    def share_done(self, batch: int) -> float:
        return (batch + 0.5) / self.batches

    def learn(self, batch: TrainingBatch) -> float:
        """Train on one batch, and return the loss at its last update, averaged over the workers."""
        done = self.share_done(batch.number)
        for group in self.optimizer.param_groups:
            group["lr"] = group["factor"] * rate_at(self.recipe, done)
        budget = budget_at(self.recipe, done)
        spaces = [PixelSpace(batch.images[i], batch.targets[i], budget) for i in batch.attacked]
        methods = {
            "plain": self._plain,
            "pgd": self._pgd,
            "ap-descent": self._ap_descent,
            "free": self._free,
        }
        try:
            loss = methods[method_at(self.recipe, done)](batch, spaces)
        except ValueError as error:
            if not _REFUSED_NAN.search(str(error)) or isinstance(error, Diverged):
                raise
            raise Diverged("the model's outputs hold NaN") from error
        self.group.average(running_statistics(self.model))  # so that all workers have the same
        self.average.update(batch.number + 1)
        return loss

    def _plain(self, batch: TrainingBatch, spaces: list[PixelSpace]) -> float:
        return self._update(batch, [batch.images[i] for i in batch.attacked])

    def _pgd(self, batch: TrainingBatch, spaces: list[PixelSpace]) -> float:
        """Train as Madry et al. 2018 do. The attack runs on the model in eval mode, as deployed."""
        steps = self.recipe.steps
        schedule = Schedule.constant(steps, min(_PGD_REACH / steps, _LONGEST_STEP), True)
        return self._update(batch, self._attacked(self.attacker, batch, spaces, schedule))

    def _ap_descent(self, batch: TrainingBatch, spaces: list[PixelSpace]) -> float:
        """Attack the smooth AP, and then raise it, together with the model's own training loss."""
        assert self.ap_loss is not None
        self.ap_loss.set_prices(batch.images[0])
        attacker = replace(self.attacker, objective=self.ap_loss.objective)
        attacker = attacker.with_setup(through_proposals=True)
        schedule = replace(_AP_SCHEDULE, steps=self.recipe.steps)
        attacked = self._attacked(attacker, batch, spaces, schedule)
        loss = self._update(batch, attacked, ap_loss=self.ap_loss)
        self.ap_loss.remember(self.group)
        return loss

    def _attacked(
        self, attacker: Detector, batch: TrainingBatch, spaces: list[PixelSpace], schedule: Schedule
    ) -> list[Tensor]:
        with kept_modes(self.model):
            set_eval(self.model)
            ends = ascend(replace(attacker, seed=batch.seed), spaces, schedule, judge=None)
        outcomes = [outcome for outcome, _ in ends]
        has_gradient = [
            outcome.zero_gradients < outcome.gradients
            for outcome, space in zip(outcomes, spaces, strict=True)
            if len(space.target)
        ]
        self._check_attack(has_gradient)
        return [outcome.image.detach() for outcome in outcomes]

    def _check_attack(self, has_gradient: list[bool]) -> None:
        """Stop a run whose attack does nothing, since its weights would pass for hardened ones."""
        over_workers = self.group.concatenate(has_gradient)
        if over_workers:
            self.unattacked_batches = 0 if any(over_workers) else self.unattacked_batches + 1
        if self.unattacked_batches >= min(_MOST_UNATTACKED, self.batches // self.recipe.epochs):
            raise ValueError(
                "the gradients at the images are all zero, so no attack can be trained against. "
                "Move any rounding or detach() out of the adapter, and give it as --defense"
            )

    def _free(self, batch: TrainingBatch, spaces: list[PixelSpace]) -> float:
        """Train as Shafahi et al. 2019 do: one backward pass steps the weights and the perturbation."""
        generator = torch.Generator(self.device).manual_seed(batch.seed)
        points = [space.start(generator) for space in spaces]
        for replay in range(self.recipe.replays):
            pairs = list(zip(spaces, points, strict=True))
            images = [space.render(point.requires_grad_())[0] for space, point in pairs]
            shown = [image.detach() for image in images] if self._needs_own_pass else images
            loss = self._update(batch, shown, replay)
            if self._needs_own_pass:
                gradients = self._image_gradients(batch, images)
                for point, gradient in zip(points, gradients, strict=True):
                    point.grad = gradient
            points = [_advanced(space, point) for space, point in pairs]
        self._check_attack([bool(point.grad.any()) for _, point in pairs if point.grad is not None])
        return loss

    def _image_gradients(self, batch: TrainingBatch, images: list[Tensor]) -> list[Tensor]:
        attacker = replace(self.attacker, objective="training", seed=batch.seed).with_setup(draws=1)
        with kept_modes(self.model):
            set_eval(self.model)
            return attacker.gradients(images, [batch.targets[i] for i in batch.attacked])

    def _update(
        self,
        batch: TrainingBatch,
        attacked: list[Tensor],
        replay: int = 0,
        ap_loss: APLoss | None = None,
    ) -> float:
        changed = dict(zip(batch.attacked, attacked, strict=True))
        images = [changed.get(i, image) for i, image in enumerate(batch.images)]
        self.optimizer.zero_grad()
        loss = self.loss_of(images, batch, (batch.number, replay, self.group.rank), ap_loss)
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


def _may_block_gradients(detector: Detector) -> bool:
    """Check whether the model's code may hold a step that an attack must cross straight-through.

    Crossing it in the training pass would change the weights' gradients too.
    """
    is_traced = detector.gradient_path().is_traced
    return is_traced or bool(detector.with_setup(defenses=()).approximated_steps())


def _advanced(space: PixelSpace, point: Tensor) -> Tensor:
    """Step the perturbation by the whole radius, since there are few steps."""
    if point.grad is None:
        raise ValueError("no gradient reaches the image, so no attack can be trained against")
    return space.advance(point.detach(), point.grad.nan_to_num(0, 0, 0), 1.0)
