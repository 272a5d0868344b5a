"""MAITE's components as ours, and our attacks in its own evaluation."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from maite.protocols import object_detection as protocols
from maite.tasks import predict
from robust_det.attacks import APGD, MaiteAugmentation, Spatial
from robust_det.data.discover import as_dataset

import toy

NAMES = {"index2label": dict(enumerate(toy.CLASSES))}


@dataclass
class Target:
    boxes: object
    labels: object
    scores: object


class Model:
    def __init__(self, white=1, every_class=False):
        self.metadata, self.toy = {"id": "toy model"} | NAMES, toy.adapter()
        self.white, self.every_class = white, every_class

    @torch.no_grad()
    def __call__(self, batch):
        answers = [self.toy.detect([torch.as_tensor(image) / self.white])[0] for image in batch]
        return [Target(each.boxes, each.labels, self.scores(each)) for each in answers]

    def scores(self, found):
        return torch.eye(2)[found.labels] * found.scores[:, None] if self.every_class else found.scores


class Squares:
    """The images of the fixture `pair`."""

    def __init__(self):
        self.metadata = {"id": "toy squares"} | NAMES

    def __len__(self):
        return 2

    def __getitem__(self, index):
        pixels, target = toy.scene(index, height=48 + 8 * index)
        return pixels.transpose(2, 0, 1), Target(**target, scores=np.zeros(2)), {"id": f"scene {index}"}


@pytest.mark.parametrize(
    ("model", "options"), [(Model(), {}), (Model(255, every_class=True), {"preprocessing": (0, 1 / 255)})]
)
def test_its_model_and_data_score_as_ours(model, options, make, run):
    assert isinstance(model, protocols.Model) and isinstance(Squares(), protocols.Dataset)
    theirs, ours = run("square:queries=10", make(model, **options), Squares()), run("square:queries=10")
    assert theirs["clean"] == ours["clean"] and theirs["attacks"][0]["metrics"] == ours["attacks"][0]["metrics"]
    assert "toy model, on 2 images of toy squares" in str(theirs)
    assert [sample.id for sample in as_dataset(Squares()).samples] == ["scene 0", "scene 1"]


def test_an_attack_is_its_augmentation(make):
    augmentation = MaiteAugmentation(APGD(make(clip_values=(0, 255)), eps=4, steps=3, objective="vanish"))
    assert isinstance(augmentation, protocols.Augmentation)
    clean, _ = predict(model=Model(255), dataset=Squares())
    attacked, batches = predict(
        model=Model(255), dataset=Squares(), augmentation=augmentation, return_augmented_data=True
    )
    assert all((target.scores > 0.5).sum() == 2 for (target,) in clean)
    assert not any((target.scores > 0.5).any() for (target,) in attacked)
    (image,), _, (metadata,) = batches[1]
    assert image.dtype == np.uint8 and metadata == {"id": "scene 1"}
    assert np.abs(image.astype(int) - Squares()[1][0]).max() == 4


def test_its_boxes_move_with_the_image(make):
    image, target, metadata = Squares()[0]
    attack = Spatial(make(clip_values=(0, 255)), steps=0)
    _, (moved,), _ = MaiteAugmentation(attack)(([image], [target], [metadata]))
    assert not np.allclose(moved.boxes, target.boxes)
    np.testing.assert_array_equal(moved.boxes, attack.targets[0]["boxes"])
    with pytest.raises(ValueError, match="built on a detector"):
        MaiteAugmentation(APGD())
