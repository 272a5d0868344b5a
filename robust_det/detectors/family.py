"""`Family`: an adapter that can also list, load and recognise the detectors of one library."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from robust_det.core.instances import Instances
from robust_det.core.options import warn_ignored as warn_ignored
from robust_det.core.shapes import IouType
from robust_det.detectors.adapter import Adapter, first_conv
from robust_det.detectors.devices import grouped
from robust_det.detectors.heads import Relabelling
from robust_det.detectors.wrappers.observer import Observer
from robust_det.detectors.wrappers.user_code import Route, follow, has_user_code

Names = Sequence[str | None]
Weights = str | Path | None
Losses = list[dict[str, Tensor]]
Resizing = dict[str, Any]


class ModelInfo(NamedTuple):
    name: str
    library: str
    published_ap: float | None  # COCO val2017 box AP in percent, from the weights' own metadata


class Family(Adapter):
    """An adapter built as `cls(model, options)`, and found through `@FAMILIES.register("name")`.

    docs/extend.md has a complete example.
    """

    model: Any
    iou_types: Sequence[IouType] | None = ()
    library = ""
    needs = ""
    """What to install first, in words."""
    names: tuple[str, ...] = ()
    """What `robust-det models` lists."""
    title = ""
    """What reports call a model that was passed as an object; by default its class."""
    takes: tuple[str, ...] = ()
    """The options after `processor` in `ModelOptions` that this family accepts. The others are refused."""
    priority = 0
    """Where two families accept a name or a module, the higher one gets it."""
    may_skip_zero = False
    """Whether label 0 is scored, but left unused by convention."""
    highest_learning_rate = 1e-3
    """The highest AdamW learning rate that `train` chooses by itself."""

    resizes_inside = False
    """Whether the network takes images of any size in [0, 1], and resizes them itself."""
    route: Route = ()
    """Where the library's network is, if `model` is a user's module that is called in its place."""

    @classmethod
    def listed(cls) -> list[ModelInfo]:
        return [ModelInfo(name, cls.library, None) for name in cls.names]

    @classmethod
    def loads(cls, name: str, weights: Weights) -> bool:
        return name in cls.names

    @classmethod
    def load(cls, name: str, weights: Weights) -> tuple[object, Names | None]:
        """Return the model, and the class names that are stored with it, if any."""
        raise NotImplementedError(f"{cls.__name__} must define load(cls, name, weights)")

    @classmethod
    def adapts(cls, model: object) -> bool:
        """Check whether this family handles the model: by default, if its class or a base is from `library`."""
        return any(kind.__module__.split(".")[0] == cls.library for kind in type(model).__mro__)

    @classmethod
    def is_detector(cls, module: nn.Module) -> bool:
        """Check whether a module inside a user's own is a whole detector that can be `observed`."""
        return False

    @property
    def network(self) -> Any:
        """The library's own module."""
        return follow(self.model, self.route)

    @property
    def channels(self) -> set[int]:
        """The channel counts that an image may have: the network's own, and RGB's if the network is grey."""
        counts = super().channels
        is_multispectral = bool(counts - {1, 3})
        # A grey network gets the luma of RGB, and the user's code may convert any image.
        return counts - {3} if is_multispectral and not has_user_code(self.model) else counts

    def called_through(self, model: nn.Module, route: Route) -> "Family":
        """Return the adapter for a module that takes and returns what this network does."""
        adapter = copy.copy(self)
        adapter.model = model
        adapter.route = route
        return adapter

    def observed(self, observer: Observer) -> AbstractContextManager[object]:
        """Return a context in which `observer` sees the network's input and scores, whoever calls it."""
        raise NotImplementedError

    def batch_losses(self, images: list[Tensor], targets: list[Instances]) -> Losses:
        """Return loss terms whose mean is the loss of a training batch. The images may differ in size."""
        return grouped_losses(self, images, targets)

    def replace_head(self, change: Relabelling) -> None:
        """Give the model, in place, an output for each of the new labels."""
        raise NotImplementedError

    @property
    def resizing(self) -> Resizing:
        """The resize settings, in the library's terms. They are saved with trained weights."""
        return {}

    def resized(self, resizing: Resizing) -> object:
        """Apply these resize settings in place, and return the model as `load` does. Keys may be missing."""
        return self.model

    def resized_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the size that `resize` would give, without resizing."""
        skipped = "resize" in vars(self)  # the resized threat model puts the identity there
        return (height, width) if skipped else self._resized_size(height, width)

    def _resized_size(self, height: int, width: int) -> tuple[int, int]:
        return height, width


def grouped_losses(adapter: Adapter, images: list[Tensor], targets: list[Instances]) -> Losses:
    """Return each image's losses, computed in as few batches as the adapter allows."""
    losses: Losses = []
    for rows in grouped(adapter.batch_key(*image.shape[1:]) for image in images):
        losses += adapter.losses([images[i] for i in rows], [targets[i] for i in rows])
    return losses


def takes_grey(network: nn.Module) -> bool:
    conv = first_conv(network)
    return conv is not None and conv.in_channels == 1


def is_background(name: str | None) -> bool:
    return not name or str(name).strip("_").lower() in ("background", "bg", "n/a")


def boxes_only(others: str) -> str:
    """Return the note for a model that also predicts masks or keypoints."""
    return f"Only this model's boxes are attacked and scored, not its {others}."
