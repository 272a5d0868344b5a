"""Loads a model from a name, a file or a module, and finds its adapter."""

import copy
import inspect
import os
import time
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from robust_det.core import defaults
from robust_det.core.options import flag_of, warn_ignored
from robust_det.core.randomness import seeded
from robust_det.core.registry import FAMILIES, did_you_mean
from robust_det.core.settings import ModelOptions
from robust_det.core.specs import describe, is_reference, resolve_reference
from robust_det.data import load_dataset
from robust_det.data.labels import class_key, coco_names, read_classes
from robust_det.defenses import read_defense
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.detector import Detector
from robust_det.detectors.devices import Batching, choose_device
from robust_det.detectors.family import Family, ModelInfo, Names, Weights, is_background
from robust_det.detectors.fast import has_native_bf16
from robust_det.detectors.frozen import FrozenCopies
from robust_det.detectors.inspection import missed_objects
from robust_det.detectors.stack.setup import DetectorSetup
from robust_det.detectors.stack.tiles import Tiling
from robust_det.detectors.torchvision.base import TorchvisionAdapter
from robust_det.detectors.torchvision.weights import is_bare
from robust_det.detectors.trained import fill, is_safetensors
from robust_det.detectors.wrappers.finding import adapt_module, find_members
from robust_det.detectors.wrappers.modules import Member
from robust_det.detectors.wrappers.user_code import set_eval

_FASTEST: WeakKeyDictionary[nn.Module, dict[object, str]] = WeakKeyDictionary()
_TIMED_TURNS = 3
_WORTH_HALF = 0.95  # of float32's time


def list_models() -> list[ModelInfo]:
    """List the detectors that load by name, first those that need no extra. Nothing is downloaded.

    Examples:
        >>> list_models()[0]
        ModelInfo(name='fasterrcnn_mobilenet_v3_large_320_fpn', library='torchvision', published_ap=22.8)
    """
    listed = [(family.needs, info) for family in _families() for info in family.listed()]
    listed.sort(key=lambda pair: (pair[0], pair[1].name.lower()))
    return [info for _, info in listed]


def needs(model: ModelInfo) -> str:
    """Return what must be installed to use a model, in words, or an empty string.

    Args:
        model: one of `list_models()`.

    Examples:
        >>> needs(ModelInfo("hustvl/yolos-tiny", "transformers", None))
        'the hf extra'
    """
    return next(family.needs for family in _families() if model.name in family.names)


def load_detector(options: ModelOptions) -> Detector:
    """Load a model, and put it behind its defenses on its device."""
    device = choose_device(options.device)
    model = options.model
    with seeded(options.seed), torch.inference_mode(False):
        adapter = load_adapter(options)
    is_named = isinstance(model, str | Path)
    if is_named:
        set_eval(adapter.model).to(device)
    if options.tile is None:
        options.warn_if_given(["tile_overlap"], "there is no --tile")
    given = filter(
        options.is_given, [*ModelOptions.tagged("family"), "black_box", "tile", "tile_overlap"]
    )
    about = {
        "model": _title_of(model, adapter),
        **{name: getattr(options, name) for name in ("weights", "min_size", "max_size", *given)},
        "is_named": is_named,  # if so, the other entries are enough to rebuild it
    }
    batch_size = options.batch_size or (defaults.GPU_BATCH_SIZE if device.type == "cuda" else 1)
    setup = DetectorSetup.of(
        adapter,
        device,
        black_box=options.black_box,
        tiling=options.tile and Tiling(*options.tile, options.tile_overlap),
        tuned=not options.no_tuning,
        draws=options.draws,
        about=about,
    )
    detector = Detector(setup=setup, seed=options.seed, batching=Batching(batch_size))
    return with_precision(detector, options.precision).behind(map(read_defense, options.defense))


def with_precision(detector: Detector, name: str) -> Detector:
    """Return the detector with its gradients in this precision. `auto` is the fastest one here."""
    if not detector.adapter.takes_half_precision and name in ("auto", "bf16", "fp16"):
        if name != "auto":
            warn_ignored(f"--precision {name}", "this model's gradients are always in fp32")
        return detector.with_setup(precision="fp32")
    if name != "auto":
        return detector.with_setup(precision=name, chose_precision=False)
    known = _FASTEST.setdefault(detector.adapter.model, {})
    if (key := (detector.device, detector.setup.tuned)) not in known:
        known[key] = _fastest_precision(detector)
    return detector.with_setup(precision=known[key], chose_precision=True)


