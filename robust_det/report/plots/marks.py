"""Boxes on a picture: which are drawn, in what style, and where their labels fit."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.transforms import Bbox

from robust_det.core.instances import Instances, to_xywh
from robust_det.core.messages import counted
from robust_det.core.shapes import Shape
from robust_det.metrics.outcomes import Baseline, find_changes
from robust_det.report.plots.canvas import Canvas, line_style, literal
from robust_det.report.plots.outlines import outlines
from robust_det.report.plots.styles import BOX_STYLES, GREY, shortened

Names = Sequence[str | None] | None
_ALWAYS_LISTED = 5  # the first kinds are in every legend; the others only if they occur
_ON_AN_OBJECT = ("kept", "vanished", "mislabelled", "mislocalised", "newly found")


class Mark(NamedTuple):
    box: np.ndarray
    kind: str
    label: str
    shape: Shape = Shape()


class Room(NamedTuple):
    """What fits in a panel."""

    boxes: int  # of one kind
    labels: int
    font_size: int


def detection_marks(
    detections: Instances[np.ndarray], classes: Names, kinds: Iterable[str] | None = None
) -> list[Mark]:
    kinds = ["kept"] * len(detections) if kinds is None else kinds
    shapes = detections.compact().every_shape() or [Shape()] * len(detections)
    rows = zip(detections.boxes, kinds, detections.labels, detections.scores, shapes, strict=True)
    return [
        Mark(box, kind, f"{_name(label, classes)} {score:.2f}", shape)
        for box, kind, label, score, shape in rows
    ]


def change_marks(
    before: Baseline,
    detections: Instances[np.ndarray],
    objects: Instances[np.ndarray],
    labels: Collection[int] | None,
    classes: Names,
) -> list[Mark]:
    """Mark each detection by what it is, and each object that has vanished."""
    changes = find_changes(before, detections, objects, labels)
    gone = objects[changes.objects == "vanished"]
    vanished = (
        Mark(box, "vanished", _name(label, classes))
        for box, label in zip(gone.boxes, gone.labels, strict=True)
    )
    return [*detection_marks(detections, classes, changes.detections), *vanished]


def add_legend(figure: Canvas, marks: list[Mark], columns: int, also: Iterable[Mark] = ()) -> None:
    """Count `marks` by their kind. The kinds of the marks in `also` are listed too."""
    counts = Counter(mark.kind for mark in marks)
    others = {mark.kind for mark in also}
    outline = [patheffects.withStroke(linewidth=3.5, foreground="#333333")]
    handles = [
        Line2D([], [], **_line(kind), lw=2, path_effects=outline, label=f"{kind} ({counts[kind]})")
        for number, kind in enumerate(BOX_STYLES)
        if number < _ALWAYS_LISTED or counts[kind] or kind in others
    ]
    figure.legend(
        handles=handles, loc="outside lower center", ncols=columns, frameon=False, handlelength=2.6
    )


def draw(figure: Canvas, panels: dict[Axes, list[Mark]], room: Room) -> None:
    """Draw the marks. Call this last: it freezes the layout, so that labels can be measured."""
    for panel, marks in panels.items():
        panel.set_xlabel(_remarks(marks, room), fontsize=room.font_size + 1, color=GREY)
    figure.freeze_layout()
    for panel, marks in panels.items():
        _draw_in(panel, marks, room)


def _line(kind: str) -> dict:
    color, dashes = BOX_STYLES[kind]
    return {"color": color, "linestyle": line_style(dashes)}


def class_name(label: int, classes: Names) -> str:
    """Return a label's name, or its number if it has none."""
    name = classes[label] if classes and label < len(classes) else None
    return name or str(label)


def _name(label: int, classes: Names) -> str:
    return literal(shortened(class_name(label, classes), 18))


def _remarks(marks: list[Mark], room: Room) -> str:
    counts = Counter(mark.kind for mark in marks)
    remarks = []
    if left_out := sum(max(count - room.boxes, 0) for count in counts.values()):
        remarks.append(f"{counted(left_out, 'boxes')} of {len(marks)} not drawn")
    if counts["ignored"]:
        remarks.append("ignored: in a crowd, or of a class that the data does not label")
    return "\n".join(remarks)


def _draw_in(panel: Axes, marks: list[Mark], room: Room) -> None:
    """Draw one panel's marks, real objects first. A label that would overlap is moved or left out."""
    panel.apply_aspect()
    drawn = Counter[str]()
    taken: list[Bbox] = []
    outline = [patheffects.withStroke(linewidth=2.6, foreground="black", alpha=0.6)]
    for mark in sorted(marks, key=lambda mark: mark.kind not in _ON_AN_OBJECT):
        drawn[mark.kind] += 1
        if drawn[mark.kind] > room.boxes:
            continue
        x, y, width, height = to_xywh(mark.box)[0]
        frame = Rectangle((x, y), width, height, fill=False, **_line(mark.kind))
        is_real = mark.kind in _ON_AN_OBJECT
        frame.set(path_effects=outline, linewidth=1.8 if is_real else 1.0, zorder=1 + is_real)
        panel.add_patch(frame)
        if lines := outlines(mark.shape):
            panel.add_collection(
                LineCollection(lines, colors=BOX_STYLES[mark.kind][0], linewidths=1)
            )
        if len(taken) < room.labels:
            taken += _label(panel, mark, room.font_size, taken)


def _label(panel: Axes, mark: Mark, size: int, taken: list[Bbox]) -> list[Bbox]:
    """Write a mark's label at the first free spot, if any, and return the area that it takes."""
    left, top, right, bottom = mark.box
    spots = (
        (left, top, "left", "bottom"),
        (left, top, "left", "top"),
        (right, bottom, "right", "bottom"),
    )
    backing = {"facecolor": BOX_STYLES[mark.kind][0], "pad": 1, "linewidth": 0}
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
