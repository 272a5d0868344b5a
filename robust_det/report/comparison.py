"""The tables of one or several runs, with all that qualifies them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from robust_det.analysis.evidence import labels, mismatches, read_run
from robust_det.report import answer, formats, page, tables
from robust_det.report.results import Results
from robust_det.report.verdict import LEGEND, Comparison
from robust_det.runs.folder import RunFolder
from robust_det.runs.results import Summary
from robust_det.runs.sharing import address

_WRITERS = {"text": formats.as_text, "markdown": formats.as_markdown, "latex": formats.as_latex}


def differences(runs: Sequence[Results]) -> list[str]:
    """Return the reasons why these runs' figures cannot be compared."""
    first_name, *other_names = labels([run.path for run in runs])
    return [
        f"Not comparable: {first_name} and {name} differ in their {', '.join(unlike)}."
        for name, run in zip(other_names, runs[1:], strict=True)
        if (unlike := mismatches(runs[0].summary, run.summary, with_efforts=True))
    ]


def verdicts(runs: Sequence[Results]) -> list[Comparison | str]:
    """Compare each later run with the first, or say why there is no verdict."""
    if len(runs) < 2:
        return []
    first = read_run(runs[0].path, runs[0]["threshold"])
    comparisons: list[Comparison | str] = []
    for run in runs[1:]:
        try:
            comparisons.append(Comparison(first, read_run(run.path, run["threshold"])))
        except ValueError as refusal:
            comparisons.append(f"No verdict: {refusal}")
    return comparisons


def comparison(
    runs: Sequence[Results], kind: str, metric: str | None = None, folder: Path = Path()
) -> str:
    """Write the runs' tables as text, markdown, latex, csv or html.

    Args:
        metric: the figure in the table of runs by attacks. Without it, one run gets its own tables.
        folder: where the page will be saved, for its links.
    """
    unlike = differences(runs)
    names = labels([run.path for run in runs])
    labelled = dict(zip(names, runs, strict=True))
    if kind == "csv":
        records = [row for name, run in labelled.items() for row in _records(name, run, unlike)]
        return formats.as_csv(records)
    if len(runs) == 1 and kind == "html":
        return page.run_page(runs[0].summary, RunFolder(runs[0].path), folder)
    summaries = {name: run.summary for name, run in labelled.items()}
    if len(runs) == 1 and metric is None:
        return _one_run(runs[0].summary, kind)
    table, caption = tables.paper_table(list(summaries.values()), names, metric or "AP", not unlike)
    if kind != "html":
        shown = [table._replace(caption=caption)]
        if metric is None:
            shown.append(tables.results_table(summaries))
        return _WRITERS[kind](shown, [*unlike, *merged_caveats(summaries)])
    return page.render(
        "comparison.html",
        verdicts=verdicts(runs),
        legend=LEGEND,
        table=table,
        caption=caption,
        unlike=unlike,
        runs=summaries,
        links={name: link(run.path, folder) for name, run in labelled.items()},
    )


def merged_caveats(runs: Mapping[str, Summary]) -> list[str]:
    """Return what qualifies several runs. Each sentence stands once, after the runs that it is about."""
    models = [f"{name} is {answer.subject(summary)}" for name, summary in runs.items()]
    runs_by_sentence: dict[str, list[str]] = defaultdict(list)
    for name, summary in runs.items():
        threat_model, *other_caveats = answer.caveats(summary)
        without_model = threat_model.replace(f"{answer.subject(summary)},", "Scored", 1)
        for sentence in dict.fromkeys([without_model, *other_caveats]):
            runs_by_sentence[sentence].append(name)
    sentences_by_runs: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for sentence, names in runs_by_sentence.items():
        sentences_by_runs[tuple(names)].append(sentence)
    of_all_runs = sentences_by_runs.pop(tuple(runs), [])
    of_some_runs = [
        f"{', '.join(names)}: {' '.join(sentences)}"
        for names, sentences in sentences_by_runs.items()
    ]
    return [f"{'; '.join(models)}.", *of_all_runs, *of_some_runs]


def _one_run(summary: Summary, kind: str) -> str:
    notes = [*answer.corruption_means(summary), *answer.caveats(summary)]
    if kind != "latex":
        return _WRITERS[kind](tables.every_table(summary), notes)
    # The tables of rates and of a suite's members are too wide for a paper's page.
    shown = [tables.results_table({"": summary}), *tables.shape_tables(summary, with_members=False)]
    if corruptions := tables.corruption_table(summary):
        shown.append(corruptions)
    return formats.as_latex(shown, notes)


def link(run: Path, folder: Path) -> str | None:
    """Return the link from a page in `folder` to a run's report, if it has one."""
    return address(run / "report.html", folder) if (run / "report.html").is_file() else None


def _records(label: str, run: Results, unlike: list[str]) -> list[dict[str, object]]:
    names = {"run": label, "model": run["settings"]["model"]}
    return [
        names | row | {"notes": "; ".join(filter(None, [str(row["notes"]), *unlike]))}
        for row in tables.records(run.summary)
    ]
