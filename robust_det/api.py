"""The public entry points: `evaluate`, `train` and `train_patch`."""

import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from robust_det.core import defaults
from robust_det.core.messages import shown
from robust_det.core.options import as_list, check_keys
from robust_det.core.settings import (
    DataOptions,
    EvaluateOptions,
    JobOptions,
    ModelOptions,
    PatchOptions,
    TrainOptions,
    without_no_source,
)
from robust_det.data.dataset import Dataset
from robust_det.data.discover import as_dataset, read_dataset
from robust_det.data.in_memory import PairDataset
from robust_det.data.labels import read_label_map
from robust_det.detectors.detector import Detector
from robust_det.detectors.devices import choose_device
from robust_det.detectors.loading import load_detector
from robust_det.detectors.stack.black_box import QueryCounter
from robust_det.detectors.trained import is_safetensors, read_info
from robust_det.detectors.wrappers.ensemble import ensemble_of
from robust_det.estimator import RobustDetector
from robust_det.estimator.art_estimator import as_detector, note_weights
from robust_det.estimator.pixels import ArtPairs, is_art_data
from robust_det.evaluation.access import asked_for
from robust_det.evaluation.launch import Evaluation
from robust_det.evaluation.plan import Plan
from robust_det.report.results import Results, rebuild
from robust_det.report.training import write_curves
from robust_det.runs.distributed import current_device, joined, world_size
from robust_det.runs.folder import RunFolder
from robust_det.runs.migration import check_continuable
from robust_det.training.checkpoint import read_state
from robust_det.training.patches.run import PatchTraining
from robust_det.training.preparation import check_trainable, is_same_data, prepare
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
    source: Model | Sequence[Model] | str | None = None,
    limit: int | None = None,
    sample: int | None = None,
    **options: object,
) -> Results:
    """Score a detector, clean and under each attack. With the same `out`, it resumes.

    Args:
        detector: the model as it is deployed.
        data: whatever `--data` takes, a `robust_det.data.Dataset`, a torch `Dataset` of
            (image, target), or ART's (x, y) in the estimator's units and layout. By default, four
            bundled photos.
        source: the model or models whose gradients the attacker has, or "none".
        limit: how many images to take from the start.
        sample: how many images to take at random, by the detector's seed.
        options: the flags of `robust-det evaluate`. An attack object keeps its own eps.

    Examples:
        >>> detector = RobustDetector("retinanet_resnet50_fpn")
        >>> results = evaluate(detector, "labels.json", attacks=["pgd", "auto"], eps="4/255")
        >>> results["attacks"][1]["metrics"]["AP"]
    """
    chosen = _keywords(EvaluateOptions, options)
    if source == defaults.NO_SOURCE:
        chosen = replace(chosen, queries_only=True)
        source = None
    sources = None if source is None else as_list(source)
    dataset = _dataset(detector, data, chosen, "val", limit, sample)
    return run_evaluation(check_evaluation(detector, sources, dataset, chosen))


@TrainOptions.as_keywords
@shown()
def train(detector: Model, data: object, **options: object) -> Path:
    """Train the model in place, and return its weights.safetensors. With the same `out`, it resumes.

    Args:
        detector: its head is replaced if it lacks a class of the data.
        data: as for `evaluate`. Where it has splits, it trains on `train` and validates on `val`.
        options: the flags of `robust-det train`.

    Examples:
        >>> detector = RobustDetector("fasterrcnn_resnet50_fpn")
        >>> weights = train(detector, "train.json", eps="4/255", val="val.json", out="hardened")
        >>> evaluate(detector, "test.json", attacks="auto", eps="4/255")
    """
    chosen = _keywords(TrainOptions, options)
    if isinstance(data, str | os.PathLike):
        data, chosen = read_training_data(DataOptions(data=os.fspath(data)), chosen)
    return run_training(detector, data, chosen)


