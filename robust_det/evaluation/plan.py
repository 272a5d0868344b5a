"""From the attacks that the user names to rows of work, and from a row to its attack."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robust_det.attacks import Color, Patch, Spatial
from robust_det.attacks.base import DetectorAttack
from robust_det.attacks.bridge import SHORT_NAMES, ArtAttack, art_class, takes
from robust_det.attacks.suite import SUITE, SUITE_VERSION, pixel_attack
from robust_det.attacks.threat import Ball
from robust_det.core.files import sha256
from robust_det.core.specs import parse_eps, parse_options
from robust_det.data.text import check_file
from robust_det.estimator import RobustDetector
from robust_det.runs.folder import Row

_BUDGETED = ("apgd", "auto", "square", "noise")
_TRANSFORMS = {"spatial": Spatial, "color": Color}
_NAMES = ("none", *SHORT_NAMES, *_BUDGETED, *_TRANSFORMS, "patch")


@dataclass(frozen=True)
class Plan:
    """What every attack of a run shares."""

    steps: int = 10
    objective: Any = None
    norm: str = "inf"
    threat: str = "stored"
    mask: str | None = None
    every_step: bool = False

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise ValueError(f"steps must be 1 or more, not {self.steps}")
        if self.threat not in ("stored", "resized"):
            raise ValueError(f"unknown threat model {self.threat!r}; use stored or resized")
        if self.mask not in (None, "objects"):
            raise ValueError(f"unknown mask {self.mask!r}; use objects")

    def rows(
        self, attacks: Sequence[str], eps: Sequence[Any], patch: str | Path | None, defended: bool
    ) -> list[Row]:
        budgets = [parse_eps(each, self.norm) for each in eps]
        rows: list[Row] = []
        if patch is not None and not any(spec.startswith("patch") for spec in attacks):
            raise ValueError("--patch needs --attack patch")
        for spec in attacks:
            name, options = parse_options(spec)
            if name == "patch":
                rows += _patch_rows(spec, patch)
            elif name != "none":
                _check_name(name)
                if name == "auto" and options:
                    raise ValueError("auto is a fixed suite and takes no options")
                own = [parse_eps(options["eps"], self.norm)] if "eps" in options else budgets
                for budget in own if name in _BUDGETED or _art_takes_eps(name) else [None]:
                    if name == "auto":
                        rows += [
                            Row(member, budget, member=True, digest=f"v{SUITE_VERSION}")
                            for member in SUITE
                        ]
                    rows.append(
                        Row(spec, budget, digest=f"v{SUITE_VERSION}" if name == "auto" else None)
                    )
                    if defended and name not in ("noise", "square"):
                        rows.append(Row(SUITE[0] if name == "auto" else spec, budget, unaware=True))
        return rows

    def ball(self, row: Row) -> Ball | None:
        return (
            None if row.eps is None else Ball(row.eps, self.norm, quantize=self.threat == "stored")
        )

    def attack(
        self, row: Row, estimator: RobustDetector, patch: str | Path | None
    ) -> DetectorAttack:
        name, options = parse_options(row.spec)
        options.pop("eps", None)
        if "norm" in options:
            raise ValueError(f"{row.spec}: the norm belongs to the whole run; give it with --norm")
        aim, ball = {"objective": self.objective}, self.ball(row)
        try:
            if name in ("patch", "random-patch"):
                return Patch(estimator, patch or "", random=name != "patch", **options)
            if name in _TRANSFORMS:
                return _TRANSFORMS[name](estimator, **aim | options)
            if art_class(name):
                options = aim | {"steps": self.steps, "every_step": self.every_step} | options
            elif name == "apgd":
                options = aim | {"steps": self.steps} | options
            if ball is None:
                return ArtAttack(estimator, art_class(name), None, **options)
            return pixel_attack(estimator, name, ball, **options)
        except TypeError as error:
            raise ValueError(
                f"bad option in {row.spec} ({error}); docs/attacks.md lists them"
            ) from None


def _art_takes_eps(name: str) -> bool:
    return art_class(name) is not None and takes(art_class(name), "eps")


def _check_name(name: str) -> None:
    if name not in _NAMES and art_class(name) is None:
        close = difflib.get_close_matches(name.lower(), _NAMES, 1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise ValueError(
            f"unknown attack {name!r}.{hint} Use {', '.join(_NAMES)}, or the name of an ART class."
        )


def _patch_rows(spec: str, patch: str | Path | None) -> list[Row]:
    if patch is None:
        raise ValueError("--attack patch needs --patch FILE; `robust-det patch` trains one")
    check_file(Path(patch))
    return [Row(each, digest=sha256(Path(patch))) for each in (spec, f"random-{spec}")]
