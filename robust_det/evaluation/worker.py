"""Attacks and scores a batch of images. It trusts no attack: it measures and rounds each result."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice, pairwise
from operator import attrgetter

import numpy as np
import torch
from msgspec.structs import replace as amended
from torch import Tensor

from robust_det.analysis.tally import EFFORT, MOST_TRACED
from robust_det.attacks.base import Attack, Batch
from robust_det.attacks.batch import Outcome
from robust_det.attacks.rounds import Round
from robust_det.attacks.threat import Budget
from robust_det.core import defaults
from robust_det.core.instances import CONFIDENT, Instances, from_xywh, to_xywh
from robust_det.core.shapes import IouType, Shape
from robust_det.core.specs import LEVELS, describe
from robust_det.data.dataset import Dataset
from robust_det.data.labels import ClassMatch
from robust_det.detectors.detector import Detector
from robust_det.detectors.family import Family
from robust_det.detectors.inspection import misleads, missed_objects
from robust_det.detectors.steps import StepWatcher
from robust_det.detectors.transform import scale_boxes
from robust_det.detectors.wrappers.functions import FunctionAdapter
from robust_det.evaluation.plan import Plan
from robust_det.metrics.distortion import psnr, ssim
from robust_det.metrics.matching import match
from robust_det.metrics.selection import View
from robust_det.objectives.image_score import image_score
from robust_det.runs.records import Location, Records, as_matches, attackers_view
from robust_det.runs.schema import CLEAN, AttackersView, Job, Record, Scored
from robust_det.runs.truth import Objects

ASKED_TWICE = 2  # images that show whether the model is deterministic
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


@dataclass(frozen=True)
class Pass:
    """One round of one job over the data."""

    job: Job
    round: Round = Round()
    basis: str = ""  # the digest of the earlier rounds

    @property
    def key(self) -> str:
        return self.job.round_key(self.round.index)

    @property
    def is_last(self) -> bool:
        return self.key == self.job.key

    @property
    def gives_results(self) -> bool:
        """Whether its attacked images may be the job's results, and not just inform a later round."""
        if self.job.converges:
            return self.round.index > 0  # round 0 only scores the clean images
        return self.is_last and self.key != CLEAN


CLEAN_PASS = Pass(Job(CLEAN, key=CLEAN))


