"""Runs that score and attack masks and keypoints, against pycocotools."""

import base64
import gzip
import json

import numpy as np
import pytest
import shaped
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from robust_det import RobustDetector, evaluate
from robust_det.data import load_dataset
from robust_det.report import tables
from robust_det.report.browser import ImageBrowser
from robust_det.runs.folder import RunFolder

import toy

NAMES = {"segm": "mask", "keypoints": "keypoint"}


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    return shaped.write_coco(tmp_path_factory.mktemp("shaped"), 2)


@pytest.fixture(scope="module")
def results(labels, device, tmp_path_factory):
    gates = [{"metric": "mask_AP", "at_least": 0.3, "under": under} for under in ("clean", "attacks")]
    detector = RobustDetector(shaped.Shaped(), device=device)
    out = tmp_path_factory.mktemp("default")
    return evaluate(detector, labels, eps="1/255", out=out, gates=gates, save_images=True, progress=False)


def by_pycocotools(labels, detections, iou_type):
    truth = COCO(labels)
    scorer = COCOeval(truth, truth.loadRes(str(detections)), iou_type)
    scorer.params.kpt_oks_sigmas = np.array(shaped.SIGMAS)
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    return list(scorer.stats[:3])


@pytest.mark.parametrize("iou_type", NAMES)
@pytest.mark.parametrize("key", ["clean", "ap-descent"])
def test_figures_equal_pycocotools(results, labels, key, iou_type):
    metrics = results["clean"] if key == "clean" else results["attacks"][0]["metrics"]
    ours = [metrics[f"{NAMES[iou_type]}_{name}"] for name in ("AP", "AP50", "AP75")]
    theirs = by_pycocotools(labels, results.path / "detections" / f"{key}.{iou_type}.json", iou_type)
    assert ours == pytest.approx(theirs, abs=1e-9)


@pytest.mark.parametrize(("iou_type", "name"), NAMES.items())
def test_the_default_attack_takes_the_worst_of_an_attack_on_each_figure(results, iou_type, name):
    (row,) = results["attacks"]
    assert [member["iou_type"] for member in row["members"]] == ["bbox", "segm", "keypoints"]
    lowest = min(member["metrics"][f"{name}_AP"] for member in row["members"])
    assert row["metrics"][f"{name}_AP"] <= lowest < results["clean"][f"{name}_AP"] - 0.1
    assert row["shapes"][iou_type]["grade"] == "robust"
    assert f"Robust {name} AP at 1/255" in str(results)


def test_a_figure_is_robust_only_under_an_attack_on_it(results):
    on_boxes, on_masks, _ = results["attacks"][0]["members"]
    assert on_boxes["shapes"]["segm"]["limits"] == ["no attack on masks"]
    assert on_masks["limits"] == ["no attack on boxes"]


def test_gates_judge_the_mask_figure(results):
    values = [results["clean"]["mask_AP"], results["attacks"][0]["metrics"]["mask_AP"]]
    assert [gate["value"] for gate in results["gates"]] == values
    assert [gate["passed"] for gate in results["gates"]] == [value >= 0.3 for value in values]


def test_a_comparison_has_rows_for_masks_and_keypoints(results):
    comparison = results.compare(attacks=["clean", "ap-descent"], max_drop=0.01)
    rows = {row["iou_type"]: row for row in comparison["rows"]}
    assert rows["segm"]["a"] == pytest.approx(results["clean"]["mask_AP"])
    assert rows["keypoints"]["b"] == pytest.approx(results["attacks"][0]["metrics"]["keypoint_AP"])
    assert any(reason.startswith("mask AP") for reason in comparison["reasons"])


def test_the_reports_browser_has_an_outline_for_each_detection(results):
    clean_row = ImageBrowser(results.summary, RunFolder(results.path), results.path).data()["rows"][0]
    entry = json.loads(gzip.decompress(base64.b64decode(clean_row["entries"])))[0]
    assert [path.count("M") for path in entry["paths"]] == [4, 4]  # a mask and three keypoints


def test_saved_labels_score_as_the_originals_do(results, run, make):
    saved = results.path / "images" / "ap-descent-segm.json"
    again = run("none", make(shaped.Shaped()), saved, steps=None)
    assert again["clean"] == results["attacks"][0]["members"][1]["metrics"]


def test_boxes_only_gives_the_figures_of_a_model_without_shapes(run, make, labels):
    ours = run("ap-descent", make(shaped.Shaped()), labels, boxes_only=True)
    assert ours["attacks"][0]["metrics"] == run("ap-descent", data=labels)["attacks"][0]["metrics"]
    assert "Only this model's boxes are attacked and scored, not its masks." in ours["notes"]


