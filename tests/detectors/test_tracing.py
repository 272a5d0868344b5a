"""Inference code in the manner of mmdetection, detectron2 and YOLOv5 is traced correctly."""

import sys
from types import ModuleType

import pytest
import torch
from robust_det.defenses.straight_through import straight_through
from robust_det.detectors.wrappers.tracing import Tracer
from torch.nn import functional as F
from torchvision.ops import nms, roi_align

# The first two boxes overlap, and so do the next two.
BOXES = torch.tensor([[left, 0.0, left + 10, 10] for left in (0, 1, 20, 21, 40, 60)])
LOGITS = torch.tensor([3.0, 2, 1, 0, -1, -5])


def traced(function, values, **options):
    """Return the input, on the graph, and the result of a traced call under no_grad."""
    tracer = Tracer(widens=True, **options)
    source = values.clone().requires_grad_()

    def call(values):
        with tracer.tracing(), torch.no_grad():
            return function(values)

    return source, straight_through(call, source.clone())


def gradient(source, result):
    return torch.autograd.grad(result.sum(), source)[0]


def multiplied_in_place(logits):
    table = logits.view(2, 3).sigmoid()
    table[:, 1:] *= table[:, :1]
    return table[:, 1:]


def assigned(logits):
    table = logits.view(2, 3).sigmoid()
    table[:, 1:] = table[:, 1:] * table[:, :1]
    return table[:, 1:]


def changed_row_by_row(logits):
    table = logits.view(2, 3).sigmoid()
    for row in table:
        row[1:].mul_(row[0])
    return table[:, 1:]


@pytest.mark.parametrize("function", [multiplied_in_place, assigned, changed_row_by_row])
def test_code_may_overwrite_what_the_backward_pass_needs(function):
    logits = LOGITS.clone().requires_grad_()
    table = logits.view(2, 3).sigmoid()
    expected = gradient(logits, table[:, 1:] * table[:, :1])
    torch.testing.assert_close(gradient(*traced(function, LOGITS)), expected)


def test_a_change_that_the_tracer_did_not_see_is_an_error_and_not_a_wrong_gradient():
    source, scores = traced(torch.sigmoid, LOGITS)
    scores.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        gradient(source, scores)


def test_the_threshold_is_lowered_after_an_in_place_sigmoid_on_a_view():
    def detect(logits):
        scores = (logits[None] + 0)[0].sigmoid_()
        return scores[scores > 0.6]

    _, scores = traced(detect, LOGITS)
    torch.testing.assert_close(scores.detach(), LOGITS.sigmoid())


def test_a_limit_on_each_column_is_raised_alike_and_the_detections_stay_first():
    def detect(logits):
        scores = logits.sigmoid()
        kept = nms(BOXES, scores, 0.5)
        return BOXES[kept][:2], scores[kept][:2], kept[:2]

    _, (boxes, scores, rows) = traced(detect, LOGITS, opened_ious={0.5})
    assert rows.tolist() == [0, 2, 1, 3, 4, 5]
    torch.testing.assert_close(boxes, BOXES[rows])
    torch.testing.assert_close(scores.detach(), LOGITS[rows].sigmoid())


@pytest.mark.parametrize("cut", [torch.Tensor.detach, torch.Tensor.clone], ids=["detach", "no_grad"])
def test_a_proposal_is_followed_into_both_the_pooling_and_the_box(cut):
    # Each cell holds its distance from column 20, so the head moves any proposal there.
    distances = (20 - torch.arange(40.0)).expand(1, 1, 40, 40)

    def detect(values):
        proposal = cut(values[:4])
        features = distances * values[4]
        pooled = roi_align(features, F.pad(proposal, (1, 0))[None], 4, aligned=True)
        return proposal + pooled.mean()

    source, box = traced(detect, torch.tensor([8.0, 8, 16, 16, 1]))
    slopes = gradient(source, box[0])
    torch.testing.assert_close(slopes[:4], torch.tensor([0.5, 0, -0.5, 0]))


def test_mmcvs_soft_nms_keeps_its_scores_and_gets_a_gradient(monkeypatch):
    def soft_nms(boxes, scores):
        table = torch.cat([boxes, scores[:, None] / 2], 1)
        return torch.tensor(table.tolist()), torch.arange(len(table))

    operators = ModuleType("mmcv.ops.nms")
    operators.nms = operators.soft_nms = operators.roi_align = soft_nms
    for name in ("mmcv.ops", "mmcv.ops.nms", "mmcv.ops.roi_align"):
        monkeypatch.setitem(sys.modules, name, operators)

    source, scores = traced(lambda values: operators.soft_nms(BOXES, values * 1)[0][:, 4], LOGITS.sigmoid())
    torch.testing.assert_close(scores.detach(), LOGITS.sigmoid() / 2)
    torch.testing.assert_close(gradient(source, scores), torch.full((6,), 0.5))
