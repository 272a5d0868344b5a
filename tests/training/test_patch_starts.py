"""The choice among a patch's starts, its convergence, and the images that it is trained on."""

import numpy as np
import pytest
import torch
from PIL import Image
from robust_det import train_patch
from robust_det.core.instances import Instances
from robust_det.training.patches import run as training
from robust_det.training.patches import starts as patch_starts
from robust_det.training.patches.data import PatchData, augmented

import toy


@pytest.fixture(scope="module")
def twenty(tmp_path_factory):
    """The fewest images of which some are set aside."""
    return toy.write_coco(tmp_path_factory.mktemp("twenty"), 20)


@pytest.fixture
def train(detector, twenty, tmp_path, monkeypatch):
    """Trains a patch with checks after 8, 16, 32... images."""
    monkeypatch.setattr(training, "_FIRST_CHECK", 8)
    monkeypatch.setattr(patch_starts, "_JUDGED_VIEWS", 6)
    defaults = {"size": 4, "scale": 0.25, "epochs": 2, "progress": False}
    return lambda name, **options: train_patch(detector, twenty, out=tmp_path / name, **defaults | options)


def test_a_training_that_is_killed_resumes_to_the_same_patch(train, monkeypatch):
    whole = train("whole").read_bytes()
    train_on_next_batch = training.PatchTraining._train_on_next_batch
    batches = iter(range(3))  # so that it stops between two checks, with two starts left

    def interrupted(self):
        if next(batches, None) is None:
            raise KeyboardInterrupt
        return train_on_next_batch(self)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(training, "_SECONDS_BETWEEN_SAVES", 0)
        patched.setattr(training.PatchTraining, "_train_on_next_batch", interrupted)
        train("killed")
    assert train("killed").read_bytes() == whole


@pytest.mark.parametrize(("objective", "winner"), [("vanish", [0, 0, 255]), ("fabricate", [255, 0, 0])])
@pytest.mark.parametrize("first_check", [8, 1000], ids=["at a check", "at the end"])
def test_the_strongest_start_is_kept(objective, winner, first_check, train, monkeypatch):
    """The toy detector's scores fall with blue, and rise with red."""
    colours = iter([[0.6, 0.5, 0.5], [0.0, 0, 1], [1.0, 0, 0]])
    monkeypatch.setattr(PatchData, "collage", lambda *_: torch.tensor(next(colours))[:, None, None].repeat(1, 4, 4))
    monkeypatch.setattr(training, "_FIRST_CHECK", first_check)
    monkeypatch.setattr(training.PatchTraining, "_update_starts", only_count)
    assert np.asarray(Image.open(train("out", objective=objective, scale=0.5)))[0, 0].tolist() == winner


def only_count(self, examples):
    self.images_done += len(examples)


def test_the_judged_images_are_trained_on_only_after_the_choice(train, monkeypatch):
    uses = []
    example = PatchData.example

    def noted(self, index, draw, augments):
        uses.append(("judged" if draw < 0 else "trained" if augments else "replayed", index))
        return example(self, index, draw, augments)

    monkeypatch.setattr(PatchData, "example", noted)
    monkeypatch.setattr(training.PatchTraining, "_update_starts", only_count)
    train("out")
    last_judged = max(position for position, (use, _) in enumerate(uses) if use == "judged")
    judged = {index for use, index in uses if use == "judged"}
    assert len(judged) == 5
    assert not judged & {index for use, index in uses[:last_judged] if use == "trained"}
    assert judged <= {index for use, index in uses[last_judged:] if use == "trained"}


@pytest.mark.parametrize(("means", "has_converged"), [([-9, -5, -3, -2.99], True), ([-9, -5, -3, -2], False)])
def test_the_training_stops_once_a_doubling_gains_nothing(means, has_converged, train, monkeypatch):
    def check(self):
        self.starts = self.starts[:1]
        self.starts[0].objective_means.append(means[len(self.starts[0].objective_means)])
        self.images_at_last_check = 2400 * (len(self.starts[0].objective_means) == len(means))

    monkeypatch.setattr(training.PatchTraining, "_check", check)
    monkeypatch.setattr(training.PatchTraining, "_update_starts", only_count)
    path = train("out", epochs=6)
    assert (torch.load(path.with_name("state.pt"))["position"] < 120) == has_converged


def test_augmented_boxes_stay_on_their_objects():
    image = torch.zeros(3, 60, 90)
    image[0, 10:30, 8:20] = image[1, 35:55, 50:80] = 1
    objects = Instances(torch.tensor([[8.0, 10, 20, 30], [50, 35, 80, 55]]), torch.tensor([0, 1]))
    first_boxes = set()
    for seed in range(20):
        view, (target,) = augmented(image, [objects], np.random.default_rng(seed))
        first_boxes.add(tuple(target.boxes[0].tolist()))
        for box, label in zip(target.boxes.tolist(), target.labels, strict=True):
            rows, columns = np.nonzero(view[label].numpy() > 0.5)
            assert box == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=0.6)
    assert {(8, 10, 20, 30), (70, 10, 82, 30)} < first_boxes
