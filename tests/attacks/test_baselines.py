"""Each baseline does what its paper says, on a model whose answers are known."""

import numpy as np
import pytest
import torch
from robust_det import Candidates, RobustDetector, evaluate
from robust_det.attacks.literature.cwa import CWA
from robust_det.core.randomness import image_generator
from robust_det.core.registry import ATTACKS
from torch.nn import functional as F
from torchvision.ops import box_iou

import toy

SPECS = [
    *(f"tog:mode={mode}" for mode in ("untargeted", "vanishing", "fabricating", "mislabelling")),
    *("afog", "afog:mode=vanishing", "dag", "cwa", "pgd:objective=class-loss", "pgd:objective=box-loss", "noise"),
]


@pytest.fixture(scope="module")
def entries(squares, device, tmp_path_factory):
    detector = RobustDetector(toy.adapter(), device=device)
    results = evaluate(detector, squares, attacks=SPECS, eps="10/255", limit=4, out=tmp_path_factory.mktemp("run"))
    return {entry["spec"]: entry for entry in results["attacks"]}


@pytest.mark.slow
@pytest.mark.parametrize("spec", SPECS[:-1])
def test_it_beats_noise_within_its_budget_and_gradients(entries, spec):
    entry = entries[spec]
    assert entry["metrics"]["AP"] < entries["noise"]["metrics"]["AP"] - 0.2
    assert (entry["gradients"], entry["strayed"], entry["faults"]) == (4 * 10, 0, [])


@pytest.mark.parametrize(
    ("spec", "rate", "least"),
    [
        ("tog:mode=vanishing", "vanished", 0.9),
        ("afog:mode=vanishing", "vanished", 0.9),
        ("tog:mode=fabricating", "fabricated_per_image", 4),
        ("tog:mode=mislabelling", "mislabelled", 0.5),
    ],
)
def test_each_mode_does_its_own_harm(entries, spec, rate, least):
    assert entries[spec]["rates"][rate] >= least


def test_tog_and_afog_need_no_labels(detector, squares, tmp_path):
    x, y = toy.batch(1)
    pictures = []
    for name, target in (("true", y[0]), ("wrong", {"boxes": [[0, 0, 9, 9]], "labels": [0]})):
        data = [(x[0].transpose(1, 2, 0), target)]
        evaluate(detector, data, attacks=["tog", "afog"], steps=2, save_images=True, out=tmp_path / name)
        pictures.append([path.read_bytes() for path in sorted((tmp_path / name).glob("images/*/*.png"))])
    assert pictures[0] == pictures[1] and len(pictures[0]) == 2


def test_the_class_and_box_losses_reach_only_what_they_name(make):
    """In the toy, only blue moves a box, and red and green only change scores."""
    x, y = toy.batch(1)
    assert not make(objective="box-loss").loss_gradient(x, y)[0, :2].any()
    red, green, blue = make(objective="class-loss").loss_gradient(x, y)[0]
    np.testing.assert_allclose(blue, -(red + green), atol=1e-5)
    assert red.any() or green.any()


def test_candidates_that_enter_dags_sum_are_not_taken_for_masking(run, make):
    """Its candidates score about the least that counts, so a step changes what is summed."""

    class Faint(toy.Toy):
        def candidates(self, images):
            found = super().candidates(images)
            return [Candidates(each.boxes, each.logits / 50 - 2.15 + each.logits.new_tensor([0, -9])) for each in found]

    assert "masked gradients" not in run("dag", make(Faint()))["attacks"][0]["faults"]


EPS = 8 / 255


def change_by(name, make, x, y, **options):
    attack = ATTACKS[name](make(device="cpu"), eps=EPS, quantize=False, **options)
    return torch.tensor(attack.generate(x, y)[0] - x[0])


def toy_outputs(x):
    image = torch.tensor(x, requires_grad=True)
    (boxes,), (logits,) = toy.Network()(image)
    return image, boxes, logits


def test_a_step_of_dag_follows_the_gradient_scaled_by_its_peak(make):
    x, y = toy.batch(1)
    image, boxes, logits = toy_outputs(x)
    loss = 0
    for box, row in zip(boxes, logits, strict=True):
        label = int(row.argmax())
        own = torch.tensor(y[0]["boxes"][y[0]["labels"] == label])
        if row[label].sigmoid() > 0.1 and (box_iou(box[None], own) > 0.1).any():
            loss += row[1 - label] - row[label]
    (gradient,) = torch.autograd.grad(loss, image)[0]
    expected = (2.5 * EPS * gradient / gradient.abs().max()).clamp(-EPS, EPS)
    torch.testing.assert_close(change_by("dag", make, x, y, steps=1), expected, atol=1e-6, rtol=0)
    assert (expected - EPS * gradient.sign()).abs().max() > EPS / 10  # PGD would take the sign


def test_a_step_of_cwa_weighs_each_class_alike(make):
    x, (target,) = toy.batch(1)
    truth = torch.tensor(target["boxes"][:1]) + torch.tensor([[1.0, 1, 1, 1], [3, 0, 3, 0], [-1, -1, -1, -1]])
    labels = [0, 0, 1]

    def loss_with(weights):
        _, boxes, logits = toy_outputs(x)
        overlap, nearest = box_iou(truth, boxes.detach()).max(0)
        loss = 0
        for index, (box, label, weight) in enumerate(zip(truth, labels, weights, strict=True)):
            rows = (nearest == index) & (overlap >= 0.5)
            loss += weight * (F.softplus(-logits[rows, label]) + (boxes[rows] - box).abs().sum(1) / 16).mean()
        return loss.item() / sum(weights)

    detector = CWA().with_objective(make().detector)
    (step,) = detector.step(
        [torch.tensor(x[0], device=detector.device)], detector.targets([{"boxes": truth, "labels": labels}])
    )
    assert step.value.item() == pytest.approx(loss_with([0.5, 0.5, 1]), rel=1e-4)
    assert step.value.item() != pytest.approx(loss_with([1, 1, 1]), rel=0.05)


def test_two_steps_of_afog_learn_and_apply_the_attention_map(make):
    detector, (x, _) = make(device="cpu"), toy.batch(1)
    y = detector.predict(x)
    change = torch.empty(x[0].shape).uniform_(-1, 1, generator=image_generator(torch.tensor(x[0]), 0, "start")) * EPS
    attention = torch.ones_like(change)
    for _ in range(2):
        gradient = torch.tensor(detector.loss_gradient(x + change.numpy(), y)[0])
        pull = gradient * change
        change = (change + EPS / 4 * (gradient * attention).sign()).clamp(-EPS, EPS)
        attention = attention + 0.01 * (pull - pull.mean()) / pull.std()
        change = (attention * change).clamp(-EPS, EPS)
    torch.testing.assert_close(change_by("afog", make, x, y, steps=2), change, atol=1e-5, rtol=0)
    assert attention.std() > 0.005
