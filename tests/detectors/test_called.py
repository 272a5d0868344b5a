"""A model of no known family is attacked through the detections that it returns."""

import inspect
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from art.attacks.evasion import FastGradientMethod, ProjectedGradientDescent
from robust_det import RobustDetector, mean_average_precision
from robust_det.detectors.wrappers.graphs import logits_of
from torch import Tensor, nn
from torchvision.ops import batched_nms, nms

import toy
import zoo

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:.*in scripting", "ignore:Converting a tensor")


def postprocess(boxes: Tensor, logits: Tensor) -> dict[str, Tensor]:
    scores = logits.sigmoid()
    passed = (scores > 0.3).nonzero()
    rows, labels = passed[:, 0], passed[:, 1]
    kept = batched_nms(boxes[rows], scores[rows, labels], labels, 0.6)[:20]
    return {"boxes": boxes[rows][kept], "labels": labels[kept], "scores": scores[rows, labels][kept]}


class Foreign(nn.Module):
    """The toy network between a repository's usual threshold and NMS."""

    def __init__(self, finish=lambda result: result):
        super().__init__()
        self.network, self.finish = toy.Network(), finish

    def forward(self, images):
        boxes, logits = self.network(images[0][None])
        return [self.finish(postprocess(boxes[0], logits[0]))]


class Dense(nn.Module):
    """Returns every box, as a detector without NMS does. It can be scripted and exported."""

    def __init__(self):
        super().__init__()
        self.head = toy.Network().head
        corners = torch.cartesian_prod(torch.arange(9), torch.arange(13)).flip(1) * float(toy.STRIDE)
        self.register_buffer("corners", corners)

    def forward(self, batch: Tensor) -> list[dict[str, Tensor]]:
        with torch.no_grad():
            scale = torch.ones_like(batch)
        table = self.head(batch * scale - 0.5)[0].flatten(1).T
        scores, labels = table[:, :2].sigmoid().max(1)
        corners = self.corners + table[:, 2:]
        return [{"boxes": torch.cat([corners, corners + 16], 1), "labels": labels, "scores": scores}]


def detached(result):
    return {name: column.detach().cpu() for name, column in result.items()}


def as_function(model, decorator=lambda function: function):
    return decorator(lambda image: model(image[None])[0])


def with_cached_inference_tensor():
    model, cache = Foreign(), []

    @torch.inference_mode()
    def predict(image):
        cache[:] = cache or [torch.ones(1)]
        (result,) = model([image])
        return result | {"boxes": result["boxes"] * cache[0]}

    predict(torch.zeros(3, 48, 64))
    return predict


FORMS = {
    "module": Foreign,
    "detached": lambda: Foreign(detached),
    "function": lambda: as_function(Foreign()),
    "no_grad": lambda: as_function(Foreign(detached), torch.no_grad()),
    "inference_mode": with_cached_inference_tensor,
}


@pytest.fixture
def wrap(make):
    return lambda model, **options: make(model, classes=toy.CLASSES, **options)


@pytest.mark.parametrize("form", FORMS)
def test_the_gradient_is_that_of_an_adapter_around_the_same_network(form, wrap, make):
    x, y = toy.batch(1)
    gradient = wrap(FORMS[form](), objective="vanish").loss_gradient(x, y)
    expected = make(objective="vanish").loss_gradient(x, y)
    assert np.linalg.norm(gradient - expected) < 0.02 * np.linalg.norm(expected)


def test_the_gradient_agrees_with_finite_differences(wrap):
    (x, y), detector = toy.batch(1), wrap(Foreign().double(), objective="box-loss")
    x = x.astype(np.float64)
    step = 1e-7 * np.random.default_rng(0).normal(size=x.shape)
    change = detector.compute_loss(x + step, y) - detector.compute_loss(x - step, y)
    assert np.sum(detector.loss_gradient(x, y) * 2 * step) == pytest.approx(change, rel=1e-4)


def test_predictions_are_those_of_the_plain_call(wrap):
    x, _ = toy.batch(1)
    (expected,) = Foreign()(torch.tensor(x))
    np.testing.assert_allclose(wrap(Foreign()).predict(x)[0]["scores"], expected["scores"].detach(), atol=1e-6)


def test_candidates_include_the_boxes_under_the_threshold_and_those_that_nms_suppresses(wrap, device):
    detector, image = wrap(Foreign()).detector, torch.tensor(toy.batch(1)[0][0], device=device)
    (candidates,) = detector.candidates([image])
    _, logits = toy.Network()(image[None].cpu())
    assert (candidates.logits > -6.9).sum() == (logits > -6.9).sum() > 3 * len(candidates.detections())
    assert detector.nms_iou == 0.6


def test_a_proposal_networks_nms_is_not_taken_for_the_last(make):
    model = zoo.small_faster_rcnn()
    model.roi_heads.nms_thresh = 0.45
    detector = make(as_function(lambda batch: model(list(batch))), classes=[None, "a", "b", "c"]).detector
    assert detector.gradient_path().nms_ious == {0.45}


