"""Runs a plan: checks every run, says what lies ahead, evaluates each, and publishes the verdict."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from robust_det.cli import commands
from robust_det.cli.arguments import parser
from robust_det.cli.plan_file import PlanFile, PlannedRun
from robust_det.cli.plan_source import Place
from robust_det.core.files import write_text
from robust_det.core.messages import MENDABLE
from robust_det.core.specs import counted
from robust_det.evaluation.launch import Launch
from robust_det.report.cells import Cells
from robust_det.report.leaderboard import OUTPUTS, Entrant, publish
from robust_det.report.results import Results
from robust_det.report.tables import as_text
from robust_det.runs.distributed import joined
from robust_det.runs.folder import RunFolder, file_name

logger = logging.getLogger(__name__)
_COPY = "plan.used.toml"  # which also marks the folder as a plan's


class Ahead(NamedTuple):
    images: int
    passes: int
    left: int  # images, summed over the passes
    gates: int


class _Checked(Exception):
    """Leaves `evaluate` between its checks and its work."""

    def __init__(self, ahead: Ahead) -> None:
        self.ahead = ahead


class Grid:
    def __init__(self, plan: PlanFile, out: Path, command: str) -> None:
        self.plan, self.out, self.command = plan, out.resolve(), command
        self.home = plan.source.path.resolve().parent

    def run(self, dry: bool) -> bool:
        """Whether every gate is met. A dry run ends before the first image."""
        with _working_in(self.home), joined() as group:
            group.broadcast(self._check_folder)
            work = [self._checked(run) for run in self.plan.runs]
            if group.is_main:
                print(self._work_table(work), flush=True)
            if dry:
                return True
            group.broadcast(self._begin)
            for number, run in enumerate(self.plan.runs, 1):
                if group.is_main:
                    print(f"\n== {run.name} ({number} of {len(work)}) ==", flush=True)
                self._evaluate(run)
            return group.broadcast(self._publish)

    def _folder(self, run: PlannedRun) -> Path:
        return self.out / "runs" / file_name(run.name)

    def _evaluate(self, run: PlannedRun, **more: object) -> None:
        flags = vars(parser().parse_args(["evaluate", *map(str, run.words)]))
        del flags["command"]
        own = {"out": self._folder(run), "gates": list(run.gates.values())}
        commands.evaluate(flags | own | more, self.command)

    def _check_folder(self) -> None:
        if self.out.is_file():
            raise ValueError(f"{self.out} is a file; give a folder as --out")
        if self.out.exists() and not (self.out / _COPY).exists():
            RunFolder(self.out).check_unused()

    def _checked(self, run: PlannedRun) -> Ahead:
        result = self._try(run, quiet_up_to=logging.INFO)
        if isinstance(result, Ahead):
            return result
        raise self.plan.source.error(self._cause(run, str(result)), f"{run.name}: {result}")

    def _try(self, run: PlannedRun, quiet_up_to: int) -> Ahead | Exception:
        def stop(launch: Launch) -> None:
            passes, left = launch.work_ahead(RunFolder(self._folder(run)))
            raise _Checked(Ahead(len(launch.dataset), passes, left, len(run.gates)))

        before = logging.root.manager.disable
        logging.disable(max(quiet_up_to, before))
        try:
            self._evaluate(run, _on_checked=stop)
        except _Checked as checked:
            return checked.ahead
        except MENDABLE as error:
            return error
        finally:
            logging.disable(before)
        raise AssertionError("evaluate did not stop after its checks")

    def _cause(self, run: PlannedRun, message: str) -> Place:
        """The gate, attack or defense without which the error is gone, else a value that it quotes."""
        removable = ("--attack", "--defense", "--corruption")
        for place in [*run.gates, *(word.place for word in run.words if word.flag in removable)]:
            if str(self._try(run.without(place), logging.WARNING)) != message:
                return place
        quoted = [
            word
            for word in run.words
            if re.search(rf"(?<!\w){re.escape(word.value or word.flag)}(?!\w)", message)
        ]
        likeliest = max(quoted, key=lambda word: len(word.value or ""), default=None)
        return likeliest.place if likeliest and len(likeliest.value or "") > 2 else run.place

    def _work_table(self, work: list[Ahead]) -> str:
        header = ["run", "images", "passes", "still to do", "gates"]
        rows = [[run.name, *map(str, own)] for run, own in zip(self.plan.runs, work, strict=True)]
        left, total = sum(own.left for own in work), sum(own.images * own.passes for own in work)
        summary = (
            f"{counted(len(work), 'run')} in {self.out}. A pass is the clean one, a corruption, or "
            f"a round of an attack at one eps. Of images times passes, {left} of {total} are to do."
        )
        return as_text([Cells(header, rows)], [summary])

    def _begin(self) -> None:
        """If this launch is cut short, an earlier one's verdict must not pass for its own."""
        write_text(self.out / _COPY, self.plan.source.text)
        cards = RunFolder(self.out).own("cards").glob("*.json")
        for path in [*(self.out / name for name in OUTPUTS), *cards]:
            path.unlink(missing_ok=True)

    def _publish(self) -> bool:
        entrants = [
            Entrant(run.name, run.model, run.data, Results(self._folder(run)))
            for run in self.plan.runs
        ]
        verdict, failed = publish(self.plan.title, entrants, self.out)
        print(f"\n{verdict}")
        for test in failed:
            print(f"  {test.entrant.name}: {test.reasons[0]}")
        print(f"\nLeaderboard: {self.out / 'index.html'}")
        return not failed


@contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    """There, every path and `module:name` of the plan is relative to its file."""
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)
