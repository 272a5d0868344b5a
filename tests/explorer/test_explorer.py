"""The explorer without a browser: its widgets are set and clicked as the front end would."""

import html
import io
import json
import re
import shlex
import sys
import threading
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
import torch
from PIL import Image
from robust_det import Adapter, Results, evaluate, explore
from robust_det.attacks import PixelAttack
from robust_det.core.registry import ATTACKS, DEFENSES, OBJECTIVES
from robust_det.data import load_dataset
from robust_det.explorer import app, steps
from robust_det.explorer.upload import MAX_BYTES
from robust_det.report.plots.canvas import Canvas

import toy


@pytest.fixture(autouse=True)
def figures(monkeypatch, tmp_path):
    """Those that were shown. Rendering them would take most of the time."""
    shown = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Canvas, "encoded", lambda figure, dpi: shown.append(figure) or b"")
    monkeypatch.setattr(Canvas, "freeze_layout", lambda figure: None)
    return shown


@pytest.fixture
def explorer(detector, pair):
    return explore(detector, pair)


def settle(explorer):
    """A job may queue another."""
    for _ in range(4):
        explorer._worker.submit(int).result()


def put(explorer, widget, value):
    widget.value = value
    settle(explorer)


def click(explorer, button):
    button.click()
    settle(explorer)


def said(widget):
    return html.unescape(re.sub("<[^>]*>", "", widget.value))


def upload(explorer, name, content, piece=1 << 20):
    for start in range(0, max(len(content), 1), piece):
        about = {"name": name, "size": len(content), "start": start}
        explorer._upload._handle_custom_msg(about, [memoryview(content[start : start + piece])])
    settle(explorer)


def has_saved(run, image):
    return any(np.array_equal(Image.open(each), image) for each in run.glob("images/**/*.png"))


def assert_repeats(trial, explorer, shell, device):
    """The Python and the command that are shown give the trial's pixels and its AP."""
    python, command = map(html.unescape, re.findall("<pre.*?>(.*?)</pre>", explorer._viewer.code.value, re.DOTALL))
    exec(python.replace("RobustDetector(", f"partial(RobustDetector, device={device!r})("), {"partial": partial})
    assert shell(*shlex.split(command)[1:], f"--device={device}")[0] == 0
    by_python, by_command = Path("runs").iterdir()
    for run in by_python, by_command:
        assert has_saved(run, trial.attacked)
        assert Results(run)["attacks"][0]["metrics"]["AP"] == pytest.approx(trial.ap)


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_it_offers_all_that_is_registered_with_a_line_on_each(explorer):
    controls = explorer._controls
    for choice, registry in (controls.attack, ATTACKS), (controls.objective, OBJECTIVES), (controls.defense, DEFENSES):
        assert set(dict(choice.name.options).values()) >= set(registry)
    put(explorer, controls.objective.name, "fabricate")
    assert "false detections" in said(controls.objective.summary)
    assert controls.objective.options.placeholder == "count=20"


@pytest.mark.parametrize(
    ("attack", "options", "enabled"),
    [
        ("apgd", "", "eps steps"),
        ("apgd", "steps=3", "eps"),
        ("apgd", "stpes=3", "eps steps"),
        ("noise", "", "eps"),
        ("spatial", "", ""),
    ],
)
def test_controls_without_effect_are_disabled(explorer, attack, options, enabled):
    controls = explorer._controls
    put(explorer, controls.attack.name, attack)
    put(explorer, controls.attack.options, options)
    widgets = {"eps": controls.eps, "steps": controls.steps}
    assert [name for name, widget in widgets.items() if not widget.disabled] == enabled.split()


def test_a_bad_eps_stays_open_to_correction_and_stops_only_the_attacks_that_use_it(explorer):
    controls = explorer._controls
    put(explorer, controls.eps, "8")
    put(explorer, controls.attack.name, "apgd")
    assert "Did you mean 8/255" in said(explorer._status)
    assert not controls.eps.disabled
    put(explorer, controls.attack.name, "corruption:name=contrast")
    click(explorer, explorer._attack_button)
    assert said(explorer._viewer.right.title) == "1. 0.png, corruption:name=contrast,severity=3"


