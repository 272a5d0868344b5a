#!/usr/bin/env python3
"""Makes the manual's pages that come from the code.

As a script it writes docs/names.md. As a hook of mkdocs it adds the front page, the flags and the
functions to the site, and those are not kept as files.
"""

import argparse
import typing
from collections.abc import Iterable, Iterator, Sequence
from inspect import Parameter
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

from robust_det.attacks.art_classes import ArtClass
from robust_det.cli.arguments import parser
from robust_det.core import registry
from robust_det.core.corruptions import NAMES as CORRUPTIONS
from robust_det.core.options import parameters
from robust_det.core.specs import format_eps

ROOT = Path(__file__).parents[1]
MARK = "<!-- Written by scripts/reference.py. Change the code, and run that. -->"
SET_BY_THE_RUN = ("estimator", "eps", "norm", "quantize", "objective", "file", "options")
PUBLIC_PACKAGES = ("", ".attacks", ".data", ".report", ".ops")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the pages that exist only in the built site. mkdocs calls this by its name."""
    pages = {"index.md": front_page(), "flags.md": flags(), "functions.md": functions()}
    for name, blocks in pages.items():
        files.append(File.generated(config, name, content=as_page(blocks)))
    return files


def front_page() -> Iterator[str]:
    """Yield the README's title, its first paragraph and its table of the manual's pages."""
    blocks = (ROOT / "README.md").read_text("utf-8").split("\n\n")
    yield from blocks[:2]
    yield blocks[blocks.index("## Manual") + 1].replace("(docs/", "(")


def flags() -> Iterator[str]:
    yield "# Flags"
    for name, command in commands().items():
        yield f"## {name}"
        yield f"```text\n{command.format_help()}```"


def commands() -> dict[str, argparse.ArgumentParser]:
    action = next(action for action in parser()._actions if action.dest == "command")
    return typing.cast(dict, action.choices)


def functions() -> Iterator[str]:
    yield "# Functions"
    for package in PUBLIC_PACKAGES:
        yield f"::: robust_det{package}"  # mkdocstrings puts the docstrings here


def names() -> Iterator[str]:
    yield MARK
    yield "# Names"
    yield (
        "Write options as `NAME:key=value,key=value`. They are shown with their defaults. The "
        "docstrings explain them, as in `help(robust_det.attacks.APGD)`."
    )
    for title, flag, entries in (
        ("Attacks", "--attack", registry.ATTACKS),
        ("Objectives", "--objective", registry.OBJECTIVES),
        ("Defenses", "--defense", registry.DEFENSES),
    ):
        yield f"## {title}"
        rows = [(f"`{name}`", entries.summary(name), _options(entries[name])) for name in entries]
        yield _table((f"`{flag}`", "What it is", "Options"), rows)
        yield f"Also: {entries.also.removeprefix('or ')}."
    yield "## Corruptions"
    yield ", ".join(f"`{name}`" for name in CORRUPTIONS) + "."


def as_page(blocks: Iterable[str]) -> str:
    return "\n\n".join(blocks) + "\n"


def _options(entry: type) -> str:
    if isinstance(entry, type) and issubclass(entry, ArtClass):
        return "those of ART's class"
    options = parameters(entry).values()
    return ", ".join(_option(option) for option in options if option.name not in SET_BY_THE_RUN)


def _option(option: Parameter) -> str:
    if option.default is None:
        return f"`{option.name}`"
    text = f"`{option.name}={_as_typed(option.default)}`"
    if typing.get_origin(option.annotation) is not typing.Literal:
        return text
    others = [choice for choice in typing.get_args(option.annotation) if choice != option.default]
    if not others or option.default in CORRUPTIONS:  # which have a section of their own
        return text
    return f"{text} (or {', '.join(f'`{choice}`' for choice in others)})"


def _as_typed(value: object) -> str:
    """Write a default as it would be typed. A float with endless digits is a number of levels."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value != round(value, 6):
        return format_eps(value)
    return str(value)


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    (ROOT / "docs" / "names.md").write_text(as_page(names()), encoding="utf-8")