def _fastest_precision(detector: Detector) -> str:
    """Time a few gradients, since a processor may have bf16 instructions and be slower with them."""
    if not (has_native_bf16(detector.device) and "candidates" in detector.capabilities):
        return "fp32"
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:  # workers must agree, and timings would not
        return "bf16" if detector.device.type == "cuda" else "fp32"
    photo = load_dataset(limit=1).image(0).to(detector.device, detector.dtype)
    photo = photo[torch.arange(max(detector.adapter.channels), device=photo.device) % 3]
    images = [next(iter(detector.setup.examples), photo)] * detector.batching.limit
    targets = detector.targets([{"boxes": [[0, 0, 32, 32]], "labels": [detector.labels.start]}])
    # These copies are thrown away, since only the user's images may decide how gradients are taken.
    copies = FrozenCopies(detector.adapter.model, detector.device)
    plain = detector.with_setup(copies=copies, findings={}, defenses=(), overrides=None, draws=1)
    plain = replace(plain, objective=missed_objects).pin()

    def seconds(precision: str) -> float:
        started = time.perf_counter()
        gradients = plain.with_setup(precision=precision).gradients(images, targets * len(images))
        gradients[-1].cpu()  # which waits for a GPU
        return time.perf_counter() - started

    try:
        # The first turn prepares the layers.
        _, *turns = [(seconds("fp32"), seconds("bf16")) for _ in range(_TIMED_TURNS)]
    except Exception:  # the run will hit the same error, and report it
        return "fp32"
    full, half = map(min, zip(*turns, strict=True))
    return "bf16" if half < _WORTH_HALF * full else "fp32"


def load_adapter(options: ModelOptions) -> Adapter:
    """Return the adapter of a name, a path, `module:factory`, a module or `(module, processor)`."""
    model = options.model
    weights = options.weights
    classes = options.classes
    if isinstance(classes, str):
        classes = read_classes(classes)
    stored_names = None
    name = str(model) if isinstance(model, str | Path) else None
    if name is not None:
        model, stored_names = _load(name, weights)
    elif weights != "DEFAULT":
        raise ValueError(
            "weights apply only to a model given by name; load them into your module before passing it"
        )
    adapter = _adapt(model, replace(options, classes=classes))
    if isinstance(adapter, TorchvisionAdapter) and name in adapter.names and is_bare(name, weights):
        adapter.notes = (adapter.assumptions(), *adapter.notes)
    for option in filter(options.is_given, ModelOptions.tagged("family")):
        if option not in getattr(adapter, "takes", ()):
            raise ValueError(f"this kind of model takes no {flag_of(option)}; drop it")
    if names := classes or stored_names:
        known = stored_names or adapter.classes
        adapter = copy.copy(adapter)
        adapter.classes = names_by_label(names, adapter)
        _refuse_moved(known or (), adapter.classes)
    return adapter


def _title_of(model: object, adapter: Adapter) -> str:
    """Return the name that reports use for the model."""
    if isinstance(model, str | Path):
        return str(model)
    if isinstance(adapter, Family) and adapter.title:
        return adapter.title
    return describe(type(model[0] if isinstance(model, tuple) else model))


def names_by_label(names: Names, adapter: Adapter) -> list[str | None]:
    """Return a name for every label. Label 0 may be left out only if it is not a class."""
    count = adapter.labels.stop
    if len(names) == count:
        return list(names)
    zero_is_free = (
        adapter.first_label > 0
        or getattr(adapter, "may_skip_zero", False)
        or (adapter.classes is not None and is_background(adapter.classes[0]))
    )
    if zero_is_free and len(names) == count - 1 and not is_background(names[0]):
        return [None, *names]
    named = [name for name in names if name]
    if list(names) == coco_names() and count - zero_is_free <= len(named) <= count:
        return [None] * (count - len(named)) + named  # most number COCO's 80 classes without gaps
    fix = f"or of {count - 1} without the background" if zero_is_free else "from label 0 on"
    raise ValueError(
        f"{len(names)} class names for a model with {count} outputs; give a list of {count}, {fix}"
    )


