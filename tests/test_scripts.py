import copy
import json
import logging
import runpy
import sys
from pathlib import Path

import pytest
import torch
from robust_det import Instances
from robust_det.attacks import Attack
from robust_det.attacks.resolve import resolve_attack
from robust_det.metrics.matching import matched
from torchvision.models import get_model

import zoo

SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.fixture
def check_gpu(monkeypatch, tmp_path, device):
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setattr(logging.getLogger("robust_det.evaluation.plan"), "disabled", False)  # put back afterwards

    def check(*flags):
        out = tmp_path / "check.json"
        small = ["--models=retinanet_resnet50_fpn", "--size=32", "--batch-size=2", "--steps=1", "--turns=1"]
        monkeypatch.setattr(sys, "argv", ["check_gpu.py", f"--device={device}", f"--out={out}", *small, *flags])
        return runpy.run_path(str(SCRIPTS / "check_gpu.py"))["main"](), json.loads(out.read_text())

    return check


@pytest.mark.slow
def test_check_gpu_passes_and_measures_beside_art(check_gpu):
    status, report = check_gpu("--attacks", "apgd", "ap-descent")
    assert (status, report["passed"]) == (0, True)
    assert report["retinanet_resnet50_fpn: attacks"]["faults"] == {"apgd": [], "ap-descent": []}
    assert "times_art" in report["retinanet_resnet50_fpn: speed"]["apgd, fp32"]


@pytest.mark.slow
def test_check_gpu_runs_every_attack_by_default(check_gpu, monkeypatch):
    monkeypatch.setattr("rivals.untrained_model", lambda *_: zoo.small_retinanet(classes=5))
    status, report = check_gpu("--checks=attacks")
    faults = report["retinanet_resnet50_fpn: attacks"]["faults"]
    assert {"auto", "min-eps", "patch", "pgd", "square", "transfer"} < set(faults)
    assert (status, faults) == (0, {name: [] for name in faults})


def test_check_gpu_fails_where_no_gradient_comes_back(check_gpu, monkeypatch):
    model = zoo.small_retinanet(classes=5)
    model.backbone.body.conv1.weight.data.zero_()
    monkeypatch.setattr("rivals.untrained_model", lambda *_: model)
    status, report = check_gpu("--checks=attacks", "--attacks", "pgd")
    assert status == 1
    assert "no pixel changed" in report["retinanet_resnet50_fpn: attacks"]["faults"]["pgd"]


@pytest.mark.slow
def test_check_gpu_goes_on_after_an_attack_that_fails(check_gpu):
    status, report = check_gpu("--checks=attacks", "--attacks", "no-such-attack", "noise")
    faults = report["retinanet_resnet50_fpn: attacks"]["faults"]
    assert (status, report["passed"], faults["noise"]) == (1, False, [])
    assert "no-such-attack" in faults["no-such-attack"][0]


@pytest.mark.parametrize("name", ["fasterrcnn_resnet50_fpn", "retinanet_resnet50_fpn"])
@torch.no_grad()
def test_a_widened_model_finds_what_it_found(name):
    torch.manual_seed(0)
    options = {"min_size": 64, "score_thresh": 0.005, "rpn_post_nms_top_n_test": 50}
    model, images = get_model(name, weights_backbone=None, num_classes=2, **options).eval(), [zoo.photo()]
    model.backbone.train()(torch.rand(2, 3, 64, 64))  # which gives batch norm statistics of its own
    wider = runpy.run_path(str(SCRIPTS / "rivals.py"))["_widened"](copy.deepcopy(model), name)
    (wanted,), (found,) = model.eval()(images), wider.eval()(images)
    assert len(wanted["scores"]) >= 5
    assert torch.allclose(found["scores"][:5], wanted["scores"][:5], rtol=5e-3)
    assert torch.allclose(found["boxes"][0], wanted["boxes"][0], atol=0.1)


def test_the_race_gives_each_attack_against_art(monkeypatch, capsys):
    monkeypatch.syspath_prepend(SCRIPTS)
    race = runpy.run_path(str(SCRIPTS / "race.py"))
    person = {"boxes": [[0.0, 0.0, 10.0, 10.0]], "labels": [1]}
    truth = Instances.from_dict(person)
    hit = matched(Instances.from_dict(person | {"scores": [0.9]}), truth)
    miss = matched(Instances.from_dict(person | {"scores": [0.9], "boxes": [[20.0, 20.0, 30.0, 30.0]]}), truth)
    race["report"]({race["RIVAL"]: [hit] * 20, "ours": [miss] * 20}, {race["RIVAL"]: 30.0, "ours": 2.0})
    theirs, ours = capsys.readouterr().out.splitlines()
    assert "AP 100.00" in theirs
    # Twenty objects that all fell leave 3 in 20 that might not: the rule of three.
    assert ours.endswith("15.0 times as fast, -100.00 on ART's AP (-100.00 to -85.00)")


def test_every_study_names_attacks_that_exist(detector):
    run = {"eps": 4 / 255, "norm": "inf", "quantize": True}
    for specs in runpy.run_path(str(SCRIPTS / "compare_attacks.py"))["STUDIES"].values():
        for spec in specs:
            assert isinstance(resolve_attack(spec, detector.detector, run)[1], Attack)
