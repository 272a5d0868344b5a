"""Streams a data set through a worker, storing each image's result as it finishes."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from robust_det.core.files import replacing
from robust_det.data.dataset import Dataset
from robust_det.detectors.transform import resize
from robust_det.evaluation.summary import WORST_SHOWN
from robust_det.evaluation.worker import Case, Worker, failure
from robust_det.runs.folder import CLEAN, Record, Records, Row, RunFolder

_PREVIEW_SIDE = 480


@dataclass
class Work:
    """What is left to do: the keys that each image lacks, and the clean scores known so far."""

    keys: dict[int, list[str]]
    clean_scores: dict[int, float]

    @classmethod
    def left_in(
        cls, folder: RunFolder, rows: list[Row], pngs: list[str], save_images: bool
    ) -> "Work":
        done, keys = Records(folder).done, defaultdict(list)
        for index, png in enumerate(pngs):
            for key in (CLEAN, *(row.key for row in rows)):
                lacks_png = (
                    save_images and key != CLEAN and not folder.image_path(key, png).exists()
                )
                if index not in done[key] or lacks_png:
                    keys[index].append(key)
        return cls(dict(keys), done[CLEAN])

    def share(self, rank: int, workers: int) -> "Work":
        return Work(dict(list(self.keys.items())[rank::workers]), self.clean_scores)


class _Decoder(torch.utils.data.Dataset):
    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def __getitem__(self, index: int) -> tuple[int, Tensor | str]:
        try:
            return index, self.dataset.image(index)
        except (OSError, ValueError) as error:
            return index, str(error)


def load_batches(
    dataset: Dataset, batches: list[list[int]], loaders: int
) -> Iterator[list[tuple[int, Any]]]:
    """Each index with its image, or with the reason why it has none. `loaders` processes decode ahead."""
    # Given no generator, a DataLoader draws from the global one.
    options = {"collate_fn": list, "num_workers": loaders, "generator": torch.Generator()}
    return iter(DataLoader(_Decoder(dataset), batch_sampler=batches, **options))  # type: ignore[arg-type]


@dataclass
class Runner:
    worker: Worker
    folder: RunFolder
    rows: list[Row]
    pngs: list[str] | None  # None saves no images
    _worst: dict[str, list[tuple[float, int]]] = field(default_factory=lambda: defaultdict(list))

    def run(self, dataset: Dataset, work: Work, loaders: int, progress: bool) -> None:
        passes: dict[str, Any] = {CLEAN: self.worker.clean}
        passes |= {row.key: partial(self.worker.attack, row) for row in self.rows}
        bar = tqdm(
            desc="evaluating",
            total=len(work.keys),
            unit="image",
            disable=not (progress and work.keys),
        )
        with self.folder.appending() as append, bar:
            for batch in load_batches(dataset, self._batches(dataset, list(work.keys)), loaders):
                cases = []
                for index, image in batch:
                    if isinstance(case := self._prepared(index, image), Case):
                        cases.append(case)
                    else:
                        for key in work.keys[index]:
                            append(failure(key, index, case))
                for key, run in passes.items():
                    for case, record, image in _isolated(
                        key, run, [c for c in cases if key in work.keys[c.index]]
                    ):
                        if key == CLEAN:
                            work.clean_scores[case.index] = record["score"]
                        elif image is not None:
                            self._save_pictures(
                                key, case, image, work.clean_scores[case.index] - record["score"]
                            )
                        append(record)  # last, so that a record vouches for its pictures
                bar.update(len(batch))

    def _prepared(self, index: int, image: Tensor | str) -> Case | BaseException | str:
        try:
            return image if isinstance(image, str) else self.worker.prepare(index, image)
        except Exception as error:
            return error

    def _batches(self, dataset: Dataset, indices: list[int]) -> list[list[int]]:
        pipeline, buckets = self.worker.scoring, defaultdict(list)
        size = pipeline.batching.size
        for index in indices:
            sample = dataset.samples[index]
            buckets[size > 1 and pipeline.batch_key(sample.height, sample.width)].append(index)
        return [
            bucket[start : start + size]
            for bucket in buckets.values()
            for start in range(0, len(bucket), size)
        ]

    def _save_pictures(self, key: str, case: Case, image: Tensor, drop: float) -> None:
        if self.pngs is not None:
            _save_png(image, self.folder.image_path(key, self.pngs[case.index]))
        # Whatever is among the worst of the whole run was among this worker's worst when it met it.
        self._worst[key] = heapq.nlargest(WORST_SHOWN, [*self._worst[key], (drop, -case.index)])
        if (drop, -case.index) in self._worst[key]:
            _save_png(_preview(case.image, image), self.folder.preview_path(key, case.index))


def _isolated(
    key: str, run: Callable[..., Any], cases: list[Case]
) -> list[tuple[Case, Record, Tensor | None]]:
    """A failure costs only the image that caused it."""
    try:
        results = zip(cases, run(cases) if cases else [], strict=True)
        return [(case, record, image) for case, (record, image) in results]
    except Exception as error:
        if len(cases) == 1:
            return [(cases[0], failure(key, cases[0].index, error), None)]
    return [result for case in cases for result in _isolated(key, run, [case])]


def _preview(clean: Tensor, attacked: Tensor) -> Tensor:
    """Both side by side, small. The change is sampled, because averaging would cancel it."""
    scale = min(_PREVIEW_SIDE / max(clean.shape[1:]), 1)
    size = [max(round(side * scale), 1) for side in clean.shape[1:]]
    small = (resize(clean, size[0], size[1], antialias=True) * 255).round() / 255
    return torch.cat(
        [small, small + F.interpolate((attacked - clean)[None], size)[0]], dim=2
    ).clamp(0, 1)


def _save_png(image: Tensor, path: Path) -> None:
    with replacing(path) as scratch:
        Image.fromarray((image * 255).round().byte().permute(1, 2, 0).cpu().numpy()).save(
            scratch, "PNG"
        )
