"""Quantised operators in all three of ONNX Runtime's forms: QDQ, QOperator and dynamic.

Their integer levels are kept in floats, which carry a gradient. Each operator on levels is its float
operator between a dequantisation and a quantisation.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Unpack

import numpy as np
import torch
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype
from torch import Tensor

from robust_det.detectors.onnx.operators import indexing, layers
from robust_det.detectors.onnx.operators.table import OPERATORS, Operator, from_array, operator


@operator("QuantizeLinear")
def quantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
    rounds: int = 1,
) -> Tensor:
    """Return the levels, with the gradient of the identity through rounding and saturation.

    `rounds` is not ONNX's. It is turned off where rounding would hide the scores.
    """
    if zero is None:
        dtype = tensor_dtype_to_np_dtype(output_dtype or TensorProto.UINT8)
        zero = from_array(np.zeros((), dtype)).to(x.device)
    limits = torch.iinfo(zero.dtype)
    if zero.numel() == 1 and zero.item() == limits.min:
        # Quantisers drop a ReLU or ReLU6 that such a range repeats, and its gradient must stay.
        is_relu6 = abs(scale.max().item() * (limits.max - limits.min) - 6) < 1e-3
        x = x.clamp(0, 6) if is_relu6 else x.relu()
    steps = x / _spread(scale, x, axis, block_size)
    if rounds:
        steps.detach().round_()
    levels = steps.add_(_spread(zero, x, axis, block_size))
    levels.detach().clamp_(limits.min, limits.max)
    return levels


@operator("DequantizeLinear")
def dequantise(
    levels: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    return _centred(levels, zero, axis, block_size) * _spread(scale, levels, axis, block_size)


def _centred(levels: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    if zero is None:
        return levels.float()
    return levels.float() - _spread(zero, levels, axis, block_size)


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Shape a scale or zero point to broadcast over `x`. It is for a tensor, an axis or blocks."""
    parameter = parameter.float()
    if parameter.numel() == 1:
        return parameter.reshape(())
    if block_size:
        return parameter.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return parameter.view(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


@operator("DynamicQuantizeLinear")
def quantise_dynamically(x: Tensor, rounds: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    """Return the levels, scale and zero point. The range is a constant in the gradient."""
    low = x.detach().amin().clamp(max=0)
    span = x.detach().amax().clamp(min=0) - low
    scale = torch.where(span > 0, span / 255, 1)
    zero = (-low / scale).round().byte()
    return quantise(x, scale, zero, rounds=rounds), scale, zero


@operator("ConvInteger")
def convolve_levels(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    **attributes: Unpack[layers.WindowAttributes],
) -> Tensor:
    return layers.convolve(_centred(x, x_zero, 1), _centred(weight, weight_zero, 0), **attributes)


@operator("MatMulInteger")
def multiply_levels(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return _centred(a, a_zero, -2) @ _centred(b, b_zero, -1)


def _dequantised(triples: Sequence[Tensor]) -> list[Tensor]:
    """Dequantise each run of levels, scale and zero point. Only a matrix's columns may differ in those."""
    starts = range(0, len(triples), 3)
    return [dequantise(*triples[start : start + 3], axis=-1) for start in starts]  # type: ignore[arg-type, misc]


def _on_levels(
    function: Callable,
    *inputs: Tensor,
    rounds: int = 1,
    channels_last: int = 0,
    **attributes: object,
) -> Tensor:
    """Run a float operator on quantised inputs. The last two are its output's scale and zero point."""
    if channels_last:
        raise ValueError(
            "the graph was optimised for one processor; give the file from before that"
        )
    *triples, scale, zero = inputs
    return quantise(function(*_dequantised(triples), **attributes), scale, zero, rounds=rounds)


for _name in (
    "Add",
    "AveragePool",
    "GlobalAveragePool",
    "LeakyRelu",
    "MatMul",
    "Mul",
    "Sigmoid",
    "Softmax",
):
    OPERATORS[f"QLinear{_name}"] = Operator(partial(_on_levels, OPERATORS[_name].function))


@operator("QLinearConcat")
def concatenate_levels(
    scale: Tensor, zero: Tensor, *triples: Tensor, axis: int, rounds: int = 1
) -> Tensor:
    return _on_levels(indexing.concatenate, *triples, scale, zero, axis=axis, rounds=rounds)


@operator("QLinearWhere")
def choose_levels(condition: Tensor, *inputs: Tensor, rounds: int = 1) -> Tensor:
    return _on_levels(partial(torch.where, condition), *inputs, rounds=rounds)


@operator("QLinearConv")
def convolve_quantised(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    rounds: int = 1,
    **attributes: Unpack[layers.WindowAttributes],
) -> Tensor:
    weight = dequantise(weight, x_scale * weight_scale, weight_zero, axis=0)
    bias = None if bias is None else bias * x_scale * weight_scale
    result = layers.convolve(_centred(x, x_zero, 1), weight, bias, **attributes)
    return quantise(result, scale, zero, rounds=rounds)


@operator("QGemm")
def linear_quantised(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    rounds: int = 1,
) -> Tensor:
    sums = multiply_levels(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    result = (sums if bias is None else sums + bias) * (alpha * a_scale * b_scale)
    return result if scale is None else quantise(result, scale, zero, rounds=rounds)
