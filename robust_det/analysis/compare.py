"""Tests whether B is worse than A by more than noise, for two runs or two attacks."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict, replace

from robust_det.analysis.checks import INVALIDATING
from robust_det.analysis.evidence import EFFORT_SETTINGS, Measured, Run, labels, mismatches
from robust_det.analysis.gates import invalidations
from robust_det.core.corruptions import COCO_C
from robust_det.core.messages import counted
from robust_det.core.specs import format_eps
from robust_det.metrics.interval import Estimate, difference, mean_of
from robust_det.runs.identity import are_same_attack
from robust_det.runs.notes import Note
from robust_det.runs.results import strongest
from robust_det.runs.schema import Job

_MOST_MOVED = 5
_MANY_ROWS = 10
Pair = tuple[Measured, Measured]
Finding = Literal["higher", "lower", "within noise", "identical", "too few images", "faulty"]
"""How B stands to A. "higher" and "lower" mean that the paired 95% interval excludes 0."""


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
    attacks: tuple[str, str] | None = None  # where each side has its own
    recall: Delta | None = None
    classes: list[ClassChange] = []  # those that moved most
    images: list[ImageChange] = []


class Compared(Struct, kw_only=True):
    """What `robust-det compare --json` prints. Figures are fractions; differences are B minus A."""

    a: str
    b: str
    images: int
    thresholds: tuple[float, float]
    verdict: list[Note]  # one for each row of the headline
    headline: list[Change]
    rows: list[Change]
    only_in_a: list[str]
    only_in_b: list[str]
    notes: list[Note]
    max_drop: float | None = None
    passed: bool | None = None  # None without max_drop
    reasons: list[Note] = []  # why it failed


def compare_runs(a: Run, b: Run, max_drop: float | None = None) -> Compared:
    """Compare every row that both runs have, headed by each run's worst attack at each eps."""
    _check_comparable(a, b)
    sides = _Sides(a, b, labels([a.path, b.path]))
    shared = [(one, other) for one in a.rows for other in b.rows if sides.are_alike(one, other)]
    pairs = [pair for pair in shared if pair[0].job.kind != "min-eps"]
    rows = [sides.change(pair[0].row.title, pair) for pair in pairs]
    unbudgeted = [
        row
        for row, (first, _) in zip(rows, pairs, strict=True)
        if first.job.eps is None and first.job.kind == "attack"
    ]
    headline = [*sides.worst_attacks(), *unbudgeted, *sides.mean_corruption(pairs)]
    only_a, only_b = (
        [row for row in run.rows if not any(row is pair[side] for pair in shared)]
        for side, run in enumerate((a, b))
    )
    # Without a defense there is nothing to be unaware of.
    is_defended = b.summary.settings.defenses or any(row.job.unaware for row in b.rows)
    lacking = [row for row in only_a if is_defended or not _is_control(row.job)]
    changes = sides.changes(headline, rows)
    changes.only_in_a = [row.row.title for row in only_a]
    changes.only_in_b = [row.row.title for row in only_b]
    changes.notes[:0] = sides.unequal_attacks(only_a, only_b)
    return sides.gated(changes, max_drop, lacking)


def compare_attacks(
    a: Run, b: Run, names: Sequence[str], max_drop: float | None = None
) -> Compared:
    """Compare the attack `names[0]` in `a` with `names[1]` in `b`, which may be the same run."""
    _check_comparable(a, b)
    first, second = _named(a, names[0]), _named(b, names[1])
    pairs = [
        (one, other)
        for one in first
        for other in second
        if _eps(one) == _eps(other) or None in (one.job.eps, other.job.eps)
    ]
    if not pairs:
        raise _no_eps_in_common(names, first, second, a.summary.settings.norm)
    if a is not b:
        runs = labels([a.path, b.path])
        names = [f"{name} in {run}" for name, run in zip(names, runs, strict=True)]
    sides = _Sides(a, b, names)
    rows = [sides.change(sides.budget(pair), pair) for pair in pairs]
    lacking = [row for row in first if not any(row is one for one, _ in pairs)]
    changes = sides.changes(rows, rows, by_eps=True)
    changes.only_in_a = [row.row.title for row in lacking]
    changes.only_in_b = [row.row.title for row in second if not any(row is two for _, two in pairs)]
    return sides.gated(changes, max_drop, lacking)


