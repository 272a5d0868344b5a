"""Signs that a robust AP is too high because the attack failed. Each says only what it has shown."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import permutations

import numpy as np

from robust_det.core.specs import counted, format_eps
from robust_det.runs.results import Check, Entry, Figures, Summary

INVALIDATING = ("failures", "gradients", "masking", "effect")
"""A run that fails one of these fails every gate."""
_NOTICEABLE = 0.01  # one point of AP


def self_checks(
    summary: Summary, resampled: Mapping[str, np.ndarray], rejected: Sequence[str]
) -> list[Check]:
    attacks = [each for entry in summary.attacks for each in entry.members or [entry]]
    # A crashed attack leaves no detections, and must not pass for a strong one.
    scored = [each for each in attacks if each.metrics["AP"] is not None and not each.failed]
    adaptive = [each for each in scored if not each.unaware]
    iterative = [
        each for each in adaptive if each.gradients and each.eps and not each.traits.baseline
    ]
    strongest = {each.eps: each for each in sorted(iterative, key=lambda each: -each.ap)}
    suites = [entry for entry in summary.attacks if entry.members and not entry.failed]
    return [
        _failures(summary, attacks),
        _records(rejected),
        _gradients(attacks),
        _masking(attacks),
        _effect(summary.attacks),
        _budget(attacks),
        _convergence(list(strongest.values())),
        _weaker_attacks(scored, strongest, resampled),
        _rising_eps([*adaptive, *suites], resampled),
        _repeatability(summary),
    ]


def _verdict(name: str, problems: Iterable[str], all_clear: str) -> Check:
    message = " ".join(problems)
    return Check(name, not message, message or all_clear)


def _failures(summary: Summary, attacks: list[Entry]) -> Check:
    passes: list[tuple[str, Figures]] = [("the clean pass", summary.clean_details)]
    passes += [(each.title, each) for each in attacks]
    corrupted = [each for each in summary.entries if each.traits.corruption and each.failed]
    passes += [(each.title, each) for each in corrupted[:1]]
    problems = [
        f"{len(each.failed)} of {counted(summary.images, 'image')} failed in {name} and count as "
        f"all missed; the first is {each.failed[0].image} ({each.failed[0].error}). "
        "The same command tries them again."
        for name, each in passes
        if each.failed
    ]
    if corrupted[1:]:
        problems.append(f"Images failed in {counted(len(corrupted) - 1, 'more corruption')}.")
    if summary.unfinished:
        problems.append(f"Not finished, and so left out: {', '.join(summary.unfinished)}.")
    return _verdict("failures", problems, "Every image was scored.")


def _records(rejected: Sequence[str]) -> Check:
    problems = [f"{counted(len(rejected), 'record')} left out: {each}." for each in rejected[:1]]
    return _verdict("records", problems, "No record is damaged or out of place.")


def _gradients(attacks: list[Entry]) -> Check:
    if not any(each.gradients for each in attacks):
        return Check("gradients", None, "No attack took a gradient.")
    problems = (
        f"Of {counted(each.gradients, 'gradient')} in {each.title}, {_were(each.nan_gradients)} NaN "
        f"and {_were(each.zero_gradients)} zero: its AP does not show robustness. Look for a step "
        "that rounds or detaches, and try --attack square."
        for each in attacks
        if each.nan_gradients or each.zero_gradients
    )
    return _verdict("gradients", problems, "No gradient was NaN or zero.")


def _were(count: int) -> str:
    return f"{count} {'was' if count == 1 else 'were'}"


def _masking(attacks: list[Entry]) -> Check:
    if all(each.masked is None for each in attacks):
        return Check("masking", None, "No gradient was compared with the objective's change.")
    problems = (
        f"A step along the gradient of {each.title} did no better than noise, or not what the "
        "gradient predicts: it is masked, and the AP does not show robustness. Give the step that "
        "hides it a gradient, or use --attack square or --source-model."
        for each in attacks
        if each.masked
    )
    return _verdict("masking", problems, "On the images tried, the gradient led uphill.")


def _effect(attacks: list[Entry]) -> Check:
    if not attacks:
        return Check("effect", None, "No attack was run.")
    problems = (
        f"{each.title} changed no pixel of any image with a detected object, so its AP does not show "
        "robustness. Look for steps under half an 8-bit level, or an objective that does no harm."
        for each in attacks
        if "no pixel changed" in each.faults
    )
    return _verdict("effect", problems, "Every attack changed pixels.")


def _budget(attacks: list[Entry]) -> Check:
    if not attacks:
        return Check("budget", None, "No attack was run.")
    problems = (
        f"{each.title} left its budget or the pixel range on {counted(each.strayed, 'image')}, "
        "which were pulled back."
        for each in attacks
        if each.strayed
    )
    return _verdict(
        "budget", problems, "Every attack stayed within its budget and the pixel range."
    )


def _convergence(attacks: list[Entry]) -> Check:
    measured = [
        each for each in attacks if each.ap_by_step or len(each.objective_by_step or ()) > 2
    ]
    if not measured:
        return Check("convergence", None, "It needs an attack of several steps.")
    problems = (
        f"{each.title} was still improving at its last step, so more --steps would leave less AP."
        for each in filter(_is_improving, measured)
    )
    all_clear = (
        f"The last steps of {_listed(measured)} added little. Another attack may leave less."
    )
    return _verdict("convergence", problems, all_clear)


def _is_improving(attack: Entry) -> bool:
    if curve := attack.ap_by_step:
        last_fifth = max((len(curve) - 1) // 5, 1)
        earlier = curve[-1 - last_fifth]
        return earlier - curve[-1] > max(_NOTICEABLE, 0.1 * earlier)
    values = attack.objective_by_step or []
    usual_gain = (values[-1] - values[0]) / (len(values) - 1)
    return attack.ap > _NOTICEABLE and values[-1] - values[-2] > usual_gain / 2 > 0


def _weaker_attacks(
    attacks: list[Entry],
    strongest: Mapping[float | None, Entry],
    resampled: Mapping[str, np.ndarray],
) -> Check:
    rivals = [each for each in attacks if each.traits.baseline or each.unaware]
    pairs = [(each, strongest[each.eps]) for each in rivals if each.eps in strongest]
    if not pairs:
        needs = "It needs fgsm, noise or square beside an iterative attack; auto has them all."
        return Check("weaker attacks", None, needs)
    problems = (
        f"{weak.title} left {100 * weak.ap:.1f} AP, less than the {100 * strong.ap:.1f} of "
        f"{strong.spec}: the gradients mislead the attack. Report the lower figure."
        for weak, strong in pairs
        if _beats(weak, strong, resampled)
    )
    all_clear = f"The iterative attack was not beaten by {_listed(weak for weak, _ in pairs)}."
    return _verdict("weaker attacks", problems, all_clear)


def _rising_eps(attacks: list[Entry], resampled: Mapping[str, np.ndarray]) -> Check:
    sweeps = list(_sweeps(attacks))
    if not sweeps:
        return Check("rising eps", None, "It needs two values of eps.")
    problems = (
        f"{large.title} left {100 * large.ap:.1f} AP, more than the {100 * small.ap:.1f} at "
        f"{format_eps(small.eps, small.norm)}: the attack fails at the larger budget."
        for small, large in sweeps
        if _beats(small, large, resampled)
    )
    return _verdict("rising eps", problems, "AP did not rise noticeably with eps.")


def _sweeps(attacks: list[Entry]) -> Iterator[tuple[Entry, Entry]]:
    for small, large in permutations(attacks, 2):
        same = (small.spec, small.suite_version) == (large.spec, large.suite_version)
        if same and 0 < (small.eps or 0) < (large.eps or 0):
            yield small, large


def _repeatability(summary: Summary) -> Check:
    problem = (
        "The model answered differently when asked twice, so each figure is one draw. "
        "Repeat with another --seed; behind a random defense, raise --draws as well."
    )
    if len(summary.clean_details.failed) == summary.images:
        return Check("repeatability", None, "No image was scored.")
    problems = [] if summary.clean_details.repeatable else [problem]
    return _verdict("repeatability", problems, "The model gave the same answer twice.")


def _beats(low: Entry, high: Entry, resampled: Mapping[str, np.ndarray]) -> bool:
    """By a noticeable margin, and in nine of ten resamples of the images."""
    ours, theirs = resampled[low.key], resampled[high.key]
    steady = len(ours) != len(theirs) or not len(ours) or np.mean(ours < theirs) >= 0.9
    return bool(steady and high.ap - low.ap > _NOTICEABLE)


def _listed(attacks: Iterable[Entry]) -> str:
    return ", ".join(
        dict.fromkeys(each.name + " (defense-unaware)" * each.unaware for each in attacks)
    )
