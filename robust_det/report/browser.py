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
from robust_det.metrics.errors import ERROR_TYPES, HIT, MISSED, find_errors
from robust_det.metrics.outcomes import Baseline, Changes, confident, find_changes
from robust_det.metrics.pairs import Pairs
from robust_det.report.answer import leading_row
from robust_det.report.plots.change import magnified_change
from robust_det.report.plots.outlines import svg_path
from robust_det.report.plots.styles import BOX_STYLES, data_address
from robust_det.runs.folder import RunFolder
from robust_det.runs.records import Records
from robust_det.runs.results import Row, Summary
from robust_det.runs.schema import CLEAN, Job, Record
from robust_det.runs.sharing import address, without_folders

_MOST_ATTACKED_PICTURES = 80
_MOST_CHANGE_PICTURES = 4
_MOST_ENTRIES = 60_000  # rows times images, of which the worst three rows are always shown
_MOST_WEAK_BOXES = 300_000  # in the whole page
_WEAK_PER_IMAGE = 40
_MOST_OUTLINED = 100  # images whose masks and skeletons are drawn, beside the worst-hit ones
_LEAST_SCORE = 0.05
_KINDS = [*BOX_STYLES, "not found when clean"]


class ImageBrowser:
    """Collects what browser.js shows, for a page in the folder `place`."""

    def __init__(self, summary: Summary, folder: RunFolder, place: Path) -> None:
        manifest = folder.manifest()
        self.summary = summary
        self.folder = folder
        self.place = place
        self.truth = folder.truth()
        self.records = Records(folder, manifest).refresh()
        self.jobs = {job.key: job for job in (Job(CLEAN, key=CLEAN), *manifest.attacks)}
        self.labels = [category.label for category in self.truth.categories]
        lead = leading_row(summary) or summary.clean_row
        self.every_row = sorted(
            [*summary.attacks, *summary.corruption_rows],
            key=lambda row: (row.key != lead.key, row.kind != "attack", row.ap),
        )
        self.rows = self.every_row[: max(_MOST_ENTRIES // summary.images, 3)]
        entries = (len(self.rows) + 1) * summary.images
        self.most_weak = min(_MOST_WEAK_BOXES // entries, _WEAK_PER_IMAGE)
        worst = (image for row in summary.single_attacks for image in row.worst)
        self.outlined = {*range(_MOST_OUTLINED), *worst}
        self.baselines: list[Baseline] = []  # of each image, filled by the clean row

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
            "title": row.title,
            "moved": row.traits.moves_boxes,
            "entries": base64.b64encode(packed).decode(),
        }

    def _entry(self, record: Record) -> dict[str, object]:
        """Describe one image under one attack."""
        objects = record.truth.instances() if record.truth else self.truth.objects(record.image)
        detections = record.detections()
        if record.shapes and record.image in self.outlined:
            detections = replace(detections, shapes=as_column(record.shapes))
        shown = confident(detections, self.summary.threshold)
        changes = self._changes(record, shown, objects)
        errors = find_errors(shown, objects)
        # As in AP, a detection in a crowd or of a class that the data does not label is no error.
        is_scored = np.isin(shown.labels, self.labels) | (errors.fixed_labels >= 0)
        detection_errors = np.where(is_scored & ~errors.in_crowd, errors.types, HIT)
        object_errors = np.where(errors.is_missed, MISSED, HIT)
        return {
            "key": record.attack,
            "failed": record.error is not None,
            "score": round(record.score, 4),
            "objects": _boxes(objects, changes.objects, object_errors),
            "found": _boxes(shown, changes.detections, detection_errors),
            "trueLabels": _true_labels(shown, objects, changes).tolist(),
            "paths": list(map(svg_path, shown.every_shape())),
            "weak": self._weak_boxes(detections),
        }

    def _changes(
        self, record: Record, shown: Instances[np.ndarray], objects: Instances[np.ndarray]
    ) -> Changes:
        if record.attack == CLEAN:
            self.baselines.append(Baseline.of(shown, objects))
        baseline = self.baselines[record.image]
        if record.moved or len(baseline.is_found) != len(objects):
            baseline = baseline.with_every_object(objects)
        return find_changes(baseline, shown, objects, self.labels)

    def _weak_boxes(self, detections: Instances[np.ndarray]) -> list[list[float]]:
        """Return the best detections under the threshold, which the page's slider can add."""
        scores = detections.scores
        weak = detections[(scores >= _LEAST_SCORE) & ~reach(scores, self.summary.threshold)]
        weak = weak[np.argsort(-weak.scores)[: self.most_weak]]
        return _boxes(weak, ["ignored"] * len(weak), [HIT] * len(weak))

    def _pictures(self) -> dict[str, str]:
        """Return the URL of each picture. Where a name repeats, the later picture is the better."""
        keys = [single.key for row in self.rows for single in row.members or [row]]
        return dict(chain(self._links(keys), self._previews(keys), self._clean_pictures()))

    def _links(self, keys: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Link to the data's own files, and to the attacked images that the run has saved."""
        sources = read_json(self.folder.sources_path) if self.folder.sources_path.exists() else []
        for image, source in enumerate(msgspec.convert(sources, list[str | None])):
            if link := source and address(self.folder.path / source, self.place):
                yield f"{CLEAN}/{image}", link
        for key in filter(lambda key: (self.folder.path / "images" / key).is_dir(), keys):
            for image, stored in enumerate(self.truth.images):
                path = self.folder.image_path(key, stored.png)
                if path.exists() and (link := address(path, self.place)):
                    yield f"{key}/{image}/saved", link

    def _previews(self, keys: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Embed each attack's worst-hit image, then each one's second worst, and so on."""
        in_turns = chain(*zip_longest(*map(self._previewed_images, keys)))
        embedded = islice(filter(None, in_turns), _MOST_ATTACKED_PICTURES)
        for number, (key, image) in enumerate(embedded):
            clean, attacked = np.split(read_pixels(self.folder.preview_path(key, image)), 2, axis=1)
            yield f"{key}/{image}", _embedded(attacked)
            if not self.folder.clean_picture_path(image).exists():
                yield f"{CLEAN}/{image}", _embedded(clean)
            if number < _MOST_CHANGE_PICTURES:
                change, _ = magnified_change(clean / 255, attacked / 255)
                yield f"{key}/{image}/change", _embedded((255 * change).astype(np.uint8))

    def _previewed_images(self, key: str) -> list[tuple[str, int]]:
        """Return the key with each image that has a preview under it, the worst-hit first."""
        images = self._numbered_pictures(key, ".png")
        rows = (*self.summary.single_attacks, *self.summary.corruption_rows)
        worst = next(row.worst for row in rows if row.key == key)
        return [(key, image) for image in dict.fromkeys([*worst, *images]) if image in images]

    def _clean_pictures(self) -> Iterator[tuple[str, str]]:
        for image in self._numbered_pictures(CLEAN, ".jpg"):
            jpeg = self.folder.clean_picture_path(image).read_bytes()
            yield f"{CLEAN}/{image}", data_address(jpeg)

    def _numbered_pictures(self, key: str, suffix: str) -> list[int]:
        """Return the images for which previews/ has a file `key-number` with this suffix."""
        paths = self.folder.own("previews").glob(f"{key}-*{suffix}")
        numbers = (path.stem.removeprefix(f"{key}-") for path in paths)
        return sorted(int(number) for number in numbers if number.isdecimal())


def _true_labels(
    detections: Instances[np.ndarray], objects: Instances[np.ndarray], changes: Changes
) -> np.ndarray:
    """Return the class that each detection counts for. A mislabelled one counts for its object's."""
    pairs = Pairs.of(detections, objects)
    pairs = pairs[changes.detections[pairs.detections] == "mislabelled"]
    matches = pairs[changes.objects[pairs.objects] == "mislabelled"].one_to_one()
    labels = detections.labels.copy()
    labels[matches.detections] = objects.labels[matches.objects]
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
