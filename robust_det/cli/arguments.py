"""Every flag of every command. A flag that is not given is left out, so the library's default holds."""

import argparse
from collections.abc import Callable
from typing import NamedTuple

from robust_det.cli import training
from robust_det.cli.sources import InOrder
from robust_det.core import defaults
from robust_det.core.corruptions import NAMES as CORRUPTIONS
from robust_det.core.registry import ATTACKS, DEFENSES, OBJECTIVES, READERS
from robust_det.core.specs import parse_number
from robust_det.version import __version__

Add = Callable[..., object]


class Flag(NamedTuple):
    name: str
    value: object  # as `add` takes it
    repeats: bool


def parser() -> argparse.ArgumentParser:
    description = "How far a detector's accuracy falls under attack."
    main = argparse.ArgumentParser("robust-det", description=description)
    main.add_argument("--version", action="version", version=f"robust-det {__version__}")
    commands = main.add_subparsers(dest="command", required=True)
    for name, summary, *sections in (
        ("evaluate", "score a model, clean and attacked", _model, _data, _attack, _scoring, _run),
        ("score", "COCO's 12 figures for a COCO results file", _data, _scoring, _score),
        ("train", "harden a model by adversarial training", _model, _data, *training.SECTIONS),
        ("patch", "train one universal patch on a data set", _model, _data, _patch),
        ("report", "rebuild a run's report, compare runs, or export their table", _report),
        ("compare", "whether one run or attack differs from another by more than noise", _compare),
        ("run", "run a plan file of models, attacks and gates, and give its verdict", _plan),
        ("models", "list the models that can be named"),
    ):
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            allow_abbrev=False,
            conflict_handler="resolve",
            argument_default=argparse.SUPPRESS,
        )
        for section in sections:
            section(_adder(command.add_argument_group(section.__name__[1:])))
    return main


def evaluate_flags() -> dict[str, dict[str, Flag]]:
    """By section, and then by the key that a plan file has for each."""

    def listed(section: Callable[[Add], None]) -> dict[str, Flag]:
        flags = {}

        def add(flag: str, value: object, *_: object, **options: object) -> None:
            flags[flag[2:].replace("-", "_")] = Flag(flag, value, "action" in options)

        section(add)
        return flags

    return {each.__name__[1:]: listed(each) for each in (_model, _data, _attack, _scoring, _run)}


def _adder(group: argparse._ArgumentGroup) -> Add:
    def add(flag: str, value: object, text: str, default: object = None, **options: object) -> None:
        """`value` is the name of the flag's value, its choices, a type of number, or bool."""
        if value is bool:
            options["action"] = "store_true"
        elif isinstance(value, tuple):
            options["choices"] = value
        elif callable(value):
            options = {"type": value, "metavar": "N"} | options
        else:
            options["metavar"] = value
        shown = text if default is None else f"{text} (default: {default})"
        group.add_argument(flag, help=shown, **options)  # type: ignore[arg-type]

    return add


def _model(add: Add) -> None:
    add("--model", "NAME", "see `robust-det models`; a path; or module:name", required=True)
    add("--weights", "FILE", "a checkpoint, or `none` for random weights")
    add("--classes", "NAMES", "a checkpoint's classes in order: a,b,c, a text file, or `coco`")
    add("--label-map", "PAIRS", "data=model,data=model, or a JSON or YAML file of such pairs")
    add("--min-size", _COUNT, "resize the shorter side to N", "the model's")
    add("--max-size", _COUNT, "but the longer side to no more than N")
    add("--prompt", "TEXT", "for an open-vocabulary model, with {} for each class's name")
    add("--onnx-input", "SPEC", "its pixels, such as 0-1,letterbox or imagenet,stretch")
    add("--onnx-output", "SPEC", "its outputs' meaning, such as yolo or xyxy,score,label")
    add("--device", "D", "auto, cpu, cuda or cuda:N")
    add("--batch-size", _COUNT, "images at once", f"{defaults.GPU_BATCH_SIZE} on a GPU, else 1")
    add("--precision", ("fp32", "bf16", "fp16", "auto"), "of attack steps; never of scoring")
    add("--no-tuning", bool, "take gradients through the stock layers")
    add("--defense", "NAME", f"{DEFENSES.choices()}, with {_OPTIONS}", action="append")
    add("--draws", _COUNT, "draws of a random defense for each gradient", defaults.DRAWS)
    add("--seed", _NATURAL, "for anchor sampling, random starts and random defenses", 0)


def _data(add: Add) -> None:
    formats = ", ".join(READERS)
    add("--data", "PATH", f"labels ({formats}), a folder, or coco-val2017", "a sample")
    add("--images", "DIR", "where the images are, if not beside the labels")
    add("--data-format", tuple(READERS), "which to read, if a folder's formats disagree")
    add("--split", "NAME", "of YOLO or Darknet data", "val and test")
    add("--skip-unreadable", bool, "leave out images that are missing or do not decode")
    add("--limit", _COUNT, "the first N images")


def _objective(add: Add) -> None:
    add("--objective", "NAME", OBJECTIVES.choices(), "training for ART's attacks, else ap")


