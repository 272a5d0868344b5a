"""One table of one or several runs, with all that qualifies it."""

from collections.abc import Sequence

from robust_det.report import page, prose, tables
from robust_det.report.results import Results
from robust_det.runs.folder import RunFolder

# Runs may differ in their model and defense: that is what a comparison is for.
_SHARED = {
    "images": "number of images",
    "data_pixels_sha256": "images",
    "data_objects_sha256": "labelled objects",
    "source": "attacker's knowledge",
    **{name: name for name in ("threat", "norm", "mask", "steps", "objective", "attack_losses")},
    "max_detections": "cap on detections",
}


def differences(runs: Sequence[Results]) -> list[str]:
    """The reasons why these runs' figures cannot be set side by side."""

    def facts(run: Results) -> dict[str, object]:
        own = {meaning: run["settings"].get(name) for name, meaning in _SHARED.items()}
        if not run["data"]["labelled"]:  # each model is scored against its own answers
            own["labelled objects"] = run["settings"]["weights_sha256"]
        return own

    first, found = facts(runs[0]), []
    for run in runs[1:]:
        if changed := [meaning for meaning, value in facts(run).items() if value != first[meaning]]:
            found.append(f"{runs[0].path} and {run.path} differ in their {', '.join(changed)}.")
    return found


def comparison(runs: Sequence[Results], kind: str) -> str:
    """As text, markdown, latex, csv or html."""
    unlike = [f"Not comparable: {difference}" for difference in differences(runs)]
    if kind == "csv":
        return tables.as_csv([row for run in runs for row in _records(run, unlike)])
    if kind == "html" and len(runs) == 1:
        return page.run_page(runs[0], RunFolder(runs[0].path))
    table, notes = _joined(runs)
    if kind == "html":
        return page.render("comparison.html", table=table, notes=unlike + notes, runs=runs)
    write = {"text": tables.as_text, "markdown": tables.as_markdown, "latex": tables.as_latex}[kind]
    return write(table, unlike + notes)


def _records(run: Results, unlike: list[str]) -> list[dict[str, object]]:
    names = {"run": str(run.path), "model": run["settings"]["model"]}
    return [
        names | row | {"notes": "; ".join(filter(None, [str(row["notes"]), *unlike]))}
        for row in tables.records(run)
    ]


def _joined(runs: Sequence[Results]) -> tuple[tables.Cells, list[str]]:
    def caveats(run: Results) -> list[str]:
        return [prose.threat_model(run), *prose.notes(run), *prose.warnings(run)]

    first = tables.cells(runs[0])
    if len(runs) == 1:
        return first, caveats(runs[0])
    labels = [run.path.resolve().name for run in runs]
    if len(set(labels)) < len(runs):
        labels = [str(run.path) for run in runs]
    labelled = list(zip(labels, runs, strict=True))
    rows = [[label, *row] for label, run in labelled for row in tables.cells(run).rows]
    notes = [f"{label}: {note}" for label, run in labelled for note in caveats(run)]
    return tables.Cells(["run", *first.header], rows, names=2), notes
