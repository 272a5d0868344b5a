"""One image: its detections, an attack on it, and the gradient behind that."""

from collections.abc import Collection

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from numpy.typing import ArrayLike
from scipy.ndimage import gaussian_filter

from robust_det.core.instances import CONFIDENT, Instances
from robust_det.core.specs import LEVELS, counted
from robust_det.report.canvas import Canvas
from robust_det.report.images import Boxes, Picture, channels_last, read_boxes, unit_pixels
from robust_det.report.marks import Names, Room, add_legend, detection_marks, draw, fate_marks

_SMALL, _LARGE = Room(15, 10, 8), Room(100, 40, 10)
_WIDTH = 7.5  # inches, of a picture that stands alone


def plot_detections(
    image: Picture, prediction: Boxes, *, classes: Names = None, threshold: float = CONFIDENT
) -> Canvas:
    """The image with its detections.

    Args:
        image: a path, a PIL image, or an array as (3, H, W) or (H, W, 3).
        prediction: `predict`'s answer on it.
        classes: the name of each label.
        threshold: the score from which a detection is drawn.

    Examples:
        >>> plot_detections("cat.jpg", detector.predict("cat.jpg"), classes=detector.classes)
    """
    found = _confident(prediction, threshold)
    count = counted(len(found), "detection") if len(found) else "No detections"
    figure, panel = _alone(unit_pixels(image), f"{count} with a score of {threshold:g} or more")
    draw(figure, {panel: detection_marks(found, classes)}, _LARGE)
    return figure


def plot_attack(
    clean: Picture,
    attacked: Picture,
    before: Boxes,
    after: Boxes,
    *,
    truth: Boxes | None = None,
    only_found: bool = False,
    labels: Collection[int] | None = None,
    classes: Names = None,
    threshold: float = CONFIDENT,
    vertical: bool = False,
) -> Figure:
    """The clean image, the attacked one and the magnified change.

    The legend counts what became of the objects, each once.

    Args:
        clean, attacked: each a path, a PIL image, or an array as (3, H, W) or (H, W, 3).
        before, after: `predict`'s answers on them.
        truth: the image's target. By default, the detections before stand in for it.
        only_found: count only the objects that were found before, as the report's tables do.
        labels: those that the data has; a detection of another is not counted as fabricated.
        classes: the name of each label.
        threshold: the score from which a detection counts.
        vertical: one panel above the other, for a narrow screen.

    Examples:
        >>> before, after = detector.predict([x[0], attacked[0]])
        >>> plot_attack(x[0], attacked[0], before, after).savefig("attack.png")
    """
    clean, attacked = unit_pixels(clean), unit_pixels(attacked)
    was, now = _confident(before, threshold), _confident(after, threshold)
    objects = was if truth is None else read_boxes(truth)
    marks, counts = fate_marks(was if only_found else None, now, objects, labels, classes)

    aspect = _aspect(clean)
    width, height = (4.2, 12.6 * aspect + 1.4) if vertical else (11, 3.6 * aspect + 0.75)
    figure = Canvas(width, height, photo=True)
    panels = figure.subplots(3, 1) if vertical else figure.subplots(1, 3)
    _show(panels[0], clean, "Clean")
    _show(panels[1], attacked, "Attacked")
    _show(panels[2], *_magnified(clean, attacked))
    add_legend(figure, counts, columns=2 if vertical else 5)
    draw(figure, {panels[0]: detection_marks(was, classes), panels[1]: marks}, _SMALL)
    return figure


def plot_gradient(image: Picture, gradient: ArrayLike) -> Figure:
    """The image beside a heat map of how much each pixel moves the objective.

    Args:
        image: a path, a PIL image, or an array as (3, H, W) or (H, W, 3).
        gradient: an array in one of those shapes.

    Examples:
        >>> plot_gradient(x[0], detector.loss_gradient(x, y)[0]).savefig("gradient.png")
    """
    pixels = unit_pixels(image)
    figure = Canvas(8.4, 3.7 * _aspect(pixels) + 0.4, photo=True)
    left, right = figure.subplots(1, 2)
    _show(left, pixels, "Image")
    _show(right, _grey(pixels), "Size of the gradient")
    heat = _overlay(right, np.abs(channels_last(gradient)).sum(2))
    figure.colorbar(heat, ax=right, shrink=0.8)
    return figure


