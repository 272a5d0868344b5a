"""What results.json holds. Figures are fractions."""

from msgspec import UNSET, Struct, UnsetType

from robust_det.core import defaults
from robust_det.core.specs import format_eps
from robust_det.core.traits import Traits
from robust_det.metrics.operating import OperatingPoint
from robust_det.metrics.survival import Survival
from robust_det.runs.gates import Verdict
from robust_det.runs.schema import DataFacts, Key, Settings

Metrics = dict[str, float | None]


class Failure(Struct):
    image: str
    error: str


class Figures(Struct, kw_only=True):
    """Of the clean pass or of an attack."""

    interval: list[float] | None
    per_class: dict[str, float]
    rates: dict[str, int | float | None] | None
    failed: list[Failure]
    detections: str
    operating_point: OperatingPoint | None = None  # None only in a results.json of format 1
    bias: float | None = None  # about how far AP on this sample lies above the population's
    faults: list[str] = []  # why the figure shows nothing; each fails a gate
    notes: list[str] = []  # what else qualifies it


class CleanDetails(Figures, kw_only=True):
    repeatable: bool


class Entry(Figures, kw_only=True):
    """One attack at one budget."""

    name: str
    spec: str
    key: Key
    norm: str | None
    eps: float | None
    unaware: bool
    metrics: Metrics
    retained: float | None
    ap_by_step: list[float] | None
    objective_by_step: list[float] | None
    gradients: int
    nan_gradients: int
    zero_gradients: int
    queries: int
    strayed: int
    seconds: float
    norms: dict[str, dict[str, float]]
    worst: list[int]
    traits: Traits = Traits()
    unchanged: int = 0  # images of which no pixel changed
    masked: bool | None = None
    members: list["Entry"] | UnsetType = UNSET
    suite_version: str | UnsetType = UNSET
    chosen: int | UnsetType = UNSET
    severity: int | UnsetType = UNSET  # of a corruption
    min_eps: Survival | UnsetType = UNSET

    @property
    def ap(self) -> float:
        return self.metrics["AP"] or 0.0

    @property
    def title(self) -> str:
        budget = f" at {format_eps(self.eps, self.norm)}" if self.eps else ""
        return self.spec + " (defense-unaware)" * self.unaware + budget


class Means(Struct, kw_only=True):
    mPC: float | None  # the mean AP of COCO-C's 75 rows; None for a part of them
    rPC: float | None  # that over the clean AP


class Corruptions(Means, kw_only=True):
    interval: list[float] | None = None  # of mPC
    per_class: dict[str, Means] = {}
    faults: list[str]
    rows: list[Entry]


class Check(Struct):
    name: str
    passed: bool | None  # None where the run lacks what it needs
    message: str


class Summary(Struct, kw_only=True):
    format: int
    images: int
    boxes: int
    clean: Metrics
    clean_details: CleanDetails
    attacks: list[Entry]
    unfinished: list[str]
    settings: Settings
    data: DataFacts
    notes: list[str] = []  # what qualifies every figure
    commands: list[str]
    started: str
    device: str
    hardware: str
    batch_size: int
    workers: int
    weights: str | None
    weights_file_sha256: str | None
    versions: dict[str, str]
    checks: list[Check]
    threshold: float = defaults.THRESHOLD
    gates: list[Verdict] = []
    corruptions: Corruptions | UnsetType = UNSET

    @property
    def entries(self) -> list[Entry]:
        """The attacks, and then the corruptions."""
        return [*self.attacks, *(self.corruptions.rows if self.corruptions else ())]
