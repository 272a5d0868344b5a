"""The guided attack, the default source model, and the count of a service's queries."""

import contextlib
import csv
import hashlib
import io
import logging

import pytest
import safetensors.torch
import timm
import torch
import torchvision
from robust_det import RobustDetector
from robust_det.attacks import Auto, Guided, Noise
from robust_det.detectors.wrappers import backbone
from robust_det.report import plot_ap_by_query

import toy

TOY = toy.adapter()
DEFAULT = "timm/resnet18.a1_in1k"


class Features(toy.Adapter):
    """A source with neither heads nor classes. Its maps respond to the toy's two colours."""

    def __init__(self):
        super().__init__(toy.Network(), 1)

    def features(self, images):
        return [[self.model.head(image[None] - 0.5)[0, :2].exp().log1p()] for image in images]

    def detect(self, images):
        return [TOY.detect([image.cpu()])[0].to(image.device, image.dtype) for image in images]


class Service:
    """Counts its own calls, like a remote's log. The count is where no fingerprint of the model looks."""

    def __init__(self, monkeypatch):
        monkeypatch.setattr(io, "remote", self, raising=False)
        self.calls = 0
        self.stops_at = self.fails_at = None
        self.keys = "boxes", "labels", "scores"
        self.answer = lambda image: TOY.detect([image])[0]

    def respond(self, image):
        self.calls += 1
        if self.calls == self.stops_at:
            raise KeyboardInterrupt
        if self.calls == self.fails_at:
            raise TimeoutError("busy")
        detections = self.answer(image).as_dict()
        return {key: detections[key] for key in self.keys}


def predict(image):
    return io.remote.respond(torch.tensor(image.numpy()))


@pytest.fixture
def remote(monkeypatch):
    return Service(monkeypatch)


@pytest.fixture
def service(remote, device):
    return lambda: RobustDetector.from_function(predict, toy.CLASSES, device=device)


def test_a_source_with_only_features_beats_queries_alone(service, run, make):
    results = run(["guided:queries=12", "square:queries=12"], service(), source=make(Features()), eps="3/255")
    guided, square = results["attacks"]
    assert guided["metrics"]["AP"] < square["metrics"]["AP"] - 0.3
    assert square["queries"] == 24  # of the service, and not of the source


def test_a_detectors_heads_guide_it_whatever_their_classes_are_called(service, run, make):
    class Heads(toy.Toy):
        def features(self, images):
            return [[image[:1] * 1e-30] for image in images]  # which leaves no gradient

    results = run("guided:queries=12", service(), source=make(Heads(classes=["cell", "ship"])), eps="4/255")
    assert results["attacks"][0]["metrics"]["AP"] < 0.3


def test_it_works_without_scores(service, remote, run, make):
    remote.keys = "boxes", "labels"
    results = run("guided:queries=12", service(), source=make(Features()), eps="6/255")
    assert results["clean"]["AP"] > 0.8
    assert results["attacks"][0]["metrics"]["AP"] < 0.3
    assert "gives no scores" in " ".join(results["notes"])


def test_scores_under_another_name_are_not_taken_for_none(device):
    answer = {"boxes": [[2, 2, 9, 9]], "labels": [0], "conf": [0.1]}
    with pytest.raises(ValueError, match="'scores'"):
        RobustDetector.from_function(lambda _: answer, toy.CLASSES, device=device).predict([torch.rand(3, 32, 32)])


def test_it_reads_only_the_detections(service, make):
    x, y = toy.batch(2)
    asked, known = (Guided(model, 3 / 255, queries=4, source=make(Features())) for model in (service(), make()))
    assert (asked.generate(x, y) == known.generate(x, y)).all()


