"""Finds the detectors inside a user's module, and learns by trial how that module is called."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor, nn

from robust_det.core.settings import ModelOptions
from robust_det.data import load_dataset
from robust_det.detectors.family import Family
from robust_det.detectors.frozen import FrozenCopies
from robust_det.detectors.transform import resize
from robust_det.detectors.wrappers.adapter import Convention, Member, WrapperAdapter
from robust_det.detectors.wrappers.user_code import Route, follow, submodules
from robust_det.detectors.wrappers.views import Watcher

_TRIAL_SIZES = ((256, 320), (640, 640))  # the second is for a module that takes only one size


def find_members(
    model: nn.Module, families: Sequence[type[Family]], options: ModelOptions
) -> list[Member]:
    """Return the outermost detectors of a known family in a module, which may be one itself."""
    modules = submodules(model)
    options = replace(options, processor=options.processor or _own_processor(modules.values()))
    members: list[Member] = []
    for route, module in modules.items():
        family = next((each for each in families if each.is_detector(module)), None)
        if family and not any(_is_inside(route, member.route) for member in members):
            members.append(Member(route, family(module, options)))  # type: ignore[arg-type]
    return members


def adapt_wrapper(model: nn.Module, members: Sequence[Member], options: ModelOptions) -> Family:
    """Return the adapter for a module that returns detections, or its detector's raw outputs."""
    first, failures = members[0], list[Exception]()
    weight = next(model.parameters(), torch.empty(0, device="cpu"))
    frozen = FrozenCopies(model, weight.device).stock()
    photo = load_dataset(limit=1).image(0).to(weight.device)
    photo = photo.to(torch.promote_types(weight.dtype, torch.float32))
    if 3 not in first.adapter.channels:
        photo = photo.repeat(max(first.adapter.channels), 1, 1)[: max(first.adapter.channels)]
    for size in _TRIAL_SIZES:
        image = resize(photo, *size, antialias=True).clamp(0, 1)
        for grey, stacked in product((False, True), repeat=2):
            convention = Convention(stacked, grey)
            try:
                with torch.no_grad():
                    trial = WrapperAdapter(frozen, members, convention)
                    trial.detect([image])
            except Exception as error:  # the user's code may raise anything
                failures.append(error)
                continue
            _check_sizes(members, options)
            with torch.no_grad(), suppress(Exception):  # it may not take made-up detections
                members = trial.find_labels(image)
            adapter = WrapperAdapter(model, members, convention)
            with torch.no_grad():
                names = adapter.running(frozen).training_loss_names(image)  # type: ignore[attr-defined]
            adapter.trains_itself = bool(names)
            if not set(names) <= set(adapter.loss_names or ()):
                adapter.has_own_losses, adapter.loss_names = True, names
            return adapter
        if not first.adapter.resizes_inside:
            with suppress(Exception), torch.no_grad():
                if _passes_inputs_on(first.adapter.called_through(frozen, first.route), image):
                    return first.adapter.called_through(model, first.route)
    name = type(model).__name__
    raise ValueError(
        f"{name} holds a detector, but calling it on a photo failed "
        f"({type(failures[0]).__name__}: {failures[0]}). It must take a list or a batch of (3, H, W) "
        "images in [0, 1] and return a dict of boxes, labels and scores for each; or take and return "
        "what the detector inside it does."
    ) from failures[0]


def _is_inside(route: Route, other: Route) -> bool:
    return route[: len(other)] == other


def _own_processor(modules: Iterable[nn.Module]) -> object:
    """Return the Hugging Face processor that the user's module keeps, if it keeps one."""
    values = (value for module in modules for value in vars(module).values())
    marks = "post_process_object_detection", "image_processor"
    return next((each for each in values if any(hasattr(each, mark) for mark in marks)), None)


def _check_sizes(members: Sequence[Member], options: ModelOptions) -> None:
    sized = options.min_size or options.max_size
    if sized and not all(member.adapter.resizes_inside for member in members):
        raise ValueError("this module does its own resizing; drop min_size and max_size")


def _passes_inputs_on(adapter: Family, image: Tensor) -> bool:
    """Check that a module takes its detector's own input, and does not normalise it once more."""
    reached: list[Tensor] = []
    inner = copy.copy(adapter)
    inner.model, inner.route = follow(adapter.model, adapter.route), ()
    for each in (inner, adapter):
        with inner.watching(Watcher(_keeping(reached))):
            each.detect([image])
    return 0.5 < float(reached[-1].std() / reached[0].std()) < 1.5


def _keeping(kept: list[Tensor]) -> Callable[[Tensor], Tensor]:
    def keep(images: Tensor) -> Tensor:
        kept.append(images)
        return images

    return keep
