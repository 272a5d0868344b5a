"""The long jobs, as one call each."""

import logging
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import fields

from robust_det.attacks.patch import Placement
from robust_det.core import defaults
from robust_det.core.corruptions import corruption_attacks
from robust_det.core.messages import shown
from robust_det.core.options import Natural, Share, check_value, parameters
from robust_det.core.specs import parse_eps, parse_norm
from robust_det.data.dataset import Dataset
from robust_det.data.discover import as_dataset, load_dataset, split_of
from robust_det.detectors.detector import Detector
from robust_det.detectors.ensemble import ensemble_of
from robust_det.estimator import RobustDetector
from robust_det.estimator.art_estimator import note_weights
from robust_det.evaluation.access import asked_for
from robust_det.evaluation.launch import Launch
from robust_det.evaluation.plan import Plan
from robust_det.report.results import Results, rebuild
from robust_det.report.training import write_curves
from robust_det.runs.distributed import joined, world_size
from robust_det.runs.folder import RunFolder
from robust_det.runs.gates import read_gate
from robust_det.runs.schema import AttackSettings
from robust_det.training import defaults as usual
from robust_det.training.patch import PatchTraining
from robust_det.training.preparation import prepare
from robust_det.training.recipe import Recipe
from robust_det.training.run import Training

logger = logging.getLogger(__name__)


@torch.inference_mode(False)
@shown()
def evaluate(
    detector: RobustDetector | Detector,
    data: object = None,
    *,
    attacks: object = None,
    eps: float | str | Sequence[float | str] = defaults.EPS,
    steps: int = defaults.STEPS,
    objective: object = None,
    norm: str | float = defaults.NORM,
    threat: str = defaults.THREAT,
    mask: str | None = None,
    source: RobustDetector | Detector | Sequence[RobustDetector | Detector] | None = None,
    patch: str | Path | None = None,
    every_step: bool = False,
    max_detections: int = defaults.MAX_DETECTIONS,
    corruptions: str | Sequence[str] | None = None,
    threshold: float = defaults.THRESHOLD,
    gates: Sequence[Mapping[str, object]] = (),
    limit: int | None = None,
    label_map: Mapping[str, str | None] | None = None,
    data_classes: Sequence[str | None] | None = None,
    save_images: bool = False,
    out: str | Path | None = None,
    loaders: int | None = None,
    progress: bool = True,
    command: str | None = None,
    _on_checked: Callable[[Launch], None] | None = None,
) -> Results:
    """Score a detector, clean and under each attack. With the same `out`, it resumes.

    Args:
        detector: the model as it is deployed.
        data: whatever `--data` takes, a `robust_det.data.Dataset`, or a torch `Dataset` of
            (image, target). By default, four bundled photos.
        attacks: one or a list of: a spec such as "apgd:steps=20" or "module:Name:k=3", an attack
            object or class of ours or of ART's, or a function. "none" scores clean images only.
            By default "apgd", unless there are corruptions.
        eps: one budget or several, for pixels in [0, 1]. An attack object keeps its own.
        steps, objective: for each attack that has them and is not given its own.
        norm, threat, mask: the threat model: "inf" or 2; "stored" or "resized"; None or "objects".
        source: for transfer, the only model or models that the attacker knows.
        patch: the PNG for the attack "patch".
        every_step: record AP by step for ART's attacks too.
        max_detections: how many of a class count in an image.
        corruptions: "all" of COCO-C, or some, such as "snow" or "fog:severity=3".
        threshold: the score that ships, for precision, recall, the rates and "min-eps".
        gates: each like {"metric": "recall", "at_least": 0.8}, perhaps with "under", "eps" and
            "class". Their verdicts are stored, and `Results.shortfalls(None)` says which failed.
        limit: how many images to take from the start.
        label_map: the model's name for a class of the data, or None to leave it out.
        data_classes: the name of each label of a torch `Dataset`.
        save_images: write the attacked images as PNGs.
        out: the run folder; by default a new one under runs/.
        loaders: threads that decode images ahead.
        progress: show progress bars and what was read.
        command: what the report shows for repeating the run.

    Examples:
        >>> detector = RobustDetector("retinanet_resnet50_fpn")
        >>> results = evaluate(detector, "labels.json", attacks=["pgd", "auto"], eps="4/255")
        >>> results["attacks"][1]["metrics"]["AP"]
    """
    if out is None and world_size() > 1:
        raise ValueError("several workers need one folder that all can reach; give it as --out")
    settings = _checked_settings(
        steps=steps,
        norm=parse_norm(norm),
        threat=threat,
        mask=mask,
        every_step=every_step,
        max_detections=max_detections,
    )
    corrupting = [spec for each in _listed(corruptions or ()) for spec in corruption_attacks(each)]
    if attacks is None:
        attacks = () if corrupting else defaults.ATTACK
    folder = RunFolder(Path(out).expanduser()) if out else None
    given = [_pinned(each) for each in (detector, *([] if source is None else _listed(source)))]
    dataset = as_dataset(data, limit, data_classes)
    target, *sources = (asked_for(each, dataset, label_map) for each in given)
    plan = Plan(
        detector=target,
        source=None if source is None else ensemble_of(sources).pin(),
        attacks=_listed(attacks) + corrupting,
        budgets=[parse_eps(each, settings.norm) for each in _listed(eps)],
        settings=settings,
        objective=objective,
        patch=patch,
        save_images=check_value(save_images, bool, "evaluate: save_images"),
        stored=folder.manifest().attacks if folder and folder.started else [],
        threshold=check_value(threshold, Share, "evaluate: threshold"),
        gates=[read_gate(each, settings.norm) for each in _listed(gates)],
    )
    plan.check()
    if check_value(loaders, Natural | None, "evaluate: loaders") is None:
        loaders = defaults.GPU_LOADERS * (plan.detector.device.type == "cuda")
    launch = Launch(plan, dataset, label_map, loaders or 0, progress, command)
    launch.check_gates()
    if _on_checked:  # a plan file checks all of its runs before it starts one
        _on_checked(launch)
    path = folder.path if folder else _new_folder()
    return launch.run(RunFolder(path), lambda: rebuild(path))


