"""Matplotlib figures that live outside pyplot's global state."""

import io
from typing import Literal

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from robust_det.report.plots.styles import Dashes


class Canvas(Figure):
    """A figure that shows in Jupyter without `%matplotlib inline`. Photos are JPEG, to stay small."""

    def __init__(self, width: float, height: float, photo: bool = False) -> None:
        super().__init__(figsize=(width, height), dpi=100, layout="constrained")
        FigureCanvasAgg(self)
        self.mime = "image/jpeg" if photo else "image/png"

    def freeze_layout(self) -> None:
        """Place the panels now, and not again each time that the figure is drawn."""
        if engine := self.get_layout_engine():
            engine.execute(self)
        self.set_layout_engine(None)

    def encoded(self, dpi: int = 100) -> bytes:
        buffer = io.BytesIO()
        options = {"quality": 75, "subsampling": 0} if self.mime == "image/jpeg" else {}
        self.savefig(buffer, format=self.mime.removeprefix("image/"), dpi=dpi, pil_kwargs=options)
        return buffer.getvalue()

    def _repr_mimebundle_(self, **_: object) -> dict[str, bytes]:
        return {self.mime: self.encoded()}


def line_style(dashes: Dashes) -> Literal["-"] | tuple[int, Dashes]:
    return (0, dashes) if dashes else "-"


def literal(text: str) -> str:
    """Escape a name, so that Matplotlib never draws it as mathematics."""
    return text.replace("$", r"\$")
