"""Ops that legato lacks run in PyTorch, between its programs."""

import warnings

import pytest
import torch
from torch import Tensor, distributed, nn
from torch.distributed import _functional_collectives as collectives
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import legato as lg
from legato.torch.dynamo import eager_ops, fallback
from legato.torch.lowering import registry
from tests.torch.support import assert_agree, tensors

pytestmark = pytest.mark.filterwarnings("ignore:legato runs these ops", "ignore:ComplexHalf")
#: What the custom ops have been called with.
calls = []


def compiled(function, **options):
    return torch.compile(function, backend="legato", fullgraph=True, **options)


@pytest.fixture(autouse=True)
def _afresh(monkeypatch):
    monkeypatch.setattr(fallback, "_reported", set())
    torch.compiler.reset()
    calls.clear()


@torch.library.custom_op("tests::cube", mutates_args=())
def cube(x: Tensor) -> Tensor:
    calls.append(x.stride())
    return x.contiguous() ** 3


@torch.library.custom_op("tests::cube_backward", mutates_args=())
def cube_backward(grad: Tensor, x: Tensor) -> Tensor:
    calls.append(x.stride())
    return (3 * grad * x * x).contiguous()


@torch.library.custom_op("tests::noisy", mutates_args=())
def noisy(x: Tensor) -> tuple[Tensor, Tensor]:
    noise = torch.rand_like(x)
    return x * noise, noise


@torch.library.custom_op("tests::accumulate", mutates_args=["total"])
def accumulate(total: Tensor, x: Tensor) -> Tensor:
    calls.append(total.data_ptr())
    return total.add_(x).sum()


@torch.library.custom_op("tests::located", mutates_args=())
def located(x: Tensor) -> Tensor:
    calls.append(x.data_ptr())
    return x.sum()


@torch.library.custom_op("tests::positives", mutates_args=())
def positives(x: Tensor) -> tuple[Tensor, int]:
    return x[x > 0], int(x.sum())


@torch.library.custom_op("tests::note", mutates_args=())
def note(x: Tensor) -> None:
    calls.append(x.sum().item())


@positives.register_fake
def _(x):
    context = torch.library.get_ctx()
    return x.new_empty(context.new_dynamic_size()), context._shape_env.create_unbacked_symint()


cube.register_fake(lambda x: x.new_empty(x.shape))
cube_backward.register_fake(lambda grad, x: x.new_empty(x.shape))
cube.register_autograd(
    lambda ctx, grad: cube_backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
noisy.register_fake(lambda x: (torch.empty_like(x), torch.empty_like(x)))
noisy.register_autograd(
    lambda ctx, grad, _: grad * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)
accumulate.register_fake(lambda total, x: total.new_empty(()))
located.register_fake(lambda x: x.new_empty(()))
note.register_fake(lambda x: None)
torch._higher_order_ops.effects._register_effectful_op(
    torch.ops.tests.note.default, torch._higher_order_ops.effects._EffectType.ORDERED
)


def with_gradients(function, *inputs):
    results = function(*inputs)
    loss = sum(x.abs().square().sum() for x in tensors(results) if x.requires_grad)
    return results, torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])


def test_a_model_with_a_custom_op_trains_at_any_size(place, programs):
    first, second = nn.Linear(4, 6).to(place), nn.Linear(6, 2).to(place)

    def model(x):
        return second(cube(first(x).tanh().flatten(0, 1))).view(x.shape[0], -1)

    ours = compiled(model, dynamic=True)
    for shape in ((3, 5, 4), (7, 2, 4)):
        x = torch.randn(shape, device=place, requires_grad=True)
        assert_agree(with_gradients(ours, x), with_gradients(model, x))
    assert len(programs) == 4


def test_independent_ops_share_the_programs_around_them(cpu, programs):
    def function(x):
        return sum(cube(x * n).sin() for n in range(4)), cube(x.T[1:]), x + 1

    x = torch.randn(3, 4)
    assert_agree(compiled(function)(x), function(x))
    assert len(programs) == 2
    assert_agree(compiled(lambda x: cube(cube(x.T)[1:]))(x), cube(cube(x.T)[1:]))
    assert len(programs) == 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_op_gets_eagers_strides_in_both_directions(dynamic, place):
    def function(x):
        y = x.permute(2, 0, 1).sin()
        return cube(y), cube(y[:, ::2, 1:]), cube(y[:1].cos().expand(2, -1, -1))

    x = torch.randn(4, 3, 5, device=place, requires_grad=True)
    ours, strides = with_gradients(compiled(function, dynamic=dynamic), x), calls.copy()
    calls.clear()
    assert_agree(ours, with_gradients(function, x))
    assert strides == calls


