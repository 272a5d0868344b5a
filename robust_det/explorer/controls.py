"""The widgets that choose an attack. What they offer comes from the registries."""

import html
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Literal, get_args, get_origin

import ipywidgets as widgets

from robust_det.core import defaults
from robust_det.core.corruptions import NAMES as CORRUPTIONS
from robust_det.core.options import parameters
from robust_det.core.registry import ATTACKS, DEFENSES, OBJECTIVES, Registry
from robust_det.core.specs import Spec, is_reference
from robust_det.explorer.settings import SHARED, Settings, short_name, spec_of

_MOST_STEPS = 100
_FITS = 40  # letters in the box of options
_SET_ELSEWHERE = {"estimator", "norm", "quantize", *SHARED}
_TARGETED = "mislabel"  # the objective whose two classes are chosen from menus
_USUAL_OBJECTIVES = {
    "default": "The attack's own choice: training for ART's attacks, else ap.",
    "training": "The loss that the model was trained with.",
}


def row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})


def _class_menu(title: str, no_class: str, classes: Mapping[str, str]) -> widgets.Dropdown:
    options = [(no_class, ""), *sorted(classes.items())]
    return widgets.Dropdown(options=options, description=title, layout={"width": "240px"})


def without_flags(message: str) -> str:
    """Reword a message that names flags of the command line, for the controls and `explore`."""
    controls = {
        r"--attack patch needs --patch FILE": "the attack patch needs the option file=PATH",
        r"--source-model( \(in Python, source=\))?": "explore's source=",
        r"--threat resized \(in Python, quantize=False\)": "evaluate() with threat='resized'",
        r"--(attack|objective|defense|eps)\b": r"the \1",
        r"--steps\b": "steps",
    }
    for flag, words in controls.items():
        message = re.sub(flag, words, message)
    return re.sub(r"(?<!\S)--([a-z][a-z-]+)", lambda flag: f"{flag[1].replace('-', '_')}=", message)


def text(value: str, style: str = "") -> str:
    """Return text as HTML, inside `code` so that Jupyter does not typeset dollar signs as maths."""
    plain = "font-family: inherit; background: none; padding: 0; white-space: pre-wrap; "
    plain += f"overflow-wrap: anywhere; {style}"
    return f'<div style="line-height: 1.4"><code style="{plain}">{html.escape(value)}</code></div>'


class Choice:
    """A dropdown of a registry's names and `others`, with options and a line of explanation.

    An option that is one of several words, such as a corruption's name, gets a list of its own.
    `presets` are further entries, each a name with such an option chosen.
    """

    def __init__(
        self,
        registry: Registry,
        others: Mapping[str, str],
        first: str,
        presets: Mapping[str, str] = {},
    ) -> None:
        self._registry = registry
        self._presets = set(presets.values())
        listed = {name: registry.summary(name) for name in registry}
        self._summaries = {**others, **dict(sorted(listed.items()))}
        names = [(short_name(name), name) for name in self._summaries] + list(presets.items())
        title = registry.kind.capitalize()
        self.name = widgets.Dropdown(options=names, value=first, description=title)
        self.variant = widgets.Dropdown(layout={"width": "150px"})
        self.options = widgets.Text(continuous_update=False, description=f"{title} options")
        self.options.style.description_width = "initial"
        self.summary = widgets.HTML(layout={"flex": "1 1 260px"})
        self.inputs = self.name, self.variant, self.options
        self.details = row(self.variant, self.options, self.summary)
        self.details.layout.flex = "1 1 auto"
        self.name.observe(self._show_options, "value")
        self._show_options()

    def spec(self, more_options: Iterable[str] = ()) -> str:
        given = [self.variant.value, *more_options, self.options.value.strip(", ")]
        options = ",".join(filter(None, given))
        return f"{self._chosen}:{options}" if options else self._chosen

    @property
    def _chosen(self) -> str:
        value = self.name.value
        return value.partition(":")[0] if value in self._presets else value

    def enable(self, enabled: bool) -> None:
        self.name.disabled = self.variant.disabled = not enabled
        self.options.disabled = not (enabled and self._hint)
        summary = self._summaries[self._chosen].replace("`", "")
        hint = ""
        if len(self._hint) > _FITS:
            hint = text(self._hint.replace(",", ", "), "opacity: 0.6; font-size: 90%")
        self.summary.value = text(summary, "" if enabled else "opacity: 0.4") + hint

    def _show_options(self, _: object = None) -> None:
        """Empty the box of options, and offer those of the entry that is now chosen."""
        name = self._chosen
        is_known = name in self._registry or is_reference(name)
        kind = Spec(name, {}).resolve(self._registry) if is_known else None
        options = _options_of(kind, self._registry) if kind and name != _TARGETED else []
        with_menu = next(filter(_words_of, options), None)
        typed = ",".join(_typed(option) for option in options if option is not with_menu)
        wraps_art_class = hasattr(kind, "kind")
        self._hint = "ART's options, as key=value" if wraps_art_class else typed
        self.options.value = ""
        self.options.placeholder = self._hint or "no options"
        self._show_menu(with_menu)

    def _show_menu(self, option: inspect.Parameter | None) -> None:
        """Offer an option's words. A preset has chosen its word, so its menu stays hidden."""
        is_preset = self.name.value in self._presets
        self.variant.layout.display = None if option and not is_preset else "none"
        if option is None:
            self.variant.options = []
            return
        words = _words_of(option)
        self.variant.options = [(word, f"{option.name}={word}") for word in words]
        if is_preset:
            self.variant.value = self.name.value.partition(":")[2]
        else:
            self.variant.label = option.default if option.default in words else words[0]


