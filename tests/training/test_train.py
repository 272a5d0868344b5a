import copy
import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from robust_det import Adapter, Candidates, evaluate, train
from robust_det.core.instances import Instances
from robust_det.data import load_dataset
from robust_det.report import training as page
from robust_det.training import run
from robust_det.training.ap_loss import APLoss
from robust_det.training.batches import augmented
from robust_det.training.validation import Epoch, Scores, Validation, kept_epoch, warnings_at
from safetensors.torch import load_file

import toy
import zoo

STILL = {"flip": "none", "crop": 0, "eps_warm_up": 0}


@pytest.fixture
def fit(make, squares, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_charts", lambda account: ())

    def fit(detector=None, data=squares, **options):
        options = {"epochs": 1, "precision": "fp32", "out": tmp_path / "out", "progress": False} | options
        return train(detector or make(tiny.rcnn()), data, **options)

    return fit


def curves(weights):
    with weights.with_name("curves.csv").open() as file:
        return list(csv.DictReader(file))


def watched(model):
    """Each training pass's images, in 8-bit levels, as the backbone gets them."""
    seen = []

    def note(module, inputs):
        if module.training:
            seen.append(((inputs[0].detach().cpu() * 0.05 + 0.5) * 255)[:, :, :48])

    model.backbone.register_forward_pre_hook(note)
    return seen


def pairs(count):
    return [(torch.tensor(x), y | {"labels": y["labels"] + 1}) for x, y in zip(*toy.batch(count), strict=True)]


@pytest.mark.parametrize("averaged_share", [0, 1])
def test_plain_training_is_torchvisions_loss_under_adamw(averaged_share, fit, make):
    """One image four times over, so that neither the order nor the normalising of the loss matters."""
    (image, target), model = pairs(1)[0], tiny.retinanet()
    stock = copy.deepcopy(model).train()
    options = {"learning_rate": 1e-3, "backbone_factor": 0.25, "weight_decay": 0, "flip": "none", "crop": 0}
    weights = fit(
        make(model), [(image, target)] * 4, method="plain", epochs=3, averaged_share=averaged_share, **options
    )

    mean = torch.optim.swa_utils.AveragedModel(stock, use_buffers=True)
    optimizer = torch.optim.AdamW(
        [{"params": part.parameters()} for part in (stock.backbone, stock.head)], weight_decay=0
    )
    for row in curves(weights):
        for group, factor in zip(optimizer.param_groups, (0.25, 1), strict=True):
            group["lr"] = factor * float(row["learning_rate"])
        loss = sum(stock([image] * 4, [{name: torch.tensor(each) for name, each in target.items()}] * 4).values())
        assert float(row["loss"]) == pytest.approx(loss.item(), rel=1e-3)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 1)
        optimizer.step()
        mean.update_parameters(stock)
    wanted = (mean.module if averaged_share else stock).state_dict()
    for name, tensor in load_file(weights).items():
        if tensor.is_floating_point():
            torch.testing.assert_close(tensor, wanted[name], atol=1e-4, rtol=1e-3)
    rates = [float(row["learning_rate"]) for row in curves(weights)]
    assert 1e-3 > rates[0] > rates[1] > rates[2] > 0


@pytest.mark.parametrize(("method", "updates"), [("free", 3), ("pgd", 1)])
def test_the_model_learns_from_allowed_images_that_raise_its_loss(method, updates, fit, make, tmp_path):
    data, model = pairs(1) * 4, zoo.arranged(tiny.retinanet())
    seen, options = watched(model), {"learning_rate": 1e-9, "freeze_batch_norm": True, **STILL}
    attacked = fit(make(model), data, method=method, eps="3/255", **options)
    assert len(seen) == updates
    for images in seen:
        change = images - data[0][0] * 255
        assert (change - change.round()).abs().max() < 1e-2 and change.round().abs().max() == 3
    clean = fit(make(model), data, method="plain", out=tmp_path / "plain", **options)
    assert float(curves(attacked)[0]["loss"]) > float(curves(clean)[0]["loss"]) * 1.02


def test_the_budget_is_on_the_stored_pixels_and_rises(fit, make):
    sizes = []

    def note(images):
        sizes.append((images.shape[2:], float((images.detach().cpu() - data[0][0]).flatten(1).norm(dim=1).max())))
        return images

    data = [(torch.tensor(x), y) for x, y in zip(*toy.batch(1), strict=True)] * 2
    options = STILL | {"eps_warm_up": 0.5, "batch_size": 2, "replays": 2}
    fit(make(toy.Toy(note)), data, norm=2, eps=0.5, epochs=4, **options)
    assert {shape for shape, _ in sizes} == {(48, 64)}
    assert [size for _, size in sizes[-8:][1::2]] == pytest.approx([0.125, 0.375, 0.5, 0.5], rel=0.01)


