"""What only a GPU brings about, played on the CPU."""

import subprocess
import sys
import types

import pytest
import torch
from robust_det import evaluate
from robust_det.detectors import devices, loading
from robust_det.detectors.devices import Batching
from robust_det.detectors.stack import findings
from robust_det.evaluation import runner
from robust_det.ops import suppression
from robust_det.ops.resizing import resize
from torch.nn import functional as F

import toy
import zoo

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("CUDA error: out of memory"),
    ],
)
def test_the_batch_grows_back_after_running_out_of_memory(error):
    sizes = []

    def work(batch):
        sizes.append(len(batch))
        if len(sizes) == 1:
            raise error
        return batch

    assert Batching(8).run([None] * 160, work) == list(range(160))
    assert sizes[:2] == [8, 4]
    assert sizes[-1] == 8


def test_another_error_leaves_the_batch_size():
    def work(batch):
        raise RuntimeError("cuDNN error: CUDNN_STATUS_BAD_PARAM")

    batching = Batching(8)
    with pytest.raises(RuntimeError, match="BAD_PARAM"):
        batching.run([None] * 8, work)
    assert batching.size == 8


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_steep_shrink_is_left_to_the_cpu_and_keeps_its_gradient(mode, device, monkeypatch):
    devices_seen = []
    stock = F.interpolate
    monkeypatch.setattr(F, "interpolate", lambda x, *a, **k: devices_seen.append(x.device.type) or stock(x, *a, **k))
    patch = torch.rand(3, 300, 300, device=device, requires_grad=True)
    small = resize(patch, 2, 2, mode, antialias=True)
    assert devices_seen == ["cpu"]
    assert small.device == patch.device
    assert torch.autograd.grad(small.sum(), patch)[0].sum().item() == pytest.approx(small.numel())


