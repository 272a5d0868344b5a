"""The mask and keypoint figures of a row, from the matches that its records hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from robust_det.analysis.exports import Exports
from robust_det.analysis.tally import mean_of_draws, widened
from robust_det.core.shapes import IouType
from robust_det.metrics.ap import average_precision, class_ap
from robust_det.metrics.interval import Groups, interval
from robust_det.metrics.matching import Matches
from robust_det.metrics.selection import choose
from robust_det.runs.records import Location, Records, as_matches, attackers_view
from robust_det.runs.results import Metrics, ShapeFigures, shape_metrics
from robust_det.runs.schema import Record


class ShapeScore(NamedTuple):
    metrics: Metrics
    figures: ShapeFigures
    draws: list[list[Matches]]  # for each draw, the matches of each image


@dataclass(frozen=True)
class ShapeScorer:
    """Scores the passes of a run by one IoU type.

    Args:
        objects: the labels of the objects that count, for each image in the order of the records.
        names: the name of each label.
    """

    iou_type: IouType
    records: Records
    exports: Exports | None
    objects: Sequence[np.ndarray]
    names: dict[int, str]
    draw_count: int
    seed: int
    groups: Groups

    def worst_of(self, members: Sequence[Sequence[Location]]) -> list[Location]:
        """Take each image from the member of a suite that harms this figure most."""
        views = [
            [
                attackers_view(record, as_matches(record, labels))
                for record, labels in self._read(places)
            ]
            for places in members
        ]
        return [members[number][image] for image, number in enumerate(choose(views))]

    def score(self, key: str, locations: Sequence[Location]) -> ShapeScore:
        """Compute a pass's figures as the mean over the draws, and export its detections."""
        draws: list[list[Matches]] = [[] for _ in range(self.draw_count)]
        for record, labels in self._read(locations):
            for number, matches in enumerate(draws):
                matches.append(as_matches(record.draw(number), labels))
        file = f"detections/{key}.{self.iou_type}.json"
        if self.exports:
            self.exports.write_shapes(key, self.iou_type, self.records.read_each(locations))
        metrics, by_draw = zip(*(self._of_draw(matches, file) for matches in draws), strict=True)
        figures = mean_of_draws(by_draw)
        if len(draws) > 1 and figures.interval:
            figures.interval = widened(figures.interval, list(map(average_precision, draws)))
        return ShapeScore(mean_of_draws(metrics), figures, draws)

    def _read(self, locations: Sequence[Location]) -> Iterator[tuple[Record, np.ndarray]]:
        records = (record.of_type(self.iou_type) for record in self.records.read_each(locations))
        return zip(records, self.objects, strict=True)

    def _of_draw(self, matches: list[Matches], file: str) -> tuple[Metrics, ShapeFigures]:
        """Compute AP, AP50 and AP75 in one draw, and the figures that go with them."""
        per_class = class_ap(matches)
        bounds = interval(matches, self.seed, self.groups)
        figures = ShapeFigures(
            interval=bounds and [bounds.low, bounds.high],
            per_class={self.names[label]: float(ap.mean()) for label, ap in per_class.items()},
            detections=file,
        )
        values: list[float | None] = [None] * 3
        if per_class:
            by_threshold = np.mean(list(per_class.values()), axis=(0, 2))
            values = [float(by_threshold.mean()), float(by_threshold[0]), float(by_threshold[5])]
        return dict(zip(shape_metrics(self.iou_type).values(), values, strict=True)), figures
