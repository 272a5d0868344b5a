"""The options of each job, declared once. This file does not import torch, so `--help` is fast."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from robust_det.core import defaults
from robust_det.core.corruptions import NAMES as CORRUPTIONS
from robust_det.core.corruptions import corruption_attacks
from robust_det.core.options import (
    MOST,
    Count,
    NonNegative,
    Options,
    Positive,
    Share,
    SmallCount,
    as_list,
    check_value,
    option,
)
from robust_det.core.registry import ATTACKS, DEFENSES, OBJECTIVES, READERS
from robust_det.core.specs import parse_eps, parse_gate_level, parse_norm, parse_number
from robust_det.core.traits import PatchPosition, PatchScale, Strength

if TYPE_CHECKING:
    import torch

Side = Annotated[int, Meta(ge=1, le=10_000)]  # in pixels
TileSide = Annotated[int, Meta(ge=16, le=10_000)]
Threads = Annotated[int, Meta(ge=0, le=256)]
DetectionCap = Annotated[int, Meta(ge=10, le=MOST)]
ImageCount = Annotated[int, Meta(ge=1, le=100 * MOST)]
Precision = Literal["fp32", "bf16", "fp16", "auto"]
_WITH_OPTIONS = "options follow as NAME:key=value"
_NEW_FOLDER = "a new one under runs/"


def _weights(given: object) -> object:
    return None if str(given).lower() == "none" else given


def _tile(given: object) -> object:
    sides = given.lower().split("x") if isinstance(given, str) else as_list(given)
    sides = [check_value(side, TileSide, "a tile's side") for side in sides]
    return sides * 2 if len(sides) == 1 else sides


def _names(given: object) -> object:
    names = given.split(",") if isinstance(given, str) else as_list(given)
    return [int(name) if name.isdecimal() else name for name in map(str.strip, map(str, names))]


def _corruption(given: object) -> object:
    corruption_attacks(given)  # which checks it
    return given


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """The model. A source model has its own of the options tagged "source"."""

    model: object = option(
        None, "a name from `robust-det models`, a path, or module:name", "NAME", tags=("source",)
    )
    weights: str | None = option(
        "DEFAULT",
        "a checkpoint file, or `none` for random weights",
        "FILE",
        default_text="the published ones",
        read=_weights,
        tags=("source",),
    )
    classes: str | Sequence[str | None] | None = option(
        None,
        "the model's class names in order: a,b,c, a text file, or `coco`",
        "NAMES",
        checked_later=True,
        tags=("source",),
    )
    min_size: Side | None = option(
        None,
        "resize the shorter side of each image to this",
        default_text="the model's",
        tags=("source",),
    )
    max_size: Side | None = option(
        None, "the limit on the longer side after that resize", tags=("source",)
    )
    prompt: str | None = option(
        None,
        "for an open-vocabulary model, the text for a class, with {} for its name",
        "TEXT",
        tags=("family",),
    )
    onnx_input: str | None = option(
        None,
        "the pixels that an ONNX file takes, such as 0-1,letterbox or imagenet,stretch",
        "SPEC",
        tags=("family", "source"),
    )
    onnx_output: str | None = option(
        None,
        "what an ONNX file's outputs mean, such as yolo or xyxy,score,label",
        "SPEC",
        tags=("family", "source"),
    )
    black_box: bool = option(
        False, "give the attacker only the model's detections, and no gradients"
    )
    tile: tuple[Side, Side] | None = option(
        None,
        "run the model on overlapping tiles of this size, such as 640 or 256x192 (width x "
        "height), and on the whole image, and merge the detections",
        "SIZE",
        read=_tile,
    )
    tile_overlap: Annotated[float, Meta(ge=0, le=0.9)] = option(
        0.2, "the share of a tile that overlaps the next"
    )
    device: "str | torch.device" = option(
        "auto", "auto, cpu, cuda or cuda:N", "D", checked_later=True
    )
    batch_size: SmallCount | None = option(
        None, "images per batch", default_text=f"{defaults.GPU_BATCH_SIZE} on a GPU, else 1"
    )
    precision: Precision = option(
        "fp32", "the precision of gradients, where auto times both; scores are always in fp32"
    )
    no_tuning: bool = option(
        False,
        "take gradients through the model's own layers, without the fast ones",
        only_in="flags",
    )
    defense: Sequence[object] = option(
        (), f"{DEFENSES.choices()}; {_WITH_OPTIONS}", "NAME", repeats=True, only_in="flags"
    )
    draws: SmallCount = option(defaults.DRAWS, "samples of a random model or defense per gradient")
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = option(
        0, "the seed of anchor sampling, random starts and random defenses"
    )
    processor: Any = option(None, "the image processor of a Hugging Face module", only_in="python")


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    """The data."""

    data: str | None = option(
        None,
        f"labels ({', '.join(READERS)}), a folder, or coco-val2017",
        "PATH",
        default_text="four bundled photos",
    )
    images: str | None = option(
        None, "the folder of the images, if they are not beside the labels", "DIR"
    )
    data_format: str | None = option(
        None, "the format to read, where a folder holds several that disagree", "NAME"
    )
    split: str | None = option(
        None,
        "the split to read, such as test, val,test or all",
        "NAME",
        default_text="val; for train and patch, train",
    )
    skip_unreadable: bool = option(False, "leave out images that are missing or do not decode")
    unlabelled_images: Literal["empty", "skip"] | None = option(
        None,
        "what images without labels are, where no list settles it: scenes without objects, or not "
        "part of the data",
        default_text="stop and ask",
    )
    limit: ImageCount | None = option(None, "take only the first N images")
    sample: ImageCount | None = option(None, "take a random sample of N images, chosen by the seed")
    seed: int = option(0, "the seed of the sample", only_in="python")
    with_images: bool = option(
        True, "False reads only the labels, which is enough to score detections", only_in="python"
    )
    default_split: str = option(
        "val", "the split to read if there are several and none is named", only_in="python"
    )


@dataclass(frozen=True, kw_only=True)
class JobOptions(Options):
    """What every long job takes."""

    label_map: Any = option(
        None,
        "the model's name for each class of the data, as data=model,data=model or a JSON or YAML "
        "file (in Python, a dict); an empty name leaves the class out",
        "PAIRS",
    )
    out: str | None = option(
        None, "the folder to write to; one that exists is resumed", "DIR", default_text=_NEW_FOLDER
    )
    data_classes: Sequence[str | None] | None = option(
        None, "the name of each label of a torch `Dataset`", checked_later=True, only_in="python"
    )
    progress: bool = option(True, "show progress, and what was read", only_in="python")


@dataclass(frozen=True, kw_only=True)
class AttackSettings(Options):
    """What every attack of a run shares. A run folder stores these, and resumes only with the same."""

    steps: Count | None = option(
        None,
        "gradients per image, for each attack that is not given its own. ap-descent takes as many "
        "again for masks, and for keypoints",
        default_text=f"ap-descent goes on until AP stops falling, and the others take {defaults.STEPS}",
    )
    norm: Literal["inf", "2"] = option(defaults.NORM, "the norm of the budget", read=parse_norm)
    threat: Literal["stored", "resized"] = option(
        defaults.THREAT, "attack the stored 8-bit image, or the model's resized floating-point one"
    )
    mask: Literal["objects"] | None = option(
        None, "change only the pixels inside the objects' boxes"
    )
    truth: Literal["labels", "clean"] = option(
        "labels",
        "the ground truth: the data's labels, or the undefended model's own detections on the "
        "clean images, which data without labels always gets",
    )
    every_step: bool = option(
        False, "record AP by step for ART's attacks too, at one more pass per step"
    )
    max_detections: DetectionCap = option(
        defaults.MAX_DETECTIONS, "how many detections per class and image are scored"
    )


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(JobOptions, AttackSettings):
    """The attacks and the scoring."""

    attacks: Sequence[object] | None = option(
        None,
        f"{ATTACKS.choices()}; {_WITH_OPTIONS}. In Python, also a class, an object or a function",
        "NAME",
        default_text=f"{defaults.ATTACK}, or the strongest that fits",
        flag="attack",
        repeats=True,
    )
    eps: Sequence[str | float] = option(
        (defaults.EPS,),
        "the budget: the largest change of a pixel in [0, 1]",
        "EPS",
        default_text=defaults.EPS,
        repeats=True,
    )
    objective: object = option(
        None,
        f"what attacks maximise: {OBJECTIVES.choices()}",
        "NAME",
        default_text="training for ART's attacks, else ap",
    )
    patch: Sequence[str] = option(
        (), "an image file for the attack `patch`", "FILE", repeats=True, read=str
    )
    corruptions: Sequence[str] = option(
        (),
        f"`all` of COCO-C, or one of {', '.join(CORRUPTIONS)}; add :severity=N for one of the "
        "five. With corruptions, only the attacks that are named run",
        "NAME",
        flag="corruption",
        repeats=True,
        read=_corruption,
    )
    threshold: Share = option(
        defaults.THRESHOLD,
        "the score from which a detection counts in precision, recall and the rates",
        "SCORE",
    )
    fail_under: Share | None = option(
        None,
        "exit with 1 if any row has less AP, in percent",
        "AP",
        read=parse_gate_level,
        only_in="flags",
    )
    gates: Sequence[object] = option(
        (),
        'dicts such as {"metric": "recall", "at_least": 0.8}, perhaps with "under", "eps" and '
        '"class"; `Results.shortfalls(None)` says which failed',
        repeats=True,
        only_in="python",
    )
    without_defense: bool = option(
        False, "score weights without the --defense that they were trained behind"
    )
    boxes_only: bool = option(False, "neither score nor attack the model's masks or keypoints")
    keypoint_sigmas: str | Sequence[float] | None = option(
        None,
        "the tolerance of OKS for each keypoint, such as 0.05,0.05,0.08",
        "LIST",
        default_text="the labels' own, or COCO's for its skeleton",
        read=str,
    )
    save_images: bool = option(False, "write the attacked images as PNG files")
    no_pictures: bool = option(
        False, "keep the images out of the report and the run folder's previews"
    )
    verbose: bool = option(False, "print every table and self-check", only_in="flags")
    loaders: Threads | None = option(
        None, "threads that decode images ahead", default_text=f"{defaults.GPU_LOADERS} on a GPU"
    )
    command: str | None = option(
        None, "what the report shows for repeating the run", only_in="python"
    )
    queries_only: bool = False  # the user gave "none" as the source model
    # Only a plan file sets these two.
    name: str | None = None  # of the run, in place of its folder's
    transfer_matrix: bool = False  # its attacked images are saved, and scored on other models

    def __post_init__(self) -> None:
        if not self.budgets:
            raise ValueError("eps is empty; give at least one budget, such as 2/255")

    @property
    def budgets(self) -> list[float]:
        return [parse_eps(eps, self.norm) for eps in self.eps]


@dataclass(frozen=True, kw_only=True)
class Recipe(Options):
    """How a model is trained. An option that is tagged with methods is used by those alone."""

    method: Literal["ap-descent", "free", "pgd", "plain"] | None = option(
        None,
        "`ap-descent` attacks each batch's AP, and trains on it; `pgd` attacks the training loss; "
        "`free` replays each batch, and one backward pass steps both the weights and the "
        "perturbation; `plain` attacks nothing",
        default_text="ap-descent; free with --replays, or for a model without candidates",
    )
    eps: float = option(
        4 / 255,
        "the budget: the largest change of a pixel in [0, 1]",
        "EPS",
        default_text="4/255",
        read=parse_number,
    )
    norm: Literal["inf", "2"] = option(defaults.NORM, "the norm of the budget", read=parse_norm)
    epochs: Count = option(12, "passes over the data")
    batch_size: SmallCount = option(4, "images per update, on each worker")
    replays: Annotated[int, Meta(ge=2, le=1024)] = option(
        3, "for free: updates on each batch", tags=("free",)
    )
    steps: SmallCount = option(3, "steps of the inner attack", tags=("ap-descent", "pgd"))
    pgd_share: Annotated[float, Meta(ge=0, lt=1)] | None = option(
        None,
        "for ap-descent: the share of the run, at its start, that trains as pgd does",
        "SHARE",
        default_text="0.4 if the model finds few of the objects at first, else 0",
        tags=("ap-descent",),
    )
    objective: object = option(
        "training", f"for pgd: {OBJECTIVES.choices()}", "NAME", tags=("pgd",)
    )
    clean_share: Annotated[float, Meta(ge=0, lt=1)] = option(
        0.0, "the share of images that stay clean", tags=("ap-descent", "free", "pgd")
    )
    eps_warm_up: Share = option(
        0.2, "the share of the run over which eps rises from 0", tags=("ap-descent", "free", "pgd")
    )
    distillation: NonNegative | None = option(
        None,
        "the weight of the loss that keeps a mask or keypoint head working; 0 trains for boxes alone",
        "WEIGHT",
        default_text="30 for a trained model with such a head",
    )
    learning_rate: Positive | None = option(
        None,
        "AdamW's peak learning rate",
        default_text="1e-4 to 1e-3, by the model's size; 1e-4 with distillation",
    )
    backbone_factor: NonNegative = option(0.5, "the backbone's share of that rate")
    weight_decay: NonNegative = option(0.05, "AdamW's weight decay; biases and norms have none")
    averaged_share: Share | None = option(
        None,
        "about this last share of the run is averaged into the weights; 0 keeps the last update's",
        "SHARE",
        default_text=str(defaults.AVERAGED_SHARE),
    )
    freeze_batch_norm: bool = option(False, "keep batch norm's statistics as they are")
    flip: Literal["horizontal", "both", "none"] = option("horizontal", "random flips")
    crop: Annotated[float, Meta(ge=0, le=0.5)] = option(
        0.125, "the largest shift of a random crop, as a share of the image's side"
    )
    precision: Precision = option("auto", "the precision of the passes; weights stay in fp32")
    val_every: Count = option(3, "epochs between two validations")

    def __post_init__(self) -> None:
        parse_eps(f"{self.eps:g}", self.norm)


@dataclass(frozen=True, kw_only=True)
class TrainOptions(JobOptions, Recipe):
    """The training."""

    val: object = option(
        None,
        "held-out data, by which the best epoch is kept",
        "PATH",
        default_text="the split val of --data, if it has one and --split is not given",
    )
    val_images: str | None = option(
        None, "the folder of its images, if they are not beside its labels", "DIR", only_in="flags"
    )
    val_limit: Count | None = option(None, "take only its first N images", only_in="flags")
    loaders: Threads = option(4, "threads that decode images ahead")


@dataclass(frozen=True, kw_only=True)
class PatchOptions(JobOptions):
    """The patch."""

    size: Annotated[int, Meta(ge=2, le=4096)] = option(
        defaults.PATCH_SIZE, "the patch's side in pixels"
    )
    placement: PatchPosition | None = option(
        None,
        "on the centre of each object, or on its chest as in the papers",
        default_text="centre",
    )
    scale: PatchScale | None = option(
        None,
        "its side on the image, as a share of the root of the box's area (centre), of the box's "
        "diagonal (chest), or of the image's shorter side (at)",
        default_text="0.3; 0.2 for chest",
    )
    at: tuple[Share, Share] | None = option(
        None, "a fixed centre, as fractions of the image", "X Y", default_text="on each object"
    )
    patch_classes: tuple[str | int, ...] | None = option(
        None, "the classes to paste on, as a,b", "NAMES", default_text="all", read=_names
    )
    jitter: Strength = option(1.0, "the strength of the random rotation, shift, zoom and lighting")
    epochs: Count | None = option(
        None,
        "the most passes over the data; it stops earlier once it has converged",
        default_text=str(defaults.PATCH_EPOCHS),
    )
    learning_rate: Positive = option(0.1, "Adam's learning rate at the start")
    smoothness: NonNegative = option(0.02, "the weight of the total variation")
    objective: object = option(
        None, f"what the patch maximises: {OBJECTIVES.choices()}", "NAME", default_text="ap"
    )


def source_options(
    scored: ModelOptions, typed: Mapping[str, object], place: Callable[[str], str]
) -> ModelOptions:
    """Read a source model's options. It shares the scored model's sizes, device and defenses."""
    source = ModelOptions.read(typed, lambda name: place(f"source_{name}"))
    if source.model is None:
        raise ValueError(f"{place(f'source_{min(typed)}')} needs {place('source_model')}")
    not_shared = {*ModelOptions.tagged("source"), *ModelOptions.tagged("family"), "black_box"}
    not_shared -= {"min_size", "max_size"}
    values = {name: getattr(source, name) for name in not_shared | typed.keys()}
    return replace(scored, **values, given=(scored.given - not_shared) | source.given)


def without_no_source(
    sources: Sequence[ModelOptions], options: EvaluateOptions
) -> tuple[list[ModelOptions], EvaluateOptions]:
    """Turn a source model called "none" into the option that it stands for."""
    if all(source.model != defaults.NO_SOURCE for source in sources):
        return list(sources), options
    if len(sources) > 1:
        raise ValueError("--source-model none means no source model; give it alone, or drop it")
    return [], replace(options, queries_only=True)
