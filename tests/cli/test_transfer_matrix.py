"""A plan's transfer matrix, and how often a plan loads and attacks its models."""

import csv
import shutil

import pytest
from robust_det import Results, RobustDetector, evaluate, run_plan
from robust_det.plans import loading
from robust_det.plans.file import PlanFile

import toy

PLAN = """\
version = 1
data = "{data}"
device = "cpu"
attacks = ["ap-descent"]
eps = ["1/255"]
transfer_matrix = true

[[models]]
name = "plain"
model = "test_transfer_matrix:plain"

[[models]]
name = "keen: 1.1"
model = "test_transfer_matrix:keen"
"""
loaded = []


def plain():
    loaded.append("plain")
    return toy.Toy()


def keen():
    loaded.append("keen")
    return toy.Toy(lambda images: images * 1.1)


def blind():
    return toy.Toy(lambda images: images * 0.3)


def write(folder, data, old="", new=""):
    assert old in PLAN
    (folder / "plan.toml").write_text(PLAN.replace(old, new, 1).format(data=data))
    return folder / "plan.toml"


def matrix(out):
    with (out / "transfer.csv").open() as file:
        return {(row["source"], row["target"]): row for row in csv.DictReader(file)}


def record_count(folder):
    return sum(len(path.read_text().splitlines()) for path in folder.glob("*/records/*"))


@pytest.fixture(scope="module")
def finished(pair, tmp_path_factory):
    """A finished plan's outcome, and the models that it loaded."""
    folder = tmp_path_factory.mktemp("matrix")
    loaded.clear()
    return run_plan(write(folder, pair), out=folder / "out"), list(loaded)


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished[0].path, tmp_path / "out")


def test_each_model_is_loaded_once(finished):
    assert finished[1] == ["plain", "keen"]


def test_a_transfer_equals_a_run_with_that_source_model(out, pair, tmp_path):
    source = RobustDetector(plain(), device="cpu")
    target = RobustDetector(keen(), device="cpu")
    direct = evaluate(target, pair, source=source, attacks="ap-descent", eps="1/255", out=tmp_path / "direct")
    (wanted,) = direct["attacks"]
    cell = matrix(out)["plain", "keen: 1.1"]
    assert float(cell["AP"]) == wanted["metrics"]["AP"] < direct["clean"]["AP"]
    assert float(cell["ssim"]) == wanted["distortion"]["ssim"]
    assert int(cell["gradients"]) == wanted["gradients"]
    assert (cell["grade"], [cell["limits"]]) == (wanted["grade"], wanted["limits"])


def test_the_diagonal_is_each_models_own_run_and_a_row_shares_its_cost(out):
    cells = matrix(out)
    (own,) = Results(out / "runs" / "plain")["attacks"]
    assert len(cells) == 4
    assert (float(cells["plain", "plain"]["AP"]), cells["plain", "plain"]["grade"]) == (own["metrics"]["AP"], "robust")
    assert float(cells["plain", "keen: 1.1"]["seconds_per_image"]) == pytest.approx(own["seconds"] / 2)


def test_it_resumes_without_crafting_again(out, pair, tmp_path):
    before = matrix(out)
    counts = record_count(out / "runs"), record_count(out / "transfer")
    (records,) = (out / "transfer").glob("plain~*/records/*")
    records.write_text("".join(records.read_text().splitlines(True)[:-1]))
    run_plan(write(tmp_path, pair), out=out)
    assert matrix(out) == before
    assert (record_count(out / "runs"), record_count(out / "transfer")) == counts


def test_other_saved_images_are_scored_again(out, pair, tmp_path):
    for png in (out / "runs/plain/images/ap-descent").glob("*.png"):
        shutil.copyfile(pair.with_name(png.name), png)
    outcome = run_plan(write(tmp_path, pair), out=out)
    assert matrix(out)["plain", "keen: 1.1"]["faults"] == "no pixel changed"
    assert outcome.verdict.startswith("FAILED for keen: 1.1")
    assert "Transfer matrix" in (out / "index.html").read_text()


def test_a_gate_that_only_a_transfer_breaks_fails(pair, tmp_path):
    plan = write(tmp_path, pair, '"ap-descent"]\neps = ["1/255"]', '"fgsm"]\neps = ["2/255"]')
    run_plan(plan, out=tmp_path / "out")
    aps = {pair: float(row["AP"]) for pair, row in matrix(tmp_path / "out").items()}
    limit = 50 * (aps["plain", "plain"] + aps["keen: 1.1", "plain"])
    plan.write_text(f'{plan.read_text()}[[gates]]\nmetric = "AP"\nat_least = {limit}\nmodels = ["plain"]\n')
    outcome = run_plan(plan, out=tmp_path / "out")
    assert outcome.runs["plain"]["gates"][0]["passed"]
    assert outcome.verdict.startswith("FAILED for plain: 0 of 1 gate met")
    assert "on the images from keen: 1.1" in outcome.verdict
    latex = (tmp_path / "out/transfer.tex").read_text()
    assert "under fgsm at 2/255 from keen: 1.1, so the true figure" in latex
    assert "the starred figure of fgsm at 2/255 is limited" in latex


def test_images_from_a_faulty_run_give_a_faulty_figure(pair, tmp_path):
    plan = write(tmp_path, pair, ":keen", ":blind")
    plan.write_text(plan.read_text().replace("ap-descent", "random-patch"))
    run_plan(plan, out=tmp_path / "out")
    assert matrix(tmp_path / "out")["keen: 1.1", "plain"]["faults"] == "a faulty attack on the source"
    assert "FAULTY" in (tmp_path / "out/transfer.tex").read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("= true", '= "yes"', "transfer_matrix cannot be"),
        ("= true", '= true\nthreat = "resized"', "resize differently"),
        ("= true", '= true\nsource_model = "toy:adapter"', "drop source_model"),
        ("= true", "= true\nno_pictures = true", "save_images = true"),
        ("ap-descent", "none", "needs an attack"),
        ("ap-descent", "spatial", "cannot be transferred"),
        (PLAN[PLAN.rindex("[[models]]") :], "", "needs two models"),
    ],
)
def test_what_cannot_be_transferred_is_refused_before_any_work(pair, tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        run_plan(write(tmp_path, pair, old, new), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_defenses_share_their_model_and_large_models_are_not_kept(pair, tmp_path, monkeypatch):
    runs = PlanFile(write(tmp_path, pair, "= true", '= true\ndefenses = ["none", "squeezing"]')).runs[:2]
    for most_bytes, loads in [(10**6, 1), (0, 2)]:
        monkeypatch.setattr(loading, "_MOST_KEPT_BYTES", most_bytes)
        loaded.clear()
        evaluations = list(map(loading.Loader(tmp_path / "out", None).evaluation, runs))
        assert len(loaded) == loads
        assert [len(evaluation.plan.detector.setup.defenses) for evaluation in evaluations] == [0, 1]


def test_a_models_own_seed_does_not_change_its_sample(pair, tmp_path):
    plan = write(tmp_path, pair, '"plain"', '"plain"\nseed = 5')
    plan.write_text("seed = 3\nsample = 1\n" + plan.read_text())
    assert [(run.model.seed, run.data.seed) for run in PlanFile(plan).runs] == [(5, 3), (3, 3)]
