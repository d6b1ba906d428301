"""Work that is equal along a broadcast axis is done once."""

import numpy as np

import legato as lg
from legato.compiler.plan import runs
from tests.support import assert_close, normal


def result_sizes(function, *specs):
    (plan,) = lg.jit(function).compile(*specs, target="sm_90")._target_plans
    return [type.size for run in runs(plan.steps) for type in run.job.outputs]


def relative_scores(xp, q, angles, w):
    """As transformers spells a Conformer's, with a copy of the positions for each clip."""
    batch, heads, _, width = q.shape
    angles = xp.broadcast_to(angles, (batch, *angles.shape))
    table = xp.stack([xp.sin(angles), xp.cos(angles)], axis=-1).reshape(-1, heads * width)
    keys = (table @ w).reshape(batch, angles.shape[1], heads, width)
    return xp.tanh(q @ xp.permute_dims(keys, (0, 2, 3, 1)))


def test_a_projection_of_positions_is_made_for_one_row_of_the_batch(compiled_device):
    arrays = normal(6, 4, 9, 8), normal(17, 16), normal(32, 32) / 8
    function = lambda *xs: relative_scores(lg, *xs)  # noqa: E731
    assert_close(lg.jit(function)(*arrays), relative_scores(np, *arrays))
    sizes = result_sizes(function, *arrays)
    assert 17 * 32 in sizes
    assert 6 * 17 * 32 not in sizes


def test_keys_that_a_group_of_heads_shares_are_not_copied(compiled_device):
    def scores(xp, q, k):
        return q @ xp.broadcast_to(k[:, :, None], (2, 3, 4, 8, 50)).reshape(2, 12, 8, 50)

    q, k = normal(2, 12, 20, 8), normal(2, 3, 8, 50)
    assert_close(lg.jit(lambda *xs: scores(lg, *xs))(q, k), scores(np, q, k))
    assert result_sizes(lambda *xs: scores(lg, *xs), q, k) == [2 * 12 * 20 * 50]


def mixed(xp, x, y, z):
    n = z.shape[0]
    a, b = xp.broadcast_to(x, (n, 4, 6)), xp.broadcast_to(y, (n, 4, 6))
    return [
        xp.exp(a) * b + z,
        (a * 2).sum(0),
        (a + 1).sum(1)[1:, ::-2],
        xp.concat([a, a * a], axis=0) + 1,
        xp.concat([a, b], axis=2).max(2),
        xp.sin(a.reshape(n * 2, 12)) + xp.cos(b.reshape(n * 2, 12)),
        xp.abs(b.reshape(n, 3, 8)),
        a @ b.mT,
        a.mT @ b,
        a.reshape(n * 4, 6) @ x.T,
        b[:, :1] @ a.mT,
    ]


def test_any_mixture_of_repeated_axes_keeps_its_values(compiled_device):
    x, y = normal(4, 6), normal(4, 1)
    program = lg.jit(lambda *xs: mixed(lg, *xs)).compile(x, y, lg.Spec([lg.Dim("n", min=1), 1, 6]))
    for z in (normal(1, 1, 6), normal(5, 1, 6)):
        assert_close(program(x, y, z), mixed(np, x, y, z))
