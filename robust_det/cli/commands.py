"""One function for each command. Each imports what it needs only once its flags have been checked."""

import json
import logging
import os
import shlex
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from tabulate import tabulate

from robust_det.cli.arguments import (
    CompareOptions,
    PrintOptions,
    ReportOptions,
    RunOptions,
    ScoreOptions,
)
from robust_det.cli.startup import quick_imports
from robust_det.core.files import write_text
from robust_det.core.messages import counted, printable
from robust_det.core.settings import (
    DataOptions,
    EvaluateOptions,
    ModelOptions,
    PatchOptions,
    TrainOptions,
)
from robust_det.core.specs import public_command

logger = logging.getLogger(__name__)

_GATE_FAILED = 1
_ENDINGS = {".html": "html", ".htm": "html", ".md": "markdown", ".csv": "csv", ".tex": "latex"}
_OTHER_MODELS = """
Also: other ids and folders of these Hugging Face architectures, Ultralytics .pt files,
ONNX files (the onnx extra), module:function for one that detects in an image,
and package.module:factory for a function that returns a model or a robust_det.Adapter."""


def evaluate(
    command: str,
    model: ModelOptions,
    data: DataOptions,
    options: EvaluateOptions,
    sources: list[ModelOptions],
) -> int:
    with quick_imports():
        from robust_det import api
    from robust_det.report import terminal

    results = api.run_evaluation(
        api.load_evaluation(model, sources, data, replace(options, command=command))
    )
    if not _is_main_worker():
        return 0
    text = terminal.run_text(results.summary, options.verbose)
    terminal.show(f"{text}\nReport: {results.path / 'report.html'}")
    return _status(results.shortfalls(None))


def score(command: str, options: ScoreOptions, data: DataOptions) -> int:
    from robust_det.analysis.score_file import score_file
    from robust_det.data.discover import read_dataset

    dataset = read_dataset(replace(data, with_images=False, seed=options.seed))
    is_limited = bool(data.limit or data.sample or data.unlabelled_images == "skip")
    path = Path(options.detections)
    figures, notes = score_file(dataset, path, is_limited, options.max_detections, options.classes)
    logger.info(dataset.summary())
    if options.json:
        for note in notes:  # on stderr, so that the JSON stays the 12 figures
            logger.warning(note)
        _print(json.dumps(figures))
        return 0
    for name, value in figures.items():
        _print(f"{name:<6}{'n/a' if value is None else format(value, '.3f'):>6}")
    for note in notes:
        _print(f"\n{note}")
    return 0


def train(command: str, options: TrainOptions, model: ModelOptions, data: DataOptions) -> int:
    if data.data is None:
        raise ValueError("train needs labelled images; give them as --data")
    with quick_imports():
        from robust_det import api

    dataset, options = api.read_training_data(replace(data, seed=model.seed), options)
    (detector,) = api.load_detectors([model])
    weights = api.run_training(detector, dataset, options)
    if _is_main_worker():
        _print(f"Saved {weights}. Curves: {weights.with_name('training.html')}")
        defenses = [f"--defense={spec}" for spec in model.defense]
        _suggest("--model", model.model, "--weights", weights, *defenses)
    return 0


def patch(
    command: str,
    model: ModelOptions,
    data: DataOptions,
    options: PatchOptions,
    sources: list[ModelOptions],
) -> int:
    with quick_imports():
        from robust_det import api
    from robust_det.data.discover import read_dataset

    dataset = read_dataset(replace(data, default_split="train", seed=model.seed))
    detectors = api.load_detectors([model, *sources])
    path = api.run_patch_training(detectors, dataset, options)
    _print(f"Saved {path}.")
    _suggest("--attack", "patch", "--patch", path)
    return 0


def print_patch(command: str, options: PrintOptions) -> int:
    patch = Path(options.patch).expanduser()
    out = Path(options.out).expanduser() if options.out else _unused(patch.with_suffix(".pdf"))
    if out.suffix.lower() != ".pdf":
        raise ValueError(f"the printout is a PDF; end --out in .pdf, not {out.name}")
    from robust_det.report.plots.printing import write_pdf

    layout = write_pdf(patch, options.width or 0, options.paper, out)
    size = f"{layout.width:g} x {layout.height:.1f} cm on {counted(layout.sheets, 'sheets')}"
    _print(f"Wrote {out}: {size}. Print it at 100%, and cut along the marks.")
    return 0


def report(command: str, options: ReportOptions) -> int:
    from robust_det.report.comparison import comparison, differences
    from robust_det.report.results import rebuild, recompute
    from robust_det.report.tables import check_metric

    paths = [Path(run) for run in options.runs]
    metric = options.metric and check_metric(options.metric)
    out = Path(options.out) if options.out else None
    kind = _report_format(options.format, out, paths)
    is_run_page = kind == "html" and len(paths) == 1
    if kind == "csv" or is_run_page:
        options.warn_if_given(["metric"], f"this {kind} file has no table of runs by attacks")
    if is_run_page and not out:
        runs = [rebuild(paths[0], options.threshold)]
        out = paths[0] / "report.html"
    else:
        runs = [recompute(path, options.threshold) for path in paths]
        for difference in differences(runs):
            logger.warning(difference)
        if kind != "html" and not out:
            print(comparison(runs, kind, metric), end="")
            return 0
        out = out or _unused(Path("comparison.html"))
        write_text(out, comparison(runs, kind, metric, out.parent))
    _print(f"{comparison(runs, 'text', metric)}\n\nWrote {out}")
    return 0


def compare(command: str, options: CompareOptions) -> int:
    if (len(options.runs), len(options.attacks)) not in ((2, 0), (1, 2), (2, 2)):
        raise ValueError("compare takes two runs, or one or two runs with --attack given twice")
    from robust_det.analysis.evidence import read_run
    from robust_det.report.verdict import Comparison

    runs = [read_run(Path(path), options.threshold) for path in options.runs]
    comparison = Comparison(runs[0], runs[-1], options.attacks, options.max_drop)
    _print(json.dumps(dict(comparison), indent=1) if options.json else str(comparison))
    return _status(comparison["reasons"])


def run(command: str, options: RunOptions) -> int:
    with quick_imports():
        from robust_det.plans import run_plan
    from robust_det.report import terminal

    outcome = run_plan(options.plan, out=options.out, dry_run=options.dry_run, command=command)
    if _is_main_worker() and not options.dry_run:
        terminal.show(f"\n{outcome}")
    return 0 if outcome.passed or options.dry_run else _GATE_FAILED


def models(command: str) -> int:
    with quick_imports():
        from robust_det.detectors.loading import list_models, needs

    rows = [(each.name, each.published_ap, needs(each)) for each in list_models()]
    _print(tabulate(rows, ["model", "COCO AP", "needs"], "plain", floatfmt=".1f"))
    _print(_OTHER_MODELS)
    return 0


def _suggest(*flags: object) -> None:
    _print("Score it on other images with:")
    _print(public_command(shlex.join(["robust-det", "evaluate", *map(str, flags), "..."])))


def _print(text: str) -> None:
    print(printable(text))


def _is_main_worker() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _status(reasons: list[str]) -> int:
    for reason in reasons:
        logger.error("robust-det: failed: %s", reason)
    return _GATE_FAILED if reasons else 0


def _unused(path: Path) -> Path:
    """Number a file's name until it is free, since the user did not ask to replace anything."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(name for name in chain([path], numbered) if not os.path.lexists(name))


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
