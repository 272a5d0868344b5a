"""A training's schedules, and the settings that a resume must repeat."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from robust_det.attacks.threat import Budget
from robust_det.core import defaults
from robust_det.core.settings import Recipe
from robust_det.core.specs import describe
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.detector import Detector
from robust_det.detectors.family import Family
from robust_det.training.distillation import has_shape_head

R = TypeVar("R", bound=Recipe)
_RATE_WARM_UP = 0.1  # the share of the run over which the learning rate rises
_RATE_TIMES_WEIGHTS = 4e3  # 1e-3 suits 4 million weights, and 1e-4 a ResNet-50 detector's 40
_LOWEST_RATE = 1e-4
_DISTILLATION = 30.0


def settled(recipe: R, stored: Mapping[str, object], detector: Detector) -> R:
    """Make the choices that were left open. A `stored` run keeps those that it began with."""
    choices = {}
    if recipe.method is None:
        may_use_ap = "candidates" in detector.capabilities and not recipe.is_given("replays")
        choices["method"] = stored.get("method", "ap-descent" if may_use_ap else "free")
    if recipe.precision == "auto":
        choices["precision"] = stored.get("precision", "auto")
    if recipe.pgd_share is None:
        choices["pgd_share"] = stored.get("pgd_share")  # `prepare` chooses it for a new run
    if recipe.averaged_share is None:
        choices["averaged_share"] = stored.get("averaged_share", defaults.AVERAGED_SHARE)
    if not has_shape_head(detector.adapter.model):
        recipe.warn_if_given(["distillation"], "no mask or keypoint head was found in this model")
        choices["distillation"] = 0.0
    elif recipe.distillation is None:
        is_trained = detector.setup.about.get("weights", "given") is not None
        choices["distillation"] = stored.get("distillation", _DISTILLATION if is_trained else 0.0)
    if choices.get("distillation", recipe.distillation):
        choices["freeze_batch_norm"] = True  # new statistics would change the features and the head
    return replace(recipe, **choices)  # type: ignore[arg-type]


def unused_options(recipe: Recipe, validates: bool) -> dict[str, str]:
    """Return the options that have no effect, each with the reason."""
    unused = {
        name: f"the method is {recipe.method}"
        for name, option in Recipe.declared().items()
        if option.tags and recipe.method not in option.tags
    }
    if not validates:
        names = ["val_every", "eps", "norm"] if recipe.method == "plain" else ["val_every"]
        unused |= dict.fromkeys(names, "there is no validation data (--val)")
    return unused


def stored_settings(recipe: Recipe, validates: bool) -> dict[str, object]:
    """Return the options that a resumed run must repeat."""
    unused = unused_options(recipe, validates)
    values = {name: getattr(recipe, name) for name in Recipe.declared()}
    values["objective"] = describe(recipe.objective)
    return {name: value for name, value in values.items() if name not in unused}


def budget_at(recipe: Recipe, done: float = 1.0) -> Budget:
    """Return the budget once this share of the run is done. While it rises, it is off the 8-bit grid."""
    whole = Budget(recipe.eps, recipe.norm)
    if done >= recipe.eps_warm_up:
        return whole
    return Budget(whole.radius * done / recipe.eps_warm_up, whole.norm, quantize=False)


def method_at(recipe: Recipe, done: float) -> str:
    """Return the method that trains a batch once this share of the run is done."""
    if recipe.method == "ap-descent" and done < (recipe.pgd_share or 0):
        return "pgd"
    return str(recipe.method)


def rate_at(recipe: Recipe, done: float) -> float:
    """Return the learning rate, which rises linearly and then falls on half a cosine to 0."""
    assert recipe.learning_rate is not None
    if done < _RATE_WARM_UP:
        return recipe.learning_rate * done / _RATE_WARM_UP
    fallen = (done - _RATE_WARM_UP) / (1 - _RATE_WARM_UP)
    return recipe.learning_rate * (1 + math.cos(math.pi * fallen)) / 2


def default_rate(recipe: Recipe, adapter: Adapter) -> float:
    """Choose a learning rate. Adam moves every weight alike, so a larger model needs a lower one."""
    if recipe.distillation:  # faster steps move the features further than it can pull them back
        return _LOWEST_RATE
    weight_count = sum(weight.numel() for weight in adapter.model.parameters())
    by_size = max(_RATE_TIMES_WEIGHTS / weight_count, _LOWEST_RATE)
    highest = getattr(adapter, "highest_learning_rate", Family.highest_learning_rate)
    return float(f"{min(by_size, highest):.1g}")
