"""Attacks and scores a batch of images. It trusts no attack: it measures and rounds each result."""

import math
import time
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import torch
from msgspec.structs import replace as amended
from torch import Tensor

from robust_det.attacks.base import Attack, Batch
from robust_det.attacks.outcome import Outcome
from robust_det.attacks.threat import Ball
from robust_det.core.instances import CONFIDENT, Instances, from_xywh, to_xywh
from robust_det.core.specs import LEVELS, describe
from robust_det.data.dataset import Dataset
from robust_det.data.labels import ClassMatch
from robust_det.detectors.detector import Detector
from robust_det.detectors.transform import scale_boxes
from robust_det.evaluation.plan import Plan
from robust_det.evaluation.slope import checked_objective, is_masked
from robust_det.evaluation.tally import MOST_TRACED
from robust_det.metrics.matching import match
from robust_det.objectives.image_score import image_score
from robust_det.runs.schema import CLEAN, Answer, AttackersView, Job, Objects, Record

_ASKED_TWICE = 2  # images that show whether the model repeats itself
_SLOPE_CHECKED = 3  # images that show whether the gradient is masked


@dataclass(frozen=True)
class Labelled:
    """An image's objects under one model's labels."""

    truth: Instances[np.ndarray]  # in the stored image's pixels, as records are
    target: Instances[Tensor]  # in those of the image that is attacked


@dataclass(frozen=True)
class Scene:
    """An image as the threat model sees it."""

    index: int
    image: Tensor
    stored_size: tuple[int, ...]
    scored: Labelled
    attacked: Labelled  # for the model that attacks are crafted on
    masked: dict[object, bool | None] = field(default_factory=dict)  # for each objective


@dataclass(frozen=True)
class Round:
    """One pass of one attack over the data."""

    job: Job
    index: int = 0
    basis: str = ""
    lesson: object = None

    @property
    def key(self) -> str:
        return self.job.round_key(self.index)


