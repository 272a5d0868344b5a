"""Decides which rows of two runs, or of two attacks, are compared with each other."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import asdict, replace

from robust_det.analysis.changes import Change, delta, row_change
from robust_det.analysis.evidence import Measured, Run, efforts, labels, mismatches
from robust_det.core.corruptions import COCO_C
from robust_det.core.messages import counted
from robust_det.core.specs import format_eps
from robust_det.metrics.interval import mean_of
from robust_det.runs.identity import changed_names
from robust_det.runs.results import strongest
from robust_det.runs.schema import CLEAN, Job

Pair = tuple[Measured, Measured]


class Pairing(NamedTuple):
    """The changes between the rows that A and B share, and the rows that only one of them has."""

    names: Sequence[str]  # of A and B
    headline: list[Change]
    openings: list[str]  # of the sentence on each change in the headline
    rows: list[Change]
    only_a: list[Measured]
    only_b: list[Measured]
    required: list[Measured]  # those of `only_a` without which B fails a gate
    notes: list[str]
    ranks_attacks: bool = False  # both sides have one model, and what differs is the attack


def pair_runs(a: Run, b: Run) -> Pairing:
    """Pair every row that both runs have, headed by each run's worst attack at each eps."""
    _check_comparable(a, b)
    shared = [(old, new) for old in a.rows for new in b.rows if _are_same_attack(old, new)]
    only_a, only_b = _unpaired(a.rows, b.rows, shared)
    pairs = [(old, new) for old, new in shared if old.job.kind != "min-eps"]
    rows = [_change_of_models(old.row.title, old, new) for old, new in pairs]
    without_eps = [
        change
        for change, (old, _) in zip(rows, pairs, strict=True)
        if old.job.eps is None and old.job.kind == "attack"
    ]
    headline = [*_worst_attacks(a, b, shared), *without_eps, *_mean_corruption(pairs)]
    # Without a defense there is nothing to be unaware of.
    is_defended = b.summary.settings.defenses or any(side.job.unaware for side in b.rows)
    return Pairing(
        names=labels([a.path, b.path]),
        headline=headline,
        openings=[
            "On clean images" if change.row == CLEAN else f"Under {change.row}"
            for change in headline
        ],
        rows=rows,
        only_a=only_a,
        only_b=only_b,
        required=[side for side in only_a if is_defended or not _is_control(side.job)],
        notes=list(_unequal_efforts(a, b)),
    )


def pair_attacks(a: Run, b: Run, names: Sequence[str]) -> Pairing:
    """Pair the attack `names[0]` in `a` with `names[1]` in `b`, which may be the same run."""
    _check_comparable(a, b)
    rows_a = _rows_named(a, names[0])
    rows_b = _rows_named(b, names[1])
    pairs = [
        (old, new)
        for old in rows_a
        for new in rows_b
        if _eps(old) == _eps(new) or None in (old.job.eps, new.job.eps)
    ]
    norm = a.summary.settings.norm
    if not pairs:
        raise _no_eps_in_common(names, rows_a, rows_b, norm)
    if a is not b:
        run_names = labels([a.path, b.path])
        names = [f"{name} in {run}" for name, run in zip(names, run_names, strict=True)]
    ranks_attacks = _have_same_model(a, b)
    rows = []
    for old, new in pairs:
        eps = format_eps(old.job.eps or new.job.eps, norm)
        title = f"eps {eps}" if eps else "no eps"
        if ranks_attacks:
            rows.append(row_change(title, old, new))
        else:
            rows.append(_change_of_models(title, old, new, _are_same_attack(old, new)))
    openings = [f"At {change.row}" if change.eps else "On the same images" for change in rows]
    only_a, only_b = _unpaired(rows_a, rows_b, pairs)
    return Pairing(names, rows, openings, rows, only_a, only_b, only_a, [], ranks_attacks)


def _change_of_models(title: str, a: Measured, b: Measured, is_same_attack: bool = True) -> Change:
    """Compare two models' rows. They are ranked only on figures of one grade, from one attack."""
    return row_change(title, a, b, is_comparable=is_same_attack and a.row.grade == b.row.grade)


