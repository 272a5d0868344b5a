import itertools

import numpy as np
import pypdfium2
import pytest
import torch
from PIL import Image
from robust_det import evaluate, ops, train_patch
from robust_det.attacks import Patch
from robust_det.attacks.patches.pasting import Scene, paste
from robust_det.core.instances import Instances
from robust_det.core.specs import parse_length
from robust_det.core.traits import Placement
from robust_det.defenses.lgs import LocalGradientSmoothing
from robust_det.metrics.outcomes import hidden_objects
from robust_det.ops.geometry import move_each, turn_away

import toy


def test_a_trained_patch_beats_the_random_one_on_other_images(detector, squares, tmp_path):
    patch = train_patch(detector, squares, limit=4, size=8, scale=0.25, epochs=8, out=tmp_path / "patch")
    others = [(torch.tensor(x), y) for x, y in zip(*toy.batch(20), strict=True)][10:]
    trained, random = evaluate(detector, others, attacks="patch", patch=patch, out=tmp_path / "run")["attacks"]
    assert (trained["name"], random["name"]) == ("patch", "random-patch")
    assert trained["metrics"]["AP"] < random["metrics"]["AP"] / 2


def test_training_resumes_to_the_same_patch(detector, squares, tmp_path):
    options = {"limit": 3, "size": 8, "progress": False}
    whole = train_patch(detector, squares, epochs=3, out=tmp_path / "a", **options).read_bytes()
    assert train_patch(detector, squares, epochs=1, out=tmp_path / "b", **options).read_bytes() != whole
    assert train_patch(detector, squares, epochs=3, out=tmp_path / "b", **options).read_bytes() == whole
    with pytest.raises(ValueError, match=r"smoothness: was 0\.02, now 1"):
        train_patch(detector, squares, smoothness=1, out=tmp_path / "b", **options)


def test_smoothness_smooths(detector, pair, tmp_path):
    def roughness(weight):
        options = {"size": 8, "epochs": 24, "learning_rate": 0.01, "smoothness": weight}
        path = train_patch(detector, pair, out=tmp_path / str(weight), **options)
        return np.abs(np.diff(np.asarray(Image.open(path), float), axis=0)).mean()

    assert roughness(2) < roughness(0) / 2


def test_a_fixed_spot_is_remembered_by_the_png(detector, squares, tmp_path):
    path = train_patch(detector, squares, at=(0.25, 0.5), scale=0.25, epochs=1, out=tmp_path)
    x, y = toy.batch(1)
    rows, columns = np.nonzero((Patch(detector, path).generate(x, y) != x)[0].any(0))
    assert (columns.mean(), rows.mean()) == pytest.approx((16, 24), abs=2.5)
    assert 100 < len(rows) < 260


def changed(detector, file, x=None, y=None, **options):
    """Where a patch changes an image of one large object."""
    x = np.full((1, 3, 200, 200), 0.4, np.float32) if x is None else x
    y = y or [{"boxes": np.array([[70, 20, 130, 180.0]]), "labels": np.array([0])}]
    return np.abs(Patch(detector, file, **options).generate(x, y) - x)[0].max(0) > 0.01


@pytest.fixture
def red(tmp_path):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "red.png")
    return tmp_path / "red.png"


def test_the_chest_placement_is_that_of_the_papers(detector, red):
    rows, columns = np.nonzero(changed(detector, red, placement="chest", jitter=0))
    side = round(0.2 * np.hypot(60, 160))
    assert len(rows) == side**2
    assert (columns.mean(), rows.mean()) == pytest.approx((99.5, 83.5), abs=0.51)


def test_a_supplied_patch_keeps_its_shape_and_transparency(detector, tmp_path):
    pixels = np.zeros((40, 20, 4), np.uint8)
    pixels[20:] = 255, 0, 0, 255
    Image.fromarray(pixels).save(file := tmp_path / "half.png")
    for random in (False, True):
        rows, columns = np.nonzero(changed(detector, file, at=(0.5, 0.5), scale=0.2, jitter=0, random=random))
        assert (rows.min(), rows.max(), columns.min(), columns.max()) == (100, 119, 90, 109)
    Image.new("RGBA", (4, 4)).save(file)
    with pytest.raises(ValueError, match="wholly transparent"):
        Patch(detector, file)


