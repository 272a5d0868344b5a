"""The notations that users type: `8/255`, `name:key=value,...` and `package.module:name`."""

import ast
import math
import re
import sys
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from robust_det.core.privacy import public_description, public_spec
from robust_det.core.registry import Registry

LEVELS = 255
_LARGEST_L2 = 20_000  # more than lies between any two images that can be read
_REFERENCE = r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*"


def parse_number(text: str | float) -> float:
    """Read a decimal, or a fraction such as 8/255 or 0.5/255."""
    numerator, slash, denominator = str(text).partition("/")
    try:  # a Fraction refuses NaN and infinity
        return float(Fraction(float(numerator) / float(denominator if slash else 1)))
    except (ValueError, ArithmeticError):
        raise ValueError(
            f"{text!r} is not a number; write a decimal or a fraction such as 8/255"
        ) from None


def parse_norm(norm: str | float) -> str:
    name = str(norm).lower().removeprefix("l").removesuffix(".0")
    if name not in ("inf", "2"):
        raise ValueError(f"unknown norm {norm!r}; use 'inf' or 2")
    return name


def parse_eps(text: str | float, norm: str) -> float:
    """Read a budget for pixels in [0, 1]."""
    eps = parse_number(text)
    if eps <= 0:
        raise ValueError(f"eps must be above 0, not {text}; the attack 'none' scores clean images")
    if norm == "inf" and eps >= 1:
        raise ValueError(
            f"eps {text} covers the whole pixel range of 0 to 1. Did you mean {eps:g}/255?"
        )
    if eps > _LARGEST_L2:
        raise ValueError(f"eps {text} is over the limit of {_LARGEST_L2:,}; a usual one in L2 is 1")
    return eps


def parse_points(text: object) -> float:
    """Read a figure in percent, and return it as a fraction."""
    if not 0 <= (value := parse_number(str(text).removesuffix("%"))) <= 100:
        raise ValueError(f"{text} is not a figure in percent, from 0 to 100")
    return value / 100


def parse_gate_level(text: object) -> float:
    """Read a gate's level in percent. A fraction taken for a percentage would let every model pass."""
    value = parse_points(text)
    if 0 < value < 0.01 and not str(text).endswith("%"):
        fix = f"write {value * 10_000:g} or {text}%"
        raise ValueError(f"{text} is ambiguous; gates are in percent here, so {fix}")
    return value


def parse_length(text: object) -> float:
    """Read a length with its unit, such as 30cm, and return it in centimetres."""
    centimetres = {"mm": 0.1, "cm": 1, "m": 100, "in": 2.54}
    if not (parts := re.fullmatch(r"([\d.]+) *(mm|cm|m|in)", str(text).strip().lower())):
        raise ValueError(f"{text} is not a length; write it with its unit, as 30cm, 300mm or 12in")
    return parse_number(parts[1]) * centimetres[parts[2]]


def whole_levels(eps: float) -> int:
    """Count the 8-bit levels within an L-infinity budget. The slack lets 0.00784 stand for 2/255."""
    return math.floor(eps * LEVELS + 1e-3)


def format_eps(eps: float | None, norm: str | None = "inf") -> str:
    if eps is None:
        return ""
    levels = eps * LEVELS
    in_levels = norm == "inf" and abs(levels - round(levels, 2)) < 1e-6
    return f"{levels:.4g}/255" if in_levels else f"{eps:.4g}"


class Spec(NamedTuple):
    """A parsed `name:key=value,key=value`. Values are Python literals, fractions or bare words."""

    name: str
    options: Mapping[str, Any]

    @classmethod
    def parse(cls, text: str, registry: Registry | None = None) -> "Spec":
        """Parse a spec. A name that is not in `registry` may be `package.module:name`."""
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
        """Return the class, function or object that the name stands for."""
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
    module, here = text.partition(":")[0], str(Path.cwd())
    sys.path.append(here)
    try:
        return resolve_name(text)
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"cannot load {text} ({error}). Run from the folder that holds {module}, or install it."
        ) from error
    finally:
        sys.path.reverse()
        sys.path.remove(here)
        sys.path.reverse()


def describe(thing: Any) -> str:
    """Return a readable name that is the same in every process. Different objects may share a name.

    The values that a user's object holds may be secret, so only their digest is shown.
    """
    if isinstance(thing, str):
        return public_spec(thing)
    if hasattr(thing, "__qualname__"):
        return f"{thing.__module__}:{thing.__qualname__}"
    if hasattr(thing, "func"):  # functools.partial
        owner, text = thing.func, f"{describe(thing.func)}({_plain_items(thing.keywords)})"
    else:
        values = _plain_items(getattr(thing, "__dict__", {}))
        owner, text = type(thing), f"{type(thing).__name__}({values})"
    return text if is_built_in(owner) else public_description(text)


def is_built_in(thing: object) -> bool:
    """Check whether a class or function is robust_det's or ART's, whose options are no secrets."""
    return str(getattr(thing, "__module__", "")).startswith(("robust_det.", "art."))


def _plain_items(items: Mapping[str, object]) -> str:
    plain = (bool, int, float, str, tuple)
    shown = {key: value for key, value in items.items() if isinstance(value, plain)}
    return ", ".join(f"{key}={value!r}" for key, value in shown.items() if key[0] != "_")