def test_sizes_and_numbers_that_depend_on_data_cross_between_programs(place):
    def function(x):
        kept, total = positives(x * 2)
        rows = x[x < 2]
        pairs = cube(kept[:, None] * rows).flatten()
        return pairs + total, torch.ones(kept.shape[0] + 1, device=x.device), x[total % 3], total

    ours = compiled(function)
    for values in ([1.0, -2, 3], [-5.0, 2, -1], [-1.0, -1, -2]):
        x = torch.tensor(values, device=place)
        assert_agree(ours(x), function(x))
        assert ours(x)[-1] == 2 * sum(values)


def test_a_custom_op_mutates_arguments_views_and_intermediates(place):
    def function(total, x):
        before, scratch = total * 2, x.cos()
        sums = accumulate(total[1], x.sin()) + accumulate(scratch[1:], x[:2])
        return before, sums, scratch, total + 1

    x, totals = torch.randn(3, device=place), torch.ones(2, 2, 3, device=place)
    first, second = (side.clone() for side in totals)
    assert_agree((compiled(function)(first, x), first), (function(second, x), second))


@pytest.mark.parametrize("part", [(slice(1, 3),), (slice(None), 1)])
def test_a_custom_op_mutates_a_view_of_an_argument_at_any_offset(part, place):
    def function(total, x):
        return accumulate(total[part], x)

    x, ours = torch.ones((), device=place), torch.randn(9, 3, device=place)
    theirs, fast = ours.clone(), compiled(function)
    for rows in (slice(2, 6), slice(0, 4), slice(5, 9)):
        assert_agree((fast(ours[rows], x), ours), (function(theirs[rows], x), theirs))


def test_an_argument_that_nothing_reads_later_is_updated_where_it_lies(place):
    def function(cache, total, x, row):
        cache.index_copy_(0, row, x[None].sin())
        return accumulate(cube(cache).sum(0), x) + accumulate(total, x.cos()) + located(cache)

    x, row = torch.randn(3, device=place), torch.tensor([1], device=place)
    ours, theirs = ([torch.ones(s, device=place) for s in ((4, 3), (3,))] for _ in range(2))
    found = compiled(function)(*ours, x, row)
    assert {tensor.data_ptr() for tensor in ours} <= set(calls)
    assert_agree((found, ours), (function(*theirs, x, row), theirs))


def test_an_argument_is_updated_after_its_last_reader(place):
    def function(state, x):
        y = cube(cube(x + 1).sin() + 1)
        old = cube_backward(y, state)
        state.mul_(2)
        return old

    x, first, second = (torch.full([3], n, device=place) for n in (0.5, 2.0, 2.0))
    assert_agree((compiled(function)(first, x), first), (function(second, x), second))


def test_effects_happen_in_order_though_nothing_reads_them(place):
    def function(x):
        note(cube(x + 1) * 2)
        note(x)
        return x.sin()

    x = torch.ones(2, device=place, requires_grad=True)
    assert_agree(with_gradients(compiled(function), x), with_gradients(torch.sin, x))
    assert calls[1:] == [32, 2]


