"""Publishes a plan's verdict: index.html, a JSON card for each model, and JUnit XML for CI."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from robust_det.analysis.gates import invalidations
from robust_det.core.files import write_json, write_text
from robust_det.core.messages import counted, printable
from robust_det.core.privacy import public_error
from robust_det.report import answer, page
from robust_det.report.comparison import differences, link, verdicts
from robust_det.report.results import Results
from robust_det.report.tables import paper_table
from robust_det.report.wording import in_words, percent
from robust_det.runs.folder import RunFolder, file_name
from robust_det.runs.gates import Verdict
from robust_det.runs.results import Row, Summary, strongest


class Contender(NamedTuple):
    """One model behind one defense, on one data set."""

    name: str
    model: str  # the name of its card
    data: str
    results: Results

    @property
    def tests(self) -> list["Test"]:
        """A test for each gate, and one that the run is sound."""
        summary = self.results.summary
        gates = [
            Test(self.name, in_words(each.title), list(map(in_words, each.reasons)), each)
            for each in summary.gates
        ]
        faults = list(map(in_words, invalidations(summary)))
        return [*gates, Test(self.name, "no image may fail, and every attack must work", faults)]

    @property
    def status(self) -> str:
        if any(row.faults for row in self.results.summary.rows):
            return "FAULTY"
        if any(test.reasons for test in self.tests):
            return "FAILED"
        return "passed" if self.results.summary.gates else "no gate"


class Test(NamedTuple):
    run: str
    title: str
    reasons: list[str]  # none if it passed
    verdict: Verdict | None = None  # of a gate


def publish(title: str, contenders: Sequence[Contender], out: Path) -> tuple[bool, str]:
    """Write the page, the cards and the XML. Return whether the plan passed, and the verdict."""
    tests = [test for each in contenders for test in each.tests]
    failed = [test for test in tests if test.reasons]
    for model in dict.fromkeys(each.model for each in contenders):
        own = [_card(each, out) for each in contenders if each.model == model]
        card = {"name": model, "plan": title, "passed": all(run["passed"] for run in own)}
        write_json(out / "cards" / f"{file_name(model)}.json", card | {"runs": own}, indent=1)
    _write_junit(title, contenders, out)
    boards = [
        _board(data, [each for each in contenders if each.data == data])
        for data in dict.fromkeys(each.data for each in contenders)
    ]
    gates = [test for test in tests if test.verdict]
    met = sum(not test.reasons for test in gates)
    verdict = f"{met} of {counted(len(gates), 'gates')} met." if gates else "the plan has no gates."
    names = ", ".join(dict.fromkeys(test.run for test in failed))
    verdict = f"FAILED for {names}: {verdict}" if failed else f"PASSED: {verdict}"
    values = {
        "title": title,
        "verdict": verdict,
        "failed": failed,
        "tests": tests,
        "boards": boards,
    }
    links = {each.name: link(each.results.path, out) for each in contenders}
    write_text(out / "index.html", page.render("index.html", **values, links=links))
    lines = [f"  {test.run}: {test.reasons[0]}" for test in failed]
    lines += [
        f"  {test.run}: {answer.gate(test.verdict)}"
        for test in gates
        if test.verdict and test.verdict.within_interval
    ]
    return not failed, printable("\n".join([verdict, *lines]))


def withdraw(out: Path) -> None:
    """Remove what an earlier launch published, so that its verdict cannot pass for a later one's."""
    cards = RunFolder(out).own("cards").glob("*.json")
    for path in (out / "index.html", out / "junit.xml", *cards):
        path.unlink(missing_ok=True)


def publish_error(error: BaseException, out: Path) -> None:
    """Write a JUnit file that shows CI why the plan has no verdict."""
    counts = {"tests": "1", "failures": "0", "errors": "1"}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name="plan")
    case = ElementTree.SubElement(suite, "testcase", classname="plan", name="the plan must run")
    ElementTree.SubElement(
        case, "error", type=type(error).__name__, message=public_error(str(error))
    )
    _write_xml(root, out)


