"""What a deployment does to an image before the model sees it."""

from collections.abc import Callable
from functools import partial

from art.defences.preprocessor.preprocessor import Preprocessor, PreprocessorPyTorch
from torch import Tensor

from robust_det.core.options import check_options
from robust_det.core.registry import DEFENSES
from robust_det.core.specs import Spec


class FunctionDefense(PreprocessorPyTorch):
    """A function on (N, 3, H, W) tensors. Where it has no gradient, the identity stands in."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor, y: object = None) -> tuple[Tensor, object]:
        return self.function(x), y


def read_defense(defense: object) -> Preprocessor:
    """From an ART preprocessor, a function on tensors, `jpeg:quality=50` or `module:name:k=3`."""
    spec = Spec("the defense", {})
    if isinstance(defense, str):
        spec = Spec.parse(defense, DEFENSES)
        defense = spec.resolve(DEFENSES)
    if not callable(defense):
        raise DEFENSES.unknown(defense)
    if isinstance(defense, type) or spec.name in DEFENSES:
        return read_defense(defense(**check_options(defense, spec.options, spec.name)))
    if isinstance(defense, Preprocessor):
        if spec.options:
            raise ValueError(f"{spec.name} is built already; name its class to give it options")
        return defense
    if spec.options:
        defense = partial(defense, **check_options(defense, spec.options, spec.name, given=1))
    return FunctionDefense(defense)
