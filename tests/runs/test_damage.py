"""Damaged, foreign and edited files are refused or named."""

import json
import shutil

import pytest
from robust_det import Results


@pytest.fixture
def results(run):
    return run("fgsm")


def edit(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("run.json", lambda it: it["settings"].update(steps="many"), "$.settings.steps"),
        ("run.json", lambda it: it.pop("attacks"), "`attacks`"),
        ("run.json", lambda it: it["attacks"][0].update(key="../../x"), "$.attacks[0].key"),
        ("run.json", lambda it: it["attacks"][0].update(eps=0.5), "has been edited"),
        ("run.json", lambda it: it.pop("seal"), "has been edited"),
        ("run.json", lambda it: it.update(format=99), "`format`"),
        ("run.json", dict.clear, "`format`"),
        ("truth.json", lambda it: it["images"][1].update(boxes=3), "$.images[1].boxes"),
        ("truth.json", lambda it: it["images"][0].update(png="../x.png"), "$.images[0].png"),
        ("truth.json", lambda it: it["images"][0]["labels"].pop(), "differ in length"),
        ("truth.json", lambda it: it["images"].pop(), "has been edited"),
    ],
)
def test_the_file_and_the_field_are_named(results, shell, file, change, message):
    edit(results.path / file, change)
    status, text = shell("report", results.path)
    assert status == 2 and file in text and message in text


@pytest.mark.parametrize("contents", [b"", b"[1]", b'{"format": 2, "sett', b"\xff\x00\x81"])
@pytest.mark.parametrize("file", ["run.json", "results.json"])
def test_a_file_that_is_no_json_of_ours(results, file, contents):
    (results.path / file).write_bytes(contents)
    with pytest.raises(ValueError, match=file):
        Results(results.path)


def test_results_are_the_contents_of_their_file(results):
    assert dict(results) == dict(Results(results.path)) == json.loads((results.path / "results.json").read_text())


def test_edited_or_foreign_results_are_refused_and_written_again(results, run, shell):
    path = results.path / "results.json"
    foreign = json.loads((run("noise").path / "results.json").read_text()) | {"started": results["started"]}
    for change in (lambda it: it["clean"].update(AP=1.0), lambda it: it.update(foreign)):
        edit(path, change)
        with pytest.raises(ValueError, match=r"results\.json has been edited"):
            Results(results.path)
        assert shell("report", results.path)[0] == 0
        assert Results(results.path) == results


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"gradients":1', '"gradients":2', "line 3, has been edited"),
        ('"gradients":1', '"gradients":"x"', "line 3, is damaged (Expected `int`, got `str` - at `$.gradients`)"),
    ],
)
def test_a_bad_record_is_named_and_computed_again(results, run, shell, old, new, message):
    (records,) = results.path.glob("records/*")
    records.write_text(records.read_text().replace(old, new, 1))
    text = " ".join(shell("report", results.path)[1].split())
    assert f"records/{records.name}, {message}" in text
    assert Results(results.path).shortfalls(0.0)
    again = run("fgsm", out=results.path)
    assert again["attacks"][0]["metrics"] == results["attacks"][0]["metrics"]


def test_records_of_another_run_are_named_and_not_scored(results, run, shell):
    (foreign,) = run("fgsm", eps="1/255").path.glob("records/*")
    for name in ("0000-first.jsonl", "9999-last.jsonl"):
        shutil.copy(foreign, results.path / "records" / name)
    assert "8 records left out" in shell("report", results.path)[1]
    assert Results(results.path)["attacks"] == results["attacks"]


def test_a_report_follows_no_link_out_of_the_folder(results, shell, tmp_path):
    shutil.rmtree(results.path / "detections")
    (results.path / "detections").symlink_to(tmp_path)
    assert shell("report", results.path)[0] == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["table.md", "table.csv", "table.tex", "page.html"])
def test_an_export_leaves_the_run_folder_alone(results, shell, tmp_path, name):
    def state():
        return {path: path.stat().st_mtime_ns for path in results.path.rglob("*")}

    before = state()
    assert shell("report", results.path, "--out", tmp_path / name)[0] == 0
    assert state() == before and "fgsm" in (tmp_path / name).read_text()


@pytest.mark.parametrize("flags", ["--out=x.pdf", "--out=x.html --format=csv", "--out=run.json --format=csv"])
def test_an_export_under_a_misleading_name_is_refused(results, shell, monkeypatch, flags):
    monkeypatch.chdir(results.path)
    assert shell("report", ".", *flags.split())[0] == 2
    assert not list(results.path.glob("x.*")) and Results(".") == results
