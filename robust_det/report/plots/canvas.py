"""Figures that live outside pyplot's global state, in Okabe and Ito's colours for colour-blind readers."""

import base64
import io

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

BLUE = "#0072b2"
VERMILLION = "#d55e00"
GREEN = "#009e73"
ORANGE = "#e69f00"
PINK = "#cc79a7"
SKY = "#56b4e9"
YELLOW = "#f0e442"
GREY = "#666666"


class Canvas(Figure):
    """A figure that shows in Jupyter without `%matplotlib inline`. Photos are JPEG, to stay small."""

    def __init__(self, width: float, height: float, photo: bool = False) -> None:
        super().__init__(figsize=(width, height), dpi=100, layout="constrained")
        FigureCanvasAgg(self)
        self.mime = "image/jpeg" if photo else "image/png"

    def encoded(self, dpi: int = 100) -> bytes:
        buffer = io.BytesIO()
        options = {"quality": 75, "subsampling": 0} if self.mime == "image/jpeg" else {}
        self.savefig(buffer, format=self.mime.removeprefix("image/"), dpi=dpi, pil_kwargs=options)
        return buffer.getvalue()

    def data_address(self, dpi: int) -> str:
        """Return the figure as a URL that a page can embed."""
        return data_address(self.encoded(dpi), self.mime)

    def _repr_mimebundle_(self, **_: object) -> dict[str, bytes]:
        return {self.mime: self.encoded()}


def data_address(contents: bytes, mime: str = "image/jpeg") -> str:
    return f"data:{mime};base64,{base64.b64encode(contents).decode()}"


def literal(text: object, most: int = 48) -> str:
    """Shorten a name and escape it, so that Matplotlib never draws it as mathematics."""
    plain = " ".join(str(text).split())
    return (plain if len(plain) <= most else plain[: most - 1] + "…").replace("$", r"\$")
