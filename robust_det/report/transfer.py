"""The transfer matrix of a plan: the AP of each model on the images that were crafted on each."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from robust_det.analysis.percent import percent
from robust_det.core.defaults import NOTICEABLE_AP
from robust_det.core.files import write_text
from robust_det.report import answer, tables
from robust_det.report.comparison import merged_caveats
from robust_det.report.formats import Table, as_csv, as_latex
from robust_det.report.results import Results
from robust_det.runs.gates import Verdict
from robust_det.runs.results import Row

CSV_FILE = "transfer.csv"
LATEX_FILE = "transfer.tex"
CAPTION = (
    "Transfer: AP in percent. Each row's images were crafted on that model, and each column's model "
    "was scored on them. A star marks a model's own images, whose figure has the grade of its "
    "run. A figure without a star is always limited (crafted on a source model)."
)


class Transfer(NamedTuple):
    """One model's run on the images that were crafted on another, or on itself."""

    source: str
    target: str
    data: str
    results: Results

    @property
    def is_own(self) -> bool:
        return self.source == self.target

    @property
    def faults(self) -> list[str]:
        return [
            f"On the images from {self.source}: {fault}" for fault in self.results.summary.faults
        ]


def worst_verdict(direct: Verdict, transfers: Sequence[Transfer]) -> Verdict:
    """Judge a model's gate by the images from other models too, since its attacker could use those."""
    verdicts = [direct]
    for transfer in transfers:
        for verdict in transfer.results.summary.gates:
            if verdict.gate != direct.gate:
                continue
            origin = f"on the images from {transfer.source}"
            reasons = [f"{origin}, {reason}" for reason in verdict.reasons]
            verdict = replace(
                verdict, title=direct.title, row=f"{verdict.row}, {origin}", reasons=reasons
            )
            if verdict.grade != "faulty":  # a lower figure is only closer to the truth
                verdict = replace(verdict, grade=direct.grade, limits=direct.limits)
            verdicts.append(verdict)
    return min(verdicts, key=lambda verdict: (verdict.passed, verdict.value or 0))


class _Cell(NamedTuple):
    """One figure of the matrix."""

    transfer: Transfer
    row: Row
    source_row: Row  # the same attack in the source's own run


class TransferMatrix:
    """The figures of every source and target. Each model's own run is among `transfers`."""

    def __init__(self, transfers: Sequence[Transfer]) -> None:
        self.transfers = transfers
        self._own_runs = {run.source: run.results.summary for run in transfers if run.is_own}
        self._cells = [
            _Cell(transfer, row, source_row)
            for transfer in transfers
            for source_row in self._own_runs[transfer.source].transferred_attacks
            for row in transfer.results.summary.transferred_attacks
            if (row.spec, row.eps) == (source_row.spec, source_row.eps)
        ]

    def onto(self, target: str) -> list[Transfer]:
        """Return a model's runs on the images from the other models."""
        return [
            transfer
            for transfer in self.transfers
            if transfer.target == target and not transfer.is_own
        ]

    @property
    def tables(self) -> list[Table]:
        """A table of sources by targets for each data set, attack and eps."""
        cells_by_table: dict[tuple[str, str], list[_Cell]] = defaultdict(list)
        for cell in self._cells:
            cells_by_table[cell.transfer.data, cell.source_row.title].append(cell)
        return [self._table(title, cells) for (_, title), cells in cells_by_table.items()]

    @property
    def warnings(self) -> list[str]:
        """The failed self-checks of the transfers, and each transfer that beats a direct attack."""
        failed_checks = [
            f"{transfer.results.name}: {warning}"
            for transfer in self.transfers
            if not transfer.is_own
            for warning in answer.warnings(transfer.results.summary)
        ]
        return [*failed_checks, *self._beaten_attacks()]

    def write(self, folder: Path) -> None:
        write_text(folder / CSV_FILE, as_csv(list(map(_record, self._cells))))
        notes = [*self.warnings, *self._limits_of_own_figures()]
        notes += ["On the models' own runs:", *merged_caveats(self._own_runs)]
        write_text(folder / LATEX_FILE, as_latex(self.tables, notes))

    def _table(self, title: str, cells: Sequence[_Cell]) -> Table:
        targets = list(dict.fromkeys(cell.transfer.target for cell in cells))
        clean_rows = [self._own_runs[target].clean_row for target in targets]
        lines = [["clean images", *map(_figure, clean_rows)]]
        figures_by_source: dict[str, list[str]] = defaultdict(list)
        for transfer, row, _ in cells:
            figures_by_source[transfer.source].append("*" * transfer.is_own + _figure(row))
        lines += [[f"from {source}", *figures] for source, figures in figures_by_source.items()]
        return Table([title, *targets], lines, caption=CAPTION)

    def _limits_of_own_figures(self) -> Iterator[str]:
        models_by_limit: dict[tuple[str, str], list[str]] = defaultdict(list)
        for transfer, row, _ in self._cells:
            if transfer.is_own and row.grade == "limited":
                models_by_limit[row.title, answer.grade(row)].append(transfer.source)
        for (title, grade), models in models_by_limit.items():
            yield f"For {', '.join(models)}, the starred figure of {title} is {grade}."

    def _beaten_attacks(self) -> Iterator[str]:
        for transfer, row, _ in self._cells:
            for direct in self._own_runs[transfer.target].worst_attacks:
                if direct.eps == row.eps and not row.faults and direct.ap - row.ap > NOTICEABLE_AP:
                    yield (
                        f"Warning: {transfer.target} keeps {percent(direct.ap)} AP under its own "
                        f"attacks, but only {percent(row.ap)} under {row.title} from "
                        f"{transfer.source}, so the true figure is at most that."
                    )


def _figure(row: Row) -> str:
    return percent(row.metrics["AP"]) + (" FAULTY" if row.faults else "")


def _record(cell: _Cell) -> dict[str, object]:
    transfer = cell.transfer
    summary = transfer.results.summary
    names = {"source": transfer.source, "target": transfer.target, "data": transfer.data}
    figures = tables.record(summary, cell.source_row.label, cell.row)
    figures.pop("source", None)  # which here is the model of the matrix's row, also on the diagonal
    return names | figures | {"clean_AP": summary.clean["AP"]}
