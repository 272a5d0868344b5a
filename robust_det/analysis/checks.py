"""Self-checks for signs that an AP is too high because the attack failed.

Each check holds both its test and its sentences. When one with a `fault` fails, the run is faulty,
and so are the rows that its problems name.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from robust_det.analysis.percent import percent
from robust_det.core.defaults import NOTICEABLE_AP
from robust_det.core.messages import counted, listed
from robust_det.runs.results import Check, Row, Summary
from robust_det.runs.schema import Job

NO_GRADIENTS = "no gradients"
UNFAITHFUL = "the gradients are not those of the model's own call"

_OVERSHOOT = 0.03  # AP of a whole set wavers a little, since each image keeps its own best step
LEAST_CLEAN_AP50 = 0.05
_GREAT_RESIZE = 4

Resampled = Mapping[str, np.ndarray]  # each row's AP on the same resamples of the images


class _Problem(NamedTuple):
    sentence: str
    rows: Sequence[Row] = ()  # those whose figures it spoils


def self_checks(summary: Summary, jobs: Mapping[str, Job], resampled: Resampled) -> list[Check]:
    """Run every check. `jobs` has each row's job, by its key."""
    return [
        _failures(summary),
        _clean(summary),
        _access(summary, jobs),
        _fidelity(summary),
        GRADIENTS.run(summary.single_attacks),
        MASKING.run(summary.single_attacks),
        EFFECT.run(summary.attacks),
        BUDGET.run(summary.single_attacks),
        _convergence(summary),
        _weaker_attacks(summary, resampled),
        _rising_eps(summary, resampled),
        _repeatability(summary),
        *_source(summary, jobs),
    ]


def _result(name: str, problems: Sequence[_Problem], if_passed: str, fault: str = "") -> Check:
    if not problems:
        return Check(name, True, if_passed)
    message = " ".join(problem.sentence for problem in problems if problem.sentence)
    rows = [row.key for problem in problems for row in problem.rows]
    return Check(name, False, message, fault, rows if fault else [])


def _failures(summary: Summary) -> Check:
    problems = []
    corruptions = [row for row in summary.corruption_rows if row.failed]
    for row in (summary.clean_row, *summary.single_attacks, *corruptions[:1]):
        if row.failed:
            sentence = (
                f"{len(row.failed)} of {counted(summary.images, 'images')} failed in the row "
                f"{row.title}, and count as all missed. The first is {row.failed[0].image} "
                f"({row.failed[0].error}). The same command tries them again."
            )
            problems.append(_Problem(sentence, [row]))
    if others := corruptions[1:]:
        sentence = f"Images failed in {counted(len(others), 'more corruptions')}."
        problems.append(_Problem(sentence, others))
    if summary.clean_details.failed:  # every other figure is read against the clean one
        problems.append(_Problem("", summary.rows))
    if summary.unfinished:
        problems.append(_Problem(f"Not finished, and so left out: {listed(summary.unfinished)}."))
    return _result("failures", problems, "Every image was scored.", "images failed")


def _clean(summary: Summary) -> Check:
    """Check that the model works on the clean images, or else an attack has nothing to lower."""
    ap50 = summary.clean["AP50"]
    if ap50 is None or len(summary.clean_details.failed) == summary.images:
        return Check("clean", None, "No object was scored.")
    problems = []
    if ap50 < LEAST_CLEAN_AP50:
        sentence = (
            f"The clean AP50 is only {percent(ap50)}, so the attacked figures do not show "
            f"robustness. {' '.join(_causes_of_low_ap(summary))}"
        )
        problems.append(_Problem(sentence, summary.rows[1:]))
    if_passed = "The model detects objects on the clean images."
    return _result("clean", problems, if_passed, "the model finds next to nothing on clean images")


