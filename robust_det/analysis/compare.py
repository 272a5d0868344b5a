"""Tests whether B is worse than A by more than noise, for two runs or two attacks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict, replace

from robust_det.analysis.evidence import Measured, Run, efforts, labels, mismatches
from robust_det.analysis.gates import is_within_interval
from robust_det.analysis.percent import beside_limit, percent, signed
from robust_det.core.corruptions import COCO_C
from robust_det.core.messages import counted, listed
from robust_det.core.shapes import SHAPE_NAMES, IouType
from robust_det.core.specs import format_eps
from robust_det.metrics.interval import Estimate, difference, mean_of
from robust_det.runs.gates import Grade
from robust_det.runs.identity import are_same_attack
from robust_det.runs.results import strongest
from robust_det.runs.schema import CLEAN, Job

_MOST_MOVED = 5
_MANY_ROWS = 10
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


class Pair(NamedTuple):
    a: Measured
    b: Measured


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


def with_shapes(compare: Callable[[Run, Run], Compared], a: Run, b: Run) -> Compared:
    """Compare the boxes, and add the same comparison of the masks or keypoints that both runs score."""
    compared = compare(a, b)
    for kind, name in SHAPE_NAMES.items():
        reasons = []
        if kind in a.by_iou_type and kind in b.by_iou_type and a.shapes_sha256 == b.shapes_sha256:
            part = compare(a.by_iou_type[kind], b.by_iou_type[kind])
            compared.verdict += [f"{name.capitalize()} AP: {sentence}" for sentence in part.verdict]
            compared.headline = compared.headline + _of_shapes(part.headline, kind)
            compared.rows = compared.rows + _of_shapes(part.rows, kind)
            reasons = [
                f"{name} AP: {text}" for text in part.reasons if text not in compared.reasons
            ]
            if compared.passed and (reasons or part.within_interval):
                compared.within_interval = part.within_interval
        elif kind in a.by_iou_type or kind in b.by_iou_type:
            compared.notes.append(
                f"The runs do not score the same {name}s, so those are not compared."
            )
            if kind in a.by_iou_type and compared.max_drop is not None:
                reasons = [f"{compared.b} lacks the {name} AP that {compared.a} has"]
        if reasons:
            compared.passed = False
            compared.reasons = compared.reasons + reasons
    return compared


def _of_shapes(changes: Sequence[Change], iou_type: IouType) -> list[Change]:
    """Name the rows by their IoU type, and drop the counts, which are of boxes."""
    prefix = f"{SHAPE_NAMES[iou_type]} AP, "
    return [
        replace(change, row=prefix + change.row, iou_type=iou_type, recall=None, images=[])
        for change in changes
    ]


def compare_runs(a: Run, b: Run, max_drop: float | None = None) -> Compared:
    """Compare every row that both runs have, headed by each run's worst attack at each eps."""
    _check_comparable(a, b)
    sides = _Sides(a, b, labels([a.path, b.path]))
    every_pair = (Pair(one, other) for one in a.rows for other in b.rows)
    shared = list(filter(sides.are_alike, every_pair))
    pairs = [pair for pair in shared if pair.a.job.kind != "min-eps"]
    rows = [sides.change(pair.a.row.title, pair) for pair in pairs]
    unbudgeted = [
        change
        for change, pair in zip(rows, pairs, strict=True)
        if pair.a.job.eps is None and pair.a.job.kind == "attack"
    ]
    headline = [*sides.worst_attacks(shared), *unbudgeted, *sides.mean_corruption(pairs)]
    verdict = [
        sides.sentence("On clean images" if change.row == CLEAN else f"Under {change.row}", change)
        for change in headline
    ]
    only_a = _without(a.rows, [pair.a for pair in shared])
    only_b = _without(b.rows, [pair.b for pair in shared])
    compared = sides.compared(verdict, headline, rows, only_a, only_b)
    compared.notes[:0] = sides.unequal_settings()
    # Without a defense there is nothing to be unaware of.
    is_defended = b.summary.settings.defenses or any(row.job.unaware for row in b.rows)
    lacking = [row for row in only_a if is_defended or not _is_control(row.job)]
    return sides.gated(compared, max_drop, lacking)


