"""COCO-C's corruptions, by the `imagecorruptions` library, so that figures compare with papers."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import metadata
from typing import Annotated, ClassVar

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor

from robust_det.attacks.base import Attack, Batch, Batched
from robust_det.attacks.batch import Outcome
from robust_det.core.corruptions import Name
from robust_det.core.randomness import image_seed, seeded
from robust_det.core.specs import LEVELS
from robust_det.core.traits import Traits
from robust_det.detectors.detector import Detector

_LEAST_SIDE = 32  # the shortest side that the library accepts
_OWN_SEED = ("impulse_noise", "glass_blur")  # these ignore NumPy's seed


class Corruption(Batched, Attack):
    """Noise, blur, weather or a digital fault: one of COCO-C's 15, at a severity from 1 to 5.

    It is random, and seeded by the image and the detector's seed. It needs the `corruptions` extra.

    Args:
        estimator: the detector whose units and seed `generate` uses.
        name: such as "fog", "snow", "motion_blur" or "jpeg_compression".
        severity: from 1 to 5.

    Examples:
        >>> foggy = Corruption(detector, name="fog", severity=3).generate(x, y)
    """

    name: Name = "fog"
    severity: Annotated[int, Meta(ge=1, le=5)] = 3

    needs_rgb: ClassVar[bool] = True
    traits: ClassVar[Traits] = Traits(gradients=False, corruption=True, power="corrupt each image")

    @property
    def spec(self) -> str:
        """The name and severity, as `--corruption` takes them."""
        return f"{self.name}:severity={self.severity}"

    def run(self, detector: Detector, batch: Batch) -> list[Outcome]:
        if any(mask is not None for mask in batch.masks):
            raise ValueError("a corruption acts on the whole image; drop the mask")
        seeds = [image_seed(image, detector.seed, self.spec) for image in batch.images]
        return [
            Outcome(self._corrupted(image, seed), parameters={"seed": seed})
            for image, seed in zip(batch.images, seeds, strict=True)
        ]

    def _corrupted(self, image: Tensor, seed: int) -> Tensor:
        pixels = (image * LEVELS).round().byte().permute(1, 2, 0).cpu().numpy()
        height, width, _ = pixels.shape
        margins = [(0, max(_LEAST_SIDE - side, 0)) for side in (height, width)]
        pixels = np.pad(pixels, [*margins, (0, 0)], "symmetric")
        seeding = {"seed": seed} if self.name in _OWN_SEED else {}
        with seeded(seed), redirect_stdout(io.StringIO()):  # at some sizes it prints a remark
            pixels = _library()(pixels, self.severity, self.name, **seeding)
        levels = torch.tensor(pixels[:height, :width], device="cpu")
        return (levels.permute(2, 0, 1) / LEVELS).to(image)

    def _check_params(self) -> None:
        super()._check_params()
        _library()


def _library() -> Callable[..., np.ndarray]:
    try:
        # The older `imagecorruptions` has the same module, and crashes with today's NumPy.
        metadata.version("imagecorruptions-imaug")
        from imagecorruptions import corrupt
    except ImportError as error:
        raise ImportError(
            f"corruptions need their extra: pip install 'robust_det[corruptions]' ({error})"
        ) from None
    return corrupt
