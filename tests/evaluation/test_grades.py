"""A figure is graded once, by what its attack did, and every output shows that grade."""

import csv
import html
import io
import json
import re
from xml.etree import ElementTree

import pytest
import torch
from PIL import Image
from robust_det import RobustDetector, explore, run_plan
from robust_det.attacks import APDescent
from robust_det.report.comparison import comparison

import toy

GATE = [{"metric": "AP", "at_least": 0}]


def nan_gradients():
    def before(images):
        images = images * 1
        if images.requires_grad:
            images.register_hook(lambda gradient: gradient * torch.nan)
        return images

    return toy.Toy(before)


def lost_gradients():
    """As an ONNX file whose graph could not be converted."""
    adapter = toy.Toy()
    adapter.withheld = frozenset({"candidates", "losses"})
    return adapter


def shown_grades(text):
    text = " ".join(html.unescape(re.sub(r"<(style|script).*?</\1>", "", text, flags=re.DOTALL)).split())
    patterns = {
        "robust": r"Robust mAP at|robust mAP at|4/255 is robust\.|figures are robust|, robust$",
        "limited": r"limited \(",
        "faulty": r"FAULTY",
    }
    return {grade for grade, pattern in patterns.items() if re.search(pattern, text)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("grade", "model", "steps"),
    [("robust", "toy:adapter", None), ("limited", "toy:adapter", 2), ("faulty", f"{__name__}:nan_gradients", 2)],
)
def test_every_output_shows_the_same_grade(grade, model, steps, pair, tmp_path):
    lines = ["version = 1", f"data = '{pair}'", "eps = ['4/255']", f"steps = {steps}" if steps else ""]
    lines += ["[[models]]", "name = 'm'", f"model = '{model}'", "[[gates]]", "metric = 'AP'", "at_least = 0"]
    (tmp_path / "plan.toml").write_text("\n".join(lines))
    outcome = run_plan(tmp_path / "plan.toml", out=tmp_path / "out")
    results = outcome.runs["m"]
    trial = explore(RobustDetector(model), pair).run("0.png", eps="4/255", steps=steps)
    (card,) = json.loads((outcome.path / "cards/m.json").read_text())["runs"]
    junit = ElementTree.parse(outcome.path / "junit.xml")

    stored = {
        "run": results["grade"],
        "row": results["attacks"][0]["grade"],
        "gate": results["gates"][0]["grade"],
        "card": card["grade"],
        "card's attack": card["worst_attacks"][0]["grade"],
        "junit": junit.find(".//property[@name='grade']").get("value"),
        "csv": list(csv.DictReader(io.StringIO(comparison([results], "csv"))))[1]["grade"],
        "pandas": results.to_pandas()["grade"][1],
        "compare": results.compare(results)["headline"][0]["grades"][0],
        "explorer": trial.grade,
    }
    assert stored == dict.fromkeys(stored, grade)
    texts = {
        "terminal": str(results),
        "notebook": results._repr_html_(),
        "report": (results.path / "report.html").read_text(),
        "index": (outcome.path / "index.html").read_text(),
        "junit": (outcome.path / "junit.xml").read_text(),
        "compare": str(results.compare(results)),
        "explorer": trial.harm,
        **{kind: comparison([results], kind) for kind in ("markdown", "latex")},
        **{f"{kind} of two": comparison([results] * 2, kind) for kind in ("text", "html")},
    }
    assert {name: shown_grades(text) for name, text in texts.items()} == {name: {grade} for name in texts}
    assert outcome.passed == (grade != "faulty")
    assert ("limited (only 2 steps)" in outcome.verdict.splitlines()[0]) == (grade == "limited")


def auto(detector, images, targets, eps):
    gradients = detector.gradients(images, targets)
    return [image + eps * gradient.sign() for image, gradient in zip(images, gradients, strict=True)]


class OwnDescent(APDescent):
    """A subclass may do anything."""


@pytest.mark.parametrize("attack", [auto, OwnDescent, "fgsm", "apgd:steps=30"])
def test_only_our_own_descent_is_robust(run, attack):
    (row,) = run(attack, steps=None)["attacks"]
    assert row["limits"] == ["another attack than AP descent"]


def test_a_weaker_attack_beside_a_robust_one_leaves_the_figure_robust(run):
    results = run(["noise", "ap-descent"], steps=None, gates=GATE)
    assert [row["grade"] for row in results["attacks"]] == ["limited", "robust"]
    assert results["gates"][0]["grade"] == results["grade"] == "robust"


