"""What `robust-det compare --json` prints. Figures are fractions, and differences are B less A."""

from typing import Literal

from msgspec import Struct

Finding = Literal["higher", "lower", "within noise", "identical", "too few images", "faulty"]
""""higher" and "lower" are of B, by more than noise: the paired 95% interval leaves out 0."""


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
    """Each pair is of A and of B."""

    name: str
    objects: int
    found: tuple[int, int]
    false_alarms: tuple[int, int]
    score: tuple[float, float]


class Change(Delta, kw_only=True):
    """Of AP in one row."""

    row: str
    eps: float | None = None
    attacks: tuple[str, str] | None = None  # where each side has its own
    recall: Delta | None = None
    classes: list[ClassChange] = []  # those that moved most
    images: list[ImageChange] = []


class Changes(Struct, kw_only=True):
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
