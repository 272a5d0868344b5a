"""The masks and keypoints of each kind of model, and their gradients."""

from dataclasses import replace

import numpy as np
import pytest
import shaped
import torch
from matplotlib.collections import LineCollection
from robust_det.attacks import APDescent
from robust_det.core.shapes import COCO_SIGMAS
from robust_det.metrics.matching import matched
from robust_det.metrics.prices import LOGITS, Prices
from robust_det.objectives.ap_contribution import LowerContribution, PriceTable
from robust_det.report.plots.pictures import plot_detections
from torchvision.models.detection import keypoint_rcnn, mask_rcnn
from torchvision.ops import MultiScaleRoIAlign

import toy
import zoo
from training import tiny

NAMES = {"segm": "mask", "keypoints": "keypoint"}


def rcnn():
    """An R-CNN with both heads. Its boxes do not follow the image, as their gradient is only estimated."""
    model = tiny.rcnn()
    heads = model.roi_heads
    heads.mask_roi_pool = heads.keypoint_roi_pool = MultiScaleRoIAlign(["0"], 6, 1)
    heads.mask_head = mask_rcnn.MaskRCNNHeads(32, [8], 1)
    heads.mask_predictor = mask_rcnn.MaskRCNNPredictor(8, 8, 3)
    heads.keypoint_head = keypoint_rcnn.KeypointRCNNHeads(32, [8])
    heads.keypoint_predictor = keypoint_rcnn.KeypointRCNNPredictor(8, len(COCO_SIGMAS))
    for layer in (model.rpn.head.bbox_pred, heads.box_predictor.bbox_pred):
        torch.nn.init.zeros_(layer.weight)
    return model.eval()


def model_and_image(name, iou_type):
    if name == "rcnn":
        return rcnn(), torch.from_numpy(toy.batch(1)[0][0])
    if name == "adapter":
        return shaped.Shaped(), torch.from_numpy(toy.batch(1)[0][0])
    return zoo.yolo_model("yolov8n-seg.pt" if iou_type == "segm" else "yolov8n-pose.pt"), zoo.photo(1, 96, 128)


def own_labels(estimator, image, iou_type):
    """Use the best detections as labels, with the shapes changed enough to leave a slope."""
    (found,) = estimator.predict([image])
    target = {name: found[name][:3] for name in ("boxes", "labels")}
    if iou_type == "segm":
        return target | {"masks": np.roll(found["masks"][:3], 1, 2) > 0.3}
    points = found["keypoints"][:3, :, :2] + 1
    return target | {"keypoints": points, "sigmas": [0.3] * points.shape[1]}


def assert_slope_matches(value_and_gradient, image):
    _, gradient = value_and_gradient(image)
    step = 1e-7 * gradient / gradient.norm()
    slope = (value_and_gradient(image + step)[0] - value_and_gradient(image - step)[0]) / 2e-7
    assert float(slope) == pytest.approx(float(gradient.norm()), rel=1e-3, abs=0)


@pytest.mark.parametrize("iou_type", NAMES)
@pytest.mark.parametrize("name", ["rcnn", "yolo", "adapter"])
def test_gradients_match_finite_differences(name, iou_type, make):
    model, image = model_and_image(name, iou_type)
    (model.model if name == "adapter" else model).double()
    estimator = make(model, tuned=False)
    noise = torch.rand(image.shape, generator=torch.Generator().manual_seed(0))  # against ties
    image = (image + 1e-3 * noise).clamp(0, 1).to(estimator.device, torch.float64)
    (target,) = estimator.detector.targets([own_labels(estimator, image, iou_type)])
    prices = Prices.of([matched(estimator.detector.detect([image])[0].numpy(), target.numpy())])
    table = PriceTable.of(prices.gains, prices.costs, LOGITS, image)
    descent = replace(estimator.detector, objective=LowerContribution(table, 0.5, 0.3, 0.2, iou_type))
    training = replace(estimator.detector, attack_losses=[f"loss_{NAMES[iou_type]}"])
    for detector in (descent, training)[: 1 if name == "yolo" else 2]:  # its loss takes no float64
        assert_slope_matches(lambda x, detector=detector: detector.step([x], [target])[0][:2], image)


class Wrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images, targets=None):
        return self.model([image + 0 for image in images], targets)