def test_a_share_of_the_images_stays_clean(fit, make):
    data, model = pairs(1) * 40, tiny.retinanet()
    seen = watched(model)
    fit(make(model), data, clean_share=0.25, replays=2, batch_size=20, **STILL)
    untouched = (torch.cat(seen[1::2]) - data[0][0] * 255).abs().amax((1, 2, 3)) < 0.1
    assert 4 <= untouched.sum() <= 16


def test_the_inner_attack_takes_any_objective(fit, make):
    calls = []

    def louder(candidates, target):
        calls.append(1)
        return candidates.logits.sum()

    fit(make(tiny.retinanet()), pairs(4), method="pgd", steps=2, objective=louder)
    assert len(calls) == 8


@pytest.mark.parametrize("frozen", [False, True])
def test_batch_norm_is_live_unless_frozen(frozen, fit, make):
    model = tiny.rcnn().eval()
    fit(make(model), method="pgd", steps=1, freeze_batch_norm=frozen)
    assert model.backbone[0][1].num_batches_tracked == (0 if frozen else 2)  # the attack's passes do not count
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_keeps_float32_weights(precision, fit, make):
    model, kinds = tiny.rcnn(), set()
    model.backbone.register_forward_hook(lambda module, _, output: kinds.add(output.dtype) if module.training else None)
    before = model.backbone[0][0].weight.detach().clone()
    state = load_file(fit(make(model), precision=precision))
    assert kinds == {torch.bfloat16 if precision == "bf16" else torch.float16}
    assert state["backbone.0.0.weight"].dtype == torch.float32 and not torch.equal(state["backbone.0.0.weight"], before)


@pytest.mark.parametrize("seed", range(8))
def test_boxes_follow_the_flips_and_crops(seed):
    image = torch.zeros(3, 40, 60)
    image[0, 4:20, 6:18] = image[1, 30:40, 50:60] = 1
    objects = Instances(torch.tensor([[6.0, 4, 18, 20], [50, 30, 60, 40]]), torch.tensor([0, 1]))
    torch.manual_seed(seed)
    moved, kept = augmented(image, objects, "both", 0.25)
    assert moved.shape == image.shape and torch.equal((moved * 255).round() / 255, moved)
    for label, area in enumerate((192, 100)):
        rows, columns = (moved[label] == 1).nonzero().T.tolist()
        boxes = [[min(columns), min(rows), max(columns) + 1, max(rows) + 1]] if len(rows) > area / 4 else []
        assert kept.boxes[kept.labels == label].tolist() == boxes


@pytest.mark.parametrize("build", [tiny.rcnn, tiny.retinanet, tiny.fcos, tiny.ssd])
@pytest.mark.parametrize("method", ["free", "pgd"])
def test_images_without_objects_train(build, method, fit, make):
    empty = torch.full((3, 56, 40), 0.5), {"boxes": np.zeros((0, 4)), "labels": np.zeros(0, int)}
    weights = fit(make(build()), [*pairs(1), *[empty] * 3], method=method, batch_size=2)
    assert all(tensor.isfinite().all() for tensor in load_file(weights).values())


@pytest.mark.slow
def test_validation_gives_the_figures_of_evaluate(fit, make, squares, pair, tmp_path):
    detector = make()
    weights = fit(detector, val=pair, eps="3/255", epochs=3, val_every=2, learning_rate=1e-4)
    rows = curves(weights)
    assert [bool(row["pgd_AP"]) for row in rows] == [False, True, True]
    (kept,) = (row for row in rows if row["kept"] == "1")
    loaded = make("toy:adapter", weights=weights)
    results = evaluate(
        loaded, pair, attacks=["fgsm", "pgd", "ap-descent"], eps="3/255", out=tmp_path / "run", progress=False
    )
    figures = [results["clean"]["AP"], *(each["metrics"]["AP"] for each in results["attacks"])]
    assert [float(kept[f"{name}_AP"]) for name in ("clean", "fgsm", "pgd", "ap_descent")] == pytest.approx(figures)
    assert figures[0] > 0.9 > figures[2]


