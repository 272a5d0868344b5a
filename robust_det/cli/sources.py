"""`--source-model` may repeat, and each of them has its own weights, classes and size."""

import argparse
from collections.abc import Sequence
from typing import Any


class InOrder(argparse.Action):
    """Keeps every --source-... flag, in the order in which they were typed."""

    def __call__(
        self, parser: object, flags: argparse.Namespace, value: object, flag: object = None
    ) -> None:
        vars(flags).setdefault("sources", []).append((self.dest.removeprefix("source_"), value))


def each_source(typed: Sequence[tuple[str, object]]) -> list[dict[str, Any]]:
    """A flag belongs to the model before it. Given once for each model, it goes by order."""
    names = [name for name, _ in typed]
    sources: list[dict[str, Any]] = [{} for _ in range(names.count("model"))]
    for position, (name, value) in enumerate(typed):
        flag, before = "--source-" + name.replace("_", "-"), names[:position]
        if not sources:
            raise ValueError(f"the --source-... flags, such as {flag}, need --source-model")
        by_order = names.count(name) == len(sources)
        source = sources[before.count(name) if by_order else max(before.count("model") - 1, 0)]
        if name in source:
            raise ValueError(f"one source has {flag} twice; put each after its --source-model")
        source[name] = value
    return sources
