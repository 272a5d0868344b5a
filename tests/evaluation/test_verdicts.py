"""A verdict does not change or pass by mistake, a figure is right, and a run can go on."""

import json
import os
from itertools import count
from xml.etree import ElementTree

import pytest
import torch
from PIL import Image
from robust_det import RobustDetector, run_plan
from robust_det.attacks import APGD, Noise, PixelAttack

import toy

TOY = toy.Toy()


def answer(image):
    with torch.no_grad():
        return TOY.detect([torch.tensor(image.numpy())])[0].as_dict()


def service(function):
    return RobustDetector.from_function(function, classes=toy.CLASSES)


@pytest.fixture
def plan(pair, tmp_path, shell):
    def plan(least, more="attacks = ['none']"):
        gate = f"[[gates]]\nmetric = 'recall'\nat_least = {least}\nunder = 'clean'"
        text = f"version = 1\ndata = '{pair}'\n{more}\n[[models]]\nname = 'm'\nmodel = 'toy:adapter'\n{gate}"
        (tmp_path / "plan.toml").write_text(text)
        return shell("run", tmp_path / "plan.toml", "--out", tmp_path / "out")[0]

    return plan


def test_a_refused_plan_withdraws_the_last_verdict(plan, tmp_path):
    assert plan(50) == 0
    assert plan(50, "attacks = ['none']\nlimit = 1") == 2
    for suite in ElementTree.parse(tmp_path / "out/junit.xml").iter("testsuite"):
        assert suite.get("errors") == "1" and suite.get("failures") == "0"


def test_a_second_plan_cannot_enter_a_folder_in_use(plan, tmp_path, monkeypatch):
    def second_plan(images):
        is_running = any((tmp_path / "out").glob("runs/*/run.json"))
        if is_running and toy.adapter is first_model:
            monkeypatch.undo()
            with pytest.raises(ValueError, match="another run is writing"):
                run_plan(tmp_path / "plan.toml", out=tmp_path / "out")
            refused.append(True)
        return images

    def first_model():
        return toy.Toy(second_plan)

    refused = []
    monkeypatch.setattr(toy, "adapter", first_model)
    assert plan(50) == 0 and refused


def test_another_threshold_does_not_change_a_verdict(plan, shell, tmp_path):
    assert plan(60, "attacks = ['none']\nthreshold = 0.99") == 1
    shell("report", tmp_path / "out/runs/m", "--threshold", 0.3)
    assert not json.loads((tmp_path / "out/runs/m/results.json").read_text())["gates"][0]["passed"]


def interrupted(detector, images, targets):
    raise KeyboardInterrupt


def test_an_interrupted_attack_can_be_taken_out_of_a_plan(plan):
    assert plan(50, f"attacks = ['fgsm', '{__name__}:interrupted']") == 130
    assert plan(50, "attacks = ['fgsm']") == 0


def test_a_gate_says_when_it_lies_within_the_interval(run, squares):
    results = run("none", data=squares, gates=[{"metric": "AP", "at_least": 0.9}, {"metric": "AP", "at_least": 0.01}])
    assert [gate["within_interval"] for gate in results["gates"]] == [True, False]


def test_runs_against_their_own_detections_are_not_compared(run, shell, pair, tmp_path):
    Image.fromarray(toy.scene(0)[0]).save(tmp_path / "0.png")
    blind = service(lambda image: {"boxes": [[1, 1, 9, 9]], "labels": [0], "scores": [0.9]})
    a, b = (run("noise", each, data=tmp_path / "0.png").path for each in (service(answer), blind))
    assert shell("compare", a, b, "--max-drop", 2)[0] == 2


@pytest.mark.parametrize("score", [0.3, 0.7, 0.9])
def test_a_score_equal_to_the_threshold_counts(run, score):
    def rounded(image):
        found = answer(image)
        return found | {"scores": [score if each > 0.8 else 0.1 for each in found["scores"]]}

    assert run("none", service(rounded), threshold=score)["clean_details"]["operating_point"]["recall"] == 1


def test_two_suites_keep_their_own_members(run):
    class Weak(PixelAttack):
        version: int = 1

        def members(self, estimator):
            return [("noise", Noise(estimator, self.eps))]

    class Strong(Weak):
        def members(self, estimator):
            return [("apgd", APGD(estimator, self.eps, steps=2))]

    rows = run([Weak, Strong])["attacks"]
    assert [[member["name"] for member in row["members"]] for row in rows] == [["noise"], ["apgd"]]


