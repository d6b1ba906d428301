"""Matrix products through cuBLASLt, which is loaded on first use."""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any

import numpy as np

from legato.backends.cuda.driver.api import cu, ok
from legato.backends.cuda.nvrtc import INSTALL_HINT
from legato.compiler.arena import ALIGNMENT, aligned
from legato.compiler.tasks import Matrix
from legato.ir import dtypes
from legato.ir.dtypes import DType
from legato.ir.errors import DependencyError, DeviceError

#: What NVIDIA recommends for Hopper, and more than older GPUs use.
WORKSPACE_BYTES = 32 << 20

# cudaDataType_t and cublasComputeType_t. COMPUTE_32F is true float32; TF32 has a code of its own.
_DATA_TYPES = {
    dtypes.float32: 0,
    dtypes.float64: 1,
    dtypes.float16: 2,
    dtypes.complex64: 4,
    dtypes.complex128: 5,
    dtypes.bfloat16: 14,
}
_COMPUTE_TYPES = {dtypes.float32: 68, dtypes.float64: 70}
_COMPUTE_TF32 = 77
# A batch this large fills the device without splitting its sums. Given a workspace all the same,
# cuBLASLt clears it first, which costs a launch.
_LARGE_BATCH = 64


@functools.cache
def library() -> ModuleType:
    try:
        from nvmath.bindings import cublasLt

        cublasLt.get_version()
    except (ImportError, RuntimeError, OSError) as error:
        raise DependencyError(f"cuBLASLt is not installed; {INSTALL_HINT}") from error
    return cublasLt  # type: ignore[no-any-return]


def _set(setter: Callable[..., None], handle: int, attribute: int, value: int, dtype: Any) -> None:
    cell = np.array(value, dtype)
    setter(handle, attribute, cell.ctypes.data, cell.nbytes)


class Cublas:
    """One device's handle. Use it under the device's lock."""

    def __init__(self, workspace: int) -> None:
        self.handle = library().create()
        self.workspace = workspace
        self.product = functools.lru_cache(maxsize=1024)(functools.partial(Product, self))
        self._used = 0

    def scratch(self, nbytes: int) -> range:
        """The next part of the workspace, which is dealt round so that products can overlap."""
        start = self._used if self._used + nbytes <= WORKSPACE_BYTES else 0
        self._used = start + aligned(nbytes)
        return range(self.workspace + start, self.workspace + start + nbytes)