def test_the_default_on_a_black_box_is_in_auto_which_is_no_weaker(service, remote, run, tmp_path):
    (default,) = run(None, service(), eps="8/255", steps=None)["attacks"]
    remote.calls = 0
    results = run("auto", service(), eps="8/255", steps=None)
    (auto,) = results["attacks"]
    assert [member["name"] for member in auto["members"]] == [default["name"], "square"] == ["guided", "square"]
    assert auto["members"][0]["metrics"] == default["metrics"]
    assert auto["metrics"]["AP"] <= default["metrics"]["AP"]
    assert (auto["suite_version"], auto["grade"], auto["source"]) == ("v3", "limited", DEFAULT)
    assert results["queries"] == remote.calls


def test_another_version_of_auto_is_refused(service, make):
    with pytest.raises(ValueError, match="on a black box, only version 3"):
        Auto(service(), version=2)
    assert Auto(make()).version == 2


def test_without_a_source_it_uses_queries_alone(service, run, monkeypatch):
    monkeypatch.setattr("robust_det.attacks.black_box.sources._loaded", None)
    results = run(["guided:queries=3", "square:queries=3"], service(), source="none")
    assert [row["metrics"] for row in results["attacks"]] == [results["attacks"][1]["metrics"]] * 2
    assert [(row["source"], row["gradients"]) for row in results["attacks"]] == [(None, 0)] * 2
    assert run(None, service(), source="none", limit=1)["attacks"][0]["name"] == "square"
    assert Auto(service(), source="none").digest == "v3-no-source"
    with pytest.raises(ValueError, match="drop --source-model none"):
        run("transfer", service(), source="none")


def test_the_default_source_leaves_other_attacks_on_the_model(run):
    descent, guided, transfer = run(["ap-descent", "guided:queries=2", "transfer:steps=1"], steps=None)["attacks"]
    assert (descent["grade"], descent["source"]) == ("robust", None)
    assert [(row["grade"], row["source"]) for row in (guided, transfer)] == [("limited", DEFAULT)] * 2


def test_every_output_names_the_source_and_the_queries(service, remote, run, shell, tmp_path):
    results = run("guided:queries=3", service(), eps="1/255", out=tmp_path)
    for form in ("markdown", "latex"):
        printed = " ".join(shell("report", tmp_path, f"--format={form}")[1].replace("\\_", "_").split())
        assert DEFAULT in printed
        assert f"queried {remote.calls} times" in printed
    assert DEFAULT in " ".join(str(results).split())
    assert DEFAULT in (tmp_path / "report.html").read_text()
    *_, row = csv.DictReader(io.StringIO(shell("report", tmp_path, "--format=csv")[1]))
    assert (row["source"], row["queries"], row["grade"]) == (DEFAULT, "6", "limited")
    assert results["settings"]["weights_sha256"] is None


def test_the_curve_of_queries_ends_at_the_result_and_passes_through_shorter_runs(service, run, make):
    attacks = ["guided:queries=8", "guided:queries=2"]
    results = run(attacks, service(), source=make(Features()), eps="3/255")
    long, short = results["attacks"]
    assert long["ap_by_query"][-1] == pytest.approx(long["metrics"]["AP"])
    assert long["ap_by_query"][1] == pytest.approx(short["metrics"]["AP"])
    (curve, _) = plot_ap_by_query(results).axes[0].lines
    assert curve.get_ydata()[0] == pytest.approx(100 * results["clean"]["AP"])


@pytest.mark.parametrize("attack", ["guided:queries=5", "square:queries=5", "color:steps=0", "noise"])
def test_the_queries_are_stated_before_the_run_and_all_counted(attack, service, remote, run, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("robust_det"), "propagate", True)
    with caplog.at_level(logging.INFO, "robust_det"):
        results = run(attack, service(), eps="1/255", progress=True)
    assert f"up to {remote.calls} queries" in caplog.text
    assert results["queries"] == remote.calls


def test_the_calls_of_an_overridden_predict_are_counted(remote, run, device):
    class Client(RobustDetector):
        def predict(self, x, **options):
            return [predict(torch.from_numpy(image)) for image in x]

    results = run("square:queries=3", Client(toy.adapter(), device=device, black_box=True))
    assert results["queries"] == remote.calls