def plot_fates(
    attacked: Picture,
    before: Boxes | None,
    after: Boxes,
    truth: Boxes,
    labels: Collection[int] | None,
    classes: Names,
    threshold: float,
) -> Canvas:
    """`plot_attack`'s middle panel, large. With `before`, only the objects found then count."""
    was = None if before is None else _confident(before, threshold)
    now = _confident(after, threshold)
    marks, counts = fate_marks(was, now, read_boxes(truth), labels, classes)
    title = f"{counted(len(now), 'detection')} with a score of {threshold:g} or more"
    figure, panel = _alone(unit_pixels(attacked), title)
    add_legend(figure, counts, columns=3)
    draw(figure, {panel: marks}, _LARGE)
    return figure


def plot_change(clean: Picture, attacked: Picture) -> Canvas:
    """`plot_attack`'s last panel, large."""
    return _alone(*_magnified(unit_pixels(clean), unit_pixels(attacked)))[0]


def plot_heat(image: Picture, heat: np.ndarray | None, title: str) -> Canvas:
    """`plot_gradient`'s heat map, large, of an (H, W) array."""
    figure, panel = _alone(_grey(unit_pixels(image)), title)
    if heat is not None:
        below = panel.inset_axes((0.2, -0.06, 0.6, 0.03))
        figure.colorbar(_overlay(panel, heat), below, orientation="horizontal")
    return figure


def _confident(prediction: Boxes, threshold: float) -> Instances[np.ndarray]:
    found = read_boxes(prediction)
    if found.scores is None:
        raise ValueError("these boxes have no scores; give predict's answer")
    return found[np.argsort(-found.scores)[: (found.scores >= threshold).sum()]]


def _aspect(pixels: np.ndarray) -> float:
    return float(np.clip(pixels.shape[0] / pixels.shape[1], 0.3, 1.3))


def _alone(pixels: np.ndarray, title: str) -> tuple[Canvas, Axes]:
    figure = Canvas(_WIDTH, _WIDTH * _aspect(pixels) + 1.1, photo=True)
    panel = figure.subplots()
    panel.set_anchor("N")
    _show(panel, pixels, title)
    return figure, panel


def _magnified(clean: np.ndarray, attacked: np.ndarray) -> tuple[np.ndarray, str]:
    if clean.shape != attacked.shape:
        raise ValueError(f"the clean image is {clean.shape}, but the attacked one {attacked.shape}")
    change = attacked.clip(0, 1) - clean.clip(0, 1)
    peak = float(np.abs(change).max())
    title = f"Change{', magnified' * (0 < peak < 0.2)} (at most {peak * LEVELS:.3g}/255)"
    return 0.5 + change / (5 * peak or 1), title


def _grey(pixels: np.ndarray) -> np.ndarray:
    return pixels.mean(2, keepdims=True).repeat(3, 2)


def _overlay(panel: Axes, heat: np.ndarray) -> AxesImage:
    height, width = heat.shape
    heat = gaussian_filter(heat.astype(np.float32), max(height, width) / 300)
    peak = float(np.percentile(heat, 99.5)) or 1
    shown = panel.imshow(heat, cmap="inferno", alpha=0.8, vmin=0, vmax=peak)
    shown.set_extent((0, width, height, 0))
    return shown


def _show(panel: Axes, pixels: np.ndarray, title: str) -> None:
    panel.imshow(pixels.clip(0, 1), extent=(0, pixels.shape[1], pixels.shape[0], 0))
    panel.set_title(title, fontsize=11)
    panel.set(xticks=[], yticks=[], frame_on=False)
    panel.autoscale(False)
