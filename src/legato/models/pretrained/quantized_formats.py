"""The matrices of AWQ, GPTQ, FP8 and compressed-tensors checkpoints, each as one tensor.

| Values | Scales | Zero points |
|---|---|---|
| AWQ's `qweight` [K, N / 8] | `scales` [groups, N] | `qzeros` [groups, N / 8] |
| GPTQ's `qweight` [K / 8, N] | `scales` [groups, N] | `qzeros` [groups, N / 8] |
| `weight_packed` [N, K / 8] | `weight_scale` [N, groups] | `weight_zero_point` [N / 8, groups] |
| `weight` [N, K], float8 or int8 | `weight_scale` or `weight_scale_inv`, for blocks | |

An int32 holds eight values of 4 bits, or as many of another width, from its lowest bits up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import legato as lg
from legato import Array, nn
from legato.models.checkpoint import Checkpoint
from legato.models.pretrained.act_order import ReorderedWeight
from legato.models.pretrained.quantization_config import BITS, Scheme, read_scheme
from legato.models.pretrained.stored import FLOATS, QUANTIZED, Stored, Tensor, safetensors_of

_BYTES = ("F8_E4M3", "F8_E5M2", "I8")
_SCALES = (*FLOATS, "F8_E8M0")
_INDICES = ("I32", "I64")
# Which of a word's nibbles has each of its eight columns.
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)


def tensors_of(checkpoint: Checkpoint, dtype: Any) -> Iterator[tuple[str, Stored]]:
    """A checkpoint's tensors, with each quantised matrix as the `weight` that it stands for."""
    listed = list(safetensors_of(checkpoint))
    tensors = dict(listed)
    scheme = read_scheme(checkpoint, any(key.endswith(".qweight") for key in tensors))
    for key, tensor in listed:
        module, _, last = key.rpartition(".")
        if scheme is None:
            yield key, tensor
        elif last == "qweight" and scheme.method in ("awq", "gptq"):
            matrix = _Matrix(checkpoint, tensors, f"{module}.", scheme, dtype)
            yield f"{module}.weight", (_awq if scheme.method == "awq" else _gptq)(matrix)
        elif last == "weight_packed":
            matrix = _Matrix(checkpoint, tensors, f"{module}.weight", scheme, dtype)
            yield f"{module}.weight", _pack_quantized(matrix)
        elif tensor.dtype in _BYTES and len(tensor.shape) > 1 and not last.endswith("zero_point"):
            yield key, _bytes(_Matrix(checkpoint, tensors, key, scheme, dtype))
        else:
            yield key, tensor