@torch.inference_mode(False)
@shown()
def train(
    detector: RobustDetector | Detector,
    data: object,
    *,
    out: str | Path | None = None,
    method: str = usual.METHOD,
    eps: float | str = usual.EPS,
    norm: str | float = defaults.NORM,
    epochs: int = usual.EPOCHS,
    batch_size: int = usual.BATCH_SIZE,
    replays: int = usual.REPLAYS,
    steps: int = usual.STEPS,
    objective: object = usual.OBJECTIVE,
    clean_share: float = usual.CLEAN_SHARE,
    eps_warm_up: float = usual.EPS_WARM_UP,
    learning_rate: float | None = None,
    backbone_factor: float = usual.BACKBONE_FACTOR,
    weight_decay: float = usual.WEIGHT_DECAY,
    freeze_batch_norm: bool = False,
    flip: str = usual.FLIP,
    crop: float = usual.CROP,
    precision: str = usual.PRECISION,
    val: object = None,
    val_every: int = usual.VAL_EVERY,
    label_map: Mapping[str, str | None] | None = None,
    data_classes: Sequence[str | None] | None = None,
    loaders: int = usual.LOADERS,
    progress: bool = True,
) -> Path:
    """Train the model in place, and return its weights.safetensors. With the same `out`, it resumes.

    Args:
        detector: its head is replaced if it lacks a class of the data.
        data, label_map, data_classes, progress: as for `evaluate`. Of a data.yaml, the split train.
        out: the folder for the weights and the curves; by default a new one under runs/.
        method: "free" replays each batch, and one backward pass steps both the weights and the
            perturbation. "pgd" attacks each batch before its update. "plain" attacks nothing.
        eps, norm: the budget, on the stored image's pixels in [0, 1].
        epochs: passes over the data.
        batch_size: images for each update, on each worker.
        replays: for "free", the updates on each batch.
        steps, objective: for "pgd", of the inner attack.
        clean_share: the share of images that stay clean.
        eps_warm_up: the share of the run over which eps rises from 0.
        learning_rate: AdamW's peak; by default 1e-4 to 1e-3, by the model's size.
        backbone_factor: the backbone's share of that rate.
        weight_decay: of AdamW. Biases and norms have none.
        freeze_batch_norm: keep batch norm's statistics as they are.
        flip: random flips: "horizontal", "both" or "none".
        crop: the largest shift of a random crop, as a share of the image's side.
        precision: of the passes: "auto", "fp32", "bf16" or "fp16". Weights stay in float32.
        val: held-out data, by which the best epoch is kept. Of a data.yaml, the split val.
        val_every: epochs between two validations.
        loaders: threads that decode images ahead.

    Examples:
        >>> detector = RobustDetector("fasterrcnn_resnet50_fpn")
        >>> weights = train(detector, "train.json", eps="4/255", val="val.json", out="hardened")
        >>> evaluate(detector, "test.json", attacks="auto", eps="4/255")
    """
    given = locals()
    recipe = Recipe(**{name: given[name] for name in parameters(Recipe)})
    recipe.warn_of_idle(validates=val is not None)
    loaders = check_value(loaders, Natural, "train: loaders") or 1
    if out is None and world_size() > 1:
        raise ValueError("several workers need one folder that all can reach; give it as --out")
    dataset = _split(data, "train", data_classes)
    held_out = None if val is None else _split(val, "val", data_classes)
    setup = prepare(_pinned(detector), dataset, held_out, label_map, recipe)
    folder = Path(out).expanduser() if out else _new_folder()
    with joined() as group:
        path = Training(setup, folder, group, progress).run(loaders, partial(write_curves, folder))
    if isinstance(detector, RobustDetector):
        note_weights(detector, path)
    return path


