"""Hands the parsed arguments to the library. Cheap checks come first, and imports as late as possible."""

import json
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from robust_det.cli.allocator import keep_freed_memory
from robust_det.core.specs import parse_eps

_GATE_FAILED = 1


def evaluate(args: Namespace) -> int:
    eps = [parse_eps(each, args.norm) for each in args.eps or ["2/255"]]
    if not args.source_model and (args.source_weights != "DEFAULT" or args.source_classes):
        raise ValueError("--source-weights and --source-classes need --source-model")
    data = _dataset(args)
    detector = _detector(args, args.model, args.weights, args.classes)
    source = args.source_model and _detector(
        args, args.source_model, args.source_weights, args.source_classes
    )

    from robust_det import api

    names = (
        "steps",
        "objective",
        "norm",
        "threat",
        "mask",
        "patch",
        "every_step",
        "save_images",
        "out",
        "loaders",
    )
    results = api.evaluate(
        detector,
        data,
        attacks=args.attack or "apgd",
        eps=eps,
        source=source,
        label_map=_label_map(args),
        command=args.command_line,
        **{name: getattr(args, name) for name in names},
    )
    if os.environ.get("RANK", "0") != "0":
        return 0
    print(f"\n{results}\n\nReport: {results.path / 'report.html'}")
    reasons = results.shortfalls(args.fail_under)
    for reason in reasons:
        print(f"robust-det: failed: {reason}", file=sys.stderr)
    return _GATE_FAILED if reasons else 0


def score(args: Namespace) -> int:
    from robust_det.evaluation.coco_metrics import score_file

    dataset = _dataset(args, with_images=False)
    figures = score_file(dataset, Path(args.detections), limited=args.limit is not None)
    print(dataset.summary(), file=sys.stderr)
    lines = (
        f"{name:<6}{'n/a' if value is None else format(value, '.3f'):>6}"
        for name, value in figures.items()
    )
    print(json.dumps(figures) if args.json else "\n".join(lines))
    return 0


def patch(args: Namespace) -> int:
    data = _dataset(args)
    detector = _detector(args, args.model, args.weights, args.classes)

    from robust_det import api

    names = ("out", "size", "scale", "epochs", "learning_rate", "smoothness", "objective")
    options = {name: getattr(args, name) for name in names}
    path = api.train_patch(
        detector, data, at=args.at and tuple(args.at), label_map=_label_map(args), **options
    )
    print(
        f"Saved {path}. Score it on other images with: robust-det evaluate --attack patch --patch {path} ..."
    )
    return 0


def report(args: Namespace) -> int:
    from robust_det.core.files import write_text
    from robust_det.report.results import comparison, differences, rebuild

    endings = {".md": "markdown", ".csv": "csv", ".tex": "latex"}
    kind = args.format or endings.get(Path(args.out or "").suffix, "html")
    runs = [rebuild(Path(run)) for run in args.runs]
    for difference in differences(runs):
        print(f"Not comparable: {difference}", file=sys.stderr)
    if kind != "html" and not args.out:
        print(comparison(runs, kind), end="")
        return 0
    path = Path(args.out or (runs[0].path / "report.html" if len(runs) == 1 else "comparison.html"))
    if args.out or len(runs) > 1:
        write_text(path, comparison(runs, kind))
    print(comparison(runs, "text"), f"Wrote {path}", sep="\n")
    return 0


def models(args: Namespace) -> int:
    from robust_det.detectors import list_models

    needs = {
        "torchvision": "",
        "transformers": "the hf extra",
        "ultralytics": "the yolo extra (AGPL-3.0)",
    }
    print(f"{'model':<42}{'COCO AP':>8}  needs")
    for model in list_models():
        print(f"{model.name:<42}{model.published_ap or '':>8}  {needs[model.library]}".rstrip())
    print(
        "\nAlso: other ids and folders of these Hugging Face architectures, Ultralytics .pt files,"
    )
    print("and package.module:factory for a function that returns a model or a robust_det.Adapter.")
    return 0


def _dataset(args: Namespace, with_images: bool = True) -> Any:
    from robust_det.data import load_dataset

    return load_dataset(
        args.data, args.images, args.limit, split=args.split, with_images=with_images
    )


def _label_map(args: Namespace) -> Any:
    from robust_det.data.labels import read_label_map

    return args.label_map and read_label_map(args.label_map)


def _detector(args: Namespace, model: str, weights: str, classes: str | None) -> Any:
    keep_freed_memory()
    os.environ.setdefault(
        "TRANSFORMERS_VERBOSITY", "error"
    )  # missing weights are refused, so its report is noise

    from robust_det.data.labels import read_classes
    from robust_det.estimator import RobustDetector
    from robust_det.runs.distributed import own_device

    return RobustDetector(
        model,
        weights=None if weights.lower() == "none" else weights,
        classes=read_classes(classes) if classes else None,
        device=own_device(args.device),
        tuned=not args.no_tuning,
        preprocessing_defences=args.defense,
        **{
            name: getattr(args, name)
            for name in ("min_size", "max_size", "batch_size", "precision", "draws", "seed")
        },
    )
