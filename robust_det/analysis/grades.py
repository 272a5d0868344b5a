"""Decides what each figure is worth. Everything else only displays the grade.

robust: our AP descent, alone or in a suite, with the model's own gradients, run until it converged.
limited: the user asked for less, such as another attack, few steps, a source model or a black box.
faulty: the run gave less than was asked for, which a self-check has found.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from robust_det.analysis.checks import LEAST_CLEAN_AP50
from robust_det.analysis.job_kinds import summarise_corruptions
from robust_det.core.defaults import NOTICEABLE_AP
from robust_det.core.messages import counted
from robust_det.core.shapes import SHAPE_NAMES, IouType
from robust_det.runs.gates import Grade
from robust_det.runs.results import Row, Summary, WorstCase, shape_metrics, strongest
from robust_det.runs.schema import CLEAN, Job

FEWEST_STEPS = 30
"""A fixed number of steps must be at least this. A short schedule flattens out by its step size."""


def grade_run(summary: Summary, jobs: Mapping[str, Job]) -> None:
    """Grade each row, each eps and the whole run, by its self-checks and by what the attacks did."""
    summary.clean_details.faults = _faults(summary, [summary.clean_row])
    members = [member for row in summary.attacks for member in row.members or ()]
    for row in (*members, *summary.attacks):
        parts = row.members or [row]
        row.faults = _faults(summary, [row, *parts])
        row.limits = limits_of(
            [jobs[part.key] for part in parts],
            black_box=summary.black_box,
            source=summary.settings.source is not None,
            converged=row.converged,
        )
        row.grade = grade_of(row.faults, row.limits)
    for row in summary.corruption_rows:
        row.faults = _faults(summary, [row])
        row.grade = "faulty" if row.faults else None
    if summary.corruptions:
        summary.corruptions.faults = _faults(summary, summary.corruption_rows)
    for iou_type in summary.iou_types:
        _grade_shapes(summary, jobs, iou_type)
    _grade_whole(summary)


def _grade_shapes(summary: Summary, jobs: Mapping[str, Job], iou_type: IouType) -> None:
    """Grade each row's mask or keypoint figure, by what its attacks did about that similarity."""
    clean_ap50 = summary.clean[shape_metrics(iou_type)["AP50"]] or 0
    is_blind = clean_ap50 < LEAST_CLEAN_AP50
    faults = [f"next to no {SHAPE_NAMES[iou_type]}s are right on clean images"] if is_blind else []
    members = [member for row in summary.attacks for member in row.members or ()]
    for row in (summary.clean_row, *members, *summary.attacks, *summary.corruption_rows):
        figures = row.shapes[iou_type]
        figures.faults = row.faults + ([] if row.key == CLEAN else faults)
        figures.grade = "faulty" if figures.faults else None
        if row.key == CLEAN or row.kind == "corruption":
            continue
        parts = row.members or [row]
        figures.limits = limits_of(
            [jobs[part.key] for part in parts],
            black_box=summary.black_box,
            source=summary.settings.source is not None,
            converged=None,
            iou_type=iou_type,
        )
        # Only the rounds of a converging attack show whether this AP has stopped falling.
        descents = [part for part in parts if part.iou_type == iou_type and part.converges]
        is_settled = (
            any(part.converged for part in descents) or row.of_type(iou_type).ap <= NOTICEABLE_AP
        )
        if not (figures.limits or is_settled):
            figures.limits = ["not converged" if descents else "a fixed number of steps"]
        figures.grade = grade_of(figures.faults, figures.limits)


