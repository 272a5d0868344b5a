"""Pictures of attacks and charts of results. Each function returns a Matplotlib figure."""

from robust_det.report.charts import plot_ap_by_eps, plot_ap_by_step, plot_class_drop
from robust_det.report.curves import plot_corruptions, plot_precision_recall, plot_survival
from robust_det.report.pictures import plot_attack, plot_gradient

__all__ = ["plot_ap_by_eps", "plot_ap_by_step", "plot_attack", "plot_class_drop", "plot_gradient"]
__all__ += ["plot_corruptions", "plot_precision_recall", "plot_survival"]
