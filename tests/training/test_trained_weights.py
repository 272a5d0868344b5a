"""Heads for new classes, and the file that training writes, against the stock libraries."""

import copy
import json

import pytest
import tiny
import torch
from robust_det import train
from robust_det.data import load_dataset
from robust_det.data.labels import coco_names
from robust_det.report import training as page
from robust_det.training.classes import fit_classes
from robust_det.training.preparation import _restore_stock_eps
from safetensors import safe_open
from safetensors.torch import load_file, save_file, save_model
from torchvision.models import get_model
from torchvision.ops import FrozenBatchNorm2d

import zoo

OLD = ["cat", "Green", "dog", "fox"]


@pytest.fixture
def fit(squares, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_charts", lambda account: ())
    options = {"epochs": 1, "replays": 2, "out": tmp_path / "out", "progress": False, "precision": "fp32"}
    return lambda detector, **changes: train(detector, load_dataset(squares, limit=4), **options | changes)


def metadata(path):
    with safe_open(path, "pt") as file:
        return {name: json.loads(file.metadata()[name]) for name in ("classes", "resize")}


@pytest.mark.parametrize("name", ["rcnn", "retinanet", "fcos", "ssd"])
def test_a_new_head_loads_into_the_stock_model_and_by_its_factory(name, fit, make):
    sizes = {} if name == "ssd" else {"min_size": 64, "max_size": 96}
    detector = make(getattr(tiny, name)(5), classes=OLD, **sizes)
    weights, stock, image = fit(detector), getattr(tiny, name)(3).eval(), zoo.photo()
    assert metadata(weights)["classes"] == detector.classes == [None, "green", "red"]
    stock.load_state_dict(load_file(weights))
    if sizes:
        assert metadata(weights)["resize"] == sizes
        stock.transform.min_size, stock.transform.max_size = (64,), 96
    loaded = make(f"tiny:{name}", weights=weights)
    assert loaded.classes == detector.classes
    for each in (detector, loaded):
        with torch.no_grad():
            zoo.assert_same_detections(each.predict([image])[0], stock([image])[0])


def test_a_new_head_keeps_what_it_knew_of_a_class(make, squares):
    detector, image = make(tiny.retinanet(5), classes=OLD).detector, zoo.photo()
    (before,) = detector.candidates([image.to(detector.device)])
    fit_classes(detector, load_dataset(squares), None)
    (after,) = detector.candidates([image.to(detector.device)])
    torch.testing.assert_close(after.logits[:, 1], before.logits[:, 2])
    torch.testing.assert_close(after.logits[:, 2], before.logits[:, 1:].mean(1))


@pytest.mark.parametrize(
    ("outputs", "classes", "label_map", "wanted"),
    [
        (3, None, None, [None, "green", "red"]),
        (6, None, None, [None, "green", "red"]),
        (4, ["green", "cat", "red"], None, [None, "green", "cat", "red"]),
        (5, OLD, {"red": "fox"}, [None, *OLD]),
        (5, OLD, {"RED": None}, [None, *OLD]),
        (5, OLD, {"red": "square", "green": "square"}, [None, "square"]),
        (91, None, {"red": "cat", "green": "dog"}, coco_names()),
    ],
)
def test_which_classes_the_model_gets(outputs, classes, label_map, wanted, make, squares):
    detector = make(tiny.rcnn(outputs), classes=classes).detector
    fit_classes(detector, load_dataset(squares), label_map)
    assert detector.classes == wanted
    assert detector.adapter.model.roi_heads.box_predictor.bbox_pred.out_features == 4 * len(wanted)


@pytest.mark.slow
def test_a_named_model_needs_no_other_flag(fit, make):
    name = "fasterrcnn_mobilenet_v3_large_320_fpn"
    detector = make(name, weights=None, min_size=32, max_size=64)
    detector.model.rpn._post_nms_top_n["training"] = 8
    weights = fit(detector, method="plain")
    get_model(name, weights=None, weights_backbone=None, num_classes=3).load_state_dict(load_file(weights))
    loaded = make(name, weights=weights)
    assert loaded.classes == [None, "green", "red"]
    assert loaded.detector.adapter.resized_size(48, 64) == (32, 42)
    assert make(name, weights=weights, min_size=24).detector.adapter.resized_size(48, 64) == (24, 32)
    assert detector.detector.setup.about["weights"] == str(weights)  # or a report would call them random


def test_published_weights_without_an_eps_keep_their_function():
    norm, maps = FrozenBatchNorm2d(2, eps=0), torch.tensor([1e-5, 1.0]).view(1, 2, 1, 1)
    norm.running_var[0] = 1e-10
    before, stock = norm(maps), torch.nn.BatchNorm2d(2).eval()
    _restore_stock_eps(norm)
    stock.load_state_dict(dict(norm.state_dict()))
    torch.testing.assert_close([norm(maps), stock(maps)], [before, before])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["detr", "deformable", "yolos", "rtdetr"])
