"""Every flag of every command."""

import argparse
from collections.abc import Callable
from typing import Any

from robust_det.core.specs import parse_number
from robust_det.version import __version__


def parser() -> argparse.ArgumentParser:
    main = argparse.ArgumentParser(
        "robust-det", description="How far a detector's accuracy falls under attack."
    )
    main.add_argument("--version", action="version", version=f"robust-det {__version__}")
    commands = main.add_subparsers(dest="command", required=True)
    for name, summary, sections in (
        (
            "evaluate",
            "score a model on clean and attacked images",
            (_model, _data, _classes, _attack, _run),
        ),
        ("score", "COCO's 12 figures for a COCO results file", (_data, _score)),
        ("patch", "train one universal patch on a data set", (_model, _data, _classes, _patch)),
        ("report", "rebuild a run's report, compare runs, or export their table", (_report,)),
        ("models", "list the models that can be named", ()),
    ):
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for section in sections:
            section(command.add_argument_group(section.__name__[1:]).add_argument)
    return main


def _model(add: Callable[..., Any]) -> None:
    add(
        "--model",
        required=True,
        metavar="NAME",
        help="see `robust-det models`; or a folder, or module:factory",
    )
    add(
        "--weights",
        default="DEFAULT",
        metavar="FILE",
        help="a checkpoint, or `none` for random weights",
    )
    add(
        "--min-size",
        type=_at_least(1),
        metavar="N",
        help="resize the shorter side to N (default: the model's)",
    )
    add("--max-size", type=_at_least(1), metavar="N", help="but the longer side to no more than N")
    add("--device", default="auto", metavar="D", help="auto, cpu, cuda or cuda:N")
    add("--batch-size", type=_at_least(1), metavar="N", help="default: 8 on a GPU, 1 on the CPU")
    add(
        "--precision",
        default="fp32",
        choices=("fp32", "bf16", "fp16"),
        help="of attack steps; never of scoring",
    )
    add("--no-tuning", action="store_true", help="take gradients through the stock layers")
    add(
        "--defense",
        action="append",
        metavar="NAME",
        help="jpeg, smoothing, squeezing, gaussian or module:name",
    )
    add(
        "--draws",
        type=_at_least(1),
        default=4,
        metavar="N",
        help="draws of a random defense a gradient (default: 4)",
    )
    add("--seed", type=_at_least(0), default=0, metavar="N")


def _data(add: Callable[..., Any]) -> None:
    add(
        "--data",
        metavar="PATH",
        help="COCO JSON, VOC folder, data.yaml, images or coco-val2017 (default: a sample)",
    )
    add("--images", metavar="DIR", help="where the images are, if not beside the labels")
    add("--split", metavar="NAME", help="of a data.yaml (default: val and test)")
    add("--limit", type=_at_least(1), metavar="N", help="the first N images")


def _classes(add: Callable[..., Any]) -> None:
    add(
        "--classes",
        metavar="NAMES",
        help="a checkpoint's classes in order: a,b,c or a text file, or `coco`",
    )
    add(
        "--label-map",
        metavar="PAIRS",
        help="data=model,data=model or a JSON or YAML file of such pairs",
    )


def _objective(add: Callable[..., Any]) -> None:
    names = "training, ap, vanish, fabricate, mislabel, mislocalise or module:function"
    add(
        "--objective",
        metavar="NAME",
        help=f"{names} (default: training for ART's attacks, else ap)",
    )


def _attack(add: Callable[..., Any]) -> None:
    names = "none, pgd, fgsm, apgd, square, noise, auto, spatial, color, patch or an ART class"
    add(
        "--attack",
        action="append",
        metavar="NAME",
        help=f"{names}, with NAME:key=value options (default: apgd)",
    )
    add(
        "--eps",
        action="append",
        metavar="2/255",
        help="budget for pixels in [0, 1]; may repeat (default: 2/255)",
    )
    add(
        "--steps",
        type=_at_least(1),
        default=10,
        metavar="N",
        help="gradients an image (default: 10)",
    )
    _objective(add)
    add("--norm", default="inf", choices=("inf", "2"))
    add("--mask", choices=("objects",), help="change only the pixels inside the objects' boxes")
    add(
        "--threat",
        default="stored",
        choices=("stored", "resized"),
        help="the 8-bit image, or the resized floats",
    )
    add(
        "--source-model",
        metavar="NAME",
        help="craft the attacks on this model, and score them on --model",
    )
    add("--source-weights", default="DEFAULT", metavar="FILE")
    add("--source-classes", metavar="NAMES")
    add("--patch", metavar="FILE", help="the PNG for --attack patch")
    add(
        "--every-step",
        action="store_true",
        help="record AP by step for ART's attacks too, at one more pass a step",
    )


def _run(add: Callable[..., Any]) -> None:
    add(
        "--out",
        metavar="DIR",
        help="the run folder; an existing one is resumed (default: a new one under runs/)",
    )
    add("--save-images", action="store_true", help="write the attacked images as PNGs")
    add(
        "--loaders",
        type=_at_least(0),
        metavar="N",
        help="processes that decode images (default: 4 on a GPU, else 0)",
    )
    add(
        "--fail-under",
        type=_percent,
        metavar="AP",
        help="exit with 1 if an attack leaves under AP percent",
    )


def _score(add: Callable[..., Any]) -> None:
    add("--detections", required=True, metavar="FILE")
    add("--json", action="store_true", help="print the figures as JSON, as fractions")


def _patch(add: Callable[..., Any]) -> None:
    add(
        "--size",
        type=_at_least(2),
        default=32,
        metavar="N",
        help="the patch's side in pixels (default: 32)",
    )
    add(
        "--scale",
        type=_number,
        default=0.3,
        help="its side as a share of the object's, or the image's (default: 0.3)",
    )
    add(
        "--at",
        type=_number,
        nargs=2,
        metavar=("X", "Y"),
        help="a fixed centre, as fractions (default: each object)",
    )
    add("--epochs", type=_at_least(1), default=10, metavar="N", help="default: 10")
    add("--learning-rate", type=_number, default=0.1, metavar="RATE", help="default: 0.1")
    add(
        "--smoothness",
        type=_number,
        default=0.02,
        metavar="WEIGHT",
        help="of the total variation (default: 0.02)",
    )
    _objective(add)
    add(
        "--out",
        metavar="DIR",
        help="for patch.png; an existing one is resumed (default: a new one under runs/)",
    )


def _report(add: Callable[..., Any]) -> None:
    add("runs", nargs="+", metavar="RUN")
    add(
        "--format",
        choices=("html", "markdown", "csv", "latex"),
        help="default: by the ending of --out, else html",
    )
    add(
        "--out",
        metavar="FILE",
        help="default: the run's report.html, comparison.html, or standard output",
    )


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


def _percent(text: str) -> float:
    value = _number(text.removesuffix("%"))
    if not 0 <= value <= 100:
        raise argparse.ArgumentTypeError(f"{text} is not an AP in percent, from 0 to 100")
    if 0 < value < 1 and not text.endswith("%"):
        raise argparse.ArgumentTypeError(
            f"{text} is ambiguous; AP is in percent here, so write {value * 100:g} or {text}%"
        )
    return value / 100