class Controls:
    """The widgets that give an attack's `Settings`.

    Args:
        classes: for each class name, the text that stands for it in an objective's options.
        source: the name of the source model, if there is one.
        default: the attack to start with, unless the user has given their own.
    """

    def __init__(
        self,
        users_attacks: Sequence[object],
        classes: Mapping[str, str],
        source: str | None,
        default: str,
    ) -> None:
        summaries = {spec_of(attack): _first_line(attack) for attack in users_attacks}
        corruptions = {name: f"corruption:name={name}" for name in CORRUPTIONS}
        self.attack = Choice(ATTACKS, summaries, next(iter(summaries), default), corruptions)
        self.objective = Choice(OBJECTIVES, _USUAL_OBJECTIVES, "default")
        self.defense = Choice(DEFENSES, {"none": "The detector as it was given."}, "none")
        self.old_class = _class_menu("Turn", "every class", classes)
        self.new_class = _class_menu("into", "the nearest class", classes)
        self.class_menus = row(self.old_class, self.new_class)
        self.objective_note = widgets.HTML()
        self.eps = widgets.Text(defaults.EPS, description="Eps", continuous_update=False)
        self.eps.layout.width = "170px"
        self.eps.tooltip = "The largest change of a pixel value, such as 8/255"
        self.steps = widgets.IntSlider(defaults.STEPS, 1, _MOST_STEPS, description="Steps")
        self._source = source
        self.on_source = widgets.Checkbox(bool(source), description="Craft it on the source model")
        self.on_source.layout.display = None if source else "none"
        details = [self.attack.details, self.defense.details, self.objective.details]
        self.more = widgets.Accordion(
            [widgets.VBox([*details, self.on_source])], titles=["Options"]
        )

    @property
    def settings(self) -> Settings:
        return Settings(
            attack=self.attack.spec(),
            eps=self.eps.value.strip() or None,
            steps=self.steps.value,
            objective=None if self.objective.name.value == "default" else self._objective_spec(),
            defense=None if self.defense.name.value == "none" else self.defense.spec(),
            source=self._source if self.on_source.value else None,
        )

    def _objective_spec(self) -> str:
        if self.objective.name.value != _TARGETED:
            return self.objective.spec()
        classes = {"source": self.old_class.value, "label": self.new_class.value}
        return self.objective.spec(f"{name}={value}" for name, value in classes.items() if value)

    def observe(self, on_attack: Callable[[], object], on_defense: Callable[[], object]) -> None:
        others = self.old_class, self.new_class, self.eps, self.on_source
        for widget in (*self.attack.inputs, *self.objective.inputs, *others):
            widget.observe(lambda _: on_attack(), "value")
        for widget in self.defense.inputs:
            widget.observe(lambda _: on_defense(), "value")

    def enable(self, enabled: bool, used: Collection[str]) -> None:
        """Enable or disable the controls. `used` lists the `SHARED` options that the attack uses."""
        for choice in (self.attack, self.objective, self.defense):
            choice.enable(enabled)
        for widget in (self.old_class, self.new_class, self.on_source):
            widget.disabled = not enabled
        for name, widget in {"eps": self.eps, "steps": self.steps}.items():
            widget.disabled = not (enabled and name in used)
            widget.description = name.capitalize() if name in used else f"No {name}"
        is_targeted = self.objective.name.value == _TARGETED
        self.class_menus.layout.display = None if is_targeted else "none"


def _first_line(attack: object) -> str:
    # A dataclass without a docstring is given its signature as one.
    line = inspect.cleandoc(attack.__doc__ or "").partition("\n")[0]
    return "Your own attack." if not line or line.startswith(f"{attack.__name__}(") else line  # type: ignore[attr-defined]


def _options_of(kind: Callable[..., object], registry: Registry) -> list[inspect.Parameter]:
    """Return the options that no other control sets."""
    declared = [option for option in parameters(kind).values() if option.kind != option.VAR_KEYWORD]
    if registry is not ATTACKS:
        return declared
    if not isinstance(kind, type):
        declared = declared[3:]  # after the detector, the images and the targets
    has_own_steps = "steps" not in getattr(kind, "inherits", ["steps"])
    set_elsewhere = _SET_ELSEWHERE - {"steps"} if has_own_steps else _SET_ELSEWHERE
    return [option for option in declared if option.name not in set_elsewhere]


def _words_of(option: inspect.Parameter) -> list[str]:
    choices = get_args(option.annotation) if get_origin(option.annotation) is Literal else ()
    return [word for word in choices if isinstance(word, str)]


def _typed(option: inspect.Parameter) -> str:
    """Write an option as name=default."""
    value = "…" if option.default is None or option.default is option.empty else option.default
    return f"{option.name}={value:.3g}" if isinstance(value, float) else f"{option.name}={value}"
