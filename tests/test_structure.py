import ast
import graphlib
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import grimp
import pytest
import robust_det
from robust_det.attacks import PixelAttack
from robust_det.core.registry import ATTACKS

PACKAGE = Path(robust_det.__file__).parent
THEIRS = {"_estimator_requirements", "_version", "_modules"}  # ART's and torch's


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in THEIRS


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", getattr(node, "id", ""))


def reached_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("robust_det"):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield node.attr


@pytest.mark.slow
def test_no_package_reaches_for_anothers_underscored_names():
    trees = {path.relative_to(PACKAGE): ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}
    owners = {}
    for path, tree in trees.items():
        for name in filter(is_private, defined_names(tree)):
            owners.setdefault(name, set()).add(path.parts[0])
    reaches = [
        f"{path}: {name}"
        for path, tree in trees.items()
        for name in reached_names(tree)
        if name in owners and path.parts[0] not in owners[name]
    ]
    assert reaches == []


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("robust_det", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    del imports["robust_det"]  # the public names, which it loads on first use
    graphlib.TopologicalSorter(imports).prepare()


def test_no_folder_has_more_than_16_modules():
    counts = Counter(path.parent.name for path in PACKAGE.rglob("*.py") if path.stem != "__init__")
    assert {name: count for name, count in counts.items() if count > 16} == {}


def test_an_attack_can_be_registered_anywhere(run, monkeypatch):
    monkeypatch.setattr(ATTACKS, "_entries", dict(ATTACKS._entries))

    @ATTACKS.register("brighten")
    class Brighten(PixelAttack):
        levels: int = 1

        def run(self, detector, batch):
            return [image + self.levels / 255 for image in batch.images]

    assert round(run("brighten:levels=3")["attacks"][0]["norms"]["linf"]["max"] * 255) == 3
    with pytest.raises(ValueError, match="Did you mean brighten"):
        run("brigten")
    with pytest.raises(ValueError, match="built-in"):
        ATTACKS.register("pgd")


@pytest.mark.slow
def test_reading_comparing_and_reporting_a_run_imports_neither_torch_nor_art(tmp_path):
    run = shutil.copytree(Path(__file__).with_name("format-2") / "run", tmp_path / "run")
    script = f"""
import sys
from robust_det import Results
from robust_det.cli import main

assert str(Results({str(run)!r})) and Results({str(run)!r}).compare({str(run)!r})["rows"]
assert main(["report", {str(run)!r}]) == 0
assert not {{"torch", "art"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
