"""A finished run, to read and print."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from robust_det.core.files import write_text
from robust_det.evaluation.evidence import read_run
from robust_det.evaluation.gates import judge
from robust_det.evaluation.summary import summarise
from robust_det.report import answer, deployed, page, prose, tables
from robust_det.report.verdict import Comparison
from robust_det.runs.folder import RunFolder
from robust_det.runs.gates import Gate
from robust_det.runs.results import Figures, Summary

if TYPE_CHECKING:
    import pandas


class Results(Mapping[str, Any]):
    """A run's results.json, as a mapping. It prints as a table, also in Jupyter.

    Args:
        path: the run folder.

    Examples:
        >>> results = Results("runs/sweep")
        >>> results["clean"]["AP"], results.shortfalls(0.2)
    """

    def __init__(self, path: str | Path, _summary: Summary | None = None) -> None:
        self.path = Path(path)
        self._summary = _summary or RunFolder(self.path).summary()
        self._stored = msgspec.json.decode(msgspec.json.encode(self._summary))

    def __getitem__(self, key: str) -> Any:
        return self._stored[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for the clean pass, each attack and each corruption, with every figure as a fraction."""
        import pandas

        return pandas.DataFrame(tables.records(self))

    def shortfalls(self, least_ap: float | None) -> list[str]:
        """Why the run fails a gate at this AP, a fraction.

        With None, why it fails the gates that it was run with. A pass that could score no image
        fails even without a gate.
        """
        if least_ap is not None:
            if not 0 <= least_ap <= 1:
                raise ValueError(
                    f"the gate is a fraction here; for {least_ap:g} AP pass {least_ap / 100:g}"
                )
            return judge(Gate("AP", least_ap), self._summary).reasons
        passes: list[tuple[str, Figures]] = [("the clean pass", self._summary.clean_details)]
        passes += [(entry.title, entry) for entry in self._summary.entries]
        lost = (name for name, entry in passes if len(entry.failed) == self["images"])
        reasons = [reason for verdict in self._summary.gates for reason in verdict.reasons]
        return [*(f"no image could be scored in {name}" for name in lost), *dict.fromkeys(reasons)]

    def compare(
        self,
        other: "Results | str | Path | None" = None,
        *,
        attacks: Sequence[str] = (),
        max_drop: float | None = None,
    ) -> Comparison:
        """How far another run, or another attack, lies from this one, and whether that is noise.

        Args:
            other: a run on the same images under the same threat model, or its folder.
            attacks: two names. The first is of this run, and the second of `other` or of this too.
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
        checks = [
            prose.wrapped(f"  {prose.VERDICTS[check['passed']]:<9}{check['message']}", indent=11)
            for check in self["checks"]
            if check["passed"] is not None
        ]
        notes = [*deployed.corruption_means(self), *answer.searches(self), *prose.notes(self)]
        legend = f"{prose.legend(self)} {prose.OPERATING_LEGEND}"
        table = tables.as_text(tables.every_table(self), [*notes, legend])
        threat = prose.wrapped(prose.threat_model(self))
        bound = [answer.UPPER_BOUND] * any(entry["eps"] for entry in self["attacks"])
        closing = [*map(str, answer.cards(self)[:-1]), *bound, *prose.gates(self)]
        ending = ["", *(prose.wrapped(line, indent=2) for line in closing)] if closing else []
        return "\n".join([threat, "", table, "", "Self-checks", *checks, *ending])

    def _repr_html_(self) -> str:
        return page.render("notebook.html", results=self)


def rebuild(path: Path, threshold: float | None = None) -> Results:
    """Write a run's results.json, report.html and COCO files from its records."""
    folder = RunFolder(path)
    summary = summarise(folder, threshold=threshold)
    folder.save_summary(summary)
    results = Results(path, summary)
    write_text(path / "report.html", page.run_page(results, folder))
    return results


def recompute(path: Path, threshold: float | None = None) -> Results:
    """From the records, without writing anything."""
    return Results(path, summarise(RunFolder(path), export=False, threshold=threshold))