def test_a_sticky_error_stops_the_run_and_keeps_what_is_done(shell, squares, tmp_path, monkeypatch):
    def broken(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    words = "evaluate", "--model=toy:adapter", f"--data={squares}", f"--out={tmp_path}", "--attack=fgsm"
    with monkeypatch.context() as patch:
        patch.setattr(runner.Worker, "attack", broken)
        patch.setattr(torch.cuda, "synchronize", broken)
        patch.setattr(runner, "check_alive", lambda _: devices.check_alive(GPU))
        status, printed = shell(*words)
    assert status != 0 and "needs a new process" in printed and "Traceback" not in printed
    records = [line for path in tmp_path.glob("records/*") for line in path.read_text().splitlines()]
    assert len(records) == 8  # the clean ones, and no failure
    assert shell(*words)[0] == 0


@pytest.mark.parametrize("allowed", [True, False])
def test_tf32_is_off_for_scores_and_then_as_the_caller_had_it(monkeypatch, allowed):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", allowed)
    with devices.without_tf32(GPU):
        assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cudnn.allow_tf32 == allowed


def test_tf32_is_off_in_both_passes_of_a_gradient(make, device, monkeypatch):
    if device == "cpu":
        pytest.skip("the switch is left alone on the CPU")
    allowed = []

    def note(tensor):
        allowed.append(torch.backends.cudnn.allow_tf32)

    def watch(images):
        note(images)
        if images.requires_grad:
            images.register_hook(note)
        return images

    image = torch.rand(3, 48, 64)
    target = {"boxes": [[8, 8, 24, 24]], "labels": [1]}
    detector = make(toy.Toy(watch), precision="fp32")
    detector.loss_gradient([image], [target])  # the first call also probes the model
    allowed.clear()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    detector.loss_gradient([image], [target])
    assert allowed == [False, False]


def test_batches_are_full_when_two_sizes_alternate(make, tmp_path):
    sizes = []
    detector = make(toy.Toy(lambda images: sizes.append(len(images)) or images), batch_size=4)
    data = [toy.scene(n, height=48 + 16 * (n % 2)) for n in range(16)]
    evaluate(detector, data, attacks="none", out=tmp_path, progress=False)
    assert sizes.count(4) >= 4


@pytest.mark.slow
def test_tf32_is_off_whichever_switches_the_caller_has_used():
    """In a process of its own, since torch cannot forget that its two sets of switches were mixed."""
    if not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("this torch has one set of switches")
    script = """
import contextlib, torch
from torch import backends as b
from robust_det.detectors.devices import without_tf32

def state():
    values = [each.fp32_precision for each in (b, b.cudnn, b.cudnn.conv, b.cuda.matmul)]
    with contextlib.suppress(RuntimeError):
        values.append(torch.get_float32_matmul_precision())
    return values

for setting in (
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('highest'); b.cuda.matmul.fp32_precision = 'none'; b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'none'; b.cuda.matmul.fp32_precision = 'tf32'",
):
    exec(setting)
    before = state()
    with without_tf32(torch.device("cuda")):
        assert "tf32" not in state()[2:4], setting
    assert state() == before, setting
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_one_call_of_nms_is_bounded_and_keeps_the_same_boxes(monkeypatch):
    torch.manual_seed(0)
    corners, scores, labels = torch.rand(4, 300, 2) * 50, torch.rand(4, 300), torch.randint(5, (4, 300))
    given = torch.cat([corners, corners + 20], 2), scores, scores > 0, 0.5, 100, labels
    whole, sizes, nms = suppression.survivors(*given), [], suppression.nms
    monkeypatch.setattr(suppression, "_NEVER_WAITS", ())
    monkeypatch.setattr(suppression, "_MOST_PER_CALL", 200)
    monkeypatch.setattr(suppression, "nms", lambda boxes, *rest: sizes.append(len(boxes)) or nms(boxes, *rest))
    assert all(map(torch.equal, suppression.survivors(*given), whole))
    assert sum(sizes) == 1200 and max(sizes) < 300


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["apgd", "auto"])
@pytest.mark.parametrize("source_is_on_cpu", [True, False])
def test_a_source_may_be_on_another_device(attack, source_is_on_cpu, make, run):
    source, target = (make(device="cpu"), make()) if source_is_on_cpu else (make(), make(device="cpu"))
    (row,) = run(attack, target, source=source)["attacks"]
    assert not row["failed"] and row["metrics"]["AP"] < 0.8


@pytest.mark.slow
@pytest.mark.parametrize(("slow_in", "chosen"), [(torch.bfloat16, "fp32"), (None, "bf16")])
def test_auto_takes_the_precision_that_is_faster_here_and_a_resume_keeps_it(
    slow_in, chosen, make, run, tmp_path, monkeypatch
):
    clock = types.SimpleNamespace(now=0.0, slow_in=slow_in)
    monkeypatch.setattr(loading, "has_native_bf16", lambda device: True)
    monkeypatch.setattr(loading, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    stock = toy.Network.forward

    def forward(self, images):
        half = torch.get_autocast_dtype(images.device.type) if torch.is_autocast_enabled(images.device.type) else None
        clock.now += 2 if half == clock.slow_in else 1
        return stock(self, images)

    with monkeypatch.context() as patch:
        patch.setattr(toy.Network, "forward", forward)
        first = make(precision="auto")
        assert first.detector.setup.precision == chosen
        clock.slow_in = None if slow_in else torch.bfloat16
        second = make(precision="auto")
        assert second.detector.setup.precision != chosen
    for detector in first, second:
        assert run("apgd", detector, out=tmp_path)["settings"]["precision"] == chosen


def test_the_timing_for_auto_leaves_the_models_inspection_to_the_users_image(make, monkeypatch):
    inspected = []
    find_gradient_path = findings.find_gradient_path

    def recorded(adapt, image, tries_fast_layers):
        inspected.append(image.cpu())
        return find_gradient_path(adapt, image, tries_fast_layers)

    monkeypatch.setattr(loading, "has_native_bf16", lambda device: True)
    monkeypatch.setattr(findings, "find_gradient_path", recorded)
    image = zoo.photo(2, 32, 32)
    make(precision="auto").loss_gradient([image.numpy()], [{"boxes": [[0, 0, 8, 8]], "labels": [1]}])
    assert torch.equal(inspected[-1], image)
