"""The figures of min-eps. Whether an image broke, and at what eps, is read from what was scored."""

from collections.abc import Iterable

from robust_det.core.instances import Instances
from robust_det.core.specs import LEVELS
from robust_det.metrics.matching import found_objects
from robust_det.metrics.survival import ImageEps, Survival, is_broken, survival
from robust_det.runs.schema import Record


def summarise_search(images: Iterable[tuple[str, Record, Record, Instances]]) -> Survival | None:
    """From each image's name, clean record, attacked record and objects. None if all failed."""
    endings, search = [], dict[str, float]()
    for name, clean, attacked, truth in images:
        search = attacked.parameters or search
        endings.append(_ending(name, clean, attacked, truth))
    if not search:
        return None
    return survival(endings, search["threshold"], search["share"], search["max_eps"])


def _ending(name: str, clean: Record, attacked: Record, truth: Instances) -> ImageEps:
    if clean.error or attacked.error:
        return ImageEps(name, "failed")
    if not len(truth):
        return ImageEps(name, "without_objects")
    search = attacked.parameters
    before, after = (
        found_objects(each.detections(), truth, search["threshold"]) for each in (clean, attacked)
    )
    if not before.any():
        return ImageEps(name, "wrong_when_clean")
    levels = round((attacked.linf or 0) * LEVELS)
    if levels and is_broken(before, after, search["share"]):
        return ImageEps(name, "broken", levels / LEVELS)
    return ImageEps(name, "unconfirmed" if "eps" in search else "never_broke")
