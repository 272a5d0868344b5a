"""Runs a plan in phases: the clean pass, then each round of the attacks. Each result is stored at once."""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from tqdm.auto import tqdm

from robust_det.core.files import replacing
from robust_det.core.specs import LEVELS
from robust_det.detectors.batching import grouped
from robust_det.detectors.devices import check_alive
from robust_det.detectors.transform import resize
from robust_det.evaluation.plan import Task
from robust_det.evaluation.summary import WORST_SHOWN
from robust_det.evaluation.worker import Round, Scene, Worker
from robust_det.runs.distributed import ProcessGroup
from robust_det.runs.folder import RunFolder
from robust_det.runs.records import Place, Records, as_matches, attackers_view
from robust_det.runs.schema import CLEAN, Job, Record

_PREVIEW_SIDE = 480
_CLEAN_PASS = Round(Job(CLEAN, key=CLEAN))
Result = tuple[Record, Tensor | None]


@dataclass
class Phase:
    """What is left of one pass over the data."""

    rounds: list[Round] = field(default_factory=list)
    missing: dict[str, set[int]] = field(default_factory=dict)  # the images that each round lacks
    blocked: dict[tuple[str, int], str] = field(default_factory=dict)  # by an earlier round's error
    clean_scores: dict[int, float] = field(default_factory=dict)