class Worker:
    """Attacks and scores images in one process.

    Attributes:
        scoring: the detector whose detections are scored.
        attacked: the detector that attacks are crafted on, which in a transfer attack is the source.
        draws: how often each image is scored.
        probed: the first few images with objects, on which gradients are checked for masking.
        watcher_for: if set, returns the watcher of an attack's own calls to the detector.
    """

    def __init__(
        self, plan: Plan, dataset: Dataset, classes: ClassMatch, source_classes: ClassMatch
    ) -> None:
        self.plan = plan
        self.dataset = dataset
        self.classes = classes
        self.source_classes = source_classes
        # Under the other threat model, images are resized first and then attacked.
        model_resizes = plan.options.threat == "stored"
        self.scoring = plan.detector.with_setup(resizes=model_resizes)
        self.attacked = plan.source or self.scoring
        self.draws = defaults.SCORED_DRAWS if self.scoring.is_random else 1
        with_objects = (
            index
            for index in range(len(dataset))
            if not dataset.labelled or len(dataset.objects(index, source_classes))
        )
        self.probed = list(islice(with_objects, _SLOPE_CHECKED))
        self.watcher_for: Callable[[Job, Attack], StepWatcher] | None = None
        # By image and objective. The check is made on the clean image, so one serves every round.
        self._masking_verdicts: dict[object, bool | None] = {}
        # By the job's key, the round's index and the digest of the earlier rounds.
        self._replayed_passes: dict[tuple[str, int, str], Pass] = {}

    def retry_failed_calls(self) -> None:
        """Repeat a service's failed calls from now on, also those of the clean pass and the scoring."""
        self.scoring = _retrying(self.scoring)
        self.attacked = self.plan.source or self.scoring

    def prepare(self, index: int, stored: Tensor) -> Prepared:
        """Put an image on the device as the threat model sees it, with its ground truth."""
        image = stored.to(self.scoring.device, self.scoring.dtype)
        size = tuple(stored.shape[1:])
        if not self.scoring.setup.resizes:
            image = self.scoring.adapter.resize(image).clamp(0, 1)

        def labelled(detector: Detector, classes: ClassMatch) -> Labelled:
            on_device = image.to(detector.device, detector.dtype)
            if self.dataset.labelled:
                truth = self.dataset.objects(index, classes, detector.setup.iou_types)
            else:
                truth = _confident_detections(detector, on_device, size)
            (target,) = detector.targets([truth])
            return Labelled(on_device, truth, _rescaled(target, size, image.shape[1:]))

        scored = labelled(self.scoring, self.classes)
        attacked = labelled(self.attacked, self.source_classes) if self.plan.source else scored
        return Prepared(index, image, size, scored, attacked)

    def clean(self, inputs: list[Prepared]) -> list[tuple[Record, Tensor]]:
        """Score the clean images. Return each one's record and image."""
        images = [prepared.image for prepared in inputs]
        results = []
        for prepared, draws in zip(inputs, self._detect(images), strict=True):
            record, *other_draws = (self._record(CLEAN, prepared, draw) for draw in draws)
            record.draws = other_draws
            if prepared.index < ASKED_TWICE:
                (again,) = self.scoring.detect([prepared.image], "again")
                record.repeatable = _have_same_scores(draws[0], again)
            results.append((record, prepared.image))
        return results

    def craft(self, pass_: Pass, attack: Attack, inputs: list[Prepared]) -> list[Outcome]:
        """Run one round of an attack on the images."""
        # One failed call would waste all the earlier queries of its image.
        detector = _retrying(self._crafted_on(pass_.job))
        if self.watcher_for:
            detector = detector.watched_by(self.watcher_for(pass_.job, attack))
        return attack.run_round(detector, self._batch(pass_, attack, inputs))

    def attack(
        self, pass_: Pass, attack: Attack, inputs: list[Prepared]
    ) -> list[tuple[Record, Tensor]]:
        """Attack the images, and score them. Return each one's record and attacked image."""
        job = pass_.job
        detector = self._crafted_on(job)
        if job.on_scored_model:
            inputs = [replace(prepared, attacked=prepared.scored) for prepared in inputs]
        started = time.perf_counter()
        outcomes = self.craft(pass_, attack, inputs)
        seconds = round((time.perf_counter() - started) / len(inputs), 4)

        images = []
        for outcome, prepared in zip(outcomes, inputs, strict=True):
            outcome.image = outcome.image.to(prepared.image)  # a source may be on another device
            if outcome.target is not None:
                outcome.target = outcome.target.to(prepared.image.device, prepared.image.dtype)
            images.append(self._allowed(outcome.image, prepared.image, attack.ball))
        scored_draws = self._detect(images)
        attackers_draws = self._seen_by_attacker(pass_, detector, images)
        is_in_large_suite = job.member and len(self.dataset) > MOST_TRACED
        keeps_steps = pass_.is_last and detector is self.scoring and not is_in_large_suite

        results = []
        for row, prepared in enumerate(inputs):
            outcome = outcomes[row]
            moved = outcome.target if job.traits.moves_boxes else None
            draws = [self._record(pass_.key, prepared, draw, moved) for draw in scored_draws[row]]
            self._add_views(draws, attackers_draws[row], prepared, detector.setup.iou_types)
            record = amended(draws[0], draws=draws[1:], seconds=seconds)
            _add_effort(record, outcome, images[row], prepared.image, attack.ball)
            if prepared.attacked is prepared.scored:  # a source model may have other objects
                record.patch_sides = outcome.patch_sides
            if keeps_steps:
                record.steps = self._steps(outcome.trace, prepared)
            is_probed = prepared.index in self.probed and not job.traits.features
            if outcome.gradients and is_probed and not job.unaware:
                record.masked = self.is_masked(attack, prepared)
            results.append((record, images[row]))
        return results

    def plan_pass(self, records: Records, job: Job, attack: Attack, index: int) -> Pass:
        """Ask the attack what its round is to do, given the stored records of the earlier ones."""
        *earlier, current = islice(records.rounds(job), index + 1)
        basis, _ = current  # the digest of the earlier rounds
        history = [self._stored_views(records, locations, job.iou_type) for _, locations in earlier]
        return Pass(job, attack.next_round(history), basis)

    def replay(self, records: Records, job: Job, attack: Attack, record: Record) -> Record:
        """Attack and score the image of a stored record again, as in that record's round."""
        index = record.from_round
        if index is None:
            index = list(map(job.round_key, range(job.traits.rounds))).index(record.attack)
        key = job.key, index, record.basis
        if key not in self._replayed_passes:
            self._replayed_passes[key] = self.plan_pass(records, job, attack, index)
        prepared = self.prepare(record.image, self.dataset.image(record.image))
        ((again, _),) = self.attack(self._replayed_passes[key], attack, [prepared])
        return again

    def is_masked(self, attack: Attack, prepared: Prepared) -> bool | None:
        """Check whether the gradient fails to predict the change of the attack's objective."""
        detector = for_masking_check(attack.with_objective(self.attacked))
        objective = detector.objective
        key = prepared.index, describe(objective), getattr(objective, "__code__", None)
        if key not in self._masking_verdicts:
            known = prepared.attacked
            self._masking_verdicts[key] = _has_masked_gradient(detector, known.image, known.target)
        return self._masking_verdicts[key]

    def _crafted_on(self, job: Job) -> Detector:
        if job.on_scored_model:
            return self.scoring
        return self._undefended if job.unaware else self.attacked

    @cached_property
    def _undefended(self) -> Detector:
        return self.attacked.undefended()

    def _batch(self, pass_: Pass, attack: Attack, inputs: list[Prepared]) -> Batch:
        images = [prepared.attacked.image for prepared in inputs]
        targets = [prepared.attacked.target for prepared in inputs]
        batch = Batch.of(images, targets, attack.ball and self.plan.options.mask)
        return replace(batch, lessons=[pass_.round.lessons] * len(inputs), round=pass_.round.index)

    def _detect(self, images: list[Tensor]) -> list[tuple[Instances, ...]]:
        """Return each image's scored detections, in every draw."""
        return list(zip(*self.scoring.detect_draws(images, "score", self.draws), strict=True))

    def _seen_by_attacker(
        self, pass_: Pass, detector: Detector, images: list[Tensor]
    ) -> list[tuple[Instances, ...]]:
        """Return the detections that the attacker sees, where it has to choose among rounds or attacks.

        An attacker cannot see the answers of another model, or the draws that are scored.
        """
        sees_the_score = detector is self.scoring and not detector.is_random
        is_chosen_among = pass_.job.member or not pass_.is_last
        if sees_the_score or not is_chosen_among:
            return [()] * len(images)
        images = [image.to(detector.device, detector.dtype) for image in images]
        draws = detector.detect_draws(images, "choose", self.draws if detector.is_random else 1)
        return list(zip(*draws, strict=True))

    def _stored_views(
        self, records: Records, locations: dict[int, Location], iou_type: IouType
    ) -> dict[int, View]:
        """Return what the attacker saw in a round, in an order that does not depend on the data's."""
        succeeded = [location for location in locations.values() if not location.failed]
        views = {}
        for record in records.read_each(sorted(succeeded, key=attrgetter("digest"))):
            if record.truth:
                truth = record.truth.instances()
            else:
                truth = self.dataset.objects(record.image, self.classes, {iou_type} - {"bbox"})
            labels = truth.labels[truth.counts_for(iou_type)]
            record = record.of_type(iou_type)
            views[record.image] = attackers_view(record, as_matches(record, labels))
        return views

    def _allowed(self, attacked: Tensor, image: Tensor, budget: Budget | None) -> Tensor:
        """Return the nearest image that the threat model allows: within the budget, and in 8 bits if stored."""
        attacked = (budget.enforce(attacked, image) if budget else attacked).detach().clamp(0, 1)
        if not self.scoring.setup.resizes:
            return attacked
        # Divided on the CPU in float32, so that these are the very values that the PNG gives.
        return ((attacked * LEVELS).round().byte().cpu() / LEVELS).to(image).contiguous()

    def _record(
        self, key: str, prepared: Prepared, detections: Instances, moved: Instances | None = None
    ) -> Record:
        """Match the detections to the image's objects, or to `moved` if the attack has moved those."""
        stored = _as_stored(detections, prepared.image, prepared.stored_size)
        truth = prepared.scored.truth
        if not (np.isfinite(stored.boxes).all() and np.isfinite(stored.scores).all()):
            raise ValueError("the model's detections hold NaN or infinity")
        objects = None if self.dataset.labelled else Objects.of(truth)
        if moved is not None:
            rescaled = _rescaled(moved, prepared.image.shape[1:], prepared.stored_size)
            objects = Objects.of(rescaled.numpy())
            truth = objects.instances()
        target = prepared.scored.target if moved is None else moved
        return Record(
            *self._matched(stored, truth),
            attack=key,
            image=prepared.index,
            boxes=to_xywh(stored.boxes).round(3).tolist(),
            score=float(image_score(detections, target)),
            shapes=[Shape(shape.segmentation, shape.keypoints) for shape in stored.every_shape()],
            shape_matches={
                kind: self._matched(stored, truth, kind)[2] for kind in self.scoring.setup.iou_types
            },
            truth=objects,
            moved=moved is not None,
        )

    def _add_views(
        self,
        draws: list[Record],
        attackers_draws: Sequence[Instances],
        prepared: Prepared,
        iou_types: Sequence[IouType],
    ) -> None:
        """Add what the attacker saw to each draw's record: nothing, one draw for all, or one for each."""
        for draw, detections in zip(draws, cycle(attackers_draws), strict=False):
            draw.view = self._view(detections, prepared)
            draw.shape_views = {kind: self._view(detections, prepared, kind) for kind in iou_types}

    def _view(
        self, detections: Instances, prepared: Prepared, iou_type: IouType = "bbox"
    ) -> AttackersView:
        stored = _as_stored(detections, prepared.image, prepared.stored_size)
        known = prepared.attacked
        score = float(image_score(detections, known.target))
        objects = known.truth.labels[known.truth.counts_for(iou_type)]
        return AttackersView(*self._matched(stored, known.truth, iou_type), objects.tolist(), score)

    def _steps(self, trace: list[Instances], prepared: Prepared) -> list[Scored | None]:
        """Score the detections before each step; None repeats the entry before it.

        The detections after the last step are the record's own.
        """
        steps: list[Scored | None] = []
        for detections, before in zip(trace[:-1], [None, *trace], strict=False):
            if detections is before:
                steps.append(None)
                continue
            stored = _as_stored(detections, prepared.image, prepared.stored_size)
            finite = stored[np.isfinite(stored.scores)]
            steps.append(Scored(*self._matched(finite, prepared.scored.truth)))
        return steps

    def _matched(
        self, detections: Instances, truth: Instances, iou_type: IouType = "bbox"
    ) -> tuple[list[int], list[float], list[int]]:
        """Return the fields of `Scored`: the labels, the scores and how COCO matches them."""
        bits = match(detections, truth, self.plan.options.max_detections, iou_type)
        return detections.labels.tolist(), detections.scores.tolist(), bits.tolist()


