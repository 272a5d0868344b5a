"""Text for the user's code is stored and printed only where it is known to be harmless."""

import enum
import hashlib
import json
from functools import partial
from typing import Literal

import pytest
from robust_det.core.specs import Spec, describe, public_command, public_spec

SECRET = "Vx4hush9word"
DEFENSE = f"{__name__}:denoise"


class Border(enum.Enum):
    WRAP = "wrap"


def denoise(images, mode: Literal["mild", "strong"] | None = None, border: Border = Border.WRAP, region="eu", **more):
    return images


def attack(detector, images, targets, account=None):
    raise KeyError(account)


class Client:
    def __init__(self, account=SECRET, tries=1):
        self.account = account
        self.tries = tries


def files_with_the_secret(folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    "option",
    [
        "anything=@",
        "mode=@",
        "region=@",
        "pin=1234#@",
        "url=https://service.invalid/@/detect",
        'headers={"X-Thing":"a,@=b"}',
        "quoted='a,@=b'",
        "pair=(1,'@')",
        "@",
    ],
)
@pytest.mark.parametrize("prefix", [f"{DEFENSE}:", "not_installed:f:", f"apgd:steps=2,objective={DEFENSE}:"])
def test_text_for_the_users_code_is_hidden_whatever_its_name(prefix, option):
    spec = prefix + option.replace("@", SECRET)
    public = public_spec(spec)
    assert SECRET not in public
    assert public == public_spec(public)
    assert public != public_spec(spec.replace(SECRET, "other"))


@pytest.mark.parametrize(
    "spec",
    [
        f"{DEFENSE}:mode=strong,border=wrap,region=eu",
        f"{DEFENSE}:gain=1/2,sizes=(3,5),fast=true,limit=None",
        f"{__name__}:attack:objective=vanish,eps=4/255",
        "apgd:objective=mislabel:target=dog",
        "patch:file=mine.png,classes=person",
    ],
)
def test_our_options_numbers_choices_and_defaults_are_shown(spec):
    assert public_spec(spec) == spec


def unlock(images, pin: str):
    return images


def test_digits_for_an_option_that_is_declared_as_text_are_hidden():
    assert public_spec(f"{__name__}:unlock:pin=20417").startswith(f"{__name__}:unlock:pin=#")


def test_a_digest_is_salted():
    digests = Spec.parse(public_spec(f"{DEFENSE}:one={SECRET},two={SECRET}")).options
    assert digests["one"] != digests["two"]
    assert hashlib.sha256(SECRET.encode()).hexdigest()[:6] not in digests["one"]


def test_objects_are_described_by_the_same_rule():
    assert describe(Client(tries=3)) == "Client(tries=3)"
    assert describe(Client("mine")).startswith("Client(account=#")
    assert describe(partial(denoise, mode="mild", token=SECRET)).startswith(f"{DEFENSE}(mode='mild', token=#")


def test_a_command_hides_a_spec_however_it_is_quoted():
    command = f"""robust-det evaluate --data a:b '--defense={DEFENSE}:x={{"a": "{SECRET}"}}'"""
    command += f" --attack {DEFENSE}:y={SECRET}"
    assert public_command(command).startswith("robust-det evaluate --data a:b '--defense=")
    assert SECRET not in public_command(command)


@pytest.mark.parametrize(
    "words",
    [
        ["evaluate", f"--attack={__name__}:attack:account={SECRET}"],
        ["train", "--epochs=1", "--precision=fp32", "--method=plain"],
        ["patch", "--epochs=1"],
    ],
    ids=["evaluate", "train", "patch"],
)
def test_no_command_prints_or_stores_it(words, shell, pair, tmp_path):
    shared = "--model=toy:adapter", "--device=cpu", f"--data={pair}", f"--out={tmp_path}"
    _, text = shell(*words, *shared, f"--defense={DEFENSE}:subscription={SECRET}")
    assert "error:" not in text
    assert SECRET not in text
    assert files_with_the_secret(tmp_path) == []


def test_a_plans_copy_hides_it_and_drops_comments(shell, pair, tmp_path):
    defense = json.dumps(f'{DEFENSE}:mode=mild,key="{SECRET}"')
    lines = "version = 1", f"data = '{pair}'  # {SECRET}", "attacks = ['none']", "models = ['toy:adapter']"
    (tmp_path / "plan.toml").write_text("\n".join([*lines, "title = 'No. #1'", f"defenses = [{defense}]"]))
    status, text = shell("run", tmp_path / "plan.toml", "--out", tmp_path / "out")
    assert status == 0, text
    assert files_with_the_secret(tmp_path / "out") == []
    assert f"title = 'No. #1'\ndefenses = [\"{DEFENSE}:mode=mild,key=#" in (tmp_path / "out/plan.used.toml").read_text()


def test_a_digest_from_a_printed_command_is_not_taken_for_the_text(make):
    with pytest.raises(ValueError, match="stands for a hidden text"):
        make(preprocessing_defences=public_spec(f"{DEFENSE}:key={SECRET}"))
