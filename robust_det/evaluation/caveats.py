"""What qualifies every figure of a run, as far as the model and the data tell before any work."""

from collections.abc import Iterator

import torch

from robust_det.core.messages import counted, listed
from robust_det.evaluation.access import reads_classes
from robust_det.evaluation.worker import Worker
from robust_det.runs.truth import Truth


def caveats(worker: Worker, truth: Truth) -> list[str]:
    sentences = [
        *_of_classes(worker),
        *_of_model(worker, truth),
        worker.classes.assumed,
        *worker.dataset.caveats,
        *worker.plan.detector.adapter.notes,
    ]
    return list(filter(None, sentences))


def _of_classes(worker: Worker) -> Iterator[str]:
    if left_out := worker.classes.left_out:
        yield (
            f"Not scored: {counted(sum(left_out.values()), 'boxes')} of classes that the model "
            f"lacks ({listed(left_out)}). See --label-map."
        )
    unknown = worker.source_classes.left_out.keys() - left_out
    if unknown and reads_classes(worker.plan.tasks):
        names = listed(sorted(unknown))
        yield f"The source model lacks these classes, and so does not attack them: {names}."


def _of_model(worker: Worker, truth: Truth) -> Iterator[str]:
    detector = worker.plan.detector
    cap = detector.adapter.max_detections
    most_objects = max(image.crowd.count(False) for image in truth.images)
    if tiling := detector.setup.tiling:
        yield (
            f"The model ran on tiles of {tiling.width}x{tiling.height} that overlap by "
            f"{tiling.overlap:.0%}, and on the whole image."
        )
    elif cap and most_objects > cap:
        yield (
            f"The model reports at most {cap} detections per image, but an image has "
            f"{most_objects} objects. Raise the model's own limit, and --max-detections with it."
        )
    if detector.is_black_box and detector.gradient_path().is_service:
        yield (
            "The image leaves PyTorch before it reaches any weights, so the model is attacked as a "
            "service. To get the gradients of a model that runs in this process, see docs/models.md."
        )
    dtypes = {weight.dtype for weight in detector.adapter.model.parameters()}
    if dtypes & {torch.float16, torch.bfloat16}:
        yield "The weights are in half precision, and were run in float32."
    if detector.setup.about.get("weights", "given") is None:
        yield "The weights are random."