def closing_record(pass_: Pass, image: int, by_round: dict[int, Record]) -> Record:
    """Return an image's final record: a copy of its best round's, with the best after each earlier step."""
    best_round_by_step = [choice[image] for choice in pass_.round.choices]
    *before, chosen = best_round_by_step
    steps: list[Scored | None] = []
    for previous, index in pairwise([-1, *before]):
        record = by_round[index]
        is_repeat = index == previous
        steps.append(None if is_repeat else Scored(record.labels, record.scores, record.matches))
    no_effort = dict.fromkeys(EFFORT, 0) | {"over_budget": False}  # the rounds' records count it
    return amended(
        by_round[chosen],
        attack=pass_.key,
        from_round=chosen,
        converged=pass_.round.converged,
        steps=steps,
        masked=None,
        **no_effort,
    )


def _retrying(detector: Detector) -> Detector:
    if not isinstance(detector.adapter, FunctionAdapter):
        return detector
    return detector.with_setup(adapter=detector.adapter.retrying())


def _confident_detections(
    detector: Detector, image: Tensor, size: tuple[int, ...]
) -> Instances[np.ndarray]:
    """Return the detections that stand in for labels."""
    # Against its own detections, a defense that harms the model would seem to help.
    (detections,) = detector.with_setup(defenses=()).detect([image], "score")
    stored = _as_stored(detections, image, size)
    has_area = (to_xywh(stored.boxes)[:, 2:] > 0.01).all(1)
    confident = stored[(stored.scores >= CONFIDENT) & has_area]
    return Instances(confident.boxes, confident.labels)


