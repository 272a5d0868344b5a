"""A finished run, to read and print."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from robust_det.core.files import write_text
from robust_det.evaluation.checks import INVALIDATING
from robust_det.evaluation.summary import summarise
from robust_det.report import page, prose, tables
from robust_det.runs.folder import RunFolder
from robust_det.runs.results import Summary

if TYPE_CHECKING:
    import pandas


class Results(Mapping[str, Any]):
    """A run's results.json, as a mapping. It prints as a table, also in Jupyter.

    Args:
        path: the run folder.

    Example:
        >>> results = Results("runs/sweep")
        >>> results["clean"]["AP"], results.shortfalls(0.2)
    """

    def __init__(self, path: str | Path, _summary: Summary | None = None) -> None:
        self.path = Path(path)
        summary = _summary or RunFolder(self.path).summary()
        self._stored = msgspec.json.decode(msgspec.json.encode(summary))

    def __getitem__(self, key: str) -> Any:
        return self._stored[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for the clean pass and for each attack, with every figure as a fraction."""
        import pandas

        return pandas.DataFrame(tables.records(self))

    def shortfalls(self, least_ap: float | None) -> list[str]:
        """Why the run fails a gate at this AP, a fraction.

        Without a gate, only a pass that could score no image fails.
        """
        passes = [("the clean pass", self["clean_details"] | {"metrics": self["clean"]})]
        passes += [(prose.full_title(entry), entry) for entry in self["attacks"]]
        if least_ap is None:
            lost = (name for name, entry in passes if len(entry["failed"]) == self["images"])
            return [f"no image could be scored in {name}" for name in lost]
        if not 0 <= least_ap <= 1:
            raise ValueError(
                f"the gate is a fraction here; for {least_ap:g} AP pass {least_ap / 100:g}"
            )
        reasons = [
            f"{name} leaves AP {100 * ap:.2f}, under {100 * least_ap:g}"
            for name, entry in passes
            if (ap := entry["metrics"]["AP"] or 0) < least_ap
        ]
        failed = (check for check in self["checks"] if check["passed"] is False)
        return reasons + [check["message"] for check in failed if check["name"] in INVALIDATING]

    def __repr__(self) -> str:
        checks = [
            prose.wrapped(f"  {prose.VERDICTS[check['passed']]:<9}{check['message']}", indent=11)
            for check in self["checks"]
            if check["passed"] is not None
        ]
        table = tables.as_text(tables.cells(self), [*prose.notes(self), prose.LEGEND])
        threat = prose.wrapped(prose.threat_model(self))
        return "\n".join([threat, "", table, "", "Self-checks", *checks])

    def _repr_html_(self) -> str:
        return page.render("notebook.html", results=self)


def rebuild(path: Path) -> Results:
    """Write a run's results.json, report.html and COCO files from its records."""
    folder = RunFolder(path)
    summary = summarise(folder)
    folder.save_summary(summary)
    results = Results(path, summary)
    write_text(path / "report.html", page.run_page(results, folder))
    return results


def recompute(path: Path) -> Results:
    """From the records, without writing anything."""
    return Results(path, summarise(RunFolder(path), export=False))
