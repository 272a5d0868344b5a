"""Attacks and scores a batch of images. It trusts no attack: it measures and rounds each result itself."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robust_det.attacks.base import DetectorAttack
from robust_det.attacks.outcome import Outcome, image_score
from robust_det.attacks.threat import LEVELS, Ball
from robust_det.core.instances import Instances
from robust_det.core.specs import CONFIDENT
from robust_det.data.dataset import from_corners
from robust_det.detectors.pipeline import Pipeline
from robust_det.detectors.transform import scale_boxes
from robust_det.estimator import RobustDetector
from robust_det.evaluation.matching import Found, Truth, match
from robust_det.evaluation.plan import Plan
from robust_det.runs.folder import CLEAN, Record, Row

_ASKED_TWICE = 2  # the first so many images show whether the model repeats itself


@dataclass(frozen=True)
class Case:
    """An image as the threat model sees it."""

    index: int
    image: Tensor
    size: tuple[int, ...]  # as stored; records use these coordinates
    truth: Truth
    target: Instances  # under the scored model's labels
    aim: Instances  # under those of the model that the attack is crafted on


@dataclass(frozen=True)
class Crafter:
    """The model that attacks are crafted on: the scored one, or another for transfer."""

    detector: RobustDetector
    truths: list[Truth]
    attacks: dict[str, DetectorAttack]


class Worker:
    def __init__(
        self, detector: RobustDetector, truths: list[Truth] | None, crafter: Crafter, plan: Plan
    ) -> None:
        """Without `truths`, each model's own confident detections stand in for labels."""
        self.detector, self.truths, self.crafter, self.plan = detector, truths, crafter, plan
        self.transfer = crafter.detector is not detector
        self.scoring = replace(detector._pipeline(), resizes=plan.threat == "stored")
        self.crafting = crafter.detector._pipeline() if self.transfer else self.scoring

    def prepare(self, index: int, stored: Tensor) -> Case:
        image = stored.to(self.scoring.device, self.scoring.dtype)
        if self.plan.threat == "resized":
            image = self.scoring.adapter.resize(image).clamp(0, 1)
        size = tuple(stored.shape[1:])

        def labelled(
            detector: RobustDetector, pipeline: Pipeline, truths: Any
        ) -> tuple[Truth, Instances]:
            if self.truths is None:
                found = _as_found(pipeline.detect([image])[0], image, size)
                found = found.where(
                    (found.scores >= CONFIDENT) & (found.boxes[:, 2:] > 0.01).all(1)
                )
                truth = Truth.from_json({"boxes": found.boxes, "labels": found.labels})
            else:
                truth = truths[index]
            (target,) = detector._targets([truth.as_target()], 1)
            return truth, target.with_boxes(lambda boxes: scale_boxes(boxes, size, image.shape[1:]))

        truth, target = labelled(self.detector, self.scoring, self.truths)
        aim = (
            labelled(self.crafter.detector, self.crafting, self.crafter.truths)[1]
            if self.transfer
            else target
        )
        return Case(index, image, size, truth, target, aim)

    def clean(self, cases: list[Case]) -> list[tuple[Record, Tensor]]:
        results = []
        for case, found in zip(
            cases, self.scoring.detect([case.image for case in cases]), strict=True
        ):
            record = self._record(CLEAN, case, found, None)
            if case.index < _ASKED_TWICE:
                (again,) = self.scoring.detect([case.image], draw="again")
                same_count = again.scores.shape == found.scores.shape
                record["repeatable"] = same_count and torch.allclose(
                    again.scores, found.scores, atol=1e-3
                )
            results.append((record, case.image))
        return results

    def attack(self, row: Row, cases: list[Case]) -> list[tuple[Record, Tensor]]:
        pipeline = replace(self.crafting, defenses=()) if row.unaware else self.crafting
        ball, started = self.plan.ball(row), time.perf_counter()
        images, aims = [case.image.clone() for case in cases], [case.aim for case in cases]
        outcomes = self.crafter.attacks[row.key]._run(
            pipeline, images, aims, ball and self.plan.mask
        )
        seconds = (time.perf_counter() - started) / len(cases)
        images = [
            self._allowed(each.image, case.image, ball)
            for each, case in zip(outcomes, cases, strict=True)
        ]
        results = []
        for case, outcome, image, found in zip(
            cases, outcomes, images, self.scoring.detect(images), strict=True
        ):
            moved = outcome.target if outcome.target is not case.aim else None
            record = self._record(row.key, case, found, moved) | _facts(
                outcome, image, case.image, ball
            )
            if outcome.trace and not self.transfer and not row.unaware:
                record["steps"] = _steps(outcome.trace, case)
            results.append((record | {"seconds": round(seconds, 4)}, image))
        return results

    def _allowed(self, attacked: Tensor, image: Tensor, ball: Ball | None) -> Tensor:
        if attacked.shape != image.shape or not attacked.isfinite().all():
            raise ValueError("the attack returned an image with NaN in it, or of another shape")
        attacked = (ball.enforce(attacked, image) if ball else attacked).detach().clamp(0, 1)
        if self.plan.threat == "resized":
            return attacked
        # Divided on the CPU in float32, so that these are the very values that reading the PNG gives.
        return ((attacked * LEVELS).round().byte().cpu() / LEVELS).to(image).contiguous()

    def _record(
        self, key: str, case: Case, detections: Instances, moved: Instances | None
    ) -> Record:
        if not (detections.boxes.isfinite().all() and detections.scores.isfinite().all()):
            raise ValueError("the model's detections hold NaN or infinity")
        found, truth = _as_found(detections, case.image, case.size), case.truth
        if moved is not None:
            target = moved.with_boxes(
                lambda boxes: scale_boxes(boxes, case.image.shape[1:], case.size)
            ).as_dict()
            boxes = from_corners(target["boxes"]).round(3)
            truth = Truth.from_json(
                {"boxes": boxes, "labels": target["labels"], "crowd": target["iscrowd"]}
            )
        record = {
            "attack": key,
            "image": case.index,
            **{name: part.tolist() for name, part in vars(found).items()},
        }
        record["matches"] = match(found, truth).tolist()
        record["score"] = float(image_score(detections, case.target if moved is None else moved))
        if moved is not None or self.truths is None:
            record |= {"truth": truth.to_json(), "moved": moved is not None}
        return record


