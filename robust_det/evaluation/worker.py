"""Attacks and scores a batch of images. It trusts no attack: it measures and rounds each result."""

import math
import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle, islice

import numpy as np
import torch
from msgspec.structs import replace as amended
from torch import Tensor

from robust_det.analysis.tally import MOST_TRACED
from robust_det.attacks.base import Attack, Batch
from robust_det.attacks.batch import Outcome
from robust_det.attacks.threat import Budget
from robust_det.core import defaults
from robust_det.core.instances import CONFIDENT, Instances, from_xywh, to_xywh
from robust_det.core.specs import LEVELS, describe
from robust_det.data.dataset import Dataset
from robust_det.data.labels import ClassMatch
from robust_det.detectors.black_box import FunctionAdapter
from robust_det.detectors.detector import Detector
from robust_det.detectors.family import Family
from robust_det.detectors.inspection import misleads, missed_objects
from robust_det.detectors.transform import scale_boxes
from robust_det.evaluation.plan import Plan
from robust_det.metrics.matching import Matches, match
from robust_det.objectives.image_score import image_score
from robust_det.runs.records import Location, Records, as_matches, attackers_view
from robust_det.runs.schema import CLEAN, AttackersView, Job, Record, Scored
from robust_det.runs.truth import Objects

_ASKED_TWICE = 2  # images that show whether the model is deterministic
_SLOPE_CHECKED = 3  # images that show whether the gradient is masked


@dataclass(frozen=True)
class Labelled:
    """An image on one model's device, and its ground truth under that model's labels."""

    image: Tensor
    truth: Instances[np.ndarray]  # in the stored image's pixels, as records are
    target: Instances[Tensor]  # in those of the image that is attacked


