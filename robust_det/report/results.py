"""A finished run, to read and print."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from robust_det.analysis.evidence import read_run
from robust_det.analysis.gates import judge
from robust_det.analysis.summary import summarise
from robust_det.core.files import write_text
from robust_det.report import page, tables
from robust_det.report.formats import JsonMapping
from robust_det.report.terminal import run_text
from robust_det.report.verdict import Comparison
from robust_det.runs.folder import RunFolder
from robust_det.runs.gates import Gate
from robust_det.runs.migration import is_ungraded
from robust_det.runs.results import Summary

if TYPE_CHECKING:
    import pandas


class Results(JsonMapping):
    """A run's results.json, as a mapping. It prints as a table, also in Jupyter.

    Args:
        path: the run folder.

    Examples:
        >>> results = Results("runs/sweep")
        >>> results["clean"]["AP"], results.shortfalls(0.2)
    """

    def __init__(self, path: str | Path, _summary: Summary | None = None) -> None:
        self.path = Path(path)
        self.summary = _summary or RunFolder(self.path).summary()
        if is_ungraded(self.summary):
            self.summary = summarise(RunFolder(self.path), False, self.summary.threshold)
        super().__init__(self.summary)

    @property
    def name(self) -> str:
        """The name that a plan gave the run, or else that of its folder."""
        return RunFolder(self.path).name

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a row for the clean pass, each attack and each corruption, with figures as fractions."""
        import pandas

        return pandas.DataFrame(tables.records(self.summary))

    def shortfalls(self, least_ap: float | None) -> list[str]:
        """Return the reasons why the run fails a gate at this AP, which is a fraction.

        With None, use the gates that it was run with. A pass that could score no image fails even
        without a gate.
        """
        if least_ap is not None:
            if not 0 <= least_ap <= 1:
                raise ValueError(
                    f"the gate is a fraction here; for {least_ap:g} AP pass {least_ap / 100:g}"
                )
            return judge(Gate("AP", least_ap), self.summary).reasons
        lost = (row for row in self.summary.rows if len(row.failed) == self.summary.images)
        reasons = [f"no image could be scored in the row {row.title}" for row in lost]
        reasons += [reason for verdict in self.summary.gates for reason in verdict.reasons]
        return list(dict.fromkeys(reasons))

    def compare(
        self,
        other: "Results | str | Path | None" = None,
        *,
        attacks: Sequence[str] = (),
        max_drop: float | None = None,
    ) -> Comparison:
        """Compare this run with another, or two attacks, and test whether the difference is noise.

        Args:
            other: a run on the same images under the same threat model, or its folder.
            attacks: two names. The first is from this run, the second from `other` or this run.
            max_drop: the AP, a fraction, that `other` may lose. It fills in "passed" and "reasons".

        Examples:
            >>> Results("runs/old").compare("runs/new", max_drop=0.02)["passed"]
            >>> Results("runs/old").compare(attacks=["pgd", "apgd"])
        """
        if isinstance(attacks, str) or len(attacks) not in ((2,) if other is None else (0, 2)):
            raise ValueError("compare takes another run, or the names of two attacks, or both")
        first = second = read_run(self.path, self["threshold"])
        if isinstance(other, Results):
            second = read_run(other.path, other["threshold"])
        elif other is not None:
            second = read_run(Path(other).expanduser())
        return Comparison(first, second, attacks, max_drop)

    def __repr__(self) -> str:
        return run_text(self.summary)

    def _repr_html_(self) -> str:
        return page.render("notebook.html", summary=self.summary)


def rebuild(path: Path, threshold: float | None = None) -> Results:
    """Write a run's results.json, report.html and COCO files from its records."""
    folder = RunFolder(path)
    results = Results(path, summarise(folder, threshold=threshold))
    folder.save_summary(dict(results))
    write_text(path / "report.html", page.run_page(results.summary, folder, path))
    return results


def recompute(path: Path, threshold: float | None = None) -> Results:
    """Compute a run's results from its records, without writing anything."""
    return Results(path, summarise(RunFolder(path), export=False, threshold=threshold))
