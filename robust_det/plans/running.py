"""Runs a plan: checks every run, says what lies ahead, evaluates each, and publishes the verdict."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from robust_det import api
from robust_det.core.files import write_text
from robust_det.core.messages import USER_ERRORS, counted, shown
from robust_det.evaluation.launch import Evaluation
from robust_det.evaluation.rescoring import Rescoring, SourceRun
from robust_det.plans.file import PlanFile, PlannedRun
from robust_det.plans.loading import Loader
from robust_det.report.formats import Table, as_text
from robust_det.report.leaderboard import Contender, publish, publish_error, withdraw
from robust_det.report.results import Results, rebuild
from robust_det.report.transfer import CSV_FILE, Transfer, TransferMatrix
from robust_det.runs.distributed import ProcessGroup, joined
from robust_det.runs.folder import PLAN_COPY, RunFolder, file_name

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PlanOutcome:
    """What `run_plan` returns. It prints as the verdict.

    Args:
        path: the plan's folder.
        passed: whether every gate holds and every run is sound. False after a dry run.
        runs: the results of each run, by its name.
        verdict: the verdict in words, with the reason for each failure.

    Examples:
        >>> run_plan("plan.toml").runs["candidate"]["clean"]["AP"]
    """

    path: Path
    passed: bool = False
    runs: dict[str, Results] = field(default_factory=dict)
    verdict: str = "Nothing was run."

    def __str__(self) -> str:
        if not self.runs:
            return self.verdict
        return f"{self.verdict}\n\nLeaderboard: {self.path / 'index.html'}"


@shown()
def run_plan(
    path: str | Path,
    out: str | Path | None = None,
    *,
    dry_run: bool = False,
    command: str | None = None,
) -> PlanOutcome:
    """Run a plan file, as `robust-det run` does. With the same `out`, it resumes.

    Args:
        path: the TOML file. The working directory is its folder while it runs.
        out: the folder for index.html and the runs; by default runs/ and the plan's name.
        dry_run: check the plan and log the work ahead, but run and write nothing.
        command: what the reports show for repeating the runs.

    Examples:
        >>> assert run_plan("plan.toml", out="robustness").passed
    """
    path = Path(path).expanduser()
    folder = Path(out or Path("runs", path.stem)).expanduser().resolve()
    with joined() as group, ExitStack() as cleanup:
        group.broadcast(lambda: _check_folder(folder))
        is_resumed = group.broadcast((folder / PLAN_COPY).exists)
        if is_resumed and not dry_run:
            group.broadcast(lambda: _take_over(folder, cleanup))
        runner = _PlanRunner(PlanFile(path), Loader(folder, command), folder, group)
        with chdir(path.resolve().parent):
            runner.check(path)
            if dry_run:
                return PlanOutcome(folder)
            if not is_resumed:
                group.broadcast(lambda: _take_over(folder, cleanup))
            return runner.run()


@dataclass
class _PlanRunner:
    """One launch of a plan. Every worker of the group makes the same calls."""

    plan: PlanFile
    loader: Loader
    folder: Path
    group: ProcessGroup

    def check(self, path: Path) -> None:
        """Load and check every run, and then say how much of each is left to do."""
        rows = []
        left = 0
        total = 0
        for run in self.plan.runs:
            with _checking(f"{path}: {run.place} ({run.name})"):
                evaluation = self.loader.evaluation(run)
                passes, missing = evaluation.work_ahead(
                    RunFolder(Path(str(evaluation.options.out)))
                )
                has_attack = any(job.kind == "attack" for job, _ in evaluation.plan.tasks)
                if self.plan.has_transfer_matrix and not has_attack:
                    raise ValueError("transfer_matrix needs an attack; add one to `attacks`")
            for place, gate in run.gates.items():
                with _checking(f"{path}: {place} ({run.name})"):
                    evaluation.check_gate(gate, None)  # not by the rows of an earlier plan
            images = len(evaluation.dataset)
            rows.append([run.name, *map(str, (images, passes, missing, len(run.gates)))])
            left += missing
            total += images * passes
        summary = (
            f"{counted(len(rows), 'runs')} in {self.folder}. A pass is the clean one, a corruption, or a "
            f"round of an attack at one eps. Counting each image once per pass, {left} of {total} are to do."
        )
        if self.plan.has_transfer_matrix:
            summary += " Then each run's attacked images are scored on the other models."
        self._log(
            as_text([Table(["run", "images", "passes", "still to do", "gates"], rows)], [summary])
        )

    def run(self) -> PlanOutcome:
        """Evaluate each run and each transfer, and publish the verdict."""
        plan = self.plan
        self.group.broadcast(lambda: write_text(self.folder / PLAN_COPY, plan.text))
        runs = {}
        for number, run in enumerate(plan.runs, 1):
            self._log(f"\nRun {number} of {len(plan.runs)}: {run.name}")
            runs[run.name] = self._evaluate(self.loader.evaluation(run))
        matrix = TransferMatrix(list(self._transfers(runs))) if plan.has_transfer_matrix else None
        contenders = []
        for run in plan.runs:
            transfers = matrix.onto(run.name) if matrix else []
            contenders.append(
                Contender(run.name, run.model_name, run.data_name, runs[run.name], transfers)
            )
        passed, verdict = self.group.broadcast(
            partial(publish, plan.title, contenders, self.folder, matrix)
        )
        if matrix:
            self._log(
                f"\n{as_text(matrix.tables, matrix.warnings)}\nWrote {self.folder / CSV_FILE}"
            )
        return PlanOutcome(self.folder, passed, runs, verdict)

    def _transfers(self, runs: Mapping[str, Results]) -> Iterator[Transfer]:
        """Score the saved images of each finished run on every other model that has the same data."""
        for source in self.plan.runs:
            saved = self.group.broadcast(partial(SourceRun.read, RunFolder(runs[source.name].path)))
            for target in self.plan.runs:
                if target.data_name == source.data_name:
                    results = (
                        runs[source.name] if target is source else self._rescore(saved, target)
                    )
                    yield Transfer(source.name, target.name, source.data_name, results)

    def _rescore(self, source: SourceRun, target: PlannedRun) -> Results:
        name = f"{source.name} to {target.name}"
        self._log(f"\nTransfer from {name}")
        # No run's folder has a tilde in its name, so no two pairs share a folder.
        out = self.folder / "transfer" / f"{file_name(source.name)}~{file_name(target.name)}"
        return self._evaluate(Rescoring.of(source, self.loader.evaluation(target), name, out))

    def _evaluate(self, evaluation: Evaluation) -> Results:
        results = api.run_evaluation(evaluation)
        return self.group.broadcast(partial(_without_dropped_rows, results))

    def _log(self, message: str) -> None:
        if self.group.is_main:
            logger.info(message)


def _check_folder(folder: Path) -> None:
    if folder.is_file():
        raise ValueError(f"{folder} is a file; give a folder as --out")
    if folder.exists() and not (folder / PLAN_COPY).exists():
        RunFolder(folder).check_unused()


def _take_over(folder: Path, cleanup: ExitStack) -> None:
    """Lock the folder until `cleanup` closes, and remove the verdict of any earlier launch."""

    def on_exit(kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and (folder / PLAN_COPY).exists():
            with suppress(OSError):  # after a full disk, that error is the one to show
                publish_error(error, folder)

    cleanup.enter_context(RunFolder(folder).locked())
    withdraw(folder)
    cleanup.push(on_exit)


def _without_dropped_rows(results: Results) -> Results:
    """Leave out the rows that an earlier version of the plan asked for. Their records are kept."""
    folder = RunFolder(results.path)
    manifest = folder.manifest()
    manifest.dropped = [job.key for job in manifest.attacks if job.key not in manifest.asked]
    if not manifest.dropped:
        return results
    folder.save(manifest)
    return rebuild(results.path)


@contextmanager
def _checking(place: str) -> Iterator[None]:
    """Name the place in the plan in any error, and show only warnings meanwhile."""
    before = logging.root.manager.disable
    logging.disable(max(logging.INFO, before))
    try:
        yield
    except USER_ERRORS as error:
        raise ValueError(f"{place}: {error}") from error
    finally:
        logging.disable(before)