def test_a_users_own_option_called_source_stays_in_the_spec(run):
    class FromClass(Noise):
        source: int = 0

    assert run(FromClass(eps=4 / 255, source=1))["attacks"][0]["spec"] == "FromClass:source=1"


def test_a_built_attack_takes_the_runs_source_and_version(service, run, make):
    guided, auto = run([Guided(eps=8 / 255, queries=2), Auto(eps=8 / 255)], service(), source=make(Features()))[
        "attacks"
    ]
    assert guided["source"] == auto["source"] == "test_guided:Features"
    assert auto["suite_version"] == "v3"


def test_a_query_that_fails_is_tried_again_and_counted(service, remote, run):
    whole = run("square:queries=6", service())
    remote.fails_at = 2 * remote.calls - 4
    flaky = run("square:queries=6", service())
    assert flaky["attacks"][0]["metrics"] == whole["attacks"][0]["metrics"]
    assert flaky["queries"] == whole["queries"] + 1


def test_a_resume_repeats_few_queries(service, remote, run, tmp_path):
    whole = run("guided:queries=10", service(), eps="1/255")
    needed = remote.calls
    for_checks = needed - 2 * 12
    remote.calls = 0
    remote.stops_at = needed - 8  # at the third query of the second image
    with contextlib.suppress(KeyboardInterrupt):
        run("guided:queries=10", service(), eps="1/255", out=tmp_path)
    resumed = run("guided:queries=10", service(), eps="1/255", out=tmp_path)
    assert resumed["attacks"][0]["metrics"] == whole["attacks"][0]["metrics"]
    assert resumed["queries"] == remote.calls
    lost, clean_pass, replay_of_first_image = 3, 2, 3
    assert remote.calls - needed <= lost + clean_pass + replay_of_first_image + for_checks


def test_a_resume_sees_a_service_that_now_answers_attacked_images_differently(service, remote, run, tmp_path):
    run("guided:queries=3", service(), eps="1/255", out=tmp_path)
    clean = [torch.from_numpy(toy.scene(n, 48 + 8 * n)[0]).permute(2, 0, 1) / 255 for n in (0, 1)]
    remote.answer = lambda image: TOY.detect([clean[image.shape[1] > 48]])[0]
    with pytest.raises(ValueError, match="has other results now"):
        run("guided:queries=3", service(), eps="1/255", out=tmp_path)


@pytest.mark.parametrize("build", [torchvision.models.mobilenet_v3_small, lambda: timm.create_model("resnet10t")])
def test_a_classifier_is_a_source_and_no_model_to_score(build, make, run):
    source = make(build().eval(), max_size=64)
    (maps,) = source.detector.features([torch.rand(3, 96, 128, device=source.device)])
    assert [tuple(stage.shape[1:]) for stage in maps] == [(12, 16), (6, 8), (3, 4), (2, 2)]
    assert run("transfer:steps=1", source=source)["attacks"][0]["gradients"] == 2
    with pytest.raises(ValueError, match="only be a --source-model"):
        run("noise", source)


def test_the_default_source_is_downloaded_once(server, default_source_without_download, monkeypatch, tmp_path):
    load = default_source_without_download
    weights = timm.create_model("resnet18").state_dict()
    body = safetensors.torch.save(weights)
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("ROBUST_DET_CACHE", str(tmp_path))
    with pytest.raises(OSError, match=r"cannot download.*--source-model none"):
        load()
    server.files[server.requests[0]] = body
    with pytest.raises(OSError, match="published hash"):
        load()
    monkeypatch.setattr(backbone, "_SHA256", hashlib.sha256(body).hexdigest())
    load()
    assert load().layer3[0].conv1.weight.equal(weights["layer3.0.conv1.weight"])
    assert len(server.requests) == 3
