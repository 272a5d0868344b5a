"""Folders that the release of format 2 wrote still open whole, and resume.

`format-2/commands.txt` has the commands that wrote them. Their HTML reports are left out for size.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from robust_det import Results
from safetensors.torch import load_file

STORED = Path(__file__).parent / "format-2"
COMMANDS = {line.split()[-1]: line.split() for line in (STORED / "commands.txt").read_text().splitlines()}
RUNS = ["run", "random-defense", "rcnn", "plan/runs/squares", "plan/runs/squares+squeezing_bit_depth=7"]
FIGURES = "key", "metrics", "interval", "per_class", "gradients", "queries", "retained"

same_python = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the folders hash Python 3.11's bytecode")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    monkeypatch.delitem(sys.modules, "stored_models", raising=False)


def rows(results):
    entries = [*results["attacks"], *results.get("corruptions", {}).get("rows", ())]
    return [each for entry in entries for each in (entry, *entry.get("members", ()))]


def assert_stored_figures(name, tolerance=1e-9):
    stored, now = json.loads((STORED / name / "results.json").read_text()), Results(name)
    assert now["clean"] == pytest.approx(stored["clean"], abs=tolerance)
    assert [gate["passed"] for gate in now["gates"]] == [gate["passed"] for gate in stored["gates"]]
    for ours, theirs in zip(rows(now), rows(stored), strict=True):
        for field in FIGURES:
            assert ours[field] == pytest.approx(theirs[field], abs=tolerance), (ours["key"], field)


def record_count(name):
    return sum(len(path.read_text().splitlines()) for path in Path(name).glob("**/records/*"))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_opens_and_is_rebuilt_with_the_same_figures(name, shell):
    assert_stored_figures(name)
    assert shell("report", name)[0] == 0
    assert_stored_figures(name)


@pytest.mark.slow
@same_python
@pytest.mark.parametrize("name", ["run", "random-defense", "rcnn"])
def test_half_a_run_resumes_to_the_same_figures(name, shell):
    (file,) = Path(name).glob("records/*")
    lines = file.read_text().splitlines(True)
    file.write_text("".join(lines[: len(lines) // 2]))
    status, text = shell(*COMMANDS[name])
    assert status == 0, text
    assert record_count(name) == len(lines)
    assert_stored_figures(name, tolerance=1e-4)


@same_python
def test_a_plan_resumes_without_new_work(shell):
    before = record_count("plan")
    status, text = shell(*COMMANDS["plan"])
    assert status == 0, text
    assert record_count("plan") == before
    for name in RUNS[-2:]:
        assert_stored_figures(name)


@same_python
def test_a_training_folder_gives_its_weights_again(shell):
    Path("training/weights.safetensors").unlink()
    status, text = shell(*COMMANDS["training"])
    assert status == 0, text
    stored, now = (load_file(folder / "training/weights.safetensors") for folder in (STORED, Path()))
    assert all(torch.equal(now[name], stored[name]) for name in stored)


@same_python
def test_a_patch_folder_gives_its_patch_again(shell):
    Path("patch/patch.png").unlink()
    status, text = shell(*COMMANDS["patch"])
    assert status == 0, text
    stored, now = (Image.open(folder / "patch/patch.png") for folder in (STORED, Path()))
    assert now.tobytes() == stored.tobytes()
