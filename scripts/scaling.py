#!/usr/bin/env python3
"""Time and peak memory at one size and at ten times that size: of a run, of reading a file, of the interval."""

import argparse
import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator

from robust_det import RobustDetector, evaluate
from robust_det.data import load_dataset
from robust_det.evaluation.bootstrap import Matches, class_ap, resample
from robust_det.evaluation.matching import Truth

BOXES_AN_IMAGE = 7


def write_coco(folder: Path, count: int) -> Path:
    random = np.random.default_rng(0)
    Image.fromarray(random.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(folder / "0.jpg")
    for index in range(1, count):
        (folder / f"{index}.jpg").write_bytes((folder / "0.jpg").read_bytes())
    boxes = random.integers(8, 32, (count * BOXES_AN_IMAGE, 4)).tolist()
    document = {
        "images": [{"id": index, "file_name": f"{index}.jpg"} for index in range(count)],
        "annotations": [
            {"id": n, "image_id": n % count, "category_id": 1, "bbox": box}
            for n, box in enumerate(boxes)
        ],
        "categories": [{"id": 1, "name": "thing"}],
    }
    (folder / "labels.json").write_text(json.dumps(document))
    return folder / "labels.json"


def run(labels: Path, count: int) -> None:
    """FGSM on a RetinaNet with a one-layer backbone and random weights, which reports 100 boxes an image."""
    torch.manual_seed(0)
    anchors = AnchorGenerator(((12, 24),), ((0.5, 1, 2),))
    model = RetinaNet(
        torch.nn.Conv2d(3, 8, 8, 8),
        2,
        64,
        64,
        anchor_generator=anchors,
        score_thresh=0,
        detections_per_img=100,
    )
    evaluate(
        RobustDetector(model), labels, attacks="fgsm", out=labels.with_name("run"), progress=False
    )


def read(labels: Path, count: int) -> None:
    load_dataset(labels)


def interval(labels: Path, count: int) -> None:
    """Matches in COCO's proportions: 80 classes, 7 objects and 100 detections an image."""
    random, truths, matches = np.random.default_rng(0), [], []
    for classes in random.integers(80, size=(count, 100)):
        truths.append(
            Truth.from_json(
                {"boxes": np.ones((BOXES_AN_IMAGE, 4)), "labels": classes[:BOXES_AN_IMAGE]}
            )
        )
        hits = ((1 << random.integers(11, size=100)) - 1) * (np.arange(100) < BOXES_AN_IMAGE)
        matches.append(Matches(classes, random.random(100) + (hits > 0) / 2, hits))
    class_ap(truths, matches, resample(count, seed=0))


def measure(job: Callable[[Path, int], None], labels: Path, count: int) -> tuple[float, float]:
    start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    job(labels, count)
    return time.perf_counter() - start, (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    ) / 2**10


def main() -> None:
    sizes = {run: 100, read: 5000, interval: 500}
    parser = argparse.ArgumentParser(description=__doc__)
    for job, size in sizes.items():
        parser.add_argument(
            f"--{job.__name__}", type=int, default=size, metavar="N", help="images; 0 skips it"
        )
    args = parser.parse_args()
    for job in sizes:
        for count in filter(None, (getattr(args, job.__name__) * factor for factor in (1, 10))):
            spawn = multiprocessing.get_context("spawn")
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as fresh:
                labels = fresh.submit(write_coco, Path(folder), count).result()
                with ProcessPoolExecutor(1, spawn) as another:
                    seconds, megabytes = another.submit(measure, job, labels, count).result()
            print(
                f"{job.__name__:<9}{count:>7} images {seconds:>7.1f} s {megabytes:>6.0f} MB more",
                flush=True,
            )


if __name__ == "__main__":
    main()
