"""Checks whether a model's gradient predicts how its objective changes."""

from dataclasses import replace

import torch
from torch import Tensor

from robust_det.core.instances import Instances
from robust_det.detectors.detector import Detector
from robust_det.detectors.family import Family
from robust_det.detectors.inspection import misleads, missed_objects


def for_masking_check(detector: Detector) -> Detector:
    """Return the detector with an objective whose gradient can be compared with finite differences.

    The built-in objectives hold their choice of candidates constant, so theirs cannot.
    """
    if detector.setup.overrides:  # a subclass's own gradient is most likely of the training loss
        return replace(detector, objective="training")
    is_built_in = getattr(detector.objective, "__module__", "").startswith("robust_det.")
    return replace(detector, objective=missed_objects) if is_built_in else detector


def has_masked_gradient(detector: Detector, image: Tensor, target: Instances) -> bool | None:
    """Check whether the gradient fails to predict the objective nearby. None is inconclusive."""
    detector = detector.with_setup(same_draws=True, draws=1)

    def values(images: list[Tensor]) -> list[float]:
        steps = detector.step(images, [target] * len(images), gradient=False)
        return torch.stack([step.value for step in steps]).tolist()

    verdict = misleads(detector.gradients([image], [target])[0], image, values, detector.seed)
    # A library's training loss jumps as it samples and matches boxes anew. On a hardened model
    # those jumps can outweigh the slope, so a smooth objective must confirm the finding.
    is_library_model = isinstance(detector.adapter, Family) and not detector.setup.overrides
    has_smooth_objective = is_library_model and "candidates" in detector.capabilities
    if verdict and has_smooth_objective and detector.objective == "training":
        return has_masked_gradient(replace(detector, objective=missed_objects), image, target)
    return verdict
