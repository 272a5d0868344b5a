"""Decides what each figure is worth. Everything else only displays the grade.

robust: our AP descent, alone or in a suite, with the model's own gradients, run until it converged.
limited: the user asked for less, such as another attack, few steps, a source model or a black box.
faulty: the run gave less than was asked for, which a self-check has found.
"""

from collections.abc import Iterable, Mapping, Sequence

from robust_det.core.messages import counted
from robust_det.runs.gates import Grade
from robust_det.runs.results import Row, Summary, WorstCase, strongest
from robust_det.runs.schema import Job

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
    summary.worst_cases = worst_cases(row for row in summary.attacks if row.eps)
    cases = summary.worst_cases or worst_cases(summary.attacks)
    summary.limits = limits_of_all(cases)
    summary.grade = grade_of_all(summary, cases)


def limits_of(
    jobs: Sequence[Job], *, black_box: bool, source: bool, converged: bool | None
) -> list[str]:
    """Say in what way an attack falls short of a robust figure. `jobs` is it, or a suite's members."""
    if black_box:
        return ["a black box"]
    if source:
        return ["crafted on a source model"]
    if all(job.unaware for job in jobs):
        return ["crafted without the defense"]
    descents = [job for job in jobs if job.descends_ap and not job.unaware]
    if not descents:
        return ["another attack than AP descent"]
    steps = max(job.steps or FEWEST_STEPS for job in descents)
    if steps < FEWEST_STEPS:
        return [f"only {counted(steps, 'steps')}"]
    return ["not converged"] if converged is False else []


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
        limits_by_row = [row.limits for row in rivals if not row.unaware] or [worst.limits]
        limits = _distinct(limits_by_row) if all(limits_by_row) else []
        cases.append(WorstCase(worst.key, worst.eps, grade_of(faults, limits), limits, faults))
    return cases


def grade_of_all(summary: Summary, cases: Sequence[WorstCase]) -> Grade | None:
    """Grade a verdict on several figures of a run. Without attacks, only a fault gives a grade."""
    if not (cases or summary.faults):
        return None
    return grade_of(summary.faults, limits_of_all(cases))


def limits_of_all(cases: Iterable[WorstCase]) -> list[str]:
    return _distinct(case.limits for case in cases)


def _faults(summary: Summary, rows: Sequence[Row]) -> list[str]:
    keys = {row.key for row in rows}
    return [check.fault for check in summary.checks if keys.intersection(check.rows)]


def _distinct(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(phrase for phrases in lists for phrase in phrases))
