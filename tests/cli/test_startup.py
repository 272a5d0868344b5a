"""The command's quick imports, in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

PROGRAM = """
import sys
from robust_det.cli import main

assert main(["evaluate", "--model=toy:adapter", "--device=cpu", "--steps=1", "--data", *sys.argv[1:]]) == 0
assert "art.attacks.evasion" not in sys.modules
assert "sklearn" not in sys.modules

import art.utils
from art.attacks.evasion import DPatch
from robust_det.attacks import APGD

assert art.__version__
assert art.utils.projection
assert art.estimators.classification.PyTorchClassifier
assert issubclass(APGD, art.attacks.EvasionAttack)
assert issubclass(DPatch, art.attacks.attack.EvasionAttack)
"""


def test_a_run_imports_little_of_art_and_the_rest_can_follow(pair, tmp_path):
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", PROGRAM, pair, "--out", tmp_path / "run"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
