"""Lists image files, and decodes them to 8-bit RGB."""

import os
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from robust_det.data.text import check_file, reading

MAX_PIXELS = 100_000_000
MAX_IMAGE_BYTES = 1 << 30
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp"}
SUFFIXES |= {".tif", ".tiff", ".gif", ".ppm", ".pgm"}
VIDEOS = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"}
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    check_file(path, MAX_IMAGE_BYTES)
    try:
        with warnings.catch_warnings():
            # Pillow warns of sizes under our limit, and of odd EXIF.
            warnings.simplefilter("ignore")
            with _pillow_open(path) as picture, reading(path):
                if picture.width * picture.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield picture
    except Image.DecompressionBombError:
        raise ValueError(
            f"{path} has over {MAX_PIXELS:,} pixels, which is the limit; tile it or scale it down"
        ) from None
    except (OSError, SyntaxError, EOFError) as error:
        raise ValueError(
            f"{path} is not a readable image ({error}); replace it or remove it"
        ) from None


def _pillow_open(path: Path) -> Image.Image:
    # Ultralytics replaces Image.open with a function that installs a package on a bad file.
    patched = getattr(Image.open, "__globals__", {})
    return patched.get("_image_open", Image.open)(path, formats=_FORMATS)


class ImageFacts(NamedTuple):
    size: tuple[int, int]  # the width and height, once upright
    is_turned: bool  # by its EXIF tag
    peak: int  # as `peak_of_16_bits` gives it


def inspect_image(path: Path) -> ImageFacts:
    """Check that a file decodes, and return what its labels are checked against."""
    with _opened(path) as picture:
        peak = peak_of_16_bits(picture)
        turned = is_turned(picture)
        size = picture.size[::-1] if turned else picture.size
        picture.draft(None, (8, 8))  # a JPEG is still read to its end, in a fraction of the time
        rgb_pixels(picture.crop((0, 0, 1, 1)), upright=False)  # which decodes all of it
        # Pillow turns a TIFF itself.
        return ImageFacts(picture.size if picture.format == "TIFF" else size, turned, peak)


def peak_of_16_bits(picture: Image.Image) -> int:
    """Return the highest value of an image with 16 bits, or 0 for any other."""
    if picture.mode.startswith("I"):
        return int(np.asarray(picture).max())
    # Of 16-bit colour Pillow keeps the upper byte, and only the tiles of an unread file tell.
    if re.search(r";16[BLN]", str(getattr(picture, "tile", ""))):
        return int(np.asarray(picture.convert("RGB")).max()) << 8 | 255
    return 0


def check_16_bits(source: object, peak: float) -> None:
    """Refuse a set whose highest 16-bit value shows that it uses 14 bits or fewer."""
    if 0 < peak < 1 << 14:
        raise ValueError(
            f"{source}: its images have 16 bits, but no value is over {peak:.0f} of 65535, so they would be "
            "nearly black. Scale them to 8 or 16 bits in the way that the model was trained on"
        )


def is_turned(picture: Image.Image) -> bool:
    """Check whether the EXIF tag rotates the image by 90 degrees."""
    return picture.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)


def read_pixels(path: Path, upright: bool = True) -> np.ndarray:
    """Read an image file as (H, W, 3) uint8.

    Args:
        path: a JPEG, PNG, BMP, WebP, TIFF, GIF or PPM file.
        upright: whether to apply its EXIF rotation.

    Examples:
        >>> height, width, _ = read_pixels(Path("cat.jpg")).shape
    """
    with _opened(path) as picture:
        return rgb_pixels(picture, upright)


def read_opacity(path: Path) -> np.ndarray:
    """Return an image file's alpha channel as (H, W) uint8, which is 255 if it has none."""
    with _opened(path) as picture:
        return np.asarray(ImageOps.exif_transpose(picture).convert("RGBA"))[..., 3]


def rgb_pixels(picture: Image.Image, upright: bool) -> np.ndarray:
    """Convert an image to 8-bit RGB. Transparency is dropped, as in torchvision and OpenCV."""
    picture = ImageOps.exif_transpose(picture) if upright else picture
    if picture.mode == "F":
        raise ValueError("its pixels are floats of unknown range; save it with 8 or 16 bits")
    if picture.mode.startswith("I"):  # Pillow's own conversion would clip 16 bits at 255
        levels = np.asarray(picture).clip(0, 65535) / 257
        picture = Image.fromarray(np.rint(levels).astype(np.uint8))
    return np.asarray(picture.convert("RGB"))


def files_under(folder: Path, suffixes: Collection[str], depth: int = 8) -> list[Path]:
    """List a folder's files in sorted order, or a file itself, if they have one of these suffixes.

    Hidden files, macOS leftovers and this package's run folders are skipped.
    """
    if os.path.isfile(folder):  # noqa: PTH113 - Path.is_file raises on a name too long
        return [folder] if folder.suffix.lower() in suffixes else []
    files = []
    visited = set()
    for here, folders, names in os.walk(folder, followlinks=True):
        place = Path(here)
        is_run = "run.json" in names and "records" in folders and place != folder
        if is_run or place.resolve() in visited:
            folders.clear()
            continue
        visited.add(place.resolve())
        deeper = len(place.relative_to(folder).parts) < depth
        visible = (name for name in folders if not name.startswith((".", "__MACOSX")))
        folders[:] = sorted(visible) if deeper else []
        wanted = (name for name in names if name.lower().endswith(tuple(suffixes)))
        files += [place / name for name in wanted if not name.startswith(".")]
    return sorted(files)


def portable(name: str) -> PurePosixPath:
    """Parse a path that was written on any operating system."""
    return PurePosixPath(name.strip().replace("\\", "/"))


def image_stem(name: str) -> str:
    """Return a written path's last part, without the extension if that is an image's."""
    path = portable(name)
    return path.stem if path.suffix.lower() in SUFFIXES else path.name