def failure(key: str, index: int, error: BaseException | str) -> Record:
    """No detections, so that the image counts as lost and never as robust."""
    message = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
    empty: Record = {name: [] for name in ("boxes", "labels", "scores", "matches")}
    return {"attack": key, "image": index, **empty, "score": -1.0, "error": message[:500]}


def _as_found(detections: Instances, image: Tensor, size: tuple[int, ...]) -> Found:
    """Rounded as the records are, so that every figure comes from the numbers that are stored."""
    boxes = scale_boxes(detections.boxes.double().cpu(), image.shape[1:], size)
    scores = detections.scores.double().cpu().numpy().round(9)
    return Found(
        from_corners(boxes.numpy()).round(3),
        detections.labels.cpu().numpy().astype(np.int64),
        scores,
    )


def _facts(outcome: Outcome, attacked: Tensor, image: Tensor, ball: Ball | None) -> Record:
    delta = attacked.double() - image.double()
    strayed = outcome.image.amin() < -1e-4 or outcome.image.amax() > 1 + 1e-4
    if ball is not None:
        strayed = (
            strayed
            or ball.size(outcome.image - image) > max(ball.eps, ball.radius) * (1 + 1e-3) + 1e-6
        )
    return {
        "linf": float(delta.abs().amax()),
        "l2": float(delta.norm()),
        "strayed": bool(strayed),
        "values": [value if math.isfinite(value) else None for value in outcome.values],
        **{
            name: getattr(outcome, name)
            for name in ("gradients", "nan_gradients", "zero_gradients", "queries")
        },
        **({"parameters": outcome.parameters} if outcome.parameters else {}),
    }


def _steps(trace: list[Instances], case: Case) -> list[Record | None]:
    """The matches before each step; None repeats the entry before. The last step's are the record's own."""
    steps: list[Record | None] = []
    for detections, before in zip(trace[:-1], [None, *trace], strict=False):
        if detections is before:
            steps.append(None)
            continue
        found = _as_found(detections, case.image, case.size)
        found = found.where(np.isfinite(found.scores))
        matches = match(found, case.truth).tolist()
        steps.append(
            {"labels": found.labels.tolist(), "scores": found.scores.tolist(), "matches": matches}
        )
    return steps