@pytest.mark.parametrize(
    "draw",
    [lambda x: noisy(x)[0], lambda x: x * torch.poisson(x.detach() * 9)],
    ids=["own", "aten"],
)
def test_a_checkpoint_does_not_draw_again(draw, place):
    ours = compiled(lambda x: checkpoint(draw, x, use_reentrant=False))
    x = torch.ones(100, device=place, requires_grad=True)
    y = ours(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert not torch.equal(y, ours(x))


@pytest.mark.parametrize("draw", [functional.dropout, lambda x: noisy(x)[0]])
def test_a_memory_budget_of_0_does_not_draw_again(draw, place):
    x = torch.ones(100, device=place, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=0):
        y = compiled(lambda x: draw(x))(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_dtypes_and_layouts_that_legato_lacks(place):
    def function(x):
        halves = torch.view_as_real(functional.pad((x + 1j).to(torch.complex32), (1, 0)))
        return (
            halves + 1,
            (x * 2).to(torch.float8_e5m2fnuz).float(),
            x.relu().to_sparse().to_dense(),
        )

    x = torch.randn(3, 4, device=place)
    ours = torch.compile(function, backend="legato")
    with pytest.warns(RuntimeWarning, match="of complex32"):
        assert_agree(ours(x), function(x))


@pytest.mark.parametrize(
    "name", ["tanh", "cos", "layer_norm"], ids=["forward", "backward", "whole"]
)
def test_a_lowering_may_decline_as_it_is_traced(name, place, monkeypatch):
    def decline(*args):
        raise lg.CompileError("not these arguments")

    def function(x):
        for _ in range(2):
            x = functional.layer_norm((x @ x).tanh(), [4]).sin()
        return x

    monkeypatch.setitem(registry.LOWERINGS, f"{name}.default", decline)
    x = torch.randn(4, 4, device=place, requires_grad=True)
    with pytest.warns(RuntimeWarning, match=name):
        assert_agree(with_gradients(compiled(function), x), with_gradients(function, x))
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="not these arguments"):
        with_gradients(compiled(function, options={"fallback": False}), x)


def test_a_branch_or_loop_that_holds_such_an_op(place):
    def attend(x):
        return functional.scaled_dot_product_attention(x[None], x[None], cube(x)[None])[0]

    def branch(x):
        return torch.cond(x.sum() > 0, attend, torch.sin, [x * 2]) + 1

    def loop(x):
        start = torch.zeros((), device=x.device), x
        return torch.while_loop(lambda n, x: n < 2, lambda n, x: (n + 1, cube(x) / 2), start)

    ours = compiled(branch)
    for sign in (1, -1):
        x = torch.rand(3, 4, device=place).mul(sign).requires_grad_()
        plain = with_gradients(lambda x, f=(attend if sign > 0 else torch.sin): f(x * 2) + 1, x)
        assert_agree(with_gradients(ours, x), plain)
    x = x.detach()
    assert_agree(compiled(loop)(x)[1], (x**3 / 2) ** 3 / 2)


def test_the_body_of_a_nested_region_is_still_compiled(place, programs):
    @torch.compiler.nested_compile_region
    def layer(x):
        return cube(x.sin()) * 2

    def function(x):
        return layer(layer(x))

    x = torch.randn(3, 4, device=place, requires_grad=True)
    assert_agree(with_gradients(compiled(function), x), with_gradients(function, x))
    assert programs


@pytest.fixture
def one_rank(cpu, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_a_model_of_several_ddp_buckets_is_evaluated(one_rank, programs):
    class Model(nn.Sequential):
        def forward(self, x):
            return self[1](cube(self[0](x)))

    model, x = Model(nn.Linear(600, 600), nn.Linear(600, 600)), torch.randn(2, 600)
    ddp = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    with torch.no_grad():
        assert_agree(torch.compile(ddp, backend="legato")(x), model(x))
    assert len(programs) == 2


def test_collectives_keep_their_order_where_another_would_save_a_program(one_rank, monkeypatch):
    def function(x):
        late = collectives.all_reduce(cube(x + 1).sin(), "sum", distributed.group.WORLD)
        early = collectives.all_reduce(x, "max", distributed.group.WORLD)
        return late + cube(cube(early + 1).sin())

    def noting(node):
        op = function_of(node)
        return lambda *args: (order.extend(set(args[1:2]) & {"sum", "max"}), op(*args))[1]

    order, function_of, x = [], eager_ops.function_of, torch.rand(3)
    monkeypatch.setattr(eager_ops, "function_of", noting)
    assert_agree(compiled(function)(x), function(x))
    assert order == ["sum", "max"]


def test_autocast_is_not_applied_twice(place):
    @torch.library.custom_op("tests::gram", mutates_args=())
    def gram(x: Tensor) -> Tensor:
        return x @ x.T

    gram.register_fake(lambda x: x.new_empty(len(x), len(x)))
    x = torch.randn(3, 4, device=place)
    with torch.autocast(place.type, torch.bfloat16):
        found = compiled(lambda x: gram(x) + 1)(x)
    assert_agree(found, x @ x.T + 1)


def test_one_warning_names_each_new_set_of_ops_with_those_of_the_backward(cpu):
    x = torch.ones(3, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function in (lambda x: cube(x), lambda x: cube(cube(x))):
            with_gradients(compiled(function), x)
    (message,) = (str(x.message) for x in caught if x.category is RuntimeWarning)
    assert "\n" not in message
    for part in ("tests.cube.default", "tests.cube_backward.default", "test_fallback.py"):
        assert part in message


def test_without_fallback_one_error_lists_the_ops_with_those_of_the_backward():
    ours = compiled(lambda x: cube(x), options={"fallback": False})
    with pytest.raises(RuntimeError, match=r"does not support.*cube.*cube_backward.*test_fallback"):
        ours(torch.ones(3, requires_grad=True))


@pytest.mark.parametrize("options", [{"fallbacks": False}, {"fallback": "no"}])
def test_a_bad_option_is_refused(options):
    with pytest.raises(RuntimeError, match="option 'fallback"):
        compiled(torch.sin, options=options)(torch.ones(3))
