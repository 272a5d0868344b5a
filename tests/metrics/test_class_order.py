from functools import partial

import numpy as np
import pytest
from robust_det import Candidates, RobustDetector, evaluate, train_patch
from robust_det.core.instances import Instances
from robust_det.metrics.class_order import better_order
from torch.nn.functional import pad

import toy


def scenes(count, classes, call, objects=4, seed=0):
    """Objects in a row, each detected in its place under the label that `call` gives it."""
    random = np.random.default_rng(seed)
    boxes = [[20 * n, 0, 20 * n + 10, 10] for n in range(objects)]
    labels = random.integers(classes, size=(count, objects))
    detections = [
        Instances.from_arrays(boxes, [call(n, random) for n in row], random.random(objects)) for row in labels
    ]
    return detections, [Instances.from_arrays(boxes, row) for row in labels]


def test_a_rotated_order_is_found_on_two_images():
    reordering = better_order(*scenes(2, 3, lambda label, _: (label + 1) % 3))
    assert reordering.moves == {1: 0, 2: 1, 0: 2}
    assert (reordering.assumed_ap, reordering.ap) == (0, 1)


def test_two_swapped_classes_of_twenty_are_found():
    reordering = better_order(*scenes(50, 20, lambda label, _: {3: 7, 7: 3}.get(label, label), objects=7))
    assert reordering.moves == {3: 7, 7: 3}


@pytest.mark.parametrize(("images", "classes"), [(4, 3), (50, 3), (4, 80), (50, 80)])
def test_a_model_that_miscalls_a_fifth_of_the_objects_keeps_its_order(images, classes):
    def call(label, random):
        return label if random.random() < 0.8 else random.integers(classes)

    alarms = [better_order(*scenes(images, classes, call, objects=7, seed=seed)) for seed in range(5)]
    assert not any(alarms)


class Nameless(toy.Toy):
    """The toy detector as a bare checkpoint: a background, red and green, with no names."""

    def __init__(self):
        super().__init__(classes=3)

    def candidates(self, images):
        return [Candidates(each.boxes, pad(each.logits, (1, 0), value=-99)) for each in super().candidates(images)]


@pytest.mark.parametrize("job", [partial(evaluate, attacks="none"), partial(train_patch, epochs=1)])
def test_a_wrong_assumed_order_stops_before_any_work_and_the_suggestion_is_right(job, tmp_path):
    labels = toy.write_coco(tmp_path, 4)  # its ids put green before red
    with pytest.raises(ValueError, match=r"the one that fits is --classes background,red,green$"):
        job(RobustDetector(Nameless()), labels, out=tmp_path / "out", progress=False)
    assert not (tmp_path / "out").exists()
    named = RobustDetector(Nameless(), classes="background,red,green")
    assert evaluate(named, labels, attacks="none", out=tmp_path / "out", progress=False)["clean"]["AP"] > 0.9


def test_pairs_without_names_are_given_the_label_map_that_fits(tmp_path):
    pairs = [(pixels, target | {"labels": 1 - target["labels"]}) for pixels, target in map(toy.scene, range(4))]
    with pytest.raises(ValueError, match=r"label_map=\{1: 0, 0: 1\}"):
        evaluate(RobustDetector(toy.adapter()), pairs, attacks="none", out=tmp_path, progress=False)
