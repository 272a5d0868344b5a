"""The small notations that users type: `8/255`, `name:key=value,...` and `package.module:attribute`."""

import ast
import importlib
import math
import re
import sys
from pathlib import Path
from typing import Any

CONFIDENT = 0.5
"""The score from which a detection stands in for a label, or counts in a rate or a picture."""

_REFERENCE = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")


def parse_number(text: str | float) -> float:
    try:
        numerator, slash, denominator = str(text).partition("/")
        number = float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{text!r} is not a number; write a decimal or a fraction such as 8/255")
    return number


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


def format_eps(eps: float | None, norm: str | None = "inf") -> str:
    if eps is None:
        return ""
    levels = eps * 255
    return (
        f"{levels:.4g}/255"
        if norm == "inf" and abs(levels - round(levels, 2)) < 1e-6
        else f"{eps:.4g}"
    )


def parse_options(text: str) -> tuple[str, dict[str, Any]]:
    """Split `name:key=value,key=value`. Values are Python literals, fractions or bare words."""
    name, _, rest = text.partition(":")
    options = {}
    for item in filter(None, re.split(r",(?=\s*\w+\s*=)", rest)):
        key, equals, value = item.partition("=")
        if not equals:
            raise ValueError(f"cannot read {item!r} in {text!r}; write {name}:key=value,key=value")
        options[key.strip()] = _literal(value.strip())
    return name.strip(), options


def _literal(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[\d.]+/[\d.]+", text):
        return parse_number(text)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None and not Path(text).exists()


def resolve_reference(text: str) -> Any:
    """Import `package.module:attribute`, also from the working directory, as `python -m` would."""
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
    """A name for a string, function or object that stays the same from one process to the next."""
    if isinstance(thing, str):
        return thing
    if hasattr(thing, "__qualname__"):
        return f"{thing.__module__}:{thing.__qualname__}"
    if hasattr(thing, "func"):  # functools.partial
        return f"{describe(thing.func)}({_plain_items(thing.keywords)})"
    return f"{type(thing).__name__}({_plain_items(getattr(thing, '__dict__', {}))})"


def _plain_items(items: dict[str, Any]) -> str:
    plain = (bool, int, float, str, tuple)
    return ", ".join(f"{k}={v!r}" for k, v in items.items() if isinstance(v, plain) and k[0] != "_")
