"""A run read for a comparison: each row with what a paired interval needs, and whether two runs pair."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from robust_det.evaluation.access import could_only_ask
from robust_det.evaluation.summary import summarise
from robust_det.evaluation.tally import Tally
from robust_det.metrics.ap import average_precision
from robust_det.metrics.coco import id_order
from robust_det.metrics.operating import Counts
from robust_det.metrics.paired import Estimate, estimate_ap, estimate_share
from robust_det.runs.folder import RunFolder
from robust_det.runs.results import Figures, Summary
from robust_det.runs.schema import CLEAN, Job

Stored = Mapping[str, Any]  # a results.json
EFFORT_SETTINGS = ("steps", "objective", "attack_losses")
# Runs may differ in their model and defense: that is what a comparison is for.
_SHARED = {
    "images": "number of images",
    "data_pixels_sha256": "images",
    "data_objects_sha256": "labelled objects",
    "source": "attacker's knowledge",
    **{name: name for name in ("threat", "norm", "mask")},
    "max_detections": "cap on detections",
}
_OF_THE_ANSWERS = ("weights_sha256", "defenses", "min_size", "max_size", "model_options")


class Evidence(NamedTuple):
    ap: Estimate
    recall: Estimate
    images: np.ndarray  # for each, in the data's order: objects, hits, false alarms, image score


class Row(NamedTuple):
    title: str
    job: Job
    figures: Figures
    evidence: Evidence


class Run(NamedTuple):
    path: Path
    summary: Summary
    rows: list[Row]  # the clean pass first
    image_names: list[str]
    class_ids: dict[str, int | str]  # two models may call one class of the data by two names


def read_run(path: Path, threshold: float | None = None) -> Run:
    """From its records, without writing anything."""
    folder = RunFolder(path)
    truth, jobs = folder.truth(), {job.key: job for job in folder.manifest().attacks}
    # Two exports of one data set may number the images differently.
    in_data_order = np.argsort(id_order([image.id for image in truth.images]))
    evidence = {}

    def watch(key: str, tally: Tally, counts: Counts) -> None:
        if key != CLEAN and jobs[key].member:
            return
        columns = [counts.of_images(name) for name in ("objects", "hits", "false")]
        images = np.column_stack([*columns, [each or 0 for each in tally.scores]])[in_data_order]
        matches = [tally.matches[position] for position in in_data_order]
        ap = estimate_ap(matches, average_precision(tally.matches))
        evidence[key] = Evidence(ap, estimate_share(images[:, 1], images[:, 0]), images)

    summary = summarise(folder, export=False, threshold=threshold, watch=watch)
    rows = [Row(CLEAN, Job(CLEAN, key=CLEAN), summary.clean_details, evidence[CLEAN])]
    rows += [Row(each.title, jobs[each.key], each, evidence[each.key]) for each in summary.entries]
    class_ids = {category.name: category.id for category in truth.categories}
    return Run(path, summary, rows, [image.name for image in truth.images], class_ids)


def mismatches(one: Stored, other: Stored, also: Sequence[str] = ()) -> list[str]:
    """What two runs' results.json must share for their figures to be set side by side, and do not."""
    ours, theirs = _facts(one, also), _facts(other, also)
    found = []
    for name, meaning in (_SHARED | {name: name for name in also}).items():
        if ours[name] != theirs[name]:
            values = f" ({ours[name] or 'none'} and {theirs[name] or 'none'})"
            found.append(meaning if name.endswith("sha256") else meaning + values)
    if _had_less_access(one, other) or _had_less_access(other, one):
        found.append("attacker's knowledge (one model could only be asked)")
    return found[:1] if ours["images"] != theirs["images"] else found


def labels(paths: Sequence[Path]) -> list[str]:
    """The folders' names, or their paths where the names do not tell them apart."""
    names = [path.resolve().name for path in paths]
    if len(set(names)) < len(names):
        names = list(map(str, paths))
    is_repeated = len(set(names)) < len(names)
    return [f"{name} ({n})" if is_repeated else name for n, name in enumerate(names, 1)]


def _had_less_access(one: Stored, other: Stored) -> bool:
    """A model that hides its gradients is not more robust for that."""
    asked = one["attacks"] and could_only_ask(one.get("notes", ()), one["settings"]["source"])
    return bool(asked) and any(entry["gradients"] for entry in other["attacks"])


def _facts(results: Stored, also: Sequence[str]) -> dict[str, object]:
    settings = results["settings"]
    facts = {name: settings[name] for name in (*_SHARED, *also)}
    source = settings["source"]
    facts["source"] = f"{source['model']} {source['weights_sha256'][:8]}" if source else "the model"
    if not results["data"]["labelled"]:  # each model is scored against its own answers
        facts["data_objects_sha256"] = [settings[name] for name in _OF_THE_ANSWERS]
    return facts
