"""What was written against the first release keeps working."""

import ast
import inspect
import json
import operator
import shutil
from pathlib import Path

import numpy as np
import pytest
import robust_det
from robust_det import Results
from robust_det.attacks import Auto

import toy

TESTS = Path(__file__).parent
SURFACE = (TESTS / "released.txt").read_text().splitlines()[1:]
COMMANDS = [line.split()[1:] for line in SURFACE if line.startswith("robust-det")]
MAY_CHANGE = {("evaluate", "attacks")}  # defaults


def released_signature(text):
    arguments = ast.parse(f"def released({text}: pass").body[0].args
    positional = [each.arg for each in arguments.args]
    defaults = dict(zip(reversed(positional), reversed(arguments.defaults), strict=False))
    defaults |= {each.arg: value for each, value in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)}
    return positional, {name: ast.literal_eval(value) for name, value in defaults.items()}, arguments.kwarg


def test_names_and_parameters():
    for line in SURFACE[: -len(COMMANDS)]:
        name, _, text = line.partition("(")
        thing = operator.attrgetter(name)(robust_det)
        if not text:
            continue
        positional, defaults, more = released_signature(text)
        now = {key: each for key, each in inspect.signature(thing).parameters.items() if key != "self"}
        by_position = [key for key, each in now.items() if each.kind == each.POSITIONAL_OR_KEYWORD]
        assert by_position[: len(positional)] == positional, name
        for key, value in defaults.items():
            assert value is ... or now[key].default == value or (name, key) in MAY_CHANGE, (name, key)
        needed = {key for key, each in now.items() if each.default is each.empty and each.kind != each.VAR_KEYWORD}
        assert needed <= set(positional) - defaults.keys(), name
        assert not more or any(each.kind == each.VAR_KEYWORD for each in now.values()), name


@pytest.mark.parametrize("words", COMMANDS, ids=operator.itemgetter(0))
def test_flags(words, shell):
    status, text = shell(words[0], "--help")
    assert status == 0 and set(words[1:]) <= set(text.split())


# By the first release, for four images at 1/255: AP, and the gradients and queries of an image.
VERSION_1 = {
    "apgd:objective=ap,steps=20": (0.559158, 20, 1),
    "apgd:objective=vanish,steps=10": (0.968119, 10, 1),
    "apgd:objective=mislocalise,steps=10": (0.525990, 10, 1),
    "fgsm:objective=training": (0.848581, 1, 0),
    "square:queries=30": (0.763861, 0, 30),
    "noise": (0.964356, 0, 0),
}


def test_version_1_of_the_suite_gives_the_released_figures(run, make, squares):
    (suite,) = run("auto:version=1", make(device="cpu"), squares, limit=4, eps="1/255")["attacks"]
    assert (suite["suite_version"], suite["metrics"]["AP"]) == ("v1", pytest.approx(0.525990, abs=1e-6))
    assert [member["spec"] for member in suite["members"]] == list(VERSION_1)
    for member in suite["members"]:
        figures = member["metrics"]["AP"], member["gradients"] / 4, member["queries"] / 4
        assert figures == pytest.approx(VERSION_1[member["spec"]], abs=1e-6), member["spec"]
    assert [member["chosen"] for member in suite["members"]] == [0, 0, 4, 0, 0, 0]


VERSION_2 = {
    "ap-descent:steps=59,early_stop=true": (0.524950, 59, 4),
    "ap-descent:steps=20,random_start=true,early_stop=true": (0.513729, 20, 3),
    "apgd:objective=ap,steps=20,early_stop=true": (0.559158, 20, 1),
    **dict(list(VERSION_1.items())[3:]),
}


def test_version_2_of_the_suite_is_the_default_and_gives_its_figures(run, make, squares):
    results = run("auto", make(device="cpu"), squares, limit=4, eps="1/255")
    (suite,) = results["attacks"]
    assert (suite["suite_version"], suite["metrics"]["AP"]) == ("v2", pytest.approx(0.513729, abs=1e-6))
    assert [member["spec"] for member in suite["members"]] == list(VERSION_2)
    for member in suite["members"]:
        figures = member["metrics"]["AP"], member["gradients"] / 4, member["queries"] / 4
        assert figures == pytest.approx(VERSION_2[member["spec"]], abs=1e-6), member["spec"]
    assert suite["gradients"] <= 4 * 100 and "suite v2" in str(results)


def test_version_1_of_the_suite_generates_the_released_images(make):
    detector = make(device="cpu")
    found = detector.predict(Auto(detector, 2 / 255, version=1).generate(*toy.batch(2)))
    scores = [[0.496094, 0.489259, 0.132515], [0.473657, 0.428233, 0.111628]]
    np.testing.assert_allclose([each["scores"][:3] for each in found], scores, atol=1e-4)
    corners = [[29.9672, -2.0188], [2.2359, -2.0828]]
    np.testing.assert_allclose([each["boxes"][0, :2] for each in found], corners, atol=1e-3)


RELEASED = json.loads((TESTS / "format-1-auto" / "results.json").read_text())
COMMAND = "evaluate --model toy:adapter --data data/labels.json --device cpu --eps 2/255 --steps 2 --out run"
ATTACKS = "--attack auto --attack pgd --attack apgd"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """What the first release made of COMMAND and ATTACKS, beside its data."""
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    toy.write_coco(Path("data"), 3)
    return shutil.copytree(TESTS / "format-1-auto", Path("run"))


def assert_released_figures(results):
    def rows(results):
        return [each for entry in results["attacks"] for each in (entry, *entry.get("members", ()))]

    assert RELEASED.keys() <= results.keys() and RELEASED["settings"].items() <= results["settings"].items()
    assert results["clean"] == pytest.approx(RELEASED["clean"])
    for ours, theirs in zip(rows(results), rows(RELEASED), strict=True):
        for key in theirs.keys() - {"interval", "seconds", "members", "norms", "failed", "worst"}:
            # The release's own objective moves by up to 2e-4 of its value between SSE, AVX2 and AVX-512.
            share = 1e-3 if key == "objective_by_step" and theirs[key] else None
            assert ours[key] == pytest.approx(theirs[key], rel=share, abs=1e-4), (ours["key"], key)


def test_a_format_1_suite_opens_with_the_same_figures(folder, shell):
    assert_released_figures(Results(folder))
    assert "suite v1" in str(Results(folder))
    assert shell("report", folder)[0] == 0
    assert_released_figures(Results(folder))


@pytest.mark.parametrize("kept", [27, 13, 1], ids=["whole", "half", "barely begun"])
def test_a_format_1_suite_resumes_under_its_bare_name(folder, shell, kept):
    (old,) = folder.glob("records/*")
    lines = old.read_text().splitlines(True)
    old.write_text("".join(lines[:kept]))
    for _ in range(2):
        status, text = shell(*COMMAND.split(), *ATTACKS.split())
        assert status == 0 and "WARNING" not in text, text
        assert_released_figures(Results(folder))
        assert sum(len(path.read_text().splitlines()) for path in folder.glob("records/*")) == len(lines) == 27


def test_a_format_1_folder_refuses_a_model_that_answers_otherwise(folder, shell, monkeypatch):
    monkeypatch.setattr(toy, "adapter", lambda: toy.Toy(lambda images: images * 0.99))
    status, text = shell(*COMMAND.split(), *ATTACKS.split())
    assert status == 2 and "the detections on image 0 are others now" in text
