"""Figures that live outside pyplot's global state, in Okabe and Ito's colours for colour-blind readers."""

import io

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

BLUE, VERMILLION, GREEN, ORANGE, PINK, SKY, YELLOW = (
    *("#0072b2", "#d55e00", "#009e73", "#e69f00"),
    *("#cc79a7", "#56b4e9", "#f0e442"),
)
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

    def _repr_mimebundle_(self, **_: object) -> dict[str, bytes]:
        return {self.mime: self.encoded()}


def literal(text: object, most: int = 48) -> str:
    """Shorten a name and escape it, so that Matplotlib never draws it as mathematics."""
    plain = " ".join(str(text).split())
    return (plain if len(plain) <= most else plain[: most - 1] + "…").replace("$", r"\$")