@dataclass(frozen=True)
class Prepared:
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
    review: object = None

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
        self.scoring = plan.detector.with_setup(resizes=plan.options.threat == "stored")
        self.attacked = plan.source or self.scoring
        self.draws = defaults.SCORED_DRAWS if self.scoring.is_random else 1
        with_objects = (
            index
            for index in range(len(dataset))
            if not dataset.labelled or len(dataset.objects(index, source_classes))
        )
        self.probed = list(islice(with_objects, _SLOPE_CHECKED))

    def retry_failed_calls(self) -> None:
        """Repeat a service's failed calls, or an attack of many queries might never finish."""
        if isinstance(self.scoring.adapter, FunctionAdapter):
            self.scoring = self.scoring.with_setup(adapter=self.scoring.adapter.retrying())
            self.attacked = self.plan.source or self.scoring

    def prepare(self, index: int, stored: Tensor) -> Prepared:
        image, size = stored.to(self.scoring.device, self.scoring.dtype), tuple(stored.shape[1:])
        if not self.scoring.setup.resizes:
            image = self.scoring.adapter.resize(image).clamp(0, 1)

        def labelled(detector: Detector, classes: ClassMatch) -> Labelled:
            own = image.to(detector.device, detector.dtype)
            if self.dataset.labelled:
                truth = self.dataset.objects(index, classes)
            else:
                # Against its own detections, a defense that harms the model would seem to help.
                undefended = detector.with_setup(defenses=())
                found = _as_stored(undefended.detect([own], "score")[0], image, size)
                has_area = (to_xywh(found.boxes)[:, 2:] > 0.01).all(1)
                found = found[(found.scores >= CONFIDENT) & has_area]
                truth = Instances(found.boxes, found.labels)
            (target,) = detector.targets([truth])
            return Labelled(own, truth, _rescaled(target, size, image.shape[1:]))

        scored = labelled(self.scoring, self.classes)
        attacked = labelled(self.attacked, self.source_classes) if self.plan.source else scored
        return Prepared(index, image, size, scored, attacked)

    def clean(self, inputs: list[Prepared]) -> list[tuple[Record, Tensor]]:
        draws = self.scoring.detect_draws(
            [prepared.image for prepared in inputs], "score", self.draws
        )
        results = []
        for prepared, (found, *others) in zip(inputs, zip(*draws, strict=True), strict=True):
            record = self._record(CLEAN, prepared, found)
            record.draws = [self._record(CLEAN, prepared, each) for each in others]
            if prepared.index < _ASKED_TWICE:
                (again,) = self.scoring.detect([prepared.image], "again")
                same = len(again) == len(found)
                record.repeatable = same and torch.allclose(again.scores, found.scores, atol=1e-3)
            results.append((record, prepared.image))
        return results

    def attack(
        self, round_: Round, attack: Attack, inputs: list[Prepared]
    ) -> list[tuple[Record, Tensor]]:
        detector = self._undefended if round_.job.unaware else self.attacked
        clean = [prepared.attacked.image for prepared in inputs]
        targets = [prepared.attacked.target for prepared in inputs]
        batch = Batch.of(clean, targets, attack.ball and self.plan.options.mask)
        batch = replace(batch, lessons=[round_.review] * len(inputs), round=round_.index)
        started = time.perf_counter()
        outcomes = attack.run_round(detector, batch)
        seconds = round((time.perf_counter() - started) / len(inputs), 4)

        images = []
        for outcome, prepared in zip(outcomes, inputs, strict=True):
            outcome.image = outcome.image.to(prepared.image)  # a source may be on another device
            if outcome.target is not None:
                outcome.target = outcome.target.to(prepared.image.device, prepared.image.dtype)
            images.append(self._allowed(outcome.image, prepared.image, attack.ball))
        detections = self.scoring.detect_draws(images, "score", self.draws)
        sees_the_score = detector is self.scoring and not detector.is_random
        chooses = round_.job.member or round_.index < round_.job.traits.rounds - 1
        views = []
        if chooses and not sees_the_score:
            seen = [image.to(detector.device, detector.dtype) for image in images]
            views = detector.detect_draws(seen, "choose", self.draws if detector.is_random else 1)

        records = []
        for n, (prepared, outcome, image) in enumerate(zip(inputs, outcomes, images, strict=True)):
            moved = outcome.target if round_.job.traits.moves_boxes else None
            draws = [self._record(round_.key, prepared, each[n], moved) for each in detections]
            for draw, view in zip(draws, cycle(views), strict=False):
                draw.view = self._view(view[n], prepared)
            effort = _effort(outcome, image, prepared.image, attack.ball)
            record = amended(draws[0], draws=draws[1:], seconds=seconds, **effort)
            if prepared.attacked is prepared.scored:  # a source model may have other objects
                record.patch_sides = outcome.patch_sides
            is_traced = not round_.job.member or len(self.dataset) <= MOST_TRACED
            if is_traced and detector is self.scoring and round_.key == round_.job.key:
                record.steps = self._steps(outcome.trace, prepared)
            is_probed = prepared.index in self.probed and not round_.job.traits.features
            if outcome.gradients and is_probed and not round_.job.unaware:
                record.masked = self._is_masked(attack.aim(detector), prepared)
            records.append(record)
        return list(zip(records, images, strict=True))

    def replay(self, records: Records, job: Job, attack: Attack, record: Record) -> Record:
        """Attack and score the image of a stored record again, as in that record's round."""
        index = list(map(job.round_key, range(job.traits.rounds))).index(record.attack)
        earlier = list(records.rounds(job))[:index]
        seen = [self.seen_matches(records, locations) for _, locations in earlier]
        round_ = Round(job, index, record.basis, attack.review(seen) if index else None)
        prepared = self.prepare(record.image, self.dataset.image(record.image))
        return self.attack(round_, attack, [prepared])[0][0]

    def seen_matches(self, records: Records, locations: dict[int, Location]) -> list[Matches]:
        """Return the matches that the attacker saw in a round, independent of the data's order."""
        seen = []
        for image in sorted(locations, key=lambda image: locations[image].digest):
            if not locations[image].failed:
                record = records.read(locations[image])
                own = record.truth
                truth = own.instances() if own else self.dataset.objects(image, self.classes)
                seen += attackers_view(record, as_matches(record, truth.labels)).draws
        return seen

    @cached_property
    def _undefended(self) -> Detector:
        return self.attacked.undefended()

    def _is_masked(self, detector: Detector, prepared: Prepared) -> bool | None:
        detector = checked_objective(detector)
        name = describe(detector.objective), getattr(detector.objective, "__code__", None)
        if name not in prepared.masked:
            attacked = prepared.attacked
            prepared.masked[name] = _is_masked(detector, attacked.image, attacked.target)
        return prepared.masked[name]

    def _allowed(self, attacked: Tensor, image: Tensor, ball: Budget | None) -> Tensor:
        attacked = (ball.enforce(attacked, image) if ball else attacked).detach().clamp(0, 1)
        if not self.scoring.setup.resizes:
            return attacked
        # Divided on the CPU in float32, so that these are the very values that the PNG gives.
        return ((attacked * LEVELS).round().byte().cpu() / LEVELS).to(image).contiguous()

    def _record(
        self, key: str, prepared: Prepared, detections: Instances, moved: Instances | None = None
    ) -> Record:
        found = _as_stored(detections, prepared.image, prepared.stored_size)
        truth = prepared.scored.truth
        if not (np.isfinite(found.boxes).all() and np.isfinite(found.scores).all()):
            raise ValueError("the model's detections hold NaN or infinity")
        objects = None if self.dataset.labelled else Objects.of(truth)
        if moved is not None:
            rescaled = _rescaled(moved, prepared.image.shape[1:], prepared.stored_size)
            objects = Objects.of(rescaled.numpy())
            truth = objects.instances()
        target = prepared.scored.target if moved is None else moved
        return Record(
            *self._matched(found, truth),
            attack=key,
            image=prepared.index,
            boxes=to_xywh(found.boxes).round(3).tolist(),
            score=float(image_score(detections, target)),
            truth=objects,
            moved=moved is not None,
        )

    def _view(self, detections: Instances, prepared: Prepared) -> AttackersView:
        found = _as_stored(detections, prepared.image, prepared.stored_size)
        known = prepared.attacked
        score = float(image_score(detections, known.target))
        return AttackersView(*self._matched(found, known.truth), known.truth.labels.tolist(), score)

    def _steps(self, trace: list[Instances], prepared: Prepared) -> list[Scored | None]:
        """Score the detections before each step; None repeats the entry before it.

        The detections after the last step are the record's own.
        """
        steps: list[Scored | None] = []
        for detections, before in zip(trace[:-1], [None, *trace], strict=False):
            if detections is before:
                steps.append(None)
                continue
            found = _as_stored(detections, prepared.image, prepared.stored_size)
            found = found[np.isfinite(found.scores)]
            steps.append(Scored(*self._matched(found, prepared.scored.truth)))
        return steps

    def _matched(self, found: Instances, truth: Instances) -> tuple[list, list, list]:
        bits = match(found, truth, self.plan.options.max_detections)
        return found.labels.tolist(), found.scores.tolist(), bits.tolist()


