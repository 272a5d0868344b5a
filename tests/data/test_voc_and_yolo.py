import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from robust_det.data import load_dataset

WIDTH, HEIGHT = 64, 48
BOXES = st.lists(
    st.tuples(st.integers(0, 30), st.integers(0, 20), st.integers(1, 34), st.integers(1, 28), st.integers(0, 1)),
    min_size=1,
    max_size=4,
)
SAVED = {"encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), "newline": st.sampled_from(["\n", "\r\n"])}


def write(folder, files, **saved):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (WIDTH, HEIGHT)).save(folder / name)
        else:
            (folder / name).write_text(content, **saved)
    return folder


def voc(objects, filename="a.jpg", size=f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"):
    declaration = '<?xml version="1.0" encoding="utf-8"?>'
    return f"{declaration}\n<annotation>\n<filename>{filename}</filename>{size}{objects}</annotation>"


def voc_object(x, y, width, height, difficult):
    corners = f"<xmin>{x + 1}</xmin><ymin> {y + 1}.0 </ymin><xmax>{x + width}</xmax><ymax>{y + height}</ymax>"
    part = f"<part><name>head</name><bndbox>{corners}</bndbox></part>"
    return f"<object>\n<name>dog</name>{part}<difficult>{difficult}</difficult><bndbox>{corners}</bndbox></object>"


@given(
    boxes=BOXES, filename=st.sampled_from(["a.jpg", "a", "stale.jpg", "D:\\set\\a.JPG"]), sized=st.booleans(), **SAVED
)
def test_voc(tmp_path_factory, boxes, filename, sized, encoding, newline):
    xml = voc("".join(voc_object(*box) for box in boxes), filename, **({} if sized else {"size": ""}))
    files = {"Annotations/a.xml": xml, "JPEGImages/a.jpg": None}
    dataset = load_dataset(write(tmp_path_factory.mktemp("voc"), files, encoding=encoding, newline=newline))
    assert dataset.classes == ["dog"]
    assert np.column_stack([dataset.samples[0].boxes, dataset.samples[0].crowd]).tolist() == [
        list(box) for box in boxes
    ]


def test_a_voc_split(tmp_path):
    files = {f"Annotations/{name}.xml": voc(voc_object(1, 1, 5, 5, 0), f"{name}.jpg") for name in "ab"}
    write(tmp_path, files | {"JPEGImages/b.jpg": None, "ImageSets/Main/val.txt": "b\n"})
    assert [sample.name for sample in load_dataset(tmp_path / "ImageSets/Main/val.txt").samples] == ["b.jpg"]


@pytest.mark.parametrize(
    ("xml", "cause"),
    [
        ('<!DOCTYPE a [<!ENTITY e "x">]><annotation>&e;</annotation>', "entities"),
        ("<annotation><object>", "not valid XML"),
        ("<annotation>" + "<a>" * 300 + "</a>" * 300 + "</annotation>", "Excessive depth"),
        (voc("<object><name>dog</name></object>"), "object 1: <xmin>"),
    ],
    ids=["entities", "cut", "deep", "no box"],
)
def test_bad_xml(tmp_path, xml, cause):
    with pytest.raises(ValueError, match=rf"a\.xml: .*{cause}"):
        load_dataset(write(tmp_path, {"a.xml": xml, "a.jpg": None}))


@given(
    boxes=BOXES,
    polygons=st.booleans(),
    names=st.sampled_from(["names: [no, '007']", "nc: 2\nnames:\n  1: 007\n  0: no"]),
    place=st.sampled_from(
        ["val: val/images", "val: ../val/images", "path: C:\\far\\away\nval: val\\images", "val: list.txt"]
    ),
    **SAVED,
)
def test_yolo(tmp_path_factory, boxes, polygons, names, place, encoding, newline):
    lines = []
    for x, y, w, h, label in boxes:
        points = [x, y, x + w, y + h / 2, x + w / 2, y + h] if polygons else [x + w / 2, y + h / 2, w, h]
        lines.append(" ".join(map(str, [label, *(np.reshape(points, (-1, 2)) / (WIDTH, HEIGHT)).ravel()])))
    files = {"data.yaml": f"{place}\n{names}\n", "val/labels/a.txt": "\n".join(lines) + "\n\n", "val/labels/b.txt": ""}
    files |= {"val/images/a.jpg": None, "val/images/b.png": None, "list.txt": "./val/images/a.jpg\nval/images/b.png\n"}
    dataset = load_dataset(write(tmp_path_factory.mktemp("yolo"), files, encoding=encoding, newline=newline))
    labelled, empty = dataset.samples
    assert dataset.classes == ["no", "007"] and not len(empty.boxes)
    np.testing.assert_allclose(np.column_stack([labelled.boxes, labelled.categories]), boxes, atol=1e-6)


@pytest.mark.parametrize(
    ("config", "line", "cause"),
    [
        ("names: [a]", "3 0.5 0.5 0.1 0.1", "line 1: class 3 is not in"),
        ("names: [a]", "0 30 20 10 10", "look like pixels"),
        ("names: [a]", "0 0,5 0,5 0,1 0,1", "not a number"),
        ("names: [a]\nnc: 2", "", "states 2 classes"),
        ("names: [a", "", "not valid YAML"),
        ("names: " + "[" * 5000 + "]" * 5000, "", "nested more than"),
    ],
    ids=["class", "pixels", "commas", "count", "cut", "deep"],
)
def test_bad_yolo(tmp_path, config, line, cause):
    write(tmp_path, {"data.yaml": f"val: images\n{config}", "images/a.jpg": None, "labels/a.txt": line})
    with pytest.raises(ValueError, match=cause):
        load_dataset(tmp_path / "data.yaml")


def test_yaml_tags_build_no_objects(tmp_path):
    config = f"val: images\nnames: [a]\ndownload: !!python/object/apply:os.mkdir ['{tmp_path}/made']"
    write(tmp_path, {"data.yaml": config, "images/a.jpg": None, "labels/a.txt": ""})
    assert len(load_dataset(tmp_path)) == 1 and not (tmp_path / "made").exists()


def test_labels_without_their_data_yaml_are_not_taken_for_an_unlabelled_folder(tmp_path):
    with pytest.raises(ValueError, match=r"Add a data\.yaml"):
        load_dataset(write(tmp_path, {"images/a.jpg": None, "labels/a.txt": "0 0.5 0.5 0.1 0.1"}))
