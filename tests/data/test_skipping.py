import json

import pytest
from robust_det.data import load_dataset

import toy


@pytest.fixture
def damaged(tmp_path):
    """Of four images, 1 is cut short and 2 is missing."""
    labels = toy.write_coco(tmp_path, 4)
    (tmp_path / "1.png").write_bytes((tmp_path / "1.png").read_bytes()[:200])
    (tmp_path / "2.png").unlink()
    return labels


def test_the_default_stops_and_names_the_flag(damaged):
    with pytest.raises(ValueError, match=r"(?s)2 of the 4 images.*--skip-unreadable"):
        load_dataset(damaged)


def test_skipped_images_take_their_boxes_along(damaged):
    dataset = load_dataset(damaged, skip_unreadable=True)
    assert [sample.id for sample in dataset.samples] == [100, 103] and dataset.boxes_read == 4
    assert [sample.id for sample in load_dataset(damaged, limit=3, skip_unreadable=True).samples] == [100]


def test_they_are_counted_beside_the_figure(damaged, shell, tmp_path):
    flags = "--model=toy:adapter", f"--data={damaged}", "--attack=none", f"--out={tmp_path / 'run'}"
    status, _ = shell("evaluate", *flags, "--skip-unreadable")
    results = json.loads((tmp_path / "run" / "results.json").read_text())
    assert status == 0 and results["images"] == 2 and results["clean"]["AP"] > 0.9
    assert "2 of 4 images: 1.png, 2.png" in shell("report", tmp_path / "run", "--format=markdown")[1]


def test_labels_of_another_size_are_not_skipped(damaged):
    damaged.write_text(damaged.read_text().replace('"width": 64', '"width": 60', 1))
    with pytest.raises(ValueError, match="its labels are for 60x48"):
        load_dataset(damaged, skip_unreadable=True)


def test_a_set_without_one_readable_image_is_refused(damaged):
    with pytest.raises(ValueError, match="not a readable image"):
        load_dataset(damaged.with_name("1.png"), skip_unreadable=True)


def test_an_image_that_a_list_names_may_be_missing(damaged):
    damaged.unlink()
    for name, text in {"classes.txt": "red", "0.txt": "0 .5 .5 .2 .2", "val.txt": "0.png\n2.png"}.items():
        damaged.with_name(name).write_text(text)
    with pytest.raises(ValueError, match="--skip-unreadable"):
        load_dataset(damaged.parent)
    assert "1 of 2 images: 2.png" in load_dataset(damaged.parent, skip_unreadable=True).caveats[0]


def test_training_skips_them_in_its_validation_too(damaged, shell, tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    words = "train", "--model=toy:adapter", "--data", toy.write_coco(folder, 2), "--val", damaged, "--epochs=1"
    assert shell(*words, "--out", folder / "out", "--skip-unreadable")[0] == 0
