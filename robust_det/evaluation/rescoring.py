"""Scores the images that one run's attacks have saved on another model, in a run of its own."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

from msgspec.structs import replace
from torch import Tensor

from robust_det.analysis.gates import covers
from robust_det.attacks.base import Attack
from robust_det.attacks.batch import Outcome
from robust_det.attacks.threat import Budget
from robust_det.core import defaults
from robust_det.core.files import sha256
from robust_det.core.traits import Traits
from robust_det.data.dataset import as_tensor
from robust_det.data.images import read_pixels
from robust_det.detectors.detector import Detector
from robust_det.evaluation.access import Task
from robust_det.evaluation.launch import Evaluation
from robust_det.evaluation.plan import Plan
from robust_det.evaluation.worker import Worker
from robust_det.evaluation.worker.passes import Pass
from robust_det.evaluation.worker.prepared import Prepared
from robust_det.runs.folder import RunFolder, json_digest
from robust_det.runs.records import Records
from robust_det.runs.results import Row
from robust_det.runs.schema import Adaptation, Job, Manifest, ModelSettings, Record


class SavedAttack(NamedTuple):
    """The images that one attack has saved, and what each took to craft, by the image's index."""

    job: Job  # that scores them
    pngs: list[Path]
    gradients: Counter[int]
    seconds: dict[int, float]


class SourceRun(NamedTuple):
    """What other models are scored on: the saved images of a finished run."""

    model: ModelSettings
    data_pixels_sha256: str
    attacks: list[SavedAttack]

    @property
    def name(self) -> str:
        return self.model.model

    @classmethod
    def read(cls, folder: RunFolder) -> "SourceRun":
        manifest = folder.manifest()
        records = Records(folder, manifest).refresh()
        rows = folder.summary().transferred_attacks
        settings = {
            name: getattr(manifest.settings, name) for name in ModelSettings.__struct_fields__
        }
        return cls(
            replace(ModelSettings(**settings), model=folder.name),
            manifest.settings.data_pixels_sha256,
            [_saved_attack(folder, records, row) for row in rows],
        )


def _saved_attack(folder: RunFolder, records: Records, row: Row) -> SavedAttack:
    jobs = {job.key: job for job in folder.manifest().attacks}
    gradients = Counter[int]()
    seconds: dict[int, float] = {}
    for member in row.members or [row]:
        for _, locations in records.rounds(jobs[member.key]):
            for record in records.read_each(locations.values()):
                gradients[record.image] += record.gradients
                seconds[record.image] = seconds.get(record.image, 0) + record.seconds
    pngs = [folder.image_path(row.key, image.png) for image in folder.truth().images]
    # With other images, or other faults, it is another job, for which no stored record counts.
    png_hashes = [sha256(png) if png.exists() else None for png in pngs]
    job = Job(
        row.spec,
        row.eps,
        digest=json_digest([png_hashes, row.faults])[:16],
        traits=replace(row.traits, rounds=1),
        uses=jobs[row.key].uses,
        source_faults=tuple(row.faults),
    )
    return SavedAttack(job, pngs, gradients, seconds)


class _Crafted(Attack):
    """Stands for an attack that has already run, of which only the budget is still needed."""

    budget: Budget | None = None

    traits: ClassVar[Traits] = Traits(gradients=False)

    @property
    def ball(self) -> Budget | None:
        return self.budget

    def with_objective(self, detector: Detector) -> Detector:
        return detector


@dataclass(frozen=True)
class _RescoringPlan(Plan):
    source_run: SourceRun

    @cached_property
    def tasks(self) -> list[Task]:
        jobs = [attack.job for attack in self.source_run.attacks]
        budgets = [Budget(job.eps, self.options.norm) if job.eps else None for job in jobs]
        return [
            Task(job, _Crafted(budget=budget)) for job, budget in zip(jobs, budgets, strict=True)
        ]

    def check(self) -> None:
        """Check nothing, since the attacks were checked for the source's run."""

    def adaptation(self) -> Adaptation:
        return Adaptation(scored_draws=defaults.SCORED_DRAWS if self.detector.is_random else 1)


class _RescoringWorker(Worker):
    plan: _RescoringPlan

    def craft(self, pass_: Pass, attack: Attack, inputs: list[Prepared]) -> list[Outcome]:
        pngs = [self._saved(pass_.job).pngs[prepared.index] for prepared in inputs]
        if not all(png.exists() for png in pngs):
            raise ValueError("the attack on the source model left no image")
        return [Outcome(as_tensor(read_pixels(png))) for png in pngs]

    def attack(
        self, pass_: Pass, attack: Attack, inputs: list[Prepared]
    ) -> list[tuple[Record, Tensor]]:
        """Score the saved images. Their cost is that of crafting them, and not of reading them."""
        saved = self._saved(pass_.job)
        results = super().attack(pass_, attack, inputs)
        for record, _ in results:
            record.gradients = saved.gradients[record.image]
            record.seconds = saved.seconds[record.image]
        return results

    def _saved(self, job: Job) -> SavedAttack:
        return next(saved for saved in self.plan.source_run.attacks if saved.job.work == job.work)


@dataclass
class Rescoring(Evaluation):
    """An evaluation of a target model, whose attacks are the saved images of a source's run."""

    plan: _RescoringPlan

    @classmethod
    def of(cls, source: SourceRun, target: Evaluation, name: str, out: Path) -> "Rescoring":
        jobs = [attack.job for attack in source.attacks]
        options = dataclasses.replace(
            target.options,
            name=name,
            out=str(out),
            gates=[gate for gate in target.gates if any(covers(gate, job) for job in jobs)],
            save_images=False,
            transfer_matrix=False,
        )
        return cls(_RescoringPlan(target.plan.detector, None, options, source), target.dataset)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.worker = _RescoringWorker(self.plan, self.dataset, self.classes, self.classes)

    def _manifest(self, workers: int) -> Manifest:
        manifest = super()._manifest(workers)
        source = self.plan.source_run
        if manifest.settings.data_pixels_sha256 != source.data_pixels_sha256:
            raise ValueError(
                f"the images have changed since {source.name} was attacked; restore them, "
                "or give another --out"
            )
        return replace(manifest, settings=replace(manifest.settings, source=source.model))
