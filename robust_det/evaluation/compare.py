"""Is B worse than A by more than noise? For two runs, or for two attacks within one."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
from msgspec.structs import asdict, replace

from robust_det.core.corruptions import COCO_C
from robust_det.core.specs import counted, format_eps
from robust_det.evaluation.evidence import EFFORT_SETTINGS, Row, Run, labels, mismatches
from robust_det.evaluation.gates import invalidations
from robust_det.metrics.paired import Estimate, difference, mean_of
from robust_det.runs.changes import Change, Changes, ClassChange, Delta, Finding, ImageChange
from robust_det.runs.schema import CLEAN

_MOST_MOVED = 5
_MANY_ROWS = 10
_OF_RUNS = {"higher": "so {b} is better", "lower": "so {b} is worse"}
_OF_ATTACKS = {"higher": "so {b} is the weaker attack", "lower": "so {b} is the stronger attack"}
_OTHER_FINDINGS = {
    "within noise": "which is within noise",
    "identical": "and no image tells them apart",
    "too few images": "but the images are too few to tell that from noise",
    "faulty": "but a figure is FAULTY, so this shows nothing",
}
Pair = tuple[Row, Row]


def compare_runs(a: Run, b: Run, max_drop: float | None = None) -> Changes:
    """Every row that both have, under a headline of each one's worst attack at each eps."""
    _check_comparable(a, b)
    sides = _Sides(a, b, labels([a.path, b.path]))
    shared = [(one, other) for one in a.rows for other in b.rows if sides.are_alike(one, other)]
    pairs = [pair for pair in shared if not pair[0].job.traits.minimal]
    rows = [sides.change(pair[0].title, pair) for pair in pairs]
    unbudgeted = [
        row
        for row, (first, _) in zip(rows, pairs, strict=True)
        if first.job.eps is None and not first.job.traits.corruption
    ]
    headline = [*sides.worst_attacks(), *unbudgeted, *sides.mean_corruption(pairs)]
    only_a, only_b = (
        [row for row in run.rows if not any(row is pair[side] for pair in shared)]
        for side, run in enumerate((a, b))
    )
    # Without a defense there is nothing to be unaware of.
    lacking = [row for row in only_a if b.summary.settings.defenses or not row.job.unaware]
    changes = sides.changes(headline, rows, _OF_RUNS)
    changes.only_in_a, changes.only_in_b = ([row.title for row in own] for own in (only_a, only_b))
    changes.notes[:0] = sides.unequal_attacks(only_a, only_b)
    return sides.gated(changes, max_drop, lacking)


def compare_attacks(a: Run, b: Run, names: Sequence[str], max_drop: float | None = None) -> Changes:
    """The first of `names` in `a` against the second in `b`, which may be the same run."""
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
    changes = sides.changes(rows, rows, _OF_ATTACKS if a is b else _OF_RUNS)
    changes.only_in_a = [row.title for row in lacking]
    changes.only_in_b = [row.title for row in second if not any(row is two for _, two in pairs)]
    return sides.gated(changes, max_drop, lacking)


