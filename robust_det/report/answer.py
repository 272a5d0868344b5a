"""Words for a run's main result: the figures to quote, the threat model and the caveats."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PureWindowsPath
from typing import NamedTuple

from robust_det.analysis.gates import WITHIN_INTERVAL, covers
from robust_det.analysis.grades import FEWEST_STEPS, of_type
from robust_det.analysis.percent import beside_limit, percent
from robust_det.core import defaults
from robust_det.core.messages import counted, listed
from robust_det.core.shapes import SHAPE_NAMES
from robust_det.core.specs import format_eps
from robust_det.core.traits import PastedPatch
from robust_det.metrics.survival import Survival
from robust_det.runs.gates import Verdict
from robust_det.runs.results import Row, Summary, strongest

UPPER_BOUND = (
    "A robust mAP is the lowest AP that these attacks reached, and so an upper bound: "
    "a stronger attack may leave less."
)
_WORTH_A_STRONGER_ATTACK = 0.1  # of the clean AP
_FEW_IMAGES = 30


class Headline(NamedTuple):
    """One figure to quote."""

    heading: str
    figure: str
    details: list[str]
    doubt: str = ""  # why it must not be quoted, or not as a robust mAP
    row: Row | None = None  # that it is a figure of
    advice: str = ""  # how to get a robust mAP in its place

    def __str__(self) -> str:
        details = f" ({'; '.join(self.details)})" if self.details else ""
        return f"{self.heading}: {self.figure}{details}. {self.doubt} {self.advice}".strip()


def subject(summary: Summary) -> str:
    """Name the model, its checkpoint and its defenses."""
    name = summary.settings.model
    weights = summary.weights
    if weights is None:
        name += " (random weights)"
    elif weights != "DEFAULT":
        path = PureWindowsPath(weights)  # which splits at either slash
        is_telling = path.stem not in ("weights", "model", "best", "last", "checkpoint")
        name += f" ({path.name if is_telling else '/'.join(path.parts[-2:])})"
    defenses = [defense.partition("(")[0] for defense in summary.settings.defenses]
    return f"{name}, behind {' and '.join(defenses)}" if defenses else name


def threat_model(summary: Summary) -> str:
    """Say what was tested, and what the attacker knows and may do."""
    labels = "" if summary.data.labelled else " without labels"
    # Images in memory are known only by the type that holds them.
    source = "" if summary.data.source in ("list", "tuple") else f" of {summary.data.source}"
    tested = f"{subject(summary)}, on {counted(summary.images, 'images')}{source}{labels}"
    return f"{tested}. {_attacker(summary)}"


def _attacker(summary: Summary) -> str:
    """Say what the attacker knows, and may do."""
    sentences = []
    if powers := _attackers_powers(summary):
        sentences.append(f"The attacker {_attackers_knowledge(summary)} and may {powers}.")
    patches = (row.traits.patch for row in _without_controls(summary, summary.attacks))
    sentences += dict.fromkeys(map(_describe_patch, filter(None, patches)))
    if summary.corruption_rows:
        sentences.append(f"Scored under {counted(len(summary.corruption_rows), 'corruptions')}.")
    return " ".join(sentences) or "Not attacked."


def _attackers_knowledge(summary: Summary) -> str:
    source = summary.settings.source
    if summary.black_box:
        sources = " and ".join(dict.fromkeys(row.source for row in summary.attacks if row.source))
        gradients = f", has the gradients of the source model {sources}," if sources else ""
        return f"can only query the model{gradients}"
    if source and any(row.traits.queries and row.source for row in summary.attacks):
        return f"knows {source.model}, can query the model,"
    knowledge = f"knows only {source.model}" if source else "knows the model"
    is_any_unaware = any(row.unaware for row in summary.attacks)
    is_any_adaptive = any(row.traits.gradients and not row.unaware for row in summary.attacks)
    if is_any_unaware and not is_any_adaptive:
        return f"{knowledge} but not its defense"
    return knowledge


def _attackers_powers(summary: Summary) -> str:
    """Say what the attacks other than patches may do to an image."""
    settings = summary.settings
    powers = {
        row.traits.power or f"run {row.name}"
        for row in summary.attacks
        if not (row.eps or row.traits.patch)
    }
    if budgets := " or ".join(row.budget for row in summary.worst_attacks):
        image = "8-bit image" if settings.threat == "stored" else "resized floating-point image"
        if settings.mask:
            image += " inside the objects' boxes"
        if settings.norm == "inf":
            powers.add(f"change each pixel of the {image} by up to {budgets} (eps)")
        else:
            powers.add(f"change the {image} by up to {budgets} in the L2 norm")
    return ", or ".join(sorted(powers))


def _describe_patch(patch: PastedPatch) -> str:
    """Say what is pasted where, how large, and under which distortions."""
    placed = patch.placement
    size = f"{patch.width}x{patch.height} pixels"
    subject = {
        "file": f"A stored patch of {size}",
        "noise": f"A random patch of {size}",
        "optimised": f"A patch of {size}, optimised for each image,",
    }[patch.origin]
    objects = f"each {' or '.join(map(str, placed.classes)) or 'object'}"
    if placed.at:
        where = f"at ({placed.at[0]:g}, {placed.at[1]:g}) of each image"
        length = "the image's shorter side"
    else:
        where = f"on the {placed.placement} of {objects}"
        length = (
            "the box's diagonal" if placed.placement == "chest" else "the root of the box's area"
        )
    jitter = f"with a jitter of {placed.jitter:g}" if placed.jitter else "without jitter"
    sentence = (
        f"{subject} is pasted {where}, with a side of {placed.scale:g} of {length}, {jitter}."
    )
    if not placed.physical:
        return sentence
    simulated = f"Printing and the camera are simulated, at a strength of {placed.physical:g}"
    return f"{sentence} {simulated}; nothing was printed or photographed."


def headlines(summary: Summary) -> list[Headline]:
    """Return the figures to quote. The clean AP comes last."""
    unbudgeted = _without_controls(summary, summary.unbudgeted_attacks)
    return [
        *(_of_worst_attack(summary, row) for row in summary.worst_attacks),
        *(_of_ap(f"AP under {row.label}", row, _cost(summary, row)) for row in unbudgeted),
        *(_of_patch(summary, row) for row in unbudgeted if row.patch),
        *_of_shapes(summary),
        *_of_targeted_attacks(summary),
        *(_of_search(row, search) for row, search in summary.searches),
        *_of_corruptions(summary),
        _of_ap("Clean mAP", summary.clean_row, []),
    ]


def by_importance(summary: Summary) -> list[Row]:
    """Return the worst attack at each eps: first where a gate failed, then gated, then by size."""

    def importance(row: Row) -> tuple[bool, bool, float]:
        rivals = [rival for rival in summary.attacks if rival.eps == row.eps]
        verdicts = [
            verdict
            for verdict in summary.gates
            if verdict.gate.eps and any(covers(verdict.gate, rival) for rival in rivals)
        ]
        has_failed = any(not verdict.passed for verdict in verdicts)
        return has_failed, bool(verdicts), row.eps or 0

    return sorted(summary.worst_attacks, key=importance, reverse=True)


def leading_row(summary: Summary) -> Row | None:
    """Return the result that matters most. Without any eps, it is the worst attack or corruption."""
    if summary.worst_attacks:
        return by_importance(summary)[0]
    attacks = _without_controls(summary, summary.unbudgeted_attacks)
    return strongest(attacks or summary.corruption_rows)


def leading_headlines(summary: Summary) -> tuple[list[Headline], list[Headline]]:
    """Split the headlines into those that a page opens with, and the others."""
    *figures, clean = headlines(summary)
    lead = leading_row(summary)

    def is_leading(row: Row | None) -> bool:
        if row is None or lead is None:
            return False
        return row.eps == lead.eps if lead.eps else row.key == lead.key

    leading = [headline for headline in figures if is_leading(headline.row)] or figures[:1]
    return [*leading, clean], [headline for headline in figures if headline not in leading]


def _without_controls(summary: Summary, rows: list[Row]) -> list[Row]:
    """Leave out the random patches that only serve as a comparison."""
    controls = list(map(summary.random_control, summary.attacks))
    return [row for row in rows if row not in controls]


def grade(row: Row) -> str:
    """Write a grade with its reasons. A sound row that is no attack has none."""
    if row.grade == "faulty":
        return f"FAULTY ({', '.join(row.faults)})"
    return f"limited ({', '.join(row.limits)})" if row.grade == "limited" else row.grade or ""


def short_grade(graded: Row | Summary | Verdict) -> str:
    return "FAULTY" if graded.grade == "faulty" else graded.grade or ""


def limited_attack(limits: Sequence[str]) -> str:
    reasons = ", ".join(dict.fromkeys(limits))
    return f"The attack was limited ({reasons}), so a stronger one may leave far less AP."


def trust(summary: Summary) -> tuple[bool, str]:
    """Say in one line whether the figures can be trusted as they stand."""
    ran = [check for check in summary.checks if check.passed is not None]
    failed = [check for check in ran if not check.passed]
    if summary.grade == "faulty":
        return False, "Do not quote these figures: the run is faulty, as the warnings explain."
    if summary.grade == "limited":
        return False, f"This is not a robust mAP. {limited_attack(summary.limits)}"
    if failed:
        return False, f"Read the warnings first: {len(failed)} of {len(ran)} self-checks failed."
    if summary.images < _FEW_IMAGES:
        passed = f"All {len(ran)} self-checks passed"
        return True, f"{passed}, but so few images give only a rough figure."
    return True, f"All {len(ran)} self-checks passed."


def fault_mark(row: Row) -> str:
    """Return what follows the name of a faulty row, in a table that has no column for grades."""
    return f" (FAULTY: {', '.join(row.faults)})" if row.faults else ""


def gate(verdict: Verdict) -> str:
    """Give a gate's verdict, together with whatever makes a pass worth less."""
    sentence = f"Gate {'passed' if verdict.passed else 'FAILED'}: {verdict.title}"
    if verdict.value is not None:
        sentence += f" (the lowest is {beside_limit(verdict.value, verdict.gate.at_least)})"
    sentences = [f"{sentence}."]
    if verdict.grade == "faulty":
        sentences.append("The run is FAULTY.")
    elif verdict.passed and verdict.limits:
        sentences.append(limited_attack(verdict.limits))
    if verdict.within_interval:
        sentences.append(WITHIN_INTERVAL)
    return " ".join(sentences)


