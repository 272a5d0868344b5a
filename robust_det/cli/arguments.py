"""Builds the parser from the declared options. A flag that is not given is left out of its result."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, cast

from msgspec import Meta

from robust_det.core import defaults
from robust_det.core.options import Option, Options, Share, as_list, flag_of, option, warn_ignored
from robust_det.core.settings import (
    AttackSettings,
    DataOptions,
    DetectionCap,
    EvaluateOptions,
    ModelOptions,
    PatchOptions,
    TrainOptions,
    source_options,
)
from robust_det.core.specs import choices_of, parse_length, parse_points
from robust_det.version import __version__

_REQUIRED = ("model", "detections", "width")
_THRESHOLD = EvaluateOptions.declared()["threshold"].help


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(Options):
    """The detections."""

    detections: str = option("", "a file in COCO's results format", "FILE")
    classes: str | None = option(
        None,
        "the class of each category id in order, as a,b,c or a file with one on each line; needed "
        "where the labels number none",
        "NAMES",
    )
    max_detections: DetectionCap = option(
        defaults.MAX_DETECTIONS, AttackSettings.declared()["max_detections"].help
    )
    seed: int = option(0, "the seed of --sample, as it was given to evaluate")
    json: bool = option(False, "print the figures as JSON, as fractions")


@dataclass(frozen=True, kw_only=True)
class ReportOptions(Options):
    """The report."""

    runs: Sequence[str] = option((), "run folders", "RUN", flag="", repeats=True)
    format: Literal["html", "markdown", "csv", "latex"] | None = option(
        None, "the format of the table", default_text="by the ending of --out, else html"
    )
    out: str | None = option(
        None,
        "the file to write",
        "FILE",
        default_text="report.html, comparison.html, or standard output",
    )
    metric: str | None = option(
        None,
        "the figure in the table of runs by attacks: one of COCO's 12, VOC07_AP50, retained, "
        "psnr, ssim, l2, seconds_per_image, or one at the threshold such as recall",
        "NAME",
        default_text="AP",
    )
    threshold: Share | None = option(None, _THRESHOLD, "SCORE", default_text="the run's")


@dataclass(frozen=True, kw_only=True)
class CompareOptions(Options):
    """The comparison."""

    runs: Sequence[str] = option(
        (),
        "the baseline A, and then B; or one run, with two --attack",
        "RUN",
        flag="",
        repeats=True,
    )
    attacks: Sequence[str] = option(
        (),
        "give it twice, to compare A's first with B's second, or both within one run",
        "NAME",
        flag="attack",
        repeats=True,
    )
    max_drop: Share | None = option(
        None,
        "exit with 1 if B loses more points of AP in a row, lacks a row that A has, or either has failures",
        "AP",
        read=parse_points,
    )
    threshold: Share | None = option(None, _THRESHOLD, "SCORE", default_text="each run's")
    json: bool = option(False, "print the comparison as JSON, with figures as fractions")


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """The plan."""

    plan: str = option("", "a TOML file; its paths are relative to it", "PLAN", flag="")
    out: str | None = option(
        None,
        "the folder for index.html and the runs; one that exists is resumed",
        "DIR",
        default_text="runs/PLAN",
    )
    dry_run: bool = option(False, "check the plan and print the work ahead, but run nothing")


@dataclass(frozen=True, kw_only=True)
class PrintOptions(Options):
    """The printout."""

    patch: str = option("", "the patch's image file", "PATCH", flag="")
    width: Annotated[float, Meta(ge=1, le=500)] | None = option(
        None, "its width on paper, such as 30cm or 12in", "LENGTH", read=parse_length
    )
    paper: Literal["a4", "letter"] = option("a4", "the size of the sheets", read=str.lower)
    out: str | None = option(
        None, "the PDF file to write", "FILE", default_text="a new one beside the patch"
    )


# Where two of a command's classes have an option of one name, the first gets it.
COMMANDS: dict[str, tuple[str, Sequence[type[Options]]]] = {
    "evaluate": ("score a model, clean and attacked", [ModelOptions, DataOptions, EvaluateOptions]),
    "score": ("compute COCO's 12 figures for a COCO results file", [ScoreOptions, DataOptions]),
    "train": ("harden a model by adversarial training", [TrainOptions, ModelOptions, DataOptions]),
    "patch": ("train one universal patch on a data set", [ModelOptions, DataOptions, PatchOptions]),
    "print": ("write a patch as a PDF at its true size", [PrintOptions]),
    "report": ("rebuild a run's report, compare runs, or export their table", [ReportOptions]),
    "compare": ("test whether two runs or attacks differ by more than noise", [CompareOptions]),
    "run": ("run a plan file of models, attacks and gates, and give its verdict", [RunOptions]),
    "models": ("list the models that can be named", []),
}
_WITH_SOURCES = {
    "evaluate": "craft the attacks on this model, and not on the scored one; may repeat",
    "patch": "train through this model too, for a patch that transfers better; may repeat",
}


def parser() -> argparse.ArgumentParser:
    description = "Measure how far an object detector's accuracy falls under attack."
    main = argparse.ArgumentParser("robust-det", description=description)
    main.add_argument("--version", action="version", version=f"robust-det {__version__}")
    commands = main.add_subparsers(dest="command", required=True)
    for name, (summary, kinds) in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=summary,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        taken: set[str] = set()
        for kind in kinds:
            group = command.add_argument_group(str(kind.__doc__).partition(".")[0].lower())
            for key, declared in kind.declared(without="python").items():
                if key not in taken:
                    _add_flag(group.add_argument, kind, key, declared)
                    taken.add(key)
        if name in _WITH_SOURCES:
            _add_source_flags(command.add_argument_group("source models").add_argument, name)
    return main


def read_options(command: str, flags: Mapping[str, object]) -> list[object]:
    """Check the flags of a command, and return them in its classes of options."""
    _, kinds = COMMANDS[command]
    declared = {name: option for kind in kinds for name, option in kind.declared().items()}
    unread = dict(flags)
    options = [
        kind.take(unread, lambda name: flag_of(declared[name].flag or name)) for kind in kinds
    ]
    if command not in _WITH_SOURCES:
        return [*options]
    model = cast(ModelOptions, options[0])
    sources = _each_source(as_list(unread.get("sources", ())))
    return [*options, [source_options(model, typed, flag_of) for typed in sources]]


def _add_flag(add: Callable[..., object], kind: type[Options], name: str, declared: Option) -> None:
    default = getattr(kind, name)
    annotation = kind.__dataclass_fields__[name].type
    text = declared.help + ("; may repeat" if declared.repeats and declared.flag != "" else "")
    if declared.default_text or (default not in (None, (), "") and annotation is not bool):
        text += f" (default: {declared.default_text or default})"
    if declared.flag == "":
        add(name, metavar=declared.metavar, help=text, nargs="+" if declared.repeats else None)
        return
    flag = flag_of(declared.flag or name)
    names = tuple(declared.metavar.split())
    if annotation is bool:
        add(flag, dest=name, help=text, action="store_true")
    elif len(names) > 1:
        add(flag, dest=name, help=text, metavar=names, nargs=len(names))
    else:
        metavar = "|".join(map(str, choices_of(annotation))) or declared.metavar
        action = "append" if declared.repeats else _Once
        add(flag, dest=name, help=text, metavar=metavar, action=action, required=name in _REQUIRED)


def _add_source_flags(add: Callable[..., object], command: str) -> None:
    for name in ModelOptions.tagged("source"):
        text = _WITH_SOURCES[command] if name == "model" else f"its {flag_of(name)}"
        metavar = ModelOptions.declared()[name].metavar
        add(flag_of(f"source_{name}"), help=text, metavar=metavar, action=_InOrder)


class _Once(argparse.Action):
    """Keeps a flag's last value, and says that an earlier one is dropped."""

    def __call__(
        self, parser: object, flags: argparse.Namespace, value: object, flag: object = None
    ) -> None:
        if getattr(flags, self.dest, value) != value:
            warn_ignored(f"The first {flag}", "it takes one value and was given again")
        setattr(flags, self.dest, value)


class _InOrder(argparse.Action):
    """Keeps every --source-... flag, in the order in which they were typed."""

    def __call__(
        self, parser: object, flags: argparse.Namespace, value: object, flag: object = None
    ) -> None:
        vars(flags).setdefault("sources", []).append((self.dest.removeprefix("source_"), value))


def _each_source(typed: Sequence[tuple[str, object]]) -> list[dict[str, object]]:
    """Group the --source-... flags by model.

    A flag belongs to the model before it, unless it is given once per model; then order decides.
    """
    names = [name for name, _ in typed]
    sources: list[dict[str, object]] = [{} for _ in range(names.count("model") or bool(typed))]
    for position, (name, value) in enumerate(typed):
        earlier = names[:position]
        if names.count(name) == len(sources):
            source = sources[earlier.count(name)]
        else:
            source = sources[max(earlier.count("model") - 1, 0)]
        if name in source:
            flag = flag_of(f"source_{name}")
            raise ValueError(f"one source has {flag} twice; put each after its --source-model")
        source[name] = value
    return sources
