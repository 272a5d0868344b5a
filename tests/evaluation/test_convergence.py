"""Without steps, AP descent goes on until the set's AP stops falling."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from robust_det.attacks import APDescent, ap_descent, rounds
from robust_det.metrics.matching import Matches
from robust_det.metrics.selection import View

import toy

HIT = 2**10 - 1  # at every IoU threshold
SCHEDULE = (0, 2, 5, 20, 40, 80)


def view(hits, objects=10):
    """An image of one class, on which `hits` objects are found."""
    zeros = np.zeros(hits, np.int32)
    return View(Matches(zeros, np.full(hits, 0.9), zeros + HIT, np.zeros(objects, np.int64)), hits / objects)


def next_round(*hits_by_round):
    history = [{image: view(hits) for image, hits in enumerate(row) if hits is not None} for row in hits_by_round]
    return rounds.converging_round(history, SCHEDULE)


def test_a_lost_image_is_left_out_of_later_rounds():
    assert next_round([10, 10], [5, 0], [4, 0]).images == {0}


def test_a_short_round_without_gain_does_not_end_the_attack():
    assert next_round([10, 10], [5, 5], [5, 5]).images == {0, 1}


def test_a_long_round_without_gain_ends_the_attack():
    assert next_round([10, 10], [5, 5], [5, 5], [5, 5]).images == set()


def test_each_image_keeps_its_best_round():
    nothing = [None, None]
    closing = next_round([10, 10], [3, 6], [5, 4], [6, 6], nothing, nothing)
    assert closing.choices[-1] == {0: 1, 1: 2}
    assert closing.converged


def test_an_attack_that_still_gains_at_its_cap_has_not_converged():
    assert next_round([10], [9], [8], [7], [6], [5]).converged is False


@pytest.fixture
def short_rounds(monkeypatch):
    monkeypatch.setattr(ap_descent, "_STEPS_UNTIL_CONVERGED", (0, 1, 2, 3, 4))
    monkeypatch.setattr(rounds, "TELLING_STEPS", 3)


def figures(results):
    return [{key: value for key, value in row.items() if key != "seconds"} for row in results["attacks"]]


def test_an_easy_model_takes_under_ten_gradients(run):
    (row,) = run(None, steps=None)["attacks"]
    assert row["gradients"] == 2 * 7
    assert row["metrics"]["AP"] < 0.002
    assert row["grade"] == "robust"


def test_the_result_is_the_lowest_ap_that_was_reached(run, squares, short_rounds):
    (row,) = run(None, data=squares, steps=None, eps="2/255")["attacks"]
    assert row["ap_by_step"] == sorted(row["ap_by_step"], reverse=True)
    assert row["ap_by_step"][-1] == pytest.approx(row["metrics"]["AP"])


def test_the_cap_gives_no_robust_map(run, short_rounds, monkeypatch):
    monkeypatch.setattr(rounds, "TELLING_STEPS", 100)
    (row,) = run(None, steps=None, eps="1/255")["attacks"]
    assert (row["grade"], row["limits"]) == ("limited", ["not converged"])


@pytest.mark.slow
def test_interruptions_and_batches_change_nothing(run, make, squares, tmp_path, short_rounds):
    options = {"data": squares, "limit": 4, "steps": None, "eps": "2/255"}
    wanted = figures(run(None, out=tmp_path, **options))
    (records,) = tmp_path.glob("records/*")
    lines = records.read_text().splitlines(True)
    for kept in (13, len(lines) - 2):  # into the third round, and into the closing one
        for path in tmp_path.glob("records/*"):
            path.unlink()
        records.write_text("".join(lines[:kept]))
        assert figures(run(None, out=tmp_path, **options)) == wanted
    assert figures(run(None, make(batch_size=3), **options))[0]["metrics"] == pytest.approx(wanted[0]["metrics"])


@pytest.mark.parametrize("saved_at_first", [True, False])
def test_saved_images_are_those_of_the_rounds_that_stand(run, detector, tmp_path, short_rounds, saved_at_first):
    run(None, steps=None, eps="2/255", out=tmp_path, save_images=saved_at_first)
    run(None, steps=None, eps="2/255", out=tmp_path, save_images=True)
    assert sorted(path.name for path in (tmp_path / "images").iterdir()) == ["ap-descent", "ap-descent.json"]
    assert {path.name for path in tmp_path.glob("previews/*.png")} == {"ap-descent-0.png", "ap-descent-1.png"}
    stored = json.loads((tmp_path / "detections/ap-descent.json").read_text())
    scores = [detector.predict(Image.open(tmp_path / f"images/ap-descent/{n}.png"))[0]["scores"] for n in (0, 1)]
    assert sorted(np.concatenate(scores)) == pytest.approx(sorted(each["score"] for each in stored), abs=1e-5)


def test_an_image_that_fails_in_a_late_round_fails_the_run_until_it_is_retried(run, make, tmp_path, short_rounds):
    gradients = []

    def fails_late(images):
        gradients.append(images.requires_grad and images.shape[2] > 48)
        if is_broken and gradients[-1] and sum(gradients) > 6:
            raise RuntimeError("no luck")
        return images

    is_broken = True
    options = {"detector": make(toy.Toy(fails_late)), "steps": None, "eps": "1/255"}
    assert run(None, out=tmp_path, **options)["grade"] == "faulty"
    is_broken = False
    assert figures(run(None, out=tmp_path, **options)) == figures(run(None, **options))


def test_a_stored_run_keeps_its_steps(run, tmp_path):
    run(None, steps=3, out=tmp_path)
    (row,) = run(None, steps=None, out=tmp_path)["attacks"]
    assert row["gradients"] == 2 * 3


def test_generate_converges_for_each_image_alone(make, short_rounds):
    x, y = toy.batch(3)
    attack = APDescent(make(batch_size=3), 2 / 255)
    assert np.mean(attack.generate(x, y)[1] == attack.generate(x[1:2], y[1:2])[0]) > 0.99


def test_the_default_from_one_source_model_is_transfer(run, make):
    class WithFeatures(toy.Toy):
        def features(self, images):
            return [list(self.model.head(torch.stack([image]) - 0.5)) for image in images]

    assert [row["name"] for row in run(None, source=make(WithFeatures()), limit=1)["attacks"]] == ["transfer"]
