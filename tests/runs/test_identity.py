"""A stored record is reused for the same work, and only for that."""

import itertools
import linecache
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from robust_det import RobustDetector
from robust_det.attacks import APGD
from robust_det.core import registry
from robust_det.evaluation.provenance import identify
from robust_det.runs.identity import changed_names

import toy
import users_code as mine

PRELUDE = """
import collections, functools, os, re
import numpy as np, torch
from PIL import Image
from robust_det.attacks import PixelAttack
import toy, users_code as mine
"""


CELL_NUMBERS = itertools.count()


def cell(source, value):
    """What `source` names `it`, with `value` in place of its `@@`, as a notebook would run it."""
    text = PRELUDE + source.replace("@@", str(value))
    file = f"<cell {next(CELL_NUMBERS)}>"
    linecache.cache[file] = len(text), None, text.splitlines(True), file
    names = {"__name__": "__main__"}
    exec(compile(text, file, "exec"), names)
    return names["it"]


def differ(one, other):
    old, new = (identify({"part": {"it": thing}})["part"] for thing in (one, other))
    return bool(changed_names(old, new))


HOLDERS = {
    "constant": "def it(x): return x * @@",
    "default": "def it(x, *, k=@@): return x * k",
    "global": "K = @@\ndef it(x): return [each * K for each in x]",
    "helper": "def helper(x): return x * @@\ndef it(x): return helper(x)",
    "cached helper": "@functools.cache\ndef helper(): return @@\ndef it(x): return helper()",
    "closure": "it = (lambda k: lambda x: x * k)(@@)",
    "decorated": "@torch.no_grad()\ndef it(x): return x * @@",
    "partial": "it = functools.partial(mine.contrast, gain=@@)",
    "bound method": "it = mine.Lower(@@).__call__",
    "built-in method": "it = torch.tensor(@@).mul",
    "base class": "class A:\n    k = @@\nclass B(A): pass\nit = B()",
    "inherited slot": "class A:\n    __slots__ = ('k',)\nclass B(A):\n    __slots__ = ()\nit = B()\nit.k = @@",
    "cached property": "class A:\n    @functools.cached_property\n    def k(self): return @@\nit = A()",
    "weights": "it = mine.Contrast(@@.0)",
    "hook": "it = torch.nn.Identity()\nit.register_forward_hook(lambda module, x, y: y * @@)",
    "array": "it = np.zeros(5000)\nit[2500] = @@",
    "sparse tensor": "it = torch.tensor([0, @@]).to_sparse()",
    "set of tuples": "it = {(0, @@)}",
    "tuple as a key": "it = {(0, @@): 0}",
    "deque": "it = collections.deque([@@])",
    "ufunc": "it = [np.sin, np.cos][@@ - 1]",
    "pattern": "it = re.compile('@@')",
    "picture": "it = Image.new('L', (2, 2), @@)",
    "namespace": "import types\nit = types.SimpleNamespace(k=@@)",
    "a layer's option": "it = torch.nn.Hardtanh(0, @@)",
    "a name that ART uses": "class A: pass\nit = A()\nit.estimator = @@",
    "a name like a cache's": "class A: pass\nit = A()\nit._cached_k = @@",
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_value_counts_whatever_holds_it(holder):
    source = HOLDERS[holder]
    assert differ(cell(source, 1), cell(source, 2))
    assert not differ(cell(source, 1), cell(f"\n# a remark\n{source}", 1))


def test_code_counts_by_its_source_and_not_by_its_bytecode():
    function = cell("def it(x): return x + x", 0)
    recompiled = cell('def it(x):\n    """Doubles."""\n    return (x + x)  # a remark', 0)
    recompiled.__code__ = recompiled.__code__.replace(co_code=cell("def it(x): return x * x", 0).__code__.co_code)
    assert not differ(function, recompiled)
    assert differ(function, cell("def it(x): return x * x", 0))


def test_a_global_that_only_shares_an_attributes_name_does_not_count():
    source = "eps = @@\ndef it(attack): return attack.eps"
    assert not differ(cell(source, 1), cell(source, 2))


def test_an_edit_in_a_module_that_an_attack_imports_is_seen(run, tmp_path, monkeypatch):
    def attack(detector, images, targets, eps):
        from step_size import SHARE

        return [x + SHARE * eps * g.sign() for x, g in zip(images, detector.gradients(images, targets), strict=True)]

    def attacked(share):
        (tmp_path / "step_size.py").write_text(f"SHARE = {share}")
        monkeypatch.delitem(sys.modules, "step_size", raising=False)
        return run(attack, out=tmp_path / "run")["attacks"]

    monkeypatch.syspath_prepend(tmp_path)
    assert attacked(0.25) == attacked(0.25)
    with pytest.raises(ValueError, match="other results now"):
        attacked(1)


BLUER = "def it(detector, images, targets): return mine.bluer(detector, images, targets, {})"
ADAPTER = """
class Mine(toy.Toy):
    def candidates(self, images):
        return super().candidates([mine.contrast(x, @@) for x in images])
it = {"model": Mine()}
"""
HOOKED = """
adapter = toy.Toy()
adapter.model.register_forward_pre_hook(lambda module, x: mine.contrast(x[0], @@))
it = {"model": adapter}
"""
COUNTING = """
class Counting(mine.Contrast):
    calls = 0
    def forward(self, x):
        self.calls += 1
        return x + (x - 0.5) * self.gain * (x.shape[2] > 48)  # the first image is as before
it = {"preprocessing_defences": Counting(@@ / 2)}
"""
DETECTORS = {
    "adapter's code": ADAPTER,
    "hook": HOOKED,
    "closure": "it = {'model': toy.Toy((lambda k: lambda x: mine.contrast(x, k))(@@))}",
    "preprocessing": "it = {'preprocessing': (0, @@)}",
    "defense's weights": "it = {'preprocessing_defences': mine.Contrast(@@.0)}",
    "weights of a defense that counts its calls": COUNTING,
    "objective's global": "K = @@\nit = {'objective': lambda found, target: mine.lower(found, target, K - 1)}",
}


@pytest.mark.parametrize("part", DETECTORS)
def test_a_changed_detector_is_refused_and_the_same_cell_resumes(part, run, make, tmp_path):
    def launch(value):
        return run("fgsm", make(**cell(DETECTORS[part], value)), out=tmp_path)["attacks"]

    assert launch(1) == launch(1)
    with pytest.raises(ValueError, match="another --out"):
        launch(2)


SUBCLASS = """
class Mine(PixelAttack):
    levels = 1
    def run(self, detector, batch):
        return mine.bluer(detector, batch.images, batch.targets, {})
"""
ATTACKS = {
    "function": BLUER.format("@@"),
    "method": SUBCLASS.format("@@") + "it = Mine",
    "attribute that is no option": SUBCLASS.format("self.levels") + "it = Mine()\nit.levels = @@",
    "ART class": "class Mine(mine.ArtStep):\n    def generate(self, x, y): return x + @@ / 255\nit = Mine",
    "environment": "os.environ['TOY_LEVELS'] = '@@'\n" + BLUER.format("int(os.environ['TOY_LEVELS'])"),
    "file": "np.save('levels.npy', @@)\n" + BLUER.format("float(np.load('levels.npy'))"),
}


@pytest.mark.parametrize("part", ATTACKS)
def test_a_changed_attack_is_refused_and_the_same_cell_resumes(part, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOY_LEVELS", "")
    first, again = (run(cell(ATTACKS[part], 1), out="run")["attacks"] for _ in range(2))
    assert first == again and not first[0]["failed"]
    with pytest.raises(ValueError, match=r"has changed|has other results"):
        run(cell(ATTACKS[part], 2), out="run")


def test_a_variable_that_changes_no_result_is_no_change(run, tmp_path, monkeypatch):
    attack = cell(BLUER.format("2 + 0 * len(os.getenv('TOY_LOG', ''))"), 0)
    first = run(attack, out=tmp_path)
    monkeypatch.setenv("TOY_LOG", "elsewhere")
    assert run(attack, out=tmp_path)["attacks"] == first["attacks"]


def test_an_attack_that_has_only_failed_may_be_mended(run, tmp_path):
    assert run(cell(BLUER.format("@@"), "misspelt"), out=tmp_path).shortfalls(None)
    assert not run(cell(BLUER.format("@@"), 1), out=tmp_path).shortfalls(0.0)
    with pytest.raises(ValueError, match="has changed"):
        run(cell(BLUER.format("@@"), 2), out=tmp_path)


def test_what_no_hash_sees_in_a_model_shows_in_its_answers(run, make, tmp_path):
    gain = tmp_path / "gain"
    detector = make(toy.Toy(lambda x: mine.contrast(x, float(gain.read_text()))))
    gain.write_text("1")
    run("noise", detector, out=tmp_path / "run")
    gain.write_text("2")
    with pytest.raises(ValueError, match="the clean pass has other results now, on image 0"):
        run("noise", detector, out=tmp_path / "run")


def test_counters_and_logs_are_no_change(run, make, tmp_path):
    calls, log = {"attack": 0}, []

    def attack(detector, images, targets):
        calls["attack"] += 1
        if calls["attack"] == 2:
            raise KeyboardInterrupt
        return mine.bluer(detector, images, targets)

    def objective(candidates, target):
        log.append(candidates.logits.detach())
        return mine.lower(candidates, target)

    adapter = toy.Toy()
    adapter.model.register_forward_hook(lambda module, x, y: log.append(np.zeros(1)))
    detector = make(adapter, objective=objective, preprocessing_defences=lambda x: log.append(object()) or x)
    with pytest.raises(KeyboardInterrupt):
        run([attack, "fgsm"], detector, out=tmp_path)
    first = run([attack, "fgsm"], detector, out=tmp_path)
    records = {path: path.read_bytes() for path in tmp_path.glob("records/*")}
    assert run([attack, "fgsm"], detector, out=tmp_path)["attacks"] == first["attacks"]
    assert records == {path: path.read_bytes() for path in tmp_path.glob("records/*")}


class Guard(torch.nn.Module):
    """Blanks an image with much blue in it, which no clean one has."""

    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def forward(self, images):
        limit = self.limit if isinstance(self.limit, int) else int(self.limit.read_text())
        return images if images[:, 2].max() * 255 < limit else images * 0


def guarded(make, limit):
    adapter = toy.Toy()
    adapter.model = torch.nn.Sequential(Guard(limit), adapter.model)
    return make(adapter)


def test_a_value_that_acts_only_on_attacked_images_is_refused_by_name(run, make, tmp_path):
    run("noise", guarded(make, 255), out=tmp_path)
    with pytest.raises(ValueError, match=r"Guard\.limit has changed, and noise has other results"):
        run("noise", guarded(make, 132), out=tmp_path)


def test_a_file_that_acts_only_on_attacked_images_shows_in_their_replay(run, make, tmp_path):
    limit = tmp_path / "limit"
    limit.write_text("255")
    run("noise", guarded(make, limit), out=tmp_path / "run")
    limit.write_text("132")
    with pytest.raises(ValueError, match="noise has other results now"):
        run("noise", guarded(make, limit), out=tmp_path / "run")


def test_a_changed_value_is_accepted_only_if_every_stored_result_can_be_confirmed(run, make, tmp_path):
    first = run("noise", guarded(make, 255), out=tmp_path)
    with pytest.raises(ValueError, match=r"Guard\.limit has changed"):
        run("none", guarded(make, 250), out=tmp_path)
    assert run("noise", guarded(make, 250), out=tmp_path)["attacks"] == first["attacks"]


@pytest.mark.parametrize(("release", "refusal"), [("blind", "other results now"), ("down", "now fails")])
def test_a_service_repeats_its_whole_clean_pass(release, refusal, run, tmp_path):
    def predict(image):
        is_affected = bool(abs(image[0, 0, 0] - 20 / 255) < 1e-4) and state.exists()
        if is_affected and release == "down":
            raise OSError("503")
        return {"boxes": [[0, 0, 4, 4]], "labels": [0], "scores": [0.1 if is_affected else 0.9]}

    state = tmp_path / "new release"
    target = {"boxes": [[0, 0, 4, 4]], "labels": [0]}
    data = [(torch.full((3, 8, 8), n / 255), target) for n in range(42)]

    def launch():
        run("none", RobustDetector.from_function(predict, classes=["thing"]), data, out=tmp_path / "run")

    launch()
    state.touch()
    with pytest.raises(ValueError, match=f"{refusal}.* image 20"):
        launch()


def test_a_model_with_weights_is_replayed_up_to_its_last_image(run, make, squares, tmp_path, monkeypatch):
    monkeypatch.setattr("robust_det.evaluation.replay._CLEAN_REPLAYS", 2)
    tall_gain = tmp_path / "gain"
    detector = make(toy.Toy(lambda x: mine.contrast(x, float(tall_gain.read_text())) if x.shape[2] > 48 else x))
    tall_gain.write_text("1")
    run("none", detector, squares, out=tmp_path / "run")
    tall_gain.write_text("2")
    with pytest.raises(ValueError, match="on image 7"):
        run("none", detector, squares, out=tmp_path / "run")


def test_a_replaced_patch_file_is_a_change_and_another_file_is_a_further_attack(run, tmp_path):
    for name, colour in ("a.png", "blue"), ("b.png", "red"):
        Image.new("RGB", (8, 8), colour).save(tmp_path / name)
        results = run("patch", patch=tmp_path / name, out=tmp_path / "run")
    assert [row["name"] for row in results["attacks"]].count("patch") == 2
    Image.new("RGB", (8, 8), "grey").save(tmp_path / "a.png")
    with pytest.raises(ValueError, match=r"a\.png has changed"):
        run("patch", patch=tmp_path / "a.png", out=tmp_path / "run")


@pytest.mark.parametrize("name", ["estimator", "_estimator", "_cached_gain", "_batch_id"])
def test_an_attribute_of_any_name_reaches_the_next_prediction(name, make):
    class Gain(torch.nn.Module):
        def forward(self, x):
            return mine.contrast(x, getattr(self, name))

    adapter = toy.Toy()
    adapter.model = torch.nn.Sequential(Gain(), adapter.model)
    setattr(adapter.model[0], name, 1)
    detector = make(adapter)
    x, _ = toy.batch(1)
    assert detector.predict(x)[0]["scores"].max() > 0.5
    setattr(adapter.model[0], name, 0)
    assert not len(detector.predict(x)[0]["scores"])


def swap_two_weights(model):
    model.head.weight.data[[0, 1]] = model.head.weight.data[[1, 0]]


EDITS = {
    "in place": lambda model: model.head.bias.data.add_(1),
    "values that change places": swap_two_weights,
    "a new layer": lambda model: setattr(model, "head", torch.nn.Sequential(mine.Contrast(2.0), model.head)),
    "an attribute": lambda model: setattr(model.head, "stride", (8, 8)),
    "a hook": lambda model: model.head.register_forward_hook(lambda module, x, y: y + 1),
    "a method": lambda model: setattr(model.head, "forward", lambda x, old=model.head.forward: old(x) + 1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_frozen_copies_follow_the_callers_model(edit, make):
    def answers(detector):
        return detector.compute_loss(x, y), detector.loss_gradient(x, y).tolist(), str(detector.predict(x))

    (x, y), adapter = toy.batch(1), toy.Toy()
    detector = make(adapter, device="cpu")
    before = answers(detector)
    EDITS[edit](adapter.model)
    assert answers(detector) == answers(make(adapter, device="cpu")) != before


def test_an_unchanged_model_keeps_its_frozen_copy(detector):
    copies = detector.detector.pin().setup.copies
    stock = copies.stock()
    detector.loss_gradient(*toy.batch(1))
    assert detector.detector.pin().setup.copies.stock() is stock


def test_built_in_code_may_be_renamed_but_not_revised(run, tmp_path, monkeypatch):
    first = run("apgd", out=tmp_path)["attacks"][0]["metrics"]
    renamed = type("Renamed", (APGD,), {"__module__": APGD.__module__, "__annotations__": {"more": int}, "more": 1})
    monkeypatch.setattr(sys.modules[APGD.__module__], "Renamed", renamed, raising=False)
    monkeypatch.setitem(registry.ATTACKS._entries, "apgd", f"{APGD.__module__}:Renamed")
    assert run("apgd", out=tmp_path)["attacks"][0]["metrics"] == first
    renamed.revision = 99
    with pytest.raises(ValueError, match="the revision of apgd has changed"):
        run("apgd", out=tmp_path)
