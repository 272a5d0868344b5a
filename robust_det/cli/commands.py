"""Hands the flags to the library. Cheap checks come first, and imports as late as possible.

Each command takes the flags that were given, and passes on those that it does not use up.
"""

import json
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robust_det.cli.allocator import keep_freed_memory
from robust_det.cli.sources import each_source
from robust_det.core import defaults
from robust_det.core.corruptions import corruption_attacks
from robust_det.core.files import write_text
from robust_det.core.specs import parse_eps

if TYPE_CHECKING:
    from robust_det.data import Dataset
    from robust_det.estimator import RobustDetector

Flags = dict[str, Any]
logger = logging.getLogger(__name__)
_GATE_FAILED = 1
_ENDINGS = {".html": "html", ".htm": "html", ".md": "markdown", ".csv": "csv", ".tex": "latex"}
_OF_THE_DETECTOR = ("min_size", "max_size", "device", "batch_size", "precision", "draws", "seed")


def evaluate(flags: Flags, command: str) -> int:
    for each in flags.get("corruptions", ()):
        corruption_attacks(each)
    for each in flags.get("eps", ()):
        parse_eps(each, flags.get("norm", defaults.NORM))
    sources = each_source(flags.pop("sources", ()))
    gate, data = flags.pop("fail_under", None), _dataset(flags)
    shared = _detector_options(flags)
    detector = _detector(flags, shared)
    if sources:
        flags["source"] = [_detector(own, shared) for own in sources]

    from robust_det import api
    from robust_det.detectors.fast import has_native_bf16

    if gate is not None:
        flags["gates"] = [{"metric": "AP", "at_least": gate}]
    usual = [] if "corruptions" in flags else [defaults.ATTACK]
    attacks = set(flags.get("attacks", usual)) - {"none"}
    if attacks and "precision" not in shared and has_native_bf16(detector.device):
        logger.info("This hardware has bfloat16: --precision auto would take gradients faster.")
    results = api.evaluate(detector, data, command=command, **flags)
    if os.environ.get("RANK", "0") != "0":
        return 0
    print(f"\n{results}\n\nReport: {results.path / 'report.html'}")
    return _status(results.shortfalls(None))


def score(flags: Flags, command: str) -> int:
    from robust_det.metrics.score_file import score_file

    limited, cap = "limit" in flags, flags.get("max_detections", defaults.MAX_DETECTIONS)
    dataset = _dataset(flags, with_images=False)
    figures, notes = score_file(dataset, Path(flags["detections"]), limited, cap)
    if cap != defaults.MAX_DETECTIONS:
        notes.append(f"Up to {cap} detections of a class count in an image, not COCO's 100.")
    logger.info(dataset.summary())
    if "json" in flags:
        for note in notes:  # on stderr, so that the JSON stays the 12 figures
            logger.warning(note)
        print(json.dumps(figures))
        return 0
    for name, value in figures.items():
        print(f"{name:<6}{'n/a' if value is None else format(value, '.3f'):>6}")
    print("".join(f"\n{note}\n" for note in notes), end="")
    return 0


def patch(flags: Flags, command: str) -> int:
    data = _dataset(flags)
    detector = _detector(flags, _detector_options(flags))

    from robust_det import api

    path = api.train_patch(detector, data, **flags)
    print(f"Saved {path}. Score it on other images with:")
    print(f"robust-det evaluate --attack patch --patch {path} ...")
    return 0


def report(flags: Flags, command: str) -> int:
    from robust_det.report.comparison import comparison, differences
    from robust_det.report.paper import check_metric
    from robust_det.report.results import rebuild, recompute

    paths = list(map(Path, flags["runs"]))
    out = Path(flags["out"]) if "out" in flags else None
    kind = _report_format(flags.get("format"), out, paths)
    threshold, metric = flags.get("threshold"), flags.get("metric")
    if metric is not None:
        check_metric(metric)
        if kind == "csv" or (kind == "html" and len(paths) == 1):
            logger.warning(
                "--metric chooses only the table of runs by attacks, and %s has none", kind
            )
    if kind == "html" and len(paths) == 1 and not out:
        runs, out = [rebuild(paths[0], threshold)], paths[0] / "report.html"
    else:
        runs = [recompute(path, threshold) for path in paths]
        for difference in differences(runs):
            logger.warning("Not comparable: %s", difference)
        if kind != "html" and not out:
            print(comparison(runs, kind, metric), end="")
            return 0
        out = out or Path("comparison.html")
        write_text(out, comparison(runs, kind, metric, out.parent))
    print(comparison(runs, "text", metric), f"Wrote {out}", sep="\n\n")
    return 0


