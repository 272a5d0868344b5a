"""Reads a run for a paired comparison, and checks whether two runs can be compared."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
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
from robust_det.metrics.interval import Estimate, Groups, estimate_ap, estimate_share, mean_of
from robust_det.metrics.matching import Matches
from robust_det.metrics.operating import Counts
from robust_det.runs.folder import RunFolder, json_digest
from robust_det.runs.identity import attack_part
from robust_det.runs.results import Row, Summary
from robust_det.runs.schema import CLEAN, Job
from robust_det.runs.truth import Truth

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


class ImageResult(NamedTuple):
    """What a model finds in one image, at the run's threshold."""

    name: str
    objects: int
    found: int
    false_alarms: int
    score: float


class Evidence(NamedTuple):
    """What a paired interval needs of one row."""

    ap: Estimate
    recall: Estimate
    images: list[ImageResult]  # in the data's order


class Measured(NamedTuple):
    """A row of a run, with all that is needed to compare it with another run's."""

    row: Row
    job: Job
    evidence: Evidence
    attack_hashes: dict[str, str]  # of the attack's code and values
    efforts: dict[str, object]  # those of the run's that have an effect on this attack
    class_ids: dict[str, int | str]  # two models may call one class of the data by two names


class Run(NamedTuple):
    path: Path
    summary: Summary
    rows: list[Measured]  # the clean pass first
    by_iou_type: dict[IouType, "Run"]  # the same run, with its mask or keypoint AP as its AP
    shapes_sha256: str  # of the labels' masks and keypoints, where they are scored


def read_run(path: Path, threshold: float | None = None) -> Run:
    """Read a run from its records, without writing anything."""
    folder = RunFolder(path)
    manifest = folder.manifest()
    truth = folder.truth()
    jobs = {job.key: job for job in (Job(CLEAN, key=CLEAN), *manifest.attacks)}
    collector = _Collector(truth, skipped_keys={key for key, job in jobs.items() if job.member})
    summary = summarise(folder, False, threshold, collector.add_boxes, collector.add_shapes)
    class_ids = {category.name: category.id for category in truth.categories}
    shapes_sha256 = json_digest(to_builtins(truth.shapes)) if summary.iou_types else ""

    def measured(row: Row, iou_type: IouType) -> Measured:
        job = jobs[row.key]
        attack_hashes = manifest.identity.get(attack_part(row.key), {})
        used_efforts = {name: value for name, value in efforts(summary).items() if name in job.uses}
        evidence = collector.evidence(row.key, iou_type)
        return Measured(row, job, evidence, attack_hashes, used_efforts, class_ids)

    def run_of(iou_type: IouType) -> Run:
        projected = of_type(summary, iou_type)
        rows = [measured(row, iou_type) for row in projected.rows]
        return Run(path, projected, rows, {}, shapes_sha256)

    return run_of("bbox")._replace(by_iou_type={kind: run_of(kind) for kind in summary.iou_types})


class _Collector:
    """Resamples each row while a run is summarised, since the summary keeps no image's matches."""

    def __init__(self, truth: Truth, skipped_keys: Collection[str]) -> None:
        self._truth = truth
        self._skipped_keys = skipped_keys
        # Two exports of one data set may number the images differently.
        self._in_data_order = np.argsort(id_order([image.id for image in truth.images]))
        # Each list has an estimate for every draw.
        self._aps: dict[tuple[str, IouType], list[Estimate]] = defaultdict(list)
        self._recalls: dict[str, list[Estimate]] = defaultdict(list)
        self._images: dict[str, list[ImageResult]] = {}  # of the first draw

    def add_boxes(self, key: str, tally: Tally, counts: Counts) -> None:
        """Add one draw of a row's boxes."""
        if key in self._skipped_keys:
            return
        order = self._in_data_order
        truths = [tally.clean.truths[position] for position in order]
        groups = self._truth.frame_groups(range(len(truths)), truths)
        objects, hits, false = (
            counts.of_images(name)[order] for name in ("objects", "hits", "false")
        )
        self._aps[key, "bbox"].append(self._estimate_ap(tally.matches, groups))
        self._recalls[key].append(estimate_share(hits, objects, groups))
        names = [image.name for image in self._truth.images]
        scores = [tally.scores[position] or 0.0 for position in order]
        images = map(ImageResult, names, objects.tolist(), hits.tolist(), false.tolist(), scores)
        self._images.setdefault(key, list(images))

    def add_shapes(self, key: str, iou_type: IouType, draws: list[list[Matches]]) -> None:
        """Add every draw of a row's masks or keypoints."""
        indices = range(len(self._truth.images))
        groups = self._truth.frame_groups(indices, list(map(self._truth.objects, indices)))
        self._aps[key, iou_type] = [self._estimate_ap(matches, groups) for matches in draws]

    def evidence(self, key: str, iou_type: IouType) -> Evidence:
        ap = mean_of(self._aps[key, iou_type])
        return Evidence(ap, mean_of(self._recalls[key]), self._images[key])

    def _estimate_ap(self, matches: list[Matches], groups: Groups) -> Estimate:
        in_data_order = [matches[position] for position in self._in_data_order]
        return estimate_ap(in_data_order, average_precision(matches), groups)


def efforts(summary: Summary) -> dict[str, object]:
    """Return the settings that decide how hard the attacks tried."""
    names = "steps", "objective", "attack_losses", "draws"
    settings = {name: getattr(summary.settings, name) for name in names}
    if settings["steps"] is None:
        converges = any(row.converges for row in summary.attacks)
        settings["steps"] = "until converged" if converges else defaults.STEPS
    return settings


def mismatches(a: Summary, b: Summary, with_efforts: bool = False) -> list[str]:
    """List the settings that differ between two runs but must match for a fair comparison."""
    facts_a = _facts(a)
    facts_b = _facts(b)
    meanings = _SHARED | {name: name for name in efforts(a) if with_efforts}
    unlike = []
    for name, meaning in meanings.items():
        if facts_a[name] != facts_b[name]:
            values = f" ({facts_a[name] or 'none'} and {facts_b[name] or 'none'})"
            unlike.append(meaning if name.endswith("sha256") else meaning + values)
    if _had_less_access(a, b) or _had_less_access(b, a):
        unlike.append("attacker's knowledge (one model was a black box)")
    return unlike[:1] if a.images != b.images else unlike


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
    return [f"{name} ({number})" if is_repeated else name for number, name in enumerate(names, 1)]


def _had_less_access(a: Summary, b: Summary) -> bool:
    """Check whether `a` was a black box and `b` was not, which would flatter `a`."""
    return bool(a.attacks) and a.black_box and any(row.gradients for row in b.attacks)


def _facts(summary: Summary) -> dict[str, object]:
    facts = asdict(summary.settings) | efforts(summary)
    facts["truth_sha256"] = summary.clean_details.truth_sha256
    source = summary.settings.source
    if source is None:
        names = {row.source for row in summary.attacks if row.source and summary.black_box}
        return facts | {"source": " and ".join(sorted(names)) or "the model"}
    side = source.min_size or source.max_size
    size = f" at {side} px" if side else ""
    return facts | {"source": f"{source.model} {(source.weights_sha256 or '')[:8]}{size}"}