def _board(data: str, contenders: Sequence[Contender]) -> dict[str, object]:
    figures = {each.name: dict(_ranked_figures(each.results.summary)) for each in contenders}
    columns = list(dict.fromkeys(name for own in figures.values() for name in own))
    # The first column is the hardest test that every contender has had.
    columns.sort(key=lambda name: any(name not in own for own in figures.values()))

    def rank(contender: Contender) -> tuple[float, ...]:
        own = figures[contender.name]
        return contender.status == "FAULTY", *(-round(own.get(name) or 0, 3) for name in columns)

    runs = [each.results for each in contenders]
    summaries = {each.name: each.results.summary for each in contenders}
    return {
        "data": data,
        "columns": columns,
        "rows": [
            (each, [percent(figures[each.name].get(name)) for name in columns])
            for each in sorted(contenders, key=rank)
        ],
        "verdicts": verdicts(runs),
        "attacks": paper_table(
            list(summaries.values()), list(summaries), "AP", not differences(runs)
        ),
        "runs": summaries,
    }


def _ranked_figures(summary: Summary) -> Iterator[tuple[str, float | None]]:
    access = ", black-box" if summary.is_black_box else ""  # another threat model, so other columns
    for row in reversed(summary.worst_attacks):
        yield f"mAP at {row.budget}{access}", row.metrics["AP"]
    for row in summary.unbudgeted_attacks:
        yield f"mAP under {row.label}{access}", row.metrics["AP"]
    if summary.corruptions and summary.corruptions.mPC is not None:
        yield from {"mPC": summary.corruptions.mPC, "rPC": summary.corruptions.rPC}.items()
    elif worst := strongest(summary.corruption_rows):
        yield "mAP, worst corruption", worst.metrics["AP"]
    yield "clean mAP", summary.clean["AP"]
    yield f"clean recall at {summary.threshold:g}", summary.clean_row.figure("recall")[0]


def _card(contender: Contender, out: Path) -> dict[str, Any]:
    summary = contender.results.summary

    def figures(row: Row) -> dict[str, object]:
        values = {
            name: row.figure(name)[0] for name in ("AP", "precision", "recall", "false_alarms")
        }
        return values | {"interval": row.interval, "faults": list(map(in_words, row.faults))}

    def picked(source: object, *names: str) -> dict[str, object]:
        return {name: getattr(source, name, None) for name in names}

    return {
        "name": contender.name,
        "passed": not any(test.reasons for test in contender.tests),
        "folder": contender.results.path.relative_to(out).as_posix(),
        **picked(summary.settings, "model", "weights_sha256", "defenses", "images"),
        "data": summary.data.source,
        "threat_model": answer.threat_model(summary),
        "threshold": summary.threshold,
        "clean": figures(summary.clean_row),
        "worst_attacks": [
            picked(row, "eps", "norm", "spec", "unaware", "gradients") | figures(row)
            for row in summary.worst_attacks
        ],
        **picked(summary.corruptions, "mPC", "rPC"),
        "gates": contender.results["gates"],
        "notes": [*answer.notes(summary), *answer.warnings(summary)],
        "versions": summary.versions,
    }


def _write_junit(title: str, contenders: Sequence[Contender], out: Path) -> None:
    def counts(tests: Sequence[Test]) -> dict[str, str]:
        failures = sum(bool(each.reasons) for each in tests)
        return {"tests": str(len(tests)), "failures": str(failures), "errors": "0"}

    every_test = [test for each in contenders for test in each.tests]
    root = ElementTree.Element("testsuites", counts(every_test), name=title)
    for each in contenders:
        suite = ElementTree.SubElement(
            root, "testsuite", counts(each.tests), name=each.name, skipped="0"
        )
        for test in each.tests:
            case = ElementTree.SubElement(suite, "testcase", classname=each.name, name=test.title)
            if test.reasons:
                failure = ElementTree.SubElement(
                    case, "failure", type="gate", message=test.reasons[0]
                )
                failure.text = "\n".join(test.reasons)
        caveats = answer.caveats(each.results.summary)
        ElementTree.SubElement(suite, "system-out").text = "\n".join(caveats)
    _write_xml(root, out)


def _write_xml(root: ElementTree.Element, out: Path) -> None:
    ElementTree.indent(root)
    text = printable(ElementTree.tostring(root, "unicode"))  # XML allows no control codes
    write_text(out / "junit.xml", f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n')
