import pytest
import torch
from robust_det import Candidates, check_adapter

import toy


def faults(change=lambda boxes, logits: (boxes, logits), **options):
    class Broken(toy.Toy):
        def candidates(self, images):
            return [Candidates(*change(each.boxes, each.logits)) for each in super().candidates(images)]

    return " ".join(check_adapter(Broken(**options), torch.tensor(toy.batch(2)[0])))


def test_a_sound_adapter_has_none():
    assert faults() == ""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda b, s: (b, s.detach()), "No gradient reaches the image from the logits"),
        (lambda b, s: (b.round(), s), "No gradient reaches the image from the boxes"),
        (lambda b, s: (b, s.sigmoid()), "look like probabilities"),
        (lambda b, s: (b / 64, s), "look like fractions"),
        (lambda b, s: (b * 5, s), "outside the image"),
        (lambda b, s: (torch.cat([b[:, :2], b[:, 2:] - b[:, :2]], 1), s), "inverted"),
        (lambda b, s: (b, s.T), "boxes must be"),
        (lambda b, s: (b, s[:, :1]), "1 columns for 2 classes"),
        (lambda b, s: (b, s * torch.nan), "NaN"),
        (lambda b, s: (b, s + torch.randn_like(s)), "Two calls on one image differ"),
        (lambda b, s: (b, s, lambda: (b, s[:, 0].sigmoid(), s[:, 0])), "in this order"),
        (lambda b, s: (b, s, lambda: (b, s.argmax(1), s[:, 0] * 0 + 0.77)), "matches no candidate"),
        (lambda b, s: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_each_fault_is_named(change, message):
    assert message in faults(change)


def test_batch_statistics_are_named():
    assert "depend on the rest of its batch" in faults(before=lambda images: images * images.mean() * 2)


def test_no_candidates_are_not_taken_for_a_cut_gradient():
    assert faults(lambda boxes, logits: (boxes[:0], logits[:0])).startswith("There are no candidates on this image")
    assert "gradient" not in faults(lambda boxes, logits: (boxes[:0], logits[:0]))


def test_a_postprocess_that_reads_a_loop_variable_is_named():
    class Late(toy.Toy):
        def candidates(self, images):
            return [
                Candidates(each.boxes, each.logits, lambda: tuple(vars(each.detections()).values())[:3])  # noqa: B023
                for each in super().candidates(images)
            ]

    assert "loop variable" in " ".join(check_adapter(Late(), torch.tensor(toy.batch(2)[0])))
