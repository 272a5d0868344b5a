"""Runs a model's training, from its first batch or its checkpoint to weights.safetensors."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec
from torch import Tensor

from robust_det.core.messages import Meter, is_out_of_memory
from robust_det.core.specs import format_eps
from robust_det.detectors.fit import trainable
from robust_det.detectors.trained import WeightsInfo, for_any_eps, write_safetensors
from robust_det.evaluation.provenance import launch_facts
from robust_det.runs.distributed import ProcessGroup
from robust_det.runs.folder import RunFolder
from robust_det.training.batches import Batches, TrainingBatch
from robust_det.training.checkpoint import State, read_state
from robust_det.training.layers import faster_layers
from robust_det.training.preparation import Setup, state_digest
from robust_det.training.schedule import budget_at, rate_at
from robust_det.training.trainer import Diverged, Trainer
from robust_det.training.undo import copy_of_weights
from robust_det.training.validation import Epoch, describe_epoch, kept_epoch, warnings_at

logger = logging.getLogger(__name__)

WEIGHTS = "weights.safetensors"
_SAVE_EVERY = 300  # seconds, within an epoch


@dataclass
class Progress:
    """What a checkpoint holds beside tensors. Every random draw follows from `batches`."""

    batches: int = 0
    loss_sum: float = 0.0  # this and `seconds` cover the current epoch
    seconds: float = 0.0
    epochs: list[Epoch] = field(default_factory=list)


@dataclass(frozen=True)
class Account:
    """What training.html and curves.csv show."""

    epochs: list[Epoch]
    kept: Epoch
    settings: dict[str, object]
    launch: dict[str, str]
    notes: list[str]
    warnings: list[str]


class Training:
    """A training run, which leaves the kept weights in the model."""

    def __init__(self, setup: Setup, out: Path, group: ProcessGroup, progress: bool) -> None:
        self.setup = setup
        self.out = out
        self.group = group
        self.recipe = setup.recipe
        self.model = setup.detector.adapter.model
        self.shows_progress = progress and group.is_main
        self.batches = Batches(setup.dataset, setup.classes, setup.detector, self.recipe, group)
        self.checkpoint = setup.checkpoint(out, group.size)
        self.progress = Progress()
        self.kept: dict[str, Tensor] = {}

    def run(self, loaders: int, report: Callable[[Account], None]) -> Path:
        """Train, and return the weights' path. The main process calls `report` after each epoch."""
        self.report = report
        detector = self.setup.detector
        with ExitStack() as held:
            state = self.group.broadcast(lambda: self._begin(held))
            held.enter_context(
                trainable(self.model, detector.device, self.recipe.freeze_batch_norm)
            )
            held.enter_context(faster_layers(detector))
            self.trainer = Trainer(self.setup, self.group, len(self.batches))
            if state:
                self._resume(state)
            self._train(loaders)
            self.model.load_state_dict(self.kept)
        if self.shows_progress:
            logger.info("The weights are those of epoch %d.", self._kept_epoch().number)
        return self.out / WEIGHTS

    def _begin(self, held: ExitStack) -> State:
        """Lock the folder until `held` closes, and return the state to resume from, if there is one."""
        folder = RunFolder(self.out)
        held.enter_context(folder.locked())
        state = read_state(self.out)
        if state:
            # A call that is repeated in one process finds its own result in the model.
            kept_digest = state_digest(state.get("kept", {}))
            self.checkpoint.resume(state, kept_digest == self.setup.settings["weights_sha256"])
        else:
            folder.check_unused()
        if self.shows_progress:
            logger.info("\n".join([*self.setup.notes, self._plan(), f"Writing to {self.out}"]))
        for warning in self.setup.warnings:
            logger.warning(warning)
        return state

    def _plan(self) -> str:
        recipe = self.recipe
        budget = f" at {format_eps(budget_at(recipe).eps, str(recipe.norm))}"
        method = "plain" if recipe.method == "plain" else f"{recipe.method}{budget}"
        if recipe.method == "ap-descent" and recipe.pgd_share:
            method += f", after pgd for the first {recipe.pgd_share:.0%}"
        return (
            f"Method {method}: {len(self.batches)} "
            f"batches of {recipe.batch_size * self.group.size} in {recipe.precision}, "
            f"with a learning rate of up to {recipe.learning_rate:g}"
        )

    def _resume(self, state: State) -> None:
        self.progress = msgspec.convert(state["progress"], Progress)
        self.kept = state["kept"]
        self.trainer.load_state_dict(state["trainer"])
        self.group.broadcast(self._publish)  # a kill may have come between the two writes

    def _train(self, loaders: int) -> None:
        progress = self.progress
        total = len(self.batches)
        with Meter(self.shows_progress).start(
            "training", total, "batches", progress.batches
        ) as meter:
            clock = time.perf_counter()
            for batch in self.batches.starting_at(progress.batches, loaders):
                with self._explained(batch):
                    loss = self.trainer.learn(batch)
                progress.batches += 1
                progress.loss_sum += loss
                progress.seconds += time.perf_counter() - clock
                epoch = len(progress.epochs) + 1
                meter.advance(1, partial("epoch {}, loss {:.3f}".format, epoch, loss))
                save_is_due = time.monotonic() > self.checkpoint.saved_at + _SAVE_EVERY
                if progress.batches % self.batches.per_epoch == 0:
                    self._end_epoch()
                elif self.group.is_main and save_is_due:
                    self._save()
                clock = time.perf_counter()

    def _end_epoch(self) -> None:
        progress = self.progress
        recipe = self.recipe
        validation = self.setup.validation
        number = len(progress.epochs) + 1
        share_done = self.trainer.share_done(progress.batches - 1)
        epoch = Epoch(
            number,
            loss=progress.loss_sum / self.batches.per_epoch,
            learning_rate=rate_at(recipe, share_done),
            eps=None if recipe.method == "plain" else budget_at(recipe, share_done).radius,
            seconds=progress.seconds,
        )
        with self.trainer.average.in_model():
            if validation and (number % recipe.val_every == 0 or number == recipe.epochs):
                epoch.scores = validation.scores(self.setup.detector, self.group)
            progress.epochs.append(epoch)
            if self._kept_epoch() is epoch:
                self.kept = for_any_eps(copy_of_weights(self.model), self.setup.rescaled_norms)
        progress.loss_sum = progress.seconds = 0.0
        self.group.broadcast(self._save)
        self.group.broadcast(self._publish)
        if self.group.is_main:
            if self.shows_progress and epoch.scores:
                logger.info(describe_epoch(epoch))
            for warning in warnings_at(progress.epochs, recipe.method):
                logger.warning(warning)

    def _kept_epoch(self) -> Epoch:
        return kept_epoch(self.progress.epochs, self.recipe.method)

    def _save(self) -> None:
        progress = msgspec.to_builtins(self.progress)
        trainer = self.trainer.state_dict()
        self.checkpoint.save({"progress": progress, "trainer": trainer, "kept": self.kept})

    def _publish(self) -> None:
        """Write the weights and the report, both of which follow from the checkpoint."""
        setup = self.setup
        epochs = self.progress.epochs
        if not epochs:
            return
        defenses = setup.detector.setup.about.get("defenses", ())
        info = WeightsInfo.of(setup.detector.adapter, defenses)
        write_safetensors(self.out / WEIGHTS, self.kept, info)
        warnings = list(setup.warnings)
        for count in range(1, len(epochs) + 1):
            warnings += warnings_at(epochs[:count], self.recipe.method)
        facts = launch_facts(setup.detector, workers=self.group.size)
        launch = {"device": facts.device, "hardware": facts.hardware, **facts.versions}
        settings = dict(self.checkpoint.settings)
        self.report(Account(epochs, self._kept_epoch(), settings, launch, setup.notes, warnings))

    @contextmanager
    def _explained(self, batch: TrainingBatch) -> Iterator[None]:
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise ValueError(
                f"{self.setup.detector.device} has too little memory for {len(batch.images)} "
                "images; lower --batch-size or --min-size"
            ) from error
        except Diverged as error:
            samples = self.setup.dataset.samples
            names = ", ".join(samples[row].name for row in self.batches.rows(batch.number))
            fix = f"Lower --learning-rate from {self.recipe.learning_rate:g}, with a new --out."
            if self.recipe.precision == "fp16":
                fix += " Or use --precision bf16 or fp32, which have a wider range."
            if not self.trainer.updates:
                fix = "No update came before, so check the model's weights and those labels."
            if self.checkpoint.path.exists():
                fix += f" The last good checkpoint stays in {self.out}."
            where = f"epoch {len(self.progress.epochs) + 1}, on {names}"
            raise ValueError(f"training stopped in {where}: {error}. {fix}") from error
