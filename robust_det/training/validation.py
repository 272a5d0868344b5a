"""Scores a model between epochs, chooses the epoch to keep, and warns of overfitting."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec

from robust_det.attacks.base import Attack, Batch
from robust_det.attacks.resolve import resolve_attack
from robust_det.attacks.threat import Budget
from robust_det.core import defaults
from robust_det.data.dataset import Dataset
from robust_det.data.labels import ClassMatch
from robust_det.detectors.detector import Detector
from robust_det.metrics.ap import average_precision
from robust_det.metrics.matching import Matches, matched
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
        if min(now.fgsm - then.fgsm, then.robust - now.robust) > _NOTICEABLE:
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


@dataclass(frozen=True)
class Validation:
    dataset: Dataset
    classes: ClassMatch
    ball: Budget

    def scores(self, detector: Detector, group: ProcessGroup) -> Scores:
        """Score as `evaluate` would. Each worker takes its share, and all get the same figures."""
        detector = replace(detector, objective="training").pin()
        threat = {"eps": self.ball.eps, "norm": self.ball.norm, "quantize": True}
        threat["steps"] = defaults.STEPS
        mine, size = range(group.rank, len(self.dataset), group.size), detector.batching.limit
        batches = [mine[start : start + size] for start in range(0, len(mine), size)]

        def one_pass(attack: Attack | None, earlier: list[list[Matches]]) -> list[Matches]:
            review = attack.review(earlier) if attack and earlier else None
            own = [self._match(detector, rows, attack, len(earlier), review) for rows in batches]
            every = sorted(each for share in group.gather(own) for batch in share for each in batch)
            failures.extend(count for _, count, _ in every)
            return [matches for _, _, matches in every]

        failures: list[int] = []
        figures = {"clean": average_precision(one_pass(None, []))}
        for name in (
            ["fgsm", "pgd", "ap-descent"]
            if "candidates" in detector.capabilities
            else ["fgsm", "pgd"]
        ):
            attack, rounds = resolve_attack(name, detector, threat)[1], list[list[Matches]]()
            for _ in range(attack.traits.rounds):
                rounds.append(one_pass(attack, rounds))
            figures[name.replace("-", "_")] = average_precision(rounds[-1])
        return Scores(**figures, failed_gradients=sum(failures))

    def _match(
        self, detector: Detector, rows: range, attack: Attack | None, round_: int, review: object
    ) -> list[tuple[int, int, Matches]]:
        """Return each image's row, its number of failed gradients, and its matches."""
        truths = [self.dataset.objects(row, self.classes) for row in rows]
        images = [self.dataset.image(row).to(detector.device, detector.dtype) for row in rows]
        failed = [0] * len(rows)
        if attack:
            batch = Batch.of(images, detector.targets(truths))
            batch = replace(batch, lessons=[review] * len(rows), round=round_)
            outcomes = attack.run_round(detector, batch)
            images = [
                self.ball.enforce(each.image, clean)
                for each, clean in zip(outcomes, images, strict=True)
            ]
            failed = [each.nan_gradients + each.zero_gradients for each in outcomes]
        pairs = zip(detector.detect(images, "score"), truths, strict=True)
        matches = [matched(found.numpy(), truth) for found, truth in pairs]
        return list(zip(rows, failed, matches, strict=True))
