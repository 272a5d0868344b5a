"""Reads a run for a paired comparison, and checks whether two runs can be compared."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import to_builtins
from msgspec.structs import asdict

from robust_det.analysis.grades import of_type
from robust_det.analysis.summary import summarise
from robust_det.analysis.tally import Tally
from robust_det.core import defaults
from robust_det.core.shapes import IouType
from robust_det.metrics.ap import average_precision
from robust_det.metrics.coco import id_order
from robust_det.metrics.interval import Estimate, estimate_ap, estimate_share, mean_of
from robust_det.metrics.matching import Matches
from robust_det.metrics.operating import Counts
from robust_det.runs.folder import RunFolder, json_digest
from robust_det.runs.results import Row, Summary
from robust_det.runs.schema import CLEAN, Identity, Job

# Runs may differ in their model and defense: that is what a comparison is for.
_SHARED = {
    "images": "number of images",
    "data_pixels_sha256": "images",
    "data_objects_sha256": "labelled objects",
    "truth_sha256": "ground truth (each is scored against its own detections)",
    "source": "attacker's knowledge",
    **{name: name for name in ("threat", "norm", "mask")},
    "max_detections": "cap on detections",
}


class Evidence(NamedTuple):
    ap: Estimate
    recall: Estimate
    images: np.ndarray  # in the data's order: objects, hits, false positives, image score


class Measured(NamedTuple):
    """A row of a run, with what a paired interval needs."""

    row: Row
    job: Job
    evidence: Evidence


class Run(NamedTuple):
    path: Path
    summary: Summary
    rows: list[Measured]  # the clean pass first
    image_names: list[str]
    class_ids: dict[str, int | str]  # two models may call one class of the data by two names
    identity: Identity
    by_iou_type: dict[IouType, "Run"]  # the same run, with its mask or keypoint AP as its AP
    shapes_sha256: str  # of the labels' masks and keypoints, where they are scored


def read_run(path: Path, threshold: float | None = None) -> Run:
    """Read a run from its records, without writing anything."""
    folder = RunFolder(path)
    manifest = folder.manifest()
    truth = folder.truth()
    jobs = {job.key: job for job in (Job(CLEAN, key=CLEAN), *manifest.attacks)}
    # Two exports of one data set may number the images differently.
    in_data_order = np.argsort(id_order([image.id for image in truth.images]))
    draws: dict[str, list[Evidence]] = defaultdict(list)

    def watch(key: str, tally: Tally, counts: Counts) -> None:
        if jobs[key].member:
            return
        columns = [counts.of_images(name) for name in ("objects", "hits", "false")]
        images = np.column_stack([*columns, [score or 0 for score in tally.scores]])[in_data_order]
        matches = [tally.matches[position] for position in in_data_order]
        truths = [tally.clean.truths[position] for position in in_data_order]
        groups = truth.frame_groups(range(len(truths)), truths)
        ap = estimate_ap(matches, average_precision(tally.matches), groups)
        draws[key].append(Evidence(ap, estimate_share(images[:, 1], images[:, 0], groups), images))

    shape_aps: dict[tuple[str, IouType], Estimate] = {}

    def watch_shapes(key: str, iou_type: IouType, by_draw: list[list[Matches]]) -> None:
        indices = range(len(truth.images))
        groups = truth.frame_groups(indices, list(map(truth.objects, indices)))
        aps = [
            estimate_ap([matches[n] for n in in_data_order], average_precision(matches), groups)
            for matches in by_draw
        ]
        shape_aps[key, iou_type] = mean_of(aps)

    summary = summarise(folder, False, threshold, watch, watch_shapes)
    evidence = {}
    for key, by_draw in draws.items():
        aps, recalls, images = zip(*by_draw, strict=True)
        evidence[key] = Evidence(mean_of(aps), mean_of(recalls), images[0])
    rows = [Measured(row, jobs[row.key], evidence[row.key]) for row in summary.rows]
    class_ids = {category.name: category.id for category in truth.categories}
    names = [image.name for image in truth.images]
    digest = json_digest(to_builtins(truth.shapes)) if summary.iou_types else ""
    run = Run(path, summary, rows, names, class_ids, manifest.identity, {}, digest)
    for kind in summary.iou_types:
        projected = of_type(summary, kind)
        rows = [
            Measured(row, jobs[row.key], evidence[row.key]._replace(ap=shape_aps[row.key, kind]))
            for row in projected.rows
        ]
        run.by_iou_type[kind] = run._replace(summary=projected, rows=rows, by_iou_type={})
    return run


def efforts(summary: Summary) -> dict[str, object]:
    """Return the settings that decide how hard the attacks tried."""
    names = "steps", "objective", "attack_losses", "draws"
    settings = {name: getattr(summary.settings, name) for name in names}
    if settings["steps"] is None:
        converges = any(row.converges for row in summary.attacks)
        settings["steps"] = "until converged" if converges else defaults.STEPS
    return settings


def mismatches(one: Summary, other: Summary, with_efforts: bool = False) -> list[str]:
    """List the settings that differ between two runs but must match for a fair comparison."""
    facts_a = _facts(one)
    facts_b = _facts(other)
    meanings = _SHARED | {name: name for name in efforts(one) if with_efforts}
    unlike = []
    for name, meaning in meanings.items():
        if facts_a[name] != facts_b[name]:
            values = f" ({facts_a[name] or 'none'} and {facts_b[name] or 'none'})"
            unlike.append(meaning if name.endswith("sha256") else meaning + values)
    if _had_less_access(one, other) or _had_less_access(other, one):
        unlike.append("attacker's knowledge (one model was a black box)")
    return unlike[:1] if one.images != other.images else unlike


def labels(paths: Sequence[Path]) -> list[str]:
    """Return the runs' names, or their paths where the names do not tell them apart."""
    names = [RunFolder(path).name for path in paths]
    if len(set(names)) < len(names):
        shared = os.path.commonpath([path.resolve().parent for path in paths])
        names = [
            os.path.relpath(path.resolve(), shared) if path.is_absolute() else str(path)
            for path in paths
        ]
    is_repeated = len(set(names)) < len(names)
    return [f"{name} ({n})" if is_repeated else name for n, name in enumerate(names, 1)]


def _had_less_access(one: Summary, other: Summary) -> bool:
    """Check whether `one` was a black box and `other` was not, which would flatter `one`."""
    return bool(one.attacks) and one.black_box and any(row.gradients for row in other.attacks)


def _facts(summary: Summary) -> dict[str, object]:
    facts = asdict(summary.settings) | efforts(summary)
    facts["truth_sha256"] = summary.clean_details.truth_sha256
    source = summary.settings.source
    if source is None:
        return facts | {"source": "the model"}
    side = source.min_size or source.max_size
    size = f" at {side} px" if side else ""
    return facts | {"source": f"{source.model} {(source.weights_sha256 or '')[:8]}{size}"}
