import copy
import io
import json
import zipfile

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from robust_det.data import load_dataset, text

CLEAN = {
    "info": {},
    "images": [
        {"id": 1, "file_name": "a.png", "width": 40, "height": 30},
        {"id": 2, "file_name": "é b.png", "width": 20, "height": 50},
    ],
    "annotations": [
        {"id": 1, "image_id": 1, "category_id": 2, "bbox": [1, 2, 10, 12.5], "area": 125, "iscrowd": 0},
        {"id": 2, "image_id": 2, "category_id": 1, "bbox": [0, 5, 20, 30], "area": 600, "iscrowd": 0},
    ],
    "categories": [{"id": 1, "name": "café"}, {"id": 2, "name": "dog"}],
}
WANTED = [((40, 30), [("dog", [1, 2, 10, 12.5], False, 125)]), ((20, 50), [("café", [0, 5, 20, 30], False, 600)])]


def content(dataset):
    def objects(s):
        names = [dataset.classes[n] for n in s.categories]
        return list(zip(names, s.boxes.tolist(), s.crowd.tolist(), s.areas.tolist(), strict=True))

    return [((sample.width, sample.height), objects(sample)) for sample in dataset.samples]


@pytest.fixture
def read(tmp_path):
    (tmp_path / "pictures").mkdir()
    for image in CLEAN["images"]:
        Image.new("RGB", (image["width"], image["height"])).save(tmp_path / "pictures" / image["file_name"])

    def read(*changes, encoding="utf-8"):
        document = copy.deepcopy(CLEAN)
        for change in changes:
            change(document)
        (tmp_path / "labels.json").write_text(json.dumps(document, ensure_ascii=False), encoding)
        return load_dataset(tmp_path)

    return read


def without(section, *keys):
    return lambda document: [item.pop(key, None) for item in document[section] for key in keys]


def mapped(convert, *places):
    def change(document):
        for section, key in (place.split(".") for place in places):
            for item in document[section]:
                if key in item:
                    item[key] = convert(item[key])

    return change


def first(section, **values):
    return lambda document: document[section][0].update(values)


HABITS = [
    mapped(lambda n: n - 1, "images.id", "annotations.image_id", "categories.id", "annotations.category_id"),
    mapped(lambda n: f"id-{n}", "images.id", "annotations.image_id"),
    mapped(str, "annotations.category_id", "images.width", "annotations.area", "annotations.iscrowd"),
    mapped(lambda box: [str(value) for value in box], "annotations.bbox"),
    mapped(float, "images.height", "categories.id"),
    mapped(lambda n: 0, "annotations.id"),
    mapped(lambda name: f"C:\\Users\\someone\\export\\{name}", "images.file_name"),
    mapped(lambda name: f"/home/elsewhere/{name}", "images.file_name"),
    without("annotations", "id"),
    without("annotations", "area", "iscrowd"),
    without("images", "width", "height"),
    lambda document: document.pop("info"),
    lambda document: document["categories"].extend([{"id": 8, "name": "Dog"}, {"id": 9, "name": "unused"}]),
    lambda document: document["images"].append(dict(document["images"][0])),
]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=120)
@given(
    st.sets(st.integers(0, len(HABITS) - 1)),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]),
)
def test_any_mix_of_habits_reads_as_the_clean_file(read, habits, encoding):
    assert content(read(*(HABITS[n] for n in sorted(habits)), encoding=encoding)) == WANTED


JUNK = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(st.characters(codec="utf-8"), max_size=4),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.just("k"), inner),
    max_leaves=5,
)
FIELDS = [(section, key) for section in ("images", "annotations", "categories") for key in CLEAN[section][0]]


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=250)
@given(st.sampled_from(FIELDS), JUNK)
def test_junk_in_any_field_is_read_soundly_or_refused_by_name(read, field, junk):
    try:
        dataset = read(first(field[0], **{field[1]: junk}))
    except ValueError as error:
        assert "labels.json" in str(error)
    else:
        assert all(np.isfinite(s.boxes).all() and (s.boxes[:, 2:] > 0).all() for s in dataset.samples)


def test_boxes_are_mended_or_left_out_and_the_summary_says_so(read):
    boxes = [[35, 25, 10, 10], [5, 5, 0, 4], [50, 5, 4, 4], [10, 10, -4, -6]]
    extra = [{"image_id": 1, "category_id": 2, "bbox": box} for box in boxes]
    dataset = read(lambda document: document["annotations"].extend(extra))
    assert dataset.samples[0].boxes[1:].tolist() == [[35, 25, 10, 10], [6, 4, 4, 6]]
    assert dataset[0][1]["boxes"][1].tolist() == [35, 25, 40, 30]  # for training, it is clipped
    assert dataset.boxes_read == 6
    for note in ("1 box past the edge", "2 boxes of zero size", "1 box drawn backwards"):
        assert note in dataset.summary()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (first("images", id=2), "image_id 1 is not the id of any image"),
        (mapped(lambda n: 1, "images.id", "annotations.image_id"), "is both a.png and é b.png"),
        (first("categories", id=2), "is both 'café' and 'dog'"),
        (first("annotations", category_id=5), "category_id 5 is not in 'categories'"),
        (first("annotations", bbox=[1, 2, "3,5", 4]), r"annotations\[0\]: a value in bbox is '3,5'"),
        (first("images", file_name="gone.png"), "gone.png is not under"),
        (first("images", width=80), "is 40x30, but its labels are for 80x30"),
    ],
)
def test_what_is_ambiguous_is_refused(read, change, cause):
    with pytest.raises(ValueError, match=cause):
        read(change)


def test_limits(tmp_path):
    (tmp_path / "deep.json").write_text("[" * 100_000)
    with pytest.raises(ValueError, match="nested more than"):
        load_dataset(tmp_path / "deep.json")
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(text.MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match="over the limit of 2048 MiB"):
        load_dataset(tmp_path / "huge.json")


def test_val2017_downloads_only_what_is_needed_and_resumes(server, read, tmp_path, monkeypatch):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr("annotations/instances_val2017.json", json.dumps(CLEAN))
    server.files["/annotations/annotations_trainval2017.zip"] = archive.getvalue()
    server.files["/val2017/a.png"] = (tmp_path / "pictures" / "a.png").read_bytes()
    server.cut_after["/val2017/a.png"] = 20
    monkeypatch.setenv("ROBUST_DET_COCO_URL", server.url)
    monkeypatch.setenv("ROBUST_DET_CACHE", str(tmp_path / "cache"))
    with pytest.raises(OSError, match="again to resume"):
        load_dataset("coco-val2017", limit=1)
    for _ in range(2):
        assert content(load_dataset("coco-val2017", limit=1)) == WANTED[:1]
    assert server.requests[1:] == ["/val2017/a.png"] * 2


def test_the_bundled_sample():
    sample = load_dataset()
    image, target = sample[1]
    assert (len(sample), sample.boxes_read, image.shape, sample.notes) == (4, 6, (3, 400, 600), {})
    assert [sample.classes[label] for label in target["labels"]] == ["cup", "dining table", "spoon"]
