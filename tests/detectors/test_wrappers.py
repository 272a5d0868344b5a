"""A user's code around a detector is scored as it is called, and attacked through."""

import io
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MethodType

import numpy as np
import pytest
import torch
from PIL import Image
from robust_det import Adapter, Candidates, evaluate, train
from robust_det.attacks import APGD
from robust_det.report.answer import headlines
from torch import nn
from torch.nn import functional as F
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import batched_nms, clip_boxes_to_image

import toy
import zoo

HIDDEN = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "hidden_gradients.py"))["DEFENSES"]
STOCK = {"rcnn": zoo.small_faster_rcnn, "retinanet": zoo.small_retinanet}


class Around(nn.Module):
    def __init__(self, call, *detectors):
        super().__init__()
        self.call, self.detectors = call, nn.ModuleList(detectors)

    def forward(self, images):
        return [self.call(image, *self.detectors) for image in images]


def around(call):
    return lambda model: Around(call, model).eval()


def squeeze(image):
    return (image * 15).round() / 15


def unchanged(image, detector):
    return detector([image])[0]


def mirrored(image, detector):
    (found,) = detector([image.flip(2)])
    left, top, right, bottom = found["boxes"].unbind(1)
    return found | {"boxes": torch.stack([image.shape[2] - right, top, image.shape[2] - left, bottom], 1)}


def transposed(image, detector):
    (found,) = detector([image.mT])
    return found | {"boxes": found["boxes"][:, [1, 0, 3, 2]]}


def shifted(image, detector):
    (found,) = detector([F.pad(image, (8, 0, 4, 0), mode="replicate")[:, :-4, :-8]])
    return found | {"boxes": found["boxes"] - image.new_tensor([8, 4, 8, 4]), "scores": found["scores"] ** 2}


def merged(*parts):
    both = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
    kept = batched_nms(both["boxes"], both["scores"], both["labels"], 0.5)
    return {key: value[kept] for key, value in both.items()}


def subclass(model):
    def forward(self, images, targets=None):
        return super(type(self), self).forward([squeeze(image) for image in images], targets)

    model.__class__ = type("Squeezed", (type(model),), {"forward": forward})
    return model


def assigned(model):
    stock = model.forward
    model.forward = lambda images, targets=None: stock([1 - image for image in images], targets)
    return model


def pre_hook(model):
    model.register_forward_pre_hook(lambda _, given: ([squeeze(image) for image in given[0]], *given[1:]))
    return model


def filtered(model):
    model.register_forward_hook(lambda _, __, found: [{k: v[1::2] for k, v in each.items()} for each in found])
    return model


def own_transform(model):
    class Squeezing(GeneralizedRCNNTransform):
        def normalize(self, image):
            return super().normalize(squeeze(image))

    model.transform.__class__ = Squeezing
    return model


def between_backbone_and_heads(model):
    def forward(self, images):
        backbone, self.backbone = self.backbone, nn.Identity()
        self.backbone.forward = lambda x: {k: F.avg_pool2d(v, 3, 1, 1) for k, v in backbone(x).items()}
        try:
            return type(self).forward(self, images)
        finally:
            self.backbone = backbone

    model.forward = MethodType(forward, model)
    return model


