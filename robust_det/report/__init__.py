"""Pictures of attacks and charts of results. Each plot is a Matplotlib figure."""

from robust_det.report.plots.charts import (
    plot_ap_by_eps,
    plot_ap_by_step,
    plot_class_drop,
    plot_corruptions,
    plot_precision_recall,
    plot_survival,
)
from robust_det.report.plots.pictures import plot_attack, plot_detections, plot_gradient, save_image

__all__ = [
    "plot_ap_by_eps",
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
