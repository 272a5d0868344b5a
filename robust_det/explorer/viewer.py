"""The history, and the pictures of any two of its entries. Each picture carries its own title."""

import html
from dataclasses import dataclass
from functools import lru_cache

import ipywidgets as widgets
import numpy as np

from robust_det.core.instances import CONFIDENT, Instances
from robust_det.core.messages import counted, printable
from robust_det.core.specs import format_eps
from robust_det.explorer.controls import row, text
from robust_det.explorer.photos import Photo
from robust_det.explorer.steps import Frame, detect
from robust_det.explorer.trial import Trial
from robust_det.metrics.outcomes import Baseline, confident
from robust_det.report import answer
from robust_det.report.plots.canvas import Canvas
from robust_det.report.plots.marks import Names
from robust_det.report.plots.pictures import plot_change, plot_detections, plot_heat, plot_outcomes

_DPI = 130
_LONGEST_NAME = 24  # letters of a photo's name, in the history
_PICTURE = {"width": "100%", "margin": "0", "object_fit": "contain", "object_position": "top"}
_CLEAN = 0  # in both lists; the trials count from 1


@dataclass(frozen=True, eq=False)
class Preview:
    """A photo before any attack."""

    photo: Photo
    detections: Instances[np.ndarray]
    defense: str | None
    truth: Instances[np.ndarray] | None = None  # of the trial that it is shown beside

    @property
    def title(self) -> str:
        defended = f", defense {self.defense}" if self.defense else ""
        return f"{self.photo.name}, not attacked{defended}"


class Pane:
    def __init__(self) -> None:
        self.title = widgets.HTML()
        self.remark = widgets.HTML()
        self.picture = widgets.Image(format="jpeg", layout=_PICTURE)
        # The heading takes the spare height, which keeps the two pictures level.
        heading_layout = {"flex": "1 1 auto", "justify_content": "flex-end"}
        heading = widgets.VBox([self.title, self.remark], layout=heading_layout)
        self.widget = widgets.VBox([heading, self.picture])
        self.shown: tuple[object, ...] = ()  # all that the present picture was drawn from

    def show(self, figure: Canvas, title: str, remark: str) -> None:
        self.picture.value = figure.encoded(_DPI)
        self.title.value = text(title, "font-weight: bold")
        self.remark.value = text(remark)


class Viewer:
    def __init__(self, history: list[Trial], classes: Names) -> None:
        self._history = history
        self._classes = classes
        self.preview: Preview | None = None
        self._previous_trial: Trial | None = None
        wide = {"width": "99%"}
        lazy = {"continuous_update": False}
        self.chosen = widgets.Select(description="History", rows=4, layout=wide)
        self.beside = widgets.Dropdown(description="Beside it", layout=wide)
        self.view = widgets.ToggleButtons(options=["Boxes", "Perturbation", "Gradient"])
        self.view.style.button_width = "110px"
        self.threshold = widgets.FloatSlider(CONFIDENT, min=0.05, max=0.95, step=0.05, **lazy)
        self.threshold.description = "Score from"
        self.step = widgets.IntSlider(0, 0, 0, description="Step", readout=False, **lazy)
        self.large = widgets.Checkbox(description="Large", indent=False)
        self.large.layout = {"width": "70px", "margin": "2px 2px 2px 24px"}
        self.left = Pane()
        self.right = Pane()
        self.code = widgets.HTML()
        self.inputs = self.chosen, self.beside, self.view, self.threshold, self.step, self.large
        panes = row(self.left.widget, self.right.widget)
        panes.layout.justify_content = "space-between"
        panes.layout.align_items = "stretch"
        display = row(self.view, self.threshold, self.step, self.large)
        self.widget = widgets.VBox([panes, display, self.chosen, self.beside])
        self._list_history()

    @property
    def trial(self) -> Trial | None:
        return self._history[self.chosen.value - 1] if self.chosen.value else None

    @property
    def clean(self) -> Preview:
        """The chosen entry's photo, before any attack."""
        assert self.preview is not None
        return _before(self.trial) if self.trial else self.preview

    def show_photo(self, preview: Preview) -> None:
        self.preview = preview
        self.chosen.value = _CLEAN
        self.beside.value = _CLEAN

    def show_latest(self) -> None:
        self._list_history()
        self.chosen.value = len(self._history)

    def draw(self) -> None:
        """Draw whatever has changed. Only a step that is shown for the first time costs a prediction."""
        self._follow_chosen_trial()
        trial = self.trial
        beside = self.beside.value
        if trial is None or beside == _CLEAN:
            self._draw_photo(self.left, self.clean)
        else:
            self._draw_trial(self.left, beside, len(self._history[beside - 1].frames))
        if trial is not None:
            self._draw_trial(self.right, self.chosen.value, self.step.value)
        for pane in (self.left, self.right):
            pane.widget.layout.width = "100%" if self.large.value else "49%"
            pane.picture.layout.max_height = None if self.large.value else "50vh"
        self.right.widget.layout.display = None if trial else "none"
        self.code.value = _code(trial) if trial else ""

    def _follow_chosen_trial(self) -> None:
        """Show a newly chosen trial at its last step. One of another photo ends the comparison."""
        trial = self.trial
        previous = self._previous_trial
        if trial is previous:
            return
        if trial and previous and trial.photo.name != previous.photo.name:
            self.beside.value = _CLEAN
        self._previous_trial = trial
        self.step.max = len(trial.frames) if trial else 0
        self.step.value = self.step.max

    def enable(self, enabled: bool) -> None:
        for widget in self.inputs:
            widget.disabled = not enabled
        if enabled:
            trial = self.trial
            self.beside.disabled = self.view.disabled = trial is None
            self.step.disabled = not (trial and trial.frames)
            compares = trial is not None and self.beside.value != _CLEAN
            self.threshold.disabled = compares and self.view.value != "Boxes"

    def _list_history(self) -> None:
        numbered = list(enumerate(self._history, 1))
        entries = [(_entry(number, trial), number) for number, trial in reversed(numbered)]
        beside = self.beside.value or _CLEAN
        self.chosen.options = [*entries, ("The chosen photo, not attacked", _CLEAN)]
        self.beside.options = [("Its clean photo", _CLEAN), *entries]
        self.chosen.value = _CLEAN
        self.beside.value = beside

    def _draw_photo(self, pane: Pane, preview: Preview) -> None:
        threshold = round(self.threshold.value, 2)
        if pane.shown == (key := (preview, threshold)):
            return
        photo = preview.photo
        detections = preview.detections
        if (truth := preview.truth) is None:
            figure = plot_detections(
                photo.image, detections, classes=self._classes, threshold=threshold
            )
        else:
            before = Baseline.of(confident(detections, threshold), truth)
            figure = plot_outcomes(
                photo.image, before, detections, truth, photo.labels, self._classes, threshold
            )
        pane.show(figure, preview.title, _about_objects(preview))
        pane.shown = key

    def _draw_trial(self, pane: Pane, number: int, position: int) -> None:
        trial = self._history[number - 1]
        threshold = round(self.threshold.value, 2)
        if pane.shown == (key := (trial, position, self.view.value, threshold)):
            return
        # The slider's last position is the result, and each earlier one a recorded frame.
        is_result = position == len(trial.frames)
        result = Frame(0, trial.attacked, trial.moved, detections=trial.after)
        frame = result if is_result else trial.frames[position]
        remark = _about_result(trial) if is_result else f"At step {frame.step}, on the way."
        if self.view.value == "Perturbation":
            figure = plot_change(trial.clean, frame.image)
        elif self.view.value == "Gradient":
            figure = _plot_gradient(trial.frames[-1] if is_result and trial.frames else frame)
        else:
            figure = _plot_boxes(trial, frame, threshold)
        pane.show(figure, f"{number}. {trial.photo.name}, {trial.settings}", remark)
        pane.shown = key


