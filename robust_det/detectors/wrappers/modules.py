"""A user's module that returns detections. It may hold detectors of a known family, or none."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from robust_det.core.candidates import Candidates
from robust_det.core.instances import Instances
from robust_det.core.shapes import SHAPE_NAMES, IouType, write_shapes
from robust_det.defenses.straight_through import rejoin
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.family import Family, Losses, Resizing
from robust_det.detectors.heads import Relabelling
from robust_det.detectors.transform import luma
from robust_det.detectors.wrappers.called import CalledAdapter
from robust_det.detectors.wrappers.observer import Observer
from robust_det.detectors.wrappers.outputs import read_detections
from robust_det.detectors.wrappers.tracing import Tracer
from robust_det.detectors.wrappers.user_code import (
    Route,
    follow,
    has_user_code,
    intercepted,
    patched,
    submodules,
)

MOST_UNNAMED_LABELS = 2048
# These layers keep their mode, while the others are switched to give losses or detections.
_LAYERS_WITH_MODES = (
    nn.modules.batchnorm._NormBase,
    nn.modules.dropout._DropoutNd,
    nn.MultiheadAttention,
)


@dataclass(frozen=True)
class Convention:
    """How a module takes its images."""

    container: Literal["list", "batch", "single"] = "list"
    grey: bool = False

    def argument(self, images: Sequence[Tensor]) -> list[Tensor] | Tensor:
        copies = [luma(image) if self.grey else image.clone() for image in images]
        if self.container == "list":
            return copies
        return torch.stack(copies) if self.container == "batch" else copies[0]


@dataclass(frozen=True)
class Member:
    """A detector of a known family inside the user's module."""

    route: Route
    adapter: Family


