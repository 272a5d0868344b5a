"""What a plan's runs come to: index.html, a JSON card for each model, and JUnit XML for CI."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from robust_det.core.files import write_json, write_text
from robust_det.core.specs import counted, format_eps
from robust_det.evaluation.access import could_only_ask
from robust_det.evaluation.checks import INVALIDATING
from robust_det.report import page, prose
from robust_det.report.answer import percent
from robust_det.report.comparison import differences, link, verdicts
from robust_det.report.entries import Stored, budgeted, corruption_rows, faults, worst_attacks
from robust_det.report.paper import paper_cells
from robust_det.report.results import Results
from robust_det.runs.folder import file_name

OUTPUTS = ("index.html", "junit.xml")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Entrant(NamedTuple):
    """One model behind one defense, on one data set."""

    name: str
    model: str  # the name of its card
    data: str
    results: Results


class Test(NamedTuple):
    """A gate, or the run's own soundness."""

    entrant: Entrant
    title: str
    reasons: list[str]  # none if it passed
    value: float | None = None


class Standing(NamedTuple):
    entrant: Entrant
    figures: dict[str, float | None]
    is_faulty: bool


def tests(entrant: Entrant) -> Iterator[Test]:
    results = entrant.results
    for verdict in results["gates"]:
        yield Test(entrant, verdict["title"], verdict["reasons"], verdict["value"])
    failed = (check for check in results["checks"] if check["passed"] is False)
    reasons = [check["message"] for check in failed if check["name"] in INVALIDATING]
    yield Test(entrant, "no image may fail, and every attack must work", reasons)


def publish(title: str, entrants: Sequence[Entrant], out: Path) -> tuple[str, list[Test]]:
    """Write the page, the cards and the XML. Returns the verdict in words, and the failed tests."""
    every = [test for entrant in entrants for test in tests(entrant)]
    failed = [test for test in every if test.reasons]
    for model in dict.fromkeys(entrant.model for entrant in entrants):
        own = [_card(entrant, out) for entrant in entrants if entrant.model == model]
        card = {"name": model, "plan": title, "passed": all(run["passed"] for run in own)}
        write_json(out / "cards" / f"{file_name(model)}.json", card | {"runs": own}, indent=1)
    write_text(out / "junit.xml", _junit(title, every))
    boards = [
        _board(data, [entrant for entrant in entrants if entrant.data == data], out)
        for data in dict.fromkeys(entrant.data for entrant in entrants)
    ]
    verdict = _verdict(entrants, failed)
    values = {"title": title, "verdict": verdict, "failed": failed, "tests": every}
    links = {each.name: link(each.results.path, out) for each in entrants}
    write_text(out / "index.html", page.render("index.html", **values, boards=boards, links=links))
    return verdict, failed


def _verdict(entrants: Sequence[Entrant], failed: Sequence[Test]) -> str:
    gates = [verdict["passed"] for each in entrants for verdict in each.results["gates"]]
    met = f"{sum(gates)} of {counted(len(gates), 'gate')} met" if gates else "the plan has no gates"
    if not failed:
        return f"PASSED: {met}."
    return f"FAILED for {', '.join(dict.fromkeys(test.entrant.name for test in failed))}: {met}."


def _board(data: str, entrants: Sequence[Entrant], out: Path) -> Stored:
    standings = list(map(_standing, entrants))
    columns = list(dict.fromkeys(name for each in standings for name in each.figures))
    # The first column is the hardest test that all have had.
    columns.sort(key=lambda name: any(name not in each.figures for each in standings))

    def rank(standing: Standing) -> tuple[float, ...]:
        return standing.is_faulty, *(-round(standing.figures.get(name) or 0, 3) for name in columns)

    standings.sort(key=rank)
    runs, names = [each.results for each in entrants], [each.name for each in entrants]
    rows = [
        {
            "name": each.entrant.name,
            "status": _status(each),
            "figures": [percent(each.figures.get(name)) for name in columns],
        }
        for each in standings
    ]
    return {
        "data": data,
        "columns": columns,
        "rows": rows,
        "verdicts": verdicts(runs),
        "attacks": paper_cells(runs, names, "AP", comparable=not differences(runs)),
        "runs": dict(zip(names, runs, strict=True)),
    }


