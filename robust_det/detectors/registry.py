"""From a name, a file or a module to its adapter."""

import copy
import inspect
import warnings
from functools import partial
from pathlib import Path

from torch import nn

from robust_det.core.registry import FAMILIES, did_you_mean
from robust_det.core.specs import describe, is_reference, resolve_reference
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.family import Family, ModelInfo, Names, Options, Weights, warn_ignored
from robust_det.detectors.trained import fill, is_safetensors


def list_models() -> list[ModelInfo]:
    """The detectors that can be named, those that need no extra first. Nothing is downloaded.

    Examples:
        >>> list_models()[0]
        ModelInfo(name='fasterrcnn_mobilenet_v3_large_320_fpn', library='torchvision', published_ap=22.8)
    """
    listed = [(family.needs, info) for family in _families() for info in family.listed()]
    listed.sort(key=lambda pair: (pair[0], pair[1].name.lower()))
    return [info for _, info in listed]


def needs(model: ModelInfo) -> str:
    """What to install before a model can be used, in words; empty if nothing.

    Args:
        model: one of `list_models()`.

    Examples:
        >>> needs(ModelInfo("hustvl/yolos-tiny", "transformers", None))
        'the hf extra'
    """
    return next(family.needs for family in _families() if model.name in family.names)


def load_adapter(
    model: object,
    weights: Weights = "DEFAULT",
    min_size: int | None = None,
    max_size: int | None = None,
    classes: Names | None = None,
    **own: str,
) -> Adapter:
    """The adapter of a model. Nothing that is passed in changes.

    Args:
        model: a name, a path, `module:factory`, a module, `(module, processor)` or an `Adapter`.
        weights: with a name: a release, a checkpoint file, or None for random weights.
        min_size: the shorter side that images are resized to, in place of the model's own.
        max_size: the most that the longer side may then have.
        classes: a name for each label, in place of the model's own.
        own: what only some families take: `prompt`, `onnx_input`, `onnx_output`.

    Examples:
        >>> load_adapter("ssdlite320_mobilenet_v3_large", weights=None).labels
        range(1, 91)
    """
    for option, size in (("min_size", min_size), ("max_size", max_size)):
        if size is not None and size < 1:
            raise ValueError(f"{option} must be a positive number of pixels, not {size}")
    stored_names = None
    if isinstance(model, str | Path):
        model, stored_names = _load(str(model), weights)
    elif weights != "DEFAULT":
        raise ValueError(
            "weights go with a model's name; load them into your module before passing it"
        )
    adapter = _adapt(model, min_size, max_size, classes, **own)
    if idle := own.keys() - getattr(adapter, "takes", ()):
        raise ValueError(f"this kind of model takes no --{min(idle).replace('_', '-')}; drop it")
    if names := classes or stored_names:
        known, adapter = stored_names or adapter.classes, copy.copy(adapter)
        adapter.classes = names_by_label(names, adapter)
        _warn_of_moved(known or (), adapter.classes)
    return adapter


def title_of(model: object, adapter: Adapter) -> str:
    """What reports call the model that was given."""
    if isinstance(model, str | Path):
        return str(model)
    return (isinstance(adapter, Family) and adapter.title) or describe(type(model))


def names_by_label(names: Names, adapter: Adapter) -> list[str | None]:
    """A name for every label. Label 0 may go without one only where it is no class."""
    count = adapter.labels.stop
    if isinstance(names, str):
        raise ValueError(f"classes must be a list of {count} names, not the one text {names!r}")
    if len(names) == count:
        return list(names)
    zero_is_free = (
        adapter.first_label > 0
        or getattr(adapter, "may_skip_zero", False)
        or (adapter.classes is not None and _is_background(adapter.classes[0]))
    )
    if zero_is_free and len(names) == count - 1 and not _is_background(names[0]):
        return [None, *names]
    mend = f"or of {count - 1} without the background" if zero_is_free else "from label 0 on"
    raise ValueError(
        f"{len(names)} class names for a model with {count} outputs; give a list of {count}, {mend}"
    )


def _warn_of_moved(known: Names, given: Names) -> None:
    """Other names may be synonyms, but a known name on another label is likely a slip."""
    for label, (old, new) in enumerate(zip(known, given, strict=False)):
        if len(known) == len(given) and new and new != old and new in known:
            warnings.warn(
                f"the classes that were given call label {label} {new!r}, but the model calls it "
                f"{old!r} and has {new!r} as label {known.index(new)}. Drop --classes, unless the "
                "model's own names are wrong.",
                stacklevel=4,
            )
            return


def _is_background(name: str | None) -> bool:
    return name is None or str(name).strip("_").lower() in ("background", "bg", "n/a")


def _families() -> list[type[Family]]:
    return sorted(FAMILIES.values(), key=lambda family: -family.priority)


def _load(name: str, weights: Weights) -> tuple[object, Names | None]:
    shaped_by_file = any(
        name in each.names for each in _families() if each.library == "torchvision"
    )
    if is_safetensors(weights) and not shaped_by_file and not name.lower().endswith(".onnx"):
        start, names = _load(name, None if name.endswith(".yaml") else "DEFAULT")
        filled, stored = fill(Path(str(weights)).expanduser(), partial(_adapt, start, None, None))
        return filled, stored or names
    if is_reference(name):
        if weights != "DEFAULT":
            raise ValueError(f"{name} brings its own weights; drop --weights, or give .safetensors")
        found = resolve_reference(name)
        return found if _needs_an_argument(found) else found(), None
    for family in _families():
        if family.loads(name, weights):
            return family.load(name, weights)
    if Path(name).is_file():
        raise ValueError(
            f"{name} is a file; name its architecture with --model and give it with --weights"
        )
    hint = did_you_mean(name, [info.name for info in list_models()], likeness=0.4)
    raise ValueError(f"unknown model {name!r}.{hint} `robust-det models` lists the names.")


def _needs_an_argument(function: object) -> bool:
    """Then it is no factory, but a model that takes an image."""
    if isinstance(function, type) or not callable(function):
        return False
    first = next(iter(inspect.signature(function).parameters.values()), None)
    return first is not None and first.default is first.empty and first.kind < first.VAR_POSITIONAL


def _adapt(
    model: object, min_size: int | None, max_size: int | None, classes: Names | None, **own: str
) -> Adapter:
    if isinstance(model, Adapter):
        if min_size or max_size:
            raise ValueError("an Adapter does its own resizing; drop min_size and max_size")
        return model
    model, processor = model if isinstance(model, tuple) and len(model) == 2 else (model, None)
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    family = next((each for each in _families() if each.adapts(model)), None)
    if family is None:
        raise ValueError(
            f"{type(model).__name__} is not a detector of a known family ({FAMILIES.choices()}); "
            "wrap it in a robust_det.Adapter, or use RobustDetector.from_function (docs/models.md)"
        )
    adapter = family(model, Options(min_size, max_size, classes, processor, **own))  # type: ignore[arg-type]
    if processor is not None and not hasattr(adapter, "processor"):
        warn_ignored("the processor", "this model prepares its own input")
    return adapter
