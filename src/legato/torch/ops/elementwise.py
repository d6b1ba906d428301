"""Elementwise ops, with PyTorch's promotion."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

import legato as lg
from legato import Array, nn
from legato.extend import as_complex
from legato.torch.lowering.interpreter import (
    Site,
    cast,
    example_of,
    fitted,
    is_nonzero,
    provided,
    widen,
)
from legato.torch.lowering.registry import lowers
from legato.torch.tensors import DType, as_dtype

_SAME_NAME = (
    "acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_or bitwise_xor bitwise_left_shift "
    "bitwise_right_shift ceil copysign cos cosh erf exp expm1 floor hypot log log10 "
    "log1p log2 maximum minimum nextafter reciprocal sin sinh sqrt tan tanh trunc"
)
_COMPARISONS = {
    "eq": lg.equal,
    "ne": lg.not_equal,
    "lt": lg.less,
    "le": lg.less_equal,
    "gt": lg.greater,
    "ge": lg.greater_equal,
}
_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "celu": nn.celu,
    "glu": nn.glu,
    "hardsigmoid": nn.hardsigmoid,
    "hardswish": nn.hardswish,
    "leaky_relu": nn.leaky_relu,
    "mish": nn.mish,
    "silu": nn.silu,
    "softplus": nn.softplus,
}


def operands(dtype: DType, *values: Any) -> list[Array]:
    """`values` in the dtype that PyTorch computes in. It never rounds a number to a half type."""
    is_half = dtype in (lg.float16, lg.bfloat16)
    if is_half and not all(isinstance(x, Array) and x.dtype == dtype for x in values):
        dtype = lg.float32
    return [cast(x, dtype) for x in values]


def _overload(site: Site) -> str:
    """It tells a tensor from a number, which is an array too if it is symbolic."""
    return str(site.node.target._overloadname)


def _parameter(number: Any, site: Site) -> Any:
    """`number`, if it fits the dtype of eager's kernel. A GPU's takes it as float32 for 16 bits."""
    on_gpu = site.example.device.type != "cpu" and site.dtype in (lg.float16, lg.bfloat16)
    checked = fitted(number, lg.float32 if on_gpu else site.dtype)
    return checked if isinstance(number, Array | lg.Dim) else number


def _pointwise(name: str, function: Callable[..., Array]) -> None:
    lowers(name)(lambda *values, site: function(*operands(site.dtype, *values)))


def common_dtype(site: Site, *values: Any) -> DType:
    """`torch.result_type` of the op's first two arguments."""

    def stand_in(argument: Any) -> Any:
        example = example_of(argument) if isinstance(argument, torch.fx.Node) else argument
        if isinstance(example, torch.Tensor):
            return torch.empty((1,) * min(example.ndim, 1), dtype=example.dtype, device="meta")
        return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}.get(
            type(example), example
        )

    return as_dtype(torch.result_type(*map(stand_in, site.node.args[:2])))


def _comparison(name: str, function: Callable[..., Array]) -> None:
    lowers(name)(lambda a, b, *, site: function(*(cast(x, common_dtype(site)) for x in (a, b))))


def _logical(name: str) -> None:
    lowers(name)(lambda *values: getattr(lg, name)(*(cast(x, lg.bool) for x in values)))


def _truncated(a: Array, b: Array) -> Array:
    if lg.isdtype(a.dtype, "integral"):
        return a // b + cast((a % b != 0) & ((a < 0) != (b < 0)), a.dtype)
    return lg.trunc(a / b)


_DIVISIONS: dict[str | None, Callable[..., Array]] = {
    None: lg.divide,
    "floor": lg.floor_divide,
    "trunc": _truncated,
}


def _fmod(a: Array, b: Array) -> Array:
    if lg.isdtype(a.dtype, "integral"):
        return a - _truncated(a, b) * b
    return lg.copysign(lg.remainder(abs(a), abs(b)), a)


def _divided(function: Callable[..., Array], a: Any, b: Any, *, site: Site) -> Array:
    x, y = operands(site.dtype, a, b)
    wrapped = b % 2 ** (8 * x.dtype.itemsize) if isinstance(b, int) else b
    if is_nonzero(wrapped) or not lg.isdtype(site.dtype, "integral"):
        return function(x, y)
    return provided(function(x, y), y != 0, "ZeroDivisionError: an integer is divided by 0")


