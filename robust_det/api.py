"""The public entry points: `evaluate`, `train` and `train_patch`."""

import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from robust_det.core.messages import shown
from robust_det.core.options import as_list, check_keys
from robust_det.core.settings import (
    DataOptions,
    EvaluateOptions,
    JobOptions,
    ModelOptions,
    PatchOptions,
    TrainOptions,
)
from robust_det.data.dataset import Dataset
from robust_det.data.discover import as_dataset, load_dataset, read_dataset
from robust_det.data.in_memory import PairDataset
from robust_det.data.labels import read_label_map
from robust_det.detectors.detector import Detector
from robust_det.detectors.devices import choose_device
from robust_det.detectors.loading import load_detector
from robust_det.detectors.wrappers.ensemble import ensemble_of
from robust_det.estimator import RobustDetector
from robust_det.estimator.art_estimator import as_detector, note_weights
from robust_det.estimator.pixels import ArtPairs, is_art_data
from robust_det.evaluation.access import asked_for, is_black_box
from robust_det.evaluation.launch import Evaluation
from robust_det.evaluation.plan import Plan
from robust_det.report.results import Results, rebuild
from robust_det.report.training import write_curves
from robust_det.runs.distributed import current_device, joined, world_size
from robust_det.runs.folder import RunFolder
from robust_det.training.checkpoint import read_state
from robust_det.training.patch import PatchTraining
from robust_det.training.preparation import check_trainable, prepare
from robust_det.training.run import Training
from robust_det.training.schedule import budget_at, settled, unused_options
from robust_det.training.undo import undone_by_errors

Model = RobustDetector | Detector
J = TypeVar("J", bound=JobOptions)


@EvaluateOptions.as_keywords
@shown()
def evaluate(
    detector: Model,
    data: object = None,
    *,
    source: Model | Sequence[Model] | None = None,
    limit: int | None = None,
    **options: Any,
) -> Results:
    """Score a detector, clean and under each attack. With the same `out`, it resumes.

    Args:
        detector: the model as it is deployed.
        data: whatever `--data` takes, a `robust_det.data.Dataset`, a torch `Dataset` of
            (image, target), or ART's (x, y) in the estimator's units and layout. By default, four
            bundled photos.
        source: for transfer, the only model or models that the attacker knows.
        limit: how many images to take from the start.
        options: the flags of `robust-det evaluate`. An attack object keeps its own eps.

    Examples:
        >>> detector = RobustDetector("retinanet_resnet50_fpn")
        >>> results = evaluate(detector, "labels.json", attacks=["pgd", "auto"], eps="4/255")
        >>> results["attacks"][1]["metrics"]["AP"]
    """
    chosen = _keywords(EvaluateOptions, options)
    sources = None if source is None else as_list(source)
    return run_evaluation(check_evaluation(detector, sources, data, limit, chosen))


@TrainOptions.as_keywords
@shown()
def train(detector: Model, data: object, **options: Any) -> Path:
    """Train the model in place, and return its weights.safetensors. With the same `out`, it resumes.

    Args:
        detector: its head is replaced if it lacks a class of the data.
        data: as for `evaluate`. Where it has splits, `train` is read.
        options: the flags of `robust-det train`.

    Examples:
        >>> detector = RobustDetector("fasterrcnn_resnet50_fpn")
        >>> weights = train(detector, "train.json", eps="4/255", val="val.json", out="hardened")
        >>> evaluate(detector, "test.json", attacks="auto", eps="4/255")
    """
    return run_training(detector, data, _keywords(TrainOptions, options))


@PatchOptions.as_keywords
@shown()
def train_patch(
    detector: Model | Sequence[Model],
    data: object = None,
    *,
    limit: int | None = None,
    **options: Any,
) -> Path:
    """Train a universal patch and return its PNG. With the same `out`, it resumes.

    Args:
        detector: the model, or several models for a patch that transfers better.
        data, limit: as for `evaluate`.
        options: the flags of `robust-det patch`.

    Examples:
        >>> patch = train_patch(detector, "train.json", epochs=5)
        >>> evaluate(detector, "test.json", attacks="patch", patch=patch)
    """
    return run_patch_training(as_list(detector), data, limit, _keywords(PatchOptions, options))


def load_detectors(models: Sequence[ModelOptions]) -> list[Detector]:
    """Load models that share a device, so that a `.cuda()` in the user's code means that device."""
    with current_device(choose_device(models[0].device)):
        return [load_detector(model) for model in models]


def load_evaluation(
    model: ModelOptions,
    sources: Sequence[ModelOptions],
    data: DataOptions,
    options: EvaluateOptions,
) -> Evaluation:
    """Load and check the evaluation that flags or a plan name. Data loads first, as it is quicker."""
    dataset = read_dataset(replace(data, seed=model.seed))
    detector, *others = load_detectors([model, *sources])
    return check_evaluation(detector, others or None, dataset, None, options)


@torch.inference_mode(False)
def check_evaluation(
    detector: Model,
    sources: Sequence[Model] | None,
    data: object,
    limit: int | None,
    options: EvaluateOptions,
) -> Evaluation:
    """Check all that can be checked before any work, and write nothing."""
    options = _checked(options)
    given = [as_detector(each).pin() for each in (detector, *(sources or ()))]
    if options.out and (folder := RunFolder(Path(options.out))).started:
        if folder.was_attacked_as_black_box() and not is_black_box(given[0]):
            _refuse_weaker_gate(folder, options)
            given[0] = given[0].with_setup(black_box=True)
        manifest = folder.manifest()
        stored = manifest.settings
        if manifest.attacks and options.steps is None:
            options = replace(options, steps=stored.steps)
        given[0] = _with_stored_precision(given[0], stored.precision)
        source_precision = (stored.source or stored).precision
        given[1:] = [_with_stored_precision(each, source_precision) for each in given[1:]]
    dataset = _dataset(detector, data, limit, options)
    target, *others = (
        replace(asked_for(each, dataset, options.label_map), threshold=options.threshold)
        for each in given
    )
    if options.truth == "clean" and dataset.labelled:
        options.warn_if_given(["label_map"], "--truth clean reads no labels")
        dataset, options = dataset.without_labels(), replace(options, label_map=None)
    source = None if sources is None else ensemble_of(others).pin()
    with current_device(target.device):
        return Evaluation(Plan(target, source, options), dataset)


