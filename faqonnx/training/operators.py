"""ONNX operators in torch. Eight-bit codes are floats here, and rounding passes gradients straight through."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

Maybe = Tensor | None


@dataclass(frozen=True)
class Context:
    """What an operator knows beside its inputs."""

    attributes: dict[str, Any]
    opset: int
    outputs: int
    code_range: tuple[int, int]  # of a quantized output

    def __call__(self, name: str, default: Any = None) -> Any:
        value = self.attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def given(self, tensor: Maybe, name: str, default: Any = None) -> Any:
        """An argument that is an input in later opsets and an attribute in earlier ones."""
        return self(name, default) if tensor is None else tensor.tolist()


def straight_through(value: Tensor, rounded: Tensor) -> Tensor:
    """`rounded` going forward, with the gradient of `value`."""
    return rounded.detach() + (value - value.detach())


def quantize(x: Tensor, scale: Tensor, zero: Maybe, code_range: tuple[int, int]) -> Tensor:
    low, high = code_range
    if zero is not None and zero.numel() > 1:
        return (straight_through(x / scale, (x / scale).round()) + zero).clamp(low, high)
    shift = 0.0 if zero is None else float(zero.detach())
    codes = functional.hardtanh(x / scale, low - shift, high - shift)
    codes.data.round_()  # unseen by autograd, and quicker than `straight_through` on large activations
    return codes + shift if shift else codes


def dequantize(codes: Tensor, scale: Tensor | float, zero: Maybe) -> Tensor:
    return (codes if zero is None or not zero.any() else codes - zero) * scale


def _along(values: Any, like: Tensor, axis: int, block: int = 0) -> Any:
    """Scales or zero points, shaped to broadcast."""
    if values is None or values.numel() == 1:
        return None if values is None else values.reshape(())
    if block:
        return values.repeat_interleave(block, axis).narrow(axis, 0, like.shape[axis])
    return values.reshape(-1, *[1] * (like.ndim - 1 - axis % like.ndim))


def _grid(on: Context, x: Tensor, scale: Tensor, zero: Maybe) -> tuple[Tensor, Maybe]:
    axis, block = on("axis", 1), on("block_size", 0)
    return _along(scale, x, axis, block), _along(zero, x, axis, block)


def _dynamic_quantize(_: Context, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.detach().min().clamp(max=0), x.detach().max().clamp(min=0)
    scale = torch.where(high > low, (high - low) / 255, 1.0)
    zero = (-low / scale).round().clamp(0, 255)
    return quantize(x, scale, zero, (0, 255)), scale, zero


def _pads(on: Context, x: Tensor, kernel: list[int]) -> tuple[list[int], list[int]]:
    rank = len(kernel)
    if not on("auto_pad", "").startswith("SAME"):
        pads = on("pads", [0] * 2 * rank)
        return pads[:rank], pads[rank:]
    geometry = zip(x.shape[2:], kernel, on("strides", [1] * rank), on("dilations", [1] * rank), strict=True)
    totals = [max((-(-size // step) - 1) * step + (taps - 1) * gap + 1 - size, 0) for size, taps, step, gap in geometry]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (less, more) if on("auto_pad") == "SAME_UPPER" else (more, less)


def _padded(x: Tensor, before: list[int], after: list[int], value: float = 0, mode: str = "constant") -> Tensor:
    amounts = [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair]
    return functional.pad(x, amounts, mode, value if mode == "constant" else None) if any(amounts) else x


def _conv(on: Context, x: Tensor, weights: Tensor, bias: Maybe = None) -> Tensor:
    before, after = _pads(on, x, list(weights.shape[2:]))
    x, before = (x, before) if before == after else (_padded(x, before, after), [0] * len(before))
    x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x  # about twice as fast on a CPU
    convolve = getattr(functional, f"conv{x.ndim - 2}d")
    return convolve(x, weights, bias, on("strides", 1), before, on("dilations", 1), on("group", 1))


def _conv_transpose(on: Context, x: Tensor, weights: Tensor, bias: Maybe = None) -> Tensor:
    rank = x.ndim - 2
    convolve = getattr(functional, f"conv_transpose{rank}d")
    full = convolve(x, weights, None, on("strides", 1), 0, 0, on("group", 1), on("dilations", 1))
    pads = on("pads", [0] * 2 * rank)
    after = [extra - pad for extra, pad in zip(on("output_padding", [0] * rank), pads[rank:], strict=True)]
    y = _padded(full, [-pad for pad in pads[:rank]], after)
    return y if bias is None else y + _along(bias, y, 1)


def _gemm(on: Context, a: Tensor, b: Tensor, c: Maybe = None) -> Tensor:
    y = (a.T if on("transA") else a) @ (b.T if on("transB") else b) * on("alpha", 1.0)
    return y if c is None else y + c * on("beta", 1.0)


def _real_operands(inputs: tuple[Any, ...], filter_axis: int) -> tuple[Tensor, Tensor]:
    """Dequantize a layer's input and its weights, each of which comes as codes, scale and zero point."""
    weights = inputs[3]
    return dequantize(*inputs[:3]), dequantize(weights, *(_along(each, weights, filter_axis) for each in inputs[4:6]))


