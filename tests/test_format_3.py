"""Folders that earlier releases wrote open whole, and get a grade.

`format-3/commands.txt` has the commands that wrote those of format 3. Their HTML reports are left out for size.
"""

import json
import shutil
from pathlib import Path

import pytest
from robust_det import Results

from test_format_2 import FIGURES, as_stored, rows

TESTS = Path(__file__).parent


@pytest.mark.parametrize("name", ["run", "black-box", "rcnn", "plan/runs/squares"])
def test_a_run_opens_and_is_rebuilt_with_the_same_figures(name, shell, tmp_path):
    folder = shutil.copytree(TESTS / "format-3" / name, tmp_path / "run")
    stored = json.loads((folder / "results.json").read_text())
    opened = Results(folder)
    assert shell("report", folder)[0] == 0
    assert dict(Results(folder)) == dict(opened)
    assert as_stored(opened["clean"], stored["clean"]) == pytest.approx(stored["clean"])
    assert [gate["passed"] for gate in opened["gates"]] == [gate["passed"] for gate in stored["gates"]]
    for now, then in zip(rows(opened), rows(stored), strict=True):
        for field in FIGURES:
            assert as_stored(now[field], then[field]) == pytest.approx(then[field]), (now["key"], field)


@pytest.mark.parametrize(
    ("folder", "key", "grade", "limits"),
    [
        ("format-1", "apgd", "limited", ["another attack than AP descent"]),
        ("format-1-auto", "auto", "limited", ["another attack than AP descent"]),
        ("format-2/run", "auto", "robust", []),
        ("format-2/run", "ap-descent", "limited", ["only 2 steps"]),
        ("format-3/run", "auto", "robust", []),
        ("format-3/run", "ap-descent", "limited", ["only 10 steps"]),
        ("format-3/black-box", "square", "limited", ["a black box"]),
        ("format-3/rcnn", "apgd", "faulty", ["another attack than AP descent"]),  # its weights are random
    ],
)
def test_a_stored_row_gets_its_grade(folder, key, grade, limits):
    (row,) = [row for row in Results(TESTS / folder)["attacks"] if row["key"] == key]
    assert (row["grade"], row["limits"]) == (grade, limits)
