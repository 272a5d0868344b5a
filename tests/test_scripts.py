import json
import runpy
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.fixture
def check_gpu(monkeypatch, tmp_path, device):
    monkeypatch.syspath_prepend(SCRIPTS)

    def check(*flags):
        out = tmp_path / "check.json"
        small = ["--models=retinanet_resnet50_fpn", "--size=32", "--batch-size=2", "--steps=1", "--turns=1"]
        monkeypatch.setattr(sys, "argv", ["check_gpu.py", f"--device={device}", f"--out={out}", *small, *flags])
        return runpy.run_path(str(SCRIPTS / "check_gpu.py"))["main"](), json.loads(out.read_text())

    return check


def test_check_gpu_passes_and_measures_beside_art(check_gpu):
    status, report = check_gpu("--attacks", "apgd", "ap-descent")
    assert (status, report["passed"]) == (0, True)
    assert report["retinanet_resnet50_fpn: attacks"]["faults"] == {"apgd": [], "ap-descent": []}
    assert report["retinanet_resnet50_fpn: speed"]["apgd, fp32"]["times_art"] > 0


def test_check_gpu_fails_with_an_attack_that_fails(check_gpu):
    status, report = check_gpu("--checks=attacks", "--attacks=no-such-attack")
    assert (status, report["passed"]) == (1, False)
