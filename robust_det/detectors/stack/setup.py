"""A model and the options that its stack of adapters is built from. It holds data, and runs nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from robust_det.core import defaults
from robust_det.core.options import SmallCount, check_value
from robust_det.core.shapes import IouType
from robust_det.defenses.chain import Chain, Transform
from robust_det.defenses.stage import Stage
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.frozen import FrozenCopies
from robust_det.detectors.stack.base import WrappingAdapter
from robust_det.detectors.stack.black_box import QueryCounter
from robust_det.detectors.stack.tiles import Tiling

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Overrides(Protocol):
    """The methods of ART's estimator that a user's subclass has replaced."""

    @property
    def overridden(self) -> frozenset[str]: ...

    @property
    def code(self) -> object:
        """What a run folder identifies the subclass by."""

    def predicting(self, setup: "DetectorSetup") -> Adapter:
        """Return an adapter that calls the subclass's `predict`."""

    def differentiating(self, inner: WrappingAdapter, setup: "DetectorSetup") -> WrappingAdapter:
        """Return an adapter that takes its gradient from the subclass's `loss_gradient`."""


@dataclass(frozen=True, eq=False)
class DetectorSetup:
    """A model, what is deployed around it, and how its gradients are to be computed."""

    adapter: Adapter
    device: torch.device
    copies: FrozenCopies
    _: KW_ONLY

    # What is deployed.
    defenses: Sequence[Stage] = ()
    preprocessing: Stage | Transform | None = None
    tiling: Tiling | None = None
    overrides: Overrides | None = None
    resizes: bool = True  # False for images that have been through `adapter.resize` already
    predicts_like_art: bool = False  # with masks, and with boxes in the preprocessed image
    iou_types: Sequence[IouType] = ()  # those beside boxes, for which detections have `shapes`

    # How gradients are taken.
    black_box: bool = False
    tuned: bool = True
    precision: str = "fp32"
    chose_precision: bool = False  # by timing, so a resumed run uses the stored one
    through_proposals: bool = False  # see `Adapter`
    draws: int = defaults.DRAWS
    same_draws: bool = False  # a random model or defense uses the same seed for every image

    # How the model is inspected and described.
    examples: Sequence[Tensor] = ()  # images to inspect it on; by default its first input
    findings: dict[object, object] = field(default_factory=dict)  # on its defenses and overrides
    queries: QueryCounter | None = None
    pinned: bool = False  # trusts that the caller leaves the model as it is
    about: Mapping[str, Any] = field(default_factory=dict)  # the options that built it

    def __post_init__(self) -> None:
        check_value(self.draws, SmallCount, "draws")
        if self.precision not in PRECISIONS:
            known = ", ".join(PRECISIONS)
            raise ValueError(f"unknown precision {self.precision!r}; use auto, {known}")

    @classmethod
    def of(cls, adapter: Adapter, device: torch.device, **options: object) -> "DetectorSetup":
        """Return a setup with frozen copies of its own."""
        return cls(adapter, device, FrozenCopies(adapter.model, device), **options)  # type: ignore[arg-type]

    def overrides_method(self, name: str) -> bool:
        return self.overrides is not None and name in self.overrides.overridden

    @property
    def name(self) -> str:
        return str(self.about.get("model", type(self.adapter).__name__))

    @property
    def chain(self) -> Chain:
        """The steps before the model. Under an overridden `predict`, they run in `super().predict`."""
        if self.overrides_method("predict"):
            return Chain()
        return Chain(tuple(filter(None, [*self.defenses, self.preprocessing])))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the pixels: at least float32, as half precision cannot hold every 8-bit level."""
        weights = self.adapter.model.parameters()
        types = (weight.dtype for weight in weights if weight.is_floating_point())
        return torch.promote_types(next(types, torch.float32), torch.float32)
