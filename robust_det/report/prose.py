"""A run's threat model, verdicts and caveats, in words."""

import textwrap
from collections import defaultdict

from robust_det.core.specs import counted, format_eps
from robust_det.evaluation.access import QUERY_ONLY
from robust_det.report.entries import Stored, named_entries, title

LEGEND = (
    "AP is COCO's, in percent; the interval is for the population that the images came from. "
    "Retained is AP over clean AP. Vanished, mislocalised and mislabelled are shares of the objects "
    "that the clean model finds with a score of 0.5. Fabricated (false detections) and gradients "
    "are for an image."
)
VERDICTS = {True: "ok", False: "WARNING", None: "not run"}
_WIDTH = 110


def wrapped(text: str, indent: int = 0) -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent=" " * indent, break_on_hyphens=False)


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
    return [*results.get("notes", ()), *own]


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
    if not attacks:
        return f"{sentence}, not attacked."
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
    if not settings["source"] and any(n.startswith(QUERY_ONLY) for n in results.get("notes", ())):
        knows = "only the model's answers"
    return f"{sentence}: the attacker knows {knows} and may {', or '.join(sorted(powers))}."
