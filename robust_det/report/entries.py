"""Ways through the contents of results.json."""

from collections.abc import Iterable, Mapping
from typing import Any

Stored = Mapping[str, Any]
"""results.json, or one attack's entry in it."""


def title(entry: Stored) -> str:
    version = entry.get("suite_version")
    suite = f" (suite {version})" if version else ""
    return entry["spec"] + suite + " (defense-unaware)" * entry["unaware"]


def named_entries(results: Stored) -> list[tuple[str, Stored]]:
    """The clean pass, each attack and each member of a suite, as tables name them."""
    clean = {"metrics": results["clean"], "eps": None, "norm": None, "retained": None}
    rows: list[tuple[str, Stored]] = [("clean", clean | results["clean_details"])]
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