class InAList(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.models = [model]

    @torch.no_grad()
    def forward(self, batch):
        return self.models[0](squeeze(batch.flip(1)))


FORMS = {
    "subclass": subclass,
    "assigned": assigned,
    "pre-hook": pre_hook,
    "filter": filtered,
    "transform": own_transform,
    "features": between_backbone_and_heads,
    "nested": lambda model: around(lambda x, inner: inner([squeeze(x)])[0])(around(mirrored)(model)),
    "batch, no_grad, in a list": InAList,
    "both ways": around(lambda x, inner: merged(inner([x])[0], mirrored(x, inner))),
    "ensemble": lambda model: Around(lambda x, a, b: merged(a([x])[0], b([x])[0]), model, zoo.small_retinanet()).eval(),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", STOCK)
@pytest.mark.parametrize("form", FORMS)
def test_detections_are_those_of_the_call_and_gradients_reach_the_image(form, family, make):
    model, x = FORMS[form](STOCK[family]()), zoo.photo()[None]
    with torch.no_grad():
        (own,) = model(x if form.startswith("batch") else list(x))
    detector = make(model)
    (found,) = detector.predict(x)
    np.testing.assert_allclose(found["scores"], own["scores"].sort(descending=True).values, atol=1e-4)
    for objective in ("training", "vanish"):
        detector.set_params(objective=objective)
        assert np.any(detector.loss_gradient(x.numpy(), [zoo.target()]))
    path = detector.detector.gradient_path()
    assert path.is_faithful and not (path.skips_preprocessing or path.fast_layers_fault)


def test_a_hook_that_is_added_later_counts(make):
    model, x = zoo.small_retinanet(), zoo.photo()[None].numpy()
    detector = make(model)
    (before,) = detector.predict(x)
    filtered(model)
    np.testing.assert_array_equal(detector.predict(x)[0]["scores"], before["scores"][1::2])


def test_an_assigned_forward_runs_the_copy_and_not_the_callers_model(make):
    model = assigned(zoo.small_retinanet())
    x, state = zoo.photo()[None].numpy(), {key: value.clone() for key, value in model.state_dict().items()}
    (wanted,) = make(model).predict(x)
    np.testing.assert_array_equal(make(model.train()).predict(x)[0]["scores"], wanted["scores"])
    assert model.training and all(torch.equal(value, state[key]) for key, value in model.state_dict().items())


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["training", "ap"])
@pytest.mark.parametrize("family", STOCK)
def test_a_mirror_gives_the_mirrored_gradient(family, objective, make):
    x, y = zoo.photo(1, 96, 128)[None].numpy(), zoo.target()
    moved = y | {"boxes": y["boxes"][:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [128, 0, 128, 0]}
    wanted = make(around(unchanged)(STOCK[family]()), objective=objective).loss_gradient(x[..., ::-1], [moved])[
        ..., ::-1
    ]
    got = make(around(mirrored)(STOCK[family]()), objective=objective).loss_gradient(x, [y])
    assert np.linalg.norm(got - wanted) < 0.02 * np.linalg.norm(wanted)


@pytest.mark.slow
@pytest.mark.parametrize("finds", [True, False], ids=["with detections", "without any"])
@pytest.mark.parametrize("move", [mirrored, transposed, shifted])
def test_candidates_are_moved_as_the_module_moves_boxes(move, finds, make, device):
    model = zoo.small_retinanet()
    image = zoo.photo().to(device)
    with torch.no_grad():
        best = around(move)(model)([image.cpu()])[0]["boxes"][:5].to(device)
    model.score_thresh = 0.01 if finds else 0.9999
    (found,) = make(around(move)(model)).detector.candidates([image])
    assert len(found.detections()) > 0 if finds else not len(found.detections())
    assert torch.cdist(best, found.boxes, p=np.inf).amin(1).max() < 0.05


def test_labels_that_the_module_renumbers_are_followed(make, device):
    def from_zero(image, detector):
        (found,) = detector([image])
        return found | {"labels": found["labels"] - 1}

    x, y = zoo.photo()[None].numpy(), zoo.target()
    detector = make(around(from_zero)(zoo.small_faster_rcnn()), classes=["a", "b", "c"], objective="vanish")
    assert detector.classes == ["a", "b", "c"] and detector.labels == range(3)
    wanted = make(around(unchanged)(zoo.small_faster_rcnn()), objective="vanish").compute_loss(x, [y])
    assert detector.compute_loss(x, [y | {"labels": y["labels"] - 1}]) == pytest.approx(wanted, rel=1e-3)


def reversed_labels(image, detector):
    (found,) = detector([image])
    return found | {"labels": 4 - found["labels"]}


def test_the_inner_detectors_labels_are_used_only_if_the_module_keeps_them(make):
    kept, changed = (make(around(call)(zoo.small_faster_rcnn())).labels for call in (mirrored, reversed_labels))
    assert kept == range(1, 4)
    assert changed != kept


def test_a_module_that_renumbers_only_on_some_images_is_asked_for_its_classes(make):
    def when_small(image, detector):
        return (reversed_labels if image.shape[1] < 100 else mirrored)(image, detector)

    with pytest.raises(ValueError, match=r"renumbers.*--classes"):
        make(around(when_small)(zoo.small_faster_rcnn())).predict(zoo.photo()[None])


def test_min_size_reaches_a_detector_inside_a_wrapper(make):
    x = zoo.photo()[None].numpy()
    wanted = make(zoo.small_retinanet(), min_size=64).predict(x)[0]["scores"]
    np.testing.assert_allclose(
        make(around(unchanged)(zoo.small_retinanet()), min_size=64).predict(x)[0]["scores"], wanted
    )


def test_a_module_that_cannot_be_called_is_refused_with_the_cause(make):
    with pytest.raises(ValueError, match=r"ZeroDivisionError.*must take a list or a batch"):
        make(around(lambda *_: 1 / 0)(zoo.squares_retinanet()))


# Hugging Face and YOLO.


class Deployed(nn.Module):
    """Its own processor, on Pillow images, as deployment code has it."""

    def __init__(self, model, processor):
        super().__init__()
        self.model, self.processor = model, processor

    def forward(self, images):
        pictures = [Image.fromarray((x * 255).round().byte().permute(1, 2, 0).cpu().numpy()) for x in images]
        with torch.no_grad():
            outputs = self.model(**self.processor(images=pictures, return_tensors="pt").to(images[0].device))
        return self.processor.post_process_object_detection(outputs, 0.0, [x.shape[1:] for x in images])


class BeforeNetwork(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, pixel_values, **rest):
        return self.network((pixel_values * 64).round() / 64, **rest)


def yolo_deployed(image, network):
    from ultralytics.utils.nms import non_max_suppression

    raw = network((image[None] * 255).round() / 255)
    (found,) = non_max_suppression(raw, 0.001, 0.7, end2end=network.model[-1].end2end)
    return {
        "boxes": clip_boxes_to_image(found[:, :4], image.shape[1:]),
        "scores": found[:, 4],
        "labels": found[:, 5].long(),
    }


def best_logits(candidates, _):
    return candidates.logits.flatten().topk(5).values.sum()


def cosine(a, b):
    return float(np.sum(a * b) / np.linalg.norm(a) / np.linalg.norm(b))


@pytest.mark.parametrize("name", ["detr", "rtdetr"])
def test_a_hugging_face_model_behind_its_own_processor(name, make):
    pair, x, y = zoo.hugging_face_model(name), zoo.photo(1, 96, 96)[None], [zoo.target()]
    # With random weights RT-DETR's queries tie, so the fast layers' rounding may choose others.
    detector, bare = (make(each, objective=best_logits, tuned=False) for each in (Deployed(*pair).eval(), pair))
    with torch.no_grad():
        (own,) = Deployed(*pair)(list(x))
    np.testing.assert_allclose(detector.predict(x)[0]["scores"], own["scores"].sort(descending=True).values, atol=1e-4)
    assert cosine(detector.loss_gradient(x.numpy(), y), bare.loss_gradient(x.numpy(), y)) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov8n.pt", "yolov10n.pt"])
def test_a_yolo_behind_its_own_nms(name, make):
    network, x, y = zoo.yolo_model(name), zoo.photo(1, 96, 128)[None].numpy(), [zoo.target()]
    network.model[-1].end2end = name == "yolov10n.pt"
    ours, bare = (make(each, objective=best_logits) for each in (around(yolo_deployed)(network), network))
    np.testing.assert_allclose(ours.predict(x)[0]["scores"], bare.predict(x)[0]["scores"], atol=1e-4)
    assert cosine(ours.loss_gradient(x, y), bare.loss_gradient(x, y)) > 0.9


@pytest.mark.parametrize("family", ["huggingface", "yolo"])
def test_a_module_that_is_called_as_its_network_is(family, make):
    network, processor = (
        zoo.hugging_face_model("detr") if family == "huggingface" else (zoo.yolo_model("yolov8n.pt"), None)
    )
    x, y = zoo.photo(1, 96, 128)[None].numpy(), [zoo.target()]
    ours, bare = (make((each, processor), objective="vanish") for each in (BeforeNetwork(network).eval(), network))
    assert not np.array_equal(ours.predict(x)[0]["scores"], bare.predict(x)[0]["scores"])
    assert cosine(ours.loss_gradient(x, y), bare.loss_gradient(x, y)) > 0.3


def test_a_hook_on_a_yolos_output_counts(make):
    network, x = zoo.yolo_model("yolov8n.pt"), zoo.photo(1, 96, 128)[None].numpy()
    before = make(network).predict(x)[0]["scores"]
    network.register_forward_hook(lambda _, __, out: (torch.cat([out[0][:, :4], out[0][:, 4:] / 2], 1), out[1]))
    np.testing.assert_allclose(make(network).predict(x)[0]["scores"][:5], before[:5] / 2, rtol=1e-4)


# Attacks.


@pytest.fixture
def attack(make, run):
    return lambda model, attacks="apgd", **options: run(attacks, make(model, classes=toy.CLASSES), **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", HIDDEN)
def test_a_defense_that_hides_gradients_is_broken(name, attack):
    images = list(torch.from_numpy(toy.batch(4)[0]))
    results = attack(HIDDEN[name](zoo.squares_retinanet(), images).eval(), "apgd", steps=4, eps="12/255")
    assert results["clean"]["AP50"] > 0.4 and results["attacks"][0]["metrics"]["AP"] < 0.02


def test_arts_attack_works_through_pillow_and_every_output_says_what_was_done(attack, shell):
    def jpeg(image, detector):
        pixels, file = (image * 255).byte().permute(1, 2, 0).cpu().numpy(), io.BytesIO()
        Image.fromarray(pixels).save(file, "JPEG", quality=90)
        return mirrored(torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1).to(image) / 255, detector)

    results = attack(around(jpeg)(zoo.squares_retinanet()), "pgd", steps=4, eps="8/255")
    assert results["clean"]["AP"] > 0.7 and results["attacks"][0]["metrics"]["AP"] < 0.4
    exports = [shell("report", results.path, "--format", each)[1] for each in ("markdown", "latex", "csv")]
    for text in [str(results), (results.path / "report.html").read_text(), *exports]:
        assert "BPDA" in text and "Pillow" in text


@pytest.mark.slow
def test_without_any_gradient_the_run_falls_back_and_gives_no_robust_map(attack, make):
    def answer(pixels):
        return toy.Toy().detect([torch.tensor(pixels)])[0]

    class Remote(Around):
        def forward(self, images):
            found = super().forward([torch.zeros_like(image) + 0.5 for image in images])
            with ThreadPoolExecutor(1) as server:
                answers = list(server.map(answer, [image.tolist() for image in images]))
            return [vars(each) for each, _ in zip(answers, found, strict=True)]

    model = Remote(lambda image, detector: detector([image])[0], zoo.squares_retinanet()).eval()
    results = attack(model, "apgd", eps="8/255")
    assert [(each["name"], each["unaware"]) for each in results["attacks"]] == [("apgd", True), ("square", False)]
    assert results["attacks"][0]["metrics"]["AP"] < 0.1 and "No gradient reaches" in str(results)
    assert "Robust" not in headlines(results.summary)[0].heading
    with pytest.raises(ValueError, match="no gradient reaches"):
        APGD(make(model)).generate(*toy.batch(1))


def noisy(images):
    return images + torch.randn(len(images), 3, 1, 1, device=images.device) * 2 / 255


@pytest.mark.slow
@pytest.mark.parametrize("where", ["wrapper", "adapter", "defense"])
def test_a_random_model_is_scored_as_the_mean_of_fresh_draws(where, make, run, squares):
    detector = {
        "wrapper": lambda: make(
            around(lambda x, inner: inner(noisy(x[None]))[0])(zoo.squares_retinanet()), classes=toy.CLASSES
        ),
        "adapter": lambda: make(toy.Toy(noisy), batch_size=4),
        "defense": lambda: make(preprocessing_defences=noisy),
    }[where]()
    results = run("apgd", detector, squares, eps="1/255", steps=1, limit=4)
    for figures, ap in [
        (results["clean_details"], results["clean"]["AP"]),
        (each := results["attacks"][0], each["metrics"]["AP"]),
    ]:
        assert len(set(figures["ap_by_draw"])) > 2 and ap == pytest.approx(np.mean(figures["ap_by_draw"]))
        assert figures["interval"][0] < ap < figures["interval"][1]
    assert "4 random samples (EOT)" in str(results) and "mean of 8 fresh samples" in " ".join(str(results).split())


def test_each_image_of_a_random_model_has_its_own_draw_whatever_its_batch(make):
    drawn = []
    x, _ = toy.batch(3)
    detector = make(
        toy.Toy(lambda images: drawn.append(float(torch.rand(()))) or images + drawn[-1] / 255), batch_size=3
    )
    for image in x:
        detector.predict(image[None])
    assert len(set(drawn)) == 3
    detector = make(toy.Toy(noisy), batch_size=3)
    for together, image in zip(detector.predict(x), x, strict=True):
        np.testing.assert_array_equal(together["scores"], detector.predict(image[None])[0]["scores"])


def test_dropout_that_was_left_on_is_random(make, device):
    model = zoo.squares_retinanet()
    model.backbone.append(nn.Dropout(0.01))
    image = torch.from_numpy(toy.batch(1)[0][0]).to(device)
    assert make(model).detector.detect_draws([image], "score")[1:]
    assert not make(model.eval()).detector.detect_draws([image], "score")[1:]


@pytest.mark.parametrize("method", ["free", "pgd"])
@pytest.mark.parametrize("has_training_call", [True, False])
def test_training_sees_the_users_code(method, has_training_call, make, tmp_path):
    model, seen = zoo.squares_retinanet(), []
    model.backbone.register_forward_pre_hook(lambda _, given: seen.append(given[0].detach()[..., :40, :]))
    model = pre_hook(model) if has_training_call else around(lambda x, inner: inner([squeeze(x)])[0])(model)
    detector = make(model, classes=toy.CLASSES)
    weights = [each.clone() for each in model.parameters()]
    seen.clear()
    train(
        detector,
        toy.write_coco(tmp_path, 1),
        method=method,
        epochs=1,
        batch_size=1,
        out=tmp_path / "out",
        progress=False,
    )
    assert seen and all(torch.allclose(each + 0.5, squeeze(each + 0.5), atol=1e-4) for each in seen)
    assert any(not torch.equal(old, new) for old, new in zip(weights, model.parameters(), strict=True))


# The fast layers and torch's own.


class Cells(Adapter):
    def candidates(self, images):
        out = self.model(torch.stack(images) - 0.5)
        rows, columns = (torch.arange(size, device=out.device) * toy.STRIDE for size in out.shape[2:])
        grid = torch.cartesian_prod(rows, columns).flip(1)
        corners = [grid + each[:, 2:] for each in out.flatten(2).mT]
        pairs = zip(corners, out.flatten(2).mT, strict=True)
        return [Candidates(torch.cat([at, at + toy.SIDE], 1), each[:, :2]) for at, each in pairs]


class Reads(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.layers, self.read = nn.Sequential(toy.Network().head, nn.ReLU()), read

    def forward(self, x):
        return self.read(self.layers, x)


@pytest.mark.parametrize(
    ("read", "fault"),
    [
        (lambda layers, x: layers[:1](x), "gave other outputs"),
        (lambda layers, x: F.conv2d(x, layers[0].weight, layers[0].bias, layers[0].stride), "raised AttributeError"),
    ],
)
def test_fast_layers_that_change_the_model_are_not_used(read, fault, make, run):
    x, y = toy.batch()
    wanted = make(Cells(toy.Network().head, toy.CLASSES), tuned=False).loss_gradient(x, y)
    detector = make(Cells(Reads(read), toy.CLASSES))
    np.testing.assert_allclose(detector.loss_gradient(x, y), wanted, atol=1e-5)
    assert fault in " ".join(run("fgsm", detector)["notes"])


@pytest.mark.parametrize("functional", [False, True])
def test_batch_norm_on_one_image_has_the_right_gradient(functional, make):
    def norm(layers, x):
        out = layers[0](x)
        return F.batch_norm(out, out.new_zeros(4), out.new_ones(4), eps=1e-12)

    model = Reads(norm) if functional else nn.Sequential(toy.Network().head, nn.BatchNorm2d(4, eps=1e-12))
    x, y = toy.batch(1)
    plain, normed = (
        make(Cells(each, toy.CLASSES), objective="ap", tuned=False) for each in (toy.Network().head, model)
    )
    np.testing.assert_allclose(normed.loss_gradient(x, y), plain.loss_gradient(x, y), atol=1e-4)


# A model that does not work on clean images.


def test_mismatched_classes_are_named_and_no_robust_map_is_given(make, run):
    results = run("apgd", make(toy.Toy(classes=["green", "red"])))
    (failed,) = (check for check in results["checks"] if check["passed"] is False and check["name"] == "clean")
    assert "classes may be mismatched" in failed["message"]
    assert "Robust mAP at" not in str(results)


def test_a_great_shrink_is_named(make, pair, tmp_path):
    detector = make(zoo.squares_retinanet(), classes=toy.CLASSES, min_size=8)
    results = evaluate(detector, pair, attacks="none", out=tmp_path, progress=False)
    assert "shrinks the images 6-fold" in str(results)
