"""Self-checks for signs that a robust AP is too high because the attack failed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import permutations

import numpy as np

from robust_det.runs.notes import Note
from robust_det.runs.results import Check, Row, Summary

INVALIDATING = ("failures", "gradients", "masking", "effect", "fidelity")
"""A run that fails one of these fails every gate."""

_NOTICEABLE = 0.01  # one point of AP
_OVERSHOOT = 0.03  # AP of a whole set wavers a little, since each image keeps its own best step
_LEAST_CLEAN_AP50 = 0.05
_GREAT_RESIZE = 4

Resampled = Mapping[str, np.ndarray]  # each row's AP on the same resamples of the images


def self_checks(summary: Summary, resampled: Resampled, rejected: Sequence[str]) -> list[Check]:
    """Run every check. `rejected` names the records that are damaged or out of place."""
    attacks = summary.single_attacks
    # A crashed attack leaves no detections, and must not pass for a strong one.
    scored = [each for each in attacks if each.metrics["AP"] is not None and not each.failed]
    adaptive = [each for each in scored if not each.unaware]
    iterative = [
        each for each in adaptive if each.gradients and each.eps and not each.traits.baseline
    ]
    strongest = {each.eps: each for each in sorted(iterative, key=lambda each: -each.ap)}
    suites = [row for row in summary.attacks if row.members and not row.failed]
    damaged = [Note("records left out", count=len(rejected), first=each) for each in rejected[:1]]
    masked = [Note("masked", attack=each.title) for each in attacks if each.masked]
    over_budget = [
        Note("over budget", attack=each.title, count=each.over_budget)
        for each in attacks
        if each.over_budget
    ]
    unchanged = [
        Note("no effect", attack=each.title)
        for each in summary.attacks
        if Note("no pixel changed") in each.faults
    ]
    faithful, is_scored = summary.adaptation.faithful, summary.clean["AP50"] is not None
    is_scored &= len(summary.clean_details.failed) < summary.images
    return [
        _check("failures", _failures(summary)),
        _check("records", damaged),
        _check("clean", _clean(summary) if is_scored else (), is_scored),
        _check("fidelity", [] if faithful else [Note("unfaithful")], faithful is not None),
        _check("gradients", _bad_gradients(attacks), any(each.gradients for each in attacks)),
        _check("masking", masked, any(each.masked is not None for each in attacks)),
        _check("effect", unchanged, bool(attacks)),
        _check("budget", over_budget, bool(attacks)),
        _convergence(list(strongest.values())),
        _weaker_attacks(scored, strongest, resampled),
        _rising_eps([*adaptive, *suites], resampled),
        _repeatability(summary),
    ]


def _check(name: str, problems: Iterable[Note], can_run: bool = True, **values: object) -> Check:
    if not can_run:
        return Check(name, None, Note(f"{name}: not run"))
    if found := list(problems):
        return Check(name, False, Note.joined(found))
    return Check(name, True, Note(f"{name}: passed", **values))


def _failures(summary: Summary) -> Iterator[Note]:
    corrupted = [row for row in summary.corruption_rows if row.failed]
    for row in (summary.clean_row, *summary.single_attacks, *corrupted[:1]):
        for first in row.failed[:1]:
            counts = {"count": len(row.failed), "images": summary.images}
            yield Note(
                "failed images", row=row.title, **counts, image=first.image, error=first.error
            )
    if len(corrupted) > 1:
        yield Note("more failed corruptions", count=len(corrupted) - 1)
    if summary.unfinished:
        yield Note("unfinished", keys=summary.unfinished)


def _clean(summary: Summary) -> Iterator[Note]:
    """Check that the model works on the clean images, or else an attack has nothing to lower."""
    if (ap50 := summary.clean["AP50"] or 0) >= _LEAST_CLEAN_AP50:
        return
    causes, scale, located = [], summary.adaptation.scale, summary.clean_details.located or 0
    if summary.weights is None:
        causes.append(Note("random weights"))
    if located > 0.2:
        causes.append(Note("cause: classes", share=located))
    if scale <= 1 / _GREAT_RESIZE:
        causes.append(Note("cause: shrunk", factor=1 / scale))
    if scale >= _GREAT_RESIZE:
        causes.append(Note("cause: enlarged", factor=scale))
    yield Note("low clean AP", ap50=ap50)
    yield from causes or [Note("cause: unknown")]


def _bad_gradients(attacks: Sequence[Row]) -> Iterator[Note]:
    for each in attacks:
        if each.nan_gradients or each.zero_gradients:
            counts = {
                "count": each.gradients,
                "nan": each.nan_gradients,
                "zero": each.zero_gradients,
            }
            yield Note("gradient counts", attack=each.title, **counts)


def _convergence(attacks: Sequence[Row]) -> Check:
    measured = [
        each for each in attacks if each.ap_by_step or len(each.objective_by_step or ()) > 2
    ]
    problems = (
        Note("still improving", attack=each.title, gain=_last_gain(each))
        for each in filter(_is_improving, measured)
    )
    overshot = [
        Note("was lower", attack=each.title, ap=each.ap, lowest=min(each.ap_by_step))
        for each in measured
        if each.ap_by_step and each.ap - min(each.ap_by_step) > _OVERSHOOT
    ]
    gains = [Note("last gain", attack=each.title, gain=_last_gain(each)) for each in measured]
    return _check("convergence", [*problems, *overshot], bool(measured), gains=Note.joined(gains))


def _late_gain(curve: Sequence[float]) -> float:
    """Return the AP that the last fifth of the steps took off."""
    steps = max((len(curve) - 1) // 5, 1)
    return max(curve[-1 - steps] - curve[-1], 0)


def _last_gain(attack: Row) -> Note:
    if attack.ap_by_step:
        return Note("AP gain", gain=_late_gain(attack.ap_by_step))
    values = attack.objective_by_step or []
    share = (values[-1] - values[-2]) / ((values[-1] - values[0]) or 1)
    return Note("objective gain", share=max(share, 0))


def _is_improving(attack: Row) -> bool:
    if attack.ap_by_step:
        return _late_gain(attack.ap_by_step) > _NOTICEABLE
    values = attack.objective_by_step or []
    usual_gain = (values[-1] - values[0]) / (len(values) - 1)
    return attack.ap > _NOTICEABLE and values[-1] - values[-2] > usual_gain / 2 > 0


def _weaker_attacks(
    attacks: Sequence[Row], strongest: Mapping[float | None, Row], resampled: Resampled
) -> Check:
    rivals = [each for each in attacks if each.traits.baseline or each.unaware]
    pairs = [(each, strongest[each.eps]) for each in rivals if each.eps in strongest]
    problems = (
        Note("beaten", weak=weak.title, weak_ap=weak.ap, strong=strong.label, strong_ap=strong.ap)
        for weak, strong in pairs
        if _beats(weak, strong, resampled)
    )
    names = list(dict.fromkeys(weak.label for weak, _ in pairs))
    return _check("weaker attacks", problems, bool(pairs), attacks=names)


def _rising_eps(attacks: Sequence[Row], resampled: Resampled) -> Check:
    pairs = [
        (small, large)
        for small, large in permutations(attacks, 2)
        if small.label == large.label and 0 < (small.eps or 0) < (large.eps or 0)
    ]
    problems = (
        Note("rises", attack=large.title, ap=large.ap, smaller=small.budget, smaller_ap=small.ap)
        for small, large in pairs
        if _beats(small, large, resampled)
    )
    return _check("rising eps", problems, bool(pairs))


def _repeatability(summary: Summary) -> Check:
    if (draws := summary.adaptation.scored_draws) > 1:
        return Check("repeatability", True, Note("randomness averaged", draws=draws))
    problems = [] if summary.clean_details.repeatable else [Note("not repeatable")]
    return _check("repeatability", problems, len(summary.clean_details.failed) < summary.images)


def _beats(low: Row, high: Row, resampled: Resampled) -> bool:
    """Check that one row's AP is lower by a noticeable margin, and in nine of ten resamples."""
    ours, theirs = resampled[low.key], resampled[high.key]
    steady = len(ours) != len(theirs) or not len(ours) or np.mean(ours < theirs) >= 0.9
    return bool(steady and high.ap - low.ap > _NOTICEABLE)
