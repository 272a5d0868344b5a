"""Learns by trial how a user's module is called, and finds the known detectors inside it."""

import copy
import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor, nn

from robust_det.core.instances import Instances
from robust_det.core.options import warn_ignored
from robust_det.core.settings import ModelOptions
from robust_det.data import load_dataset
from robust_det.detectors.adapter import first_conv
from robust_det.detectors.family import Family, Names, is_background
from robust_det.detectors.frozen import FrozenCopies
from robust_det.detectors.transform import resize
from robust_det.detectors.wrappers.modules import Convention, Member, ModuleAdapter
from robust_det.detectors.wrappers.observer import Observer
from robust_det.detectors.wrappers.outputs import WrongOutput, only_result
from robust_det.detectors.wrappers.user_code import Route, follow, submodules, trying_user_code

_TRIAL_SIZES = ((256, 320), (640, 640))  # the second is for a module that takes only one size
_HOW_TO_ADAPT = """\
It must take a list or a batch of (3, H, W) images in [0, 1], and return a dict of boxes, labels and \
scores for each. For another convention, give a function in its place:

    def detect(image):  # one (3, H, W) tensor; keep the results as tensors
        result = model(...)
        return {"boxes": ..., "labels": ..., "scores": ...}

docs/extend.md has this function for common libraries, and shows how to write an Adapter."""


def find_members(
    model: nn.Module, families: Sequence[type[Family]], options: ModelOptions
) -> list[Member]:
    """Return the outermost detectors of a known family in a module, which may be one itself."""
    modules = submodules(model)
    processor = options.processor or _processor_in(modules.values())
    options = replace(options, processor=processor)
    members: list[Member] = []
    for route, module in modules.items():
        family = next((family for family in families if family.is_detector(module)), None)
        if family and not any(_is_inside(route, member.route) for member in members):
            members.append(Member(route, family(module, options)))  # type: ignore[arg-type]
    return members


def adapt_module(model: nn.Module, members: Sequence[Member], options: ModelOptions) -> Family:
    """Return the adapter for a module that returns detections, or its member's raw outputs."""
    weight = next(model.parameters(), torch.empty(0, device="cpu"))
    frozen = FrozenCopies(model, weight.device).stock()
    failures: list[Exception] = []
    for image in _trial_images(model, weight):
        for grey, container in product((False, True), ("list", "batch", "single")):
            trial = ModuleAdapter(frozen, members, Convention(container, grey))  # type: ignore[arg-type]
            if _returns_detections(trial, image, failures):
                _check_sizes(members, options)
                _find_labels(trial, image, options.classes)  # type: ignore[arg-type]
                _find_losses(trial, image)
                return trial.running(model)  # type: ignore[return-value]
        if members and _passes_inputs_on(members[0], frozen, image):
            return members[0].adapter.called_through(model, members[0].route)
    # An output of the wrong form says more than a call in a convention that the module lacks.
    failure = next((error for error in failures if isinstance(error, WrongOutput)), failures[0])
    if not members and not isinstance(failure, WrongOutput) and _takes_targets(model):
        return _as_art_calls_it(model, options.classes)  # type: ignore[arg-type]
    raise ValueError(
        f"{type(model).__name__} is not a detector of a known family, and calling it on a photo "
        f"failed ({type(failure).__name__}: {failure}). {_HOW_TO_ADAPT}"
    ) from failure


def _returns_detections(adapter: ModuleAdapter, image: Tensor, failures: list[Exception]) -> bool:
    with trying_user_code(failures), torch.no_grad():
        only_result(adapter.call(image))
        return True
    return False


def _trial_images(model: nn.Module, weight: Tensor) -> Iterator[Tensor]:
    """Yield a bundled photo in each shape that the model may take."""
    photo = load_dataset(limit=1).image(0)
    photo = photo.to(weight.device, torch.promote_types(weight.dtype, torch.float32))
    conv = first_conv(model)
    channel_counts = {3, max(conv.in_channels if conv else 3, 3)}
    for size, count in product([*_exported_size(model), *_TRIAL_SIZES], sorted(channel_counts)):
        yield resize(photo.repeat(count, 1, 1)[:count], *size, antialias=True).clamp(0, 1)


