import io
import logging
import sys

import pytest
from robust_det.analysis import notes
from robust_det.core import messages
from robust_det.evaluation.forecast import Forecast

import toy


@pytest.fixture
def evaluate(shell, squares, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *flags: shell("evaluate", "--model", "toy:adapter", "--data", squares, "--eps", "4/255", *flags)[1]


def test_an_ordinary_run_is_short_and_plain(evaluate):
    text = evaluate()
    lines = text.splitlines()
    assert len(lines) <= 20 and max(map(len, lines)) <= 100 and "\x1b" not in text and "\r" not in text
    assert all(words in text for words in ("Robust mAP at 4/255", "Main cause", "self-checks passed", "Report: "))
    assert "AP50 lost to" in evaluate("--verbose") and "AP50 lost to" not in text


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    monkeypatch.setattr(messages, "time", clock := Clock())
    return clock


def test_progress_in_a_log_is_an_occasional_line(clock, caplog):
    with caplog.at_level(logging.INFO), messages.Meter().start("attacking", 3600, "images") as meter:
        for clock.now in range(1, 3601):
            meter.advance()
    assert caplog.messages[0] == "attacking: 20 of 3,600 images, about 60 min left" and len(caplog.messages) < 10


def test_progress_on_a_terminal_is_a_bar(clock, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    with messages.Meter().start("[attacking]", 10, "images") as meter:
        clock.now = 5
        meter.advance(5)
    assert "[attacking]" in screen.getvalue() and "about 5 s left" in screen.getvalue() and "\x1b" in screen.getvalue()


def test_the_forecast_is_of_the_whole_run_from_the_first_image():
    forecast = Forecast({"clean": 1, "pgd": 26}, {"clean": 100, "pgd": 100})
    forecast.add_time("clean", 1, 0.5)
    assert forecast.seconds_left() == pytest.approx(0.5 * (99 + 2600))
    forecast.add_time("pgd", 2, 10.0)
    assert forecast.seconds_left() == pytest.approx(0.5 * 99 + 5 * 98)


def test_each_rows_own_bias_is_within_what_is_said(run):
    rows = run("apgd", eps=["1/255", "4/255"]).summary.rows
    for points, said in [((3, 3, 3), "about 3 points too high"), ((5, 2, 3), "2 to 5 points too high")]:
        for row, bias in zip(rows, points, strict=True):
            row.bias = bias / 100
            row.per_class = {"red": 0.5}
        assert said in notes.of_bias(rows)


def test_images_in_memory_are_not_named_after_their_container(run):
    assert "on 2 images. The attacker" in " ".join(str(run("apgd", data=list(zip(*toy.batch(2), strict=True)))).split())
