"""A user's module that runs its own code before, around or after one or more detectors.

Detections always come from calling that module. For a gradient the same call is watched: each
detector inside reports its candidates, which are mapped as the module maps the detector's boxes.
"""

import copy
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import torch
from torch import Tensor, nn

from robust_det.core.candidates import NEVER, Candidates
from robust_det.core.instances import Instances
from robust_det.core.randomness import saved_state
from robust_det.core.targets import read_detections
from robust_det.defenses.straight_through import rejoin, straight_through
from robust_det.detectors.adapter import Adapter, plain_losses
from robust_det.detectors.family import Family, Losses, Resizing
from robust_det.detectors.heads import Relabelling
from robust_det.detectors.transform import luma
from robust_det.detectors.wrappers.conventional import training_losses
from robust_det.detectors.wrappers.user_code import Route, follow, patched
from robust_det.detectors.wrappers.views import (
    BoxMap,
    SeenImage,
    Watcher,
    fit_box_map,
    frame,
    in_view,
    paired,
    planted,
)

_PLANTED = 9  # boxes that show how a view is mapped
_MOST_LABELS_PLANTED = 100
_TRAINED_BY_MODE = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)


@dataclass(frozen=True)
class Convention:
    """How a module takes an image."""

    stacked: bool = False  # as a batch tensor, and not as a list
    grey: bool = False

    def argument(self, images: Sequence[Tensor]) -> list[Tensor] | Tensor:
        copies = [luma(image) if self.grey else image.clone() for image in images]
        return torch.stack(copies) if self.stacked else copies


@dataclass(frozen=True)
class Member:
    """A detector inside the user's module."""

    route: Route
    adapter: Family
    renumbered: Mapping[int, int] | None = None  # the module's label for each of the detector's


