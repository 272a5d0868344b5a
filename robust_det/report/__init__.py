"""Pictures of attacks and charts of results. Each plot is a Matplotlib figure."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from robust_det.report.plots.charts import (
        plot_ap_by_eps,
        plot_ap_by_query,
        plot_ap_by_step,
        plot_class_drop,
        plot_corruptions,
        plot_precision_recall,
        plot_survival,
    )
    from robust_det.report.plots.pictures import (
        plot_attack,
        plot_detections,
        plot_gradient,
        save_image,
    )

__all__ = [
    "plot_ap_by_eps",
    "plot_ap_by_query",
    "plot_ap_by_step",
    "plot_attack",
    "plot_class_drop",
    "plot_corruptions",
    "plot_detections",
    "plot_gradient",
    "plot_precision_recall",
    "plot_survival",
    "save_image",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> object:
    """Import a plot on its first use, since Matplotlib is slow to import and no run needs it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    pictures = import_module(f"{__name__}.plots.pictures")
    charts = import_module(f"{__name__}.plots.charts")
    return getattr(pictures if hasattr(pictures, name) else charts, name)