def _refuse_moved(known: Names, given: Names) -> None:
    """Refuse to give one of the model's own names to another label. New names may be synonyms."""
    if len(known) != len(given):
        return
    known_keys = [name and class_key(name) for name in known]
    for label, name in enumerate(given):
        if not name or name == known[label] or class_key(name) not in known_keys:
            continue
        is_respelling = class_key(name) == known_keys[label] and name not in known
        if not is_respelling:
            raise ValueError(
                f"--classes calls label {label} {name!r}, but the model calls it {known[label]!r} "
                f"and has {name!r} as label {known_keys.index(class_key(name))}. Drop --classes; "
                "if the model's own names are wrong, pair them with --label-map"
            )


def _families() -> list[type[Family]]:
    return sorted(FAMILIES.values(), key=lambda family: -family.priority)


def _load(name: str, weights: Weights) -> tuple[object, Names | None]:
    shaped_by_file = any(
        name in known.names for known in _families() if known.library == "torchvision"
    )
    if is_safetensors(weights) and not shaped_by_file and not name.lower().endswith(".onnx"):
        start, names = _load(name, None if name.endswith(".yaml") else "DEFAULT")
        filled, stored = fill(
            Path(str(weights)).expanduser(),
            lambda names: _adapt(start, ModelOptions(classes=names)),
        )
        return filled, stored or names
    if is_reference(name):
        if weights != "DEFAULT":
            raise ValueError(f"{name} brings its own weights; drop --weights, or give .safetensors")
        referenced = resolve_reference(name)
        return referenced if _needs_an_argument(referenced) else referenced(), None
    if (exported := _load_export(Path(name).expanduser())) is not None:
        if weights != "DEFAULT":
            raise ValueError(f"{name} holds its own weights; give no others")
        return exported, None
    for family in _families():
        if family.loads(name, weights):
            return family.load(name, weights)
    if Path(name).is_file():
        raise ValueError(
            f"{name} is a file; name its architecture with --model and give it with --weights"
        )
    hint = did_you_mean(name, [info.name for info in list_models()], likeness=0.4)
    raise ValueError(f"unknown model {name!r}.{hint} `robust-det models` lists the names.")


def _load_export(path: Path) -> nn.Module | None:
    """Load a file from `torch.export.save` or `torch.jit.save`. Returns None for any other."""
    if not zipfile.is_zipfile(path):
        return None
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    with zipfile.ZipFile(path) as archive:
        is_torchscript = any(name.endswith("/constants.pkl") for name in archive.namelist())
    return torch.jit.load(path, map_location="cpu") if is_torchscript else None


def _needs_an_argument(function: object) -> bool:
    """Check whether a function needs an argument, which makes it a model and not a factory."""
    if isinstance(function, type) or not callable(function):
        return False
    first = next(iter(inspect.signature(function).parameters.values()), None)
    return first is not None and first.default is first.empty and first.kind < first.VAR_POSITIONAL


def _adapt(model: object, options: ModelOptions) -> Adapter:
    if isinstance(model, Adapter):
        if options.min_size or options.max_size:
            raise ValueError("an Adapter does its own resizing; drop min_size and max_size")
        return model
    if isinstance(model, tuple) and len(model) == 2:
        model, options = model[0], replace(options, processor=model[1])
    model = _unwrapped(model)
    if family := next((known for known in _families() if known.adapts(model)), None):
        adapter = family(model, options)  # type: ignore[arg-type]
        if getattr(adapter, "is_customised", False):
            adapter = adapt_module(model, [Member((), adapter)], options)
    elif isinstance(model, nn.Module):
        return adapt_module(model, find_members(model, _families(), options), options)
    else:
        raise ValueError(
            f"{type(model).__name__} is not a detector of a known family ({FAMILIES.choices()}); "
            "give a module or a function that returns boxes, labels and scores (docs/models.md)"
        )
    if options.processor is not None and not hasattr(adapter, "processor"):
        warn_ignored("the processor", "this model prepares its own input")
    return adapter


def _unwrapped(model: Any) -> Any:
    """Drop the wrappers of torch.compile and of data parallelism, unless they carry hooks."""
    while isinstance(model, nn.Module) and not (model._forward_hooks or model._forward_pre_hooks):
        is_parallel = type(model) in (nn.DataParallel, nn.parallel.DistributedDataParallel)
        inner = model.module if is_parallel else dict(model.named_children()).get("_orig_mod")
        if inner is None:
            break
        model = inner
    return model