def compare_attacks(
    a: Run, b: Run, names: Sequence[str], max_drop: float | None = None
) -> Compared:
    """Compare the attack `names[0]` in `a` with `names[1]` in `b`, which may be the same run."""
    _check_comparable(a, b)
    first = _named(a, names[0])
    second = _named(b, names[1])
    pairs = [
        Pair(one, other)
        for one in first
        for other in second
        if _eps(one) == _eps(other) or None in (one.job.eps, other.job.eps)
    ]
    norm = a.summary.settings.norm
    if not pairs:
        raise _no_eps_in_common(names, first, second, norm)
    if a is not b:
        runs = labels([a.path, b.path])
        names = [f"{name} in {run}" for name, run in zip(names, runs, strict=True)]
    sides = _Sides(a, b, names, ranks_attacks=_have_same_model(a, b))
    rows = []
    for pair in pairs:
        eps = format_eps(pair.a.job.eps or pair.b.job.eps, norm)
        title = f"eps {eps}" if eps else "no eps"
        rows.append(sides.change(title, pair, is_same_attack=sides.are_alike(pair)))
    verdict = [
        sides.sentence(f"At {change.row}" if change.eps else "On the same images", change)
        for change in rows
    ]
    only_a = _without(first, [pair.a for pair in pairs])
    only_b = _without(second, [pair.b for pair in pairs])
    return sides.gated(sides.compared(verdict, rows, rows, only_a, only_b), max_drop, only_a)


