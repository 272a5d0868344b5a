import json
from functools import partial

import numpy as np
import pytest
import torch
from robust_det import evaluate
from robust_det.attacks import APGD, APDescent, Prices
from torchvision.ops import nms

import toy
import zoo


def run(detector, data, out, attacks="ap-descent", **options):
    return evaluate(detector, data, attacks=attacks, out=out, progress=False, **{"eps": "1/255"} | options)["attacks"]


@pytest.mark.slow
def test_it_leaves_less_than_apgd_where_most_hits_survive(detector, squares, tmp_path):
    ours, apgd = run(detector, squares, tmp_path, ["ap-descent", "apgd"], steps=10)
    assert ours["metrics"]["AP"] < apgd["metrics"]["AP"] - 0.01
    assert not ours["faults"]


@pytest.mark.slow
@pytest.mark.parametrize("steps", [1, 5, 31])
def test_steps_count_the_gradients_of_all_rounds(make, squares, tmp_path, steps):
    taken = []
    detector = make(toy.Toy(lambda x: taken.append(x.requires_grad) or x))
    APDescent(detector, 1 / 255, steps=steps).generate(*toy.batch(1))
    assert sum(taken) == steps
    assert run(detector, squares, tmp_path, steps=steps, limit=2)[0]["gradients"] == 2 * steps


@pytest.mark.slow
def test_order_batches_and_interruptions_change_nothing(make, squares, tmp_path):
    (wanted,) = run(make(batch_size=1), squares, tmp_path / "a", steps=6)
    document = json.loads(squares.read_text())
    document["images"].reverse()
    for image in document["images"]:
        image["file_name"] = str(squares.parent / image["file_name"])
    (tmp_path / "reversed.json").write_text(json.dumps(document))
    (other,) = run(make(batch_size=3), tmp_path / "reversed.json", tmp_path / "b", steps=6)
    assert other["metrics"] == pytest.approx(wanted["metrics"])
    (records,) = (tmp_path / "a").glob("records/*")
    records.write_text("".join(records.read_text().splitlines(True)[:19]))  # into the second round
    assert run(make(batch_size=1), squares, tmp_path / "a", steps=6)[0]["metrics"] == wanted["metrics"]


def test_a_transfer_run_owes_nothing_to_the_scored_model(make, squares, tmp_path):
    pictures = []
    for name, scored in (("sound", toy.Toy()), ("blind", toy.Toy(lambda x: x.flip(1)))):
        run(make(scored), squares, tmp_path / name, source=make(), steps=5, limit=3, save_images=True)
        pictures.append([path.read_bytes() for path in sorted((tmp_path / name).glob("images/ap-descent/*"))])
    assert pictures[0] == pictures[1] and len(pictures[0]) == 3


def test_generate_prices_each_image_alone_unless_it_is_given_prices(make):
    detector, (x, y) = make(batch_size=3), toy.batch(3)
    attack = APDescent(detector, 2 / 255, steps=5)
    together = attack.generate(x, y)
    assert np.mean(attack.generate(x[1:2], y[1:2])[0] == together[1]) > 0.99
    only_red = Prices.from_predictions(detector.predict(x[:1]), [{"boxes": [[0, 0, 16, 16]], "labels": [0]}])
    attacked = attack.generate(x, y, prices=only_red)
    assert np.array_equal(attacked[:, 1], x[:, 1]) and not np.array_equal(together[:, 1], x[:, 1])  # green is free
    with pytest.raises(ValueError, match="from_predictions"):
        attack.generate(x, y, prices=[1])


def test_an_empty_image_gains_false_boxes_but_not_inside_a_crowd(detector, tmp_path):
    x, y = toy.batch(2)
    grey = torch.full((3, 48, 64), 128 / 255)
    crowd = {"boxes": [[0, 0, 64, 48]] * 2, "labels": [0, 1], "iscrowd": [1, 1]}
    data = [*zip(torch.tensor(x), y, strict=True), (grey, {"boxes": [], "labels": []}), (grey, crowd)]
    (entry,) = run(detector, data, tmp_path, eps="5/255", steps=10)
    found = json.loads((tmp_path / entry["detections"]).read_text())
    empty, crowded = (sum(each["image_id"] == image and each["score"] > 0.3 for each in found) for image in (2, 3))
    assert empty > 2 and crowded == 0 and not entry["failed"]


@pytest.mark.parametrize("kind", [APDescent, partial(APGD, objective="vanish")])
def test_early_stop_saves_gradients_on_a_lost_image_and_keeps_each_result_its_own(make, kind):
    x, y = toy.batch(2)
    x[:, :2] += (
        (x[:, :2] > 134 / 255) * np.float32([-5, 40])[:, None, None, None] / 255
    )  # faint, and too strong to lose
    taken = []
    detector = make(toy.Toy(lambda x: taken.append(x.requires_grad) or x), batch_size=2)
    attack = kind(detector, 1 / 255, steps=20, early_stop=True)
    alone = attack.generate(x[:1], y[:1])
    assert sum(taken) < 12
    taken.clear()
    assert np.mean(attack.generate(x, y)[0] == alone[0]) > 0.99
    assert sum(taken) >= 20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "eps"),
    [
        (zoo.small_faster_rcnn, "4/255"),
        (lambda: zoo.small_retinanet(81), "4/255"),
        (lambda: zoo.hugging_face_model("facebook/detr-resnet-50"), "32/255"),  # its random biases drown the image
        (lambda: zoo.yolo_model("yolo26n.pt"), "4/255"),
    ],
    ids=["two stages", "one stage", "no NMS", "YOLO"],
)
def test_every_kind_of_model_loses_its_own_detections(make, build, eps, tmp_path):
    detector, image = make(build()), zoo.photo()
    (found,) = detector.predict([image])
    large = np.flatnonzero((found["boxes"][:, 2:] - found["boxes"][:, :2] > 4).all(1))
    large = large[nms(*(torch.from_numpy(found[key][large]) for key in ("boxes", "scores")), 0.9)[:4].numpy()]
    data = [(image, {"boxes": found["boxes"][large], "labels": found["labels"][large]})]
    ours, noise = run(detector, data, tmp_path, ["ap-descent", "noise"], steps=4, eps=eps)
    assert ours["metrics"]["AP"] < noise["metrics"]["AP"] and not ours["failed"]
