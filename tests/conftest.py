import gc
import http.server
import os
import threading

os.environ["YOLO_OFFLINE"] = "1"  # or importing Ultralytics looks for the network
os.environ.setdefault("OMP_NUM_THREADS", "1")  # small models gain more from pytest's two workers

import pytest
import torch
from hypothesis import settings
from robust_det import RobustDetector, cli, evaluate
from robust_det.detectors.wrappers import backbone
from robust_det.report import page
from torchvision.models.resnet import BasicBlock, ResNet

import toy

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the detectors run: cpu, cuda or cuda:N")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would visit the million objects that imports have made


@pytest.fixture(scope="session")
def device(request):
    # TF32 keeps three digits, too few to compare two ways of computing one thing.
    torch.backends.cudnn.allow_tf32 = False
    return request.config.getoption("--device")


@pytest.fixture(scope="module", autouse=True)
def reports_without_figures(request):
    """Drawing takes far longer than a toy run, so only the tests of the report pay for it."""
    with pytest.MonkeyPatch.context() as patch:
        if request.module.__name__ not in ("test_report", "test_browser"):
            patch.setattr(page, "_charts", lambda *_: ())
        yield


def small_classifier():
    """A ResNet with random weights and only its first stage."""
    model = ResNet(BasicBlock, [1, 0, 0, 0])
    model.layer2 = model.layer3 = model.layer4 = model.fc = torch.nn.Identity()
    return model.eval()


@pytest.fixture(scope="session", autouse=True)
def default_source_without_download():
    """Puts a small network in the place of the default source model, and yields the real loader."""
    load = backbone._default_backbone
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backbone, "_default_backbone", small_classifier)
        yield load


@pytest.fixture
def make(device):
    """Builds an estimator on the device under test, by default around the toy detector."""
    return lambda model=None, **options: RobustDetector(model or toy.adapter(), **{"device": device} | options)


@pytest.fixture
def detector(make):
    return make()


@pytest.fixture(scope="session")
def squares(tmp_path_factory):
    """The COCO JSON of eight images for the toy detector."""
    return toy.write_coco(tmp_path_factory.mktemp("squares"), 8)


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """The COCO JSON of two images. At 4/255 a good attack takes their AP to 0."""
    return toy.write_coco(tmp_path_factory.mktemp("pair"), 2)


@pytest.fixture
def run(make, pair, tmp_path_factory):
    """A short `evaluate` of the pair, by default of the toy detector and into a new folder."""

    def run(attacks, detector=None, data=pair, **options):
        options = {"eps": "4/255", "steps": 2, "out": tmp_path_factory.mktemp("run"), "progress": False} | options
        return evaluate(detector or make(), data, attacks=attacks, **options)

    return run


@pytest.fixture
def shell(capsys):
    """Runs `robust-det`, and gives its exit status and all that it printed."""

    def shell(*words):
        capsys.readouterr()
        try:
            status = cli.main(list(map(str, words)))
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return shell


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        if self.path not in server.files:
            self.send_error(404)
            return
        body = server.files[self.path]
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.cut_after.pop(self.path, None)])

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    """Serves `files` on loopback. `cut_after` drops a path's connection once, after so many bytes."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.cut_after, server.requests = {}, {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
