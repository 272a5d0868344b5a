"""Decodes a plan file into the options of one evaluation for each model, defense and data set."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import NamedTuple, get_args

import msgspec

from robust_det.core.options import as_list, check_keys, check_value
from robust_det.core.settings import DataOptions, EvaluateOptions, ModelOptions, source_options
from robust_det.core.specs import parse_gate_level, public_spec
from robust_det.data.text import read_text, reading
from robust_det.runs.folder import file_name
from robust_det.runs.gates import Gate, GateMetric, read_gate

VERSION = 1
_MOST_BYTES = 64 << 10
_MOST_RUNS = 1000
_MODEL_KEYS = [*ModelOptions.declared(without="python"), "label_map", "threshold"]
_DATA_KEYS = [key for key in DataOptions.declared(without="python") if key != "data"]
_SOURCE_KEYS = [f"source_{name}" for name in ModelOptions.tagged("source")]
_SHARED_KEYS = [
    key
    for key in (
        *EvaluateOptions.declared(without="python"),
        *_MODEL_KEYS,
        *_DATA_KEYS,
        *_SOURCE_KEYS,
    )
    if key not in ("model", "weights", "defense", "out", "fail_under", "verbose")
]
_TOP_KEYS = dict.fromkeys(
    ["version", "title", "models", "defenses", "data", "gates", "transfer_matrix", *_SHARED_KEYS]
)
_STRING_OR_COMMENT = re.compile(
    r"""(?sx)
    \"{3} (?:\\.|[^\\])*? \"{3,5} | '{3} .*? '{3,5}  # strings of several lines
    | " (?:\\.|[^\\"])* " | ' [^']* '
    | [ \t]* \# [^\n]*
    """
)
_GATE_KEYS = ("metric", "at_least", "under", "eps", "class", "models")


@dataclass(frozen=True)
class PlannedRun:
    """One model behind one defense, on one data set."""

    name: str
    model_name: str
    data_name: str
    place: str  # where its model and data are in the plan, such as "models[1], data"
    model: ModelOptions
    sources: list[ModelOptions]
    data: DataOptions
    options: EvaluateOptions
    gates: dict[str, Gate]  # by their places in the plan


class _Table(NamedTuple):
    """A model or a data set."""

    name: str
    place: str
    values: dict[str, object]


class PlanFile:
    """A decoded plan file, checked as far as is possible without the models and the data."""

    def __init__(self, path: Path) -> None:
        text = read_text(path, _MOST_BYTES).replace("\r\n", "\n").replace("\r", "\n")
        # Telling which options are public imports the user's modules, which lie beside the plan.
        with reading(path), chdir(path.resolve().parent):
            self._plan = plan = _decoded(text)
            self.text = _STRING_OR_COMMENT.sub(_public_string, text)  # as it may be shared
            self.title = _text(plan.get("title", f"Robustness: {path.stem}"), "title")
            self.has_transfer_matrix = check_value(
                plan.get("transfer_matrix", False), bool, "transfer_matrix"
            )
            models = list(self._tables("models", "model", _MODEL_KEYS))
            data = list(self._tables("data", "path", _DATA_KEYS))
            defenses = self._defenses()
            if (count := len(models) * len(data) * len(defenses)) > _MOST_RUNS:
                raise ValueError(
                    f"it makes {count:,} runs, and the limit is {_MOST_RUNS:,}; split it"
                )
            runs = [
                self._run(model, defense, dataset, has_several_data=len(data) > 1)
                for dataset, model, defense in product(data, models, defenses)
            ]
            _check_names(runs)
            if self.has_transfer_matrix:
                _check_transferable(runs)
            names = {name for run in runs for name in (run.name, run.model_name)}
            for place, gate, judged in self._gates(names, runs[0].options.norm):
                for run in runs:
                    if {run.name, run.model_name} & judged:
                        run.gates[place] = gate
        self.runs = runs

    def _entries(self, key: str) -> list[tuple[str, object]]:
        given = self._plan.get(key, [])
        if isinstance(given, list):
            return [(f"{key}[{index}]", entry) for index, entry in enumerate(given)]
        return [(key, given)]

    def _tables(self, key: str, main: str, keys: Sequence[str]) -> Iterator[_Table]:
        """Read the models or the data sets. Each is a table, or as a short form its `main` value."""
        if not self._entries(key):
            raise ValueError(f'the plan has no {key}; add [[{key}]], with a line `{main} = "..."`')
        for place, table in self._entries(key):
            values = dict(table) if isinstance(table, dict) else {main: table}
            _check_table(values, ["name", main, *keys], place)
            if main not in values:
                raise ValueError(f'{place} needs a line `{main} = "..."`')
            value = _text(values.pop(main), f"{place}.{main}")
            name = values.pop("name", Path(value).stem if key == "data" else value)
            values["data" if key == "data" else "model"] = value
            yield _Table(_text(name, f"{place}.name"), place, values)

    def _defenses(self) -> list[list[str]]:
        """Read the defenses. Each is "none", one defense, or a list that is applied in turn."""
        chains = []
        for place, given in self._entries("defenses"):
            specs = [_text(spec, place) for spec in as_list(given)]
            chains.append([spec for spec in specs if spec != "none"])
        return chains or [[]]

    def _run(
        self, model: _Table, defenses: list[str], data: _Table, has_several_data: bool
    ) -> PlannedRun:
        """Build one run. A model's keys override a data set's, and both override the plan's."""

        def place(key: str) -> str:
            tables = (table for table in (model, data) if key in table.values)
            return next((f"{table.place}.{key}" for table in tables), key)

        given = {key: value for key, value in self._plan.items() if key in _SHARED_KEYS}
        given |= data.values | model.values
        given["defense"] = [*as_list(given.get("defense", [])), *defenses]
        given = {key: _as_option(key, value, place(key)) for key, value in given.items()}
        model_options = ModelOptions.take(given, place)
        source = {
            key.removeprefix("source_"): given.pop(key) for key in _SOURCE_KEYS if key in given
        }
        data_options = DataOptions.take(given, place)
        # Every model gets the same sample, even one with a seed of its own.
        sample_seed = check_value(self._plan.get("seed", 0), int, "seed")
        options = EvaluateOptions.read(given, place)
        name = model.name + "".join(f"+{public_spec(spec)}" for spec in defenses)
        return PlannedRun(
            name=f"{name}@{data.name}" if has_several_data else name,
            model_name=model.name,
            data_name=data.name,
            place=f"{model.place} on {data.place}" if has_several_data else model.place,
            model=model_options,
            sources=[source_options(model_options, source, place)] if source else [],
            data=replace(data_options, seed=sample_seed),
            options=replace(options, transfer_matrix=self.has_transfer_matrix),
            gates={},
        )

    def _gates(self, names: set[str], norm: str) -> Iterator[tuple[str, Gate, set[str]]]:
        """Yield each gate with its place, and the names of the models that it judges."""
        for place, table in self._entries("gates"):
            if not isinstance(table, dict):
                raise ValueError(f"{place} is not a table; write it under [[gates]]")
            _check_table(table, _GATE_KEYS, place)
            if missing := [key for key in ("metric", "at_least") if key not in table]:
                raise ValueError(f"{place} needs its {' and '.join(missing)}")
            fields = dict(table)
            judged = {
                _text(name, f"{place}.models")
                for name in as_list(fields.pop("models", names)) or [[]]
            }
            if unknown := judged - names:
                known = ", ".join(sorted(names))
                raise ValueError(
                    f"{place}.models: the plan has no model {min(unknown)!r}. Use {known}."
                )
            spellings = {metric.lower(): metric for metric in get_args(GateMetric)}
            metric = spellings.get(str(table["metric"]).lower(), table["metric"])
            fields["metric"] = check_value(metric, GateMetric, f"{place}.metric")
            with reading(f"{place}.at_least"):
                fields["at_least"] = parse_gate_level(table["at_least"])
            with reading(place):
                gate = read_gate(fields, norm)
            yield place, gate, judged


