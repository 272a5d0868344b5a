import numpy as np
import pytest

from robust_det import report

IMAGE = np.zeros((3, 50, 120))
BOXES = np.array([[x, 10.0, x + 20, 40] for x in (0, 30, 60, 90)])


def found(rows):
    return {"boxes": BOXES[rows], "labels": [0] * len(rows), "scores": [0.9] * len(rows)}


def legend(figure):
    return [text.get_text() for text in figure.legends[0].texts]


@pytest.mark.parametrize(("options", "kept", "vanished"), [({}, 2, 2), ({"only_found": True}, 1, 1)])
def test_every_true_object_counts_unless_only_the_found_ones_are_asked_for(options, kept, vanished):
    truth = {"boxes": BOXES, "labels": [0] * 4}
    figure = report.plot_attack(IMAGE, IMAGE, found([0, 1]), found([0, 2]), truth=truth, **options)
    assert legend(figure)[:2] == [f"kept ({kept})", f"vanished ({vanished})"]
    assert len(figure.axes[1].patches) == 2 + vanished