def _have_same_scores(first: Instances, second: Instances) -> bool:
    return len(first) == len(second) and torch.allclose(first.scores, second.scores, atol=1e-3)


def _rescaled(objects: Instances, old: tuple[int, ...], new: tuple[int, ...]) -> Instances:
    return objects.with_boxes(lambda boxes: scale_boxes(boxes, old, new))


def _as_stored(
    detections: Instances, image: Tensor, size: tuple[int, ...]
) -> Instances[np.ndarray]:
    """Rescale and round detections as records store them, so that figures match the stored numbers."""
    exact = Instances(detections.boxes, detections.labels, detections.scores).to(
        torch.device("cpu"), torch.float64
    )
    rescaled = _rescaled(exact, image.shape[1:], size).numpy()
    boxes = from_xywh(to_xywh(rescaled.boxes).round(3))
    return Instances.from_arrays(
        boxes, rescaled.labels, rescaled.scores.round(9), shapes=detections.shapes
    )


def _add_effort(
    record: Record, outcome: Outcome, attacked: Tensor, clean: Tensor, budget: Budget | None
) -> None:
    """Add what the attack took to its record, with the size of the change as it is measured here."""
    change = attacked.double() - clean.double()
    record.linf = float(change.abs().amax())
    record.l2 = float(change.norm())
    record.psnr = psnr(record.l2, change.numel())
    record.ssim = ssim(clean, attacked) if record.l2 else 1.0
    record.over_budget = bool(outcome.image.amin() < -1e-4 or outcome.image.amax() > 1 + 1e-4)
    if budget is not None:
        limit = max(budget.eps, budget.radius) * (1 + 1e-3) + 1e-6
        record.over_budget |= bool(budget.size(outcome.image - clean) > limit)
    record.values = [value if math.isfinite(value) else None for value in outcome.values]
    for name in ("gradients", "nan_gradients", "zero_gradients", "queries", "parameters"):
        setattr(record, name, getattr(outcome, name))


