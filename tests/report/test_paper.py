"""The figures and tables that go into a paper."""

import csv
import io
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from robust_det import Results, RobustDetector, evaluate
from robust_det.report.comparison import comparison
from robust_det.report.formats import Table, as_latex
from robust_det.report.tables import cost_table
from skimage.metrics import peak_signal_noise_ratio
from test_distortion import reference_ssim

import toy

TESTS = Path(__file__).parents[1]


def reference_distortion(pairs):
    """The means over (clean, attacked) pairs of (C, H, W) arrays."""
    changed = [pair for pair in pairs if not np.array_equal(*pair)]
    return {
        "psnr": np.mean([peak_signal_noise_ratio(*pair, data_range=1) for pair in changed]),
        "ssim": np.mean([reference_ssim(*pair) for pair in pairs]),
        "l2": np.mean([np.linalg.norm(attacked - clean) for clean, attacked in pairs]),
    }


def saved_pairs(results, key, data):
    def pixels(path):
        return np.asarray(Image.open(path)).transpose(2, 0, 1) / 255

    saved = sorted((results.path / "images" / key).glob("*.png"))
    return [(pixels(data.with_name(path.name)), pixels(path)) for path in saved]


def brighten_tall_images(detector, images, targets, eps):
    return [image + eps * (image.shape[1] > 48) for image in images]


@pytest.mark.parametrize("attack", ["ap-descent", "auto", brighten_tall_images])
def test_the_distortion_is_that_of_the_saved_images(run, pair, attack):
    results = run(attack, steps=None, save_images=True)
    (row,) = results["attacks"]
    assert row["distortion"] == pytest.approx(reference_distortion(saved_pairs(results, row["key"], pair)), abs=1e-5)


def test_under_the_resized_threat_it_is_that_of_the_resized_images(run, make):
    class Enlarging(toy.Toy):
        def resize(self, image):
            return torch.nn.functional.interpolate(image[None], scale_factor=2)[0]

    pairs = []

    def stripes(detector, images, targets, eps):
        (image,) = images
        attacked = image.clone()
        attacked[:, ::3] += eps
        pairs.append((image.cpu().numpy(), attacked.cpu().numpy()))
        return [attacked]

    (row,) = run(stripes, make(Enlarging()), threat="resized", eps="0.5/255")["attacks"]
    assert {clean.shape[2] for clean, _ in pairs} == {128}
    assert row["distortion"] == pytest.approx(reference_distortion(pairs), abs=1e-4)


def test_unchanged_images_have_no_psnr(run):
    (row,) = run("apgd:steps=0")["attacks"]
    assert row["distortion"] == {"psnr": None, "ssim": 1, "l2": 0}


def test_a_failed_image_counts_in_no_mean(run, pair):
    def fails_on_short_images(detector, images, targets, eps):
        assert images[0].shape[1] > 48
        return [images[0] + eps]

    results = run(fails_on_short_images, save_images=True)
    (row,) = results["attacks"]
    assert row["distortion"] == pytest.approx(reference_distortion(saved_pairs(results, row["key"], pair)), abs=1e-5)
    assert results.to_pandas()["seconds_per_image"][1] == row["seconds"]


def test_an_earlier_releases_run_gets_no_invented_figures():
    results = Results(TESTS / "format-3" / "run")
    row = results["attacks"][0]
    assert row["distortion"] == {"psnr": None, "ssim": None, "l2": row["norms"]["l2"]["mean"]}
    assert "PSNR" not in cost_table(results.summary).header


@pytest.fixture(scope="module")
def four_runs(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("paper")
    options = {"attacks": "fgsm", "eps": "2/255", "progress": False}
    names = "a_1", "b & c", "100%", "[d]"
    return [evaluate(RobustDetector(toy.adapter()), pair, out=folder / name, **options) for name in names]


@pytest.mark.parametrize("kind", ["text", "markdown", "latex"])
@pytest.mark.parametrize("count", [1, 4])
def test_each_table_has_the_figures_of_a_paper(four_runs, kind, count):
    row = four_runs[0]["attacks"][0]
    text = comparison(four_runs[:count], kind)
    assert "VOC07 AP50" in text
    assert f" {row['distortion']['psnr']:.1f} " in text
    assert f" {row['distortion']['ssim']:.3f} " in text
    assert f" {row['seconds'] / 2:.3f}" in text


def test_the_csv_has_them_too(four_runs):
    row = four_runs[0]["attacks"][0]
    _, exported = csv.DictReader(io.StringIO(comparison(four_runs[:1], "csv")))
    assert {name: float(exported[name]) for name in row["distortion"]} == row["distortion"]
    assert float(exported["seconds_per_image"]) == row["seconds"] / 2


def test_what_the_runs_share_is_said_once(four_runs):
    text = comparison(four_runs, "latex")
    assert text.count("The attacker knows the model") == 1
    assert text.count("is limited (another attack than AP descent)") == 1


def test_a_long_table_is_split_into_floats_and_loses_no_row():
    text = as_latex([Table(["run", "AP"], [[f"row{number}x", "1"] for number in range(80)])], ["A note."])
    assert text.count(r"\begin{table*}") == 3
    assert [text.count(f"row{number}x") for number in range(80)] == [1] * 80


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("preamble", ["", r"\usepackage{booktabs,graphicx}"])
def test_the_latex_compiles_with_and_without_its_packages(four_runs, preamble, tmp_path):
    body = comparison(four_runs, "latex") + comparison(four_runs[:1], "latex")
    (tmp_path / "paper.tex").write_text(rf"\documentclass{{article}}{preamble}\begin{{document}}{body}\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
