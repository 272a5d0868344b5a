"""An attack on one image, and the gradient behind it."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.transforms import Bbox
from numpy.typing import ArrayLike
from scipy.ndimage import gaussian_filter

from robust_det.core.instances import CONFIDENT, Instances, to_numpy, to_xywh
from robust_det.metrics.matching import count_fates, fates
from robust_det.report.canvas import ORANGE, PINK, SKY, VERMILLION, YELLOW, Canvas, literal

# Each fate has its own line too, so that colour is never the only sign.
_STYLES: dict[str, tuple[str, Any]] = {
    "kept": (SKY, "-"),
    "vanished": (YELLOW, (0, (4, 2))),
    "mislabelled": (PINK, (0, (5, 1, 1, 1))),
    "mislocalised": (ORANGE, (0, (1, 1))),
    "fabricated": (VERMILLION, "-"),
}
_MOST_BOXES, _MOST_LABELS = 15, 10  # of one fate; in one panel
_Mark = tuple[np.ndarray, str, str]  # box, fate, label


def plot_attack(
    clean: ArrayLike,
    attacked: ArrayLike,
    before: Mapping[str, ArrayLike],
    after: Mapping[str, ArrayLike],
    *,
    truth: Mapping[str, ArrayLike] | None = None,
    only_found: bool = False,
    labels: Collection[int] | None = None,
    classes: Sequence[str | None] | None = None,
    threshold: float = CONFIDENT,
    vertical: bool = False,
) -> Figure:
    """The clean image, the attacked one and the magnified change.

    The legend counts what became of the objects, each once.

    Args:
        clean, attacked: one image each, as (3, H, W) or (H, W, 3).
        before, after: `predict`'s answers on them.
        truth: the image's target. By default, the detections before stand in for it.
        only_found: count only the objects that were found before, as the report's tables do.
        labels: those that the data has; a detection of another is not counted as fabricated.
        classes: the name of each label.
        threshold: the score from which a detection counts.
        vertical: one panel above the other, for a narrow screen.

    Example:
        >>> before, after = detector.predict([x[0], attacked[0]])
        >>> plot_attack(x[0], attacked[0], before, after).savefig("attack.png")
    """
    clean, attacked = _as_rgb(clean, clean), _as_rgb(attacked, clean)
    was, now = _confident(before, threshold), _confident(after, threshold)
    objects = was if truth is None else Instances.from_dict(truth)
    found_before = was if only_found else replace(objects, scores=np.ones(len(objects)))
    counts = count_fates(found_before, now, objects, threshold, labels)

    def name(label: int) -> str:
        return literal(classes[label] or label if classes and label < len(classes) else label, 18)

    def marks(found: Instances, kinds: Iterable[str]) -> list[_Mark]:
        rows = zip(found.boxes, kinds, found.labels, found.scores, strict=True)
        return [
            (box, kind, f"{name(label)} {score:.2f}")
            for box, kind, label, score in rows
            if kind in _STYLES and (kind != "fabricated" or labels is None or label in labels)
        ]

    outcomes, kinds = fates(now, objects)
    gone = objects[(outcomes == "vanished") & (fates(found_before, objects)[0] == "kept")]
    changed = marks(now, kinds)
    changed += zip(gone.boxes, ["vanished"] * len(gone), map(name, gone.labels), strict=True)
    change = attacked - clean
    peak = max(float(np.abs(change).max()), 1e-9)

    aspect = float(np.clip(clean.shape[0] / clean.shape[1], 0.3, 1.3))
    width, height = (4.2, 12.6 * aspect + 1.4) if vertical else (11, 3.6 * aspect + 0.75)
    figure = Canvas(width, height, photo=True)
    panels = figure.subplots(3, 1) if vertical else figure.subplots(1, 3)
    title = f"Change{', magnified' * (peak < 0.2)} (at most {peak * 255:.3g}/255)"
    _show(panels[0], clean, "Clean")
    _show(panels[1], attacked, "Attacked")
    _show(panels[2], 0.5 + change / (5 * peak), title)
    _legend(figure, counts, columns=2 if vertical else 5)
    figure.draw_without_rendering()  # fixes the layout, so that labels can be measured
    _draw(panels[0], marks(was, ["kept"] * len(was.labels)))
    _draw(panels[1], changed)
    return figure


def plot_gradient(image: ArrayLike, gradient: ArrayLike) -> Figure:
    """The image beside a heat map of how much each pixel moves the objective.

    Args:
        image, gradient: one each, as (3, H, W) or (H, W, 3).

    Example:
        >>> plot_gradient(x[0], detector.loss_gradient(x, y)[0]).savefig("gradient.png")
    """
    image = _as_rgb(image, image)
    heat = gaussian_filter(np.abs(_channels_last(gradient)).sum(2), max(image.shape) / 300)
    figure = Canvas(8.4, 3.7 * min(image.shape[0] / image.shape[1], 1.3) + 0.4, photo=True)
    left, right = figure.subplots(1, 2)
    _show(left, image, "Image")
    _show(right, image.mean(2, keepdims=True).repeat(3, 2), "Size of the gradient")
    shown = right.imshow(
        heat, cmap="inferno", alpha=0.8, vmin=0, vmax=np.percentile(heat, 99.5) or 1
    )
    shown.set_extent((0, image.shape[1], image.shape[0], 0))
    figure.colorbar(shown, ax=right, shrink=0.8)
    return figure


def _channels_last(image: ArrayLike) -> np.ndarray:
    array = to_numpy(image).astype(np.float32)
    array = array[0] if array.ndim == 4 and len(array) == 1 else array
    if array.ndim != 3 or 3 not in (array.shape[0], array.shape[2]):
        raise ValueError(f"expected one image as (3, H, W) or (H, W, 3), not {array.shape}")
    return array if array.shape[2] == 3 else array.transpose(1, 2, 0)


def _as_rgb(image: ArrayLike, scale_like: ArrayLike) -> np.ndarray:
    return (_channels_last(image) / (255 if to_numpy(scale_like).max() > 2 else 1)).clip(0, 1)


def _confident(prediction: Mapping[str, ArrayLike], threshold: float) -> Instances:
    found = Instances.from_dict(prediction)
    return found[np.argsort(-found.scores)[: (found.scores >= threshold).sum()]]


def _show(panel: Axes, pixels: np.ndarray, title: str) -> None:
    panel.imshow(pixels.clip(0, 1), extent=(0, pixels.shape[1], pixels.shape[0], 0))
    panel.set_title(title, fontsize=11)
    panel.set_axis_off()
    panel.autoscale(False)


def _legend(figure: Figure, counts: Counter[str], columns: int) -> None:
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
        for fate, (color, line) in _STYLES.items()
    ]
    figure.legend(
        handles=handles, loc="outside lower center", ncols=columns, frameon=False, handlelength=2.6
    )


def _draw(panel: Axes, marks: list[_Mark]) -> None:
    """Real objects are labelled first, and a label that would cover another is moved or left out."""
    drawn, taken = Counter[str](), list[Bbox]()
    outline = [patheffects.withStroke(linewidth=2.6, foreground="black", alpha=0.6)]
    for box, fate, label in sorted(marks, key=lambda mark: mark[1] == "fabricated"):
        drawn[fate] += 1
        if drawn[fate] > _MOST_BOXES:
            continue
        color, line = _STYLES[fate]
        x, y, width, height = to_xywh(box)[0]
        frame = Rectangle((x, y), width, height, fill=False, ec=color, ls=line)
        is_real = fate != "fabricated"
        frame.set(path_effects=outline, linewidth=1.8 if is_real else 1.0, zorder=1 + is_real)
        panel.add_patch(frame)
        if len(taken) < _MOST_LABELS:
            taken += _label(panel, box, label, color, taken)


def _label(panel: Axes, box: np.ndarray, label: str, color: str, taken: list[Bbox]) -> list[Bbox]:
    """Writes it at the first free spot, if there is one, and returns the room that it takes."""
    left, top, right, bottom = box
    spots = (
        (left, top, "left", "bottom"),
        (left, top, "left", "top"),
        (right, bottom, "right", "bottom"),
    )
    backing = {"facecolor": color, "pad": 1, "linewidth": 0}
    frame = panel.get_window_extent().padded(3)
    for x, y, side, edge in spots:
        text = panel.text(x, y, label, fontsize=8, ha=side, va=edge, bbox=backing, in_layout=False)
        extent = text.get_window_extent().padded(2)
        is_inside = frame.contains(*extent.p0) and frame.contains(*extent.p1)
        if is_inside and not extent.count_overlaps(taken):
            return [extent]
        text.remove()
    return []
