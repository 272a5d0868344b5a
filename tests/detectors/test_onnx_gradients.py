"""Gradients through an ONNX file, against those of the model that it was exported from."""

from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from robust_det import RobustDetector, evaluate, train_patch
from robust_det.data import load_dataset
from robust_det.detectors.onnx.operators.table import OPERATORS, Operator
from torch import nn
from torchvision.ops import box_convert

import zoo
from detectors.test_onnx import NAMES, Detr, assert_alike, export
from detectors.test_onnx_operators import quantise
from zoo import assert_same_detections

TOLD = {"onnx_input": "0-1,stretch", "onnx_output": "xyxy,scores,nms=0.3", "classes": ["red", "green"]}


def vanishing(estimator, image):
    """Return the gradient that hides the model's three best detections."""
    detector = estimator.detector.with_objective("vanish")
    image = image.to(detector.device)
    (found,) = detector.detect([image])
    return detector.gradients([image], [found[:3]])[0].flatten().cpu()


def assert_same_direction(ours, theirs, image, least=0.99):
    assert "candidates" in ours.detector.capabilities, ours.detector.adapter.notes
    assert torch.cosine_similarity(vanishing(ours, image), vanishing(theirs, image), 0) > least


def yolo_files(folder, name, **options):
    from ultralytics import YOLO

    model = zoo.yolo_model(name)
    for tower in getattr(model.model[-1], "one2one_cv2", None) or ():
        tower[-1].bias.data += 4  # or its random boxes would be inverted
    model.names = dict(enumerate("abcd"))
    torch.save({"model": model, "train_args": model.args}, folder / "best.pt")
    file = YOLO(folder / "best.pt").export(format="onnx", imgsz=128, simplify=False, device="cpu", **options)
    return folder / "best.pt", file


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("yolov8n.pt", {"nms": True, "conf": 0.001}),
        ("yolo26n.pt", {"nms": False}),
        ("yolov8n-seg.pt", {}),
        ("yolov8n-pose.pt", {"nms": True, "conf": 0.001}),
        ("yolov8n-obb.pt", {}),
        ("yolov8n-obb.pt", {"nms": True, "conf": 0.001}),
    ],
    ids=["nms", "end to end", "masks", "keypoints, nms", "oriented", "oriented, nms"],
)
def test_each_yolo_task_and_its_export_agree_with_ultralytics(name, options, make, tmp_path):
    from ultralytics import YOLO

    checkpoint, file = yolo_files(tmp_path, name, **options)
    image, original = zoo.photo(1, 128, 128), make(checkpoint, max_size=128)
    bgr = (image * 255).round().byte().permute(1, 2, 0).flip(2).numpy()
    for ours, path in ((original, checkpoint), (make(file), file)):
        (result,) = YOLO(path).predict(bgr, imgsz=128, conf=0.001, device="cpu", verbose=False)
        theirs = result.obb if "obb" in name else result.boxes
        wanted = {"boxes": theirs.xyxy.clamp(0, 128), "labels": theirs.cls.long(), "scores": theirs.conf}
        assert_same_detections(ours.predict([image])[0], wanted)
        has_boxes_only = "obb" in name or ("pose" in name and path == file)  # whose NMS hides the keypoints
        assert any("attacked and scored" in note for note in ours.detector.adapter.notes) == has_boxes_only
    original.model.end2end = name == "yolo26n.pt"
    assert_same_direction(make(file), original, image)


def transformers_files(folder, model_type, **options):
    model, processor = zoo.transformers_model(model_type, id2label=dict(enumerate("abcd")))
    example = torch.rand(1, 3, 96, 96), torch.ones(1, 96, 96, dtype=torch.int64)
    names = {"input_names": ["pixel_values", "pixel_mask"], "output_names": ["logits", "pred_boxes"]}
    model.config.save_pretrained(folder)
    processor.save_pretrained(folder)
    return (model, processor), export(Detr(model).eval(), example, folder / "model.onnx", **names, **options)


def test_a_detr(make, tmp_path):
    pair, file = transformers_files(tmp_path, "detr", dynamic_axes={"pixel_values": [2, 3]})
    assert_same_direction(make(file), make(pair), zoo.photo(1, 144, 216))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["conditional_detr", "d_fine"])
def test_a_transformer_of_one_size_resizes_and_selects_as_its_processor(model_type, make, tmp_path):
    pair, file = transformers_files(tmp_path, model_type)
    ours = make(file, onnx_input="stretch")
    image = zoo.photo(1, 200, 200)
    assert_alike(ours, make(pair), image)
    assert_same_direction(ours, make(pair), image)


