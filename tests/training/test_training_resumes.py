import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from robust_det import RobustDetector, train, train_patch
from robust_det.report import training as page
from robust_det.training import run
from robust_det.training.trainer import Trainer
from safetensors.torch import load_file

import toy


@pytest.fixture
def fit(squares, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_charts", lambda account: ())

    def fit(out, model=None, data=squares, seed=0, **options):
        detector = (
            model
            if isinstance(model, RobustDetector)
            else RobustDetector(model or tiny.rcnn(), device="cpu", seed=seed)
        )
        return load_file(train(detector, data, out=tmp_path / out, **{"epochs": 2, "progress": False} | options))

    return fit


def assert_equal(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), atol=0, rtol=0)


def launch(out, *flags, workers=(), **variables):
    """The command in a process of its own, without the charts."""
    script = out.with_name("main.py")
    script.write_text(
        "from robust_det.report import training\nfrom robust_det.cli import main\n"
        "training._charts = lambda account: ()\nraise SystemExit(main())"
    )
    here = Path(__file__).parent
    paths = os.pathsep.join([str(here), str(here.parent), str(here.parents[1])])
    command = [sys.executable, *workers, script, "train", "--device=cpu", f"--out={out}", *map(str, flags)]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": paths} | variables, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(("batch", "options"), [(3, {}), (1, {"method": "pgd", "steps": 1, "precision": "fp16"})])
def test_an_interrupted_call_resumes_within_an_epoch(options, batch, fit, monkeypatch):
    whole, learn, learnt = fit("whole", **options), Trainer.learn, []

    def interrupted(self, each):
        learnt.append(each.number)
        if len(learnt) == batch + 1:
            raise KeyboardInterrupt
        return learn(self, each)

    monkeypatch.setattr(run, "_SAVE_EVERY", 0)
    monkeypatch.setattr(Trainer, "learn", interrupted)
    detector = RobustDetector(tiny.rcnn(), device="cpu")
    state = torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        fit("broken", detector, **options)
    assert_equal(fit("broken", detector, **options), whole)
    assert_equal(fit("broken", detector, **options), whole)  # though the model is now the trained one
    assert learnt == [*range(batch + 1), *range(batch, 4)]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
def test_a_killed_command_resumes(fit, squares, tmp_path):
    killed = launch(tmp_path / "broken", "--model=tiny:mortal", "--data", squares, "--epochs=2", KILL_AT="3")
    assert killed.returncode == -9 and (tmp_path / "broken" / "state.pt").exists()
    assert_equal(fit("broken", "tiny:mortal"), fit("whole", "tiny:mortal"))


@pytest.mark.slow
@pytest.mark.parametrize("write", [3, 4])  # the second epoch's state, and its weights
def test_a_full_disk_loses_nothing(write, fit, shell, squares, tmp_path, monkeypatch):
    whole, write_bytes, paths = fit("whole", "tiny:rcnn"), Path.write_bytes, []

    def filling(path, data):
        paths.append(path)
        write_bytes(path, data[:100] if len(paths) == write else data)
        if len(paths) == write:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", filling)
    flags = "train", "--model=tiny:rcnn", "--device=cpu", "--data", squares, "--epochs=2", "--out", tmp_path / "broken"
    status, text = shell(*flags)
    assert status == 2 and "Make room on the disk" in text
    assert load_file(tmp_path / "broken" / "weights.safetensors").keys() == whole.keys()
    assert shell(*flags)[0] == 0
    assert_equal(load_file(tmp_path / "broken" / "weights.safetensors"), whole)


def test_a_changed_setting_is_refused_by_name(fit, pair, tmp_path):
    fit("out", toy.Toy())
    other = toy.Toy()
    other.model.head.bias.data += 1
    for change, name in [
        ({"eps": "2/255"}, "eps: was"),
        ({"epochs": 3}, "epochs: was 2, now 3"),
        ({"seed": 1}, "seed: was 0, now 1"),
        ({"data": pair}, "images: was 8, now 2"),
        ({"val": pair}, "val_images: was None"),
        ({"model": other}, "weights_sha256"),
        ({"model": toy.Toy(lambda images: images * 2)}, "Toy.before has changed"),
    ]:
        with pytest.raises(ValueError, match=name):
            fit("out", **{"model": toy.Toy()} | change)
    (tmp_path / "out" / "state.pt").write_bytes(b"PK\3\4 and no more")
    with pytest.raises(ValueError, match=r"state\.pt is damaged"):
        fit("out", toy.Toy())


