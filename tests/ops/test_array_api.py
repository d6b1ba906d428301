"""The array API standard and its linalg extension, against `array_api_strict` on random calls."""

import dataclasses
import inspect
import operator
import warnings
import zlib

import array_api_strict as strict
import einops.array_api as einops
import numpy as np
import optree
import pytest
from einops import rearrange, reduce, repeat

import legato as lg
from tests.ops.array_api_cases import (
    ALL,
    CASES,
    ELEMENTWISE,
    INDEXING,
    KINDS,
    LINALG,
    SPECIAL,
    Draw,
)
from tests.support import assert_close, at_once_and_jitted, normal

VERSION = "2024.12"
# What `array_api_strict` exports beside this version of the standard.
LATER = {"broadcast_shapes", "isin"}
FUNCTIONS = sorted(
    name
    for name in strict.__all__
    if inspect.isfunction(getattr(strict, name)) and "strict" not in name and name not in LATER
)
#: These give shapes that depend on data, or no arrays, or take foreign memory.
NOT_TRACED = {
    *("nonzero", "repeat", "unique_all", "unique_counts", "unique_inverse", "unique_values"),
    *("can_cast", "finfo", "iinfo", "isdtype", "result_type", "from_dlpack"),
}
#: The standard leaves the sign of a zero from these open.
UNSIGNED_ZEROS = {"clip", "maximum", "minimum", "sign"}
OPERATORS = {
    "abs": "abs", "neg": "negative", "pos": "positive", "invert": "bitwise_invert",
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "pow",
    "floordiv": "floor_divide", "mod": "remainder", "matmul": "matmul",
    "and_": "bitwise_and", "or_": "bitwise_or", "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift",
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal",
    "eq": "equal", "ne": "not_equal",
}  # fmt: skip


@pytest.fixture(autouse=True)
def _version():
    with strict.ArrayAPIStrictFlags(api_version=VERSION):
        yield


@pytest.fixture
def reference():
    with lg.default_device("reference"):
        yield


def examples(name, case, device="reference", count=60):
    """Calls from `case`. Each needs new kernels, so a device that compiles gets one large one."""
    seed = zlib.crc32(name.encode())
    if device == "reference":
        return [case(Draw(seed, number)) for number in range(count)]
    return sorted(examples(name, case, count=8), key=elements)[-1:]


def elements(call):
    return sum(x.size for x in optree.tree_leaves(call) if isinstance(x, np.ndarray))


def run(xp, function, call):
    def convert(x):
        if isinstance(x, np.dtype):
            return getattr(xp, x.name)
        return xp.asarray(x.copy()) if isinstance(x, np.ndarray) else x

    args, kwargs = optree.tree_map(convert, call)
    return function(*args, **kwargs)


def run_traced(function, call, dynamic=True):
    leaves, structure = optree.tree_flatten(call)
    arrays = {n: x for n, x in enumerate(leaves) if isinstance(x, np.ndarray)}

    def traced(given):
        args, kwargs = structure.unflatten(given.get(n, x) for n, x in enumerate(leaves))
        return function(*args, **kwargs)

    # A dynamic axis never broadcasts.
    specs = {
        n: lg.Spec([f"n{s}" if dynamic and s != 1 else s for s in x.shape], x.dtype)
        for n, x in arrays.items()
    }
    return lg.jit(traced).compile(specs)(arrays)


def on_host(result):
    """A result of either namespace, in NumPy's arrays and dtypes."""
    if isinstance(result, list | tuple):
        fields = getattr(result, "_fields", None)
        parts = [on_host(part) for part in result]
        return dict(zip(fields, parts, strict=True)) if fields else type(result)(parts)
    if dataclasses.is_dataclass(result):
        return {name: on_host(value) for name, value in vars(result).items()}
    if isinstance(result, lg.Array):
        return np.asarray(result)
    if isinstance(result, np.dtype | int | float):
        return result
    if hasattr(result, "shape"):
        return np.from_dlpack(result)
    return next(dtype for dtype in ALL if getattr(strict, dtype.name) == result)


def standard(function, call):
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return on_host(run(strict, function, call))


