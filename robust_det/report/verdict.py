"""A comparison of two runs or attacks, to read and print."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from robust_det.evaluation.compare import compare_attacks, compare_runs, signed
from robust_det.evaluation.evidence import Run, labels
from robust_det.report import page, prose, tables
from robust_det.report.answer import medians, percent
from robust_det.report.cells import Cells
from robust_det.runs.changes import Change, Delta

LEGEND = (
    "Figures are in percent, and differences are B less A. Each interval is paired: it resamples "
    "the same images for both. A difference is more than noise when its interval leaves out 0."
)


class Comparison(Mapping[str, Any]):
    """What `robust-det compare --json` prints, as a mapping. It prints as a verdict and tables.

    `Results.compare` makes one.

    Examples:
        >>> comparison = Results("runs/old").compare("runs/new", max_drop=0.02)
        >>> comparison["passed"], comparison["headline"][0]["interval"]
    """

    def __init__(
        self, a: Run, b: Run, attacks: Sequence[str] = (), max_drop: float | None = None
    ) -> None:
        if attacks:
            self.changes = compare_attacks(a, b, attacks, max_drop)
        else:
            self.changes = compare_runs(a, b, max_drop)
        self.own_notes = [*self.changes.notes, *self._unshared()]
        self.changes.notes = self.own_notes + _caveats([a] if a is b else [a, b])
        self._stored = msgspec.json.decode(msgspec.json.encode(self.changes))

    def __getitem__(self, key: str) -> Any:
        return self._stored[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def row_cells(self) -> Cells:
        scores = " and ".join(dict.fromkeys(f"{each:g}" for each in self.changes.thresholds))
        header = ["row", "AP: A", "B", "difference", "B is"]
        header += [f"recall at {scores}: A", "B", "difference", "B is"]
        headline = self.changes.headline
        changes = [*headline, *(each for each in self.changes.rows if each not in headline)]
        rows = [
            [_row_name(each), *_delta_cells(each), *_delta_cells(each.recall)] for each in changes
        ]
        return Cells(header, rows)

    def moved_cells(self) -> Iterator[Cells]:
        """The classes and the images that moved most, in each row of the headline."""
        for change in self.changes.headline:
            classes = [
                [each.name, percent(each.a), percent(each.b), signed(each.b - each.a)]
                for each in change.classes
            ]
            images = [
                [
                    each.name,
                    f"{each.found[0]} to {each.found[1]} of {each.objects}",
                    " to ".join(map(str, each.false_alarms)),
                    " to ".join(f"{score:.2f}" for score in each.score),
                ]
                for each in change.images
            ]
            if classes:
                yield Cells([f"classes: {change.row}", "AP: A", "B", "difference"], classes)
            if images:
                header = ["objects found", "false alarms", "image score"]
                yield Cells([f"images: {change.row}", *header], images)

    def __repr__(self) -> str:
        changes = self.changes
        parts = [prose.wrapped(sentence) for sentence in changes.verdict]
        parts.append(prose.wrapped(f"A is {changes.a}, and B is {changes.b}. {LEGEND}"))
        parts += [tables.as_text([self.row_cells(), *self.moved_cells()], changes.notes)]
        if changes.max_drop is not None:
            word = "PASSED" if changes.passed else "FAILED"
            parts.append(f"{word}: no row may lose more than {100 * changes.max_drop:g} AP.")
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        return page.render("verdict.html", comparison=self, legend=LEGEND)

    def _unshared(self) -> Iterator[str]:
        changes = self.changes
        for name, rows in ((changes.a, changes.only_in_a), (changes.b, changes.only_in_b)):
            if rows:
                more = f", and {len(rows) - 10} more" if rows[10:] else ""
                yield f"Only in {name}: {', '.join(rows[:10])}{more}."


def _caveats(runs: Sequence[Run]) -> list[str]:
    """Whatever qualifies each run's figures, and its min-eps, which has no AP to compare."""
    found = []
    for label, run in zip(labels([run.path for run in runs]), runs, strict=True):
        results = msgspec.to_builtins(run.summary)
        own = [prose.threat_model(results), *prose.notes(results), *prose.warnings(results)]
        found += [f"{label}: {note}" for note in own + medians(results)]
    return found


def _row_name(change: Change) -> str:
    attacks = f" ({' and '.join(dict.fromkeys(change.attacks))})" if change.attacks else ""
    return change.row + attacks


def _delta_cells(delta: Delta | None) -> list[str]:
    if delta is None:
        return [""] * 4
    bounds = f" ({' to '.join(map(signed, delta.interval))})" if delta.interval else ""
    finding = "FAULTY" if delta.finding == "faulty" else delta.finding
    return [percent(delta.a), percent(delta.b), signed(delta.difference) + bounds, finding]
