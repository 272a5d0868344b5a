"""Makes an attack's change to an image visible."""

import numpy as np

from robust_det.core.specs import LEVELS


def magnified_change(clean: np.ndarray, attacked: np.ndarray) -> tuple[np.ndarray, str]:
    """Return the change as an image around mid-grey, and its title. Pixels run from 0 to 1."""
    if clean.shape != attacked.shape:
        raise ValueError(f"the clean image is {clean.shape}, but the attacked one {attacked.shape}")
    change = attacked.clip(0, 1) - clean.clip(0, 1)
    peak = float(np.abs(change).max())
    title = "Change, magnified" if 0 < peak < 0.2 else "Change"
    return 0.5 + change / (5 * peak or 1), f"{title} (at most {peak * LEVELS:.3g}/255)"
