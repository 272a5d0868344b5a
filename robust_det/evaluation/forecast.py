"""Estimates how long the whole run will still take, its AP so far, and its queries."""

import time
from collections import defaultdict, deque
from collections.abc import Mapping
from statistics import median

import numpy as np

from robust_det.core.messages import counted, listed
from robust_det.core.registry import ATTACKS
from robust_det.evaluation.worker import ASKED_TWICE, Worker
from robust_det.evaluation.worker.passes import Pass
from robust_det.metrics.ap import average_precision
from robust_det.metrics.matching import Matches
from robust_det.runs.folder import RunFolder
from robust_det.runs.records import as_matches
from robust_det.runs.schema import CLEAN, Record

_RECENT = 50  # the median is taken over this many timings
_SECONDS_BETWEEN_APS = 5


class Forecast:
    """A time estimate in forward passes. Until an attack begins, other rounds' timings stand in.

    Args:
        passes: for each round's key, the forward passes that one image is expected to take.
        left: for each round's key, the images that this worker has still to do.
    """

    def __init__(self, passes: Mapping[str, float], left: Mapping[str, float]) -> None:
        self._passes = passes
        self._left = dict(left)
        self._seconds_per_pass: dict[str, deque[float]] = {}
        self.start_phase({})

    def start_phase(self, left: Mapping[str, float]) -> None:
        """Begin a phase, now that the number of images in each of its rounds is known."""
        self._left |= left
        self._matches: dict[str, list[Matches]] = defaultdict(list)
        self._ap_text = ""
        self._ap_time = -np.inf

    def add_time(self, key: str, images: int, seconds: float) -> None:
        self._left[key] = max(self._left[key] - images, 0)
        timings = self._seconds_per_pass.setdefault(key, deque(maxlen=_RECENT))
        timings.append(seconds / images / self._passes[key])

    def add_result(self, pass_: Pass, record: Record, objects: np.ndarray) -> None:
        is_scored = pass_.key == CLEAN or (pass_.gives_results and pass_.job.kind == "attack")
        if is_scored and pass_.round.images is None and not record.error:
            objects = record.truth.instances().labels if record.truth else objects
            self._matches[pass_.job.key].append(as_matches(record, objects))

    def seconds_left(self) -> float | None:
        measured = {key: median(timings) for key, timings in self._seconds_per_pass.items()}
        if not measured:
            return None
        # The round with the most passes gives the best estimate of one pass's time.
        usual = measured[max(measured, key=self._passes.__getitem__)]
        return sum(
            left * self._passes[key] * measured.get(key, usual) for key, left in self._left.items()
        )

    def ap_so_far(self) -> str:
        """Describe the lowest AP of the attacks that are under way."""
        if self._matches and time.monotonic() > self._ap_time + _SECONDS_BETWEEN_APS:
            ap, key = min((average_precision(seen), key) for key, seen in self._matches.items())
            under = "clean" if key == CLEAN else f"under {key}"
            self._ap_text = f"AP so far {100 * ap:.1f} {under}"
            self._ap_time = time.monotonic()
        return self._ap_text


def queries_ahead(worker: Worker, folder: RunFolder) -> str:
    """Say how many queries of a black box the whole run may take."""
    plan = worker.plan
    per_image = worker.draws + (not worker.dataset.labelled)
    unknown = []
    for job, attack in plan.tasks:
        if job.suite:
            continue
        per_image += job.traits.rounds * worker.draws
        if plan.runs_on(job) is not plan.detector:
            continue
        per_image += sum(round(attack.passes(index)) for index in range(job.traits.rounds))
        if job.member and worker.draws > 1:  # the attacker chooses by draws of its own
            per_image += worker.draws
        if job.name not in ATTACKS and not attack.passes(0):
            unknown.append(job.name)
    counter = plan.detector.setup.queries
    for_checks = (counter.count if counter else 0) + min(ASKED_TWICE, len(worker.dataset))
    total = per_image * len(worker.dataset) + for_checks
    others = f", beside those of {listed(unknown)}" if unknown else ""
    sentence = (
        f"The model is a black box. The whole run takes up to {counted(total, 'queries')}: "
        f"{per_image} per image, and {for_checks} to check the model{others}."
    )
    if not folder.started:
        return sentence
    return f"{sentence} Finished images are not attacked again, but the clean pass is repeated."