class WrapperAdapter(Family):
    """Calls a module that returns `boxes`, `labels` and `scores`, one image at a time."""

    takes_half_precision = False  # the user's code may not expect it
    trains_itself = False
    """Whether the module returns losses in training mode."""
    has_own_losses = False
    """Whether those losses differ from its detector's, in which case attacks use them too."""

    def __init__(self, model: nn.Module, members: Sequence[Member], convention: Convention) -> None:
        first = members[0]
        self.model, self.members, self.convention = model, list(members), convention
        self.classes = None if first.renumbered else first.adapter.classes
        self.first_label = min(self._outer_labels(first))
        self.may_skip_zero = first.adapter.may_skip_zero and not first.renumbered
        self.loss_names = first.adapter.loss_names
        self.highest_learning_rate = first.adapter.highest_learning_rate

    @property
    def labels(self) -> range:
        stop = max(max(self._outer_labels(member)) for member in self.members) + 1
        return range(self.first_label, max(stop, len(self.classes or ())))

    @property
    def nms_iou(self) -> float | None:  # type: ignore[override]
        return self._adapter(self.members[0]).nms_iou

    @property
    def channels(self) -> set[int]:
        return self.members[0].adapter.channels | super().channels

    def undefended(self) -> Adapter:
        first = self.members[0]
        return self if first.renumbered else self._adapter(first).undefended()

    def batch_key(self, height: int, width: int) -> Hashable:
        return object()

    def resize(self, image: Tensor) -> Tensor:
        adapter = self._adapter(self.members[0])
        return adapter.resize(image) if adapter.resizes_inside else image

    def _resized_size(self, height: int, width: int) -> tuple[int, int]:
        adapter = self._adapter(self.members[0])
        return adapter.resized_size(height, width) if adapter.resizes_inside else (height, width)

    def detect(self, images: list[Tensor]) -> list[Instances]:
        return [self._call(image)[0] for image in images]

    def candidates(self, images: list[Tensor]) -> list[Candidates]:
        return list(map(self._candidates, images))

    def features(self, images: list[Tensor]) -> list[list[Tensor]]:
        return self._adapter(self.members[0]).features(images)

    def losses(self, images: list[Tensor], targets: list[Instances]) -> Losses:
        if self.has_own_losses:
            pairs = zip(images, targets, strict=True)
            return [self._training_call([image], [target]) for image, target in pairs]
        return list(map(self._losses, images, targets))

    def batch_losses(self, images: list[Tensor], targets: list[Instances]) -> Losses:
        """Return the module's own training losses, or else those of each detector that it calls."""
        if self.trains_itself:
            return [self._training_call(images, targets)]
        switches = [m for m in self.model.modules() if not isinstance(m, _TRAINED_BY_MODE)]
        with ExitStack() as stack:
            for module in switches:
                stack.enter_context(patched(module, training=False))
            return self.losses(images, targets)

    def replace_head(self, change: Relabelling) -> None:
        if any(member.renumbered for member in self.members):
            raise NotImplementedError
        for member in self.members:
            member.adapter.replace_head(change)
            member.adapter.rename(change.names)

    @property
    def resizing(self) -> Resizing:
        adapter = self.members[0].adapter
        return adapter.resizing if adapter.resizes_inside and len(self.members) == 1 else {}

    def resized(self, resizing: Resizing) -> object:
        if self.resizing:
            self.members[0].adapter.resized(resizing)
        return self.model

    def find_labels(self, image: Tensor) -> list[Member]:
        """Return the members with the labels that the module gives their detections."""
        members = []
        for member in self.members:
            labels = member.adapter.labels
            tried = image.new_tensor(labels[:_MOST_LABELS_PLANTED], dtype=torch.int64)
            output, views = self._call(image, {id(member): tried})
            seen: dict[int, int] = {}
            for view in (view for owner, view in views if owner is member):
                if box_map := fit_box_map(view.size, view.detections, output, image.shape[1:]):
                    rows, columns = paired(box_map(view.detections.boxes), output)
                    inner, outer = view.detections.labels[rows], output.labels[columns]
                    seen |= dict(zip(inner.tolist(), outer.tolist(), strict=True))
            members.append(replace(member, renumbered=_renumbering(seen, labels)))
        return members

    def _call(
        self, image: Tensor, plant: Mapping[int, Tensor] | None = None
    ) -> tuple[Instances, list[tuple[Member, SeenImage]]]:
        """Call the module. With `plant`, each member reports made-up detections with these labels instead."""
        seeds, watchers = count(), []
        for member in self.members:
            watcher = Watcher(partial(self._enter, image))
            if plant is not None:
                labels = plant.get(id(member), image.new_zeros(0, dtype=torch.int64))
                watcher.plant = partial(_plant, labels=labels, like=image, seeds=seeds)
            watchers.append(watcher)
        given = self.convention.argument([image.detach() if self.skips_preprocessing else image])
        with ExitStack() as stack:
            for member, watcher in zip(self.members, watchers, strict=True):
                stack.enter_context(self._adapter(member).watching(watcher))
            output = straight_through(self.model, given)
        pairs = zip(self.members, watchers, strict=True)
        views = [(member, view) for member, watcher in pairs for view in watcher.views]
        return read_detections(output, image), views

    def _enter(self, image: Tensor, view: Tensor) -> Tensor:
        """Reconnect a detector's input to the image's autograd graph, if the user's code has detached it."""
        if not image.requires_grad:
            return view
        torch.set_grad_enabled(True)  # until the user's no_grad block, if any, ends
        view = view.detach() if self.skips_preprocessing else view
        return rejoin(view, image, "all the steps before the detector")

    def _mapped_views(
        self, image: Tensor
    ) -> tuple[Instances, list[tuple[Member, SeenImage, BoxMap]]]:
        size, restore_random_state = image.shape[1:], saved_state(image.device)
        output, views = self._call(image)
        if not views:
            raise ValueError("the module does not call the detector that it holds")
        maps = [fit_box_map(view.size, view.detections, output, size) for _, view in views]
        if any(each is None for each in maps):
            # Too few detections came through, so repeat the same draw with made-up ones.
            restore_random_state()
            again = self._planted_maps(image.detach())
            maps = [own or other for own, other in zip(maps, again + maps, strict=False)]
        return output, [
            (member, view, own or BoxMap.between(frame(view.size, image), frame(size, image)))
            for (member, view), own in zip(views, maps, strict=True)
        ]

    @torch.no_grad()
    def _planted_maps(self, image: Tensor) -> list[BoxMap | None]:
        order = torch.arange(_PLANTED, device=image.device)
        plant = {}
        for member in self.members:
            known = order.new_tensor(list(member.renumbered or member.adapter.labels))
            plant[id(member)] = known[order % len(known)]
        output, views = self._call(image, plant)
        return [
            fit_box_map(view.size, view.detections, output, image.shape[1:]) for _, view in views
        ]

    def _candidates(self, image: Tensor) -> Candidates:
        output, views = self._mapped_views(image)
        boxes, logits = [], []
        for member, view, box_map in views:
            found = _relabelled(view.candidates(), member.renumbered, self.labels.stop)
            boxes.append(box_map(found.boxes))
            logits.append(found.logits)
        if any(each.ndim == 3 for each in boxes):  # a box for each class
            boxes = [each.view(len(each), -1, 4).expand(-1, self.labels.stop, 4) for each in boxes]
        limits, every = frame(image.shape[1:], image)[2:].repeat(2), torch.cat(boxes)
        if len(output) and ((output.boxes >= 0) & (output.boxes <= limits)).all():
            every = every.clamp(torch.zeros_like(limits), limits)  # as the module seems to do
        detections = output.boxes, output.labels, output.scores
        return Candidates(every, torch.cat(logits), lambda: detections)

    def _losses(self, image: Tensor, target: Instances) -> dict[str, Tensor]:
        """Average the detectors' own losses over the views, with the ground truth mapped into each."""
        _, views = self._mapped_views(image)
        terms: dict[str, Tensor] = {}
        for member, view, box_map in views:
            own = in_view(_under_inner_labels(target, member.renumbered), box_map, view.size)
            losses = view.losses(own) if view.losses else plain_losses(view.candidates(), own)
            terms |= {name: terms.get(name, 0) + losses[name] / len(views) for name in losses}
        return terms

    def training_loss_names(self, image: Tensor) -> tuple[str, ...]:
        """Return the names of the losses that the module's training call gives, if it has one."""
        box = frame(image.shape[1:], image)[None] / 2
        target = Instances(box, torch.tensor([self.labels[-1]], device=image.device))
        try:
            return tuple(self._training_call([image], [target]))
        except Exception:  # the user's code may raise anything
            return ()

    def _training_call(self, images: list[Tensor], targets: list[Instances]) -> dict[str, Tensor]:
        with ExitStack() as stack:
            for member in self.members:
                stack.enter_context(self._adapter(member).with_own_sizes())
            return training_losses(self.model, self.convention.argument(images), targets)

    def _adapter(self, member: Member) -> Family:
        """Return a member's adapter for the copy of the model that this adapter runs."""
        adapter = copy.copy(member.adapter)
        adapter.model = follow(self.model, member.route)
        adapter.through_proposals = self.through_proposals
        return adapter

    def _outer_labels(self, member: Member) -> Sequence[int]:
        return list(member.renumbered.values()) if member.renumbered else member.adapter.labels


