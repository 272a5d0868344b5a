"""Unfinished folders that the release of format 3 wrote go on to the results of an unbroken job.

Each folder's `commands.txt` has the commands that wrote it.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from robust_det import Results
from robust_det.report import training as page
from safetensors.torch import load_file

TESTS = Path(__file__).parents[1]


@pytest.fixture
def resume(shell, tmp_path, monkeypatch):
    """Repeats the command that wrote a stored folder, in a copy."""
    monkeypatch.setattr(page, "_charts", lambda account: ())
    for module in ("stored_models", "resumed_models"):
        monkeypatch.delitem(sys.modules, module, raising=False)

    def resume(stored, name, prepare=lambda: None, edit=str):
        monkeypatch.chdir(shutil.copytree(TESTS / stored, tmp_path / stored))
        prepare()
        (command,) = (line for line in Path("commands.txt").read_text().splitlines() if line.endswith(f" {name}"))
        return shell(*edit(command).split())

    return resume


def figures(results):
    return [results["clean"]["AP"], *(row["metrics"]["AP"] for row in results["attacks"])]


@pytest.mark.parametrize(
    ("stored", "name"),
    [("format-3-resuming", "run"), ("format-3", "run"), ("format-3", "rcnn"), ("format-3", "black-box")],
)
def test_an_unfinished_run_resumes_to_the_same_figures(stored, name, resume):
    def drop_last_third():
        (file,) = Path(name).glob("records/*")
        lines = file.read_text().splitlines(True)
        file.write_text("".join(lines[: len(lines) * 2 // 3]))

    status, text = resume(stored, name, drop_last_third)
    assert status in (0, 1), text  # one has a gate that fails
    released = json.loads((TESTS / stored / name / "results.json").read_text())
    assert figures(Results(name)) == pytest.approx(figures(released), abs=1e-4)


def test_a_row_that_two_releases_share_gets_no_mean_of_only_some_images(resume):
    def drop_last_record():
        (file,) = Path("run").glob("records/*")
        file.write_text("".join(file.read_text().splitlines(True)[:-1]))

    resume("format-3-resuming", "run", drop_last_record)
    assert any('"ssim"' in file.read_text() for file in Path("run").glob("records/*"))
    assert {row["distortion"]["ssim"] for row in Results("run")["attacks"]} == {None}


@pytest.mark.parametrize("name", ["half-run", "plan", "training", "patch"])
def test_the_other_kinds_of_folder_resume(name, resume):
    status, text = resume("format-3", name)
    assert status == 0, text


def test_a_resumed_run_no_longer_shows_the_text_that_is_hidden_now(resume):
    assert "Zq7account" in (TESTS / "format-3-resuming/run/run.json").read_text()
    resume("format-3-resuming", "run")
    assert [name for name in ("run.json", "report.html") if "Zq7account" in Path("run", name).read_text()] == []


def test_a_training_resumes_to_the_same_weights(resume):
    status, text = resume("format-3-resuming", "training")
    assert status == 0, text
    torch.testing.assert_close(load_file("training/weights.safetensors"), load_file("unbroken-weights.safetensors"))


@pytest.mark.parametrize("name", ["patch", "physical-patch"])
def test_a_patch_resumes_to_the_same_pixels(name, resume):
    status, text = resume("format-3-resuming", name, edit=lambda command: command.replace(" --physical", ""))
    assert status == 0, text
    assert Image.open(f"{name}/patch.png").tobytes() == Image.open(f"unbroken-{name}.png").tobytes()


@pytest.mark.parametrize(("name", "old"), [("run", "Zq7key"), ("training", "strong")])
def test_another_text_for_the_users_code_is_refused(name, old, resume):
    status, text = resume("format-3-resuming", name, edit=lambda command: command.replace(old, "another"))
    assert status == 2
    assert "defenses: was" in text