class Worker:
    def __init__(
        self, plan: Plan, dataset: Dataset, classes: ClassMatch, source_classes: ClassMatch
    ) -> None:
        self.plan = plan
        self.dataset = dataset
        self.classes, self.source_classes = classes, source_classes
        self.scoring = replace(plan.detector, resizes=plan.settings.threat == "stored")
        self.attacked = plan.source or self.scoring
        with_objects = (
            index
            for index in range(len(dataset))
            if not dataset.labelled or len(dataset.objects(index, source_classes))
        )
        self.probed = list(islice(with_objects, _SLOPE_CHECKED))

    def prepare(self, index: int, stored: Tensor) -> Scene:
        image, size = stored.to(self.scoring.device, self.scoring.dtype), tuple(stored.shape[1:])
        if not self.scoring.resizes:
            image = self.scoring.adapter.resize(image).clamp(0, 1)

        def labelled(detector: Detector, classes: ClassMatch) -> Labelled:
            if self.dataset.labelled:
                truth = self.dataset.objects(index, classes)
            else:  # the model's own confident detections stand in
                found = _as_stored(detector.detect([image], "score")[0], image, size)
                has_area = (to_xywh(found.boxes)[:, 2:] > 0.01).all(1)
                found = found[(found.scores >= CONFIDENT) & has_area]
                truth = Instances(found.boxes, found.labels)
            (target,) = detector.targets([truth])
            return Labelled(truth, _rescaled(target, size, image.shape[1:]))

        scored = labelled(self.scoring, self.classes)
        attacked = labelled(self.attacked, self.source_classes) if self.plan.source else scored
        return Scene(index, image, size, scored, attacked)

    def clean(self, scenes: list[Scene]) -> list[tuple[Record, Tensor]]:
        answers = self.scoring.detect([scene.image for scene in scenes], "score")
        results = []
        for scene, found in zip(scenes, answers, strict=True):
            record = self._record(CLEAN, scene, found)
            if scene.index < _ASKED_TWICE:
                (again,) = self.scoring.detect([scene.image], "again")
                same = len(again) == len(found)
                record.repeatable = same and torch.allclose(again.scores, found.scores, atol=1e-3)
            results.append((record, scene.image))
        return results

    def attack(
        self, turn: Round, attack: Attack, scenes: list[Scene]
    ) -> list[tuple[Record, Tensor]]:
        detector = replace(self.attacked, defenses=()) if turn.job.unaware else self.attacked
        clean = [scene.image for scene in scenes]
        targets = [scene.attacked.target for scene in scenes]
        batch = Batch.of(clean, targets, attack.ball and self.plan.settings.mask)
        batch = replace(batch, lessons=[turn.lesson] * len(scenes), round=turn.index)
        started = time.perf_counter()
        outcomes = attack.run_round(detector, batch)
        seconds = round((time.perf_counter() - started) / len(scenes), 4)

        pairs = zip(outcomes, clean, strict=True)
        images = [self._allowed(outcome.image, image, attack.ball) for outcome, image in pairs]
        answers = self.scoring.detect(images, "score")
        sees_the_score = detector is self.scoring and not detector.is_random
        chooses = turn.job.member or turn.index < turn.job.traits.rounds - 1
        views = detector.detect(images, "choose") if chooses and not sees_the_score else None

        records = []
        for n, (scene, outcome, image) in enumerate(zip(scenes, outcomes, images, strict=True)):
            moved = outcome.target if turn.job.traits.moves_boxes else None
            record = self._record(turn.key, scene, answers[n], moved)
            record = amended(record, **_effort(outcome, image, scene.image, attack.ball))
            record.seconds = seconds
            if views:
                record.view = self._view(views[n], scene)
            is_traced = not turn.job.member or len(self.dataset) <= MOST_TRACED
            if is_traced and detector is self.scoring and turn.key == turn.job.key:
                record.steps = self._steps(outcome.trace, scene)
            is_probed = scene.index in self.probed and not turn.job.traits.features
            if outcome.gradients and is_probed and not turn.job.unaware:
                record.masked = self._is_masked(attack.aim(detector), scene)
            records.append(record)
        return list(zip(records, images, strict=True))

    def _is_masked(self, detector: Detector, scene: Scene) -> bool | None:
        detector = checked_objective(detector)
        name = describe(detector.objective), getattr(detector.objective, "__code__", None)
        if name not in scene.masked:
            scene.masked[name] = is_masked(detector, scene.image, scene.attacked.target)
        return scene.masked[name]

    def _allowed(self, attacked: Tensor, image: Tensor, ball: Ball | None) -> Tensor:
        attacked = (ball.enforce(attacked, image) if ball else attacked).detach().clamp(0, 1)
        if not self.scoring.resizes:
            return attacked
        # Divided on the CPU in float32, so that these are the very values that the PNG gives.
        return ((attacked * LEVELS).round().byte().cpu() / LEVELS).to(image).contiguous()

    def _record(
        self, key: str, scene: Scene, detections: Instances, moved: Instances | None = None
    ) -> Record:
        found, truth = _as_stored(detections, scene.image, scene.stored_size), scene.scored.truth
        if not (np.isfinite(found.boxes).all() and np.isfinite(found.scores).all()):
            raise ValueError("the model's detections hold NaN or infinity")
        objects = None if self.dataset.labelled else Objects.of(truth)
        if moved is not None:
            objects = Objects.of(_rescaled(moved, scene.image.shape[1:], scene.stored_size).numpy())
            truth = objects.instances()
        return Record(
            *self._answer(found, truth),
            attack=key,
            image=scene.index,
            boxes=to_xywh(found.boxes).round(3).tolist(),
            score=float(image_score(detections, scene.scored.target if moved is None else moved)),
            truth=objects,
            moved=moved is not None,
        )

    def _view(self, detections: Instances, scene: Scene) -> AttackersView:
        found, known = _as_stored(detections, scene.image, scene.stored_size), scene.attacked
        score = float(image_score(detections, known.target))
        return AttackersView(*self._answer(found, known.truth), known.truth.labels.tolist(), score)

    def _steps(self, trace: list[Instances], scene: Scene) -> list[Answer | None]:
        """Before each step; None repeats the entry before. After the last are the record's own."""
        steps: list[Answer | None] = []
        for detections, before in zip(trace[:-1], [None, *trace], strict=False):
            if detections is before:
                steps.append(None)
                continue
            found = _as_stored(detections, scene.image, scene.stored_size)
            found = found[np.isfinite(found.scores)]
            steps.append(Answer(*self._answer(found, scene.scored.truth)))
        return steps

    def _answer(self, found: Instances, truth: Instances) -> tuple[list, list, list]:
        bits = match(found, truth, self.plan.settings.max_detections)
        return found.labels.tolist(), found.scores.tolist(), bits.tolist()


def _rescaled(objects: Instances, old: tuple[int, ...], new: tuple[int, ...]) -> Instances:
    return objects.with_boxes(lambda boxes: scale_boxes(boxes, old, new))


def _as_stored(
    detections: Instances, image: Tensor, size: tuple[int, ...]
) -> Instances[np.ndarray]:
    """Rounded as the records are, so that every figure comes from the numbers that are stored."""
    exact = detections.to(torch.device("cpu"), torch.float64)
    found = _rescaled(exact, image.shape[1:], size).numpy()
    boxes = from_xywh(to_xywh(found.boxes).round(3))
    return Instances.from_arrays(boxes, found.labels, found.scores.round(9))


def _effort(outcome: Outcome, attacked: Tensor, image: Tensor, ball: Ball | None) -> dict:
    change = attacked.double() - image.double()
    strayed = outcome.image.amin() < -1e-4 or outcome.image.amax() > 1 + 1e-4
    if ball is not None:
        limit = max(ball.eps, ball.radius) * (1 + 1e-3) + 1e-6
        strayed = strayed or ball.size(outcome.image - image) > limit
    copied = "gradients", "nan_gradients", "zero_gradients", "queries", "parameters"
    return {
        "linf": float(change.abs().amax()),
        "l2": float(change.norm()),
        "strayed": bool(strayed),
        "values": [value if math.isfinite(value) else None for value in outcome.values],
        **{name: getattr(outcome, name) for name in copied},
    }
