"""GEMMs through cuBLASLt, which is loaded on first use."""

import contextlib
import ctypes
import functools
import math
import re
import weakref
from collections.abc import Callable, Hashable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from legato._util.errors import DependencyError, DeviceError
from legato.backends.cuda.cublas_bugs import Algorithm, Gemm, known_bug
from legato.backends.cuda.driver.api import cu, ok
from legato.backends.cuda.nvrtc import INSTALL_HINT
from legato.compiler.fusion.tasks import Matrix
from legato.compiler.memory.arena import ALIGNMENT, aligned
from legato.ir import dtypes
from legato.ir.dtypes import DType, HostArray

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
# The algorithms that are looked at where the best has a known bug. More take longer to find.
_MAX_OFFERS = 16


@functools.cache
def library() -> ModuleType:
    try:
        from nvmath.bindings import cublasLt

        cublasLt.get_version()
    except ImportError as error:
        raise DependencyError(f"cuBLASLt is not installed; {INSTALL_HINT}") from error
    except (RuntimeError, OSError) as error:
        raise DependencyError(f"cuBLASLt cannot be loaded: {error}") from error
    return cublasLt  # type: ignore[no-any-return]


def _set(setter: Callable[..., None], handle: int, attribute: int, value: int, nbytes: int) -> None:
    cell = ctypes.c_int64(value)  # A narrower value is the low end of it.
    setter(handle, attribute, ctypes.addressof(cell), nbytes)


@functools.cache
def _preference(workspace: int, alignments: tuple[int, ...]) -> int:
    """There are few, and they last as long as the process."""
    lt = library()
    names, preference = lt.MatmulPreferenceAttribute, int(lt.matmul_preference_create())
    prefer = functools.partial(_set, lt.matmul_preference_set_attribute, preference)
    prefer(names.MAX_WORKSPACE_BYTES, workspace, 8)
    # Any other way to add the parts of a split sum narrows them, or uses atomics.
    prefer(names.REDUCTION_SCHEME_MASK, lt.ReductionScheme.COMPUTE_TYPE, 4)
    for operand, alignment in zip("ABCD", alignments, strict=True):
        prefer(names[f"MIN_ALIGNMENT_{operand}_BYTES"], alignment, 4)
    return preference


def _describe(offer: HostArray) -> Algorithm:
    lt, algorithm = library(), offer.ctypes.data
    names, cell, written = lt.MatmulAlgoConfigAttribute, ctypes.c_int32(), ctypes.c_size_t()
    places = ctypes.addressof(cell), ctypes.sizeof(cell), ctypes.addressof(written)

    def get(attribute: int) -> int:
        lt.matmul_algo_config_get_attribute(algorithm, attribute, *places)
        return cell.value

    return Algorithm(
        get(names.ID), get(names.SPLITK_NUM), _stage_sizes().get(get(names.STAGES_ID), 1)
    )


@functools.cache
def _stage_sizes() -> dict[int, int]:
    """The K of a stage, which only the names of the ids tell, as in STAGES_64x4."""
    named = {int(x): re.match(r"STAGES_(\d+)x", x.name) for x in library().MatmulStages}
    return {number: int(match[1]) for number, match in named.items() if match}


class Cublas:
    """One device's handle. Use it under the device's lock."""

    def __init__(self, workspace: int, arch: int) -> None:
        self.handle, self.version = library().create(), library().get_version()
        self.workspace, self.arch = workspace, arch
        self.matmul = functools.lru_cache(maxsize=1024)(functools.partial(Matmul, self))
        self._used = 0

    def scratch(self, nbytes: int) -> range:
        """The next part of the workspace, which is dealt round so that matmuls can overlap."""
        start = self._used if self._used + nbytes <= WORKSPACE_BYTES else 0
        self._used = start + aligned(nbytes)
        return range(self.workspace + start, self.workspace + start + nbytes)


