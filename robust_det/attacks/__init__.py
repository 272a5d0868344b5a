"""Attacks on a `RobustDetector`. Each is an ART `EvasionAttack` with `generate(x, y)`."""

from robust_det.attacks.apgd import APGD
from robust_det.attacks.black_box import Noise, Square
from robust_det.attacks.patch import Patch
from robust_det.attacks.suite import Auto
from robust_det.attacks.transforms import Color, Spatial

__all__ = ["APGD", "Auto", "Color", "Noise", "Patch", "Spatial", "Square"]