def _causes_of_low_ap(summary: Summary) -> list[str]:
    causes = []
    if summary.weights is None:
        causes.append("The weights are random.")
    if (located := summary.clean_details.located or 0) > 0.2:
        causes.append(
            f"{located:.0%} of the objects have a detection of another class on them, so the "
            "classes may be mismatched (see --classes and --label-map)."
        )
    scale = summary.adaptation.scale
    if (factor := max(scale, 1 / scale)) >= _GREAT_RESIZE:
        verb = "enlarges" if scale > 1 else "shrinks"
        causes.append(
            f"The model {verb} the images {factor:.0f}-fold (see --min-size and --max-size)."
        )
    return causes or [
        "Look for mismatched classes, labels of other images, or other weights, another input "
        "size or another pixel range than in training."
    ]


def _access(summary: Summary, jobs: Mapping[str, Job]) -> Check:
    """Check that no attack stood in for a stronger one that the user had asked for."""
    if not summary.attacks:
        return Check("access", None, "No attack was run.")
    problems = []
    if summary.adaptation.blocked:
        sentence = (
            "No gradient reaches the image through the model's own code. The run fell back on "
            "black-box attacks, and on transfer from the detector inside it (defense-unaware), so "
            "the true figure may be far lower. Keep that code in torch, or ask for less with "
            "--black-box and a new --out."
        )
        problems.append(_Problem(sentence, summary.attacks))
    elif rows := [row for row in summary.attacks if jobs[row.key].fallback]:
        names = listed(dict.fromkeys(row.label for row in rows))
        sentence = (
            f"The model does not give the gradients that AP descent needs, so the run fell back on "
            f"{names}, and the true figure may be far lower. To accept a weaker attack, give "
            "--black-box, or name it with --attack."
        )
        problems.append(_Problem(sentence, rows))
    return _result("access", problems, "No attack fell back on a weaker one.", NO_GRADIENTS)


def _source(summary: Summary, jobs: Mapping[str, Job]) -> list[Check]:
    """Fail the rows whose images come from a faulty attack in another run. Other runs lack this check."""
    problems = [
        _Problem(f"{row.title} was faulty on the source model ({', '.join(faults)}).", [row])
        for row in summary.attacks
        if (faults := jobs[row.key].source_faults)
    ]
    return [_result("source", problems, "", "a faulty attack on the source")] if problems else []


def _fidelity(summary: Summary) -> Check:
    if summary.adaptation.faithful is None:
        return Check("fidelity", None, "No gradient was compared with the model's own call.")
    problems = []
    if not summary.adaptation.faithful:
        sentence = (
            "The pass that gradients came from does not give the model's own detections, so the "
            "attacks aimed at something else. Write an Adapter, and try it with check_adapter."
        )
        problems.append(_Problem(sentence, [row for row in summary.attacks if row.gradients]))
    if_passed = "Gradients came from a pass that gives the model's own detections."
    return _result("fidelity", problems, if_passed, UNFAITHFUL)


class _RowCheck(NamedTuple):
    """A check of each attack by itself.

    Args:
        failures: counts what is wrong with a row, or gives None where the check does not apply.
        if_failed: a template, which gets the `row`, and that count as so many `images`.
    """

    name: str
    failures: Callable[[Row], int | None]
    if_not_run: str
    if_passed: str
    if_failed: str
    fault: str = ""

    def run(self, rows: Sequence[Row]) -> Check:
        counts = list(map(self.failures, rows))
        if all(count is None for count in counts):
            return Check(self.name, None, self.if_not_run)
        problems = [
            _Problem(self.if_failed.format(row=row, images=counted(count, "images")), [row])
            for row, count in zip(rows, counts, strict=True)
            if count
        ]
        return _result(self.name, problems, self.if_passed, self.fault)