def notes(summary: Summary) -> list[str]:
    """Return whatever qualifies the figures, apart from the grades and the self-checks."""
    titles_by_note: dict[str, list[str]] = defaultdict(list)
    for row in summary.rows:
        for note in row.notes:
            titles_by_note[note].append(row.title)
    of_rows = [f"{listed(titles, 3)}: {note}" for note, titles in titles_by_note.items()]
    return [*summary.notes, *of_rows]


def warnings(summary: Summary) -> list[str]:
    return [f"Warning: {check.message}" for check in summary.checks if check.passed is False]


def caveats(summary: Summary) -> list[str]:
    """Return all that must go with the run's figures when they are shown elsewhere."""
    medians = [str(_of_search(row, search)) for row, search in summary.searches]
    graded = [*summary.worst_attacks, *summary.unbudgeted_attacks]
    return [
        threat_model(summary),
        *(f"The figure of {row.title} is {grade(row)}." for row in graded),
        *(
            f"The {SHAPE_NAMES[kind]} AP of {row.title} is {grade(row)}."
            for kind in summary.iou_types
            for row in of_type(summary, kind).worst_attacks
        ),
        *medians,
        *search_counts(summary),
        *map(gate, summary.gates),
        *notes(summary),
        *warnings(summary),
    ]