def test_a_gate_on_the_weaker_attack_alone_is_limited(run):
    results = run(["noise", "ap-descent"], steps=None, gates=[GATE[0] | {"under": "noise"}])
    assert "Gate passed" in str(results)
    assert results["gates"][0]["grade"] == "limited"


@pytest.mark.parametrize("attacks", [None, "auto"])
def test_a_fallback_that_nobody_asked_for_is_faulty(run, make, attacks):
    results = run(attacks, make(lost_gradients()), limit=1, gates=GATE)
    assert results["attacks"][0]["faults"] == ["no gradients"]
    assert "--black-box" in results.shortfalls(None)[0]


def test_a_service_is_a_black_box_by_its_nature(run, make):
    hidden = toy.Toy()

    def service(image):
        return hidden.detect([torch.tensor(image.numpy())])[0].as_dict()

    assert run(None, make(service, classes=toy.CLASSES), limit=1)["grade"] == "limited"


def test_a_fallback_is_limited_once_it_is_asked_for(run, make, tmp_path):
    options = {"detector": make(lost_gradients()), "limit": 1, "gates": GATE, "out": tmp_path}
    run(None, **options)
    assert run("none", **options).shortfalls(None)
    results = run("guided", **options)
    assert results["limits"] == ["a black box"]
    assert not results.shortfalls(None)


@pytest.mark.parametrize("attack", ["ap-descent:steps=30,restarts=23", APDescent(eps=4 / 255, restarts=20)])
def test_steps_that_restarts_divide_give_no_robust_figure(attack, run):
    (limit,) = run(attack, limit=1, steps=None)["limits"]
    assert "divided among" in limit


def test_a_comparison_names_no_steps_that_a_run_did_not_take(run):
    default, short = (run(attack, limit=1, steps=None) for attack in ("ap-descent", "ap-descent:steps=3"))
    assert "differ in their steps" not in " ".join(default.compare(short)["notes"])


def test_the_lowest_figure_is_limited_for_its_own_reason(run):
    assert run(["ap-descent", "noise"], limit=1)["limits"] == ["only 2 steps"]


def test_a_blocked_gradient_is_faulty(run, make):
    results = run("apgd", make(toy.Toy(lambda images: images.new_tensor(images.tolist()))), limit=1)
    assert results["grade"] == "faulty"


@pytest.mark.parametrize("weaker", [{"attacks": "noise"}, {"steps": 1}])
def test_runs_that_were_not_attacked_alike_are_not_ranked(run, weaker):
    options = {"attacks": ["ap-descent", "noise"], "steps": 3}
    compared = run(**options).compare(run(**options | weaker))
    assert compared["headline"][0]["finding"] == "not comparable"


def test_a_further_weak_attack_does_not_prevent_a_ranking(run):
    assert run("apgd").compare(run(["apgd", "noise"]))["headline"][0]["finding"] != "not comparable"


def test_two_models_under_two_attacks_are_not_ranked(run, make):
    other = toy.Toy()
    other.model.head.bias.data[:2] += 1
    compared = run("apgd").compare(run("noise", make(other)), attacks=["apgd", "noise"])
    assert compared["headline"][0]["finding"] == "not comparable"


def test_a_plan_is_judged_by_the_rows_that_it_now_has(pair, tmp_path):
    def outcome(eps):
        lines = ["version = 1", f"data = '{pair}'", "steps = 2", f"eps = ['{eps}']", "[[models]]", "name = 'm'"]
        lines += ["model = 'toy:adapter'", "[[gates]]", "metric = 'AP'", "at_least = 20"]
        (tmp_path / "plan.toml").write_text("\n".join(lines))
        return run_plan(tmp_path / "plan.toml", out=tmp_path / "out")

    assert [outcome(eps).passed for eps in ("4/255", "1/255", "4/255")] == [False, True, False]
    assert [row["eps"] for row in outcome("1/255").runs["m"]["attacks"]] == [1 / 255]


@pytest.fixture
def photo(tmp_path):
    """An image without labels."""
    Image.fromarray(toy.scene(0)[0]).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def test_a_gate_on_the_models_own_detections_must_be_asked_for(run, photo):
    with pytest.raises(ValueError, match="--truth clean"):
        run("none", data=photo, gates=GATE)
    assert run("none", data=photo, truth="clean", gates=GATE)["gates"][0]["passed"]


def test_a_later_gate_on_the_models_own_detections_fails(run, photo):
    assert "--truth clean" in run("none", data=photo).shortfalls(0.0)[0]
