"""The COCO files that are derived from a run's records."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from robust_det.core.files import replacing, write_json
from robust_det.core.shapes import IouType, Shape
from robust_det.runs.folder import RunFolder
from robust_det.runs.schema import Record
from robust_det.runs.truth import Objects, Truth


class Exports:
    """Writes a run's detections, and the labels of its saved images, as COCO files."""

    def __init__(self, folder: RunFolder, truth: Truth) -> None:
        self.folder = folder
        self.truth = truth
        self.category_ids = {category.label: category.id for category in truth.categories}

    def write_boxes(self, key: str, records: Iterable[Record]) -> Iterator[Record]:
        """Export a row's detections and label its saved PNGs, while yielding each record on."""
        objects: dict[int, Objects] = {}
        with _json_list(self.folder.own("detections") / f"{key}.json") as extend:
            for record in records:
                objects[record.image] = record.truth or self.truth.images[record.image].objects
                extend(self._detections(record, "bbox", record.boxes))
                if record.attack != key:  # a suite's choice among its members
                    self._copy_image(record, key)
                yield record
        if (self.folder.path / "images" / key).is_dir():
            self._write_labels(key, objects)

    def write_shapes(self, key: str, iou_type: IouType, records: Iterable[Record]) -> None:
        """Export the masks or the keypoints. They have no boxes, which pycocotools would read instead."""
        field = "segmentation" if iou_type == "segm" else "keypoints"
        with _json_list(self.folder.own("detections") / f"{key}.{iou_type}.json") as extend:
            for record in records:
                shapes = [getattr(shape, field) for shape in record.shapes]
                extend(self._detections(record, field, shapes))

    def keep_previews(self, key: str, worst_first: Sequence[int], count: int) -> None:
        """Keep only the worst of the previews that exist, which another threshold may have chosen."""
        previews = self.folder.own("previews")
        present = {path.name for path in previews.glob(f"{key}-*.png")}
        names = (f"{key}-{image}.png" for image in worst_first)
        for name in [name for name in names if name in present][count:]:
            (previews / name).unlink()

    def _detections(
        self, record: Record, field: str, values: Sequence[object]
    ) -> list[dict[str, object]]:
        image = self.truth.images[record.image].id
        return [
            {
                "image_id": image,
                "category_id": self.category_ids[label],
                field: value,
                "score": score,
            }
            for value, label, score in zip(values, record.labels, record.scores, strict=True)
            if label in self.category_ids
        ]

    def _copy_image(self, record: Record, key: str) -> None:
        png = self.truth.images[record.image].png
        if (saved := self.folder.image_path(record.attack, png)).exists():
            with replacing(self.folder.own(f"images/{key}") / png) as scratch:
                shutil.copyfile(saved, scratch)

    def _write_labels(self, key: str, objects: dict[int, Objects]) -> None:
        """Write the saved images' ground truth, so that they can be rescored even if objects moved."""
        images = []
        sigmas = {}
        annotations: list[dict[str, object]] = []
        for index, truth in objects.items():
            image = self.truth.images[index]
            size = {"width": image.width, "height": image.height}
            images.append({"file_name": f"{key}/{image.png}", "id": image.id, **size})
            # The masks and keypoints are of the labels' objects, and not of ones that have moved.
            has_shapes = self.truth.shapes and truth == image.objects
            shapes = self.truth.shapes[index] if has_shapes else [Shape()] * len(truth.boxes)
            for box, label, crowd, area, shape in zip(
                truth.boxes, truth.labels, truth.crowd, truth.areas, shapes, strict=True
            ):
                ids = {"image_id": image.id, "category_id": self.category_ids[label]}
                facts = {"bbox": box, "area": area, "iscrowd": int(crowd)}
                annotations.append(
                    {"id": len(annotations) + 1, **ids, **facts, **_coco_fields(shape)}
                )
                if shape.sigmas:
                    sigmas[label] = {"sigmas": shape.sigmas}
        categories = [
            {"id": category.id, "name": category.name, **sigmas.get(category.label, {})}
            for category in self.truth.categories
        ]
        document = {"images": images, "annotations": annotations, "categories": categories}
        write_json(self.folder.own("images") / f"{key}.json", {"info": {}, **document})


@contextmanager
def _json_list(path: Path) -> Iterator[Callable[[list], None]]:
    """Yield a function that extends the JSON list in a new file, so that it is never whole in memory."""
    with replacing(path) as scratch, scratch.open("wb") as file:

        def extend(items: list) -> None:
            separator = b"," if items and file.tell() > 1 else b""
            file.write(separator + msgspec.json.encode(items)[1:-1])

        file.write(b"[")
        yield extend
        file.write(b"]\n")


def _coco_fields(shape: Shape) -> dict[str, object]:
    fields = msgspec.to_builtins(Shape(shape.segmentation, shape.keypoints))
    if shape.keypoints:
        fields["num_keypoints"] = int((shape.points[:, 2] > 0).sum())
    return fields