def _are_same_attack(a: Measured, b: Measured) -> bool:
    """Check that two rows are of the same attack, with the same code and the same effort."""
    has_same_effort = all(b.efforts.get(name, value) == value for name, value in a.efforts.items())
    has_same_code = not changed_names(a.attack_hashes, b.attack_hashes)
    return _work(a.job) == _work(b.job) and has_same_effort and has_same_code


def _unpaired(
    rows_a: Sequence[Measured], rows_b: Sequence[Measured], pairs: Sequence[Pair]
) -> tuple[list[Measured], list[Measured]]:
    """Return those of A's rows, and those of B's, that are in none of the pairs."""
    paired_a = {old.row.key for old, _ in pairs}
    paired_b = {new.row.key for _, new in pairs}
    only_a = [side for side in rows_a if side.row.key not in paired_a]
    only_b = [side for side in rows_b if side.row.key not in paired_b]
    return only_a, only_b


def _worst_attacks(a: Run, b: Run, shared: Sequence[Pair]) -> Iterator[Change]:
    """Compare each run's lowest AP at each eps. The other run must have had that attack too."""
    for eps in sorted(_budgets(a.rows) & _budgets(b.rows)):
        worst_a = _worst(a, eps)
        worst_b = _worst(b, eps)
        unpaired = _unpaired(
            [_strongest_but_controls(a, eps)], [_strongest_but_controls(b, eps)], shared
        )
        title = f"the worst attack at {worst_a.row.budget}"
        change = _change_of_models(title, worst_a, worst_b, is_same_attack=not any(unpaired))
        yield replace(change, attacks=(worst_a.row.label, worst_b.row.label))


def _mean_corruption(pairs: Sequence[Pair]) -> list[Change]:
    """Return the change of the mean over the corruptions, if there are any."""
    pairs = [(old, new) for old, new in pairs if old.job.kind == "corruption"]
    if len(pairs) < 2:
        return [_change_of_models(old.row.title, old, new) for old, new in pairs]
    corruptions = {(old.job.name, old.job.severity) for old, _ in pairs}
    title = "COCO-C (mPC)" if corruptions == COCO_C else f"the mean of {len(pairs)} corruptions"
    mean_a = mean_of([old.evidence.ap for old, _ in pairs])
    mean_b = mean_of([new.evidence.ap for _, new in pairs])
    is_faulty = any(side.row.faults for pair in pairs for side in pair)
    return [Change(**asdict(delta(mean_a, mean_b, "faulty" if is_faulty else None)), row=title)]


def _unequal_efforts(a: Run, b: Run) -> Iterator[str]:
    efforts_b = efforts(b.summary)
    # An attack that is given steps of its own ignores the run's.
    both_take_steps = all(any("steps" in side.job.uses for side in run.rows) for run in (a, b))
    for name, effort_a in efforts(a.summary).items():
        if effort_a != efforts_b[name] and (name != "steps" or both_take_steps):
            values = f"{effort_a or 'default'} and {efforts_b[name] or 'default'}"
            yield f"The runs differ in their {name} ({values})."


def _is_control(job: Job) -> bool:
    """Check for the defense-unaware twin of an attack. A stored patch has none: it may be unaware itself."""
    return job.unaware and job.name != "patch"


def _work(job: Job) -> object:
    """Return what makes two runs' jobs the same attack. A stored patch is that with any defense."""
    return replace(job, unaware=_is_control(job)).work


def _have_same_model(a: Run, b: Run) -> bool:
    """Check that two runs scored the same weights behind the same defenses. A service has none."""
    settings_a = a.summary.settings
    settings_b = b.summary.settings
    names = "weights_sha256", "model_options", "preprocessing", "defenses"
    is_alike = all(getattr(settings_a, name) == getattr(settings_b, name) for name in names)
    return a is b or (is_alike and settings_a.weights_sha256 is not None)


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


def _rows_named(run: Run, name: str) -> list[Measured]:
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
    """Return the run's lowest AP at an eps, among the attacks that are no defense-unaware twin."""
    rivals = [side for side in run.rows if _eps(side) == eps]
    rivals = [side for side in rivals if not _is_control(side.job)] or rivals
    worst = strongest(side.row for side in rivals)
    return next(side for side in rivals if side.row is worst)
