"""Judges a run by its gates. A gate with nothing to judge fails, as does any on a faulty run."""

from collections.abc import Collection, Iterator, Sequence

from robust_det.core.corruptions import COCO_C
from robust_det.core.registry import did_you_mean
from robust_det.core.traits import Traits
from robust_det.evaluation.checks import INVALIDATING
from robust_det.runs.gates import OF_ALL_CORRUPTIONS, Gate, Verdict
from robust_det.runs.results import Entry, Figures, Metrics, Summary
from robust_det.runs.schema import CLEAN, Job

_CLEAN_PASS = Job(CLEAN, traits=Traits(gradients=False))
_NEEDS_ALL = "needs all 15 corruptions at 5 severities; ask for the corruption `all`"


def judge(gate: Gate, summary: Summary) -> Verdict:
    title = gate.title(summary.settings.norm)
    if gate.metric in ("recall", "precision"):
        title += f", at score {summary.threshold:g}"
    if not (gate.under or gate.eps) and any(entry.traits.minimal for entry in summary.attacks):
        title += ", but for a search of eps, which no gate judges"
    values = sorted(_values(gate, summary), key=lambda pair: pair[1] or 0)
    reasons = [
        f"{row} has no {gate.figure}"
        if value is None
        else f"{row} leaves {gate.figure} {_shown(value, gate)}, under {100 * gate.at_least:g}"
        for row, value in values
        if value is None or value < gate.at_least - 1e-12
    ]
    if not values:
        reasons.append(f"the run has no figure for the gate: {title}")
    reasons += invalidations(summary)
    row, lowest = values[0] if values else (None, None)
    return Verdict(gate, title, not reasons, lowest, row, reasons)


def invalidations(summary: Summary) -> list[str]:
    """Why the run's figures show nothing."""
    failed = (check for check in summary.checks if check.passed is False)
    return [check.message for check in failed if check.name in INVALIDATING]


def check_gate(gate: Gate, jobs: Sequence[Job], classes: Collection[str], norm: str) -> None:
    """Before any work, refuse a gate that would have nothing to judge.

    Args:
        jobs: all that the run will hold.
        classes: the names of those that have objects.
    """
    if gate.class_name is not None and gate.class_name not in classes:
        spelled = {name.lower(): name for name in classes}
        hint = did_you_mean(gate.class_name, spelled)
        close = next((name for low, name in spelled.items() if hint.endswith(f" {low}?")), None)
        mend = f"Did you mean {close}?" if close else f"Use {', '.join(sorted(classes)[:20])}."
        raise ValueError(f"a gate names {gate.class_name!r}, of which no object is scored. {mend}")
    jobs = [_CLEAN_PASS, *(job for job in jobs if not job.member)]
    if gate.metric in OF_ALL_CORRUPTIONS:
        held = {(job.name, job.options.get("severity")) for job in jobs if job.traits.corruption}
        if not held >= COCO_C:
            raise ValueError(f"a gate on {gate.metric} {_NEEDS_ALL}")
    elif not any(_covers(gate, job) for job in jobs):
        hint = did_you_mean(gate.under or "", {"attacks", "corruptions", *(j.name for j in jobs)})
        hint = hint if f" {gate.under}?" not in hint else ""
        raise ValueError(
            f'nothing in this run falls under the gate "{gate.title(norm)}".{hint} '
            "Add the attack, eps or corruption, or change the gate."
        )


def _covers(gate: Gate, row: Job | Entry) -> bool:
    if row.traits.minimal:  # its AP is of no one budget
        return False
    kind = CLEAN if row is _CLEAN_PASS else "corruptions" if row.traits.corruption else "attacks"
    at_eps = gate.eps is None or abs(gate.eps - (row.eps or 0)) < 1e-5
    return at_eps and gate.under in (None, kind, row.name, row.spec)


def _values(gate: Gate, summary: Summary) -> Iterator[tuple[str, float | None]]:
    if gate.metric in OF_ALL_CORRUPTIONS:
        if (corruptions := summary.corruptions) and corruptions.mPC is not None:
            means = corruptions.per_class.get(gate.class_name) if gate.class_name else corruptions
            yield "COCO-C", getattr(means, gate.metric, None)
        return
    if _covers(gate, _CLEAN_PASS):
        yield "the clean pass", _value(gate, summary.clean_details, summary.clean)
    for entry in summary.entries:
        if _covers(gate, entry):
            yield entry.title, _value(gate, entry, entry.metrics)


def _value(gate: Gate, figures: Figures, metrics: Metrics) -> float | None:
    if gate.metric in metrics:
        return figures.per_class.get(gate.class_name) if gate.class_name else metrics[gate.metric]
    point = figures.operating_point
    rates = point.per_class.get(gate.class_name) if point and gate.class_name else point
    return getattr(rates, gate.metric, None)


def _shown(value: float, gate: Gate) -> str:
    """With enough digits that it does not seem to reach the gate."""
    texts = (f"{100 * value:.{digits}f}" for digits in range(2, 12))
    return next(text for text in texts if float(text) < 100 * gate.at_least)
