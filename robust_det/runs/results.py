"""What results.json holds. Figures are fractions."""

from collections.abc import Iterable

from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import asdict, replace

from robust_det.core import defaults
from robust_det.core.shapes import SHAPE_NAMES, IouType
from robust_det.core.specs import format_eps
from robust_det.core.traits import JobKind, Traits
from robust_det.metrics.operating import OperatingPoint
from robust_det.metrics.survival import Survival
from robust_det.runs.gates import Grade, Verdict
from robust_det.runs.schema import CLEAN, Adaptation, DataFacts, Key, Settings

Metrics = dict[str, float | None]


class Failure(Struct):
    image: str
    error: str


def shape_metrics(iou_type: IouType) -> dict[str, str]:
    """Return the keys of an IoU type's figures in `metrics`, by those of the same figures of boxes."""
    return {name: f"{SHAPE_NAMES[iou_type]}_{name}" for name in ("AP", "AP50", "AP75")}


class ShapeFigures(Struct, kw_only=True):
    """What goes with a row's mask AP or keypoint AP."""

    interval: list[float] | None
    per_class: dict[str, float]
    detections: str
    retained: float | None = None
    grade: Grade | None = None
    limits: list[str] = []
    faults: list[str] = []


class Figures(Struct, kw_only=True):
    """The figures that the clean pass and every attack have in common."""

    interval: list[float] | None
    per_class: dict[str, float]
    rates: dict[str, int | float | None] | None
    failed: list[Failure]
    detections: str
    operating_point: OperatingPoint | None = None  # None only in a results.json of format 1
    bias: float | None = None  # about how far AP on this sample lies above the population's
    errors: dict[str, float] | None = None  # the AP50 that each of TIDE's error types costs
    ap_by_iou: list[float] = []  # at the IoU thresholds 0.5, 0.55, ... 0.95
    ap_by_draw: list[float] = []  # where the model or a defense is random
    faults: list[str] = []  # why the figure shows nothing; each fails a gate
    notes: list[str] = []  # what else qualifies it
    shapes: dict[IouType, ShapeFigures] = {}


class CleanDetails(Figures, kw_only=True):
    repeatable: bool
    located: float | None = None  # the share of objects with a detection of any class on them
    truth_sha256: str | None = None  # of the ground truth, where that is the model's own detections


class HiddenShare(Struct):
    """The hidden share of the objects whose patch's size or viewing angle lies in a range."""

    low: float
    high: float
    objects: int
    hidden: float | None
    interval: list[float] | None


class PatchFigures(Struct):
    """The figures that patch papers report, at the run's threshold and for patched objects."""

    AP50: float | None  # of the detections from the threshold up, for those objects' classes
    objects: int  # how many are found on the clean image
    hidden: float | None  # the share of them with no detection left on them
    interval: list[float] | None  # of that share
    by_size: list[HiddenShare]  # the patch's side, as a share of the image's longer side
    by_angle: list[HiddenShare]  # in degrees; empty unless a camera was simulated


class Distortion(Struct):
    """How far the scored images are from the clean ones, as means over those that did not fail."""

    psnr: float | None  # in dB, over the images that changed
    ssim: float | None  # like `psnr`, None unless each image's record has it
    l2: float  # for pixels in [0, 1]


