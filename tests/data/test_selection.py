"""Which images are scored: the same rules in every format, for data sets with splits."""

import json

import pytest
from PIL import Image
from robust_det.data import load_dataset

CORNERS = "8 4 40 4 40 20 8 20"
BOX = [8, 4, 32, 16]
VOC_BOX = "<bndbox><xmin>9</xmin><ymin>5</ymin><xmax>40</xmax><ymax>20</ymax></bndbox>"
# The suffix and the text of a label file with one ship.
PER_IMAGE = {
    "dota": (".txt", f"{CORNERS} ship 0\n"),
    "kitti": (".txt", "ship 0 0 0 8 4 40 20 0 0 0 0 0 0 0\n"),
    "visdrone": (".txt", "8,4,32,16,1,4,0,0\n"),
    "yolo": (".txt", "0 0.375 0.375 0.5 0.5\n"),
    "darknet": (".txt", "0 0.375 0.375 0.5 0.5\n"),
    "voc": (".xml", f"<annotation><object><name>ship</name>{VOC_BOX}</object></annotation>"),
    "labelme": (".json", json.dumps({"shapes": [{"label": "ship", "points": [[8, 4], [40, 20]]}]})),
}
FORMATS = [*PER_IMAGE, "coco", "csv", "cvat"]
WITHOUT_A_LIST = ["dota", "kitti", "visdrone", "voc", "labelme", "csv"]


def write(root, files):
    """None is an image."""
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            Image.new("RGB", (64, 32)).save(root / name)
        else:
            (root / name).write_text(text, encoding="utf-8")
    return root


def labels_of(kind, place, stems):
    """Labels with a ship in each image: a folder at `place`, or one file of that stem."""
    if kind in PER_IMAGE:
        suffix, text = PER_IMAGE[kind]
        return {f"{place}/{stem}{suffix}": text for stem in stems}
    if kind == "csv":
        rows = "".join(f"{stem}.png,ship,8,4,40,20\n" for stem in stems)
        return {f"{place}.csv": f"filename,class,xmin,ymin,xmax,ymax\n{rows}"}
    if kind == "cvat":
        box = '<box label="ship" xtl="8" ytl="4" xbr="40" ybr="20"/>'
        images = "".join(f'<image name="{stem}.png">{box}</image>' for stem in stems)
        return {f"{place}.xml": f"<annotations>{images}</annotations>"}
    document = {
        "images": [{"id": stem, "file_name": f"{stem}.png"} for stem in stems],
        "annotations": [{"image_id": stem, "category_id": 1, "bbox": BOX} for stem in stems],
        "categories": [{"id": 1, "name": "ship"}],
    }
    return {f"{place}.json": json.dumps(document)}


def two_splits(root, kind, labels="labels/{}", images="images/{}", val="abc", train="abc"):
    files = {}
    for split, stems in (("train", train), ("val", val)):
        files |= labels_of(kind, labels.format(split), stems)
        files |= {f"{images.format(split)}/{stem}.png": None for stem in stems}
    if kind == "yolo":
        files["data.yaml"] = f"train: {images.format('train')}\nval: {images.format('val')}\nnames: [ship]"
    if kind == "darknet":
        files["classes.txt"] = "ship\n"
    return write(root, files)


def paths(dataset, root):
    return [sample.path.relative_to(root).as_posix() for sample in dataset.samples]


LAYOUTS = pytest.mark.parametrize("layout", [("labels/{}", "images/{}"), ("{}/labels", "{}/images")], ids="/".join)


@LAYOUTS
@pytest.mark.parametrize("kind", FORMATS)
def test_each_split_gets_its_own_images_though_the_names_repeat(kind, layout, tmp_path):
    two_splits(tmp_path, kind, *layout)
    for split in ("val", "train"):
        wanted = [f"{layout[1].format(split)}/{stem}.png" for stem in "abc"]
        assert paths(load_dataset(tmp_path, default_split=split), tmp_path) == wanted
        assert paths(load_dataset(tmp_path, images=tmp_path, split=split), tmp_path) == wanted
    assert load_dataset(tmp_path, default_split="train").has_other_split("val")