@PatchOptions.as_keywords
@shown()
def train_patch(
    detector: Model | Sequence[Model],
    data: object = None,
    *,
    limit: int | None = None,
    sample: int | None = None,
    **options: object,
) -> Path:
    """Train a universal patch and return its PNG. With the same `out`, it resumes.

    Args:
        detector: the model, or several models for a patch that transfers better.
        data, limit, sample: as for `evaluate`. Where the data has splits, `train` is read.
        options: the flags of `robust-det patch`.

    Examples:
        >>> patch = train_patch(detector, "train.json", epochs=5)
        >>> evaluate(detector, "test.json", attacks="patch", patch=patch)
    """
    chosen = _keywords(PatchOptions, options)
    detectors = as_list(detector)
    if not detectors:
        raise ValueError("a patch is trained on a model, and the list of models is empty")
    dataset = _dataset(detectors[0], data, chosen, "train", limit, sample)
    return run_patch_training(detectors, dataset, chosen)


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
    sources, options = without_no_source(sources, options)
    dataset = read_dataset(replace(data, seed=model.seed))
    detector, *others = load_detectors([model, *sources])
    return check_evaluation(detector, others or None, dataset, options)


@torch.inference_mode(False)
def check_evaluation(
    detector: Model, sources: Sequence[Model] | None, dataset: Dataset, options: EvaluateOptions
) -> Evaluation:
    """Check all that can be checked before any work, and write nothing."""
    options = _checked(options)
    scored, *source_models = (as_detector(model).pin() for model in (detector, *(sources or ())))
    scored = scored.with_setup(queries=QueryCounter())
    _check_channels(scored, dataset)
    if not options.without_defense:
        _check_trained_defenses(scored)
    if options.out and (folder := RunFolder(Path(options.out))).started:
        stored = folder.manifest()
        check_continuable(stored.format, folder.path)
        if stored.attacks and options.steps is None:
            options = replace(options, steps=stored.settings.steps)
        if stored.attacks and stored.is_black_box and not scored.is_black_box:
            _refuse_weaker_gate(folder, options)
            scored = scored.with_setup(black_box=True)
        scored = _with_stored_precision(scored, stored.settings.precision)
        source_precision = (stored.settings.source or stored.settings).precision
        source_models = [_with_stored_precision(model, source_precision) for model in source_models]
    scored, *source_models = (
        replace(asked_for(model, dataset, options.label_map), threshold=options.threshold)
        for model in (scored, *source_models)
    )
    scored.require("detect", "scoring")
    if options.truth == "clean" and dataset.labelled:
        options.warn_if_given(["label_map"], "--truth clean reads no labels")
        dataset = dataset.without_labels()
        options = replace(options, label_map=None)
    source = None if sources is None else ensemble_of(source_models).pin()
    with current_device(scored.device):
        return Evaluation(Plan(scored, source, options), dataset)


@torch.inference_mode(False)
def run_evaluation(evaluation: Evaluation) -> Results:
    out = evaluation.options.out
    for gate in evaluation.gates:
        evaluation.check_gate(gate, RunFolder(Path(out)) if out else None)
    path = _folder(evaluation.options)
    with current_device(evaluation.plan.detector.device):
        return evaluation.run(RunFolder(path), lambda: rebuild(path))


def read_training_data(request: DataOptions, options: TrainOptions) -> tuple[Dataset, TrainOptions]:
    """Read the split `train`, and return it with the options, whose `val` may now be a data set."""
    dataset = read_dataset(replace(request, default_split="train"))
    if isinstance(options.val, str | os.PathLike):
        val_request = DataOptions(
            data=os.fspath(options.val),
            skip_unreadable=request.skip_unreadable,
            unlabelled_images=request.unlabelled_images,
        )
    elif options.val is None and dataset.has_other_split("val"):
        val_request = replace(request, split="val", sample=None)
    elif options.val_images or options.val_limit:
        raise ValueError("--val-images and --val-limit need --val")
    else:
        return dataset, options
    images = options.val_images or val_request.images
    val = read_dataset(replace(val_request, images=images, limit=options.val_limit))
    return dataset, replace(options, val=val)


