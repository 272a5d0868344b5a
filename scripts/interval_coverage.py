"""How often the 95% interval holds the AP of a simulated population, as a Markdown table."""

import argparse
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

from robust_det.metrics.ap import average_precision
from robust_det.metrics.interval import interval
from robust_det.metrics.matching import THRESHOLDS, Matches


@dataclass(frozen=True)
class Simulator:
    """A data set and a detector. Skill and scores are in logits."""

    classes: int = 80
    zipf: float = 1.0  # the exponent of the classes' frequencies
    objects: float = 7.0  # in an average image
    clustered: float = 0.0  # the share of objects that have their image's main class
    skill: float = 2.0  # raises both the chance to find an object and the score
    image_spread: float = 0.0  # of skill, from image to image
    class_spread: float = 0.0  # and from class to class
    rare_penalty: float = 0.0  # the skill that the rarest class lacks
    iou_error: float = 0.18  # the median of 1 - IoU
    false_boxes: float = 10.0  # in an average image
    false_score: float = -1.0
    false_spread: float = 1.0
    decimals: int = 8  # of the scores; few give ties

    def images(self, count: int, random: np.random.Generator) -> list[Matches]:
        rank = np.arange(1.0, self.classes + 1)
        frequency = rank**-self.zipf / (rank**-self.zipf).sum()
        class_skill = self.skill + random.normal(0, self.class_spread, self.classes)
        class_skill -= self.rare_penalty * np.log(rank) / np.log(max(self.classes, 2))
        image_skill = random.normal(0, self.image_spread, count)
        main_class = random.choice(self.classes, count, p=frequency)
        busy = random.exponential(size=count) if self.clustered else np.ones(count)

        def scatter(mean: float) -> tuple[np.ndarray, np.ndarray]:
            images = np.repeat(np.arange(count), random.poisson(mean * busy))
            labels = random.choice(self.classes, len(images), p=frequency)
            follows = random.random(len(images)) < self.clustered
            return images, np.where(follows, main_class[images], labels)

        object_images, objects = scatter(self.objects)
        skill = class_skill[objects] + image_skill[object_images]
        found = random.logistic(skill) > 0
        luck = random.normal(size=len(objects))  # a confident box is also better placed
        error = self.iou_error * np.exp(random.normal(-0.3 * luck, 0.5))
        object_bits = (1 << THRESHOLDS.searchsorted(1 - error, "right")) - 1

        false_images, false_labels = scatter(self.false_boxes)
        false_mean = self.false_score - image_skill[false_images] / 2
        false_scores = random.normal(false_mean, self.false_spread)

        images = np.concatenate([object_images[found], false_images])
        labels = np.concatenate([objects[found], false_labels])
        scores = np.concatenate([(skill / 2 + luck)[found], false_scores]).round(self.decimals)
        bits = np.concatenate([object_bits[found], np.zeros_like(false_labels)])
        columns = [_by_image(column, images, count) for column in (labels, scores, bits)]
        columns.append(_by_image(objects, object_images, count))
        return [Matches(*image) for image in zip(*columns, strict=True)]


def _by_image(values: np.ndarray, images: np.ndarray, count: int) -> list[np.ndarray]:
    order = np.argsort(images, kind="stable")
    return np.split(values[order], images[order].searchsorted(np.arange(1, count)))


STRONG = Simulator()
WEAK = Simulator(skill=0.3, iou_error=0.25, false_boxes=20)
UNEVEN = Simulator(clustered=0.6, image_spread=1, class_spread=0.7, rare_penalty=1.5, skill=2.5)
SIMULATORS = {
    "80 classes, strong": STRONG,
    "80 classes, weak": WEAK,
    "80 classes, clustered, rare ones harder": UNEVEN,
    "80 classes, under confident false boxes": replace(
        UNEVEN, skill=1, false_boxes=40, false_score=1.5, false_spread=0.6
    ),
    "60 classes, one an image": replace(UNEVEN, classes=60, clustered=0.95, image_spread=2),
    "40 classes, rare ones easier": Simulator(
        40, zipf=1.5, skill=0, rare_penalty=-3, false_boxes=3
    ),
    "20 even classes, tied scores": Simulator(20, zipf=0, objects=2.5, skill=1, decimals=0),
    "20 classes, steep tail": replace(UNEVEN, classes=20, zipf=2, objects=3),
    "10 classes, nearly perfect": Simulator(10, skill=5, iou_error=0.03, false_boxes=1),
    "3 classes, dense": Simulator(3, zipf=2, objects=14, image_spread=1, class_spread=0.5),
    "3 classes, nearly blind": Simulator(3, objects=3, skill=-3, iou_error=0.35),
    "1 class, clustered": replace(UNEVEN, classes=1, objects=4, skill=1.5),
    "1 class, seen in few images": Simulator(1, objects=5, skill=-7, image_spread=5, iou_error=0.1),
    "1 class, nearly perfect": Simulator(1, objects=1, skill=5, iou_error=0.015, false_boxes=0.2),
    "1 class, nearly blind": Simulator(1, objects=2, skill=-3, iou_error=0.35, image_spread=1),
}


class Coverage(NamedTuple):
    """Means over the samples, as fractions."""

    held: float
    width: float
    percentile_held: float
    percentile_width: float
    bias: float
    estimated_bias: float


def coverage(
    population: list[Matches], true_ap: float, images: int, trials: int, random: np.random.Generator
) -> Coverage:
    """Draws `trials` samples of `images` images. A sample that gets no interval is a miss."""
    rows = []
    for trial in range(trials):
        sample = [population[index] for index in random.choice(len(population), images, False)]
        ours = interval(sample, seed=trial)
        if ours is None:
            rows.append(Coverage(0, 0, 0, 0, 0, 0))
            continue
        low, high = np.percentile(ours.samples, [2.5, 97.5])
        row = Coverage(
            held=ours.low <= true_ap <= ours.high,
            width=ours.high - ours.low,
            percentile_held=low <= true_ap <= high,
            percentile_width=high - low,
            bias=average_precision(sample) - true_ap,
            estimated_bias=ours.bias,
        )
        rows.append(row)
    return Coverage(*np.mean(rows, axis=0).tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[20, 100, 500])
    parser.add_argument("--trials", type=int, default=100, help="samples for each row")
    parser.add_argument("--population", type=int, default=40_000, help="images")
    parser.add_argument("--only", default="", help="the simulators whose name holds this")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rows = []
    for number, (name, simulator) in enumerate(SIMULATORS.items()):
        if args.only not in name:
            continue
        random = np.random.default_rng([args.seed, number])
        population = simulator.images(args.population, random)
        true_ap = average_precision(population)
        for images in args.images:
            means = coverage(population, true_ap, images, args.trials, random)
            rows.append([name, 100 * true_ap, images, *(100 * mean for mean in means)])

    headers = ["Simulator", "True AP", "Images", "Held, %", "Width"]
    headers += ["Percentile: held, %", "Its width", "Bias", "Estimated"]
    formats = ["", ".1f", "", ".0f", ".1f", ".0f", ".1f", ".1f", ".1f"]
    print(tabulate(rows, headers, "pipe", floatfmt=formats))


if __name__ == "__main__":
    main()
