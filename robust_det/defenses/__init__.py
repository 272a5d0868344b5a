"""Preprocessing that a deployment applies to an image before the model sees it."""

from collections.abc import Callable
from functools import partial

from art.defences.preprocessor.preprocessor import Preprocessor, PreprocessorPyTorch
from torch import Tensor, nn

from robust_det.core.options import check_options
from robust_det.core.registry import DEFENSES
from robust_det.core.specs import Spec, describe, public_options


class FunctionDefense(PreprocessorPyTorch):
    """A function on (N, 3, H, W) tensors. Steps without a gradient are crossed straight-through."""

    def __init__(self, function: Callable[[Tensor], Tensor], name: str | None = None) -> None:
        super().__init__()
        self.function = function
        self.name = name

    def forward(self, x: Tensor, y: object = None) -> tuple[Tensor, object]:
        weights = self.function.parameters() if isinstance(self.function, nn.Module) else ()
        dtype = next((each.dtype for each in weights if each.is_floating_point()), x.dtype)
        return self.function(x.to(dtype)), y


def describe_defense(defense: Preprocessor) -> str:
    if isinstance(defense, FunctionDefense):
        return defense.name or describe(defense.function)
    return describe(defense)


def read_defense(defense: object) -> Preprocessor:
    """Build a defense from an ART preprocessor, a function on tensors, or a spec such as `jpeg:quality=50`."""
    spec = Spec("the defense", {})
    if isinstance(defense, str):
        spec = Spec.parse(defense, DEFENSES)
        defense = spec.resolve(DEFENSES)
    if not callable(defense):
        raise DEFENSES.unknown(defense)
    name = str(Spec(spec.name, public_options(defense, spec.options))) if spec.options else None
    if isinstance(defense, type) or spec.name in DEFENSES:
        defense = defense(**check_options(defense, spec.options, spec.name))
    elif spec.options:
        if isinstance(defense, Preprocessor | nn.Module):
            raise ValueError(f"{spec.name} is built already; name its class to give it options")
        defense = partial(defense, **check_options(defense, spec.options, spec.name, given=1))
    if isinstance(defense, Preprocessor):
        return defense
    if not callable(defense):
        raise ValueError(f"{spec.name} must be callable on images, or be an ART preprocessor")
    return FunctionDefense(defense, name)
