import html
import json
import re
import shutil
from pathlib import Path
from urllib.parse import unquote

import pytest
from robust_det import RobustDetector, evaluate
from robust_det.report.comparison import comparison

import toy


class Sturdy(toy.Toy):
    """More sure of its squares, and with boxes that no attack moves."""

    def __init__(self, **options):
        super().__init__(**options)
        self.model.head.weight.data[2:] = 0
        self.model.head.bias.data[:2] = -6


@pytest.fixture(scope="module")
def runs(squares, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")

    def run(name, model, attacks=("apgd", "noise"), data=squares, **options):
        options = {"eps": "2/255", "steps": 2, "out": folder / name, "progress": False} | options
        return evaluate(RobustDetector(model, device="cpu"), data, attacks=attacks, **options)

    run.plain, run.sturdy = run("plain", toy.Toy()), run("st#urdy", Sturdy())
    return run


def test_a_run_differs_from_itself_by_nothing(runs, shell):
    status, text = shell("compare", runs.plain.path, runs.plain.path, "--json", "--max-drop=0")
    found = json.loads(text)
    assert status == 0 and found["passed"] and len(found["rows"]) == 3
    for row in found["headline"] + found["rows"]:
        for each in (row, row["recall"]):
            assert (each["difference"], each["interval"], each["finding"]) == (0, [0, 0], "identical")
        assert row["classes"] == row["images"] == []


def test_a_real_drop_fails_and_is_explained(runs, shell):
    old, new = runs.sturdy, runs.plain
    found = old.compare(new, max_drop=0.05)
    worst = found["headline"][0]
    assert (worst["a"], worst["b"]) == pytest.approx([run["attacks"][0]["metrics"]["AP"] for run in (old, new)])
    assert worst["attacks"] == ["apgd", "apgd"] and worst["finding"] == "lower" and worst["interval"][1] < 0
    assert worst["recall"]["b"] == new["attacks"][0]["operating_point"]["recall"]
    assert {each["name"]: each["b"] for each in worst["classes"]} == new["attacks"][0]["per_class"]
    losses = [each["found"][0] - each["found"][1] for each in worst["images"]]
    assert losses == sorted(losses, reverse=True) and losses[0] > 0
    assert "plain is worse, by more than noise" in found["verdict"][0] and found["passed"] is False
    assert shell("compare", old.path, new.path, "--max-drop=0.5")[0] == 1
    assert shell("compare", old.path, new.path, "--max-drop=100")[0] == shell("compare", old.path, new.path)[0] == 0


def test_two_attacks_of_one_run(runs, shell):
    status, text = shell("compare", runs.plain.path, "--attack=noise", "--attack=apgd")
    assert status == 0 and "apgd is the stronger attack, by more than noise" in " ".join(text.split())
    assert "use one of clean, apgd, noise" in shell("compare", runs.plain.path, "--attack=pgd", "--attack=apgd")[1]
    assert shell("compare", runs.plain.path)[0] == 2


@pytest.mark.parametrize("options", [{"attacks": "noise"}, {"steps": 1}], ids=["no such attack", "fewer steps"])
def test_b_cannot_pass_by_being_attacked_less(runs, options):
    found = runs.plain.compare(runs(f"less-{min(options)}", toy.Toy(), **options), max_drop=1)
    assert found["only_in_a"] == ["apgd at 2/255"] and "lacks apgd at 2/255" in found["reasons"][0]
    assert found["headline"][0]["finding"] == "not comparable"


def test_failures_fail_the_gate_and_decide_nothing(runs):
    broken = runs("broken", toy.Toy(lambda images: images if images.shape[2] == 48 else 1 / 0))
    for found in (runs.plain.compare(broken, max_drop=1), broken.compare(runs.plain, max_drop=1)):
        assert "ZeroDivisionError" in found["reasons"][0] and {row["finding"] for row in found["rows"]} == {"faulty"}
    assert "**" not in comparison([broken, runs.plain], "markdown").splitlines()[2]


def test_a_crashed_attack_leaves_the_worst_case_unknown(runs):
    crashed = runs("crashed", toy.Toy(), ["noise", lambda detector, images, targets: 1 / 0])
    worst, clean = runs.plain.compare(crashed)["headline"]
    assert (worst["attacks"], worst["finding"], clean["finding"]) == (["apgd", "noise"], "faulty", "identical")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": 2}, "number of images (8 and 2)"),
        ({"mask": "objects"}, "mask (none and objects)"),
        ({"eps": "3/255"}, "no eps in common: the first has 2/255, and the second 3/255"),
    ],
)
def test_unlike_runs_are_refused_by_name(runs, shell, options, message):
    other = runs(min(options), toy.Toy(), "noise", **options)
    status, text = shell("compare", runs.plain.path, other.path)
    assert status == 2 and message in text
    assert message in html.unescape(comparison([runs.plain, other], "html"))


def test_images_pair_up_whatever_their_ids_and_the_models_class_names(runs, squares, tmp_path):
    document = json.loads(squares.read_text())
    for item in document["images"]:
        item["id"] = 500 - item["id"]
    for item in document["annotations"]:
        item["image_id"] = 500 - item["image_id"]
    data = shutil.copytree(squares.parent, tmp_path / "data") / squares.name
    data.write_text(json.dumps(document))
    renamed = runs("renamed", toy.Toy(classes=["rot", "green"]), data=data, label_map={"red": "rot"})
    assert {row["finding"] for row in runs.plain.compare(renamed)["rows"]} == {"identical"}
    assert len(runs.sturdy.compare(renamed)["headline"][0]["classes"]) == 2


def test_the_page_opens_with_the_same_verdict_and_links_to_each_run(runs, shell, tmp_path):
    assert shell("report", runs.plain.path, runs.sturdy.path, f"--out={tmp_path}/pages/both.html")[0] == 0
    page = html.unescape((tmp_path / "pages" / "both.html").read_text())
    assert all(sentence in page.partition("<table>")[0] for sentence in runs.plain.compare(runs.sturdy)["verdict"])
    links = {(tmp_path / "pages" / unquote(each)).resolve() for each in re.findall(r'href="([^"#]*)"', page)}
    assert links == {Path(run.path, "report.html").resolve() for run in (runs.plain, runs.sturdy)}


def test_the_papers_table_has_the_best_in_bold(runs, shell):
    def rows(*flags):
        text = shell("report", runs.plain.path, runs.sturdy.path, *flags)[1]
        return [[cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines()[:4]]

    header, _, plain, sturdy = rows("--format=markdown", "--metric=ap75")
    wanted = [f"{100 * run['attacks'][0]['metrics']['AP75']:.1f}" for run in (runs.plain, runs.sturdy)]
    assert header == ["run", "clean", "apgd at 2/255", "noise at 2/255"]
    assert [plain[2], sturdy[2]] == [wanted[0], f"**{wanted[1]}**"]
    _, _, plain, sturdy = rows("--format=markdown", "--metric=success_rate")
    assert float(sturdy[2].strip("*")) < float(plain[2]) and sturdy[2].startswith("**")
    assert rf"\textbf{{{wanted[1]}}}" in comparison([runs.plain, runs.sturdy], "latex", "AP75")
    assert "Did you mean recall" in shell("report", runs.plain.path, "--metric=recal")[1]


def test_recalls_at_two_thresholds_are_said_to_be(runs, shell):
    low = runs("low", toy.Toy(), threshold=0.3)
    assert "own threshold, 0.3 and 0.5" in " ".join(shell("compare", low.path, runs.plain.path)[1].split())
    assert "own threshold" not in shell("compare", low.path, runs.plain.path, "--threshold=0.4")[1]