def _qlinear_conv(on: Context, *inputs: Any) -> Tensor:
    scale, zero, bias, *_ = *inputs[6:], None
    y = _conv(on, *_real_operands(inputs, 0), None if bias is None else bias * inputs[1] * inputs[4])
    return quantize(y, scale, zero, on.code_range)


def _qgemm(on: Context, *inputs: Any) -> Tensor:
    bias, scale, zero, *_ = *inputs[6:], None, None, None
    bias = None if bias is None else bias * inputs[1] * inputs[4] * on("alpha", 1.0)
    y = _gemm(on, *_real_operands(inputs, 0 if on("transB") else 1), bias)
    return y if scale is None else quantize(y, scale, zero, on.code_range)


def _qlinear_concat(on: Context, scale: Tensor, zero: Tensor, *parts: Tensor) -> Tensor:
    reals = [dequantize(*parts[place : place + 3]) for place in range(0, len(parts), 3)]
    return quantize(torch.cat(reals, on("axis")), scale, zero, on.code_range)


def _qlinear(function: Callable[..., Tensor], operands: int) -> Callable[..., Tensor]:
    """The operator that dequantizes its operands, applies `function` and quantizes the result."""

    def apply(on: Context, *inputs: Any) -> Tensor:
        reals = [dequantize(*inputs[3 * place : 3 * place + 3]) for place in range(operands)]
        scale, zero, *_ = *inputs[3 * operands :], None
        return quantize(function(on, *reals), scale, zero, on.code_range)

    return apply


def _pool(kind: str, on: Context, x: Tensor) -> Tensor:
    kernel = on("kernel_shape")
    pads, strides = _pads(on, x, kernel), on("strides", [1] * len(kernel))
    function = getattr(functional, f"{kind}_pool{len(kernel)}d")
    pool = partial(function, kernel_size=kernel, stride=strides, ceil_mode=bool(on("ceil_mode")))
    if kind == "max":
        return pool(_padded(x, *pads, -math.inf), dilation=on("dilations", 1))
    counted = 1 if on("count_include_pad") else pool(_padded(torch.ones_like(x[:1, :1]), *pads))
    return pool(_padded(x, *pads)) / counted


def _global_pool(function: Callable[..., Tensor], _: Context, x: Tensor) -> Tensor:
    return function(x, tuple(range(2, x.ndim)), keepdim=True)


def _softmax(function: Callable[[Tensor, int], Tensor], on: Context, x: Tensor) -> Tensor:
    if on("opset", on.opset) >= 13:
        return function(x, on("axis", -1))
    return function(x.flatten(on("axis", 1)), -1).reshape(x.shape)


def _reduce(function: Callable[..., Tensor], on: Context, x: Tensor, axes: Maybe = None) -> Tensor:
    return function(x, tuple(on.given(axes, "axes") or range(x.ndim)), keepdim=bool(on("keepdims", 1)))


