"""Connects the widgets. One thread does all the work, so that the kernel can respond to Stop."""

import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import ipywidgets as widgets

from robust_det.core import defaults
from robust_det.core.instances import CONFIDENT
from robust_det.core.messages import USER_ERRORS
from robust_det.core.options import warn_ignored
from robust_det.evaluation.access import default_attack
from robust_det.explorer.controls import Controls, row, text, without_flags
from robust_det.explorer.interrupts import stop_event
from robust_det.explorer.photos import Album
from robust_det.explorer.settings import SHARED, Models, Settings, main_task, spec_of
from robust_det.explorer.steps import Stopped, detect
from robust_det.explorer.trial import Trial, nothing_to_turn, run_trial
from robust_det.explorer.upload import Upload
from robust_det.explorer.viewer import Preview, Viewer
from robust_det.metrics.outcomes import Baseline, confident
from robust_det.runs.schema import Target

_DOUBLE_CLICK = 0.6  # seconds


class Explorer:
    """What `explore` returns. It shows itself as a cell's last line.

    `history` is the list of each finished attack's `Trial`, oldest first.

    Args:
        models, album, attacks: what `explore` makes of its arguments.

    Examples:
        >>> explorer = explore(detector)
        >>> explorer.run("cat.jpg", "apgd", objective="vanish").plot()
    """

    def __init__(self, models: Models, album: Album, attacks: Sequence[object]) -> None:
        self._models = models
        self._album = album
        self._source = models.source.name if models.source else None
        self._used: Collection[str] = SHARED
        self._objective: str | None = None  # as it was at the last check
        self._history: list[Trial] = []
        self._drawn: Trial | None = None
        self._worker = ThreadPoolExecutor(1, "explorer")
        self._stop = stop_event()
        self._running = False
        self._clicked = -_DOUBLE_CLICK

        self._photo = widgets.Dropdown(options=self._album.names, description="Photo")
        self._upload = Upload(partial(self._later, self._add_upload), self._complain)
        first_attack = default_attack(models.detector, models.source)
        self._controls = Controls(attacks, album.class_options, self._source, first_attack)
        self._viewer = Viewer(self._history, album.classes)
        self._attack_button = widgets.Button(description="Attack", button_style="primary")
        self._stop_button = widgets.Button(description="Stop")
        self._save_button = widgets.Button(description="Save")
        self._bar = widgets.IntProgress(layout={"display": "none"})
        self._status = widgets.HTML(layout={"flex": "1 1 260px"})
        self._widget = self._laid_out()

        self._show_photo()
        self._reported(self._check_attack)
        self._refresh()
        self._connect()

    @property
    def history(self) -> list[Trial]:
        return list(self._history)

    def run(
        self,
        photo: str,
        attack: str | Callable[..., object] | None = None,
        *,
        eps: str | float | None = None,
        steps: int | None = None,
        objective: str | None = None,
        defense: str | None = None,
        on_source: bool = True,
    ) -> Trial:
        """Do what the Attack button does, and wait for it.

        Args:
            photo: its name in the list.
            attack: a spec such as "apgd:restarts=2", or your own class or function. By default, the
                one that `evaluate` would choose.
            eps, steps, objective, defense: each as the command line's flag takes it.
            on_source: whether it is crafted on the source model, where `explore` got one.

        Examples:
            >>> explore(detector).run("cat.jpg", "pgd", eps="4/255", defense="jpeg:quality=50")
        """
        source = self._source if on_source else None
        source_model = self._models.source if on_source else None
        attack = attack or default_attack(self._models.detector, source_model, objective)
        settings = Settings(spec_of(attack), eps, steps, objective, defense, source)
        self._stop.clear()
        try:
            trial = self._worker.submit(self._attack, photo, settings).result()
        except KeyboardInterrupt:
            self._stop.set()
            raise
        for name in SHARED:
            if getattr(settings, name) is not None and getattr(trial.settings, name) is None:
                warn_ignored(name, f"{settings.attack} does not use it")
        return trial

    def _repr_mimebundle_(self, **options: object) -> dict[str, object]:
        return self._widget._repr_mimebundle_(**options) | {"text/plain": repr(self)}

    def __repr__(self) -> str:
        return f"<Explorer of {self._models.detector.name}; run this cell in Jupyter to use it>"

    def _laid_out(self) -> widgets.VBox:
        controls = self._controls
        buttons = self._attack_button, self._stop_button, self._save_button
        for button in buttons:
            button.layout.width = "80px"
        notes = widgets.HTML(text(without_flags(" ".join(self._album.notes))))
        return widgets.VBox(
            [
                row(self._photo, controls.attack.name, controls.defense.name),
                row(controls.objective.name, controls.class_menus, controls.objective_note),
                row(controls.eps, controls.steps, *buttons, self._upload),
                row(self._bar, self._status),
                controls.more,
                self._viewer.widget,
                notes,
                self._viewer.code,
            ]
        )

    def _connect(self) -> None:
        show_photo = partial(self._later, self._show_photo)
        self._photo.observe(lambda _: self._later(self._show_chosen_photo), "value")
        self._controls.observe(partial(self._later, self._check_attack), show_photo)
        for widget in self._viewer.inputs:
            widget.observe(lambda _: self._later(lambda: None), "value")
        self._attack_button.on_click(self._start)
        self._stop_button.on_click(lambda _: self._stop.set())
        self._save_button.on_click(lambda _: self._later(self._save))

    def _later(self, job: Callable[..., object], *arguments: object) -> None:
        self._worker.submit(self._reported, partial(job, *arguments))
        self._worker.submit(self._reported, self._refresh)

    def _reported(self, job: Callable[[], object]) -> None:
        """Run a job and show any error in the widget, since a thread's traceback would go unseen."""
        try:
            job()
        except Stopped:
            pass
        except Exception as error:
            kind = "" if isinstance(error, USER_ERRORS) else f"{type(error).__name__}: "
            self._complain(without_flags(f"{kind}{error}"))

    def _check_attack(self) -> None:
        """Find the controls that have an effect, and report at once a setting that cannot run."""
        self._say("")
        self._used = SHARED  # if a setting is refused, every field stays open for its correction
        models = replace(self._controls.settings, defense=None).applied_to(self._models)
        self._fit_attack_and_objective(models)
        settings = self._controls.settings
        self._used = settings.used(models)
        plan = settings.effective(models).plan(models)
        plan.check()
        if target := main_task(plan).job.target:
            self._check_target(target)

    def _fit_attack_and_objective(self, models: Models) -> None:
        """Where the attack takes no objective, let the more recent of the two choices stand."""
        controls = self._controls
        settings = controls.settings
        is_new_objective = settings.objective != self._objective
        self._objective = settings.objective
        controls.objective_note.value = ""
        if "objective" in settings.used(models):
            return
        fitting_attack = default_attack(models.detector, models.source, objective="any")
        can_switch = "objective" in Settings(fitting_attack).used(models)
        note = "This attack takes no objective."
        if can_switch:
            note += f" Choosing one switches to {fitting_attack}."
        controls.objective_note.value = text(note, "opacity: 0.6")
        if settings.objective and is_new_objective and can_switch:
            controls.attack.name.value = fitting_attack
        elif settings.objective:
            controls.objective.name.value = "default"

    def _check_target(self, target: Target) -> None:
        clean = self._viewer.clean
        detections = confident(clean.detections, CONFIDENT)
        truth = detections if clean.photo.truth is None else clean.photo.truth
        is_found = Baseline.of(detections, truth).is_found
        if obstacle := nothing_to_turn(target, truth, is_found, self._album.classes):
            self._complain(f"There is nothing to attack: {obstacle}.")

    def _start(self, _: object) -> None:
        now = time.monotonic()
        if self._running or now - self._clicked < _DOUBLE_CLICK:
            return
        self._running = True
        self._clicked = now
        self._stop.clear()
        self._later(self._attack, self._photo.value, self._controls.settings)

    def _attack(self, name: str, settings: Settings) -> Trial:
        self._running = True
        try:
            if self._stop.is_set():
                raise Stopped
            self._enable()
            self._bar.value = 0
            self._say("Attacking…")
            photo = self._album[name]
            classes = self._album.classes
            trial = run_trial(self._models, photo, settings, classes, self._stop, self._progress)
            self._history.append(trial)
            self._viewer.show_latest()
            self._refresh()
            self._say(f"Done: number {len(self._history)} in the history.")
            return trial
        except Stopped:
            self._say("Stopped; nothing was added to the history.")
            raise
        except Exception:
            self._say("")
            raise
        finally:
            self._running = False
            self._enable()

    def _progress(self, part: str, total: int | None, step: int) -> None:
        is_known = total is not None and step <= total
        self._bar.max = total if is_known else step + defaults.STEPS
        self._bar.value = step
        count = f"Step {step} of {total}" if is_known else f"Step {step}"
        self._say(f"{count} ({part})" if part else count)

    def _show_chosen_photo(self) -> None:
        if self._viewer.clean.photo.name != self._photo.value:
            self._show_photo()
            self._check_attack()

    def _show_photo(self) -> None:
        name = self._photo.value
        settings = self._controls.settings
        preview = self._viewer.preview
        if preview is None or (preview.photo.name, preview.defense) != (name, settings.defense):
            self._say("Detecting…")
            photo = self._album[name]
            detector = settings.applied_to(self._models).detector
            preview = Preview(photo, detect(photo.image, detector), settings.defense)
            self._say("")
        self._viewer.show_photo(preview)

    def _add_upload(self, name: str, content: bytes) -> None:
        self._say(f"Reading {name}…")
        name, sentence = self._album.add(name, content)
        self._photo.options = self._album.names
        self._photo.value = name
        self._show_photo()
        self._say(sentence)

    def _save(self) -> None:
        if trial := self._viewer.trial:
            self._say(f"Saved {trial.save().resolve() / 'attacked.png'}")

    def _refresh(self) -> None:
        """Draw what has changed, and keep the photo selector in step with the pictures."""
        self._enable()  # first, since a setting that cannot be drawn must stay open to correction
        if trial := self._viewer.trial:
            if trial is not self._drawn:
                self._photo.value = trial.photo.name
        elif self._viewer.clean.photo.name != self._photo.value:
            self._show_photo()
        self._drawn = trial
        self._viewer.draw()
        self._enable()

    def _enable(self) -> None:
        idle = not self._running
        self._controls.enable(idle, self._used)
        self._viewer.enable(idle)
        self._photo.disabled = self._upload.disabled = self._attack_button.disabled = not idle
        self._stop_button.disabled = idle
        self._save_button.disabled = not (idle and self._viewer.trial)
        self._bar.layout.display = "none" if idle else None

    def _say(self, sentence: str) -> None:
        self._status.value = text(sentence)

    def _complain(self, sentence: str) -> None:
        self._status.value = text(sentence, "color: var(--jp-error-color1, #c00)")
