"""What holds for every detector that `robust-det models` lists, and for the ones that users assemble."""

import copy

import numpy as np
import pytest
import torch
from art.attacks.evasion import ProjectedGradientDescent
from robust_det import check_adapter, list_models
from robust_det.attacks import APGD
from robust_det.core.registry import OBJECTIVES
from torchvision.ops import box_iou

import zoo

BUILDERS = {"torchvision": zoo.torchvision_model, "transformers": zoo.hugging_face_model, "ultralytics": zoo.yolo_model}
MODELS = {info.name: (info.library, lambda info=info: BUILDERS[info.library](info.name)) for info in list_models()}
MODELS |= {build.__name__: ("torchvision", build) for build in (zoo.small_faster_rcnn, zoo.small_retinanet)}


def own_detections(library, model, image, folder):
    if library == "torchvision":
        return model([image])[0]
    pixels = (image * 255).round().byte()
    if library == "transformers":
        network, processor = model
        outputs = network(**processor(images=pixels, return_tensors="pt"))
        return processor.post_process_object_detection(outputs, threshold=0.0, target_sizes=[image.shape[1:]])[0]
    from ultralytics import YOLO

    torch.save({"model": model, "train_args": model.args}, folder / "model.pt")
    bgr = pixels.permute(1, 2, 0).flip(2).numpy()
    found = YOLO(folder / "model.pt").predict(bgr, conf=0.001, device="cpu", verbose=False)[0].boxes
    return {"boxes": found.xyxy, "labels": found.cls.long(), "scores": found.conf}


def assert_same_detections(ours, theirs):
    ours = {name: torch.from_numpy(value) for name, value in ours.items()}
    assert len(ours["scores"]) == len(theirs["scores"]) >= 5
    for index in theirs["scores"].argsort(descending=True)[:20]:  # near ties may come in either order
        twins = (ours["labels"] == theirs["labels"][index]) & ((ours["scores"] - theirs["scores"][index]).abs() < 1e-4)
        assert ((ours["boxes"][twins] - theirs["boxes"][index]).abs().amax(1) < 0.02).any()


def snapshot(module):
    flags = [each.training for each in module.modules()], [(p.requires_grad, p.grad) for p in module.parameters()]
    return flags, [float(value.double().sum()) for value in module.state_dict().values()]


@pytest.mark.parametrize("name", MODELS)
def test_family(name, make, tmp_path):
    library, build = MODELS[name]
    model = build()
    network = zoo.with_fixed_proposals(model[0] if isinstance(model, tuple) else model)
    # These libraries round to 8 bits after resizing, so they are compared at a size that needs none.
    size = {"torchvision": (72, 100), "ultralytics": (80, 128)}.get(library, (96, 96))
    x, y = zoo.photo(1, *size)[None].numpy(), [zoo.target()]
    with torch.no_grad():
        theirs = own_detections(library, model, torch.from_numpy(x[0]), tmp_path)
    before, detector = snapshot(network.train()), make(model)

    assert_same_detections(detector.predict(x)[0], theirs)
    for objective in ("training", smooth_objective):
        detector.set_params(objective=objective)
        attack = ProjectedGradientDescent(detector, eps=2e-5, eps_step=2e-5, max_iter=1, verbose=False)
        assert detector.compute_loss(attack.generate(x=x, y=y), y) > detector.compute_loss(x, y)
    assert snapshot(network) == before

    network.double()
    x = x.astype(np.float64) * 0.98 + np.random.default_rng(0).uniform(0, 0.02, x.shape)  # no ties in max pooling
    gradient = detector.loss_gradient(x, y)
    step = 1e-8 * (np.sign(gradient) + np.random.default_rng(1).normal(size=x.shape))
    slope = (detector.compute_loss(x + step, y) - detector.compute_loss(x - step, y)) / 2
    assert slope == pytest.approx((gradient * step).sum(), rel=0.01, abs=0)
    assert slope > 0


def smooth_objective(candidates, target):
    return candidates.logits[:, 1:].logsumexp((0, 1)) + candidates.boxes.mean() / 100


@pytest.mark.parametrize(
    "name", ["small_faster_rcnn", "fcos_resnet50_fpn", "facebook/detr-resnet-50", "PekingU/rtdetr_r18vd", "yolo26n.pt"]
)
def test_each_kind_of_adapter_conforms_and_takes_every_objective(name, make):
    detector = make(MODELS[name][1]())
    x, y = [zoo.photo().numpy()], [{"boxes": [[10, 8, 45, 50]], "labels": [1]}]
    assert check_adapter(detector, [zoo.photo()]) == []
    for objective in OBJECTIVES:
        (attacked,) = APGD(detector, 1 / 255, steps=1, objective=objective, keep="objective").generate(x, y)
        assert np.abs(attacked - x[0]).max() <= 1 / 255 + 1e-6
        detector.set_params(objective=objective)
        assert np.abs(detector.loss_gradient(x, y)[0]).sum() > 0
    detector.set_params(objective="training")
    assert np.isfinite(detector.loss_gradient(x, [{"boxes": [], "labels": []}])[0]).all()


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


def test_hugging_face_folder_and_its_own_loss(make, tmp_path):
    model, processor = zoo.hugging_face_model("facebook/detr-resnet-50")
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    image, target = zoo.photo(1, 96, 96), {"boxes": np.float32([[12, 24, 60, 48]]), "labels": [2]}
    labels = [{"class_labels": torch.tensor([2]), "boxes": torch.tensor([[36, 36, 48, 24]]) / 96}]
    own = model(**processor(images=(image * 255).round().byte(), return_tensors="pt"), labels=labels).loss
    assert make(str(tmp_path)).compute_loss([image.numpy()], [target]) == pytest.approx(own.item(), rel=1e-4)


def test_yolo_file_and_wrapper(make, tmp_path):
    from ultralytics import YOLO

    model, x = zoo.yolo_model("yolov8n.pt"), [zoo.photo()]
    torch.save({"model": model, "train_args": model.args}, tmp_path / "best.pt")
    wanted = make(model).predict(x)[0]["scores"]
    for given in (str(tmp_path / "best.pt"), YOLO(tmp_path / "best.pt")):
        np.testing.assert_allclose(make(given).predict(x)[0]["scores"], wanted, atol=1e-6)


@pytest.mark.parametrize("name", ["small_faster_rcnn", "small_retinanet", "facebook/detr-resnet-50", "yolov8n.pt"])
def test_fit_trains_and_later_gradients_use_the_new_weights(name, make):
    model = MODELS[name][1]()
    detector, x, y = make(model), zoo.photo()[None].numpy(), [zoo.target()]
    loss, gradient = detector.compute_loss(x, y), detector.loss_gradient(x, y)
    detector.fit(x, y, nb_epochs=4)
    assert detector.compute_loss(x, y) < loss
    fresh = make(copy.deepcopy(model)).loss_gradient(x, y)
    np.testing.assert_allclose(detector.loss_gradient(x, y), fresh, atol=1e-3 * np.abs(fresh).max())
    assert not np.allclose(fresh, gradient, atol=1e-3 * np.abs(fresh).max())
    assert not detector.model.training


def test_the_registry_has_all_of_torchvision_with_its_published_ap():
    published = {info.name: info.published_ap for info in list_models() if info.library == "torchvision"}
    assert len(published) == 12
    assert (published["fasterrcnn_resnet50_fpn"], published["retinanet_resnet50_fpn"]) == (37.0, 36.4)
