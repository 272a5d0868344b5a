import json

import coco_oracle
import numpy as np
import pytest
from robust_det import RobustDetector, evaluate
from robust_det.analysis.score_file import score_file
from robust_det.data import load_dataset

import toy

CATEGORIES = (1, 2, 5, 9)


@pytest.fixture
def score(tmp_path):
    def run(document, detections, limit=None, **options):
        (tmp_path / "truth.json").write_text(json.dumps(document))
        (tmp_path / "found.json").write_text(json.dumps(detections))
        dataset = load_dataset(tmp_path / "truth.json", with_images=False).head(limit)
        figures, notes = score_file(dataset, tmp_path / "found.json", limit is not None, **options)
        return figures, [note for note in notes if "not COCO's 100" not in note]

    return run


def labels(images=6, each=1):
    """`each` objects of every category in every image, none on another."""
    objects = [
        {"image_id": image, "category_id": category, "bbox": [20 * column + 30, 20 * row, 10, 10]}
        for image in range(images)
        for row, category in enumerate(CATEGORIES, 1)
        for column in range(each)
    ]
    return {
        "images": [{"id": image, "file_name": f"{image}.jpg"} for image in range(images)],
        "categories": [{"id": category, "name": f"class {category}"} for category in CATEGORIES],
        "annotations": [each | {"id": number} for number, each in enumerate(objects, 1)],
    }


def perfect(document):
    return [each | {"score": 0.9} for each in document["annotations"]]


def test_the_figures_are_pycocotools_whatever_the_order_of_the_images(score):
    images = coco_oracle.random_images(2)
    found, truth = map(coco_oracle.document, zip(*images, strict=True))
    truth["images"].reverse()
    assert score(truth, found["annotations"])[0] == pytest.approx(coco_oracle.figures(images))


def test_a_sound_file_has_no_note_even_if_its_detector_is_weak(score):
    document = labels(images=20, each=3)
    assert score(document, perfect(document))[1] == []
    random = np.random.default_rng(0)
    weak = perfect(document)
    for each in weak:
        each["bbox"] = (each["bbox"] + random.integers(-3, 4, 4)).tolist()
    figures, notes = score(document, weak)
    assert (figures["AP"] < 0.1, notes) == (True, [])


def test_more_objects_than_the_cap(score):
    document = labels(images=1, each=200)
    figures, [note] = score(document, perfect(document))
    assert figures["AR100"] == 0.5
    assert "--max-detections to 200" in note
    figures, notes = score(document, perfect(document), max_detections=200)
    assert (figures["AP"], notes) == (1, [])


def test_cut_detections_are_named_only_where_they_matter(score):
    document = labels(images=1)
    false = [each | {"bbox": [500, 500, 9, 9]} for each in perfect(document)] * 3
    below = [each | {"score": 0.1} for each in false]
    assert score(document, perfect(document) + below, max_detections=3)[1] == []
    above = [each | {"score": 1.0} for each in false]
    figures, [note] = score(document, perfect(document) + above, max_detections=3)
    assert figures["AP"] == 0
    assert "--max-detections" in note and "0.250" in note


def test_detections_of_part_of_the_images(score):
    document, part = labels(images=6), perfect(labels(images=3))
    figures, [note] = score(document, part)
    assert figures["AR100"] == 0.5
    assert "3 of the 6" in note and "--limit 3" in note
    figures, notes = score(document, perfect(document), limit=3)
    assert (figures["AP"], notes) == (1, [])


def test_no_detections_score_zero(score):
    figures, [note] = score(labels(), [])
    assert figures["AP"] == 0
    assert "0 of the 6" in note


def test_categories_that_the_data_lacks(score):
    found = perfect(labels())
    figures, [note] = score(labels(), [*found, found[0] | {"category_id": 77}])
    assert figures["AP"] == 1
    assert "77" in note


@pytest.mark.parametrize(
    ("renumber", "words"),
    [
        (lambda category: category - 1, "off by one, too low"),
        (lambda category: category + 1, "off by one, too high"),
        (CATEGORIES.index, "list of classes, from 0"),
        (lambda category: CATEGORIES.index(category) + 1, "list of classes, from 1"),
        ({1: 9, 9: 1, 2: 2, 5: 5}.get, "another export's, with 1 for class 9, 9 for class 1"),
    ],
)
def test_another_numbering_is_refused(score, renumber, words):
    found = [each | {"category_id": renumber(each["category_id"])} for each in perfect(labels())]
    with pytest.raises(ValueError, match=words):
        score(labels(), found)


