"""One launch of a plan: opens the run folder, runs what is missing, and hands over to the summary."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import TypeVar

import torch
from msgspec.structs import asdict, replace

from robust_det.data.dataset import Dataset
from robust_det.data.labels import ClassMatch, LabelMap, match_classes
from robust_det.data.truth import TruthDocument, truth_document
from robust_det.detectors.detector import Detector
from robust_det.evaluation import access
from robust_det.evaluation.gates import check_gate
from robust_det.evaluation.plan import Plan
from robust_det.evaluation.resuming import Resumption, check_continues
from robust_det.evaluation.runner import Runner
from robust_det.evaluation.summary import MODELS_CAP
from robust_det.evaluation.worker import Worker
from robust_det.runs import provenance
from robust_det.runs.distributed import joined
from robust_det.runs.folder import RunFolder
from robust_det.runs.records import Records
from robust_det.runs.schema import CLEAN, FORMAT, DataFacts, Job, Manifest, Settings

T = TypeVar("T")
logger = logging.getLogger(__name__)


@dataclass
class Launch:
    plan: Plan
    dataset: Dataset
    label_map: LabelMap | None
    loaders: int
    progress: bool
    command: str | None

    def __post_init__(self) -> None:
        self.classes = self._match(self.plan.detector)
        source_classes, plan = self.classes, self.plan
        if plan.source:
            source_classes = access.source_classes(
                plan.source, plan.tasks, self.dataset, self.label_map
            )
        self.worker = Worker(self.plan, self.dataset, self.classes, source_classes)

    def run(self, folder: RunFolder, finish: Callable[[], T]) -> T:
        """`finish` runs on the main process, once every worker is done."""
        truth = truth_document(self.dataset, self.classes)
        resumption = Resumption(folder, self.worker)
        with joined() as group, ExitStack() as held:

            def begin() -> Manifest:
                if self.progress:
                    logger.info("\n".join([*self._data_notes(), f"Writing to {folder.path}"]))
                held.enter_context(folder.locked())
                manifest = resumption.begin(self._manifest(truth, group.size), truth)
                held.callback(_quietly, resumption.end)
                return manifest

            manifest = group.broadcast(begin)
            tasks = self.plan.tasks_in(manifest.attacks)
            pngs = [image["png"] for image in truth["images"]]
            records = Records(folder, manifest)
            runner = Runner(self.worker, folder, records, tasks, pngs, self.loaders, self.progress)
            runner.run(group)
            return group.broadcast(finish)

    def check_gates(self) -> None:
        if not self.plan.gates:
            return
        truth = truth_document(self.dataset, self.classes)
        scored = {
            label
            for image in truth["images"]
            for label, is_crowd in zip(image["labels"], image["crowd"], strict=True)
            if not is_crowd
        }
        names = [
            each["name"]
            for each in truth["categories"]
            if each["label"] in scored or not self.dataset.labelled
        ]
        jobs = [*self.plan.stored, *(job for job, _ in self.plan.tasks)]
        for gate in self.plan.gates:
            check_gate(gate, jobs, names, self.plan.settings.norm)

    def work_ahead(self, folder: RunFolder) -> tuple[int, int]:
        """The passes over the data, and how many of their images the folder still lacks.

        It refuses a folder whose settings are others, and writes nothing.
        """
        jobs = [Job(CLEAN, key=CLEAN), *(job for job, _ in self.plan.tasks if not job.suite)]
        passes, done = sum(job.traits.rounds for job in jobs), 0
        if folder.started:
            stored, truth = folder.manifest(), truth_document(self.dataset, self.classes)
            check_continues(folder, stored, self._manifest(truth, 1))
            records = Records(folder, stored).refresh()
            for job in [jobs[0], *(job for job, _ in self.plan.tasks_in(stored.attacks))]:
                for _, places in records.rounds(job):
                    done += sum(not place.failed for place in places.values())
        return passes, passes * len(self.dataset) - done

    def _match(self, detector: Detector) -> ClassMatch:
        return match_classes(self.dataset, detector.classes, detector.labels, self.label_map)

    def _data_notes(self) -> list[str]:
        return [self.dataset.summary(), *self.classes.notes]

    def _manifest(self, truth: TruthDocument, workers: int) -> Manifest:
        plan, dataset = self.plan, self.dataset
        settings = Settings(
            **asdict(provenance.model_settings(plan.detector, plan.objective)),
            **asdict(provenance.data_settings(dataset, truth)),
            **asdict(plan.settings),
            source=provenance.model_settings(plan.source, plan.objective) if plan.source else None,
        )
        facts = DataFacts(dataset.source, dataset.labelled, dataset.boxes_read, self._data_notes())
        launch = provenance.launch_facts(plan.detector, self.command, workers)
        manifest = Manifest(FORMAT, settings, facts, [], [launch], self._qualifiers(truth))
        return replace(manifest, threshold=plan.threshold, gates=list(plan.gates))

    def _qualifiers(self, truth: TruthDocument) -> list[str]:
        """What must stand beside every figure."""
        adapter, notes = self.plan.detector.adapter, []
        if left_out := self.classes.left_out:
            listed = ", ".join(f"{name} ({count})" for name, count in left_out.items())
            notes.append(f"Not scored, with their numbers of boxes: {listed}. See --label-map.")
        unknown = self.worker.source_classes.left_out.keys() - left_out
        if unknown and access.reads_classes(self.plan.tasks):
            notes.append(
                f"The source model lacks, and so does not attack: {', '.join(sorted(unknown))}."
            )
        notes += filter(None, [self.classes.assumed])
        most = max(image["crowd"].count(False) for image in truth["images"])
        if adapter.max_detections and most > adapter.max_detections:
            notes.append(
                f"{MODELS_CAP} {adapter.max_detections} detections an image, and an image has "
                f"{most} objects. Raise the model's own cap, and --max-detections with it."
            )
        if {each.dtype for each in adapter.model.parameters()} & {torch.float16, torch.bfloat16}:
            notes.append("The weights are in half precision, and were run in float32.")
        if self.plan.detector.about.get("weights", "given") is None:
            notes.append("The weights are random.")
        return [*notes, *access.caveats(self.plan.detector, self.dataset), *adapter.notes]


def _quietly(step: Callable[[], None]) -> None:
    """After a full disk or a dead GPU, that error is the one to show."""
    with suppress(OSError, RuntimeError):
        step()
