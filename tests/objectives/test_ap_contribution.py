import numpy as np
import pytest
import torch
from robust_det import Candidates, Instances
from robust_det.core.padded import ImageBatch, InstanceBatch
from robust_det.metrics.matching import matched
from robust_det.metrics.prices import LOGITS, Prices
from robust_det.objectives import terms
from robust_det.objectives.ap_contribution import LowerContribution, PriceTable, ap_contributions
from robust_det.objectives.image_score import image_score
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import zoo


def scene(seed):
    """Three objects far apart, a crowd, and candidates scattered on them."""
    random = np.random.default_rng(seed)
    boxes = np.array([[x, 0, x + 40, 40] for x in (0, 100, 200, 300)], float)
    truth = Instances.from_arrays(boxes, [0, 0, 1, 1], crowd=[0, 0, 0, 1]).to("cpu", torch.float64)
    near = boxes[random.integers(4, size=30)] + random.normal(0, 4, (30, 4))
    near[near[:, 0] > 280] = [310, 10, 320, 20]
    return Candidates(torch.tensor(near), torch.tensor(random.uniform(-2.5, 4, (30, 3)))), truth


@pytest.fixture(scope="module")
def prices():
    return Prices.of([matched(found.detections().numpy(), truth.numpy()) for found, truth in map(scene, range(20))])


@pytest.fixture
def table(prices):
    return PriceTable.of(prices.gains, prices.costs, LOGITS, torch.zeros(1, dtype=torch.float64))


@pytest.mark.parametrize("seed", range(4))
def test_the_exact_and_the_sharpened_contribution_are_that_of_cocos_matches(prices, table, seed):
    candidates, truth = scene(seed)
    found = candidates.detections()
    (wanted,) = prices.worth([matched(found.numpy(), truth.numpy())])
    exact = float(ap_contributions(InstanceBatch.of([found]), InstanceBatch.of([truth]), table))
    assert exact == pytest.approx(wanted, abs=0.01)
    assert -float(LowerContribution(table, 0.5, 1e-4, 1e-6)(candidates, truth)) == pytest.approx(exact, abs=1e-4)


@pytest.mark.parametrize("nms_iou", [0.5, None])
def test_the_gradient_agrees_with_finite_differences(table, nms_iou):
    candidates, truth = scene(0)
    leaves = candidates.boxes.requires_grad_(), candidates.logits.requires_grad_()
    objective = LowerContribution(table, nms_iou, 0.4, 0.06)
    assert torch.autograd.gradcheck(lambda *both: objective(Candidates(*both), truth), leaves, fast_mode=True)


def test_no_tensor_grows_with_the_square_of_the_objects(table, monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max([self.size, *(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))])
            return result

    def largest(count):
        corners = torch.cartesian_prod(torch.arange(count // 10), torch.arange(10)) * 20.0
        truth = Instances(torch.cat([corners, corners + 16], 1).double(), torch.zeros(count, dtype=torch.int64))
        noise = torch.rand(12 * count, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        candidates = Candidates(truth.boxes.repeat(12, 1) + noise[:, :4], noise[:, 4:].requires_grad_())
        detections = Instances(truth.boxes, truth.labels, noise[:count, 4])
        with Largest() as seen:
            LowerContribution(table, 0.5, 0.4, 0.06)(candidates, truth).backward()
            ap_contributions(InstanceBatch.of([detections]), InstanceBatch.of([truth]), table)
            image_score(detections, truth)
        return seen.size

    monkeypatch.setattr(terms, "_CROWDED_PAIRS", 2**12)
    assert largest(800) <= 4 * largest(200)


def test_it_promotes_a_badly_placed_neighbour(table):
    boxes = torch.tensor([[0.0, 0, 40, 40], [0, 0, 40, 24]], dtype=torch.float64)
    logits = torch.tensor([[2.0], [1.6]], dtype=torch.float64, requires_grad=True)
    LowerContribution(table, 0.5, 0.4, 0.03)(
        Candidates(boxes, logits), Instances(boxes[:1], torch.tensor([0]))
    ).backward()
    assert logits.grad[0] < 0 < logits.grad[1]


def test_the_gradient_through_proposals_predicts_what_the_one_without_misses(make):
    """The second stage is made to pass its proposals on, so that only they can move a box."""
    model = zoo.small_faster_rcnn().double()
    torch.nn.init.zeros_(model.roi_heads.box_predictor.bbox_pred.weight)
    torch.nn.init.zeros_(model.rpn.head.cls_logits.weight)
    detector = make(model, tuned=False).detector
    adapter, image = detector.adapter, zoo.photo().to(detector.device, torch.float64)
    model.to(detector.device)
    image = image * 0.98 + torch.rand_like(image) * 0.02  # no ties in max pooling

    def left_edges(x):
        return adapter.candidate_batch(ImageBatch.of([x])).boxes[0, :, 1, 0].sum()

    leaf = image.clone().requires_grad_()
    assert not torch.autograd.grad(left_edges(leaf), leaf)[0].any()
    adapter.through_proposals = True
    (gradient,) = torch.autograd.grad(left_edges(leaf), leaf)
    step = 1e-8 * gradient.sign()
    slope = (left_edges(image + step) - left_edges(image - step)) / 2
    assert slope.item() == pytest.approx(float((gradient * step).sum()), rel=0.01, abs=0)


def test_pooled_features_follow_their_regions_on_a_smooth_map():
    from robust_det.detectors.torchvision.region_gradient import FollowRegions
    from torchvision.ops import roi_align

    y, x = torch.meshgrid(torch.arange(60.0), torch.arange(80.0), indexing="ij")
    maps = torch.stack([x * y / 50, 3 * x - y])[None].double()
    regions = torch.tensor([[10.0, 12, 44, 40], [5, 5, 30, 30], [30, 5, 70, 50]]).double().requires_grad_()
    weights = torch.rand(3, 2, 7, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    weights[1] = 0  # a region without a gradient, which the backward pass skips

    def pooled(boxes):
        return roi_align(maps, [boxes.detach()], (7, 5), sampling_ratio=2)

    (FollowRegions.apply(pooled(regions), regions) * weights).sum().backward()
    for corner, step in enumerate(1e-3 * torch.eye(4)):
        change = ((pooled(regions + step) - pooled(regions - step)) * weights).sum((1, 2, 3))
        torch.testing.assert_close(regions.grad[:, corner], change / 2e-3, rtol=1e-3, atol=1e-3)
