"""Parses `--onnx-input`, and prepares an image as the ONNX graph expects it."""

from dataclasses import dataclass, replace

from torch import Tensor
from torch.nn import functional as F

from robust_det.core.specs import parse_number
from robust_det.detectors.boxes import Fitted
from robust_det.detectors.transform import normalize, round_up
from robust_det.ops.resizing import resize

Sides = tuple[int, int]  # height, width

UNITS = {
    "0-1": ((0.0,), (1.0,)),
    "0-255": ((0.0,), (1 / 255,)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}
FITS = ("as-is", "stretch", "letterbox", "corner", "within")
_SWITCHES = ("bgr", "antialias", "bicubic")
_GREY = 114 / 255


@dataclass(frozen=True)
class Input:
    """How a graph takes its image. None means unknown. `mean` and `std` are for RGB in [0, 1]."""

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    fit: str | None = None
    size: Sides | None = None  # for "within", the shorter side and the most for the longer
    stride: int = 0  # a letterbox may end at the next multiple of this
    multiple: int = 1  # "within" rounds each side down to a multiple of this
    bgr: bool = False
    antialias: bool = False
    bicubic: bool = False

    def told(self, spec: str) -> "Input":
        """Return a copy with the settings in `spec`, the value of `--onnx-input`, applied."""
        told = self
        for word in filter(None, spec.lower().replace(" ", "").split(",")):
            name, _, values = word.partition("=")
            if word in UNITS:
                told = replace(told, mean=UNITS[word][0], std=UNITS[word][1])
            elif word in FITS:
                told = replace(told, fit=word)
            elif word in _SWITCHES:
                told = replace(told, **{word: True})  # type: ignore[arg-type]
            elif name in ("mean", "std") and values.count(":") in (0, 2):
                numbers = tuple(map(parse_number, values.split(":")))
                told = replace(told, **{name: numbers})  # type: ignore[arg-type]
            else:
                known = ", ".join([*UNITS, "mean=R:G:B", "std=R:G:B", *FITS, *_SWITCHES])
                raise ValueError(
                    f"--onnx-input has {word!r}; its words are {known} (see docs/onnx.md)"
                )
        if min(told.std or [1]) <= 0 or max(told.mean or [0]) > 1:
            raise ValueError("--onnx-input's mean and std are for pixels in [0, 1]; divide by 255")
        return told

    def __str__(self) -> str:
        named = (name for name, pair in UNITS.items() if pair == (self.mean, self.std))
        mean = ":".join(f"{number:g}" for number in self.mean or ())
        std = ":".join(f"{number:g}" for number in self.std or ())
        flags = [name for name in _SWITCHES if getattr(self, name)]
        words = ",".join([next(named, f"mean={mean},std={std}"), str(self.fit), *flags])
        if self.size is None or self.fit == "as-is":
            return words
        first, second = self.size
        if self.fit == "within":
            return f"{words} {first} to {second}"
        return f"{words} at {second}x{first}"

    def resize(self, image: Tensor) -> Tensor:
        mode = "bicubic" if self.bicubic else "bilinear"
        return resize(image, *self.resized_size(*image.shape[1:]), mode, self.antialias)

    def fitted(self, image: Tensor) -> Fitted:
        """Resize, pad and normalise an image."""
        pixels = self.resize(image)
        size = pixels.shape[1], pixels.shape[2]
        padded_height, padded_width = self.padded_size(size)
        rows = padded_height - size[0]
        columns = padded_width - size[1]
        top = left = 0
        if self.fit == "letterbox":
            top = rows // 2
            left = columns // 2
        if rows or columns:
            pixels = F.pad(pixels, (left, columns - left, top, rows - top), value=_GREY)
        if (self.mean, self.std) != UNITS["0-1"]:
            pixels = normalize(pixels, list(self.mean or [0]), list(self.std or [1]))
        if self.bgr:
            pixels = pixels.flip(0)
        return Fitted(pixels, image.shape[1:], size, (top, left))

    def padded_size(self, resized: Sides) -> Sides:
        """Return the size of the graph's input for a resized image."""
        if self.size is None or self.fit not in ("letterbox", "corner"):
            return resized
        if self.stride:
            return round_up(resized[0], self.stride), round_up(resized[1], self.stride)
        return self.size

    def resized_size(self, height: int, width: int) -> Sides:
        if self.size is None or self.fit == "as-is":
            return height, width
        if self.fit == "stretch":
            return self.size
        if self.fit == "within":
            # Rounded as by the image processors of transformers.
            short, long = sorted([height, width])
            exact = min(self.size[0], self.size[1] * short / long)
            sides = short, long
            if round(exact) != short:
                sides = round(exact), int(exact * long / short)
            short, long = (max(side - side % self.multiple, 1) for side in sides)
            return (long, short) if width < height else (short, long)
        scale = min(self.size[0] / height, self.size[1] / width)
        return max(round(height * scale), 1), max(round(width * scale), 1)
