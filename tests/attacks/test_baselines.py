"""Each baseline does what its paper says, on a model whose answers are known."""

import numpy as np
import pytest
from robust_det import Candidates, RobustDetector, evaluate

import toy

SPECS = [
    *(f"tog:mode={mode}" for mode in ("untargeted", "vanishing", "fabricating", "mislabelling")),
    *("afog", "afog:mode=vanishing", "dag", "cwa", "pgd:objective=class-loss", "pgd:objective=box-loss", "noise"),
]


@pytest.fixture(scope="module")
def entries(squares, device, tmp_path_factory):
    detector = RobustDetector(toy.adapter(), device=device)
    results = evaluate(detector, squares, attacks=SPECS, eps="10/255", limit=4, out=tmp_path_factory.mktemp("run"))
    return {entry["spec"]: entry for entry in results["attacks"]}


@pytest.mark.parametrize("spec", SPECS[:-1])
def test_it_beats_noise_within_its_budget_and_gradients(entries, spec):
    entry = entries[spec]
    assert entry["metrics"]["AP"] < entries["noise"]["metrics"]["AP"] - 0.2
    assert (entry["gradients"], entry["strayed"], entry["faults"]) == (4 * 10, 0, [])


@pytest.mark.parametrize(
    ("spec", "rate", "least"),
    [
        ("tog:mode=vanishing", "vanished", 0.9),
        ("afog:mode=vanishing", "vanished", 0.9),
        ("tog:mode=fabricating", "fabricated_per_image", 4),
        ("tog:mode=mislabelling", "mislabelled", 0.5),
    ],
)
def test_each_mode_does_its_own_harm(entries, spec, rate, least):
    assert entries[spec]["rates"][rate] >= least


def test_tog_and_afog_need_no_labels(detector, squares, tmp_path):
    x, y = toy.batch(1)
    pictures = []
    for name, target in (("true", y[0]), ("wrong", {"boxes": [[0, 0, 9, 9]], "labels": [0]})):
        data = [(x[0].transpose(1, 2, 0), target)]
        evaluate(detector, data, attacks=["tog", "afog"], steps=2, save_images=True, out=tmp_path / name)
        pictures.append([path.read_bytes() for path in sorted((tmp_path / name).glob("images/*/*.png"))])
    assert pictures[0] == pictures[1] and len(pictures[0]) == 2


def test_the_class_and_box_losses_reach_only_what_they_name(make):
    """In the toy, only blue moves a box, and red and green only change scores."""
    x, y = toy.batch(1)
    assert not make(objective="box-loss").loss_gradient(x, y)[0, :2].any()
    red, green, blue = make(objective="class-loss").loss_gradient(x, y)[0]
    np.testing.assert_allclose(blue, -(red + green), atol=1e-5)
    assert red.any() or green.any()


def test_candidates_that_enter_dags_sum_are_not_taken_for_masking(run, make):
    """Its candidates score about the least that counts, so a step changes what is summed."""

    class Faint(toy.Toy):
        def candidates(self, images):
            found = super().candidates(images)
            return [Candidates(each.boxes, each.logits / 50 - 2.15 + each.logits.new_tensor([0, -9])) for each in found]

    assert "masked gradients" not in run("dag", make(Faint()))["attacks"][0]["faults"]
