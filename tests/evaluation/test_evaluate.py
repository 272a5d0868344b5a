import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from robust_det import evaluate
from robust_det.analysis.score_file import score_file
from robust_det.data import load_dataset
from robust_det.metrics.coco import NAMES
from torchvision.datasets import CocoDetection

import toy
import zoo


def test_results_json_and_coco_detections(detector, squares, tmp_path):
    evaluate(detector, squares, attacks=["fgsm", "apgd"], eps=["2/255", 4 / 255], steps=3, out=tmp_path)
    stored = json.loads((tmp_path / "results.json").read_text())
    assert (stored["format"], stored["images"], stored["boxes"], tuple(stored["clean"])) == (
        4,
        8,
        16,
        (*NAMES, "VOC07_AP50"),
    )
    assert stored["clean"]["AP50"] == 1 and stored["clean"]["APl"] is None
    assert len(stored["settings"]["weights_sha256"]) == 64 and stored["versions"]["torch"] in torch.__version__
    rows = [(entry["name"], entry["norm"], round(entry["eps"] * 255)) for entry in stored["attacks"]]
    assert rows == [("fgsm", "inf", 2), ("fgsm", "inf", 4), ("apgd", "inf", 2), ("apgd", "inf", 4)]
    for entry in stored["attacks"]:
        ap = entry["metrics"]["AP"]
        scored = score_file(load_dataset(squares), tmp_path / entry["detections"])[0]
        assert [scored[name] for name in NAMES] == pytest.approx([entry["metrics"][name] for name in NAMES])
        assert entry["interval"][0] <= ap <= entry["interval"][1]
        assert entry["retained"] == pytest.approx(ap / stored["clean"]["AP"])
        assert np.mean(list(entry["per_class"].values())) == pytest.approx(ap)
        assert entry["norms"]["linf"]["max"] == pytest.approx(entry["eps"], abs=1e-6)
    curve = stored["attacks"][2]["ap_by_step"]
    assert (len(curve), curve[0]) == (4, pytest.approx(stored["clean"]["AP"]))


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["pgd", "apgd", "auto", "spatial"])
def test_saved_pngs_score_exactly_what_was_reported(attack, detector, squares, tmp_path):
    first = evaluate(detector, squares, attacks=attack, eps="3/255", limit=4, save_images=True, out=tmp_path / "a")
    images = tmp_path / "a" / "images"
    data = images / "spatial.json" if attack == "spatial" else load_dataset(squares, images / attack, 4)
    again = evaluate(detector, data, attacks="none", out=tmp_path / "b")
    assert again["clean"] == first["attacks"][0]["metrics"] != first["clean"]


def test_batch_size_and_loaders_change_nothing(make, squares, tmp_path):
    options = {"attacks": ["pgd", "noise", "square:queries=5"], "eps": "3/255", "steps": 2}
    alone = evaluate(make(batch_size=1), squares, out=tmp_path / "a", **options)
    batched = evaluate(make(batch_size=3), squares, loaders=2, out=tmp_path / "b", **options)
    for one, other in zip(alone["attacks"], batched["attacks"], strict=True):
        assert one["metrics"] == pytest.approx(other["metrics"])


@pytest.mark.slow
def test_the_suite_leaves_no_more_than_its_best_member(detector, squares, tmp_path):
    (suite,) = evaluate(detector, squares, attacks="auto", eps="1/255", limit=4, out=tmp_path)["attacks"]
    assert suite["metrics"]["AP"] <= min(member["metrics"]["AP"] for member in suite["members"])
    assert sum(member["chosen"] for member in suite["members"]) == 4


def test_transfer_crafts_on_the_source_under_its_own_labels(make, detector, squares, tmp_path):
    swapped = toy.Toy(lambda images: images[:, [1, 0, 2]], classes=["green", "red"])
    blind = toy.Toy(lambda images: images.flip(1))
    left = []
    for name, source in (("alike", swapped), ("unlike", blind)):
        options = {"source": make(source), "attacks": "fgsm:objective=vanish", "eps": "4/255", "out": tmp_path / name}
        results = evaluate(detector, squares, **options)
        left.append(results["attacks"][0]["metrics"]["AP50"])
    assert left[0] == 0 and left[1] > 0.3 and "knows only" in str(results)


def test_the_resized_threat_model_perturbs_the_models_own_input(make, tmp_path):
    detector, data = make(zoo.small_retinanet()), [(zoo.photo(), zoo.target())]
    results = evaluate(detector, data, attacks="fgsm", eps="0.5/255", threat="resized", out=tmp_path / "a")
    assert results["attacks"][0]["norms"]["l2"]["max"] == pytest.approx(0.5 / 255 * (3 * 96 * 133) ** 0.5, rel=0.02)
    stored = evaluate(detector, data, attacks="none", out=tmp_path / "b")
    best = [json.loads((run.path / "detections/clean.json").read_text())[0] for run in (results, stored)]
    assert best[0]["bbox"] == pytest.approx(best[1]["bbox"], abs=0.02)
    with pytest.raises(ValueError, match="under one 8-bit level"):
        evaluate(detector, data, eps="0.5/255", out=tmp_path / "c")


def test_unlabelled_images_are_scored_against_the_model_and_marked(detector, squares, tmp_path):
    folder = shutil.copytree(squares.parent, tmp_path / "photos", ignore=shutil.ignore_patterns("*.json"))
    results = evaluate(detector, folder, eps="6/255", out=tmp_path / "run")
    assert results["clean"]["AP"] == 1 and results["attacks"][0]["metrics"]["AP"] < 0.05
    assert "No labels were used" in str(results)


def test_any_torch_dataset(detector, squares, tmp_path):
    wanted = evaluate(detector, squares, attacks="none", out=tmp_path / "a")["clean"]
    names = [None] * 6 + ["green", "red"]
    coco = evaluate(
        detector, CocoDetection(squares.parent, squares), data_classes=names, attacks="none", out=tmp_path / "b"
    )
    pairs = ((Image.fromarray(pixels), y) for pixels, y in (toy.scene(n, height=48 + 8 * (n % 2)) for n in range(8)))
    assert coco["clean"] == evaluate(detector, pairs, attacks="none", out=tmp_path / "c")["clean"] == wanted


def test_a_failing_image_is_shown_counted_as_lost_and_tried_again(make, squares, tmp_path):
    broken = True

    def fails_on_tall_images(images):
        if broken and images.requires_grad and images.shape[2] > 48:
            raise RuntimeError("no luck")
        return images

    options = {"attacks": "fgsm", "eps": "1/255", "out": tmp_path}
    detector = make(toy.Toy(fails_on_tall_images), batch_size=2)
    results = evaluate(detector, squares, **options)
    assert [each["image"] for each in results["attacks"][0]["failed"]] == ["1.png", "3.png", "5.png", "7.png"]
    assert results["attacks"][0]["metrics"]["AR100"] <= 0.6 and "RuntimeError: no luck" in " ".join(
        str(results).split()
    )
    broken = False
    assert evaluate(detector, squares, **options)["attacks"][0]["failed"] == []