def corruption_means(summary: Summary) -> list[str]:
    if not (corruptions := summary.corruptions):
        return []
    if corruptions.mPC is None:
        return ["mPC and rPC, the means of COCO-C, need all 15 corruptions at 5 severities."]
    return [
        f"mPC, the mean AP of COCO-C's 75 rows, is {percent(corruptions.mPC)}. "
        f"rPC, which is that as a share of the clean AP, is {percent(corruptions.rPC)}%."
    ]


def search_counts(summary: Summary) -> list[str]:
    """Say how the images of each min-eps search ended."""
    sentences = []
    for row, search in summary.searches:
        others = {
            "had no objects": search.without_objects,
            "broke in the search but not when scored": search.unconfirmed,
            "failed": search.failed,
        }
        counts = [
            f"{search.broken} broke",
            f"{search.never_broke} never broke up to {format_eps(search.max_eps)}",
            f"{search.wrong_when_clean} had no object found even when clean",
            *(f"{count} {words}" for words, count in others.items() if count),
        ]
        sentences.append(
            f"{row.label}: an image is broken when {search.success}. Of "
            f"{counted(len(search.images), 'images')}, {', '.join(counts)}. The median is of "
            "the first two groups, and an upper bound: a stronger attack may need less."
        )
    return sentences


