"""Checks and fixes what a reader parsed, the same way for every format."""

from collections import Counter
from pathlib import Path

import numpy as np

from robust_det.core.messages import counted, listed, tracked
from robust_det.core.settings import DataOptions
from robust_det.data.annotations import Sample, clipped_boxes
from robust_det.data.dataset import Dataset, first
from robust_det.data.images import SUFFIXES, files_under, inspect_image
from robust_det.data.locate import MOVED
from robust_det.data.reader import EVERY_CLASS, Entry, Parsed, Size

_SHOWN = 5


class _UnreadableError(ValueError):
    """An image that is not there, or does not decode."""


def assemble(parsed: Parsed, request: DataOptions) -> Dataset:
    """Build a checked data set. Without `with_images`, images are opened only if a size is needed."""
    source, entries, notes = parsed.source, parsed.entries, parsed.notes
    if not entries:
        raise ValueError(f"{source} holds no images; check the path")
    chosen = first(entries, request.limit)
    if _are_fractions(source, entries):
        for entry in chosen:
            entry.relative = True
            notes["boxes given as fractions of the image, scaled to pixels"] += len(entry.boxes)
    opens = request.with_images or any(each.relative and not each.size for each in chosen)
    if opens and parsed.locator:
        parsed.locator.locate([entry.name for entry in entries if entry.path is None])
    samples, skipped, problems = [], [], list[ValueError]()
    for entry in tracked(chosen, len(chosen), "checking", "images"):
        try:
            if opens:
                _check_image(entry, parsed, request)
            samples.append(to_sample(entry, len(parsed.classes), notes))
            notes[entry.note] += bool(entry.note)
        except ValueError as error:
            if request.skip_unreadable and isinstance(error, _UnreadableError):
                skipped.append((entry.name, error))
            else:
                problems.append(error)
    if problems or not samples:
        problems = problems or [error for _, error in skipped]
        raise _refusal(source, problems, len(chosen))
    if parsed.may_be_corners:
        _refuse_corners(source, samples)
    if parsed.paired:
        del notes[MOVED]
        for sample in samples:
            sample.name = sample.path.name if sample.path else sample.name
    if parsed.unlisted and request.limit is None:
        notes[parsed.unlisted] = _unlisted(entries)
    return Dataset(
        str(source),
        samples,
        parsed.classes,
        parsed.category_ids,
        +notes,  # without the zero counts
        unused_ids=parsed.unused_ids,
        ordered=parsed.ordered,
        unscorable=parsed.unscorable,
        caveats=(*parsed.caveats, *_skipped_note([name for name, _ in skipped], len(chosen))),
    )


def _refusal(source: Path, problems: list[ValueError], count: int) -> ValueError:
    lines = "".join(f"\n  {problem}" for problem in problems[:_SHOWN])
    if len(problems) > _SHOWN:
        lines += f"\n  and {len(problems) - _SHOWN} more"
    if len(problems) < count and any(isinstance(each, _UnreadableError) for each in problems):
        lines += "\n--skip-unreadable leaves out those that are missing or do not decode."
    which = f"{len(problems)} of the {count} images" if count > 1 else "the image"
    return ValueError(f"{which} in {source} cannot be used:{lines}")


def _skipped_note(names: list[str], count: int) -> list[str]:
    if not names:
        return []
    shown = listed(names, _SHOWN)
    return [f"Left out as missing or unreadable, {len(names)} of {count} images: {shown}."]


def _unlisted(entries: list[Entry]) -> int:
    """Count the images that are in the data set's folders, but are not part of it."""
    used = {entry.path for entry in entries if entry.path}
    homes = {path.parent for path in used}
    return len({path for home in homes for path in files_under(home, SUFFIXES, depth=0)} - used)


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


def _refuse_corners(source: Path, samples: list[Sample]) -> None:
    """Refuse widths and heights that fit the images only as the x and y of a second corner."""
    rows = [(*box, each.width, each.height) for each in samples for box in each.boxes]
    starts, sides, sizes = np.hsplit(np.array(rows).reshape(-1, 6), 3)
    fit_as_corners = ((starts >= 0) & (starts < sides) & (sides <= sizes + 1)).all()
    is_far_past_edge = (starts + sides > 1.1 * sizes).any(1)
    if fit_as_corners and is_far_past_edge.sum() > len(rows) / 20:
        raise ValueError(
            f"{source}: many of its boxes leave their image, and all would fit as two corners; "
            "give each box as x, y, width, height"
        )


def _check_image(entry: Entry, parsed: Parsed, request: DataOptions) -> None:
    """Check that the entry's image decodes, and fill in its path and size."""
    locator, notes = parsed.locator, parsed.notes
    if locator is None:  # the images are in memory
        return
    try:
        is_written = entry.path is None
        entry.path = entry.path or locator.path(entry.name)
        width, height, turned = inspect_image(entry.path)
    except (OSError, ValueError) as error:
        why = ". Its boxes are fractions, so give the image, or state its width and height"
        raise _UnreadableError(f"{error}{'' if request.with_images else why}") from None
    if is_written and (note := locator.note(entry.name)):
        notes[note] += 1
    if turned and entry.size == (height, width) != (width, height):
        entry.upright = False
        notes["images labelled without their EXIF rotation, read unrotated"] += 1
    elif entry.size and entry.size != (width, height):
        raise ValueError(
            f"{entry.path} is {width}x{height}, but its labels are for "
            f"{entry.size[0]}x{entry.size[1]}; use the original images, or export the labels again"
        )
    else:
        entry.size = width, height
        notes["images turned upright by their EXIF tag"] += turned


def to_sample(entry: Entry, classes: int, notes: Counter[str]) -> Sample:
    """Convert an entry to a sample with fixed-up pixel boxes. An entry with fractions must have its size."""
    rows = [(*box[:6], box.area or 0) for box in entry.boxes]
    table = np.array(rows, np.float64).reshape(-1, 7)
    boxes, areas = table[:, :4], table[:, 6]
    if entry.relative and entry.size:
        boxes *= (*entry.size, *entry.size)
        areas[areas <= 1] *= entry.size[0] * entry.size[1]
    table = table[_fix_boxes(boxes, areas, entry.size, notes)]
    regions = table[table[:, 4] == EVERY_CLASS]
    notes["areas that are ignored for every class"] += len(regions)
    copies = regions.repeat(classes, 0)  # COCO's crowds have one class each
    copies[:, 4], copies[:, 5] = np.tile(np.arange(classes), len(regions)), True
    table = np.concatenate([table[table[:, 4] != EVERY_CLASS], copies])
    width, height = entry.size or (0, 0)
    return Sample(
        id=entry.id,
        name=entry.name,
        width=width,
        height=height,
        boxes=table[:, :4].copy(),
        categories=table[:, 4].astype(np.int64),
        crowd=table[:, 5] != 0,
        areas=table[:, 6].copy(),
        boxes_read=len(rows),
        path=entry.path,
        upright=entry.upright,
        copies=len(copies),
        verified=entry.verified,
    )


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
    areas[wrong | (areas <= 0)] = sides[wrong | (areas <= 0)].prod(1)
    inside, past = clipped_boxes(boxes, size)
    empty = inside[:, 2:].min(1) < 1e-3
    notes["boxes past the edge, scored as they are"] += int((past & ~empty).sum())
    notes["boxes of zero size or outside the image, left out"] += int(empty.sum())
    return ~empty
