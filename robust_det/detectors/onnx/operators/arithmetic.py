"""Elementwise operators, activations and reductions."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import torch
from onnx.helper import tensor_dtype_to_np_dtype
from torch import Tensor
from torch.nn import functional as F

from robust_det.defenses.resemblance import with_gradient_of
from robust_det.detectors.onnx.operators.table import OPERATORS, Operator, from_array, operator

_SAME_IN_TORCH: dict[str, Callable] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "And": torch.logical_and,
    "Atan": torch.atan,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseNot": torch.bitwise_not,
    "BitwiseOr": torch.bitwise_or,
    "Ceil": torch.ceil,
    "Cos": torch.cos,
    "Elu": F.elu,
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expm1": torch.expm1,
    "Floor": torch.floor,
    "Gelu": F.gelu,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSwish": F.hardswish,
    "IsNaN": torch.isnan,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "MatMul": torch.matmul,
    "Mish": F.mish,
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Softplus": F.softplus,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Tan": torch.tan,
    "Tanh": torch.tanh,
    "Where": torch.where,
    "Xor": torch.logical_xor,
}
OPERATORS.update({name: Operator(function) for name, function in _SAME_IN_TORCH.items()})


@operator("Clip", tensors=1)
def clip(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)


@operator("Div")
def divide(x: Tensor, y: Tensor) -> Tensor:
    return x.div(y, rounding_mode=None if x.is_floating_point() else "trunc")


@operator("Mod")
def remainder(x: Tensor, y: Tensor, fmod: int = 0) -> Tensor:
    return x.fmod(y) if fmod else x.remainder(y)


@operator("Pow")
def power(x: Tensor, y: Tensor) -> Tensor:
    return x.pow(y).to(x.dtype)


@operator("Max")
def maximum(*inputs: Tensor) -> Tensor:
    return reduce(torch.maximum, inputs)


@operator("Min")
def minimum(*inputs: Tensor) -> Tensor:
    return reduce(torch.minimum, inputs)


@operator("Sum")
def total(*inputs: Tensor) -> Tensor:
    return reduce(torch.add, inputs)


@operator("Round")
def round_straight_through(x: Tensor) -> Tensor:
    return with_gradient_of(x.round(), x)


@operator("IsInf")
def is_infinite(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@operator("Cast")
def cast(x: Tensor, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """Change the type. `saturate` and `round_mode` concern only 8-bit floats, which are refused."""
    return cast_like(x, from_array(np.empty(0, tensor_dtype_to_np_dtype(to))))


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if x.is_floating_point() and like.dtype in (torch.uint8, torch.int8):
        return with_gradient_of(
            x.trunc(), x
        )  # pixels or levels, which stay floats for their gradient
    return x.to(like.dtype)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@operator("Swish")
def swish(x: Tensor, alpha: float = 1) -> Tensor:
    return F.silu(x) if alpha == 1 else x * (alpha * x).sigmoid()


@operator("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, x * slope, x)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


def _softmax(function: Callable, x: Tensor, axis: int | None = None, *, opset: int) -> Tensor:
    if opset >= 13:
        return function(x, -1 if axis is None else axis)
    # Older opsets treat all axes from this one on as one.
    return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)


OPERATORS["Softmax"] = Operator(partial(_softmax, torch.softmax))
OPERATORS["LogSoftmax"] = Operator(partial(_softmax, torch.log_softmax))


@operator("Einsum")
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *inputs)


@operator("CumSum", tensors=1)
def cumulative_sum(
    x: Tensor, axis: int | list[int], exclusive: int = 0, reverse: int = 0
) -> Tensor:
    axis = np.ravel(axis).item()
    sums = x.flip(axis).cumsum(axis).flip(axis) if reverse else x.cumsum(axis)
    return (sums - x if exclusive else sums).to(x.dtype)


def _reduce(
    function: Callable,
    of_nothing: float,
    x: Tensor,
    axes: list[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    """Reduce over the axes, or over all if none are given. `of_nothing` is the result for no values."""
    if not axes and noop_with_empty_axes:
        return function(x[None], [0], False).to(x.dtype)
    axes = axes or list(range(x.ndim))
    if x.numel():
        return function(x, axes, bool(keepdims)).to(x.dtype)
    result = x.sum(axes, bool(keepdims)) + of_nothing
    return result > 0 if x.dtype == torch.bool else result.to(x.dtype)


def _product(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x if keepdims else x.squeeze(axes)


def _length(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    return torch.linalg.vector_norm(x, 2, axes, keepdims)


_REDUCTIONS: dict[str, tuple[Callable, float]] = {
    "ReduceL2": (_length, 0),
    "ReduceMax": (torch.amax, -math.inf),
    "ReduceMean": (torch.mean, 0),
    "ReduceMin": (torch.amin, math.inf),
    "ReduceProd": (_product, 1),
    "ReduceSum": (torch.sum, 0),
}
OPERATORS.update(
    {name: Operator(partial(_reduce, *rule), tensors=1) for name, rule in _REDUCTIONS.items()}
)


def _position(
    function: Callable, x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
    return function(x, axis, bool(keepdims))


OPERATORS["ArgMax"] = Operator(partial(_position, torch.argmax))
OPERATORS["ArgMin"] = Operator(partial(_position, torch.argmin))
