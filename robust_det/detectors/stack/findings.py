"""What inspecting a model has shown. Each answer is cached until the model changes."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar, cast

import torch
from torch import Tensor

from robust_det.core.randomness import seeded, varies
from robust_det.core.shapes import SHAPE_NAMES
from robust_det.data import load_dataset
from robust_det.defenses.stage import Stage
from robust_det.detectors.adapter import FIXES, Adapter, Capability, capabilities_of
from robust_det.detectors.devices import without_tf32
from robust_det.detectors.frozen import LiveModel
from robust_det.detectors.inspection import (
    GradientPath,
    find_gradient_path,
    is_random,
    may_be_random,
)
from robust_det.detectors.stack.setup import DetectorSetup
from robust_det.detectors.wrappers.called import CalledAdapter
from robust_det.detectors.wrappers.functions import FunctionAdapter
from robust_det.detectors.wrappers.user_code import trying_user_code

Answer = TypeVar("Answer")
logger = logging.getLogger(__name__)

_BLACK_BOX_FIX = "Use --attack guided, or drop --black-box and give a new --out."
_STOCK_PATH = GradientPath()


def model_adapter(
    setup: DetectorSetup,
    path: GradientPath = _STOCK_PATH,
    fast: bool = False,
    half: torch.dtype | None = None,
) -> Adapter:
    """Return the model's own adapter, running a frozen copy with the stock or the fast layers."""
    if setup.overrides and setup.overrides_method("predict"):
        return setup.overrides.predicting(setup)
    may_use_fast_layers = setup.tuned and not setup.black_box and not path.fast_layers_fault
    model = setup.copies.fast(half) if fast and may_use_fast_layers else setup.copies.stock()
    adapter = setup.adapter.running(model)
    if path.traces_call:
        adapter = adapter.as_wrapper()  # type: ignore[attr-defined]
    if isinstance(adapter, CalledAdapter):
        adapter.nms_ious = path.nms_ious or frozenset()
    if setup.queries and isinstance(adapter, CalledAdapter):
        adapter.on_call = setup.queries.add  # type: ignore[method-assign]
    elif setup.queries:
        adapter.detect = setup.queries.counting(adapter.detect)  # type: ignore[method-assign,assignment]
    adapter.skips_preprocessing = path.skips_preprocessing
    adapter.through_proposals = setup.through_proposals
    adapter.with_shapes = tuple(SHAPE_NAMES) if setup.predicts_like_art else setup.iou_types
    adapter.encodes_masks = not setup.predicts_like_art
    if not setup.resizes:
        adapter.resize = lambda image: image  # type: ignore[method-assign]
    return adapter