GRADIENTS = _RowCheck(
    "gradients",
    lambda row: row.nan_gradients + row.zero_gradients if row.gradients else None,
    if_not_run="No attack took a gradient.",
    if_passed="No gradient was NaN or zero.",
    if_failed="The gradients of {row.title} were {row.nan_gradients} NaN and {row.zero_gradients} "
    "zero out of {row.gradients}, so its AP does not show robustness. Look for a step that rounds "
    "or detaches, and try --attack square.",
    fault="NaN or zero gradients",
)
MASKING = _RowCheck(
    "masking",
    lambda row: row.masked,
    if_not_run="No gradient was compared with the objective's change.",
    if_passed="No sign of gradient masking.",
    if_failed="The gradient of {row.title} is masked: a step along it did no better than noise, or "
    "not what it predicts. That AP does not show robustness. Make the step that hides the gradient "
    "differentiable, or use --attack square or --source-model.",
    fault="masked gradients",
)
EFFECT = _RowCheck(
    "effect",
    lambda row: not row.has_effect,
    if_not_run="No attack was run.",
    if_passed="Every attack changed pixels.",
    if_failed="{row.title} changed no pixel of any image with a detected object, so its AP does "
    "not show robustness. Look for steps under half an 8-bit level, or an objective that does no harm.",
    fault="no pixel changed",
)
BUDGET = _RowCheck(  # no fault, since the figure is that of the clipped attack
    "budget",
    lambda row: row.over_budget,
    if_not_run="No attack was run.",
    if_passed="Every attack stayed within its budget and the pixel range.",
    if_failed="{row.title} left its budget or the pixel range on {images}, which were clipped back.",
)


def has_converged(row: Row) -> bool | None:
    """Judge an attack with a fixed number of steps by its curve, or a suite by its best member's."""
    if best := min(_iterative(row.members or []), key=lambda member: member.ap, default=None):
        return best.converged and not _has_overshot(row)
    values = row.objective_by_step or []
    if row.ap_by_step:
        has_levelled_off = _late_gain(row.ap_by_step) <= NOTICEABLE_AP and not _has_overshot(row)
    elif len(values) > 2:
        usual_gain = (values[-1] - values[0]) / (len(values) - 1)
        has_levelled_off = not values[-1] - values[-2] > usual_gain / 2 > 0
    else:
        return None
    return has_levelled_off or row.ap <= NOTICEABLE_AP


def _convergence(summary: Summary) -> Check:
    """Check that at each eps the strongest attack of several steps had converged."""
    measured = [row for row in _iterative(summary.attacks) if row.converged is not None]
    if not measured:
        return Check("convergence", None, "This needs an attack of several steps.")
    converged_at = {row.eps for row in measured if row.converges and row.converged}
    problems = [
        _Problem(_lack_of_convergence(row))
        for row in _strongest_by_eps(measured).values()
        if not row.converged and row.eps not in converged_at
    ]
    return _result(
        "convergence", problems, "AP had stopped falling. Another attack may leave less."
    )


def _lack_of_convergence(row: Row) -> str:
    if row.converges:
        return (
            f"{row.title} reached its limit of steps while AP was still falling. Give it more with "
            "--steps, such as 500."
        )
    if _has_overshot(row):
        return (
            f"{row.title} left {percent(row.ap)} AP, but had reached {percent(_lowest_ap(row))} at "
            "an earlier step, so the true figure is at most that."
        )
    if row.ap_by_step:
        points = percent(_late_gain(row.ap_by_step))
        evidence = f": the last fifth of its steps took off {points} points of AP"
    else:
        evidence = " in its last steps"
    return f"{row.title} was still improving{evidence}. More steps would leave less AP."