class _Sides:
    def __init__(self, a: Run, b: Run, names: Sequence[str]) -> None:
        self.a, self.b = a, b
        self.names = names
        self.norm = a.summary.settings.norm
        one, other = a.summary.settings, b.summary.settings
        self.efforts = {key for key in EFFORT_SETTINGS if getattr(one, key) != getattr(other, key)}

    def are_alike(self, one: Row, other: Row) -> bool:
        is_unequal = self.efforts.intersection(one.job.uses, other.job.uses)
        return one.job.name == other.job.name and one.job.work == other.job.work and not is_unequal

    def budget(self, pair: Pair) -> str:
        eps = pair[0].job.eps or pair[1].job.eps
        return f"eps {format_eps(eps, self.norm)}" if eps else "no eps"

    def worst_attacks(self) -> Iterator[Change]:
        for eps in sorted(_budgets(self.a.rows) & _budgets(self.b.rows)):
            one, other = _worst(self.a, eps), _worst(self.b, eps)
            title = f"the worst attack at {format_eps(one.job.eps, self.norm)}"
            names = (row.job.spec + " (defense-unaware)" * row.job.unaware for row in (one, other))
            change = replace(self.change(title, (one, other)), attacks=tuple(names))
            # The attack that would have been the worst may be the one that broke down.
            rivals = (row for row in (*self.a.rows, *self.b.rows) if _eps(row) == eps)
            is_faulty = any(row.figures.faults for row in rivals)
            yield replace(change, finding="faulty") if is_faulty else change

    def mean_corruption(self, pairs: Sequence[Pair]) -> Iterator[Change]:
        pairs = [pair for pair in pairs if pair[0].job.traits.corruption]
        if len(pairs) < 2:
            yield from (self.change(pair[0].title, pair) for pair in pairs)
            return
        held = {(row.job.name, row.job.options.get("severity")) for row, _ in pairs}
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

    def changes(self, headline: list[Change], rows: list[Change], words: dict[str, str]) -> Changes:
        notes, thresholds = [], (self.a.summary.threshold, self.b.summary.threshold)
        if thresholds[0] != thresholds[1]:
            notes.append(
                "Recall and the images' counts are at each run's own threshold, "
                f"{thresholds[0]:g} and {thresholds[1]:g}. Give --threshold to compare them at one."
            )
        if len(rows) > _MANY_ROWS:
            notes.append("Among many rows, about one in twenty exceeds noise by chance.")
        return Changes(
            a=self.names[0],
            b=self.names[1],
            images=self.a.summary.images,
            thresholds=thresholds,
            verdict=[self._sentence(change, words) for change in headline],
            headline=headline,
            rows=rows,
            only_in_a=[],
            only_in_b=[],
            notes=notes,
        )

    def unequal_attacks(self, only_a: Sequence[Row], only_b: Sequence[Row]) -> Iterator[str]:
        for key in sorted(self.efforts):
            one, other = (getattr(run.summary.settings, key) for run in (self.a, self.b))
            yield f"The runs differ in their {key} ({one or 'default'} and {other or 'default'})."
        shared = _budgets(self.a.rows) & _budgets(self.b.rows)
        if any(_eps(row) in shared and not row.job.unaware for row in (*only_a, *only_b)):
            yield "The runs had different attacks, so one may only have been attacked harder."

    def gated(self, changes: Changes, max_drop: float | None, lacking: Sequence[Row]) -> Changes:
        if max_drop is None:
            return changes
        if not 0 <= max_drop <= 1:
            mend = f"for {max_drop:g} AP pass {max_drop / 100:g}"
            raise ValueError(f"max_drop is a fraction from 0 to 1 here; {mend}")
        reasons = [
            f"{changes.b} is {-100 * each.difference:.2f} AP under {changes.a} in {each.row}, "
            f"and {100 * max_drop:g} is allowed"
            for each in (*changes.headline, *changes.rows)
            if each.difference < -max_drop - 1e-12
        ]
        reasons += [f"{changes.b} lacks {row.title}, as {changes.a} ran it" for row in lacking]
        # A fault in A may lower the bar as much as one in B may lift B over it.
        for name, run in zip(self.names, (self.a, self.b), strict=True):
            reasons += [f"{name}: {fault}" for fault in invalidations(run.summary)]
        reasons = list(dict.fromkeys(reasons))
        return replace(changes, max_drop=max_drop, passed=not reasons, reasons=reasons)

    def _sentence(self, change: Change, words: dict[str, str]) -> str:
        first, second = self.names
        where = {CLEAN: "On clean images", "no eps": "On the same images"}.get(change.row)
        where = where or f"{'At' if change.row.startswith('eps ') else 'Under'} {change.row}"
        figures = f"{second} has {100 * change.b:.1f} AP and {first} {100 * change.a:.1f}"
        amount = signed(change.difference)
        if change.interval and change.finding != "identical":
            amount += f" (95% interval {' to '.join(map(signed, change.interval))})"
        meaning = _OTHER_FINDINGS.get(change.finding)
        meaning = meaning or f"{words[change.finding].format(b=second)}, by more than noise"
        return f"{where}, {figures}: a difference of {amount}, {meaning}."

    def _classes(self, pair: Pair) -> list[ClassChange]:
        theirs = {self.b.class_ids[name]: ap for name, ap in pair[1].figures.per_class.items()}
        moved = [
            ClassChange(name, ap, other)
            for name, ap in pair[0].figures.per_class.items()
            if (other := theirs.get(self.a.class_ids[name], ap)) != ap
        ]
        return sorted(moved, key=lambda each: -abs(each.b - each.a))[:_MOST_MOVED]

    def _images(self, one: np.ndarray, other: np.ndarray) -> list[ImageChange]:
        """By the objects found, then by the false alarms, then by the image score."""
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


def signed(fraction: float) -> str:
    """In points."""
    return f"{100 * fraction:+.1f}" if abs(fraction) >= 5e-4 else "0.0"


def _delta(a: Estimate, b: Estimate, rows: Sequence[Row]) -> Delta:
    change = difference(a, b)
    bounds = None if change.low is None or change.high is None else [change.low, change.high]
    finding: Finding = "within noise"
    if any(row.figures.faults for row in rows):
        finding = "faulty"
    elif bounds is None:
        finding = "too few images"
    elif change.exceeds_noise:
        finding = "higher" if change.value > 0 else "lower"
    elif not any(bounds):
        finding = "identical"
    return Delta(a=a.value, b=b.value, difference=change.value, interval=bounds, finding=finding)


def _check_comparable(a: Run, b: Run) -> None:
    if unlike := mismatches(msgspec.to_builtins(a.summary), msgspec.to_builtins(b.summary)):
        raise ValueError(
            f"{a.path} and {b.path} cannot be compared, since they differ in their "
            f"{', '.join(unlike)}. Evaluate both on the same data, under the same threat model."
        )
    if a.summary.clean["AP"] is None:
        raise ValueError(f"{a.path} has no AP: {counted(a.summary.images, 'image')} and no object")
    ours, theirs = _budgets(a.rows), _budgets(b.rows)
    if (ours or theirs) and not ours & theirs:
        raise _no_eps_in_common((a.path, b.path), a.rows, b.rows, a.summary.settings.norm)


def _no_eps_in_common(
    names: Sequence[object], ours: Sequence[Row], theirs: Sequence[Row], norm: str
) -> ValueError:
    listed = [
        ", ".join(dict.fromkeys(format_eps(row.job.eps, norm) for row in rows if row.job.eps))
        for rows in (ours, theirs)
    ]
    return ValueError(
        f"{names[0]} and {names[1]} have no eps in common: the first has {listed[0] or 'none'}, and "
        f"the second {listed[1] or 'none'}. Add an --eps to one, with the same --out."
    )


def _named(run: Run, name: str) -> list[Row]:
    """By its spec as typed, else by its name alone, else by the key of its files."""
    rows = [row for row in run.rows if not row.job.traits.minimal]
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


def _eps(row: Row) -> float | None:
    return row.job.eps and round(row.job.eps, 9)


def _budgets(rows: Sequence[Row]) -> set[float]:
    return {eps for eps in map(_eps, rows) if eps}


def _worst(run: Run, eps: float) -> Row:
    """An attack that crashed leaves no detections, but is not strong for that."""
    rows = (row for row in run.rows if _eps(row) == eps)
    return min(rows, key=lambda row: (bool(row.figures.failed), row.evidence.ap.value))
