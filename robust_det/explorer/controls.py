"""The widgets that choose an attack. What they offer comes from the registries."""

import html
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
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
_USUAL_OBJECTIVES = {
    "default": "The attack's own choice: training for ART's attacks, else ap.",
    "training": "The loss that the model was trained with.",
}


def row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})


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
    plain = f"font-family: inherit; background: none; padding: 0; white-space: pre-wrap; {style}"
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
        self.name.observe(self._explain, "value")
        self._explain()

    @property
    def spec(self) -> str:
        options = ",".join(filter(None, [self.variant.value, self.options.value.strip(", ")]))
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

    def _explain(self, _: object = None) -> None:
        name = self._chosen
        is_known = name in self._registry or is_reference(name)
        kind = Spec(name, {}).resolve(self._registry) if is_known else None
        options = _options_of(kind, self._registry) if kind else []
        listed = next(filter(_words_of, options), None)
        typed = ",".join(_typed(option) for option in options if option is not listed)
        self._hint = "ART's options, as key=value" if hasattr(kind, "kind") else typed
        self.options.value = ""
        self.options.placeholder = self._hint or "no options"

        words = _words_of(listed) if listed else []
        self.variant.options = [(word, f"{listed.name}={word}") for word in words if listed]
        self.variant.layout.display = None if words else "none"
        if listed:
            self.variant.index = words.index(listed.default) if listed.default in words else 0
        if self.name.value in self._presets:
            self.variant.value = self.name.value.partition(":")[2]
            self.variant.layout.display = "none"


class Controls:
    def __init__(self, own_attacks: Sequence[object], source: str | None, default: str) -> None:
        summaries = {spec_of(attack): _first_line(attack) for attack in own_attacks}
        corruptions = {name: f"corruption:name={name}" for name in CORRUPTIONS}
        self.attack = Choice(ATTACKS, summaries, next(iter(summaries), default), corruptions)
        self.objective = Choice(OBJECTIVES, _USUAL_OBJECTIVES, "default")
        self.defense = Choice(DEFENSES, {"none": "The detector as it was given."}, "none")
        self.eps = widgets.Text(defaults.EPS, description="Eps", layout={"width": "170px"})
        self.eps.tooltip = "The largest change of a pixel value, such as 8/255"
        self.steps = widgets.IntSlider(defaults.STEPS, 1, _MOST_STEPS, description="Steps")
        self._source = source
        self.on_source = widgets.Checkbox(bool(source), description="Craft it on the source model")
        self.on_source.layout.display = None if source else "none"
        self.main = self.attack.name, self.defense.name, self.eps, self.steps
        details = [self.attack.details, self.defense.details]
        details += [row(self.objective.name, self.objective.details), self.on_source]
        self.more = widgets.Accordion([widgets.VBox(details)], titles=["Options and objective"])

    @property
    def settings(self) -> Settings:
        return Settings(
            attack=self.attack.spec,
            eps=self.eps.value.strip() or None,
            steps=self.steps.value,
            objective=None if self.objective.spec == "default" else self.objective.spec,
            defense=None if self.defense.spec == "none" else self.defense.spec,
            source=self._source if self.on_source.value else None,
        )

    def observe(self, on_attack: Callable[[], object], on_defense: Callable[[], object]) -> None:
        choices = self.attack, self.objective
        for widget in self.on_source, *(part for choice in choices for part in choice.inputs):
            widget.observe(lambda _: on_attack(), "value")
        for widget in self.defense.inputs:
            widget.observe(lambda _: on_defense(), "value")

    def enable(self, enabled: bool, used: Collection[str]) -> None:
        """Enable or disable the controls. `used` lists the `SHARED` options that the attack uses."""
        self.attack.enable(enabled)
        self.defense.enable(enabled)
        self.objective.enable(enabled and "objective" in used)
        self.eps.disabled = not (enabled and "eps" in used)
        self.steps.disabled = not (enabled and "steps" in used)
        self.on_source.disabled = not enabled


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