def expected(name, call):
    """What the standard gives, with legato's choices where it allows one."""
    # NumPy, and so `array_api_strict`, departs from the standard's special cases in these.
    if name in ("expm1", "log1p") and call[0][0].dtype.kind == "c":
        with np.errstate(all="ignore"):
            (z,) = call[0]
            return np.asarray(np.exp(z) - 1 if name == "expm1" else np.log(z - -1))
    result = standard(getattr(strict, name.replace("empty", "zeros")), call)
    if name == "unique_values":
        return np.sort(result)
    if not any(isinstance(x, np.ndarray | np.dtype) for x in optree.tree_leaves(call)):
        defaults = {lg.float64: lg.float32, lg.complex128: lg.complex64}
        return optree.tree_map(lambda x: x.astype(defaults.get(x.dtype, x.dtype)), result)
    return result


def assert_same(name, call, actual, wanted):
    assert_leaves_same(name, call, on_host(actual), wanted)


def assert_leaves_same(name, call, actual, wanted):
    note = f"{name}{call}"
    actuals, structure = optree.tree_flatten(actual)
    wanteds, wanted_structure = optree.tree_flatten(wanted)
    assert structure == wanted_structure, note
    for a, b in zip(actuals, wanteds, strict=True):
        assert type(a) is type(b), note
        if not isinstance(b, np.ndarray):
            assert a == b, note
        elif b.dtype.kind in "fc":
            assert (a.shape, a.dtype) == (b.shape, b.dtype), note
            assert_floats_same(name, a, b, note)
        else:
            np.testing.assert_array_equal(a, b, note, strict=True)


def assert_floats_same(name, a, b, note):
    limit = 0 if name == "nextafter" else 40 * np.finfo(b.dtype).eps
    if b.dtype.kind == "c":
        finite = np.isfinite(b)
        np.testing.assert_allclose(a[finite], b[finite], limit, 4 * limit, err_msg=note)
        # The signs that the standard fixes for these are in test_complex_math.py.
        a, b = (np.abs([x[~finite].real, x[~finite].imag]) for x in (a, b))
    elif name in ELEMENTWISE.keys() - UNSIGNED_ZEROS:
        np.testing.assert_array_equal(np.signbit(a[b == 0]), np.signbit(b[b == 0]), note)
    np.testing.assert_allclose(a, b, limit, 0 if name in ELEMENTWISE else 4 * limit, err_msg=note)


def test_every_function_of_the_standard_has_a_case():
    assert sorted([*CASES, "__array_namespace_info__"]) == FUNCTIONS


