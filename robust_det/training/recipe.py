"""The options of a model's training, and the schedules that follow from them."""

import logging
import math
from dataclasses import dataclass, fields
from typing import Annotated, Literal

from msgspec import Meta

from robust_det.attacks.threat import Ball
from robust_det.core.defaults import NORM
from robust_det.core.options import Count, NonNegative, Positive, Share, check_fields
from robust_det.core.specs import describe, parse_eps, parse_norm, parse_number
from robust_det.training import defaults

logger = logging.getLogger(__name__)

_RATE_WARM_UP = 0.1  # the share of the run over which the learning rate rises
_RATE_TIMES_WEIGHTS = 4e3  # 1e-3 suits 4 million weights, and 1e-4 a ResNet-50 detector's 40
_LOWEST_RATE = 1e-4


@dataclass(frozen=True)
class Recipe:
    """`robust_det.train` describes each option."""

    method: Literal["free", "pgd", "plain"]
    eps: float | str
    norm: str | float
    epochs: Count
    batch_size: Count
    replays: Annotated[int, Meta(ge=2)]
    steps: Count
    objective: object
    clean_share: Annotated[float, Meta(ge=0, lt=1)]
    eps_warm_up: Share
    learning_rate: Positive | None
    backbone_factor: NonNegative
    weight_decay: NonNegative
    freeze_batch_norm: bool
    flip: Literal["horizontal", "both", "none"]
    crop: Annotated[float, Meta(ge=0, le=0.5)]
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    val_every: Count

    def __post_init__(self) -> None:
        check_fields(self, "train")
        object.__setattr__(self, "norm", parse_norm(self.norm))
        object.__setattr__(self, "eps", parse_eps(self.eps, str(self.norm)))
        self.ball()  # which checks eps against the 8-bit grid

    def idle(self, validates: bool) -> dict[str, str]:
        """The options that have no effect, each with the reason."""
        of_others = {
            "free": ["steps", "objective"],
            "pgd": ["replays"],
            "plain": ["steps", "objective", "replays", "clean_share", "eps_warm_up"],
        }[self.method]
        idle = dict.fromkeys(of_others, f"with the method {self.method}")
        if not validates:
            unused = ["val_every", *["eps", "norm"] * (self.method == "plain")]
            idle |= dict.fromkeys(unused, "here without validation data (--val)")
        return idle

    def warn_of_idle(self, validates: bool) -> None:
        usual = {**vars(defaults), "EPS": parse_number(defaults.EPS), "NORM": NORM}
        for name, reason in self.idle(validates).items():
            if getattr(self, name) != usual[name.upper()]:
                logger.warning("--%s has no effect %s.", name.replace("_", "-"), reason)

    def settings(self, validates: bool) -> dict[str, object]:
        """What a resumed run must repeat."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        values["objective"] = describe(self.objective)
        return {name: value for name, value in values.items() if name not in self.idle(validates)}

    def ball(self, done: float = 1.0) -> Ball:
        """The budget once this share of the run is done. While it rises, it is off the 8-bit grid."""
        whole = Ball(float(self.eps), str(self.norm))
        if done >= self.eps_warm_up:
            return whole
        return Ball(whole.radius * done / self.eps_warm_up, whole.norm, quantize=False)

    def rate(self, done: float) -> float:
        """The learning rate: a linear rise, and then half a cosine down to 0."""
        assert self.learning_rate is not None
        if done < _RATE_WARM_UP:
            return self.learning_rate * done / _RATE_WARM_UP
        fallen = (done - _RATE_WARM_UP) / (1 - _RATE_WARM_UP)
        return self.learning_rate * (1 + math.cos(math.pi * fallen)) / 2


def default_rate(weights: int, highest: float) -> float:
    """Adam moves every weight alike, so a larger model needs a lower rate."""
    return float(f"{min(max(_RATE_TIMES_WEIGHTS / weights, _LOWEST_RATE), highest):.1g}")