@pytest.mark.slow
@pytest.mark.parametrize("build", [zoo.small_faster_rcnn, zoo.small_retinanet])
def test_torchvision_exports_give_candidates_from_before_their_nms(build, make, tmp_path):
    model, image = build(), zoo.photo(1)
    file = export(model, ([zoo.photo(0)],), tmp_path / "a.onnx")
    ours = make(file, classes=NAMES, onnx_input="stretch", onnx_output="from-1")
    (candidates,) = ours.detector.candidates([image.to(ours.device)])
    assert candidates.logits.numel() > 2 * len(candidates.detections())
    assert_same_direction(ours, make(model), image, least=0.8)


@pytest.mark.slow
def test_the_scores_of_four_classes_are_not_taken_for_boxes(make, tmp_path):
    model = zoo.torchvision_model("ssdlite320_mobilenet_v3_large")
    file = export(model, ([zoo.photo(0)],), tmp_path / "a.onnx")
    ours = make(file, classes=NAMES, onnx_input="0-1,stretch", onnx_output="xyxy,score,label,from-1")
    assert_same_direction(ours, make(model), zoo.photo(1), least=0.8)


class Tables(nn.Module):
    """Finds red and green squares of 16 pixels, and gives a table of boxes and one of scores."""

    def __init__(self, prepare=lambda pixels: pixels, finish=lambda *tables: tables):
        super().__init__()
        self.colours, self.prepare, self.finish = nn.Conv2d(3, 2, 16, 4), prepare, finish
        weights = torch.tensor([[1, -0.5, -0.5], [-0.5, 1, -0.5]])[:, :, None, None] / 256
        self.colours.weight.data, self.colours.bias.data = 40 * weights.repeat(1, 1, 16, 16), torch.full((2,), -8.0)

    def forward(self, pixels, *others):
        scores = self.colours(self.prepare(pixels)).sigmoid().flatten(2).transpose(1, 2)
        corners = torch.cartesian_prod(torch.arange(9.0), torch.arange(13.0)).flip(1)[None] * 4
        return self.finish(torch.cat([corners, corners + 16], 2) + 0 * scores[..., :1], scores, *others)


def tables_file(path, *others, dtype=torch.float32, names=("image",), outputs=None, **parts):
    example = torch.zeros(1, 3, 48, 64, dtype=dtype), *others
    return export(Tables(**parts), example, path, input_names=list(names), output_names=outputs)


@pytest.fixture
def plain(make, tmp_path):
    return make(tables_file(tmp_path / "plain.onnx"), **TOLD)


@pytest.fixture
def image(pair):
    return torch.as_tensor(load_dataset(pair).image(0))


def test_the_gradient_is_that_of_onnx_runtimes_own_scores(plain, image):
    def best(pixels):
        return plain.predict([pixels.clamp(0, 1)])[0]["scores"].max()

    image = image.clamp(0.01, 0.99).to(plain.device).requires_grad_()
    (candidates,) = plain.detector.candidates([image])
    (gradient,) = torch.autograd.grad(candidates.logits.max().sigmoid(), image)
    step = 1e-3 * gradient.sign()
    difference = best(image.detach() + step) - best(image.detach())
    assert difference == pytest.approx((gradient * step).sum().item(), rel=0.1) and difference > 1e-5


def as_half(file, image):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(tables_file(file))), file)


def as_bytes(file, image):
    tables_file(file, dtype=torch.uint8, prepare=lambda pixels: pixels.float() / 255)


@pytest.mark.parametrize("write", [as_half, as_bytes])
def test_other_number_formats_are_crossed(write, plain, image, make, tmp_path):
    write(tmp_path / "a.onnx", image)
    told = TOLD | {"onnx_input": "stretch"} if write is as_bytes else TOLD
    assert_same_direction(make(tmp_path / "a.onnx", **told), plain, image, least=0.9)


def as_fractions(boxes, scores):
    return boxes / torch.tensor([64.0, 48] * 2), scores


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_quantised_graph_has_its_originals_gradient_even_where_scores_round_to_zero(form, image, make, tmp_path):
    file = tables_file(tmp_path / "a.onnx", finish=as_fractions)
    told = TOLD | {"onnx_output": "xyxy,scores,fractions,nms=0.3"}
    original = make(file, **told)
    ours = make(quantise(file, form, [{"image": image[None].numpy()}]), **told)
    assert_same_direction(ours, original, image, least=0.9)
    assert "straight-through" in ours.detector.adapter.notes[-1]

    def slope(estimator):
        grey = torch.full_like(image, 0.5).to(estimator.device).requires_grad_()
        (candidates,) = estimator.detector.candidates([grey])
        return torch.autograd.grad(candidates.logits[:, 0].sum(), grey)[0]

    torch.testing.assert_close(slope(ours), slope(original), rtol=0.05, atol=0)


