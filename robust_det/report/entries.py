"""Ways through the contents of results.json."""

from collections.abc import Iterable, Mapping
from typing import Any

Stored = Mapping[str, Any]
"""results.json, or one attack's entry in it."""


def title(entry: Stored) -> str:
    version = entry.get("suite_version")
    suite = f" (suite {version})" if version else ""
    return entry["spec"] + suite + " (defense-unaware)" * entry["unaware"]


def marked(name: str, entry: Stored) -> str:
    """A row that does not show robustness says so."""
    return f"{name} (FAULTY: {', '.join(faults(entry))})" if faults(entry) else name


def clean_entry(results: Stored) -> Stored:
    clean = {"metrics": results["clean"], "eps": None, "norm": None, "retained": None}
    return clean | results["clean_details"]


def corruption_rows(results: Stored) -> list[Stored]:
    return results.get("corruptions", {}).get("rows", [])


def is_search(entry: Stored) -> bool:
    """Whether each image had its own eps, so that the AP is of no threat model."""
    return entry.get("traits", {}).get("minimal", False)


def budgeted(results: Stored) -> list[Stored]:
    """The attacks whose AP means something."""
    return [entry for entry in results["attacks"] if not is_search(entry)]


def worst_attacks(results: Stored) -> list[Stored]:
    """The strongest at each eps, from the smallest eps up."""
    budgets = sorted({entry["eps"] for entry in results["attacks"] if entry["eps"]})
    found = (strongest(e for e in results["attacks"] if e["eps"] == eps) for eps in budgets)
    return [entry for entry in found if entry]


def named_entries(results: Stored) -> list[tuple[str, Stored]]:
    """The clean pass, each attack and each member of a suite, as tables name them."""
    rows = [("clean", clean_entry(results))]
    for entry in results["attacks"]:
        rows.append((title(entry), entry))
        rows += [(f"{entry['name']}/{title(each)}", each) for each in entry.get("members", ())]
    return rows


def single_attacks(results: Stored) -> list[Stored]:
    """Every attack, with a suite's members in its place."""
    return [each for entry in results["attacks"] for each in entry.get("members", [entry])]


def faults(entry: Stored) -> list[str]:
    """Why a figure shows nothing. Format 1 did not list them."""
    bad_gradients = entry.get("nan_gradients") or entry.get("zero_gradients")
    known = {"images failed": entry["failed"], "NaN or zero gradients": bad_gradients}
    return entry.get("faults") or [fault for fault, found in known.items() if found]


def strongest(entries: Iterable[Stored]) -> Stored | None:
    """An attack that crashed leaves no detections, but is not strong for that."""
    return min(
        entries,
        key=lambda entry: (bool(entry["failed"]), entry["metrics"]["AP"] or 0),
        default=None,
    )
