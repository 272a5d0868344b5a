"""A failure is neither robustness nor a strong attack, and what qualifies a figure stands beside it."""

import html
import json

import pytest
import torch
from robust_det import Candidates, Results, report
from robust_det.attacks import suite
from robust_det.report.comparison import comparison

import toy
import users_code as mine


def verdicts(results):
    return {check["name"]: check["passed"] for check in results["checks"]}


def outputs(results):
    texts = {kind: comparison([results], kind) for kind in ("markdown", "csv", "latex", "html")}
    texts |= {"terminal": str(results), "notebook": results._repr_html_()}
    texts |= {name: (results.path / name).read_text() for name in ("results.json", "report.html")}
    texts |= {f"{kind} of two": comparison([results] * 2, kind) for kind in ("text", "latex", "html")}
    texts = {kind: text.replace("-{}", "-") for kind, text in texts.items()}  # as LaTeX writes two dashes
    return {kind: " ".join(html.unescape(text).split()) for kind, text in texts.items()}


def assert_said_everywhere(results, *phrases):
    for kind, text in outputs(results).items():
        assert all(phrase in text for phrase in phrases), kind


@pytest.fixture
def short_suite(monkeypatch):
    members = "apgd:objective=vanish,steps=1", "fgsm:objective=training", "noise"
    monkeypatch.setattr(suite, "MEMBERS", members)
    return "auto"


MASKS = {
    "rippled": lambda x: (x * 255).round() / 255 + 1e-6 * torch.sin(1e4 * x),
    "reversed": lambda x: 2 * x.detach() - x,
    "from elsewhere": lambda x: x.detach() + (x - x.detach()).flip(2, 3).roll(1, 1),
}


@pytest.mark.parametrize(
    ("mask", "attack"),
    [*((mask, "apgd") for mask in MASKS), *(("rippled", each) for each in ("pgd", mine.one_step, mine.by_autograd))],
)
def test_masked_gradients_fail_the_gate(run, make, mask, attack):
    results = run(attack, make(toy.Toy(MASKS[mask])))
    assert verdicts(results)["masking"] is False and results.shortfalls(0.0)
    assert_said_everywhere(results, "masked")


@pytest.mark.parametrize("defense", ["jpeg:quality=95", "smoothing", "squeezing:bit_depth=6", "gaussian:sigma=0.01"])
def test_a_defense_with_a_fair_gradient_raises_no_alarm(run, make, defense):
    assert not run("apgd", make(preprocessing_defences=defense, draws=1)).shortfalls(0.0)


@pytest.mark.parametrize("objective", ["training", "vanish", "fabricate", "mislabel:label=green", "mislocalise"])
def test_a_sound_model_raises_no_alarm(run, objective):
    assert not run("apgd", objective=objective).shortfalls(0.0)


@pytest.mark.parametrize("attack", ["pgd:eps_step=0.0001", "users_code:bluer:levels=0.4", "apgd:steps=0"])
def test_an_attack_that_changes_no_pixel_fails_the_gate(run, attack):
    results = run(attack)
    assert results["attacks"][0]["unchanged"] == 2 and results.shortfalls(0.0)
    assert_said_everywhere(results, "no pixel")


def test_an_attack_that_skips_some_images_says_so(run):
    results = run(lambda detector, images, targets: mine.bluer(detector, images, targets, images[0].shape[1] > 48))
    assert_said_everywhere(results, "left 1 image unchanged")


def test_a_crashed_member_wins_nothing_and_fails_the_gate(run, make, short_suite):
    class NoLoss(toy.Toy):
        def losses(self, images, targets):
            raise NotImplementedError("no training loss")

    results = run(short_suite, make(NoLoss()), eps="1/255")
    (entry,) = results["attacks"]
    assert entry["metrics"]["AP"] > 0.5 and entry["members"][1]["chosen"] == 0
    assert entry["faults"] == ["images failed"] and results.shortfalls(0.0)
    assert_said_everywhere(results, "no training loss")


def test_a_transfer_suite_chooses_by_the_source_alone(run, make, short_suite):
    def chosen(scored):
        (entry,) = run(short_suite, make(scored), source=make(), eps="2/255")["attacks"]
        return [member["chosen"] for member in entry["members"]]

    assert chosen(toy.Toy()) == chosen(toy.Toy(lambda x: 1 - x)) == chosen(toy.Toy(lambda x: x * 0)) != [2, 0, 0]


