import argparse
import hashlib
import io
from functools import partial

import numpy as np
import pytest
import torch
from robust_det.core.files import download
from robust_det.detectors.torchvision.weights import read_checkpoint
from torch import nn
from torchvision.models import WeightsEnum, get_model, get_model_weights
from torchvision.models.detection import faster_rcnn, fcos, mask_rcnn, retinanet, ssd, ssdlite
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


@pytest.mark.slow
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


def box_predictor(model):
    model.roi_heads.box_predictor = faster_rcnn.FastRCNNPredictor(1024, 3)


def both_predictors(model):
    box_predictor(model)
    model.roi_heads.mask_predictor = mask_rcnn.MaskRCNNPredictor(256, 64, 3)


def class_head(kind, *sizes, **options):
    return lambda model: setattr(model.head, "classification_head", kind(*sizes, **options))


GROUP_NORM, LITE_NORM = partial(nn.GroupNorm, 32), partial(nn.BatchNorm2d, eps=0.001, momentum=0.03)
LITE, LITE_SIZES = "ssdlite320_mobilenet_v3_large", ([672, 480, 512, 256, 256, 128], [6] * 6, 3)
VGG_SIZES = [512, 1024, 512, 256, 256, 256], [4, 6, 6, 6, 4, 4], 3
NEW_HEADS = [
    (SMALL, box_predictor),
    ("maskrcnn_resnet50_fpn", box_predictor),
    ("maskrcnn_resnet50_fpn_v2", both_predictors),
    ("keypointrcnn_resnet50_fpn", box_predictor),
    ("retinanet_resnet50_fpn", class_head(retinanet.RetinaNetClassificationHead, 256, 9, 3, norm_layer=GROUP_NORM)),
    ("retinanet_resnet50_fpn_v2", class_head(retinanet.RetinaNetClassificationHead, 256, 9, 3)),
    ("fcos_resnet50_fpn", class_head(fcos.FCOSClassificationHead, 256, 1, 3, 2, norm_layer=nn.Identity)),
    ("ssd300_vgg16", class_head(ssd.SSDClassificationHead, *VGG_SIZES)),
    (LITE, class_head(ssdlite.SSDLiteClassificationHead, *LITE_SIZES, LITE_NORM)),
    (LITE, class_head(ssd.SSDClassificationHead, *LITE_SIZES)),
]


def quick(model, name):
    """With less to compute, and the same weights."""
    model.transform.min_size = (64,)
    if "rcnn" in name:
        model.rpn._post_nms_top_n["testing"] = 8
        model.roi_heads.mask_roi_pool = model.roi_heads.keypoint_roi_pool = None
    return zoo.for_small_images(model) if name == "ssd300_vgg16" else model


def assert_loads_as(stock, name, make, folder, dtype=torch.float32, channels=3):
    stock.eval().to(dtype)
    torch.save(stock.state_dict(), folder / "file.pth")
    stock.float()
    detector = make(name, weights=folder / "file.pth")
    (folder / "file.pth").unlink()
    for model in (stock, detector.model):
        getattr(quick(model, name), "roi_heads", model).score_thresh = 0.0
    image = zoo.photo() if channels == 3 else zoo.photo()[[0, 0, 0]]
    with torch.no_grad():
        zoo.assert_same_detections(detector.predict([image])[0], stock([image[:channels]])[0])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "replace"), NEW_HEADS, ids=[name for name, _ in NEW_HEADS])
def test_a_coco_model_with_a_new_head(name, replace, make, tmp_path):
    torch.manual_seed(0)
    stock = get_model(name, weights=None, weights_backbone=None)
    replace(stock)
    assert_loads_as(zoo.arranged(quick(stock, name)), name, make, tmp_path)


@pytest.mark.parametrize(("name", "dtype"), [(SMALL, torch.float16), (LITE, torch.bfloat16)])
def test_a_model_from_imagenet_saved_in_half_precision(name, dtype, make, tmp_path, monkeypatch):
    imagenet = get_model("mobilenet_v3_large").state_dict()
    monkeypatch.setattr(WeightsEnum, "get_state_dict", lambda *_, **__: imagenet)
    torch.manual_seed(0)
    stock = get_model(name, weights=None, weights_backbone="IMAGENET1K_V1", num_classes=3)
    assert_loads_as(zoo.arranged(quick(stock, name)), name, make, tmp_path, dtype)


def test_a_one_channel_checkpoint_says_what_it_assumes(make, tmp_path):
    stock = zoo.with_one_channel(zoo.torchvision_model(LITE))
    stock.transform.image_mean = stock.transform.image_std = [0.5]
    with pytest.warns(UserWarning, match=r"image_mean=\[0.5\]"):
        assert_loads_as(stock, LITE, make, tmp_path, channels=1)


@pytest.mark.slow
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


def test_a_broken_download_leaves_no_file(server, tmp_path):
    server.files["/f"], server.cut_after["/f"] = bytes(range(250)) * 1000, 100_000
    with pytest.raises(OSError, match="cannot download"):
        download(f"{server.url}/f", tmp_path / "f", fix="", progress=False)
    assert not (tmp_path / "f").exists()
    assert download(f"{server.url}/f", tmp_path / "f", fix="", progress=False).read_bytes() == server.files["/f"]


def test_a_wrong_hash_is_refused(server, tmp_path):
    server.files["/f"] = b"something else"
    with pytest.raises(OSError, match="published hash"):
        download(f"{server.url}/f", tmp_path / "f", fix="", hash_prefix="abcdef12", progress=False)
    assert not (tmp_path / "f").exists()


def test_unknown_names_get_a_hint(make):
    with pytest.raises(ValueError, match="Did you mean fasterrcnn_resnet50_fpn"):
        make("faster_rcnn_resnet50_fpn")
