import numpy as np
import pytest
import torch
from PIL import Image
from robust_det import evaluate, train_patch
from robust_det.attacks import Patch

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


def test_smoothness_smooths(detector, squares, tmp_path):
    def roughness(weight):
        options = {"size": 8, "epochs": 6, "learning_rate": 0.01, "smoothness": weight}
        path = train_patch(detector, squares, out=tmp_path / str(weight), **options)
        return np.abs(np.diff(np.asarray(Image.open(path), float), axis=0)).mean()

    assert roughness(2) < roughness(0) / 2


def test_a_fixed_spot_is_remembered_by_the_png(detector, squares, tmp_path):
    path = train_patch(detector, squares, at=(0.25, 0.5), scale=0.25, epochs=1, out=tmp_path)
    x, y = toy.batch(1)
    rows, columns = np.nonzero((Patch(detector, path).generate(x, y) != x)[0].any(0))
    assert (columns.mean(), rows.mean()) == pytest.approx((16, 24), abs=2.5)
    assert 100 < len(rows) < 260
