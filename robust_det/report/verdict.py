"""A comparison of two runs or attacks, to read and print."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from robust_det.analysis.changes import Change, Delta
from robust_det.analysis.compare import compare
from robust_det.analysis.evidence import Run, labels
from robust_det.analysis.gates import WITHIN_INTERVAL
from robust_det.analysis.percent import percent, signed
from robust_det.report import answer, page
from robust_det.report.formats import JsonMapping, Table, as_text, wrapped

LEGEND = (
    "Figures are in percent, and differences are B minus A. Each interval is paired: it resamples "
    "the same images for both. A difference is more than noise when its interval leaves out 0."
)


class Comparison(JsonMapping):
    """What `robust-det compare --json` prints, as a mapping. It prints as a verdict and tables.

    `Results.compare` makes one.

    Examples:
        >>> comparison = Results("runs/old").compare("runs/new", max_drop=0.02)
        >>> comparison["passed"], comparison["headline"][0]["interval"]
    """

    def __init__(
        self, a: Run, b: Run, attacks: Sequence[str] = (), max_drop: float | None = None
    ) -> None:
        self.changes = compare(a, b, attacks, max_drop)
        runs = [a] if a is b else [a, b]
        self.caveats = [
            f"{label}: {caveat}"
            for label, run in zip(labels([run.path for run in runs]), runs, strict=True)
            for caveat in answer.caveats(run.summary)
        ]
        super().__init__(replace(self.changes, notes=self.changes.notes + self.caveats))

    def row_table(self) -> Table:
        scores = " and ".join(dict.fromkeys(f"{score:g}" for score in self.changes.thresholds))
        header = ["row", "AP: A", "B", "difference", "B is"]
        header += [f"recall at {scores}: A", "B", "difference", "B is"]
        headline = self.changes.headline
        changes = [*headline, *(row for row in self.changes.rows if row not in headline)]
        rows = [[_row_name(row), *_delta_cells(row), *_delta_cells(row.recall)] for row in changes]
        return Table(header, rows)

    def moved_tables(self) -> Iterator[Table]:
        """Yield tables of the classes and images that changed most, for each headline row."""
        for change in self.changes.headline:
            classes = [
                [moved.name, percent(moved.a), percent(moved.b), signed(moved.b - moved.a)]
                for moved in change.classes
            ]
            images = [
                [
                    image.name,
                    f"{image.found[0]} to {image.found[1]} of {image.objects}",
                    " to ".join(map(str, image.false_alarms)),
                    " to ".join(f"{score:.2f}" for score in image.score),
                ]
                for image in change.images
            ]
            if classes:
                yield Table([f"classes: {change.row}", "AP: A", "B", "difference"], classes)
            if images:
                header = ["objects found", "false positives", "image score"]
                yield Table([f"images: {change.row}", *header], images)

    def __repr__(self) -> str:
        changes = self.changes
        parts = list(map(wrapped, changes.verdict))
        parts.append(wrapped(f"A is {changes.a}, and B is {changes.b}. {LEGEND}"))
        parts += [as_text([self.row_table(), *self.moved_tables()], self["notes"])]
        if changes.max_drop is not None:
            parts.append(wrapped(self._banner(changes.max_drop)))
        return "\n\n".join(parts)

    def _banner(self, max_drop: float) -> str:
        changes = self.changes
        word = "PASSED" if changes.passed else "FAILED"
        sentences = [f"{word}: no row may lose more than {100 * max_drop:g} AP."]
        limits = [limit for change in changes.headline for limit in change.limits]
        if changes.passed and limits:
            sentences.append(answer.limited_attack(limits))
        if changes.within_interval:
            sentences.append(WITHIN_INTERVAL)
        return " ".join(sentences)

    def _repr_html_(self) -> str:
        return page.render("verdict.html", comparison=self, legend=LEGEND)


def _row_name(change: Change) -> str:
    attacks = f" ({' and '.join(dict.fromkeys(change.attacks))})" if change.attacks else ""
    return change.row + attacks


def _delta_cells(delta: Delta | None) -> list[str]:
    if delta is None:
        return [""] * 4
    bounds = f" ({' to '.join(map(signed, delta.interval))})" if delta.interval else ""
    finding = "FAULTY" if delta.finding == "faulty" else delta.finding
    return [percent(delta.a), percent(delta.b), signed(delta.difference) + bounds, finding]