def _plant(size: Sequence[float], labels: Tensor, like: Tensor, seeds: Iterator[int]) -> Instances:
    if not len(labels):
        return Instances(like.new_zeros(0, 4), labels, like.new_zeros(0))
    return planted(size, labels, like.detach(), next(seeds))


def _renumbering(seen: Mapping[int, int], labels: range) -> dict[int, int] | None:
    """Extend the pairs of labels that were seen to all labels, if they differ by one offset."""
    offsets = {outer - inner for inner, outer in seen.items()}
    if offsets <= {0}:
        return None
    if len(offsets) > 1:
        return dict(seen)
    (offset,) = offsets
    return {label: label + offset for label in labels if label + offset >= 0}


def _relabelled(found: Candidates, renumbered: Mapping[int, int] | None, count: int) -> Candidates:
    """Return candidates under the module's labels. Each takes the best of the detector's that map to it."""
    columns = found.logits.shape[1]
    if renumbered is None and columns == count:
        return found
    pairs = renumbered or {label: label for label in range(min(columns, count))}
    sources = [[inner for inner in pairs if pairs[inner] == outer] for outer in range(count)]
    most = max(map(len, sources))
    table = found.logits.new_tensor([each + [columns] * (most - len(each)) for each in sources])
    padded = nn.functional.pad(found.logits, (0, 1), value=NEVER)
    logits, best = padded[:, table.long()].max(2)
    if found.boxes.ndim == 2:
        return Candidates(found.boxes, logits)
    sources_by_row = table.long().expand(len(best), -1, -1)
    chosen = sources_by_row.gather(2, best[..., None]).clamp(max=columns - 1)
    return Candidates(found.boxes.gather(1, chosen.expand(-1, -1, 4)), logits)


def _under_inner_labels(target: Instances, renumbered: Mapping[int, int] | None) -> Instances:
    """Return the objects under the labels of a detector that the module renumbers."""
    if not renumbered:
        return target
    inner = {outer: label for label, outer in reversed(list(renumbered.items()))}
    labels = target.labels.new_tensor([inner.get(label, -1) for label in target.labels.tolist()])
    return Instances(target.boxes, labels)[labels >= 0]
