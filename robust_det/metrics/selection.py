"""Which member of a suite each image's result is taken from."""

from collections.abc import Sequence
from typing import NamedTuple

from robust_det.metrics.ap import average_precision
from robust_det.metrics.matching import Matches


class View(NamedTuple):
    """One member's result on one image, as the attacker can see it."""

    matches: Matches
    score: float  # the image score
    failed: bool = False


def choose(members: Sequence[Sequence[View]], version: int, whole_set: bool = True) -> list[int]:
    """For each image, a member's position. One that failed on an image is its last choice."""
    chosen = [
        min(range(len(views)), key=lambda member: (views[member].failed, views[member].score))
        for views in zip(*members, strict=True)
    ]
    sound = [n for n, views in enumerate(members) if not any(view.failed for view in views)]
    if whole_set and sound:
        # AP is no sum over images, so one member alone may still do better.
        alone = {n: _ap(members, [n] * len(chosen)) for n in sound}
        best = min(alone, key=alone.__getitem__)
        if _ap(members, chosen) > alone[best] - 1e-6:
            return [best] * len(chosen)
    return chosen


def _ap(members: Sequence[Sequence[View]], chosen: Sequence[int]) -> float:
    return average_precision([members[n][image].matches for image, n in enumerate(chosen)])
