"""The operating point and the gates of whole runs."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from robust_det import Candidates, Results
from robust_det.analysis.notes import of_cutoff
from robust_det.report.plots import charts

import toy


def counted_by_pycocotools(labels, detections, threshold):
    truth = COCO(labels)
    judge = COCOeval(truth, truth.loadRes([each for each in detections if each["score"] >= threshold]), "bbox")
    judge.params.areaRng = judge.params.areaRng[:1]
    judge.evaluate()
    is_hit = np.concatenate([each["dtMatches"][0] > 0 for each in judge.evalImgs if each])
    return is_hit.mean(), is_hit.sum() / len(truth.anns), (~is_hit).sum() / len(truth.imgs)


def test_report_derives_any_threshold_from_the_records(run, squares, shell, monkeypatch):
    results = run("apgd", data=squares, eps="1/255", threshold=0.7)
    detections = json.loads((results.path / "detections" / "apgd.json").read_text())
    monkeypatch.setattr(toy, "adapter", None)
    seen = set()
    for threshold in (0.7, 0.06, 0.3):
        if threshold != 0.7:
            assert shell("report", results.path, f"--threshold={threshold}")[0] == 0
        (entry,) = Results(results.path)["attacks"]
        point = entry["operating_point"]
        ours = point["precision"], point["recall"], point["false_alarms"]
        assert ours == pytest.approx(counted_by_pycocotools(squares, detections, threshold))
        assert point["threshold"] == threshold and point["success_rate"] == pytest.approx(1 - entry["rates"]["kept"])
        assert f"count from a score of {threshold}" in (results.path / "report.html").read_text()
        seen.add(ours)
    assert len(seen) > 1
    mark = charts.plot_precision_recall(Results(results.path)).axes[0].lines[-1].get_xydata()
    assert mark.tolist() == [[100 * point["recall"], 100 * point["precision"]]]


def test_format_1_gets_an_operating_point_and_stays_format_1(tmp_path, shell):
    folder = shutil.copytree(Path(__file__).parents[1] / "format-1", tmp_path / "run")
    manifest = (folder / "run.json").read_bytes()
    assert "precision" not in str(Results(folder)).partition("AP is COCO's")[0]
    status, text = shell("report", folder, "--threshold=0.2")
    assert status == 0 and "at score 0.2" in text and (folder / "run.json").read_bytes() == manifest
    points = [each["operating_point"] for each in (Results(folder)["clean_details"], *Results(folder)["attacks"])]
    assert points[0]["recall"] == 1 and points[1]["success_rate"] == 1 - points[1]["recall"]
    assert points[2]["success_rate"] is None and points[2]["recall"] is not None  # spatial moves the objects


def test_a_threshold_under_the_models_cut_off_is_named(run, make):
    class Strict(toy.Toy):
        def candidates(self, images):
            found = super().candidates(images)
            return [Candidates(each.boxes, each.logits.masked_fill(each.logits < 1, -99)) for each in found]

    assert "own cut-off" in str(run("none", make(Strict()), threshold=0.3))
    stated = SimpleNamespace(model_options={"rpn.score_thresh": "0.0", "roi_heads.score_thresh": "0.05"})
    assert "own cut-off of 0.05" in of_cutoff(stated, 0.01, lowest=0.5, detections=100)
    assert of_cutoff(stated, 0.05, lowest=0.5, detections=100) is None
    assert "cut-off" not in str(run("apgd", eps="1/255", threshold=0.3))


def test_each_gate_judges_its_own_rows(run, squares):
    gates = [
        {"metric": "AP", "at_least": 0.9, "under": "clean"},
        {"metric": "AP", "at_least": 0.3, "eps": "1/255"},
        {"metric": "AP", "at_least": 0.3, "under": "apgd"},
        {"metric": "recall", "at_least": 0.9, "under": "noise", "class": "red"},
        {"metric": "recall", "at_least": 0.1},
    ]
    results = run(["apgd", "noise"], data=squares, limit=3, eps=["1/255", "4/255"], gates=gates)
    stored = Results(results.path)["gates"]
    assert [each["passed"] for each in stored] == [True, True, False, True, False]
    assert stored[1]["value"] == results["attacks"][0]["metrics"]["AP"] and stored[2]["row"] == "apgd at 4/255"
    page = (results.path / "report.html").read_text()
    assert all(each["title"] in page for each in stored) and page.index("Gate FAILED") < page.index("<table>")
    assert results.shortfalls(None) == stored[2]["reasons"] + stored[4]["reasons"]


def test_fail_under_is_stored_until_another_launch_replaces_it(pair, tmp_path, shell):
    flags = "evaluate", "--model=toy:adapter", f"--data={pair}", "--steps=2", "--eps=4/255", f"--out={tmp_path}"
    assert shell(*flags, "--fail-under=20")[0] == 1
    assert "Gate FAILED" in shell("report", tmp_path)[1] and "under 20" in (tmp_path / "report.html").read_text()
    assert shell(*flags, "--fail-under=0", "--threshold=0.3")[0] == 0
    assert [each["passed"] for each in Results(tmp_path)["gates"]] == [True]
    assert "at most 1" in shell(*flags, "--threshold=50")[1]


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        ({"class": "Red"}, "Did you mean red"),
        ({"under": "apdg"}, "Did you mean apgd"),
        ({"under": "corruptions"}, "nothing in this run"),
        ({"eps": "8/255"}, "nothing in this run"),
        ({"at_least": 30}, "pass 0.3"),
        ({"metric": "speed"}, "speed"),
    ],
)
def test_a_gate_with_nothing_to_judge_is_refused_before_any_work(run, tmp_path, gate, message):
    with pytest.raises(ValueError, match=message):
        run("apgd", gates=[{"metric": "AP", "at_least": 0.1} | gate], out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