def _attack(add: Add) -> None:
    attacks = f"{ATTACKS.choices()}, with {_OPTIONS}"
    add("--attack", "NAME", attacks, defaults.ATTACK, action="append", dest="attacks")
    add(
        "--eps",
        "EPS",
        "the budget, for pixels in [0, 1]; may repeat",
        defaults.EPS,
        action="append",
    )
    add("--steps", _COUNT, "gradients an image", defaults.STEPS)
    _objective(add)
    add("--norm", ("inf", "2"), "of the budget", defaults.NORM)
    add("--mask", ("objects",), "change only the pixels inside the objects' boxes")
    add("--threat", ("stored", "resized"), "the 8-bit image, or resized floats", defaults.THREAT)
    add("--source-model", "NAME", "craft the attacks on this model; may repeat", action=InOrder)
    add("--source-weights", "FILE", "its checkpoint", action=InOrder)
    add("--source-classes", "NAMES", "its classes", action=InOrder)
    add("--source-min-size", _COUNT, "its shorter side", "--min-size", action=InOrder)
    add("--source-max-size", _COUNT, "its longer side", "--max-size", action=InOrder)
    add("--patch", "FILE", "the PNG for --attack patch")
    add("--every-step", bool, "record AP by step for ART's attacks too, at one more pass a step")
    corruptions = (
        f"all of COCO-C, or one of {', '.join(CORRUPTIONS)}; with :severity=N for one of the five; "
        "may repeat. With it, only the attacks that are named are run"
    )
    add("--corruption", "NAME", corruptions, action="append", dest="corruptions")


def _scoring(add: Add) -> None:
    counted = "detections of a class that count in an image"
    add("--max-detections", _at_least(10), counted, defaults.MAX_DETECTIONS)


def _run(add: Add) -> None:
    add("--out", "DIR", "the run folder; an existing one is resumed", "a new one under runs/")
    add("--save-images", bool, "write the attacked images as PNGs")
    add("--loaders", _NATURAL, "threads that decode images", f"{defaults.GPU_LOADERS} on a GPU")
    _threshold(add, defaults.THRESHOLD)
    gate = "exit with 1 if an attack or a corruption leaves less, in percent"
    add("--fail-under", percent, gate, metavar="AP")


def _threshold(add: Add, default: object) -> None:
    meaning = "the score that ships, for precision, recall, false alarms and the rates"
    add("--threshold", _threshold_score, meaning, default, metavar="SCORE")


def _score(add: Add) -> None:
    add("--detections", "FILE", "in COCO's results format", required=True)
    add("--json", bool, "print the figures as JSON, as fractions")


def _patch(add: Add) -> None:
    add("--size", _at_least(2), "the patch's side in pixels", defaults.PATCH_SIZE)
    add("--scale", _number, "its side over the object's, or the image's", defaults.PATCH_SCALE)
    add("--at", _number, "a fixed centre, as fractions", "each object", nargs=2, metavar=("X", "Y"))
    add("--epochs", _COUNT, "passes over the data", defaults.PATCH_EPOCHS)
    add("--learning-rate", _number, "of Adam", defaults.PATCH_LEARNING_RATE)
    add("--smoothness", _number, "the weight of the total variation", defaults.PATCH_SMOOTHNESS)
    _objective(add)
    add("--out", "DIR", "for patch.png; an existing one is resumed", "a new one under runs/")


def _report(add: Add) -> None:
    add("runs", "RUN", "run folders", nargs="+")
    add("--format", ("html", "markdown", "csv", "latex"), "of the table", "by --out, else html")
    add("--out", "FILE", "where it goes", "report.html, comparison.html, or standard output")
    metrics = "any of COCO's 12, retained, precision, recall, false_alarms or success_rate"
    add("--metric", "NAME", f"of the table of runs by attacks: {metrics}", "AP")
    _threshold(add, "the run's")


def _compare(add: Add) -> None:
    add("runs", "RUN", "the baseline A, and then B; or one run, with two --attack", nargs="+")
    attack = "give it twice, to compare A's first with B's second, or both within one run"
    add("--attack", "NAME", attack, action="append", dest="attacks")
    gate = "exit with 1 if B loses more points in a row, lacks a row of A's, or either has failures"
    add("--max-drop", _points, gate, metavar="AP")
    _threshold(add, "each run's")
    add("--json", bool, "print the comparison as JSON, with figures as fractions")


def _plan(add: Add) -> None:
    add("plan", "PLAN", "a TOML file; its paths are relative to it")
    add("--out", "DIR", "for index.html and the runs; an existing one is resumed", "runs/PLAN")
    add("--dry-run", bool, "check the plan and print the work ahead, but run nothing")


def _at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return whole_number


def _number(text: str) -> float:
    try:
        return parse_number(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _points(text: str, metric: str = "AP") -> float:
    value = _number(text.removesuffix("%"))
    if not 0 <= value <= 100:
        raise argparse.ArgumentTypeError(f"{text} is not {metric} in percent, from 0 to 100")
    return value / 100


def percent(text: str, metric: str = "AP") -> float:
    """A gate's. A fraction that was taken for a percentage would let every model pass."""
    value = _points(text, metric)
    if 0 < value < 0.01 and not text.endswith("%"):
        mend = f"write {value * 10_000:g} or {text}%"
        raise argparse.ArgumentTypeError(
            f"{text} is ambiguous; {metric} is in percent here, so {mend}"
        )
    return value


def _threshold_score(text: str) -> float:
    if not 0 <= (value := _number(text)) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not a score from 0 to 1, such as 0.5")
    return value


_COUNT, _NATURAL = _at_least(1), _at_least(0)
_OPTIONS = "NAME:key=value options; may repeat"
