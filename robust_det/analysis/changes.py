"""How the figures of one row differ between A and B, and whether that is more than noise."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from robust_det.analysis.evidence import Measured
from robust_det.analysis.percent import percent, signed
from robust_det.core.shapes import IouType
from robust_det.metrics.interval import Estimate, difference
from robust_det.runs.gates import Grade

_MOST_MOVED = 5
Finding = Literal[
    "higher", "lower", "within noise", "identical", "too few images", "faulty", "not comparable"
]
"""How B stands to A. "higher" and "lower" mean that the paired 95% interval excludes 0."""
_MEANINGS = {
    "within noise": "which is within noise",
    "identical": "and no image tells them apart",
    "too few images": "but the images are too few to tell that from noise",
    "faulty": "but a figure is FAULTY, so this shows nothing",
    "not comparable": "but the two were not attacked alike, so this ranks neither",
}


class Delta(Struct, kw_only=True):
    a: float
    b: float
    difference: float
    interval: list[float] | None
    finding: Finding


class ClassChange(Struct):
    name: str
    a: float
    b: float


class ImageChange(Struct):
    """How one image differs. Each pair holds A's value, then B's."""

    name: str
    objects: int
    found: tuple[int, int]
    false_alarms: tuple[int, int]
    score: tuple[float, float]


class Change(Delta, kw_only=True):
    """The change of AP in one row."""

    row: str
    eps: float | None = None
    iou_type: IouType = "bbox"
    attacks: tuple[str, str] | None = None  # where each side has its own
    grades: tuple[Grade | None, Grade | None] = (None, None)
    limits: list[str] = []  # of either side's attack
    recall: Delta | None = None
    classes: list[ClassChange] = []  # those that moved most
    images: list[ImageChange] = []


def row_change(title: str, a: Measured, b: Measured, is_comparable: bool = True) -> Change:
    """Compare two rows. Neither is ranked if one is faulty, or if they are not comparable."""
    objection: Finding | None = None
    if "faulty" in (a.row.grade, b.row.grade):
        objection = "faulty"
    elif not is_comparable:
        objection = "not comparable"
    return Change(
        **asdict(delta(a.evidence.ap, b.evidence.ap, objection)),
        row=title,
        eps=a.job.eps or b.job.eps,
        grades=(a.row.grade, b.row.grade),
        limits=list(dict.fromkeys(a.row.limits + b.row.limits)),
        recall=delta(a.evidence.recall, b.evidence.recall, objection),
        classes=_moved_classes(a, b),
        images=_moved_images(a, b),
    )


def delta(a: Estimate, b: Estimate, objection: Finding | None) -> Delta:
    """Compute B minus A with its paired interval. An `objection` takes the place of the finding."""
    change = difference(a, b)
    bounds = None if change.low is None or change.high is None else [change.low, change.high]
    finding: Finding = "within noise"
    if objection:
        finding = objection
    elif bounds is None:
        finding = "too few images"
    elif change.exceeds_noise:
        finding = "higher" if change.value > 0 else "lower"
    elif not any(bounds):
        finding = "identical"
    return Delta(a=a.value, b=b.value, difference=change.value, interval=bounds, finding=finding)


def figures_sentence(change: Change, name_a: str, name_b: str, ranks_attacks: bool) -> str:
    """Give both figures, their difference and what it shows, as the end of a sentence."""
    amount = signed(change.difference)
    if change.interval and change.finding != "identical":
        amount += f" (95% interval {' to '.join(map(signed, change.interval))})"
    if ranks_attacks:
        rank = "the weaker attack" if change.finding == "higher" else "the stronger attack"
    else:
        rank = "better" if change.finding == "higher" else "worse"
    meaning = _MEANINGS.get(change.finding, f"so {name_b} is {rank}, by more than noise")
    figures = f"{name_b} has {percent(change.b)} AP and {name_a} {percent(change.a)}"
    sentence = f"{figures}: a difference of {amount}, {meaning}."
    grade_a, grade_b = change.grades
    if ranks_attacks or grade_a is None or change.finding == "faulty":
        return sentence
    limits = f" ({', '.join(change.limits)})" if change.limits else ""
    if grade_a == grade_b:
        return f"{sentence} Both figures are {grade_a}{limits}."
    return (
        f"{sentence} The figure of {name_a} is {grade_a}, and that of {name_b} {grade_b}{limits}."
    )


def _moved_classes(a: Measured, b: Measured) -> list[ClassChange]:
    """Return the classes whose AP changed most, under A's names for them."""
    b_aps = {b.class_ids[name]: ap for name, ap in b.row.per_class.items()}
    changes = [
        ClassChange(name, ap, b_aps.get(a.class_ids[name], ap))
        for name, ap in a.row.per_class.items()
    ]
    moved = [change for change in changes if change.a != change.b]
    return sorted(moved, key=lambda change: -abs(change.b - change.a))[:_MOST_MOVED]


def _moved_images(a: Measured, b: Measured) -> list[ImageChange]:
    """Return the images that changed most: by objects found, false positives, then image score."""

    def distances(image: ImageChange) -> list[float]:
        return [abs(new - old) for old, new in (image.found, image.false_alarms, image.score)]

    changes = [
        ImageChange(
            old.name,
            old.objects,
            found=(old.found, new.found),
            false_alarms=(old.false_alarms, new.false_alarms),
            score=(old.score, new.score),
        )
        for old, new in zip(a.evidence.images, b.evidence.images, strict=True)
    ]
    moved = [change for change in changes if any(distances(change))]
    return sorted(moved, key=distances, reverse=True)[:_MOST_MOVED]