def _erfc(x: Array) -> Array:
    """Far out, `1 - erf` has no digits left, and the continued fraction converges quickly."""
    wide = x.astype(lg.float64)
    far = fraction = lg.maximum(wide, 3)
    for n in range(40, 0, -1):
        fraction = far + n / 2 / fraction
    tail = lg.exp(-far * far) / (math.sqrt(math.pi) * fraction)
    return lg.where(wide > 3, tail, 1 - lg.erf(wide))


for _name in _SAME_NAME.split():
    _pointwise(_name, getattr(lg, _name))
for _name, _function in _COMPARISONS.items():
    _comparison(_name, _function)
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    _logical(_name)
for _name, _function in _ACTIVATIONS.items():
    lowers(_name)(_function)
for _name in ("isinf", "isnan", "signbit"):
    lowers(_name)(getattr(lg, _name))

_pointwise("__lshift__", lg.bitwise_left_shift)
_pointwise("__rshift__", lg.bitwise_right_shift)
_pointwise("bitwise_not", lg.bitwise_invert)
for _name in ("_conj", "conj_physical", "_conj_physical"):
    _pointwise(_name, lambda x: x.conj() if x.dtype.kind == "c" else x)
_pointwise("erfc", _erfc)
_pointwise("exp2", lambda x: 2**x)
_pointwise("fmax", lambda a, b: lg.where((a > b) | (b != b), a, b))
_pointwise("fmin", lambda a, b: lg.where((a < b) | (b != b), a, b))
_pointwise("prims::fma", lambda a, b, c: widen(a) * widen(b) + widen(c))
_pointwise("mul", lg.multiply)
_pointwise("neg", lg.negative)
_pointwise("relu", nn.relu)
_pointwise("rsqrt", lambda x: 1 / lg.sqrt(x) if x.dtype.kind == "c" else lg.rsqrt(x))
_pointwise("sigmoid", lambda x: 1 / (1 + lg.exp(-x)) if x.dtype.kind == "c" else nn.sigmoid(x))
_pointwise("sign", lambda x: cast(x > 0, lg.int8) - cast(x < 0, lg.int8))

lowers("floor_divide")(lambda a, b, *, site: _divided(lg.floor_divide, a, b, site=site))
lowers("remainder")(lambda a, b, *, site: _divided(lg.remainder, a, b, site=site))
lowers("fmod")(lambda a, b, *, site: _divided(_fmod, a, b, site=site))
lowers("abs")(lg.abs)
lowers("_neg_view")(lambda x: -x)
lowers("gelu")(lambda x, *, approximate: nn.gelu(x, approximate))


def _gradient(function: Callable[[Array], Array], cotangent: Array, x: Array) -> Array:
    """PyTorch would spell it out in float32, which hides that fp16 and bf16 need fewer digits."""
    cotangent, x = lg.broadcast_arrays(*operands(lg.result_type(cotangent, x), cotangent, x))
    return lg.vjp(function, x)[1](cotangent)[0]  # type: ignore[no-any-return]


lowers("silu_backward")(lambda cotangent, x: _gradient(nn.silu, cotangent, x))
lowers("gelu_backward")(
    lambda cotangent, x, *, approximate: _gradient(lambda y: nn.gelu(y, approximate), cotangent, x)
)


@lowers("add")
def add(a: Any, b: Any, scale: Any = 1, *, alpha: Any = 1, site: Site) -> Array:
    """One overload takes the factor by position, and the other by name."""
    first, second = _scaled(a, b, scale, alpha, site)
    return first + second


@lowers("sub")
def sub(a: Any, b: Any, scale: Any = 1, *, alpha: Any = 1, site: Site) -> Array:
    first, second = _scaled(a, b, scale, alpha, site)
    return first - second


def _scaled(a: Any, b: Any, scale: Any, alpha: Any, site: Site) -> list[Array]:
    factors = [x for x in (scale, alpha) if not (isinstance(x, int | float) and x == 1)]
    first, second, *rest = operands(site.dtype, a, b, *(_parameter(x, site) for x in factors))
    return [first, math.prod(rest, start=second)]


