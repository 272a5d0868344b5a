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


def test_detections_are_drawn_from_the_threshold_up():
    prediction = [found([0, 1, 2]) | {"scores": [0.9, 0.6, 0.2]}]
    (panel,) = report.plot_detections(IMAGE, prediction, classes=["cat"]).axes
    assert [patch.get_x() for patch in panel.patches] == [0, 30]
    assert [text.get_text() for text in panel.texts] == ["cat 0.90", "cat 0.60"]
    with pytest.raises(ValueError, match="2 images; pick one"):
        report.plot_detections(IMAGE, prediction * 2)


def test_a_picture_says_what_it_leaves_out_or_does_not_judge():
    after = found([0] + [1] * 20 + [2]) | {"labels": [0] * 21 + [1]}
    figure = report.plot_attack(IMAGE, IMAGE, found([0]), after, labels=[0])
    assert legend(figure)[-2:] == ["fabricated (20)", "unlabelled class (1)"] and len(figure.axes[1].patches) == 17
    assert figure.axes[1].get_xlabel() == "5 boxes of 22 not drawn"
    assert not figure.axes[0].get_xlabel()