@pytest.mark.parametrize(
    ("rewrite", "words"),
    [
        (lambda x, y, w, h: [x, y, x + w, y + h], "xyxy"),
        (lambda x, y, w, h: [x + w / 2, y + h / 2, w, h], "cxcywh"),
    ],
)
def test_another_layout_of_the_boxes_is_refused(score, rewrite, words):
    found = [each | {"bbox": rewrite(*each["bbox"])} for each in perfect(labels())]
    with pytest.raises(ValueError, match=f"its boxes look like .*{words}"):
        score(labels(), found)


def test_labels_with_corners_are_refused_though_they_state_no_size(score):
    document = labels()
    for annotation in document["annotations"]:
        x, y, width, height = annotation["bbox"]
        annotation["bbox"] = [x, y, x + width, y + height]
    with pytest.raises(ValueError, match=r"the labels' boxes look like .*xyxy"):
        score(document, perfect(labels()))


def test_inverted_boxes_are_named(score):
    found = perfect(labels())
    assert "negative width" in score(labels(), [*found, found[0] | {"bbox": [9, 9, -5, 5]}])[1][0]


@pytest.fixture
def score_unnumbered(tmp_path):
    """Score perfect detections of a zebra, an ant and a moth against labels that only name them."""

    def run(ids, **options):
        rows = [f"a.png,{name},{20 * n},0,{20 * n + 9},9" for n, name in enumerate(["zebra", "ant", "moth"])]
        (tmp_path / "labels.csv").write_text("\n".join(["filename,class,xmin,ymin,xmax,ymax", *rows]))
        found = [{"image_id": "a", "category_id": key, "bbox": [20 * n, 0, 9, 9], "score": 1} for n, key in ids.items()]
        (tmp_path / "found.json").write_text(json.dumps(found))
        dataset = load_dataset(tmp_path / "labels.csv", with_images=False)
        return score_file(dataset, tmp_path / "found.json", **options)[0]["AP"]

    return run


def test_no_order_is_guessed_where_the_labels_have_none(score_unnumbered):
    with pytest.raises(ValueError, match=r"does not number its classes.*--classes"):
        score_unnumbered({0: 1, 1: 2, 2: 3})


@pytest.mark.parametrize("first", [0, 1])
def test_the_users_order_may_count_from_0_or_1(score_unnumbered, first):
    assert score_unnumbered({n: n + first for n in range(3)}, classes="Zebra,ant,moth") == 1
    assert score_unnumbered({1: 1 + first}, classes="Zebra,ant,moth") == pytest.approx(1 / 3)


def test_a_category_may_be_a_name(score_unnumbered):
    assert score_unnumbered({0: "zebra", 1: "Ant", 2: "moth"}) == 1


def test_the_users_order_must_have_every_class(score_unnumbered):
    with pytest.raises(ValueError, match="lacks the data's moth"):
        score_unnumbered({0: 1}, classes="zebra,ant,mouth")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"bbox": [0.1, 0.2, 0.5, 0.5]}, "fractions"),
        ({"bbox": [0, 0, float("nan"), 5]}, "detection 0: a value in bbox is 'nan'"),
        ({"score": float("nan")}, "detection 0: score is 'nan'"),
        ({"image_id": 99}, "image_id 99 is not in"),
    ],
)
def test_refusals(score, change, words):
    with pytest.raises(ValueError, match=words):
        score(labels(), [perfect(labels())[0] | change])


def test_a_limit_does_not_hide_that_the_file_is_of_other_images(score):
    with pytest.raises(ValueError, match="no image_id in it"):
        score(labels(), [perfect(labels())[0] | {"image_id": 99}], limit=3)


def test_a_runs_own_file_needs_no_order_even_if_its_classes_are_swapped(tmp_path):
    document = json.loads(toy.write_coco(tmp_path, 4).read_text())
    rows = ["filename,class,xmin,ymin,xmax,ymax"]
    for annotation in document["annotations"]:
        x, y, width, height = annotation["bbox"]
        name = toy.CLASSES[7 - annotation["category_id"]]
        rows.append(f"{annotation['image_id'] - 100}.png,{name},{x},{y},{x + width},{y + height}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    dataset = load_dataset(tmp_path / "labels.csv")
    for name, classes in {"right": toy.CLASSES, "swapped": toy.CLASSES[::-1]}.items():
        detector = RobustDetector(toy.Toy(classes=classes))
        results = evaluate(detector, dataset, attacks="none", out=tmp_path / name, progress=False)
        figures, _ = score_file(dataset, results.path / "detections/clean.json")
        assert figures["AP"] == pytest.approx(results["clean"]["AP"])