def _of_ap(heading: str, row: Row, details: list[str]) -> Headline:
    if row.retained is not None:
        details = [f"{percent(row.retained, 0)}% of the clean mAP", *details]
    figure = percent(row.metrics["AP"])
    return Headline(heading, figure, [*_interval(row.interval), *details], _doubt(row.faults), row)


def _of_worst_attack(summary: Summary, row: Row) -> Headline:
    is_robust = row.grade == "robust"
    details = [f"by {row.label}"] if is_robust else []
    if (rivals := sum(rival.eps == row.eps for rival in summary.attacks)) > 1:
        details.append(f"the worst of {rivals} attacks")
    name = "Robust mAP" if is_robust else f"AP under {row.label}"
    headline = _of_ap(f"{name} at {row.budget}", row, details + _cost(summary, row))
    if row.grade != "limited":
        return headline
    # The advice goes with only the first of the figures that a stronger attack could lower.
    improvable_rows = (
        other
        for other in summary.worst_attacks
        if other.grade == "limited" and (other.retained or 0) > _WORTH_A_STRONGER_ATTACK
    )
    advice = _way_to_robust_map(summary) if row == next(improvable_rows, None) else ""
    return headline._replace(doubt=limited_attack(row.limits), advice=advice)


def _of_shapes(summary: Summary) -> Iterator[Headline]:
    """Give the lowest mask AP and keypoint AP at each eps."""
    for iou_type in summary.iou_types:
        projected = of_type(summary, iou_type)
        for row in projected.worst_attacks:
            details = [*_interval(row.interval), f"clean {percent(projected.clean['AP'])}"]
            heading = f"{SHAPE_NAMES[iou_type].capitalize()} AP under {row.label}"
            if row.grade == "robust":
                heading = f"Robust {SHAPE_NAMES[iou_type]} AP"
            doubt = limited_attack(row.limits) if row.grade == "limited" else _doubt(row.faults)
            yield Headline(f"{heading} at {row.budget}", percent(row.ap), details, doubt, row)


