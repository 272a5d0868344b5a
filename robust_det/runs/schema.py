"""What a run folder's files hold. docs/run-folder.md describes each field."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct, field

from robust_det.core import defaults
from robust_det.core.instances import Instances, from_xywh
from robust_det.core.options import Count, Positive, Share
from robust_det.core.privacy import public_error
from robust_det.core.settings import AttackSettings
from robust_det.core.shapes import IouType, Shape
from robust_det.core.specs import Spec
from robust_det.core.traits import JobKind, Traits
from robust_det.runs.gates import Gate
from robust_det.runs.truth import Box, Objects, check_lengths

T = TypeVar("T")
FORMAT = 4
CLEAN = "clean"
Whole = Annotated[int, Meta(ge=0)]

# It becomes a path, so it may not hold a separator or start with a dot.
Key = Annotated[str, Meta(pattern=r"^\w[\w.+-]*\Z")]


def validated(stored: object, kind: type[T], path: Path | str) -> T:
    """Convert stored JSON data to its type, or refuse the file."""
    try:
        return msgspec.convert(stored, kind)
    except msgspec.ValidationError as error:
        raise ValueError(
            f"{path} is damaged, or is not robust_det's: {error}. Restore it, or use a new --out."
        ) from None


class Target(Struct, frozen=True):
    """The class that a targeted attack turns objects into, and the class it attacks (default: all)."""

    label: int
    source: int | None = None


class Job(Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    """One attack at one budget. `key` names its records and files."""

    spec: str
    eps: Positive | None = None
    unaware: bool = False  # crafted without the defense
    member: bool = False  # part of a suite
    digest: str | None = None  # of the patch file, or the version
    key: Key = "new"
    traits: Traits = Traits()
    suite: bool = False
    uses: tuple[str, ...] = ()  # the run's options that have an effect on it
    target: Target | None = None
    parent: str = ""  # a member's suite, by its spec
    id: str = ""  # what its records are sealed with
    descends_ap: bool = False  # it is robust_det's own AP descent, whatever it is called
    steps: int | None = None  # of that attack, where they are fixed
    converges: bool = False  # it goes on until AP stops falling
    fallback: bool = False  # it stands in for a stronger attack, for lack of gradients
    by_image_score: bool = False  # a suite that does not choose by the effect on the set's AP
    iou_type: IouType = "bbox"  # the similarity that it attacks
    source: str = ""  # the source models that it brings along, by name
    on_scored_model: bool = False  # although the run has a source model
    source_faults: tuple[str, ...] = ()  # of the row in another run whose saved images it scores

    @cached_property
    def parsed(self) -> Spec:
        try:
            return Spec.parse(self.spec)
        except ValueError:  # an object's description
            return Spec(self.spec.partition(":")[0], {"": self.spec})

    @property
    def name(self) -> str:
        return self.parsed.name

    @property
    def options(self) -> Mapping[str, object]:
        return self.parsed.options

    @cached_property
    def work(self) -> object:
        """A value that is equal for jobs that differ only in how they were written."""
        held_apart = {"eps": self.eps, "version": self.digest}
        options = {name: value for name, value in self.options.items() if not held_apart.get(name)}
        eps = self.eps and round(self.eps, 9)
        access = self.unaware, self.source, self.on_scored_model
        return self.name, options, eps, access, self.digest, self.suite_work

    @cached_property
    def suite_work(self) -> object:
        """The `work` of the suite that it is a member of, if any."""
        if not self.parent:
            return None
        access = {"source": self.source, "on_scored_model": self.on_scored_model}
        return Job(self.parent, self.eps, digest=self.digest, **access).work  # type: ignore[arg-type]

    @property
    def kind(self) -> JobKind:
        return self.traits.kind

    @property
    def restarts(self) -> int:
        """The number of starts that share the steps of AP descent."""
        restarts = self.options.get("restarts")
        return restarts if isinstance(restarts, int) else 1

    @property
    def severity(self) -> int | None:
        """The severity of a corruption."""
        severity = self.options.get("severity")
        return severity if self.kind == "corruption" and isinstance(severity, int) else None

    def round_key(self, index: int) -> str:
        return self.key if index == self.traits.rounds - 1 else f"{self.key}+round{index + 1}"


class ModelSettings(Struct, kw_only=True):
    model: str
    min_size: int | None
    max_size: int | None
    weights_sha256: str | None  # None in the results of a service, which has no weights
    model_options: dict[str, str]
    preprocessing: str | None
    defenses: list[str]
    attack_losses: list[str] | str | None
    seed: int
    precision: str
    tuned: bool
    draws: Count
    objective: str | None


class DataSettings(Struct, kw_only=True):
    images: Annotated[int, Meta(ge=1)]
    data_objects_sha256: str
    data_names_and_classes_sha256: str
    data_pixels_sha256: str


IDLE_DEFAULTS = {
    "steps": AttackSettings.steps,
    "objective": None,
    "norm": defaults.NORM,
    "mask": None,
    "every_step": False,
    "precision": "fp32",
    "draws": defaults.DRAWS,
    "attack_losses": None,
}
"""The settings that only some attacks use, each with the value that is shown if none does."""

if TYPE_CHECKING:

    class Settings(ModelSettings, DataSettings, AttackSettings, kw_only=True):  # type: ignore[misc]
        source: ModelSettings | None

else:  # a Struct cannot have several bases with fields
    _FIELDS = [
        (declared.name, declared.type, declared.default)
        for part in (ModelSettings, DataSettings)
        for declared in msgspec.structs.fields(part)
    ]
    _FIELDS += [
        (declared.name, declared.type, declared.default)
        for declared in dataclasses.fields(AttackSettings)
    ]
    _FIELDS.append(("source", ModelSettings | None))
    Settings = msgspec.defstruct("Settings", _FIELDS, kw_only=True, forbid_unknown_fields=True)


class DataFacts(Struct):
    source: str
    labelled: bool
    boxes: Whole
    notes: list[str]
    unmatched: list[str] = []  # classes that are not scored, though the user did not exclude them


class Launch(Struct):
    """What may differ between the launches of one run."""

    started: str
    command: str | None
    device: str
    hardware: str
    batch_size: int
    workers: int
    weights: str | None
    weights_file_sha256: str | None
    versions: dict[str, str]


Identity = dict[str, dict[str, str]]
"""For the model and each attack, the hashes of its code and values, by their names."""


class Adaptation(Struct, kw_only=True):
    """How the attacks and the scoring adapted to the model and its defenses."""

    approximated: list[str] = []  # the steps that gradients crossed straight-through (BPDA)
    gradient_draws: Count = 1  # how many samples each gradient averages (EOT)
    scored_draws: Count = 1  # how many samples each figure averages
    blocked: bool = False  # no gradient reached the image
    faithful: bool | None = None  # the candidates held the model's own detections
    fast_layers_fault: str | None = None
    scale: float = 1.0  # of the model's resize, on the first image


class Manifest(Struct, forbid_unknown_fields=True):
    """The contents of run.json."""

    format: int
    settings: Settings
    data: DataFacts
    attacks: list[Job]
    launches: Annotated[list[Launch], Meta(min_length=1)]
    notes: list[str] = []  # what qualifies every figure
    id: str = ""  # what the clean records are sealed with; empty in format 1
    identity: Identity = {}
    unsealed: dict[str, str] = {}  # format 1's record files, with their hashes
    adaptation: Adaptation = field(default_factory=Adaptation)
    # No record depends on these, so each launch sets them anew.
    name: str | None = None  # that a plan file gave the run
    is_black_box: bool = False  # the scored model gave detections and nothing else
    model_cap: int | None = None  # the most detections that the model says it reports
    truth_asked: bool = False  # the user chose the model's own detections as the ground truth
    asked: list[str] = []  # the keys of the jobs that it asked for
    dropped: list[str] = []  # the keys of finished jobs that its plan file no longer has
    threshold: Share = defaults.THRESHOLD
    gates: list[Gate] = []
    iou_types: list[IouType] = []  # those that are scored beside boxes


class Scored(Struct):
    """Detections without their boxes: all that AP needs."""

    labels: list[int]
    scores: list[float]
    matches: list[int]

    def __post_init__(self) -> None:
        check_lengths(self, "labels", "scores", "matches")


class AttackersView(Scored):
    """The result as the attacker sees it, where that differs from what is scored."""

    objects: list[int]
    score: float


class Record(Scored, omit_defaults=True, kw_only=True):
    """A line of records/*.jsonl: one image under one attack."""

    attack: str
    image: Whole
    boxes: list[Box]
    score: float
    error: str | None = None
    basis: str = ""  # the digest of the earlier rounds that it was computed from
    from_round: Whole | None = None  # of a converging attack: the round that this is a copy from
    converged: bool | None = None  # of such an attack: whether the set's AP had stopped falling
    view: AttackersView | None = None
    draws: list["Record"] = []  # the further draws of a random model or defense
    shapes: list[Shape] = []  # each detection's mask and keypoints, where those are scored
    shape_matches: dict[IouType, list[int]] = field(default_factory=dict)
    shape_views: dict[IouType, AttackersView] = field(default_factory=dict)
    truth: Objects | None = None
    moved: bool = False
    repeatable: bool | None = None
    masked: bool | None = None
    linf: float | None = None
    l2: float | None = None
    psnr: float | None = None  # None for an unchanged image, whose PSNR is infinite
    ssim: float | None = None
    over_budget: bool = field(default=False, name="strayed")
    values: list[float | None] = []
    steps: list[Scored | None] = []
    parameters: dict[str, float] = field(default_factory=dict)
    patch_sides: list[Whole] = []  # for each object, in pixels; 0 where it has no patch
    gradients: Whole = 0
    nan_gradients: Whole = 0
    zero_gradients: Whole = 0
    queries: Whole = 0
    seconds: float = 0

    def __post_init__(self) -> None:
        check_lengths(self, "boxes", "labels", "scores", "matches")

    @classmethod
    def failure(cls, key: str, image: int, error: BaseException | str) -> "Record":
        """Return a record with no detections, so that a failed image counts as lost, never as robust."""
        text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
        text = text.encode(errors="backslashreplace").decode()  # JSON cannot hold a lone surrogate
        text = public_error(text[:5000])[:500]
        return cls([], [], [], attack=key, image=image, boxes=[], score=-1.0, error=text)

    def draw(self, number: int) -> "Record":
        """Return the record with one draw's detections. A failure has none, and counts in every draw."""
        if not (number and self.draws):
            return self
        shared = {"patch_sides": self.patch_sides, "parameters": self.parameters}
        return msgspec.structs.replace(self.draws[number - 1], **shared)

    def of_type(self, iou_type: IouType) -> "Record":
        """Return the record with the matches of this IoU type in place of those of its boxes."""
        if iou_type == "bbox" or self.error:
            return self
        return msgspec.structs.replace(
            self,
            matches=self.shape_matches[iou_type],
            view=self.shape_views.get(iou_type, self.view),
            draws=[draw.of_type(iou_type) for draw in self.draws],
        )

    def detections(self) -> Instances[np.ndarray]:
        boxes = np.fromiter(chain.from_iterable(self.boxes), float).reshape(-1, 4)
        areas = boxes[:, 2] * boxes[:, 3]
        return Instances.from_arrays(from_xywh(boxes), self.labels, self.scores, areas)
