"""An attack whose later rounds read what the earlier ones found in the whole set."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from robust_det import Results

import toy
import users_code as mine


def levels(results):
    return round(results["attacks"][0]["norms"]["linf"]["max"] * 255)


def lines(out):
    return [line for path in sorted(out.glob("records/*")) for line in path.read_text().splitlines(True)]


def figures(results):
    return [{key: value for key, value in entry.items() if key != "seconds"} for entry in results["attacks"]]


def test_each_round_reads_the_whole_set_and_the_last_is_scored(run):
    results = run(mine.Rounds, eps="8/255")
    assert levels(results) == 2 + 2
    assert results["attacks"][0]["metrics"] == run("users_code:bluer:levels=4")["attacks"][0]["metrics"]


def test_generate_takes_each_image_as_a_set_of_its_own(detector):
    x, y = toy.batch(3)
    assert np.abs(mine.Rounds(detector, 8 / 255).generate(x, y) - x).max() == pytest.approx(2 / 255, abs=1e-6)


def test_resuming_after_any_record_computes_only_the_rest(run, tmp_path):
    wanted = figures(run(mine.Rounds, out=tmp_path))
    whole = lines(tmp_path)
    assert len(whole) == 2 * 4
    for kept in range(len(whole)):
        first, *others = sorted(tmp_path.glob("records/*"))
        first.write_text("".join(whole[:kept]))
        for path in others:
            path.unlink()
        assert figures(run(mine.Rounds, out=tmp_path)) == wanted
        assert len(lines(tmp_path)) == len(whole)


def test_an_image_tried_again_makes_the_later_rounds_stale(run, make, tmp_path):
    broken = True

    def fails_on_the_tall_attacked_image(images):
        if broken and images.shape[2] > 48 and images[:, 2].mean() > 128.5 / 255:
            raise RuntimeError("no luck")
        return images

    detector = make(toy.Toy(fails_on_the_tall_attacked_image))
    results = run(mine.Rounds, detector, out=tmp_path)
    assert levels(results) == 1 + 1 and "no luck" in results["attacks"][0]["failed"][0]["error"]
    broken = False
    assert figures(run(mine.Rounds, detector, out=tmp_path)) == figures(run(mine.Rounds))


def test_an_unfinished_round_leaves_no_figure(run, shell, tmp_path):
    run(mine.Rounds, out=tmp_path)
    (records,) = tmp_path.glob("records/*")
    records.write_text("".join(line for line in lines(tmp_path) if json.loads(line)["attack"] != "Rounds+round2"))
    assert "Not finished" in shell("report", tmp_path)[1]
    assert Results(tmp_path)["attacks"] == [] and Results(tmp_path).shortfalls(0.0)


def test_a_transfer_reviews_the_source_models_answers_alone(run, make):
    finds_nothing = toy.Toy(lambda images: images * 0)
    assert levels(run(mine.Rounds, source=make(finds_nothing))) == 1


@pytest.mark.slow
def test_two_torchrun_workers_share_their_rounds(run, shell, pair, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    flags = ["--model=toy:adapter", "--device=cpu", "--attack=users_code:Rounds", "--eps=4/255"]
    command = [sys.executable, *launcher, "-m", "robust_det", "evaluate", *flags, f"--data={pair}", f"--out={tmp_path}"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=Path(toy.__file__).parent, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.glob("records/*"))) == Results(tmp_path)["workers"] == 2
    assert figures(Results(tmp_path)) == figures(run("users_code:Rounds"))
    assert shell(*command[command.index("evaluate") :])[0] == 0  # and another process resumes it
    assert len(lines(tmp_path)) == 2 * 4