@pytest.mark.parametrize("wrap", [lambda model: model, Wrapper], ids=["plain", "wrapped"])
def test_an_rcnns_losses_are_torchvisions(wrap, make):
    model = rcnn()
    model.roi_heads.fg_bg_sampler.batch_size_per_image = 512  # all the regions, whatever the seed
    x, (plain,) = toy.batch(1)
    points = plain["boxes"][:, None, :2] + np.linspace(1, 15, 17, dtype=np.float32)[:, None]
    y = shaped.target_of(plain | {"labels": plain["labels"] + 1}) | {
        "keypoints": np.dstack([points, np.ones((2, 17), np.float32)])
    }
    del y["sigmas"]
    ours = make(wrap(model).eval()).compute_losses(x, [y])
    model.training = model.rpn.training = model.roi_heads.training = True
    theirs = model(torch.from_numpy(x), [{name: torch.from_numpy(value) for name, value in y.items()}])
    for name in ("loss_mask", "loss_keypoint"):
        assert ours[name] == pytest.approx(theirs[name].item(), rel=1e-4)


@pytest.mark.parametrize(("is_wrapped", "expected"), [(False, ["segm", "keypoints"]), (True, ["segm"])])
def test_the_peaks_of_a_wrapped_rcnns_heat_maps_count_as_without_gradient(is_wrapped, expected, make):
    model, image = model_and_image("rcnn", "keypoints")
    detector = make(Wrapper(model).eval() if is_wrapped else model).detector
    detector = detector.with_setup(iou_types=list(NAMES), examples=[image.to(detector.device)])
    assert detector.attackable_iou_types() == expected


def test_an_rcnns_scored_shapes_are_torchvisions(make):
    model, image = model_and_image("rcnn", "segm")
    (theirs,) = model([image])
    detector = make(model).detector.with_setup(iou_types=list(NAMES))
    ours = detector.detect([image.to(detector.device)])[0].as_dict()
    np.testing.assert_array_equal(ours["masks"], theirs["masks"][:, 0] > 0.5)
    np.testing.assert_allclose(ours["keypoints"], theirs["keypoints"].detach(), atol=1e-3)


def test_an_rcnns_soft_masks_lie_where_its_own_do(make):
    model, image = model_and_image("rcnn", "segm")
    estimator = make(model)
    (candidates,) = estimator.detector.candidates([image.to(estimator.device)])
    soft = candidates.with_shapes(candidates.detections()).masks.cpu().numpy()
    own = estimator.predict([image])[0]["masks"]
    assert np.minimum(soft, own).sum() / np.maximum(soft, own).sum() > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov8n-seg", "yolov8n-pose"])
def test_a_yolos_shapes_are_ultralytics_own_also_in_its_export(name, make, tmp_path):
    from ultralytics import YOLO

    from detectors.test_onnx_gradients import yolo_files

    column = "masks" if name.endswith("seg") else "keypoints"
    image = zoo.photo(1, 90, 128)
    bgr = (image * 255).round().byte().permute(1, 2, 0).flip(2).numpy()
    for path in yolo_files(tmp_path, f"{name}.pt"):
        (theirs,) = YOLO(path).predict(bgr, imgsz=128, conf=0.001, retina_masks=True, device="cpu", verbose=False)
        estimator = make(path, **{"max_size": 128} if str(path).endswith(".pt") else {})
        (ours,) = estimator.predict([image])
        rows = np.abs(theirs.boxes.conf[:10, None].numpy() - ours["scores"]).argmin(1)
        is_same = np.isclose(ours[column][rows], getattr(theirs, column).data[:10], atol=0.01)
        assert is_same.mean() > 0.9999
        y = own_labels(estimator, image, "segm" if column == "masks" else column)
        assert f"loss_{column[:-1]}" in estimator.compute_losses([image], [y])


@pytest.mark.parametrize("iou_type", NAMES)
def test_generate_attacks_the_shapes_in_y(iou_type, make):
    estimator = make(shaped.Shaped())
    x, plain = toy.batch(1)
    y = [shaped.target_of(plain[0])]
    attacked = APDescent(estimator, eps=2 / 255, steps=4, iou_type=iou_type).generate(x, y)
    before, after = (estimator.compute_losses(images, y)[f"loss_{NAMES[iou_type]}"] for images in (x, attacked))
    assert after > before + 0.05
    with pytest.raises(ValueError, match=f"needs `{NAMES[iou_type]}s`"):
        APDescent(estimator, steps=1, iou_type=iou_type).generate(x, plain)


def test_a_plot_outlines_the_mask_and_marks_the_keypoints(make):
    x, _ = toy.batch(1)
    found = {name: column[:1] for name, column in make(shaped.Shaped()).predict(x)[0].items()}
    (drawn,) = [part for part in plot_detections(x[0], found).axes[0].collections if isinstance(part, LineCollection)]
    edge, *diamonds = drawn.get_segments()
    rows, columns = np.nonzero(found["masks"][0] > 0.5)
    assert [*edge.min(0), *edge.max(0)] == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose([diamond[:4].mean(0) for diamond in diamonds], found["keypoints"][0], atol=0.01)