def _slice(
    on: Context, x: Tensor, starts: Maybe = None, ends: Maybe = None, axes: Maybe = None, steps: Maybe = None
) -> Tensor:
    first, last = on.given(starts, "starts"), on.given(ends, "ends")
    chosen, strides = on.given(axes, "axes", range(len(first))), on.given(steps, "steps", [1] * len(first))
    for axis, *bounds in zip(chosen, first, last, strides, strict=True):
        part = range(x.shape[axis])[slice(*bounds)]
        forwards = part if part.step > 0 else part[::-1]
        x = x[(slice(None),) * (axis % x.ndim) + (slice(forwards.start, forwards.stop, forwards.step),)]
        x = x if part.step > 0 else x.flip(axis)
    return x


def _pad(on: Context, x: Tensor, pads: Maybe = None, value: Maybe = None, axes: Maybe = None) -> Tensor:
    amounts, before, after = on.given(pads, "pads"), [0] * x.ndim, [0] * x.ndim
    for place, axis in enumerate(on.given(axes, "axes", range(x.ndim))):
        before[axis], after[axis] = amounts[place], amounts[place + len(amounts) // 2]
    mode = {"edge": "replicate", "wrap": "circular"}.get(on("mode"), on("mode", "constant"))
    skipped = 0 if mode == "constant" else 2
    return _padded(x, before[skipped:], after[skipped:], on("value", 0.0) if value is None else float(value), mode)


def _gather(on: Context, x: Tensor, indices: Tensor) -> Tensor:
    return x[(slice(None),) * (on("axis", 0) % x.ndim) + (indices.long(),)]


def _unsqueeze(on: Context, x: Tensor, axes: Maybe = None) -> Tensor:
    wanted = on.given(axes, "axes")
    wanted = wanted if isinstance(wanted, list) else [wanted]
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(wanted)) for axis in wanted), x)


def _cast(on: Context, x: Tensor) -> Tensor:
    if on("to") in (TensorProto.INT64, TensorProto.BOOL):
        return x.to(torch.int64 if on("to") == TensorProto.INT64 else torch.bool)
    if "INT" in TensorProto.DataType.Name(on("to")):
        return straight_through(x, x.trunc()) if x.is_floating_point() else x.long()
    return x.float()


def _clip(on: Context, x: Tensor, low: Maybe = None, high: Maybe = None) -> Tensor:
    lowest = on("min", -math.inf) if low is None else low.item()
    return x.clamp(lowest, on("max", math.inf) if high is None else high.item())


def _resize(on: Context, x: Tensor, _: Maybe = None, scales: Maybe = None, sizes: Maybe = None) -> Tensor:
    if sizes is None:
        size = [int(length * scale) for length, scale in zip(x.shape, on.given(scales, "scales"), strict=True)]
    else:
        size = sizes.tolist()
    if on("mode", "nearest") == "nearest":
        return functional.interpolate(x, size[2:], mode="nearest" if on("nearest_mode") == "floor" else "nearest-exact")
    corners = on("coordinate_transformation_mode") == "align_corners"
    mode = ("linear", "bilinear", "trilinear")[x.ndim - 3]
    return functional.interpolate(x, size[2:], mode=mode, align_corners=corners)


def _layer_norm(on: Context, x: Tensor, gain: Tensor, bias: Maybe = None) -> Tensor:
    return functional.layer_norm(x, x.shape[on("axis", -1) :], gain, bias, on("epsilon", 1e-5))


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda _, *inputs: function(*inputs)