def _standing(entrant: Entrant) -> Standing:
    results, figures = entrant.results, dict[str, float | None]()
    # Another threat model, and so other columns.
    asked = ", only asked" * could_only_ask(results["notes"], results["settings"]["source"])
    for entry in worst_attacks(results)[::-1]:
        budget = format_eps(entry["eps"], entry["norm"])
        figures[f"mAP at {budget}{asked}"] = entry["metrics"]["AP"]
    others = [each for each in budgeted(results) if not each["eps"]]
    figures |= {f"mAP under {each['spec']}{asked}": each["metrics"]["AP"] for each in others}
    if (rows := corruption_rows(results)) and results["corruptions"]["mPC"] is not None:
        figures |= {name: results["corruptions"][name] for name in ("mPC", "rPC")}
    elif rows:
        figures["mAP, worst corruption"] = min(each["metrics"]["AP"] or 0 for each in rows)
    figures["clean mAP"] = results["clean"]["AP"]
    point = results["clean_details"]["operating_point"]
    figures[f"clean recall at {point['threshold']:g}"] = point["recall"]
    every = results["clean_details"], *results["attacks"], *rows
    return Standing(entrant, figures, any(map(faults, every)))


def _status(standing: Standing) -> str:
    if standing.is_faulty:
        return "FAULTY"
    if any(test.reasons for test in tests(standing.entrant)):
        return "FAILED"
    return "passed" if standing.entrant.results["gates"] else "no gate"


def _card(entrant: Entrant, out: Path) -> Stored:
    results, settings = entrant.results, entrant.results["settings"]

    def figures(entry: Stored, metrics: Stored) -> dict[str, object]:
        point = entry["operating_point"]
        shipped = {name: point[name] for name in ("precision", "recall", "false_alarms")}
        return {
            "AP": metrics["AP"],
            "interval": entry["interval"],
            **shipped,
            "faults": faults(entry),
        }

    robust = [
        {name: entry[name] for name in ("eps", "norm", "spec", "unaware", "gradients")}
        | figures(entry, entry["metrics"])
        for entry in worst_attacks(results)
    ]
    return {
        "name": entrant.name,
        "passed": not any(test.reasons for test in tests(entrant)),
        "folder": results.path.relative_to(out).as_posix(),
        **{name: settings[name] for name in ("model", "weights_sha256", "defenses", "images")},
        "data": results["data"]["source"],
        "threat_model": prose.threat_model(results),
        "threshold": results["threshold"],
        "clean": figures(results["clean_details"], results["clean"]),
        "worst_attacks": robust,
        **{name: results.get("corruptions", {}).get(name) for name in ("mPC", "rPC")},
        "gates": results["gates"],
        "notes": [*prose.notes(results), *prose.warnings(results)],
        "versions": results["versions"],
    }


def _junit(title: str, every: Sequence[Test]) -> str:
    def counts(some: Sequence[Test]) -> dict[str, str]:
        return {"tests": str(len(some)), "failures": str(sum(bool(each.reasons) for each in some))}

    root = ElementTree.Element("testsuites", counts(every), name=title)
    for name in dict.fromkeys(test.entrant.name for test in every):
        own = [test for test in every if test.entrant.name == name]
        suite = ElementTree.SubElement(root, "testsuite", counts(own), name=name)
        for test in own:
            case = ElementTree.SubElement(suite, "testcase", classname=name, name=test.title)
            if test.reasons:
                failure = ElementTree.SubElement(case, "failure", message=test.reasons[0])
                failure.text = "\n".join(test.reasons)
        results = own[0].entrant.results
        caveats = [prose.threat_model(results), *prose.notes(results), *prose.warnings(results)]
        ElementTree.SubElement(suite, "system-out").text = "\n".join(caveats)
    ElementTree.indent(root)
    text = _NOT_IN_XML.sub(" ", ElementTree.tostring(root, "unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'
