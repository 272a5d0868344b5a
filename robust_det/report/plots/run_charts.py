"""The contents of a run's charts."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from robust_det.metrics.matching import THRESHOLDS
from robust_det.report.answer import leading_row
from robust_det.report.plots.chart import Axis, Chart, Series, line_chart
from robust_det.report.plots.styles import BLUE, GREEN, ORANGE, PINK, SKY, VERMILLION, shortened
from robust_det.runs.results import Row, Summary
from robust_det.runs.schema import CLEAN

_MOST_CURVES = 12
_COLOURS = [BLUE, VERMILLION, GREEN, ORANGE, PINK, SKY, "black"]
_COLOURS += ["#882255", "#999933", "#332288", "#44aa99", "#663300", "#aa4499", "#117733"]
_MARKERS = "sD^vP"
_DASHES = (), (4, 2), (1, 2), (6, 2, 1, 2)


class NothingToPlot(ValueError):
    """The run holds nothing for this chart."""


def ap_by_eps(summary: Summary) -> Chart:
    rows_by_attack = defaultdict(list)
    for row in sorted(summary.attacks, key=lambda row: row.eps or 0):
        if row.eps and row.metrics["AP"] is not None:
            rows_by_attack[row.label].append(row)
    if not rows_by_attack:
        raise NothingToPlot("no attack in this run has an eps")
    curves = []
    for name, rows in list(rows_by_attack.items())[:_MOST_CURVES]:
        points = [summary.clean_row, *rows]
        marked = replace(rows[0], faults=[fault for row in rows for fault in row.faults])
        budgets = [point.eps or 0 for point in points]
        curve = _series(summary, marked, name, [point.ap for point in points], budgets)
        if all(point.interval for point in points):
            curve = curve._replace(band=[_in_percent(point.interval or ()) for point in points])
        curves.append(curve)
    ticks = {0.0: "clean"} | {row.eps: row.budget for row in summary.attacks if row.eps}
    norm = summary.settings.norm.replace("inf", "∞")
    return line_chart("AP against eps", Axis(f"eps (L{norm})", 0, max(ticks), ticks), curves)


def ap_by_step(summary: Summary) -> Chart:
    curves = [
        _series(summary, row, row.title, row.ap_by_step)
        for row in summary.single_attacks
        if row.ap_by_step
    ]
    if not curves:
        raise NothingToPlot(
            "no attack in this run recorded AP by step; use apgd, or every_step for ART's attacks"
        )
    return line_chart("AP by step", "step", curves[:_MOST_CURVES])


def ap_by_query(summary: Summary) -> Chart:
    curves = [
        _series(summary, row, row.title, [summary.clean_row.ap, *row.ap_by_query])
        for row in summary.single_attacks
        if row.ap_by_query
    ]
    if not curves:
        raise NothingToPlot("no attack in this run queried the model; use guided or square")
    return line_chart("AP against queries", "queries per image", curves[:_MOST_CURVES])


def ap_by_iou(summary: Summary) -> Chart:
    if not summary.clean_details.ap_by_iou:
        raise NothingToPlot("this run has no AP by IoU; `robust-det report` adds it")
    curves = [
        _series(summary, row, row.title, row.ap_by_iou, list(THRESHOLDS)[: len(row.ap_by_iou)])
        for row in _main_rows(summary)
    ]
    x = Axis.spanning("the IoU from which a detection is a hit", THRESHOLDS[-1], THRESHOLDS[0])
    return line_chart("AP by IoU threshold", x, curves)


def class_drop(summary: Summary, attack: str | None = None, most: int = 15) -> Chart:
    lead = leading_row(summary)
    key = attack or (lead and lead.key)
    row = next((row for row in summary.ap_attacks if row.key == key), None)
    if row is None or not row.per_class:
        keys = [row.key for row in summary.attacks]
        raise NothingToPlot(f"choose one of this run's attacks: {keys}")
    clean = summary.clean_row
    names = [name for name in row.per_class if name in clean.per_class]
    names = sorted(names, key=lambda name: row.per_class[name] - clean.per_class[name])[:most]
    dots = []
    for side in (clean, row):
        series = _series(summary, side, side.title, [side.per_class[name] for name in names])
        dots.append(series._replace(x=series.y, y=series.x, is_joined=False))
    falls = [
        Series("", aps, [place, place], "#bbbbbb", marker="")
        for place, aps in enumerate(zip(dots[0].x, dots[1].x, strict=True))
    ]
    ticks = {float(place): shortened(name, 22) for place, name in enumerate(names)}
    y = Axis("", len(names) - 0.5, -0.5, ticks)
    return Chart("The classes that lose most", Axis.spanning("AP (%)", 102, -2), y, falls + dots)


def precision_recall(summary: Summary) -> Chart:
    clean = summary.clean_details.operating_point
    if not clean or not clean.curve.recall:
        raise NothingToPlot("there is no curve: nothing was found, or `robust-det report` must run")
    lines = []
    for row in _main_rows(summary):
        point = row.operating_point or clean
        name = row.title if point.curve.recall else f"{row.title}, nothing found"
        curve = _series(summary, row, name, point.curve.precision, _in_percent(point.curve.recall))
        lines.append(curve._replace(label="", marker=""))
        is_defined = point.recall is not None and point.precision is not None
        mark = _in_percent([point.recall or 0, point.precision or 0] if is_defined else [])
        lines.append(curve._replace(x=mark[:1], y=mark[1:]))
    title = f"Precision against recall; marks at score {clean.threshold:g}"
    return Chart(
        title, Axis.spanning("recall (%)", 100), Axis.spanning("precision (%)", 102), lines
    )


def survival(summary: Summary) -> Chart:
    curves = [
        _series(summary, row, f"{row.label}, at score {search.threshold:g}", search.survival)
        for row, search in summary.searches
        if search.survival
    ]
    if not curves:
        raise NothingToPlot("no image of this run was searched; use the attack min-eps")
    steps = [curve._replace(is_stepped=True) for curve in curves[:_MOST_CURVES]]
    x_label = "eps (L∞), in levels of 255"
    return line_chart("Survival against eps", x_label, steps, "images not broken (%)")


def _main_rows(summary: Summary) -> list[Row]:
    return [summary.clean_row, *summary.headline_rows][:_MOST_CURVES]


def _in_percent(fractions: Sequence[float]) -> list[float]:
    return [100 * fraction for fraction in fractions]


def _series(
    summary: Summary, row: Row, name: str, fractions: Sequence[float], x: Sequence[float] = ()
) -> Series:
    """Return a row's line, by default against 0, 1, 2 and so on.

    An attack has one colour in every chart, and each of its budgets a kind of line.
    """
    label = shortened(name, 48) + (" (FAULTY)" if row.faults else "")
    series = Series(label, x or range(len(fractions)), _in_percent(fractions))
    if row.key == CLEAN:
        return series
    rows = (*summary.attacks, *summary.single_attacks, *summary.headline_rows, row)
    position = list(dict.fromkeys(other.label for other in rows)).index(row.label)
    budgets = sorted({other.eps or 0 for other in rows if other.label == row.label})
    return series._replace(
        colour=_COLOURS[position % len(_COLOURS)],
        marker=_MARKERS[position % len(_MARKERS)],
        dashes=_DASHES[budgets.index(row.eps or 0) % len(_DASHES)],
    )
