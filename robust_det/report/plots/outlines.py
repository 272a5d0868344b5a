"""The lines that show a mask or a skeleton, for plots and for the report's image browser."""

import numpy as np
from contourpy import contour_generator

from robust_det.core.shapes import COCO_SIGMAS, Shape

_MOST_CELLS = 200  # along the longer side of a mask that is outlined
_LEAST_SCORE = 0.5  # of a keypoint that is drawn
# Paths through COCO's 17 keypoints: the face, the arms, and the legs with the trunk.
_LIMBS = ([3, 1, 0, 2, 4], [9, 7, 5, 6, 8, 10], [15, 13, 11, 12, 14, 16], [5, 11], [6, 12])
_DIAMOND = np.array([[-1.5, 0], [0, -1.5], [1.5, 0], [0, 1.5], [-1.5, 0]])


def outlines(shape: Shape) -> list[np.ndarray]:
    """Return (N, 2) polylines: the mask's edges, a diamond on each keypoint, and COCO's limbs."""
    lines = []
    if shape.segmentation:
        step = -(-max(shape.rle.size) // _MOST_CELLS)
        cells = np.pad(shape.rle.decode()[step // 2 :: step, step // 2 :: step], 1)
        edges = contour_generator(z=cells).lines(0.5)
        lines += [(np.asarray(edge) - 0.5) * step for edge in edges]
    points = shape.points
    is_shown = points[:, 2] >= _LEAST_SCORE
    lines += [point + _DIAMOND for point in points[is_shown, :2]]
    if len(points) == len(COCO_SIGMAS):
        pairs = [path[n : n + 2] for path in _LIMBS for n in range(len(path) - 1)]
        lines += [points[pair, :2] for pair in pairs if is_shown[pair].all()]
    return lines


def svg_path(shape: Shape) -> str:
    """Write the outlines as the `d` of an SVG path, in whole pixels."""
    lines = (line.round().astype(int).ravel().tolist() for line in outlines(shape))
    return "".join(f"M{' '.join(map(str, line))}" for line in lines)