@dataclass
class Runner:
    worker: Worker
    folder: RunFolder
    records: Records
    tasks: list[Task]
    pngs: list[str]
    loaders: int
    progress: bool
    _worst: dict[str, list[tuple[float, int]]] = field(default_factory=lambda: defaultdict(list))

    def run(self, group: ProcessGroup) -> None:
        count = max((job.traits.rounds for job, _ in self.tasks), default=0)
        titles = [f"round {n + 1} of {count}" if count > 1 else "attacking" for n in range(count)]
        phases = {"clean": self._clean_phase}
        phases |= {title: partial(self._attack_phase, n) for n, title in enumerate(titles)}
        with self.records.appending() as append:
            for title, plan_phase in phases.items():
                self._run_phase(title, group.broadcast(plan_phase), group, append)

    def _clean_phase(self) -> Phase:
        return Phase([_CLEAN_PASS], {CLEAN: self._lacking(self.records.refresh().places(CLEAN))})

    def _attack_phase(self, index: int) -> Phase:
        clean = self.records.refresh().places(CLEAN)
        phase = Phase(clean_scores={image: place.score for image, place in clean.items()})
        for job, attack in self.tasks:
            if job.suite or index >= job.traits.rounds:
                continue
            *earlier, (basis, places) = list(self.records.rounds(job))[: index + 1]
            missing = self._lacking(places)
            if self.worker.plan.save_images and index == job.traits.rounds - 1:
                paths = (self.folder.image_path(job.key, png) for png in self.pngs)
                missing |= {image for image, path in enumerate(paths) if not path.exists()}
            if not missing:
                continue
            lesson = attack.review([self._matches(each) for _, each in earlier]) if index else None
            phase.rounds.append(turn := Round(job, index, basis, lesson))
            phase.missing[turn.key] = missing
            for image, place in earlier[-1][1].items() if earlier else ():
                if place.failed:
                    phase.blocked[turn.key, image] = str(self.records.read(place).error)
        return phase

    def _lacking(self, places: dict[int, Place]) -> set[int]:
        return {n for n in range(len(self.pngs)) if n not in places or places[n].failed}

    def _matches(self, places: dict[int, Place]) -> list:
        """What the attacker saw of a round, in an order that owes nothing to the data's."""
        dataset, classes = self.worker.dataset, self.worker.classes
        seen = []
        for image in sorted(places, key=lambda image: places[image].digest):
            if not places[image].failed:
                record = self.records.read(places[image])
                truth = (
                    record.truth.instances() if record.truth else dataset.objects(image, classes)
                )
                seen.append(attackers_view(record, as_matches(record, truth.labels)).matches)
        return seen

    def _run_phase(
        self, title: str, phase: Phase, group: ProcessGroup, append: Callable[[Record], None]
    ) -> None:
        batches = self._batches(sorted(set().union(*phase.missing.values())))
        batches = batches[group.rank :: group.size]
        total = sum(map(len, batches))
        shown = self.progress and group.is_main and total
        with tqdm(desc=title, total=total, unit="image", disable=not shown) as bar:
            for scenes in self._loaded(batches):
                for turn in phase.rounds:
                    for record, image in self._results(turn, phase, scenes):
                        record.basis = turn.basis
                        if image is not None and turn.key == turn.job.key != CLEAN:
                            drop = phase.clean_scores[record.image] - record.score
                            self._save_pictures(turn.key, scenes[record.image], image, drop)
                        append(record)  # last, so that a record vouches for its pictures
                bar.update(len(scenes))

    def _results(
        self, turn: Round, phase: Phase, scenes: dict[int, Scene | Exception]
    ) -> Iterator[Result]:
        ready = []
        for index in filter(phase.missing[turn.key].__contains__, scenes):
            scene = phase.blocked.get((turn.key, index), scenes[index])
            if isinstance(scene, Scene):
                ready.append(scene)
            else:
                yield Record.failure(turn.key, index, scene), None
        if ready:
            yield from self._isolated(turn, ready)

    def _isolated(self, turn: Round, scenes: list[Scene]) -> list[Result]:
        """A failure costs only the image that caused it."""
        try:
            if turn.key == CLEAN:
                return list(self.worker.clean(scenes))
            attack = next(attack for job, attack in self.tasks if job.key == turn.job.key)
            return list(self.worker.attack(turn, attack, scenes))
        except Exception as error:
            check_alive(self.worker.scoring.device)
            if len(scenes) == 1:
                return [(Record.failure(turn.key, scenes[0].index, error), None)]
        return [result for scene in scenes for result in self._isolated(turn, [scene])]

    def _batches(self, images: list[int]) -> list[list[int]]:
        """Full ones, since the whole set is grouped by padded size first."""
        detector, samples = self.worker.plan.attacked, self.worker.dataset.samples
        size = detector.batching.limit
        groups = grouped(detector.batch_key(samples[n].height, samples[n].width) for n in images)
        return [
            [images[position] for position in group[start : start + size]]
            for group in groups
            for start in range(0, len(group), size)
        ]

    def _loaded(self, batches: list[list[int]]) -> Iterator[dict[int, Scene | Exception]]:
        """Threads decode the next batch while this one is worked on."""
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
                yield {index: self._scene(index, get) for index, get in ahead.popleft().items()}

    def _scene(self, index: int, get_image: Callable[[], Tensor]) -> Scene | Exception:
        try:
            return self.worker.prepare(index, get_image())
        except Exception as error:
            check_alive(self.worker.scoring.device)
            return error

    def _save_pictures(
        self, key: str, scene: Scene | Exception, image: Tensor, drop: float
    ) -> None:
        assert isinstance(scene, Scene)
        if self.worker.plan.save_images:
            _save_png(image, self.folder.image_path(key, self.pngs[scene.index]))
        # Whatever is among the worst of the whole run was among this worker's worst when it met it.
        self._worst[key] = heapq.nlargest(WORST_SHOWN, [*self._worst[key], (drop, -scene.index)])
        if (drop, -scene.index) in self._worst[key]:
            _save_png(_preview(scene.image, image), self.folder.preview_path(key, scene.index))


def _preview(clean: Tensor, attacked: Tensor) -> Tensor:
    """Both side by side, small. The change is sampled, because averaging would cancel it."""
    clean, attacked = clean.cpu(), attacked.cpu()
    scale = min(_PREVIEW_SIDE / max(clean.shape[1:]), 1)
    height, width = (max(round(side * scale), 1) for side in clean.shape[1:])
    small = (resize(clean, height, width, antialias=True) * LEVELS).round() / LEVELS
    change = F.interpolate((attacked - clean)[None], (height, width))[0]
    return torch.cat([small, small + change], dim=2).clamp(0, 1)


def _save_png(image: Tensor, path: Path) -> None:
    pixels: np.ndarray = (image * LEVELS).round().byte().permute(1, 2, 0).cpu().numpy()
    with replacing(path) as scratch:
        Image.fromarray(pixels).save(scratch, "PNG")
