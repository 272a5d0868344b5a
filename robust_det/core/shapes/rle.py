"""Masks in COCO's run-length encoding, whose size grows with their outline and not their area."""

import warnings
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict
from pycocotools import mask as coco

Polygons = list[list[float]]


class Rle(Struct, frozen=True):
    size: tuple[int, int]  # height, width
    counts: str

    @classmethod
    def of(cls, mask: np.ndarray) -> "Rle":
        """Encode an (H, W) mask of booleans or probabilities."""
        by_column = np.zeros(mask.shape, np.uint8, order="F")
        columns = np.flatnonzero(mask.any(0))  # most are empty, and transposing is slow
        by_column[:, columns] = mask[:, columns] > 0.5
        return cls._from_coco(coco.encode(by_column))

    @classmethod
    def of_polygons(cls, polygons: Polygons, height: int, width: int) -> "Rle":
        return cls._from_coco(coco.merge(coco.frPyObjects(polygons, height, width)))

    @classmethod
    def of_runs(cls, runs: list[int], height: int, width: int) -> "Rle":
        """Compress the plain run lengths in which COCO stores its crowds."""
        if sum(runs) != height * width or min(runs) < 0:
            raise ValueError("the runs of a mask must add up to its height times its width")
        plain = {"size": [height, width], "counts": runs}
        return cls._from_coco(coco.frPyObjects(plain, height, width))

    @classmethod
    def _from_coco(cls, encoded: dict) -> "Rle":
        height, width = map(int, encoded["size"])
        return cls((height, width), encoded["counts"].decode())

    def decode(self) -> np.ndarray:
        """Return the mask as an (H, W) array of zeros and ones."""
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of NumPy 2
            return np.ascontiguousarray(coco.decode(asdict(self)))


def mask_iou(masks: Sequence[Rle], others: Sequence[Rle], is_crowd: Sequence[bool]) -> np.ndarray:
    """Return the IoU of every pair, or for a crowd the share of the mask that lies inside it."""
    table = coco.iou(list(map(asdict, masks)), list(map(asdict, others)), list(is_crowd))
    return np.reshape(table, (len(masks), len(others)))
