"""Charts of a run's results. Each takes `Results`, or the contents of results.json."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from robust_det.core.specs import format_eps
from robust_det.report.canvas import (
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
from robust_det.report.entries import Stored, budgeted, faults, single_attacks, strongest, title
from robust_det.report.prose import full_title

MOST_CURVES = 12


def plot_ap_by_eps(results: Stored) -> Figure:
    """AP against the budget for each attack, with 95% intervals.

    Args:
        results: of `evaluate`.

    Examples:
        >>> plot_ap_by_eps(evaluate(detector, eps=["1/255", "2/255"])).savefig("eps.png")
    """
    curves = defaultdict(list)
    for entry in results["attacks"]:
        if entry["eps"] and entry["metrics"]["AP"] is not None:
            curves[title(entry) + " (FAULTY)" * bool(faults(entry))].append(entry)
    if not curves:
        raise ValueError("no attack in this run has an eps")
    figure, axes = chart(
        "AP against eps", f"eps (L{results['settings']['norm'].replace('inf', '∞')})"
    )
    clean = {
        "eps": 0,
        "metrics": results["clean"],
        "interval": results["clean_details"]["interval"],
    }
    for (name, entries), style in zip(list(curves.items())[:MOST_CURVES], styles(), strict=False):
        points = [clean, *sorted(entries, key=lambda entry: entry["eps"])]
        eps = [point["eps"] for point in points]
        axes.plot(
            eps, [100 * point["metrics"]["AP"] for point in points], label=literal(name), **style
        )
        if all(point["interval"] for point in points):
            low, high = ([100 * point["interval"][side] for point in points] for side in (0, 1))
            axes.fill_between(eps, low, high, color=style["color"], alpha=0.13, linewidth=0)
    ticks = sorted({entry["eps"] for entries in curves.values() for entry in entries})
    axes.set_xticks(
        [0, *ticks], ["clean", *(format_eps(tick, results["settings"]["norm"]) for tick in ticks)]
    )
    return finished(figure, axes)


def plot_ap_by_step(results: Stored) -> Figure:
    """AP after each step, for apgd, and for ART's attacks if they ran with `every_step`.

    Args:
        results: of `evaluate`.

    Examples:
        >>> plot_ap_by_step(evaluate(detector, attacks="apgd")).savefig("steps.png")
    """
    entries = [entry for entry in single_attacks(results) if entry["ap_by_step"]]
    if not entries:
        raise ValueError(
            "no attack in this run recorded AP by step; use apgd, or every_step for ART's attacks"
        )
    figure, axes = chart("AP by step", "step")
    for entry, style in zip(entries[:MOST_CURVES], styles(), strict=False):
        axes.plot(
            [100 * ap for ap in entry["ap_by_step"]], label=literal(full_title(entry)), **style
        )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return finished(figure, axes)


def plot_class_drop(results: Stored, attack: str | None = None, most: int = 15) -> Figure:
    """The classes that lose most AP.

    Args:
        results: of `evaluate`.
        attack: an attack's key; by default, the strongest's.
        most: how many classes to show.

    Examples:
        >>> plot_class_drop(results, "apgd", most=5).savefig("classes.png")
    """
    entry = strongest([each for each in budgeted(results) if attack in (None, each["key"])])
    if entry is None or not entry["per_class"]:
        raise ValueError(
            f"choose one of this run's attacks: {[each['key'] for each in results['attacks']]}"
        )
    before, after = results["clean_details"]["per_class"], entry["per_class"]
    names = sorted(
        (name for name in after if name in before), key=lambda name: after[name] - before[name]
    )[:most]
    figure = Canvas(5, 1.5 + 0.22 * len(names))
    axes = figure.subplots()
    rows, old, new = (
        range(len(names)),
        [100 * before[n] for n in names],
        [100 * after[n] for n in names],
    )
    axes.hlines(rows, new, old, color=GREY, linewidth=1, zorder=1)
    axes.plot(old, rows, "o", color=BLUE, label="clean", clip_on=False)
    axes.plot(new, rows, "X", color=VERMILLION, label=literal(full_title(entry), 36), clip_on=False)
    axes.set_yticks(rows, [literal(name, 22) for name in names])
    axes.set(
        title="The classes that lose most",
        xlabel="AP (%)",
        xlim=(-3, 103),
        ylim=(len(names) - 0.5, -0.6),
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure


def styles() -> Iterator[Stored]:
    for color, marker in zip(
        cycle((BLUE, VERMILLION, GREEN, ORANGE, PINK, SKY, GREY)), cycle("osD^v"), strict=False
    ):
        yield {"color": color, "marker": marker, "markersize": 4.5, "clip_on": False}


def chart(heading: str, x_label: str) -> tuple[Figure, Axes]:
    figure = Canvas(5, 3.2)
    axes = figure.subplots()
    axes.set(title=heading, xlabel=x_label, ylabel="AP (%)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    return figure, axes


def finished(figure: Figure, axes: Axes) -> Figure:
    axes.set_ylim(bottom=0)
    figure.set_figheight(figure.get_figheight() + 0.2 * len(axes.get_legend_handles_labels()[1]))
    figure.legend(loc="outside lower center", frameon=False, fontsize=9)
    return figure
