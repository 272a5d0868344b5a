"""Pictures of one image: its detections, an attack on it, and the gradient. Also saves it as a PNG."""

import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from numpy.typing import ArrayLike
from PIL import Image
from scipy.ndimage import gaussian_filter

from robust_det.core.files import replacing
from robust_det.core.instances import CONFIDENT, Instances, reach, to_numpy
from robust_det.core.messages import counted
from robust_det.core.specs import LEVELS
from robust_det.data.images import read_pixels, rgb_pixels
from robust_det.metrics.outcomes import Baseline
from robust_det.report.plots.canvas import Canvas
from robust_det.report.plots.change import magnified_change
from robust_det.report.plots.marks import (
    Names,
    Room,
    add_legend,
    change_marks,
    detection_marks,
    draw,
)

Picture = ArrayLike | Image.Image | str | os.PathLike[str]
Boxes = Mapping[str, ArrayLike] | Instances | Sequence[Mapping[str, ArrayLike] | Instances]
_OFF_GRID = 0.01  # of a level; float32 is far more exact
_SMALL = Room(boxes=15, labels=10, font_size=8)
_LARGE = Room(boxes=100, labels=40, font_size=10)
_WIDTH = 7.5  # inches, of a picture that stands alone


def save_image(image: Picture, path: str | os.PathLike[str]) -> Path:
    """Write an attacked image as a PNG, on which `predict` gives the same detections.

    It warns where the pixels lie between 8-bit levels, as those of ART's own attacks may.

    Args:
        image: (3, H, W) or (H, W, 3), from 0 to 1 or to 255; or one image from `generate`.
        path: ends in .png.

    Examples:
        >>> save_image(APGD(detector, eps="8/255").generate("cat.jpg"), "attacked.png")
    """
    path = Path(path).expanduser()
    if path.suffix.lower() != ".png":
        raise ValueError(f"only a PNG keeps every pixel; end {path.name} in .png")
    levels = unit_pixels(image) * LEVELS
    if not (levels.min() > -0.5 and levels.max() < LEVELS + 0.5):
        raise ValueError("the pixels must run from 0 to 1, or from 0 to 255; undo any normalising")
    rounded = np.rint(levels)
    if np.abs(levels - rounded).max() > _OFF_GRID:
        message = "these pixels lie between 8-bit levels and were rounded; score the saved file"
        warnings.warn(message, stacklevel=2)
    with replacing(path) as scratch:
        Image.fromarray(rounded.astype(np.uint8)).save(scratch, "PNG")
    return path


def unit_pixels(image: Picture) -> np.ndarray:
    """Return an image as (H, W, 3) floats, with 1 for white."""
    array = channels_last(image)
    is_in_levels = array.dtype == np.uint8 or array.max() > 2
    return array.astype(np.float32) / (LEVELS if is_in_levels else 1)


def channels_last(image: Picture) -> np.ndarray:
    if isinstance(image, list | tuple) and len(image) == 1:
        return channels_last(image[0])
    if isinstance(image, Image.Image):
        return rgb_pixels(image, upright=True)
    if isinstance(image, str | os.PathLike):
        return read_pixels(Path(image).expanduser())
    array = to_numpy(image)
    array = array[0] if array.ndim == 4 and len(array) == 1 else array
    if array.ndim != 3 or 3 not in (array.shape[0], array.shape[2]):
        raise ValueError(f"expected one image as (3, H, W) or (H, W, 3), not {array.shape}")
    return array if array.shape[2] == 3 else array.transpose(1, 2, 0)


def read_boxes(given: Boxes) -> Instances[np.ndarray]:
    """Read one image's target or detections, given alone or as a list of one."""
    if isinstance(given, Instances):
        return given.numpy()
    if isinstance(given, Mapping):
        return Instances.from_dict(given, with_shapes="scores" in given)
    if len(given) != 1:
        raise ValueError(
            f"these are the boxes of {counted(len(given), 'images')}; pick one, as [0]"
        )
    return read_boxes(given[0])


