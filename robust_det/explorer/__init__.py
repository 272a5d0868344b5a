"""Attacks on one photo at a time, in a Jupyter widget."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from robust_det.detectors.detector import Detector
    from robust_det.estimator import RobustDetector
    from robust_det.explorer.app import Explorer


def explore(
    detector: "RobustDetector | Detector",
    data: object = None,
    *,
    attacks: Sequence[Callable[..., object]] = (),
    source: "RobustDetector | Detector | None" = None,
    label_map: Mapping[str, str | None] | None = None,
    data_classes: Sequence[str | None] | None = None,
) -> "Explorer":
    """Return a Jupyter widget that attacks a photo, and keeps and compares the results.

    Args:
        detector: the model as it is deployed.
        data: whatever `evaluate` takes. By default, four bundled photos.
        attacks: your own classes or functions, to offer beside the built-in attacks.
        source: for transfer, another model that attacks can be crafted on.
        label_map, data_classes: as for `evaluate`.

    Examples:
        >>> explorer = explore(RobustDetector("fasterrcnn_resnet50_fpn"))
        >>> explorer  # as a cell's last line
        >>> explorer.history[-1].attacked  # in a later cell
    """
    try:
        from robust_det.explorer.app import Explorer
    except ModuleNotFoundError as error:
        fix = "pip install '.[notebooks]' in robust_det's folder, and restart Jupyter"
        raise ImportError(f"explore needs {error.name}, of the notebooks extra: {fix}") from None
    from robust_det.data.discover import as_dataset
    from robust_det.explorer.photos import Album
    from robust_det.explorer.settings import Models

    models = Models.of(detector, source)
    dataset = as_dataset(data, None, data_classes)
    return Explorer(models, Album(models.detector, dataset, label_map, data is None), attacks)
