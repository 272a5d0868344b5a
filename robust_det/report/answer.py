"""What a reader came for: the figures to quote, and how far they can be trusted."""

from collections.abc import Iterator
from pathlib import PureWindowsPath
from typing import NamedTuple

from robust_det.core.specs import counted, format_eps
from robust_det.report.entries import (
    Stored,
    budgeted,
    clean_entry,
    corruption_rows,
    faults,
    strongest,
    title,
    worst_attacks,
)

UPPER_BOUND = (
    "A robust mAP is the lowest AP that these attacks reached, and so an upper bound: "
    "a stronger attack may leave less."
)


class Card(NamedTuple):
    heading: str
    figure: str
    details: list[str]
    doubt: str = ""  # why it must not be quoted

    def __str__(self) -> str:
        details = f" ({'; '.join(self.details)})" if self.details else ""
        return f"{self.heading}: {self.figure}{details}. {self.doubt}".strip()


def subject(results: Stored) -> str:
    """The model, its checkpoint and its defenses."""
    name, weights = results["settings"]["model"], results["weights"]
    if weights is None:
        name += " (random weights)"
    elif weights != "DEFAULT":
        path = PureWindowsPath(weights)  # which splits at either slash
        is_telling = path.stem not in ("weights", "model", "best", "last", "checkpoint")
        name += f" ({path.name if is_telling else '/'.join(path.parts[-2:])})"
    defenses = [each.partition("(")[0] for each in results["settings"]["defenses"]]
    return f"{name}, behind {' and '.join(defenses)}" if defenses else name


def cards(results: Stored) -> list[Card]:
    found = [_attack_card(results, entry) for entry in worst_attacks(results)]
    others = [each for each in budgeted(results) if not each["eps"]]
    found += [_ap_card(f"mAP under {title(each)}", each, _cost(results, each)) for each in others]
    found += [_search_card(each) for each in results["attacks"] if "min_eps" in each]
    found += _corruption_cards(results)
    return [*found, _ap_card("Clean mAP", clean_entry(results), [])]


def medians(results: Stored) -> list[str]:
    return [str(_search_card(each)) for each in results["attacks"] if "min_eps" in each]


def searches(results: Stored) -> list[str]:
    """What each min-eps counted."""
    return list(_searches(results))


def _searches(results: Stored) -> Iterator[str]:
    for entry in results["attacks"]:
        if search := entry.get("min_eps"):
            counts = [f"{search['broken']} broke", f"{search['never_broke']} never broke"]
            counts[1] += f" up to {format_eps(search['max_eps'])}"
            rest = {
                "wrong_when_clean": "had no object found even when clean",
                "without_objects": "had no objects",
                "unconfirmed": "broke in the search but not when scored",
                "failed": "failed",
            }
            counts += [
                f"{search[name]} {words}"
                for name, words in rest.items()
                if search[name] or name == "wrong_when_clean"
            ]
            yield (
                f"{title(entry)}: an image is broken when {search['success']}. Of "
                f"{counted(len(search['images']), 'image')}, {', '.join(counts)}. The median is of "
                "the first two groups, and an upper bound: a stronger attack may need less."
            )


def percent(value: float | None, form: str = "{:.1f}") -> str:
    return "-" if value is None else form.format(100 * value)


def _ap_card(heading: str, entry: Stored, details: list[str]) -> Card:
    if entry["retained"] is not None:
        details = [f"{percent(entry['retained'], '{:.0f}')}% of the clean mAP", *details]
    figure = percent(entry["metrics"]["AP"])
    return Card(heading, figure, [*_interval(entry["interval"]), *details], _doubt(faults(entry)))


def _attack_card(results: Stored, entry: Stored) -> Card:
    rivals = [each for each in results["attacks"] if each["eps"] == entry["eps"]]
    among = f", the worst of {len(rivals)} attacks" if rivals[1:] else ""
    details = [f"by {title(entry)}{among}", *_cost(results, entry)]
    card = _ap_card(f"Robust mAP at {format_eps(entry['eps'], entry['norm'])}", entry, details)
    # The attack that would have been the worst may be the one that broke down.
    doubt = _doubt([fault for each in rivals for fault in faults(each)])
    if not doubt and all(each.get("traits", {}).get("baseline") for each in rivals):
        doubt = "Only baselines were run, so the true figure may be far lower."
    return card._replace(doubt=doubt)


def _search_card(entry: Stored) -> Card:
    search = entry["min_eps"]

    def shown(eps: float | None) -> str:
        return format_eps(eps) or f"over {format_eps(search['max_eps'])}"

    bounds = search["median_interval"]
    details = [f"95% interval {shown(bounds[0])} to {shown(bounds[1])}"] if bounds else []
    details.append(f"by {title(entry)}, at score {search['threshold']:g}")
    figure = shown(search["median"]) if search["survival"] else "-"
    return Card("Median eps that breaks an image", figure, details, _doubt(faults(entry)))


def _corruption_cards(results: Stored) -> Iterator[Card]:
    rows, whole = corruption_rows(results), results.get("corruptions", {})
    if whole.get("mPC") is not None:
        details = [*_interval(whole["interval"]), f"rPC {percent(whole['rPC'])}%"]
        yield Card("mPC on COCO-C", percent(whole["mPC"]), details, _doubt(whole["faults"]))
    elif worst := strongest(rows):
        among = f", the worst of {len(rows)} corruptions" if rows[1:] else ""
        card = _ap_card("mAP under corruption", worst, [f"by {title(worst)}{among}"])
        yield card._replace(doubt=_doubt(whole["faults"]))


def _cost(results: Stored, entry: Stored) -> list[str]:
    words = {"gradients": ("gradient", "gradients"), "queries": ("query", "queries")}
    means = {name: f"{entry[name] / results['images']:.4g}" for name in words if entry[name]}
    # A gradient attack's one last look at its result is no effort worth a mention.
    return [f"{mean} {words[name][mean != '1']} an image" for name, mean in means.items()][:1]


def _interval(bounds: list[float] | None) -> list[str]:
    return [f"95% interval {percent(bounds[0])} to {percent(bounds[1])}"] if bounds else []


def _doubt(found: list[str]) -> str:
    return f"FAULTY, do not quote: {', '.join(dict.fromkeys(found))}." if found else ""
