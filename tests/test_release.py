"""Published figures stay as they are: the suite's, each attack's, and those of a folder of format 1."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image
from robust_det import Results
from robust_det.core.registry import ATTACKS

import toy
from test_format_2 import as_stored

TESTS = Path(__file__).parent


# For four images at 1/255: AP, and the gradients and queries of an image.


VERSION_2 = {
    "ap-descent:steps=59,early_stop=true": (0.524950, 59, 4),
    "ap-descent:steps=20,random_start=true,early_stop=true": (0.513729, 20, 3),
    "apgd:objective=ap,steps=20,early_stop=true": (0.559158, 20, 1),
    "fgsm:objective=training": (0.848581, 1, 0),
    "square:queries=30": (0.763861, 0, 30),
    "noise": (0.964356, 0, 0),
}


@pytest.mark.slow
def test_version_2_of_the_suite_is_the_default_and_gives_its_figures(run, make, squares):
    results = run("auto", make(device="cpu"), squares, limit=4, eps="1/255")
    (suite,) = results["attacks"]
    assert (suite["suite_version"], suite["metrics"]["AP"]) == ("v2", pytest.approx(0.513729, abs=1e-6))
    assert [member["spec"] for member in suite["members"]] == list(VERSION_2)
    for member in suite["members"]:
        figures = member["metrics"]["AP"], member["gradients"] / 4, member["queries"] / 4
        assert figures == pytest.approx(VERSION_2[member["spec"]], abs=1e-6), member["spec"]
    assert suite["gradients"] <= 4 * 100 and "suite v2" in str(results)


RELEASED = json.loads((TESTS / "format-1-auto" / "results.json").read_text())
COMMAND = "evaluate --model toy:adapter --data data/labels.json --device cpu --eps 2/255 --steps 2 --out run"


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
    assert as_stored(results["clean"], RELEASED["clean"]) == pytest.approx(RELEASED["clean"])
    for ours, theirs in zip(rows(results), rows(RELEASED), strict=True):
        for key in theirs.keys() - {"interval", "seconds", "members", "norms", "failed", "worst"}:
            # The release's own objective moves by up to 2e-4 of its value between SSE, AVX2 and AVX-512.
            share = 1e-3 if key == "objective_by_step" and theirs[key] else None
            figure = as_stored(ours[key], theirs[key])
            assert figure == pytest.approx(theirs[key], rel=share, abs=1e-4), (ours["key"], key)


def test_a_format_1_suite_opens_with_the_same_figures(folder, shell):
    assert_released_figures(Results(folder))
    assert "suite v1" in str(Results(folder))
    assert shell("report", folder)[0] == 0
    assert_released_figures(Results(folder))


def test_a_format_1_folder_is_not_continued_and_stays_as_it_is(folder, shell):
    before = {path: path.read_bytes() for path in folder.rglob("*.json*")}
    status, text = shell(*COMMAND.split())
    assert status == 2 and "give a new --out" in text
    assert {path: path.read_bytes() for path in folder.rglob("*.json*")} == before


# Each attack's revision, and the sum of the scores that it leaves on the pair at 2/255.
REVISIONS = {
    "adaptive-patch": (1, 1.725),
    "afog": (2, 2.075),
    "ap-descent": (1, 12.743),
    "apgd": (1, 2.727),
    "bim": (1, 0.741),
    "color": (1, 0.000),
    "cwa": (1, 0.741),
    "dag": (1, 2.500),
    "fgsm": (1, 0.843),
    "mim": (1, 0.742),
    "min-eps": (1, 0.741),
    "noise": (1, 4.330),
    "patch": (1, 3.252),
    "pgd": (1, 0.741),
    "random-patch": (1, 3.223),
    "spatial": (1, 1.638),
    "square": (1, 2.932),
    "tog": (1, 2.094),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ATTACKS if name not in ("auto", "transfer", "guided", "corruption")])
def test_an_attacks_result_changes_only_with_its_revision(name, run, make, tmp_path):
    """Stored runs trust that one revision gives one result. If this fails, raise `revision`."""
    Image.fromarray(toy.scene(0)[0][:8, :8] * 7).save(tmp_path / "patch.png")
    patch = {"patch": tmp_path / "patch.png"} if "patch" in name else {}
    spec = f"{name}:steps=1,scale=0.1" if name == "adaptive-patch" else name  # which does not take the run's
    results = run(spec, make(device="cpu"), eps="2/255", steps=3, **patch)
    found = json.loads((results.path / results["attacks"][0]["detections"]).read_text())
    revision, total = getattr(ATTACKS[name], "revision", 1), sum(each["score"] for each in found)
    assert (revision, total) == pytest.approx(REVISIONS[name], abs=0.01)