class Row(Figures, kw_only=True):
    """The result of one attack at one budget, of one corruption, or of the clean pass."""

    name: str
    spec: str
    key: Key
    norm: str | None = None
    eps: float | None = None
    unaware: bool = False
    metrics: Metrics
    retained: float | None = None
    ap_by_step: list[float] | None = None
    ap_by_query: list[float] | None = None  # after 1, 2, ... queries for each image
    objective_by_step: list[float] | None = None
    gradients: int = 0
    nan_gradients: int = 0
    zero_gradients: int = 0
    queries: int = 0
    source: str | None = None  # the source models that it took gradients of
    over_budget: int = field(default=0, name="strayed")
    seconds: float = 0
    distortion: Distortion | None = None
    norms: dict[str, dict[str, float]] = {}
    worst: list[int] = []
    traits: Traits = Traits()
    objective: str | None = None  # the run's, where the attack took it
    unchanged: int = 0  # images of which no pixel changed
    has_effect: bool = True  # it changed an image that had something to lose
    masked: bool | None = None
    iou_type: IouType = "bbox"  # the similarity that it attacked
    converges: bool = False  # it chose its own number of steps
    converged: bool | None = None  # None if that cannot be told, as for a single step
    grade: Grade | None = None  # None for the clean pass and a corruption, unless they are faulty
    limits: list[str] = []  # why the grade is only "limited"
    members: list["Row"] | UnsetType = UNSET
    chosen_members: list[Key] | UnsetType = UNSET  # for each image, in the data's order
    suite_version: str | UnsetType | None = UNSET
    chosen: int | UnsetType = UNSET
    severity: int | UnsetType = UNSET  # of a corruption
    min_eps: Survival | UnsetType = UNSET
    patch: PatchFigures | UnsetType = UNSET

    @property
    def ap(self) -> float:
        return self.metrics["AP"] or 0.0

    @property
    def kind(self) -> JobKind:
        return self.traits.kind

    @property
    def budget(self) -> str:
        return format_eps(self.eps, self.norm)

    @property
    def label(self) -> str:
        """The attack's name in a table that has a column for eps."""
        parts = [
            self.spec,
            self.objective and f"on {self.objective}",
            self.suite_version and f"(suite {self.suite_version})",
            self.unaware and "(defense-unaware)",
        ]
        return " ".join(str(part) for part in parts if part)

    @property
    def title(self) -> str:
        return f"{self.label} at {self.budget}" if self.eps else self.label

    def of_type(self, iou_type: IouType) -> "Row":
        """Return the row with the figures and the grade of this IoU type in place of its boxes'."""
        if iou_type == "bbox":
            return self
        metrics = {name: self.metrics[key] for name, key in shape_metrics(iou_type).items()}
        figures = asdict(self.shapes[iou_type])
        return replace(self, metrics=self.metrics | metrics, **figures)

    def figure(
        self, metric: str, class_name: str | None = None
    ) -> tuple[float | None, list[float] | None]:
        """Return any figure by its name, with its 95% interval where it has one."""
        if metric == "retained":
            return self.retained, None
        if metric in Distortion.__struct_fields__:
            return getattr(self.distortion, metric, None), None
        if metric in self.metrics:
            if class_name:
                return self.per_class.get(class_name), None
            return self.metrics[metric], self.interval if metric == "AP" else None
        point = self.operating_point
        rates = point.per_class.get(class_name) if point and class_name else point
        return rates.figure(metric) if rates else (None, None)


def strongest(rows: Iterable[Row]) -> Row | None:
    """Return the row with the lowest AP. Rows with failed images, whose AP is too low, come last."""

    def rank(row: Row) -> tuple[bool, float, bool]:
        return bool(row.failed), row.ap, row.grade != "robust"

    return min(rows, key=rank, default=None)


class WorstCase(Struct):
    """The lowest AP that some attacks left at one eps, graded by all of those attacks."""

    key: Key  # of the attack that left it
    eps: float | None
    grade: Grade
    limits: list[str]
    faults: list[str]


class Means(Struct, kw_only=True):
    mPC: float | None  # the mean AP of COCO-C's 75 rows; None for a part of them
    rPC: float | None  # mPC divided by the clean AP


class Corruptions(Means, kw_only=True):
    interval: list[float] | None = None  # of mPC
    per_class: dict[str, Means] = {}
    faults: list[str] = []
    rows: list[Row]


class Check(Struct):
    name: str
    passed: bool | None  # None where the run lacks what it needs
    message: str
    fault: str = ""  # after a failure that makes the run faulty, its cause in a few words
    rows: list[Key] = []  # the rows that this failure makes faulty