@torch.inference_mode(False)
@shown()
def train_patch(
    detector: RobustDetector | Detector,
    data: object = None,
    *,
    out: str | Path | None = None,
    size: int = defaults.PATCH_SIZE,
    scale: float = defaults.PATCH_SCALE,
    at: tuple[float, float] | None = None,
    epochs: int = defaults.PATCH_EPOCHS,
    learning_rate: float = defaults.PATCH_LEARNING_RATE,
    smoothness: float = defaults.PATCH_SMOOTHNESS,
    objective: object = None,
    limit: int | None = None,
    label_map: Mapping[str, str | None] | None = None,
    data_classes: Sequence[str | None] | None = None,
    progress: bool = True,
) -> Path:
    """Train a universal patch and return its PNG. With the same `out`, it goes on from there.

    Args:
        detector, data, objective, limit, label_map, data_classes, progress: as for `evaluate`.
        out: the folder for patch.png; by default a new one under runs/.
        size: the patch's side in pixels.
        scale: its side on the image, as a share of the object's, or with `at` of the image's.
        at: a fixed centre (x, y) as fractions of the image; by default it is on each object.
        epochs, learning_rate: of Adam, with one image a step.
        smoothness: the weight of the total variation.

    Examples:
        >>> patch = train_patch(detector, "train.json", epochs=5)
        >>> evaluate(detector, "test.json", attacks="patch", patch=patch)
    """
    detector, dataset = _pinned(detector), as_dataset(data, limit, data_classes)
    detector = asked_for(detector, dataset, label_map)
    recipe = Placement(scale, at), size, epochs, learning_rate, smoothness, objective
    training = PatchTraining(detector, dataset, label_map, *recipe)
    return training.run(Path(out).expanduser() if out else _new_folder(), progress)


def _split(data: object, name: str, data_classes: Sequence[str | None] | None) -> Dataset:
    split = split_of(data, name)
    return as_dataset(load_dataset(str(data), split=split) if split else data, None, data_classes)


def _pinned(detector: object) -> Detector:
    if isinstance(detector, RobustDetector):
        detector = detector.detector
    if not isinstance(detector, Detector):
        raise ValueError("this takes a RobustDetector; wrap your model as RobustDetector(model)")
    return detector.pin()


def _checked_settings(**given: object) -> AttackSettings:
    kinds = {field.name: field.type for field in fields(AttackSettings)}
    checked = {name: check_value(given[name], kinds[name], f"evaluate: {name}") for name in given}
    return AttackSettings(**checked)


def _listed(one_or_many: object) -> list:
    is_many = hasattr(one_or_many, "__iter__") and not isinstance(one_or_many, str | type | dict)
    return list(one_or_many) if is_many else [one_or_many]  # type: ignore[call-overload]


def _new_folder() -> Path:
    Path("runs").mkdir(exist_ok=True)
    name = time.strftime("%Y-%m-%d_%H%M%S")
    try:
        Path("runs", name).mkdir()
    except FileExistsError:
        name = Path(tempfile.mkdtemp(prefix=f"{name}_", dir="runs")).name
    return Path("runs", name)
