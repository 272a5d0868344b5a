"""Each format of docs/data.md, written as its tool writes it, gives the same objects."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from robust_det.core.registry import READERS
from robust_det.data import load_dataset
from robust_det.data.labels import match_classes

W, H, NAMES = 64, 32, ["cat", "traffic_light"]
OBJECTS = [(1, 8, 4, 32, 16), (0, 0, 0, 64, 32)]  # class, x, y, width, height
LIST = "\n".join(NAMES) + "\n"


def write(folder, files, **saved):
    """None is an image."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.effect_noise((W, H), 40).save(folder / name)
        else:
            (folder / name).write_text(content, **saved)
    return folder


def rows(objects, template):
    def fields(c, x, y, w, h):
        pixels = {"c": c, "name": NAMES[c], "x": x, "y": y, "x2": x + w, "y2": y + h, "x1": x + 1, "y1": y + 1}
        shares = {"cx": (x + w / 2) / W, "cy": (y + h / 2) / H, "w": w / W, "h": h / H}
        return pixels | shares | {"l": x / W, "r": (x + w) / W, "t": y / H, "b": (y + h) / H}

    return "".join(template.format(**fields(*each)) + "\n" for each in objects)


def yolo_lines(objects):
    return rows(objects, "{c} {cx:.6f} {cy:.6f} {w:.6f} {h:.6f}")


def coco(objects):
    boxes = [{"image_id": 1, "category_id": c + 1, "bbox": box} for c, *box in objects]
    classes = [{"id": n + 1, "name": name} for n, name in enumerate(NAMES)]
    document = {"images": [{"id": 1, "file_name": "a.png"}], "annotations": boxes, "categories": classes}
    return {"labels.json": json.dumps(document), "a.png": None}


def voc(objects):
    box = "<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox>"
    return {
        "a.xml": f"<annotation>{rows(objects, '<object><name>{name}</name>' + box + '</object>')}</annotation>",
        "a.png": None,
    }


def yolo(objects):
    return {"data.yaml": f"val: images\nnames: {NAMES}", "images/a.png": None, "labels/a.txt": yolo_lines(objects)}


def cvat_ultralytics(objects):
    files = {"data.yaml": f"Validation: Validation.txt\nnames: {NAMES}\npath: .", "images/Validation/a.png": None}
    return files | {"Validation.txt": "data/images/Validation/a.png\n", "labels/Validation/a.txt": yolo_lines(objects)}


def darknet(objects):
    config = "classes = 2\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/\n"
    files = {"obj.data": config, "obj.names": LIST, "train.txt": "data/obj_train_data/a.png\n"}
    return files | {"obj_train_data/a.png": None, "obj_train_data/a.txt": yolo_lines(objects)}


def labelimg(objects):
    return {"classes.txt": LIST, "a.png": None, "a.txt": yolo_lines(objects)}


def label_studio(objects):
    notes = json.dumps({"categories": [{"id": 0, "name": "cat"}], "info": {}})
    return {"classes.txt": LIST, "notes.json": notes, "images/a.png": None, "labels/a.txt": yolo_lines(objects)}


def roboflow_darknet(objects):
    files = {f"{split}/_darknet.labels": LIST for split in ("train", "valid")}
    return files | {"train/z.png": None, "train/z.txt": "", "valid/a.png": None, "valid/a.txt": yolo_lines(objects)}


def labelme_file(shapes, **more):
    return json.dumps(
        {"shapes": shapes, "imagePath": "a.png", "imageData": None, "imageWidth": W, "imageHeight": H} | more
    )


def labelme(objects):
    shapes = [
        {"label": NAMES[c], "points": [[x + w, y], [x, y + h]], "shape_type": "rectangle"} for c, x, y, w, h in objects
    ]
    return {"json/a.json": labelme_file(shapes, imagePath="..\\photos\\a.png"), "photos/a.png": None}


def labelme_xml(objects):
    points = "<pt><x>{x}</x><y>{y}</y></pt><pt><x>{x2}</x><y>{y}</y></pt><pt><x>{x}</x><y>{y2}</y></pt>"
    shapes = rows(objects, "<object><name>{name}</name><deleted>0</deleted><polygon>" + points + "</polygon></object>")
    size = f"<imagesize><nrows>{H}</nrows><ncols>{W}</ncols></imagesize>"
    gone = "<object><name>cat</name><deleted>1</deleted></object>"
    return {"a.xml": f"<annotation><filename>a.png</filename>{size}{shapes}{gone}</annotation>", "a.png": None}