@torch.inference_mode(False)
def run_training(detector: Model, data: object, options: TrainOptions) -> Path:
    options = _checked(options)
    budget_at(options)  # which checks eps against the 8-bit grid
    pinned = as_detector(detector).pin()
    stored = read_state(Path(options.out)).get("settings", {}) if options.out else {}
    if options.out and not stored:
        RunFolder(Path(options.out)).check_unused()
    options = settled(options, stored, pinned)
    dataset = _dataset(detector, data, options, "train").clipped()
    val = _validation_data(detector, dataset, options, stored)
    for name, reason in unused_options(options, validates=val is not None).items():
        options.warn_if_given([name], reason)
    _check_channels(pinned, dataset)
    check_trainable(pinned, options, [dataset] if val is None else [dataset, val])
    # Some refusals need the new head, and zero gradients show only in training.
    with current_device(pinned.device), undone_by_errors(pinned.adapter), joined() as group:
        setup = prepare(pinned, dataset, val, options.label_map, options)
        folder = _folder(options)
        training = Training(setup, folder, group, options.progress)
        path = training.run(options.loaders or 1, partial(write_curves, folder))
    if isinstance(detector, RobustDetector):
        note_weights(detector, path)
    return path


@torch.inference_mode(False)
def run_patch_training(models: Sequence[Model], dataset: Dataset, options: PatchOptions) -> Path:
    options = _checked(options)
    dataset = dataset.clipped()
    detectors = [as_detector(model).pin() for model in models]
    _check_channels(detectors[0], dataset)
    stored = read_state(Path(options.out)) if options.out else {}
    if stored:
        precision = stored["settings"]["precision"]
        detectors = [_with_stored_precision(model, precision) for model in detectors]
    detectors = [asked_for(model, dataset, options.label_map) for model in detectors]
    with current_device(detectors[0].device):
        training = PatchTraining(detectors, dataset, options, stored)
        return training.run(_folder(options), options.progress)


def _validation_data(
    detector: Model, dataset: Dataset, options: TrainOptions, stored: Mapping[str, object]
) -> Dataset | None:
    """Return the data to validate on. A `stored` training goes on with or without it, as it began."""
    if options.val is None:
        return None
    val = _dataset(detector, options.val, options, "val").clipped()
    if stored:
        return val if options.is_given("val") or "val_images" in stored else None
    if not is_same_data(dataset, val):
        return val
    if options.is_given("val"):
        raise ValueError(
            "--val is the training data, so it cannot tell which epoch is best; give other images, "
            "or drop it to keep the last epoch"
        )
    return None  # some toy data sets list the same images under both splits


def _check_trained_defenses(detector: Detector) -> None:
    """Refuse weights from `train` without the defenses that they were trained behind."""
    about = detector.setup.about
    weights = Path(str(about.get("weights"))).expanduser()
    if not (is_safetensors(weights) and weights.is_file()):
        return
    for defense in read_info(weights).defenses:
        if defense not in about.get("defenses", ()):
            raise ValueError(
                f"{weights} was trained behind the defense {defense}. Give that --defense here "
                "too, or add --without-defense to score the weights without it."
            )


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


def _keywords(kind: type[J], given: Mapping[str, object]) -> J:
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


@torch.inference_mode(False)
def _dataset(
    model: Model,
    data: object,
    options: JobOptions,
    split: str,
    limit: int | None = None,
    sample: int | None = None,
) -> Dataset:
    """Read any kind of data. `split` is the one to take where a file or folder has several."""
    detector = as_detector(model)
    if isinstance(data, str | os.PathLike):
        request = {"limit": limit, "sample": sample, "seed": detector.seed, "default_split": split}
        data = read_dataset(DataOptions.read({"data": data} | request))
    elif is_art_data(data):
        estimator = model if isinstance(model, RobustDetector) else RobustDetector.around(model)
        data = ArtPairs(estimator.pixels, *data)  # type: ignore[misc]
    dataset = as_dataset(data, limit, options.data_classes, detector.adapter.channels)
    return dataset if sample is None else dataset.sampled(sample, detector.seed)


def _check_channels(detector: Detector, dataset: Dataset) -> None:
    channels = detector.adapter.channels
    if 3 not in channels and not isinstance(dataset, PairDataset):
        raise ValueError(
            f"the model takes {max(channels)} channels, and image files are read as RGB; "
            "in Python, give the data as (image, target) pairs"
        )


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
