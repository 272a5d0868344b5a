"""The tables of one or several runs, with all that qualifies them."""

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from robust_det.evaluation.evidence import EFFORT_SETTINGS, labels, mismatches, read_run
from robust_det.report import answer, deployed, page, prose, tables
from robust_det.report.paper import check_metric, paper_cells
from robust_det.report.results import Results
from robust_det.report.verdict import LEGEND, Comparison
from robust_det.runs.folder import RunFolder

_WRITERS = {"text": tables.as_text, "markdown": tables.as_markdown, "latex": tables.as_latex}


def differences(runs: Sequence[Results]) -> list[str]:
    """The reasons why these runs' figures cannot be set side by side."""
    return [
        f"{runs[0].path} and {run.path} differ in their {', '.join(unlike)}."
        for run in runs[1:]
        if (unlike := mismatches(runs[0], run, also=EFFORT_SETTINGS))
    ]


def verdicts(runs: Sequence[Results]) -> list[Comparison | str]:
    """Each later run against the first, or why there is no verdict."""
    if not runs[1:]:
        return []
    first, found = read_run(runs[0].path, runs[0]["threshold"]), list[Comparison | str]()
    for run in runs[1:]:
        try:
            found.append(Comparison(first, read_run(run.path, run["threshold"])))
        except ValueError as refusal:
            found.append(f"No verdict: {refusal}")
    return found


def comparison(
    runs: Sequence[Results], kind: str, metric: str | None = None, folder: Path = Path()
) -> str:
    """As text, markdown, latex, csv or html.

    Args:
        metric: of the table of runs by attacks. Without it, one run gets its own tables.
        folder: where the page will lie, for its links.
    """
    unlike = [f"Not comparable: {difference}" for difference in differences(runs)]
    if kind == "csv":
        return tables.as_csv([row for run in runs for row in _records(run, unlike)])
    if len(runs) == 1 and kind == "html":
        return page.run_page(runs[0], RunFolder(runs[0].path))
    if len(runs) == 1 and metric is None:
        closing = [*deployed.corruption_means(runs[0]), *_caveats(runs[0])]
        return _WRITERS[kind](tables.every_table(runs[0]), closing)
    names = labels([run.path for run in runs])
    table, caption = paper_cells(runs, names, check_metric(metric or "AP"), not unlike)
    labelled = dict(zip(names, runs, strict=True))
    notes = [f"{name}: {note}" for name, run in labelled.items() for note in _caveats(run)]
    if kind != "html":
        return _WRITERS[kind]([table], [caption, *unlike, *notes])
    return page.render(
        "comparison.html",
        verdicts=verdicts(runs),
        legend=LEGEND,
        table=table,
        caption=caption,
        unlike=unlike,
        runs=labelled,
        links={name: link(run.path, folder) for name, run in labelled.items()},
    )


def link(run: Path, folder: Path) -> str | None:
    """From a page in `folder` to a run's report, if it has one."""
    report = run.resolve() / "report.html"
    if not report.is_file():
        return None
    if report.anchor != folder.resolve().anchor:  # on another drive
        return report.as_uri()
    return quote(Path(os.path.relpath(report, folder.resolve())).as_posix())


def _records(run: Results, unlike: list[str]) -> list[dict[str, object]]:
    names = {"run": str(run.path), "model": run["settings"]["model"]}
    return [
        names | row | {"notes": "; ".join(filter(None, [str(row["notes"]), *unlike]))}
        for row in tables.records(run)
    ]


def _caveats(run: Results) -> list[str]:
    said = [prose.threat_model(run), *answer.medians(run), *answer.searches(run), *prose.gates(run)]
    return [*said, *prose.notes(run), *prose.warnings(run)]