@dataclass(frozen=True)
class Findings:
    """The answers for one setup. The model is tried on its examples, and else on the first of `images`."""

    setup: DetectorSetup
    images: Sequence[Tensor] = ()

    @property
    def gradient_path(self) -> GradientPath:
        """How gradients are taken."""
        setup = self.setup
        if setup.black_box:
            return GradientPath()
        tries_fast_layers = setup.tuned and not isinstance(setup.copies, LiveModel)
        find = partial(self._find_gradient_path, tries_fast_layers)
        path = self._remembered(f"gradient path, fast layers {tries_fast_layers}", find)
        return path or GradientPath.assumed(model_adapter(setup))

    @property
    def capabilities(self) -> frozenset[Capability]:
        setup = self.setup
        may_be_service = isinstance(setup.adapter, CalledAdapter) and setup.adapter.may_be_service
        if setup.black_box or (may_be_service and self.gradient_path.is_service):
            return frozenset(["detect"])
        return capabilities_of(setup.adapter)

    def require(self, capability: Capability, purpose: str) -> None:
        """Raise a `ValueError` with a fix if the model lacks this capability, or copies its results off the graph."""
        setup = self.setup
        if capability not in self.capabilities:
            problem = f"{purpose} needs the model's {capability}, which {setup.name} does not give."
            # An adapter that has had to give up a capability says why in its notes.
            causes = setup.adapter.notes if setup.adapter.withheld else ()
            fix = _BLACK_BOX_FIX if setup.black_box else FIXES[capability]
            raise ValueError(" ".join([problem, *causes, fix]))
        if self._comes_from_returned_detections(capability) and self.gradient_path.copy_error:
            raise ValueError(self.gradient_path.copy_error)

    def require_gradient(self, capability: Capability) -> None:
        """Raise unless a gradient of this capability's results reaches the image."""
        self.require(capability, "a gradient")
        if self.gradient_path.is_blocked and not self.setup.overrides_method("loss_gradient"):
            raise ValueError(
                f"no gradient reaches the image through the code of {self.setup.name}. evaluate() "
                "falls back on black-box and transfer attacks by itself; elsewhere, use attacks.Square."
            )

    def _comes_from_returned_detections(self, capability: Capability) -> bool:
        """Check whether this capability's gradient is taken through what the user's call returns."""
        setup = self.setup
        is_called = isinstance(setup.adapter, CalledAdapter) or setup.overrides_method("predict")
        if not is_called or setup.overrides_method("loss_gradient"):
            return False
        has_losses = getattr(setup.adapter, "has_training_call", False) and not setup.overrides
        return capability == "candidates" or (capability == "losses" and not has_losses)

    @property
    def is_random(self) -> bool:
        """Whether a defense or the model gives different results from call to call."""
        return self.defenses_are_random or self.model_is_random

    @property
    def model_may_be_random(self) -> bool:
        """Whether the model runs any code but a library's. This calls nothing."""
        return bool(
            self._remembered("may be random", lambda: may_be_random(model_adapter(self.setup)))
        )

    @property
    def model_is_random(self) -> bool:
        setup = self.setup
        if not self.model_may_be_random or setup.findings.get("randomness probe failed"):
            return False
        varies = self._remembered("is random", self._model_varies)
        # None means that every trial failed, and `_remembered` does not keep it. The failure is
        # stored here, so that later calls do not try the same examples again.
        setup.findings["randomness probe failed"] = varies is None and bool(setup.examples)
        return bool(varies)

    def _model_varies(self) -> bool | None:
        adapter = model_adapter(self.setup)
        if isinstance(adapter, FunctionAdapter):
            adapter = adapter.retrying()
        return self._first_answer(partial(is_random, adapter))

    @property
    def defenses_are_random(self) -> bool:
        stages = tuple(step for step in self.setup.chain.steps if isinstance(step, Stage))
        if not stages:
            return False
        if stages not in self.setup.findings:
            self.setup.findings[stages] = self._defenses_vary()
        return bool(self.setup.findings[stages])

    @torch.no_grad()
    def _defenses_vary(self) -> bool:
        """Run the defenses several times on a ramp of grey levels, in the size of the images."""
        setup = self.setup
        images = [*setup.examples, *self.images]
        shape = images[0].shape if images else (3, 64, 64)
        ramp = torch.linspace(0, 1, math.prod(shape), device=setup.device, dtype=setup.dtype).view(
            shape
        )
        return varies(lambda: setup.chain.first_sample(ramp)[0], torch.equal, setup.device)

    def _find_gradient_path(self, tries_fast_layers: bool) -> GradientPath | None:
        setup = self.setup
        adapt = partial(model_adapter, setup)
        with without_tf32(setup.device):
            path = self._first_answer(
                lambda image: find_gradient_path(adapt, image, tries_fast_layers)
            )
        if path and path.fast_layers_fault:
            message = "Compared with the model's own layers, the fast ones %s. They are not used."
            logger.warning(message, path.fast_layers_fault)
        if setup.precision != "fp32":
            setup.copies.drop_fast()
        return path

    def _remembered(self, question: str, find: Callable[[], Answer | None]) -> Answer | None:
        """Return the cached answer, or find it. None means that no image has shown it yet."""
        setup = self.setup
        if not setup.overrides_method("predict"):
            return setup.copies.remembered(question, find)
        # This answer is about the subclass, so it cannot be cached with the model's copies.
        if setup.findings.get(question) is None:
            setup.findings[question] = find()
        return cast(Answer | None, setup.findings[question])

    def _first_answer(self, find: Callable[[Tensor], Answer | None]) -> Answer | None:
        """Return the first answer that `find` gives. If it raises, the run reports that for the image."""
        setup = self.setup
        for image in self._trial_images():
            with trying_user_code(), torch.inference_mode(False):
                with torch.no_grad(), seeded(0, setup.device):
                    defended, _ = setup.chain.first_sample(image.detach().clone())
                if (answer := find(defended)) is not None:
                    return answer
        return None

    def _trial_images(self) -> Iterator[Tensor]:
        setup = self.setup
        yield from setup.examples
        yield from self.images[:1]
        # Only a call can show whether a function has gradients, and that is asked before any image.
        if isinstance(setup.adapter, CalledAdapter) and not (setup.examples or self.images):
            yield load_dataset(limit=1).image(0).to(setup.device, setup.dtype)
