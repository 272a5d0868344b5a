"""Charts for a release decision. Each takes `Results`, or the contents of results.json."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from robust_det.core.corruptions import SEVERITIES
from robust_det.report.canvas import Canvas, literal
from robust_det.report.charts import MOST_CURVES, chart, finished, styles
from robust_det.report.entries import (
    Stored,
    budgeted,
    corruption_rows,
    faults,
    strongest,
    title,
    worst_attacks,
)
from robust_det.report.prose import full_title


def plot_precision_recall(results: Stored) -> Figure:
    """Precision against recall of all classes together, with a mark at the threshold.

    It shows the clean pass, the worst attack at each eps, the attacks without an eps, and the
    worst corruption.

    Args:
        results: of `evaluate`.

    Examples:
        >>> plot_precision_recall(evaluate(detector, threshold=0.3)).savefig("pr.png")
    """
    clean = results["clean_details"].get("operating_point")
    if not clean or not clean["curve"]["recall"]:
        raise ValueError("there is no curve: nothing was found, or `robust-det report` must run")
    others = [each for each in budgeted(results) if not each["eps"]]
    entries = [*worst_attacks(results), *others, strongest(corruption_rows(results))]
    points = {"clean": clean} | {
        full_title(each) + " (FAULTY)" * bool(faults(each)): each["operating_point"]
        for each in entries
        if each
    }
    figure, axes = chart(f"Precision against recall; marks at score {clean['threshold']:g}", "")
    for (name, point), style in zip(list(points.items())[:MOST_CURVES], styles(), strict=False):
        recall, precision = (100 * np.array(point["curve"][key]) for key in ("recall", "precision"))
        axes.plot(recall, precision, color=style["color"], clip_on=False)
        mark = np.array([point["recall"], point["precision"]], float)  # None is not drawn
        label = literal(name) + ", nothing found" * (not len(recall))
        axes.plot(*100 * mark, label=label, **{**style, "markersize": 7})
    axes.set(xlabel="recall (%)", ylabel="precision (%)", xlim=(0, 100), ylim=(0, 102))
    return finished(figure, axes)


def plot_survival(results: Stored) -> Figure:
    """The share of images that `min-eps` has not yet broken, against eps.

    Args:
        results: of `evaluate`.

    Examples:
        >>> plot_survival(evaluate(detector, attacks="min-eps")).savefig("survival.png")
    """
    entries = [each for each in results["attacks"] if each.get("min_eps", {}).get("survival")]
    if not entries:
        raise ValueError("no image of this run was searched; use the attack min-eps")
    figure, axes = chart("Survival against eps", "eps (L∞), in levels of 255")
    for entry, style in zip(entries[:MOST_CURVES], styles(), strict=False):
        name = f"{title(entry)}, at score {entry['min_eps']['threshold']:g}"
        name += " (FAULTY)" * bool(faults(entry))
        shares = 100 * np.array(entry["min_eps"]["survival"])
        axes.plot(shares, drawstyle="steps-post", label=literal(name), **{**style, "markersize": 3})
    axes.set(ylabel="images not broken (%)", xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return finished(figure, axes)


def plot_corruptions(results: Stored) -> Figure:
    """A heat map of AP by corruption and severity, on a scale up to the clean AP.

    Args:
        results: of `evaluate`.

    Examples:
        >>> plot_corruptions(evaluate(detector, corruptions="all")).savefig("coco-c.png")
    """
    rows = [each for each in corruption_rows(results) if each.get("severity") in SEVERITIES]
    if not rows or results["clean"]["AP"] is None:
        raise ValueError("this run has no AP under corruption; use --corruption")
    names, clean = list(dict.fromkeys(row["name"] for row in rows)), 100 * results["clean"]["AP"]
    figure = Canvas(5, 1.2 + 0.26 * len(names))
    axes, grid = figure.subplots(), np.full((len(names), len(SEVERITIES)), np.nan)
    for row in rows:
        y, x, ap = names.index(row["name"]), row["severity"] - 1, 100 * row["metrics"]["AP"]
        grid[y, x] = np.nan if faults(row) else ap
        ink = "white" if grid[y, x] < 0.55 * clean else "black"
        text = "FAULTY" if faults(row) else f"{ap:.1f}"
        axes.text(x, y, text, ha="center", va="center", fontsize=9, color=ink)
    axes.imshow(grid, cmap="cividis", vmin=0, vmax=clean or 1, aspect="auto")
    axes.set_xticks(range(len(SEVERITIES)), list(map(str, SEVERITIES)))
    axes.set_yticks(range(len(names)), [literal(name, 22) for name in names])
    axes.set(title=f"AP under corruption (clean: {clean:.1f})", xlabel="severity")
    axes.spines[:].set_visible(False)
    return figure
