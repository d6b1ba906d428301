"""`einsum` and its relatives, against NumPy."""

import numpy as np
import pytest

import legato as lg
from legato.ops.linalg.matmul import matmul_p
from tests.support import assert_close, at_once_and_jitted, kernel_names, normal

EQUATIONS = {
    "ij,jk": [(3, 4), (4, 5)],
    "ba": [(3, 4)],
    "aB, Bc -> ca": [(3, 4), (4, 5)],
    "ii": [(4, 4)],
    "iji->ji": [(3, 2, 3)],
    "iii,jj->ij": [(3, 3, 3), (2, 2)],
    "i,j": [(3,), (4,)],
    ",i->i": [(), (3,)],
    "ij,ij->": [(3, 4), (3, 4)],
    "ij,ij->i": [(3, 1), (1, 4)],
    "ij,jk->ik": [(3, 0), (0, 2)],
    "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "...ij,...jk": [(2, 1, 3, 4), (5, 4, 2)],
    "i...,i->...": [(3, 2, 4), (3,)],
    "ab,bc,cd,de->ea": [(2, 3), (3, 4), (4, 5), (5, 2)],
    "bi,bj,bk,x->ik": [(2, 3), (2, 4), (2, 5), (3,)],
}


@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum_agrees_with_numpy(device, equation):
    operands = [normal(*shape, seed=n) for n, shape in enumerate(EQUATIONS[equation])]
    for actual in at_once_and_jitted(lambda *xs: lg.einsum(equation, *xs), *operands):
        assert_close(actual, np.einsum(equation, *operands))


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.complex128])
def test_random_equations_agree_with_numpy_at_once_and_with_dynamic_axes(dtype):
    rng = np.random.default_rng(0)
    for _ in range(60):
        sizes = dict(zip("abcde", rng.choice([0, 1, 2, 2, 3, 3, 4], 5).tolist(), strict=True))
        terms = [
            "".join(rng.choice(list(sizes), rng.integers(4))) for _ in range(rng.integers(1, 5))
        ]
        used = sorted(set("".join(terms)))
        output = "".join(rng.permutation(used)[: rng.integers(len(used) + 1)])
        equation = ",".join(terms) + "->" + output
        xs = [np.asarray(rng.integers(0, 3, [sizes[c] for c in t]), dtype) for t in terms]

        def function(xs, equation=equation):
            return lg.einsum(equation, *xs)

        with lg.default_device("reference"):
            program = lg.jit(function).compile([lg.Spec(list(term), dtype) for term in terms])
            assert_close([function(xs), program(xs)], [np.einsum(equation, *xs)] * 2)


@pytest.mark.parametrize("half", [lg.float16, lg.bfloat16], ids=str)
def test_16_bit_floats_are_summed_in_float32(device, half):
    x = lg.ones(4096, half)
    results = [lg.einsum("i,i", x, x), lg.einsum("i->", x), lg.vecdot(x, x)]
    assert_close(results, [np.array(4096, half)] * 3, 0)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 40, 16), (2, 3, 50, 16)]),
        ("bhqk,bhkd->bhqd", [(2, 3, 40, 50), (2, 3, 50, 16)]),
        ("bti,oi->bto", [(2, 40, 16), (24, 16)]),
        ("oi,bti->bto", [(24, 16), (2, 40, 16)]),
        ("bthd,hdo->bto", [(2, 40, 3, 16), (3, 16, 24)]),
        ("bti,bto->oi", [(2, 40, 16), (2, 40, 24)]),
    ],
)
def test_a_common_contraction_is_one_kernel(equation, shapes):
    assert len(kernel_names(lambda a, b: lg.einsum(equation, a, b), *map(lg.Spec, shapes))) == 1


def test_a_chain_is_multiplied_from_its_cheap_end():
    specs = map(lg.Spec, [(99, 99), (99, 99), (99,)])
    chain = lg.jit(lambda *xs: lg.einsum("ij,jk,k", *xs), device="reference").compile(*specs)
    nodes = chain._traced.graph.nodes
    assert [node.output.type.size for node in nodes if node.op is matmul_p] == [99, 99]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: lg.einsum(x, [0, 1]), TypeError, "must be a string"),
        (lambda x: lg.einsum("ij,jk", x), ValueError, "takes 2 operands, not 1"),
        (lambda x: lg.einsum("i1", x), ValueError, "'i1' is not made of letters"),
        (lambda x: lg.einsum("...i...", x), ValueError, "at most one"),
        (lambda x: lg.einsum("ij->i->j", x), ValueError, "not made of letters"),
        (lambda x: lg.einsum("i", x), ValueError, r"'i' do not fit shape \[2, 3\]"),
        (lambda x: lg.einsum("ij->k", x), ValueError, "'k' is in the output but in no operand"),
        (lambda x: lg.einsum("ij->ii", x), ValueError, "more than once"),
        (lambda x: lg.einsum("...i->i", x), ValueError, "the output needs it too"),
        (lambda x: lg.einsum("ii", x), ValueError, "repeated over sizes 2 and 3"),
        (lambda x: lg.einsum("ij,jk", x, x), ValueError, "'j' has size 3 .* and 2"),
        (lambda x: lg.tensordot(x, x, axes=1), ValueError, r"axis 1 of \[2, 3\] differs"),
        (lambda x: lg.tensordot(x, x, axes=3), IndexError, "out of range"),
        (lambda x: lg.tensordot(x, x, axes=([0], [0, 1])), IndexError, "as many axes"),
        (lambda x: lg.vecdot(x, x[:, :1]), ValueError, "lengths 3 and 1"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(lg.ones((2, 3), device="reference"))
    assert isinstance(caught.value, lg.Error)