def test_the_most_robust_epoch_is_kept_and_overfitting_is_told(make, squares, pair, tmp_path, monkeypatch, caplog):
    figures, states = iter([(0.5, 0.3, 0.2), (0.5, 0.35, 0.3), (0.6, 0.55, 0.02)]), []

    def scores(self, detector, group):
        states.append(copy.deepcopy(detector.adapter.model.state_dict()))
        return Scores(*next(figures))

    monkeypatch.setattr(Validation, "scores", scores)
    detector, data = make(), replace(load_dataset(squares), source="<b>squares")
    weights = train(detector, data, val=pair, epochs=3, val_every=1, out=tmp_path)
    for state in (load_file(weights), detector.model.state_dict()):
        torch.testing.assert_close(dict(state), dict(states[1]), atol=0, rtol=0, check_device=False)
    assert not torch.equal(states[1]["head.bias"], states[2]["head.bias"])
    html = weights.with_name("training.html").read_text()
    for text in (html, caplog.text):
        assert "risen from 35.0 to 55.0, while under ten it has fallen from 30.0 to 2.0" in text
        assert "shares 2 images with the training data" in text
    assert "2 (kept)" in html
    assert html.count('src="data:image/') == 2
    assert "&lt;b&gt;squares" in html


def test_failed_gradients_are_no_robustness_and_plain_goes_by_clean_ap():
    scores = Scores(0.5, 0.3, 0.2), Scores(0.6, 0.6, 0.6, failed_gradients=3), None
    epochs = [Epoch(number, 1, 1, 1, 1, each) for number, each in enumerate(scores, 1)]
    assert (kept_epoch(epochs, "free").number, kept_epoch(epochs, "plain").number) == (1, 2)
    assert "NaN or zero" in warnings_at(epochs[:2], "free")[0]


def test_a_dip_in_validation_is_not_called_catastrophic_overfitting():
    scores = Scores(0.4, 0.21, 0.18), Scores(0.4, 0.25, 0.14)
    epochs = [Epoch(number, 1, 1, 1, 1, figures) for number, figures in enumerate(scores, 1)]
    assert warnings_at(epochs, "pgd") == []


def test_a_nan_loss_stops_with_its_cause_and_keeps_the_last_checkpoint(fit, make, tmp_path, monkeypatch):
    end_epoch = run.Training._end_epoch

    def then_break(self):
        end_epoch(self)
        self.model.head.bias.data.fill_(torch.nan)

    monkeypatch.setattr(run.Training, "_end_epoch", then_break)
    with pytest.raises(ValueError, match=r"epoch 2, on \d\.png, .*loss is nan.*--learning-rate.*last good checkpoint"):
        fit(make(), epochs=2)
    assert load_file(tmp_path / "out" / "weights.safetensors")["head.bias"].isfinite().all()
    monkeypatch.setattr(run.Training, "_end_epoch", end_epoch)
    assert len(curves(fit(make(), epochs=2))) == 2


class Blind(Adapter):
    def detect(self, images):
        return []


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (tiny.rcnn, {"method": "trades"}, "free or pgd or plain"),
        (tiny.rcnn, {"eps": 4}, "4/255"),
        (tiny.rcnn, {"eps": "0.5/255"}, "under one 8-bit level"),
        (tiny.rcnn, {"clean_share": 1}, "clean_share"),
        (tiny.rcnn, {"epochs": 0}, "epochs"),
        (tiny.rcnn, {"batch_size": 1}, "--freeze-batch-norm"),
        (tiny.rcnn, {"method": "pgd", "objective": "vansh"}, "vanish"),
        (lambda: tiny.rcnn().half(), {}, "float32"),
        (lambda: tiny.rcnn().requires_grad_(False), {}, "requires a gradient"),
        (lambda: Blind(toy.Network(), 2), {}, "no training loss"),
        (lambda: toy.Toy(classes=["red", "blue"]), {}, "head cannot be replaced.*--label-map"),
    ],
)
def test_bad_input_is_refused_before_any_work(model, options, message, fit, make, tmp_path):
    with pytest.raises(ValueError, match=message):
        fit(make(model()), **options)
    assert not (tmp_path / "out").exists()


def test_unlabelled_images_and_a_used_folder_are_refused(fit, squares, tmp_path):
    with pytest.raises(ValueError, match="no labelled objects"):
        fit(data=load_dataset(squares).without_labels())
    (tmp_path / "weights.safetensors").write_text("someone's")
    with pytest.raises(ValueError, match="holds other files"):
        fit(out=tmp_path)


def test_an_option_without_effect_is_told(fit, make, caplog):
    fit(make(), method="free", steps=7)
    assert caplog.messages == ["--steps has no effect, since the method is free."]