def plot_detections(
    image: Picture, prediction: Boxes, *, classes: Names = None, threshold: float = CONFIDENT
) -> Canvas:
    """Plot an image with its detections.

    Args:
        image: a path, a PIL image, or an array as (3, H, W) or (H, W, 3).
        prediction: the detections that `predict` returned for it.
        classes: the name of each label.
        threshold: the score from which a detection is drawn.

    Examples:
        >>> plot_detections("cat.jpg", detector.predict("cat.jpg"), classes=detector.classes)
    """
    shown = _confident(prediction, threshold)
    count = counted(len(shown), "detections") if len(shown) else "No detections"
    figure, panel = _alone(unit_pixels(image), f"{count} with a score of {threshold:g} or more")
    draw(figure, {panel: detection_marks(shown, classes)}, _LARGE)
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
    """Plot the clean image, the attacked one and the magnified change.

    The legend counts the boxes of the attacked image. A false positive that the clean image has
    too is marked as such in both, and is not counted as fabricated.

    Args:
        clean, attacked: each a path, a PIL image, or an array as (3, H, W) or (H, W, 3).
        before, after: the detections that `predict` returned for them.
        truth: the image's ground truth. By default, the detections before stand in for it.
        only_found: count only the objects that were found before, as the report's tables do.
        labels: the labels that the data has; a detection of another is not counted as fabricated.
        classes: the name of each label.
        threshold: the score from which a detection counts.
        vertical: one panel above the other, for a narrow screen.

    Examples:
        >>> before, after = detector.predict([x[0], attacked[0]])
        >>> plot_attack(x[0], attacked[0], before, after).savefig("attack.png")
    """
    clean = unit_pixels(clean)
    attacked = unit_pixels(attacked)
    was = _confident(before, threshold)
    now = _confident(after, threshold)
    objects = was if truth is None else read_boxes(truth)
    baseline = Baseline.of(was, objects)
    clean_marks = change_marks(baseline, was, objects, labels, classes)
    if not only_found:
        baseline = baseline.with_every_object(objects)
    marks = change_marks(baseline, now, objects, labels, classes)

    aspect = _aspect(clean)
    width, height = (4.2, 12.6 * aspect + 1.4) if vertical else (11, 3.6 * aspect + 0.75)
    figure = Canvas(width, height, photo=True)
    panels = figure.subplots(3, 1) if vertical else figure.subplots(1, 3)
    _show(panels[0], clean, "Clean")
    _show(panels[1], attacked, "Attacked")
    _show(panels[2], *magnified_change(clean, attacked))
    add_legend(figure, marks, columns=2 if vertical else 5, also=clean_marks)
    draw(figure, {panels[0]: clean_marks, panels[1]: marks}, _SMALL)
    return figure


def plot_gradient(image: Picture, gradient: ArrayLike) -> Figure:
    """Plot an image beside a heat map of how much each pixel moves the objective.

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


def plot_outcomes(
    image: Picture,
    before: Baseline,
    after: Boxes,
    truth: Instances[np.ndarray],
    labels: Collection[int] | None,
    classes: Names,
    threshold: float,
) -> Canvas:
    """Draw one of `plot_attack`'s first two panels, large."""
    now = _confident(after, threshold)
    marks = change_marks(before, now, truth, labels, classes)
    title = f"{counted(len(now), 'detections')} with a score of {threshold:g} or more"
    figure, panel = _alone(unit_pixels(image), title)
    add_legend(figure, marks, columns=3)
    draw(figure, {panel: marks}, _LARGE)
    return figure


def plot_change(clean: Picture, attacked: Picture) -> Canvas:
    """Draw `plot_attack`'s last panel, large."""
    return _alone(*magnified_change(unit_pixels(clean), unit_pixels(attacked)))[0]


def plot_heat(image: Picture, heat: np.ndarray | None, title: str) -> Canvas:
    """Draw an (H, W) array as `plot_gradient`'s heat map, large."""
    figure, panel = _alone(_grey(unit_pixels(image)), title)
    if heat is not None:
        below = panel.inset_axes((0.2, -0.06, 0.6, 0.03))
        figure.colorbar(_overlay(panel, heat), below, orientation="horizontal")
    return figure


def _confident(prediction: Boxes, threshold: float) -> Instances[np.ndarray]:
    detections = read_boxes(prediction)
    if detections.scores is None:
        raise ValueError("these boxes have no scores; give the detections that predict returned")
    count = reach(detections.scores, threshold).sum()
    return detections[np.argsort(-detections.scores)[:count]]


def _aspect(pixels: np.ndarray) -> float:
    return float(np.clip(pixels.shape[0] / pixels.shape[1], 0.3, 1.3))


def _alone(pixels: np.ndarray, title: str) -> tuple[Canvas, Axes]:
    figure = Canvas(_WIDTH, _WIDTH * _aspect(pixels) + 1.1, photo=True)
    panel = figure.subplots()
    panel.set_anchor("N")
    _show(panel, pixels, title)
    return figure, panel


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