def test_the_later_of_an_attack_and_an_objective_that_do_not_fit_stands(explorer):
    controls = explorer._controls
    assert not controls.objective.name.disabled
    assert said(controls.objective_note).endswith("Choosing one switches to apgd.")
    put(explorer, controls.objective.name, "vanish")
    assert (controls.settings.attack, controls.settings.objective) == ("apgd", "vanish")
    put(explorer, controls.attack.name, "noise")
    assert (controls.settings.attack, controls.settings.objective) == ("noise", None)


def test_a_targeted_attack_says_whether_it_worked(make, tmp_path):
    name = "green, label=7"
    pixels, target = toy.scene(0)
    red = list(target["labels"]).index(0)
    only_red = {"boxes": [target["boxes"][red]], "labels": [0]}
    detector = make(toy.Toy(classes=["red", name]))
    explorer = explore(detector, [(pixels, only_red)], data_classes=["red", name])
    controls = explorer._controls
    put(explorer, controls.objective.name, "mislabel")
    controls.old_class.label = "red"
    controls.new_class.label = name
    settle(explorer)
    photo = explorer._photo.value
    for eps, turned in ("1/255", 0), ("16/255", 1):
        trial = explorer.run(photo, eps=eps, objective=controls.settings.objective)
        assert f", {turned} of 1 red is now called {name}, " in trial.harm
    controls.old_class.label = name
    controls.new_class.label = "red"
    settle(explorer)
    assert said(explorer._status) == f"There is nothing to attack: the photo has no {name}."


@pytest.mark.parametrize("defense", ["jpeg:quality=50", "gaussian:sigma=0.02"])
def test_behind_a_defense_the_figure_and_the_grade_are_those_of_evaluate(make, pair, defense):
    trial = explore(make(), pair).run("0.png", steps=2, defense=defense)
    detector = make(preprocessing_defences=defense)
    results = evaluate(detector, pair, steps=2, limit=1, progress=False)
    assert trial.ap == min(row["metrics"]["AP"] for row in results["attacks"])
    assert trial.clean_ap == results["clean"]["AP"]
    assert trial.grade == results["grade"]


def test_a_long_name_leaves_the_figures_first_in_the_history(explorer):
    name = "holiday " * 20 + "0042.png"
    upload(explorer, name, png(toy.scene(5)[0]))
    explorer.run(name, "noise")
    assert re.fullmatch(r"1\. AP .* \| noise, eps 2/255 \| ….{16}0042\.png", explorer._viewer.chosen.label)


def test_a_result_keeps_its_own_title_and_any_two_can_be_compared(explorer):
    view = explorer._viewer
    assert said(view.left.title) == "0.png, not attacked"
    put(explorer, explorer._controls.eps, "4/255")
    click(explorer, explorer._attack_button)
    explorer.run("1.png", "noise", eps="1/255")
    put(explorer, explorer._controls.eps, "8/255")
    put(explorer, view.beside, 1)
    assert said(view.left.title) == "1. 0.png, ap-descent, eps 4/255, steps 10"
    assert said(view.right.title) == "2. 1.png, noise, eps 1/255"
    assert "→ 0.0, 2 of 2 found objects lost" in said(view.left.remark)
    assert "0 of 2 found objects lost" in view.chosen.label and explorer._photo.value == "1.png"
    put(explorer, view.chosen, 1)
    assert explorer._photo.value == "0.png" and said(view.left.title) == "0.png, not attacked"
    put(explorer, explorer._photo, "1.png")
    assert said(view.left.title) == "1.png, not attacked" and view.right.widget.layout.display == "none"
    assert len(explorer.history) == 2


def test_progress_stop_and_a_double_click(make, pair, monkeypatch):
    reached, released, armed = threading.Event(), threading.Event(), []

    def wait_at_the_third_step(images):
        if armed and said(explorer._status) == "Step 2 of 10":
            reached.set()
            assert released.wait(60)
        return images

    explorer = explore(make(toy.Toy(wait_at_the_third_step)), pair)
    put(explorer, explorer._controls.attack.name, "apgd")
    monkeypatch.setattr(app, "_DOUBLE_CLICK", 0)
    armed.append(True)
    explorer._attack_button.click()
    assert reached.wait(60) and explorer._attack_button.disabled and not explorer._stop_button.disabled
    explorer._attack_button.click()
    explorer._stop_button.click()
    released.set()
    settle(explorer)
    assert said(explorer._status).startswith("Stopped") and explorer._bar.value == 3 and not explorer.history

    click(explorer, explorer._attack_button)
    monkeypatch.setattr(app, "_DOUBLE_CLICK", 3600)  # the second click comes after a quick attack's end
    click(explorer, explorer._attack_button)
    assert len(explorer.history) == 1


