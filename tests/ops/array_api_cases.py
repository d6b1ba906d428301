"""For each function of the array API standard, a way to draw a call that the standard defines."""

import numpy as np


def _dtypes(names):
    return [np.dtype(name) for name in names.split()]


BOOL = _dtypes("bool")
SIGNED = _dtypes("int8 int16 int32 int64")
UNSIGNED = _dtypes("uint8 uint16 uint32 uint64")
FLOAT = _dtypes("float32 float64")
COMPLEX = _dtypes("complex64 complex128")
INT = SIGNED + UNSIGNED
INEXACT = FLOAT + COMPLEX
# Repeated so that floats, which have the most edge cases, are drawn as often as integers.
REAL = INT + FLOAT * 4
NUMERIC = REAL + COMPLEX * 2
ALL = NUMERIC + BOOL * 2

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, 2.5, -3.0]


def call(*args, **kwargs):
    return args, kwargs


class Draw:
    """Random arguments, with NumPy's arrays and dtypes in place of a namespace's."""

    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)

    def integer(self, low, high):
        return int(self.rng.integers(low, high, endpoint=True))

    def pick(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def flag(self):
        return self.pick(False, True)

    def some(self, **keywords):
        """Each keyword is given or left at its default."""
        return {name: value for name, value in keywords.items() if self.integer(0, 2)}

    def size(self, empty=True):
        return self.pick(*[0] * empty, 1, 1, 2, 2, 3, 3, 4, 5)

    def shape(self, least=0, most=3, empty=True):
        return tuple(self.size(empty) for _ in range(self.integer(least, most)))

    def narrowed(self, shape):
        """A shape that broadcasts to `shape`."""
        kept = shape[self.pick(0, self.integer(0, len(shape))) :]
        return tuple(self.pick(size, size, 1) for size in kept)

    def axis(self, ndim):
        return self.integer(-ndim, ndim - 1)

    def distinct_axes(self, ndim, count=None):
        count = self.integer(0, ndim) if count is None else count
        return tuple(int(a) - ndim * self.flag() for a in self.rng.permutation(ndim)[:count])

    def axes(self, ndim):
        return self.pick(None, self.distinct_axes(ndim), *[self.axis(ndim or 1)] * bool(ndim))

    def partner(self, dtype, among=ALL):
        """A dtype that the standard promotes with `dtype`."""
        families = (BOOL, UNSIGNED, SIGNED + UNSIGNED[:-1], INEXACT)
        family = self.pick(*(family for family in families if dtype in family))
        return self.pick(dtype, self.pick(*(other for other in family if other in among)))

    def floats(self, shape, special):
        values = self.rng.uniform(-4, 4, shape)
        chosen = self.rng.random(shape) < self.pick(0.1, 0.6) * special
        return np.where(chosen, self.rng.choice(SPECIAL, shape), values)

    def array(self, dtypes=ALL, shape=None, special=True):
        dtype = self.pick(*dtypes)
        shape = self.shape() if shape is None else shape
        x = np.empty(shape, dtype)
        if dtype.kind == "b":
            x[...] = self.rng.random(shape) < 0.5
        elif dtype.kind in "iu":
            x[...] = self.rng.integers(-9 * (dtype.kind == "i"), 10, shape)
            ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
            np.copyto(x, self.rng.choice(ends, shape), where=self.rng.random(shape) < 0.1 * special)
        else:
            x.real = self.floats(shape, special)
            if dtype.kind == "c":
                x.imag = self.floats(shape, special)
        return x

    def tame(self, dtypes=ALL, shape=None):
        return self.array(dtypes, shape, special=False)

    def beside(self, x, shape, among=ALL, special=True):
        return self.array([self.partner(x.dtype, among)], shape, special)

    def number(self, dtype):
        return self.tame([dtype], ()).item()

    def indices(self, length, shape):
        return np.asarray(self.rng.integers(-length, length, shape), self.pick(*SIGNED[2:]))

    def slice(self, length):
        start, stop = (self.pick(None, self.integer(-length, length - 1)) for _ in range(2))
        return slice(start, stop, self.pick(None, 1, 2, -1, -2))


def unary(dtypes, complex_special=True):
    def case(d):
        dtype = d.pick(*dtypes)
        return call(d.array([dtype], special=complex_special or dtype.kind != "c"))

    return case


def binary(dtypes, natural=False):
    """With `natural`, an integer on the right is small and not negative."""

    def case(d):
        dtype, shape = d.pick(*dtypes), d.shape()
        types = dtype, d.partner(dtype, dtypes)
        # The standard leaves most of complex arithmetic on infinities open.
        special = not any(t.kind == "c" for t in types)
        a, b = (d.array([t], d.narrowed(shape), special) for t in types)
        if natural and dtype.kind in "iu":
            b = np.asarray(b % 7)
        number = abs(d.number(dtype)) if natural else d.number(dtype)
        if a.dtype != b.dtype:
            return call(a, b)
        return d.pick(call(a, b), call(a, b), call(a, number), call(number, b))

    return case


def reduction(dtypes, empty=True, special=True, extra=lambda d, x: {}):
    def case(d):
        dtype = d.pick(*dtypes)
        x = d.array([dtype], d.shape(empty=empty), special and dtype.kind != "c")
        return call(x, **d.some(axis=d.axes(x.ndim), keepdims=d.flag(), **extra(d, x)))

    return case


def wider(d, x):
    return {"dtype": d.pick(None, np.promote_types(x.dtype, d.partner(x.dtype)))}


def correction(d, x):
    return {"correction": d.pick(0, 0.5, 1)}


def cumulative(d):
    x = d.tame(NUMERIC, d.shape(1))
    axis = {} if x.ndim == 1 and d.flag() else {"axis": d.axis(x.ndim)}
    return call(x, **axis, **d.some(include_initial=d.flag(), **wider(d, x)))


def arg_extreme(d):
    x = d.array(REAL, d.shape(empty=False))
    return call(x, **d.some(axis=d.axis(x.ndim) if x.ndim else None, keepdims=d.flag()))


def without_nan(x):
    """The standard does not say where NaN sorts, nor which of two zeros stands for both."""
    return np.where((x != x) | (x == 0), x.dtype.type(0), x)


def ordering(d):
    x = without_nan(d.array(REAL, d.shape(1)))
    return call(x, **d.some(axis=d.axis(x.ndim), descending=d.flag(), stable=True))


def searchsorted(d):
    x = without_nan(d.array(REAL, d.shape(1, 1)))
    values, side = without_nan(d.array([x.dtype])), d.some(side=d.pick("left", "right"))
    return d.pick(call(np.sort(x), values, **side), call(x, values, sorter=np.argsort(x), **side))


def unique(d):
    x = d.array(REAL + BOOL)
    return call(np.where(x == 0, x.dtype.type(0), x))


def filled(d):
    return call(d.pick(d.shape(), d.size()), **d.some(dtype=d.pick(*ALL)))


def like(d):
    return call(d.array(), **d.some(dtype=d.pick(*ALL)))


def full(d):
    dtype = d.pick(*ALL)
    return call(d.shape(), d.number(dtype), **d.some(dtype=dtype))


def full_like(d):
    x, dtype = d.array(), d.pick(*ALL)
    return d.pick(call(x, d.number(x.dtype)), call(x, d.number(dtype), dtype=dtype))


def arange(d):
    unit = d.pick(1, 0.25)
    start, stop, step = d.integer(-9, 9) * unit, d.integer(-9, 9) * unit, d.pick(1, 3, -2) * unit
    dtype = d.some(dtype=d.pick(*FLOAT, *SIGNED * (unit == 1)))
    return d.pick(call(stop, **dtype), call(start, stop, **dtype), call(start, stop, step, **dtype))


def linspace(d):
    dtype = d.pick(*INEXACT)
    ends = d.number(dtype), d.number(dtype)
    return call(*ends, d.integer(0, 9), **d.some(dtype=dtype, endpoint=d.flag()))


def asarray(d):
    x = d.tame()
    data = d.pick(x, x.tolist())
    return call(data, **d.some(dtype=x.dtype, copy=d.pick(None, True)))


def astype(d):
    x = d.tame()
    target = d.pick(*(COMPLEX if x.dtype.kind == "c" else ALL))
    source = np.asarray(abs(x)) if target.kind == "u" else x
    return call(source, target, **d.some(copy=d.flag()))


def meshgrid(d):
    dtype = d.pick(*NUMERIC)
    vectors = [d.array([dtype], d.shape(1, 1)) for _ in range(d.integer(0, 3))]
    return call(*vectors, **d.some(indexing=d.pick("xy", "ij")))


def triangle(d):
    return call(d.array(ALL, d.shape(2, 4)), **d.some(k=d.integer(-5, 5)))


def clip(d):
    x = d.array(REAL)
    low, high = (d.array([x.dtype], d.narrowed(x.shape)) for _ in range(2))
    low, high = d.pick((np.asarray(np.minimum(low, 2)), np.asarray(np.maximum(high, 2))), (1, 3))
    return call(x, **d.some(min=low, max=high))


def where(d):
    shape = d.shape()
    condition, a = d.array(BOOL, d.narrowed(shape)), d.array(ALL, d.narrowed(shape))
    return call(condition, a, d.pick(d.beside(a, d.narrowed(shape)), d.number(a.dtype)))


def take(d):
    x = d.array(ALL, d.shape(1, empty=False))
    axis = d.axis(x.ndim)
    indices = d.indices(x.shape[axis], d.shape(1, 1))
    return call(x, indices, **(d.some(axis=axis) if x.ndim == 1 else {"axis": axis}))


def resized(shape, axis, size):
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def take_along_axis(d):
    x = d.array(ALL, d.shape(1, empty=False))
    keywords = d.some(axis=d.axis(x.ndim))
    axis = keywords.get("axis", -1)
    return call(x, d.indices(x.shape[axis], resized(x.shape, axis, d.size())), **keywords)


def matmul(d):
    batch, inner = d.shape(0, 2), d.size()
    left, right = (*d.narrowed(batch), d.size(), inner), (*d.narrowed(batch), inner, d.size())
    a = d.tame(NUMERIC, d.pick(left, left, (inner,)))
    return call(a, d.beside(a, d.pick(right, right, (inner,)), special=False))


def tensordot(d):
    a = d.tame(NUMERIC)
    count = d.integer(0, a.ndim)
    shape = [*a.shape[a.ndim - count :], *d.shape(0, 2)]
    axes = count
    if d.flag():
        axes = d.distinct_axes(a.ndim, count), d.distinct_axes(len(shape), count)
        for i, j in zip(*axes, strict=True):
            shape[j] = a.shape[i]
    b = d.beside(a, tuple(shape), special=False)
    return call(a, b) if axes == 2 else call(a, b, axes=axes)


def vecdot(d):
    before, after, length = d.shape(0, 2), d.shape(0, 1), d.size()
    a = d.tame(NUMERIC, (*d.narrowed(before), length, *after))
    b = d.beside(a, (*d.narrowed(before), length, *after), special=False)
    return call(a, b, axis=-1 - len(after)) if after else call(a, b)


def broadcast_arrays(d):
    shape = d.shape()
    return call(*(d.array(ALL, d.narrowed(shape)) for _ in range(d.integer(0, 3))))


def broadcast_to(d):
    shape = d.shape()
    return call(d.array(ALL, d.narrowed(shape)), shape)


def concat(d):
    x = d.array(ALL, d.shape(1))
    keywords = d.some(axis=d.pick(None, d.axis(x.ndim), d.axis(x.ndim)))
    dtype, axis = d.partner(x.dtype), keywords.get("axis") or 0
    others = [d.array([dtype], resized(x.shape, axis, d.size())) for _ in range(d.integer(0, 2))]
    return call(d.pick(list, tuple)([x, *others]), **keywords)


def stack(d):
    x = d.array()
    return call([x, *[d.beside(x, x.shape)] * d.integer(0, 2)], **d.some(axis=d.axis(x.ndim + 1)))


def on_array(arguments, least=0):
    """A case whose first argument is any array, and whose others depend on it."""

    def case(d):
        x = d.array(ALL, d.shape(least))
        args, kwargs = arguments(d, x)
        return call(x, *args, **kwargs)

    return case


def moveaxis(d, x):
    source = d.distinct_axes(x.ndim)
    several = call(source, d.distinct_axes(x.ndim, len(source)))
    return d.pick(several, call(d.axis(x.ndim), d.axis(x.ndim)))


def reshape(d, x):
    shape = (*d.rng.permutation(x.shape).tolist(), *[1] * d.flag())
    if shape and x.size and d.flag():
        shape = (-1, *shape[2:])
    return call(shape, **d.some(copy=d.pick(None, True)))


def roll(d, x):
    axis = d.axes(x.ndim)
    shift = d.integer(-7, 7)
    if isinstance(axis, tuple) and axis and d.flag():
        return call(tuple(d.integer(-7, 7) for _ in axis), axis=axis)
    return call(shift, **d.some(axis=axis)) if x.ndim else call(shift)


def repeat(d, x):
    axis = d.axis(x.ndim) if x.ndim and d.flag() else None
    length = x.size if axis is None else x.shape[axis]
    counts = d.rng.integers(0, 4, d.pick(length, 1))
    return call(d.pick(d.integer(0, 3), counts), axis=axis)


def squeeze(d):
    shape = d.shape(1)
    axes = d.distinct_axes(len(shape), d.integer(1, len(shape)))
    for axis in axes:
        shape = resized(shape, axis, 1)
    return call(d.array(ALL, shape), axis=d.pick(axes, axes[0]))


def diff(d):
    x = d.tame(NUMERIC, d.shape(1))
    keywords = d.some(axis=d.axis(x.ndim), n=d.integer(1, 3))
    axis = keywords.get("axis", -1)
    before, after = (d.tame([x.dtype], resized(x.shape, axis, d.size())) for _ in range(2))
    return call(x, **keywords, **d.some(prepend=before, append=after))


def result_type(d):
    x = d.array()
    return call(x, d.partner(x.dtype), *[d.number(x.dtype)] * d.flag())


KINDS = (
    *("bool", "signed integer", "unsigned integer", "integral"),
    *("real floating", "complex floating", "numeric"),
)


def isdtype(d):
    kinds = [d.pick(*KINDS, d.pick(*ALL)) for _ in range(2)]
    return call(d.pick(*ALL), d.pick(kinds[0], tuple(kinds)))


def dtype_or_array(d, dtypes):
    return d.pick(d.pick(*dtypes), d.array(dtypes))


def each(names, case):
    return dict.fromkeys(names.split(), case)


ELEMENTWISE = {
    **each("acos acosh asin asinh atan atanh cos cosh exp expm1 log", unary(INEXACT)),
    **each("log1p log2 log10 sin sinh sqrt tan tanh", unary(INEXACT)),
    **each("abs conj isfinite isinf isnan negative positive real round", unary(NUMERIC)),
    **each("sign square", unary(NUMERIC, complex_special=False)),
    **each("ceil floor trunc", unary(REAL)),
    "reciprocal": unary(INEXACT, complex_special=False),
    "imag": unary(COMPLEX),
    "signbit": unary(FLOAT),
    "logical_not": unary(BOOL),
    "bitwise_invert": unary(INT + BOOL),
    **each("add subtract multiply", binary(NUMERIC)),
    **each("equal not_equal", binary(ALL)),
    **each("greater greater_equal less less_equal maximum minimum", binary(REAL)),
    **each("floor_divide remainder", binary(REAL)),
    **each("atan2 copysign hypot logaddexp nextafter", binary(FLOAT)),
    **each("logical_and logical_or logical_xor", binary(BOOL)),
    **each("bitwise_and bitwise_or bitwise_xor", binary(INT + BOOL)),
    **each("bitwise_left_shift bitwise_right_shift", binary(INT, natural=True)),
    "divide": binary(INEXACT),
    "pow": binary(NUMERIC, natural=True),
    "clip": clip,
}

CASES = {
    **ELEMENTWISE,
    **each("empty ones zeros", filled),
    **each("empty_like ones_like zeros_like", like),
    **each("tril triu", triangle),
    "arange": arange,
    "asarray": asarray,
    "eye": lambda d: call(*d.shape(1, 2), **d.some(k=d.integer(-4, 4), dtype=d.pick(*ALL))),
    "from_dlpack": lambda d: call(d.array()),
    "full": full,
    "full_like": full_like,
    "linspace": linspace,
    "meshgrid": meshgrid,
    "astype": astype,
    "can_cast": lambda d: call(dtype_or_array(d, ALL), d.pick(*ALL)),
    "finfo": lambda d: call(dtype_or_array(d, INEXACT)),
    "iinfo": lambda d: call(dtype_or_array(d, INT)),
    "isdtype": isdtype,
    "result_type": result_type,
    "take": take,
    "take_along_axis": take_along_axis,
    "matmul": matmul,
    "matrix_transpose": on_array(lambda d, x: call(), least=2),
    "tensordot": tensordot,
    "vecdot": vecdot,
    "broadcast_arrays": broadcast_arrays,
    "broadcast_to": broadcast_to,
    "concat": concat,
    "expand_dims": on_array(lambda d, x: call(axis=d.axis(x.ndim + 1))),
    "flip": on_array(lambda d, x: call(**d.some(axis=d.axes(x.ndim)))),
    "moveaxis": on_array(moveaxis, least=1),
    "permute_dims": on_array(lambda d, x: call(tuple(d.rng.permutation(x.ndim).tolist()))),
    "repeat": on_array(repeat),
    "reshape": on_array(reshape),
    "roll": on_array(roll),
    "squeeze": squeeze,
    "stack": stack,
    "tile": on_array(lambda d, x: call(d.shape())),
    "unstack": on_array(lambda d, x: call(**d.some(axis=d.axis(x.ndim))), least=1),
    **each("argmax argmin", arg_extreme),
    **each("all any count_nonzero", reduction(ALL)),
    "nonzero": on_array(lambda d, x: call(), least=1),
    "searchsorted": searchsorted,
    "where": where,
    **each("unique_all unique_counts unique_inverse unique_values", unique),
    **each("argsort sort", ordering),
    **each("cumulative_prod cumulative_sum", cumulative),
    **each("max min", reduction(REAL, empty=False)),
    "sum": reduction(NUMERIC, extra=wider),
    "prod": reduction(NUMERIC, special=False, extra=wider),
    "mean": reduction(INEXACT),
    **each("std var", reduction(FLOAT, extra=correction)),
    "diff": diff,
}


def with_spectrum(d, rows, columns, values):
    """Matrices whose singular values are among `values`, so that rounding decides nothing."""
    dtype, batch, k = d.pick(*INEXACT), d.shape(0, 2), min(rows, columns)
    wide = [np.promote_types(dtype, np.float64)]
    u, v = (np.linalg.qr(d.tame(wide, (*batch, n, k))).Q for n in (rows, columns))
    return ((u * d.rng.choice(values, (*batch, 1, k))) @ v.mT).astype(dtype)


def regular(d, square=True):
    n = d.size()
    return with_spectrum(d, n, n if square else d.size(), [0.75, 1, 1.25])


def hermitian(d, definite=False):
    x = regular(d)
    return x @ x.mT.conj() if definite else x + x.mT.conj()


def solve(d):
    a = regular(d)
    *batch, n, _ = a.shape
    stack = *d.pick(d.narrowed(batch), (d.size(), *batch)), n, d.size()
    return call(a, d.beside(a, d.pick((n,), stack, stack), special=False))


def truncating(d):
    rows, columns = d.size(empty=False), d.size(empty=False)
    if d.flag():
        return call(with_spectrum(d, rows, columns, [1, 2]))
    x = with_spectrum(d, rows, columns, [0, 0.01, 1, 1])
    each_matrix = np.full(d.narrowed(x.shape[:-2]), 0.1, x.real.dtype)
    return call(x, rtol=d.pick(0.1, each_matrix))


def cross(d):
    before, after = d.shape(0, 2), d.shape(0, 1)
    a = d.tame(NUMERIC, (*d.narrowed(before), 3, *after))
    b = d.beside(a, (*d.narrowed(before), 3, *after), special=False)
    return call(a, b, axis=-1 - len(after)) if after else call(a, b)


def outer(d):
    a = d.tame(NUMERIC, d.shape(1, 1))
    return call(a, d.beside(a, d.shape(1, 1), special=False))


def trace(d):
    x = d.tame(NUMERIC, d.shape(2, 4))
    return call(x, **d.some(offset=d.integer(-5, 5), **wider(d, x)))


def vector_norm(d):
    dtype, order = d.pick(*INEXACT), d.pick(0, 1, 2, 2, 3, 0.5, -1, -2.5, np.inf, -np.inf)
    x = d.array([dtype], d.shape(empty=order >= 0), special=dtype.kind != "c")
    return call(x, **d.some(axis=d.axes(x.ndim), keepdims=d.flag(), ord=order))


def matrix_norm(d):
    order = d.pick("fro", "nuc", None, 1, -1, 2, -2, np.inf, -np.inf)
    x = d.tame(INEXACT, d.shape(2, 4, empty=order not in (-1, -2, -np.inf)))
    return call(x, **d.some(keepdims=d.flag(), ord=order))


LINALG = {
    **{name: CASES[name] for name in ("matmul", "matrix_transpose", "tensordot", "vecdot")},
    **each("det inv slogdet", lambda d: call(regular(d))),
    **each("eigh eigvalsh", lambda d: call(hermitian(d))),
    **each("matrix_rank pinv", truncating),
    "cholesky": lambda d: call(hermitian(d, definite=True), **d.some(upper=d.flag())),
    "cross": cross,
    "diagonal": lambda d: call(d.array(ALL, d.shape(2, 4)), **d.some(offset=d.integer(-5, 5))),
    "matrix_norm": matrix_norm,
    "matrix_power": lambda d: call(regular(d), d.integer(-3, 5)),
    "outer": outer,
    "qr": lambda d: call(regular(d, square=False), **d.some(mode=d.pick("reduced", "complete"))),
    "solve": solve,
    "svd": lambda d: call(d.tame(INEXACT, d.shape(2, 4)), **d.some(full_matrices=d.flag())),
    "svdvals": lambda d: call(d.tame(INEXACT, d.shape(2, 4))),
    "trace": trace,
    "vector_norm": vector_norm,
}


def basic_index(d):
    x = d.array(ALL, d.shape(empty=False))
    key = [d.pick(d.axis(size), d.slice(size)) for size in x.shape]
    if d.flag():
        start = d.integer(0, x.ndim)
        key[start : d.integer(start, x.ndim)] = [...]
    if d.flag():
        key.insert(d.integer(0, len(key)), None)
    return call(x, tuple(key))


def mask_index(d):
    x = d.array()
    return call(x, d.array(BOOL, x.shape[: d.integer(0, x.ndim)]))


def array_index(d):
    x, shape = d.array(ALL, d.shape(1, empty=False)), d.shape(1, 2)
    key = (d.indices(n, d.narrowed(shape)) if d.integer(0, 3) else d.axis(n) for n in x.shape)
    return call(x, tuple(key))


INDEXING = {"basic": basic_index, "mask": mask_index, "arrays": array_index}