class _Sides(NamedTuple):
    """The two runs. With `ranks_attacks` they have one model, and what differs is the attack."""

    a: Run
    b: Run
    names: Sequence[str]
    ranks_attacks: bool = False

    def are_alike(self, pair: Pair) -> bool:
        """Check that two rows are of the same attack, with the same effort."""
        one = pair.a.job
        other = pair.b.job
        if _work(one) != _work(other) or {*one.uses} & {*other.uses} & {*self._unequal_efforts()}:
            return False
        return are_same_attack(self.a.identity, one.key, self.b.identity, other.key)

    def worst_attacks(self, shared: Sequence[Pair]) -> Iterator[Change]:
        """Compare each run's lowest AP at each eps. The other run must have had that attack too."""
        for eps in sorted(_budgets(self.a.rows) & _budgets(self.b.rows)):
            pair = Pair(_worst(self.a, eps), _worst(self.b, eps))
            title = f"the worst attack at {pair.a.row.budget}"
            decisive = [_strongest_but_controls(run, eps) for run in (self.a, self.b)]
            is_same_attack = not _without(decisive, [row for pair in shared for row in pair])
            change = self.change(title, pair, is_same_attack)
            yield replace(change, attacks=(pair.a.row.label, pair.b.row.label))

    def mean_corruption(self, pairs: Sequence[Pair]) -> list[Change]:
        pairs = [pair for pair in pairs if pair.a.job.kind == "corruption"]
        if len(pairs) < 2:
            return [self.change(pair.a.row.title, pair) for pair in pairs]
        held = {(pair.a.job.name, pair.a.job.severity) for pair in pairs}
        title = "COCO-C (mPC)" if held == COCO_C else f"the mean of {len(pairs)} corruptions"
        mean_a = mean_of([pair.a.evidence.ap for pair in pairs])
        mean_b = mean_of([pair.b.evidence.ap for pair in pairs])
        is_faulty = any(side.row.faults for pair in pairs for side in pair)
        return [
            Change(**asdict(_delta(mean_a, mean_b, "faulty" if is_faulty else None)), row=title)
        ]

    def change(self, title: str, pair: Pair, is_same_attack: bool = True) -> Change:
        """Compare two rows. Models are ranked only on figures of one grade, from one attack."""
        a, b = pair
        objection: Finding | None = None
        if "faulty" in (a.row.grade, b.row.grade):
            objection = "faulty"
        elif not self.ranks_attacks and not (is_same_attack and a.row.grade == b.row.grade):
            objection = "not comparable"
        return Change(
            **asdict(_delta(a.evidence.ap, b.evidence.ap, objection)),
            row=title,
            eps=a.job.eps or b.job.eps,
            grades=(a.row.grade, b.row.grade),
            limits=list(dict.fromkeys(a.row.limits + b.row.limits)),
            recall=_delta(a.evidence.recall, b.evidence.recall, objection),
            classes=self._classes(pair),
            images=self._images(a.evidence.images, b.evidence.images),
        )

    def sentence(self, where: str, change: Change) -> str:
        name_a, name_b = self.names
        amount = signed(change.difference)
        if change.interval and change.finding != "identical":
            amount += f" (95% interval {' to '.join(map(signed, change.interval))})"
        if self.ranks_attacks:
            rank = "the weaker attack" if change.finding == "higher" else "the stronger attack"
        else:
            rank = "better" if change.finding == "higher" else "worse"
        meaning = _MEANINGS.get(change.finding, f"so {name_b} is {rank}, by more than noise")
        figures = f"{name_b} has {percent(change.b)} AP and {name_a} {percent(change.a)}"
        sentence = f"{where}, {figures}: a difference of {amount}, {meaning}."
        grade_a, grade_b = change.grades
        if self.ranks_attacks or grade_a is None or change.finding == "faulty":
            return sentence
        limits = f" ({', '.join(change.limits)})" if change.limits else ""
        if grade_a == grade_b:
            return f"{sentence} Both figures are {grade_a}{limits}."
        return f"{sentence} The figure of {name_a} is {grade_a}, and that of {name_b} {grade_b}{limits}."

    def compared(
        self,
        verdict: list[str],
        headline: list[Change],
        rows: list[Change],
        only_a: Sequence[Measured],
        only_b: Sequence[Measured],
    ) -> Compared:
        thresholds = self.a.summary.threshold, self.b.summary.threshold
        unpaired = [[side.row.title for side in only] for only in (only_a, only_b)]
        notes = []
        if thresholds[0] != thresholds[1]:
            notes.append(
                f"Recall and the counts are at each run's own threshold, {thresholds[0]:g} and "
                f"{thresholds[1]:g}. Give --threshold to compare them at one."
            )
        if len(rows) > _MANY_ROWS:
            notes.append("Among many rows, about one in twenty exceeds noise by chance.")
        for name, titles in zip(self.names, unpaired, strict=True):
            if titles:
                notes.append(f"Only in {name}: {listed(titles)}.")
        return Compared(
            a=self.names[0],
            b=self.names[1],
            images=self.a.summary.images,
            thresholds=thresholds,
            verdict=verdict,
            headline=headline,
            rows=rows,
            only_in_a=unpaired[0],
            only_in_b=unpaired[1],
            notes=notes,
        )

    def unequal_settings(self) -> list[str]:
        return [
            f"The runs differ in their {name} ({a or 'default'} and {b or 'default'})."
            for name, (a, b) in self._unequal_efforts().items()
        ]

    def gated(
        self, compared: Compared, max_drop: float | None, lacking: Sequence[Measured]
    ) -> Compared:
        """Judge whether B loses more than `max_drop` in any row, or cannot show that it does not."""
        if max_drop is None:
            return compared
        if not 0 <= max_drop <= 1:
            fix = f"for {max_drop:g} AP pass {max_drop / 100:g}"
            raise ValueError(f"max_drop is a fraction from 0 to 1 here; {fix}")
        a, b = self.names
        changes = [*compared.headline, *compared.rows]
        dropped = [change for change in changes if change.difference < -max_drop - 1e-12]
        reasons = [
            f"{b} is {beside_limit(change.difference, -max_drop).lstrip('-')} AP under {a} in the "
            f"row {change.row}, and {100 * max_drop:g} is allowed"
            for change in dropped
        ]
        reasons += [f"{b} lacks {side.row.title}, as {a} ran it" for side in lacking]
        reasons += [
            f"{b} has only a limited figure in the row {change.row}, and {a} a robust one"
            for change in changes
            if change.grades == ("robust", "limited") and not self.ranks_attacks
        ]
        # A fault in A may lower the bar as much as one in B may lift B over it.
        for name, run in ((a, self.a), (b, self.b)):
            reasons += [f"{name}: {fault}" for fault in run.summary.faults]
        return replace(
            compared,
            max_drop=max_drop,
            passed=not reasons,
            reasons=list(dict.fromkeys(reasons)),
            within_interval=is_within_interval(-max_drop, changes, dropped),
        )

    def _unequal_efforts(self) -> dict[str, tuple[object, object]]:
        a = efforts(self.a.summary)
        b = efforts(self.b.summary)
        return {name: (a[name], b[name]) for name in a if a[name] != b[name]}

    def _classes(self, pair: Pair) -> list[ClassChange]:
        in_b = {self.b.class_ids[name]: ap for name, ap in pair.b.row.per_class.items()}
        changes = [
            ClassChange(name, ap, in_b.get(self.a.class_ids[name], ap))
            for name, ap in pair.a.row.per_class.items()
        ]
        moved = [change for change in changes if change.a != change.b]
        return sorted(moved, key=lambda change: -abs(change.b - change.a))[:_MOST_MOVED]

    def _images(self, a: np.ndarray, b: np.ndarray) -> list[ImageChange]:
        """Return the images that changed most: by objects found, false positives, then image score."""
        moved = np.abs(b - a)[:, 1:]
        return [
            ImageChange(
                self.a.image_names[image],
                objects=int(a[image, 0]),
                found=(int(a[image, 1]), int(b[image, 1])),
                false_alarms=(int(a[image, 2]), int(b[image, 2])),
                score=(float(a[image, 3]), float(b[image, 3])),
            )
            for image in np.lexsort(-moved.T[::-1])[:_MOST_MOVED]
            if moved[image].any()
        ]


