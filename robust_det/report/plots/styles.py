"""The colours and labels of all pictures. The colours are Okabe and Ito's, for colour-blind readers."""

import base64

from robust_det.core.messages import printable
from robust_det.runs.sharing import without_folders

BLUE = "#0072b2"
VERMILLION = "#d55e00"
GREEN = "#009e73"
ORANGE = "#e69f00"
PINK = "#cc79a7"
SKY = "#56b4e9"
YELLOW = "#f0e442"
GREY = "#666666"

Dashes = tuple[int, ...]  # the lengths of strokes and gaps, in line widths

# Each kind of box has its own colour and dashes, so that colour is never the only sign.
BOX_STYLES: dict[str, tuple[str, Dashes]] = {
    "kept": (SKY, ()),
    "vanished": (YELLOW, (4, 2)),
    "mislabelled": (PINK, (5, 1, 1, 1)),
    "mislocalised": (ORANGE, (1, 1)),
    "fabricated": (VERMILLION, ()),
    "false when clean": ("#ffffff", (2, 2)),
    "other false positive": (VERMILLION, (1, 2)),
    "unlabelled class": (VERMILLION, (6, 2)),
    "newly found": (GREEN, ()),
    "ignored": ("#cccccc", ()),
}


def shortened(name: str, most: int) -> str:
    """Return a user's name as one short line, without the folders of a path."""
    line = " ".join(without_folders(printable(name)).split())
    return line if len(line) <= most else line[: most - 1] + "…"


def data_address(contents: bytes, mime: str = "image/jpeg") -> str:
    """Return a picture as a URL that a page can embed."""
    return f"data:{mime};base64,{base64.b64encode(contents).decode()}"
