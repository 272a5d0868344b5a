import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from robust_det import Results, cli, evaluate
from robust_det.runs.folder import RunFolder

import toy

TESTS = Path(__file__).parents[1]
FLAGS = ["evaluate", "--model=toy:slow", "--device=cpu", "--attack=apgd", "--attack=noise", "--steps=2"]


def figures(results):
    keys = ("metrics", "interval", "rates", "ap_by_step", "norms", "worst", "failed")
    return results["clean"], [{key: entry[key] for key in keys} for entry in results["attacks"]]


def lines(out):
    return [line for path in out.glob("records/*") for line in path.read_text().splitlines(True) if line.endswith("\n")]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return toy.write_coco(tmp_path_factory.mktemp("data"), 24)


@pytest.fixture(scope="module")
def wanted(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    assert cli.main([*FLAGS, f"--data={data}", f"--out={out}"]) == 0
    return figures(Results(out))


def start(launcher, data, out):
    command = [sys.executable, *launcher, "-m", "robust_det", *FLAGS, f"--data={data}", f"--out={out}"]
    environment = os.environ | {"TOY_DELAY": "0.04", "OMP_NUM_THREADS": "1"}
    # A job in a shell's background inherits an ignored SIGINT.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(
        command,
        preexec_fn=listen,
        cwd=TESTS,
        env=environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_records(process, out, count):
    deadline = time.monotonic() + 240
    while len(lines(out)) < count:
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
def test_two_kills_and_an_interrupt_give_the_figures_of_one_run(data, wanted, tmp_path):
    moments = random.Random(0)
    for stop in [signal.SIGKILL] * 2 + [signal.SIGINT]:
        with start([], data, tmp_path) as process:
            wait_for_records(process, tmp_path, len(lines(tmp_path)) + moments.randint(1, 5))
            time.sleep(moments.uniform(0, 0.2))
            process.send_signal(stop)
            message = process.stderr.read()
    assert process.returncode == 130 and "Traceback" not in message and "goes on from there" in message
    assert cli.main([*FLAGS, f"--data={data}", f"--out={tmp_path}"]) == 0
    assert figures(Results(tmp_path)) == wanted
    assert len(lines(tmp_path)) == 24 * 3


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers through /proc")
def test_two_torchrun_workers_with_one_killed_give_the_figures_of_one(data, wanted, tmp_path):
    (tmp_path / "run").mkdir()
    evaluate_some = [*FLAGS[:3], "--attack=apgd", "--steps=2", f"--data={data}", f"--out={tmp_path / 'run'}"]
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "--max-restarts=1",
    ]
    with start(launcher, data, tmp_path / "run") as process:
        wait_for_records(process, tmp_path / "run", 12)
        workers = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        os.kill(int(workers[-1]), signal.SIGKILL)
        message = process.stderr.read()
    assert process.returncode == 0, message
    assert [launch.workers for launch in RunFolder(tmp_path / "run").manifest().launches] == [2, 2]
    assert cli.main(evaluate_some) == 0  # one worker finds nothing left to do
    assert figures(Results(tmp_path / "run")) == wanted
    assert len(lines(tmp_path / "run")) == 24 * 3


def test_a_torn_record_and_a_full_disk(data, wanted, tmp_path, monkeypatch, capsys):
    arguments, calls = [*FLAGS, f"--data={data}", f"--out={tmp_path}"], iter(range(30))

    def fsync(descriptor):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", fsync)
        assert cli.main(arguments) == 2
    assert "Make room on the disk" in capsys.readouterr().err
    (records,) = tmp_path.glob("records/*")
    records.write_bytes(records.read_bytes()[:-25])
    assert cli.main(arguments) == 0
    assert figures(Results(tmp_path)) == wanted


def test_a_further_attack_or_eps_computes_only_what_is_new(make, squares, tmp_path):
    passes = []
    detector = make(toy.Toy(lambda images: passes.extend(images) or images), batch_size=1)
    evaluate(detector, squares, attacks="noise", out=tmp_path)
    passes.clear()
    results = evaluate(detector, squares, attacks="noise", eps=["2/255", "4/255"], out=tmp_path)
    assert len(results["attacks"]) == 2
    assert len(passes) == 8 + (8 + 2) + 4  # the new eps; the clean replay, of two images twice; the attacked one


def test_changes_are_refused_by_name(make, squares, tmp_path):
    copy, out = shutil.copytree(squares.parent, tmp_path / "data") / squares.name, tmp_path / "run"
    evaluate(make(), copy, attacks="noise", out=out)
    retrained = toy.adapter()
    retrained.model.head.bias.data += 1
    for detector, options, name in (
        (make(retrained), {}, "weights_sha256"),
        (make(seed=1), {}, "seed: was 0, now 1"),
        (make(preprocessing_defences="jpeg"), {}, "defenses"),
        (make(), {"steps": 3}, "steps: was None, now 3"),
        (make(), {"limit": 2}, "images: was 8, now 2"),
    ):
        with pytest.raises(ValueError, match=name):
            evaluate(detector, copy, attacks="noise", out=out, **options)
    shutil.copy(copy.with_name("2.png"), copy.with_name("0.png"))
    with pytest.raises(ValueError, match="data_pixels_sha256"):
        evaluate(make(), copy, attacks="noise", out=out)


def test_a_second_writer_and_a_foreign_folder_are_refused(detector, squares, tmp_path):
    with RunFolder(tmp_path).locked(), pytest.raises(ValueError, match="another run is writing"):
        evaluate(detector, squares, out=tmp_path)
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(ValueError, match="holds other files"):
        evaluate(detector, squares, out=tmp_path)


def test_a_format_1_folder_opens_whole(tmp_path):
    folder = shutil.copytree(TESTS / "format-1", tmp_path / "run")
    stored = json.loads((folder / "results.json").read_text())
    (folder / "results.json").unlink()
    assert cli.main(["report", str(folder)]) == 0
    rebuilt = Results(folder)
    assert {name: rebuilt["clean"][name] for name in stored["clean"]} == pytest.approx(stored["clean"])
    for ours, theirs in zip(rebuilt["attacks"], stored["attacks"], strict=True):
        assert theirs.keys() <= ours.keys()
        assert {name: ours["metrics"][name] for name in theirs["metrics"]} == pytest.approx(theirs["metrics"])
        for key in ("per_class", "ap_by_step", "rates"):
            assert ours[key] == pytest.approx(theirs[key])


def test_reading_an_unfinished_run_says_how_to_finish_it(run):
    path = run("noise").path
    (path / "results.json").unlink()
    with pytest.raises(FileNotFoundError, match="has not finished; repeat its command"):
        Results(path)
