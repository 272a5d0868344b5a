"""Runs a plan in phases (the clean pass, then each attack round), storing each result at once."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from robust_det.core.messages import Meter
from robust_det.detectors.devices import check_alive, grouped
from robust_det.evaluation.forecast import Forecast
from robust_det.evaluation.pictures import AttackedPictures, save_png
from robust_det.evaluation.plan import Task
from robust_det.evaluation.worker import Prepared, Round, Worker
from robust_det.runs.distributed import ProcessGroup
from robust_det.runs.folder import RunFolder
from robust_det.runs.records import Location, Records
from robust_det.runs.schema import CLEAN, Job, Record

_CLEAN_PASS = Round(Job(CLEAN, key=CLEAN))
Result = tuple[Record, Tensor | None]


@dataclass
class Phase:
    """What is left of one pass over the data."""

    rounds: list[Round] = field(default_factory=list)
    missing: dict[str, set[int]] = field(default_factory=dict)  # the images that each round lacks
    blocked: dict[tuple[str, int], str] = field(default_factory=dict)  # by an earlier round's error
    clean: dict[int, Location] = field(default_factory=dict)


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
        count = max((job.traits.rounds for job, _ in self.tasks), default=0)
        titles = [f"round {n + 1} of {count}" if count > 1 else "attacking" for n in range(count)]
        phases = {"clean images": self._clean_phase}
        phases |= {title: partial(self._attack_phase, n) for n, title in enumerate(titles)}
        self._pictures = AttackedPictures(self.folder, self.worker.plan.options.threshold)
        self._forecast = group.broadcast(partial(self._work_ahead, group.size))
        meter = Meter(self.progress and group.is_main, self._forecast.seconds_left)
        with self.records.appending() as append, meter:
            for title, plan_phase in phases.items():
                phase = group.broadcast(plan_phase)
                batches = self._batches(sorted(set().union(*phase.missing.values())))
                batches = batches[group.rank :: group.size]
                meter.start(title, sum(map(len, batches)), "images")
                self._forecast.start_phase()
                for inputs in self._loaded(batches):
                    for round_ in phase.rounds:
                        self._run_batch(round_, phase, inputs, append)
                    meter.advance(len(inputs), self._forecast.ap_so_far)

    def _work_ahead(self, workers: int) -> Forecast:
        passes = {CLEAN: float(self.worker.draws)}
        lacking = {CLEAN: self._lacking(self.records.refresh().places(CLEAN))}
        draws = self.worker.attacked.setup.draws if self.worker.draws > 1 else 1
        for job, attack in self.tasks:
            for index, (_, locations) in enumerate(() if job.suite else self.records.rounds(job)):
                passes[job.round_key(index)] = attack.passes(index) * draws + self.worker.draws
                lacking[job.round_key(index)] = self._lacking(locations)
        return Forecast(passes, {key: len(each) / workers for key, each in lacking.items()})

    def _clean_phase(self) -> Phase:
        return Phase([_CLEAN_PASS], {CLEAN: self._lacking(self.records.refresh().places(CLEAN))})

    def _attack_phase(self, index: int) -> Phase:
        phase = Phase(clean=dict(self.records.refresh().places(CLEAN)))
        for job, attack in self.tasks:
            if job.suite or index >= job.traits.rounds:
                continue
            *earlier, (basis, locations) = list(self.records.rounds(job))[: index + 1]
            missing = self._lacking(locations)
            if self.worker.plan.options.save_images and index == job.traits.rounds - 1:
                paths = (self.folder.image_path(job.key, png) for png in self.pngs)
                missing |= {image for image, path in enumerate(paths) if not path.exists()}
            if not missing:
                continue
            seen = [self.worker.seen_matches(self.records, each) for _, each in earlier]
            review = attack.review(seen) if index else None
            phase.rounds.append(round_ := Round(job, index, basis, review))
            phase.missing[round_.key] = missing
            for image, location in earlier[-1][1].items() if earlier else ():
                if location.failed:
                    phase.blocked[round_.key, image] = str(self.records.read(location).error)
        return phase

    def _lacking(self, locations: dict[int, Location]) -> set[int]:
        return {n for n in range(len(self.pngs)) if n not in locations or locations[n].failed}

    def _run_batch(
        self,
        round_: Round,
        phase: Phase,
        inputs: dict[int, Prepared | Exception],
        append: Callable[[Record], None],
    ) -> None:
        started, results = time.perf_counter(), 0
        for record, image in self._results(round_, phase, inputs):
            prepared = inputs[record.image]
            record.basis = round_.basis
            results += 1
            if round_.key == round_.job.key != CLEAN:
                self._save_pictures(record, phase.clean[record.image], prepared, image)
            append(record)  # last, so that a record implies that its pictures exist
            if self.progress and isinstance(prepared, Prepared):
                self._forecast.add_result(round_, record, prepared.scored.truth.labels)
        if results:
            self._forecast.add_time(round_, results, time.perf_counter() - started)

    def _results(
        self, round_: Round, phase: Phase, inputs: dict[int, Prepared | Exception]
    ) -> Iterator[Result]:
        ready = []
        for index in filter(phase.missing[round_.key].__contains__, inputs):
            prepared = phase.blocked.get((round_.key, index), inputs[index])
            if isinstance(prepared, Prepared):
                ready.append(prepared)
            else:
                yield Record.failure(round_.key, index, prepared), None
        if ready:
            yield from self._isolated(round_, ready)

    def _isolated(self, round_: Round, inputs: list[Prepared]) -> list[Result]:
        """Run a batch, and retry each image alone on failure, so that only the faulty one is lost."""
        try:
            if round_.key == CLEAN:
                return list(self.worker.clean(inputs))
            attack = next(attack for job, attack in self.tasks if job.key == round_.job.key)
            return list(self.worker.attack(round_, attack, inputs))
        except Exception as error:
            check_alive(self.worker.scoring.device)
            if len(inputs) == 1:
                return [(Record.failure(round_.key, inputs[0].index, error), None)]
        return [result for prepared in inputs for result in self._isolated(round_, [prepared])]

    def _batches(self, images: list[int]) -> list[list[int]]:
        """Split the images into batches, grouping by padded size first so that batches are full."""
        detector, samples = self.worker.plan.attacked, self.worker.dataset.samples
        size = detector.batching.limit
        groups = grouped(detector.batch_key(samples[n].height, samples[n].width) for n in images)
        return [
            [images[position] for position in group[start : start + size]]
            for group in groups
            for start in range(0, len(group), size)
        ]

    def _loaded(self, batches: list[list[int]]) -> Iterator[dict[int, Prepared | Exception]]:
        """Yield each batch's prepared images, while threads decode the next batch."""
        read = self.worker.dataset.image
        with ThreadPoolExecutor(max(self.loaders, 1)) as pool:

            def start(batch: list[int]) -> dict[int, Callable[[], Tensor]]:
                if not self.loaders:
                    return {index: partial(read, index) for index in batch}
                futures: dict[int, Future] = {index: pool.submit(read, index) for index in batch}
                return {index: future.result for index, future in futures.items()}

            ahead = deque(map(start, batches[:1]))
            for following in [*batches[1:], []] if batches else ():
                ahead.append(start(following))
                yield {index: self._prepare(index, get) for index, get in ahead.popleft().items()}

    def _prepare(self, index: int, get_image: Callable[[], Tensor]) -> Prepared | Exception:
        try:
            return self.worker.prepare(index, get_image())
        except Exception as error:
            check_alive(self.worker.scoring.device)
            return error

    def _save_pictures(
        self, record: Record, clean: Location, prepared: Prepared | Exception, image: Tensor | None
    ) -> None:
        png = self.folder.image_path(record.attack, self.pngs[record.image])
        png.unlink(missing_ok=True)  # one from an earlier launch is of another result
        if image is not None and isinstance(prepared, Prepared):
            if self.worker.plan.options.save_images:
                save_png(image, png)
            self._pictures.add(self.records.read(clean), record, prepared, image)