def test_the_sliders_redraw_without_a_new_attack(make, pair, figures):
    passes = []
    explorer = explore(make(toy.Toy(lambda images: passes.append(1) or images)), pair)
    trial, view = explorer.run("0.png", "pgd", eps="8/255", steps=5), explorer._viewer
    settle(explorer)
    passes.clear()
    put(explorer, view.threshold, 0.95)
    assert figures[-2].axes[0].get_title().startswith("0 detections") and not passes
    put(explorer, view.threshold, 0.5)
    put(explorer, view.step, 0)
    assert "kept (2)" in [text.get_text() for text in figures[-1].legends[0].texts] and len(passes) == 1
    put(explorer, view.view, "Perturbation")
    put(explorer, view.step, 1)
    assert "at most 4/255" in figures[-1].axes[0].get_title()  # a step is 2.5 eps / steps
    put(explorer, view.view, "Gradient")
    assert "gradient at step 2" in figures[-1].axes[0].get_title() and len(passes) == 1

    size = np.abs(make().loss_gradient(trial.clean, [trial.truth])[0]).sum(0)
    np.testing.assert_allclose(trial.frames[0].heat, size / size.max(), atol=1e-3)


def test_a_long_attack_keeps_evenly_spaced_steps(explorer, monkeypatch):
    monkeypatch.setattr(steps, "_MOST_FRAMES", 4)
    assert [frame.step for frame in explorer.run("0.png", "square:queries=14").frames] == [1, 5, 9, 13]


@pytest.mark.slow
@pytest.mark.parametrize("attack", ATTACKS)
def test_every_attack_gives_the_figure_of_evaluate(explorer, detector, pair, attack):
    try:
        results = evaluate(detector, pair, attacks=attack, limit=1, save_images=True, progress=False)
    except ValueError as refusal:  # it needs a file or another model
        with pytest.raises(ValueError, match=re.escape(str(refusal))):
            explorer.run("0.png", attack)
        return
    trial = explorer.run("0.png", attack)
    assert trial.clean_ap == pytest.approx(results["clean"]["AP"])
    assert has_saved(results.path, trial.attacked)
    for entry in results["attacks"][:1]:  # not every kind has its figure there
        assert trial.ap == pytest.approx(entry["metrics"]["AP"])


@pytest.mark.parametrize(("photo", "defense"), [("0.png", None), ("it's $5.png", "gaussian:sigma=0.002")])
def test_the_saved_png_scores_the_same_and_the_code_repeats_it(make, pair, shell, device, photo, defense):
    explorer = explore(make("toy:adapter", seed=3), pair)
    upload(explorer, "it's $5.png", png(toy.scene(5)[0]))
    trial = explorer.run(photo, "apgd:random_start=true", steps=3, objective="mislabel:label=Green", defense=defense)
    click(explorer, explorer._save_button)
    path = Path(said(explorer._status).removeprefix("Saved "))
    (found,) = make(seed=3, preprocessing_defences=defense).predict(path)
    assert len(found["scores"]) and found["scores"].tolist() == trial.after.scores.tolist()

    assert_repeats(trial, explorer, shell, device)


def test_an_attack_is_crafted_on_the_source_while_that_is_ticked(make, pair, shell, device):
    swapped = make("toy:swapped")  # so it aims at the wrong colour
    explorer = explore(make("toy:adapter"), pair, source=swapped)
    transferred = explorer.run("0.png", eps="4/255", objective="vanish")
    with np.printoptions(formatter={"float_kind": "{:11.5g}".format}):  # as Ultralytics sets, in one thread
        transferred.save()
    assert_repeats(transferred, explorer, shell, device)
    put(explorer, explorer._controls.on_source, False)
    click(explorer, explorer._attack_button)
    assert [trial.settings.source for trial in explorer.history] == ["toy:swapped", None]
    assert explorer.run("0.png", eps="4/255", objective="vanish", on_source=False).attacked != transferred.attacked


