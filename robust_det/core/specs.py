"""The notations that users type: `8/255`, `name:key=value,...` and `package.module:name`."""

import ast
import inspect
import math
import re
import shlex
import sys
import typing
from collections.abc import Container, Mapping
from contextlib import suppress
from enum import Enum, EnumType
from fractions import Fraction
from functools import partial
from numbers import Number
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple, cast

from robust_det.core.privacy import hide
from robust_det.core.registry import ATTACKS, DEFENSES, OBJECTIVES, Registry

LEVELS = 255
_LARGEST_L2 = 20_000  # more than lies between any two images that can be read
_REFERENCE = r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*"
# An item runs up to the next `,key=` that is not inside quotes.
_ITEM = re.compile(r"""(?s),?((?:(?<!\w)'[^']*'|(?<!\w)"[^"]*"|(?!,\s*\w+\s*=).)+)""")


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
        name, items = _split(text, registry or ())
        options = {}
        for item in items:
            key, equals, value = (part.strip() for part in item.partition("="))
            if not equals or key in options:
                raise ValueError(
                    f"cannot read the options of {name!r}; write {name}:key=value,key=value, "
                    "with each key once"
                )
            options[key] = _literal(value)
        return cls(name, options)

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


def _split(text: str, known_names: Container[str]) -> tuple[str, list[str]]:
    """Split a spec into its name and its `key=value` items."""
    name, _, options = text.partition(":")
    reference = re.fullmatch(rf"(?s)({_REFERENCE})(?::(.*))?", text)
    if reference and name not in known_names:
        name = reference[1]
        options = reference[2] or ""
    return name.strip(), _ITEM.findall(options)


def _literal(text: str) -> object:
    if re.match(r"[^'\"]*#", text):  # Python would take the rest for a comment
        return text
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
    module = text.partition(":")[0]
    here = str(Path.cwd())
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


def public_spec(text: str) -> str:
    """Return a typed spec as it may be stored and printed; see `public_value`.

    This imports the module that the spec names, so it is not for text that was read from a run folder.
    """
    name, items = _split(text, {*ATTACKS, *DEFENSES, *OBJECTIVES})
    if not items:
        return text
    owner = _owner(name)
    public_items = [_public_item(owner, item) for item in items]
    return text if public_items == items else f"{name}:{','.join(public_items)}"


def public_command(command: str) -> str:
    """Return a command line with each spec in it made public."""
    try:
        words = shlex.split(command)
    except ValueError:  # an unclosed quote
        words = command.split()
    public_words = []
    for word in words:
        flag = word[: word.find("=") + 1] if word.startswith("--") else ""
        public_words.append(flag + public_spec(word.removeprefix(flag)))
    return command if public_words == words else shlex.join(public_words)


def public_value(owner: object, option: str, value: object) -> object:
    """Return an option of a class or function as it may be stored and printed.

    Our own options are shown. Text for the user's code may be a secret, so it becomes a digest unless
    it is the default or a declared choice. Numbers and booleans are always shown.
    """
    parameter = _parameters(owner).get(option)
    is_text_of_digits = (
        isinstance(value, int) and parameter and parameter.annotation in (str, str | None)
    )
    if _has_no_text(value) and not is_text_of_digits:
        return value
    if isinstance(value, str) and (is_built_in(owner) or _is_our_objective(option, value)):
        return public_spec(value)
    if is_built_in(owner) or repr(value) in _declared_values(parameter):
        return value
    return hide(value, option)


def public_options(owner: object, options: Mapping[str, object]) -> dict[str, object]:
    return {name: public_value(owner, name, value) for name, value in options.items()}


def describe(thing: object) -> str:
    """Return a public name that is the same in every process. Different objects may share a name."""
    if isinstance(thing, str):
        return public_spec(thing)
    if hasattr(thing, "__qualname__"):
        return f"{thing.__module__}:{thing.__qualname__}"
    if isinstance(thing, partial):
        return f"{describe(thing.func)}({_plain_options(thing.func, thing.keywords)})"
    kind = type(thing)
    attributes = getattr(thing, "__dict__", {})
    if not is_built_in(kind):
        # The other attributes may be counters, and a default may have come from the environment.
        defaults = {name: parameter.default for name, parameter in _parameters(kind).items()}
        attributes = {
            name: value
            for name, value in attributes.items()
            if name in defaults and value is not defaults[name]
        }
    return f"{kind.__name__}({_plain_options(kind, attributes)})"


def is_built_in(thing: object) -> bool:
    """Check whether a class or function is robust_det's or ART's, whose options are no secrets."""
    return str(getattr(thing, "__module__", "")).startswith(("robust_det.", "art."))


def _owner(name: str) -> object:
    """Return the class or function that takes a spec's options, or None if it cannot be imported."""
    for registry in (ATTACKS, DEFENSES, OBJECTIVES):
        if name in registry:
            return registry[name]
    if not re.fullmatch(_REFERENCE, name):
        return Spec  # the name of an ART class, or a path with a colon in it
    try:
        return resolve_reference(name)
    except ValueError:
        return None


def _public_item(owner: object, item: str) -> str:
    option, equals, typed = item.partition("=")
    if not equals:
        return item if is_built_in(owner) else hide(item, "")
    value = _literal(typed.strip())
    public = public_value(owner, option.strip(), value)
    return item if public == value else f"{option}={public}"


def _has_no_text(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_has_no_text, value))
    return value is None or isinstance(value, Number | Enum)


def _is_our_objective(option: str, value: str) -> bool:
    """Check for the option `objective`, which every attack takes from us."""
    return option == "objective" and value.partition(":")[0] in (*OBJECTIVES, "training")


def _declared_values(parameter: inspect.Parameter | None) -> list[str]:
    """Return the `repr` of an option's default, and of each choice that its annotation declares."""
    if parameter is None:
        return []
    return [repr(value) for value in (parameter.default, *choices_of(parameter.annotation))]


def choices_of(annotation: object) -> list[object]:
    """Return the values of each `Literal` and `Enum` in a type annotation."""
    if typing.get_origin(annotation) is Literal:
        return list(typing.get_args(annotation))
    if isinstance(annotation, EnumType):
        return [member.value for member in cast(type[Enum], annotation)]
    return [choice for part in typing.get_args(annotation) for choice in choices_of(part)]


def _parameters(owner: Any) -> Mapping[str, inspect.Parameter]:
    # Annotations that are written as strings may name what only a type checker imports.
    for evaluates_strings in (True, False):
        with suppress(AttributeError, NameError, TypeError, ValueError):
            return inspect.signature(owner, eval_str=evaluates_strings).parameters
    return {}


def _plain_options(owner: object, options: Mapping[str, object]) -> str:
    shown = []
    for name, value in options.items():
        if isinstance(value, bool | int | float | str | tuple) and not name.startswith("_"):
            public = public_value(owner, name, value)
            shown.append(f"{name}={value!r}" if public == value else f"{name}={public}")
    return ", ".join(shown)