def test_a_targeted_attack_raises_a_class_that_is_returned_with_a_box_of_its_own(wrap):
    def apart(result):
        return result | {"boxes": result["boxes"] + result["labels"][:, None] / 100}

    def predict(image):
        (boxes,), (logits,) = toy.Network()(image[None])
        labels = torch.arange(2).repeat(len(boxes))
        return apart({"boxes": boxes.repeat_interleave(2, 0), "labels": labels, "scores": logits.flatten().sigmoid()})

    (x, y), objective = toy.batch(1), "mislabel:label=green"
    y[0]["labels"][:] = 0
    assert wrap(predict, objective=objective).loss_gradient(x, y)[0, 1].sum() > 1


def test_code_that_merges_its_boxes_is_traced_as_it_is(wrap, device):
    def averaged(result):
        return {name: column[:1] for name, column in result.items()} | {"scores": result["scores"].mean()[None]}

    image = torch.tensor(toy.batch(1)[0][0], device=device)
    (candidates,) = wrap(Foreign(averaged)).detector.candidates([image])
    best_score = float(candidates.logits.detach().max().sigmoid())
    assert best_score == pytest.approx(float(candidates.detections().scores), abs=1e-5)


@pytest.mark.parametrize("activation", [torch.sigmoid, lambda logits: nn.functional.pad(logits, (0, 1)).softmax(-1)])
def test_a_score_that_has_rounded_to_1_keeps_its_gradient(activation, wrap):
    network = toy.Network()

    def predict(image):
        (boxes,), (logits,) = network(image[None])
        scores, labels = activation(100 * logits)[:, :2].max(1)
        kept = nms(boxes, scores, 0.5)[:2]
        assert scores[kept].tolist() == [1, 1]
        return {"boxes": boxes[kept], "labels": labels[kept], "scores": scores[kept]}

    detector = wrap(predict, objective=lambda candidates, _: candidates.logits.flatten().topk(1).values)
    # A logit is 100 times the mean of two channels' difference, in 8-bit levels.
    assert np.abs(detector.loss_gradient(*toy.batch(1))).sum() == pytest.approx(100 * 2 * 255, rel=1e-3)