class Dim(PixelAttack):
    """Dims the strongest box."""

    turns: int = 2

    def run(self, detector, batch):
        (image,) = batch.images
        for _ in range(self.turns):
            (found,) = detector.candidates([image := image.detach().requires_grad_()])
            image = image - torch.autograd.grad(found.logits.max(), image)[0].sign() / 255
        return [image]


def unchanged(detector, images, targets, share=0.5, side: Literal["left", "right"] = "right"):
    return images


def test_a_users_attacks_are_offered_and_their_own_gradients_are_steps(detector, pair):
    explorer = explore(detector, pair, attacks=[Dim, unchanged])
    choice = explorer._controls.attack
    assert said(choice.summary) == "Dims the strongest box." and choice.options.placeholder == "turns=2"
    put(explorer, choice.options, "turns=3")
    click(explorer, explorer._attack_button)
    (trial,) = explorer.history
    assert [frame.step for frame in trial.frames] == [1, 2, 3] and trial.frames[0].image == trial.clean
    assert np.count_nonzero(trial.frames[0].heat) == toy.SIDE**2
    put(explorer, choice.name, "test_explorer:unchanged")
    assert choice.options.placeholder == "share=0.5" and explorer._controls.eps.disabled
    assert choice.spec() == "test_explorer:unchanged:side=right"
    put(explorer, choice.variant, "side=left")
    put(explorer, choice.options, "share=1")
    assert choice.spec() == "test_explorer:unchanged:side=left,share=1" and not said(explorer._status)
    assert explorer.run("0.png", unchanged).ap == trial.clean_ap
    with pytest.raises(ValueError, match="top level"):
        explorer.run("0.png", Dim(turns=1))


def test_a_suite_names_its_worst_member_and_shows_that_ones_steps(explorer):
    suite = explorer.run("0.png", "auto")
    alone = explorer.run("0.png", suite.parameters["member"])
    assert suite.attacked == alone.attacked and len(suite.frames) == len(alone.frames)


@pytest.mark.parametrize("options", [{}, {"model": "toy:adapter", "preprocessing_defences": "squeezing:bit_depth=7"}])
def test_no_command_is_made_up_for_a_detector_built_in_python(make, pair, options, capsys):
    trial = explore(make(**options), pair).run("0.png", steps=2)
    trial.save()
    exec(trial.recipe.python, {"trial": trial})
    (run,) = Path("runs").iterdir()
    assert has_saved(run, trial.attacked)
    assert f"AP under ap-descent at 2/255: {100 * trial.ap:.1f}" in capsys.readouterr().out
    assert trial.recipe.command is None


def test_uploads(explorer, figures):
    ramp = np.tile(np.arange(0, 256, 4, dtype=np.uint16), (48, 1))
    upload(explorer, "0.png", png(ramp * 257), piece=50)
    assert explorer._photo.options == ("0.png", "1.png", "0.png (2)") and explorer._photo.value == "0.png (2)"
    assert np.array_equal(np.asarray(explorer._album["0.png (2)"].image)[..., 1], ramp)
    assert "finds nothing" in said(explorer._viewer.left.remark)
    assert figures[-1].axes[0].get_title().startswith("No detections")
    assert "no objects" in explorer.run("0.png (2)", objective="fabricate").harm

    for name, content in ("<b>notes.txt", b"words"), ("empty.png", b""):
        upload(explorer, name, content)
        assert said(explorer._status).startswith(f"{name} is not a readable image")
    explorer._upload._handle_custom_msg({"name": "film.png", "size": MAX_BYTES + 1, "start": 0}, [])
    assert "film.png is over 200 MiB" in said(explorer._status)
    upload(explorer, "wide.png", png(np.zeros((60, 2666), np.uint8)))
    assert said(explorer._status) == "Added wide.png, scaled from 2666x60 to 1333x30."


