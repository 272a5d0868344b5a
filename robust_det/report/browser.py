"""The data of the report's image browser: every image's boxes, and the pictures that fit in a page."""

import base64
import gzip
import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from robust_det.core.instances import Instances, reach, to_xywh
from robust_det.core.shapes import as_column
from robust_det.data.images import read_pixels
from robust_det.data.text import read_json
from robust_det.metrics.errors import ERROR_TYPES, HIT, find_errors
from robust_det.metrics.matching import ON_OBJECT, one_to_one, overlaps
from robust_det.metrics.outcomes import Baseline, Changes, confident, find_changes
from robust_det.report.answer import leading_row
from robust_det.report.plots.change import magnified_change
from robust_det.report.plots.outlines import svg_path
from robust_det.report.plots.styles import BOX_STYLES, data_address
from robust_det.runs.folder import RunFolder
from robust_det.runs.records import Records
from robust_det.runs.results import Row, Summary
from robust_det.runs.schema import CLEAN, Job, Record
from robust_det.runs.sharing import address, without_folders

MOST_ATTACKED_PICTURES = 80
_MOST_CHANGE_PICTURES = 4
_MOST_ENTRIES = 60_000  # rows times images, of which the worst three rows are always shown
_MOST_WEAK_BOXES = 300_000  # in the whole page
_WEAK_PER_IMAGE = 40
_MOST_OUTLINED = 100  # images whose masks and skeletons are drawn, beside the worst-hit ones
_LEAST_SCORE = 0.05
_KINDS = [*BOX_STYLES, "not found when clean"]


def browser_data(summary: Summary, folder: RunFolder, place: Path) -> dict[str, object]:
    """Return what browser.js shows, for a page in the folder `place`."""
    return _Browser(summary, folder, place).data()


