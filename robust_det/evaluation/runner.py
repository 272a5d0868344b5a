"""Runs a plan in phases (the clean pass, then each attack round), storing each result at once."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from robust_det.attacks.base import Attack
from robust_det.core.messages import Meter
from robust_det.detectors.devices import check_alive, grouped
from robust_det.evaluation.forecast import Forecast
from robust_det.evaluation.pictures import Pictures
from robust_det.evaluation.plan import Task
from robust_det.evaluation.worker import Worker
from robust_det.evaluation.worker.passes import CLEAN_PASS, Pass, closing_record
from robust_det.evaluation.worker.prepared import Prepared
from robust_det.runs.distributed import ProcessGroup
from robust_det.runs.folder import RunFolder
from robust_det.runs.records import Location, Records
from robust_det.runs.schema import CLEAN, Job, Record

Result = tuple[Record, Tensor | None]  # with the image that was scored, unless it failed
Inputs = dict[int, Prepared | Exception]


@dataclass
class Phase:
    """The remaining work in one pass over the images, in which several attacks may each run a round."""

    passes: list[Pass] = field(default_factory=list)
    missing: dict[str, set[int]] = field(default_factory=dict)  # the images that each pass lacks
    blocked: dict[tuple[str, int], str] = field(default_factory=dict)  # by an earlier round's error


@dataclass
class Runner:
    worker: Worker
    folder: RunFolder
    records: Records
    tasks: list[Task]
    pngs: list[str]
    loaders: int
    progress: bool

    def run(self, group: ProcessGroup) -> None:
        """Compute the missing records. The main worker plans each phase, and all share its images."""
        jobs = [job for job, _ in self.tasks]
        self._pictures = Pictures(self.folder, self.pngs, jobs, self.worker.plan.options)
        self._forecast = group.broadcast(partial(self._work_ahead, group.size))
        meter = Meter(self.progress and group.is_main, self._forecast.seconds_left)
        with self.records.appending() as self._append, meter:
            self._run_phase("clean images", group.broadcast(self._clean_phase), group, meter)
            self._clean = group.broadcast(lambda: self.records.refresh().places(CLEAN))
            unfinished = group.broadcast(self._unfinished_keys)
            tasks = [task for task in self.tasks if task.job.key in unfinished]
            rounds = max((job.traits.rounds for job, _ in tasks), default=0)
            for index in range(rounds):
                phase = group.broadcast(partial(self._attack_phase, tasks, index))
                title = f"round {index + 1}" if rounds > 1 else "attacking"
                self._run_phase(title, phase, group, meter)
        group.broadcast(self._finish_pictures)

    def _work_ahead(self, workers: int) -> Forecast:
        """Count, for each pass, the images that are left and the forward passes that each costs."""
        forward_passes = {CLEAN: float(self.worker.draws)}
        images_left = {CLEAN: len(self._lacking(self.records.refresh().places(CLEAN))) / workers}
        is_random = self.worker.draws > 1
        gradient_draws = self.worker.attacked.setup.draws if is_random else 1
        for job, attack in self.tasks:
            for index, (_, locations) in enumerate(self.records.rounds(job)):
                key = job.round_key(index)
                forward_passes[key] = attack.passes(index) * gradient_draws + self.worker.draws
                # A converging attack always runs rounds 0 to 2, and the later ones only if needed.
                may_be_skipped = job.converges and index > 2
                is_certain = not job.suite and not may_be_skipped
                images_left[key] = len(self._lacking(locations)) / workers if is_certain else 0
        return Forecast(forward_passes, images_left)

    def _clean_phase(self) -> Phase:
        return Phase([CLEAN_PASS], {CLEAN: self._lacking(self.records.refresh().places(CLEAN))})

    def _unfinished_keys(self) -> set[str]:
        """Return the keys of the jobs that lack a result, or an image that is to be saved."""
        return {
            job.key
            for job, _ in self.tasks
            if not job.suite
            and (self._lacking(self.records.results(job)) or self._pictures.unsaved(job.key))
        }

    def _attack_phase(self, tasks: list[Task], index: int) -> Phase:
        self.records.refresh()
        phase = Phase()
        for job, attack in tasks:
            if index < job.traits.rounds:
                self._add_round(phase, job, attack, index)
        return phase

    def _add_round(self, phase: Phase, job: Job, attack: Attack, index: int) -> None:
        """Queue a round's unfinished images.

        The closing round attacks nothing, so each image's best earlier result is stored at once.
        """
        records_by_round = [locations for _, locations in self.records.rounds(job)]
        earlier = records_by_round[:index]
        pass_ = self.worker.plan_pass(self.records, job, attack, index)
        missing = self._lacking(records_by_round[index])
        if pass_.gives_results:
            missing |= self._pictures.unsaved(pass_.key)
        errors = {
            image: str(self.records.read(location).error)
            for locations in earlier
            for image, location in locations.items()
            if location.failed
        }
        is_closing_round = bool(pass_.round.choices)
        if is_closing_round:
            for image in sorted(missing):
                self._store_best_round(pass_, image, earlier, errors.get(image))
        elif to_attack := {image for image in missing if pass_.round.attacks(image)}:
            phase.passes.append(pass_)
            phase.missing[pass_.key] = to_attack
            phase.blocked |= {(pass_.key, image): error for image, error in errors.items()}

    def _store_best_round(
        self, pass_: Pass, image: int, earlier: list[dict[int, Location]], error: str | None
    ) -> None:
        """Store an image's best round as its final result, under the job's own key."""
        self._pictures.remove(pass_.key, image)
        if error is None:
            locations = {
                index: by_image[image]
                for index, by_image in enumerate(earlier)
                if image in by_image
            }
            by_round = dict(zip(locations, self.records.read_each(locations.values()), strict=True))
            record = closing_record(pass_, image, by_round)
            best_round = pass_.round.choices[-1][image]
            self._pictures.copy(by_round[best_round].attack, pass_.key, image)
        else:
            record = Record.failure(pass_.key, image, error)
        record.basis = pass_.basis
        self._append(record)

    def _lacking(self, locations: dict[int, Location]) -> set[int]:
        done = {image for image, location in locations.items() if not location.failed}
        return set(range(len(self.pngs))) - done

    def _run_phase(self, title: str, phase: Phase, group: ProcessGroup, meter: Meter) -> None:
        images = sorted(set().union(*phase.missing.values()))
        batches = self._batches(images)[group.rank :: group.size]
        meter.start(title, sum(map(len, batches)), "images")
        images_left = {key: len(missing) / group.size for key, missing in phase.missing.items()}
        self._forecast.start_phase(images_left)
        for inputs in self._loaded(batches):
            for pass_ in phase.passes:
                self._run_batch(pass_, phase, inputs)
            meter.advance(len(inputs), self._forecast.ap_so_far)

    def _run_batch(self, pass_: Pass, phase: Phase, inputs: Inputs) -> None:
        started = time.perf_counter()
        results = self._results(pass_, phase, inputs)
        for record, attacked in results:
            prepared = inputs[record.image]
            record.basis = pass_.basis
            if pass_.gives_results:
                self._save_pictures(record, prepared, attacked)
            self._append(record)  # last, so that a record implies that its pictures exist
            if self.progress and isinstance(prepared, Prepared):
                self._forecast.add_result(pass_, record, prepared.scored.truth.labels)
        if results:
            self._forecast.add_time(pass_.key, len(results), time.perf_counter() - started)

    def _results(self, pass_: Pass, phase: Phase, inputs: Inputs) -> list[Result]:
        failures: list[Result] = []
        ready = []
        for image, prepared in inputs.items():
            if image not in phase.missing[pass_.key]:
                continue
            if error := phase.blocked.get((pass_.key, image)):
                failures.append((Record.failure(pass_.key, image, error), None))
            elif isinstance(prepared, Exception):
                failures.append((Record.failure(pass_.key, image, prepared), None))
            else:
                ready.append(prepared)
        return failures + (self._isolated(pass_, ready) if ready else [])

    def _isolated(self, pass_: Pass, inputs: list[Prepared]) -> list[Result]:
        """Run a batch, and retry each image alone on failure, so that only the faulty one is lost."""
        try:
            if pass_.key == CLEAN:
                return list(self.worker.clean(inputs))
            attack = next(attack for job, attack in self.tasks if job.key == pass_.job.key)
            return list(self.worker.attack(pass_, attack, inputs))
        except Exception as error:
            check_alive(self.worker.scoring.device)
            if len(inputs) == 1:
                return [(Record.failure(pass_.key, inputs[0].index, error), None)]
        return [result for prepared in inputs for result in self._isolated(pass_, [prepared])]

    def _batches(self, images: list[int]) -> list[list[int]]:
        """Split the images into batches, grouping by padded size first so that batches are full."""
        plan = self.worker.plan
        # A service's images go one at a time, so that an interruption loses the queries of only one.
        detector = plan.detector if plan.detector.is_black_box else plan.attacked
        samples = [self.worker.dataset.samples[image] for image in images]
        groups = grouped(detector.batch_key(sample.height, sample.width) for sample in samples)
        size = detector.batching.limit
        return [
            [images[position] for position in group[start : start + size]]
            for group in groups
            for start in range(0, len(group), size)
        ]

    def _loaded(self, batches: list[list[int]]) -> Iterator[Inputs]:
        """Yield each batch's prepared images, while threads decode the next batch."""
        read = self.worker.dataset.image
        with ThreadPoolExecutor(max(self.loaders, 1)) as pool:

            def start_reading(batch: list[int]) -> dict[int, Callable[[], Tensor]]:
                if self.loaders:
                    return {image: pool.submit(read, image).result for image in batch}
                return {image: partial(read, image) for image in batch}

            started = map(start_reading, batches)
            current = next(started, None)
            while current:
                following = next(started, None)
                yield {image: self._prepare(image, get) for image, get in current.items()}
                current = following

    def _prepare(self, index: int, get_image: Callable[[], Tensor]) -> Prepared | Exception:
        try:
            return self.worker.prepare(index, get_image())
        except Exception as error:
            check_alive(self.worker.scoring.device)
            return error

    def _save_pictures(
        self, record: Record, prepared: Prepared | Exception, attacked: Tensor | None
    ) -> None:
        self._pictures.remove(record.attack, record.image)
        if attacked is not None and isinstance(prepared, Prepared):
            clean = self.records.read(self._clean[record.image])
            self._pictures.add(clean, record, prepared, attacked)

    def _finish_pictures(self) -> None:
        self.records.refresh()
        unfinished = self._unfinished_keys()
        for job, _ in self.tasks:
            if job.converges and job.key not in unfinished:
                self._pictures.remove_rounds(job)
        self._pictures.finish(self.worker.dataset)
