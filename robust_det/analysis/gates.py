"""Judges a run by its gates. A gate with nothing to judge fails, as does any gate on a faulty run."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, Protocol

from robust_det.analysis.grades import grade_of_all, limits_of_all, of_type, worst_cases
from robust_det.analysis.percent import beside_limit
from robust_det.core.corruptions import COCO_C
from robust_det.core.messages import listed
from robust_det.core.registry import did_you_mean
from robust_det.core.shapes import SHAPE_NAMES, IouType
from robust_det.core.specs import format_eps
from robust_det.runs.gates import OF_ALL_CORRUPTIONS, Gate, Verdict
from robust_det.runs.results import Row, Summary
from robust_det.runs.schema import CLEAN, Job

WITHIN_INTERVAL = (
    "The limit lies within the 95% interval of a figure that it judges, "
    "so other images could give the other verdict."
)
NO_LABELS = (
    "the data has no labels, and a gate on the model's own detections cannot tell whether they are "
    "right; give the labels as --data, or ask for such a gate with --truth clean"
)
_GROUPS = {"attack": "attacks", "corruption": "corruptions"}
_PLACES = {
    CLEAN: "on clean images",
    "attacks": "under every attack",
    "corruptions": "under every corruption",
}


class _Uncertain(Protocol):
    @property
    def interval(self) -> list[float] | None: ...


class _Figure(NamedTuple):
    row: str
    value: float | None
    interval: list[float] | None


def judge(gate: Gate, summary: Summary) -> Verdict:
    """Compare each figure that the gate covers with its limit."""
    title = _title(gate, summary)
    figures = []
    if gate.iou_type in ("bbox", *summary.iou_types):
        summary = of_type(summary, gate.iou_type)
        figures = sorted(_figures(gate, summary), key=lambda figure: figure.value or 0)
    if not figures:
        reason = f"the run has no figure for the gate: {title}"
        return Verdict(gate, title, False, None, None, [reason], grade=grade_of_all(summary, []))
    short = [
        figure for figure in figures if figure.value is None or figure.value < gate.at_least - 1e-12
    ]
    objections = [*summary.faults, *_objections_to_truth(gate, summary)]
    if gate.iou_type != "bbox" and not objections:  # its figure has faults of its own
        covered = [row for row in summary.rows if covers(gate, row)]
        objections = list(dict.fromkeys(fault for row in covered for fault in row.faults))
    reasons = [_shortfall(figure, gate) for figure in short] + objections
    cases = worst_cases(row for row in summary.attacks if covers(gate, row))
    return Verdict(
        gate,
        title,
        passed=not reasons,
        value=figures[0].value,
        row=figures[0].row,
        reasons=reasons,
        within_interval=not objections and is_within_interval(gate.at_least, figures, short),
        grade=grade_of_all(summary, cases),
        limits=limits_of_all(cases),
    )


def is_within_interval(
    limit: float, figures: Sequence[_Uncertain], short: Sequence[_Uncertain]
) -> bool:
    """Check whether other images could give the other verdict. `short` are the figures that fail."""

    def is_close(figure: _Uncertain) -> bool:
        low, high = figure.interval or (0, 0)
        return low < limit <= high

    return all(map(is_close, short)) if short else any(map(is_close, figures))


def _title(gate: Gate, summary: Summary) -> str:
    """Put a gate into words, such as "AP must be at least 25 under every attack at 4/255"."""
    parts = [f"{gate.figure} must be at least {100 * gate.at_least:g}"]
    if gate.under:
        parts.append(_PLACES.get(gate.under, f"under {gate.under}"))
    elif gate.eps:
        parts.append(_PLACES["attacks"])
    elif gate.metric not in OF_ALL_CORRUPTIONS:
        parts.append("in every row" if len(summary.rows) > 1 else _PLACES[CLEAN])
    if gate.eps:
        parts.append(f"at {format_eps(gate.eps, summary.settings.norm)}")
    if gate.metric in ("recall", "precision"):
        parts.append(f"(at score {summary.threshold:g})")
    if not (gate.under or gate.eps) and summary.attacks != summary.ap_attacks:
        parts.append("except min-eps")
    return " ".join(parts)


def _shortfall(figure: _Figure, gate: Gate) -> str:
    if figure.value is None:
        return f"the row {figure.row} has no {gate.figure}"
    value = beside_limit(figure.value, gate.at_least)
    return f"the row {figure.row} has {gate.figure} {value}, under {100 * gate.at_least:g}"


def _objections_to_truth(gate: Gate, summary: Summary) -> Iterator[str]:
    if not (summary.data.labelled or summary.truth_asked):
        yield NO_LABELS
    if (unmatched := summary.data.unmatched) and gate.class_name is None:
        yield (
            f"the model has no class for {listed(unmatched)}, so the figure leaves out their "
            f"objects; pair them with --label-map, or leave them out with --label-map '{unmatched[0]}='"
        )


def check_metric(gate: Gate, iou_types: Collection[IouType]) -> None:
    """Before any work, refuse a gate on masks or keypoints that the run does not score."""
    if gate.iou_type not in ("bbox", *iou_types):
        raise ValueError(
            f"a gate on {gate.metric} needs a model and labels that both have "
            f"{SHAPE_NAMES[gate.iou_type]}s, in a run that scores them"
        )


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
    elif not any(covers(gate, job) for job in jobs):
        others = {*_GROUPS.values(), *(job.name for job in jobs)}
        hint = "" if gate.under in others else did_you_mean(gate.under or "", others)
        where = " at ".join(filter(None, [gate.under or "attacks", format_eps(gate.eps, norm)]))
        raise ValueError(
            f"nothing in this run falls under the gate on {gate.figure} under {where}.{hint} "
            "Add the attack, eps or corruption, or change the gate."
        )


def covers(gate: Gate, row: Job | Row) -> bool:
    """Check whether a gate judges this row by itself. One on mPC or rPC judges no single row."""
    # min-eps has no single budget, so no meaningful AP.
    if row.kind not in _GROUPS or gate.metric in OF_ALL_CORRUPTIONS:
        return False
    group = CLEAN if row.key == CLEAN else _GROUPS[row.kind]
    at_eps = gate.eps is None or abs(gate.eps - (row.eps or 0)) < 1e-5
    return at_eps and gate.under in (None, group, row.name, row.spec)


def _figures(gate: Gate, summary: Summary) -> Iterator[_Figure]:
    metric = gate.metric.removeprefix(f"{SHAPE_NAMES.get(gate.iou_type)}_")
    for row in summary.rows:
        if covers(gate, row):
            yield _Figure(row.title, *row.figure(metric, gate.class_name))
    corruptions = summary.corruptions
    if metric in OF_ALL_CORRUPTIONS and corruptions and corruptions.mPC is not None:
        means = corruptions.per_class.get(gate.class_name) if gate.class_name else corruptions
        interval = corruptions.interval if gate.figure == "mPC" else None
        yield _Figure("COCO-C", getattr(means, gate.metric, None), interval)