@LAYOUTS
@pytest.mark.parametrize("missing", ["b", "abc"])
@pytest.mark.parametrize("kind", FORMATS)
def test_a_missing_image_stops_the_run_and_no_train_image_stands_in(kind, missing, layout, tmp_path):
    two_splits(tmp_path, kind, *layout)
    for stem in missing:
        (tmp_path / layout[1].format("val") / f"{stem}.png").unlink()
    with pytest.raises(ValueError, match=f"{len(missing)} of the 3 images"):
        load_dataset(tmp_path)
    if missing == "b":
        dataset = load_dataset(tmp_path, skip_unreadable=True)
        assert [sample.name for sample in dataset.samples] == ["a.png", "c.png"]
        assert "1 of 3 images" in dataset.caveats[0]


@LAYOUTS
@pytest.mark.parametrize("kind", FORMATS)
def test_a_folder_of_images_is_read_with_the_labels_beside_it(kind, layout, tmp_path, monkeypatch):
    monkeypatch.chdir(two_splits(tmp_path, kind, *layout))
    folder = layout[1].format("train")
    dataset = load_dataset(folder)
    assert paths(dataset, tmp_path) == [f"{folder}/{stem}.png" for stem in "abc"]
    assert dataset.samples[0].boxes.tolist() == [BOX]
    assert [sample.boxes.tolist() for sample in load_dataset(f"{folder}/b.png").samples] == [[BOX]]


@pytest.mark.parametrize("kind", FORMATS)
def test_other_photos_in_a_labelled_project_stay_unlabelled(kind, tmp_path):
    write(two_splits(tmp_path, kind), {"images/test/x.png": None, "holiday/y.png": None})
    assert not load_dataset(tmp_path / "images/test").labelled
    assert not load_dataset(tmp_path / "holiday").labelled


def test_labels_beside_the_images_that_cannot_be_read_stop_the_run(tmp_path):
    (two_splits(tmp_path, "yolo") / "data.yaml").unlink()
    with pytest.raises(ValueError, match=r"Add a data\.yaml"):
        load_dataset(tmp_path / "images/val")


@pytest.mark.parametrize("kind", WITHOUT_A_LIST)
def test_an_image_without_labels_is_asked_about(kind, tmp_path):
    write(two_splits(tmp_path, kind, val="ac"), {"images/val/b.png": None})
    with pytest.raises(ValueError, match=r"\(b\.png\).*--unlabelled-images empty"):
        load_dataset(tmp_path)
    assert [len(sample.boxes) for sample in load_dataset(tmp_path, unlabelled_images="empty").samples] == [1, 0, 1]
    assert len(load_dataset(tmp_path, unlabelled_images="skip")) == 2


@pytest.mark.parametrize("kind", WITHOUT_A_LIST)
def test_the_images_of_another_split_in_the_same_folder_are_not_asked_about(kind, tmp_path):
    two_splits(tmp_path, kind, images="images", val="ab", train="cd")
    assert paths(load_dataset(tmp_path), tmp_path) == ["images/a.png", "images/b.png"]


@pytest.mark.parametrize("given", ["", "ImageSets/Main/val.txt", "JPEGImages"])
def test_a_split_list_settles_which_images_without_labels_are_empty_scenes(given, tmp_path):
    lists = {"ImageSets/Main/val.txt": "a\nb\n", "ImageSets/Main/train.txt": "c\n"}
    images = {f"JPEGImages/{stem}.png": None for stem in "abcd"}
    dataset = load_dataset(write(tmp_path, labels_of("voc", "Annotations", "ac") | lists | images) / given)
    assert [(sample.name, len(sample.boxes)) for sample in dataset.samples] == [("a.png", 1), ("b", 0)]