@pytest.mark.slow
def test_two_workers_train_as_one_with_twice_the_batch(fit, squares, pair, tmp_path):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    options = {"method": "plain", "precision": "fp32", "epochs": 2, "val": pair, "eps": "1/255"}
    flags = [f"--{name}={value}" for name, value in options.items()]
    done = launch(
        tmp_path / "two", "--model=toy:adapter", "--data", squares, "--batch-size=2", *flags, workers=torchrun
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Saved") == 1
    alone = fit("one", "toy:adapter", batch_size=4, **options)
    torch.testing.assert_close(load_file(tmp_path / "two" / "weights.safetensors"), alone, atol=1e-5, rtol=0)
    assert not torch.allclose(alone["head.weight"], toy.Network().head.weight, atol=1e-4)
    two, one = ((tmp_path / name / "curves.csv").read_text().split(",")[-5:] for name in ("two", "one"))
    assert list(map(float, two)) == pytest.approx(list(map(float, one)))
    with pytest.raises(ValueError, match="workers: was 2, now 1"):
        fit("two", "toy:adapter", batch_size=2, **options)


def test_a_damaged_checkpoint_leaves_the_weights_alone(fit, tmp_path):
    good = fit("out", "toy:adapter")
    state = bytearray((tmp_path / "out/state.pt").read_bytes())
    start = state.rindex(good["head.weight"].numpy().tobytes())
    state[start : start + 64] = bytes(64)
    (tmp_path / "out/state.pt").write_bytes(state)
    with pytest.raises(ValueError, match="is damaged"):
        fit("out", "toy:adapter")
    assert_equal(load_file(tmp_path / "out/weights.safetensors"), good)


def test_a_run_goes_on_with_the_method_that_it_began_with(fit):
    assert_equal(fit("out", "toy:adapter", method="free"), fit("out", "toy:adapter"))
    with pytest.raises(ValueError, match="method: was free, now ap-descent"):
        fit("out", "toy:adapter", method="ap-descent")


@pytest.mark.slow
def test_two_workers_train_on_ap(squares, tmp_path):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    done = launch(
        tmp_path / "two", "--model=tiny:rcnn", "--data", squares, "--batch-size=2", "--epochs=1", workers=torchrun
    )
    assert done.returncode == 0, done.stderr
    assert len(torch.load(tmp_path / "two" / "state.pt")["trainer"]["ap_loss"]) == 4  # the first batch is pgd's


@pytest.mark.parametrize("job", [train, train_patch])
def test_what_no_hash_sees_shows_in_the_replayed_losses(job, make, pair, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_charts", lambda account: ())
    gain = tmp_path / "gain"

    def start():
        """The gain acts only on images with more blue than a clean one has."""
        model = toy.Toy(lambda x: x * float(gain.read_text()) if x[:, 2].max() > 131 / 255 else x)
        return job(make(model), pair, epochs=1, out=tmp_path / "out", progress=False)

    gain.write_text("1")
    assert start() == start()
    gain.write_text("0.5")
    with pytest.raises(ValueError, match="the model's results have changed"):
        start()


def test_a_changed_attribute_of_the_model_is_refused_by_name(fit):
    def model(limit):
        adapter = toy.Toy()
        adapter.model = torch.nn.Sequential(torch.nn.Hardtanh(0, limit), adapter.model)
        return adapter

    fit("out", model(1.0), epochs=1)
    with pytest.raises(ValueError, match=r"Hardtanh\.max_val has changed"):
        fit("out", model(0.9), epochs=1)


@pytest.mark.parametrize("options", [{"epochs": 2}, {"method": "pgd", "objective": "vansh"}])
def test_a_refused_training_leaves_the_head_and_its_names(options, fit):
    def detector():
        return RobustDetector(tiny.rcnn(5), classes=list("abcd"), device="cpu")

    fit("out", detector(), epochs=1, method="plain")
    refused = detector()
    head = refused.model.roi_heads.box_predictor.cls_score
    weight = head.weight
    with pytest.raises(ValueError, match=r"--out|vanish"):
        fit("out", refused, **options)
    assert head.weight is weight
    assert head.out_features == 5
    assert refused.classes == [None, *"abcd"]
    assert_equal(refused.model.state_dict(), tiny.rcnn(5).state_dict())