def test_a_mistake_is_explained_and_the_explorer_goes_on(explorer, monkeypatch, caplog):
    monkeypatch.setattr(app, "_DOUBLE_CLICK", 0)
    put(explorer, explorer._controls.attack.name, "apgd")
    put(explorer, explorer._controls.objective.name, "mislabel")
    put(explorer, explorer._controls.objective.options, "label=gren")
    click(explorer, explorer._attack_button)
    assert "Did you mean green?" in said(explorer._status) and not explorer._attack_button.disabled
    put(explorer, explorer._controls.attack.name, "noise")  # which has no objective
    click(explorer, explorer._attack_button)
    assert [str(trial.settings) for trial in explorer.history] == ["noise, eps 2/255"]
    with pytest.raises(ValueError, match=r"Did you mean 0\.png"):
        explorer.run("0.jpg")
    explorer.run("0.png", "noise", steps=3)
    assert "steps has no effect" in caplog.text


def test_a_dead_gradient_is_not_shown_as_robustness(make, pair):
    blind = toy.Toy(lambda images: (images * 255).round() / 255)
    assert "FAULTY (NaN or zero gradients" in explore(make(blind), pair).run("0.png", steps=2).harm


def test_a_model_without_gradients_and_of_other_classes_gets_the_bundled_photos(make):
    class Asked(Adapter):
        def detect(self, images):
            return toy.Toy().detect([torch.zeros(3, 16, 16) for _ in images])

    explorer = explore(make(Asked(torch.nn.Identity(), toy.CLASSES)))
    assert set(explorer._photo.options) == {sample.name for sample in load_dataset().samples}
    assert explorer._controls.attack.spec() == "guided"
    put(explorer, explorer._controls.attack.name, "apgd")
    assert "needs the model's candidates" in said(explorer._status)
    assert explorer.run("cat.jpg", "noise").ap is None


def test_a_missing_extra_is_named(detector, monkeypatch):
    for name in "robust_det.explorer.app", "robust_det.explorer.upload":
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "anywidget", None)
    with pytest.raises(ImportError, match=r"anywidget.*\[notebooks\]"):
        explore(detector)


def test_save_keeps_the_settings_the_figures_and_the_code(make, pair):
    trial = explore(make("toy:adapter"), pair).run("0.png", "apgd", eps="5/255", steps=2)
    saved = json.loads((trial.save() / "trial.json").read_text())
    assert (saved["settings"]["eps"], saved["settings"]["steps"], saved["figures"]["AP"]) == ("5/255", 2, trial.ap)
    assert (trial.save() / "repeat.sh").read_text().strip() == trial.recipe.command
    assert (trial.save() / "repeat.py").read_text().strip() == trial.recipe.python


def test_a_harmful_defense_does_not_seem_to_help_on_an_upload(explorer):
    upload(explorer, "new.png", png(toy.scene(5)[0]))
    trial = explorer.run("new.png", "noise", defense="squeezing:bit_depth=1")
    assert len(trial.truth) == 2 and trial.clean_ap < 0.5


def test_a_new_explorer_stops_the_attack_of_the_one_that_it_replaces(make, pair):
    def run_the_cell_again(images):
        if explorers and said(explorers[0]._status) == "Step 2 of 10" and not explorers[1:]:
            explorers.append(explore(make(), pair))
        return images

    explorers = []
    explorers.append(explore(make(toy.Toy(run_the_cell_again)), pair))
    put(explorers[0], explorers[0]._controls.attack.name, "apgd")
    click(explorers[0], explorers[0]._attack_button)
    assert said(explorers[0]._status).startswith("Stopped") and not explorers[0].history


def test_any_eps_can_be_typed_fog_has_its_name_and_messages_name_no_flags(explorer):
    controls = explorer._controls
    put(explorer, controls.eps, " 5/255")
    assert controls.settings.eps == "5/255"
    controls.attack.name.label = "snow"
    assert controls.settings.attack == "corruption:name=snow"
    put(explorer, controls.attack.name, "patch")
    assert "patch" in said(explorer._status)
    assert "--" not in said(explorer._status)


def test_the_controls_and_both_pictures_follow_the_chosen_photo(explorer):
    view = explorer._viewer
    for photo in "0.png", "0.png", "1.png":
        explorer.run(photo, "noise")
    settle(explorer)
    put(explorer, view.chosen, 2)
    put(explorer, view.beside, 1)
    assert (explorer._photo.value, view.beside.value) == ("0.png", 1)
    put(explorer, view.chosen, 3)
    assert (explorer._photo.value, view.beside.label) == ("1.png", "Its clean photo")
