"""A run's threat model, verdicts and caveats, in words."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping

from robust_det.core.specs import counted, format_eps
from robust_det.evaluation.access import could_only_ask
from robust_det.metrics.matching import FATES
from robust_det.report.entries import Stored, corruption_rows, named_entries, title

OPERATING_LEGEND = (
    "Precision, recall and success are in percent, and 95% intervals in brackets. A hit has the "
    "right class and an IoU of 0.5, and detections in crowds are ignored. False alarms are for an "
    "image. Success is the share of the objects found clean that are lost."
)
_UNAWARE = (
    " A defense-unaware attack is crafted on the model without its defense, and scored behind it: "
    "a defense that stops only this one is not robust."
)
VERDICTS = {True: "ok", False: "WARNING", None: "not run"}
_WIDTH = 110


def wrapped(text: str, indent: int = 0) -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent=" " * indent, break_on_hyphens=False)


def legend(results: Stored) -> str:
    return (
        "AP is COCO's mAP, in percent; the interval is for the population that the images came "
        "from. Retained is the share of the clean AP that is left under the attack. Vanished, "
        "mislocalised and mislabelled are shares of the objects that the clean model finds with a "
        f"score of {results['threshold']:g}. Fabricated (false detections) and gradients are for "
        "an image."
    ) + _UNAWARE * any(entry["unaware"] for entry in results["attacks"])


def gate(verdict: Stored) -> str:
    lowest = "" if verdict["value"] is None else f" (the lowest is {100 * verdict['value']:.1f})"
    return f"Gate {'passed' if verdict['passed'] else 'FAILED'}: {verdict['title']}{lowest}."


def gates(results: Stored) -> list[str]:
    return list(map(gate, results["gates"]))


def lost(counts: Mapping[str, int]) -> str:
    """What an attack did to one image, from `count_fates`."""
    found = sum(counts.get(fate, 0) for fate in FATES)
    losses = [f"{counts[fate]} {fate}" for fate in FATES[:0:-1] if counts.get(fate)]
    words = f"lost {found - counts.get('kept', 0)} of the {counted(found, 'object')} found clean"
    words = words if found else "had no object found clean"
    words += f" ({', '.join(losses)})" if losses else ""
    fabricated = counts.get("fabricated")
    return words + (
        f", and shows {counted(fabricated, 'fabricated detection')}" if fabricated else ""
    )


def full_title(entry: Stored) -> str:
    return title(entry) + (f" at {format_eps(entry['eps'], entry['norm'])}" if entry["eps"] else "")


def notes(results: Stored) -> list[str]:
    """Whatever qualifies the figures, but for the self-checks."""
    rows = defaultdict(list)
    for name, entry in named_entries(results):
        budget = f" at {format_eps(entry['eps'], entry['norm'])}" if entry["eps"] else ""
        for note in entry.get("notes", ()) if "chosen" not in entry else ():
            rows[note].append(name + budget)
    own = [f"{', '.join(names)}: {note}." for note, names in rows.items()]
    return [*results.get("notes", ()), *own, *_corruption_notes(results)]


def _corruption_notes(results: Stored) -> Iterator[str]:
    """There may be 75 rows, so notes that differ only in their last number are joined."""
    alike = defaultdict(list)
    for entry in corruption_rows(results):
        for note in entry["notes"]:
            start = note.rstrip("0123456789")
            alike[start].append((note.removeprefix(start), title(entry)))
    for start, found in alike.items():
        numbers = sorted((number for number, _ in found), key=lambda number: int(number or 0))
        names = f"{len(found)} corruptions" if found[3:] else ", ".join(name for _, name in found)
        yield f"{names}: {start}{' to '.join(dict.fromkeys([numbers[0], numbers[-1]]))}."


def warnings(results: Stored) -> list[str]:
    return [f"Warning: {each['message']}" for each in results["checks"] if each["passed"] is False]


def threat_model(results: Stored) -> str:
    settings, attacks = results["settings"], results["attacks"]
    sentence = f"{settings['model']} on {counted(results['images'], 'image')}"
    sentence += f" of {results['data']['source']}"
    if not results["data"]["labelled"]:
        sentence += " (UNLABELLED)"
    if defenses := [each.partition("(")[0] for each in settings["defenses"]]:
        sentence += f", behind {' and '.join(defenses)}"
    corruptions = counted(len(corruption_rows(results)), "corruption")
    besides = f" It is scored under {corruptions} too." if corruption_rows(results) else ""
    if not attacks:
        return f"{sentence}, " + (f"under {corruptions}." if besides else "not attacked.")
    powers = {
        entry.get("traits", {}).get("power") or f"run {entry['name']}"
        for entry in attacks
        if not entry["eps"]
    }
    if budgets := sorted({entry["eps"] for entry in attacks if entry["eps"]}):
        is_stored = settings["threat"] == "stored"
        image = "stored 8-bit image" if is_stored else "resized floating-point image"
        image += " inside the objects' boxes" * bool(settings["mask"])
        amounts = " or ".join(format_eps(eps, settings["norm"]) for eps in budgets)
        powers.add(f"change each {image} by up to {amounts} in the L-{settings['norm']} norm")
    knows = f"only {settings['source']['model']}" if settings["source"] else "the model"
    if could_only_ask(results.get("notes", ()), settings["source"]):
        knows = "only the model's answers"
    return (
        f"{sentence}: the attacker knows {knows} and may {', or '.join(sorted(powers))}.{besides}"
    )
