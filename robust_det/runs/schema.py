"""What a run folder's files hold. docs/run-folder.md describes each field."""

from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct, field

from robust_det.core import defaults
from robust_det.core.instances import Instances, from_xywh, to_xywh
from robust_det.core.options import Count, Natural, Positive, Share
from robust_det.core.specs import Spec
from robust_det.core.traits import Traits
from robust_det.runs.gates import Gate

T = TypeVar("T")
FORMAT = 2
CLEAN = "clean"

# Both become paths, so neither may hold a separator or start with a dot.
Key = Annotated[str, Meta(pattern=r"^\w[\w.+-]*\Z")]
PngName = Annotated[str, Meta(pattern=r"^[^./\\:][^/\\:]*\.png\Z")]
Box = tuple[float, float, float, float]  # x, y, width, height


def validated(stored: object, kind: type[T], path: Path | str) -> T:
    try:
        return msgspec.convert(stored, kind)
    except msgspec.ValidationError as error:
        raise ValueError(
            f"{path} is damaged, or is not robust_det's: {error}. Restore it, or use a new --out."
        ) from None


class Job(Struct, frozen=True, forbid_unknown_fields=True):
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
    id: str = ""  # what its records are sealed with

    @property
    def name(self) -> str:
        return self._parsed.name

    @property
    def options(self) -> Mapping[str, object]:
        return self._parsed.options

    @property
    def work(self) -> object:
        """Equal for jobs that differ only in how they were written."""
        spec = self._parsed
        held_apart = {"eps": self.eps, "version": self.digest}
        options = {name: value for name, value in spec.options.items() if not held_apart.get(name)}
        eps = self.eps and round(self.eps, 9)
        return spec.name, options, eps, self.unaware, self.member, self.digest

    def round_key(self, index: int) -> str:
        return self.key if index == self.traits.rounds - 1 else f"{self.key}+round{index + 1}"

    @property
    def _parsed(self) -> Spec:
        try:
            return Spec.parse(self.spec)
        except ValueError:  # an object's description
            return Spec(self.spec.partition(":")[0], {"": self.spec})


class ModelSettings(Struct, kw_only=True):
    model: str
    min_size: int | None
    max_size: int | None
    weights_sha256: str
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
    images: Count
    data_objects_sha256: str
    data_names_and_classes_sha256: str
    data_pixels_sha256: str


class AttackSettings(Struct, kw_only=True):
    """What every attack of a run shares."""

    steps: Count = defaults.STEPS
    norm: Literal["inf", "2"] = "inf"
    threat: Literal["stored", "resized"] = "stored"
    mask: Literal["objects"] | None = None
    every_step: bool = False
    max_detections: Annotated[int, Meta(ge=10)] = defaults.MAX_DETECTIONS


IDLE_DEFAULTS = {
    "steps": defaults.STEPS,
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

    class Settings(ModelSettings, DataSettings, AttackSettings, kw_only=True):
        source: ModelSettings | None

else:  # a Struct cannot have several bases with fields
    _FIELDS = [
        (each.name, each.type, each.default)
        for part in (ModelSettings, DataSettings, AttackSettings)
        for each in msgspec.structs.fields(part)
    ]
    _FIELDS.append(("source", ModelSettings | None))
    Settings = msgspec.defstruct("Settings", _FIELDS, kw_only=True, forbid_unknown_fields=True)


class DataFacts(Struct):
    source: str
    labelled: bool
    boxes: Natural
    notes: list[str]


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


class Identity(Struct):
    """Hashes of the code and values that made the records, by path, and a gradient to replay."""

    code: dict[str, str] = {}
    values: dict[str, str] = {}
    volatile: list[str] = []  # paths that the run itself changes, such as a counter
    probes: dict[str, list[float]] = {}
    surroundings: dict[str, str] = {}  # files and variables that the code may read


class Manifest(Struct, forbid_unknown_fields=True):
    """run.json."""

    format: int
    settings: Settings
    data: DataFacts
    attacks: list[Job]
    launches: Annotated[list[Launch], Meta(min_length=1)]
    notes: list[str] = []  # what qualifies every figure
    id: str = ""  # what the clean records are sealed with; empty in format 1
    identity: Identity | None = None
    unsealed: dict[str, str] = {}  # format 1's record files, with their hashes
    # No record depends on these two, so each launch sets them anew.
    threshold: Share = defaults.THRESHOLD
    gates: list[Gate] = []


class Objects(Struct):
    boxes: list[Box]
    labels: list[int]
    crowd: list[bool]
    areas: list[float]

    def __post_init__(self) -> None:
        _same_lengths(self, "boxes", "labels", "crowd", "areas")

    @classmethod
    def of(cls, objects: Instances[np.ndarray]) -> "Objects":
        every = objects.as_dict()
        boxes = to_xywh(every["boxes"]).round(3)
        columns = boxes, every["labels"], every["iscrowd"], boxes[:, 2] * boxes[:, 3]
        return cls(*(column.tolist() for column in columns))

    def instances(self) -> Instances[np.ndarray]:
        corners = from_xywh(self.boxes)
        return Instances.from_arrays(corners, self.labels, areas=self.areas, crowd=self.crowd)


class StoredImage(Objects):
    id: int | str
    name: str
    png: PngName
    width: int
    height: int


class Category(Struct):
    label: int
    id: int | str
    name: str


class Truth(Struct):
    """truth.json."""

    model_classes: list[str | None]
    categories: list[Category]
    images: Annotated[list[StoredImage], Meta(min_length=1)]


class Answer(Struct):
    """Detections without their boxes: all that AP needs."""

    labels: list[int]
    scores: list[float]
    matches: list[int]

    def __post_init__(self) -> None:
        _same_lengths(self, "labels", "scores", "matches")


class AttackersView(Answer):
    """The result as the attacker can see it, where that is not as it is scored."""

    objects: list[int]
    score: float


class Record(Answer, omit_defaults=True, kw_only=True):
    """A line of records/*.jsonl: one image under one attack."""

    attack: str
    image: Natural
    boxes: list[Box]
    score: float
    error: str | None = None
    basis: str = ""  # the digest of the earlier rounds that it was computed from
    view: AttackersView | None = None
    truth: Objects | None = None
    moved: bool = False
    repeatable: bool | None = None
    masked: bool | None = None
    linf: float | None = None
    l2: float | None = None
    strayed: bool = False
    values: list[float | None] = []
    steps: list[Answer | None] = []
    parameters: dict[str, float] = field(default_factory=dict)
    gradients: Natural = 0
    nan_gradients: Natural = 0
    zero_gradients: Natural = 0
    queries: Natural = 0
    seconds: float = 0

    def __post_init__(self) -> None:
        _same_lengths(self, "boxes", "labels", "scores", "matches")

    @classmethod
    def failure(cls, key: str, image: int, error: BaseException | str) -> "Record":
        """No detections, so that the image counts as lost and never as robust."""
        text = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
        return cls([], [], [], attack=key, image=image, boxes=[], score=-1.0, error=text[:500])

    def detections(self) -> Instances[np.ndarray]:
        boxes = np.fromiter(chain.from_iterable(self.boxes), float).reshape(-1, 4)
        areas = boxes[:, 2] * boxes[:, 3]
        return Instances.from_arrays(from_xywh(boxes), self.labels, self.scores, areas)


def _same_lengths(stored: Struct, *names: str) -> None:
    if len({len(getattr(stored, name)) for name in names}) > 1:
        raise ValueError(f"{', '.join(names)} differ in length")