class _Browser:
    def __init__(self, summary: Summary, folder: RunFolder, place: Path) -> None:
        manifest = folder.manifest()
        self.summary = summary
        self.folder = folder
        self.place = place
        self.truth = folder.truth()
        self.records = Records(folder, manifest).refresh()
        self.jobs = {job.key: job for job in (Job(CLEAN, key=CLEAN), *manifest.attacks)}
        self.labels = [category.label for category in self.truth.categories]
        lead = leading_row(summary)
        self.every_row = sorted(
            [*summary.attacks, *summary.corruption_rows],
            key=lambda row: (not (lead and row.key == lead.key), row.kind != "attack", row.ap),
        )
        self.rows = self.every_row[: max(_MOST_ENTRIES // summary.images, 3)]
        entries = (len(self.rows) + 1) * summary.images
        self.most_weak = min(_MOST_WEAK_BOXES // entries, _WEAK_PER_IMAGE)
        worst = (image for row in summary.single_attacks for image in row.worst)
        self.outlined = {*range(_MOST_OUTLINED), *worst}
        self.baselines: list[Baseline] = []

    def data(self) -> dict[str, object]:
        rows = [self._row(row) for row in (self.summary.clean_row, *self.rows)]
        return {
            "threshold": self.summary.threshold,
            "classes": self.truth.model_classes,
            "labels": self.labels,
            "kinds": _KINDS,
            "styles": BOX_STYLES,
            "errorTypes": ERROR_TYPES,
            "mostWeak": self.most_weak,
            "rowsLeftOut": len(self.every_row) - len(self.rows),
            "images": [
                [without_folders(image.name), image.width, image.height]
                for image in self.truth.images
            ],
            "rows": rows,
            "pictures": dict(self._pictures()),
        }

    def _records(self, row: Row) -> Iterator[Record]:
        """Yield each image's record. For a suite, that is the record of the chosen member."""
        keys = row.chosen_members or [row.key] * self.summary.images
        locations = {key: self.records.results(self.jobs[key]) for key in set(keys)}
        return self.records.read_each(locations[key][image] for image, key in enumerate(keys))

    def _row(self, row: Row) -> dict[str, object]:
        entries = [self._entry(record) for record in self._records(row)]
        packed = gzip.compress(msgspec.json.encode(entries), 6, mtime=0)
        return {
            "key": row.key,
            "title": row.title,
            "moved": row.traits.moves_boxes,
            "entries": base64.b64encode(packed).decode(),
        }

    def _entry(self, record: Record) -> dict[str, object]:
        """Describe one image under one attack. Boxes end in a label, a kind and an error type."""
        objects = record.truth.instances() if record.truth else self.truth.objects(record.image)
        every = record.detections()
        if record.shapes and record.image in self.outlined:
            every = replace(every, shapes=as_column(record.shapes))
        shown = confident(every, self.summary.threshold)
        if record.attack == CLEAN:
            self.baselines.append(Baseline.of(shown, objects))
        before = self.baselines[record.image]
        if record.moved or len(before.is_found) != len(objects):
            before = before.with_every_object(objects)
        changes = find_changes(before, shown, objects, self.labels)
        errors = find_errors(shown, objects)
        is_scored = np.isin(shown.labels, self.labels) | (errors.fixed_labels >= 0)
        is_error = ~errors.in_crowd & is_scored
        weak = every[~reach(every.scores, self.summary.threshold) & (every.scores >= _LEAST_SCORE)]
        weak = weak[np.argsort(-weak.scores)[: self.most_weak]]
        missed = np.where(errors.is_missed, ERROR_TYPES.index("missed"), HIT)
        return {
            "key": record.attack,
            "failed": record.error is not None,
            "score": round(record.score, 4),
            "objects": _boxes(objects, changes.objects, missed),
            "found": _boxes(shown, changes.detections, np.where(is_error, errors.types, HIT)),
            "trueLabels": _true_labels(shown, objects, changes).tolist(),
            "paths": list(map(svg_path, shown.every_shape())),
            "weak": _boxes(weak, ["ignored"] * len(weak), [HIT] * len(weak)),
        }

    def _pictures(self) -> Iterator[tuple[str, str]]:
        """Yield each picture's name and URL. Where a name repeats, the later picture is the better."""
        sources = read_json(self.folder.sources_path) if self.folder.sources_path.exists() else []
        for image, source in enumerate(msgspec.convert(sources, list[str | None])):
            if link := source and address(self.folder.path / source, self.place):
                yield f"{CLEAN}/{image}", link
        keys = [single.key for row in self.rows for single in row.members or [row]]
        in_turns = chain(*zip_longest(*map(self._previews, keys)))
        embedded = islice(filter(None, in_turns), MOST_ATTACKED_PICTURES)
        for number, (key, image) in enumerate(embedded):
            clean, attacked = np.split(read_pixels(self.folder.preview_path(key, image)), 2, axis=1)
            yield f"{key}/{image}", _embedded(attacked)
            if not self.folder.clean_picture_path(image).exists():
                yield f"{CLEAN}/{image}", _embedded(clean)
            if number < _MOST_CHANGE_PICTURES:
                change = magnified_change(clean / 255, attacked / 255)[0]
                yield f"{key}/{image}/change", _embedded((255 * change).astype(np.uint8))
        present = {path.name for path in self.folder.own("previews").glob("*.jpg")}
        for image in range(self.summary.images):
            if (path := self.folder.clean_picture_path(image)).name in present:
                yield f"{CLEAN}/{image}", data_address(path.read_bytes())
        for key in filter(lambda key: (self.folder.path / "images" / key).is_dir(), keys):
            for image, stored in enumerate(self.truth.images):
                path = self.folder.image_path(key, stored.png)
                if path.exists() and (link := address(path, self.place)):
                    yield f"{key}/{image}/saved", link

    def _previews(self, key: str) -> list[tuple[str, int]]:
        names = (path.stem.rpartition("-") for path in self.folder.own("previews").glob("*.png"))
        images = {int(number) for name, _, number in names if name == key and number.isdecimal()}
        rows = (*self.summary.single_attacks, *self.summary.corruption_rows)
        worst = next(row.worst for row in rows if row.key == key)
        return [
            (key, image) for image in dict.fromkeys([*worst, *sorted(images)]) if image in images
        ]


def _true_labels(
    detections: Instances[np.ndarray], objects: Instances[np.ndarray], changes: Changes
) -> np.ndarray:
    """Return the class that each detection counts for. A mislabelled one counts for its object's."""
    is_pair = (changes.detections == "mislabelled")[:, None] & (changes.objects == "mislabelled")
    iou = overlaps(detections, objects)[:, : len(objects)]
    rows, columns = one_to_one(iou * is_pair, detections.scores, ON_OBJECT)
    labels = detections.labels.copy()
    labels[rows] = objects.labels[columns]
    return labels


def _boxes(
    boxes: Instances[np.ndarray],
    kinds: Sequence[str] | np.ndarray,
    error_types: Sequence[int] | np.ndarray,
) -> list[list[float]]:
    """Return rows of x, y, width, height, the score in thousandths, label, kind and error type."""
    scores = np.ones(len(boxes)) if boxes.scores is None else boxes.scores
    columns = scores * 1000, boxes.labels, list(map(_KINDS.index, kinds)), error_types
    return np.column_stack([to_xywh(boxes.boxes), *columns]).round().astype(int).tolist()


def _embedded(pixels: np.ndarray) -> str:
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=75)
    return data_address(file.getvalue())
