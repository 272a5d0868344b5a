"""What the rest of the package may ask about an attack, in place of its name."""

from msgspec import Struct

from robust_det.core.options import Count


class Traits(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Stored with each run, so that a report needs none of the attack's code.

    Args:
        gradients: it needs the model's gradient.
        features: that gradient is of a source model's backbone maps alone.
        baseline: it is simple, and should not beat an iterative attack.
        moves_boxes: the objects are elsewhere afterwards.
        rounds: passes over the data, each of which may read what the earlier ones found.
        corruption: it stands for bad conditions, not an attacker, and is reported apart.
        minimal: it seeks each image's smallest eps, so its AP is of no one budget.
        power: what the attacker may do, in words, if no eps bounds it.

    Examples:
        >>> class Blur(Attack):
        ...     traits = Traits(gradients=False, power="blur each image")
    """

    gradients: bool = True
    features: bool = False
    baseline: bool = False
    moves_boxes: bool = False
    rounds: Count = 1
    corruption: bool = False
    minimal: bool = False
    power: str = ""
