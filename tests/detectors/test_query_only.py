"""A function that wraps the toy detector, against that detector itself."""

import numpy as np
import pytest
import torch
from PIL import Image
from robust_det import RobustDetector, check_adapter

import toy

TOY = toy.adapter()


def predict(image):
    """The pixels leave torch, as they do on their way to a server."""
    with torch.no_grad():
        return TOY.detect([torch.tensor(image.numpy())])[0].as_dict()


@pytest.fixture
def ask(device):
    return lambda function=predict, **options: RobustDetector.from_function(
        function, toy.CLASSES, device=device, **options
    )


def test_attacks_without_gradients_leave_what_they_leave_of_the_model(ask, run, tmp_path):
    Image.new("RGB", (8, 8), "blue").save(tmp_path / "patch.png")
    attacks = ["square:queries=20", "noise", "spatial:steps=0", "color:steps=0", "patch"]
    asked, known = (run(attacks, detector, patch=tmp_path / "patch.png") for detector in (ask(), None))
    assert asked["clean"] == known["clean"] and asked["clean"]["AP"] > 0.9
    assert [each["metrics"] for each in asked["attacks"]] == [each["metrics"] for each in known["attacks"]]
    assert asked["attacks"][0]["metrics"]["AP"] < 0.8 and not any(each["failed"] for each in asked["attacks"])
    assert check_adapter(ask(), list(torch.from_numpy(toy.batch(1)[0]))) == []


def test_the_report_says_that_the_model_was_only_queried(ask, run):
    results = run("square:queries=3", ask())
    text = " ".join(str(results).split())
    assert "black-box, 3 queries per image" in text
    assert "can only query the model" in text


@pytest.mark.parametrize("attack", ["apgd", "pgd", "spatial"])
def test_an_attack_that_needs_gradients_is_refused_before_any_work(attack, ask, run, tmp_path):
    with pytest.raises(ValueError, match=r"--attack square.*--source-model"):
        run(attack, ask(), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_sources_gradients_reach_it(ask, make, run):
    assert run("apgd", ask(), source=make())["attacks"][0]["metrics"]["AP"] < 0.01
    with pytest.raises(ValueError, match="drop --threat resized"):
        run("noise", ask(), threat="resized")


def test_a_function_that_raises_fails_that_image(ask, run):
    def flaky(image):
        if image.shape[1] == 56:
            raise TimeoutError("the service is busy")
        return predict(image)

    results = run("noise", ask(flaky))
    assert [each["image"] for each in results["clean_details"]["failed"]] == ["1.png"]
    assert "the service is busy" in str(results) and 0 < results["clean"]["AP"] < 1 and results.shortfalls(0)


def test_a_resume_checks_every_answer_of_a_small_set(ask, run, squares, tmp_path, monkeypatch):
    def service(image):
        found = predict(image)
        return found | {"scores": found["scores"] * np.remote_model(image)}

    monkeypatch.setattr(np, "remote_model", lambda image: 1, raising=False)  # where no hash looks
    for attack in ("none", "noise"):
        run(attack, ask(service), squares, out=tmp_path)
    monkeypatch.setattr(np, "remote_model", lambda image: 0.9 if image.shape[1] == 56 else 1)
    with pytest.raises(ValueError, match="other results now, on image 1"):
        run("noise", ask(service), squares, out=tmp_path)


GOOD = {"boxes": [[2, 2, 9, 9], [4, 4, 30, 20]], "labels": ["green", "red"], "scores": [0.25, 0.5]}


def test_lists_and_names_are_answers_too(ask):
    image = torch.rand(3, 32, 32)
    (found,) = ask(lambda image: image.zero_() is None or GOOD).predict([image])
    assert (found["labels"].tolist(), found["scores"].tolist()) == ([0, 1], [0.5, 0.25]) and image.any()
    assert ask(lambda _: dict.fromkeys(GOOD, ())).predict([image])[0]["boxes"].shape == (0, 4)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ([GOOD, GOOD], "one dict with"),
        (GOOD | {"scores": [0.5]}, "2 boxes, 2 labels and 1 scores"),
        (GOOD | {"scores": [25, 50]}, "scores run to 50"),
        (GOOD | {"scores": [np.nan, 1]}, "NaN"),
        (GOOD | {"labels": [1, 2]}, "empty name first"),
        (GOOD | {"labels": ["red", "blue"]}, "'blue' is none of the classes"),
        (GOOD | {"boxes": [[20, 20, 5, 5]] * 2}, "is inverted"),
        (GOOD | {"boxes": [[0.1, 0.1, 0.5, 0.5]] * 2}, "look like fractions"),
        (GOOD | {"boxes": [[300, 300, 400, 400]] * 2}, "outside the image"),
        (GOOD | {"boxes": [1, 2]}, r"expected \(N, 4\)"),
    ],
)
def test_a_wrong_answer_is_named(answer, cause, ask):
    with pytest.raises(ValueError, match=cause):
        ask(lambda _: answer).predict([torch.rand(3, 32, 32)])


def test_the_command_line_takes_a_function(shell, pair, tmp_path):
    flags = "evaluate", "--model=test_query_only:predict", f"--data={pair}", "--attack=none", f"--out={tmp_path}"
    assert "--classes" in shell(*flags)[1]
    status, printed = shell(*flags, "--classes=red,green")
    assert status == 0
    assert "attacked as a service" in " ".join(printed.split())


def test_hiding_the_gradients_is_no_gain_in_a_comparison(ask, run):
    asked = run("square:queries=3", ask())
    with pytest.raises(ValueError, match="was a black box"):
        run(["square:queries=3", "apgd"]).compare(asked)
    assert run("square:queries=3").compare(asked)["headline"][0]["difference"] == 0
