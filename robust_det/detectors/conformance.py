"""Checks that an adapter follows the protocol, and says how to fix what does not."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torchvision.ops import box_iou

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.randomness import seeded
from robust_det.data import load_dataset
from robust_det.detectors.adapter import Adapter, capabilities_of
from robust_det.detectors.frozen import FrozenCopies
from robust_det.detectors.transform import resize
from robust_det.detectors.wrappers.called import CalledAdapter


def check_adapter(adapter: object, images: Sequence[Tensor] | None = None) -> list[str]:
    """Check an adapter, and return a message for each fault with its fix. The list is empty if it passes.

    Args:
        adapter: an `Adapter`, or a detector around one.
        images: (3, H, W) tensors in [0, 1] on which the model finds something. By default, two of
            the bundled photos.

    Examples:
        >>> check_adapter(RobustDetector("retinanet_resnet50_fpn"))
        []
    """
    adapter = getattr(getattr(adapter, "detector", adapter), "adapter", adapter)
    if not isinstance(adapter, Adapter):
        return [
            f"{type(adapter).__name__} must be an instance of a subclass of robust_det.Adapter."
        ]
    if not isinstance(getattr(adapter, "model", None), torch.nn.Module):
        return [
            "The adapter has no model: call super().__init__(model, classes) with a torch module."
        ]
    if images is None:
        sample = load_dataset(limit=2)
        images = [
            resize(sample.image(n), *size, antialias=True)
            for n, size in enumerate([(192, 256), (256, 224)])
        ]
    weight = next(adapter.model.parameters(), torch.empty(0, device="cpu"))
    dtype = torch.promote_types(weight.dtype, torch.float32)
    frozen = adapter.running(FrozenCopies(adapter.model, weight.device).stock())
    # The results of a user's module or function are checked on each call.
    only_detects = "candidates" not in capabilities_of(adapter) or isinstance(
        adapter, CalledAdapter
    )
    faults = [
        f"The adapter keeps a module in self.{name}, which attacks cannot freeze or move: put it inside self.model."
        for name, value in ({} if only_detects else vars(adapter)).items()
        if isinstance(value, torch.nn.Module) and name != "model" and list(value.parameters())
    ]
    check = _detection_faults if only_detects else _faults
    with seeded(0, weight.device), torch.inference_mode(False), torch.enable_grad():
        try:
            for image in images:
                image = torch.as_tensor(image).to(weight.device, dtype).clone()
                for fault in check(frozen, image):
                    faults.append(fault)  # one by one, so that those before an error are kept
        except Exception as error:
            faults.append(f"The adapter raised {type(error).__name__}: {error}")
    return list(dict.fromkeys(faults))


def _is_one(result: object, kind: type) -> bool:
    return isinstance(result, list | tuple) and len(result) == 1 and isinstance(result[0], kind)


def _detection_faults(adapter: Adapter, image: Tensor) -> Iterator[str]:
    given = image.clone()
    result = adapter.detect([given])
    if not _is_one(result, Instances) or not isinstance(result[0].scores, Tensor):
        yield "detect() must return a list with one Instances for each image, of tensors with scores."
        return
    (detections,) = result
    if not torch.equal(given, image):
        yield "detect() changes its input: use out-of-place operations such as x = x - mean."
    if not set(detections.labels.tolist()) <= set(adapter.labels):
        yield "A detection's label is none of the classes: give one name for each label."
    if len(detections):
        yield from _box_faults(detections.boxes, image)


def _faults(adapter: Adapter, image: Tensor) -> Iterator[str]:
    leaf = image.clone().requires_grad_()
    given = leaf * 1
    result = adapter.candidates([given])
    if not _is_one(result, Candidates):
        yield "candidates() must return a list with one Candidates for each image."
        return
    (candidates,) = result
    shapes = tuple(candidates.boxes.shape), tuple(candidates.logits.shape)
    if candidates.logits.ndim != 2 or shapes[0] not in ((shapes[1][0], 4), (*shapes[1], 4)):
        yield f"boxes must be (N, 4) or (N, C, 4) and logits (N, C), not {shapes[0]} and {shapes[1]}."
        return
    if shapes[1][1] != adapter.labels.stop:
        yield f"logits has {shapes[1][1]} columns for {adapter.labels.stop} classes: give one name for each column."
    if not torch.equal(given, image):
        yield "candidates() changes its input: use out-of-place operations such as x = x - mean."
    if not (candidates.boxes.isfinite().all() and candidates.logits.isfinite().all()):
        yield "The boxes or logits hold NaN or infinity."
        return
    if not len(candidates.logits):
        yield "There are no candidates on this image: return them before any threshold."
        return
    yield from _meaning_faults(candidates, image)
    yield from _gradient_faults(candidates, leaf)
    with torch.no_grad():
        yield from _repeat_faults(adapter, image, candidates)


def _box_faults(boxes: Tensor, image: Tensor) -> Iterator[str]:
    height, width = image.shape[1:]
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    if (boxes[:, 2:] < boxes[:, :2]).any(1).float().mean() > 0.2:
        yield "Many boxes are inverted: they must be x1, y1, x2, y2, not a centre or corner and a size."
    elif boxes.abs().amax() <= 2:
        yield "The boxes look like fractions: scale them to the pixels of the image given."
    elif (centres > boxes.new_tensor([width, height]) * 1.25).any(1).float().mean() > 0.1:
        yield "Many boxes lie outside the image: scale them back from the resized image to the one given."


def _meaning_faults(candidates: Candidates, image: Tensor) -> Iterator[str]:
    yield from _box_faults(candidates.boxes.detach().reshape(-1, 4), image)
    if candidates.logits.min() >= 0 and candidates.logits.max() <= 1:
        yield "The logits look like probabilities: give them before the sigmoid, or use Candidates.from_softmax."
    best = candidates.detections()[:10]
    for box, label, score in zip(best.boxes, best.labels, best.scores, strict=True):
        if label.is_floating_point():
            yield "postprocess must return (boxes, labels, scores) in this order, with integer labels."
            return
        near = box_iou(box[None], candidates.boxes_of(slice(None), label).detach())[0] > 0.5
        alike = (candidates.logits[:, label].sigmoid() - score).abs() < 1e-3
        if (box[2:] - box[:2]).min() > 1 and not (near & alike).any():
            yield "A detection from postprocess matches no candidate: its box and score must be one of theirs."


def _gradient_faults(candidates: Candidates, leaf: Tensor) -> Iterator[str]:
    for name, values in (("logits", candidates.logits), ("boxes", candidates.boxes)):
        gradient = None
        if values.requires_grad:
            weights = torch.rand_like(values)
            (gradient,) = torch.autograd.grad(
                values, leaf, weights, retain_graph=True, allow_unused=True
            )
        if gradient is None or not gradient.any():
            yield f"No gradient reaches the image from the {name}: look for no_grad, detach, NumPy or rounding."
        elif not gradient.isfinite().all():
            yield f"The gradient of the {name} holds NaN or infinity."


def _repeat_faults(adapter: Adapter, image: Tensor, candidates: Candidates) -> Iterator[str]:
    """Compare the image's results with those of a second call, and with those in a batch."""
    if not _have_same_best(candidates.logits, adapter.candidates([image.clone()])[0].logits):
        yield "Two calls on one image differ: something random runs in eval mode."
        return
    batch = adapter.candidates([image.clone(), 1 - image.flip(2) ** 2])
    if len(batch) != 2:
        yield "candidates() must return a list with one Candidates for each image."
        return
    alone = candidates.detections()
    in_batch = batch[0].detections()
    if not _have_same_best(candidates.logits, batch[0].logits):
        yield "An image's candidates depend on the rest of its batch: use no statistics of the batch."
    elif not (
        _have_same_best(alone.scores, in_batch.scores) and _have_same_first_box(alone, in_batch)
    ):
        yield (
            "An image's detections differ in a batch, though its candidates do not: postprocess may "
            "read a loop variable. Bind each image's tensors with functools.partial."
        )


def _have_same_best(one: Tensor, other: Tensor) -> bool:
    """Compare the largest values, in order, since near ties may swap rows."""
    one, other = (values.flatten().sort(descending=True).values[:20] for values in (one, other))
    return one.shape == other.shape and torch.allclose(one, other, rtol=1e-2, atol=1e-2)


def _have_same_first_box(one: Instances, other: Instances) -> bool:
    return not len(one) or bool(torch.cdist(one.boxes[:1], other.boxes).min() < 1)
