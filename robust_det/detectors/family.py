"""What a built-in family of detectors tells the registry, on top of being an adapter."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from robust_det.core.instances import Instances
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.batching import grouped
from robust_det.detectors.heads import Relabelling

Names = Sequence[str | None]
Weights = str | Path | None
Losses = list[dict[str, Tensor]]
Resizing = dict[str, Any]


class ModelInfo(NamedTuple):
    name: str
    library: str
    published_ap: float | None  # COCO val2017 box AP in percent, from the weights' own metadata


class Options(NamedTuple):
    """What the caller gave beside the model. A family warns of those that it cannot use."""

    min_size: int | None = None
    max_size: int | None = None
    classes: Names | None = None
    processor: object = None
    prompt: str | None = None
    onnx_input: str | None = None
    onnx_output: str | None = None


class Family(Adapter):
    """An adapter built as `cls(model, options)`, and found through `@FAMILIES.register("name")`.

    docs/models.md has a whole example.
    """

    model: Any
    library = ""
    needs = ""
    """What to install first, in words."""
    names: tuple[str, ...] = ()
    """What `robust-det models` lists."""
    title = ""
    """What reports call a model that was passed as an object; by default its class."""
    takes: tuple[str, ...] = ()
    """Which it reads of the options after `processor`. Any other is refused."""
    priority = 0
    """Where two families accept a name or a module, the higher one gets it."""
    may_skip_zero = False
    """Whether label 0 is scored, but left unused by convention."""
    highest_learning_rate = 1e-3
    """Of AdamW, when `train` chooses one."""

    @classmethod
    def listed(cls) -> list[ModelInfo]:
        return [ModelInfo(name, cls.library, None) for name in cls.names]

    @classmethod
    def loads(cls, name: str, weights: Weights) -> bool:
        return name in cls.names

    @classmethod
    def load(cls, name: str, weights: Weights) -> tuple[object, Names | None]:
        """The model, and the class names that are stored beside it, if any."""
        raise NotImplementedError(f"{cls.__name__} must define load(cls, name, weights)")

    @classmethod
    def adapts(cls, model: object) -> bool:
        """By default, whether the model's class or one of its bases comes from `library`."""
        return any(kind.__module__.split(".")[0] == cls.library for kind in type(model).__mro__)

    def batch_losses(self, images: list[Tensor], targets: list[Instances]) -> Losses:
        """Terms whose mean is a training batch's loss. Its images may have any sizes."""
        return grouped_losses(self, images, targets)

    def replace_head(self, change: Relabelling) -> None:
        """Give the model, in place, an output for each of the new labels."""
        raise NotImplementedError

    @property
    def resizing(self) -> Resizing:
        """How it resizes, in its library's terms. It is saved with trained weights."""
        return {}

    def resized(self, resizing: Resizing) -> object:
        """What `load` gives, changed in place to resize so. Keys may be missing."""
        return self.model

    def resized_size(self, height: int, width: int) -> tuple[int, int]:
        """The size that `resize` gives, without touching a pixel."""
        skipped = "resize" in vars(self)  # the resized threat model puts the identity there
        return (height, width) if skipped else self._resized_size(height, width)

    def _resized_size(self, height: int, width: int) -> tuple[int, int]:
        return height, width


def grouped_losses(adapter: Adapter, images: list[Tensor], targets: list[Instances]) -> Losses:
    """Each image's losses, from as few batches as the adapter allows."""
    losses: Losses = []
    for rows in grouped(adapter.batch_key(*image.shape[1:]) for image in images):
        losses += adapter.losses([images[i] for i in rows], [targets[i] for i in rows])
    return losses


def first_conv(network: nn.Module) -> nn.Conv2d | None:
    return next((each for each in network.modules() if isinstance(each, nn.Conv2d)), None)


def takes_grey(network: nn.Module) -> bool:
    conv = first_conv(network)
    return conv is not None and conv.in_channels == 1


def warn_ignored(option: str, reason: str) -> None:
    warnings.warn(f"{option} has no effect, since {reason}; drop it", stacklevel=2)