def test_a_png_does_not_outlive_its_result(run, tmp_path):
    def sometimes(images):
        if os.environ.get("TOY_FAILS") and images.shape[2] != 48:
            raise RuntimeError("lost")
        return images

    options = {"steps": 6, "out": tmp_path, "detector": RobustDetector(toy.Toy(sometimes), device="cpu")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOY_FAILS", "1")
        run("ap-descent", save_images=True, **options)
    assert list(tmp_path.glob("images/*/*.png"))
    run("ap-descent", **options)  # the retried image changes the prices, so all are attacked again
    assert not list(tmp_path.glob("images/*/*.png"))


def test_min_eps_does_not_call_an_untouched_image_unbroken(run, make):
    results = run("min-eps:max_eps=2/255", make(toy.Toy(lambda images: images.detach() + 0 * images)))
    (row,) = results["attacks"]
    assert row["min_eps"]["never_broke"] == 0 and "no pixel changed" in row["faults"]


def test_a_resume_gets_past_a_service_that_fails_one_call_in_five(run, tmp_path):
    def flaky(image, calls=count(1)):  # noqa: B008
        if next(calls) % 5 == 0:
            raise RuntimeError("503 \udcff Service Unavailable")
        return answer(image)

    first, second = (run("square:queries=12", service(flaky), out=tmp_path)["attacks"][0] for _ in range(2))
    assert "503 \\udcff" in first["failed"][0]["error"] and not second["failed"]


def test_an_edited_docstring_does_not_refuse_a_resume(run, make, tmp_path):
    def defended(docstring, factor):
        exec(
            f"def dim(x):\n    {docstring}\n    if x is None:\n        return None\n    return x * {factor}",
            names := {},
        )
        return make(preprocessing_defences=names["dim"])

    for docstring in ('"Dims."', '"Dims the image."', ""):
        assert run("noise", defended(docstring, 0.9), out=tmp_path)["attacks"]
    with pytest.raises(ValueError, match="has changed"):
        run("noise", defended("", 0.8), out=tmp_path)


def test_an_l2_budget_is_not_named_in_levels(run):
    assert "255" not in run("pgd", norm=2, eps=1)["attacks"][0]["key"]


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["evaluate", "--min-size", 80000], "--min-size"),
        (["evaluate", "--norm", 2, "--eps", "1e300"], "eps"),
        (["evaluate", "--attack", "square:queries=10000000"], "queries"),
        (["evaluate", "--attack", "pgd:max_iter=10000000"], "max_iter"),
        (["evaluate", "--attack", "apgd:restarts=100000"], "restarts"),
        (["evaluate", "--defense", "smoothing:window_size=3000"], "window_size"),
        (["evaluate", "--tile", 2], "tile"),
        (["patch", "--size", 320000], "--size"),
        (["train", "--batch-size", 10**15], "--batch-size"),
    ],
)
def test_a_number_past_its_limit_is_refused_by_name(words, named, shell, pair, tmp_path):
    status, text = shell(*words, "--model", "toy:adapter", "--data", pair, "--out", tmp_path / "out")
    assert status == 2 and named in text.splitlines()[-1] and not (tmp_path / "out").exists()


def test_compare_pairs_a_stored_patch_with_and_without_a_defense(run, make, squares, tmp_path):
    Image.new("RGB", (8, 8), "blue").save(patch := tmp_path / "blue.png")
    clipped = make(preprocessing_defences=lambda images: images.clamp(0.44, 0.56))
    defended, plain = (run("patch", each, squares, patch=patch) for each in (clipped, make()))
    assert defended["attacks"][0]["unaware"]
    assert "in the row patch" in " ".join(defended.compare(plain, max_drop=0.1)["reasons"])
    assert plain.compare(defended, max_drop=0.1)["passed"]


def test_a_gate_is_not_judged_by_black_box_attacks_that_are_no_longer_asked_for(run, make, tmp_path):
    run(None, make(black_box=True), out=tmp_path)
    assert run(None, out=tmp_path)["attacks"][0]["name"] == "guided"
    with pytest.raises(ValueError, match="holds black-box attacks"):
        run(None, out=tmp_path, gates=[{"metric": "AP", "at_least": 0.4}])


def test_an_attack_that_ends_above_its_own_lowest_ap_is_warned_of(run, squares):
    results = run("ap-descent", data=squares, limit=6, eps="2/255", steps=10)
    row, (check,) = results["attacks"][0], [each for each in results["checks"] if each["name"] == "convergence"]
    assert row["metrics"]["AP"] > min(row["ap_by_step"]) + 0.05 and "at an earlier step" in check["message"]


def test_an_interval_has_a_width_where_one_class_is_always_found_and_one_never(run, make, squares):
    half_blind = toy.Toy()
    half_blind.model.head.bias.data[1] = -40
    low, high = run("none", make(half_blind), squares, limit=6)["clean_details"]["interval"]
    assert low < 0.47 < 0.53 < high


def test_compare_pairs_rows_whose_keys_differ(run):
    one, both = run("apgd"), run("apgd", eps=["2/255", "4/255"])
    assert one["attacks"][0]["key"] != both["attacks"][1]["key"] and one.compare(both, max_drop=0.01)["passed"]
