"""Checks and fixes what a reader parsed, the same way for every format."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from robust_det.core.messages import counted, listed, tracked
from robust_det.core.settings import DataOptions
from robust_det.core.shapes import Shape, as_column
from robust_det.data.annotations import Sample, clipped_boxes
from robust_det.data.dataset import Dataset
from robust_det.data.entries import Entry, Size
from robust_det.data.images import check_16_bits, inspect_image
from robust_det.data.reader import EVERY_CLASS, Parsed
from robust_det.data.selection import chosen_rows, sample_caveats, select_images
from robust_det.data.shapes import in_pixels

_SHOWN = 5
_CATEGORY, _CROWD, _AREA = range(4, 7)  # the columns of a `Box`, after x, y, width and height


def assemble(parsed: Parsed, request: DataOptions) -> Dataset:
    """Build a checked data set. Without `with_images`, images are opened only if a size is needed."""
    select_images(parsed, request)
    if not parsed.entries:
        raise ValueError(f"{parsed.source} holds no images; check the path")
    rows = chosen_rows(len(parsed.entries), request.limit, request.sample, request.seed)
    entries = [parsed.entries[row] for row in rows]
    if _are_fractions(parsed.source, parsed.entries):
        count = sum(len(entry.boxes) for entry in entries)
        parsed.notes["boxes given as fractions of the image, scaled to pixels"] += count
        for entry in parsed.entries:
            entry.relative = True
    if request.with_images or any(entry.relative and not entry.size for entry in entries):
        parsed.locator.locate(parsed.entries)
        _check_images(entries, parsed, request)
    else:
        entries = [replace(entry, path=None, problem="", note="") for entry in entries]
    if parsed.may_be_corners:
        _refuse_corners(parsed.source, parsed.entries)

    usable = [entry for entry in entries if not entry.problem]
    samples = [to_sample(entry, len(parsed.classes), parsed.notes) for entry in usable]
    parsed.notes.update(entry.note for entry in usable if entry.note)
    drawn_from = len(parsed.entries[: request.limit])
    caveats = parsed.caveats + sample_caveats(drawn_from, request.sample, request.seed)
    return Dataset(
        str(parsed.source),
        samples,
        parsed.classes,
        parsed.category_ids,
        +parsed.notes,  # without the zero counts
        unused_ids=parsed.unused_ids,
        ordered=parsed.ordered,
        unscorable=parsed.unscorable,
        caveats=caveats + _skipped_note(entries, parsed.source),
    )


def _check_images(entries: list[Entry], parsed: Parsed, request: DataOptions) -> None:
    """Open each image and fill in its size. One that is skipped is left with its `problem`."""
    wrong_sizes = []
    peak = 0
    for entry in tracked(entries, len(entries), "checking", "images"):
        if entry.path is None:
            continue
        try:
            image = inspect_image(entry.path)
        except (OSError, ValueError) as error:
            entry.problem = str(error)
            continue
        peak = max(peak, image.peak)
        if image.is_turned:
            parsed.notes[entry.orient(image.size)] += 1
        entry.size = entry.size or image.size
        if entry.upright and entry.size != image.size:
            wrong_sizes.append(
                f"{entry.path} is {image.size[0]}x{image.size[1]}, but its labels are for "
                f"{entry.size[0]}x{entry.size[1]}; use the original images, or export the labels again"
            )

    unreadable = [entry.problem for entry in entries if entry.problem]
    can_skip = len(unreadable) < len(entries)
    problems = wrong_sizes if request.skip_unreadable and can_skip else wrong_sizes + unreadable
    if problems:
        which = f"{len(problems)} of the {len(entries)} images" if len(entries) > 1 else "the image"
        lines = [f"{which} in {parsed.source} cannot be used:"]
        lines += problems[:_SHOWN]
        if not request.with_images:
            lines.append(
                "Its boxes are fractions, so give each image, or state its width and height."
            )
        if unreadable and can_skip:
            lines.append("--skip-unreadable leaves out those that are missing or do not decode.")
        raise ValueError("\n  ".join(lines))
    if request.with_images:
        check_16_bits(parsed.source, peak)


def _skipped_note(entries: list[Entry], source: Path) -> tuple[str, ...]:
    """Name each skipped image by its file, or else by its label file, or else as the labels do."""
    folder = source if source.is_dir() else source.parent
    files = [
        entry.path or entry.label_file or folder / entry.name for entry in entries if entry.problem
    ]
    if not files:
        return ()
    names = listed((os.path.relpath(file, folder) for file in files), _SHOWN)
    return (f"Left out as missing or unreadable, {len(files)} of {len(entries)} images: {names}.",)


def _are_fractions(source: Path, entries: list[Entry]) -> bool:
    """Check whether a format that should hold pixels holds fractions of the image instead."""
    boxes = [(entry, box) for entry in entries if not entry.relative for box in entry.boxes]
    fractions = [(entry, box) for entry, box in boxes if box.is_fraction and all(box[2:4])]
    if not fractions:
        return False
    if pixels := sum(not box.is_speck for _, box in boxes):
        raise ValueError(
            f"{source}: {fractions[0][0].name} has a box in fractions of the image, beside "
            f"{counted(pixels, 'boxes')} in pixels; give them all in pixels"
        )
    for entry, box in fractions:
        past_edge = max(box.x + box.width, box.y + box.height) > 1.05
        if past_edge or min(box.width, box.height) < 0:
            raise ValueError(
                f"{source}: the boxes are fractions of the image, but one of {entry.name} does "
                "not fit in it, so they may be centres or corners; give them in pixels"
            )
    return True


def _refuse_corners(source: Path, entries: list[Entry]) -> None:
    """Refuse widths and heights that make sense only as the x and y of a second corner."""
    rows = [
        (*box[:4], *(entry.size or (np.inf, np.inf)), box.area)
        for entry in entries
        for box in entry.boxes
    ]
    starts, sides, sizes, areas = np.hsplit(np.reshape(rows, (-1, 7)), (2, 4, 6))
    fits_as_corners = ((starts < sides) & (sides <= sizes + 2)).all(1)
    leaves_its_image = (starts + sides > 1.02 * sizes + 2).any(1)
    has_area_of_corners = np.isclose(areas[:, 0], (sides - starts).prod(1), rtol=0.01)
    has_area_of_corners &= sides.prod(1) > 1.1 * areas[:, 0]
    is_misfit = leaves_its_image.sum() > len(rows) / 20 or has_area_of_corners.sum() > len(rows) / 2
    if is_misfit and fits_as_corners.mean() > 0.95:
        raise ValueError(
            f"{source}: its boxes do not fit their images or their areas, and all would fit as two "
            "corners (xyxy); give each box as x, y, width, height"
        )


def to_sample(entry: Entry, classes: int, notes: Counter[str]) -> Sample:
    """Convert an entry to a sample with fixed-up pixel boxes. An entry with fractions must have its size."""
    table = np.array([box[:7] for box in entry.boxes], np.float64).reshape(-1, 7)
    shapes = as_column(in_pixels(box.shape, entry.size, entry.relative) for box in entry.boxes)
    boxes = table[:, :4]
    areas = table[:, _AREA]
    if entry.relative and entry.size:
        boxes *= (*entry.size, *entry.size)
        areas[areas <= 1] *= entry.size[0] * entry.size[1]
    is_kept = _fix_boxes(boxes, areas, entry.size, notes)
    shapes = shapes[is_kept & (table[:, _CATEGORY] != EVERY_CLASS)]
    table = table[is_kept]
    is_region = table[:, _CATEGORY] == EVERY_CLASS
    notes["areas that are ignored for every class"] += int(is_region.sum())
    copies = _crowds_of_every_class(table[is_region], classes)
    table = np.concatenate([table[~is_region], copies])
    shapes = as_column([*shapes, *[Shape()] * len(copies)])
    width, height = entry.size or (0, 0)
    return Sample(
        id=entry.id,
        name=entry.path.name if entry.label_file and entry.path else entry.name,
        width=width,
        height=height,
        boxes=table[:, :4].copy(),
        categories=table[:, _CATEGORY].astype(np.int64),
        crowd=table[:, _CROWD] != 0,
        areas=table[:, _AREA].copy(),
        boxes_read=len(entry.boxes),
        path=entry.path,
        upright=entry.upright,
        copies=len(copies),
        verified=entry.verified,
        shapes=shapes if any(shape != Shape() for shape in shapes) else None,
    )


def _crowds_of_every_class(regions: np.ndarray, classes: int) -> np.ndarray:
    """Repeat each ignored region as a crowd of each class, since COCO's crowds have only one."""
    crowds = regions.repeat(classes, 0)
    crowds[:, _CATEGORY] = np.tile(np.arange(classes), len(regions))
    crowds[:, _CROWD] = True
    return crowds


def _fix_boxes(
    boxes: np.ndarray, areas: np.ndarray, size: Size | None, notes: Counter[str]
) -> np.ndarray:
    """Fix the boxes and areas in place, and return a mask of the boxes to keep."""
    sides = boxes[:, 2:]
    notes["boxes drawn backwards, turned round"] += int((sides < 0).any(1).sum())
    boxes[:, :2] += sides.clip(max=0)
    sides[:] = np.abs(sides)
    # A mask's area is at most its box's. A larger one is of something else, such as the image.
    wrong = areas > 1.5 * sides.prod(1) + 16
    notes["areas larger than their box, replaced by the box's"] += int(wrong.sum())
    areas[:] = np.where(wrong | (areas <= 0), sides.prod(1), areas)
    inside, past = clipped_boxes(boxes, size)
    empty = inside[:, 2:].min(1) < 1e-3
    notes["boxes past the edge, scored as they are"] += int((past & ~empty).sum())
    notes["boxes of zero size or outside the image, left out"] += int(empty.sum())
    return ~empty