_NAMED_AS_IN_TORCH = ["Add", "Sub", "Mul", "Pow", "Neg", "Abs", "Sqrt", "Exp", "Log", "Erf", "Reciprocal"]
_NAMED_AS_IN_TORCH += ["Relu", "Sigmoid", "Tanh", "MatMul", "Where", "Greater", "Less"]
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _plain(getattr(torch, name.lower())) for name in _NAMED_AS_IN_TORCH},
    **{name: _plain(getattr(functional, name.lower())) for name in ("HardSwish", "Softplus", "Mish")},
    "Equal": _plain(torch.eq),
    "Not": _plain(torch.logical_not),
    "And": _plain(torch.logical_and),
    "Min": lambda _, *inputs: reduce(torch.minimum, inputs),
    "Max": lambda _, *inputs: reduce(torch.maximum, inputs),
    "Div": lambda _, a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Round": lambda _, x: straight_through(x, x.round()),
    "Identity": lambda _, x: x,
    "Dropout": lambda _, x, *rest: x,
    "LeakyRelu": lambda on, x: functional.leaky_relu(x, on("alpha", 0.01)),
    "ThresholdedRelu": lambda on, x: functional.threshold(x, on("alpha", 1.0), 0),
    "PRelu": lambda _, x, slope: torch.where(x < 0, x * slope, x),
    "Elu": lambda on, x: functional.elu(x, on("alpha", 1.0)),
    "HardSigmoid": lambda on, x: (x * on("alpha", 0.2) + on("beta", 0.5)).clamp(0, 1),
    "Gelu": lambda on, x: functional.gelu(x, approximate=on("approximate", "none")),
    "Softmax": partial(_softmax, torch.softmax),
    "LogSoftmax": partial(_softmax, torch.log_softmax),
    "Clip": _clip,
    "Cast": _cast,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "MaxPool": partial(_pool, "max"),
    "AveragePool": partial(_pool, "avg"),
    "GlobalAveragePool": partial(_global_pool, torch.mean),
    "GlobalMaxPool": partial(_global_pool, torch.amax),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceSum": partial(_reduce, torch.sum),
    "ReduceMax": partial(_reduce, torch.amax),
    "BatchNormalization": lambda on, x, gain, bias, mean, variance: functional.batch_norm(
        x, mean, variance, gain, bias, eps=on("epsilon", 1e-5)
    ),
    "InstanceNormalization": lambda on, x, gain, bias: functional.instance_norm(
        x, weight=gain, bias=bias, eps=on("epsilon", 1e-5)
    ),
    "LayerNormalization": _layer_norm,
    "Flatten": lambda on, x: x.reshape(math.prod(x.shape[: on("axis", 1)]), -1),
    "Reshape": lambda _, x, shape: x.reshape([size or x.shape[axis] for axis, size in enumerate(shape.tolist())]),
    "Transpose": lambda on, x: x.permute(on("perm", list(range(x.ndim))[::-1])),
    "Squeeze": lambda on, x, axes=None: x.squeeze(tuple(on.given(axes, "axes") or range(x.ndim))),
    "Unsqueeze": _unsqueeze,
    "Concat": lambda on, *inputs: torch.cat(inputs, on("axis")),
    "Split": lambda on, x, sizes=None: x.split(
        on.given(sizes, "split") or -(-x.shape[on("axis", 0)] // on.outputs), on("axis", 0)
    ),
    "Slice": _slice,
    "Pad": _pad,
    "Gather": _gather,
    "Resize": _resize,
    "Shape": lambda on, x: torch.tensor(x.shape[on("start", 0) : on("end")], dtype=torch.int64, device=x.device),
    "Expand": lambda _, x, shape: x * torch.ones(shape.tolist(), dtype=x.dtype, device=x.device),
    "ConstantOfShape": lambda on, shape: (
        on("value", torch.zeros(())).to(shape.device).reshape(()).expand(shape.tolist())
    ),
    "Range": lambda _, start, stop, step: torch.arange(start.item(), stop.item(), step.item(), device=start.device),
    "QuantizeLinear": lambda on, x, scale, zero=None: quantize(x, *_grid(on, x, scale, zero), on.code_range),
    "DequantizeLinear": lambda on, x, scale, zero=None: dequantize(x, *_grid(on, x, scale, zero)),
    "DynamicQuantizeLinear": _dynamic_quantize,
    "ConvInteger": lambda on, x, w, xz=None, wz=None: _conv(
        on, dequantize(x, 1.0, xz), dequantize(w, 1.0, _along(wz, w, 0))
    ),
    "MatMulInteger": lambda _, a, b, az=None, bz=None: dequantize(a, 1.0, az) @ dequantize(b, 1.0, bz),
    "QLinearConv": _qlinear_conv,
    "QGemm": _qgemm,
    "QLinearConcat": _qlinear_concat,
}
OPERATORS |= {f"QLinear{name}": _qlinear(OPERATORS[name], 2) for name in ("MatMul", "Add", "Mul")}
OPERATORS |= {
    f"QLinear{name}": _qlinear(OPERATORS[name], 1)
    for name in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
}