def cvat_file(inside, about=""):
    labels = "".join(f"<label><name>{name}</name></label>" for name in NAMES)
    meta = f"<version>1.1</version><meta><task>{about}<labels>{labels}</labels></task></meta>"
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>{meta}{inside}</annotations>'


def cvat_image(shapes):
    image = f'<image id="0" name="a.png" width="{W}" height="{H}">{shapes}</image>'
    return {"annotations.xml": cvat_file(image), "images/a.png": None}


def cvat(objects):
    return cvat_image(rows(objects, '<box label="{name}" xtl="{x}.00" ytl="{y}" xbr="{x2}" ybr="{y2}"></box>'))


def cvat_video(objects):
    box = '<box frame="%d" outside="%d" xtl="{x}" ytl="{y}" xbr="{x2}" ybr="{y2}"/>'
    tracks = rows(objects, '<track id="0" label="{name}">' + box % (10, 0) + box % (15, 1) + "</track>")
    about = "<size>2</size><start_frame>10</start_frame><frame_filter>step=5</frame_filter>"
    return {
        "annotations.xml": cvat_file(tracks, about),
        "images/frame_000010.PNG": None,
        "images/frame_000015.PNG": None,
    }


def kitti(objects):
    lines = rows(objects, "{name} 0.00 0 -1.57 {x}.00 {y}.00 {x2}.00 {y2}.00 1.5 1.6 3.9 -3.0 1.6 13.0 -1.8")
    files = {"training/label_2/a.txt": lines, "training/calib/a.txt": "P0:" + " 7.07e+02" * 12}
    return files | {"training/image_2/a.png": None, "training/image_3/a.png": None, "testing/image_2/a.png": None}


def csv(objects):
    lines = rows(objects, "a.png,64,32,{name},{x},{y},{x2},{y2}")
    return {"_annotations.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\n" + lines, "a.png": None}


def open_images(objects, group=0):
    header = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsOccluded,IsGroupOf\n"
    lines = rows(objects, "a,xclick,/m/0{c},1,{l},{r},{t},{b},-1," + str(group))
    described = 'LabelName,DisplayName\n/m/00,cat,\n/m/01,traffic_light\n/m/02,"Tin, can"\n'
    return {"labels/detections.csv": header + lines, "metadata/classes.csv": described, "data/a.png": None}


def dota(objects):
    lines = rows(objects, "{x} {y} {x2}.0 {y} {x2} {y2} {x} {y2} {name} 0")
    return {"labelTxt/a.txt": "imagesource:GoogleEarth\ngsd:null\n" + lines, "images/a.png": None, "classes.txt": LIST}


def image_folder(objects):
    columns = {"bbox": [box for _, *box in objects], "categories": [each[0] for each in objects]}
    line = json.dumps({"file_name": "a.png", "objects": columns})
    return {"test/metadata.jsonl": line + "\n", "test/a.png": None, "classes.txt": LIST}


FORMATS = [coco, voc, yolo, cvat_ultralytics, darknet, labelimg, label_studio, roboflow_darknet]
FORMATS += [labelme, labelme_xml, cvat, cvat_video, kitti, csv, open_images, dota, image_folder]
BOXES = st.tuples(st.integers(0, 1), st.integers(0, 30), st.integers(0, 20), st.integers(2, 33), st.integers(2, 11))


def assert_holds(dataset, objects):
    sample = dataset.samples[0]
    assert [dataset.classes[each] for each in sample.categories] == [NAMES[each[0]] for each in objects]
    np.testing.assert_allclose(sample.boxes, [each[1:] for each in objects], atol=1e-3)


