"""Scores a model between epochs, chooses the epoch to keep, and warns of overfitting."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

import msgspec

from robust_det.attacks.base import Attack, Batch
from robust_det.attacks.resolve import resolve_attack
from robust_det.attacks.rounds import Round, matches_of
from robust_det.attacks.threat import Budget
from robust_det.core import defaults
from robust_det.data.dataset import Dataset
from robust_det.data.labels import ClassMatch
from robust_det.detectors.detector import Detector
from robust_det.metrics.ap import average_precision
from robust_det.metrics.matching import Matches, matched
from robust_det.metrics.selection import View
from robust_det.runs.distributed import ProcessGroup

_NOTICEABLE = 0.01  # a change of AP


class Scores(msgspec.Struct):
    """AP on the validation data, as fractions."""

    clean: float
    fgsm: float
    pgd: float
    failed_gradients: int = 0  # NaN or zero, in which case the attacked figures show nothing
    ap_descent: float | None = None  # None for a model without candidates

    @property
    def by_attack(self) -> dict[str, float]:
        """The AP under each attack, with the strongest last."""
        known = {"fgsm": self.fgsm, "pgd": self.pgd, "ap-descent": self.ap_descent}
        return {name: ap for name, ap in known.items() if ap is not None}

    @property
    def robust(self) -> float:
        return self.pgd if self.ap_descent is None else self.ap_descent


class Epoch(msgspec.Struct):
    number: int  # from 1
    loss: float  # the mean over its batches, on the images that the method trains on
    learning_rate: float  # at its end
    eps: float | None  # at its end
    seconds: float  # of training, without validation
    scores: Scores | None = None


def kept_epoch(epochs: Sequence[Epoch], method: str | None) -> Epoch:
    """Return the epoch with the best robust AP (clean AP for `plain`), or else the latest."""
    merits = {}
    for position, epoch in enumerate(epochs):
        if epoch.scores and method == "plain":
            merits[position] = epoch.scores.clean
        elif epoch.scores and not epoch.scores.failed_gradients:
            merits[position] = epoch.scores.robust
    # Of equally good epochs, the later one is kept.
    return epochs[max(reversed(merits), key=merits.__getitem__, default=-1)]


def warnings_at(epochs: Sequence[Epoch], method: str | None) -> list[str]:
    """Return warnings about the last epoch: failed gradients, or catastrophic overfitting."""
    *earlier, last = epochs
    if (now := last.scores) is None:
        return []
    if now.failed_gradients:
        return [
            f"Epoch {last.number}: {now.failed_gradients} gradients of the validation were NaN or "
            "zero, so its figures under attack do not show robustness."
        ]
    for epoch in reversed(earlier if method != "plain" else []):
        if (then := epoch.scores) is None or then.failed_gradients:
            continue
        # On a few validation images, AP wanders by several points. Only a collapse is a sign.
        has_collapsed = now.robust < min(then.robust / 2, then.robust - _NOTICEABLE)
        if has_collapsed and now.fgsm > then.fgsm + _NOTICEABLE:
            fix = "--method pgd" if method == "free" else "more --steps"
            return [
                f"Epoch {last.number}: since epoch {epoch.number}, AP under one step has risen from "
                f"{100 * then.fgsm:.1f} to {100 * now.fgsm:.1f}, while under ten it has fallen from "
                f"{100 * then.robust:.1f} to {100 * now.robust:.1f}. That is catastrophic overfitting: the "
                f"model is learning to mislead a weak attack. Use {fix}, or a lower --learning-rate."
            ]
    return []


def describe_epoch(epoch: Epoch) -> str:
    text = f"Epoch {epoch.number}: loss {epoch.loss:.3f}"
    if scores := epoch.scores:
        text += f", AP {100 * scores.clean:.1f} clean"
        text += "".join(f", {100 * ap:.1f} under {name}" for name, ap in scores.by_attack.items())
    return text


class _ImageResult(NamedTuple):
    row: int
    matches: Matches
    failed_gradients: int


@dataclass(frozen=True)
class Validation:
    """Held-out data, and the budget at which it is attacked."""

    dataset: Dataset
    classes: ClassMatch
    budget: Budget

    def scores(self, detector: Detector, group: ProcessGroup) -> Scores:
        """Score as `evaluate` would. Each worker takes its share, and all get the same figures."""
        detector = replace(detector, objective="training").pin()
        options = {
            "eps": self.budget.eps,
            "norm": self.budget.norm,
            "quantize": True,
            "steps": defaults.STEPS,
        }
        attack_names = ["fgsm", "pgd"]
        if "candidates" in detector.capabilities:
            attack_names.append("ap-descent")
        results = self._pass(detector, group, None, Round())
        figures = {"clean": average_precision([result.matches for result in results])}
        failed_gradients = 0
        for name in attack_names:
            _, attack = resolve_attack(name, detector, options)
            history: list[dict[int, View]] = []
            for _ in range(attack.traits.rounds):
                results = self._pass(detector, group, attack, attack.next_round(history))
                history.append({result.row: View(result.matches, 0.0) for result in results})
                failed_gradients += sum(result.failed_gradients for result in results)
            figures[name.replace("-", "_")] = average_precision(matches_of(history[-1]))
        return Scores(**figures, failed_gradients=failed_gradients)

    def _pass(
        self, detector: Detector, group: ProcessGroup, attack: Attack | None, round_: Round
    ) -> list[_ImageResult]:
        """Return the result on every image, in order, clean or after one round of an attack."""
        rows = range(group.rank, len(self.dataset), group.size)
        batch_size = detector.batching.limit
        results = []
        for start in range(0, len(rows), batch_size):
            results += self._batch(detector, rows[start : start + batch_size], attack, round_)
        return sorted(group.concatenate(results), key=attrgetter("row"))

    def _batch(
        self, detector: Detector, rows: range, attack: Attack | None, round_: Round
    ) -> list[_ImageResult]:
        truths = [self.dataset.objects(row, self.classes) for row in rows]
        images = [self.dataset.image(row).to(detector.device, detector.dtype) for row in rows]
        failures = [0] * len(rows)
        if attack:
            batch = Batch.of(images, detector.targets(truths))
            batch = replace(batch, lessons=[round_.lessons] * len(rows), round=round_.index)
            outcomes = attack.run_enforced(detector, batch)
            images = [outcome.image for outcome in outcomes]
            failures = [outcome.nan_gradients + outcome.zero_gradients for outcome in outcomes]
        matches = [
            matched(detections.numpy(), truth)
            for detections, truth in zip(detector.detect(images, "score"), truths, strict=True)
        ]
        return list(map(_ImageResult, rows, matches, failures))
