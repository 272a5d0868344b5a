"""A finished run, to read, print and compare."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from robust_det.core.files import write_text
from robust_det.data.text import read_json
from robust_det.evaluation.checks import full_title
from robust_det.evaluation.summary import summarise
from robust_det.report import page, prose, tables
from robust_det.runs.folder import RunFolder

# Runs may differ in their model and defense: that is what a comparison is for.
_SHARED = {
    "images": "number of images",
    "data_pixels_sha256": "images",
    "data_objects_sha256": "labelled objects",
    **{name: name for name in ("threat", "norm", "mask", "steps", "objective", "attack_losses")},
}
_INVALIDATING = ("failures", "gradients")


class Results(Mapping[str, Any]):
    """The results.json of the run folder at `path`. It prints as a table, also in Jupyter."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        RunFolder(self.path).manifest()
        self._stored: dict[str, Any] = read_json(self.path / "results.json")

    def __getitem__(self, key: str) -> Any:
        return self._stored[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def to_pandas(self) -> Any:
        """A row for the clean pass and for each attack, with every figure as a fraction."""
        import pandas

        return pandas.DataFrame(tables.records(self))

    def shortfalls(self, least_ap: float | None) -> list[str]:
        """Why the run fails a gate at this AP, a fraction. Without a gate, only a pass that scored nothing fails."""
        passes = [("the clean pass", self["clean_details"] | {"metrics": self["clean"]})]
        passes += [(full_title(entry), entry) for entry in self["attacks"]]
        if least_ap is None:
            return [
                f"no image could be scored in {name}"
                for name, e in passes
                if len(e["failed"]) == self["images"]
            ]
        low = [
            (name, ap) for name, entry in passes if (ap := entry["metrics"]["AP"] or 0) < least_ap
        ]
        return [
            f"{name} leaves AP {100 * ap:.2f}, under {100 * least_ap:g}" for name, ap in low
        ] + [
            check["message"]
            for check in self["checks"]
            if check["name"] in _INVALIDATING and check["passed"] is False
        ]

    def __repr__(self) -> str:
        checks = [
            textwrap.fill(
                f"  {prose.VERDICTS[c['passed']]:<9}{c['message']}", 110, subsequent_indent=" " * 11
            )
            for c in self["checks"]
            if c["passed"] is not None
        ]
        parts = textwrap.fill(prose.threat_model(self), 110), tables.as_text(tables.cells(self))
        return "\n\n".join(
            [*parts, textwrap.fill(prose.LEGEND, 110), "\n".join(["Self-checks", *checks])]
        )

    def _repr_html_(self) -> str:
        warnings = (
            f"<p><b>Warning:</b> {escape(c['message'])}</p>"
            for c in self["checks"]
            if c["passed"] is False
        )
        return f"<p>{escape(prose.threat_model(self))}</p>{tables.as_html(tables.cells(self))}{''.join(warnings)}"


def rebuild(path: Path) -> Results:
    """Write a run's results.json and report.html from its records."""
    folder = RunFolder(path)
    write_text(path / "report.html", page.run_page(summarise(folder), folder))
    return Results(path)


def differences(runs: Sequence[Results]) -> list[str]:
    """The reasons why these runs' figures cannot be set side by side."""

    def facts(run: Results) -> dict[str, Any]:
        own = {meaning: run["settings"].get(name) for name, meaning in _SHARED.items()}
        if not run["data"]["labelled"]:  # each model is scored against its own answers
            own["labelled objects"] = run["settings"]["weights_sha256"]
        return own | {"attacker's knowledge": run["settings"]["source"]}

    first, found = facts(runs[0]), []
    for run in runs[1:]:
        if changed := [meaning for meaning, value in facts(run).items() if value != first[meaning]]:
            found.append(f"{runs[0].path} and {run.path} differ in their {', '.join(changed)}.")
    return found


def comparison(runs: Sequence[Results], kind: str) -> str:
    """One table of all the runs, as text, markdown, latex, csv or html."""
    if kind == "csv":
        names = [{"run": str(run.path), "model": run["settings"]["model"]} for run in runs]
        return tables.as_csv(
            [
                name | row
                for name, run in zip(names, runs, strict=True)
                for row in tables.records(run)
            ]
        )
    if kind == "html" and len(runs) == 1:
        return (runs[0].path / "report.html").read_text(encoding="utf-8")
    table = tables.cells(runs[0])
    if len(runs) > 1:
        short = len({run.path.resolve().name for run in runs}) == len(runs)
        labels = [run.path.resolve().name if short else str(run.path) for run in runs]
        rows = [
            [label, *row]
            for label, run in zip(labels, runs, strict=True)
            for row in tables.cells(run)[1:]
        ]
        table = [["run", *table[0]], *rows]
    warnings = [f"Not comparable: {difference}" for difference in differences(runs)]
    if kind == "text":
        return tables.as_text(table)
    if kind == "markdown":
        return tables.as_markdown(table) + "".join(
            f"\n{tables.markdown_text(each)}\n" for each in warnings
        )
    if kind == "latex":
        return "".join(f"% {tables.latex_text(each)}\n" for each in warnings) + tables.as_latex(
            table
        )
    alerts = "".join(f'<li class="failed">{escape(each)}</li>' for each in warnings)
    details = "".join(f"<h1>{escape(str(run.path))}</h1>{page.headline(run)}" for run in runs)
    return page.document(
        "Comparison", f'<ul class="checks">{alerts}</ul>{tables.as_html(table)}{details}'
    )