def test_hugging_face(name, fit, make, tmp_path):
    import transformers

    model, processor = zoo.hugging_face_model(name)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "start")
    detector = make(str(tmp_path / "start"), classes=OLD, min_size=64)
    assert not detector.model.use_kernels  # which training on a GPU would download
    weights, image = fit(detector), zoo.photo()
    config = copy.deepcopy(model.config)
    config.num_labels = 2
    transformers.AutoModelForObjectDetection.from_config(config).load_state_dict(load_file(weights))
    loaded = make(str(tmp_path / "start"), weights=weights)
    assert loaded.classes == list(loaded.model.config.id2label.values()) == ["green", "red"]
    assert min(loaded.detector.adapter.resized_size(48, 64)) == 64
    torch.testing.assert_close(loaded.predict([image]), detector.predict([image]))


def test_a_padded_batch_has_the_loss_that_transformers_gives(make):
    model, processor = zoo.hugging_face_model("detr")
    detector, images = make((model, processor), device="cpu").detector, [zoo.photo(0, 96, 128), zoo.photo(1, 160, 96)]
    objects = [{"bbox": [10, 8, 42, 52], "category_id": 1, "area": 1}]
    annotations = [{"image_id": n, "annotations": objects} for n in range(2)]
    theirs = processor(
        images=[(each * 255).round().byte() for each in images], annotations=annotations, return_tensors="pt"
    )
    alone = [
        processor(images=[(x * 255).round().byte()], annotations=[y], return_tensors="pt")
        for x, y in zip(images, annotations, strict=True)
    ]
    theirs["labels"] = [each["labels"][0] for each in alone]  # DETR's boxes are fractions of the unpadded image
    targets = detector.targets([{"boxes": [[10, 8, 52, 60]], "labels": [1]}] * 2)
    ours, _ = detector.adapter.batch_losses(images, targets)
    torch.testing.assert_close(ours["loss"], model(**theirs).loss, rtol=1e-4, atol=0)


def test_nan_that_transformers_refuses_is_explained(fit, make):
    model, processor = zoo.hugging_face_model("detr")
    model.bbox_predictor.layers[2].bias.data.fill_(torch.nan)
    with pytest.raises(ValueError, match=r"stopped in epoch 1.*NaN.*check the model's weights"):
        fit(make((model, processor)))


@pytest.mark.slow
def test_yolo(fit, make):
    name = "yolo26n.yaml"  # which has two heads
    detector, image = make(name, weights=None, max_size=64), zoo.photo()
    loaded = make(name, weights=fit(detector))
    assert loaded.classes == ["green", "red"] and loaded.detector.adapter.resized_size(96, 128) == (48, 64)
    ours, theirs = (each.detector.candidates([image.to(each.device)])[0] for each in (loaded, detector))
    assert ours.logits.shape[1] == 2
    torch.testing.assert_close(ours.logits, theirs.logits)


def test_a_file_from_another_tool(make, tmp_path):
    model, path = tiny.rcnn(), tmp_path / "model.safetensors"
    model.rpn.head.cls_logits.bias.data.fill_(7)
    save_model(model, path)
    assert make("tiny:rcnn", weights=path).model.rpn.head.cls_logits.bias.item() == 7
    with pytest.raises(ValueError, match=r"does not fit this model \(Missing key"):
        make("tiny:retinanet", weights=path)
    save_file(model.state_dict(), path, {"classes": "cat, dog"})
    with pytest.raises(ValueError, match="cannot read the `classes`"):
        make("tiny:rcnn", weights=path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="is damaged"):
        make("tiny:rcnn", weights=path)
    with pytest.raises(FileNotFoundError, match="--weights"):
        make("tiny:rcnn", weights=tmp_path / "gone.safetensors")


def test_classes_that_move_a_stored_name_are_refused(fit, make, recwarn):
    weights = fit(make("tiny:rcnn"))
    make("tiny:rcnn", weights=weights, classes=["green", "scarlet"])
    assert not [each for each in recwarn if "--classes" in str(each.message)]
    with pytest.raises(ValueError, match="--classes calls label"):
        make("tiny:rcnn", weights=weights, classes=["red", "green"])
