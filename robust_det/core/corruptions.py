"""The names of COCO-C (Michaelis et al. 2019), and the notation for choosing among them."""

from itertools import product
from typing import Literal, get_args

from robust_det.core.registry import did_you_mean
from robust_det.core.specs import Spec

Name = Literal[
    "gaussian_noise",
    "shot_noise",
    "impulse_noise",
    "defocus_blur",
    "glass_blur",
    "motion_blur",
    "zoom_blur",
    "snow",
    "frost",
    "fog",
    "brightness",
    "contrast",
    "elastic_transform",
    "pixelate",
    "jpeg_compression",
]
NAMES: tuple[str, ...] = get_args(Name)
SEVERITIES = (1, 2, 3, 4, 5)
COCO_C = frozenset(product(NAMES, SEVERITIES))


def corruption_attacks(text: object) -> list[str]:
    """Expand `NAME[:severity=N]` into attack specs. NAME may be `all`; without N, all five are used.

    Examples:
        >>> corruption_attacks("fog:severity=3")
        ['corruption:name=fog,severity=3']
    """
    spec = Spec.parse(str(text))
    name = spec.name.lower().replace("-", "_")
    if name not in (*NAMES, "all"):
        hint = did_you_mean(name, [*NAMES, "all"])
        raise ValueError(f"unknown corruption {spec.name!r}.{hint} Use all, {', '.join(NAMES)}.")
    severities = list(spec.options.values()) or SEVERITIES
    is_known = all(type(each) is int and each in SEVERITIES for each in severities)
    if spec.options.keys() - {"severity"} or not is_known:
        raise ValueError(f"cannot read {text!r}; write {name}:severity=N, with N from 1 to 5")
    chosen = product(NAMES if name == "all" else [name], severities)
    return [f"corruption:name={each},severity={severity}" for each, severity in chosen]
