"""Publishes a plan's verdict: index.html, a JSON card for each model, and JUnit XML for CI."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from msgspec import to_builtins

from robust_det.analysis.gates import WITHIN_INTERVAL
from robust_det.analysis.percent import beside_limit, percent
from robust_det.core.files import write_json, write_text
from robust_det.core.messages import counted, printable
from robust_det.core.privacy import public_error
from robust_det.report import answer, page
from robust_det.report.comparison import differences, link, verdicts
from robust_det.report.formats import Table
from robust_det.report.results import Results
from robust_det.report.tables import paper_table
from robust_det.report.transfer import CSV_FILE, LATEX_FILE, Transfer, TransferMatrix, worst_verdict
from robust_det.runs.folder import PLAN_COPY, RunFolder, file_name
from robust_det.runs.gates import Verdict
from robust_det.runs.results import Row, Summary, strongest
from robust_det.runs.sharing import without_folders
from robust_det.version import __version__


class Test(NamedTuple):
    run: str
    title: str
    reasons: list[str]  # none if it passed
    verdict: Verdict | None = None  # of a gate


class Contender(NamedTuple):
    """One model behind one defense, on one data set."""

    name: str
    model: str  # the name of its card
    data: str
    results: Results
    transfers: Sequence[Transfer] = ()  # its runs on the images that were crafted on other models

    @property
    def summary(self) -> Summary:
        return self.results.summary

    @property
    def gates(self) -> list[Verdict]:
        return [worst_verdict(verdict, self.transfers) for verdict in self.summary.gates]

    @property
    def tests(self) -> list[Test]:
        """A test for each gate, and one that the run is sound."""
        gates = [Test(self.name, gate.title, gate.reasons, gate) for gate in self.gates]
        title = "no image may fail, and every attack must work"
        faults = [fault for transfer in self.transfers for fault in transfer.faults]
        return [*gates, Test(self.name, title, self.summary.faults + faults)]

    @property
    def passed(self) -> bool:
        return not any(test.reasons for test in self.tests)

    @property
    def status(self) -> str:
        if not self.passed:
            return "FAILED"
        return "passed" if self.summary.gates else "no gate"


def publish(
    title: str, contenders: Sequence[Contender], out: Path, matrix: TransferMatrix | None
) -> tuple[bool, str]:
    """Write the page, the cards and the XML. Return whether the plan passed, and the verdict."""
    for model in dict.fromkeys(run.model for run in contenders):
        runs = [run for run in contenders if run.model == model]
        card = {"name": model, "plan": title, "passed": all(run.passed for run in runs)}
        card["runs"] = [_shareable(_card(run, out)) for run in runs]
        write_json(out / "cards" / f"{file_name(model)}.json", card, indent=1)

    every_run = [run.results for run in (matrix.transfers if matrix else contenders)]
    if matrix:
        matrix.write(out)
    tests = [test for run in contenders for test in run.tests]
    _write_junit(out, title=title, runs=contenders, tests=tests)
    failed = [test for test in tests if test.reasons]
    verdict = _verdict(contenders)
    data_sets = dict.fromkeys(run.data for run in contenders)
    index = page.render(
        "index.html",
        title=title,
        verdict=verdict,
        failed=failed,
        date=f"{datetime.now(UTC):%Y-%m-%d at %H:%M} UTC",
        version=__version__,
        command=RunFolder(contenders[0].results.path).manifest().launches[-1].command,
        plan=(out / PLAN_COPY).read_text("utf-8").strip(),
        gates=_gate_table(contenders),
        boards=[
            _board(data, [run for run in contenders if run.data == data]) for data in data_sets
        ],
        links={results.name: link(results.path, out) for results in every_run},
        matrix=matrix,
    )
    write_text(out / "index.html", index)
    reasons = [f"  {test.run}: {test.reasons[0]}" for test in failed]
    return not failed, printable("\n".join([verdict, *reasons]))


def withdraw(out: Path) -> None:
    """Remove what an earlier launch published, so that its verdict cannot pass for a later one's."""
    cards = RunFolder(out).own("cards").glob("*.json")
    for path in (out / "index.html", out / "junit.xml", out / CSV_FILE, out / LATEX_FILE, *cards):
        path.unlink(missing_ok=True)


def publish_error(error: BaseException, out: Path) -> None:
    """Write a JUnit file that shows CI why the plan has no verdict."""
    _write_junit(out, error=type(error).__name__, message=public_error(str(error)))


def _verdict(contenders: Sequence[Contender]) -> str:
    """Say whether the plan passed, and in the same place what a pass is worth."""
    gates = [gate for run in contenders for gate in run.gates]
    met = sum(gate.passed for gate in gates)
    tally = f"{met} of {counted(len(gates), 'gates')} met." if gates else "the plan has no gates."
    failed = ", ".join(run.name for run in contenders if not run.passed)
    sentences = [f"FAILED for {failed}: {tally}" if failed else f"PASSED: {tally}"]
    if not failed:
        limits = [limit for gate in gates for limit in gate.limits]
        limits += [limit for run in contenders for limit in run.summary.limits]
        if limits:
            sentences.append(answer.limited_attack(limits))
        elif not any(run.summary.attacks for run in contenders):
            sentences.append("No attack was run.")
    if any(gate.within_interval for gate in gates):
        sentences.append(WITHIN_INTERVAL)
    return " ".join(sentences)


