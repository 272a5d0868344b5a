"""Folders that the release of format 2 wrote still open whole.

`format-2/commands.txt` has the commands that wrote them. Their HTML reports are left out for size.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
from robust_det import Results

STORED = Path(__file__).parent / "format-2"
COMMANDS = {line.split()[-1]: line.split() for line in (STORED / "commands.txt").read_text().splitlines()}
RUNS = ["run", "random-defense", "rcnn", "plan/runs/squares", "plan/runs/squares+squeezing_bit_depth=7"]
FIGURES = "key", "metrics", "interval", "per_class", "gradients", "queries", "retained"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    monkeypatch.delitem(sys.modules, "stored_models", raising=False)


def rows(results):
    entries = [*results["attacks"], *results.get("corruptions", {}).get("rows", ())]
    return [each for entry in entries for each in (entry, *entry.get("members", ()))]


def as_stored(now, stored):
    """Leaves out the metrics that later releases have added."""
    return {name: now[name] for name in stored} if isinstance(stored, dict) else now


def assert_stored_figures(name, tolerance=1e-9):
    stored, now = json.loads((STORED / name / "results.json").read_text()), Results(name)
    assert as_stored(now["clean"], stored["clean"]) == pytest.approx(stored["clean"], abs=tolerance)
    assert [gate["passed"] for gate in now["gates"]] == [gate["passed"] for gate in stored["gates"]]
    for ours, theirs in zip(rows(now), rows(stored), strict=True):
        for field in FIGURES:
            figure = as_stored(ours[field], theirs[field])
            assert figure == pytest.approx(theirs[field], abs=tolerance), (ours["key"], field)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_opens_and_is_rebuilt_with_the_same_figures(name, shell):
    assert_stored_figures(name)
    assert shell("report", name)[0] == 0
    assert_stored_figures(name)


@pytest.mark.parametrize("name", ["run", "plan", "training", "patch"])
def test_a_folder_is_not_continued_and_keeps_its_results(name, shell):
    def results():
        kinds = "*.jsonl", "results.json", "*.safetensors", "*.png", "*.pt"
        return {path: path.read_bytes() for kind in kinds for path in Path(name).rglob(kind)}

    before = results()
    status, text = shell(*COMMANDS[name])
    assert status == 2
    assert "is of format 2, which can be read but not continued; give a new --out" in text
    assert results() == before


def test_the_trained_weights_and_the_patch_can_be_scored(shell):
    model = "--model=stored_models:squares", "--weights=training/weights.safetensors", "--device=cpu"
    attack = "--attack=patch", "--patch=patch/patch.png"
    assert shell("evaluate", *model, "--data=data/labels.json", *attack, "--out=new")[0] == 0
