"""A safetensors file of weights, with the class names, the resize and the defenses in its metadata."""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import msgspec
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from robust_det.core.files import replacing
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.family import Family, Names
from robust_det.detectors.heads import Relabelling

STOCK_EPS = 1e-5
_LARGE_VARIANCE = 1024.0  # beside which float32 cannot hold the eps


class WeightsInfo(msgspec.Struct):
    """The metadata stored with the weights. Each field is one entry, as JSON."""

    classes: list[str | None] | None = None
    resize: dict[str, int | dict[str, int] | None] | None = None
    defenses: list[str] = []  # those that the weights were trained behind

    @classmethod
    def of(cls, adapter: Adapter, defenses: Iterable[str] = ()) -> "WeightsInfo":
        resize = adapter.resizing if isinstance(adapter, Family) else None
        return cls(adapter.classes, resize, list(defenses))


def norms_without_eps(model: nn.Module) -> dict[str, FrozenBatchNorm2d]:
    """Find the frozen batch norms that run with eps 0, as under torchvision's first COCO weights."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, FrozenBatchNorm2d) and not module.eps
    }


def for_any_eps(state: Mapping[str, Tensor], norms: Iterable[str]) -> dict[str, Tensor]:
    """Rescale these frozen batch norms, which run with the stock eps, so that no eps matters.

    A state dict cannot hold the eps, and the model that it is loaded into may have either.
    """
    state = dict(state)
    for name in norms:
        weight = state[f"{name}.weight"]
        variance = state[f"{name}.running_var"]
        state[f"{name}.weight"] = weight * (_LARGE_VARIANCE / (variance + STOCK_EPS)).sqrt()
        state[f"{name}.running_var"] = torch.full_like(variance, _LARGE_VARIANCE)
    return state


def is_safetensors(weights: object) -> bool:
    return str(weights).lower().endswith(".safetensors")


def write_safetensors(path: Path, state: Mapping[str, Tensor], info: WeightsInfo) -> None:
    """Save the weights. Tied ones are stored under each of their names, as `load_state_dict` expects."""
    tensors = {name: tensor.contiguous().clone() for name, tensor in state.items()}
    metadata = {name: json.dumps(value) for name, value in msgspec.structs.asdict(info).items()}
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, metadata | {"format": "pt"}))


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], WeightsInfo]:
    info = read_info(path)
    return safetensors.torch.load_file(path), info


def read_info(path: Path) -> WeightsInfo:
    if not path.is_file():
        raise FileNotFoundError(
            f"there is no weights file {path}; check the path given as --weights"
        )
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise ValueError(
            f"{path} is damaged, or is not a safetensors file ({error}); copy it again"
        ) from error
    try:
        names = metadata.keys() & WeightsInfo.__struct_fields__
        return msgspec.convert({name: json.loads(metadata[name]) for name in names}, WeightsInfo)
    except ValueError as error:
        raise ValueError(
            f"cannot read the `classes`, `resize` or `defenses` in the metadata of {path} ({error}); "
            "save it without them, and give --classes"
        ) from error


def fill(path: Path, adapt: Callable[[Names | None], Adapter]) -> tuple[object, Names | None]:
    """Load the file into a model that was built without it. Returns what `Family.load` does."""
    state, info = read_safetensors(path)
    adapter = adapt(info.classes)
    count = adapter.labels.stop
    try:
        if info.classes and len(info.classes) != count:
            unknown = [None] * len(info.classes)
            replace_head(adapter, Relabelling(info.classes, unknown, count, adapter.labels))
        _load_state(adapter, state)
        if info != WeightsInfo():  # the file is from `train`, which gave every norm the stock eps
            for norm in norms_without_eps(adapter.model).values():
                norm.eps = STOCK_EPS
    except (RuntimeError, ValueError) as error:
        cause = str(error).splitlines()[:2][-1].strip()[:160]
        raise ValueError(
            f"{path} does not fit this model ({cause}). Give the --model that it was trained "
            "from; for a folder that save_pretrained wrote, give the folder as --model."
        ) from error
    model = adapter.resized(info.resize or {}) if isinstance(adapter, Family) else adapter
    return model, info.classes


def replace_head(adapter: Adapter, change: Relabelling) -> None:
    try:
        if not isinstance(adapter, Family):
            raise NotImplementedError
        adapter.replace_head(change)
    except NotImplementedError:
        classes = [name for name in change.names if name]
        raise ValueError(
            f"this model's head cannot be replaced; build it for the {len(classes)} classes "
            f"{', '.join(classes[:20])}, or pair them with its own by --label-map"
        ) from None
    adapter.rename(change.names)


def _load_state(adapter: Adapter, state: dict[str, Tensor]) -> None:
    """Load a state dict in which a tied weight may have only one of its names, as other tools save it."""
    weights = adapter.model.state_dict(keep_vars=True)
    stored = {id(weights[name]): tensor for name, tensor in state.items() if name in weights}
    tied = {name: stored[id(weight)] for name, weight in weights.items() if id(weight) in stored}
    adapter.model.load_state_dict(tied | state)
