"""Boxes on a picture: which are drawn, in what style, and where their labels fit."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.transforms import Bbox

from robust_det.core.instances import Instances, to_xywh
from robust_det.data.text import counted
from robust_det.metrics.matching import count_fates, fates
from robust_det.report.canvas import GREY, ORANGE, PINK, SKY, VERMILLION, YELLOW, literal

Names = Sequence[str | None] | None
# Each fate has its own line too, so that colour is never the only sign.
_FATES: dict[str, tuple[str, Literal["-"] | tuple[int, tuple[int, ...]]]] = {
    "kept": (SKY, "-"),
    "vanished": (YELLOW, (0, (4, 2))),
    "mislabelled": (PINK, (0, (5, 1, 1, 1))),
    "mislocalised": (ORANGE, (0, (1, 1))),
    "fabricated": (VERMILLION, "-"),
}
_STYLES = {**_FATES, "ignored": ("#cccccc", "-")}
_OF_NO_OBJECT = ("fabricated", "ignored")


class Mark(NamedTuple):
    box: np.ndarray
    fate: str
    label: str


class Room(NamedTuple):
    """What fits in a panel."""

    boxes: int  # of one fate
    labels: int
    font_size: int


def detection_marks(
    found: Instances[np.ndarray], classes: Names, kinds: Iterable[str] | None = None
) -> list[Mark]:
    kinds = ["kept"] * len(found) if kinds is None else kinds
    rows = zip(found.boxes, kinds, found.labels, found.scores, strict=True)
    return [
        Mark(box, kind, f"{_name(label, classes)} {score:.2f}") for box, kind, label, score in rows
    ]


def fate_marks(
    before: Instances[np.ndarray] | None,
    after: Instances[np.ndarray],
    objects: Instances[np.ndarray],
    labels: Collection[int] | None,
    classes: Names,
) -> tuple[list[Mark], Counter[str]]:
    """Marks for the detections `after`, and the count of each fate.

    Only the objects that were found `before` count, or without that all.
    """
    if before is None:
        before = replace(objects, scores=np.ones(len(objects)))
    outcomes, kinds = fates(after, objects)
    if labels is not None:
        kinds[(kinds == "fabricated") & ~np.isin(after.labels, list(labels))] = "ignored"
    gone = objects[(outcomes == "vanished") & (fates(before, objects)[0] == "kept")]
    marks = detection_marks(after, classes, kinds)
    for box, label in zip(gone.boxes, gone.labels, strict=True):
        marks.append(Mark(box, "vanished", _name(label, classes)))
    return marks, count_fates(before, after, objects, -np.inf, labels)


def add_legend(figure: Figure, counts: Counter[str], columns: int) -> None:
    outline = [patheffects.withStroke(linewidth=3.5, foreground="#333333")]
    handles = [
        Line2D(
            [],
            [],
            color=color,
            linestyle=line,
            linewidth=2,
            path_effects=outline,
            label=f"{fate} ({counts[fate]})",
        )
        for fate, (color, line) in _FATES.items()
    ]
    figure.legend(
        handles=handles, loc="outside lower center", ncols=columns, frameon=False, handlelength=2.6
    )


def draw(figure: Figure, panels: dict[Axes, list[Mark]], room: Room) -> None:
    """Call it last: it fixes the layout, so that labels can be measured."""
    for panel, marks in panels.items():
        panel.set_xlabel(_remarks(marks, room), fontsize=room.font_size + 1, color=GREY)
    figure.draw_without_rendering()
    for panel, marks in panels.items():
        _draw_in(panel, marks, room)


def _name(label: int, classes: Names) -> str:
    return literal(classes[label] or label if classes and label < len(classes) else label, 18)


def _remarks(marks: list[Mark], room: Room) -> str:
    counts, remarks = Counter(mark.fate for mark in marks), []
    if left_out := sum(max(count - room.boxes, 0) for count in counts.values()):
        remarks.append(f"{counted(left_out, 'boxes')} of {len(marks)} not drawn")
    if counts["ignored"]:
        remarks.append("grey: in a crowd, or a class that the data lacks")
    return "\n".join(remarks)


def _draw_in(panel: Axes, marks: list[Mark], room: Room) -> None:
    """Real objects are labelled first, and a label that would cover another is moved or left out."""
    drawn, taken = Counter[str](), list[Bbox]()
    outline = [patheffects.withStroke(linewidth=2.6, foreground="black", alpha=0.6)]
    for mark in sorted(marks, key=lambda mark: mark.fate in _OF_NO_OBJECT):
        drawn[mark.fate] += 1
        if drawn[mark.fate] > room.boxes:
            continue
        color, line = _STYLES[mark.fate]
        x, y, width, height = to_xywh(mark.box)[0]
        frame = Rectangle((x, y), width, height, fill=False, ec=color, ls=line)
        is_real = mark.fate not in _OF_NO_OBJECT
        frame.set(path_effects=outline, linewidth=1.8 if is_real else 1.0, zorder=1 + is_real)
        panel.add_patch(frame)
        if len(taken) < room.labels:
            taken += _label(panel, mark, room.font_size, taken)


def _label(panel: Axes, mark: Mark, size: int, taken: list[Bbox]) -> list[Bbox]:
    """Writes it at the first free spot, if there is one, and returns the room that it takes."""
    left, top, right, bottom = mark.box
    spots = (
        (left, top, "left", "bottom"),
        (left, top, "left", "top"),
        (right, bottom, "right", "bottom"),
    )
    backing = {"facecolor": _STYLES[mark.fate][0], "pad": 1, "linewidth": 0}
    frame = panel.get_window_extent().padded(3)
    for x, y, side, edge in spots:
        text = panel.text(x, y, mark.label, size=size, ha=side, va=edge, bbox=backing)
        text.set_in_layout(False)
        extent = text.get_window_extent().padded(2)
        is_inside = frame.contains(*extent.p0) and frame.contains(*extent.p1)
        if is_inside and not extent.count_overlaps(taken):
            return [extent]
        text.remove()
    return []