@pytest.mark.parametrize(("form", "differing"), [(None, "scores"), ("QOperator", "detections")])
def test_a_conversion_that_differs_from_onnx_runtime_is_not_used(form, differing, make, tmp_path, monkeypatch):
    file = tables_file(tmp_path / "a.onnx", finish=as_fractions)
    if form:
        file = quantise(file, form, [{"image": zoo.photo(0, 48, 64)[None].numpy()}], op_types_to_quantize=["Conv"])
    monkeypatch.setitem(OPERATORS, "Sigmoid", Operator(lambda x: (-x).sigmoid()))
    detector = make(file, **TOLD | {"onnx_output": "xyxy,scores,fractions"}).detector
    assert "candidates" not in detector.capabilities
    assert f"torch gives other {differing}" in detector.adapter.notes[-1]


def test_a_second_device_is_compared_before_its_first_use(plain, image, monkeypatch):
    adapter = plain.detector.adapter
    adapter._cached_converted_for.cache_clear()  # as if it had been loaded elsewhere
    monkeypatch.setitem(OPERATORS, "Sigmoid", Operator(lambda x: (-x).sigmoid()))
    with pytest.raises(ValueError, match="torch gives other scores"):
        adapter.candidates([image.to(plain.device)])


def test_an_operator_that_onnx_defines_by_others_is_expanded(plain, image, make, tmp_path):
    model = onnx.load(file := tables_file(tmp_path / "a.onnx"))
    next(node for node in model.graph.node if node.op_type == "Conv").input[0] = "bent"
    model.graph.node.insert(0, helper.make_node("Selu", ["image"], ["bent"], gamma=1.0))  # the identity above 0
    model.opset_import[0].version = 18
    onnx.save(model, file)
    assert "Selu" not in OPERATORS
    assert_same_direction(make(file, **TOLD), plain, image.clamp(min=0.01))


@pytest.mark.parametrize("kept", ["all weights apart", "behind links"])
def test_weights_outside_the_file(kept, plain, image, make, tmp_path):
    (folder := tmp_path / "blobs").mkdir()
    least = 0 if kept == "all weights apart" else 1024
    apart = {"save_as_external_data": True, "location": "a.data", "size_threshold": least, "convert_attribute": True}
    onnx.save(onnx.load(tmp_path / "plain.onnx"), folder / "a.onnx", **apart)
    if kept == "behind links":  # as in the cache of Hugging Face's hub
        for name in ("a.onnx", "a.data"):
            (tmp_path / name).symlink_to(folder / name)
        folder = tmp_path
    assert_same_direction(make(folder / "a.onnx", **TOLD), plain, image)
    (folder / "a.data").unlink()
    with pytest.raises(FileNotFoundError, match=r"a\.data; copy that file too"):
        make(folder / "a.onnx", **TOLD)


def test_a_graph_of_bytes_refuses_other_units(image, make, tmp_path):
    as_bytes(tmp_path / "a.onnx", image)
    with pytest.raises(ValueError, match="takes 8-bit pixels"):
        make(tmp_path / "a.onnx", **TOLD | {"onnx_input": "0-1,stretch"})


def test_lists_of_one_class_and_of_several_share_a_batch(make, tmp_path):
    def finish(boxes, scores):
        best, labels = scores.max(2)
        best, rows = best.topk(6)
        return torch.cat([boxes[0, rows] * 1.01, best[..., None], labels[0, rows][..., None].float()], 2)

    told = TOLD | {"onnx_output": "xyxy,score,label,from-0"}
    detector = make(tables_file(tmp_path / "a.onnx", finish=finish), **told).detector
    images = torch.zeros(2, 3, 48, 64, device=detector.device)
    images[:, 0, 8:24, 8:24] = images[1, 1, 24:40, 40:56] = 1
    found = detector.candidates(list(images))
    assert [len(each.detections().labels.unique()) for each in found] == [1, 2]
    assert found[0].boxes.shape == found[1].boxes.shape


def decode(outputs):
    (table,) = outputs
    return box_convert(table[0, :, 2:], "xywh", "xyxy"), table[0, :, :2] / 100


def test_a_function_decodes_any_raw_head(plain, image, make, tmp_path):
    def finish(boxes, scores):
        return torch.cat([100 * scores, box_convert(boxes, "xyxy", "xywh")], 2)

    told = TOLD | {"onnx_output": f"{__name__}:decode,nms=0.3"}
    ours = make(tables_file(tmp_path / "a.onnx", finish=finish), **told)
    np.testing.assert_allclose(ours.predict([image])[0]["boxes"], plain.predict([image])[0]["boxes"], atol=1e-3)
    assert_same_direction(ours, plain, image)