def test_only_the_chosen_classes_get_a_patch(detector, red):
    y = [{"boxes": np.array([[10, 10, 70, 70.0], [120, 120, 180, 180]]), "labels": np.array([0, 1])}]
    assert np.nonzero(changed(detector, red, y=y, classes="green"))[0].min() > 120
    with pytest.raises(ValueError, match="Did you mean green"):
        Patch(detector, red, classes="gren")


def test_the_simulated_camera_changes_the_patch_alone(detector, red):
    plain, seen = (changed(detector, red, jitter=0, physical=strength) for strength in (0, 1))
    assert (plain != seen).any() and not seen[:70].any() and seen[98:102, 98:102].all()


def test_a_turned_patch_narrows_by_the_cosine():
    square = torch.nn.functional.pad(torch.ones(1, 40, 40), [20] * 4)
    turned = turn_away(square, torch.tensor(60.0), 1000.0)
    assert (turned[0, 40].sum(), turned[0, :, 40].sum()) == pytest.approx((20, 40), abs=0.5)


def test_each_patch_gets_a_row_and_every_output_states_the_placement(run, red, tmp_path):
    Image.new("RGB", (8, 4), "blue").save(blue := tmp_path / "blue.png")
    results = run("patch:placement=chest,jitter=0", patch=[red, blue])
    assert [row["name"] for row in results["attacks"]] == ["patch", "random-patch"] * 2
    texts = str(results), (results.path / "report.html").read_text(), results.to_pandas()["threat_model"][1]
    for text in (" ".join(each.split()) for each in texts):
        assert "8x4 pixels is pasted on the chest of each object, with a side of 0.2" in text
        assert "without jitter" in text and "knows the model" not in text


def test_a_box_that_moved_or_split_does_not_hide_its_object():
    truth = Instances.from_arrays([[x, 0, x + 40, 100] for x in (0, 100, 200, 300, 325)], [0] * 5)
    boxes = [[20, 0, 60, 100], [110, 5, 120, 20], [200, 0, 240, 100], [300, 0, 340, 100]]
    found = Instances.from_arrays(boxes, [0, 0, 1, 0], [0.9] * 4)
    assert hidden_objects(found, truth).tolist() == [False, False, False, False, True]


def test_the_papers_figures_count_only_the_patched_class(run, squares, tmp_path):
    Image.new("RGB", (8, 8), (128, 128, 128)).save(grey := tmp_path / "grey.png")
    results = run("patch:scale=1,jitter=0,classes=red", data=squares, patch=grey, truth="clean")
    row, objects = results["attacks"][0], results["clean_details"]["operating_point"]["per_class"]["red"]["objects"]
    assert (row["patch"]["AP50"], row["patch"]["hidden"], row["patch"]["objects"]) == (0, 1, objects)
    assert row["metrics"]["AP50"] == pytest.approx(0.5, abs=0.05)
    assert "a random patch hides" in " ".join(str(results).split())


def test_the_clean_truth_is_that_of_the_undefended_model(run, make):
    blinded = make(preprocessing_defences=lambda images: images * 0 + 0.5)
    assert run("none", truth="clean")["clean"]["AP"] == 1
    assert run("none", blinded, truth="clean")["clean"]["AP"] == 0


def test_a_patch_is_defense_unaware_unless_it_was_trained_through_the_defense(run, make, pair, tmp_path):
    defended = make(preprocessing_defences="lgs")
    for trained_on, is_unaware in (make(), True), (defended, False):
        patch = train_patch(trained_on, pair, size=4, epochs=1, out=tmp_path / str(is_unaware))
        assert [row["unaware"] for row in run("patch", defended, patch=patch)["attacks"]] == [is_unaware, False]


def test_an_adaptive_patch_beats_noise(run):
    adaptive, noise = run("adaptive-patch:steps=8,scale=0.25")["attacks"]
    assert adaptive["gradients"] == 16 and noise["spec"] == "random-patch:scale=0.25"
    assert adaptive["metrics"]["AP"] < noise["metrics"]["AP"] / 2