def test_a_data_yaml_is_trained_on_its_train_split(shell, squares, tmp_path, device):
    document = json.loads(squares.read_text())
    for image in document["images"]:
        folder = tmp_path / ("val" if image["id"] < 102 else "train")
        for name in ("images", "labels"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / "images" / image["file_name"]).write_bytes(squares.with_name(image["file_name"]).read_bytes())
        (folder / "labels" / image["file_name"]).with_suffix(".txt").write_text("0 .5 .5 .2 .2\n1 .2 .2 .2 .2")
    yaml = tmp_path / "data.yaml"
    yaml.write_text("train: train/images\nval: val/images\nnames: [red, green]")
    model = "--model=toy:adapter", f"--device={device}"
    status, text = shell(
        "train", *model, "--data", yaml, "--val", yaml, "--epochs=1", "--batch-size=3", "--out", tmp_path / "out"
    )
    assert status == 0 and f"{yaml}: 6 images" in text and f"Validation on {yaml}: 2 images" in text
    assert "2 batches of 3" in text and "weights.safetensors" in text
    status, text = shell("train", *model, "--data", yaml, "--epochs=two")
    assert status == 2 and "Traceback" not in text


@pytest.mark.slow
def test_training_on_ap_hardens_more_than_its_own_start(fit, make, squares, tmp_path):
    def robust_ap(detector, name):
        results = evaluate(detector, squares, attacks="ap-descent", eps="2/255", out=tmp_path / name, progress=False)
        return results["attacks"][0]["metrics"]["AP"]

    detector = make()
    before = robust_ap(detector, "before")
    fit(detector, eps="2/255", epochs=8, learning_rate=3e-2, flip="none", crop=0)
    assert robust_ap(detector, "after") > before + 0.05


def test_the_smooth_ap_prices_classes_that_recent_images_lack_and_needs_no_nms():
    loss = APLoss(range(80), nms_iou=None)
    loss.set_prices(torch.zeros(1))
    boxes, logits = torch.tensor([[0.0, 0, 10, 10], [30, 30, 40, 40]]), torch.zeros(2, 80, requires_grad=True)
    loss([Candidates(boxes, logits)], [Instances(boxes[:1], torch.tensor([57]))]).backward()
    assert logits.grad[0, 57] < 0 < logits.grad[1].sum()


def test_the_epoch_is_chosen_by_ap_descent_where_it_was_measured():
    def kept(*scores):
        return kept_epoch([Epoch(n, 0, 0, 0, 0, each) for n, each in enumerate(scores, 1)], "pgd").number

    assert kept(Scores(0.5, 0.4, 0.3, ap_descent=0.25), Scores(0.5, 0.4, 0.35, ap_descent=0.2)) == 1
    assert kept(Scores(0.5, 0.4, 0.3), Scores(0.5, 0.4, 0.35)) == 2


@pytest.mark.parametrize("method", ["free", "pgd", "ap-descent"])
def test_hardening_without_any_gradient_is_refused(method, fit, make, tmp_path):
    with pytest.raises(ValueError, match="gradients at the images are all zero"):
        fit(make(toy.Toy(lambda x: (x * 255).round() / 255)), method=method)
    assert not (tmp_path / "out" / "weights.safetensors").exists()


def test_too_few_outputs_and_validation_without_objects_are_refused(fit, make, squares, pair):
    with pytest.raises(ValueError, match="names 3 classes, but its candidates have 2 logits"):
        fit(make(toy.Toy(classes=["blue", "red", "green"])))
    crowds = load_dataset(pair)
    for sample in crowds.samples:
        sample.crowd[:] = True
    with pytest.raises(ValueError, match="no labelled objects"):
        fit(val=crowds)


def test_running_out_of_memory_on_the_cpu_is_explained(fit, make):
    def greedy(images):
        return images + torch.empty(10**15, device="cpu")[0] if torch.is_grad_enabled() else images

    with pytest.raises(ValueError, match="too little memory"):
        fit(make(toy.Toy(greedy)), method="plain")


def test_a_backbone_factor_of_0_keeps_a_yolos_backbone(fit, make):
    detector = make(zoo.yolo_model("yolov8n.pt"), max_size=64)
    before = copy.deepcopy(dict(detector.model.named_parameters()))
    after = load_file(fit(detector, method="plain", backbone_factor=0))
    assert torch.equal(after["model.9.cv1.conv.weight"], before["model.9.cv1.conv.weight"].cpu())
    assert not torch.equal(after["model.12.cv1.conv.weight"], before["model.12.cv1.conv.weight"].cpu())
