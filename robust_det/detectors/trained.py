"""A safetensors file of weights, with the class names and the resize in its metadata."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from robust_det.core.files import replacing
from robust_det.detectors.adapter import Adapter
from robust_det.detectors.family import Family, Names
from robust_det.detectors.heads import Relabelling


class Card(msgspec.Struct):
    """What the tensors do not say. Each field is one entry of the metadata, as JSON."""

    classes: list[str | None] | None = None
    resize: dict[str, int | dict[str, int] | None] | None = None

    @classmethod
    def of(cls, adapter: Adapter) -> "Card":
        return cls(adapter.classes, adapter.resizing if isinstance(adapter, Family) else None)


def is_safetensors(weights: object) -> bool:
    return str(weights).lower().endswith(".safetensors")


def write_safetensors(path: Path, state: Mapping[str, Tensor], card: Card) -> None:
    """Tied weights are stored under each of their names, which `load_state_dict` expects."""
    tensors = {name: tensor.contiguous().clone() for name, tensor in state.items()}
    metadata = {name: json.dumps(value) for name, value in msgspec.structs.asdict(card).items()}
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, metadata | {"format": "pt"}))


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], Card]:
    if not path.is_file():
        raise FileNotFoundError(
            f"there is no weights file {path}; check the path given as --weights"
        )
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (no dict)
    except SafetensorError as error:
        raise ValueError(
            f"{path} is damaged, or is no safetensors file ({error}); copy it again"
        ) from error
    try:
        ours = metadata.keys() & Card.__struct_fields__
        return state, msgspec.convert({name: json.loads(metadata[name]) for name in ours}, Card)
    except ValueError as error:
        raise ValueError(
            f"cannot read the `classes` or `resize` in the metadata of {path} ({error}); "
            "save it without them, and give --classes"
        ) from error


def fill(path: Path, adapt: Callable[[Names | None], Adapter]) -> tuple[object, Names | None]:
    """Load the file into a model that was built without it. Returns what `Family.load` does."""
    state, card = read_safetensors(path)
    adapter = adapt(card.classes)
    count = adapter.labels.stop
    try:
        if card.classes and len(card.classes) != count:
            unknown = [None] * len(card.classes)
            replace_head(adapter, Relabelling(card.classes, unknown, count, adapter.labels))
        _load_state(adapter, state)
    except (RuntimeError, ValueError) as error:
        cause = str(error).splitlines()[:2][-1].strip()[:160]
        raise ValueError(
            f"{path} does not fit this model ({cause}). Give the --model that it was trained "
            "from; for a folder that save_pretrained wrote, give the folder as --model."
        ) from error
    model = adapter.resized(card.resize or {}) if isinstance(adapter, Family) else adapter
    return model, card.classes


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
    adapter.classes = list(change.names)
    if "_count" in vars(adapter):
        adapter._count = len(change.names)


def _load_state(adapter: Adapter, state: dict[str, Tensor]) -> None:
    """Other tools store a tied weight under one of its names."""
    own = adapter.model.state_dict(keep_vars=True)
    stored = {id(own[name]): tensor for name, tensor in state.items() if name in own}
    tied = {name: stored[id(each)] for name, each in own.items() if id(each) in stored}
    adapter.model.load_state_dict(tied | state)
