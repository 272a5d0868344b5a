"""What only a GPU brings about, played on the CPU."""

import pytest
import torch
from robust_det import evaluate
from robust_det.detectors import devices
from robust_det.detectors.batching import Batching
from robust_det.evaluation import runner

import toy

GPU = torch.device("cuda", 0)


def test_the_batch_grows_back_after_running_out_of_memory():
    sizes = []

    def work(batch):
        sizes.append(len(batch))
        if len(sizes) == 1:
            raise torch.OutOfMemoryError
        return batch

    assert Batching(8).run([None] * 160, work) == list(range(160))
    assert sizes[:2] == [8, 4] and sizes[-1] == 8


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


def test_batches_are_full_when_two_sizes_alternate(make, tmp_path):
    sizes = []
    detector = make(toy.Toy(lambda images: sizes.append(len(images)) or images), batch_size=4)
    data = [toy.scene(n, height=48 + 16 * (n % 2)) for n in range(16)]
    evaluate(detector, data, attacks="none", out=tmp_path, progress=False)
    assert sizes.count(4) >= 4
