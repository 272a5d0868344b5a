"""What each family makes of an image: its size, its canvas and its channels."""

import numpy as np
import pytest
import torch
from families import HUGGING_FACE, KINDS, MODELS, own_detections
from PIL import Image
from torchvision.ops import box_iou

import zoo
from zoo import assert_same_detections


@pytest.mark.parametrize("name", ["facebook/detr-resnet-50", "hustvl/yolos-tiny", "PekingU/rtdetr_r18vd"])
def test_resize_and_normalisation_are_the_processors_but_for_rounding(name, make):
    (model, processor), image = MODELS[name][1](), zoo.photo(1, 151, 233)
    seen = []
    model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["pixel_values"]), with_kwargs=True)
    make((model, processor)).predict([image])
    wanted = processor(images=(image * 255).round().byte(), return_tensors="pt")["pixel_values"]
    level = 1 / 255 / (min(processor.image_std) if processor.do_normalize else 1)
    torch.testing.assert_close(seen[0].cpu(), wanted, atol=1.5 * level, rtol=0)


def test_the_letterbox_is_ultralytics_own_but_for_rounding(make, tmp_path):
    model, image = zoo.yolo_model("yolov8n.pt"), zoo.photo(1, 151, 233)
    theirs = own_detections("ultralytics", model, image, tmp_path)
    ours, best = make(model).predict([image])[0], theirs["scores"].argmax()
    assert ours["scores"].max() == pytest.approx(float(theirs["scores"][best]), rel=0.05)
    assert box_iou(theirs["boxes"][best][None], torch.from_numpy(ours["boxes"][:5])).max() > 0.95


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("resizes", [True, False])
def test_equal_batch_keys_mean_equal_inputs(name, resizes):
    adapter, seen = zoo.adapter_of(MODELS[name][1]()), []
    if not resizes:
        adapter.resize = lambda image: image
    stem = next(module for module in adapter.model.modules() if isinstance(module, torch.nn.Conv2d))
    stem.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[2:]))
    for size in [(72, 100), (95, 127), (130, 41)]:
        with torch.no_grad():
            adapter.candidates([torch.rand(3, *size)])
        assert adapter.batch_key(*size) == seen[-1]


def on_canvas(name, size):
    model, processor = zoo.hugging_face_model(name)
    return model, type(processor)(size=size, do_pad=True, pad_size={"height": 128, "width": 128})


def processed(processor, image, box):
    """The inputs and labels that transformers trains on."""
    x1, y1, x2, y2 = box
    notes = [{"bbox": [x1, y1, x2 - x1, y2 - y1], "category_id": 2, "area": 1, "iscrowd": 0}]
    pixels = (image * 255).round().byte()
    return processor(images=pixels, annotations={"image_id": 0, "annotations": notes}, return_tensors="pt")


@pytest.mark.parametrize("name", HUGGING_FACE)
def test_boxes_and_loss_on_a_canvas_are_those_of_training(name, make):
    model, processor = on_canvas(name, {"max_height": 128, "max_width": 128})
    image, box = zoo.photo(1, 64, 128), [20, 10, 100, 50]
    inputs = processed(processor, image, box)
    if "yolos" in name:
        inputs.pop("pixel_mask", None)
    with torch.no_grad():
        outputs = model(**inputs)
    (theirs,) = processor.post_process_object_detection(outputs, threshold=0.0, target_sizes=[(128, 128)])
    detector = make((model, processor))
    assert_same_detections(detector.predict([image])[0], theirs)
    loss = detector.compute_loss([image.numpy()], [{"boxes": [box], "labels": [2]}])
    assert loss == pytest.approx(outputs.loss.item(), rel=1e-3)
    assert "128x128" in zoo.adapter_of((model, processor)).notes[0]


@pytest.mark.parametrize("size", [{"max_height": 128, "max_width": 128}, {"shortest_edge": 48, "longest_edge": 128}])
@pytest.mark.parametrize("limits", [{}, {"min_size": 96}, {"max_size": 64}])
def test_a_model_that_learnt_a_box_on_a_canvas_finds_it_at_any_size(size, limits):
    model, processor = on_canvas("facebook/detr-resnet-50", size)
    image, box = zoo.photo(1, 100, 200), [30.0, 10, 150, 80]
    last = model.bbox_predictor.layers[-1]
    last.weight.data.zero_()
    last.bias.data = processed(processor, image, box)["labels"][0]["boxes"][0].logit()
    adapter = zoo.adapter_of((model, processor), **limits)
    for found in adapter.candidates([image]):
        assert found.boxes[0].tolist() == pytest.approx(box, abs=0.1)
        assert found.detections().boxes[0].tolist() == pytest.approx(box, abs=0.1)


def grey_model(name):
    if name == "yolov8n.pt":
        return zoo.yolo_model(name, channels=1)
    model = MODELS[name][1]()
    if isinstance(model, tuple):
        model[1].image_mean, model[1].image_std = [0.4], [0.3]
        return zoo.with_one_channel(model[0]), model[1]
    model.transform.image_mean, model.transform.image_std = [0.4], [0.3]
    return zoo.with_one_channel(model)


@pytest.mark.parametrize("name", [*KINDS, "small_faster_rcnn", "hustvl/yolos-tiny", "PekingU/rtdetr_r18vd"])
def test_a_one_channel_model_gets_the_luma(name, make):
    library, model, colour = MODELS[name][0], grey_model(name), zoo.photo(1, 96, 96)
    pixels = Image.fromarray((colour * 255).round().byte().permute(1, 2, 0).numpy())
    grey = torch.from_numpy(np.array(pixels.convert("F")))[None] / 255
    detector = make(model)
    scores = [detector.predict([image])[0]["scores"][:5] for image in (colour, grey.expand(3, -1, -1))]
    np.testing.assert_allclose(*scores, atol=1e-4)
    gradient = detector.loss_gradient([colour.numpy()], [zoo.target()])[0]
    assert np.abs(gradient).sum((1, 2)) / np.abs(gradient).sum() == pytest.approx([0.299, 0.587, 0.114], abs=1e-3)
    if library != "ultralytics":
        with torch.no_grad():
            theirs = own_detections(library, model, colour[:1], None)
        assert_same_detections(detector.predict([colour[[0, 0, 0]]])[0], theirs)


def test_one_channel_with_three_means_is_refused():
    model, processor = zoo.hugging_face_model("facebook/detr-resnet-50")
    for given in ((zoo.with_one_channel(model), processor), zoo.with_one_channel(zoo.small_retinanet())):
        with pytest.raises(ValueError, match=r"one channel.*image_mean"):
            zoo.adapter_of(given)
