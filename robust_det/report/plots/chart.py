"""What a chart shows. A page draws it as SVG, which spares every run the second that Matplotlib takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from robust_det.report.plots.styles import GREY, Dashes

_MOST_INTERVALS = 6  # between the ticks of an axis


class Series(NamedTuple):
    """A line through points, with a marker on each."""

    label: str  # without one, it is not in the legend
    x: Sequence[float]
    y: Sequence[float]
    colour: str = GREY
    marker: str = "o"  # by Matplotlib's code; "" for none
    dashes: Dashes = ()
    is_joined: bool = True
    is_stepped: bool = False  # each value holds until the next
    band: Sequence[Sequence[float]] = ()  # an interval around each y

    @property
    def points(self) -> list[tuple[float, float]]:
        return [(x, y) for x, y in zip(self.x, self.y, strict=True) if math.isfinite(y)]


class Axis(NamedTuple):
    label: str
    start: float
    end: float
    ticks: dict[float, str]

    @classmethod
    def spanning(cls, label: str, end: float, start: float = 0, least_step: float = 0) -> "Axis":
        """Return an axis with ticks at round numbers."""
        end = end if end > start else start + 1
        rough_step = max((end - start) / _MOST_INTERVALS, least_step)
        power = 10 ** math.floor(math.log10(rough_step))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough_step)
        numbers = range(math.ceil(start / step), math.floor(end / step + 1e-9) + 1)
        return cls(label, start, end, {n * step: f"{n * step:g}" for n in numbers})

    def share(self, value: float) -> float:
        """Return how far along the axis a value lies, from 0 to 1."""
        return (value - self.start) / (self.end - self.start)


class Chart(NamedTuple):
    title: str
    x: Axis
    y: Axis
    series: list[Series]

    @property
    def legend(self) -> list[Series]:
        return [series for series in self.series if series.label]


def line_chart(title: str, x: Axis | str, series: list[Series], y_label: str = "AP (%)") -> Chart:
    """Return a chart that holds all of the series. If `x` is only a label, it counts from 0."""
    if isinstance(x, str):
        x = Axis.spanning(x, max(max(line.x) for line in series), least_step=1)
    heights = [0.0, *(height for line in series for _, height in line.points)]
    heights += [high for line in series for _, high in line.band]
    return Chart(title, x, Axis.spanning(y_label, 1.04 * max(heights), min(heights)), series)
