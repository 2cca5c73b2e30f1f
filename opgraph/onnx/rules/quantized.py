"""QuantizeLinear, DequantizeLinear, and the ops that hold both around a float op."""

from __future__ import annotations

from typing import Literal

import numpy as np

from opgraph.errors import Error
from opgraph.onnx.builder import Builder
from opgraph.onnx.grids import dequantized, quantized, read_grid
from opgraph.onnx.model import dtype_name
from opgraph.onnx.rules import layers, moves, pointwise
from opgraph.onnx.signatures import Ints, Rule
from opgraph.onnx.tensors import Known, Tensor
from opgraph.types import FLOATS


def _quantize(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: Literal[0] = 0,
    output_dtype: int = 0,
    precision: Literal[0, 1] = 0,
    saturate: Literal[1] = 1,
) -> Tensor:
    dtype = zero_point.dtype if zero_point else dtype_name(output_dtype) if output_dtype else "u8"
    return quantized(b, x, read_grid(b, x, scale, zero_point, axis), dtype)


def _dequantize(
    b: Builder,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: Literal[0] = 0,
    output_dtype: int = 0,
) -> Tensor:
    if (dtype := dtype_name(output_dtype) if output_dtype else scale.dtype) not in FLOATS:
        raise Error(f"gives {dtype}, which is not supported")
    return dequantized(b, x, read_grid(b, x, scale, zero_point, axis), dtype)


def _real(b: Builder, x: Tensor, scale: Tensor | None, zero_point: Tensor | None, axis: int = 1) -> Tensor:
    return dequantized(b, x, read_grid(b, x, scale, zero_point, axis))


def _stored(b: Builder, y: Tensor, scale: Tensor, zero_point: Tensor | None, like: Tensor) -> Tensor:
    return quantized(b, y, read_grid(b, y, scale, zero_point, -1), (zero_point or like).dtype)


def _bias(b: Builder, bias: Tensor | None, *scales: Tensor, gain: float = 1) -> Tensor | None:
    """An i32 bias, which counts in the products of the operands' scales."""
    if bias is None:
        return None
    x_scale, w_scale = (b.constant(scale, "the scale").astype(np.float64).ravel() for scale in scales)
    scale = gain * x_scale * w_scale
    if isinstance(bias, Known):
        return Known((bias.array * scale).astype(np.float32), bias.name)
    return _real(b, bias, Known(scale.astype(np.float32)), None, -1)


def _conv(
    b: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: layers.AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    operands = _real(b, x, x_scale, x_zero), _real(b, w, w_scale, w_zero, 0), _bias(b, bias, x_scale, w_scale)
    y = layers.conv(
        b,
        *operands,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _stored(b, y, y_scale, y_zero, x)


def _matmul(
    b: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    y = layers.matmul(b, _real(b, x, x_scale, x_zero, -2), _real(b, w, w_scale, w_zero, -1))
    return quantized(b, y, read_grid(b, y, y_scale, y_zero, -2), y_zero.dtype)


def _gemm(
    b: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    bias: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    operands = _real(b, x, x_scale, x_zero), _real(b, w, w_scale, w_zero, 0 if transB else 1)
    bias = _bias(b, bias, x_scale, w_scale, gain=alpha)
    y = layers.gemm(b, *operands, bias, alpha=alpha, transA=transA, transB=transB)
    return _stored(b, y, y_scale, y_zero, x) if y_scale else y


def _binary(op: str) -> Rule:
    def rule(
        b: Builder,
        x: Tensor,
        x_scale: Tensor,
        x_zero: Tensor | None = None,
        other: Tensor | None = None,
        other_scale: Tensor | None = None,
        other_zero: Tensor | None = None,
        y_scale: Tensor | None = None,
        y_zero: Tensor | None = None,
    ) -> Tensor:
        if not (other and other_scale and y_scale):
            raise Error("lacks an operand or a scale")
        y = pointwise.binary(b, op, _real(b, x, x_scale, x_zero), _real(b, other, other_scale, other_zero))
        return _stored(b, y, y_scale, y_zero, x)

    return rule


def _around(
    b: Builder, x: Tensor, grids: tuple[Tensor | None, ...], rule: Rule, channels_last: int = 0
) -> Tensor:
    """Microsoft's ops of one operand: `grids` is its scale and zero point, then those of the result."""
    x_scale, x_zero, y_scale, y_zero = (*grids, None, None, None, None)[:4]
    if not (x_scale and y_scale):
        raise Error("lacks a scale")
    real, rank = _real(b, x, x_scale, x_zero), b.rank(x)
    if not channels_last:
        return _stored(b, rule(real), y_scale, y_zero, x)
    y = rule(b.transposed(real, (0, rank - 1, *range(1, rank - 1))))
    return _stored(b, b.transposed(y, (0, *range(2, rank), 1)), y_scale, y_zero, x)


def _average_pool(
    b: Builder,
    x: Tensor,
    *grids: Tensor | None,
    kernel_shape: Ints,
    auto_pad: layers.AutoPad = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    def pool(real: Tensor) -> Tensor:
        return layers.average_pool(
            b,
            real,
            kernel_shape=kernel_shape,
            auto_pad=auto_pad,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            pads=pads,
            strides=strides,
        )

    return _around(b, x, grids, pool, channels_last)


def _global_average_pool(b: Builder, x: Tensor, *grids: Tensor | None, channels_last: int = 0) -> Tensor:
    return _around(b, x, grids, lambda real: layers.global_average_pool(b, real), channels_last)


def _softmax(b: Builder, x: Tensor, *grids: Tensor | None, opset: int, axis: int = -1) -> Tensor:
    return _around(b, x, grids, lambda real: layers.softmax(b, real, axis, opset))


def _sigmoid(b: Builder, x: Tensor, *grids: Tensor | None) -> Tensor:
    return _around(b, x, grids, lambda real: pointwise.unary(b, "sigmoid", real))


def _leaky_relu(b: Builder, x: Tensor, *grids: Tensor | None, alpha: float = 0.01) -> Tensor:
    return _around(b, x, grids, lambda real: pointwise.leaky_relu(b, real, alpha=alpha))


def _concat(b: Builder, y_scale: Tensor, y_zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    parts = [_real(b, x, scale, zero) for x, scale, zero in zip(*[iter(triples)] * 3, strict=True)]
    return _stored(b, moves.concat(b, *parts, axis=axis), y_scale, y_zero, y_zero)


RULES: dict[str, Rule] = {
    "DequantizeLinear": _dequantize,
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
    "QuantizeLinear": _quantize,
    "com.microsoft.DequantizeLinear": _dequantize,
    "com.microsoft.QGemm": _gemm,
    "com.microsoft.QLinearAdd": _binary("add"),
    "com.microsoft.QLinearAveragePool": _average_pool,
    "com.microsoft.QLinearConcat": _concat,
    "com.microsoft.QLinearGlobalAveragePool": _global_average_pool,
    "com.microsoft.QLinearLeakyRelu": _leaky_relu,
    "com.microsoft.QLinearMul": _binary("mul"),
    "com.microsoft.QLinearSigmoid": _sigmoid,
    "com.microsoft.QLinearSoftmax": _softmax,
    "com.microsoft.QuantizeLinear": _quantize,
}
