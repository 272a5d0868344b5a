"""Loads a plan's data and models, each only once however many runs use it."""

from dataclasses import replace
from pathlib import Path

from robust_det import api
from robust_det.core.settings import DataOptions, ModelOptions, without_no_source
from robust_det.data.dataset import Dataset
from robust_det.data.discover import read_dataset
from robust_det.defenses import read_defense
from robust_det.detectors.detector import Detector
from robust_det.evaluation.launch import Evaluation
from robust_det.plans.file import PlannedRun
from robust_det.runs.distributed import current_device
from robust_det.runs.folder import file_name

_MOST_KEPT_BYTES = 2**30  # of weights; further models are loaded anew, or they might fill a GPU


class Loader:
    """Keeps what a plan's check has loaded, for its runs.

    Args:
        folder: the plan's.
        command: what the reports show for repeating the runs.
    """

    def __init__(self, folder: Path, command: str | None) -> None:
        self._folder = folder
        self._command = command
        # The first two are by the repr of their options, which hold lists and so have no hash.
        self._datasets: dict[str, Dataset] = {}
        self._detectors: dict[str, Detector] = {}
        self._evaluations: dict[str, Evaluation] = {}
        self._kept_bytes = 0

    def evaluation(self, run: PlannedRun) -> Evaluation:
        """Return a run's evaluation, checked and ready to start."""
        if run.name in self._evaluations:
            return self._evaluations[run.name]
        out = str(self._folder / "runs" / file_name(run.name))
        gates = list(run.gates.values())
        options = replace(run.options, name=run.name, out=out, gates=gates, command=self._command)
        dataset = self._dataset(run.data)
        source_options, options = without_no_source(run.sources, options)
        models = [run.model, *source_options]
        detector, *sources = map(self._detector, models)
        evaluation = api.check_evaluation(detector, sources or None, dataset, options)
        if all(repr(_undefended(model)) in self._detectors for model in models):
            self._evaluations[run.name] = evaluation
        return evaluation

    def _dataset(self, options: DataOptions) -> Dataset:
        if repr(options) not in self._datasets:
            self._datasets[repr(options)] = read_dataset(options)
        return self._datasets[repr(options)]

    def _detector(self, options: ModelOptions) -> Detector:
        """Return a model behind its defenses. Runs that differ only in those share the model."""
        undefended = _undefended(options)
        detector = self._detectors.get(repr(undefended))
        if detector is None:
            (detector,) = api.load_detectors([undefended])
            size = sum(weight.nbytes for weight in detector.adapter.model.parameters())
            if self._kept_bytes + size <= _MOST_KEPT_BYTES:
                self._detectors[repr(undefended)] = detector
                self._kept_bytes += size
        with current_device(detector.device):
            return detector.behind(map(read_defense, options.defense))


def _undefended(options: ModelOptions) -> ModelOptions:
    return replace(options, defense=())
