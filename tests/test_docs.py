"""Runs the examples in the README and the docs, with small stand-ins for whatever they would download."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from robust_det.cli import main
from robust_det.core.settings import ModelOptions
from robust_det.data import discover
from robust_det.data.labels import coco_names
from robust_det.detectors import loading as registry
from robust_det.detectors.huggingface import adapter as huggingface
from robust_det.detectors.torchvision import base as torchvision_base
from torch import nn

import zoo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    def torchvision(name, weights):
        model = zoo.small_faster_rcnn(91) if "rcnn" in name else zoo.small_retinanet(91)
        if "rcnn" not in name:  # so that it reports a class of the data
            model.head.classification_head.cls_logits.bias.data[coco_names().index("cup") :: 91] += 3
        return model, coco_names()

    def hugging_face(name):
        return zoo.hugging_face_model(name, id2label=dict(enumerate(each or "N/A" for each in coco_names())))

    def adapt(model, options, real=registry._adapt):
        is_stand_in = isinstance(model, nn.Module | tuple)
        return real(model, ModelOptions(min_size=48, max_size=64) if is_stand_in else options)

    document = json.loads(discover.SAMPLE.read_text())
    document |= {"images": document["images"][1:2], "annotations": document["annotations"][1:4]}  # the coffee
    for name in ("my-data", "other-data"):
        folder = shutil.copytree(discover.SAMPLE.parent, tmp_path / name)
        (folder / discover.SAMPLE.name).write_text(json.dumps(document))
    monkeypatch.setattr(registry, "_adapt", adapt)
    monkeypatch.setattr(torchvision_base, "build", torchvision)
    monkeypatch.setattr(huggingface, "load", hugging_face)
    monkeypatch.setattr(discover, "read_val2017", lambda *_: discover.load_dataset(limit=1))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, stand_ins):
    names = {}
    for language, code in EXAMPLE.findall(page.read_text()):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        else:
            for command in re.findall(r"robust-det (.*)", code):
                assert main(shlex.split(command)) == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_is_that_of_todays_code():
    for path, text in runpy.run_path(str(ROOT / "scripts" / "reference.py"))["pages"]().items():
        assert path.read_text("utf-8") == text, "run scripts/reference.py"