def _exported_size(model: nn.Module) -> list[tuple[int, int]]:
    """Return the image size that a `torch.export` module was made for, in a list, or no size."""
    nodes = (
        model.graph.find_nodes(op="placeholder") if isinstance(model, torch.fx.GraphModule) else []
    )
    inputs = [node.meta["val"] for node in nodes[:1] if "val" in node.meta]
    return [(int(value.shape[-2]), int(value.shape[-1])) for value in inputs]


def _find_labels(adapter: ModuleAdapter, image: Tensor, classes: Names | None) -> None:
    """Settle the module's labels: its member's where it is seen to keep them, or else the user's."""
    if adapter.members:
        member = adapter.members[0].adapter
        keeps_labels = None
        with trying_user_code():
            keeps_labels = adapter.keeps_labels(image)
        if not classes:  # without names there is nothing to get wrong yet, and each call is checked
            takes_members = keeps_labels or (keeps_labels is None and member.classes is None)
        elif len(classes) == member.labels.stop:  # each label has the user's name either way
            names_background = member.first_label > 0 and not is_background(classes[0])
            takes_members = keeps_labels or (keeps_labels is None and not names_background)
        else:  # the background's name may be left out
            takes_members = bool(keeps_labels) and len(classes) == member.labels.stop - 1
        if takes_members:
            adapter.take_members_labels()
            adapter.checks_labels = not classes
            return
    _name_labels(adapter, classes)


def _name_labels(adapter: ModuleAdapter, classes: Names | None) -> None:
    if classes:
        adapter.rename(classes)
        adapter.may_skip_zero = is_background(classes[0])


def _find_losses(adapter: ModuleAdapter, image: Tensor) -> None:
    """Find out whether the module returns losses in training mode, and what they are called."""
    height, width = image.shape[1:]
    box = image.new_tensor([[0, 0, width / 2, height / 2]])
    label = torch.tensor([min(1, adapter.labels[-1])], device=image.device)
    with trying_user_code(), torch.no_grad():
        adapter.loss_names = tuple(adapter.training_call([image], [Instances(box, label)]))
        adapter.has_training_call = True


def _takes_targets(model: nn.Module) -> bool:
    return list(inspect.signature(model.forward).parameters)[1:2] == ["targets"]


def _as_art_calls_it(model: nn.Module, classes: Names | None) -> ModuleAdapter:
    """Adapt a module with torchvision's signature that refuses the photo, perhaps for its size."""
    adapter = ModuleAdapter(model, [], Convention("batch"))
    adapter.has_training_call = True
    _name_labels(adapter, classes)
    return adapter


def _is_inside(route: Route, other: Route) -> bool:
    return route[: len(other)] == other


def _processor_in(modules: Iterable[nn.Module]) -> object:
    """Return the Hugging Face processor that the user's module keeps, if it keeps one."""
    values = (value for module in modules for value in vars(module).values())
    marks = "post_process_object_detection", "image_processor"
    return next((value for value in values if any(hasattr(value, mark) for mark in marks)), None)


def _check_sizes(members: Sequence[Member], options: ModelOptions) -> None:
    if not (options.min_size or options.max_size):
        return
    if not members:
        warn_ignored("min_size" if options.min_size else "max_size", "the module resizes")
    if not all(member.adapter.resizes_inside for member in members):
        raise ValueError("this module does its own resizing; drop min_size and max_size")


@torch.no_grad()
def _passes_inputs_on(member: Member, model: nn.Module, image: Tensor) -> bool:
    """Check that a module takes its member's own input, and does not normalise it once more."""
    if member.adapter.resizes_inside:
        return False
    contrasts: list[float] = []

    def measure(images: Tensor) -> Tensor:
        contrasts.append(float(images.std()))
        return images

    bare = copy.copy(member.adapter)
    bare.model = follow(model, member.route)
    with trying_user_code(), bare.observed(Observer(measure)):
        bare.detect([image])
        member.adapter.called_through(model, member.route).detect([image])
        return 0.5 < contrasts[-1] / contrasts[0] < 1.5
    return False
