"""One attack on one photo, and the harm that it did."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from robust_det.attacks.base import Attack, Batch
from robust_det.attacks.suite import worst_outcome
from robust_det.core.instances import CONFIDENT, Instances
from robust_det.core.messages import counted
from robust_det.data.dataset import as_tensor
from robust_det.detectors.detector import Detector
from robust_det.evaluation.launch import Evaluation
from robust_det.explorer import repeat
from robust_det.explorer.photos import Photo
from robust_det.explorer.settings import Models, Settings, main_task
from robust_det.explorer.steps import Frame, Recorder, as_picture, detect
from robust_det.metrics.ap import average_precision
from robust_det.metrics.matching import matched
from robust_det.metrics.outcomes import OUTCOMES, changes_at
from robust_det.report.plots.marks import Names
from robust_det.report.plots.pictures import plot_attack

Progress = Callable[[str, int | None, int], None]
"""Gets a suite's current member, the number of steps where it is known, and the steps so far."""


@dataclass(frozen=True, eq=False, repr=False)
class Trial:
    """An entry of an explorer's history.

    Args:
        settings: the attack, eps, steps, objective and defense.
        detector: the one that was scored, with that defense.
        source: the one that the attack was crafted on, if that is another.
        attacked: the PIL image that was scored; `clean` is the one before.
        before, after: the detections on each.
        truth: the photo's ground truth, or without labels the undefended model's confident detections.
        moved: the same objects afterwards, if the attack moves them.
        parameters: what the attack reports, such as an angle, or a suite's worst member.

    Examples:
        >>> trial = explore(detector).run("cat.jpg", "apgd", eps="4/255")
        >>> trial.clean_ap, trial.ap
    """

    photo: Photo
    settings: Settings
    detector: Detector
    source: Detector | None
    classes: Names
    attacked: Image.Image
    before: Instances[np.ndarray]
    after: Instances[np.ndarray]
    truth: Instances[np.ndarray]
    moved: Instances[np.ndarray] | None
    parameters: dict[str, float | str]
    frames: list[Frame]
    failed_gradients: int

    @property
    def clean(self) -> Image.Image:
        return self.photo.image

    @property
    def clean_ap(self) -> float | None:
        """COCO's AP of the clean photo alone, from 0 to 1. None if it has no objects."""
        return _ap(self.before, self.truth)

    @property
    def ap(self) -> float | None:
        """COCO's AP of the attacked photo alone, from 0 to 1. None if it has no objects."""
        return _ap(self.after, self.truth if self.moved is None else self.moved)

    @property
    def harm(self) -> str:
        """A one-line summary. It includes counts, since AP can stay high while every score falls."""
        clean, attacked = (
            "n/a" if ap is None else f"{100 * ap:.1f}" for ap in (self.clean_ap, self.ap)
        )
        own = " against the undefended model's detections" if self.photo.truth is None else ""
        parts = [f"AP {clean} → {attacked}{own}" if len(self.truth) else "no objects"]
        changes = changes_at(CONFIDENT, self.before, self.after, self.truth)
        if (found := int(np.isin(changes.objects, OUTCOMES).sum())) and self.moved is None:
            parts.append(f"{changes.lost} of {counted(found, 'found objects')} lost")
        was, now = (int((each.scores >= CONFIDENT).sum()) for each in (self.before, self.after))
        parts.append(f"detections {was} → {now}")
        if self.failed_gradients:
            parts.append(f"FAILED: {counted(self.failed_gradients, 'gradients')} NaN or zero")
        return ", ".join(parts)

    def plot(self, threshold: float = CONFIDENT) -> Figure:
        """Plot this trial with `plot_attack`, showing the detections from `threshold` up."""
        return plot_attack(
            self.clean,
            self.attacked,
            self.before,
            self.after,
            truth=self.truth if self.moved is None else self.moved,
            only_found=self.moved is None,
            labels=self.photo.labels,
            classes=self.classes,
            threshold=threshold,
        )

    def save(self) -> Path:
        """Write the images, the settings, the figures and the code, and return their folder."""
        figures = {"clean_AP": self.clean_ap, "AP": self.ap, "summary": self.harm}
        return self.recipe.write(figures | {"parameters": self.parameters})

    @property
    def recipe(self) -> repeat.Reproduction:
        """The `python` and the `command` that repeat the attack, once `save` has been called."""
        models = Models(self.detector, self.source)
        return repeat.Reproduction(self.photo, self.settings, models, self.classes, self.attacked)

    def __repr__(self) -> str:
        return f"{self.photo.name}, {self.settings}: {self.harm}"


@torch.inference_mode(False)
def run_trial(
    models: Models,
    photo: Photo,
    settings: Settings,
    classes: Names,
    stop: threading.Event,
    progress: Progress,
) -> Trial:
    """Attack one photo, as `evaluate` would attack a data set of that photo alone."""
    models = settings.applied_to(models)
    settings = settings.effective(models)
    plan = settings.plan(models.pin(), photo.label_map)
    worker = Evaluation(plan, photo.dataset).worker
    prepared = worker.prepare(photo.index, as_tensor(np.asarray(photo.image)))
    batch = Batch.of([prepared.image], [prepared.attacked.target])

    job, attack = main_task(plan)
    tasks = [task for task in plan.tasks if task[0].member] or [(job, attack)]
    outcomes, frames = [], []
    for number, (member, each) in enumerate(tasks, 1):
        part = f"{member.name}, {number} of {len(tasks)}" if job.suite else ""
        recorder = Recorder(each.traits, stop, partial(progress, part, _steps_of(each)))
        outcomes += each.run_alone(worker.attacked.watched_by(recorder), batch)
        frames.append(recorder.frames)
    worst = worst_outcome(worker.attacked, outcomes, batch.targets[0]) if job.suite else 0

    outcome, attacked = outcomes[worst], as_picture(outcomes[worst].image)
    moved = outcome.target if attack.traits.moves_boxes else None
    return Trial(
        photo=photo,
        settings=settings,
        detector=models.detector,
        source=models.source,
        classes=classes,
        attacked=attacked,
        before=detect(photo.image, plan.detector),
        after=detect(attacked, plan.detector),
        truth=prepared.scored.truth,
        moved=None if moved is None else moved.numpy(),
        parameters={"member": tasks[worst][0].spec} if job.suite else dict(outcome.parameters),
        frames=frames[worst],
        failed_gradients=sum(each.nan_gradients + each.zero_gradients for each in outcomes),
    )


def _ap(found: Instances[np.ndarray], truth: Instances[np.ndarray]) -> float | None:
    return average_precision([matched(found, truth)]) if len(truth) else None


def _steps_of(attack: Attack) -> int | None:
    """Return the attack's number of steps, if its options determine it."""
    ignores_steps = "steps" in attack.inherits and not attack.uses("steps")
    if getattr(attack, "restarts", 1) > 1 or ignores_steps:
        return getattr(attack, "queries", None)
    return getattr(attack, "steps", None)
