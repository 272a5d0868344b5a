"""The manual's recipes for other tools, run as they are written."""

import re
import shutil
from pathlib import Path

import pytest

RECIPES = re.findall(r"^```py\n(.*?)^```", (Path(__file__).parents[2] / "docs/results.md").read_text(), re.M | re.S)


@pytest.fixture
def results(run, pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(pair.parent, "my-data")
    return run("ap-descent", data="my-data", eps=["1/255", "4/255"], out="runs/plain")


@pytest.mark.slow
def test_mlflow(results, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    mlflow = pytest.importorskip("mlflow")
    exec(RECIPES[1], {})
    logged = mlflow.last_active_run().data
    assert logged.metrics["ap-descent-eps1_255/AP"] == results["attacks"][0]["metrics"]["AP"]
    assert logged.params["model"] == "toy:Toy" and list(tmp_path.glob("mlruns/**/report.html"))


def test_fiftyone(results, monkeypatch):
    """FiftyOne needs a MongoDB, so it is not among the test tools. This runs where it is installed."""
    monkeypatch.setenv("FIFTYONE_DO_NOT_TRACK", "true")
    pytest.importorskip("fiftyone")
    exec(RECIPES[0], names := {})
    theirs = names["dataset"].evaluate_detections("clean", gt_field="detections", compute_mAP=True)
    assert theirs.mAP() == pytest.approx(results["clean"]["AP"], abs=1e-3)
    assert "ap_descent_eps4_255" in names["dataset"].get_field_schema()
