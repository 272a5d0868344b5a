"""What a newcomer tries first: files, PIL images, and eps as they would type it."""

import pydoc

import numpy as np
import pytest
import robust_det
from PIL import ExifTags, Image
from robust_det import report
from robust_det.attacks import APGD

import toy

LAYOUTS = [{}, {"channels_first": False, "clip_values": (0, 255)}]


@pytest.fixture
def path(tmp_path):
    Image.fromarray(toy.scene(0)[0]).save(tmp_path / "a.png")
    return tmp_path / "a.png"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_paths_and_pil_images_give_what_arrays_give(make, path, layout):
    (x, y), detector = toy.batch(1), make(**layout)
    (wanted,) = make().predict(x)
    for given in path, str(path), Image.open(path), [path], [Image.open(path).convert("RGBA")]:
        (found,) = detector.predict(given)
        assert found["scores"].tolist() == wanted["scores"].tolist()
        assert detector.compute_loss(given, y) == make().compute_loss(x, y)


def test_a_turned_photo_is_read_upright(detector, path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(path).rotate(90, expand=True).save(turned := path.with_name("turned.png"), exif=exif)
    wanted, *found = detector.predict([path, turned, Image.open(turned)])
    assert [each["boxes"].tolist() for each in found] == [wanted["boxes"].tolist()] * 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_from_a_file_to_a_file_that_scores_the_same(make, path, layout):
    detector = make(**layout)
    attacked = APGD(detector, eps="3/255", steps=2).generate(path)
    saved = report.save_image(attacked, path.with_name("b.png"))
    assert np.abs(np.asarray(Image.open(saved), int) - toy.scene(0)[0]).max() == 3
    before, after = detector.predict(path), detector.predict(attacked)
    np.testing.assert_allclose(detector.predict(saved)[0]["scores"], after[0]["scores"], rtol=1e-4)
    assert "at most 3/255" in report.plot_attack(path, attacked, before, after).axes[2].get_title()


def test_saving_says_when_it_cannot_be_exact(tmp_path):
    grey = np.full((3, 4, 4), 0.5)
    with pytest.warns(UserWarning, match="rounded"):
        report.save_image(grey, tmp_path / "a.png")
    for image, name, cause in (grey, "a.jpg", "only a PNG"), (-grey, "a.png", "normalising"):
        with pytest.raises(ValueError, match=cause):
            report.save_image(image, tmp_path / name)


def test_class_names_ignore_case(make):
    detector = make(toy.Toy(classes=["RED", "GREEN"])).detector
    assert detector.with_objective("mislabel:label=green").objective.label == 1
    with pytest.raises(ValueError, match="Did you mean GREEN"):
        detector.with_objective("mislabel:label=gren")


def test_help_and_dir_answer():
    assert {"explore", "evaluate", "attacks", "report"} <= set(dir(robust_det))
    page = pydoc.render_doc(robust_det, renderer=pydoc.plaintext)
    assert "save_image(" in page and "a Jupyter widget" in page