def of_type(summary: Summary, iou_type: IouType) -> Summary:
    """Return the summary with the AP and the grades of this IoU type in place of those of boxes."""
    if iou_type == "bbox":
        return summary
    clean = summary.clean_row.of_type(iou_type)
    figures = clean.shapes[iou_type]
    projected = replace(
        summary,
        clean=clean.metrics,
        clean_details=replace(
            summary.clean_details, interval=figures.interval, per_class=figures.per_class
        ),
        attacks=[row.of_type(iou_type) for row in summary.attacks],
    )
    if rows := [row.of_type(iou_type) for row in summary.corruption_rows]:
        projected.corruptions = summarise_corruptions(rows, clean)
    _grade_whole(projected)
    return projected


def _grade_whole(summary: Summary) -> None:
    summary.worst_cases = worst_cases(row for row in summary.attacks if row.eps)
    cases = summary.worst_cases or worst_cases(summary.attacks)
    summary.limits = limits_of_all(cases)
    summary.grade = grade_of_all(summary, cases)


def limits_of(
    jobs: Sequence[Job],
    *,
    black_box: bool,
    source: bool,
    converged: bool | None,
    iou_type: IouType = "bbox",
) -> list[str]:
    """Say in what way an attack falls short of a robust figure. `jobs` is it, or a suite's members."""
    if black_box:
        return ["a black box"]
    if source or any(job.source for job in jobs):
        return ["crafted on a source model"]
    if all(job.unaware for job in jobs):
        return ["crafted without the defense"]
    descents = [job for job in jobs if job.descends_ap and not job.unaware]
    if not descents:
        return ["another attack than AP descent"]
    descents = [job for job in descents if job.iou_type == iou_type]
    if not descents:
        attacked = "boxes" if iou_type == "bbox" else f"{SHAPE_NAMES[iou_type]}s"
        return [f"no attack on {attacked}"]
    longest = max(descents, key=_steps_from_one_start)
    if _steps_from_one_start(longest) < FEWEST_STEPS:
        if longest.restarts > 1:
            return [f"its steps are divided among {longest.restarts} restarts"]
        return [f"only {counted(longest.steps or 0, 'steps')}"]
    return ["not converged"] if converged is False else []


def _steps_from_one_start(job: Job) -> int:
    return (job.steps or FEWEST_STEPS) // job.restarts


def grade_of(faults: Sequence[str], limits: Sequence[str]) -> Grade:
    if faults:
        return "faulty"
    return "limited" if limits else "robust"


def worst_cases(rows: Iterable[Row]) -> list[WorstCase]:
    """Return the lowest AP of the rows at each eps, from the smallest eps up.

    It is robust if any attack at that eps is, since a lower AP is only closer to the truth. It is
    faulty if any is, since the attack that broke down may be the one that would have been the worst.
    """
    by_eps: dict[float, list[Row]] = {}
    for row in rows:
        by_eps.setdefault(row.eps or 0, []).append(row)
    cases = []
    for _, rivals in sorted(by_eps.items()):
        worst = strongest(rivals)
        assert worst is not None
        faults = _distinct(row.faults for row in rivals)
        # A defense-unaware attack beside the others is only their control.
        adaptive = [row for row in rivals if not row.unaware] or [worst]
        is_limited = all(row.limits for row in adaptive)
        limits = min(adaptive, key=lambda row: row.ap).limits if is_limited else []
        cases.append(WorstCase(worst.key, worst.eps, grade_of(faults, limits), limits, faults))
    return cases


def grade_of_all(summary: Summary, cases: Sequence[WorstCase]) -> Grade | None:
    """Grade a verdict on several figures of a run. Without attacks, only a fault gives a grade."""
    if not (cases or summary.faults):
        return None
    faults = summary.faults or _distinct(case.faults for case in cases)
    return grade_of(faults, limits_of_all(cases))


def limits_of_all(cases: Iterable[WorstCase]) -> list[str]:
    return _distinct(case.limits for case in cases)


def _faults(summary: Summary, rows: Sequence[Row]) -> list[str]:
    keys = {row.key for row in rows}
    return [check.fault for check in summary.checks if keys.intersection(check.rows)]


def _distinct(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(phrase for phrases in lists for phrase in phrases))