class _Sides:
    def __init__(self, a: Run, b: Run, names: Sequence[str]) -> None:
        self.a, self.b = a, b
        self.names = names
        self.norm = a.summary.settings.norm
        one, other = a.summary.settings, b.summary.settings
        self.efforts = {key for key in EFFORT_SETTINGS if getattr(one, key) != getattr(other, key)}

    def are_alike(self, one: Measured, other: Measured) -> bool:
        is_unequal = self.efforts.intersection(one.job.uses, other.job.uses)
        if one.job.name != other.job.name or _work(one.job) != _work(other.job) or is_unequal:
            return False
        return are_same_attack(self.a.identity, one.job.key, self.b.identity, other.job.key)

    def budget(self, pair: Pair) -> str:
        eps = pair[0].job.eps or pair[1].job.eps
        return f"eps {format_eps(eps, self.norm)}" if eps else "no eps"

    def worst_attacks(self) -> Iterator[Change]:
        for eps in sorted(_budgets(self.a.rows) & _budgets(self.b.rows)):
            one, other = _worst(self.a, eps), _worst(self.b, eps)
            title = f"the worst attack at {format_eps(one.job.eps, self.norm)}"
            attacks = one.row.label, other.row.label
            change = replace(self.change(title, (one, other)), attacks=attacks)
            # The attack that would have been the worst may be the one that broke down.
            rivals = (row for row in (*self.a.rows, *self.b.rows) if _eps(row) == eps)
            is_faulty = any(row.row.faults for row in rivals)
            yield replace(change, finding="faulty") if is_faulty else change

    def mean_corruption(self, pairs: Sequence[Pair]) -> Iterator[Change]:
        pairs = [pair for pair in pairs if pair[0].job.kind == "corruption"]
        if len(pairs) < 2:
            yield from (self.change(pair[0].row.title, pair) for pair in pairs)
            return
        held = {(row.job.name, row.job.severity) for row, _ in pairs}
        title = "COCO-C (mPC)" if held == COCO_C else f"the mean of {len(pairs)} corruptions"
        a, b = (mean_of([pair[side].evidence.ap for pair in pairs]) for side in (0, 1))
        delta = _delta(a, b, [row for pair in pairs for row in pair])
        yield Change(**asdict(delta), row=title)

    def change(self, title: str, pair: Pair) -> Change:
        one, other = (row.evidence for row in pair)
        return Change(
            **asdict(_delta(one.ap, other.ap, pair)),
            row=title,
            eps=pair[0].job.eps or pair[1].job.eps,
            recall=_delta(one.recall, other.recall, pair),
            classes=self._classes(pair),
            images=self._images(one.images, other.images),
        )

    def changes(self, headline: list[Change], rows: list[Change], by_eps: bool = False) -> Compared:
        """Assemble the comparison. With `by_eps`, each row compares two attacks at one eps."""
        notes, thresholds = [], (self.a.summary.threshold, self.b.summary.threshold)
        if thresholds[0] != thresholds[1]:
            notes.append(Note("other thresholds", a=thresholds[0], b=thresholds[1]))
        if len(rows) > _MANY_ROWS:
            notes.append(Note("many rows"))
        sides = {"first": self.names[0], "second": self.names[1], "of_attacks": self.a is self.b}
        shown = "row", "eps", "a", "b", "difference", "interval", "finding"
        verdict = [
            Note(
                "difference",
                **sides,
                by_eps=by_eps,
                **{name: getattr(each, name) for name in shown},
            )
            for each in headline
        ]
        return Compared(
            a=self.names[0],
            b=self.names[1],
            images=self.a.summary.images,
            thresholds=thresholds,
            verdict=verdict,
            headline=headline,
            rows=rows,
            only_in_a=[],
            only_in_b=[],
            notes=notes,
        )

    def unequal_attacks(
        self, only_a: Sequence[Measured], only_b: Sequence[Measured]
    ) -> Iterator[Note]:
        for key in sorted(self.efforts):
            one, other = (getattr(run.summary.settings, key) for run in (self.a, self.b))
            yield Note("other setting", name=key, a=one or "default", b=other or "default")
        shared = _budgets(self.a.rows) & _budgets(self.b.rows)
        if any(_eps(each) in shared and not each.job.unaware for each in (*only_a, *only_b)):
            yield Note("other attacks")

    def gated(
        self, changes: Compared, max_drop: float | None, lacking: Sequence[Measured]
    ) -> Compared:
        if max_drop is None:
            return changes
        if not 0 <= max_drop <= 1:
            fix = f"for {max_drop:g} AP pass {max_drop / 100:g}"
            raise ValueError(f"max_drop is a fraction from 0 to 1 here; {fix}")
        sides, every = {"a": changes.a, "b": changes.b}, (*changes.headline, *changes.rows)
        dropped = [each for each in every if each.difference < -max_drop - 1e-12]
        reasons = [
            Note("drop", **sides, row=each.row, drop=-each.difference, allowed=max_drop)
            for each in dropped
        ]
        reasons += [Note("lacks row", **sides, row=each.row.title) for each in lacking]

        def is_close(change: Change) -> bool:
            low, high = change.interval or (0, 0)
            return low < -max_drop <= high

        if all(map(is_close, dropped)) if dropped else any(map(is_close, every)):
            changes.notes.append(Note("within interval"))
        # A fault in A may lower the bar as much as one in B may lift B over it.
        for name, run in zip(self.names, (self.a, self.b), strict=True):
            faults = invalidations(run.summary, (*INVALIDATING, "clean"))
            reasons += [Note("of run", run=name, note=fault) for fault in faults]
        reasons = list(dict.fromkeys(reasons))
        return replace(changes, max_drop=max_drop, passed=not reasons, reasons=reasons)

    def _classes(self, pair: Pair) -> list[ClassChange]:
        theirs = {self.b.class_ids[name]: ap for name, ap in pair[1].row.per_class.items()}
        moved = [
            ClassChange(name, ap, other)
            for name, ap in pair[0].row.per_class.items()
            if (other := theirs.get(self.a.class_ids[name], ap)) != ap
        ]
        return sorted(moved, key=lambda each: -abs(each.b - each.a))[:_MOST_MOVED]

    def _images(self, one: np.ndarray, other: np.ndarray) -> list[ImageChange]:
        """Return the images that changed most: by objects found, false positives, then image score."""
        moved = np.abs(other - one)[:, 1:]
        return [
            ImageChange(
                self.a.image_names[n],
                objects=int(one[n, 0]),
                found=(int(one[n, 1]), int(other[n, 1])),
                false_alarms=(int(one[n, 2]), int(other[n, 2])),
                score=(float(one[n, 3]), float(other[n, 3])),
            )
            for n in np.lexsort(-moved.T[::-1])[:_MOST_MOVED]
            if moved[n].any()
        ]


