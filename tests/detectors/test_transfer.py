"""The backbone maps of each family, and the attack that distorts them."""

import pytest
import torch
from families import MODELS
from robust_det.attacks import Noise, Transfer
from robust_det.cli.arguments import _each_source, parser

import toy
import zoo


class Source(toy.Toy):
    """It sees one colour, and has none of the data's classes."""

    def __init__(self, colour=0):
        super().__init__(classes=["cell", "ship"])
        self.colour = colour

    def features(self, images):
        return [[self.model.head(image[None] - 0.5)[0, self.colour, None].exp().log1p()] for image in images]


def source():
    return Source()


def test_torchvisions_maps_are_the_backbones_without_its_pyramid():
    model, images = zoo.small_retinanet(), [zoo.photo(0), zoo.photo(1)]
    wanted = model.backbone.body(model.transform(images)[0].tensors).values()
    torch.testing.assert_close(zoo.adapter_of(model).features(images)[1], [level[1] for level in wanted])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "small_faster_rcnn",
        "facebook/detr-resnet-50",
        "hustvl/yolos-tiny",
        "PekingU/rtdetr_r18vd",
        "yolo11n.pt",
    ],
)
def test_it_moves_each_familys_maps_further_than_noise(name, make):
    estimator, x, y = make(MODELS[name][1]()), [zoo.photo()], [zoo.target()]

    def maps(images):
        with torch.no_grad():
            return estimator.detector.features([images[0].to(estimator.device)])[0]

    def distance(attack):
        return sum(
            (one - 3 * other).square().mean() for one, other in zip(maps(attack.generate(x, y)), maps(x), strict=True)
        )

    assert all(each.ndim == 3 for each in maps(x)) and len(maps(x)) > 1
    plain = Transfer(estimator, 8 / 255, steps=3, degrees=0, scale=1, noise=0)
    assert distance(plain) > distance(Noise(estimator, 8 / 255))


def test_each_source_takes_part_and_the_target_is_not_asked(make, run):
    calls = []
    target = make(toy.Toy(lambda images: calls.append(1) or images))

    def left(*colours):
        (attack,) = run("transfer:steps=6", target, source=[make(Source(each)) for each in colours], eps="6/255")[
            "attacks"
        ]
        assert (attack["gradients"], attack["queries"], attack["strayed"]) == (12 * len(colours), 0, 0)
        return attack["per_class"]

    run("noise", target)  # the first run also tries the model out
    calls.clear()
    run("noise", target)
    only_scoring = len(calls)
    red, green, both = left(0), left(1), left(0, 1)
    assert len(calls) == 4 * only_scoring
    assert red["red"] < 0.5 and green["green"] < 0.5 and max(both.values()) < 0.5


def test_an_images_result_is_its_own(make):
    (x, y), attack = toy.batch(2), Transfer(make(Source()), 4 / 255, steps=3)
    assert (attack.generate(x, y)[1] == attack.generate(x[1:], y[1:])[0]).all()


def test_another_second_source_is_other_work(make, run, tmp_path):
    for _ in range(2):
        run("transfer:steps=1", source=[make(Source()), make(Source(1))], out=tmp_path)
    with pytest.raises(ValueError, match="other work"):
        run("transfer:steps=1", source=[make(Source()), make(Source(0))], out=tmp_path)


@pytest.mark.parametrize(
    ("attack", "sources", "cause"),
    [
        ("transfer", [Source, toy.Toy], "write features"),
        ("apgd", [toy.Toy, toy.Toy], "is crafted on one model"),
        ("apgd", [Source], "none of the data's classes"),
    ],
)
def test_what_cannot_work_is_refused(attack, sources, cause, make, run):
    with pytest.raises(ValueError, match=cause):
        run(attack, source=sources and [make(kind()) for kind in sources])


@pytest.mark.parametrize(
    ("typed", "wanted"),
    [
        ("weights=1 model=a", [{"model": "a", "weights": "1"}]),
        ("model=a model=b weights=2", [{"model": "a"}, {"model": "b", "weights": "2"}]),
        ("model=a model=b weights=1 weights=2", [{"model": "a", "weights": "1"}, {"model": "b", "weights": "2"}]),
    ],
)
def test_each_source_has_its_own_flags(typed, wanted):
    flags = parser().parse_args(["evaluate", "--model=m", *(f"--source-{each}" for each in typed.split())])
    assert _each_source(flags.sources) == wanted


def test_the_command_line_joins_its_sources(shell, pair, tmp_path):
    flags = "--model=toy:adapter", f"--data={pair}", "--attack=transfer:steps=2", f"--out={tmp_path}"
    status, printed = shell("evaluate", *flags, *["--source-model=test_transfer:source"] * 2)
    assert status == 0 and "only test_transfer:source and test_transfer:source" in " ".join(printed.split())