def test_a_table_keeps_apart_two_splits_images_of_one_name(tmp_path):
    rows = "filename,class,xmin,ymin,xmax,ymax,split\na.png,ship,1,1,9,9,train\na.png,ship,8,4,40,20,val"
    dataset = load_dataset(write(tmp_path, {"all.csv": rows, "train/a.png": None, "val/a.png": None}))
    assert paths(dataset, tmp_path) == ["val/a.png"]
    assert dataset.samples[0].boxes.tolist() == [BOX]


def test_a_skipped_image_is_named_by_its_path(tmp_path):
    write(tmp_path, labels_of("voc", "annots", "ab") | {"images/a.png": None, "images/b.png": "cut short"})
    assert load_dataset(tmp_path, skip_unreadable=True).caveats[0].endswith(": images/b.png.")


def test_a_sample_depends_on_the_seed_alone_and_opens_no_other_image(tmp_path):
    stems = "abcdefghij"
    write(tmp_path, labels_of("coco", "labels", stems) | {f"{stem}.png": None for stem in stems})

    def ids(dataset):
        return [sample.id for sample in dataset.samples]

    chosen = ids(load_dataset(tmp_path, sample=4))
    assert chosen == ["c", "e", "i", "j"]  # the first four of RandomState(0).permutation(10)
    assert ids(load_dataset(tmp_path).sampled(4)) == chosen
    assert ids(load_dataset(tmp_path, sample=4, seed=1)) != chosen
    caveats = ("The images are a random sample of 4 from 8, with seed 1.",)
    assert load_dataset(tmp_path, limit=8, sample=4, seed=1).caveats == caveats
    assert load_dataset(tmp_path, limit=8).sampled(4, seed=1).caveats == caveats
    assert load_dataset(tmp_path, sample=10).caveats == ()
    (tmp_path / "a.png").unlink()
    assert ids(load_dataset(tmp_path, sample=4)) == chosen


@pytest.mark.parametrize("given", ["", "data.yaml"])
def test_a_data_yaml_may_come_with_dotas_labels(given, tmp_path):
    two_splits(tmp_path, "dota", "{}/labelTxt", "{}/images")
    write(tmp_path, {"data.yaml": "train: train/images\nval: val/images\nnames: [ship]"})
    assert paths(load_dataset(tmp_path / given), tmp_path) == [f"val/images/{stem}.png" for stem in "abc"]


@pytest.mark.parametrize("name", ["船", "île", "747-8", "-"])
@pytest.mark.parametrize("kind", ["dota", "kitti"])
def test_a_class_may_start_with_anything_and_be_listed_among_the_labels(kind, name, tmp_path):
    files = {"a.txt": PER_IMAGE[kind][1].replace("ship", name), "classes.txt": name, "a.png": None}
    assert load_dataset(write(tmp_path, files)).classes == [name]


@pytest.mark.parametrize("number_format", ["{:.1f}", "{:.18e}"])
@pytest.mark.parametrize("kind", ["dota", "kitti", "visdrone", "darknet"])
def test_whole_numbers_may_be_written_as_floats(kind, number_format, tmp_path):
    delimiter = "," if kind == "visdrone" else " "
    fields = PER_IMAGE[kind][1].strip().split(delimiter)
    line = delimiter.join(number_format.format(int(field)) if field.isdigit() else field for field in fields)
    (sample,) = load_dataset(write(tmp_path, {"a.txt": line, "a.png": None, "classes.txt": "ship"})).samples
    assert sample.boxes[~sample.crowd].tolist() == [BOX]


@pytest.mark.parametrize("line", [1, 2])
@pytest.mark.parametrize("kind", ["dota", "kitti", "visdrone", "darknet"])
def test_a_bad_line_is_named_with_its_cause(kind, line, tmp_path):
    lines = [PER_IMAGE[kind][1]] * 2
    lines[line - 1] = lines[0].replace("0", "0x", 1)
    with pytest.raises(ValueError, match=rf"a\.txt, line {line}: .*0x.*not a number"):
        load_dataset(write(tmp_path, {"a.txt": "".join(lines), "a.png": None, "classes.txt": "ship"}))


