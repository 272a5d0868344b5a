"""Checks the README and the manual: their examples run, and the pages and flags that they name exist."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image
from robust_det.attacks import ap_descent, suite
from robust_det.cli import main
from robust_det.cli.arguments import parser, read_options
from robust_det.core.settings import ModelOptions
from robust_det.data import discover
from robust_det.data.labels import coco_names
from robust_det.detectors import loading
from robust_det.detectors.huggingface import adapter as huggingface
from robust_det.detectors.torchvision import base as torchvision_base
from robust_det.plans.file import PlanFile
from torch import nn

import zoo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = runpy.run_path(str(ROOT / "scripts" / "reference.py"))
EXAMPLE = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
SHRINK = 5  # how many times smaller the stand-in photos are
GATE_FLAGS = {"--fail-under", "--max-drop"}
# These take no notice of --steps.
SHORT_ATTACKS = {"transfer": "transfer:steps=1", "adaptive-patch": "adaptive-patch:steps=1"}


def text_of(file):
    return file.read_text("utf-8")


@pytest.fixture(scope="module")
def small_photos(tmp_path_factory):
    """A folder with small copies of the bundled photos, and their labels."""
    folder = tmp_path_factory.mktemp("photos")
    labels = json.loads(text_of(discover.SAMPLE))
    for entry in labels["images"]:
        photo = Image.open(discover.SAMPLE.with_name(entry["file_name"])).reduce(SHRINK)
        photo.save(folder / entry["file_name"])
        entry["width"], entry["height"] = photo.size
    for annotation in labels["annotations"]:
        annotation["bbox"] = [value / SHRINK for value in annotation["bbox"]]
        annotation.pop("area", None)
    labels["images"] = labels["images"][:2]  # the second is the coffee, which examples name
    labels["annotations"] = labels["annotations"][:4]
    (folder / discover.SAMPLE.name).write_text(json.dumps(labels))
    return folder


@pytest.fixture
def stand_ins(small_photos, tmp_path, monkeypatch):
    """Small models and data in place of the downloads and the user's files, and short attacks."""

    def torchvision(name, weights):
        if "rcnn" in name:
            return zoo.small_faster_rcnn(91), coco_names()
        model = zoo.small_retinanet(91)
        cup = coco_names().index("cup")
        model.head.classification_head.cls_logits.bias.data[cup::91] += 3  # so that it reports a class of the data
        return model, coco_names()

    def hugging_face(name):
        return zoo.hugging_face_model(name, id2label=dict(enumerate(name or "N/A" for name in coco_names())))

    def adapt(model, options, real=loading._adapt):
        is_stand_in = isinstance(model, nn.Module | tuple)
        return real(model, ModelOptions(min_size=48, max_size=64) if is_stand_in else options)

    labels = json.loads(text_of(small_photos / discover.SAMPLE.name))
    labels |= {"images": labels["images"][1:], "annotations": labels["annotations"][1:]}
    for name in ("my-data", "other-data"):
        folder = shutil.copytree(small_photos, tmp_path / name)
        (folder / discover.SAMPLE.name).write_text(json.dumps(labels))
    zoo.photo(0)  # the zoo keeps the first bundled photos that it reads, so it must get the real ones
    monkeypatch.setattr(discover, "SAMPLE", small_photos / discover.SAMPLE.name)
    monkeypatch.setattr(discover, "read_val2017", lambda *_: discover.load_dataset(limit=1))
    monkeypatch.setattr(loading, "_adapt", adapt)
    monkeypatch.setattr(torchvision_base, "build", torchvision)
    monkeypatch.setattr(huggingface, "load", hugging_face)
    monkeypatch.setattr(ap_descent, "_STEPS_UNTIL_CONVERGED", (0, 1, 1))
    monkeypatch.setattr(suite, "MEMBERS", ("ap-descent:steps=1", "noise"))
    monkeypatch.setattr(suite, "BLACK_BOX_MEMBERS", ("guided:queries=2",))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def commands_in(code):
    """Return the words of each `robust-det` command in some shell code."""
    lines = re.findall(r"(?:^|&& |-m )robust[-_]det (.*)", code.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def shortened(words):
    """Return a command that takes the least work."""
    if words[0] in ("train", "patch"):
        return [*words, "--epochs=1"]
    if words[0] != "evaluate":
        return words
    return [*(SHORT_ATTACKS.get(word, word) for word in words), "--steps=2"]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(text_of(page))], ids=lambda page: page.name)
def test_examples_run(page, stand_ins):
    names = {}
    for language, code in EXAMPLE.findall(text_of(page)):
        if file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        else:
            for words in commands_in(code):
                # A stand-in's random weights fail every gate.
                expected_status = 1 if GATE_FLAGS.intersection(words) else 0
                assert main(shortened(words)) == expected_status, words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_that_cannot_run_here_have_valid_flags(page):
    for code in re.findall(r"^```bash\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL):
        for words in commands_in(code):
            flags = vars(parser().parse_args(words))
            read_options(flags.pop("command"), flags)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_flags_in_the_text_exist(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", text_of(page))
    known = set(re.findall(r"--[\w-]+", "\n".join(REFERENCE["flags"]())))
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", prose)) <= known


@pytest.mark.parametrize("page", [page for page in PAGES if "```toml" in text_of(page)], ids=lambda page: page.name)
def test_plans_are_valid(page, tmp_path):
    for plan in re.findall(r"^```toml\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL):
        (tmp_path / "plan.toml").write_text(plan)
        assert PlanFile(tmp_path / "plan.toml").runs


def anchors_of(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", text_of(page))
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def references_in(file):
    """Yield the file and the anchor of each Markdown link, and of each mention of a page of the manual."""
    text = text_of(file)
    if file.suffix in (".md", ".ipynb"):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            yield file.parent / path if path else file, anchor
    for path, anchor in re.findall(r"\b(docs/[\w-]+\.md)(?:#([\w-]+))?", text):
        yield ROOT / path, anchor


def test_every_page_and_anchor_that_is_named_exists():
    patterns = ("*.md", "docs/*.md", "notebooks/*.ipynb", "scripts/*.py", "robust_det/**/*.py", "robust_det/**/*.html")
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    broken = [
        f"{file.relative_to(ROOT)}: {target.name}#{anchor}"
        for file in files
        for target, anchor in references_in(file)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_files_in_the_text_exist(page):
    paths = re.findall(r"\b(?:robust_det|scripts|tests)/[\w/]+\.py", text_of(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    table = list(REFERENCE["front_page"]())[-1]
    assert set(re.findall(r"\((.*?\.md)\)", table)) == {page.name for page in PAGES[1:]}


def test_the_page_of_names_is_that_of_todays_code():
    assert text_of(ROOT / "docs" / "names.md") == REFERENCE["as_page"](REFERENCE["names"]()), "run scripts/reference.py"
