"""One attack's records, gathered into arrays, and the figures that follow from them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from robust_det.core.specs import CONFIDENT
from robust_det.evaluation.bootstrap import Matches, class_ap, mean_ap
from robust_det.evaluation.matching import FATES, Found, Truth, fates
from robust_det.runs.folder import Record

COUNTS = ("gradients", "nan_gradients", "zero_gradients", "queries", "strayed", "seconds")


@dataclass
class Scored:
    """Every list has an entry for each image, in `id_order`."""

    truths: list[Truth] = field(default_factory=list)
    found: list[Found] = field(default_factory=list)
    matches: list[Matches] = field(default_factory=list)
    steps: list[list[Matches]] = field(default_factory=list)
    facts: list[Record] = field(default_factory=list)

    @classmethod
    def gather(cls, records: Iterable[Record], truths: list[Truth]) -> "Scored":
        scored = cls()
        for record, truth in zip(records, truths, strict=True):
            scored.truths.append(
                Truth.from_json(record.pop("truth")) if "truth" in record else truth
            )
            scored.found.append(Found.from_json(record))
            scored.matches.append(_matches(record))
            steps: list[Matches] = []
            for step in record.pop("steps", ()):
                steps.append(steps[-1] if step is None else _matches(step))
            scored.steps.append(steps)
            scored.facts.append(
                {
                    k: v
                    for k, v in record.items()
                    if k not in ("boxes", "labels", "scores", "matches")
                }
            )
        return scored

    def ap(self, matches: list[Matches] | None = None) -> float:
        return float(mean_ap(class_ap(self.truths, matches or self.matches)).sum())

    def ap_by_step(self) -> list[float] | None:
        """After 0, 1, ... steps. A failed image has no steps and counts as it does at the end."""
        count = max(map(len, self.steps))
        pairs = list(zip(self.steps, self.matches, strict=True))
        curve = [
            self.ap([steps[n] if n < len(steps) else last for steps, last in pairs])
            for n in range(count)
        ]
        return [*curve, self.ap()] if count else None

    def objective_by_step(self) -> list[float] | None:
        count = max(len(facts.get("values", ())) for facts in self.facts)
        curves = [
            v
            for facts in self.facts
            if len(v := facts.get("values", ())) == count and None not in v
        ]
        return np.mean(curves, axis=0).tolist() if count and curves else None

    def effort(self) -> dict[str, Any]:
        totals = {name: sum(facts.get(name, 0) for facts in self.facts) for name in COUNTS}
        norms = {
            name: [facts[name] for facts in self.facts if name in facts] or [0.0]
            for name in ("linf", "l2")
        }
        return totals | {
            "norms": {n: {"max": max(v), "mean": float(np.mean(v))} for n, v in norms.items()}
        }

    def rates(self, clean: "Scored", labels: list[int]) -> dict[str, float | None] | None:
        """What became of the objects that the clean model finds, and the false detections per image."""
        if any(facts.get("moved") for facts in self.facts):
            return None
        objects, fabricated = Counter[str](), 0
        for truth, before, after in zip(clean.truths, clean.found, self.found, strict=True):
            after = after.where(after.scores >= CONFIDENT)
            now, detections = fates(after, truth)
            objects.update(now[fates(before.where(before.scores >= CONFIDENT), truth)[0] == "kept"])
            # The data may leave real things of other classes unlabelled, so those are not counted.
            fabricated += int(((detections == "fabricated") & np.isin(after.labels, labels)).sum())
        total = objects.total()
        shares = {fate: objects[fate] / total if total else None for fate in FATES}
        return {"objects": total, **shares, "fabricated_per_image": fabricated / len(self.found)}


def _matches(stored: Record) -> Matches:
    labels, scores = np.array(stored["labels"], np.int32), np.array(stored["scores"], np.float64)
    return Matches(labels, scores, np.array(stored["matches"], np.int32))