def _late_gain(curve: Sequence[float]) -> float:
    """Return the AP that the last fifth of the steps took off."""
    steps = max((len(curve) - 1) // 5, 1)
    return max(curve[-1 - steps] - curve[-1], 0)


def _lowest_ap(row: Row) -> float:
    curves = [single.ap_by_step or [] for single in row.members or [row]]
    return min([row.ap, *(ap for curve in curves for ap in curve)])


def _has_overshot(row: Row) -> bool:
    return row.ap - _lowest_ap(row) > _OVERSHOOT


def _weaker_attacks(summary: Summary, resampled: Resampled) -> Check:
    """Check that no baseline beats the best iterative attack, which is a sign of poor gradients."""
    singles = _scored(summary.single_attacks)
    strongest = _strongest_by_eps(_iterative(singles))
    rivals = [row for row in singles if row.traits.baseline or row.unaware]
    pairs = [(weak, strongest[weak.eps]) for weak in rivals if weak.eps in strongest]
    if not pairs:
        needs = "This needs fgsm, noise or square beside an iterative attack; auto has them all."
        return Check("weaker attacks", None, needs)
    problems = []
    for weak, strong in pairs:
        if _beats(weak, strong, resampled):
            sentence = (
                f"{weak.title} left {percent(weak.ap)} AP, less than the {percent(strong.ap)} of "
                f"{strong.label}, so the gradients mislead that attack, or it has too few steps."
            )
            problems.append(_Problem(sentence, [strong]))
    names = listed(dict.fromkeys(weak.label for weak, _ in pairs))
    if_passed = f"The iterative attack was not beaten by {names}."
    return _result("weaker attacks", problems, if_passed, "beaten by a weaker attack")


def _rising_eps(summary: Summary, resampled: Resampled) -> Check:
    """Check that the strongest attack at each eps left no more AP than it did at a smaller one."""
    attacks = [row for row in _scored(summary.attacks) if row.eps and not row.unaware]
    attacks = [row for row in attacks if row.iou_type == "bbox"]
    pairs = [
        (small, large)
        for large in _strongest_by_eps(attacks).values()
        for small in attacks
        if small.label == large.label and (small.eps or 0) < (large.eps or 0)
    ]
    if not pairs or summary.settings.source:
        return Check("rising eps", None, "This needs two values of eps, on the model itself.")
    problems = []
    for small, large in pairs:
        if _beats(small, large, resampled):
            sentence = (
                f"{large.title} left {percent(large.ap)} AP, more than the {percent(small.ap)} at "
                f"{small.budget}, so the attack fails at the larger budget."
            )
            problems.append(_Problem(sentence, [large]))
    if_passed = "AP did not rise noticeably with eps."
    return _result("rising eps", problems, if_passed, "more AP than at a smaller eps")


def _repeatability(summary: Summary) -> Check:
    if (draws := summary.adaptation.scored_draws) > 1:
        message = f"Randomness was found, and averaged over {draws} samples."
        return Check("repeatability", True, message)
    if len(summary.clean_details.failed) == summary.images:
        return Check("repeatability", None, "No image was scored.")
    problems = []
    if not summary.clean_details.repeatable:
        sentence = (
            "The model gave different detections for the same image, though it had not seemed "
            "random, so each figure is a single sample. Look for state that it keeps between calls."
        )
        problems.append(_Problem(sentence, summary.rows))
    if_passed = "The model gave the same detections twice."
    return _result("repeatability", problems, if_passed, "detections that do not repeat")


def _scored(rows: Sequence[Row]) -> list[Row]:
    """Leave out crashed attacks, which leave no detections and must not pass for strong ones."""
    return [row for row in rows if row.metrics["AP"] is not None and not row.failed]


def _iterative(rows: Sequence[Row]) -> list[Row]:
    """Return the attacks that follow the defended model's gradient, at one eps, for several steps.

    What is crafted on a source model may do little, and no gradient is to blame for that.
    """
    adaptive = [row for row in _scored(rows) if row.gradients and not row.unaware]
    adaptive = [row for row in adaptive if not row.source]
    return [
        row for row in adaptive if row.eps and not row.traits.baseline and row.iou_type == "bbox"
    ]


def _strongest_by_eps(rows: Sequence[Row]) -> dict[float | None, Row]:
    return {row.eps: row for row in sorted(rows, key=lambda row: -row.ap)}


def _beats(low: Row, high: Row, resampled: Resampled) -> bool:
    """Check that one row's AP is lower by a noticeable margin, and in nine of ten resamples."""
    low_aps = resampled[low.key]
    high_aps = resampled[high.key]
    are_paired = len(low_aps) == len(high_aps) > 0
    is_steady = not are_paired or np.mean(low_aps < high_aps) >= 0.9
    return bool(is_steady and high.ap - low.ap > NOTICEABLE_AP)