def test_the_points_of_a_cvat_skeleton_are_left_out(tmp_path):
    point = '<track label="head"><points frame="0" points="5,5"/></track>'
    tracks = '<track label="car"><box frame="0" xtl="8" ytl="4" xbr="40" ybr="20"/></track>'
    tracks += f'<track label="body"><skeleton frame="0"/>{point}</track>'
    text = f"<annotations><meta><task><size>1</size></task></meta>{tracks}</annotations>"
    dataset = load_dataset(write(tmp_path, {"annotations.xml": text, "frame_000000.png": None}))
    assert dataset.samples[0].boxes.tolist() == [BOX]


@pytest.mark.parametrize("annotation", [{"bbox": [40, 10, 60, 30]}, {"bbox": [4, 2, 14, 12], "area": 100}])
def test_coco_boxes_that_are_corners_are_refused(annotation, tmp_path):
    document = json.loads(labels_of("coco", "labels", "a")["labels.json"])
    document["annotations"][0] |= annotation
    with pytest.raises(ValueError, match="would fit as two corners"):
        load_dataset(write(tmp_path, {"labels.json": json.dumps(document), "a.png": None}))


def test_each_voc_folder_below_the_one_given_has_its_own_lists(tmp_path):
    for year, held_out in (("2007", "a"), ("2012", "b")):
        files = labels_of("voc", "Annotations", "ab") | {f"JPEGImages/{stem}.png": None for stem in "ab"}
        lists = {"ImageSets/Main/val.txt": held_out, "ImageSets/Main/train.txt": "ab".replace(held_out, "")}
        write(tmp_path / year, files | lists)
    assert paths(load_dataset(tmp_path), tmp_path) == ["2007/JPEGImages/a.png", "2012/JPEGImages/b.png"]


@pytest.mark.parametrize("given", ["", "ImageSets/Main/val.txt"])
@pytest.mark.parametrize(("line", "name"), [("day/a 1", "day/a"), ("shot (1)", "shot (1)"), ("b.png", "b")])
def test_a_list_may_hold_folders_spaces_and_suffixes(given, line, name, tmp_path):
    names = ["day/a", "night/a", "shot (1)", "b"]
    files = labels_of("voc", "Annotations", names) | {f"JPEGImages/{stem}.png": None for stem in names}
    write(tmp_path, files | {"ImageSets/Main/val.txt": line})
    assert paths(load_dataset(tmp_path / given), tmp_path) == [f"JPEGImages/{name}.png"]


def test_labelme_takes_the_image_at_the_path_that_it_states(tmp_path):
    document = json.loads(PER_IMAGE["labelme"][1])
    files = {
        f"json/{stem}.json": json.dumps(document | {"imagePath": f"../{folder}/{stem}.png"})
        for folder, stem in (("day", "a"), ("night", "b"))
    }
    write(tmp_path, files | dict.fromkeys(["day/a.png", "day/b.png", "night/b.png"]))
    assert paths(load_dataset(tmp_path / "json", unlabelled_images="skip"), tmp_path) == ["day/a.png", "night/b.png"]


@pytest.mark.parametrize("kind", ["dota", "voc"])
def test_labels_of_a_part_with_any_name_get_that_parts_images_or_none(kind, tmp_path):
    write(tmp_path, labels_of(kind, "labels/night", "a") | {"images/day/a.png": None})
    with pytest.raises(ValueError, match="--images"):
        load_dataset(tmp_path / "labels/night")
    write(tmp_path, {"images/night/a.png": None})
    assert paths(load_dataset(tmp_path / "labels/night"), tmp_path) == ["images/night/a.png"]


@pytest.mark.parametrize("kind", FORMATS)
def test_nothing_is_trained_on_a_folders_only_split_if_that_is_val(kind, tmp_path):
    two_splits(tmp_path, kind, train="")
    for file in tmp_path.glob("labels/train.*"):
        file.unlink()
    with pytest.raises(ValueError, match=r"split 'train'"):
        load_dataset(tmp_path, default_split="train")
    assert len(load_dataset(tmp_path, default_split="train", split="val")) == 3
    assert len(load_dataset(tmp_path / "images/val", default_split="train")) == 3