def test_lgs_darkens_busy_windows_as_its_paper_says():
    images = torch.full((1, 3, 47, 64), 0.5)
    images[..., 10:25, 10:25] = torch.rand(15, 15, generator=torch.Generator().manual_seed(0))
    images[..., 40, 55] = 1  # too little to make its windows busy
    slope = np.hypot(*np.gradient(images[0, 0].numpy()))
    slope, kept = slope / slope.max(), np.zeros((47, 64))
    for top, left in itertools.product(range(0, 42, 10), range(0, 59, 10)):
        window = np.s_[top : top + 15, left : left + 15]
        if slope[window].mean() > 0.1:
            kept[window] = slope[window]
    expected = images[0, 0].numpy() * (1 - (2.3 * kept).clip(0, 1))
    assert kept.any() and not kept[39:42, 54:57].any()
    np.testing.assert_allclose(LocalGradientSmoothing()(images)[0, 0], expected, atol=1e-4)


def test_several_models_share_one_gradient_and_the_batch_size_changes_nothing(make, squares, tmp_path):
    def trained(name, detectors):
        # The smoothness term has kinks, which would magnify rounding.
        options = {"size": 8, "epochs": 2, "smoothness": 0, "progress": False}
        return np.asarray(Image.open(train_patch(detectors, squares, out=tmp_path / name, **options)), int)

    alone, other = trained("alone", make(batch_size=4)), make(toy.Toy(lambda images: images.flip(1)))
    assert np.abs(trained("twice", [make(batch_size=4), make()]) - alone).max() <= 1
    assert np.abs(trained("both", [make(batch_size=4), other]) - alone).max() > 10
    assert np.abs(trained("single", make(batch_size=1)) - alone).max() <= 1


@pytest.mark.parametrize(("paper", "width", "sheets"), [("a4", "10cm", 1), ("letter", "12in", 2), ("A4", "600mm", 6)])
def test_the_pdf_has_the_true_size(paper, width, sheets, shell, tmp_path):
    Image.new("RGB", (40, 20), "red").save(tmp_path / "patch.png")
    assert shell("print", tmp_path / "patch.png", "--width", width, "--paper", paper)[0] == 0
    pages = [page.render(scale=2.54).to_numpy() for page in pypdfium2.PdfDocument(tmp_path / "patch.pdf")]
    area = sum((np.ptp(page[..., :3], axis=2) > 127).sum() for page in pages) / 72**2  # in square centimetres
    assert len(pages) == sheets and area == pytest.approx(parse_length(width) ** 2 / 2, rel=0.01)


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["--width", 30], "its unit"), (["--width", "4m"], "sheets"), (["--width", "9cm", "--out", "a.png"], ".pdf")],
)
def test_a_bad_printout_is_refused(words, cause, shell, red):
    status, text = shell("print", red, *words)
    assert status == 2 and cause in text and list(red.parent.iterdir()) == [red]


@pytest.mark.parametrize("physical", [0, 1])
def test_a_pasted_image_does_not_depend_on_the_others_in_the_call(physical):
    placement = Placement(scale=0.4, at=None, physical=physical)

    def scene(seed):
        generator = torch.Generator().manual_seed(seed)
        patch, image = torch.rand(4, 8, 6, generator=generator), torch.rand(3, 40 + seed, 50, generator=generator)
        return Scene(patch, image, [[2, 3, 30, 38], [25, 5, 45, 20]][:seed], generator)

    for seed, together in enumerate(paste([scene(0), scene(1), scene(2)], placement)):
        torch.testing.assert_close(together.image, paste([scene(seed)], placement)[0].image)


def test_images_of_several_sizes_move_as_in_affine():
    images = [torch.rand(4, *size, generator=torch.Generator().manual_seed(0)) for size in [(9, 14), (20, 7)]]
    degrees, shifts, zooms = torch.tensor([20.0, -7]), torch.tensor([[1.5, -2], [0, 3]]), torch.tensor([0.8, 1.3])
    expected = [ops.affine(*values, 0.0) for values in zip(images, degrees, shifts, zooms, strict=True)]
    torch.testing.assert_close(move_each(images, degrees, shifts, zooms), expected)