class ModuleAdapter(CalledAdapter):
    """Calls a module that returns `boxes`, `labels` and `scores`.

    Gradients need nothing from its members. They supply the size options, the backbone's features,
    the bare detector of a defense-unaware attack, and the labels if the module keeps those.
    """

    has_training_call = False
    """Whether `model(images, targets)` returns losses in training mode."""
    has_members_labels = False
    """Whether the labels are those of the first member, and not the user's."""
    checks_labels = False
    """Whether each call must show that, because the user has not named the classes."""

    def __init__(self, model: nn.Module, members: Sequence[Member], convention: Convention) -> None:
        super().__init__(model, MOST_UNNAMED_LABELS)
        self.members = list(members)
        self.convention = convention
        if members:
            self.highest_learning_rate = members[0].adapter.highest_learning_rate

    def take_members_labels(self) -> None:
        """Use the labels and class names of the detector inside, for a module that keeps them."""
        first = self.members[0].adapter
        self.has_members_labels = True
        self.classes = first.classes
        self.first_label = min(member.adapter.first_label for member in self.members)
        self.may_skip_zero = first.may_skip_zero

    @property
    def labels(self) -> range:
        if not self.has_members_labels:
            return super().labels
        return range(self.first_label, max(member.adapter.labels.stop for member in self.members))

    @property
    def channels(self) -> set[int]:
        return super().channels.union(*(member.adapter.channels for member in self.members[:1]))

    @property
    def withheld(self) -> frozenset:  # type: ignore[override]
        return frozenset() if self.members else frozenset(["features"])

    def call(self, image: Tensor) -> object:
        self.on_call()
        with self._observing(image) as observer:
            output = self.model(self._argument([image]))
        if not self.checks_labels or torch.is_grad_enabled():
            return output
        if observer.keeps_labels(read_detections(output, image, self.classes)) is False:
            raise ValueError(
                "the module renumbers the labels of the detector inside it; name the classes "
                "that it returns, from label 0 on, with --classes or classes=[...]"
            )
        return output

    def keeps_labels(self, image: Tensor) -> bool | None:
        """Check on one image whether the module returns its members' labels. None if it cannot be seen."""
        # With lowered thresholds, more classes show themselves.
        with self._observing(image) as observer:
            returned = self._traced(image, Tracer(widens=True))
        return observer.keeps_labels(returned)

    @property
    def may_be_service(self) -> bool:  # type: ignore[override]
        return not (self.members or self.has_training_call)

    def undefended(self) -> Adapter:
        return self._first_member().undefended() if self.has_members_labels else self

    def features(self, images: list[Tensor]) -> list[list[Tensor]]:
        return self._first_member().features(images)

    def resize(self, image: Tensor) -> Tensor:
        return self._first_member().resize(image) if self._member_resizes else image

    def _resized_size(self, height: int, width: int) -> tuple[int, int]:
        if self._member_resizes:
            return self._first_member().resized_size(height, width)
        return height, width

    @property
    def resizing(self) -> Resizing:
        has_one_size = self._member_resizes and len(self.members) == 1
        return self.members[0].adapter.resizing if has_one_size else {}

    def resized(self, resizing: Resizing) -> object:
        if self.resizing:
            self.members[0].adapter.resized(resizing)
        return self.model

    def replace_head(self, change: Relabelling) -> None:
        if not self.has_members_labels:
            raise NotImplementedError
        for member in self.members:
            member.adapter.replace_head(change)
            member.adapter.rename(change.names)

    def losses(self, images: list[Tensor], targets: list[Instances]) -> Losses:
        if not self.has_training_call:
            with self._in_mode(training=False):
                return super().losses(images, targets)
        pairs = zip(images, targets, strict=True)
        return [self.training_call([image], [target]) for image, target in pairs]

    def batch_losses(self, images: list[Tensor], targets: list[Instances]) -> Losses:
        if self.has_training_call and self.convention.container == "list":
            return [self.training_call(images, targets)]
        return self.losses(images, targets)

    def training_call(self, images: list[Tensor], targets: list[Instances]) -> dict[str, Tensor]:
        """Return the losses that the module gives in training mode, as torchvision's detectors do."""
        given = [{"boxes": y.boxes.clone(), "labels": y.labels.clone()} for y in targets]
        for target, columns in zip(targets, given, strict=True):
            shapes = write_shapes(() if target.shapes is None else target.shapes)
            for name in shapes.keys() & {"masks", "keypoints"}:
                columns[name] = torch.as_tensor(shapes[name], device=target.boxes.device)
        labelled = [
            kind for kind, name in SHAPE_NAMES.items() if all(f"{name}s" in y for y in given)
        ]
        with self._in_mode(training=True), self._observing(images[0], labelled):
            losses = self.model(self._argument(images), given)
        if not isinstance(losses, Mapping) or not all(map(torch.is_tensor, losses.values())):
            raise ValueError("in training mode the model must return a dict of losses")
        return {name: loss.sum() for name, loss in losses.items()}

    def _candidates(self, image: Tensor) -> Candidates:
        """Run each stock backbone once, for both the traced call and the plain one after it."""
        with ExitStack() as stack:
            for member in self.members:
                if member.adapter.library != "torchvision":
                    continue
                backbone = self._running(member).network.backbone
                is_random = any(layer.training for layer in backbone.modules())
                if not (is_random or has_user_code(backbone)):
                    stack.enter_context(intercepted(backbone, "forward", partial(_reusing, [])))
            return super()._candidates(image)

    def _argument(self, images: list[Tensor]) -> list[Tensor] | Tensor:
        if self.skips_preprocessing:
            images = [image.detach() for image in images]
        return self.convention.argument(images)

    @contextmanager
    def _in_mode(self, training: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for module in submodules(self.model).values():
                if not isinstance(module, (*_LAYERS_WITH_MODES, torch.jit.ScriptModule)):
                    stack.enter_context(patched(module, training=training))
            yield

    @contextmanager
    def _observing(self, image: Tensor, with_shapes: Sequence[IouType] = ()) -> Iterator[Observer]:
        observer = Observer(partial(self._reattach, image))
        with ExitStack() as stack:
            for member in self.members:
                adapter = self._running(member)
                adapter.with_shapes = with_shapes
                stack.enter_context(adapter.observed(observer))
            yield observer

    def _reattach(self, image: Tensor, detector_input: Tensor) -> Tensor:
        """Join a member's input to the image's graph, if the user's code has taken it off."""
        if not image.requires_grad:
            return detector_input
        torch.set_grad_enabled(True)  # until the user's no_grad block, if any, ends
        return rejoin(detector_input, image, "all the steps before the detector")

    @property
    def _member_resizes(self) -> bool:
        return bool(self.members) and self.members[0].adapter.resizes_inside

    def _first_member(self) -> Family:
        return self._running(self.members[0])

    def _running(self, member: Member) -> Family:
        """Return a member's adapter for the copy of the model that this adapter runs."""
        adapter = copy.copy(member.adapter)
        adapter.model = follow(self.model, member.route)
        return adapter


def _reusing(
    traced_calls: list[tuple[Tensor, object]], forward: Callable, images: Tensor
) -> object:
    """Run a backbone, unless no graph is wanted and a traced call has had the same images."""
    if torch.is_grad_enabled():
        maps = forward(images)
        # Copies, since the user's code may go on to change the maps in place.
        traced_calls.append((images, tree_map_only(Tensor, Tensor.clone, maps)))
        return maps
    for traced_images, maps in traced_calls:
        if torch.equal(traced_images, images):
            return tree_map_only(Tensor, lambda level: level.detach().clone(), maps)
    return forward(images)
