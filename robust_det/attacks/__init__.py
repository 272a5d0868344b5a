"""Attacks on a detector. Each is an ART `EvasionAttack` with `generate(x, y)`."""

from robust_det.attacks.ap_descent import APDescent
from robust_det.attacks.apgd import APGD
from robust_det.attacks.base import Attack, Batch, PixelAttack
from robust_det.attacks.black_box.guided import Guided
from robust_det.attacks.black_box.random_search import Noise, Square
from robust_det.attacks.black_box.transfer import Transfer
from robust_det.attacks.corruption import Corruption
from robust_det.attacks.maite import MaiteAugmentation
from robust_det.attacks.min_eps import MinEps
from robust_det.attacks.patches.attacks import AdaptivePatch, Patch
from robust_det.attacks.suite import Auto
from robust_det.attacks.transforms import Color, Spatial
from robust_det.core.traits import Traits
from robust_det.metrics.prices import Prices

__all__ = [
    "APGD",
    "APDescent",
    "AdaptivePatch",
    "Attack",
    "Auto",
    "Batch",
    "Color",
    "Corruption",
    "Guided",
    "MaiteAugmentation",
    "MinEps",
    "Noise",
    "Patch",
    "PixelAttack",
    "Prices",
    "Spatial",
    "Square",
    "Traits",
    "Transfer",
]