@lru_cache(1)  # the same object, so that its picture is not drawn again
def _before(trial: Trial) -> Preview:
    return Preview(trial.photo, trial.before, trial.settings.defense, trial.truth)


def _entry(number: int, trial: Trial) -> str:
    """Write a line of the history. The figures come first, since a menu cuts off a line's end."""
    name = trial.photo.name
    if len(name) > _LONGEST_NAME:  # names tend to differ at the end
        name = "…" + name[-_LONGEST_NAME:]
    figures = ", ".join(filter(None, [trial.effect, answer.short_grade(trial.row)]))
    return printable(f"{number}. {figures} | {trial.settings} | {name}")


def _plot_boxes(trial: Trial, frame: Frame, threshold: float) -> Canvas:
    if frame.detections is None:
        frame.detections = detect(frame.image, trial.detector)
    before = Baseline.of(confident(trial.before, threshold), trial.truth)
    truth = trial.truth
    if frame.moved is not None:
        before = before.with_every_object(frame.moved)
        truth = frame.moved
    labels = trial.photo.labels
    return plot_outcomes(
        frame.image, before, frame.detections, truth, labels, trial.classes, threshold
    )


def _plot_gradient(frame: Frame) -> Canvas:
    if frame.heat is None:
        return plot_heat(frame.image, None, "No gradient was recorded for this attack")
    title = f"Size of the gradient at step {frame.step}, as a share of the largest"
    return plot_heat(frame.image, frame.heat, title)


def _about_result(trial: Trial) -> str:
    def shown(name: str, value: float | str) -> str:
        if isinstance(value, str):
            return value
        if name in ("eps", "max_eps"):
            return format_eps(value)
        return f"{value:.0f}" if value % 1 == 0 else f"{value:.3g}"

    parameters = ", ".join(
        f"{name} {shown(name, value)}" for name, value in trial.parameters.items()
    )
    return f"{trial.harm}\n{parameters}".strip()


def _about_objects(preview: Preview) -> str:
    if (truth := preview.photo.truth) is not None:
        return f"It has {counted(len(truth), 'labelled objects')}."
    if preview.defense or (preview.detections.scores >= CONFIDENT).any():
        return f"It has no labels. The undefended model's detections from {CONFIDENT} up stand in."
    return "The model finds nothing here, so there is nothing to lose. Try the objective fabricate."


def _code(trial: Trial) -> str:
    recipe = trial.recipe
    command = recipe.command or "# No command can name all of this, which was built in Python."
    style = "white-space: pre-wrap; line-height: 1.4; user-select: all; padding: 6px; margin: 4px 0"
    style += "; background: var(--jp-layout-color2, #eee); word-break: normal"
    blocks = (
        f'<pre style="{style}">{html.escape(code)}</pre>' for code in (recipe.python, command)
    )
    return text("After Save, either of these repeats it:") + "".join(blocks)
