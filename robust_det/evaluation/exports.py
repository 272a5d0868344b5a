"""The COCO files that are derived from a run's records."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import msgspec

from robust_det.core.files import replacing, write_json
from robust_det.runs.folder import RunFolder
from robust_det.runs.schema import Objects, Record, Truth


class Exports:
    def __init__(self, folder: RunFolder, truth: Truth) -> None:
        self.folder = folder
        self.truth = truth
        self.category_ids = {category.label: category.id for category in truth.categories}

    @contextmanager
    def writing(self, key: str) -> Iterator[Callable[[Record], None]]:
        """Takes each image's record, for the detections and for the labels of any saved PNGs."""
        objects: dict[int, Objects] = {}
        path = self.folder.own("detections") / f"{key}.json"
        with replacing(path) as scratch, scratch.open("wb") as file:
            file.write(b"[")

            def add(record: Record) -> None:
                objects[record.image] = record.truth or self.truth.images[record.image]
                if items := msgspec.json.encode(self._detections(record))[1:-1]:
                    file.write(b"," * (file.tell() > 1) + items)
                if record.attack != key:  # a suite's choice among its members
                    self._copy_image(record, key)

            yield add
            file.write(b"]\n")
        if (self.folder.path / "images" / key).is_dir():
            self._write_labels(key, objects)

    def keep_previews(self, key: str, images: Sequence[int]) -> None:
        wanted = {f"{key}-{image}" for image in images}
        for path in self.folder.own("previews").glob("*.png"):
            if path.stem.rpartition("-")[0] == key and path.stem not in wanted:
                path.unlink()

    def _detections(self, record: Record) -> list[dict[str, object]]:
        image = self.truth.images[record.image].id
        return [
            {
                "image_id": image,
                "category_id": self.category_ids[label],
                "bbox": box,
                "score": score,
            }
            for box, label, score in zip(record.boxes, record.labels, record.scores, strict=True)
            if label in self.category_ids
        ]

    def _copy_image(self, record: Record, key: str) -> None:
        png = self.truth.images[record.image].png
        if (saved := self.folder.image_path(record.attack, png)).exists():
            with replacing(self.folder.own(f"images/{key}") / png) as scratch:
                shutil.copyfile(saved, scratch)

    def _write_labels(self, key: str, objects: dict[int, Objects]) -> None:
        """By these, the images of an attack that moves the objects can be scored again."""
        images, annotations = [], list[dict[str, object]]()
        for index, mine in objects.items():
            image = self.truth.images[index]
            size = {"width": image.width, "height": image.height}
            images.append({"file_name": f"{key}/{image.png}", "id": image.id, **size})
            for box, label, crowd, area in zip(
                mine.boxes, mine.labels, mine.crowd, mine.areas, strict=True
            ):
                ids = {"image_id": image.id, "category_id": self.category_ids[label]}
                facts = {"bbox": box, "area": area, "iscrowd": int(crowd)}
                annotations.append({"id": len(annotations) + 1, **ids, **facts})
        categories = [{"id": each.id, "name": each.name} for each in self.truth.categories]
        document = {"images": images, "annotations": annotations, "categories": categories}
        write_json(self.folder.own("images") / f"{key}.json", {"info": {}, **document})