def test_a_folder_that_was_begun_on_boxes_goes_on_so(run, make, labels):
    first = run("fgsm", make(shaped.Shaped()), labels, boxes_only=True)
    assert "mask_AP" not in run("ap-descent", make(shaped.Shaped()), labels, out=first.path)["clean"]


def test_a_function_in_torchvisions_convention_is_attacked(run, make, labels):
    detector = make(shaped.function, classes=toy.CLASSES)
    results = run("ap-descent:iou_type=segm", detector, labels, steps=4)
    assert results["attacks"][0]["metrics"]["mask_AP"] < results["clean"]["mask_AP"] / 2


def test_masks_of_another_size_are_not_scored(run, make, labels):
    def small_masks(image):
        detections = shaped.function(image)
        return detections | {"masks": detections["masks"][..., :28, :28]}

    results = run("none", make(small_masks, classes=toy.CLASSES), labels, steps=None)
    assert "mask_AP" not in results["clean"]
    assert any("do not have the size of the image" in note for note in results["notes"])


def test_another_skeleton_needs_its_sigmas(run, make, results, tmp_path):
    labels = shaped.write_coco(tmp_path, 2, sigmas=None)
    with pytest.raises(ValueError, match="--keypoint-sigmas"):
        run("fgsm", make(shaped.Shaped()), labels)
    with pytest.raises(ValueError, match="have 3 keypoints"):
        run("fgsm", make(shaped.Shaped()), labels, keypoint_sigmas="0.1,0.1")
    told = run("fgsm", make(shaped.Shaped()), labels, keypoint_sigmas="0.05,0.08,0.1")
    assert told["clean"]["keypoint_AP"] == results["clean"]["keypoint_AP"]


class Mirror(PreprocessorPyTorch):
    def forward(self, x, y=None):
        boxes = y[0]["boxes"].clone()
        boxes[:, [2, 0]] = x.shape[3] - y[0]["boxes"][:, [0, 2]]
        return x.flip(3), [y[0] | {"boxes": boxes}]


def test_whatever_moves_the_boxes_is_refused_before_any_work(run, make, labels, tmp_path):
    with pytest.raises(ValueError, match="spatial moves the boxes"):
        run("spatial", make(shaped.Shaped()), labels, out=tmp_path)
    with pytest.raises(ValueError, match="a preprocessor moves the boxes"):
        run("fgsm", make(shaped.Shaped(), preprocessing_defences=Mirror()), labels, out=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_what_needs_masks_is_refused_without_them(run):
    with pytest.raises(ValueError, match="needs labels with masks"):
        run("ap-descent:iou_type=segm")
    with pytest.raises(ValueError, match="a gate on keypoint_AP needs"):
        run("fgsm", gates=[{"metric": "keypoint_AP", "at_least": 0.1}])


@pytest.mark.parametrize("broken", [None, [[1, 2]], {"size": [9, 9], "counts": [81]}, {"counts": 1}, "x"])
def test_labels_with_a_missing_mask_are_read_without_masks(broken, tmp_path):
    path = shaped.write_coco(tmp_path, 1)
    document = json.loads(path.read_text())
    document["annotations"][0]["segmentation"] = broken
    path.write_text(json.dumps(document))
    assert not load_dataset(path).has("segm")


@pytest.mark.parametrize(
    ("config", "line", "wanted"),
    [
        ("", "0 0.25 0.5 0.5 0.5 0.5 1", {"segmentation": [[16, 24, 32, 24, 32, 48]]}),
        ("kpt_shape: [2, 3]", "0 0.5 0.5 1 1 0.25 0.5 2 0 0 0", {"keypoints": [16, 24, 2, 0, 0, 0], "sigmas": None}),
        (
            "kpt_shape: [1, 2]\nkpt_oks_sigmas: [0.1]",
            "0 0.5 0.5 1 1 0.25 0.5",
            {"keypoints": [16, 24, 2], "sigmas": (0.1,)},
        ),
    ],
)
def test_yolo_labels_are_read_in_pixels(config, line, wanted, tmp_path):
    toy.write_coco(tmp_path, 1).unlink()
    (tmp_path / "0.txt").write_text(line)
    (tmp_path / "data.yaml").write_text(f"names: [person]\n{config}")
    (shape,) = load_dataset(tmp_path / "data.yaml").samples[0].shapes
    assert {name: getattr(shape, name) for name in wanted} == wanted


def test_a_table_of_several_runs_has_their_mask_ap_and_their_gradients(results):
    table = tables.results_table({"one": results.summary, "other": results.summary})
    assert table.rows[0][table.header.index("mask AP")] == f"{100 * results['clean']['mask_AP']:.1f}"
    assert "gradients per image" in table.header
