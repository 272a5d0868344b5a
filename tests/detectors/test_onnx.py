"""Each usual export against the model that it was exported from, and other graphs by their flags."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from robust_det import RobustDetector, explore
from torch import nn

import zoo
from zoo import assert_same_detections

NAMES = ["a", "b", "c"]


def export(model, example, path, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, example, path, dynamo=False, opset_version=17, **options)
    return path


def assert_alike(ours, theirs, image):
    wanted = theirs.predict([image])[0]
    assert_same_detections(ours.predict([image])[0], {name: torch.from_numpy(each) for name, each in wanted.items()})


def test_a_faster_rcnn_needs_only_its_classes(make, tmp_path):
    model, free = zoo.small_faster_rcnn(), {"image": {1: "height", 2: "width"}}
    file = export(model, ([zoo.photo(0)],), tmp_path / "a.onnx", input_names=["image"], dynamic_axes=free)
    detector = make(file, classes=NAMES)
    assert detector.classes == [None, *NAMES]
    for size in ((72, 100), (96, 120)):
        assert_alike(detector, make(model), zoo.photo(1, *size))
    with pytest.raises(ValueError, match="--classes"):
        make(file)


def test_a_retinanet_of_one_size_is_asked_about(make, tmp_path):
    model = zoo.small_retinanet()
    file = export(model, ([zoo.photo(0)],), tmp_path / "a.onnx")
    with pytest.raises(ValueError, match=r"how an image is fitted to it: add stretch \| letterbox"):
        make(file, classes=NAMES)
    with pytest.raises(ValueError, match="is 'a' its label 0 or 1"):
        make(file, classes=NAMES, onnx_input="stretch")
    assert_alike(make(file, classes=NAMES, onnx_input="stretch", onnx_output="from-1"), make(model), zoo.photo())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("yolov8n.pt", {"dynamic": True}),
        ("yolov8n.pt", {"nms": True, "conf": 0.001}),
        ("yolo26n.pt", {"nms": False}),
    ],
    ids=["raw", "nms", "end to end"],
)
def test_ultralytics_exports_need_nothing(name, options, make, tmp_path):
    from ultralytics import YOLO

    model = zoo.yolo_model(name)
    for tower in getattr(model.model[-1], "one2one_cv2", None) or ():
        tower[-1].bias.data += 4  # or its random boxes would be inverted
    model.names = dict(enumerate("abcd"))
    torch.save({"model": model, "train_args": model.args}, tmp_path / "best.pt")
    file = YOLO(tmp_path / "best.pt").export(format="onnx", imgsz=128, simplify=False, device="cpu", **options)
    detector, image = make(file), zoo.photo(1, 80, 128)
    bgr = (image * 255).round().byte().permute(1, 2, 0).flip(2).numpy()
    theirs = YOLO(file, task="detect").predict(bgr, imgsz=128, conf=0.001, device="cpu", verbose=False)[0].boxes
    assert detector.classes == list("abcd")
    assert_same_detections(
        detector.predict([image])[0], {"boxes": theirs.xyxy, "labels": theirs.cls.long(), "scores": theirs.conf}
    )
    model.end2end = name == "yolo26n.pt"
    assert_alike(detector, make(model), zoo.photo(1, 150, 150))


class Detr(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, pixel_values, pixel_mask):
        outputs = self.model(pixel_values=pixel_values, pixel_mask=pixel_mask)
        return outputs.logits, outputs.pred_boxes


@pytest.mark.slow
@pytest.mark.parametrize(("name", "head"), [("facebook/detr-resnet-50", "detr"), ("conditional", "detr-sigmoid")])
def test_a_detr_is_read_by_its_configs_or_by_flags(name, head, make, tmp_path):
    model, processor = zoo.hugging_face_model(name, id2label=dict(enumerate("abcd")))
    example = torch.rand(1, 3, 96, 128), torch.ones(1, 64, 64, dtype=torch.int64)  # as Optimum's
    names = {"input_names": ["pixel_values", "pixel_mask"], "output_names": ["logits", "pred_boxes"]}
    free = {"pixel_values": {2: "height", 3: "width"}}
    file = export(Detr(model).eval(), example, tmp_path / "model.onnx", dynamic_axes=free, **names)
    original, image = make((model, processor)), zoo.photo(1, 144, 216)
    with pytest.raises(ValueError, match=r"(?s)its pixels' units.*fitted.*what its outputs mean"):
        make(file)
    told = make(file, onnx_input="imagenet,within,antialias", onnx_output=head, min_size=96, classes=list("abcd"))
    assert_alike(told, original, image)
    model.config.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    assert make(file).classes == list("abcd")
    assert_alike(make(file), original, image)


def constant_graph(path, outputs, shape=(1, 3, 40, 40), kind=TensorProto.FLOAT, **saving):
    """It gives these outputs for any image."""
    tensors = [numpy_helper.from_array(np.float32(each), f"c{n}") for n, each in enumerate(outputs)]
    nodes = [helper.make_node("Identity", [each.name], [f"out{n}"]) for n, each in enumerate(tensors)]
    declared = [helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, None) for node in nodes]
    graph = helper.make_graph(nodes, "g", [helper.make_tensor_value_info("image", kind, shape)], declared, tensors)
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path, **saving)
    return path


@pytest.mark.parametrize(
    ("spec", "outputs"),
    [
        ("xyxy,score,label", [[[[4, 12, 20, 28, 0.5, 1], [0] * 6]]]),
        ("xywh,score,label", [[[[4, 12, 16, 16, 0.5]]], [[1]]]),
        ("label,cxcywh,score", [[[1]], [[[12, 20, 16, 16]]], [[0.5]]]),
        ("skip,xyxy,label,score", [[[0, 4, 12, 20, 28, 1, 0.5]]]),
        ("skip,label,score,xyxy,fractions", [[[[[0, 1, 0.5, 0.1, 0.3, 0.5, 0.7]]]]]),
        ("count,yxyx,score,label", [[[1]], [[[12, 4, 28, 20], [0, 0, 9, 9]]], [[0.5, 0.4]], [[1, 0]]]),
        ("yolov5", [[[[12, 20, 16, 16, 0.8, 0.1, 0.625], [12, 20, 16, 15, 0.5, 0, 0.5]]]]),
    ],
)
@pytest.mark.parametrize(
    ("fit", "box"), [("stretch", [8, 12, 40, 28]), ("letterbox", [8, 4, 40, 36]), ("corner", [8, 24, 40, 40])]
)
def test_other_graphs_by_their_flags(spec, outputs, fit, box, make, tmp_path):
    file = constant_graph(tmp_path / "a.onnx", outputs)
    detector = make(file, classes=["a", "b"], onnx_input=f"0-1,{fit}", onnx_output=f"{spec},from-0")
    (found,) = detector.predict([torch.rand(3, 40, 80)])
    assert found["labels"].tolist() == [1] and found["scores"] == pytest.approx([0.5])
    assert found["boxes"][0] == pytest.approx(box, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "settings", "reading", "count"),
    [
        ("RfDetr", {"size": {"height": 40, "width": 40}}, "takes imagenet,stretch at", 150),
        ("RTDetr", {"size": {"height": 40, "width": 40}, "resample": 3}, "takes 0-1,stretch,antialias,bicubic at", 150),
        ("DeformableDetr", {"size": {"height": 40, "width": 40}}, "takes imagenet,stretch,antialias at", 100),
    ],
)
def test_an_export_resizes_and_selects_as_the_processor_beside_it(name, settings, reading, count, make, tmp_path):
    import transformers

    model = onnx.load(constant_graph(tmp_path / "a.onnx", [np.zeros((1, 150, 2)), np.full((1, 150, 4), 0.4)]))
    for node, output, renamed in zip(model.graph.node, model.graph.output, ("logits", "pred_boxes"), strict=True):
        node.output[0] = renamed
        shape = [1, 150, 2 if renamed == "logits" else 4]
        output.CopyFrom(helper.make_tensor_value_info(renamed, TensorProto.FLOAT, shape))
    onnx.save(model, tmp_path / "a.onnx")
    transformers.DetrConfig(id2label={0: "a", 1: "b"}, backbone_config=transformers.ResNetConfig()).save_pretrained(
        tmp_path
    )
    getattr(transformers, f"{name}ImageProcessor")(**settings).save_pretrained(tmp_path)
    detector = make(tmp_path / "a.onnx", black_box=True)
    assert reading in detector.detector.adapter.notes[0]
    assert len(detector.predict([zoo.photo()])[0]["scores"]) == count


@pytest.mark.parametrize(
    ("spec", "output", "count", "person"),
    [
        ("yolov5", [[[12, 20, 16, 16, 0.9, 0.9] + [0] * 79] * 100], 80, 0),
        ("xyxy,score,label", [[[4, 12, 20, 28, 0.9, 0], [4, 12, 20, 28, 0.1, 5]]], 80, 0),
        ("xyxy,score,label", [[[4, 12, 20, 28, 0.9, 1], [4, 12, 20, 28, 0.1, 0]]], 91, 1),
    ],
)
def test_classes_coco_has_gaps_only_if_the_graph_has(spec, output, count, person, make, tmp_path):
    file = constant_graph(tmp_path / "a.onnx", [output])
    classes = make(file, classes="coco", onnx_input="0-1,stretch", onnx_output=spec).classes
    assert len(classes) == count
    assert classes[person] == "person"
    assert classes[-1] == "toothbrush"


ONE = [[[4, 12, 20, 28, 0.5, 1]]]
TOLD = {"classes": [None, "a"], "onnx_input": "0-1,stretch", "onnx_output": "xyxy,score,label"}


@pytest.mark.parametrize(
    ("shape", "kind", "spec", "wanted"),
    [
        ((1, 3, 40, 40), TensorProto.FLOAT, "0-255,bgr", [204, 102, 51]),
        ((3, 40, 40), TensorProto.FLOAT16, "mean=0.2,std=0.1:0.2:0.3", [0, 1, 2]),
        ((2, 40, 40, 3), TensorProto.UINT8, "", [51, 102, 204]),
    ],
)
def test_the_pixels_that_a_graph_gets(shape, kind, spec, wanted, make, tmp_path, monkeypatch):
    import onnxruntime

    fed, run = [], onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *given: fed.append(given[2]) or run(*given))
    detector = make(constant_graph(tmp_path / "a.onnx", ONE, shape, kind), **TOLD | {"onnx_input": f"stretch,{spec}"})
    detector.predict([torch.tensor([0.2, 0.4, 0.8])[:, None, None].expand(3, 30, 50)])
    pixels = fed[-1]["image"]
    assert pixels.shape == shape
    assert np.moveaxis(pixels, shape.index(3), 0).reshape(3, -1)[:, 99] == pytest.approx(wanted, abs=1e-2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"onnx_input": "0-1,squash"}, "has 'squash'; its words are"),
        ({"onnx_input": "0-1,as-is"}, "takes only 40x40"),
        ({"onnx_input": "stretch,mean=127.5,std=127.5"}, "divide by 255"),
        ({"onnx_output": "xyxy,score"}, "one box, score and label"),
        ({"onnx_output": "xyxy,label,score"}, "its label 0.5"),
        ({"onnx_output": "score,label,xyxy"}, "scores run to 4"),
        ({"onnx_output": "yolo"}, "a raw YOLO gives"),
        ({"weights": "other.pth"}, "its own weights"),
        ({"prompt": "a {}"}, "takes no --prompt"),
    ],
)
def test_a_wrong_reading_is_refused_before_any_work(changes, cause, make, tmp_path):
    with pytest.raises(ValueError, match=cause):
        make(constant_graph(tmp_path / "a.onnx", ONE), **TOLD | changes)


def test_files_that_are_no_model(tmp_path):
    with pytest.raises(FileNotFoundError, match="check --model"):
        RobustDetector(tmp_path / "a.onnx")
    for content in (b"", b"version https://git-lfs.github.com/spec/v1"):
        (tmp_path / "a.onnx").write_bytes(content)
        with pytest.raises(ValueError, match="export it again"):
            RobustDetector(tmp_path / "a.onnx")


def test_a_run_knows_the_weights_beside_the_file(make, run, tmp_path):
    def detector(score):
        (tmp_path / "weights").unlink(missing_ok=True)
        apart = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
        file = constant_graph(tmp_path / "a.onnx", [[[4, 12, 20, 28, score, 1]]], **apart)
        return make(file, **TOLD | {"classes": [None, "red"]})

    for _ in range(2):
        assert "0-1,stretch at 40x40" in str(run("noise", detector(0.5), out=tmp_path / "run"))
    with pytest.raises(ValueError, match="weights"):
        run("noise", detector(0.50001), out=tmp_path / "run")


def test_it_takes_no_other_weights(tmp_path):
    with pytest.raises(ValueError, match="brings its own weights"):
        RobustDetector(tmp_path / "a.onnx", weights="weights.safetensors")


def test_the_explorers_recipe_keeps_the_reading(make, pair, tmp_path):
    file = constant_graph(tmp_path / "a.onnx", [[[4, 12, 20, 28, 0.9, 1]]])
    recipe = explore(make(file, **TOLD | {"classes": [None, "red"]}), pair).run("0.png", "noise").recipe
    assert "--onnx-input 0-1,stretch" in recipe.command and "onnx_output=" in recipe.python
