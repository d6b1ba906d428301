"""Arguments that a compiled function mutates."""

import contextlib
import copy

import pytest
import torch
import transformers as hf

from legato import extend
from legato.backends.cpu import device as cpu
from tests.torch.support import assert_agree, build, compiled


def append(cache, length, table, token):
    cache.index_copy_(1, length[None], table[token][:, None])
    length.add_(1)
    return cache.sum(1)


def state(place):
    table = torch.arange(15.0, device=place).view(5, 3)
    return torch.ones(2, 3, 3, device=place), torch.tensor(0, device=place), table


def in_place(programs):
    return sorted(extend.Foreign(programs[-1]).in_place.values())


def test_a_cache_is_updated_where_it_lies(place, programs):
    ours, theirs, fast = state(place), state(place), compiled(append)
    for n in range(3):
        token = torch.tensor([n, 4], device=place)
        assert_agree([fast(*ours, token), ours], [append(*theirs, token), theirs], 0)
    assert len(programs) == len(in_place(programs)) == 1


@pytest.fixture
def running_on(monkeypatch):
    """The CPU finishes a call after a failed check, as a GPU does."""
    play = cpu._Binding._play

    def to_the_end(self, steps, addresses, issue):
        errors = []
        for step in steps:
            try:
                play(self, [step], addresses, issue)
            except IndexError as error:
                self._error_flag.value = 0
                errors.append(error)
        if errors:
            raise errors[0]

    monkeypatch.setattr(cpu._Binding, "_play", to_the_end)


@pytest.mark.parametrize(("length", "token"), [(1, 5), (3, 1)])
def test_a_failed_call_writes_no_row(place, running_on, length, token):
    cache, counter, table = state(place)
    with pytest.raises(IndexError):
        compiled(append)(cache, counter.fill_(length), table, torch.full([2], token, device=place))
    assert counter.item() == length
    assert cache.eq(1).all()


def put_row(cache, at, row):
    cache[at] = row


def put_twice(cache, at, row):
    cache[at] = row
    cache[at + 1] = -row


def put_slice(cache, at, row):
    cache[1:2] = row


def add_rows(cache, at, row):
    cache.index_add_(0, at.repeat(2), row.expand(2, 3))