@torch.inference_mode(False)
def run_evaluation(evaluation: Evaluation) -> Results:
    out = evaluation.options.out
    for gate in evaluation.gates:
        evaluation.check_gate(gate, RunFolder(Path(out)) if out else None)
    path = _folder(evaluation.options)
    with current_device(evaluation.plan.detector.device):
        return evaluation.run(RunFolder(path), lambda: rebuild(path))


@torch.inference_mode(False)
def run_training(detector: Model, data: object, options: TrainOptions) -> Path:
    options = _checked(options)
    budget_at(options)  # which checks eps against the 8-bit grid
    pinned = as_detector(detector).pin()
    stored = read_state(Path(options.out)).get("settings", {}) if options.out else {}
    if options.out and not stored:
        RunFolder(Path(options.out)).check_unused()
    options = settled(options, stored, "candidates" in pinned.capabilities)
    for name, reason in unused_options(options, validates=options.val is not None).items():
        options.warn_if_given([name], reason)
    dataset = _dataset(detector, data, None, options, "train").clipped()
    held_out = None
    if options.val is not None:
        held_out = _dataset(detector, options.val, None, options).clipped()
    check_trainable(pinned, options, [dataset] if held_out is None else [dataset, held_out])
    # Some refusals need the new head, and zero gradients show only in training.
    with current_device(pinned.device), undone_by_errors(pinned.adapter), joined() as group:
        setup = prepare(pinned, dataset, held_out, options.label_map, options)
        folder = _folder(options)
        training = Training(setup, folder, group, options.progress)
        path = training.run(options.loaders or 1, partial(write_curves, folder))
    if isinstance(detector, RobustDetector):
        note_weights(detector, path)
    return path


@torch.inference_mode(False)
def run_patch_training(
    detectors: Sequence[Model], data: object, limit: int | None, options: PatchOptions
) -> Path:
    if not detectors:
        raise ValueError("a patch is trained on a model, and the list of models is empty")
    options, pinned = _checked(options), [as_detector(each).pin() for each in detectors]
    dataset = _dataset(detectors[0], data, limit, options, "train").clipped()
    if options.out and (stored := read_state(Path(options.out)).get("settings")):
        pinned = [_with_stored_precision(each, stored["precision"]) for each in pinned]
    prepared = [asked_for(each, dataset, options.label_map) for each in pinned]
    with current_device(pinned[0].device):
        training = PatchTraining(prepared, dataset, options)
        return training.run(_folder(options), options.progress)


def _refuse_weaker_gate(folder: RunFolder, options: EvaluateOptions) -> None:
    """Refuse to judge a gate by black-box attacks, once the option that asked for them is dropped."""
    if options.gates or options.fail_under is not None:
        raise ValueError(
            f"{folder.path} holds black-box attacks, which could pass a gate that white-box ones "
            "would fail. Add --black-box to go on with them, or give another --out."
        )


def _with_stored_precision(detector: Detector, stored: str) -> Detector:
    """Let a resumed job keep the precision that `auto` chose, since another timing may differ."""
    return detector.with_setup(precision=stored) if detector.setup.chose_precision else detector


def _keywords(kind: type[J], given: dict[str, Any]) -> J:
    check_keys(given, kind.declared(without="flags"), str)
    return kind.read(given)


def _checked(options: J) -> J:
    """Check the folder, and read a label map that was given as text."""
    if options.out is None and world_size() > 1:
        raise ValueError("several workers need one folder that all can reach; give it as --out")
    out = options.out and Path(options.out).expanduser()
    for place in (out, *out.parents) if out else ():
        if place.exists() and not place.is_dir():
            raise ValueError(f"{place} is a file; give a folder as --out")
    label_map = options.label_map
    if isinstance(label_map, str | Path):
        label_map = read_label_map(str(label_map))
    return replace(options, out=str(out) if out else None, label_map=label_map)


def _dataset(
    detector: Model, data: object, limit: int | None, options: JobOptions, split: str = "val"
) -> Dataset:
    """Read any kind of data, with the channels that the model takes."""
    channels = as_detector(detector).adapter.channels
    if isinstance(data, str | os.PathLike):
        data = load_dataset(os.fspath(data), limit=limit, default_split=split)
    elif is_art_data(data):
        if not isinstance(detector, RobustDetector):
            detector = RobustDetector.around(detector)
        data = ArtPairs(detector.pixels, *data)  # type: ignore[misc]
    dataset = as_dataset(data, limit, options.data_classes, channels)
    if 3 not in channels and not isinstance(dataset, PairDataset):
        raise ValueError(
            f"the model takes {max(channels)} channels, and image files are read as RGB; "
            "in Python, give the data as (image, target) pairs"
        )
    return dataset


def _folder(options: JobOptions) -> Path:
    """Return the folder that was given, or make a new one under runs/."""
    if options.out:
        return Path(options.out)
    Path("runs").mkdir(exist_ok=True)
    name = time.strftime("%Y-%m-%d_%H%M%S")
    try:
        Path("runs", name).mkdir()
    except FileExistsError:
        name = Path(tempfile.mkdtemp(prefix=f"{name}_", dir="runs")).name
    return Path("runs", name)
