"""A training's curves, as curves.csv and as training.html."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from robust_det.core.files import write_text
from robust_det.core.specs import format_eps
from robust_det.report.formats import Table, as_csv
from robust_det.report.page import chart_address, render
from robust_det.report.plots.chart import Series, line_chart
from robust_det.report.plots.styles import BLUE, GREEN, ORANGE, VERMILLION
from robust_det.training.run import Account
from robust_det.training.validation import Epoch

_SCORES = {
    "clean": (BLUE, "o"),
    "fgsm": (ORANGE, "s"),
    "pgd": (VERMILLION, "D"),
    "ap_descent": (GREEN, "^"),
}


def write_curves(folder: Path, account: Account) -> None:
    records = [_record(epoch, epoch is account.kept) for epoch in account.epochs]
    write_text(folder / "curves.csv", as_csv(records))
    settings = account.settings
    eps = settings.get("eps")
    page = render(
        "training.html",
        account=account,
        eps=format_eps(eps, str(settings["norm"])) if isinstance(eps, float) else None,
        table=_table(account),
        charts=dict(_charts(account)),
    )
    write_text(folder / "training.html", page)


def _record(epoch: Epoch, kept: bool) -> dict[str, object]:
    return {
        "epoch": epoch.number,
        "loss": epoch.loss,
        "learning_rate": epoch.learning_rate,
        "eps": epoch.eps,
        "seconds": round(epoch.seconds, 3),
        **{f"{name}_AP": getattr(epoch.scores, name, None) for name in _SCORES},
        "failed_gradients": getattr(epoch.scores, "failed_gradients", None),
        "kept": int(kept),
    }


def _scored(account: Account) -> list[str]:
    """Name the validation figures that this run has."""
    return [
        name
        for name in _SCORES
        if any(getattr(epoch.scores, name, None) is not None for epoch in account.epochs)
    ]


def _table(account: Account) -> Table:
    names = _scored(account)
    rows = []
    for epoch in account.epochs:
        marks = " (kept)" if epoch is account.kept else ""
        if epoch.scores and epoch.scores.failed_gradients:
            marks += " (FAULTY)"
        figures = [f"{100 * getattr(epoch.scores, n):.1f}" if epoch.scores else "" for n in names]
        costs = f"{epoch.loss:.3f}", f"{epoch.learning_rate:.1e}", f"{epoch.seconds:.1f}"
        rows.append([f"{epoch.number}{marks}", *figures, *costs])
    header = [
        "epoch",
        *(f"AP {name.replace('_', '-')}" for name in names),
        "loss",
        "learning rate",
        "seconds",
    ]
    return Table(header, rows)


def _charts(account: Account) -> Iterator[tuple[str, str]]:
    if scored := [epoch for epoch in account.epochs if epoch.scores]:
        curves = {
            name: [100 * getattr(epoch.scores, name) for epoch in scored]
            for name in _scored(account)
        }
        yield _chart("Validation AP", "AP (%)", scored, curves, account.kept)
    losses = {"loss": [epoch.loss for epoch in account.epochs]}
    yield _chart("Training loss", "loss", account.epochs, losses, account.kept)


def _chart(
    title: str, unit: str, epochs: Sequence[Epoch], curves: dict[str, list[float]], kept: Epoch
) -> tuple[str, str]:
    numbers = [epoch.number for epoch in epochs]
    lines = [
        Series(name, numbers, values, *_SCORES.get(name, (BLUE, "o")))
        for name, values in curves.items()
    ]
    chart = line_chart(title, "epoch", lines, unit)
    upright = Series("kept", [kept.number] * 2, [0, chart.y.end], marker="", dashes=(1, 2))
    return title, chart_address(chart._replace(series=[*lines, upright]))
