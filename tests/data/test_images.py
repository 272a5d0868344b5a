import json

import numpy as np
import pytest
from PIL import ExifTags, Image
from robust_det.data import load_dataset
from robust_det.runs.truth import png_names

GREY = np.arange(24 * 10, dtype=np.uint8).reshape(10, 24)


def pixels(path):
    return (load_dataset(path).image(0) * 255).round().byte().permute(1, 2, 0).numpy()


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("L", "a.png"),
        ("P", "a.png"),
        ("LA", "a.png"),
        ("RGBA", "a.PNG"),
        ("CMYK", "a.tif"),
        ("RGB", "a.webp"),
        ("I;16", "a.png"),
    ],
)
def test_every_mode_gives_the_same_pixels(tmp_path, mode, name):
    picture = Image.fromarray(GREY.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(GREY).convert(mode)
    picture.save(tmp_path / name, lossless=True)
    assert np.array_equal(pixels(tmp_path), np.dstack([GREY] * 3))


@pytest.mark.parametrize(("stated", "turns"), [((24, 10), 0), ((0, 0), 0), ((10, 24), 1)])
def test_exif_rotation_follows_the_size_that_the_labels_state(tmp_path, stated, turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "a.png", exif=exif)
    image = {"id": 1, "file_name": "a.png", "width": stated[0], "height": stated[1]}
    (tmp_path / "labels.json").write_text(json.dumps({"images": [image], "annotations": [], "categories": []}))
    assert np.array_equal(pixels(tmp_path)[..., 0], np.rot90(GREY, turns))


def test_every_unusable_image_is_listed_before_any_work(tmp_path):
    Image.effect_noise((200, 200), 50).save(tmp_path / "good.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "good.jpg").read_bytes()[:3000])
    (tmp_path / "page.png").write_text("<html>")
    (tmp_path / "vast.pgm").write_bytes(b"P5 11000 11000 255 ")
    with pytest.raises(ValueError, match=r"(?s)3 of the 4 images.*cut\.jpg.*page\.png.*vast\.pgm has over 100,000,000"):
        load_dataset(tmp_path)


def test_output_names_stay_in_their_folder_and_apart():
    given = ["../../up.jpg", "C:\\x\\up.png", "a/UP.jpg", "/etc/..", "up-1.jpg", "nul\0.jpg", "é" * 300 + ".jpg"]
    names = png_names(given)
    assert len({name.casefold() for name in names}) == len(given)
    assert all(not set(name) & set("/\\\0") and name[0] != "." and len(name.encode()) < 200 for name in names)
    assert names[0] == "up.png"


def test_twelve_bits_in_a_16_bit_file_are_refused_unless_another_image_uses_the_range(tmp_path):
    Image.fromarray(GREY.astype(np.uint16) * 16).save(tmp_path / "a.png")
    with pytest.raises(ValueError, match="no value is over 3824 of 65535"):
        load_dataset(tmp_path)
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "b.tif")
    assert len(load_dataset(tmp_path)) == 2


def test_twelve_bits_of_colour_are_refused_too(tmp_path):
    cv2 = pytest.importorskip("cv2")
    cv2.imwrite(str(tmp_path / "a.png"), np.dstack([GREY.astype(np.uint16) * 16] * 3))
    with pytest.raises(ValueError, match="nearly black"):
        load_dataset(tmp_path)


def test_float_pixels_are_refused_before_any_work(tmp_path):
    Image.fromarray(GREY.astype(np.float32)).save(tmp_path / "a.tif")
    with pytest.raises(ValueError, match="floats of unknown range"):
        load_dataset(tmp_path)


def test_no_output_is_named_as_a_device_of_windows():
    assert png_names(["aux.jpg", "COM1.png", "auxiliary.jpg"]) == ["aux_.png", "COM1_.png", "auxiliary.png"]