def _way_to_robust_map(summary: Summary) -> str:
    if summary.black_box or any(row.converges for row in summary.attacks):
        return ""
    if summary.settings.source:
        return "For the robust mAP, attack the model itself, without a source model."
    if (summary.settings.steps or FEWEST_STEPS) < FEWEST_STEPS:
        return f"For the robust mAP, run {defaults.ATTACK} without --steps, in a new folder."
    if not summary.commands:
        return f'For the robust mAP, evaluate with attacks="{defaults.ATTACK}".'
    if not summary.commands[-1].startswith("robust-det evaluate"):
        return f'For the robust mAP, add "{defaults.ATTACK}" to the attacks of the plan.'
    return f"For the robust mAP, run: {summary.commands[-1]} --attack {defaults.ATTACK}"


def _of_targeted_attacks(summary: Summary) -> Iterator[Headline]:
    for row in summary.ap_attacks:
        rate, interval = row.figure("targeted_success_rate")
        if rate is not None:
            heading = f"Targeted success at {row.budget}" if row.eps else "Targeted success"
            details = [*_interval(interval), f"by {row.label}"]
            yield Headline(heading, f"{percent(rate)}%", details, _doubt(row.faults), row)


def _of_patch(summary: Summary, row: Row) -> Headline:
    """Give the papers' two figures, beside those of the random patch."""
    assert row.patch
    details = [
        f"of {row.patch.objects} found on the clean images",
        *_interval(row.patch.interval),
        f"AP50 from score {summary.threshold:g} is {percent(row.patch.AP50)}",
    ]
    if (control := summary.random_control(row)) and control.patch and control.patch.objects:
        hidden = percent(control.patch.hidden, 0)
        ap50 = percent(control.patch.AP50)
        details.append(f"a random patch hides {hidden}% and leaves AP50 {ap50}")
    figure = "-" if row.patch.hidden is None else f"{percent(row.patch.hidden, 0)}%"
    return Headline(f"Objects hidden by {row.label}", figure, details, _doubt(row.faults), row)


def _of_search(row: Row, search: Survival) -> Headline:
    def shown(eps: float | None) -> str:
        return format_eps(eps) or f"over {format_eps(search.max_eps)}"

    bounds = search.median_interval
    details = [f"95% interval {shown(bounds[0])} to {shown(bounds[1])}"] if bounds else []
    details.append(f"by {row.label}, at score {search.threshold:g}")
    figure = shown(search.median) if search.survival else "-"
    return Headline("Median eps that breaks an image", figure, details, _doubt(row.faults))


def _of_corruptions(summary: Summary) -> Iterator[Headline]:
    if not (corruptions := summary.corruptions):
        return
    if corruptions.mPC is not None:
        details = [
            *_interval(corruptions.interval),
            f"rPC {percent(corruptions.rPC)}% of the clean mAP",
        ]
        heading = "Mean AP under COCO-C (mPC)"
        yield Headline(heading, percent(corruptions.mPC), details, _doubt(corruptions.faults))
    elif worst := strongest(corruptions.rows):
        details = (
            [f"the worst of {len(corruptions.rows)} corruptions"]
            if len(corruptions.rows) > 1
            else []
        )
        yield _of_ap(f"AP under {worst.label}", worst, details)._replace(
            doubt=_doubt(corruptions.faults)
        )


def _cost(summary: Summary, row: Row) -> list[str]:
    def mean(count: int, things: str) -> str:
        return counted(round(count / summary.images) or 1, things)

    costs = []
    # The few plain forward passes of an attack with the model's gradients are not worth mentioning.
    if row.queries and (summary.black_box or row.traits.queries or not row.gradients):
        costs.append(f"black-box, {mean(row.queries, 'queries')} per image")
    if row.gradients:
        of_source = f" of {row.source}" if row.source else ""
        costs.append(f"{mean(row.gradients, 'gradients')}{of_source} per image")
    return costs


def _interval(bounds: list[float] | None) -> list[str]:
    return [f"95% interval {percent(bounds[0])} to {percent(bounds[1])}"] if bounds else []


def _doubt(faults: Sequence[str]) -> str:
    return f"FAULTY, do not quote: {', '.join(faults)}." if faults else ""