def test_the_slope_that_is_put_into_a_softmax_is_the_true_one():
    inputs = torch.randn(5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    assert torch.autograd.gradcheck(lambda values: logits_of(values.softmax(-1)[:, 1:]), inputs)


@pytest.mark.parametrize("attack", [None, "pgd", "apgd"])
def test_a_run_takes_gradients_and_breaks_the_model(attack, wrap, run):
    results = run(attack, wrap(FORMS["no_grad"]()), steps=6)
    assert results["clean"]["AP"] > 0.9
    assert results["attacks"][0]["metrics"]["AP50"] < 0.1


@pytest.mark.parametrize("attack", [FastGradientMethod, ProjectedGradientDescent])
def test_arts_attacks_work(attack, wrap):
    (x, y), detector = toy.batch(1), wrap(Foreign())
    options = {"max_iter": 4, "verbose": False} if attack is ProjectedGradientDescent else {}
    attacked = attack(detector, eps=4 / 255, eps_step=2 / 255, **options).generate(x, y)
    assert mean_average_precision(detector.predict(attacked), y)["AP"] < 0.2


def test_a_backward_pass_leaves_the_weights_of_a_function_alone(wrap):
    model, (x, y) = Foreign(), toy.batch(1)
    image = torch.tensor(x, requires_grad=True)
    wrap(as_function(model)).compute_loss(image, y).backward()
    assert image.grad.any()
    assert [(weight.requires_grad, weight.grad) for weight in model.parameters()] == [(True, None)] * 2


def test_black_box_withholds_the_gradients_without_a_call(wrap):
    assert wrap(pytest.fail, black_box=True).detector.capabilities == {"detect"}


def compiled(kind, folder):
    example = torch.zeros(1, 3, 48, 64)
    if kind == "pt2":
        torch.export.save(torch.export.export(Dense().eval(), (example,)), folder / "model.pt2")
        return str(folder / "model.pt2")
    scripted = torch.jit.script(Dense().eval())
    return as_function(scripted, torch.no_grad())


@pytest.mark.parametrize("kind", ["pt2", "scripted in a function"])
def test_a_compiled_model_has_the_gradient_of_its_source(kind, wrap, tmp_path):
    x, y = toy.batch(1)
    gradient = wrap(compiled(kind, tmp_path), objective="vanish").loss_gradient(x, y)
    np.testing.assert_allclose(gradient, wrap(as_function(Dense()), objective="vanish").loss_gradient(x, y), atol=1e-5)


@pytest.mark.slow
def test_a_torchscript_file_of_a_torchvision_detector_is_loaded_and_attacked(wrap, run, tmp_path):
    torch.jit.script(zoo.squares_retinanet()).save(tmp_path / "model.pt")
    results = run("apgd", wrap(str(tmp_path / "model.pt")), eps="8/255", steps=4)
    assert results["clean"]["AP"] > 0.7
    assert results["attacks"][0]["metrics"]["AP"] < 0.1


def test_an_adapter_may_hold_a_torchscript_network(make, run):
    adapter = toy.Toy()
    adapter.model = torch.jit.trace(adapter.model, torch.rand(1, 3, 48, 64))
    assert run("apgd", make(adapter), toy.batch(2))["attacks"][0]["metrics"]["AP"] < 0.1


@pytest.mark.parametrize("send", [Tensor.tolist, Tensor.numpy, lambda image: (image * 255).byte().numpy() / 255])
def test_finding_out_that_a_function_is_a_service_costs_one_call(send, wrap):
    calls, server = [], Foreign()

    def service(image):
        calls.append(send(image))
        return server([torch.tensor(calls[-1], dtype=torch.float32)])[0]

    detector = wrap(service)
    assert [detector.detector.capabilities for _ in range(2)] == [{"detect"}] * 2
    assert len(calls) == 1


def through_items(result):
    return result | {"scores": torch.Tensor([score.item() for score in result["scores"]])}


def through_a_list(result):
    return result | {"scores": torch.Tensor(list(result["scores"]))}


def through_numpy(result):
    return {name: column.detach().cpu().numpy() for name, column in result.items()}


def to_integers(result):
    return result | {"boxes": result["boxes"].int()}


@pytest.mark.parametrize("copy", [through_items, through_a_list, through_numpy, to_integers])
@pytest.mark.parametrize("form", [lambda model: model, as_function], ids=["module", "function"])
def test_results_that_are_copied_off_the_graph_stop_the_run_and_the_line_is_named(copy, form, wrap, run, tmp_path):
    line = inspect.getsourcelines(copy)[1] + 1
    with pytest.raises(ValueError, match=rf"test_called.py, line {line}, .*Adapter.*--black-box"):
        run(None, wrap(form(Foreign(copy))), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_such_a_model_can_be_attacked_as_a_black_box(wrap, run):
    results = run("square:queries=2", wrap(Foreign(through_numpy), black_box=True))
    assert results["clean"]["AP"] > 0.9


def test_another_calling_convention_is_refused_with_a_function_to_adapt(wrap):
    with pytest.raises(ValueError, match=r"(?s)must be one dict.*def detect\(image\)"):
        wrap(Foreign(lambda result: SimpleNamespace(pred_instances=result)))


def test_mmcvs_nms_is_opened_like_torchvisions(wrap, monkeypatch, device):
    def stock(boxes, scores, iou_threshold):
        kept = nms(boxes.detach().clone(), torch.tensor(scores.tolist()), iou_threshold)
        return torch.cat([boxes[kept], scores[kept, None]], 1), kept

    operators = type(sys)("mmcv.ops.nms")
    operators.nms = operators.soft_nms = operators.roi_align = stock
    for name in ("mmcv.ops", "mmcv.ops.nms", "mmcv.ops.roi_align"):
        monkeypatch.setitem(sys.modules, name, operators)
    network = toy.Network()

    def predict(image):
        (boxes,), (logits,) = network(image[None])
        scores, labels = logits.sigmoid().max(1)
        rows, kept = operators.nms(boxes, scores, iou_threshold=0.4)
        return {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": labels[kept]}

    detector = RobustDetector(predict, classes=toy.CLASSES, device=device).detector
    (candidates,) = detector.candidates([torch.tensor(toy.batch(1)[0][0], device=device)])
    assert (candidates.logits > -100).sum() == 9 * 13


class Mirrored(nn.Module):
    """Runs a stock detector on the image and on its mirror image, and returns the second result."""

    def __init__(self):
        super().__init__()
        self.detector = zoo.small_faster_rcnn()

    def forward(self, images):
        self.detector(images)
        return self.detector([image.flip(2) for image in images])


def test_a_step_runs_a_stock_backbone_once_for_each_of_its_inputs(make, device, monkeypatch):
    detector = make(Mirrored().eval(), tuned=False).detector.with_objective("vanish").pin()
    images = [zoo.photo(1).to(device)]
    (scored,) = detector.detect(images)
    detector.step(images, [scored[:2]])  # the first step also inspects the model
    convolve = Mock(wraps=torch.nn.functional.conv2d)
    monkeypatch.setattr(torch.nn.functional, "conv2d", convolve)
    (step,) = detector.step(images, [scored[:2]], detections=True)
    assert sum(call.args[0].shape[1] == 3 for call in convolve.call_args_list) == 2
    torch.testing.assert_close(step.detections.boxes, scored.boxes)
