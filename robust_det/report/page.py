"""report.html: one file, with no script and nothing to fetch, whose size does not grow with the data."""

import base64
import contextlib
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import jinja2
import numpy as np
from matplotlib.figure import Figure

from robust_det.core.instances import Instances
from robust_det.core.specs import counted
from robust_det.data.images import read_pixels
from robust_det.metrics.matching import count_fates, found_objects
from robust_det.report import answer, charts, curves, deployed, prose, tables
from robust_det.report.canvas import Canvas
from robust_det.report.entries import Stored, corruption_rows, is_search, single_attacks, strongest
from robust_det.report.pictures import plot_attack
from robust_det.runs.folder import RunFolder
from robust_det.runs.records import Records
from robust_det.runs.schema import CLEAN

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("robust_det.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_TEMPLATES.globals.update(answer=answer, deployed=deployed, prose=prose, tables=tables)
_CHARTS = {
    "AP against eps": charts.plot_ap_by_eps,
    "Precision against recall": curves.plot_precision_recall,
    "AP by corruption and severity": curves.plot_corruptions,
    "Survival against eps": curves.plot_survival,
    "AP by step": charts.plot_ap_by_step,
    "AP of each class, clean and attacked": charts.plot_class_drop,
}


class Picture(NamedTuple):
    caption: str
    wide: str
    tall: str


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values)


def run_page(results: Stored, folder: RunFolder) -> str:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables show such names in full
        figures = {"charts": dict(_charts(results)), "gallery": list(_gallery(results, folder))}
    shown = "started", "device", "hardware", "workers", "weights_file_sha256"
    launch = {name: results[name] for name in shown} | results["versions"]
    classes = tables.class_cells(results)
    return render("run.html", results=results, classes=classes, launch=launch, **figures)


def _source(figure: Figure, dpi: int) -> str:
    assert isinstance(figure, Canvas)
    return f"data:{figure.mime};base64,{base64.b64encode(figure.encoded(dpi)).decode()}"


def _charts(results: Stored) -> Iterator[tuple[str, str]]:
    for text, plot in _CHARTS.items():
        with contextlib.suppress(ValueError):  # this run has nothing for that chart
            yield text, _source(plot(results), 150)  # type: ignore[operator]


def _gallery(results: Stored, folder: RunFolder) -> Iterator[Picture]:
    attacks = [each for each in single_attacks(results) if each["worst"]]
    entry = strongest(each for each in attacks if not is_search(each)) or strongest(attacks)
    entry = entry or strongest(each for each in corruption_rows(results) if each["worst"])
    if entry is None:
        return
    manifest, truth = folder.manifest(), folder.truth()
    records = Records(folder, manifest).refresh()
    job = next(job for job in manifest.attacks if job.key == entry["key"])
    *_, (_, attacked_places) = records.rounds(job)
    for index in entry["worst"]:
        if not (path := folder.preview_path(job.key, index)).exists():
            continue
        image = truth.images[index]
        clean, attacked = np.split(read_pixels(path) / 255, 2, axis=1)
        before = records.read(records.places(CLEAN)[index])
        after = records.read(attacked_places[index])
        shrink = np.tile([clean.shape[1] / image.width, clean.shape[0] / image.height], 2)
        shown = before.detections(), after.detections(), (after.truth or image).instances()
        was, now, objects = (each.with_boxes(shrink.__mul__).as_dict() for each in shown)
        options: Stored = {
            "truth": objects,
            "only_found": not after.moved,  # the clean detections miss boxes that have moved
            "labels": [category.label for category in truth.categories],
            "classes": truth.model_classes,
            "threshold": results["threshold"],
        }
        wide, tall = (
            _source(plot_attack(clean, attacked, was, now, vertical=vertical, **options), 110)
            for vertical in (False, True)
        )
        loss = _loss(*shown, after.moved, options)
        yield Picture(f"Under {prose.full_title(entry)}, {image.name} {loss}.", wide, tall)


def _loss(
    before: Instances, after: Instances, truth: Instances, moved: bool, options: Stored
) -> str:
    if not moved:
        return prose.lost(
            count_fates(before, after, truth, options["threshold"], options["labels"])
        )
    missed = int((~found_objects(after, truth, options["threshold"])).sum())
    return f"misses {missed} of the {counted(len(truth), 'object')} still in the frame"
