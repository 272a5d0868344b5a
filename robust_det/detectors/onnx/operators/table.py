"""The table from an ONNX operator's name to a torch function.

A function takes the node's inputs by position, with None for one that is left out, and its
attributes by name. Where a newer opset turned an attribute into an input, one parameter takes
both. An attribute that the function does not know is an error, so none is dropped. It returns a
tuple for several outputs, and a list for an ONNX sequence.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

Value = Tensor | list[Tensor]
Function = TypeVar("Function", bound=Callable)


class Operator(NamedTuple):
    """A function, and how many of its inputs are tensors. The rest, such as axes, are Python numbers."""

    function: Callable
    tensors: int | None = None


OPERATORS: dict[str, Operator] = {}


def operator(name: str, tensors: int | None = None) -> Callable[[Function], Function]:
    """Enter a function in the table."""

    def enter(function: Function) -> Function:
        OPERATORS[name] = Operator(function, tensors)
        return function

    return enter


def from_array(array: np.ndarray) -> Tensor:
    """Copy an array to a tensor on the CPU. Half precision becomes float32, in which gradients are taken."""
    if array.dtype.isbuiltin != 1:  # such as 4-bit integers and 8-bit floats
        raise ValueError(f"its number format {array.dtype} cannot be converted")
    return torch.from_numpy(array.astype(np.float32 if array.dtype == np.float16 else array.dtype))