def test_a_second_input_gets_the_size_and_a_top_k_is_cut_off(plain, image, make, tmp_path):
    def finish(boxes, scores, sizes):
        best, pairs = scores.flatten(1).topk(3)
        boxes = boxes / torch.tensor([64, 48] * 2) * sizes.repeat(1, 2)[:, None]
        return pairs % 2, boxes.gather(1, (pairs // 2)[..., None].repeat(1, 1, 4)), best

    names = {"names": ["images", "orig_target_sizes"], "outputs": ["labels", "boxes", "scores"]}
    file = tables_file(tmp_path / "a.onnx", torch.tensor([[64, 48]]), finish=finish, **names)
    ours = make(file, classes=["red", "green"], onnx_output="from-0")
    assert ours.predict([image])[0]["boxes"][0] == pytest.approx(plain.predict([image])[0]["boxes"][0], abs=1e-3)
    assert ours.detector.candidates([image.to(ours.device)])[0].logits.shape == (9 * 13, 2)


def test_a_graph_that_cannot_be_converted_names_the_operator_and_stays_a_black_box(make, run, tmp_path):
    model = onnx.load(file := tables_file(tmp_path / "a.onnx"))
    next(node for node in model.graph.node if node.op_type == "Conv").input[0] = "bent"
    model.graph.node.insert(0, helper.make_node("FastGelu", ["image"], ["bent"], domain="com.microsoft"))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, file)
    estimator = make(file, **TOLD)
    with pytest.raises(ValueError, match="its operator FastGelu"):
        run("apgd", estimator)
    text = " ".join(str(run("square:queries=4", estimator)).split())
    assert "its operator FastGelu" in text and "can only query" in text


def test_black_box_withholds_the_gradients_of_any_model(make, run, tmp_path):
    estimator = make(tables_file(tmp_path / "a.onnx"), black_box=True, **TOLD)
    with pytest.raises(ValueError, match="drop --black-box"):
        run("apgd", estimator)


def test_a_file_is_attacked_patched_and_used_as_a_source(plain, pair, tmp_path):
    options = {"eps": 0.3, "progress": False}
    white = evaluate(plain, pair, attacks=["pgd", "ap-descent"], out=tmp_path / "white", **options)
    assert white["clean"]["AP50"] > 0.9 and all(each["metrics"]["AP"] < 0.05 for each in white["attacks"])
    target = RobustDetector(tables_file(tmp_path / "a.onnx"), black_box=True, device=plain.device, **TOLD)
    moved = evaluate(target, pair, attacks="ap-descent", source=plain, out=tmp_path / "moved", **options)
    assert moved["attacks"][0]["metrics"]["AP"] < white["clean"]["AP"]
    assert train_patch(plain, pair, epochs=1, out=tmp_path / "patch", progress=False).exists()


def listing(boxes, scores):
    """Finish a graph with a threshold, so that its shapes depend on the image."""
    best, labels = scores[0].max(1)
    return torch.cat([boxes[0] * 1.01, best[:, None], labels[:, None].float()], 1)[best > 0.001]


@pytest.mark.parametrize(
    ("parts", "told", "graph_runs"),
    [
        ({}, {"onnx_input": "0-1,letterbox"}, 1),
        ({"finish": listing}, {"onnx_output": "xyxy,score,label,from-0"}, 2),
    ],
    ids=["one run for both", "a run for each"],
)
def test_images_of_two_sizes_share_a_batch_though_the_file_takes_one(
    parts, told, graph_runs, image, make, tmp_path, monkeypatch
):
    file = tables_file(tmp_path / "a.onnx", **parts)
    detector = make(file, batch_size=2, **TOLD | told).detector.with_objective("vanish")
    images = [image.to(detector.device), image[:, :40].flip(2).to(detector.device)]
    targets = [detections[:2] for detections in detector.detect(images)]
    alone = [detector.step([x], [y], detections=True)[0] for x, y in zip(images, targets, strict=True)]
    detector.step(images, targets)  # the first batch also tries whether the graph can run batches
    convolve = Mock(wraps=torch.convolution)
    monkeypatch.setattr(torch, "convolution", convolve)
    together = detector.step(images, targets, detections=True)
    assert convolve.call_count == graph_runs
    for step, single, scored in zip(together, alone, detector.detect(images), strict=True):
        torch.testing.assert_close(step.gradient, single.gradient, rtol=1e-3, atol=1e-6)
        torch.testing.assert_close(step.detections.boxes[:2], scored.boxes[:2], rtol=0, atol=1e-3)
