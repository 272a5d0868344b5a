"""Declares options, and checks their values against their types and ranges."""

import contextlib
import dataclasses
import inspect
import logging
import os
import reprlib
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
import numpy as np
from msgspec import Meta
from msgspec import inspect as types

from robust_det.core.privacy import DIGEST
from robust_det.core.registry import did_you_mean
from robust_det.core.specs import parse_number

F = TypeVar("F", bound=Callable[..., object])
logger = logging.getLogger(__name__)

# Each range has an upper limit, so that a typo is refused before it fills the memory.
MOST = 1_000_000
Count = Annotated[int, Meta(ge=1, le=MOST)]
SmallCount = Annotated[int, Meta(ge=1, le=1024)]
Natural = Annotated[int, Meta(ge=0, le=MOST)]
Share = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0, le=MOST)]
NonNegative = Annotated[float, Meta(ge=0, le=MOST)]


@dataclass(frozen=True)
class Option:
    """All that is declared about an option, apart from its name, type and default.

    Args:
        help: what it means, for `--help`, `help()` and the manual.
        metavar: what `--help` calls its value.
        default_text: the default in words, where its value would not tell.
        flag: its name on the command line, where that differs; "" for a positional argument.
        repeats: it takes one value or several, and holds a list.
        read: converts each value that is given, before its type is checked.
        checked_later: its type is not checked here, since the code that uses it knows more.
        only_in: it exists only in Python, or only in flags and plan files.
        tags: what it is for, such as the training methods that use it.
    """

    help: str
    metavar: str = "N"
    default_text: str | None = None
    flag: str | None = None
    repeats: bool = False
    read: Callable[[Any], object] | None = None
    checked_later: bool = False
    only_in: Literal["python", "flags"] | None = None
    tags: tuple[str, ...] = ()


def option(default: object, help: str, metavar: str = "N", **more: Any) -> Any:
    """Declare a field of an `Options` class. The arguments are those of `Option`."""
    return dataclasses.field(default=default, metadata={"option": Option(help, metavar, **more)})


@dataclass(frozen=True, kw_only=True)
class Options:
    """A set of options. Flags, plan keys, keyword arguments and their docs all come from its fields."""

    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)
    """The options that the user gave, even if at their default value."""

    @classmethod
    def declared(cls, without: Literal["python", "flags"] | None = None) -> dict[str, Option]:
        """Return each option by its name, leaving out those that are only in "python" or "flags"."""
        fields = [field for field in dataclasses.fields(cls) if "option" in field.metadata]
        options = {field.name: field.metadata["option"] for field in fields}
        if without is None:
            return options
        return {name: option for name, option in options.items() if option.only_in != without}

    @classmethod
    def tagged(cls, tag: str) -> list[str]:
        return [name for name, option in cls.declared().items() if tag in option.tags]

    @classmethod
    def read(cls, given: Mapping[str, object], place: Callable[[str], str] = str) -> Self:
        """Check and convert the values that a user gave. `place` names an option in errors."""
        declared = cls.declared()
        check_keys(given, declared, place)
        values = {}
        for name, value in given.items():
            option = declared[name]
            if value is None and (option.repeats or getattr(cls, name) is None):
                continue
            if option.repeats:
                values[name] = [_read(item, object, option, place(name)) for item in as_list(value)]
            else:
                annotation = object if option.checked_later else cls.__dataclass_fields__[name].type
                values[name] = _read(value, annotation, option, place(name))
        # A switch that is turned off asks for nothing.
        names = frozenset(name for name, value in values.items() if value is not False)
        return cls(**values, given=names)

    @classmethod
    def take(cls, given: dict[str, object], place: Callable[[str], str] = str) -> Self:
        """Read this class's options, and remove them from `given`."""
        return cls.read({name: given.pop(name) for name in cls.declared() if name in given}, place)

    @classmethod
    def as_keywords(cls, function: F) -> F:
        """Show these options in the signature and the docstring of a function with `**options`."""
        signature = inspect.signature(function)
        shown = [
            parameter
            for parameter in signature.parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD
        ]
        lines = []
        for name, option in cls.declared(without="flags").items():
            if name not in signature.parameters:
                kind = inspect.Parameter.KEYWORD_ONLY
                shown.append(inspect.Parameter(name, kind, default=getattr(cls, name)))
                lines.append(f"    {name}: {option.help}.")
        function.__signature__ = signature.replace(parameters=shown)  # type: ignore[attr-defined]
        listing = "\n".join(["Keyword Args:", *lines])
        function.__doc__ = f"{inspect.getdoc(function)}\n\n{listing}"
        return function

    def is_given(self, name: str) -> bool:
        return name in self.given

    def warn_if_given(self, names: Iterable[str], reason: str) -> None:
        """Warn that these options have no effect, if they were given."""
        for name in filter(self.is_given, names):
            warn_ignored(flag_of(name), reason)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def warn_ignored(option: str, reason: str) -> None:
    """Tell the user that an option has no effect."""
    logger.warning("%s has no effect, since %s.", option, reason)