def compare(flags: Flags, command: str) -> int:
    paths, attacks = list(map(Path, flags["runs"])), flags.get("attacks", [])
    if (len(paths), len(attacks)) not in ((2, 0), (1, 2), (2, 2)):
        raise ValueError("compare takes two runs, or one or two runs with --attack given twice")

    from robust_det.evaluation.evidence import read_run
    from robust_det.report.verdict import Comparison

    runs = [read_run(path, flags.get("threshold")) for path in paths]
    comparison = Comparison(runs[0], runs[-1], attacks, flags.get("max_drop"))
    print(json.dumps(dict(comparison), indent=1) if "json" in flags else comparison)
    return _status(comparison["reasons"])


def run(flags: Flags, command: str) -> int:
    from robust_det.cli.plan_file import PlanFile

    plan = PlanFile(Path(flags["plan"]).expanduser())
    out = Path(flags.get("out") or Path("runs", plan.source.path.stem)).expanduser()

    from robust_det.cli.grid import Grid

    return 0 if Grid(plan, out, command).run(dry="dry_run" in flags) else _GATE_FAILED


def models(flags: Flags, command: str) -> int:
    from tabulate import tabulate

    from robust_det.detectors.registry import list_models, needs

    rows = [(each.name, each.published_ap, needs(each)) for each in list_models()]
    print(tabulate(rows, ["model", "COCO AP", "needs"], "plain", floatfmt=".1f"))
    print(
        "\nAlso: other ids and folders of these Hugging Face architectures, Ultralytics .pt files,"
    )
    print("ONNX files (the onnx extra), module:function for one that detects in an image,")
    print("and package.module:factory for a function that returns a model or a robust_det.Adapter.")
    return 0


def _status(reasons: list[str]) -> int:
    for reason in reasons:
        logger.error("robust-det: failed: %s", reason)
    return _GATE_FAILED if reasons else 0


def _report_format(given: str | None, out: Path | None, runs: list[Path]) -> str:
    if out is None:
        return given or "html"
    for run in runs:
        inside = out.resolve().is_relative_to(run.resolve())
        if inside and out.suffix in (".json", ".jsonl", ".png"):
            raise ValueError(f"{out} could replace a part of the run; write it elsewhere")
    ending = out.suffix.lower()
    by_ending = _ENDINGS.get(ending)
    is_neutral = not ending or (ending == ".txt" and given)
    is_fitting = by_ending and given in (None, by_ending)
    if not (is_neutral or is_fitting):
        raise ValueError(
            f"cannot write {given or 'a report'} as {out.name}; end --out in .html, .md, .csv or "
            ".tex, to suit --format"
        )
    return given or by_ending or "html"


def _dataset(flags: Flags, with_images: bool = True) -> "Dataset":
    from robust_det.data import load_dataset
    from robust_det.data.labels import read_label_map

    if "label_map" in flags:
        flags["label_map"] = read_label_map(flags["label_map"])
    options = _taken(flags, "data", "images", "limit", "split", "data_format", "skip_unreadable")
    return load_dataset(**options, with_images=with_images)


def _detector_options(flags: Flags) -> Flags:
    renamed = {
        "tuned": not flags.pop("no_tuning", False),
        "preprocessing_defences": flags.pop("defense", None),
    }
    return _taken(flags, *_OF_THE_DETECTOR) | renamed


def _detector(flags: Flags, shared: Flags) -> "RobustDetector":
    keep_freed_memory()

    from robust_det.data.labels import read_classes
    from robust_det.estimator import RobustDetector

    own = shared | _taken(flags, "min_size", "max_size", "prompt", "onnx_input", "onnx_output")
    if weights := flags.pop("weights", None):
        own["weights"] = None if weights.lower() == "none" else weights
    if classes := flags.pop("classes", None):
        own["classes"] = read_classes(classes)
    return RobustDetector(flags.pop("model"), **own)


def _taken(flags: Flags, *names: str) -> Flags:
    return {name: flags.pop(name) for name in names if name in flags}