def _without(rows: Sequence[Measured], taken: Sequence[Measured]) -> list[Measured]:
    return [row for row in rows if not any(row is other for other in taken)]


def _is_control(job: Job) -> bool:
    """Check for the defense-unaware twin of an attack. A stored patch has none: it may be unaware itself."""
    return job.unaware and job.name != "patch"


def _work(job: Job) -> object:
    """Return what makes two runs' jobs the same attack. A stored patch is that with any defense."""
    return replace(job, unaware=_is_control(job)).work


def _have_same_model(a: Run, b: Run) -> bool:
    """Check that two runs scored the same weights behind the same defenses. A service has none."""
    one = a.summary.settings
    other = b.summary.settings
    names = "weights_sha256", "model_options", "preprocessing", "defenses"
    is_alike = all(getattr(one, name) == getattr(other, name) for name in names)
    return a is b or (is_alike and one.weights_sha256 is not None)


def _delta(a: Estimate, b: Estimate, objection: Finding | None) -> Delta:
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


def _check_comparable(a: Run, b: Run) -> None:
    names = labels([a.path, b.path])
    if unlike := mismatches(a.summary, b.summary):
        raise ValueError(
            f"{' and '.join(names)} cannot be compared, since they differ in their "
            f"{', '.join(unlike)}. Evaluate both on the same data, under the same threat model."
        )
    if a.summary.clean["AP"] is None:
        raise ValueError(
            f"{names[0]} has no AP: {counted(a.summary.images, 'images')} and no object"
        )
    budgets_a = _budgets(a.rows)
    budgets_b = _budgets(b.rows)
    if (budgets_a or budgets_b) and not budgets_a & budgets_b:
        raise _no_eps_in_common(names, a.rows, b.rows, a.summary.settings.norm)


def _no_eps_in_common(
    names: Sequence[object], a: Sequence[Measured], b: Sequence[Measured], norm: str
) -> ValueError:
    first, second = (
        ", ".join(dict.fromkeys(format_eps(row.job.eps, norm) for row in rows if row.job.eps))
        for rows in (a, b)
    )
    return ValueError(
        f"{names[0]} and {names[1]} have no eps in common: the first has {first or 'none'}, and "
        f"the second {second or 'none'}. Add an --eps to one, with the same --out."
    )


def _named(run: Run, name: str) -> list[Measured]:
    """Find an attack's rows by its spec as typed, else by its name, else by its key."""
    rows = [row for row in run.rows if row.job.kind != "min-eps"]
    aware = [row for row in rows if not row.job.unaware]
    matching = (
        [row for row in aware if row.job.spec == name]
        or [row for row in aware if row.job.name == name]
        or [row for row in rows if row.job.key == name]
    )
    if not matching or len(set(map(_eps, matching))) < len(matching):
        known = dict.fromkeys(
            row.job.key if row.job.unaware or matching else row.job.spec for row in matching or rows
        )
        problem = "several attacks called" if matching else "no attack"
        raise ValueError(f"{run.path} has {problem} {name!r}; use one of {', '.join(known)}")
    return matching


def _eps(row: Measured) -> float | None:
    return row.job.eps and round(row.job.eps, 9)


def _budgets(rows: Sequence[Measured]) -> set[float]:
    return {eps for eps in map(_eps, rows) if eps}


def _worst(run: Run, eps: float) -> Measured:
    """Return the run's lowest AP at an eps, with the grade of that eps."""
    by_key = {side.row.key: side for side in run.rows if _eps(side) == eps}
    worst = next(row for row in run.summary.worst_attacks if row.key in by_key)
    return by_key[worst.key]._replace(row=worst)


def _strongest_but_controls(run: Run, eps: float) -> Measured:
    rivals = [side for side in run.rows if _eps(side) == eps]
    rivals = [side for side in rivals if not _is_control(side.job)] or rivals
    worst = strongest(side.row for side in rivals)
    return next(side for side in rivals if side.row is worst)
