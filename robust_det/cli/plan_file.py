"""Reads a plan into one `evaluate` command for each model, defense and data set.

Its keys are that command's flags, so they have one definition and one set of checks.
"""

import argparse
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import NamedTuple, get_args

import msgspec

from robust_det.cli.arguments import Flag, evaluate_flags, percent
from robust_det.cli.plan_source import Place, PlanSource
from robust_det.core import defaults
from robust_det.core.corruptions import corruption_attacks
from robust_det.core.registry import did_you_mean
from robust_det.core.specs import parse_eps
from robust_det.runs.folder import file_name
from robust_det.runs.gates import Gate, Metric

VERSION = 1
_PLURALS = {"attack": "attacks", "corruption": "corruptions"}
_NOT_SHARED = ("model", "weights", "defense", "data", "out", "fail_under")
_GATE_KEYS = ("metric", "at_least", "under", "eps", "class", "models")


class Word(NamedTuple):
    """One flag of a command, and where the plan says so."""

    flag: str
    value: str | None
    place: Place

    def __str__(self) -> str:
        return self.flag if self.value is None else f"{self.flag}={self.value}"


Words = dict[str, list[Word]]  # by key, so that a model's own replace the plan's


@dataclass(frozen=True)
class PlannedRun:
    name: str
    model: str
    data: str
    place: Place  # of its model
    words: list[Word]
    gates: dict[Place, Gate]

    def without(self, place: Place) -> "PlannedRun":
        words = [word for word in self.words if word.place != place]
        gates = {where: gate for where, gate in self.gates.items() if where != place}
        return replace(self, words=words, gates=gates)


