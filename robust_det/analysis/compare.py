"""Tests whether B is worse than A by more than noise, for two runs or two attacks."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from robust_det.analysis.changes import Change, figures_sentence
from robust_det.analysis.evidence import Run
from robust_det.analysis.gates import is_within_interval
from robust_det.analysis.pairing import Pairing, pair_attacks, pair_runs
from robust_det.analysis.percent import beside_limit
from robust_det.core.messages import listed
from robust_det.core.shapes import SHAPE_NAMES, IouType

_MANY_ROWS = 10


class Compared(Struct, kw_only=True):
    """What `robust-det compare --json` prints. Figures are fractions; differences are B minus A."""

    a: str
    b: str
    images: int
    thresholds: tuple[float, float]
    verdict: list[str]  # a sentence for each row of the headline
    headline: list[Change]
    rows: list[Change]
    only_in_a: list[str]
    only_in_b: list[str]
    notes: list[str]
    max_drop: float | None = None
    passed: bool | None = None  # None without max_drop
    reasons: list[str] = []  # why it failed
    within_interval: bool = False  # other images of the same kind could give the other verdict


def compare(a: Run, b: Run, attacks: Sequence[str] = (), max_drop: float | None = None) -> Compared:
    """Compare two runs, by their boxes and by the masks or keypoints that both score.

    Args:
        attacks: the name of an attack in `a` and of one in `b`, to compare only those.
        max_drop: the AP that B may lose in any row, for a verdict of passed or failed.
    """
    if max_drop is not None and not 0 <= max_drop <= 1:
        fix = f"for {max_drop:g} AP pass {max_drop / 100:g}"
        raise ValueError(f"max_drop is a fraction from 0 to 1 here; {fix}")
    compared = _compare_aps(a, b, attacks, max_drop)
    has_same_shapes = a.shapes_sha256 == b.shapes_sha256
    for kind, name in SHAPE_NAMES.items():
        if kind in a.by_iou_type and kind in b.by_iou_type and has_same_shapes:
            of_shapes = _compare_aps(a.by_iou_type[kind], b.by_iou_type[kind], attacks, max_drop)
            _add_shapes(compared, of_shapes, kind)
        elif kind in a.by_iou_type or kind in b.by_iou_type:
            compared.notes.append(
                f"The runs do not score the same {name}s, so those are not compared."
            )
            if kind in a.by_iou_type and max_drop is not None:
                compared.passed = False
                compared.reasons.append(f"{compared.b} lacks the {name} AP that {compared.a} has")
    return compared


def _compare_aps(a: Run, b: Run, attacks: Sequence[str], max_drop: float | None) -> Compared:
    """Compare two runs by the one AP that their summaries hold: of boxes, masks or keypoints."""
    pairing = pair_attacks(a, b, attacks) if attacks else pair_runs(a, b)
    name_a, name_b = pairing.names
    compared = Compared(
        a=name_a,
        b=name_b,
        images=a.summary.images,
        thresholds=(a.summary.threshold, b.summary.threshold),
        verdict=[
            f"{opening}, {figures_sentence(change, name_a, name_b, pairing.ranks_attacks)}"
            for opening, change in zip(pairing.openings, pairing.headline, strict=True)
        ],
        headline=list(pairing.headline),
        rows=pairing.rows,
        only_in_a=[side.row.title for side in pairing.only_a],
        only_in_b=[side.row.title for side in pairing.only_b],
        notes=pairing.notes,
    )
    compared.notes += _notes(compared)
    if max_drop is not None:
        _judge(compared, max_drop, pairing, (a, b))
    return compared


def _add_shapes(compared: Compared, of_shapes: Compared, iou_type: IouType) -> None:
    """Add the comparison of masks or keypoints to that of the boxes."""
    name = SHAPE_NAMES[iou_type]

    def renamed(change: Change) -> Change:
        """Name the row by its IoU type, and drop the counts, which are of boxes."""
        row = f"{name} AP, {change.row}"
        return replace(change, row=row, iou_type=iou_type, recall=None, images=[])

    compared.verdict += [f"{name.capitalize()} AP: {sentence}" for sentence in of_shapes.verdict]
    compared.headline += map(renamed, of_shapes.headline)
    compared.rows += map(renamed, of_shapes.rows)
    reasons = [f"{name} AP: {text}" for text in of_shapes.reasons if text not in compared.reasons]
    if compared.passed and (reasons or of_shapes.within_interval):
        compared.within_interval = of_shapes.within_interval
    if reasons:
        compared.passed = False
        compared.reasons += reasons


def _notes(compared: Compared) -> Iterator[str]:
    threshold_a, threshold_b = compared.thresholds
    if threshold_a != threshold_b:
        yield (
            f"Recall and the counts are at each run's own threshold, {threshold_a:g} and "
            f"{threshold_b:g}. Give --threshold to compare them at one."
        )
    if len(compared.rows) > _MANY_ROWS:
        yield "Among many rows, about one in twenty exceeds noise by chance."
    for name, titles in ((compared.a, compared.only_in_a), (compared.b, compared.only_in_b)):
        if titles:
            yield f"Only in {name}: {listed(titles)}."


def _judge(compared: Compared, max_drop: float, pairing: Pairing, runs: Sequence[Run]) -> None:
    """Fail B if it loses more than `max_drop` in any row, or cannot show that it does not."""
    a, b = pairing.names
    changes = [*compared.headline, *compared.rows]
    dropped = [change for change in changes if change.difference < -max_drop - 1e-12]
    reasons = [
        f"{b} is {beside_limit(change.difference, -max_drop).lstrip('-')} AP under {a} in the "
        f"row {change.row}, and {100 * max_drop:g} is allowed"
        for change in dropped
    ]
    reasons += [f"{b} lacks {side.row.title}, as {a} ran it" for side in pairing.required]
    reasons += [
        f"{b} has only a limited figure in the row {change.row}, and {a} a robust one"
        for change in changes
        if change.grades == ("robust", "limited") and not pairing.ranks_attacks
    ]
    # A fault in A may lower the bar as much as one in B may lift B over it.
    for name, run in zip(pairing.names, runs, strict=True):
        reasons += [f"{name}: {fault}" for fault in run.summary.faults]
    compared.max_drop = max_drop
    compared.passed = not reasons
    compared.reasons = list(dict.fromkeys(reasons))
    compared.within_interval = is_within_interval(-max_drop, changes, dropped)
