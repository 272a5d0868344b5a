"""report.html: one file that needs neither a server nor a network."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import jinja2
import msgspec
from markupsafe import Markup

from robust_det.report import answer, causes, columns, tables
from robust_det.report.browser import browser_data
from robust_det.report.plots import charts
from robust_det.report.plots.canvas import Canvas
from robust_det.report.terminal import VERDICTS
from robust_det.runs.folder import PLAN_COPY, RunFolder
from robust_det.runs.results import Summary
from robust_det.runs.sharing import address, without_folders


def _shareable(value: object) -> object:
    """Take the absolute paths out of any value that a template shows."""
    is_finished = isinstance(value, Markup) or str(value).startswith("data:image/")
    return value if is_finished else without_folders(str(value))


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("robust_det.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    finalize=_shareable,
)
_TEMPLATES.globals.update(answer=answer, causes=causes, columns=columns, tables=tables)
_TEMPLATES.globals.update(VERDICTS=VERDICTS)
_CHARTS: dict[str, Callable[[Summary], Canvas]] = {
    "AP against eps": charts.plot_ap_by_eps,
    "Precision against recall": charts.plot_precision_recall,
    "AP by corruption and severity": charts.plot_corruptions,
    "Survival against eps": charts.plot_survival,
    "AP by IoU threshold": charts.plot_ap_by_iou,
    "AP by step": charts.plot_ap_by_step,
    "AP of each class, clean and attacked": charts.plot_class_drop,
}


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values)


def run_page(summary: Summary, folder: RunFolder, place: Path) -> str:
    """Render a run's report, for a file in the folder `place`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables show such names in full
        drawn = dict(_charts(summary))
    shown = "started", "device", "hardware", "workers", "weights_file_sha256"
    plan = folder.path.resolve().parent.parent
    is_in_plan = (plan / PLAN_COPY).exists()
    return render(
        "run.html",
        summary=summary,
        name=folder.name,
        plan=address(plan / "index.html", place) if is_in_plan else None,
        charts=drawn,
        browser=browser_data(summary, folder, place),
        classes=tables.class_table(summary),
        launch={name: getattr(summary, name) for name in shown} | summary.versions,
        settings=msgspec.to_builtins(summary.settings),
    )


def _charts(summary: Summary) -> Iterator[tuple[str, str]]:
    for text, plot in _CHARTS.items():
        with contextlib.suppress(charts.NothingToPlot):
            yield text, plot(summary).data_address(130)