def test_a_val_that_repeats_train_is_no_other_split(tmp_path):
    files = labels_of("yolo", "labels", "a") | {"images/a.png": None}
    write(tmp_path, files | {"data.yaml": "train: images\nval: images\nnames: [ship]"})
    assert not load_dataset(tmp_path, default_split="train").has_other_split("val")
    assert not load_dataset(tmp_path).has_other_split("train")


def voc_pairs(*stems):
    return {f"{stem}{suffix}": text for stem in stems for suffix, text in [(".jpg", None), PER_IMAGE["voc"]]}


def stems_read(path, **options):
    return [sample.path.stem for sample in load_dataset(path, **options).samples]


@pytest.mark.parametrize("folders", ["trainset valset", "TrainData TestData", "train eval", "train holdout"])
def test_splits_are_known_by_their_other_usual_names(folders, tmp_path):
    first, second = folders.split()
    write(tmp_path, voc_pairs(f"{first}/a", f"{second}/b"))
    assert stems_read(tmp_path) == ["b"]
    assert stems_read(tmp_path, default_split="train") == ["a"]


def test_a_split_is_not_merged_with_a_folder_of_unknown_meaning(tmp_path):
    write(tmp_path, voc_pairs("learning/a", "test/b"))
    with pytest.raises(ValueError, match="--split test, --split all"):
        load_dataset(tmp_path)
    assert stems_read(tmp_path, split="all") == ["a", "b"]


@pytest.mark.parametrize("line", ["{}", "images/{0}.jpg annotations/{0}.xml"])
def test_lists_above_the_labels_choose_the_split(line, tmp_path):
    labels = {f"annotations/{stem}.xml": PER_IMAGE["voc"][1] for stem in "ab"}
    lists = {"train.txt": line.format("a"), "val.txt": line.format("b")}
    write(tmp_path, labels | lists | {"images/a.jpg": None, "images/b.jpg": None})
    assert stems_read(tmp_path) == ["b"]
    assert stems_read(tmp_path, split="train") == ["a"]


def test_vocs_trainval_is_trained_on(tmp_path):
    labels = {f"Annotations/{stem}.xml": PER_IMAGE["voc"][1] for stem in "ab"}
    lists = {"ImageSets/Main/trainval.txt": "a", "ImageSets/Main/test.txt": "b"}
    write(tmp_path, labels | lists | {"JPEGImages/a.jpg": None, "JPEGImages/b.jpg": None})
    assert stems_read(tmp_path, default_split="train") == stems_read(tmp_path, split="trainval") == ["a"]


def test_darknets_config_is_found_from_the_projects_root(tmp_path):
    files = {f"data/obj/{stem}{suffix}": text for stem in "ab" for suffix, text in [(".jpg", None), PER_IMAGE["yolo"]]}
    config = "classes = 1\ntrain = data/train.txt\nvalid = data/test.txt\nnames = data/obj.names"
    lists = {"data/train.txt": "data/obj/a.jpg", "data/test.txt": "data/obj/b.jpg"}
    assert stems_read(write(tmp_path, files | lists | {"data/obj.data": config, "data/obj.names": "ship"})) == ["b"]


def test_a_splits_folder_finds_its_rows_in_a_table_of_all_splits(tmp_path):
    table = "filename,class,xmin,ymin,xmax,ymax,split\na.jpg,ship,1,1,9,9,train\nb.jpg,ship,1,1,9,9,val"
    write(tmp_path, {"labels.csv": table, "train/a.jpg": None, "val/b.jpg": None})
    assert load_dataset(tmp_path / "val").labelled


def test_cocos_instances_are_read_and_not_the_keypoints_beside_them(tmp_path):
    files = labels_of("coco", "annotations/instances_val2017", ["a"])
    files |= labels_of("coco", "annotations/person_keypoints_val2017", ["a"])
    assert "instances_val2017" in str(load_dataset(write(tmp_path, files | {"val2017/a.png": None})).source)
