#!/usr/bin/env python3
"""Writes the manual's pages of flags and of names, from the parser and the registries."""

import argparse
import typing
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from robust_det.attacks.art_classes import ArtClass
from robust_det.cli.arguments import parser
from robust_det.core import registry
from robust_det.core.options import parameters

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- Written by scripts/reference.py. Change the code, and run that. -->"
OF_THE_RUN = ("estimator", "eps", "norm", "quantize", "objective", "file", "options")


def flags() -> Iterator[str]:
    yield "# Flags"
    yield "`robust-det COMMAND --help` prints the same. [Command line](cli.md) explains them."
    subcommands = next(each for each in parser()._actions if each.dest == "command")
    for name, command in typing.cast(dict, subcommands.choices).items():
        yield f"## {name}"
        yield _sentence(command.description)
        actions = [each for each in command._actions if each.dest != "help"]
        if actions:
            yield _table(("Flag", "Meaning"), [(_usage(each), each.help) for each in actions])


def names() -> Iterator[str]:
    yield "# Names"
    yield "Write options as `NAME:key=value,key=value`. They are shown with their defaults."
    for title, flag, known in (
        ("Attacks", "--attack", registry.ATTACKS),
        ("Objectives", "--objective", registry.OBJECTIVES),
        ("Defenses", "--defense", registry.DEFENSES),
    ):
        yield f"## {title}"
        rows = [(f"`{name}`", known.summary(name), _options(known[name])) for name in known]
        yield _table((f"`{flag}`", "What it is", "Options"), rows)
        yield f"Also: {known.also.removeprefix('or ')}."
    yield "## Labels"
    formats = [(name, registry.READERS.summary(name)) for name in registry.READERS]
    yield _table(("Format", "What it is"), formats)


def pages() -> dict[Path, str]:
    parts = {"flags.md": flags(), "names.md": names()}
    return {DOCS / name: "\n\n".join([MARK, *blocks]) + "\n" for name, blocks in parts.items()}


def _usage(action: argparse.Action) -> str:
    value = action.metavar or " or ".join(map(str, action.choices or ()))
    words = [*action.option_strings, *(value if isinstance(value, tuple) else [value])]
    return f"`{' '.join(words).strip()}`"


def _options(thing: type) -> str:
    if isinstance(thing, type) and issubclass(thing, ArtClass):
        return "those of ART's class"
    own = [each for name, each in parameters(thing).items() if name not in OF_THE_RUN]
    return ", ".join(_option(each.name, each.default, each.annotation) for each in own)


def _option(name: str, default: object, kind: object) -> str:
    if default is None:
        return f"`{name}`"
    choices = typing.get_args(kind) if typing.get_origin(kind) is typing.Literal else ()
    others = ", ".join(f"`{each}`" for each in choices if each != default)
    shown = str(default).lower() if isinstance(default, bool) else default
    return f"`{name}={shown}`" + (f" (or {others})" if others else "")


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |" for line in lines
    )


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
