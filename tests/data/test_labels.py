import json
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from robust_det.data import Dataset, Sample, load_dataset
from robust_det.data.discover import as_dataset
from robust_det.data.labels import coco_names, match_classes, read_classes, read_label_map
from robust_det.runs.truth import Truth


def data(*classes):
    count = len(classes)
    sample = Sample(1, "a", 9, 9, np.ones((count, 4)), np.arange(count), np.zeros(count, bool), np.ones(count), count)
    return Dataset("data", [sample], list(classes), {n + 13: n for n in range(count)})


def test_by_name_whatever_the_case_or_vocs_spelling():
    match = match_classes(data("Person", "aeroplane", "diningtable", "tvmonitor", "unicorn"), coco_names(), range(91))
    assert match.labels == [1, 5, 67, 72, None]
    assert "unicorn (1)" in match.notes[0]


def test_no_match_stops_and_points_to_the_label_map():
    with pytest.raises(ValueError, match=r"\(human, auto\).*--label-map"):
        match_classes(data("human", "auto"), coco_names(), range(91))
    assert match_classes(
        data("human", "auto"), coco_names(), range(91), read_label_map("Human=person,auto=")
    ).labels == [1, None]
    with pytest.raises(ValueError, match="gives 'persn'"):
        match_classes(data("human"), coco_names(), range(91), {"human": "persn"})


def test_a_checkpoint_without_names_takes_the_datas_only_where_the_count_fits():
    match = match_classes(data("cell", "platelet"), None, range(1, 3))
    assert match.labels == [1, 2] and "1 = cell, 2 = platelet" in match.notes[0]
    with pytest.raises(ValueError, match="--classes"):
        match_classes(data("cell", "platelet"), None, range(1, 5))


def test_names_and_maps_from_files(tmp_path):
    (tmp_path / "classes.txt").write_text("a b\r\nc\r\n\r\n", "utf-16")
    (tmp_path / "map.yaml").write_text("human: person\n")
    assert read_classes(str(tmp_path / "classes.txt")) == read_classes("a b, c") == ["a b", "c"]
    assert read_label_map(str(tmp_path / "map.yaml")) == {"human": "person"}


def test_an_empty_place_keeps_its_label_and_a_bare_name_is_refused():
    assert read_classes("a,,b,") == ["a", None, "b"]
    with pytest.raises(ValueError, match="'auto' without"):
        read_label_map("human=person,auto")


@pytest.fixture
def coco(tmp_path):
    """Categories numbered from 0, and one image for each of the used ids."""

    def coco(names, used, limit=None):
        document = {
            "images": [{"id": n, "file_name": f"{n}.jpg", "width": 9, "height": 9} for n in used],
            "annotations": [{"image_id": n, "category_id": n, "bbox": [0.1, 2, 3.3, 4]} for n in used],
            "categories": [{"id": n, "name": name} for n, name in enumerate(names)],
        }
        (tmp_path / "a.json").write_text(json.dumps(document))
        return load_dataset(tmp_path / "a.json", limit=limit, with_images=False)

    return coco


@pytest.mark.parametrize("project", ["hard hat", "Hard Hat", "hard-hat", "cap", "safety"])
@pytest.mark.parametrize("model", ["roboflow's", "background", "unnamed"])
def test_roboflows_project_category_changes_no_label_and_no_id(coco, project, model):
    dataset = coco([project, "cap", "hard hat"], [1, 2])
    names = {"roboflow's": [project, "cap", "hard hat"], "background": [None, "cap", "hard hat"]}.get(model)
    match = match_classes(dataset, names, range(3))
    truth = Truth.of(dataset, match)
    assert [image.labels for image in truth.images] == [[1], [2]]
    assert {each.label: each.id for each in truth.categories if each.label} == {1: 1, 2: 2}
    assert bool(match.assumed) == (names is None) and not match.left_out


def test_the_numbering_does_not_depend_on_the_limit(coco):
    dataset = coco(["cat", "dog"], [1, 0], limit=1)
    assert match_classes(dataset, None, range(1, 3)).labels == [1, 2]
    with pytest.raises(ValueError, match="--classes"):
        match_classes(dataset, None, range(1, 2))


def test_a_name_that_the_model_has_twice():
    match = match_classes(data("crane"), ["crane", "crane"], range(2))
    assert match.labels == [1] and "label 1" in match.assumed
    with pytest.raises(ValueError, match="labels 1, 2 have one name"):
        match_classes(data("crane"), [None, "crane", "crane"], range(3))
    assert match_classes(data("crane"), [None, "crane", "crane"], range(3), {"crane": "2"}).labels == [2]


def pairs(labels, classes=None):
    target = {"boxes": [[1, 1, 5, 5]] * len(labels), "labels": labels}
    return as_dataset([(np.zeros((8, 8, 3), np.uint8), target)], None, classes)


def test_a_class_that_the_pairs_lack_keeps_its_place():
    dataset = pairs([1, 3], [None, "a", "b", "c"])
    assert match_classes(dataset, None, range(1, 4)).labels == [1, 3]
    with pytest.raises(ValueError, match="--classes"):
        match_classes(dataset, None, range(1, 3))


def test_pairs_without_names_take_a_label_map_and_no_background_label():
    names = [None, "cat", "dog"]
    assert "model's own" in match_classes(pairs([1, 2]), names, range(3)).assumed
    for label_map in ({"1": "dog", 7: None}, {"cat": 2, "7": ""}):
        match = match_classes(pairs([1, 2, 7]), names, range(3), label_map)
        assert (match.labels, match.left_out) == ([2, 2, None], {"7": 1})
    with pytest.raises(ValueError, match="label 0, which is none of the model's"):
        match_classes(pairs([0, 1]), names, range(3))


def test_targets_have_the_models_labels(caplog):
    detector = SimpleNamespace(classes=coco_names(), labels=range(1, 91))
    target = load_dataset().targets(detector, {"spoon": None})[1]
    assert target["labels"].tolist() == [47, 67] and target["iscrowd"].tolist() == [False, False]
    assert target["boxes"][0].tolist() == [172, 18, 411, 285] and target["boxes"].dtype == np.float32
    assert "Left out 1 box of" in caplog.text and "spoon (1)" in caplog.text


def test_crowds_are_apart_from_the_objects():
    dataset = data("cat", "unicorn", "dog")
    dataset.samples[0].crowd[0] = True
    objects = dataset.objects(0, match_classes(dataset, coco_names(), range(91)))
    assert (objects.boxes.tolist(), objects.labels.tolist(), objects.areas.tolist()) == ([[1, 1, 2, 2]], [18], [1])
    assert objects.crowd_labels.tolist() == [17]


def test_the_stored_truth_keeps_its_form_and_the_files_numbers(coco):
    dataset = coco(["cat"], [0])
    assert json.dumps(msgspec.to_builtins(Truth.of(dataset, match_classes(dataset, [None, "cat"], range(2))))) == (
        '{"model_classes": [null, "cat"], "categories": [{"label": 1, "id": 0, "name": "cat"}], "images": '
        '[{"id": 0, "name": "0.jpg", "png": "0.png", "width": 9, "height": 9, "boxes": [[0.1, 2.0, 3.3, 4.0]], '
        '"labels": [1], "crowd": [false], "areas": [13.2]}]}'
    )


def test_a_minus_is_part_of_a_name_unless_it_joins_two_words():
    names = ["+", "-", "AB", "AB-", "hard hat"]
    assert match_classes(data("-", "+", "ab-", "Hard-Hat"), names, range(5)).labels == [1, 0, 3, 4]
