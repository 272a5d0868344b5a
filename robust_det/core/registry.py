"""Finds attacks, objectives, defenses, model families and readers by name.

A file joins in by decorating something with `@ATTACKS.register("name")` or its like. Names and
summaries are read from the source, so that `--help` can list them without importing torch.
"""

import ast
import difflib
import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Listing(NamedTuple):
    module: str
    summary: str  # the first line of the docstring


class Registry(Mapping[str, Any]):
    """What the files of `package` register. `also` names what else a user may give."""

    def __init__(self, kind: str, package: str, also: str = "") -> None:
        self.kind = kind
        self.package = package
        self.also = also
        self._loaded: dict[str, object] = {}

    def register(self, name: str) -> Callable[[T], T]:
        def add(thing: T) -> T:
            self._loaded[name] = thing
            return thing

        return add

    @cached_property
    def listings(self) -> dict[str, Listing]:
        found = {}
        for path in sorted((Path(__file__).parents[1] / self.package).glob("*.py")):
            module = f"robust_det.{self.package}.{path.stem}"
            for name, summary in _registered_in(path):
                found[name] = Listing(module, summary)
        return found

    def __getitem__(self, name: str) -> Any:
        importlib.import_module(self.listings[name].module)
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self.listings

    def __iter__(self) -> Iterator[str]:
        return iter(self.listings)

    def __len__(self) -> int:
        return len(self.listings)

    def name_of(self, thing: object) -> str | None:
        return next((name for name, each in self._loaded.items() if each is thing), None)

    def choices(self) -> str:
        return ", ".join([*self, self.also] if self.also else self)

    def unknown(self, name: object) -> ValueError:
        hint = did_you_mean(str(name), self)
        return ValueError(f"unknown {self.kind} {name!r}.{hint} Use {self.choices()}.")


def did_you_mean(name: str, known: Iterable[str], likeness: float = 0.6) -> str:
    spellings = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower(), spellings, 1, likeness)
    return f" Did you mean {spellings[close[0]]}?" if close else ""


def _registered_in(path: Path) -> Iterator[tuple[str, str]]:
    source = path.read_text(encoding="utf-8")
    for node in ast.parse(source).body if ".register(" in source else ():
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            summary = (ast.get_docstring(node) or "").partition("\n")[0]
            for decorator in node.decorator_list:
                match decorator:
                    case ast.Call(ast.Attribute(attr="register"), [ast.Constant(str(name))]):
                        yield name, summary


ATTACKS = Registry("attack", "attacks", "none, the name of an ART class, or module:name")
OBJECTIVES = Registry("objective", "objectives", "training, or module:name")
DEFENSES = Registry("defense", "defenses", "or module:name")
FAMILIES = Registry("model family", "detectors")
READERS = Registry("data format", "data")
