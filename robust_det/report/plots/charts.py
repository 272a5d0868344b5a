"""Charts of a run. Each takes `Results`, or the contents of results.json."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from robust_det.core.corruptions import SEVERITIES
from robust_det.metrics.matching import THRESHOLDS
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
from robust_det.runs.results import Row, Summary, strongest
from robust_det.runs.schema import CLEAN, validated

Run = Mapping[str, object] | Summary
_MOST_CURVES = 12
_COLOURS = [BLUE, VERMILLION, GREEN, ORANGE, PINK, SKY, "black"]
_COLOURS += ["#882255", "#999933", "#332288", "#44aa99", "#663300", "#aa4499", "#117733"]


class NothingToPlot(ValueError):
    """The run holds nothing for this chart."""


def plot_ap_by_eps(results: Run) -> Figure:
    """Plot AP against the budget for each attack, with 95% intervals.

    Args:
        results: what `evaluate` returned.

    Examples:
        >>> plot_ap_by_eps(evaluate(detector, eps=["1/255", "2/255"])).savefig("eps.png")
    """
    summary, curves = _summary(results), defaultdict(list)
    for row in summary.attacks:
        if row.eps and row.metrics["AP"] is not None:
            curves[row.label].append(row)
    if not curves:
        raise NothingToPlot("no attack in this run has an eps")
    figure, axes = _chart("AP against eps", f"eps (L{summary.settings.norm.replace('inf', '∞')})")
    for name, rows in islice(curves.items(), _MOST_CURVES):
        points = [summary.clean_row, *sorted(rows, key=lambda row: row.eps or 0)]
        style = _style(summary, rows[0])
        eps = [point.eps or 0 for point in points]
        label = _legend_entry(name, any(row.faults for row in rows))
        axes.plot(eps, [100 * point.ap for point in points], label=label, **style)
        if all(point.interval for point in points):
            low, high = 100 * np.array([point.interval for point in points]).T
            axes.fill_between(eps, low, high, color=style["color"], alpha=0.13, linewidth=0)
    ticks = {0.0: "clean"} | {row.eps: row.budget for row in summary.attacks if row.eps}
    axes.set_xticks(list(ticks), list(ticks.values()))
    return _finished(figure, axes)


def plot_ap_by_step(results: Run) -> Figure:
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
    figure, axes = _chart("AP by step", "step")
    for row in rows[:_MOST_CURVES]:
        label = _legend_entry(row.title, bool(row.faults))
        axes.plot(100 * np.array(row.ap_by_step), label=label, **_style(summary, row))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _finished(figure, axes)


def plot_ap_by_iou(results: Run) -> Figure:
    """Plot AP at each IoU threshold, clean and under the worst attacks."""
    summary = _summary(results)
    if not summary.clean_details.ap_by_iou:
        raise NothingToPlot("this run has no AP by IoU; `robust-det report` adds it")
    figure, axes = _chart("AP by IoU threshold", "the IoU from which a detection is a hit")
    for row in [summary.clean_row, *summary.headline_rows][:_MOST_CURVES]:
        label, aps = _legend_entry(row.title, bool(row.faults)), 100 * np.array(row.ap_by_iou)
        axes.plot(THRESHOLDS[: len(aps)], aps, label=label, **_style(summary, row))
    return _finished(figure, axes)


def plot_class_drop(results: Run, attack: str | None = None, most: int = 15) -> Figure:
    """Plot the classes that lose most AP.

    Args:
        results: what `evaluate` returned.
        attack: an attack's key; by default, the strongest's.
        most: how many classes to show.

    Examples:
        >>> plot_class_drop(results, "apgd", most=5).savefig("classes.png")
    """
    summary = _summary(results)
    row = strongest(each for each in summary.ap_attacks if attack in (None, each.key))
    if row is None or not row.per_class:
        raise NothingToPlot(
            f"choose one of this run's attacks: {[each.key for each in summary.attacks]}"
        )
    before, after = summary.clean_details.per_class, row.per_class
    shared = [name for name in after if name in before]
    names = sorted(shared, key=lambda name: after[name] - before[name])[:most]
    figure = Canvas(5, 1.5 + 0.22 * len(names))
    axes, places = figure.subplots(), range(len(names))
    old, new = ([100 * side[name] for name in names] for side in (before, after))
    axes.hlines(places, new, old, color="#bbbbbb", linewidth=1, zorder=1)
    axes.plot(old, places, label="clean", **_style(summary, summary.clean_row, markersize=6, ls=""))
    axes.plot(
        new, places, label=literal(row.title, 36), **_style(summary, row, markersize=6, ls="")
    )
    axes.set_yticks(places, [literal(name, 22) for name in names])
    axes.set(title="The classes that lose most", xlabel="AP (%)")
    axes.set(xlim=(-3, 103), ylim=(len(names) - 0.5, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure


def plot_precision_recall(results: Run) -> Figure:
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
    figure, axes = _chart(
        f"Precision against recall; marks at score {clean.threshold:g}", "recall (%)"
    )
    for row in [summary.clean_row, *summary.headline_rows][:_MOST_CURVES]:
        point, style = row.operating_point or clean, _style(summary, row)
        recall, precision = 100 * np.array([point.curve.recall, point.curve.precision])
        axes.plot(recall, precision, color=style["color"], ls=style["ls"], clip_on=False)
        mark = np.array([point.recall, point.precision], float)  # None is not drawn
        name = row.title if len(recall) else f"{row.title}, nothing found"
        axes.plot(
            *100 * mark,
            label=_legend_entry(name, bool(row.faults)),
            **_style(summary, row, markersize=7),
        )
    axes.set(ylabel="precision (%)", xlim=(0, 100), ylim=(0, 102))
    return _finished(figure, axes)


def plot_survival(results: Run) -> Figure:
    """Plot the share of images that `min-eps` has not yet broken, against eps.

    Args:
        results: what `evaluate` returned.

    Examples:
        >>> plot_survival(evaluate(detector, attacks="min-eps")).savefig("survival.png")
    """
    summary = _summary(results)
    if not (searches := [(row, search) for row, search in summary.searches if search.survival]):
        raise NothingToPlot("no image of this run was searched; use the attack min-eps")
    figure, axes = _chart("Survival against eps", "eps (L∞), in levels of 255")
    for row, search in searches[:_MOST_CURVES]:
        label = _legend_entry(f"{row.label}, at score {search.threshold:g}", bool(row.faults))
        style = _style(summary, row, markersize=3)
        axes.plot(100 * np.array(search.survival), drawstyle="steps-post", label=label, **style)
    axes.set(ylabel="images not broken (%)", xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _finished(figure, axes)


def plot_corruptions(results: Run) -> Figure:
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
    names, clean = list(dict.fromkeys(row.name for row in rows)), 100 * summary.clean_row.ap
    figure = Canvas(5, 1.2 + 0.26 * len(names))
    axes, grid = figure.subplots(), np.full((len(names), len(SEVERITIES)), np.nan)
    for row in rows:
        y, x = names.index(row.name), (row.severity or 1) - 1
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


def _style(summary: Summary, row: Row, **changes: object) -> dict[str, Any]:
    """Give an attack one colour in every chart of a run, and each of its budgets a kind of line."""
    style = {"color": GREY, "marker": "o", "ls": "-", "markersize": 4.5, "clip_on": False}
    if row.key != CLEAN:
        every = (*summary.attacks, *summary.single_attacks, *summary.headline_rows, row)
        position = list(dict.fromkeys(each.label for each in every)).index(row.label)
        budgets = sorted({each.eps or 0 for each in every if each.label == row.label})
        style["color"] = _COLOURS[position % len(_COLOURS)]
        style["marker"] = "sD^vP"[position % 5]
        style["ls"] = ("-", "--", ":", "-.")[budgets.index(row.eps or 0) % 4]
    return style | changes


def _legend_entry(name: str, is_faulty: bool) -> str:
    return literal(name) + (" (FAULTY)" if is_faulty else "")


def _chart(heading: str, x_label: str) -> tuple[Figure, Axes]:
    figure = Canvas(5, 3.2)
    axes = figure.subplots()
    axes.set(title=heading, xlabel=x_label, ylabel="AP (%)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    return figure, axes


def _finished(figure: Figure, axes: Axes) -> Figure:
    axes.set_ylim(bottom=0)
    figure.set_figheight(figure.get_figheight() + 0.2 * len(axes.get_legend_handles_labels()[1]))
    figure.legend(loc="outside lower center", frameon=False, fontsize=9)
    return figure
