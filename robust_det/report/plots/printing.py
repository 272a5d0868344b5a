"""Writes a patch as a PDF at its true size, on as many sheets as it needs."""

import math
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from PIL import Image

from robust_det.core.files import replacing
from robust_det.data.images import read_opacity, read_pixels

# Every length is in centimetres.
PAPERS = {"a4": (21.0, 29.7), "letter": (21.59, 27.94)}
_INCH = 2.54
_MARGIN = 1.8  # holds the cut marks and the caption, beyond the edge that printers leave blank
_MARK_GAP = 0.15
_MARK_END = 0.6
_RULER = 5.0
_PIXELS_PER_CM = (40, 120)  # the least and the most, about 100 and 300 dpi
_MOST_SHEETS = 100


class Layout(NamedTuple):
    """How a patch is divided among sheets."""

    width: float
    height: float
    paper: tuple[float, float]
    columns: int
    rows: int

    @classmethod
    def of(cls, width: float, height: float, paper: tuple[float, float]) -> "Layout":
        across, down = (side - 2 * _MARGIN for side in paper)
        counts = (math.ceil(share - 1e-9) for share in (width / across, height / down))
        return cls(width, height, paper, *counts)

    @property
    def sheets(self) -> int:
        return self.columns * self.rows


def write_pdf(patch: Path, width: float, paper: str, out: Path) -> Layout:
    """Write the patch at this width, in the orientation of the paper that needs the fewest sheets."""
    colours = Image.fromarray(read_pixels(patch))
    opacity = Image.fromarray(read_opacity(patch))
    picture = Image.composite(colours, Image.new("RGB", colours.size, "white"), opacity)
    height = width * picture.height / picture.width
    orientations = PAPERS[paper], PAPERS[paper][::-1]
    layouts = (Layout.of(width, height, orientation) for orientation in orientations)
    layout = min(layouts, key=lambda orientation: orientation.sheets)
    if layout.sheets > _MOST_SHEETS:
        raise ValueError(
            f"{width:g} x {height:.1f} cm needs {layout.sheets} sheets, and the limit is "
            f"{_MOST_SHEETS}; give a smaller --width"
        )
    with replacing(out) as scratch, PdfPages(scratch) as pdf:
        for row, column in product(range(layout.rows), range(layout.columns)):
            pdf.savefig(_sheet(picture, layout, row, column))
    return layout


def _sheet(picture: Image.Image, layout: Layout, row: int, column: int) -> Figure:
    figure = Figure(figsize=(layout.paper[0] / _INCH, layout.paper[1] / _INCH))
    axes = figure.add_axes((0, 0, 1, 1))
    width = layout.width / layout.columns
    height = layout.height / layout.rows
    source_density = picture.width / layout.width
    box = np.array([column * width, row * height, (column + 1) * width, (row + 1) * height])
    box = np.minimum(box * source_density, picture.size * 2)
    # Enlarged bilinearly, as it was in training. A printer would show the pixels as squares.
    density = np.clip(source_density, *_PIXELS_PER_CM)
    size = math.ceil(width * density), math.ceil(height * density)
    piece = picture.resize(size, Image.Resampling.BILINEAR, tuple(box.tolist()))
    left = _MARGIN
    top = _MARGIN
    right = _MARGIN + width
    bottom = _MARGIN + height
    axes.imshow(piece, interpolation="none", extent=(left, right, bottom, top), aspect="auto")
    corners = product([(left, -1), (right, 1)], [(top, -1), (bottom, 1)])
    for (x, outward_x), (y, outward_y) in corners:
        reach = np.array([_MARK_GAP, _MARK_END])
        _line(axes, x + outward_x * reach, [y, y])
        _line(axes, [x, x], y + outward_y * reach)
    caption = (
        f"Row {row + 1} of {layout.rows}, column {column + 1} of {layout.columns} of a patch of "
        f"{layout.width:g} x {layout.height:.1f} cm. Print at 100%; this line is then {_RULER:g} cm:"
    )
    baseline = bottom + _MARK_END + 0.4
    axes.text(left, baseline, caption, fontsize=7)
    ruler_end = layout.paper[0] - _MARGIN
    _line(axes, [ruler_end - _RULER, ruler_end], [baseline, baseline])
    axes.set(xlim=(0, layout.paper[0]), ylim=(layout.paper[1], 0))
    axes.axis("off")
    return figure


def _line(axes: Axes, x: object, y: object) -> None:
    axes.plot(np.asarray(x), np.asarray(y), color="black", linewidth=0.5, solid_capstyle="butt")
