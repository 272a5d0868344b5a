import argparse
import hashlib
import io

import numpy as np
import pytest
import torch
from robust_det.core.download import download
from robust_det.detectors.weights import read_checkpoint
from torchvision.models import get_model, get_model_weights
from torchvision.ops import FrozenBatchNorm2d

import zoo

SMALL = "fasterrcnn_mobilenet_v3_large_320_fpn"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"model": state, "epoch": 3, "args": argparse.Namespace(lr=0.1)},
        lambda state: {"state_dict": {f"module.{name}": value for name, value in state.items()}},
        lambda state: {"model_state_dict": {f"_orig_mod.{name}": value for name, value in state.items()}},
    ],
)
def test_the_usual_wrappings(wrap, tmp_path):
    torch.save(wrap({"head.weight": torch.ones(2)}), tmp_path / "file.pth")
    assert read_checkpoint(tmp_path / "file.pth")[0]["head.weight"].tolist() == [1, 1]


def test_a_pickled_module_is_refused(tmp_path):
    torch.save(torch.nn.Linear(1, 1), tmp_path / "file.pth")
    with pytest.raises(ValueError, match=r"not safe to load.*state_dict"):
        read_checkpoint(tmp_path / "file.pth")


@pytest.mark.parametrize("name", [SMALL, "ssdlite320_mobilenet_v3_large", "retinanet_resnet50_fpn"])
def test_a_checkpoint_gives_the_model_that_saved_it(name, make, tmp_path):
    model, image = zoo.torchvision_model(name), zoo.photo()
    torch.save({"model": model.state_dict(), "classes": ["a", "b", "c"]}, tmp_path / "file.pth")
    detector = make(name, weights=tmp_path / "file.pth")
    assert detector.classes == [None, "a", "b", "c"]
    with torch.no_grad():
        wanted, ours = model.backbone(image[None]), detector.model.backbone(image[None].to(detector.device))
    torch.testing.assert_close(ours, wanted, check_device=False)
    with pytest.raises(ValueError, match="does not fit fcos_resnet50_fpn"):
        make("fcos_resnet50_fpn", weights=tmp_path / "file.pth")


def test_published_weights_by_name_and_by_path_are_torchvisions(server, make, tmp_path, monkeypatch):
    name, file = "retinanet_resnet50_fpn", io.BytesIO()
    state = get_model(name, weights=None, weights_backbone=None).state_dict()
    torch.save({key: value for key, value in state.items() if "num_batches" not in key}, file)
    path = f"/coco-{hashlib.sha256(file.getvalue()).hexdigest()[:8]}.pth"
    server.files[path] = file.getvalue()
    monkeypatch.setattr(get_model_weights(name).COCO_V1.value, "url", server.url + path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))

    by_name, stock = make(name), get_model(name, weights="COCO_V1")
    by_path = make(name, weights=tmp_path / "hub" / "checkpoints" / path[1:])
    assert len(server.requests) == 1  # torchvision found our download in its cache
    for detector in (by_name, by_path):
        norms = ([m.eps for m in model.modules() if type(m) is FrozenBatchNorm2d] for model in (detector.model, stock))
        assert next(norms) == next(norms) == [0] * 53
        assert detector.classes[1] == "person"
        assert np.array_equal(
            detector.model.backbone.body.conv1.weight.detach().cpu(), state["backbone.body.conv1.weight"]
        )


def test_weights_that_cannot_be_downloaded(server, make, tmp_path, monkeypatch):
    monkeypatch.setattr(get_model_weights(SMALL).DEFAULT.value, "url", f"{server.url}/gone-00000000.pth")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with pytest.raises(OSError, match=f"{server.url}/gone.*--weights"):
        make(SMALL)


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_resumes(server, tmp_path, ranges):
    server.files["/f"], server.cut_after["/f"], server.ranges = bytes(range(250)) * 1000, 100_000, ranges
    with pytest.raises(OSError, match="cannot download"):
        download(f"{server.url}/f", tmp_path / "f", mend="", progress=False)
    assert not (tmp_path / "f").exists()
    assert download(f"{server.url}/f", tmp_path / "f", mend="", progress=False).read_bytes() == server.files["/f"]
    assert server.requests[1] == ("/f", "bytes=100000-")


def test_a_wrong_hash_is_refused(server, tmp_path):
    server.files["/f"] = b"something else"
    with pytest.raises(OSError, match="published hash"):
        download(f"{server.url}/f", tmp_path / "f", mend="", hash_prefix="abcdef12", progress=False)
    assert not (tmp_path / "f").exists()


def test_unknown_names_get_a_hint(make):
    with pytest.raises(ValueError, match="Did you mean fasterrcnn_resnet50_fpn"):
        make("faster_rcnn_resnet50_fpn")