class PlanFile:
    """All that can be checked without the models and the data is checked here."""

    def __init__(self, path: Path) -> None:
        self.source = PlanSource(path)
        self._plan = plan = self.source.document
        sections = evaluate_flags()
        self._flags = {
            _PLURALS.get(key, key): flag for own in sections.values() for key, flag in own.items()
        }
        self._check_version()
        shared_keys = [key for key in self._flags if key not in _NOT_SHARED]
        lists = "version", "title", "models", "defenses", "data", "gates"
        self._check_keys((), plan, [*lists, *shared_keys])
        self.title = self._text(("title",), plan.get("title", f"Robustness: {path.stem}"))
        self._norm = str(plan.get("norm", defaults.NORM))
        shared = self._words((), {key: plan[key] for key in plan if key in shared_keys})
        models = self._named("models", "model", [*sections["model"], "threshold"])
        data = self._named("data", "path", [key for key in sections["data"] if key != "data"])
        runs = [
            _joined(model, defense, each, shared, several_data=len(data) > 1)
            for each, model, defense in product(data, models, self._defenses())
        ]
        self._check_names(runs)
        gates = list(self._gates({name for run in runs for name in (run.name, run.model)}))
        self.runs = [
            replace(run, gates={at: gate for at, gate, who in gates if {run.name, run.model} & who})
            for run in runs
        ]

    def _check_version(self) -> None:
        if "version" not in self._plan:
            self._check_keys((), [key for key in self._plan if key.startswith("v")], ["version"])
            raise self.source.error((), f"a plan starts with `version = {VERSION}`; add that line")
        if type(version := self._plan["version"]) is not int or version != VERSION:
            problem = f"this release reads plans with `version = {VERSION}`, not {version!r}"
            raise self.source.error(("version",), problem)

    def _check_keys(self, place: Place, given: Collection[str], known: Sequence[str]) -> None:
        for key in given:
            if key not in known:
                hint = did_you_mean(key, known)
                if place and key in (*self._flags, "title", "defenses"):
                    hint = " If it is for the whole plan, move it above the first [table]."
                problem = f"unknown key {key!r}.{hint} The keys here are {', '.join(known)}."
                raise self.source.error((*place, key), problem)

    def _tables(self, key: str) -> list[tuple[Place, object]]:
        given = self._plan.get(key, [])
        if isinstance(given, list):
            return [((key, n), each) for n, each in enumerate(given)]
        return [((key,), given)]

    def _named(self, key: str, main: str, keys: Sequence[str]) -> list["_Part"]:
        """The models or the data sets: each a table, or as a short form its `main` value alone."""
        parts = []
        for place, table in self._tables(key):
            is_short = not isinstance(table, dict)
            own = dict(table) if isinstance(table, dict) else {main: table}
            self._check_keys(place, own, list(dict.fromkeys(["name", main, *keys])))
            if main not in own:
                raise self.source.error(place, f'this needs a line `{main} = "..."`')
            main_place = place if is_short else (*place, main)
            value = self._text(main_place, own.pop(main))
            name = own.pop("name", Path(value).stem if key == "data" else value)
            words = {main: [Word("--data" if key == "data" else "--model", value, main_place)]}
            name = self._text((*place, "name"), name)
            parts.append(_Part(name, place, words | self._words(place, own)))
        if not parts:
            mend = f'add [[{key}]], with a line `{main} = "..."`'
            raise self.source.error((), f"the plan has no {key}; {mend}")
        return parts

    def _defenses(self) -> list["_Part"]:
        """Each is "none", one defense, or a list that is applied in turn."""
        parts = []
        for place, given in self._tables("defenses"):
            steps = given if isinstance(given, list) else [given]
            chain = [text for each in steps if (text := self._text(place, each)) != "none"]
            words = [Word("--defense", each, place) for each in chain]
            parts.append(_Part("".join(f"+{each}" for each in chain), place, {"defenses": words}))
        return parts or [_Part("", (), {})]

    def _words(self, place: Place, table: Mapping[str, object]) -> Words:
        return {key: list(self._flag((*place, key), key, table[key])) for key in table}

    def _flag(self, place: Place, key: str, given: object) -> Iterator[Word]:
        flag = self._flags[key]
        if key in ("classes", "source_classes") and isinstance(given, list):
            given = ",".join(map(str, given))
        if key == "label_map" and isinstance(given, dict):
            given = ",".join(f"{theirs}={ours}" for theirs, ours in given.items())
        if flag.value is bool:
            if not isinstance(given, bool):
                raise self.source.error(place, f"{key} is true or false, without quotes")
            yield from [Word(flag.name, None, place)] * given
            return
        items = [(place, given)]
        if flag.repeats and isinstance(given, list):
            items = [((*place, n), each) for n, each in enumerate(given)]
        if not items and key in ("attacks", "eps"):
            raise self.source.error(
                place, f'{key} is empty; attacks = ["none"] scores clean images'
            )
        for where, value in items:
            with self.source.at(*where):
                self._check_value(key, flag, value)
            yield Word(flag.name, str(value), where)

    def _check_value(self, key: str, flag: Flag, value: object) -> None:
        if type(value) not in (str, int, float):
            raise ValueError(f"{key} takes a text or a number, not {value!r}")
        if isinstance(flag.value, tuple) and str(value) not in flag.value:
            raise ValueError(f"{key} cannot be {value!r}. Use {' or '.join(flag.value)}.")
        if key == "eps":
            parse_eps(str(value), self._norm)
        if key == "corruptions":
            corruption_attacks(value)
        if callable(flag.value):
            try:
                flag.value(str(value))
            except argparse.ArgumentTypeError as error:
                raise ValueError(f"{key}: {error}") from None

    def _text(self, place: Place, value: object) -> str:
        if not isinstance(value, str) or not value.strip():
            raise self.source.error(place, f"this must be a text in quotes, not {value!r}")
        return value

    def _check_names(self, runs: Sequence[PlannedRun]) -> None:
        taken: dict[str, str] = {}
        for run in runs:
            if (folder := file_name(run.name).casefold()) in taken:
                problem = f"{run.name} and {taken[folder]} would share a folder"
                mend = "give each model and data set its own `name`, and list each defense once"
                raise self.source.error(run.place, f"{problem}; {mend}")
            taken[folder] = run.name

    def _gates(self, names: set[str]) -> Iterator[tuple[Place, Gate, set[str]]]:
        for place, table in self._tables("gates"):
            if not isinstance(table, dict):
                raise self.source.error(place, "a gate is a table; write it under [[gates]]")
            self._check_keys(place, table, _GATE_KEYS)
            if missing := [key for key in _GATE_KEYS[:2] if key not in table]:
                raise self.source.error(place, f"this gate needs its {' and '.join(missing)}")
            who = table.get("models", sorted(names))
            who = who if isinstance(who, list) and who else [who]
            for name in who:
                if self._text((*place, "models"), name) not in names:
                    problem = f"the plan has no model {name!r}. Use {', '.join(sorted(names))}."
                    raise self.source.error((*place, "models"), problem)
            yield place, self._gate(place, table), set(who)

    def _gate(self, place: Place, table: Mapping[str, object]) -> Gate:
        fields: dict[str, object] = {
            key: self._text((*place, key), table[key])
            for key in ("metric", "under", "class")
            if key in table
        }
        with self.source.at(*place, "metric"):
            known = {metric.lower(): metric for metric in get_args(Metric)} | {"map": "AP"}
            if (metric := known.get(str(table["metric"]).lower())) is None:
                choices = ", ".join(get_args(Metric))
                raise ValueError(f"unknown metric {table['metric']!r}. Use {choices}.")
        with self.source.at(*place, "at_least"):
            try:
                fields |= {"metric": metric, "at_least": percent(str(table["at_least"]), metric)}
            except argparse.ArgumentTypeError as error:
                raise ValueError(error) from None
        with self.source.at(*place, "eps"):
            fields["eps"] = parse_eps(str(table["eps"]), self._norm) if "eps" in table else None
        with self.source.at(*place):
            return msgspec.convert(fields, Gate)


class _Part(NamedTuple):
    """A model, a defense or a data set."""

    name: str
    place: Place
    words: Words


def _joined(
    model: _Part, defense: _Part, data: _Part, shared: Words, several_data: bool
) -> PlannedRun:
    name = model.name + defense.name + f"@{data.name}" * several_data
    by_key = shared | data.words | model.words | defense.words
    words = [word for own in by_key.values() for word in own]
    return PlannedRun(name, model.name, data.name, model.place, words, {})
