"""Runs the examples in the docstrings, with the toy detector in place of whatever they would download."""

import doctest
import functools
import importlib
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import robust_det
import torch
from PIL import Image
from robust_det import RobustDetector, attacks, evaluate, report
from robust_det.attacks.batch import Batch
from robust_det.data import load_dataset
from robust_det.data.labels import coco_names
from robust_det.detectors import loading

import toy

PACKAGE = Path(robust_det.__file__).parent
MODULES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>>" in path.read_text("utf-8")
]
PLAN = """version = 1
data = "labels.json"
attacks = ["ap-descent"]
[[models]]
name = "candidate"
model = "toy:adapter"
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The files that the examples name."""
    folder = tmp_path_factory.mktemp("examples")
    labels = toy.write_coco(folder, 2)
    for split in ("train", "test"):
        shutil.copy(labels, folder / f"{split}.json")
    (folder / "photos").mkdir()
    (folder / "runs/patch").mkdir(parents=True)
    for name in ("cat.jpg", "photos/cat.jpg", "runs/patch/patch.png"):
        Image.fromarray(toy.scene(0)[0]).save(folder / name, quality=100, subsampling=0)
    Image.fromarray(toy.scene(5)[0]).save(folder / "5.png")
    Image.fromarray(toy.scene(6, height=56)[0]).save(folder / "6.png")
    (folder / "val.json").write_text(labels.read_text().replace("0.png", "5.png").replace("1.png", "6.png"))
    (folder / "plan.toml").write_text(PLAN)
    evaluate(RobustDetector(toy.adapter()), labels, attacks=["pgd", "apgd"], out=folder / "runs/old", progress=False)
    for name in ("new", "sweep"):
        shutil.copytree(folder / "runs/old", folder / "runs" / name)
    return folder


@pytest.fixture
def names(files, tmp_path, monkeypatch):
    """The variables that the examples take for granted."""

    def load_adapter(options, real=loading.load_adapter):
        return toy.adapter() if isinstance(options.model, str) else real(options)

    monkeypatch.setattr(loading, "load_adapter", load_adapter)
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    detector, (x, y) = RobustDetector(toy.adapter()), toy.batch(1)
    images = list(torch.from_numpy(x))
    public = {name: getattr(module, name) for module in (robust_det, attacks, report) for name in module.__all__}
    return public | {
        "np": np,
        "torch": torch,
        "load_dataset": load_dataset,
        "coco_names": coco_names,
        "evaluate": functools.partial(on_squares, progress=False),
        "detector": detector,
        "source": RobustDetector(WithFeatures()),
        "train": functools.partial(robust_det.train, epochs=1, progress=False),
        "explore": explored,
        "images": images,
        "targets": [SimpleNamespace(**y[0], scores=np.ones(2))],
        "metadata": [{"id": 0}],
        "x": x,
        "y": y,
        "attacked": x,
        "results": robust_det.Results("runs/old"),
        "batch": Batch.of(images, detector.detector.targets(y)),
        "predict": print,
    }


class WithFeatures(toy.Toy):
    def features(self, images):
        return [[self.model.head(image)] for image in images]


def explored(detector):
    """An explorer on which an attack has been tried."""
    explorer = robust_det.explore(detector)
    explorer.run("cat.jpg", "fgsm")
    return explorer


def on_squares(detector, data="labels.json", **options):
    if "corruptions" in options:  # all 75 take too long
        options["corruptions"] = "contrast"
    return evaluate(detector, data, **options)


class Runner(doctest.DebugRunner):
    """Compares an example's output only where the docstring shows one."""

    def report_failure(self, out, test, example, got):
        assert not example.want, f"{example.source} gave {got}"


@pytest.mark.slow
@pytest.mark.parametrize("name", MODULES)
def test_the_examples_run(name, names):
    module = importlib.import_module(name)
    examples = [test for test in doctest.DocTestFinder().find(module, globs=vars(module) | names) if test.examples]
    assert examples
    for test in examples:
        Runner().run(test)
