import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from robust_det.cli import main

SCRIPT = Path(__file__).parents[2] / "scripts" / "evaluate.py"


@pytest.fixture
def command(squares, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name, *flags: main([name, "--model=toy:adapter", f"--data={squares}", f"--device={device}", *flags])


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        (["-m", "robust_det", "--help"], "evaluate"),
        ([str(SCRIPT), "--help"], "--save-images"),
        (["-m", "robust_det", "evaluate", "--model=any", "--eps=8"], "Did you mean 8/255?"),
    ],
)
def test_answers_without_importing_torch(arguments, answer):
    done = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True)
    assert answer in done.stdout + done.stderr
    assert "argparse" in done.stderr and " torch" not in done.stderr


def test_evaluate_then_score_then_report(command, squares, capsys):
    assert command("evaluate", "--attack=fgsm", "--attack=pgd", "--eps=4/255", "--steps=2", "--limit=3") == 0
    table = capsys.readouterr().out
    assert all(word in table for word in ("clean", "fgsm", "pgd", "4/255", "self-checks passed", "report.html"))
    (run,) = Path("runs").iterdir()
    results = json.loads((run / "results.json").read_text())
    assert main(["score", f"--data={squares}", "--limit=3", f"--detections={run}/detections/pgd.json", "--json"]) == 0
    coco_figures = {name: value for name, value in results["attacks"][1]["metrics"].items() if name != "VOC07_AP50"}
    assert json.loads(capsys.readouterr().out) == pytest.approx(coco_figures)
    (run / "report.html").unlink()
    assert main(["report", str(run)]) == 0
    assert "--attack=fgsm" in (run / "report.html").read_text()


def test_score_takes_the_sample_that_evaluate_took(command, squares, capsys):
    assert command("evaluate", "--attack=none", "--sample=3", "--seed=1", "--out=run") == 0
    capsys.readouterr()
    flags = f"--data={squares}", "--sample=3", "--seed=1", "--detections=run/detections/clean.json", "--json"
    assert main(["score", *flags]) == 0
    evaluated = json.loads(Path("run/results.json").read_text())["clean"]
    assert json.loads(capsys.readouterr().out)["AP"] == pytest.approx(evaluated["AP"])


def test_patch_then_evaluate(command, capsys):
    assert command("patch", "--epochs=1", "--size=4", "--out=patch") == 0
    assert command("evaluate", "--attack=patch", "--patch=patch/patch.png", "--limit=2") == 0
    assert "random-patch" in capsys.readouterr().out


def test_the_gate(command, capsys):
    flags = ["--attack=apgd", "--steps=2", "--limit=2", "--fail-under=20"]
    assert command("evaluate", *flags[1:], "--attack=noise") == 0
    assert command("evaluate", *flags, "--eps=8/255") == 1
    assert "under 20" in capsys.readouterr().err


def test_a_terminal_that_knows_only_ascii(command, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert command("evaluate", "--attack=none", "--out=café") == 0
    assert rb"caf\xe9" in sys.stdout.buffer.getvalue()


def test_models(capsys):
    assert main(["models"]) == 0
    assert ["fasterrcnn_resnet50_fpn", "37.0"] in map(str.split, capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--eps=abc", "such as 8/255"),
        ("--attack=pdg", "Did you mean pgd?"),
        ("--attack=apgd:stepz=3", "Did you mean steps"),
        ("--attack=apgd:steps=many", "steps cannot be"),
        ("--attack=pgd:wrong=3", "it has no 'wrong'"),
        ("--attack=patch", "needs --patch"),
        ("--objective=nothing", "unknown objective"),
        ("--defense=magic", "unknown defense"),
        ("--data=missing.json", "check --data"),
        ("--model=toy:missing", "cannot load toy:missing"),
        ("--model=retinanet_resnet50_fpn --weights=missing.pth", "--weights"),
        ("--device=tpu", "unknown device"),
        ("--classes=cat,dog", "--label-map"),
        ("--threat=resized --save-images", "drop --save-images"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_no_folder(command, capsys, flags, message):
    assert command("evaluate", *flags.split()) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


def crashing_factory():
    raise ZeroDivisionError("in the user's code")


def test_a_crash_does_not_exit_like_a_failed_gate(shell):
    status, printed = shell("evaluate", f"--model={__name__}:crashing_factory")
    assert status == 2
    assert "ZeroDivisionError" in printed
