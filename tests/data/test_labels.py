import numpy as np
import pytest
from robust_det.data import Dataset, Sample
from robust_det.data.labels import coco_names, match_classes, read_classes, read_label_map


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