def for_masking_check(detector: Detector) -> Detector:
    """Return the detector with an objective whose gradient can be compared with finite differences.

    The built-in objectives hold their choice of candidates constant, so theirs cannot.
    """
    if detector.setup.overrides:  # a subclass's own gradient is most likely of the training loss
        return replace(detector, objective="training")
    is_built_in = getattr(detector.objective, "__module__", "").startswith("robust_det.")
    return replace(detector, objective=missed_objects) if is_built_in else detector


def _has_masked_gradient(detector: Detector, image: Tensor, target: Instances) -> bool | None:
    """Check whether the gradient fails to predict the objective nearby. None is inconclusive."""
    detector = detector.with_setup(same_draws=True, draws=1)

    def values(images: list[Tensor]) -> list[float]:
        steps = detector.step(images, [target] * len(images), gradient=False)
        return torch.stack([step.value for step in steps]).tolist()

    verdict = misleads(detector.gradients([image], [target])[0], image, values, detector.seed)
    # A library's training loss jumps as it samples and matches boxes anew. On a hardened model
    # those jumps can outweigh the slope, so a smooth objective must confirm the finding.
    is_library_model = isinstance(detector.adapter, Family) and not detector.setup.overrides
    has_smooth_objective = is_library_model and "candidates" in detector.capabilities
    if verdict and has_smooth_objective and detector.objective == "training":
        return _has_masked_gradient(replace(detector, objective=missed_objects), image, target)
    return verdict
