"""The notations that users type: `8/255`, `name:key=value,...` and `package.module:name`."""

import ast
import importlib
import math
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from robust_det.core.registry import Registry

LEVELS = 255
_REFERENCE = r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*"


def parse_number(text: str | float) -> float:
    try:
        numerator, slash, denominator = str(text).partition("/")
        number = float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{text!r} is not a number; write a decimal or a fraction such as 8/255")
    return number


def parse_norm(norm: str | float) -> str:
    name = str(norm).lower().removeprefix("l").removesuffix(".0")
    if name not in ("inf", "2"):
        raise ValueError(f"unknown norm {norm!r}; use 'inf' or 2")
    return name


def parse_eps(text: str | float, norm: str) -> float:
    """A budget for pixels in [0, 1]."""
    eps = parse_number(text)
    if eps <= 0:
        raise ValueError(f"eps must be above 0, not {text}; the attack 'none' scores clean images")
    if norm == "inf" and eps >= 1:
        raise ValueError(
            f"eps {text} covers the whole pixel range of 0 to 1. Did you mean {eps:g}/255?"
        )
    return eps


def whole_levels(eps: float) -> int:
    """The 8-bit levels within an L-infinity budget. The slack lets 0.00784 stand for 2/255."""
    return math.floor(eps * LEVELS + 1e-3)


def format_eps(eps: float | None, norm: str | None = "inf") -> str:
    if eps is None:
        return ""
    levels = eps * LEVELS
    in_levels = norm == "inf" and abs(levels - round(levels, 2)) < 1e-6
    return f"{levels:.4g}/255" if in_levels else f"{eps:.4g}"


class Spec(NamedTuple):
    """`name:key=value,key=value`. Values are Python literals, fractions or bare words."""

    name: str
    options: Mapping[str, Any]

    @classmethod
    def parse(cls, text: str, registry: Registry | None = None) -> "Spec":
        """Unless `registry` has it, the name may be `package.module:name`."""
        name, _, rest = text.partition(":")
        reference = re.fullmatch(rf"({_REFERENCE})(?::(.*))?", text)
        if reference and name not in (registry or ()):
            name, rest = reference[1], reference[2] or ""
        options = {}
        for item in filter(None, re.split(r",(?=\s*\w+\s*=)", rest)):
            key, equals, value = (part.strip() for part in item.partition("="))
            if not equals or key in options:
                raise ValueError(
                    f"cannot read {item!r} in {text!r}; write {name}:key=value,key=value, "
                    "with each key once"
                )
            options[key] = _literal(value)
        return cls(name.strip(), options)

    def resolve(self, registry: Registry) -> Any:
        """The class, function or object that the name stands for."""
        if self.name in registry:
            return registry[self.name]
        if is_reference(self.name):
            return resolve_reference(self.name)
        raise registry.unknown(self.name)

    def __str__(self) -> str:
        options = ",".join(f"{key}={value}" for key, value in self.options.items())
        return f"{self.name}:{options}" if options else self.name


def _literal(text: str) -> object:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[\d.]+/[\d.]+", text):
        return parse_number(text)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return text


def is_reference(text: str) -> bool:
    return re.fullmatch(_REFERENCE, text) is not None and not Path(text).exists()


def resolve_reference(text: str) -> Any:
    """Import `package.module:name`, also from the working directory, as `python -m` would."""
    module, _, attribute = text.partition(":")
    here = str(Path.cwd())
    sys.path.append(here)
    try:
        found = importlib.import_module(module)
        for part in attribute.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"cannot load {text} ({error}). Run from the folder that holds {module}, or install it."
        ) from error
    finally:
        sys.path.reverse()
        sys.path.remove(here)
        sys.path.reverse()
    return found


def describe(thing: Any) -> str:
    """A name for people, the same in every process. It does not prove that two things are alike."""
    if isinstance(thing, str):
        return thing
    if hasattr(thing, "__qualname__"):
        return f"{thing.__module__}:{thing.__qualname__}"
    if hasattr(thing, "func"):  # functools.partial
        return f"{describe(thing.func)}({_plain_items(thing.keywords)})"
    return f"{type(thing).__name__}({_plain_items(getattr(thing, '__dict__', {}))})"


def _plain_items(items: Mapping[str, object]) -> str:
    plain = (bool, int, float, str, tuple)
    shown = {key: value for key, value in items.items() if isinstance(value, plain)}
    return ", ".join(f"{key}={value!r}" for key, value in shown.items() if key[0] != "_")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
