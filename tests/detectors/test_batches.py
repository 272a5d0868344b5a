"""A padded batch gives each image what stock torchvision gives it alone."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from robust_det import Candidates
from robust_det.attacks import APGD
from robust_det.attacks.base import Batch
from robust_det.core.instances import Instances
from robust_det.core.padded import CandidateBatch, InstanceBatch, take, top_pairs
from robust_det.core.registry import OBJECTIVES
from robust_det.objectives import terms
from robust_det.objectives.image_score import image_score, image_scores
from robust_det.objectives.standard import Vanish
from robust_det.ops import suppression
from torchvision.ops import batched_nms, box_iou

import toy
import zoo

BUILDS = {
    "rcnn": zoo.small_faster_rcnn,
    "retinanet": zoo.small_retinanet,
    "fcos": lambda: zoo.torchvision_model("fcos_resnet50_fpn"),
    "ssd": lambda: zoo.torchvision_model("ssdlite320_mobilenet_v3_large"),
}


def boxes_in(shape, generator, device):
    corners, sides = torch.rand(2, *shape, 2, generator=generator).to(device)
    return torch.cat([corners * 40 - 10, corners * 40 + sides * 30], -1)


@given(seed=st.integers(0, 999), count=st.integers(1, 40), depth=st.sampled_from([1, 50]), at_once=st.booleans())
def test_survivors_are_those_of_torchvisions_nms(device, seed, count, depth, at_once):
    generator = torch.Generator().manual_seed(seed)
    boxes = boxes_in((4, 90), generator, device)
    scores, kinds, chance = torch.rand(3, 4, 90, generator=generator).to(device)
    kinds, allowed = (kinds * 3).long(), chance < torch.tensor([[1], [0], [0.5], [0.1]], device=device)
    boxes[0, 0] = torch.nan  # which is its own list's trouble alone
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(suppression, "_DEPTH", depth)
        patch.setattr(suppression, "_DEPTH_ON_CPU", depth)
        patch.setattr(suppression, "_NEVER_WAITS", () if at_once else ("cpu",))
        kept, real = suppression.survivors(boxes, scores, allowed, 0.3, count, kinds)
    for i in (1, 2, 3):
        rows = allowed[i].nonzero()[:, 0]
        wanted = rows[batched_nms(boxes[i, rows].double() + 10, scores[i, rows].double(), kinds[i, rows], 0.3)]
        assert kept[i, real[i]].tolist() == wanted[:count].tolist()


def mixed_images(device):
    return [zoo.photo(i, *size).to(device) for i, size in enumerate([(72, 96), (72, 96), (60, 76)])]


def assert_steps_detect_as(model, make, device, is_stock=True):
    detector = make(model, batch_size=4, tuned=False, objective="ap").detector
    images = mixed_images(device)
    assert len({detector.batch_key(*image.shape[1:]) for image in images}) == (1 if is_stock else 3)
    steps = detector.step(images, detector.targets([zoo.target()] * 3), detections=True, gradient=False)
    for image, step in zip(images, steps, strict=True):
        with torch.no_grad():
            (theirs,) = model.to(device)([image])
        zoo.assert_same_detections(step.detections.as_dict(), {name: each.cpu() for name, each in theirs.items()})


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDS)
def test_a_steps_detections_are_the_models_own(name, make, device):
    model = BUILDS[name]()
    if name == "rcnn":  # so that the images have unlike numbers of proposals
        model.rpn.nms_thresh, model.rpn._post_nms_top_n["testing"] = 0.2, 200
    else:
        model.topk_candidates = 30
    assert_steps_detect_as(model, make, device)


def test_a_users_own_post_processing_is_not_bypassed(make, device):
    model = zoo.small_retinanet()

    class Best(type(model)):
        def postprocess_detections(self, *args):
            return [{name: each[:6] for name, each in found.items()} for found in super().postprocess_detections(*args)]

    model.__class__ = Best
    assert_steps_detect_as(model, make, device, is_stock=False)


@pytest.mark.parametrize("name", ["rcnn", "retinanet"])
def test_a_batchs_gradients_are_those_of_the_stock_path_alone(name, make, device):
    detector = make(BUILDS[name](), batch_size=4, tuned=False, objective="ap").detector
    images, targets = mixed_images(device), detector.targets([zoo.target()] * 3)
    targets = [targets[0], targets[1][:0], targets[2][:1]]
    for image, target, step in zip(images, targets, detector.step(images, targets), strict=True):
        value = detector.objective(detector.candidates([image.requires_grad_()])[0], target)
        (wanted,) = torch.autograd.grad(value, image)
        assert float(step.value) == pytest.approx(value.item(), rel=1e-4)
        assert (step.gradient - wanted).norm() < 0.02 * wanted.norm()


def scenes(device, per_class=False):
    """Unlike numbers of candidates, objects and crowds, with none among them."""
    generator, found, targets = torch.Generator().manual_seed(0), [], []
    for rows, objects, crowds in [(200, 7, 0), (9, 2, 2), (60, 0, 1), (0, 0, 0), (120, 1, 0)]:
        boxes = boxes_in((rows, 4) if per_class else (rows,), generator, device)
        logits = 3 * torch.randn(rows, 4, generator=generator).to(device)
        found.append(Candidates(boxes.requires_grad_(), logits.requires_grad_()))
        truth = boxes_in((objects + crowds,), generator, device)
        labels = torch.randint(4, (objects + crowds,), generator=generator).to(device)
        ignored = {"crowd_boxes": truth[objects:], "crowd_labels": labels[objects:]}
        targets.append(Instances(truth[:objects], labels[:objects], **ignored))
    return found, targets


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize("name", ["vanish", "fabricate", "mislabel", "mislocalise", "ap"])
def test_an_objective_ignores_batch_mates_and_padding(name, per_class, device):
    objective, (found, targets) = OBJECTIVES[name](), scenes(device, per_class)
    leaves = [part for each in found for part in (each.boxes, each.logits)]
    together = objective.batch(CandidateBatch.of(found), InstanceBatch.of(targets))
    alone = torch.stack(list(map(objective, found, targets)))
    torch.testing.assert_close(together, alone)
    gradients = (torch.autograd.grad(each.sum(), leaves, materialize_grads=True) for each in (together, alone))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("name", ["vanish", "fabricate", "mislabel", "mislocalise", "ap"])
def test_an_objective_is_worked_out_in_float32_from_half_precision_logits(name, device):
    objective, (found, targets) = OBJECTIVES[name](), scenes(device)
    batch, targets = CandidateBatch.of(found), InstanceBatch.of(targets)
    half = batch.logits.half()
    ours, wanted = (objective.batch(replace(batch, logits=each), targets) for each in (half, half.float()))
    torch.testing.assert_close(ours, wanted)


@pytest.mark.parametrize("name", ["retinanet", "fcos", "ssd"])
def test_a_half_precision_step_hands_out_float32(name, make, device):
    seen = []

    def objective(candidates, target):
        seen.extend([candidates.logits.dtype, candidates.boxes.dtype])
        return candidates.logits.amax()

    model = BUILDS[name]()
    model.transform.min_size, model.transform.fixed_size = (32,), None  # most processors only emulate bfloat16
    detector = make(model, precision="bf16", tuned=False, objective=objective).detector
    (step,) = detector.step([zoo.photo().to(device)], detector.targets([zoo.target()]), True, gradient=False)
    assert {*seen, step.detections.scores.dtype, step.detections.boxes.dtype} == {torch.float32}


def test_the_image_score_ignores_batch_mates_and_padding(device):
    found, targets = scenes(device)
    found = [each.detections() for each in found]
    targets[0] = Instances(found[0].boxes[:7] + 0.5, found[0].labels[:7])
    together = image_scores(InstanceBatch.of(found), InstanceBatch.of(targets))
    torch.testing.assert_close(together, torch.stack(list(map(image_score, found, targets))))
    assert together[0] > 0


def test_strips_change_nothing_of_what_is_around_an_object(device, monkeypatch):
    (found, *_), (target, *_) = scenes(device)
    monkeypatch.setattr(terms, "_CHUNK", 48)
    rows, iou = terms.around(found, target)
    every = box_iou(target.boxes, found.boxes)
    likely = found.logits.T[target.labels] + ((every - 0.5) / 0.025).clamp(max=0)
    assert torch.equal(rows, likely.topk(32).indices)
    torch.testing.assert_close(iou, every.gather(1, rows))


@pytest.mark.parametrize("has_box_for_each_class", [False, True])
def test_regions_change_nothing_in_a_crowded_image(has_box_for_each_class, device, monkeypatch):
    random = torch.Generator().manual_seed(0)

    def boxes(*shape):
        corners = 400 * torch.rand(*shape, 2, generator=random)
        return torch.cat([corners, corners + 5 + 30 * torch.rand(*shape, 2, generator=random)], -1).to(device)

    logits = 3 * torch.randn(2, 900, 3, generator=random).to(device)
    candidates = CandidateBatch(boxes(2, 900, 3) if has_box_for_each_class else boxes(2, 900), logits, list)
    targets = InstanceBatch.of([Instances(boxes(count), torch.arange(count).to(device) % 3) for count in (150, 90)])
    others = boxes(2, 900), logits.argmax(2)
    whole = terms.likeliest(candidates, targets), terms.best_overlaps(targets.boxes, targets.labels, *others)
    monkeypatch.setattr(terms, "_CROWDED_PAIRS", 0)
    monkeypatch.setattr(terms, "_BOXES_PER_REGION", 8)
    by_region = terms.likeliest(candidates, targets), terms.best_overlaps(targets.boxes, targets.labels, *others)
    torch.testing.assert_close(by_region, whole, rtol=0, atol=0)


def test_a_yolos_step_selects_the_detections_of_ultralytics_own_nms(make, device):
    detector = make(zoo.yolo_model("yolov8n.pt"), batch_size=2).detector.with_objective("vanish")
    images = [zoo.photo(0, 96, 128).to(device), zoo.photo(1, 140, 200).to(device)]
    scored = detector.detect(images)
    steps = detector.step(images, [detections[:2] for detections in scored], detections=True)
    for step, detections in zip(steps, scored, strict=True):
        zoo.assert_same_detections(step.detections.as_dict(), vars(detections.to("cpu", torch.float32)))


def test_a_users_subclass_of_an_objective_is_called(make):
    class Appear(Vanish):
        def __call__(self, candidates, target):
            return -super().__call__(candidates, target)

    x, y = toy.batch(2)
    assert make(objective=Appear()).compute_loss(x, y) == -make(objective="vanish").compute_loss(x, y)


@pytest.mark.parametrize(
    "options", [{"eps": 4 / 255}, {"eps": 1.0, "norm": 2, "random_start": True, "quantize": False}]
)
def test_an_ascent_among_other_sizes_is_the_ascent_alone(options, make, device):
    class AnySize(toy.Toy):
        def candidates(self, images):
            return [toy.Toy.candidates(self, [image])[0] for image in images]

        def batch_key(self, height, width):
            return True

    estimator = make(AnySize(), batch_size=4)
    detector, attack = estimator.detector, APGD(estimator, steps=4, **options)
    pairs = [toy.scene(seed, *shape) for seed, shape in enumerate([(48, 64, 2), (64, 96, 3), (56, 64, 1)])]
    images = [torch.from_numpy(pixels).to(device).permute(2, 0, 1) / 255 for pixels, _ in pairs]
    masks = [None, images[1][:1] > 0.5, None]
    batch = Batch.of(images, detector.targets([target for _, target in pairs]), masks)
    for row, ours in enumerate(attack.run_round(detector, batch)):
        (alone,) = attack.run_round(detector, batch.select([row]))
        assert ((ours.image - alone.image).abs() > 1e-5).float().mean() < 0.01
        assert ours.values == pytest.approx(alone.values, rel=1e-3)
        assert list(map(len, ours.trace)) == list(map(len, alone.trace))


@given(st.integers(0, 1000), st.integers(1, 40), st.integers(1, 6), st.integers(1, 60))
def test_top_pairs_are_those_of_a_search_through_all_logits(seed, row_count, class_count, count):
    logits = torch.randn(2, row_count, class_count, generator=torch.Generator().manual_seed(seed))
    highest = logits.flatten(1).sort(descending=True).values[:, :count]
    assert torch.equal(take(logits, *top_pairs(logits, count)), highest)
