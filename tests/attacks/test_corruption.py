import json
import random
import sys

import imagecorruptions
import numpy as np
import pytest
import torch
from PIL import Image
from robust_det import Results, cli
from robust_det.attacks import corruption
from robust_det.attacks.corruption import Corruption
from robust_det.core.corruptions import NAMES, corruption_attacks
from robust_det.data.discover import SAMPLE
from robust_det.report.plots import charts

import toy

NOTHING = {"boxes": np.zeros((0, 4)), "labels": np.zeros(0, int)}


def photo(height, width):
    return np.array(Image.open(SAMPLE.with_name("cat.jpg")).convert("RGB").resize((width, height)))


def as_batch(*images):
    return [torch.from_numpy(each).permute(2, 0, 1) / 255 for each in images]


def test_the_names_are_the_librarys():
    assert list(NAMES) == imagecorruptions.get_corruption_names()


@pytest.mark.slow
def test_the_saved_images_equal_the_librarys_own_and_mpc_is_their_mean(run):
    """All 75, through the runner, from the seed in each record."""
    pixels, target = toy.scene(0)
    pixels[:, 48:] = photo(48, 16)[..., :1]  # grey, so that the model still works on the clean image
    data = [(as_batch(pixels)[0], target)]
    gates = [{"metric": "rPC", "at_least": 0.99}, {"metric": "mPC", "at_least": 0, "class": "green"}]
    results = run(None, data=data, corruptions="all", save_images=True, gates=gates)
    (file,) = results.path.glob("records/*")
    seeds = {line["attack"]: line.get("parameters", {}).get("seed") for line in map(json.loads, file.open())}
    rows = results["corruptions"]["rows"]
    assert len(rows) == 75 and results["attacks"] == []
    for row in rows:
        np.random.seed(seed := int(seeds[row["key"]]))
        own = {"seed": seed} if row["name"] in ("impulse_noise", "glass_blur") else {}
        theirs = imagecorruptions.corrupt(pixels, row["severity"], row["name"], **own)
        (ours,) = (results.path / "images" / f"{row['name']}-{row['severity']}").iterdir()
        np.testing.assert_array_equal(Image.open(ours), theirs, err_msg=row["key"])
    mean = np.mean([row["metrics"]["AP"] for row in rows])
    assert 0 < mean < results["clean"]["AP"] < 1.001
    assert results["corruptions"]["mPC"] == pytest.approx(mean)
    assert results["corruptions"]["rPC"] == pytest.approx(mean / results["clean"]["AP"])
    assert [(each["passed"], each["value"]) for each in results["gates"]] == [
        (False, results["corruptions"]["rPC"]),
        (True, pytest.approx(np.mean([row["per_class"]["green"] for row in rows]))),
    ]
    assert f"COCO-C (mPC): {100 * mean:.1f}" in str(results)
    heat = charts.plot_corruptions(results).axes[0].images[0].get_array()
    assert heat.shape == (15, 5) and heat.mean() == pytest.approx(100 * mean)


@pytest.mark.parametrize("name", NAMES)
def test_small_and_grey_images_repeat_whatever_their_batch_mates(detector, name):
    grey = np.repeat(photo(40, 33)[..., :1], 3, 2)
    images = as_batch(photo(9, 5), photo(1, 70), grey)
    attack, state = Corruption(detector, name=name, severity=5), (np.random.get_state()[1].copy(), random.getstate())
    together = attack.generate(images, [NOTHING] * 3)
    assert [each.shape for each in together] == [each.shape for each in images]
    assert not torch.equal(together[2], images[2])
    assert torch.equal(attack.generate(images[2:])[0], together[2])
    assert (np.random.get_state()[1] == state[0]).all() and random.getstate() == state[1]


def test_each_image_and_seed_draws_its_own(make):
    def noise(seed, level):
        image = torch.full((3, 32, 32), level / 255)
        return (Corruption(make(seed=seed), name="gaussian_noise", severity=1).generate([image])[0] - image).flatten()

    assert torch.corrcoef(torch.stack([noise(0, 128), noise(1, 128), noise(0, 129)])).triu(1).abs().max() < 0.1


def test_a_part_is_never_called_mpc_and_needs_no_gradients(run, make, tmp_path):
    class OnlyDetects(toy.Adapter):
        def detect(self, images):
            return [toy.Candidates(*pair).detections() for pair in zip(*self.model(torch.stack(images)), strict=True)]

    detector = make(OnlyDetects(toy.Network(), toy.CLASSES))
    run(None, detector, corruptions="Fog:severity=3", out=tmp_path)
    results = run("corruption:severity=3", detector, corruptions="pixelate", out=tmp_path)
    assert [row["key"] for row in results["corruptions"]["rows"]] == ["fog-3", *(f"pixelate-{n}" for n in range(1, 6))]
    assert sum(len(path.read_text().splitlines()) for path in tmp_path.glob("records/*")) == 2 * 7
    assert results["corruptions"]["mPC"] is results["corruptions"]["rPC"] is None
    assert "mPC" not in str(results) and "mPC on" not in str(results)
    assert "mPC" not in str(results.compare(results))
    assert list(results.to_pandas()["attack"])[1] == "fog:severity=3"
    with pytest.raises(ValueError, match="needs all 15"):
        run(None, detector, corruptions="fog", gates=[{"metric": "rPC", "at_least": 0.5}])


def test_a_corruption_that_fails_fails_the_gate(pair, tmp_path, monkeypatch, shell):
    monkeypatch.setattr(corruption, "_library", lambda: lambda *_: 1 / 0)
    flags = "--model=toy:adapter", f"--data={pair}", "--corruption=fog:severity=1", f"--out={tmp_path}"
    status, text = shell("evaluate", *flags, "--fail-under=0")
    assert status == 1 and "ZeroDivisionError" in text and "FAULTY, do not quote" in " ".join(text.split())
    assert Results(tmp_path)["corruptions"]["faults"] == ["images failed"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fgo", "Did you mean fog"),
        ("fog:severity=6", "1 to 5"),
        ("fog:level=2", "severity=N"),
        ("fog:3", "cannot read"),
    ],
)
def test_a_bad_name_gets_a_message(text, message):
    with pytest.raises(ValueError, match=message):
        corruption_attacks(text)


def test_what_cannot_work_is_refused_before_any_work(run, pair, monkeypatch, capsys, tmp_path):
    with pytest.raises(ValueError, match="drop --threat resized"):
        run(None, corruptions="fog", threat="resized")
    monkeypatch.setitem(sys.modules, "imagecorruptions", None)
    assert cli.main(["evaluate", "--model=toy:adapter", "--corruption=all", f"--out={tmp_path}/run"]) == 2
    assert "robust_det[corruptions]" in capsys.readouterr().err and not (tmp_path / "run").exists()
