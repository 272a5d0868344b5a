import json
import re
import shutil
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
from robust_det import Results, run_plan
from robust_det.plans.file import PlanFile

PLAN = """\
version = 1
title = "Squares <b>&"
data = "data/labels.json"
device = "cpu"
attacks = [
  "noise",
  "apgd",
]
eps = ["1/255"]
steps = 2
defenses = ["none", "squeezing:bit_depth=7"]

[[models]]
name = "../dim"
model = "planned_models:dim"

[[models]]
name = "toy"
model = "toy:adapter"
threshold = 0.3

[[gates]]
metric = "AP"
at_least = 10

[[gates]]
metric = "recall"
at_least = 90
under = "clean"
class = "red"
models = ["toy"]
"""
ASKED = """\
import torch, toy

def predict(image):
    return toy.adapter().detect([torch.tensor(image.numpy())])[0].as_dict()
"""
MODELS = "import toy\n\ndef dim():\n    return toy.Toy(lambda images: images * 0.3)\n"


@pytest.fixture
def plan(pair, tmp_path, monkeypatch):
    """Writes the plan with one change, away from the working directory."""
    shutil.copytree(pair.parent, tmp_path / "plans" / "data")
    (tmp_path / "plans" / "planned_models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)

    def write(old="", new=""):
        assert old in PLAN
        Path("plans/plan.toml").write_text(PLAN.replace(old, new, 1))
        return "plans/plan.toml"

    return write


def records():
    return sum(len(path.read_text().splitlines()) for path in Path("out").glob("runs/*/records/*"))


@pytest.mark.slow
def test_a_plan_runs_its_grid_gives_a_verdict_and_resumes(plan, shell, tmp_path):
    status, text = shell("run", plan(), "--out=out", "--dry-run")
    assert status == 0 and "28 of 28 are to do" in " ".join(text.split()) and not Path("out").exists()

    status, text = shell("run", plan(), "--out=out")
    assert status == 1 and "FAILED for ../dim" in text and records() == 28 and Path.cwd() == tmp_path
    page = Path("out/index.html").read_text()
    assert "Squares &lt;b&gt;&amp;" in page and page.index("FAILED for") < page.index("<table>")
    ranked = re.findall(r'href="([^"]*)"', page.partition("<table>")[2].partition("</table>")[0])
    runs = [Results(Path("out", unquote(each)).parent) for each in ranked]
    assert all(run.path.parent == Path("out/runs") for run in runs) and len(runs) == 4
    worst = [min(entry["metrics"]["AP"] for entry in run["attacks"]) for run in runs]
    assert worst == sorted(worst, reverse=True) and worst[0] > worst[-1]

    card = json.loads(Path("out/cards/toy.json").read_text())
    own = Results("out/runs/toy")
    assert card["passed"] and [run["threshold"] for run in card["runs"]] == [0.3, 0.3]
    assert card["runs"][0]["worst_attacks"][0]["AP"] == own["attacks"][1]["metrics"]["AP"]
    assert len(own["gates"]) == 2 and len(Results("out/runs/dim")["gates"]) == 1
    suites = ElementTree.parse("out/junit.xml").getroot()
    failed = {case.get("classname") for case in suites.iter("testcase") if case.find("failure") is not None}
    assert failed == {"../dim", "../dim+squeezing:bit_depth=7"}
    assert (suites.get("tests"), suites.get("failures")) == ("10", str(len(list(suites.iter("failure")))))

    status, text = shell("run", plan("at_least = 10", 'at_least = 10\nmodels = "toy"'), "--out=out")
    assert "0 of 28 are to do" in " ".join(text.split()) and records() == 28
    assert "4 of 4 gates met" in Path("out/index.html").read_text()
    assert status == 1 and "../dim: The clean AP50 is only 0.0" in text  # it has no gate, but is faulty
    status, text = shell("run", plan("steps = 2", "steps = 3"), "--out=out")
    assert status == 2 and "steps: was 2, now 3" in text


@pytest.mark.parametrize(
    ("old", "new", "place", "message"),
    [
        ("version = 1", "version = 2", "plan.toml", "version = 1"),
        ("steps = 2", "stpes = 2", "stpes", "Did you mean steps"),
        ("steps = 2", "steps = 2.5", "steps", "whole number"),
        ("steps = 2", "steps = ", "line 10", "not valid TOML"),
        ("steps = 2", 'corruptions = ["fog", "fgo"]', "corruptions", "Did you mean fog"),
        ('"1/255"', "8", "eps", "Did you mean 8/255"),
        ('"apgd"', '"apdg"', "apdg", "Did you mean apgd"),
        ('"noise"', '"noise:level=3"', "Noise", "it has no 'level'"),
        ("squeezing:", "squeezng:", "squeezng", "Did you mean squeezing"),
        ("data/labels", "data/lables", "data/lables", "there is no file"),
        ("toy:adapter", "toy:adaptor", "models[1]", "cannot load"),
        ("threshold = 0.3", "threshold = 3", "models[1].threshold", "at most 1"),
        ("threshold = 0.3", 'eps = "2/255"', "models[1].eps", "move it above"),
        ('name = "toy"', 'name = "DIM"', "models[1]", "share a folder"),
        ("at_least = 90", "at_least = 0.9", "gates[1].at_least", "write 90"),
        ('"recall"', '"recal"', "gates[1].metric", "recall"),
        ('"red"', '"rde"', "gates[1]", "Did you mean red"),
        ('under = "clean"', 'under = "pgd"', "gates[1]", "nothing in this run"),
        ('["toy"]', '["tyo"]', "gates[1].models", "no model 'tyo'"),
    ],
)
def test_a_typo_is_named_by_its_place_before_any_work(plan, shell, old, new, place, message):
    status, text = shell("run", plan(old, new), "--out=out")
    assert status == 2 and message in text and place in text, text
    assert not Path("out").exists()


def test_a_folder_of_other_files_is_left_alone(plan, shell):
    status, text = shell("run", plan(), "--out=plans")
    assert status == 2 and "holds other files" in text


def test_a_plan_as_windows_saves_it_with_several_data_sets(plan):
    two = '[[data]]\nname = "día"\npath = "a.json"\n[[data]]\npath = "night.json"\nlimit = 3\n'
    Path("windows.toml").write_bytes(
        (PLAN.replace('data = "data/labels.json"', "") + two).replace("\n", "\r\n").encode("utf-16")
    )
    runs = {run.name: run.data for run in PlanFile(Path("windows.toml")).runs}
    assert len(runs) == 8 and (runs["toy@night"].data, runs["toy@night"].limit, runs["toy@día"].limit) == (
        "night.json",
        3,
        None,
    )


def test_the_guides_plan_is_sound(tmp_path):
    guide = (Path(__file__).parents[2] / "docs" / "release.md").read_text()
    (tmp_path / "plan.toml").write_text(re.search(r"```toml\n(.*?)```", guide, re.DOTALL)[1])
    assert any(run.gates for run in PlanFile(tmp_path / "plan.toml").runs)


def test_a_model_that_is_only_asked_has_its_own_columns(plan, shell):
    path = Path(plan('  "apgd",\n', ""))
    path.with_name("asked_model.py").write_text(ASKED)
    asked = 'model = "asked_model:predict"\nclasses = ["red", "green"]'
    path.write_text(path.read_text().replace('model = "planned_models:dim"', asked))
    assert shell("run", path, "--out=out")[0] == 0
    page = Path("out/index.html").read_text()
    assert "AP under noise at 1/255, limited (a black box)<" in page
    assert "AP under noise at 1/255, limited (another attack than AP descent)<" in page
    assert "can only query the model" in ElementTree.parse("out/junit.xml").findtext("testsuite/system-out")


def test_a_class_name_may_hold_a_comma(plan):
    source = 'steps = 2\nsource_model = "toy:adapter"\nsource_classes = ["red, dark", "green"]'
    assert PlanFile(Path(plan("steps = 2", source))).runs[0].sources[0].classes == ["red, dark", "green"]


def test_a_plan_runs_from_python(plan):
    outcome = run_plan(plan('"none", "squeezing:bit_depth=7"', '"none"'), out="out")
    assert not outcome.passed and "FAILED for ../dim" in str(outcome)
    assert outcome.runs["toy"]["clean"] == Results("out/runs/toy")["clean"]


def test_a_run_has_the_plans_name_in_every_output(plan, shell):
    run_plan(plan('  "apgd",\n', ""), out="out")
    folders = "out/runs/toy", "out/runs/toy+squeezing_bit_depth=7"
    name = "toy+squeezing:bit_depth=7"
    assert Results(folders[1]).name == name
    assert Results(folders[0]).compare(folders[1])["b"] == name
    assert f"\n{name}," in shell("report", *folders, "--format=csv")[1]
    assert "squeezing_bit_depth=7 has" not in Path("out/index.html").read_text()
