"""A run's charts as Matplotlib figures. Each takes `Results`, or the contents of results.json."""

from collections.abc import Mapping

import numpy as np

from robust_det.core.corruptions import SEVERITIES
from robust_det.report.plots import run_charts
from robust_det.report.plots.canvas import Canvas, line_style, literal
from robust_det.report.plots.chart import Chart
from robust_det.report.plots.styles import shortened
from robust_det.runs.results import Summary
from robust_det.runs.schema import validated

Run = Mapping[str, object] | Summary


def plot_ap_by_eps(results: Run) -> Canvas:
    """Plot AP against the budget for each attack, with 95% intervals.

    Args:
        results: what `evaluate` returned.

    Examples:
        >>> plot_ap_by_eps(evaluate(detector, eps=["1/255", "2/255"])).savefig("eps.png")
    """
    return _figure(run_charts.ap_by_eps(_summary(results)))


def plot_ap_by_step(results: Run) -> Canvas:
    """Plot AP after each step, for our attacks, and for ART's if they ran with `every_step`.

    Args:
        results: what `evaluate` returned.

    Examples:
        >>> plot_ap_by_step(evaluate(detector, attacks="apgd")).savefig("steps.png")
    """
    return _figure(run_charts.ap_by_step(_summary(results)))


def plot_ap_by_query(results: Run) -> Canvas:
    """Plot AP against the queries per image, for the attacks that only query the model.

    Args:
        results: what `evaluate` returned.

    Examples:
        >>> plot_ap_by_query(evaluate(detector, attacks="square:queries=5")).savefig("queries.png")
    """
    return _figure(run_charts.ap_by_query(_summary(results)))


def plot_class_drop(results: Run, attack: str | None = None, most: int = 15) -> Canvas:
    """Plot the classes that lose most AP.

    Args:
        results: what `evaluate` returned.
        attack: an attack's key; by default, that of the attack that the report leads with.
        most: how many classes to show.

    Examples:
        >>> plot_class_drop(results, "apgd", most=5).savefig("classes.png")
    """
    return _figure(run_charts.class_drop(_summary(results), attack, most))


def plot_precision_recall(results: Run) -> Canvas:
    """Plot precision against recall of all classes together, with a mark at the threshold.

    It shows the clean pass, the worst attack at each eps, the attacks without an eps, and the
    worst corruption.

    Args:
        results: what `evaluate` returned.

    Examples:
        >>> plot_precision_recall(evaluate(detector, threshold=0.3)).savefig("pr.png")
    """
    return _figure(run_charts.precision_recall(_summary(results)))


def plot_survival(results: Run) -> Canvas:
    """Plot the share of images that `min-eps` has not yet broken, against eps.

    Args:
        results: what `evaluate` returned.

    Examples:
        >>> plot_survival(evaluate(detector, attacks="min-eps")).savefig("survival.png")
    """
    return _figure(run_charts.survival(_summary(results)))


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
        raise ValueError("this run has no AP under corruption; use --corruption")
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
    axes.set_yticks(range(len(names)), [shortened(name, 22) for name in names])
    axes.set(title=f"AP under corruption (clean: {clean:.1f})", xlabel="severity")
    axes.spines[:].set_visible(False)
    return figure


def _summary(results: Run) -> Summary:
    if isinstance(results, Summary):
        return results
    return validated(dict(results), Summary, "the results")


def _figure(chart: Chart) -> Canvas:
    has_names = not chart.y.label
    height = 1.2 + 0.22 * len(chart.y.ticks) if has_names else 3.2
    figure = Canvas(5, height + 0.2 * len(chart.legend))
    axes = figure.subplots()
    for series in chart.series:
        (line,) = axes.plot(series.x, series.y, label=literal(series.label), clip_on=False)
        line.set(color=series.colour, marker=series.marker, markersize=4.5)
        line.set_linestyle(line_style(series.dashes) if series.is_joined else "")
        line.set_drawstyle("steps-post" if series.is_stepped else "default")
        if series.band:
            low, high = zip(*series.band, strict=True)
            axes.fill_between(series.x, low, high, color=series.colour, alpha=0.13, linewidth=0)
    for drawn, axis in ((axes.xaxis, chart.x), (axes.yaxis, chart.y)):
        drawn.set_ticks(list(axis.ticks), list(map(literal, axis.ticks.values())))
        drawn.set_label_text(axis.label)
    axes.set(
        title=chart.title, xlim=(chart.x.start, chart.x.end), ylim=(chart.y.start, chart.y.end)
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside lower center", frameon=False, fontsize=9)
    return figure