def test_every_name_of_the_standard_is_exported():
    names = {*FUNCTIONS, *(dtype.name for dtype in ALL), "e", "inf", "nan", "newaxis", "pi"}
    assert {name for name in names if not hasattr(lg, name)} == set()
    assert {name for name in names - set(lg.__all__) if not name.startswith("_")} == set()
    assert lg.__array_api_version__ == VERSION
    np.testing.assert_equal([lg.e, lg.inf, lg.nan, lg.pi], [np.e, np.inf, np.nan, np.pi])
    assert lg.newaxis is None


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_takes_the_keywords_and_defaults_of_the_standard(name):
    ours = inspect.signature(getattr(lg, name))
    theirs = inspect.signature(getattr(strict, name)).parameters.values()
    named = [p for p in theirs if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    ours.bind(*(p for p in theirs if p.kind == p.POSITIONAL_ONLY), **{p.name: p for p in named})
    ours.bind_partial(*(p for p in theirs if p.kind <= p.POSITIONAL_OR_KEYWORD))
    for p in named:
        if p.default is not p.empty:
            # `array_api_strict` has a marker of its own for None where a keyword is recent.
            default = p.default if isinstance(p.default, int | float | str) else None
            assert ours.parameters[p.name].default == default, p.name


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(8)
def test_a_function_gives_what_the_standard_says(name, device):
    for call in examples(name, CASES[name], device):
        assert_same(name, call, run(lg, getattr(lg, name), call), expected(name, call))


@pytest.mark.parametrize("dtype", [lg.float32, lg.float64], ids=str)
def test_every_pair_of_special_values_gives_what_the_standard_says(dtype, device):
    x = np.array([*SPECIAL, 1e-30, -1e30], dtype)
    calls = {}
    for name in ELEMENTWISE:
        if not name.startswith(("bitwise", "logical", "imag")):
            binary = "x2" in inspect.signature(getattr(strict, name)).parameters
            calls[name] = (x[:, None], x) if binary else (x,), {}
    results = lg.jit(lambda calls: {n: getattr(lg, n)(*calls[n][0]) for n in calls})(calls)
    for name, call in calls.items():
        assert_same(name, call, results[name], expected(name, call))


@pytest.mark.parametrize("name", sorted(CASES.keys() - NOT_TRACED))
def test_a_function_gives_the_same_under_jit_with_dynamic_axes(name, reference):
    for call in examples(name, CASES[name], count=15):
        # `unstack` needs to know how many arrays it gives.
        actual = run_traced(getattr(lg, name), call, dynamic=name != "unstack")
        assert_same(name, call, actual, expected(name, call))


def test_linalg_has_every_function_of_the_extension_and_each_has_a_case():
    assert sorted(LINALG) == sorted(strict.linalg.__all__)
    assert set(lg.linalg.__all__) - set(LINALG) == {"lstsq", "solve_triangular"}
    assert set(lg.linalg.__all__) >= set(LINALG)


@pytest.mark.parametrize("name", LINALG)
def test_a_function_of_linalg_has_exactly_the_signature_of_the_standard(name):
    def parameters(xp):
        found = inspect.signature(getattr(xp.linalg, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in found]

    assert parameters(lg) == parameters(strict)


def whatever_the_basis(name, result):
    """The standard leaves open the phases of these vectors, and the bases of their spaces."""
    if name not in ("eigh", "svd"):
        return result
    if name == "eigh":
        values, u = result["eigenvalues"], result["eigenvectors"]
        vh = u.mT.conj()
    else:
        u, values, vh = result["U"], result["S"], result["Vh"]
    k = values.shape[-1]
    product = (u[..., :k] * values[..., None, :]) @ vh[..., :k, :]
    layout = {field: f"{x.dtype}{x.shape}" for field, x in result.items()}
    return str(layout), values, product / 4, u.mT.conj() @ u, vh @ vh.mT.conj()


def assert_linalg_same(name, call, actual):
    results = on_host(actual), standard(getattr(strict.linalg, name), call)
    assert_leaves_same(name, call, *(whatever_the_basis(name, x) for x in results))


@pytest.mark.parametrize("name", LINALG)
@pytest.mark.sampled(12)
def test_a_function_of_linalg_gives_what_the_standard_says(name, device):
    for call in examples(name, LINALG[name], device, count=10):
        assert_linalg_same(name, call, run(lg, getattr(lg.linalg, name), call))


@pytest.mark.parametrize("name", LINALG)
def test_a_function_of_linalg_gives_the_same_under_jit_with_dynamic_axes(name, reference):
    for call in examples(f"jit {name}", LINALG[name], count=2):
        assert_linalg_same(name, call, run_traced(getattr(lg.linalg, name), call))


@pytest.mark.slow
@pytest.mark.parametrize("name", LINALG)
def test_a_function_of_linalg_gives_what_the_standard_says_in_many_more_calls(name, reference):
    function = getattr(lg.linalg, name)
    for number, call in enumerate(examples(f"more {name}", LINALG[name], count=80)):
        actual = run(lg, function, call) if number % 4 else run_traced(function, call)
        assert_linalg_same(name, call, actual)


def test_floor_division_of_infinities_is_numpys_and_not_the_standards(device):
    x1 = lg.asarray([np.inf, -np.inf, 1.0, -1.0, np.inf])
    x2 = lg.asarray([2.0, 2.0, -np.inf, np.inf, 0.0])
    np.testing.assert_array_equal(x1 // x2, [np.nan, np.nan, -1, -1, np.inf])


@pytest.mark.parametrize(("symbol", "name"), OPERATORS.items())
def test_an_operator_gives_what_the_standard_says(symbol, name, reference):
    for call in examples(symbol, CASES[name], count=30):
        assert_same(name, call, run(lg, getattr(operator, symbol), call), expected(name, call))


@pytest.mark.parametrize("kind", INDEXING)
def test_indexing_gives_what_the_standard_says(kind, device):
    for call in examples(kind, INDEXING[kind], device, count=200):
        assert_same(kind, call, run(lg, operator.getitem, call), standard(operator.getitem, call))


def test_an_operator_in_place_rebinds_the_name_and_changes_no_array(reference):
    x = before = lg.asarray([1, 2])
    x += 1
    assert (x.tolist(), before.tolist()) == ([2, 3], [1, 2])


def test_an_array_has_the_attributes_of_the_standard(device):
    host = normal(2, 3)
    x = lg.asarray(host)
    assert (x.dtype, x.device, x.ndim, x.shape, x.size) == (lg.float32, device, 2, (2, 3), 6)
    assert_close([x.T, x[None].mT], [host.T, host[None].mT])
    moved = x.to_device("reference", stream=None)
    assert (moved.device, moved.tolist()) == ("reference", host.tolist())
    assert x.__array_namespace__() is x.__array_namespace__(api_version=VERSION) is lg
    with pytest.raises(ValueError, match=r"2019\.01"):
        x.__array_namespace__(api_version="2019.01")


def test_an_array_crosses_by_dlpack(cpu):
    x = lg.asarray(normal(2, 3))
    assert x.__dlpack_device__() == (1, 0)
    assert_close(np.from_dlpack(x), normal(2, 3))


@pytest.mark.parametrize("convert", [bool, int, float, complex, operator.index])
def test_a_scalar_converts_to_a_python_number(convert, reference):
    for value in (0, 3) if convert is operator.index else (True, 0, 3, -2.5):
        actual, wanted = convert(lg.asarray(value)), convert(strict.asarray(value))
        assert (type(actual), actual) == (type(wanted), wanted)


def test_the_namespace_describes_itself(device):
    ours, theirs = lg.__array_namespace_info__(), strict.__array_namespace_info__()
    assert ours.capabilities() == theirs.capabilities()
    assert ours.default_device() == device
    assert device in ours.devices()
    assert ours.default_dtypes(device=device) == {
        "real floating": lg.asarray(1.0).dtype,
        "complex floating": lg.asarray(1j).dtype,
        "integral": lg.asarray(1).dtype,
        "indexing": lg.argmax(lg.ones(1)).dtype,
    }
    for kind in (None, *KINDS, ("bool", "integral")):
        assert ours.dtypes(kind=kind) == {n: getattr(lg, n) for n in theirs.dtypes(kind=kind)}


def test_einops_works_at_once_and_under_jit(device):
    def function(x, y):
        packed, shapes = einops.pack([x, y], "b * c")
        return [
            einops.rearrange(x, "b (h p) w c -> b h (w p c)", p=2),
            einops.rearrange([y, -y], "n b c -> b (n c)"),
            einops.reduce(x, "b (h p) w c -> b c h", "max", p=2),
            einops.reduce(x, "b ... c -> c b", "mean"),
            einops.repeat(y, "b c -> b n (c 2)", n=3),
            packed,
            *einops.unpack(packed, shapes, "b * c"),
        ]

    x, y = normal(2, 4, 3, 5), normal(2, 5)
    wanted = [
        rearrange(x, "b (h p) w c -> b h (w p c)", p=2),
        rearrange([y, -y], "n b c -> b (n c)"),
        reduce(x, "b (h p) w c -> b c h", "max", p=2),
        reduce(x, "b ... c -> c b", "mean"),
        repeat(y, "b c -> b n (c 2)", n=3),
        np.concatenate([x.reshape(2, 12, 5), y[:, None]], 1),
        x,
        y,
    ]
    for actual in at_once_and_jitted(function, x, y):
        assert_close(actual, wanted)


def standard_functions():
    extensions = (strict.fft, lg.fft), (strict.linalg, lg.linalg)
    for theirs, ours in ((strict, lg), *extensions, (type(strict.ones(1)), lg.Array)):
        for name, function in inspect.getmembers(theirs, inspect.isfunction):
            if name != "__getattr__" and inspect.isfunction(getattr(ours, name, None)):
                yield name, function, getattr(ours, name)


def test_every_function_has_the_parameters_of_the_standard():
    """One that the standard takes by name alone may be taken by position too."""
    checked = set()
    for name, theirs, ours in standard_functions():
        wanted, found = (inspect.signature(f).parameters for f in (theirs, ours))
        assert (ours.__name__, bool(ours.__doc__) or "self" in found) == (name, True)
        placed = [p.name for p in wanted.values() if p.kind < p.KEYWORD_ONLY]
        if name != "to_device":  # The standard's `stream` is by name, and array_api_strict's not.
            assert list(found)[: len(placed)] == placed, name
            for key, p in wanted.items():
                loosened = (p.kind, found[key].kind) == (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)
                assert key == "self" or found[key].kind == p.kind or loosened, name
                if isinstance(p.default, int | float | str | None):
                    assert found[key].default == p.default, name
        assert all(p.default is not p.empty for key, p in found.items() if key not in wanted), name
        checked.add(name)
    assert {"add", "sin", "fftn", "svd", "__add__"} <= checked


def test_a_wrong_number_of_operands_is_named_by_the_parameters():
    with pytest.raises(TypeError, match="add takes x1 and x2"):
        lg.add(1)
