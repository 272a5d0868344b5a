#!/usr/bin/env python3
"""Time and peak memory at one size and at ten times that size: of a run, of reading a file, of a summary.

`crowd` is a whole run of AP descent on one image with that many objects.
"""

import argparse
import json
import math
import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
from memory import peak_memory_mib
from msgspec.structs import replace
from PIL import Image

from robust_det.analysis.tally import MOST_TRACED
from robust_det.data import load_dataset
from robust_det.report.results import recompute
from robust_det.runs.folder import RunFolder, json_digest
from robust_det.runs.records import Records
from robust_det.runs.schema import CLEAN, Job

BOXES_AN_IMAGE = 7
TEMPLATES = 25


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
    import torch  # here, so that the other jobs are measured without it
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    from robust_det import RobustDetector, evaluate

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


def crowd(labels: Path, count: int) -> None:
    """AP descent on a model that takes no time, and has 12 candidates on each object of a grid."""
    import torch

    from robust_det import Adapter, Candidates, RobustDetector, evaluate

    torch.manual_seed(0)
    side = math.ceil(math.sqrt(count))
    corners = 10.0 * torch.cartesian_prod(torch.arange(side), torch.arange(side))[:count]
    objects = torch.cat([corners, corners + 8], 1)
    boxes = objects.repeat(12, 1) + torch.rand(12 * count, 4)

    class Grid(Adapter):
        def candidates(self, images: list) -> list[Candidates]:
            pixels = [image.flatten()[: len(boxes), None] for image in images]
            return [Candidates(boxes + values, 8 * values - 4) for values in pixels]

    detector = RobustDetector(Grid(torch.nn.Module(), ["thing"]), device="cpu")
    image = torch.rand(3, 10 * side, 10 * side)
    target = {"boxes": objects, "labels": torch.zeros(count, dtype=torch.int64)}
    out = labels.with_name("run")
    evaluate(detector, [(image, target)], attacks="ap-descent:steps=2", out=out, progress=False)


def read(labels: Path, count: int) -> None:
    load_dataset(labels)


def summary(labels: Path, count: int) -> None:
    recompute(labels.with_name("suite"))


def write_suite(labels: Path, count: int) -> None:
    """The folder of an `auto` run in COCO's proportions: 80 classes, 100 detections an image."""
    import torch

    from robust_det import Adapter, Candidates, RobustDetector, evaluate

    class Guesses(Adapter):
        def candidates(self, images: list) -> list[Candidates]:
            outputs = (self.model(image.mean((1, 2))).view(100, 84) for image in images)
            return [Candidates(each[:, :4].abs().cumsum(1) * 20, each[:, 4:]) for each in outputs]

    torch.manual_seed(0)
    random, folder = np.random.default_rng(0), RunFolder(labels.with_name("suite"))
    detector = RobustDetector(Guesses(torch.nn.Linear(3, 8400), 80), device="cpu")
    images = torch.rand(TEMPLATES, 3, 64, 64) * torch.rand(TEMPLATES, 3, 1, 1)
    chosen = [random.permutation(100)[:BOXES_AN_IMAGE] for _ in images]
    targets = [
        {"boxes": found["boxes"][rows] + [0, 0, 2, 2], "labels": found["labels"][rows]}
        for found, rows in zip(detector.predict(images), chosen, strict=True)
    ]
    evaluate(detector, list(zip(images, targets, strict=True)), attacks="auto", out=folder.path)
    _repeat(folder, count)


def _repeat(folder: RunFolder, count: int) -> None:
    """Turn a run of a few images into one of `count`, each a copy of one of those."""
    manifest, truth = folder.manifest(), json.loads((folder.path / "truth.json").read_text())
    old = Records(folder, manifest).refresh()
    jobs = [Job(CLEAN, key=CLEAN), *(job for job in manifest.attacks if job.member)]
    templates = [
        [[old.read(places[n]) for n in range(TEMPLATES)] for _, places in old.rounds(job)]
        for job in jobs
    ]
    shutil.rmtree(folder.path / "records")
    truth["images"] = [truth["images"][n % TEMPLATES] | {"id": n} for n in range(count)]
    (folder.path / "truth.json").write_text(json.dumps(truth))
    manifest.settings.images = count
    manifest.settings.data_names_and_classes_sha256 = json_digest(truth)
    folder.save(manifest)
    new = Records(folder, manifest)
    with mock.patch("os.fsync", lambda _: None), new.appending() as append:
        for job, rounds in zip(jobs, templates, strict=True):
            for index, records in enumerate(rounds):
                basis, _ = list(new.refresh().rounds(job))[index]
                for n in range(count):
                    record = records[n % TEMPLATES]
                    steps = record.steps if count <= MOST_TRACED else []
                    append(replace(record, image=n, basis=basis, steps=steps))


def measure(job: Callable[[Path, int], None], labels: Path, count: int) -> tuple[float, float]:
    start = time.perf_counter()
    before = peak_memory_mib()
    job(labels, count)
    return time.perf_counter() - start, peak_memory_mib() - before


def main() -> None:
    sizes = {run: 100, read: 5000, summary: 500, crowd: 500}
    parser = argparse.ArgumentParser(description=__doc__)
    for job, size in sizes.items():
        parser.add_argument(
            f"--{job.__name__}",
            type=int,
            default=size,
            metavar="N",
            help="the smaller size; 0 skips it",
        )
    args = parser.parse_args()
    for job in sizes:
        for count in filter(None, (getattr(args, job.__name__) * factor for factor in (1, 10))):
            spawn = multiprocessing.get_context("spawn")
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as fresh:
                labels = fresh.submit(write_coco, Path(folder), count).result()
                if job is summary:
                    fresh.submit(write_suite, labels, count).result()
                with ProcessPoolExecutor(1, spawn) as another:
                    seconds, megabytes = another.submit(measure, job, labels, count).result()
            print(
                f"{job.__name__:<9}{count:>7} {seconds:>7.1f} s {megabytes:>6.0f} MB more",
                flush=True,
            )


if __name__ == "__main__":
    main()
