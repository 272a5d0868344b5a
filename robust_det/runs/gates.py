"""Gates, which are the minimum figures that a run must reach, and the verdicts on them."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct, field

from robust_det.core.options import NonNegative, Positive, check_value
from robust_det.core.shapes import SHAPE_NAMES, IouType
from robust_det.core.specs import parse_eps, public_spec

GateMetric = Literal[
    "AP",
    "AP50",
    "AP75",
    "VOC07_AP50",
    "recall",
    "precision",
    "mPC",
    "rPC",
    "mask_AP",
    "mask_AP50",
    "mask_AP75",
    "keypoint_AP",
    "keypoint_AP50",
    "keypoint_AP75",
]
Grade = Literal["robust", "limited", "faulty"]
OF_ALL_CORRUPTIONS = ("mPC", "rPC")


class Gate(Struct, frozen=True, forbid_unknown_fields=True):
    """The minimum for one figure, as a fraction.

    Args:
        metric: recall and precision are at the run's threshold.
        at_least: a fraction.
        under: "clean", "attacks", "corruptions", or the name of one. By default, every row.
        eps: only the attacks at this budget.
        class_name: only this class. It is written `class`.
    """

    metric: GateMetric
    at_least: NonNegative
    under: str | None = None
    eps: Positive | None = None
    class_name: str | None = field(default=None, name="class")

    def __post_init__(self) -> None:
        if self.at_least > 1:
            fix = f"for {self.at_least:g} {self.metric} pass {self.at_least / 100:g}"
            raise ValueError(f"the gate is a fraction here; {fix}")
        if self.metric in OF_ALL_CORRUPTIONS and (self.under or self.eps):
            raise ValueError(f"{self.metric} covers all corruptions; drop `under` and `eps`")
        if self.metric.endswith(("AP50", "AP75")) and self.class_name:
            raise ValueError(f"a class has no {self.metric}; use AP, recall or precision")

    @property
    def iou_type(self) -> IouType:
        named = (kind for kind, name in SHAPE_NAMES.items() if self.metric.startswith(name))
        return next(named, "bbox")

    @property
    def figure(self) -> str:
        return f"{self.metric} of {self.class_name}" if self.class_name else self.metric


def read_gate(given: object, norm: str) -> Gate:
    """Build a gate from a dict of its fields, in which eps may be text such as "4/255"."""
    if isinstance(given, Mapping) and given.get("eps") is not None:
        given = {**given, "eps": parse_eps(given["eps"], norm)}
    if isinstance(given, Mapping) and isinstance(given.get("under"), str):
        given = {**given, "under": public_spec(given["under"])}  # as the rows' specs are
    return check_value(given, Gate, "a gate")


class Verdict(Struct):
    gate: Gate
    title: str
    passed: bool
    value: float | None  # the lowest among the gate's rows
    row: str | None  # the row with that value
    reasons: list[str]  # why it failed
    within_interval: bool = False  # other images of the same kind could give the other verdict
    grade: Grade | None = None  # of the figures that it judged; None if no attack is among them
    limits: list[str] = []  # why that grade is only "limited"