def _is_control(job: Job) -> bool:
    """Check for the defense-unaware twin of an attack. A stored patch has none: it may be unaware itself."""
    return job.unaware and job.name != "patch"


def _work(job: Job) -> object:
    """Return what makes two runs' jobs the same attack. A stored patch is that with any defense."""
    return replace(job, unaware=_is_control(job)).work


def _delta(a: Estimate, b: Estimate, rows: Sequence[Measured]) -> Delta:
    change = difference(a, b)
    bounds = None if change.low is None or change.high is None else [change.low, change.high]
    finding: Finding = "within noise"
    if any(row.row.faults for row in rows):
        finding = "faulty"
    elif bounds is None:
        finding = "too few images"
    elif change.exceeds_noise:
        finding = "higher" if change.value > 0 else "lower"
    elif not any(bounds):
        finding = "identical"
    return Delta(a=a.value, b=b.value, difference=change.value, interval=bounds, finding=finding)


def _check_comparable(a: Run, b: Run) -> None:
    if unlike := mismatches(a.summary, b.summary):
        raise ValueError(
            f"{a.path} and {b.path} cannot be compared, since they differ in their "
            f"{', '.join(unlike)}. Evaluate both on the same data, under the same threat model."
        )
    if a.summary.clean["AP"] is None:
        raise ValueError(f"{a.path} has no AP: {counted(a.summary.images, 'images')} and no object")
    ours, theirs = _budgets(a.rows), _budgets(b.rows)
    if (ours or theirs) and not ours & theirs:
        raise _no_eps_in_common((a.path, b.path), a.rows, b.rows, a.summary.settings.norm)


def _no_eps_in_common(
    names: Sequence[object], ours: Sequence[Measured], theirs: Sequence[Measured], norm: str
) -> ValueError:
    listed = [
        ", ".join(dict.fromkeys(format_eps(row.job.eps, norm) for row in rows if row.job.eps))
        for rows in (ours, theirs)
    ]
    return ValueError(
        f"{names[0]} and {names[1]} have no eps in common: the first has {listed[0] or 'none'}, and "
        f"the second {listed[1] or 'none'}. Add an --eps to one, with the same --out."
    )


def _named(run: Run, name: str) -> list[Measured]:
    """Find an attack's rows by its spec as typed, else by its name, else by its key."""
    rows = [row for row in run.rows if row.job.kind != "min-eps"]
    aware = [row for row in rows if not row.job.unaware]
    found = [row for row in aware if row.job.spec == name]
    found = found or [row for row in aware if row.job.name == name]
    found = found or [row for row in rows if row.job.key == name]
    if not found or len(set(map(_eps, found))) < len(found):
        known = dict.fromkeys(
            row.job.key if row.job.unaware or found else row.job.spec for row in found or rows
        )
        problem = "several attacks called" if found else "no attack"
        raise ValueError(f"{run.path} has {problem} {name!r}; use one of {', '.join(known)}")
    return found


def _eps(row: Measured) -> float | None:
    return row.job.eps and round(row.job.eps, 9)


def _budgets(rows: Sequence[Measured]) -> set[float]:
    return {eps for eps in map(_eps, rows) if eps}


def _worst(run: Run, eps: float) -> Measured:
    worst = strongest(each.row for each in run.rows if _eps(each) == eps)
    return next(each for each in run.rows if each.row is worst)