#: Each fails for a 9, and not for a 1.
LOOKUPS = {
    "index": lambda table, n: table[n],
    "division": lambda table, n: table[:1] * (8 // (9 - n)),
    "class": lambda table, n: torch.nn.functional.one_hot(n, 3).float(),
    "branch": lambda table, n: torch.cond(n.sum() > 0, lambda: table[n], lambda: table[n * 0]),
    "after a fallback": lambda table, n: table[n + torch.linalg.eigvals(table[:1, :1]).real.long()],
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.sampled(8)
@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize("write", [put_row, put_twice, put_slice, add_rows])
def test_a_write_waits_for_the_checks_before_it(place, running_on, write, is_used, lookup):
    def function(cache, at, table, n):
        found = LOOKUPS[lookup](table, n)
        write(cache, at, found if is_used else table[2:3])
        return found + cache.sum(0)

    ours, theirs = torch.ones(2, 4, 3, device=place).unbind()
    ours, table, at = ours.clone(), state(place)[2], torch.tensor([1], device=place)
    fast = torch.compile(function, backend="legato", fullgraph=True)
    for _ in range(2):
        assert_agree(
            [fast(ours, at, table, at * 1), ours], [function(theirs, at, table, at), theirs]
        )
        table += torch.arange(3, device=place)
        with pytest.raises(IndexError):
            fast(ours, at, table, at * 9)
        assert_agree(ours, theirs, 0)


@pytest.mark.parametrize("write", [put_row, put_slice, add_rows])
def test_a_bad_index_that_nothing_reads_drops_no_write_in_silence(place, running_on, write):
    def function(cache, at, table, n):
        write(cache, at, table[torch.cat([at, n])][:1])

    ours, wanted = (torch.ones(4, 3, device=place) for _ in range(2))
    table, at = state(place)[2], torch.tensor([1], device=place)
    with contextlib.suppress(IndexError):
        compiled(function)(ours, at, table, at * 9)
        function(wanted, at, table, at)
    assert_agree(ours, wanted, 0)


def test_an_index_may_come_from_what_was_just_written(place, running_on, programs):
    def function(first, second, at, n):
        first[at] = n
        second[at] = second[first[:1] + first[1:2]] + 1

    first, second = torch.zeros(4, dtype=int, device=place), torch.arange(4, device=place)
    fast, at = compiled(function), torch.tensor([1], device=place)
    fast(first, second, at, at * 3)
    with pytest.raises(IndexError):
        fast(first, second, at, at * 9)
    assert first.tolist() in ([0, 3, 0, 0], [0, 9, 0, 0]) and second.tolist() == [0, 4, 2, 3]
    assert len(in_place(programs)) == 2


def momentum(weight, velocity, gradient):
    velocity.mul_(0.9).add_(gradient)
    weight.sub_(0.1 * velocity)


def swap(a, b, c):
    old = a.clone()
    a.copy_(b)
    b.copy_(old * c)


def reads_the_old_value_last(a, b, c):
    old = a.clone()
    a[1] = b[0]
    b.copy_(a @ c)
    return old @ b


def returns_what_it_mutates(a, b, c):
    a[:, 0] = c[0]
    return a, a[1], b.add_(a).T


def gives_two_the_same_value(a, b, c):
    a.copy_(c.exp())
    b.copy_(a)
    return c + 1


LAYOUTS = {
    "dense": lambda x: x[0],
    "transposed": lambda x: x[0].T,
    "with gaps": lambda x: x[..., 0],
    "misaligned": lambda x: x.flatten()[1:17].view(4, 4),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "function",
    [momentum, swap, reads_the_old_value_last, returns_what_it_mutates, gives_two_the_same_value],
)
def test_mutations_are_eagers(place, function, layout):
    ours = [torch.rand(4, 4, 4, device=place) for _ in range(3)]
    theirs, fast = copy.deepcopy(ours), compiled(function)
    for _ in range(3):
        found, wanted = (f(*map(LAYOUTS[layout], x)) for f, x in ((fast, ours), (function, theirs)))
        assert_agree([found, ours], [wanted, theirs])


def test_whole_tensors_are_in_place_if_nothing_can_fail(place, programs):
    weight = torch.ones(300, device=place, requires_grad=True)
    loss = weight.square().sum()
    with torch.no_grad():
        compiled(momentum)(weight, torch.zeros_like(weight), torch.ones_like(weight))
    assert_agree(weight, torch.full_like(weight, 0.9))
    assert len(programs) == 1 and len(in_place(programs)) == 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_whole_tensors_outlast_a_failed_call(place):
    total, table = torch.ones(3, device=place), state(place)[2]
    with pytest.raises(IndexError):
        compiled(lambda n: total.mul_(table[n][0]).sum())(torch.tensor([7], device=place))
    assert total.tolist() == [1, 1, 1]


@torch.no_grad()
def test_llama_decodes_over_a_static_cache_with_no_copy_of_it(place, programs):
    model, arguments = build("llama", place)
    tokens = arguments(1, 9)["input_ids"]
    cache, fast = hf.StaticCache(model.config, max_cache_len=16), compiled(model)
    model(tokens[:, :5], past_key_values=cache)
    found = [fast(tokens[:, [n]], past_key_values=cache).logits for n in range(5, 9)]
    assert_agree(torch.cat(found, 1), model(tokens).logits[:, 5:])
    assert len(in_place(programs)) == 2 * model.config.num_hidden_layers
    assert not any("copy" in x.ops for x in programs[-1].explain().kernels)


@pytest.mark.parametrize("is_weight", [False, True])
def test_arguments_may_overlap_only_at_a_later_call(place, is_weight, recwarn):
    def function(a, b):
        a.add_(b.flip(0))
        return b * 2

    ours, results = torch.arange(1536.0, device=place), []
    theirs, fast = ours.clone(), torch.compile(function, backend="legato")
    for f, x in ((fast, ours), (function, theirs)):
        b = torch.nn.Parameter(x[512:], requires_grad=False) if is_weight else x[512:]
        f(torch.ones_like(b), b)
        results.append(f(x[:1024], b))
    assert_agree([ours, results[0]], [theirs, results[1]], 0)
    assert "a mutated argument overlaps" in str(recwarn.pop(RuntimeWarning).message)


def test_parts_of_one_buffer_that_do_not_overlap_are_compiled(place):
    buffer = torch.ones(3, 64, device=place)
    compiled(momentum)(*buffer)
    assert_agree(buffer[:, 0], torch.tensor([0.81, 1.9, 1], device=place))
