"""With no flags, figures are right, gates are safe, and nothing leaks."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from art.attacks.evasion import ProjectedGradientDescent
from PIL import Image
from robust_det import Instances, RobustDetector, train
from robust_det.core.privacy import public_error
from robust_det.core.specs import public_spec
from robust_det.data import load_dataset
from robust_det.metrics.matching import found_objects, match
from robust_det.metrics.outcomes import changes_at
from robust_det.report.answer import headlines
from safetensors.torch import load_file
from torch import nn
from torchvision.models import get_model
from torchvision.ops import FrozenBatchNorm2d

import toy
import users_code as mine

KEY = "hunter2hunter2"


def answering(boxes, labels, classes, scores=None):
    answer = {"boxes": boxes, "labels": labels, "scores": scores or [0.9] * len(boxes)}
    return RobustDetector.from_function(lambda image: answer, classes=classes)


def coco(folder, names, objects, side=64, name="labels.json", **image):
    """One grey image. An object is a position in `names` and an xywh box."""
    folder.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (side, side), "grey").save(folder / "a.png")
    document = {
        "images": [{"id": 1, "file_name": "a.png", "width": side, "height": side, **image}],
        "categories": [{"id": n, "name": each} for n, each in enumerate(names, 1)],
        "annotations": [{"image_id": 1, "category_id": label + 1, "bbox": box} for label, box in objects],
    }
    (folder / name).write_text(json.dumps(document))
    return folder / name


def voc(folder, stem, names):
    folder.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (64, 64), "grey").save(folder / f"{stem}.png")
    box = "<bndbox><xmin>{0}</xmin><ymin>{0}</ymin><xmax>{1}</xmax><ymax>{1}</ymax></bndbox>"
    objects = (
        f"<object><name>{name}</name>{box.format(30 * n + 1, 30 * n + 20)}</object>" for n, name in enumerate(names)
    )
    (folder / f"{stem}.xml").write_text(f"<annotation>{''.join(objects)}</annotation>")


def holding(folder, text):
    return [
        file.name
        for file in folder.rglob("*")
        if text in file.name or (file.is_file() and text.encode() in file.read_bytes())
    ]


# The attack.


@pytest.mark.parametrize(
    ("model", "options", "wanted"),
    [(toy.Toy, {}, "ap-descent"), (toy.Toy, {"objective": "vanish"}, "apgd"), (mine.Oracle, {}, "guided")],
)
def test_the_default_attack_is_the_strongest_that_fits(model, options, wanted, run, make):
    assert [each["name"] for each in run(None, make(model()), **options)["attacks"]] == [wanted]


def test_a_weaker_attack_gives_no_robust_map_but_the_command_for_it(shell, pair, tmp_path):
    words = "evaluate", "--model", "toy:adapter", "--data", pair, "--eps", "1/255", "--out", tmp_path
    text = " ".join(shell(*words, "--attack", "pgd")[1].split())
    assert (
        "AP under pgd at 1/255" in text and "Robust mAP at" not in text and "--attack pgd --attack ap-descent" in text
    )
    assert "Robust mAP at 1/255" in shell(*words, "--attack", "pgd", "--attack", "ap-descent")[1]


def test_no_advice_follows_an_attack_that_leaves_nothing(run):
    assert "For the robust mAP" not in headlines(run("apgd", steps=4, eps="8/255").summary)[0].doubt


def test_without_y_an_attack_lowers_scores_that_are_all_under_a_half(make):
    model, (x, _) = toy.Toy(), toy.batch()
    model.model.head.bias.data[:2] -= 3
    detector = make(model)
    attacked = ProjectedGradientDescent(detector, eps=2 / 255, eps_step=0.5 / 255, max_iter=5, verbose=False).generate(
        x
    )
    before, after = ([each["scores"].max(initial=0) for each in detector.predict(z)] for z in (x, attacked))
    assert max(after) < min(before) and max(before) < 0.5


# Secrets.


@pytest.mark.parametrize(
    "text",
    [
        f"429 for url: https://service.invalid/m/1?api_key={KEY}",
        f"cannot reach https://me:{KEY}@service.invalid/detect",
        f"404 for https://service.invalid/{KEY}/detect",
        f"Max retries exceeded with url: /detect?k={KEY} (Caused by a timeout)",
        f"401, headers={{'X-Thing': '{KEY}', 'Accept': '*/*'}}",
        f"refused: Authorization: Bearer {KEY}",
        f'{{"x-api-key": "{KEY}"}}',
        f"Incorrect API key provided: {KEY}.",
        f"unknown sk-0123456789-{KEY}",
    ],
)
def test_an_error_keeps_its_start_and_loses_its_key(text):
    assert KEY not in public_error(text) and public_error(text)[:3] == text[:3]


def test_ordinary_errors_and_options_stay_readable():
    for text in ("KeyError: 'boxes'", "cannot decode images/000000397133_a_very_long_name.jpg: it is cut short"):
        assert public_error(text) == text
    assert public_spec("apgd:keep=objective,keypoints=3") == "apgd:keep=objective,keypoints=3"


class Denoiser:
    def __init__(self, account):
        self.account = account

    def __call__(self, images):
        return images


def with_account(images, account=None, api_key=None):
    return images


def attack_with_account(detector, images, targets, account=None):
    raise OSError(f"503 for url: https://service.invalid/?account={account}")


@pytest.mark.parametrize(
    "defense", [Denoiser(KEY), partial(with_account, account=KEY), f"test_defaults:with_account:api_key={KEY}"]
)
def test_no_key_reaches_a_run_folder(defense, run, make):
    detector = make(preprocessing_defences=[defense, "jpeg:quality=50"])
    results = run(
        partial(attack_with_account, account=KEY), detector, command=f"robust-det --defense x:y:api_key={KEY}"
    )
    assert results["attacks"][0]["failed"] and holding(results.path, KEY) == [] and KEY not in str(results)
    assert "quality=50" in results["settings"]["defenses"][1]


def test_no_key_reaches_a_plans_folder(shell, pair, tmp_path):
    body = f"version = 1\ndata = '{pair}'\nattacks = ['none']\nmodels = ['toy:adapter']\n"
    (tmp_path / "plan.toml").write_text(f"{body}defenses = ['test_defaults:with_account:api_key={KEY}']\n")
    assert shell("run", tmp_path / "plan.toml", "--out", tmp_path / "out")[0] == 0
    assert holding(tmp_path / "out", KEY) == []


@pytest.mark.slow
@pytest.mark.parametrize(("given", "seen"), [(None, "1"), ("0", "0")])
def test_onnx_runtimes_telemetry_is_off_unless_the_user_has_chosen(given, seen, tmp_path):
    (tmp_path / "onnxruntime.py").write_text(
        "import os\nprint(os.environ['ORT_DISABLE_TELEMETRY'], flush=True)\nos._exit(0)"
    )
    variables = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    variables |= {"ORT_DISABLE_TELEMETRY": given} if given else {}
    code = "import robust_det; robust_det.RobustDetector('model.onnx')"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.stdout.strip() == seen, done.stderr


@pytest.mark.parametrize(
    "line",
    [
        "activation: open('touched', 'w') and nn.SiLU()\nbackbone: [[-1, 1, Conv, [16, 3, 2]]]",
        "backbone: [[-1, 1, Path, [touched]]]",
    ],
)
def test_a_yolo_yaml_runs_no_code(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("theirs.yaml").write_text(f"nc: 2\n{line}\nhead: [[[0], 1, Detect, [nc]]]\n")
    with pytest.raises(ValueError, match="may only name layers"):
        RobustDetector("theirs.yaml", weights=None)
    assert not Path("touched").exists()


def test_a_comparison_replaces_no_page(run, shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("comparison.html").write_text("mine")
    assert "comparison-2.html" in shell("report", run("none").path, run("none").path)[1]
    assert Path("comparison.html").read_text() == "mine"


# Counts.


def test_precision_and_recall_have_no_cap(run, tmp_path):
    grid = [[20 * i, 20 * j, 20 * i + 15, 20 * j + 15] for i in range(15) for j in range(15)]
    data = coco(tmp_path, ["seed"], [(0, [*box[:2], 15, 15]) for box in grid[:120]], side=300)
    point = run("none", answering(grid, [0] * 225, ["seed"]), data)["clean_details"]["operating_point"]
    assert (point["precision"], point["recall"], point["false_alarms"]) == (pytest.approx(120 / 225), 1, 105)


def test_one_detection_finds_one_object_as_in_coco():
    random = np.random.default_rng(0)
    for _ in range(50):
        corners = random.uniform(0, 12, (12, 2))
        every = Instances.from_arrays(
            np.hstack([corners, corners + 20]), random.integers(2, size=12), random.random(12)
        )
        found, truth = every[:5], Instances(every.boxes[5:], every.labels[5:])
        hits = int(((match(found, truth) & 1) * (found.scores >= 0.3)).sum())
        assert found_objects(found, truth, 0.3).sum() == changes_at(0.3, found, found, truth).counts()["kept"] == hits


def test_a_label_past_the_edge_is_scored_as_it_is(run, shell, tmp_path):
    data = coco(tmp_path, ["person"], [(0, [-16, 8, 40, 40])])
    results = run("none", answering([[-16, 8, 24, 48]], [0], ["person"]), data)
    scored = shell("score", "--data", data, "--detections", results.path / "detections/clean.json", "--json")[1]
    assert results["clean"]["AP"] == pytest.approx(1) == json.loads(scored.splitlines()[0])["AP"]


@pytest.mark.parametrize(
    ("lists", "precision"),
    [
        ({"neg_category_ids": []}, 1 / 2),
        ({"neg_category_ids": [2]}, 1 / 3),
        ({"neg_category_ids": [], "not_exhaustive_category_ids": [1]}, 1),
    ],
)
def test_lvis_counts_false_positives_of_verified_classes_alone(lists, precision, run, tmp_path):
    data = coco(tmp_path, ["cat", "dog"], [(0, [0, 0, 20, 20])], **lists)
    detector = answering([[0, 0, 20, 20], [30, 30, 50, 50], [30, 0, 50, 20]], [0, 0, 1], ["cat", "dog"])
    results = run("none", detector, data)
    assert results["clean_details"]["operating_point"]["precision"] == pytest.approx(precision)


def test_open_images_is_scored_by_its_image_level_labels_and_not_without(run, tmp_path):
    for name in "ab":
        Image.new("RGB", (64, 64), "grey").save(tmp_path / f"{name}.jpg")
    (tmp_path / "class-descriptions.csv").write_text("/m/01,Cat\n/m/02,Dog\n")
    rows = "ImageID,LabelName,XMin,XMax,YMin,YMax\na,/m/01,0.125,0.375,0.125,0.375\nb,/m/02,0.5,0.75,0.5,0.75\n"
    (data := tmp_path / "bbox.csv").write_text(rows)
    detector = answering([[8, 8, 24, 24], [32, 32, 48, 48]], ["Cat", "Dog"], ["Cat", "Dog"])
    with pytest.raises(ValueError, match="imagelabels"):
        run("none", detector, data)
    (tmp_path / "imagelabels.csv").write_text("ImageID,Source,LabelName,Confidence\na,verification,/m/02,0\n")
    assert run("none", detector, data)["clean_details"]["operating_point"]["precision"] == pytest.approx(2 / 3)


# The data.


def yolo_splits(folder):
    for split in ("train", "val", "test"):
        (folder / split).mkdir()
        Image.new("RGB", (64, 64)).save(folder / split / f"{split}.png")
        (folder / split / f"{split}.txt").write_text("0 0.5 0.5 0.25 0.25\n")
    (folder / "data.yaml").write_text("train: train\nval: val\ntest: test\nnames: [crate]\n")


def voc_folders(folder):
    for split in ("train", "val", "test"):
        voc(folder / split.replace("val", "valid"), split, ["crate"])


def voc_lists(folder):
    (folder / "ImageSets/Main").mkdir(parents=True)
    for split in ("train", "val", "test"):
        voc(folder / "Annotations", split, ["crate"])
        (folder / f"ImageSets/Main/{split}.txt").write_text(split)


def coco_files(folder):
    for split in ("train", "val", "test"):
        coco(folder / split, ["crate"], [(0, [1, 1, 9, 9])], file_name=f"{split}.png")
        (folder / split / "a.png").rename(folder / split / f"{split}.png")


def csv_column(folder):
    rows = ["filename,class,xmin,ymin,xmax,ymax,split"]
    for split in ("train", "val", "test"):
        Image.new("RGB", (64, 64)).save(folder / f"{split}.png")
        rows.append(f"{split}.png,crate,1,1,9,9,{split}")
    (folder / "labels.csv").write_text("\n".join(rows))


@pytest.mark.parametrize("write", [yolo_splits, voc_folders, voc_lists, coco_files, csv_column])
def test_one_split_is_read(write, tmp_path):
    write(tmp_path)
    for options, wanted in (({}, "val"), ({"split": "test"}, "test"), ({"default_split": "train"}, "train")):
        assert [each.path.stem for each in load_dataset(tmp_path, **options).samples] == [wanted]
    assert "left out; --split chooses" in load_dataset(tmp_path).summary()


def test_an_exact_class_name_matches_first(run, tmp_path):
    voc(tmp_path, "a", ["K", "k"])
    boxes = [[0, 0, 20, 20], [30, 30, 50, 50]]
    aps = [run("none", answering(boxes, labels, ["K", "k"]), tmp_path)["clean"]["AP"] for labels in ([0, 1], [0, 0])]
    assert aps == pytest.approx([1, 0.5])
    with pytest.raises(ValueError, match="differ only in case"):
        run("none", answering(boxes, [0, 0], ["k"]), tmp_path)
    voc(tmp_path, "a", ["Car", "car"])
    assert run("none", answering(boxes, [0, 0], ["car"]), tmp_path)["clean"]["AP"] == pytest.approx(1)


def test_a_gate_fails_while_a_class_is_left_out_unasked(run, make):
    options = {"detector": make(toy.Toy(classes=["red", "other"])), "gates": [{"metric": "AP", "at_least": 0.1}]}
    assert "no class for green" in run("none", **options).shortfalls(None)[0]
    assert run("none", label_map={"green": None}, **options).shortfalls(None) == []
    with pytest.raises(ValueError, match="--label-map green=greens"):
        run("none", make(toy.Toy(classes=["red", "greens"])))


def test_no_order_is_guessed_for_labels_without_a_list_of_classes(run, make, tmp_path):
    voc(tmp_path, "a", ["red", "green"])
    with pytest.raises(ValueError, match="--classes"):
        run("none", make(toy.Toy(classes=3)), tmp_path)


# Weights.


def without_eps():
    norm, adapter = FrozenBatchNorm2d(4, eps=0.0), toy.Toy()
    norm.running_var.fill_(1e-7)
    norm.weight.fill_(1e-7**0.5)
    adapter.model.head = nn.Sequential(adapter.model.head, norm)
    return adapter


@pytest.mark.parametrize("eps", [0.0, 1e-5])
def test_trained_weights_answer_alike_under_either_eps(eps, make, pair, tmp_path):
    detector, (x, _), fresh = make(without_eps()), toy.batch(1), without_eps()
    weights = train(
        detector, pair, method="plain", epochs=1, learning_rate=1e-9, precision="fp32", out=tmp_path, progress=False
    )
    fresh.model.head[1].eps = eps
    fresh.model.load_state_dict(load_file(weights))
    for each in (detector, make(fresh)):
        np.testing.assert_allclose(each.predict(x)[0]["scores"], make().predict(x)[0]["scores"], atol=1e-3)


def test_a_bare_state_dict_says_what_was_assumed(tmp_path):
    name = "ssdlite320_mobilenet_v3_large"
    torch.save(get_model(name, weights=None, weights_backbone=None, num_classes=3).state_dict(), tmp_path / "a.pt")
    (note,) = RobustDetector(name, weights=tmp_path / "a.pt").detector.adapter.notes
    assert "320x320" in note and "module:factory" in note
