"""report.html: one file that needs neither a server nor a network."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import jinja2
import msgspec
from markupsafe import Markup

from robust_det.report import answer, causes, columns, tables
from robust_det.report.browser import ImageBrowser
from robust_det.report.plots import run_charts
from robust_det.report.plots.chart import Chart
from robust_det.report.plots.styles import data_address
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
_CHARTS: dict[str, Callable[[Summary], Chart]] = {
    "AP against eps": run_charts.ap_by_eps,
    "Precision against recall": run_charts.precision_recall,
    "Survival against eps": run_charts.survival,
    "AP by IoU threshold": run_charts.ap_by_iou,
    "AP by step": run_charts.ap_by_step,
    "AP against queries": run_charts.ap_by_query,
    "AP of each class, clean and attacked": run_charts.class_drop,
}


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values)


def run_page(summary: Summary, folder: RunFolder, place: Path) -> str:
    """Render a run's report, for a file in the folder `place`."""
    shown = "started", "device", "hardware", "workers", "weights_file_sha256"
    plan = folder.path.resolve().parent.parent
    is_in_plan = (plan / PLAN_COPY).exists()
    return render(
        "run.html",
        summary=summary,
        name=folder.name,
        plan=address(plan / "index.html", place) if is_in_plan else None,
        charts=dict(_charts(summary)),
        browser=ImageBrowser(summary, folder, place).data(),
        classes=tables.class_table(summary),
        launch={name: getattr(summary, name) for name in shown} | summary.versions,
        settings=msgspec.to_builtins(summary.settings),
    )


def chart_address(chart: Chart) -> str:
    """Return a chart as a URL that a page can embed."""
    return data_address(render("chart.xml", chart=chart).strip().encode(), "image/svg+xml")


def _charts(summary: Summary) -> Iterator[tuple[str, str]]:
    for text, chart_of in _CHARTS.items():
        with contextlib.suppress(run_charts.NothingToPlot):
            yield text, chart_address(chart_of(summary))
    if summary.corruptions and summary.clean["AP"] is not None:
        from robust_det.report.plots.charts import plot_corruptions  # Matplotlib is slow to import

        heat_map = plot_corruptions(summary).encoded(130)
        yield "AP by corruption and severity", data_address(heat_map, "image/png")
