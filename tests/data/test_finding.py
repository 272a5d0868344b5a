"""Which file is taken for an image, and which for its labels."""

import json
import subprocess
import sys

import pytest
from PIL import Image
from robust_det.data import load_dataset, read_folder

HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"


def write(folder, *images, **files):
    for name in (*images, *files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name in images:
        Image.new("RGB", (64, 32)).save(folder / name)
    for name, text in files.items():
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def coco(names, boxes=(), size=(64, 32)):
    images = [{"id": n, "file_name": name, "width": size[0], "height": size[1]} for n, name in enumerate(names)]
    objects = [{"image_id": 0, "category_id": 1, "bbox": box} for box in boxes]
    document = {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "crate"}]}
    return {"labels.json": json.dumps(document)}


def voc(filename, corners=(9, 9, 40, 24), name="crate"):
    box = "".join(f"<{tag}>{n}</{tag}>" for tag, n in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))
    inside = f"<filename>{filename}</filename><object><name>{name}</name><bndbox>{box}</bndbox></object>"
    return f"<annotation>{inside}</annotation>"


def paths(dataset, folder):
    return [sample.path.relative_to(folder).as_posix() for sample in dataset.samples]


@pytest.mark.parametrize(
    ("written", "on_disk"),
    [
        ("a.jpg", "a.png"),
        ("a.jpg b.jpg", "a.jpg b.png"),
        ("a.jpg b.jpg", "masks/a.png masks/b.png"),
        ("a.jpg b.jpg", "a.jpg old/b.jpg"),
        ("a.jpg b.jpg", "val/a.jpg train/b.jpg"),
        ("a.jpg b.jpg", "new/a.jpg old/b.jpg old/c.jpg"),
        ("val/a.jpg", "train/a.jpg"),
        ("day/a.jpg", "day/b.jpg night/a.jpg"),
        ("day/a.jpg night/b.jpg", "night/a.jpg night/b.jpg"),
        ("/far/day/a.jpg /far/night/a.jpg", "day/a.jpg"),
    ],
)
def test_a_missing_image_is_not_replaced(tmp_path, written, on_disk):
    with pytest.raises(ValueError, match=r"is missing|other labels are for too"):
        load_dataset(write(tmp_path, *on_disk.split(), **coco(written.split())))


@pytest.mark.parametrize(
    ("written", "wanted", "others"),
    [
        ("a.jpg b.jpg", "cats/a.jpg dogs/b.jpg", ""),
        ("a.JPG b.jpg", "x/a.jpg x/b.jpg", "x/a.png"),
        ("C:/set/val/a.jpg", "val/a.jpg", "train/a.jpg"),
        ("images/a.jpg C:/set/b.jpg", "images/a.jpg images/b.jpg", ""),
        ("a b", "a.jpg b.png", ""),
        ("a.jpg b.jpg", "a.png b.png", ""),
    ],
)
def test_a_moved_set_is_found(tmp_path, written, wanted, others):
    write(tmp_path, *wanted.split(), *others.split(), **coco(written.split()))
    assert paths(load_dataset(tmp_path), tmp_path) == wanted.split()


def test_a_limit_does_not_hide_that_an_image_is_missing(tmp_path):
    write(tmp_path, "a.png", "b.jpg", **coco(["a.jpg", "b.jpg"]))
    with pytest.raises(ValueError, match=r"a\.jpg is missing"):
        load_dataset(tmp_path, images=tmp_path, limit=1)


@pytest.mark.parametrize(
    "labels",
    [
        coco(["x/a.jpg", "x/b.png", "x/c.jpg"]),
        {f"x/{name[0]}.xml": voc(name) for name in ("a.jpg", "b.png", "c.jpg")},
        {"data.yaml": "val: x\nnames: [crate]", "x/a.txt": ""},
    ],
    ids=["coco", "voc", "yolo"],
)
def test_a_runs_pngs_stand_for_the_whole_set(tmp_path, labels):
    data = write(tmp_path / "data", "x/a.jpg", "x/b.png", "x/c.jpg", **labels)
    dataset = load_dataset(data, write(tmp_path / "run", "a.png", "b.png"), limit=2)
    assert paths(dataset, tmp_path) == ["run/a.png", "run/b.png"]
    assert "1 image read as .png, to which the set was converted" in dataset.summary()


def test_vocs_filename_counts_only_where_the_files_are_not_in_pairs(tmp_path):
    apart = write(tmp_path / "apart", "p.jpg", "q.jpg", **{"1.xml": voc("q.jpg"), "2.xml": voc("p.jpg")})
    assert paths(load_dataset(apart), apart) == ["q.jpg", "p.jpg"]
    stale = write(tmp_path / "stale", "a.jpg", "c.jpg", **{"a.xml": voc("a.jpg"), "b.xml": voc("c.jpg")})
    with pytest.raises(ValueError, match=r"b\.xml is not under"):
        load_dataset(stale, unlabelled_images="skip")
    (stale / "b.xml").write_text(voc("a.jpg"))
    with pytest.raises(ValueError, match=r"b\.xml is not under"):
        load_dataset(stale / "b.xml")


