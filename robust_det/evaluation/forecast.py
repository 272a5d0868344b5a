"""Estimates how long the whole run will still take, and its AP so far."""

import time
from collections import defaultdict, deque
from collections.abc import Mapping
from statistics import median

import numpy as np

from robust_det.evaluation.worker import Round
from robust_det.metrics.ap import average_precision
from robust_det.metrics.matching import Matches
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
        self._passes, self._left = passes, dict(left)
        self._seconds_per_pass: dict[str, deque[float]] = {
            key: deque(maxlen=_RECENT) for key in passes
        }
        self._matches: dict[str, list[Matches]] = defaultdict(list)
        self._ap_text, self._ap_time = "", -np.inf

    def start_phase(self) -> None:
        self._matches.clear()
        self._ap_text, self._ap_time = "", -np.inf

    def add_time(self, round_: Round, images: int, seconds: float) -> None:
        self._left[round_.key] = max(self._left[round_.key] - images, 0)
        self._seconds_per_pass[round_.key].append(seconds / images / self._passes[round_.key])

    def add_result(self, round_: Round, record: Record, objects: np.ndarray) -> None:
        if round_.key == round_.job.key and round_.job.kind == "attack" and not record.error:
            objects = record.truth.instances().labels if record.truth else objects
            self._matches[round_.key].append(as_matches(record, objects))

    def seconds_left(self) -> float | None:
        measured = {key: median(each) for key, each in self._seconds_per_pass.items() if each}
        if not measured:
            return None
        # The round with the most passes gives the best estimate of one pass's time.
        usual = measured[max(measured, key=self._passes.__getitem__)]
        return sum(
            left * self._passes[key] * measured.get(key, usual) for key, left in self._left.items()
        )

    def ap_so_far(self) -> str:
        """Describe the lowest AP of the attacks whose last round is under way."""
        if self._matches and time.monotonic() > self._ap_time + _SECONDS_BETWEEN_APS:
            ap, key = min((average_precision(each), key) for key, each in self._matches.items())
            under = "clean" if key == CLEAN else f"under {key}"
            self._ap_text, self._ap_time = f"AP so far {100 * ap:.1f} {under}", time.monotonic()
        return self._ap_text