def _rescaled(objects: Instances, old: tuple[int, ...], new: tuple[int, ...]) -> Instances:
    return objects.with_boxes(lambda boxes: scale_boxes(boxes, old, new))


def _as_stored(
    detections: Instances, image: Tensor, size: tuple[int, ...]
) -> Instances[np.ndarray]:
    """Rescale and round detections as records store them, so that figures match the stored numbers."""
    exact = detections.to(torch.device("cpu"), torch.float64)
    found = _rescaled(exact, image.shape[1:], size).numpy()
    boxes = from_xywh(to_xywh(found.boxes).round(3))
    return Instances.from_arrays(boxes, found.labels, found.scores.round(9))


def _effort(outcome: Outcome, attacked: Tensor, image: Tensor, ball: Budget | None) -> dict:
    change = attacked.double() - image.double()
    over_budget = outcome.image.amin() < -1e-4 or outcome.image.amax() > 1 + 1e-4
    if ball is not None:
        limit = max(ball.eps, ball.radius) * (1 + 1e-3) + 1e-6
        over_budget = over_budget or ball.size(outcome.image - image) > limit
    copied = "gradients", "nan_gradients", "zero_gradients", "queries", "parameters"
    return {
        "linf": float(change.abs().amax()),
        "l2": float(change.norm()),
        "over_budget": bool(over_budget),
        "values": [value if math.isfinite(value) else None for value in outcome.values],
        **{name: getattr(outcome, name) for name in copied},
    }


def checked_objective(detector: Detector) -> Detector:
    """Swap a built-in objective for an exact one, since ours hold their choice of candidates constant."""
    if detector.setup.overrides:  # a subclass's own gradient is most likely of the training loss
        return replace(detector, objective="training")
    is_ours = getattr(detector.objective, "__module__", "").startswith("robust_det.")
    return replace(detector, objective=missed_objects) if is_ours else detector


def _is_masked(detector: Detector, image: Tensor, target: Instances) -> bool | None:
    detector = detector.with_setup(same_draws=True, draws=1)

    def values(images: list[Tensor]) -> list[float]:
        steps = detector.step(images, [target] * len(images), gradient=False)
        return torch.stack([step.value for step in steps]).tolist()

    verdict = misleads(detector.gradients([image], [target])[0], image, values, detector.seed)
    # A library's training loss jumps as it samples and matches boxes anew. On a hardened model
    # those jumps can outweigh the slope, so a smooth objective must confirm the finding.
    is_librarys = isinstance(detector.adapter, Family) and not detector.setup.overrides
    has_smooth_objective = is_librarys and "candidates" in detector.capabilities
    if verdict and has_smooth_objective and detector.objective == "training":
        return _is_masked(replace(detector, objective=missed_objects), image, target)
    return verdict