class Matmul:
    """A matmul of fixed sizes, with its algorithm chosen. Call it with a stream, and the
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
            _set(lt.matmul_desc_set_attribute, self._desc, attribute, value, 4)
        self._bias, self._bias_attribute = 0, lt.MatmulDescAttribute.BIAS_POINTER
        if call.bias:
            self._set_bias(cublas.workspace)  # The choice of algorithm looks at its alignment.

        dense = Matrix(0, call.m * call.n, call.n, transposed=False)
        matrices = [
            (call.b, call.k, call.n, operands),
            (call.a, call.m, call.k, operands),
            (dense, call.m, call.n, result),
        ]
        # The residual lies as the result does.
        self._layouts = [self._layout(*matrix) for matrix in matrices]
        self._layouts.append(self._layouts[-1])
        alignments = [self._alignment(matrix, dtype) for matrix, _, _, dtype in matrices]
        self._choose([*alignments, alignments[-1]], operands)
        # The algorithm is the first member of an offer.
        self._algorithm, self._alpha = self._choice.ctypes.data, self._scales.ctypes.data

    def _set_bias(self, address: int) -> None:
        if address != self._bias:
            self._bias = 0  # In case this is interrupted.
            _set(library().matmul_desc_set_attribute, self._desc, self._bias_attribute, address, 8)
            self._bias = address

    def _layout(self, matrix: Any, rows: int, columns: int, dtype: DType) -> int:
        lt = library()
        inner, outer = (rows, columns) if matrix.transposed else (columns, rows)
        layout: int = lt.matrix_layout_create(_DATA_TYPES[dtype], inner, outer, matrix.leading)
        weakref.finalize(self, lt.matrix_layout_destroy, layout)
        if self._call.batch > 1:
            names, setter = lt.MatrixLayoutAttribute, lt.matrix_layout_set_attribute
            _set(setter, layout, names.BATCH_COUNT, self._call.batch, 4)
            _set(setter, layout, names.STRIDED_BATCH_OFFSET, matrix.batch_stride, 8)
        return layout

    def _alignment(self, matrix: Any, dtype: DType) -> int:
        distances = (matrix.offset, matrix.batch_stride * (self._call.batch > 1))
        return math.gcd(ALIGNMENT, *(distance * dtype.itemsize for distance in distances))

    def _choose(self, alignments: list[int], operands: DType) -> None:
        """Take the first algorithm that the heuristic offers and that no known bug affects."""
        call, cublas, bug = self._call, self._cublas, None
        leading = max(call.a.leading, call.b.leading) * operands.itemsize
        leading = max(leading, call.n * self._result.itemsize)
        gemm = Gemm(call.m, call.n, call.k, leading, call.residual)
        for offer in self._offers(alignments):
            bug = known_bug(cublas.version, cublas.arch, gemm, _describe(offer))
            if bug is None:
                self._choice, self.workspace_bytes = offer, int(offer["workspace_size"][0])
                return
        if bug:
            raise DeviceError(
                f"cuBLASLt may get a matmul of {call.m} by {call.k} by {call.n} wrong ({bug}); "
                "install a later nvidia-cublas"
            )
        raise DeviceError(f"cuBLASLt has no algorithm for {self._result} {call}")

    def _offers(self, alignments: list[int]) -> Iterator[HostArray]:
        """The heuristic's results, best first. The best is nearly always safe, and quick to get."""
        workspace = WORKSPACE_BYTES if self._call.batch < _LARGE_BATCH else 0
        yield from self._ask(1, workspace, alignments)
        yield from (offers := self._ask(_MAX_OFFERS, workspace, alignments))
        # Where K is just past a round number, every split that the heuristic likes may be unsafe.
        yield from filter(self._take_one_split_fewer, offers)
        # With no workspace there is no split-K, and TMA kernels need 16-byte alignment.
        yield from self._ask(_MAX_OFFERS, 0, alignments)
        yield from self._ask(_MAX_OFFERS, workspace, [min(n, 8) for n in alignments])

    def _take_one_split_fewer(self, offer: HostArray) -> bool:
        """Changes `offer`, and says whether it is still a valid split-K algorithm."""
        lt, splits = library(), _describe(offer).split_k - 1
        if splits < 2:
            return False
        setter, algorithm = lt.matmul_algo_config_set_attribute, offer.ctypes.data
        _set(setter, algorithm, lt.MatmulAlgoConfigAttribute.SPLITK_NUM, splits, 4)
        checked = np.zeros_like(offer)
        try:
            lt.matmul_algo_check(
                self._cublas.handle, self._desc, *self._layouts, algorithm, checked.ctypes.data
            )
        except lt.cuBLASLtError:
            return False
        return bool(checked["workspace_size"] <= offer["workspace_size"])

    def _ask(self, count: int, workspace: int, alignments: list[int]) -> list[HostArray]:
        lt = library()
        offers, found = np.zeros(count, lt.matmul_heuristic_result_dtype), ctypes.c_int32()
        question = (self._desc, *self._layouts, _preference(workspace, tuple(alignments)), count)
        with contextlib.suppress(lt.cuBLASLtError):
            lt.matmul_algo_get_heuristic(
                self._cublas.handle, *question, offers.ctypes.data, ctypes.addressof(found)
            )
        return [offers[n : n + 1] for n in range(found.value)]

    @property
    def algorithm(self) -> Hashable:
        """Matmuls that agree in this, and in their dtypes, run the same kernels."""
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
        alpha, residual = self._alpha, rest[-2] if call.residual else out
        library().matmul(
            *(self._cublas.handle, self._desc),
            *(alpha, b + self._offsets[1], first, a + self._offsets[0], second),
            *(alpha + self._scales.itemsize, residual, added, out, result),
            *(self._algorithm, workspace, self.workspace_bytes, int(stream)),
        )
