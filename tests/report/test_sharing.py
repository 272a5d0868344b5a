"""What people share holds no path of this machine, no control code, and on request no image."""

import json
import shutil
from pathlib import Path

import pytest
from robust_det import RobustDetector, run_plan
from robust_det.report.comparison import comparison
from robust_det.runs.sharing import relative_path, without_folders

import toy


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("on 4 images of /home/ann/data/labels.json. The", "on 4 images of .../labels.json. The"),
        ("--data '/home/Ann Lee/My Data (2)/a.json' --out=/srv/x", "--data '.../a.json' --out=.../x"),
        (r"weights C:\Users\Ann Lee\best.pt", "weights .../best.pt"),
        (r"'\\\\server\\share\\best.pt'", "'.../best.pt'"),
        ("patch:file=/a/b at 2/255", "patch:file=.../b at 2/255"),
        ("--data /a/b --weights /c/d", "--data .../b --weights .../d"),
    ],
)
def test_an_absolute_path_loses_its_folders(text, shared):
    assert without_folders(text) == shared


@pytest.mark.parametrize("text", ["8/255", "facebook/detr-resnet-50", "../data/a.json", "https://a.org/b/c", "N / A"])
def test_other_text_stays(text):
    assert without_folders(text) == text


def test_a_link_does_not_spell_out_an_absolute_path():
    assert relative_path(Path("/home/ann/data/a.png"), Path("/home/ann/run")) == "../data/a.png"
    assert relative_path(Path("/home/ann/data/a.png"), Path("/srv/run")) is None


def test_no_page_of_a_plan_holds_an_absolute_path(pair, tmp_path, shell):
    data = shutil.copytree(pair.parent, tmp_path / "private place") / pair.name
    lines = ["version = 1", f"data = '{data}'", "attacks = ['noise']", "defenses = ['none', 'squeezing']"]
    (tmp_path / "plan.toml").write_text("\n".join([*lines, "[[models]]", "name = 'm'", "model = 'toy:adapter'"]))
    command = f"robust-det run {tmp_path}/plan.toml"
    outcome = run_plan(tmp_path / "plan.toml", out=tmp_path / "out", command=command)
    pages = [path for ending in ("html", "xml") for path in outcome.path.rglob(f"*.{ending}")]
    texts = {str(path): path.read_text() for path in [*pages, outcome.path / "cards/m.json"]}
    runs = list(outcome.runs.values())
    texts |= {kind: comparison(runs, kind, folder=tmp_path) for kind in ("markdown", "latex", "csv", "html")}
    assert len(texts) == 9
    assert [name for name, text in texts.items() if tmp_path.parent.name in text] == []


def test_no_pictures_leaves_the_images_out_also_on_a_resume(run, tmp_path):
    run("noise", out=tmp_path)
    assert "data:image/jpeg" in (tmp_path / "report.html").read_text()
    run(["noise", "fgsm"], out=tmp_path, no_pictures=True)
    assert '"pictures": {}' in (tmp_path / "report.html").read_text()
    assert [path for path in tmp_path.rglob("*") if path.suffix in (".png", ".jpg")] == []


@pytest.mark.parametrize("kind", ["csv", "markdown", "latex", "text"])
def test_control_codes_in_a_name_reach_no_export(run, make, pair, tmp_path, kind):
    name = "red\x1b[2J\x9b\x07"
    labels = shutil.copytree(pair.parent, tmp_path / name) / pair.name
    labels.write_text(labels.read_text().replace('"red"', json.dumps(name)))
    results = run("none", make(toy.Toy(classes=[name, "green"])), labels)
    assert comparison([results], kind).replace("\n", "").isprintable()


def test_a_service_has_no_hash_of_weights(run):
    service = RobustDetector.from_function(lambda image: {"boxes": [], "labels": [], "scores": []}, classes=toy.CLASSES)
    assert run("none", service)["settings"]["weights_sha256"] is None
