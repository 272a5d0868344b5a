"""Groups the frames of videos, so that an interval does not take them for independent images.

Frames are known by their names, or by objects that stay in place from one image to the next.
"""

import math
import re
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from robust_det.core.instances import Instances
from robust_det.metrics.pairs import Pairs

_SAME_OBJECT = 0.3  # IoU between two frames
_FEWEST_VIDEOS = 3  # fewer are cut into blocks, since two say next to nothing of a spread
_LONG_BLOCK = 0.2  # of the video
_STANDARD_DEVIATIONS = 2.5
_VIDEO_WORD = re.compile(
    r"(?i)(?<![a-z])((frame|video|clip|seq|sequence)s?|mp4|avi|mov|mkv)(?![a-z])"
)
# The last number of a name, before its extension and the hash that Roboflow adds.
_NUMBERED = re.compile(r"(.*?)(?<!\d)(\d{1,30})[^\d/]*?(?:\.rf\.\w+)?(?:\.\w+)?")


class Frame(NamedTuple):
    """An image that may be a frame of a video."""

    position: int  # among the images as they were given
    series: tuple[str, tuple[int, int]]  # its name up to the last number, and its size
    number: int
    objects: Instances[np.ndarray]


def frame_groups(
    names: Sequence[str], sizes: Sequence[tuple[int, int]], truths: Sequence[Instances[np.ndarray]]
) -> np.ndarray | None:
    """Return the number of each image's video or block of frames, or None if none are frames.

    The numbers count from 0, and do not depend on the order in which the images are given.
    """
    frames = []
    for position, (name, size, objects) in enumerate(zip(names, sizes, truths, strict=True)):
        parts = _NUMBERED.fullmatch(name)
        prefix, number = (parts[1], int(parts[2])) if parts else (name, 0)
        frames.append(Frame(position, (prefix, size), number, objects))
    frames.sort(key=lambda frame: (frame.series, frame.number))
    every_series = [list(series) for _, series in groupby(frames, lambda frame: frame.series)]

    videos = _videos(every_series)
    if not videos:
        return None
    groups = videos
    if len(videos) < _FEWEST_VIDEOS:
        groups = [block for video in videos for block in _blocks(video)]
    grouped = {frame.position for group in groups for frame in group}
    stills = [[frame] for frame in frames if frame.position not in grouped]
    numbers = np.zeros(len(frames), np.int64)
    for number, group in enumerate(groups + stills):
        numbers[[frame.position for frame in group]] = number
    return numbers


def _videos(every_series: list[list[Frame]]) -> list[list[Frame]]:
    """Return the series that are named as videos, or in which objects carry over to the next image."""
    every_series = [series for series in every_series if len(series) > 1]
    carried_over = [sum(_look_alike(*pair) for pair in pairwise(series)) for series in every_series]
    # Photos of one centred object look alike too, but then so do those that are far apart.
    frames = [frame for series in every_series for frame in series]
    half = len(frames) // 2
    distant = sum(map(_look_alike, frames, frames[half:] + frames[:half]))
    adjacent = sum(carried_over)
    noise = _STANDARD_DEVIATIONS * math.sqrt(adjacent + distant)
    has_motion = adjacent - distant > noise

    videos = []
    for series, count in zip(every_series, carried_over, strict=True):
        with_objects = sum(len(frame.objects) > 0 for frame in series[:-1])
        prefix, _ = series[0].series
        if _VIDEO_WORD.search(prefix) or (has_motion and 2 * count > with_objects):
            videos.append(series)
    return videos


def _look_alike(first: Frame, second: Frame) -> bool:
    """Check whether most objects of one image have one of their class in the same place in another."""
    return bool(
        2 * _same_objects(first.objects, second.objects).detection_mask().sum() > len(first.objects)
    )


def _same_objects(before: Instances[np.ndarray], after: Instances[np.ndarray]) -> Pairs:
    """Return the pairs that may be one object."""
    return Pairs.of(before, after).same_class().at_least(_SAME_OBJECT)


def _blocks(video: list[Frame]) -> list[list[Frame]]:
    """Cut a video into blocks, each of which lasts until its first objects are gone."""
    shortest = math.isqrt(len(video))
    blocks = [[video[0]]]
    followed = video[0].objects
    for frame in video[1:]:
        block = blocks[-1]
        followed = frame.objects[_same_objects(followed, frame.objects).object_mask()]
        # A few objects, such as parked cars, may never leave.
        may_stay = len(block[0].objects) // 2 if len(block) >= _LONG_BLOCK * len(video) else 0
        if len(followed) <= may_stay and len(block) >= shortest:
            blocks.append([])
            followed = frame.objects
        blocks[-1].append(frame)
    return blocks
