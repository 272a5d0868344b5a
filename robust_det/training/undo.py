"""Puts a model back as it was when its training is refused, fails or is interrupted."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from robust_det.core.fingerprint import Contents
from robust_det.detectors.adapter import Adapter


def copy_of_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}


@contextmanager
def undone_by_errors(adapter: Adapter) -> Iterator[None]:
    """Restore the weights, the head and the class names if the block raises anything."""
    weights = copy_of_weights(adapter.model)
    saved_tables = [(table, table.copy()) for table in _attribute_tables(adapter)]
    try:
        yield
    except BaseException:
        for table, contents in saved_tables:
            table.clear()
            table.update(contents)
        adapter.model.load_state_dict(weights)
        raise


def _attribute_tables(adapter: Adapter) -> Iterator[dict]:
    """Yield each dict that a new head may change: attributes, parameters and transformers' configs."""
    for _, item in Contents({"adapter": adapter}).items:
        if isinstance(item, nn.Module | Adapter) or hasattr(type(item), "id2label"):
            yield vars(item)
            yield from (value for value in vars(item).values() if isinstance(value, dict))
