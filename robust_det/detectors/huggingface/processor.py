"""Learns how a processor of transformers resizes and selects, by running it. Models and exports share this."""

import copy
from itertools import product
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from PIL import Image

from robust_det.core.options import warn_ignored
from robust_det.core.settings import ModelOptions
from robust_det.ops.resizing import resize

if TYPE_CHECKING:
    from transformers import BaseImageProcessor

# transformers lists no processor for these, and their published weights use that of a relative.
_RELATIVES = {"d_fine": "rt_detr", "rt_detr_v2": "rt_detr", "dab-detr": "conditional_detr"}
_PROBE_SIDE = 80
_SHRUNK_SIDE = 32
_ROUNDING = 1.5  # levels, since a processor may round after each axis


class Resampling(NamedTuple):
    mode: str
    antialias: bool


def listed_processor(model_type: str) -> "BaseImageProcessor":
    """Return the processor that transformers lists for a kind of model, with its defaults."""
    from transformers import CONFIG_MAPPING, IMAGE_PROCESSOR_MAPPING

    try:
        backends = IMAGE_PROCESSOR_MAPPING[CONFIG_MAPPING[_RELATIVES.get(model_type, model_type)]]
    except KeyError:
        raise ValueError(
            f"cannot tell the image processor of {model_type}; pass the pair (model, processor)"
        ) from None
    # Early releases of transformers 5 list a pair, whose second is torchvision's.
    return (backends["torchvision"] if isinstance(backends, dict) else backends[1])()


def resampling_of(processor: "BaseImageProcessor") -> Resampling:
    """Find the filter that the processor resizes with. Its config does not say whether it antialiases."""
    # Away from black and white, where a bicubic filter's overshoot would be clipped.
    levels = np.random.default_rng(0).integers(64, 192, (_PROBE_SIDE, _PROBE_SIDE, 3), np.uint8)
    size = {"height": _SHRUNK_SIDE, "width": _SHRUNK_SIDE}
    theirs = _processed(processor, Image.fromarray(levels), do_resize=True, size=size, do_pad=False)
    image = torch.from_numpy(levels).permute(2, 0, 1).float()
    for mode, antialias in product(("bilinear", "bicubic"), (True, False)):
        if (
            resize(image, theirs.shape[1], theirs.shape[2], mode, antialias) - theirs
        ).abs().max() < _ROUNDING:
            return Resampling(mode, antialias)
    raise ValueError(
        f"the processor's resize (resample={processor.resample}) has no gradient here; "
        "use 2 (bilinear) or 3 (bicubic)"
    )


def processed_size(
    processor: "BaseImageProcessor", height: int, width: int, **settings: bool
) -> tuple[int, int]:
    """Run the processor on a blank image to get its output size, since each rounds and pads differently."""
    pixels = _processed(processor, Image.new("RGB", (width, height)), **settings)
    return pixels.shape[1], pixels.shape[2]


def _processed(
    processor: "BaseImageProcessor", image: Image.Image, **settings: object
) -> torch.Tensor:
    with torch.device("cpu"):
        inputs = processor(images=image, do_normalize=False, do_rescale=False, **settings)
        return torch.as_tensor(inputs["pixel_values"][0])


def statistics_of(processor: "BaseImageProcessor") -> tuple[list[float], list[float]]:
    """Return the mean and std that the processor applies in all, for pixels in [0, 1]."""
    gain = 255 * (processor.rescale_factor if processor.do_rescale else 1)
    mean = processor.image_mean if processor.do_normalize else 0
    std = processor.image_std if processor.do_normalize else 1
    return (np.ravel(mean) / gain).round(9).tolist(), (np.ravel(std) / gain).round(9).tolist()


def detection_count(processor: "BaseImageProcessor", queries: int, labels: int) -> int:
    """Count the detections that the processor keeps of so many queries."""
    try:
        with torch.device("cpu"):
            logits = torch.zeros(1, queries, max(labels, 2))
            outputs = SimpleNamespace(logits=logits, pred_boxes=torch.zeros(1, queries, 4))
            (kept,) = processor.post_process_object_detection(outputs, 0.0, torch.ones(1, 2))
    except AttributeError as error:
        raise ValueError(
            f"{type(processor).__name__} does not find boxes from logits and pred_boxes alone "
            f"({error}); wrap the model in a robust_det.Adapter (docs/extend.md)"
        ) from None
    return len(kept["scores"])


def canvas_of(processor: "BaseImageProcessor") -> dict[str, int]:
    """Return the size that the processor pads every image to, or nothing if it has none."""
    if not getattr(processor, "do_pad", False):
        return {}
    return sides_of(getattr(processor, "pad_size", None))


def sides_of(size: dict | None) -> dict[str, int]:
    return {name: side for name, side in dict(size or {}).items() if side}


def with_sizes(processor: "BaseImageProcessor", options: ModelOptions) -> "BaseImageProcessor":
    """Return a copy of the processor that follows `min_size` and `max_size`."""
    processor = copy.deepcopy(processor)
    min_size = options.min_size
    max_size = options.max_size
    if not (min_size or max_size):
        return processor
    if not processor.do_resize:
        warn_ignored("min_size" if min_size else "max_size", "the processor does not resize")
        return processor
    size = sides_of(processor.size)
    canvas = canvas_of(processor)
    if canvas:  # it scales with the image, which then fills as much of it as in training
        factor = _factor(sorted(size.values()), min_size, max_size)
        size = {name: round(side * factor) for name, side in size.items()}
        canvas = {name: round(side * factor) for name, side in canvas.items()}
    elif "shortest_edge" in size:
        size["shortest_edge"] = min_size or size["shortest_edge"]
        size["longest_edge"] = max_size or size.get("longest_edge", 1333)
        if min_size and max_size and min_size > max_size:
            warn_ignored("min_size", "it is over max_size")
    else:
        size = dict.fromkeys(size, min_size or max_size or 0)
        if min_size and max_size and min_size != max_size:
            warn_ignored("max_size", "min_size sets both sides for this processor")
    changes = {"size": size, "pad_size": canvas or None}
    return type(processor).from_dict(processor.to_dict() | changes)


def _factor(sides: list[int], min_size: int | None, max_size: int | None) -> float:
    """Return the largest scale that keeps the ascending `sides` within the limits."""
    factors = {"min_size": (min_size or 0) / sides[0], "max_size": (max_size or 0) / sides[-1]}
    factor = min(filter(None, factors.values()))
    for option, wanted in factors.items():
        if wanted > factor * 1.01:
            warn_ignored(option, "the canvas keeps its shape and the other limit is tighter")
    return factor
