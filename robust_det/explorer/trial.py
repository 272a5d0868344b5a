"""One attack on one photo, and the harm that it did."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from robust_det.analysis import checks
from robust_det.analysis.grades import grade_of, limits_of
from robust_det.attacks.ap_descent import MOST_STEPS
from robust_det.attacks.base import Attack, Batch
from robust_det.attacks.batch import Outcome
from robust_det.attacks.suite import worst_outcome
from robust_det.core.instances import CONFIDENT, Instances
from robust_det.core.messages import counted, printable
from robust_det.data.dataset import as_tensor
from robust_det.detectors.detector import Detector
from robust_det.evaluation.access import is_black_box
from robust_det.evaluation.launch import Evaluation
from robust_det.evaluation.plan import Task
from robust_det.evaluation.worker import Prepared, Worker
from robust_det.explorer import repeat
from robust_det.explorer.photos import Photo
from robust_det.explorer.settings import Models, Settings, main_task
from robust_det.explorer.steps import Frame, Recorder, as_picture, detect
from robust_det.metrics.ap import average_precision
from robust_det.metrics.matching import matched
from robust_det.metrics.outcomes import OUTCOMES, changes_at
from robust_det.report import answer
from robust_det.report.plots.marks import Names
from robust_det.report.plots.pictures import plot_attack
from robust_det.runs.gates import Grade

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
        faults, limits: why its `grade` is "faulty", or only "limited".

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
    faults: list[str]
    limits: list[str]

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
    def grade(self) -> Grade:
        """What the figure is worth, by the rule that grades a run: robust, limited or faulty."""
        return grade_of(self.faults, self.limits)

    @property
    def harm(self) -> str:
        """A one-line summary. It includes counts, since AP can stay high while every score falls."""
        clean, attacked = (
            "n/a" if ap is None else f"{100 * ap:.1f}" for ap in (self.clean_ap, self.ap)
        )
        basis = " against the undefended model's detections" if self.photo.truth is None else ""
        parts = [f"AP {clean} → {attacked}{basis}" if len(self.truth) else "no objects"]
        changes = changes_at(CONFIDENT, self.before, self.after, self.truth)
        if (found := int(np.isin(changes.objects, OUTCOMES).sum())) and self.moved is None:
            parts.append(f"{changes.lost} of {counted(found, 'found objects')} lost")
        was, now = (int((side.scores >= CONFIDENT).sum()) for side in (self.before, self.after))
        parts.append(f"detections {was} → {now}")
        return ", ".join([*parts, answer.grade(self)])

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
        figures = {
            "clean_AP": self.clean_ap,
            "AP": self.ap,
            "grade": self.grade,
            "summary": self.harm,
        }
        return self.recipe.write(figures | {"parameters": self.parameters})

    @property
    def recipe(self) -> repeat.Reproduction:
        """The `python` and the `command` that repeat the attack, once `save` has been called."""
        models = Models(self.detector, self.source)
        return repeat.Reproduction(self.photo, self.settings, models, self.classes, self.attacked)

    def __repr__(self) -> str:
        return printable(f"{self.photo.name}, {self.settings}: {self.harm}")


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
    tasks = [task for task in plan.tasks if task.job.member] or [Task(job, attack)]
    outcomes = []
    frames = []
    for number, (member, member_attack) in enumerate(tasks, 1):
        part = f"{member.name}, {number} of {len(tasks)}" if job.suite else ""
        recorder = Recorder(
            member_attack.traits, stop, partial(progress, part, _steps_of(member_attack))
        )
        outcomes += member_attack.run_alone(worker.attacked.watched_by(recorder), batch)
        frames.append(recorder.frames)
    worst = worst_outcome(worker.attacked, outcomes, batch.targets[0]) if job.suite else 0

    outcome = outcomes[worst]
    attacked = as_picture(outcome.image)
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
        parameters={"member": tasks[worst].job.spec} if job.suite else dict(outcome.parameters),
        frames=frames[worst],
        failed_gradients=_failed_gradients(outcomes),
        faults=list(_faults(worker, prepared, Task(job, attack), outcomes)),
        limits=limits_of(
            [part for part, _ in tasks],
            black_box=is_black_box(worker.attacked) and plan.source is None,
            source=plan.source is not None,
            converged=outcome.gradients < MOST_STEPS if job.converges else None,
        ),
    )


def _failed_gradients(outcomes: list[Outcome]) -> int:
    return sum(outcome.nan_gradients + outcome.zero_gradients for outcome in outcomes)


def _faults(
    worker: Worker, prepared: Prepared, task: Task, outcomes: list[Outcome]
) -> Iterator[str]:
    """Yield the faults that a run's self-checks would find on this photo."""
    job, attack = task
    adaptation = worker.plan.adaptation()
    if job.fallback or adaptation.blocked:
        yield checks.NO_GRADIENTS
    if adaptation.faithful is False:
        yield checks.UNFAITHFUL
    if _failed_gradients(outcomes):
        yield checks.GRADIENTS.fault
    is_checkable = any(outcome.gradients for outcome in outcomes)
    is_checkable &= not (job.traits.features or adaptation.blocked)
    if is_checkable and len(prepared.attacked.truth) and worker.is_masked(attack, prepared):
        yield checks.MASKING.fault
    is_unchanged = all(torch.equal(outcome.image, prepared.image) for outcome in outcomes)
    if is_unchanged and job.kind == "attack":
        yield checks.EFFECT.fault


def _ap(detections: Instances[np.ndarray], truth: Instances[np.ndarray]) -> float | None:
    return average_precision([matched(detections, truth)]) if len(truth) else None


def _steps_of(attack: Attack) -> int | None:
    """Return the attack's number of steps, if its options determine it."""
    ignores_steps = "steps" in attack.inherits and not attack.uses("steps")
    if getattr(attack, "restarts", 1) > 1 or ignores_steps:
        return getattr(attack, "queries", None)
    return getattr(attack, "steps", None)
