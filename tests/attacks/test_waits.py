"""What one step asks of the host. The counts are those of a GPU's path, wherever they are taken."""

from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch
from robust_det import attacks
from robust_det.attacks.base import Batch
from robust_det.ops import suppression
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models import get_model

import zoo

MODELS = ["fasterrcnn_resnet50_fpn", "retinanet_resnet50_fpn"]
# lift_fresh is a tensor made of Python's numbers, which a GPU has to upload.
WAITING = {"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "nms", "lift_fresh"}
WAITING |= {"_unique2", "unique_dim", "unique_consecutive", "bincount", "repeat_interleave"}


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.all, self.waits = Counter(), Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        indices = args[1] if name in ("index", "index_put", "index_put_") else ()
        self.all[name] += 1
        self.waits[name] += name in WAITING or any(each is not None and each.dtype == torch.bool for each in indices)
        return function(*args, **kwargs or {})


class Transfers(TorchFunctionMode):
    """On the CPU, these never reach the dispatcher."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.waits[function.__name__] += function.__name__ in ("tolist", "numpy", "cpu")
        return function(*args, **kwargs or {})


def counted(work):
    with Operations() as seen, Transfers(seen.waits):
        work()
    return seen


@cache
def model_of(name, classes):
    torch.manual_seed(0)
    options = {"rpn_post_nms_top_n_test": 40, "box_score_thresh": 0.01} if "rcnn" in name else {"score_thresh": 0.01}
    sizes = {"min_size": 32, "max_size": 64}
    return zoo.arranged(get_model(name, weights=None, weights_backbone=None, num_classes=classes, **options, **sizes))


@pytest.fixture
def step(make, monkeypatch):
    """The waits and the operations of one step: what a run has more than one that is a step shorter."""
    monkeypatch.setattr(suppression, "_NEVER_WAITS", ())
    monkeypatch.setattr(suppression, "_MOST_PER_CALL", 10**6)  # past it, more calls save memory

    def count(name, kind=attacks.APGD, widths=(40,) * 8, classes=4, objects=2):
        estimator = make(model_of(name, classes), batch_size=8, tuned=False)
        detector = estimator.detector.pin()
        images = [zoo.photo(i % 4, 32, width).to(detector.device) for i, width in enumerate(widths)]
        y = [
            {"boxes": [[k, i, k + 12, i + 20] for k in ks], "labels": [1 + k % (classes - 1) for k in ks]}
            for i in range(len(images))
            for ks in [range(objects + i % 2)]
        ]
        batch = Batch.of(images, detector.targets(y))
        if kind is attacks.APDescent:  # whose first round only looks
            prices = attacks.Prices.from_predictions(estimator.predict(images), y)
            batch = replace(batch, round=1, lessons=[prices] * len(images))
        runs = [counted(lambda n=n: kind(estimator, steps=n).run_round(detector, batch)) for n in (1, 1, 2)]
        _, shorter, longer = runs  # the first fills the caches
        return +(longer.waits - shorter.waits), +(longer.all - shorter.all)

    return count


def test_every_kind_of_wait_is_counted(device):
    x = torch.ones(3, device=device)
    works = [x.tolist, x.unique, x.nonzero, lambda: x[x > 0], lambda: bool(x[0]), lambda: x.new_tensor([1])]
    assert [counted(work).waits.total() for work in works] == [1] * len(works)
    assert counted(lambda: x[x.long()] + 1).waits.total() == 0


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [(MODELS[0], attacks.APDescent), (MODELS[1], attacks.APGD)])
def test_a_step_is_cheap_and_no_dearer_for_more_images_classes_or_objects(step, name, kind):
    waits, operations = step(name, kind, classes=12, objects=9)
    print(f"{name}, {kind.__name__}: {waits.total()} waits, {operations.total()} operations")
    assert waits.total() <= 24
    assert operations.total() <= 2500
    assert step(name, kind, widths=(40, 40)) == (waits, operations)


@pytest.mark.slow
def test_each_further_stored_size_costs_a_few_operations_and_no_wait(step):
    (waits, operations), (mixed_waits, mixed) = (step(MODELS[1], widths=w) for w in [(40,) * 3, (40, 42, 44)])
    assert mixed_waits == waits
    assert mixed.total() - operations.total() <= 2 * 10
