"""What each epoch gave, and what follows from that: the epoch to keep, and the warnings."""

from collections.abc import Sequence

import msgspec

_NOTICEABLE = 0.01  # a change of AP


class Scores(msgspec.Struct):
    """AP on the validation data, as fractions."""

    clean: float
    fgsm: float
    pgd: float
    failed_gradients: int = 0  # NaN or zero, in which case the attacked figures show nothing


class Epoch(msgspec.Struct):
    number: int  # from 1
    loss: float  # the mean over its batches, on the images that the method trains on
    learning_rate: float  # at its end
    eps: float | None  # at its end
    seconds: float  # of training, without validation
    scores: Scores | None = None


def kept_epoch(epochs: Sequence[Epoch], method: str) -> Epoch:
    """The best by AP under pgd, or for `plain` by clean AP. Failing that, the latest."""
    scored = [(each, each.scores) for each in reversed(epochs) if each.scores]
    if method == "plain":
        merits = [(scores.clean, each) for each, scores in scored]
    else:
        merits = [(scores.pgd, each) for each, scores in scored if not scores.failed_gradients]
    return max(merits, key=lambda pair: pair[0])[1] if merits else epochs[-1]


def warnings_at(epochs: Sequence[Epoch], method: str) -> list[str]:
    """About the last of these epochs."""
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
        if min(now.fgsm - then.fgsm, then.pgd - now.pgd) > _NOTICEABLE:
            mend = "--method pgd" if method == "free" else "more --steps"
            return [
                f"Epoch {last.number}: since epoch {epoch.number}, AP under one step has risen from "
                f"{100 * then.fgsm:.1f} to {100 * now.fgsm:.1f}, while under ten it has fallen from "
                f"{100 * then.pgd:.1f} to {100 * now.pgd:.1f}. That is catastrophic overfitting: the "
                f"model is learning to mislead a weak attack. Use {mend}, or a lower --learning-rate."
            ]
    return []


def describe_epoch(epoch: Epoch) -> str:
    text = f"Epoch {epoch.number}: loss {epoch.loss:.3f}"
    if scores := epoch.scores:
        text += f", AP {100 * scores.clean:.1f} clean, {100 * scores.fgsm:.1f} under fgsm"
        text += f", {100 * scores.pgd:.1f} under pgd"
    return text
