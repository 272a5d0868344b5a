"""One launch of a plan: opens the run folder, runs what is missing, then summarises."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import TypeVar

from msgspec.structs import asdict, replace

from robust_det.analysis.gates import NO_LABELS, check_gate, check_metric
from robust_det.core import defaults
from robust_det.core.settings import AttackSettings
from robust_det.core.specs import parse_number
from robust_det.data.dataset import Dataset
from robust_det.evaluation import access
from robust_det.evaluation.caveats import caveats
from robust_det.evaluation.class_order import checked_classes
from robust_det.evaluation.forecast import queries_ahead
from robust_det.evaluation.plan import Plan
from robust_det.evaluation.provenance import data_settings, launch_facts, model_settings
from robust_det.evaluation.resuming import Resumption, check_continues
from robust_det.evaluation.runner import Runner
from robust_det.evaluation.shapes import with_shapes
from robust_det.evaluation.worker import Worker
from robust_det.runs.distributed import joined
from robust_det.runs.folder import RunFolder
from robust_det.runs.gates import Gate, read_gate
from robust_det.runs.records import Records
from robust_det.runs.schema import CLEAN, FORMAT, DataFacts, Job, Manifest, Settings
from robust_det.runs.truth import Truth

T = TypeVar("T")
logger = logging.getLogger(__name__)


@dataclass
class Evaluation:
    """A plan that has been checked against its data, and is ready to run."""

    plan: Plan
    dataset: Dataset

    def __post_init__(self) -> None:
        if sigmas := self.plan.options.keypoint_sigmas:
            values = sigmas.split(",") if isinstance(sigmas, str) else sigmas
            self.dataset = self.dataset.with_sigmas([parse_number(value) for value in values])
        self.plan, self._shape_notes = with_shapes(self.plan, self.dataset)
        plan = self.plan
        options = plan.options
        self.options = options
        plan.check()
        self.dataset.check_scorable()
        self.classes = checked_classes(plan.detector, self.dataset, options.label_map)
        source_classes = self.classes
        if plan.source:
            source_classes = access.source_classes(
                plan.source, plan.tasks, self.dataset, self.options.label_map
            )
        self.worker = Worker(self.plan, self.dataset, self.classes, source_classes)
        self.truth = Truth.of(self.dataset, self.classes)
        self.gates = [read_gate(gate, options.norm) for gate in options.gates]
        if options.fail_under is not None:
            self.gates.append(Gate("AP", options.fail_under))

    def run(self, folder: RunFolder, finish: Callable[[], T]) -> T:
        """Run the missing work, then call `finish` on the main process once every worker is done."""
        self._follow(folder)
        truth = self.truth
        loaders = self.options.loaders
        if loaders is None:
            loaders = defaults.GPU_LOADERS if self.plan.detector.device.type == "cuda" else 0
        resumption = Resumption(folder, self.worker)
        with joined() as group, ExitStack() as held:

            def begin() -> Manifest:
                if self.options.progress:
                    for line in self._opening(folder):
                        logger.info(line)
                held.enter_context(folder.locked())
                self._store_queries(folder)  # for those that check a resume
                is_new = not folder.started
                manifest = resumption.begin(self._manifest(group.size), truth)
                if is_new and self.plan.detector.is_black_box:
                    folder.queries_path.touch()
                held.callback(_quietly, resumption.end)
                return manifest

            manifest = group.broadcast(begin)
            self._store_queries(folder)
            self.worker.draws = manifest.adaptation.scored_draws
            if len(manifest.launches) > 1:
                self.worker.retry_failed_calls()
            tasks = self.plan.tasks_in(manifest.attacks)
            pngs = [image.png for image in truth.images]
            records = Records(folder, manifest)
            runner = Runner(
                self.worker, folder, records, tasks, pngs, loaders, self.options.progress
            )
            runner.run(group)
            return group.broadcast(finish)

    def check_gate(self, gate: Gate, folder: RunFolder | None) -> None:
        """Refuse a gate that would have nothing to judge."""
        self._follow(folder)
        if not self.dataset.labelled and self.options.truth != "clean":
            raise ValueError(NO_LABELS)
        truth = self.truth
        scored = {
            label
            for image in truth.images
            for label, is_crowd in zip(image.labels, image.crowd, strict=True)
            if not is_crowd
        }
        names = [
            category.name
            for category in truth.categories
            if category.label in scored or not self.dataset.labelled
        ]
        stored = folder.manifest().attacks if folder and folder.started else []
        check_metric(gate, self.plan.detector.setup.iou_types)
        check_gate(gate, [*stored, *(job for job, _ in self.plan.tasks)], names, self.options.norm)

    def work_ahead(self, folder: RunFolder) -> tuple[int, int]:
        """Return the number of passes over the data, and how many image results are still missing.

        It refuses a folder with different settings, and writes nothing.
        """
        self._follow(folder)
        jobs = [Job(CLEAN, key=CLEAN), *(job for job, _ in self.plan.tasks if not job.suite)]
        passes = sum(job.traits.rounds for job in jobs)
        done = 0
        if folder.started:
            stored = folder.manifest()
            check_continues(folder, stored, self._manifest(1))
            records = Records(folder, stored).refresh()
            for job in [jobs[0], *(job for job, _ in self.plan.tasks_in(stored.attacks))]:
                done += records.count_done(job)
        return passes, passes * len(self.dataset) - done

    def _follow(self, folder: RunFolder | None) -> None:
        """Go on with boxes alone in a folder that was begun so, since its records have nothing else."""
        plan = self.plan
        is_begun_on_boxes = folder and folder.started and not folder.manifest().iou_types
        if is_begun_on_boxes and plan.detector.setup.iou_types:
            options = dataclasses.replace(self.options, boxes_only=True)
            detector = plan.detector.with_setup(iou_types=())
            self.plan = dataclasses.replace(plan, detector=detector, options=options)
            self.__post_init__()

    def _opening(self, folder: RunFolder) -> Iterator[str]:
        """Yield the messages to show before the work starts, which the results do not repeat."""
        if self.options.verbose:
            yield from self._data_notes()
        elif +self.dataset.notes:
            yield dataclasses.replace(self.dataset, caveats=()).summary()
        if self.options.verbose or self.options.out is None:
            yield f"Writing to {folder.path}"
        if self.plan.detector.is_black_box:
            yield queries_ahead(self.worker, folder)

    def _store_queries(self, folder: RunFolder) -> None:
        """Count a black box's calls in the folder, unless its earlier launches did not count theirs."""
        counter = self.plan.detector.setup.queries
        if counter and folder.queries_path.exists():
            counter.store_in(folder.queries_path)

    def _data_notes(self) -> list[str]:
        return [self.dataset.summary(), *self.classes.notes]

    def _manifest(self, workers: int) -> Manifest:
        plan = self.plan
        dataset = self.dataset
        truth = self.truth
        shared = {name: getattr(self.options, name) for name in AttackSettings.declared()}
        shared["truth"] = "labels" if dataset.labelled else "clean"
        settings = Settings(
            **asdict(model_settings(plan.detector, self.options.objective)),
            **asdict(data_settings(dataset, truth, plan.detector.setup.iou_types)),
            **shared,
            source=model_settings(plan.source, self.options.objective) if plan.source else None,
        )
        facts = DataFacts(dataset.source, dataset.labelled, dataset.boxes_read, self._data_notes())
        facts.unmatched = list(self.classes.unmatched)
        launch = launch_facts(plan.detector, self.options.command, workers)
        manifest = Manifest(
            FORMAT, settings, facts, [], [launch], caveats(self.worker, truth) + self._shape_notes
        )
        return replace(
            manifest,
            adaptation=plan.adaptation(),
            is_black_box=plan.detector.is_black_box,
            model_cap=None if plan.detector.setup.tiling else plan.detector.adapter.max_detections,
            truth_asked=self.options.truth == "clean",
            threshold=self.options.threshold,
            gates=self.gates,
            name=self.options.name,
            iou_types=list(plan.detector.setup.iou_types),
        )


def _quietly(step: Callable[[], None]) -> None:
    """Run a clean-up step, hiding its errors so that a full disk or a dead GPU is what is reported."""
    with suppress(OSError, RuntimeError):
        step()