class Product:
    """A product of fixed sizes, with its algorithm chosen. Call it with a stream, and the
    addresses of its workspace, operands and result.

    cuBLASLt is column-major, so it is asked for the result's transpose, `b.T @ a.T`.
    """

    def __init__(self, cublas: Cublas, call: Any, operands: DType, result: DType) -> None:
        self._cublas, self._call, self._result = cublas, call, result
        self._offsets = [matrix.offset * operands.itemsize for matrix in (call.a, call.b)]
        self.workspace_bytes = 0
        if call.k == 0:
            return
        lt = library()
        wide = dtypes.widened(operands)
        self._scales = np.array([1, call.residual], wide)
        compute = _COMPUTE_TF32 if call.tf32 else _COMPUTE_TYPES[dtypes.real_of(wide)]
        self._desc = lt.matmul_desc_create(compute, _DATA_TYPES[wide])
        weakref.finalize(self, lt.matmul_desc_destroy, self._desc)
        epilogue = lt.Epilogue.BIAS if call.bias else lt.Epilogue.DEFAULT
        for attribute, value in (
            (lt.MatmulDescAttribute.TRANSA, call.b.transposed),
            (lt.MatmulDescAttribute.TRANSB, call.a.transposed),
            (lt.MatmulDescAttribute.EPILOGUE, epilogue),
        ):
            _set(lt.matmul_desc_set_attribute, self._desc, attribute, value, np.int32)
        if call.bias:
            self._set_bias(cublas.workspace)  # The choice of algorithm looks at its alignment.

        dense = Matrix(0, call.m * call.n, call.n, transposed=False)
        matrices = [
            (call.b, call.k, call.n, operands),
            (call.a, call.m, call.k, operands),
            *[(dense, call.m, call.n, result)] * 2,
        ]
        self._layouts = [self._layout(*matrix) for matrix in matrices]
        self._choose([self._alignment(matrix, dtype) for matrix, _, _, dtype in matrices])

    def _set_bias(self, address: int) -> None:
        lt = library()
        attribute = lt.MatmulDescAttribute.BIAS_POINTER
        _set(lt.matmul_desc_set_attribute, self._desc, attribute, address, np.uint64)

    def _layout(self, matrix: Any, rows: int, columns: int, dtype: DType) -> int:
        lt = library()
        inner, outer = (rows, columns) if matrix.transposed else (columns, rows)
        layout: int = lt.matrix_layout_create(_DATA_TYPES[dtype], inner, outer, matrix.leading)
        weakref.finalize(self, lt.matrix_layout_destroy, layout)
        if self._call.batch > 1:
            names, setter = lt.MatrixLayoutAttribute, lt.matrix_layout_set_attribute
            _set(setter, layout, names.BATCH_COUNT, self._call.batch, np.int32)
            _set(setter, layout, names.STRIDED_BATCH_OFFSET, matrix.batch_stride, np.int64)
        return layout

    def _alignment(self, matrix: Any, dtype: DType) -> int:
        distances = (matrix.offset, matrix.batch_stride * (self._call.batch > 1))
        return math.gcd(ALIGNMENT, *(distance * dtype.itemsize for distance in distances))

    def _choose(self, alignments: list[int]) -> None:
        lt = library()
        names, setter = lt.MatmulPreferenceAttribute, lt.matmul_preference_set_attribute
        self._choice = np.zeros(1, lt.matmul_heuristic_result_dtype)
        found = np.zeros(1, np.int32)
        workspace = WORKSPACE_BYTES if self._call.batch < _LARGE_BATCH else 0
        preference = lt.matmul_preference_create()
        try:
            _set(
                setter,
                preference,
                names.MAX_WORKSPACE_BYTES,
                workspace,
                np.uint64,
            )
            # Any other way to add the parts of a split sum narrows them, or uses atomics.
            _set(
                setter,
                preference,
                names.REDUCTION_SCHEME_MASK,
                lt.ReductionScheme.COMPUTE_TYPE,
                np.uint32,
            )
            for operand, alignment in zip("ABCD", alignments, strict=True):
                _set(
                    setter,
                    preference,
                    names[f"MIN_ALIGNMENT_{operand}_BYTES"],
                    alignment,
                    np.uint32,
                )
            answers = (self._choice.ctypes.data, found.ctypes.data)
            with contextlib.suppress(lt.cuBLASLtError):
                lt.matmul_algo_get_heuristic(
                    self._cublas.handle, self._desc, *self._layouts, preference, 1, *answers
                )
        finally:
            lt.matmul_preference_destroy(preference)
        if not found[0]:
            raise DeviceError(f"cuBLASLt has no algorithm for {self._result} {self._call}")
        self.workspace_bytes = int(self._choice["workspace_size"][0])

    @property
    def algorithm(self) -> Hashable:
        """Products that agree in this, and in their dtypes, run the same kernels."""
        call = self._call
        chosen = self._choice["algo"].tobytes() if call.k else b""
        return chosen, call.a.transposed, call.b.transposed, call.bias, call.residual

    def __call__(self, stream: Any, workspace: int, a: int, b: int, *rest: int) -> None:
        call, out = self._call, rest[-1]
        if call.k == 0:
            ok(
                cu.cuMemsetD8Async(
                    out, 0, call.batch * call.m * call.n * self._result.itemsize, stream
                )
            )
            return
        if call.bias:
            self._set_bias(rest[0])
        first, second, added, result = self._layouts
        alpha = self._scales.ctypes.data
        library().matmul(
            *(self._cublas.handle, self._desc),
            *(alpha, b + self._offsets[1], first, a + self._offsets[0], second),
            *(
                alpha + self._scales.itemsize,
                rest[-2] if call.residual else out,
                added,
                out,
                result,
            ),
            self._choice.ctypes.data,  # The algorithm is the first member.
            *(workspace, self.workspace_bytes, int(stream)),
        )