def _decoded(text: str) -> dict[str, object]:
    try:
        plan = msgspec.toml.decode(text)
    except msgspec.DecodeError as error:
        hint = "Text needs straight quotes, and single ones if it has a backslash."
        raise ValueError(f"not valid TOML: {error}. {hint}") from None
    if "version" in plan and (type(plan["version"]) is not int or plan["version"] != VERSION):
        raise ValueError(
            f"this release reads plans with `version = {VERSION}`, not {plan['version']!r}"
        )
    check_keys(plan, _TOP_KEYS, str)
    if "version" not in plan:
        raise ValueError(f"a plan starts with `version = {VERSION}`; add that line")
    return plan


def _public_string(match: re.Match[str]) -> str:
    """Hide the secrets in one of a plan's strings. A comment is dropped, since it may hold anything."""
    if match[0].lstrip().startswith("#"):
        return ""
    text = msgspec.toml.decode(f"text = {match[0]}")["text"]
    public = public_spec(text)
    return match[0] if public == text else json.dumps(public, ensure_ascii=False)


def _check_table(table: Mapping[str, object], known: Collection[str], place: str) -> None:
    for key in table.keys() & _TOP_KEYS.keys() - set(known):
        raise ValueError(f"{place}.{key} is for the whole plan; move it above the first [table]")
    check_keys(table, dict.fromkeys(known), lambda key: f"{place}.{key}")


def _as_option(key: str, value: object, place: str) -> object:
    """Convert the values that TOML writes differently from Python, since it has no None."""
    if key in ("classes", "source_classes") and isinstance(value, list):
        return [str(name) or None for name in value]
    if key == "label_map" and isinstance(value, dict):
        return {old: str(new) or None for old, new in value.items()}
    if key == "attacks" and not value:
        raise ValueError('attacks is empty; attacks = ["none"] scores clean images')
    if any(isinstance(item, list | dict) for item in as_list(value)):
        raise ValueError(f"{place} takes texts or numbers, not a table or a list of lists")
    return value


def _text(value: object, place: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{place} must be a text in quotes, not {value!r}")
    return value


def _check_transferable(runs: Sequence[PlannedRun]) -> None:
    """Refuse a transfer matrix without two models, or without saved images to score them on."""
    options = runs[0].options
    if len(runs) == len({run.data_name for run in runs}):
        raise ValueError("transfer_matrix needs two models; add another [[models]]")
    if runs[0].sources:
        raise ValueError("with transfer_matrix, each model is a source; drop source_model")
    if options.threat == "resized":
        raise ValueError(
            'two models resize differently, so transfer_matrix needs threat = "stored"'
        )
    if options.no_pictures and not options.save_images:
        raise ValueError(
            "transfer_matrix keeps the attacked images in the runs' folders, and no_pictures is "
            "set; add save_images = true to accept that"
        )


def _check_names(runs: Sequence[PlannedRun]) -> None:
    taken: dict[str, str] = {}
    for run in runs:
        if (folder := file_name(run.name).casefold()) in taken:
            raise ValueError(
                f"{run.place}: {run.name} and {taken[folder]} would share a folder; give each "
                "model and data set its own `name`, and list each defense once"
            )
        taken[folder] = run.name
