import json

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from robust_det.data import load_dataset
from robust_det.data.discover import as_dataset
from torch.utils.data import Subset
from torchvision.datasets import CocoDetection
from torchvision.transforms import Resize
from torchvision.tv_tensors import BoundingBoxes

RGB = np.random.default_rng(0).integers(256, size=(10, 24, 3), dtype=np.uint8)
GREY = RGB[..., 0]
RGBA = np.dstack([RGB, GREY])
TARGET = {"boxes": [[1, 2, 8, 9]], "labels": [1]}


def read(*images, target=TARGET):
    return as_dataset([(image, target) for image in images])


def pixels(dataset):
    return (dataset.image(0) * 255).round().byte().permute(1, 2, 0).numpy()


@pytest.mark.parametrize("colours", [RGB, RGBA, GREY, GREY[..., None]], ids=["rgb", "rgba", "grey", "one channel"])
@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: x / 255,
        lambda x: x.astype(np.int64),
        lambda x: x.astype(np.uint16) * 257,
        lambda x: x.astype(np.int32) * 257,
        lambda x: torch.tensor(np.atleast_3d(x)).permute(2, 0, 1),
        lambda x: Image.fromarray(x.squeeze()),
    ],
    ids=["uint8", "float", "int64", "uint16", "int32", "tensor", "PIL"],
)
def test_every_form_gives_the_same_pixels(colours, form):
    wanted = RGB if colours.size >= RGB.size else np.dstack([GREY] * 3)
    assert np.array_equal(pixels(read(form(colours))), wanted)


def test_pil_images_are_read_as_their_files_are(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(GREY.astype(np.uint16) * 200).save(tmp_path / "deep.png")
    Image.fromarray(RGB).quantize(16).save(tmp_path / "palette.png")
    for file in tmp_path.iterdir():
        assert torch.equal(read(Image.open(file)).image(0), load_dataset(file).image(0))
    assert np.array_equal(pixels(read(Image.open(tmp_path / "turned.png"))), RGB)
    unturned = TARGET | {"boxes": BoundingBoxes(TARGET["boxes"], format="XYXY", canvas_size=(24, 10))}
    assert np.array_equal(pixels(read(Image.open(tmp_path / "turned.png"), target=unturned)), np.rot90(RGB))


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        ([(RGB / 255 - 0.45) / 0.225], "not normalised"),
        ([RGB.astype(np.float32)], r"outside \[0, 1\]"),
        ([RGB / 255 / 255], "only once"),
        ([RGB.astype(np.uint16)], "no value is over 255 of"),
        ([RGB.astype(np.uint16) * 16], "nearly black"),
        ([Image.fromarray(GREY.astype(np.uint16) * 16)], "nearly black"),
        ([RGB.astype(int), RGB.astype(int) * 257], "depth is unknown"),
        ([RGB.astype(int) - 128], "unsigned"),
        ([np.zeros((9, 9, 9))], "its shape"),
    ],
)
def test_pixels_on_another_scale_are_refused(images, cause):
    with pytest.raises(ValueError, match=cause):
        read(*images)


def test_fractions_are_scaled_but_a_stand_in_box_is_not():
    assert read(RGB, target=TARGET | {"boxes": [[0.25, 0.5, 0.5, 1]]})[0][1]["boxes"].tolist() == [[6, 5, 12, 10]]
    boxes = [[0, 0, 1, 1], [1, 2, 8, 9]]
    assert read(RGB, target={"boxes": boxes, "labels": [1, 1]})[0][1]["boxes"].tolist() == boxes


def test_an_image_resized_without_its_boxes_is_refused(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    images = [{"id": 1, "file_name": "a.png", "width": 24, "height": 10}]
    objects = [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 2, 7, 7]}]
    (tmp_path / "a.json").write_text(json.dumps({"images": images, "annotations": objects}))
    assert as_dataset(CocoDetection(tmp_path, tmp_path / "a.json"))[0][1]["boxes"].tolist() == TARGET["boxes"]
    with pytest.raises(ValueError, match="resize both"):
        as_dataset(CocoDetection(tmp_path, tmp_path / "a.json", Resize(20)))


@pytest.mark.parametrize(
    ("label", "options", "cause"),
    [
        (1.5, {}, "not an integer"),
        (1, {"limit": -1}, "1 or more"),
        (1, {"data_classes": ["cat"]}, "put None first"),
        (0, {"data_classes": [None, "cat"]}, "count from 0"),
    ],
)
def test_bad_labels_and_options(label, options, cause):
    with pytest.raises(ValueError, match=cause):
        as_dataset([(RGB, TARGET | {"labels": [label]})], **options)


def test_data_classes_with_other_data_is_warned_of(caplog):
    assert len(as_dataset(None, 2, ["cat"])) == len(as_dataset(load_dataset(), 2, ["cat"])) == 2
    assert caplog.text.count("data_classes has no effect") == 2


def test_a_subset_of_a_subset_is_the_data_set_with_those_images():
    whole = load_dataset()
    part = as_dataset(Subset(Subset(whole, [3, 1, 0]), torch.tensor([1, 0])))
    assert [id(sample) for sample in part.samples] == [id(whole.samples[1]), id(whole.samples[3])]
    assert part.category_ids == whole.category_ids
    with pytest.raises(ValueError, match="each only once"):
        as_dataset(Subset(whole, [1, 1]))


def test_a_sample_of_pairs_keeps_each_image_with_its_boxes():
    pairs = [(RGB // width, TARGET | {"boxes": [[0, 0, width, 9]]}) for width in range(1, 9)]
    for image, target in as_dataset(pairs).sampled(3):
        assert (image.max() * 255).round() == RGB.max() // target["boxes"][0, 2]
