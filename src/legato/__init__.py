"""legato compiles a whole numerical program into one CUDA graph, or into C where there is no GPU."""

from math import e, inf, nan, pi

from legato import audio, fft, nn, signal
from legato.ir.dtypes import bool_ as bool
from legato.ops.core import install as _install
from legato.runtime.eager import EagerEvaluator as _EagerEvaluator
from legato.compiler.cache import compile_count
from legato.ir.dim import Dim
from legato.ir.dtypes import bfloat16, complex64, complex128, float16, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64
from legato.ir.errors import ArgumentError, AxisError, CompileError, DependencyError, DeviceError, DTypeError, Error, FileError, MissingFileError, OutOfMemoryError, OutOfRangeError, ShapeError, TraceError
from legato.ops.arithmetic import abs, add, ceil, clip, conj, divide, floor, floor_divide, imag, maximum, minimum, multiply, negative, pow, real, remainder, round, sign, square, subtract, trunc
from legato.ops.array import Array
from legato.ops.control import cond, fori_loop, while_loop
from legato.ops.conversion import asarray, astype, result_type
from legato.ops.creation import arange, full, full_like, ones, ones_like, zeros, zeros_like
from legato.ops.indexing import dynamic_slice, dynamic_update_slice, take
from legato.ops.linalg import matmul
from legato.ops.logic import bitwise_and, bitwise_invert, bitwise_left_shift, bitwise_or, bitwise_right_shift, bitwise_xor, equal, greater, greater_equal, isfinite, isinf, isnan, less, less_equal, logical_and, logical_not, logical_or, not_equal, where
from legato.ops.padding import pad
from legato.ops.reductions import all, any, argmax, argmin, max, mean, min, prod, std, sum, var
from legato.ops.transcendental import atan2, cos, erf, exp, expm1, log, log1p, log2, log10, rsqrt, sin, sqrt, tanh
from legato.ops.views import broadcast_to, concat, expand_dims, flip, matrix_transpose, moveaxis, permute_dims, reshape, squeeze, stack
from legato.runtime.devices import default_device, devices, memory_stats, synchronize
from legato.runtime.jit import jit
from legato.runtime.program import Program
from legato.runtime.signature import Spec

__version__ = "0.1.0"

newaxis = None

__all__ = ['audio', 'fft', 'nn', 'signal', 'bool', 'e', 'inf', 'nan', 'newaxis', 'pi', 'compile_count', 'Dim', 'bfloat16', 'complex64', 'complex128', 'float16', 'float32', 'float64', 'int8', 'int16', 'int32', 'int64', 'uint8', 'uint16', 'uint32', 'uint64', 'ArgumentError', 'AxisError', 'CompileError', 'DependencyError', 'DeviceError', 'DTypeError', 'Error', 'FileError', 'MissingFileError', 'OutOfMemoryError', 'OutOfRangeError', 'ShapeError', 'TraceError', 'abs', 'add', 'ceil', 'clip', 'conj', 'divide', 'floor', 'floor_divide', 'imag', 'maximum', 'minimum', 'multiply', 'negative', 'pow', 'real', 'remainder', 'round', 'sign', 'square', 'subtract', 'trunc', 'Array', 'cond', 'fori_loop', 'while_loop', 'asarray', 'astype', 'result_type', 'arange', 'full', 'full_like', 'ones', 'ones_like', 'zeros', 'zeros_like', 'dynamic_slice', 'dynamic_update_slice', 'take', 'matmul', 'bitwise_and', 'bitwise_invert', 'bitwise_left_shift', 'bitwise_or', 'bitwise_right_shift', 'bitwise_xor', 'equal', 'greater', 'greater_equal', 'isfinite', 'isinf', 'isnan', 'less', 'less_equal', 'logical_and', 'logical_not', 'logical_or', 'not_equal', 'where', 'pad', 'all', 'any', 'argmax', 'argmin', 'max', 'mean', 'min', 'prod', 'std', 'sum', 'var', 'atan2', 'cos', 'erf', 'exp', 'expm1', 'log', 'log1p', 'log2', 'log10', 'rsqrt', 'sin', 'sqrt', 'tanh', 'broadcast_to', 'concat', 'expand_dims', 'flip', 'matrix_transpose', 'moveaxis', 'permute_dims', 'reshape', 'squeeze', 'stack', 'default_device', 'devices', 'memory_stats', 'synchronize', 'jit', 'Program', 'Spec']

_install(_EagerEvaluator())
