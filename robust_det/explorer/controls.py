"""The widgets that choose an attack. What they offer comes from the registries."""

import html
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, get_args, get_origin

import ipywidgets as widgets

from robust_det.core import defaults
from robust_det.core.options import parameters
from robust_det.core.registry import ATTACKS, DEFENSES, OBJECTIVES, Registry
from robust_det.core.specs import Spec, is_reference
from robust_det.explorer.settings import SHARED, Settings, short_name, spec_of

_BUDGETS = [f"{levels}/255" for levels in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)]
_MOST_STEPS = 100
_FITS = 40  # letters in the box of options
_SET_ELSEWHERE = {"estimator", "norm", "quantize", *SHARED}
_USUAL_OBJECTIVES = {
    "default": "The attack's own choice: training for ART's attacks, else ap.",
    "training": "The loss that the model was trained with.",
}


def row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})


def text(value: str, style: str = "") -> str:
    """As HTML. In `code`, Jupyter sets no dollar signs as mathematics."""
    plain = f"font-family: inherit; background: none; padding: 0; white-space: pre-wrap; {style}"
    return f'<div style="line-height: 1.4"><code style="{plain}">{html.escape(value)}</code></div>'


class Choice:
    """One of a registry's names or of `others`, with its options and a line of explanation.

    An option that is one of several words, such as a corruption's name, gets a list of its own.
    """

    def __init__(self, registry: Registry, others: Mapping[str, str], first: str) -> None:
        self._registry = registry
        listed = {name: listing.summary for name, listing in registry.listings.items()}
        self._summaries = {**others, **dict(sorted(listed.items()))}
        names = [(short_name(name), name) for name in self._summaries]
        title = registry.kind.capitalize()
        self.name = widgets.Dropdown(options=names, value=first, description=title)
        self.variant = widgets.Dropdown(layout={"width": "150px"})
        self.options = widgets.Text(continuous_update=False)
        self.summary = widgets.HTML(layout={"flex": "1 1 260px"})
        self.inputs = self.name, self.variant, self.options
        self.widget = row(*self.inputs, self.summary)
        self.name.observe(self._explain, "value")
        self._explain()

    @property
    def spec(self) -> str:
        options = ",".join(filter(None, [self.variant.value, self.options.value.strip(", ")]))
        return f"{self.name.value}:{options}" if options else self.name.value

    def enable(self, enabled: bool) -> None:
        self.name.disabled = self.variant.disabled = not enabled
        self.options.disabled = not (enabled and self._hint)
        summary = self._summaries[self.name.value].replace("`", "")
        hint = text(self._hint.replace(",", ", "), "opacity: 0.6; font-size: 90%")
        is_cut = len(self._hint) > _FITS
        self.summary.value = text(summary, "" if enabled else "opacity: 0.4") + hint * is_cut

    def _explain(self, _: object = None) -> None:
        name = self.name.value
        is_known = name in self._registry or is_reference(name)
        kind = Spec(name, {}).resolve(self._registry) if is_known else None
        options = _options_of(kind, self._registry) if kind else []
        listed = next(filter(_words_of, options), None)
        typed = ",".join(_typed(each) for each in options if each is not listed)
        self._hint = "ART's options, as key=value" if hasattr(kind, "kind") else typed
        self.options.value, self.options.placeholder = "", self._hint or "no options"

        words = _words_of(listed) if listed else []
        self.variant.options = [(word, f"{listed.name}={word}") for word in words if listed]
        self.variant.layout.display = None if words else "none"
        if listed:
            self.variant.index = words.index(listed.default) if listed.default in words else 0


class Controls:
    def __init__(self, own_attacks: Sequence[object], source: str | None) -> None:
        own = {spec_of(each): _first_line(each) for each in own_attacks}
        self.attack = Choice(ATTACKS, own, next(iter(own), defaults.ATTACK))
        self.objective = Choice(OBJECTIVES, _USUAL_OBJECTIVES, "default")
        self.defense = Choice(DEFENSES, {"none": "The detector as it was given."}, "none")
        self.eps = widgets.SelectionSlider(options=_BUDGETS, value=defaults.EPS, description="Eps")
        self.steps = widgets.IntSlider(defaults.STEPS, 1, _MOST_STEPS, description="Steps")
        self._source = source
        self.on_source = widgets.Checkbox(bool(source), description="Craft it on the source model")
        self.on_source.layout.display = None if source else "none"
        rows = self.attack.widget, self.objective.widget, self.defense.widget
        self.widget = widgets.VBox([*rows, row(self.eps, self.steps, self.on_source)])

    @property
    def settings(self) -> Settings:
        return Settings(
            attack=self.attack.spec,
            eps=self.eps.value,
            steps=self.steps.value,
            objective=None if self.objective.spec == "default" else self.objective.spec,
            defense=None if self.defense.spec == "none" else self.defense.spec,
            source=self._source if self.on_source.value else None,
        )

    def observe(self, on_attack: Callable[[], object], on_defense: Callable[[], object]) -> None:
        choices = self.attack, self.objective
        for widget in self.on_source, *(part for each in choices for part in each.inputs):
            widget.observe(lambda _: on_attack(), "value")
        for widget in self.defense.inputs:
            widget.observe(lambda _: on_defense(), "value")

    def enable(self, enabled: bool, used: Collection[str]) -> None:
        """`used` are those of `SHARED` that have an effect on the chosen attack."""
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
    """Those that no other control sets."""
    declared = [each for each in parameters(kind).values() if each.kind != each.VAR_KEYWORD]
    if registry is not ATTACKS:
        return declared
    if not isinstance(kind, type):
        declared = declared[3:]  # after the detector, the images and the targets
    has_own_steps = "steps" not in getattr(kind, "inherits", ["steps"])
    set_elsewhere = _SET_ELSEWHERE - {"steps"} if has_own_steps else _SET_ELSEWHERE
    return [each for each in declared if each.name not in set_elsewhere]


def _words_of(option: inspect.Parameter) -> list[str]:
    choices = get_args(option.annotation) if get_origin(option.annotation) is Literal else ()
    return [each for each in choices if isinstance(each, str)]


def _typed(option: inspect.Parameter) -> str:
    """With its default."""
    value = "…" if option.default is None or option.default is option.empty else option.default
    return f"{option.name}={value:.3g}" if isinstance(value, float) else f"{option.name}={value}"