@pytest.mark.parametrize("part", ["scores", "boxes", "own detections"])
def test_nan_answers_are_named(run, make, part):
    class Broken(toy.Toy):
        def candidates(self, images):
            (found,) = super().candidates(images)
            answer = found.boxes[:1], torch.zeros(1).long(), found.logits[:1, 0] * torch.nan
            return {
                "scores": [Candidates(found.boxes, found.logits * torch.nan)],
                "boxes": [Candidates(found.boxes * torch.nan, found.logits)],
                "own detections": [Candidates(found.boxes, found.logits, lambda: answer)],
            }[part]

    results = run("none", make(Broken(), batch_size=1))
    assert results.shortfalls(None)
    assert_said_everywhere(results, "hold NaN")


def test_a_check_says_only_what_it_has_shown(run):
    results = run("apgd")
    assert verdicts(results)["weaker attacks"] is verdicts(results)["rising eps"] is None
    assert "levelled" not in str(results) and "beat" not in str(results)


def test_every_qualifier_is_in_every_output(run, make):
    results = run("noise", make(toy.Toy(classes=["red", "other"])), eps="2.9/255", max_detections=300)
    assert_said_everywhere(results, "(green)", "this eps is 2/255", "Up to 300 detections")


def test_a_suites_members_carry_its_qualifiers(run, short_suite):
    assert_said_everywhere(run(short_suite, eps="2.9/255"), "this eps is 2/255")


def test_the_threat_model_is_in_every_table(run, make):
    results = run("noise", make(preprocessing_defences="jpeg"), source=make(), mask="objects")
    for kind, text in outputs(results).items():
        said = "knows only" in text and "inside the objects" in text and "behind JpegCompression" in text
        assert said or kind == "results.json", kind


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_are_run_in_float32_and_named(run, make, dtype):
    half, rounded = toy.Toy(), toy.Toy()
    half.model.to(dtype)
    rounded.model.to(dtype).float()
    results = run("apgd", make(half))
    assert results["attacks"][0]["norms"] == run("apgd", make(rounded))["attacks"][0]["norms"]
    assert half.model.head.weight.dtype == dtype
    assert_said_everywhere(results, "half precision")


def test_max_detections(shell, tmp_path):
    """A wall of 120 squares, all of which the model finds."""
    corners = [(32 * column, 32 * row) for row in range(10) for column in range(12)]
    pixels = torch.full((320, 384, 3), 128, dtype=torch.uint8)
    for x, y in corners:
        pixels[y : y + toy.SIDE, x : x + toy.SIDE, 0] += toy.STRENGTH
    toy.Image.fromarray(pixels.numpy()).save(tmp_path / "a.png")
    boxes = [{"id": n, "image_id": 1, "category_id": 0, "bbox": [*at, 16, 16]} for n, at in enumerate(corners, 1)]
    images, categories = [{"id": 1, "file_name": "a.png"}], [{"id": 0, "name": "red"}]
    (tmp_path / "a.json").write_text(json.dumps({"images": images, "categories": categories, "annotations": boxes}))
    data = f"--data={tmp_path}/a.json"

    for cap, ap, note in ((100, 84 / 101, "--max-detections"), (150, 1, "Up to 150")):
        flags, out = [data, f"--max-detections={cap}"], tmp_path / str(cap)
        assert shell("evaluate", "--model=users_code:Uncapped", "--attack=none", *flags, "--out", out)[0] == 0
        assert Results(out)["clean"]["AP"] == pytest.approx(ap) == Results(out)["clean_details"]["per_class"]["red"]
        assert_said_everywhere(Results(out), note)
        text = shell("score", *flags, f"--detections={out}/detections/clean.json")[1]
        assert f"AP     {ap:.3f}" in text and note in text
    flags = [data, "--max-detections=150", f"--out={tmp_path}/capped"]
    assert "reports at most 100" in shell("evaluate", "--model=toy:adapter", "--attack=none", *flags)[1]


def legend(figure):
    return dict(text.get_text().rstrip(")").split(" (") for text in figure.legends[0].texts)


def test_duplicates_on_one_object_are_kept_once():
    boxes = torch.tensor([[x, 10.0, x + 20, 40] for x in (0, 30, 60, 90)])
    before = {"boxes": boxes, "labels": [0] * 4, "scores": [0.9] * 4}
    counts = legend(report.plot_attack(*torch.zeros(2, 3, 50, 120), before, before | {"boxes": boxes[[0, 0, 0, 1]]}))
    assert (counts["kept"], counts["vanished"]) == ("2", "2")
