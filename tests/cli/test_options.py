"""An option is read as it was meant, or refused, or said to have no effect."""

import json
import logging

import numpy as np
import pytest
from robust_det import Results
from robust_det.attacks import APGD
from robust_det.runs.folder import file_name

import toy


@pytest.fixture
def command(shell, pair, device, tmp_path):
    def command(flags, out="run"):
        usual = ["--model=toy:adapter", f"--data={pair}", f"--device={device}", f"--out={tmp_path / out}"]
        return shell("evaluate", *usual, *flags.split())

    return command


def detections(out, key):
    return json.loads((out / "detections" / f"{key}.json").read_text())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--attack=apgd:objective=vanihs", "Did you mean vanish?"),
        ("--attack=pgd:objective=mislabel:label=blue", "no class named 'blue'"),
        ("--attack=apgd:steps=2.5", "steps cannot be 2.5"),
        ("--attack=apgd:steps=true", "steps cannot be True"),
        ("--attack=apgd:momentum=2", "momentum cannot be 2"),
        ("--attack=apgd:keep=best", "Use detections or objective"),
        ("--attack=apgd:random_start=maybe", "random_start cannot be"),
        ("--attack=apgd:steps=1,steps=2", "each key once"),
        ("--attack=pgd:max_iter=2.5", "max_iter cannot be 2.5"),
        ("--attack=pgd:eps_step=nan", "eps_step"),
        ("--attack=auto:version=99", "version cannot be 99"),
        ("--attack=color:eps=1/255", "has no eps"),
        ("--attack=apgd --norm=2", "tests nothing"),
        ("--defense=jpeg:quality=high", "quality cannot be 'high'"),
        ("--defense=jpeg:qualty=50", "qualty"),
        ("--defense=users_code:contrast:gian=2", "Did you mean gain?"),
        ("--defense=users_code:Contrast:gain=much", "gain cannot be 'much'"),
        ("--objective=users_code:lower:lable=1", "Did you mean label?"),
        ("--objective=users_code:Lower:label=0.5", "label cannot be 0.5"),
        ("--max-detections=0", "whole number"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(command, tmp_path, flags, message):
    status, text = command(flags)
    assert status == 2 and message in text
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["apgd", "pgd"])
def test_false_means_false(command, tmp_path, name):
    words = "false", "False", "0", "true"
    assert command(" ".join(f"--attack={name}:steps=1,random_start={word}" for word in words))[0] == 0
    *noes, yes = (entry["objective_by_step"] for entry in Results(tmp_path / "run")["attacks"])
    assert all(each == noes[0] != yes for each in noes)


@pytest.mark.parametrize("name", ["contrast", "Contrast"])
def test_a_defense_gets_its_options(command, tmp_path, name):
    for gain in (1, 2):
        assert command(f"--attack=none --defense=users_code:{name}:gain={gain}", str(gain))[0] == 0
    plain, doubled = (detections(tmp_path / out, "clean")[0]["score"] for out in "12")
    strengths = [np.log(score / (1 - score)) + 9.5 for score in (plain, doubled)]
    assert strengths[1] == pytest.approx(2 * strengths[0], abs=0.3)
    assert "gain=2" in str(Results(tmp_path / "2")["settings"]["defenses"])


@pytest.mark.parametrize("name", ["lower", "Lower"])
def test_an_objective_gets_its_options(command, tmp_path, name):
    assert command(f"--attack=fgsm --eps=4/255 --objective=users_code:{name}:label=1")[0] == 0
    confident = {each["category_id"] for each in detections(tmp_path / "run", "fgsm") if each["score"] > 0.5}
    assert 6 not in confident and detections(tmp_path / "run", "clean")


@pytest.mark.parametrize(
    ("flags", "setting", "usual"),
    [
        ("--attack=fgsm --steps=3", "steps", None),
        ("--attack=apgd:steps=1 --steps=3", "steps", None),
        ("--attack=noise --objective=vanish", "objective", None),
        ("--attack=color:steps=0,corners=1 --mask=objects", "mask", None),
        ("--attack=noise --every-step", "every_step", False),
        ("--attack=none --norm=2", "norm", "inf"),
        ("--attack=fgsm --draws=9", "draws", 4),
        ("--attack=none --precision=bf16", "precision", "fp32"),
        ("--attack=none --eps=8/255", None, None),
    ],
)
def test_a_flag_of_no_effect_is_named_and_not_shown_as_if_it_had(command, tmp_path, flags, setting, usual):
    status, text = command(flags)
    assert status == 0 and f"{flags.split()[1].partition('=')[0]} has no effect" in text
    assert Results(tmp_path / "run")["settings"].get(setting) == usual


@pytest.mark.parametrize("option", ["steps=3", "batch_size=4", "scale=0.5"])
def test_an_option_that_the_first_release_ignored_only_warns(command, tmp_path, option):
    status, text = command(f"--attack=fgsm:{option}")
    assert status == 0 and f"{option.partition('=')[0]} has no effect, since fgsm" in text
    assert Results(tmp_path / "run")["attacks"][0]["spec"] == "fgsm"


def test_options_in_use_raise_no_warning(run, caplog):
    with caplog.at_level(logging.WARNING):
        run("pgd", objective="vanish", mask="objects", every_step=True, norm=2, eps=1)
    assert caplog.messages == []


def test_keywords_and_units_in_python(detector, caplog):
    x, y = toy.batch(1)
    APGD(detector, steps=1).generate(x, y, maks="objects")
    assert "maks has no effect" in caplog.text
    with pytest.raises(ValueError, match="write 8 / 255"):
        APGD(detector, eps=8)
    with pytest.warns(UserWarning, match="eps is 2/255 on the 8-bit grid"):
        APGD(detector, 2.9 / 255, steps=1).generate(x, y)
    with pytest.raises(ValueError, match="do not normalise"):
        APGD(detector, steps=1).generate((x - 0.51) / 0.225, y)


def test_an_option_counts_as_given_at_its_default_value(shell, pair, tmp_path):
    words = "train", "--model=toy:adapter", "--device=cpu", "--data", pair, "--epochs=1", "--precision=fp32"
    assert "Method free" in shell(*words, "--replays=3", "--out", tmp_path)[1]


@pytest.mark.parametrize(
    ("name", "usable"),
    [("aux", "aux_"), ("NUL.v2", "NUL_.v2"), ("com1", "com1_"), ("conv", "conv"), ("a.con", "a.con")],
)
def test_no_folder_gets_a_name_that_windows_reserves(name, usable):
    assert file_name(name) == usable


def test_an_attacks_files_get_no_name_that_windows_reserves(run):
    def con(detector, images, targets):
        return images

    assert run(con)["attacks"][0]["detections"] == "detections/con_.json"
