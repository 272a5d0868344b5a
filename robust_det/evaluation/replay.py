"""Computes some of a run's stored records again, to find a change that no hash shows."""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from robust_det.attacks.base import Attack, Batched
from robust_det.core.messages import Meter
from robust_det.core.privacy import public_error
from robust_det.evaluation.worker import Worker
from robust_det.runs.folder import RunFolder
from robust_det.runs.records import Location, Records
from robust_det.runs.schema import CLEAN, Job, Launch, Record, Scored

T = TypeVar("T")
logger = logging.getLogger(__name__)

_CLEAN_REPLAYS = 20
_ATTACKED_REPLAYS = 4  # for each attack
_REPLAYED_QUERIES = 2  # `square` begins with the clean image
_ATTEMPTS = 3  # at one replay, since a service may fail now and then
_MOST_DRIFT = 0.1  # of the mean image score, where results cannot be repeated exactly


class Replay:
    """Computes stored records again, and refuses other results.

    It takes images from all over the set. After a `changed_value`, it takes every record, and each
    must come out the same.
    """

    def __init__(
        self, folder: RunFolder, worker: Worker, records: Records, changed_value: str | None
    ) -> None:
        self.folder = folder
        self.worker = worker
        self.records = records
        self.changed_value = changed_value
        self.shows_progress = worker.plan.options.progress
        if changed_value and self.shows_progress:
            logger.info("%s has changed, so every stored result is checked.", changed_value)

    def check_clean(self) -> None:
        def detect_again(record: Record) -> Record:
            prepared = self.worker.prepare(record.image, self.worker.dataset.image(record.image))
            return self.worker.clean([prepared])[0][0]

        locations = _successful(self.records.places(CLEAN))
        # Without weights to hash, only its answers tell one release of a service from the next.
        has_weights = bool(self.worker.scoring.adapter.model.state_dict())
        if has_weights and not self.changed_value:
            locations = evenly_spaced(locations, _CLEAN_REPLAYS)
        self._check(locations, detect_again, "the clean pass", is_exact=True)

    def check_attack(self, job: Job, attack: Attack, launches: Sequence[Launch]) -> None:
        rounds = finished_rounds(self.records, job)
        if self.changed_value:
            locations = [location for locations in rounds for location in locations]
        else:
            # A first round may leave the images clean, and the later ones cost the most.
            locations = evenly_spaced(rounds[:2][-1], _ATTACKED_REPLAYS) if rounds else []
        if job.traits.queries and not self.changed_value:
            locations = self._check_first_queries(locations, job, attack, launches)
        attack_again = partial(self.worker.replay, self.records, job, attack)
        self._check(locations, attack_again, job.spec, _has_same_arithmetic(launches, attack))

    def _check_first_queries(
        self, locations: list[Location], job: Job, attack: Attack, launches: Sequence[Launch]
    ) -> list[Location]:
        """Repeat each image's attack only up to its first changed trial, since queries may cost money.

        Returns the locations whose records do not have that query's answer.
        """
        shortened = copy.copy(attack)
        shortened.set_params(queries=_REPLAYED_QUERIES)
        ask_again = partial(self.worker.replay, self.records, job, shortened)
        is_exact = _has_same_arithmetic(launches, shortened) and not self.worker.scoring.is_random
        unchecked = []
        for location, record in zip(locations, self.records.read_each(locations), strict=True):
            answer = next(filter(None, record.steps[:_REPLAYED_QUERIES][::-1]), None)
            if answer is None or len(record.steps) < _REPLAYED_QUERIES:
                unchecked.append(location)
            elif is_exact and not _same_scores(answer, self._computed(ask_again, record, job.spec)):
                difference = f"{job.spec} has other results now, on image {record.image}"
                raise other_work(self.folder, difference)
        return unchecked

    def _check(
        self,
        locations: Sequence[Location],
        compute: Callable[[Record], Record],
        title: str,
        is_exact: bool,
    ) -> None:
        """Compare each result. Where one cannot be repeated, only the mean score must stay close."""
        drifts = []
        with Meter(self.shows_progress).start(
            f"checking {title}", len(locations), "images"
        ) as meter:
            for record in map(self.records.read, locations):
                again = self._computed(compute, record, title)
                drifts.append(again.score - record.score)
                meter.advance()
                if _same_detections(record, again):
                    continue
                difference = f"{title} has other results now, on image {record.image}"
                if self.changed_value:
                    raise other_work(
                        self.folder, f"{self.changed_value} has changed, and {difference}"
                    )
                if is_exact and _same_detections(again, self._computed(compute, record, title)):
                    raise other_work(self.folder, difference)
        if drifts and abs(np.mean(drifts)) > _MOST_DRIFT:
            raise other_work(self.folder, f"{title} has other results now")

    def _computed(self, compute: Callable[[Record], Record], record: Record, title: str) -> Record:
        for _ in range(_ATTEMPTS):
            try:
                return compute(record)
            except Exception as error:  # the user's code may raise anything
                failure = error
        cause = public_error(f"{type(failure).__name__}: {failure}")
        raise ValueError(
            f"{title} now fails on image {record.image} ({cause}), so the records in "
            f"{self.folder.path} cannot be confirmed. Fix that, or give another --out."
        ) from failure


def evenly_spaced(items: Sequence[T], count: int) -> list[T]:
    """Return at most `count` of the items, from the first to the last."""
    positions = np.linspace(0, len(items) - 1, min(count, len(items)))
    return [items[round(position)] for position in positions]


def other_work(folder: RunFolder, cause: str) -> ValueError:
    """Return the error that refuses a resume."""
    return ValueError(
        f"{folder.path} holds the records of other work: {cause}. "
        "Undo the change, or give another --out."
    )


def _successful(locations: dict[int, Location]) -> list[Location]:
    return [locations[image] for image in sorted(locations) if not locations[image].failed]


def finished_rounds(records: Records, job: Job) -> list[list[Location]]:
    """Return the successful records of each round that has any."""
    rounds = (_successful(locations) for _, locations in records.rounds(job))
    return [locations for locations in rounds if locations]


def _has_same_arithmetic(launches: Sequence[Launch], attack: Attack) -> bool:
    """Check that an attack's arithmetic is the same in each launch. Many steps magnify any rounding."""
    machines = [(launch.hardware, launch.versions) for launch in launches]
    is_unbatched = not isinstance(attack, Batched) or all(
        launch.batch_size == 1 for launch in launches
    )
    return is_unbatched and all(machine == machines[0] for machine in machines)


def _same_detections(old: Record, new: Record) -> bool:
    distances = np.abs(old.detections().boxes[:, None] - new.detections().boxes)
    return _same_scores(old, new, may_pair=(distances < 0.25).all(2))


def _same_scores(old: Scored, new: Scored, may_pair: np.ndarray | bool = True) -> bool:
    """Check that two sets of detections match, allowing 2% to differ through rounding."""
    is_pair = np.equal.outer(old.labels, new.labels) & may_pair
    is_pair &= np.abs(np.subtract.outer(old.scores, new.scores)) < 5e-4
    unpaired = max((~is_pair.any(axis)).sum() for axis in (0, 1))
    return unpaired <= len(old.labels) // 50
