import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import robust_det

PACKAGE = Path(robust_det.__file__).parent
THEIRS = {"_estimator_requirements", "_version"}  # ART's and torch's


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


NEW_ATTACK = '''
from robust_det.attacks.base import PixelAttack
from robust_det.core.registry import ATTACKS


@ATTACKS.register("brighten")
class Brighten(PixelAttack):
    """Adds light."""

    levels: int = 1

    def run(self, detector, batch):
        return [image + self.levels / 255 for image in batch.images]
'''
SESSION = """
import sys
from robust_det import Results
from robust_det.cli import main
from robust_det.report import page

page._charts = page._gallery = lambda *_: ()
flags = ["evaluate", "--model=toy:adapter", "--device=cpu", f"--data={sys.argv[1]}", "--eps=4/255", "--out=run"]
assert main([*flags, "--attack=brigten"]) == 2
assert main([*flags, "--attack=brighten:levels=3"]) == 0
assert round(Results("run")["attacks"][0]["norms"]["linf"]["max"] * 255) == 3
main(["evaluate", "--help"])
"""


def test_a_new_attack_is_one_new_file(pair, tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "robust_det")
    (tmp_path / "robust_det" / "attacks" / "brighten.py").write_text(NEW_ATTACK)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(Path(__file__).parent)])}
    command = [sys.executable, "-c", SESSION, str(pair)]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Did you mean brighten?" in done.stderr and "brighten," in done.stdout.partition("usage:")[2]