class Summary(Struct, kw_only=True):
    format: int
    images: int
    boxes: int
    clean: Metrics
    clean_details: CleanDetails
    attacks: list[Row]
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
    adaptation: Adaptation = field(default_factory=Adaptation)
    corruptions: Corruptions | UnsetType = UNSET
    black_box: bool = False  # the attacker could query the model, and had no gradients of it
    queries: int | None = None  # every call of a black box in all launches, checks included
    truth_asked: bool = False  # the user chose the model's own detections as the ground truth
    grade: Grade | None = None  # of the whole run; None for a sound run without attacks
    limits: list[str] = []  # why that grade is only "limited"
    worst_cases: list[WorstCase] | None = None  # for each eps; None before the run is graded

    @property
    def clean_row(self) -> Row:
        figures = {name: getattr(self.clean_details, name) for name in Figures.__struct_fields__}
        grade: Grade | None = "faulty" if self.clean_details.faults else None
        return Row(**figures, name=CLEAN, spec=CLEAN, key=CLEAN, metrics=self.clean, grade=grade)

    @property
    def iou_types(self) -> list[IouType]:
        """The IoU types that are scored beside boxes."""
        return list(self.clean_details.shapes)

    @property
    def corruption_rows(self) -> list[Row]:
        return self.corruptions.rows if self.corruptions else []

    @property
    def rows(self) -> list[Row]:
        """The clean pass, the attacks and the corruptions."""
        return [self.clean_row, *self.attacks, *self.corruption_rows]

    @property
    def ap_attacks(self) -> list[Row]:
        """The attacks whose AP is meaningful, which excludes min-eps since it has no single budget."""
        return [row for row in self.attacks if row.kind == "attack"]

    @property
    def transferred_attacks(self) -> list[Row]:
        """The attacks of a transfer matrix. A defense-unaware one is only a control."""
        return [row for row in self.ap_attacks if not row.unaware]

    @property
    def searches(self) -> list[tuple[Row, Survival]]:
        """The rows of min-eps, each with its figures."""
        return [(row, row.min_eps) for row in self.attacks if row.min_eps]

    @property
    def single_attacks(self) -> list[Row]:
        """Every attack, with a suite's members in its place."""
        return [single for row in self.attacks for single in row.members or [row]]

    @property
    def worst_attacks(self) -> list[Row]:
        """The strongest attack at each eps, from the smallest eps up, graded as that eps is."""
        rows = {row.key: row for row in self.attacks}
        return [
            replace(rows[case.key], grade=case.grade, limits=case.limits, faults=case.faults)
            for case in self.worst_cases or ()
        ]

    @property
    def unbudgeted_attacks(self) -> list[Row]:
        """The attacks without an eps, such as a patch."""
        return [row for row in self.ap_attacks if not row.eps]

    def seconds_per_image(self, row: Row) -> float | None:
        """Return an attack's mean time. A failed image has none, and is left out."""
        scored_images = self.images - len(row.failed)
        return row.seconds / scored_images if scored_images and row.key != CLEAN else None

    def random_control(self, row: Row) -> Row | None:
        """Return the row of the noise that took the place of this row's patch."""
        pasted = row.traits.patch
        if pasted is None or pasted.origin == "noise":
            return None
        noise = replace(pasted, origin="noise")
        twins = [other for other in self.attacks if other.traits.patch == noise]
        options = row.spec.removeprefix(row.name)
        alike = [twin for twin in twins if twin.spec.removeprefix(twin.name) == options]
        return next(iter(alike or twins), None)

    @property
    def headline_rows(self) -> list[Row]:
        """The worst attack at each eps, the attacks without one, and the worst corruption."""
        worst_corruption = filter(None, [strongest(self.corruption_rows)])
        return [*self.worst_attacks, *self.unbudgeted_attacks, *worst_corruption]

    @property
    def faults(self) -> list[str]:
        """The messages of the failed self-checks that make the run faulty."""
        return [check.message for check in self.checks if check.fault]