def _gate_table(contenders: Sequence[Contender]) -> Table:
    rows = [[run.name, *_gate_cells(verdict)] for run in contenders for verdict in run.gates]
    header = ["run", "gate", "verdict", "margin", "lowest", "in the row", "limit within interval"]
    return Table(header, rows, names=2)


def _gate_cells(verdict: Verdict) -> list[str]:
    status = "passed" if verdict.passed else "FAILED"
    if verdict.grade in ("limited", "faulty"):
        status += f", {answer.short_grade(verdict)}"
    if verdict.value is None:
        return [verdict.title, status, "-", "-", verdict.row or "-", "-"]
    lowest = beside_limit(verdict.value, verdict.gate.at_least)
    # In decimals, so that the margin is the difference of the two figures as they are shown.
    margin = Decimal(lowest) - Decimal(f"{100 * verdict.gate.at_least:g}")
    is_close = "yes" if verdict.within_interval else "no"
    return [verdict.title, status, f"{margin:+f}", lowest, verdict.row or "-", is_close]


def _board(data: str, contenders: Sequence[Contender]) -> dict[str, object]:
    """Rank the runs on one data set."""
    figures = {run.name: dict(_ranked_figures(run.summary)) for run in contenders}
    columns = list(dict.fromkeys(name for by_column in figures.values() for name in by_column))
    # The first column is the leading figure that every sound contender has had.
    sound = [figures[run.name] for run in contenders if run.summary.grade != "faulty"]
    columns.sort(key=lambda name: any(name not in by_column for by_column in sound))

    def rank(run: Contender) -> tuple[float, ...]:
        values = (-round(figures[run.name].get(name) or 0, 3) for name in columns)
        return run.summary.grade == "faulty", *values

    rows = []
    for run in sorted(contenders, key=rank):
        cells = [percent(figures[run.name].get(name)) for name in columns]
        rows.append([run.name, run.status, answer.short_grade(run.summary), *cells])
    results = [run.results for run in contenders]
    summaries = {run.name: run.summary for run in contenders}
    are_comparable = not differences(results)
    return {
        "data": data,
        "ranking": Table(["run", "verdict", "grade", *columns], rows),
        "verdicts": verdicts(results),
        "attacks": paper_table(list(summaries.values()), list(summaries), "AP", are_comparable),
        "runs": summaries,
    }


def _ranked_figures(summary: Summary) -> Iterator[tuple[str, float | None]]:
    """Yield a run's sound figures by column. Only those of one attack and grade share a column."""
    for row in [*answer.by_importance(summary), *summary.unbudgeted_attacks]:
        rivals = [rival for rival in summary.attacks if row.eps and rival.eps == row.eps]
        labels = sorted(rival.label for rival in rivals if not rival.unaware)
        attacks = " and ".join(labels) or row.label.removesuffix(" (defense-unaware)")
        if row.grade == "robust":
            yield f"robust mAP at {row.budget}, by {attacks}", row.metrics["AP"]
        elif row.grade == "limited":
            where = f" at {row.budget}" if row.eps else ""
            yield f"AP under {attacks}{where}, {answer.grade(row)}", row.metrics["AP"]
    if summary.corruptions and not summary.corruptions.faults:
        if summary.corruptions.mPC is not None:
            yield from {"mPC": summary.corruptions.mPC, "rPC": summary.corruptions.rPC}.items()
        elif worst := strongest(summary.corruption_rows):
            yield "mAP, worst corruption", worst.metrics["AP"]
    yield "clean mAP", summary.clean["AP"]
    yield f"clean recall at {summary.threshold:g}", summary.clean_row.figure("recall")[0]


def _card(contender: Contender, out: Path) -> dict[str, object]:
    summary = contender.summary

    def figures(row: Row) -> dict[str, object]:
        names = "AP", "precision", "recall", "false_alarms"
        return {name: row.figure(name)[0] for name in names} | picked(row, "interval", "faults")

    def picked(source: object, *names: str) -> dict[str, object]:
        return {name: getattr(source, name, None) for name in names}

    return {
        "name": contender.name,
        "passed": contender.passed,
        "grade": summary.grade,
        "folder": contender.results.path.relative_to(out).as_posix(),
        **picked(summary.settings, "model", "weights_sha256", "defenses", "images"),
        "data": summary.data.source,
        "threat_model": answer.threat_model(summary),
        "threshold": summary.threshold,
        "queries": summary.queries,
        "clean": figures(summary.clean_row),
        "worst_attacks": [
            picked(row, "eps", "norm", "spec", "unaware", "grade", "limits")
            | picked(row, "gradients", "queries", "source")
            | figures(row)
            | {"distortion": to_builtins(row.distortion)}
            for row in summary.worst_attacks
        ],
        **picked(summary.corruptions, "mPC", "rPC"),
        "gates": to_builtins(contender.gates),
        "notes": [*answer.notes(summary), *answer.warnings(summary)],
        "versions": summary.versions,
    }


def _shareable(value: object) -> object:
    """Return JSON data without the folders of its absolute paths."""
    if isinstance(value, dict):
        return {key: _shareable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_shareable, value))
    return without_folders(value) if isinstance(value, str) else value


def _write_junit(out: Path, **values: object) -> None:
    text = page.render("junit.xml", **values)
    write_text(out / "junit.xml", printable(text))  # XML allows no control codes
