"""What a release must reach, as run.json holds it, and the verdicts, as results.json does."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct, field

from robust_det.core.options import NonNegative, Positive, check_value
from robust_det.core.specs import format_eps, parse_eps

Metric = Literal["AP", "AP50", "AP75", "recall", "precision", "mPC", "rPC"]
OF_ALL_CORRUPTIONS = ("mPC", "rPC")


class Gate(Struct, frozen=True, forbid_unknown_fields=True):
    """The least that a figure may be, as a fraction.

    Args:
        metric: recall and precision are at the run's threshold.
        at_least: a fraction.
        under: "clean", "attacks", "corruptions", or the name of one. By default, every row.
        eps: only the attacks at this budget.
        class_name: only this class. It is written `class`.

    Examples:
        >>> Gate("recall", 0.8, under="attacks", class_name="person").title()
        'recall of person must be at least 80 under every attack'
    """

    metric: Metric
    at_least: NonNegative
    under: str | None = None
    eps: Positive | None = None
    class_name: str | None = field(default=None, name="class")

    def __post_init__(self) -> None:
        if self.at_least > 1:
            mend = f"for {self.at_least:g} {self.metric} pass {self.at_least / 100:g}"
            raise ValueError(f"the gate is a fraction here; {mend}")
        if self.metric in OF_ALL_CORRUPTIONS and (self.under or self.eps):
            raise ValueError(f"{self.metric} is of all corruptions; drop `under` and `eps`")
        if self.metric in ("AP50", "AP75") and self.class_name:
            raise ValueError(f"a class has no {self.metric}; use AP, recall or precision")

    @property
    def figure(self) -> str:
        return f"{self.metric} of {self.class_name}" if self.class_name else self.metric

    def title(self, norm: str = "inf") -> str:
        where = {
            None: "under every attack" if self.eps else "in every row",
            "clean": "on clean images",
            "attacks": "under every attack",
            "corruptions": "under every corruption",
        }.get(self.under, f"under {self.under}")
        where += f" at {format_eps(self.eps, norm)}" if self.eps else ""
        claim = f"{self.figure} must be at least {100 * self.at_least:g}"
        return claim if self.metric in OF_ALL_CORRUPTIONS else f"{claim} {where}"


def read_gate(given: object, norm: str) -> Gate:
    """From a dict of a gate's fields, in which eps may be text such as "4/255"."""
    if isinstance(given, Mapping) and given.get("eps") is not None:
        given = {**given, "eps": parse_eps(given["eps"], norm)}
    return check_value(given, Gate, "evaluate: a gate")


class Verdict(Struct):
    gate: Gate
    title: str
    passed: bool
    value: float | None  # the lowest among the gate's rows
    row: str | None  # where that is
    reasons: list[str]  # why it failed
