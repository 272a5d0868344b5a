"""Signs that a robust AP is too high because the attack failed, and not because the model is robust."""

from collections.abc import Callable, Iterator, Mapping
from itertools import permutations
from typing import Any

import numpy as np

from robust_det.core.specs import format_eps

Entry = dict[str, Any]
_WEAK = ("fgsm", "FastGradientMethod", "noise", "square", "SquareAttack")
_NOTICEABLE = 0.01  # one point of AP


def title(entry: Entry) -> str:
    """How the tables and the checks name an attack."""
    return entry["spec"] + " (defense-unaware)" * entry["unaware"]


def full_title(entry: Entry) -> str:
    return title(entry) + (f" at {format_eps(entry['eps'], entry['norm'])}" if entry["eps"] else "")


def single_attacks(results: Mapping[str, Any]) -> list[Entry]:
    """Every attack, with a suite's members in its place."""
    return [each for entry in results["attacks"] for each in entry.get("members", [entry])]


def self_checks(results: dict[str, Any], resampled: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    """`passed` is None where the run lacks the attacks that a check compares."""
    attacks = single_attacks(results)
    adaptive = [
        each for each in attacks if not each["unaware"] and each["metrics"]["AP"] is not None
    ]
    suites = [entry for entry in results["attacks"] if "members" in entry]
    iterative = [
        each for each in adaptive if each["name"] not in _WEAK and each["gradients"] and each["eps"]
    ]

    def beats(low: Entry, high: Entry) -> bool:
        """By a noticeable margin, and in nine of ten resamples of the images."""
        ours, theirs = resampled[low["key"]], resampled[high["key"]]
        steady = len(ours) != len(theirs) or not len(ours) or np.mean(ours < theirs) >= 0.9
        return bool(steady and _ap(high) - _ap(low) > _NOTICEABLE)

    strongest = {each["eps"]: each for each in sorted(iterative, key=_ap, reverse=True)}
    rivals = [
        (each, strongest[each["eps"]])
        for each in attacks
        if (each["name"] in _WEAK or each["unaware"]) and each["eps"] in strongest
    ]
    sweeps = [
        (small, large)
        for small, large in permutations([*adaptive, *suites], 2)
        if small["spec"] == large["spec"] and 0 < (small["eps"] or 0) < (large["eps"] or 0)
    ]
    checks = (
        ("failures", True, _failures(results, attacks), "Every image was scored."),
        (
            "gradients",
            any(each["gradients"] for each in attacks),
            _gradients(attacks),
            "No gradient was NaN or zero.",
        ),
        (
            "budget",
            attacks,
            _strays(attacks),
            "Every attack stayed within its budget and the pixel range.",
        ),
        (
            "convergence",
            iterative,
            _unconverged(list(strongest.values())),
            "The strongest attack had levelled off.",
        ),
        (
            "weaker attacks",
            rivals,
            _upsets(rivals, beats),
            "No simpler attack beat the iterative one.",
        ),
        ("rising eps", sweeps, _rises(sweeps, beats), "AP did not rise with eps."),
        ("repeatability", True, _unrepeatable(results), "The model gave the same answer twice."),
    )
    verdicts = []
    for name, applies, findings, all_clear in checks:
        problems = list(findings)
        message = " ".join(problems) or (all_clear if applies else _NEEDS[name])
        verdicts.append(
            {"name": name, "passed": not problems if applies else None, "message": message}
        )
    return verdicts


_NEEDS = {
    "gradients": "No attack took a gradient.",
    "budget": "No attack was run.",
    "convergence": "It needs an iterative attack.",
    "weaker attacks": "It needs fgsm, noise or square beside an iterative attack; auto has them all.",
    "rising eps": "It needs two values of eps.",
}


def _ap(entry: Entry) -> float:
    return entry["metrics"]["AP"] or 0.0


def _failures(results: dict[str, Any], attacks: list[Entry]) -> Iterator[str]:
    passes = [
        ("the clean pass", results["clean_details"]),
        *((full_title(each), each) for each in attacks),
    ]
    for name, entry in passes:
        if failed := entry["failed"]:
            yield (
                f"{len(failed)} of {results['images']} images failed in {name} and count as all missed; "
                f"the first is {failed[0]['image']} ({failed[0]['error']}). The same command tries them again."
            )
    if results["unfinished"]:
        yield f"Not finished, and so left out: {', '.join(results['unfinished'])}."


def _gradients(attacks: list[Entry]) -> Iterator[str]:
    for each in attacks:
        if each["nan_gradients"] or each["zero_gradients"]:
            yield (
                f"Of {each['gradients']} gradients in {full_title(each)}, {each['nan_gradients']} were NaN and "
                f"{each['zero_gradients']} were zero: its AP does not show robustness. Look for a step that "
                "rounds or detaches, and try --attack square."
            )


def _strays(attacks: list[Entry]) -> Iterator[str]:
    for each in attacks:
        if each["strayed"]:
            count = each["strayed"]
            yield f"{full_title(each)} left its budget or the pixel range on {count} images, which were pulled back."


def _unconverged(attacks: list[Entry]) -> Iterator[str]:
    for each in attacks:
        by_step, values = each["ap_by_step"], each["objective_by_step"]
        if by_step:
            earlier = by_step[-1 - max((len(by_step) - 1) // 5, 1)]
            improving = earlier - by_step[-1] > max(_NOTICEABLE, 0.1 * earlier)
        elif values and len(values) > 1:
            usual_gain = (values[-1] - values[0]) / (len(values) - 1)
            improving = _ap(each) > _NOTICEABLE and values[-1] - values[-2] > usual_gain / 2 > 0
        else:
            improving = False
        if improving:
            yield f"{full_title(each)} was still improving at its last step, so more --steps would leave less AP."


def _upsets(
    rivals: list[tuple[Entry, Entry]], beats: Callable[[Entry, Entry], bool]
) -> Iterator[str]:
    for weak, strong in rivals:
        if beats(weak, strong):
            yield (
                f"{full_title(weak)} left {100 * _ap(weak):.1f} AP, less than the {100 * _ap(strong):.1f} of "
                f"{title(strong)}: the gradients mislead the attack. Report the lower figure."
            )


def _rises(
    sweeps: list[tuple[Entry, Entry]], beats: Callable[[Entry, Entry], bool]
) -> Iterator[str]:
    for small, large in sweeps:
        if beats(small, large):
            yield (
                f"{full_title(large)} left {100 * _ap(large):.1f} AP, more than the {100 * _ap(small):.1f} at "
                f"{format_eps(small['eps'], small['norm'])}: the attack fails at the larger budget."
            )


def _unrepeatable(results: dict[str, Any]) -> Iterator[str]:
    if not results["clean_details"]["repeatable"]:
        yield (
            "The model answered differently when asked twice, so each figure is one draw. "
            "Repeat with another --seed; behind a random defense, raise --draws as well."
        )
