"""Whether the gradient predicts the objective's change. A masked one does no better than noise."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.randomness import image_generator
from robust_det.core.specs import LEVELS
from robust_det.detectors.detector import Detector
from robust_det.objectives.terms import MATCH, around

_SIZES = (1 / LEVELS, 4 / LEVELS)  # the second is for a defense that rounds small changes away
_SHUFFLES = 3
_MARGIN = 3  # by which the gradient's gain must exceed the spread among the shuffles
_UNDERESTIMATE = 20


def checked_objective(detector: Detector) -> Detector:
    """Ours hold their choice of candidates constant in the gradient, so an exact one stands in."""
    is_ours = getattr(detector.objective, "__module__", "").startswith("robust_det.")
    return replace(detector, objective=missed_objects) if is_ours else detector


def missed_objects(candidates: Candidates, target: Instances) -> Tensor:
    if not len(target):
        return -candidates.logits.logsumexp((0, 1))
    rows, iou = around(candidates, target)
    logits = candidates.logits[rows, target.labels[:, None]]
    return -(logits + F.logsigmoid((iou - MATCH) * 10)).logsumexp(1).mean()


def is_masked(detector: Detector, image: Tensor, target: Instances) -> bool | None:
    """None where the objective hardly moves in any direction, so that nothing can be told."""
    detector = replace(detector, same_draws=True, draws=1)
    (gradient,) = detector.gradients([image], [target])
    signs = gradient.nan_to_num(0, 0, 0).sign()
    generator = image_generator(image, detector.seed, "slope")
    shuffles = [
        torch.empty_like(image).normal_(generator=generator).sign() for _ in range(_SHUFFLES)
    ]
    verdict = None
    for size in _SIZES:
        trials = [(image + size * each).clamp(0, 1) for each in (signs, -signs, *shuffles)]
        steps = detector.step(trials, [target] * len(trials), gradient=False)
        up, down, *noise = torch.stack([step.value for step in steps]).tolist()
        gain, spread = up - down, max(noise) - min(noise)
        predicted = float((gradient * (trials[0] - trials[1])).sum())
        if max(abs(gain), spread) < 1e-4 * max(abs(up), 1e-2):
            continue
        if _MARGIN * spread < gain < _UNDERESTIMATE * predicted:
            return False
        verdict = True
    return verdict
