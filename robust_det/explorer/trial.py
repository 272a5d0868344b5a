"""One attack on one photo, and the harm that it did."""

import tempfile
import threading
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from robust_det.analysis.percent import percent
from robust_det.analysis.summary import summarise
from robust_det.api import check_evaluation
from robust_det.core.instances import CONFIDENT, Instances
from robust_det.core.messages import counted, printable
from robust_det.data.images import read_pixels
from robust_det.detectors.detector import Detector
from robust_det.explorer import repeat
from robust_det.explorer.photos import Photo
from robust_det.explorer.settings import Models, Settings, main_task
from robust_det.explorer.steps import Frame, Progress, Recorders, detect
from robust_det.metrics.outcomes import OUTCOMES, Baseline, changes_at, confident, turned_objects
from robust_det.report import answer
from robust_det.report.plots.marks import Names, class_name
from robust_det.report.plots.pictures import plot_attack
from robust_det.runs.distributed import current_device
from robust_det.runs.folder import RunFolder
from robust_det.runs.gates import Grade
from robust_det.runs.records import Records
from robust_det.runs.results import Row, Summary
from robust_det.runs.schema import CLEAN, Target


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
        target: the classes of a targeted attack.
        parameters: what the attack reports, such as an angle, or a suite's worst member.
        clean_ap: COCO's AP of the clean photo alone, from 0 to 1. None if it has no objects.
        row: the result that `evaluate` quotes for this photo.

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
    target: Target | None
    parameters: dict[str, float | str]
    frames: list[Frame]
    clean_ap: float | None
    row: Row

    @property
    def clean(self) -> Image.Image:
        return self.photo.image

    @property
    def ap(self) -> float | None:
        """COCO's AP of the attacked photo alone, from 0 to 1. None if it has no objects."""
        return self.row.metrics["AP"]

    @property
    def grade(self) -> Grade | None:
        """What the figure is worth: robust, limited or faulty. A sound corruption has no grade."""
        return self.row.grade

    @property
    def harm(self) -> str:
        """A one-line summary. It includes counts, since AP can stay high while every score falls."""
        before = len(confident(self.before, CONFIDENT))
        after = len(confident(self.after, CONFIDENT))
        parts = [self.effect, f"detections {before} → {after}", answer.grade(self.row)]
        return ", ".join(filter(None, parts))

    @property
    def effect(self) -> str:
        """The fall of AP, and what became of the objects."""
        if not len(self.truth):
            return "no objects"
        fall = f"AP {percent(self.clean_ap)} → {percent(self.ap)}"
        if self.photo.truth is None:
            fall += " against the undefended model's detections"
        if self.target:
            return f"{fall}, {self._targeted_success(self.target)}"
        changes = changes_at(CONFIDENT, self.before, self.after, self.truth)
        found_clean = int(np.isin(changes.objects, OUTCOMES).sum())
        if not found_clean or self.moved is not None:
            return fall
        return f"{fall}, {changes.lost} of {counted(found_clean, 'found objects')} lost"

    def _targeted_success(self, target: Target) -> str:
        is_found = Baseline.of(confident(self.before, CONFIDENT), self.truth).is_found
        if obstacle := nothing_to_turn(target, self.truth, is_found, self.classes):
            return obstacle
        after = confident(self.after, CONFIDENT)
        objects = self.truth if self.moved is None else self.moved
        labels = turned_objects(is_found, after, objects, target.label, target.source)
        attacked = len(labels["aimed"])
        noun = "found object"
        if target.source is not None:  # a user's class name has no known plural
            noun = class_name(target.source, self.classes) + (" object" if attacked > 1 else "")
        subject = f"{noun}s are" if attacked > 1 else f"{noun} is"
        new_name = class_name(target.label, self.classes)
        return f"{len(labels['turned'])} of {attacked} {subject} now called {new_name}"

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
            "parameters": self.parameters,
        }
        return self.recipe.write(figures)

    @property
    def recipe(self) -> repeat.Reproduction:
        """The `python` and the `command` that repeat the attack, once `save` has been called."""
        models = Models(self.detector, self.source)
        return repeat.Reproduction(self.photo, self.settings, models, self.classes, self.attacked)

    def __repr__(self) -> str:
        return printable(f"{self.photo.name}, {self.settings}: {self.harm}")


def nothing_to_turn(
    target: Target, truth: Instances[np.ndarray], is_found: np.ndarray, classes: Names
) -> str | None:
    """Say why a targeted attack cannot succeed on a photo, if it cannot."""
    if target.source is None:
        wanted = f"object other than {class_name(target.label, classes)}"
        is_attacked = truth.labels != target.label
    else:
        wanted = class_name(target.source, classes)
        is_attacked = truth.labels == target.source
    if not is_attacked.any():
        return f"the photo has no {wanted}"
    if not is_found[is_attacked].any():
        return f"the model finds no {wanted} even on the clean photo"
    return None


@torch.inference_mode(False)
def run_trial(
    models: Models,
    photo: Photo,
    settings: Settings,
    classes: Names,
    stop: threading.Event,
    progress: Progress,
) -> Trial:
    """Evaluate a data set of this photo alone, and keep the result that its report leads with."""
    models = settings.applied_to(models)
    settings = settings.effective(models)
    sources = [models.source] if models.source else None
    options = replace(settings.options, label_map=photo.label_map)
    evaluation = check_evaluation(models.detector, sources, photo.dataset, options)
    detector = evaluation.plan.detector
    recorders = Recorders(stop, progress)
    evaluation.worker.watcher_for = recorders.for_job
    with tempfile.TemporaryDirectory() as scratch, current_device(detector.device):
        folder = RunFolder(Path(scratch))
        summary = evaluation.run(folder, lambda: summarise(folder, export=False))
        row = _quoted_row(summary)
        manifest = folder.manifest()
        key = row.chosen_members[0] if row.chosen_members else row.key
        job = next(job for job in manifest.attacks if job.key == key)
        records = Records(folder, manifest).refresh()
        clean_record = records.read(records.places(CLEAN)[0])
        record = records.read(records.results(job)[0])
        pixels = read_pixels(folder.image_path(key, evaluation.truth.images[0].png))
        attacked = Image.fromarray(pixels)
        # A black box counts its queries in the folder, so these calls need it too.
        before = detect(photo.image, detector)
        after = detect(attacked, detector)

    parameters: dict[str, float | str] = {"member": job.spec} if job.member else {}
    if row.unaware or row.spec != main_task(evaluation.plan).job.spec:
        parameters["strongest attack"] = row.label
    truth = clean_record.truth.instances() if clean_record.truth else photo.truth
    assert truth is not None
    return Trial(
        photo=photo,
        settings=settings,
        detector=models.detector,
        source=models.source,
        classes=classes,
        attacked=attacked,
        before=before,
        after=after,
        truth=truth,
        moved=record.truth.instances() if record.truth and record.moved else None,
        target=job.target,
        parameters=parameters | record.parameters,
        frames=recorders.frames(key),
        clean_ap=summary.clean["AP"],
        row=row,
    )


def _quoted_row(summary: Summary) -> Row:
    """Return the row to show. With one photo, an error is the whole result, so it is raised."""
    for row in summary.rows:
        for failure in row.failed:
            raise ValueError(failure.error)
    return answer.leading_row(summary) or summary.attacks[0]  # min-eps has no AP to lead with
