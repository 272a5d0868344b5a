"""Attacks and scores a batch of images. It trusts no attack: it measures and rounds each result."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import islice
from operator import attrgetter

import torch
from msgspec.structs import replace as amended
from torch import Tensor

from robust_det.analysis.tally import MOST_TRACED
from robust_det.attacks.base import Attack, Batch
from robust_det.attacks.batch import Outcome
from robust_det.attacks.threat import Budget
from robust_det.core import defaults
from robust_det.core.instances import Instances
from robust_det.core.shapes import IouType
from robust_det.core.specs import LEVELS, describe
from robust_det.data.dataset import Dataset
from robust_det.data.labels import ClassMatch
from robust_det.detectors.detector import Detector
from robust_det.detectors.steps import StepWatcher
from robust_det.detectors.wrappers.functions import FunctionAdapter
from robust_det.evaluation.plan import Plan
from robust_det.evaluation.worker.masking import for_masking_check, has_masked_gradient
from robust_det.evaluation.worker.passes import Pass
from robust_det.evaluation.worker.prepared import Labelled, Prepared, confident_detections, rescaled
from robust_det.evaluation.worker.recording import Recorder, add_effort
from robust_det.metrics.selection import View
from robust_det.runs.records import Location, Records, as_matches, attackers_view
from robust_det.runs.schema import CLEAN, Job, Record

ASKED_TWICE = 2  # images that show whether the model is deterministic
_SLOPE_CHECKED = 3  # images that show whether the gradient is masked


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
        self._recorder = Recorder(
            dataset.labelled, self.scoring.setup.iou_types, plan.options.max_detections
        )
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
                truth = confident_detections(detector, on_device, size)
            (target,) = detector.targets([truth])
            return Labelled(on_device, truth, rescaled(target, size, image.shape[1:]))

        scored = labelled(self.scoring, self.classes)
        attacked = labelled(self.attacked, self.source_classes) if self.plan.source else scored
        return Prepared(index, image, size, scored, attacked)

    def clean(self, inputs: list[Prepared]) -> list[tuple[Record, Tensor]]:
        """Score the clean images. Return each one's record and image."""
        images = [prepared.image for prepared in inputs]
        results = []
        for prepared, draws in zip(inputs, self._detect(images), strict=True):
            record, *other_draws = (self._recorder.record(CLEAN, prepared, draw) for draw in draws)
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
            draws = [
                self._recorder.record(pass_.key, prepared, draw, moved)
                for draw in scored_draws[row]
            ]
            self._recorder.add_views(
                draws, attackers_draws[row], prepared, detector.setup.iou_types
            )
            record = amended(draws[0], draws=draws[1:], seconds=seconds)
            add_effort(record, outcome, images[row], prepared.image, attack.ball)
            if prepared.attacked is prepared.scored:  # a source model may have other objects
                record.patch_sides = outcome.patch_sides
            if keeps_steps:
                record.steps = self._recorder.steps(outcome.trace, prepared)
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
            self._masking_verdicts[key] = has_masked_gradient(detector, known.image, known.target)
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


def _retrying(detector: Detector) -> Detector:
    if not isinstance(detector.adapter, FunctionAdapter):
        return detector
    return detector.with_setup(adapter=detector.adapter.retrying())


def _have_same_scores(first: Instances, second: Instances) -> bool:
    return len(first) == len(second) and torch.allclose(first.scores, second.scores, atol=1e-3)
