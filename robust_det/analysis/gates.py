"""Judges a run by its gates. A gate with nothing to judge fails, as does any gate on a faulty run."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from robust_det.analysis.checks import INVALIDATING
from robust_det.core.corruptions import COCO_C
from robust_det.core.messages import listed
from robust_det.core.registry import did_you_mean
from robust_det.core.specs import format_eps
from robust_det.runs.gates import OF_ALL_CORRUPTIONS, Gate, Verdict
from robust_det.runs.notes import Note
from robust_det.runs.results import Row, Summary
from robust_det.runs.schema import CLEAN, Job

_GROUPS = {"attack": "attacks", "corruption": "corruptions"}


class _Figure(NamedTuple):
    row: str
    value: float | None
    interval: list[float] | None


def judge(gate: Gate, summary: Summary) -> Verdict:
    title = Note(
        "gate",
        figure=gate.figure,
        at_least=gate.at_least,
        under="COCO-C" if gate.metric in OF_ALL_CORRUPTIONS else gate.under,
        eps=format_eps(gate.eps, summary.settings.norm),
        threshold=summary.threshold if gate.metric in ("recall", "precision") else None,
        skips_min_eps=not (gate.under or gate.eps) and summary.attacks != summary.ap_attacks,
    )
    figures = sorted(_figures(gate, summary), key=lambda each: each.value or 0)
    short = [each for each in figures if each.value is None or each.value < gate.at_least - 1e-12]
    reasons = [
        Note("no figure", row=row, figure=gate.figure)
        if value is None
        else Note("under gate", row=row, figure=gate.figure, value=value, at_least=gate.at_least)
        for row, value, _ in short
    ]
    faults = invalidations(summary) if figures else [Note("nothing to judge", gate=title)]
    if (unmatched := summary.data.unmatched) and gate.class_name is None:
        faults.append(Note("unmatched classes", names=unmatched, first=unmatched[0]))

    def is_close(figure: _Figure) -> bool:
        low, high = figure.interval or (0, 0)
        return low < gate.at_least <= high

    is_unsure = not faults and (all(map(is_close, short)) if short else any(map(is_close, figures)))
    row, lowest, _ = figures[0] if figures else (None, None, None)
    return Verdict(gate, title, not (reasons or faults), lowest, row, reasons + faults, is_unsure)


def invalidations(summary: Summary, checks: Collection[str] = INVALIDATING) -> list[Note]:
    """Return the reasons why the run's figures are invalid."""
    failed = (check for check in summary.checks if check.passed is False)
    return [check.message for check in failed if check.name in checks]


def check_gate(gate: Gate, jobs: Sequence[Job], classes: Collection[str], norm: str) -> None:
    """Before any work, refuse a gate that would have nothing to judge.

    Args:
        jobs: every job that the run will hold.
        classes: the names of the classes that have objects.
    """
    if gate.class_name is not None and gate.class_name not in classes:
        fix = did_you_mean(gate.class_name, classes) or f" Use {listed(sorted(classes), 20)}."
        raise ValueError(f"a gate names {gate.class_name!r}, of which no object is scored.{fix}")
    jobs = [Job(CLEAN, key=CLEAN), *(job for job in jobs if not job.member)]
    if gate.metric in OF_ALL_CORRUPTIONS:
        if not {(job.name, job.severity) for job in jobs} >= COCO_C:
            raise ValueError(
                f"a gate on {gate.metric} needs all 15 corruptions at 5 severities; "
                "ask for the corruption `all`"
            )
    elif not any(_covers(gate, job) for job in jobs):
        others = {*_GROUPS.values(), *(job.name for job in jobs)}
        hint = "" if gate.under in others else did_you_mean(gate.under or "", others)
        where = " at ".join(filter(None, [gate.under or "attacks", format_eps(gate.eps, norm)]))
        raise ValueError(
            f"nothing in this run falls under the gate on {gate.figure} under {where}.{hint} "
            "Add the attack, eps or corruption, or change the gate."
        )


def _covers(gate: Gate, row: Job | Row) -> bool:
    if row.kind not in _GROUPS:  # min-eps has no single budget, so no meaningful AP
        return False
    group = CLEAN if row.key == CLEAN else _GROUPS[row.kind]
    at_eps = gate.eps is None or abs(gate.eps - (row.eps or 0)) < 1e-5
    return at_eps and gate.under in (None, group, row.name, row.spec)


def _figures(gate: Gate, summary: Summary) -> Iterator[_Figure]:
    if gate.metric not in OF_ALL_CORRUPTIONS:
        for row in summary.rows:
            if _covers(gate, row):
                yield _Figure(row.title, *row.figure(gate.metric, gate.class_name))
    elif (corruptions := summary.corruptions) and corruptions.mPC is not None:
        means = corruptions.per_class.get(gate.class_name) if gate.class_name else corruptions
        interval = corruptions.interval if gate.figure == "mPC" else None
        yield _Figure("COCO-C", getattr(means, gate.metric, None), interval)
