"""Runs a model behind its defenses: which copy of it runs, with which seeds, and in which batches."""

import logging
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import torch
from torch import Tensor

from robust_det.core.instances import Instances
from robust_det.core.randomness import GLOBAL_STATE, derive_seed, image_seed, seeded, varies
from robust_det.data import load_dataset
from robust_det.defenses.stage import Sample, Stage
from robust_det.detectors.adapter import FIXES, Adapter, Capability, capabilities_of
from robust_det.detectors.devices import Batching, without_tf32
from robust_det.detectors.frozen import FrozenCopies, LiveModel
from robust_det.detectors.inspection import (
    GradientPath,
    find_gradient_path,
    is_random,
    may_be_random,
)
from robust_det.detectors.wrappers.called import CalledAdapter
from robust_det.detectors.wrappers.preprocessing import Steps, Transform, first_sample, preprocessed
from robust_det.detectors.wrappers.tiles import TiledAdapter, Tiling
from robust_det.detectors.wrappers.user_code import differentiable, trying_user_code
from robust_det.detectors.wrappers.views import BoxMap

T = TypeVar("T")
Images = Sequence[Tensor] | Callable[[], Sequence[Tensor]]  # a function delays the unpadding
logger = logging.getLogger(__name__)

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, eq=False, repr=False)
class DefendedModel:
    """A model and its defenses. `Detector` builds detections, objectives and gradients on it."""

    adapter: Adapter
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    _: KW_ONLY
    defenses: Steps = ()
    preprocessing: Stage | Transform | None = None
    with_masks: bool = False
    black_box: bool = False  # the attacker gets detections and nothing else
    tiling: Tiling | None = None
    seed: int = 0
    tuned: bool = True
    precision: str = "fp32"
    resizes: bool = True  # False for images that have been through `adapter.resize` already
    through_proposals: bool = False  # see `Adapter`
    same_draws: bool = False  # a random model or defense uses the same seed for every image
    examples: Sequence[Tensor] = ()  # images to probe the model on; by default its first input
    pinned: bool = False  # trusts that the caller leaves the model as it is
    about: Mapping[str, Any] = field(default_factory=dict)  # the options that built it, for reports
    batching: Batching = field(default_factory=lambda: Batching(1))
    tried_defenses: dict[str, Any] = field(default_factory=dict)  # whether they are random
    copies: FrozenCopies = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.copies is None:
            object.__setattr__(self, "copies", FrozenCopies(self.adapter.model, self.device))
        if self.precision not in PRECISIONS:
            raise ValueError(
                f"unknown precision {self.precision!r}; use auto, {', '.join(PRECISIONS)}"
            )

    @property
    def name(self) -> str:
        return str(self.about.get("model", type(self.adapter).__name__))

    @property
    def classes(self) -> list[str | None] | None:
        """The name of each label, if the model or the caller provides names."""
        return self.adapter.classes

    @property
    def labels(self) -> range:
        return self.adapter.labels

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the pixels: at least float32, as half precision cannot hold every 8-bit level."""
        weights = (
            each.dtype for each in self.adapter.model.parameters() if each.is_floating_point()
        )
        return torch.promote_types(next(weights, torch.float32), torch.float32)

    @property
    def capabilities(self) -> frozenset[Capability]:
        """What the adapter supports, out of "detect", "candidates", "losses" and "features"."""
        is_called = isinstance(self.adapter, CalledAdapter) and self.adapter.may_be_service
        if self.black_box or (is_called and self.gradient_path().is_service):
            return frozenset(["detect"])
        return capabilities_of(self.adapter)

    @property
    def nms_iou(self) -> float | None:
        """The IoU above which NMS suppresses one of the candidates, or None if it suppresses none."""
        traced_ious = self.gradient_path().nms_ious
        return self.adapter.nms_iou if traced_ious is None else min(traced_ious, default=None)

    def require(self, capability: Capability, purpose: str) -> None:
        if capability == "detect" and capability in capabilities_of(self.adapter):
            return
        if capability in self.capabilities and isinstance(self.adapter, CalledAdapter):
            has_losses = getattr(self.adapter, "has_training_call", False)
            needs_results = capability == "candidates" or (
                capability == "losses" and not has_losses
            )
            if needs_results and (copied := self.gradient_path().copied_results):
                raise ValueError(copied)
        if capability not in self.capabilities:
            problem = f"{purpose} needs the model's {capability}, which {self.name} does not give"
            causes = self.adapter.notes if self.adapter.withheld else ()
            fix = (
                "Use --attack square, or drop --black-box and give a new --out."
                if self.black_box
                else FIXES[capability]
            )
            raise ValueError(" ".join([f"{problem}.", *causes, fix]))

    def samples(self, image: Tensor, target: Instances, draw: object) -> list[Sample]:
        """Return the preprocessed image with its ground truth. ART's EoT gives several such samples."""
        with self._preprocessing(image, draw) as steps:
            return preprocessed(steps, image, target)

    def defend(self, image: Tensor, draw: object) -> Tensor:
        """Return the image as the model gets it."""
        return self._first_sample(image, draw)[0]

    def _first_sample(self, image: Tensor, draw: object) -> tuple[Tensor, BoxMap | None]:
        with self._preprocessing(image, draw) as steps:
            return first_sample(steps, image) if steps else (image, None)

    @property
    def _has_stages(self) -> bool:
        """Whether a defense or one of ART's preprocessors runs. These may be random or move boxes."""
        return bool(self.defenses) or isinstance(self.preprocessing, Stage)

    @contextmanager
    def _preprocessing(self, image: Tensor, draw: object) -> Iterator[Steps]:
        steps = list(filter(None, [*self.defenses, self.preprocessing]))
        with ExitStack() as held:
            held.enter_context(torch.autocast(self.device.type, enabled=False))
            if self._has_stages:
                held.enter_context(seeded(self._own_seed(image, draw), self.device))
            yield steps

    def gradient_path(self, images: Images = ()) -> GradientPath:
        """Return how gradients are taken. The first call probes the model to find out."""

        def find(image: Tensor) -> GradientPath | None:
            with without_tf32(self.device):
                path = find_gradient_path(self._adapter, image, tries_fast_layers)
            if path and path.fast_layers_fault:
                logger.warning(
                    "Compared with the model's own layers, the fast ones %s. They are not used.",
                    path.fast_layers_fault,
                )
            if self.precision != "fp32":
                self.copies.drop_fast()
            return path

        if self.black_box:
            return GradientPath()
        tries_fast_layers = self.tuned and not isinstance(self.copies, LiveModel)
        if isinstance(self.adapter, CalledAdapter) and not (images or self.examples):
            images = lambda: [load_dataset(limit=1).image(0).to(self.device, self.dtype)]  # noqa: E731
        name = f"gradient path, fast layers {tries_fast_layers}"
        return self.copies.remembered(name, partial(self._tried, find, images)) or GradientPath()

    @property
    def is_random(self) -> bool:
        """Whether a defense or the model gives different results from call to call."""
        return self._is_random_on(())

    def _is_random_on(self, images: Images) -> bool:
        return self._has_random_defense(images) or self._model_is_random(images)

    def _model_is_random(self, images: Images = ()) -> bool:
        def find() -> bool | None:
            if not self._may_be_random:
                return False
            return self._tried(partial(is_random, self._adapter()), images)

        return bool(self.copies.remembered("is random", find))

    @property
    def _may_be_random(self) -> bool:
        return bool(self.copies.remembered("may be random", lambda: may_be_random(self._adapter())))

    def _tried(self, find: Callable[[Tensor], T], images: Images) -> T | None:
        """Return the result of `find` on the first image for which it does not raise."""
        for image in chain(self.examples, islice(images() if callable(images) else images, 1)):
            with trying_user_code(), torch.inference_mode(False):
                with torch.no_grad():
                    image = self.defend(image.detach().clone(), 0)
                if (result := find(image)) is not None:
                    return result
        return None

    def _own_seed(self, image: Tensor, *draw: object) -> int:
        seed = self.seed, *draw
        return derive_seed(*seed) if self.same_draws else image_seed(image, *seed)

    def _seeded(
        self,
        work: Callable[..., list[T]],
        images: Sequence[Tensor],
        inputs: Sequence[Tensor],
        *columns: Sequence,
        draw: object,
        seed: int,
    ) -> list[T]:
        """Run `work` on `inputs`, the preprocessed `images`. A random model gets a seed per image."""
        is_scoring = not torch.is_grad_enabled() and not columns
        # Seeding a single image costs nothing, so a prediction need not probe the model first.
        is_alone = is_scoring and not inputs[1:]
        is_random = self._may_be_random and (is_alone or self._model_is_random(images))
        if not is_random and _are_shaped_like(inputs, images):
            with seeded(seed, self.device):
                return work(list(inputs), *map(list, columns))
        results = []
        for image, *row in zip(inputs, *columns, strict=True):
            with seeded(self._own_seed(image, draw, "model") if is_random else seed, self.device):
                results += work([image], *([each] for each in row))
        return results

    def _has_random_defense(self, images: Images) -> bool:
        if not self._has_stages:
            return False
        key = (*self.defenses, self.preprocessing)
        if self.tried_defenses.get("steps") != key:
            example = next(iter(self.examples or (images() if callable(images) else images)), None)
            shape = (3, 64, 64) if example is None else example.shape
            probe = torch.linspace(0, 1, math.prod(shape), device=self.device, dtype=self.dtype)
            steps = list(filter(None, key))
            with torch.no_grad():
                is_varied = varies(
                    lambda: first_sample(steps, probe.view(shape))[0], torch.equal, self.device
                )
            self.tried_defenses.update(steps=key, random=is_varied)
        return self.tried_defenses["random"]

    def batch_key(self, height: int, width: int) -> Hashable:
        """Return a key for the image size. Images with equal keys may share a batch."""
        return self.batching.limit > 1 and self._tiled(self._adapter()).batch_key(height, width)

    @contextmanager
    def _differentiating(self, images: Images, half: torch.dtype | None) -> Iterator[Adapter]:
        """Yield the adapter that gradients go through."""
        path = self.gradient_path(images)
        if path.is_blocked and torch.is_grad_enabled():
            raise ValueError(
                f"no gradient reaches the image through the code of {self.name}. evaluate() falls "
                "back on black-box and transfer attacks by itself; elsewhere, use attacks.Square."
            )
        half = half if self._adapter(path).takes_half_precision else None
        adapter = self._adapter(path, fast=True, half=half)
        autocast = torch.autocast(self.device.type, half, enabled=half is not None)
        with GLOBAL_STATE, differentiable(adapter.model, path.has_user_code), autocast:
            yield self._tiled(adapter)

    def _tiled(self, adapter: Adapter) -> Adapter:
        return adapter if self.tiling is None else TiledAdapter(adapter, self.tiling)

    def _adapter(
        self, path: GradientPath | None = None, fast: bool = False, half: torch.dtype | None = None
    ) -> Adapter:
        path = path or GradientPath()
        fast = fast and self.tuned and not self.black_box and not path.fast_layers_fault
        adapter: Any = self.adapter.running(self.copies.fast(half) if fast else self.copies.stock())
        if path.traces_call:
            adapter = adapter.as_wrapper()
        adapter.nms_ious = path.nms_ious or frozenset()
        adapter.with_masks = self.with_masks
        adapter.skips_preprocessing = path.skips_preprocessing
        adapter.through_proposals = self.through_proposals
        if not self.resizes:
            adapter.resize = lambda image: image  # type: ignore[method-assign]
        return adapter

    def _refresh(self) -> None:
        if not self.pinned:
            self.copies.refresh()

    def _in_batches(self, images: list[Tensor], run: Callable[[list[int]], list[T]]) -> list[T]:
        self._refresh()
        keys = [len(images) > 1 and self.batch_key(*image.shape[1:]) for image in images]
        return self.batching.run(keys, run)


def _are_shaped_like(inputs: Sequence[Tensor], images: Sequence[Tensor]) -> bool:
    """Check that preprocessing has kept the shapes, so that the inputs can still share a batch."""
    return {each.shape[1:] for each in inputs} <= {each.shape[1:] for each in images}