def test_a_voc_mask_is_not_its_image(tmp_path):
    write(tmp_path, "JPEGImages/b.jpg", "SegmentationClass/a.png", **{"Annotations/a.xml": voc("")})
    with pytest.raises(ValueError, match="is not under"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(("encoding", "name"), [("windows-1251", "кот"), ("shift_jis", "猫"), ("ISO-8859-1", "café")])
def test_xml_in_the_encoding_that_it_declares(tmp_path, encoding, name):
    text = f'<?xml version="1.0" encoding="{encoding}"?>' + voc("a.jpg", name=name)
    assert load_dataset(write(tmp_path, "a.jpg", **{"a.xml": text.encode(encoding)})).classes == [name]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", "0 0.5 0.5 0.1 0.1", "Darknet"),
        ("list.txt", "a.png 8,8,40,24,0", r"list\.txt"),
        ("train.csv", "a.png,8,8,40,24,crate", r"train\.csv"),
        ("metadata.jsonl", '{"file_name": "a.png", "boxes": []}', "jsonl"),
        ("export.json", "", r"export\.json"),
        ("sheet.xlsx", b"PK\x03\x04", "xlsx"),
        ("1/2/3/4/5/a.xml", voc("a.png"), r"a\.xml"),
    ],
)
def test_labels_that_cannot_be_read_are_refused(tmp_path, name, text, cause):
    with pytest.raises(ValueError, match=cause):
        load_dataset(write(tmp_path, "a.png", **{name: text}))
    assert not read_folder(tmp_path).labelled


def test_notes_about_the_photos_are_not_labels(tmp_path, caplog):
    notes = {"README.txt": "a.png, taken on 2020-01-02, has no labels", "credits.csv": "file,author\na.png,Ann"}
    assert load_dataset(write(tmp_path / "x", "a.png", **notes)).summary().endswith("1 image, no labels")
    assert not caplog.text


def test_idle_options_are_warned_of(tmp_path, caplog):
    write(tmp_path, "images/a.png")
    load_dataset(tmp_path / "images", images=tmp_path)
    load_dataset(split="val")
    for warning in ("--images has no effect", "--split has no effect"):
        assert warning in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "a.png,64,32,café,8,8,40.5,24\nb.png,64,32,,,,,\n",
        "sep=;\r\nBoxes;;\r\n\r\nFile Name;Class;XMin;YMin;XMax;YMax\r\na.png;café;8;8;40,5;24\r\n;;;;;\r\nb.png\r\n",
        '\tclass\txmin\txmax\tymin\tymax\t"filename"\n0\t"café"\t8\t40.5\t8\t24\ta.png\n1\t\t\t\t\t\tb.png',
    ],
    ids=["plain", "spreadsheet", "pandas"],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_csv(tmp_path, text, encoding):
    dataset = load_dataset(write(tmp_path, "a.png", "b.png", **{"_annotations.csv": text.encode(encoding)}))
    assert [sample.boxes.tolist() for sample in dataset.samples] == [[[8, 8, 32.5, 16]], []]
    assert dataset.classes == ["café"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('a.png,64,32,x,8,8,"1,234",24', "line 2: '1,234' could be"),
        ("a.png,64,32,x,8,8,40,5,24", "more cells"),
        ("a.png,64,32,x,8,8,40", "ymax"),
        ("a.png,32,16,x,8,8,9,9", "its labels are for 32x16"),
    ],
)
def test_bad_csv(tmp_path, row, cause):
    with pytest.raises(ValueError, match=cause):
        load_dataset(write(tmp_path, "a.png", **{"t.csv": HEADER + row}))


@pytest.mark.parametrize(
    "labels",
    [
        coco(["a.png"], [[0.125, 0.25, 0.875, 0.5]]),
        {"a.xml": voc("a.png", (0.125, 0.25, 1, 0.75))},
        {"t.csv": HEADER + "a.png,64,32,x,0.125,0.25,1,0.75"},
    ],
    ids=["coco", "voc", "csv"],
)
def test_fractions_are_scaled(tmp_path, labels):
    dataset = load_dataset(write(tmp_path, "a.png", **labels))
    assert (dataset.samples[0].boxes.tolist(), dataset.samples[0].areas.tolist()) == ([[8, 8, 56, 16]], [56 * 16])
    assert "1 box given as fractions" in dataset.summary()


@pytest.mark.parametrize(
    ("boxes", "size", "cause"),
    [
        ([[0.1, 0.1, 0.5, 0.5], [8, 8, 9, 9]], (64, 32), "beside 1 box in pixels"),
        ([[0.7, 0.7, 0.5, 0.5]], (64, 32), "may be centres"),
        ([[0.1, 0.1, 0.5, 0.5]], (0, 0), "state its width"),
    ],
)
def test_fractions_that_cannot_be_known_are_refused(tmp_path, boxes, size, cause):
    with pytest.raises(ValueError, match=cause):
        load_dataset(write(tmp_path, **coco(["a.png"], boxes, size)), with_images=False)


def test_reading_needs_no_torch():
    code = (
        "import sys, robust_det.data as d; d.load_dataset(d.discover.SAMPLE.parent); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_xml_that_declares_an_unknown_encoding(tmp_path):
    text = '<?xml version="1.0" encoding="ANSI"?>' + voc("a.jpg", name="café")
    with pytest.raises(ValueError, match=r"ANSI.*save it as UTF-8"):
        load_dataset(write(tmp_path, "a.jpg", **{"a.xml": text.encode("cp1252")}))
