"""Checks an option against the type and range that its owner's signature declares."""

import contextlib
import inspect
import sys
import typing
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from robust_det.core.registry import did_you_mean

Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
NonNegative = Annotated[float, Meta(ge=0, le=sys.float_info.max)]

_WORDS = {"yes": True, "on": True, "no": False, "off": False}


def parameters(owner: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(owner).parameters


def check_options(
    owner: Callable[..., object], options: Mapping[str, object], name: str, given: int = 0
) -> dict[str, Any]:
    """The options in their declared types. `owner` gets `given` arguments before them."""
    declared = dict(list(parameters(owner).items())[given:])
    named = {key: each for key, each in declared.items() if each.kind != each.VAR_KEYWORD}
    checked = dict(options)
    for key, value in options.items():
        if key in named:
            checked[key] = check_value(value, _type_of(owner, named[key]), f"{name}: {key}")
        elif named == declared:
            raise ValueError(
                f"bad option for {name}: it has no {key!r}.{did_you_mean(key, named)} "
                f"It takes {', '.join(named) or 'no options'}."
            )
    for key, each in named.items():
        if each.default is each.empty and each.kind != each.VAR_POSITIONAL and key not in options:
            raise ValueError(f"{name} needs a value for {key}; write {name}:{key}=VALUE")
    return checked


def check_value(value: object, kind: object, what: str) -> Any:
    if kind is Any:
        return value
    if kind is bool and isinstance(value, str):
        value = _WORDS.get(value.lower(), value)
    if isinstance(value, np.generic):
        value = value.item()
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        choices = typing.get_args(kind) if "enum" in str(error) else ()
        wanted = f"Use {_spelled(choices)}" if choices else error
        raise ValueError(f"bad option for {what} cannot be {value!r}. {wanted}.") from None


def check_fields(instance: object, name: str, only: Collection[str] = ()) -> None:
    """Check a dataclass's fields in place."""
    kind = type(instance)
    for key, parameter in parameters(kind).items():
        if key in vars(instance) and key in (only or [key]):
            value = check_value(vars(instance)[key], _type_of(kind, parameter), f"{name}: {key}")
            object.__setattr__(instance, key, value)


def _type_of(owner: Callable[..., object], parameter: inspect.Parameter) -> object:
    """The annotation where it is plain data, else what the default suggests, else anything."""
    if parameter.annotation is not parameter.empty:
        names = getattr(inspect.getmodule(owner), "__dict__", {})
        alone = SimpleNamespace(__annotations__={"it": parameter.annotation})
        with contextlib.suppress(NameError, TypeError, AttributeError):
            (hint,) = typing.get_type_hints(alone, names, include_extras=True).values()
            if "CustomType" not in repr(msgspec.inspect.type_info(hint)):
                return hint
    if isinstance(parameter.default, bool):
        return bool
    return int | float if isinstance(parameter.default, int | float) else Any


def _spelled(choices: tuple[object, ...]) -> str:
    flat = [each for choice in choices for each in typing.get_args(choice) or [choice]]
    return " or ".join(str(each) for each in flat if each is not type(None))