@dataclass(frozen=True)
class _Matrix:
    """The tensors whose names start with `prefix`."""

    checkpoint: Checkpoint
    tensors: Mapping[str, Stored]
    prefix: str
    scheme: Scheme
    dtype: Any

    def has(self, suffix: str) -> bool:
        return self.prefix + suffix in self.tensors

    def part(self, suffix: str, dtypes: Sequence[str], *shape: int | None) -> Stored:
        """None stands for any size, and no sizes for any shape."""
        if not self.has(suffix):
            raise self.checkpoint.invalid("its weights", f"{self.prefix}{suffix} is missing")
        tensor = self.tensors[self.prefix + suffix]
        if tensor.dtype not in dtypes:
            raise self.invalid(suffix, f"is {tensor.dtype}, not {' or '.join(dtypes)}")
        fits = all(wanted in (None, x) for wanted, x in zip(shape, tensor.shape, strict=False))
        if 0 in tensor.shape or (shape and not (fits and len(shape) == len(tensor.shape))):
            wanted = ", ".join(str(x or "any") for x in shape)
            raise self.invalid(suffix, f"is {list(tensor.shape)}, not [{wanted}]")
        return tensor

    def invalid(self, suffix: str, problem: str) -> lg.FileError:
        key = self.prefix + suffix
        return self.checkpoint.invalid(self.tensors[key].file, f"{key} {problem}")

    def block(self, suffix: str, length: int, count: int, sizes: Sequence[int]) -> int:
        """The size of `count` blocks that cover `length`."""
        for size in (*sizes, *[length // count] * (length % count == 0)):
            if -(-length // size) == count:
                return size
        raise self.invalid(suffix, f"has {count} scales for {length} weights, in no known groups")

    def weight(
        self,
        values: Array,
        bits: int,
        scales: Tensor,
        zeros: Tensor | None,
        size: int,
        index: str = "",
    ) -> nn.QuantizedWeight | ReorderedWeight:
        """From unsigned `values` [N, K]. The tensor `index` may give each column's group."""
        middle, columns = 2 ** (bits - 1), None
        if index and self.has(index):
            groups = self.tensors[self.prefix + index].read()
            columns = np.argsort(groups, kind="stable").astype(np.int32)
            # -1 stands for an order that was never set.
            is_even = np.array_equal(groups[columns], np.arange(len(groups)) // size)
            if not (is_even or (groups == -1).all()):
                raise self.invalid(index, f"does not put {size} columns in each group")
            if np.array_equal(columns, np.arange(len(groups))):
                columns = None
            else:
                values = values[:, columns]
        # 8-bit values are made signed.
        shift = middle if bits == 8 else 0
        scales = scales.astype(np.float32)
        steps = np.float32(shift) - (middle if zeros is None else zeros.astype(np.float32))
        packed = nn.QuantizedWeight.pack(
            lg.bitcast(values ^ shift, lg.int8) if shift else values,
            scales,
            (steps * scales).astype(np.float32) if bits < 8 or np.any(steps) else None,
            bits=max(bits, 4),
            dtype=self.dtype,
            group_size=size,
        )
        return packed if columns is None else ReorderedWeight(packed, lg.asarray(columns))


def _stored(values: Stored, shape: tuple[int, ...], read: Callable[[], Any]) -> Stored:
    return Stored(values.file, shape, QUANTIZED, read)


def _fields(words: Any, bits: int, order: Sequence[int] | None = None) -> Any:
    """[rows, words] as [rows, values], in NumPy or in a program."""
    shifts = np.array(order or range(32 // bits), np.int32) * bits
    fields = (words[..., None] >> shifts) & (2**bits - 1)
    return fields.astype(np.uint8).reshape(words.shape[0], words.shape[1] * len(shifts))


@lg.jit(static_argnames=["bits", "method"], dynamic={"words": {0: "rows", 1: "words"}})
def _unpack(words: Array, bits: int, method: str) -> Array:
    """uint8 [N, K]."""
    if method == "awq":
        return lg.asarray(_fields(words, bits, _AWQ_ORDER).T)
    return lg.asarray(_fields(words.T if method == "gptq" else words, bits))


def _awq(matrix: _Matrix) -> Stored:
    words = matrix.part("qweight", ["I32"], None, None)
    k, n = words.shape[0], words.shape[1] * 8
    scales = matrix.part("scales", FLOATS, None, n)
    zeros = matrix.part("qzeros", ["I32"], scales.shape[0], n // 8)
    size = matrix.block("scales", k, scales.shape[0], matrix.scheme.group_sizes)

    def read() -> Any:
        points = _fields(zeros.read(), 4, _AWQ_ORDER)
        return matrix.weight(_unpack(words.read(), 4, "awq"), 4, scales.read().T, points.T, size)

    return _stored(words, (n, k), read)


def _gptq(matrix: _Matrix) -> Stored:
    words = matrix.part("qweight", ["I32"], None, None)
    rows, n = words.shape
    has_index = matrix.has("g_idx")
    k = matrix.part("g_idx", _INDICES, None).shape[0] if has_index else 0
    k = k or rows * 32 // matrix.scheme.bits
    bits = _bits(matrix, "qweight", k, rows, matrix.scheme.bits)
    scales = matrix.part("scales", FLOATS, None, n)
    zeros = matrix.part("qzeros", ["I32"], scales.shape[0], -(-n * bits // 32))
    size = matrix.block("scales", k, scales.shape[0], matrix.scheme.group_sizes)

    def read() -> Any:
        # GPTQModel subtracts from the word as a whole, so a zero point of 0 borrows from the next.
        ones = (2**32 - 1) // (2**bits - 1) * matrix.scheme.offsets_zero_points
        points = _fields(zeros.read() + np.int32(ones), bits)[:, :n]
        values = _unpack(words.read(), bits, "gptq")[:, :k]
        return matrix.weight(values, bits, scales.read().T, points.T, size, "g_idx")

    return _stored(words, (n, k), read)


def _bits(matrix: _Matrix, suffix: str, length: int, words: int, usual: int) -> int:
    for bits in (usual, *BITS):
        if -(-length * bits // 32) == words:
            return bits
    raise matrix.invalid(suffix, f"has {words} words for {length} weights of 2, 4 or 8 bits")


def _pack_quantized(matrix: _Matrix) -> Stored:
    words = matrix.part("_packed", ["I32"], None, None)
    n, k = words.shape[0], int(matrix.part("_shape", _INDICES, 2).read()[1])
    bits = _bits(matrix, "_packed", k, words.shape[1], 4)
    read_scales, (_, groups), size = _scales(matrix, "_scale", (n, k))
    if matrix.has("_g_idx"):
        matrix.part("_g_idx", _INDICES, k)
    zeros = None
    if matrix.has("_zero_point"):
        # Older versions do not pack them.
        zeros = matrix.part("_zero_point", ["I32", "I8"])
        if zeros.shape not in ((), (1,)) or zeros.dtype == "I32":
            rows = -(-n * bits // 32) if zeros.dtype == "I32" else n
            matrix.part("_zero_point", [zeros.dtype], rows, groups)

    def read() -> Any:
        points: Any = zeros.read() if zeros else None
        if zeros and zeros.dtype == "I32":
            points = _fields(points.T, bits).T[:n]
        elif zeros:
            points = points.astype(np.int32) + 2 ** (bits - 1)
        values = _unpack(words.read(), bits, "compressed-tensors")[:, :k]
        return matrix.weight(values, bits, read_scales(), points, size, "_g_idx")

    return _stored(words, (n, k), read)


def _scales(
    matrix: _Matrix, suffix: str, shape: tuple[int, ...]
) -> tuple[Callable[[], Tensor], tuple[int, ...], int]:
    """What reads them with a row for each of the matrix's, their shape then, and the group size."""
    scales, (*leading, n, k) = matrix.part(suffix, _SCALES), shape
    stored = (*scales.shape, *[1] * (len(shape) - len(scales.shape)))
    if len(stored) != len(shape) or list(stored[:-2]) != leading:
        raise matrix.invalid(suffix, f"is {list(scales.shape)}, for weights of {list(shape)}")
    rows = matrix.block(suffix, n, stored[-2], matrix.scheme.block_rows)
    size = matrix.block(suffix, k, stored[-1], matrix.scheme.group_sizes)

    def read() -> Tensor:
        blocks: Tensor = scales.read().astype(np.float32).reshape(stored)
        return blocks[..., np.arange(n) // rows, :]

    return read, (*leading, n, stored[-1]), size


def _bytes(matrix: _Matrix) -> Stored:
    values = matrix.part("", _BYTES)
    # Despite its name, this one multiplies too.
    suffix = "_scale_inv" if matrix.has("_scale_inv") else "_scale"
    read_scales, shape, size = _scales(matrix, suffix, values.shape)
    if matrix.has("_g_idx"):
        raise matrix.invalid("_g_idx", "is supported only with the format pack-quantized")
    zeros = None
    if matrix.has("_zero_point"):
        zeros = matrix.part("_zero_point", _BYTES, *matrix.part(suffix, _SCALES).shape)
        if zeros.shape not in ((), (1,), shape) and np.any(zeros.read()):
            raise matrix.invalid("_zero_point", "is not supported for blocks of rows")

    def read() -> Any:
        scales, points = read_scales(), zeros.read().astype(np.float32) if zeros else 0
        minima = -points * scales if np.any(points) else None
        options = {"bits": 8, "dtype": matrix.dtype, "group_size": size}
        return nn.QuantizedWeight.pack(values.read(), scales, minima, **options)

    return _stored(values, values.shape, read)