@lowers("div", "true_divide")
def div(a: Any, b: Any, *, rounding_mode: str | None = None, site: Site) -> Array:
    return _divided(_DIVISIONS[rounding_mode], a, b, site=site)


@lowers("pow")
def power(base: Any, exponent: Any, *, site: Site) -> Array:
    x, y = operands(site.dtype, base, exponent)
    if lg.isdtype(site.dtype, "integral") and _overload(site) == "Tensor_Scalar":
        holds = exponent >= 0 if isinstance(exponent, int) else cast(exponent, lg.int64) >= 0
        x = provided(x, holds, "integers to negative integer powers are not allowed")
        y = fitted(exponent, site.dtype)
    if not (isinstance(exponent, int | float) and exponent in (0.5, -0.5, 1, 2, 3, -1, -2)):
        return x**y
    result = lg.sqrt(x) if abs(exponent) < 1 else math.prod([x] * int(abs(exponent) - 1), start=x)
    return 1 / result if exponent < 0 else result


@lowers("round")
def round_(x: Array, *, decimals: int = 0) -> Array:
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return lg.round(widen(x) / scale) * scale
    return lg.round(widen(x) * scale) / scale if decimals else lg.round(x)


@lowers("clamp", "hardtanh")
def clamp(x: Array, low: Any, high: Any, *, site: Site) -> Array:
    x = cast(x, site.dtype)
    for function, limit in ((lg.maximum, low), (lg.minimum, high)):
        if limit is not None:
            given = limit if _overload(site) == "Tensor" else _parameter(limit, site)
            x = function(x, cast(given, site.dtype))
    return x


@lowers("elu")
def elu(x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    x = widen(x)
    return lg.where(x > 0, x, alpha * lg.expm1(x * input_scale)) * scale


@lowers("where.self")
def where(condition: Array, a: Any, b: Any, *, site: Site) -> Array:
    return lg.where(cast(condition, lg.bool), cast(a, site.dtype), cast(b, site.dtype))


@lowers("_to_copy")
def to_copy(x: Array) -> Array:
    return x


lowers("prims::convert_element_type")(lambda x, dtype: x)


lowers("complex")(as_complex)
lowers("polar")(lambda size, angle: as_complex(size * lg.cos(angle), size * lg.sin(angle)))


@lowers("angle")
def angle(x: Array, *, site: Site) -> Array:
    return lg.angle(x if x.dtype.kind == "c" else cast(x, site.dtype))


lowers("view_as_complex")(lambda x: as_complex(x[..., 0], x[..., 1]))
lowers("view_as_real")(lambda z: lg.stack([z.real, z.imag], axis=-1))


@lowers("frexp.Tensor")
def frexp(x: Array) -> list[Array]:
    """From the bits of a float64, in which only its own dtype has subnormal numbers."""
    wide = cast(x, lg.float64)
    is_tiny = abs(wide) < lg.finfo(lg.float64).smallest_normal
    bits = lg.bitcast(lg.where(is_tiny, wide * 2.0**64, wide), lg.int64)
    exponent = ((bits >> 52) & 0x7FF) - lg.where(is_tiny, 1022 + 64, 1022)
    mantissa = lg.bitcast((bits & ~(0x7FF << 52)) | (1022 << 52), lg.float64)
    is_plain = lg.isfinite(wide) & (wide != 0)
    return [lg.where(is_plain, mantissa, wide), lg.where(is_plain, exponent, 0)]


def _gcd(a: Array, b: Array) -> Array:
    """Euclid's algorithm, until every element has ended."""

    def step(pair: list[Array]) -> list[Array]:
        a, b = pair
        return [lg.where(b == 0, a, b), a % lg.where(b == 0, 1, b)]

    start = list(lg.broadcast_arrays(a, b))
    return abs(lg.while_loop(lambda pair: (pair[1] != 0).any(), step, start)[0])


_pointwise("gcd", _gcd)
_pointwise("lcm", lambda a, b: abs(a // lg.maximum(_gcd(a, b), 1) * b))
