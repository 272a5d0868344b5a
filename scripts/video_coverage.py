#!/usr/bin/env python3
"""Measures how often the 95% interval holds the true AP when the images are frames of videos."""

import argparse

import numpy as np

from robust_det.core.instances import Instances
from robust_det.metrics.ap import average_precision
from robust_det.metrics.interval import interval
from robust_det.metrics.matching import Matches, matched
from robust_det.metrics.videos import frame_groups

SIZE = (640, 480)
SIDE = 50
CLASSES = 2
LIFETIME = 25  # the mean number of frames for which an object stays in view
IN_VIEW = 4
# The number of videos, the frames of each, and how much the videos differ in difficulty.
CASES = ((20, 25, 1.0), (5, 100, 1.0), (1, 500, 0.0))

Frame = tuple[Instances[np.ndarray], Matches]


def video(frames: int, video_spread: float, random: np.random.Generator) -> list[Frame]:
    """Simulate drifting objects. How well one is detected depends on it and its video, and little on the frame."""
    difficulty = random.normal(0, video_spread)
    corners = np.zeros((IN_VIEW, 2))
    labels = np.zeros(IN_VIEW, int)
    skill = np.zeros(IN_VIEW)
    result = []
    for frame in range(frames):
        for slot in np.flatnonzero((random.random(IN_VIEW) < 1 / LIFETIME) | (frame == 0)):
            corners[slot] = random.uniform(0, 400, 2)
            labels[slot] = random.integers(CLASSES)
            skill[slot] = random.normal(1 - difficulty)
        corners += random.normal(0, 2, corners.shape)
        truth = Instances.from_arrays(np.hstack([corners, corners + SIDE]), labels)
        seen = skill + random.normal(0, 0.3, IN_VIEW)
        shift = SIDE / 2 / (1 + np.exp(seen))
        detections = Instances.from_arrays(truth.boxes + shift[:, None], labels, seen)
        result.append((truth, matched(detections, truth)))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    trials = parser.parse_args().trials
    random = np.random.default_rng(0)
    print(
        "| Videos | Frames of each | Held, % | Width | As independent images: held, % | Its width |"
    )
    print("|--:|--:|--:|--:|--:|--:|")
    for videos, frames, video_spread in CASES:
        population = [video(1, video_spread, random)[0][1] for _ in range(20_000)]
        true_ap = average_precision(population)
        # No name says that these are frames, so the objects must show it.
        names = [f"{index}/{frame}.png" for index in range(videos) for frame in range(frames)]
        rows = []
        for _ in range(trials):
            sample = [frame for _ in range(videos) for frame in video(frames, video_spread, random)]
            truths, matches = zip(*sample, strict=True)
            row = []
            for groups in (frame_groups(names, [SIZE] * len(names), truths), None):
                bounds = interval(matches, 0, groups)
                assert bounds is not None
                row += [bounds.low <= true_ap <= bounds.high, bounds.high - bounds.low]
            rows.append(row)
        figures = " | ".join(f"{100 * mean:.0f}" for mean in np.mean(rows, 0))
        print(f"| {videos} | {frames} | {figures} |")


if __name__ == "__main__":
    main()
