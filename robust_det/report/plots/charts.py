"""Charts of a run. Each takes `Results`, or the contents of results.json."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import islice

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from msgspec.structs import replace
from numpy.typing import ArrayLike

from robust_det.core.corruptions import SEVERITIES
from robust_det.metrics.matching import THRESHOLDS
from robust_det.report.answer import leading_row
from robust_det.report.plots.canvas import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PINK,
    SKY,
    VERMILLION,
    Canvas,
    literal,
)
from robust_det.runs.results import Row, Summary
from robust_det.runs.schema import CLEAN, validated

Run = Mapping[str, object] | Summary
_MOST_CURVES = 12
_COLOURS = [BLUE, VERMILLION, GREEN, ORANGE, PINK, SKY, "black"]
_COLOURS += ["#882255", "#999933", "#332288", "#44aa99", "#663300", "#aa4499", "#117733"]


class NothingToPlot(ValueError):
    """The run holds nothing for this chart."""


def plot_ap_by_eps(results: Run) -> Canvas:
    """Plot AP against the budget for each attack, with 95% intervals.

    Args:
        results: what `evaluate` returned.

    Examples:
        >>> plot_ap_by_eps(evaluate(detector, eps=["1/255", "2/255"])).savefig("eps.png")
    """
    summary = _summary(results)
    curves = defaultdict(list)
    for row in summary.attacks:
        if row.eps and row.metrics["AP"] is not None:
            curves[row.label].append(row)
    if not curves:
        raise NothingToPlot("no attack in this run has an eps")
    figure, axes = new_chart(
        "AP against eps", f"eps (L{summary.settings.norm.replace('inf', '∞')})"
    )
    for name, rows in islice(curves.items(), _MOST_CURVES):
        points = [summary.clean_row, *sorted(rows, key=lambda row: row.eps or 0)]
        eps = [point.eps or 0 for point in points]
        marked = replace(rows[0], faults=[fault for row in rows for fault in row.faults])
        line = _draw(axes, summary, marked, name, eps, [100 * point.ap for point in points])
        if all(point.interval for point in points):
            low, high = 100 * np.array([point.interval for point in points]).T
            axes.fill_between(eps, low, high, color=line.get_color(), alpha=0.13, linewidth=0)
    ticks = {0.0: "clean"} | {row.eps: row.budget for row in summary.attacks if row.eps}
    axes.set_xticks(list(ticks), list(ticks.values()))
    return with_legend(figure, axes)


def plot_ap_by_step(results: Run) -> Canvas:
    """Plot AP after each step, for our attacks, and for ART's if they ran with `every_step`.

    Args:
        results: what `evaluate` returned.

    Examples:
        >>> plot_ap_by_step(evaluate(detector, attacks="apgd")).savefig("steps.png")
    """
    summary = _summary(results)
    if not (rows := [row for row in summary.single_attacks if row.ap_by_step]):
        raise NothingToPlot(
            "no attack in this run recorded AP by step; use apgd, or every_step for ART's attacks"
        )
    figure, axes = new_chart("AP by step", "step")
    for row in rows[:_MOST_CURVES]:
        _draw(axes, summary, row, row.title, 100 * np.array(row.ap_by_step))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return with_legend(figure, axes)


def plot_ap_by_iou(results: Run) -> Canvas:
    """Plot AP at each IoU threshold, clean and under the worst attacks."""
    summary = _summary(results)
    if not summary.clean_details.ap_by_iou:
        raise NothingToPlot("this run has no AP by IoU; `robust-det report` adds it")
    figure, axes = new_chart("AP by IoU threshold", "the IoU from which a detection is a hit")
    for row in [summary.clean_row, *summary.headline_rows][:_MOST_CURVES]:
        aps = 100 * np.array(row.ap_by_iou)
        _draw(axes, summary, row, row.title, THRESHOLDS[: len(aps)], aps)
    return with_legend(figure, axes)


def plot_class_drop(results: Run, attack: str | None = None, most: int = 15) -> Canvas:
    """Plot the classes that lose most AP.

    Args:
        results: what `evaluate` returned.
        attack: an attack's key; by default, that of the attack that the report leads with.
        most: how many classes to show.

    Examples:
        >>> plot_class_drop(results, "apgd", most=5).savefig("classes.png")
    """
    summary = _summary(results)
    lead = leading_row(summary)
    key = attack or (lead and lead.key)
    row = next((row for row in summary.ap_attacks if row.key == key), None)
    if row is None or not row.per_class:
        raise NothingToPlot(
            f"choose one of this run's attacks: {[row.key for row in summary.attacks]}"
        )
    before = summary.clean_details.per_class
    after = row.per_class
    shared = [name for name in after if name in before]
    names = sorted(shared, key=lambda name: after[name] - before[name])[:most]
    figure = Canvas(5, 1.5 + 0.22 * len(names))
    axes = figure.subplots()
    places = range(len(names))
    old, new = ([100 * side[name] for name in names] for side in (before, after))
    axes.hlines(places, new, old, color="#bbbbbb", linewidth=1, zorder=1)
    for shown, aps in ((summary.clean_row, old), (row, new)):
        _draw(axes, summary, shown, shown.title, aps, places).set(markersize=6, linestyle="")
    axes.set_yticks(places, [literal(name, 22) for name in names])
    axes.set(title="The classes that lose most", xlabel="AP (%)")
    axes.set(xlim=(-3, 103), ylim=(len(names) - 0.5, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure


def plot_precision_recall(results: Run) -> Canvas:
    """Plot precision against recall of all classes together, with a mark at the threshold.

    It shows the clean pass, the worst attack at each eps, the attacks without an eps, and the
    worst corruption.

    Args:
        results: what `evaluate` returned.

    Examples:
        >>> plot_precision_recall(evaluate(detector, threshold=0.3)).savefig("pr.png")
    """
    summary = _summary(results)
    clean = summary.clean_details.operating_point
    if not clean or not clean.curve.recall:
        raise NothingToPlot("there is no curve: nothing was found, or `robust-det report` must run")
    figure, axes = new_chart(
        f"Precision against recall; marks at score {clean.threshold:g}", "recall (%)"
    )
    for row in [summary.clean_row, *summary.headline_rows][:_MOST_CURVES]:
        point = row.operating_point or clean
        recall, precision = 100 * np.array([point.curve.recall, point.curve.precision])
        (curve,) = axes.plot(recall, precision, clip_on=False)
        name = row.title if len(recall) else f"{row.title}, nothing found"
        at_threshold = np.array([point.recall, point.precision], float)  # None is not drawn
        mark = _draw(axes, summary, row, name, *100 * at_threshold)
        mark.set(markersize=7)
        curve.set(color=mark.get_color(), linestyle=mark.get_linestyle())
    axes.set(ylabel="precision (%)", xlim=(0, 100), ylim=(0, 102))
    return with_legend(figure, axes)


def plot_survival(results: Run) -> Canvas:
    """Plot the share of images that `min-eps` has not yet broken, against eps.

    Args:
        results: what `evaluate` returned.

    Examples:
        >>> plot_survival(evaluate(detector, attacks="min-eps")).savefig("survival.png")
    """
    summary = _summary(results)
    if not (searches := [(row, search) for row, search in summary.searches if search.survival]):
        raise NothingToPlot("no image of this run was searched; use the attack min-eps")
    figure, axes = new_chart("Survival against eps", "eps (L∞), in levels of 255")
    for row, search in searches[:_MOST_CURVES]:
        name = f"{row.label}, at score {search.threshold:g}"
        line = _draw(axes, summary, row, name, 100 * np.array(search.survival))
        line.set(markersize=3, drawstyle="steps-post")
    axes.set(ylabel="images not broken (%)", xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return with_legend(figure, axes)


def plot_corruptions(results: Run) -> Canvas:
    """Plot a heat map of AP by corruption and severity, on a scale up to the clean AP.

    Args:
        results: what `evaluate` returned.

    Examples:
        >>> plot_corruptions(evaluate(detector, corruptions="all")).savefig("coco-c.png")
    """
    summary = _summary(results)
    rows = [row for row in summary.corruption_rows if row.severity in SEVERITIES]
    if not rows or summary.clean["AP"] is None:
        raise NothingToPlot("this run has no AP under corruption; use --corruption")
    names = list(dict.fromkeys(row.name for row in rows))
    clean = 100 * summary.clean_row.ap
    figure = Canvas(5, 1.2 + 0.26 * len(names))
    axes = figure.subplots()
    grid = np.full((len(names), len(SEVERITIES)), np.nan)
    for row in rows:
        y = names.index(row.name)
        x = (row.severity or 1) - 1
        grid[y, x] = np.nan if row.faults else 100 * row.ap
        ink = "white" if grid[y, x] < 0.55 * clean else "black"
        text = "FAULTY" if row.faults else f"{100 * row.ap:.1f}"
        axes.text(x, y, text, ha="center", va="center", fontsize=9, color=ink)
    axes.imshow(grid, cmap="cividis", vmin=0, vmax=clean or 1, aspect="auto")
    axes.set_xticks(range(len(SEVERITIES)), list(map(str, SEVERITIES)))
    axes.set_yticks(range(len(names)), [literal(name, 22) for name in names])
    axes.set(title=f"AP under corruption (clean: {clean:.1f})", xlabel="severity")
    axes.spines[:].set_visible(False)
    return figure


def _summary(results: Run) -> Summary:
    if isinstance(results, Summary):
        return results
    return validated(dict(results), Summary, "the results")


def _draw(axes: Axes, summary: Summary, row: Row, name: str, *values: ArrayLike) -> Line2D:
    """Draw a row's line. An attack has one colour in every chart, and each budget a kind of line."""
    label = literal(name) + (" (FAULTY)" if row.faults else "")
    (line,) = axes.plot(*values, label=label, color=GREY, marker="o", markersize=4.5, clip_on=False)
    if row.key != CLEAN:
        rows = (*summary.attacks, *summary.single_attacks, *summary.headline_rows, row)
        position = list(dict.fromkeys(other.label for other in rows)).index(row.label)
        budgets = sorted({other.eps or 0 for other in rows if other.label == row.label})
        line.set(
            color=_COLOURS[position % len(_COLOURS)],
            marker="sD^vP"[position % 5],
            linestyle=("-", "--", ":", "-.")[budgets.index(row.eps or 0) % 4],
        )
    return line


def new_chart(heading: str, x_label: str, y_label: str = "AP (%)") -> tuple[Canvas, Axes]:
    figure = Canvas(5, 3.2)
    axes = figure.subplots()
    axes.set(title=heading, xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    return figure, axes


def with_legend(figure: Canvas, axes: Axes) -> Canvas:
    axes.set_ylim(bottom=0)
    figure.set_figheight(figure.get_figheight() + 0.2 * len(axes.get_legend_handles_labels()[1]))
    figure.legend(loc="outside lower center", frameon=False, fontsize=9)
    return figure