@pytest.mark.parametrize("export", FORMATS)
@settings(max_examples=6)
@given(
    objects=st.lists(BOXES, min_size=1, max_size=3),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_a_folder_of_each_format(export, tmp_path_factory, objects, encoding, newline):
    folder = write(tmp_path_factory.mktemp("set"), export(objects), encoding=encoding, newline=newline)
    dataset = load_dataset(folder)
    assert_holds(dataset, objects)
    assert len(dataset) == 1 + (export is cvat_video) and dataset.boxes_read == len(objects)
    assert dataset.image(0).shape == (3, H, W) and "image_3" not in str(dataset.samples[0].path)
    assert_holds(load_dataset(folder, with_images=False), objects)


def test_the_docs_list_every_reader():
    page = (Path(__file__).parents[2] / "docs" / "data.md").read_text()
    assert set(re.findall(r"(?m)^\| `(\w+)` \|", page)) >= set(READERS)


@pytest.mark.parametrize(
    ("export", "file"),
    [
        *((darknet, name) for name in ("obj.data", "obj.names", "train.txt")),
        (labelimg, "classes.txt"),
        (labelme, "json/a.json"),
        (cvat, "annotations.xml"),
        (kitti, "training/label_2"),
        (kitti, "training/label_2/a.txt"),
        (kitti, "ImageSets/val.txt"),
        (open_images, "labels/detections.csv"),
    ],
)
def test_a_file_of_each_format(export, file, tmp_path):
    write(tmp_path, export(OBJECTS) | {"ImageSets/val.txt": "a\n"})
    assert_holds(load_dataset(tmp_path / file), OBJECTS)


@pytest.mark.parametrize("export", FORMATS)
def test_labels_exported_without_their_images(export, tmp_path):
    files = export(OBJECTS)
    labels = write(tmp_path / "export", {name: text for name, text in files.items() if text is not None})
    images = write(tmp_path / "pictures", {Path(name).name: None for name, text in files.items() if text is None})
    (labels / "images").mkdir(exist_ok=True)
    with pytest.raises(ValueError, match="--images"):
        load_dataset(labels)
    assert_holds(load_dataset(labels, images), OBJECTS)


@pytest.mark.parametrize("export", FORMATS)
def test_every_format_is_mended_alike(export, tmp_path):
    inside = (0, 8, 8, 8, 8)
    wide = (1, 48, 4, 18, 8)
    dataset = load_dataset(write(tmp_path, export([inside, wide, (0, 70, 8, 4, 4)][: 2 + (export is not open_images)])))
    assert_holds(dataset, [inside, wide])
    assert_holds(dataset.clipped(), [inside, (1, 48, 4, 16, 8)])
    assert "1 box past the edge" in dataset.summary()


def shape(kind, points, label="cat", group=None):
    return {"label": label, "points": points, "shape_type": kind, "group_id": group}


def test_labelme_shapes(tmp_path):
    shapes = [
        shape("circle", [[20, 16], [23, 20]]),
        shape("polygon", [[1, 1], [5, 2], [3, 6]], group=0),
        shape("polygon", [[9, 1], [12, 2], [11, 9]], group=0),
        shape("polygon", [[30, 1], [35, 2], [33, 6]], "dog", group=0),
        shape("mask", [[2, 3], [5, 7]]),
        shape("linestrip", [[0, 0], [9, 9]]),
    ]
    dataset = load_dataset(write(tmp_path, {"a.json": labelme_file(shapes), "a.png": None}))
    assert dataset.samples[0].boxes.tolist() == [[15, 11, 10, 10], [1, 1, 11, 8], [30, 1, 5, 5], [2, 3, 4, 5]]
    for note in ("1 box joined", "1 annotation without an area"):
        assert note in dataset.summary()


def test_cvat_shapes(tmp_path):
    shapes = """
    <box label="cat" xtl="20" ytl="12" xbr="40" ybr="20" rotation="90"/>
    <ellipse label="cat" cx="30" cy="16" rx="4" ry="3" rotation="45"/>
    <polygon label="cat" points="1,1;5,2;3,6" group_id="2"/>
    <mask label="cat" left="6" top="2" width="3" height="9" group_id="2"/>
    <box label="cat" xtl="1" ytl="2" xbr="3" ybr="4"><attribute name="is_crowd">true</attribute></box>
    <polyline label="cat" points="0,0;9,9"/><tag label="cat"/>"""
    sample, radius = load_dataset(write(tmp_path, cvat_image(shapes))).samples[0], 12.5**0.5
    wanted = [[26, 6, 8, 20], [30 - radius, 16 - radius, 2 * radius, 2 * radius], [1, 1, 8, 10], [1, 2, 2, 2]]
    np.testing.assert_allclose(sample.boxes, wanted, atol=1e-9)
    assert sample.crowd.tolist() == [False, False, False, True]


def test_a_cvat_project_keeps_its_subsets_apart(tmp_path):
    images = '<image name="a.png" subset="Train"/><image name="a.png" subset="Test"/>'
    write(tmp_path, {"annotations.xml": cvat_file(images), "images/Train/a.png": None, "images/Test/a.png": None})
    assert [sample.path.parent.name for sample in load_dataset(tmp_path, split="train,test").samples] == [
        "Train",
        "Test",
    ]
    assert [sample.path.parent.name for sample in load_dataset(tmp_path).samples] == ["Test"]


def test_dontcare_is_ignored_for_every_class(tmp_path):
    files = kitti(OBJECTS)
    files["training/label_2/a.txt"] += "DontCare -1 -1 -10 40 8 60 24 -1 -1 -1 -1000 -1000 -1000 -10\n"
    dataset = load_dataset(write(tmp_path, files))
    objects = dataset.objects(0, match_classes(dataset, NAMES, range(2)))
    assert (dataset.classes, dataset.boxes_read, len(objects)) == (NAMES, 3, 2)
    assert (objects.crowd_labels.tolist(), objects.crowd_boxes.tolist()) == ([0, 1], [[40, 8, 60, 24]] * 2)
    assert match_classes(dataset, ["cat"], range(1)).left_out == {"traffic_light": 1}


def test_open_images_groups_are_crowds(tmp_path):
    dataset = load_dataset(write(tmp_path, open_images(OBJECTS, group=1)))
    assert dataset.samples[0].crowd.all()


def test_darknet_reads_what_was_held_out(tmp_path):
    write(tmp_path, roboflow_darknet(OBJECTS))
    assert "split (train) left out" in load_dataset(tmp_path).summary()
    assert [sample.name for sample in load_dataset(tmp_path, split="train,valid").samples] == ["z.png", "a.png"]


VIDEO = cvat_video(OBJECTS)["annotations.xml"]


@pytest.mark.parametrize(
    ("export", "changes", "cause"),
    [
        (darknet, {"obj.names": "cat\n"}, "states 2 classes, but names 1"),
        (labelimg, {"classes.txt": "cat\n\ndog"}, "an empty line"),
        (labelimg, {"classes.txt": "cat"}, "line 1: class 1 is not in"),
        (roboflow_darknet, {"train/_darknet.labels": "dog\ncat"}, "list different classes"),
        (labelme, {"json/a.json": labelme_file([shape("sphere", [[1, 1]])])}, r"shapes\[0\]: its shape_type"),
        (labelme, {"json/a.json": labelme_file([shape("polygon", [1, 2])])}, r"\[x, y\] pairs"),
        (labelme, {"json/a.json": labelme_file([], imageWidth=9)}, "its labels are for 9x32"),
        (labelme, {"json/b.json": '{"shapes": ['}, "not valid JSON"),
        (cvat, cvat_image('<box label="cat" xtl="1,5"/>'), "image 1: xtl of a <box> is '1,5'"),
        (cvat, {"annotations.xml": '<!DOCTYPE a [<!ENTITY e "x">]><annotations>&e;</annotations>'}, "entities"),
        (cvat_video, {"annotations.xml": VIDEO.replace('"15"', '"25"')}, "skips the frames after 10"),
        (cvat_video, {"annotations.xml": VIDEO.replace(">10<", ">0<")}, "frame 10 is none of the task's"),
        (cvat_video, {"annotations.xml": VIDEO.replace(">2<", ">9e99<")}, "over the limit"),
        (kitti, {"training/label_2/b.txt": "Car 1 2 3"}, r"b\.txt, line 1: expected a class and 14"),
        (open_images, {"metadata/classes.csv": ""}, "class-descriptions-boxable"),
    ],
)
def test_bad_labels_are_named(export, changes, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        load_dataset(write(tmp_path, export(OBJECTS) | changes))


TOGETHER = [(coco, voc), (voc, labelimg), (voc, csv), (coco, cvat), (yolo, label_studio), (labelimg, csv)]


@pytest.mark.parametrize(("one", "other"), TOGETHER)
def test_two_formats_that_agree_are_one_data_set(one, other, tmp_path):
    files = one(OBJECTS) | {name: text for name, text in other(OBJECTS).items() if text}
    assert_holds(load_dataset(write(tmp_path, files)), OBJECTS)


@pytest.mark.parametrize(("one", "other", "name"), [(coco, voc, "voc"), (voc, labelimg, "darknet"), (voc, csv, "csv")])
@pytest.mark.parametrize("changed", [OBJECTS[:1], [(0, 8, 4, 32, 16), OBJECTS[1]], [(1, 12, 4, 32, 16), OBJECTS[1]]])
def test_two_formats_that_disagree_are_a_question(one, other, name, changed, tmp_path):
    write(tmp_path, one(OBJECTS) | other(changed))
    with pytest.raises(ValueError, match=rf"disagree: only the first has a .* in a\.png.*--data-format {name}"):
        load_dataset(tmp_path)
    assert_holds(load_dataset(tmp_path, data_format=name), changed)


def test_a_format_that_labels_more_images_is_a_question(tmp_path):
    write(tmp_path, coco(OBJECTS) | {"b.xml": voc(OBJECTS)["a.xml"], "b.png": None})
    with pytest.raises(ValueError, match="only the second labels b"):
        load_dataset(tmp_path)


def test_an_accent_is_one_class_however_it_is_composed(tmp_path):
    shapes = [shape("rectangle", [[1, 1], [9, 9]], name) for name in ("caf\u00e9", "cafe\u0301")]
    dataset = load_dataset(write(tmp_path, {"a.json": labelme_file(shapes), "a.png": None}))
    assert match_classes(dataset, ["caf\u00e9"], range(1)).labels == [0]


def test_visdrone_ignores_its_regions_and_others_for_every_class(tmp_path):
    lines = "8,4,32,16,1,4,0,1,\n0,0,8,8,0,0,0,0\n40,4,8,8,0,11,0,0\n"
    dataset = load_dataset(write(tmp_path, {"annotations/a.txt": lines, "images/a.png": None}))
    sample = dataset.samples[0]
    assert sample.boxes[~sample.crowd].tolist() == [[8, 4, 32, 16]]
    assert dataset.classes[sample.categories[0]] == "car" and sample.categories[0] == 3
    assert sample.crowd.sum() == 2 * len(dataset.classes) == 20


def test_dota_without_a_header_is_not_taken_for_darknet(tmp_path):
    files = {"labelTxt/a.txt": "10 2 20 8 14 18 4 12 ship 1\n", "images/a.png": None, "classes.txt": "ship\n"}
    sample = load_dataset(write(tmp_path, files)).samples[0]
    assert sample.boxes.tolist() == [[4, 2, 16, 16]] and sample.crowd.tolist() == [True]


def test_an_image_folder_with_corners_for_boxes_is_refused(tmp_path):
    line = json.dumps({"file_name": "a.png", "objects": [{"bbox": [40, 10, 60, 30], "label": "cat"}]})
    with pytest.raises(ValueError, match="all would fit as two corners"):
        load_dataset(write(tmp_path, {"metadata.jsonl": line, "a.png": None}))


@pytest.mark.parametrize("keypoints", ["0.7 0.6 2 0.8 0.7 1", "0 0 0 0.8 0.7 1", "0.7 0.6 2"])
def test_keypoints_with_visibilities_are_not_a_polygon(keypoints, tmp_path):
    files = label_studio([]) | {"labels/a.txt": f"0 0.75 0.625 0.25 0.25 {keypoints}"}
    assert load_dataset(write(tmp_path, files)).samples[0].boxes.tolist() == [[40, 16, 16, 8]]


def test_keypoints_without_visibilities_are_asked_about(tmp_path):
    files = label_studio([]) | {"labels/a.txt": "0 0.75 0.625 0.25 0.25 0.7 0.6 0.8 0.7"}
    with pytest.raises(ValueError, match=r"kpt_shape: \[2, 2\]"):
        load_dataset(write(tmp_path, files))


def test_a_missing_image_is_not_also_counted_as_empty(tmp_path):
    files = darknet(OBJECTS) | {"train.txt": "data/obj_train_data/a.png\ndata/obj_train_data/gone.png\n"}
    summary = load_dataset(write(tmp_path, files), skip_unreadable=True).summary()
    assert "gone.png" in summary and "read as empty" not in summary


@pytest.mark.parametrize("given", ["", "my clip.MP4"])
def test_a_video_gets_the_command_that_extracts_its_frames(given, tmp_path):
    with pytest.raises(ValueError, match=r"ffmpeg -i '.*my clip.MP4'"):
        load_dataset(write(tmp_path, {"my clip.MP4": "..."}) / given)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("names:\n  0: a\n  1: b\n  1: c", "the key '1' twice"),
        ("names:\n  0: a\n  1: b\n  01: c", "one number to two classes"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 30}]\n" for n in range(9)), "aliases"),
    ],
    ids=["key", "number", "aliases"],
)
def test_an_ambiguous_or_endless_yaml_is_refused(config, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        load_dataset(write(tmp_path, yolo(OBJECTS) | {"data.yaml": f"val: images\n{config}"}) / "data.yaml")


@pytest.mark.parametrize(
    ("delimiter", "cells", "right"),
    [
        (";", ["1.500", "10,5"], None),
        (";", ["1.500", "10"], None),
        (";", ["1,500", "10,5"], 1.5),
        (",", ["1.500", "10"], 1.5),
    ],
)
def test_a_mark_that_may_group_thousands_is_read_by_the_other_cells(delimiter, cells, right, tmp_path):
    table = [["filename", "class", "xmin", "xmax", "ymin", "ymax"], ["a.png", "cat", *cells, "2", "20"]]
    write(tmp_path, {"labels.csv": "\n".join(map(delimiter.join, table)), "a.png": None})
    if right:
        assert load_dataset(tmp_path).samples[0].boxes[0, 0] == right
    else:
        with pytest.raises(ValueError, match=r"could be 1500 or 1\.5"):
            load_dataset(tmp_path)


@pytest.mark.parametrize("numbers", [range(1, 13), [1, 3, 4], [0, 1, 2]])
@pytest.mark.parametrize("kind", ["metadata.jsonl", "labels.csv"])
def test_classes_that_are_numbers_keep_them_as_ids(kind, numbers, tmp_path):
    objects = {"bbox": [[1, 1, 4, 4]] * len(numbers), "category": list(numbers)}
    texts = {
        "metadata.jsonl": json.dumps({"file_name": "a.png", "objects": objects}),
        "labels.csv": "\n".join(["filename,class,xmin,ymin,xmax,ymax", *(f"a.png,{n},1,1,5,5" for n in numbers)]),
    }
    dataset = load_dataset(write(tmp_path, {kind: texts[kind], "a.png": None}))
    assert [dataset.ids_of(index) for index in dataset.samples[0].categories] == [[n] for n in numbers]


def test_an_image_folder_keeps_its_ids_areas_and_crowds_and_checks_its_sizes(tmp_path):
    objects = {"bbox": [[1, 1, 4, 4]] * 2, "category": [1, 0], "area": [9, 12], "is_crowd": [False, True]}
    row = {"file_name": "1.png", "image_id": 7, "objects": objects}
    files = {"metadata.jsonl": json.dumps(row), "1.png": None, "classes.txt": "cat\ndog"}
    dataset = load_dataset(write(tmp_path, files))
    (sample,) = dataset.samples
    assert (sample.id, sample.areas.tolist(), sample.crowd.tolist()) == (7, [9, 12], [False, True])
    assert dataset.ids_of(dataset.classes.index("dog")) == [1]
    with pytest.raises(ValueError, match="its labels are for 400x200"):
        load_dataset(write(tmp_path, {"metadata.jsonl": json.dumps(row | {"width": 400, "height": 200})}))


def test_a_space_in_a_dota_class_is_not_read_as_a_difficulty(tmp_path):
    files = {"labelTxt/a.txt": "10 2 20 8 14 18 4 12 Boeing 737\n", "images/a.png": None}
    with pytest.raises(ValueError, match="without spaces"):
        load_dataset(write(tmp_path, files))


def test_open_images_keeps_an_image_whose_classes_are_all_verified_absent(tmp_path):
    header = "ImageID,Source,LabelName,Confidence\n"
    files = {
        "validation-annotations-bbox.csv": "ImageID,LabelName,XMin,XMax,YMin,YMax\na,/m/01,0.1,0.5,0.1,0.5\n",
        "class-descriptions-boxable.csv": "/m/01,Cat\n",
        "validation-imagelabels.csv": f"{header}a,human,/m/01,1\nb,human,/m/01,0\ngone,human,/m/01,0\n",
        "test-imagelabels.csv": f"{header}c,human,/m/01,0\n",
        **{f"{name}.png": None for name in "abc"},
    }
    samples = load_dataset(write(tmp_path, files)).samples
    assert [(each.id, len(each.boxes), each.verified) for each in samples] == [("a", 1, [0]), ("b", 0, [0])]