def as_list(one_or_many: object) -> list:
    if isinstance(one_or_many, Iterable) and not isinstance(one_or_many, str | type | dict):
        return list(one_or_many)
    return [one_or_many]


def check_keys(given: Iterable[str], known: Collection[str], place: Callable[[str], str]) -> None:
    for name in given:
        if name not in known:
            hint = did_you_mean(name, known)
            raise ValueError(f"{place(name)} is not an option.{hint} Use {', '.join(known)}.")


def check_value(value: object, kind: object, what: str) -> Any:
    """Return the value as the declared type, or refuse it and say what is allowed."""
    if kind is object or kind is Any:
        return value
    value = value.item() if isinstance(value, np.generic) else value
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    spellings = [value]
    if type(value) in (str, int, float):  # a fraction such as 1/4, or a name such as 2017
        with contextlib.suppress(ValueError):
            spellings.append(parse_number(value) if isinstance(value, str) else str(value))
    for spelling in spellings:
        try:
            return msgspec.convert(spelling, kind, strict=False)
        except msgspec.ValidationError as error:
            problem = str(error)
    allowed = _allowed(types.type_info(kind))
    fix = f"Use {allowed}" if allowed else problem
    raise ValueError(f"{what} cannot be {reprlib.repr(value)}. {fix}.")


def parameters(owner: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(owner).parameters


def check_options(
    owner: Callable[..., object], options: Mapping[str, object], name: str, given: int = 0
) -> dict[str, Any]:
    """Check the options, and convert them to their declared types. `owner` gets `given` arguments first."""
    declared = dict(list(parameters(owner).items())[given:])
    named = {
        key: parameter
        for key, parameter in declared.items()
        if parameter.kind != parameter.VAR_KEYWORD
    }
    checked = dict(options)
    for key, value in options.items():
        if isinstance(value, str) and DIGEST.fullmatch(value):
            raise ValueError(
                f"{name}: {key} is {value}, which stands for a hidden text; give the text itself"
            )
        if key in named:
            checked[key] = check_value(value, _type_of(owner, named[key]), f"{name}: {key}")
        elif named == declared:
            raise ValueError(
                f"{name}: it has no {key!r}.{did_you_mean(key, named)} "
                f"It takes {', '.join(named) or 'no options'}."
            )
    for key, parameter in named.items():
        is_required = parameter.default is parameter.empty
        if is_required and parameter.kind != parameter.VAR_POSITIONAL and key not in options:
            raise ValueError(f"{name} needs a value for {key}; write {name}:{key}=VALUE")
    return checked


def check_fields(instance: object, name: str, only: Collection[str] = ()) -> None:
    """Check each field of a dataclass against its annotated type and range, and store it in that type."""
    kind = type(instance)
    for key, parameter in parameters(kind).items():
        if key in vars(instance) and (not only or key in only):
            value = check_value(vars(instance)[key], _type_of(kind, parameter), f"{name}: {key}")
            object.__setattr__(instance, key, value)


def _type_of(owner: Callable[..., object], parameter: inspect.Parameter) -> object:
    """Return the annotation if it is plain data, else the type that the default suggests, else `object`."""
    if parameter.annotation is not parameter.empty:
        names = getattr(inspect.getmodule(owner), "__dict__", {})
        alone = SimpleNamespace(__annotations__={"it": parameter.annotation})
        with contextlib.suppress(NameError, TypeError, AttributeError):
            (hint,) = typing.get_type_hints(alone, names, include_extras=True).values()
            if "CustomType" not in repr(msgspec.inspect.type_info(hint)):
                return hint
    if isinstance(parameter.default, bool):
        return bool
    return int | float if isinstance(parameter.default, int | float) else object


def _read(value: object, kind: object, option: Option, place: str) -> Any:
    if option.read is not None:
        try:
            value = option.read(value)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    return check_value(value, kind, place)


def _allowed(kind: types.Type) -> str | None:
    """Describe the values of a simple type in words."""
    match kind:
        case types.UnionType():
            parts = [_allowed(part) for part in kind.types if not isinstance(part, types.NoneType)]
            return " or ".join(map(str, parts)) if all(parts) else None
        case types.LiteralType():
            return " or ".join(map(str, kind.values))
        case types.BoolType():
            return "true or false"
        case types.StrType():
            return "a string"
        case types.IntType() | types.FloatType():
            bounds = {"at least": kind.ge, "above": kind.gt, "at most": kind.le, "below": kind.lt}
            limits = [f"{words} {bound:,}" for words, bound in bounds.items() if bound is not None]
            noun = "a whole number" if isinstance(kind, types.IntType) else "a number"
            return f"{noun} that is {' and '.join(limits)}" if limits else noun
    return None
