"""Shared batches, shared prefixes and a short pool, against transformers."""

import functools
import gc
import os
import random
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import legato as lg
from legato.generation.runner import Runner
from legato.models import LanguageModel
from tests.models.test_language import HYBRID, PROMPT, TOKENS, peer
from tests.models.tiny_language import make_tokenizer, peer_tokens
from tests.support import run_python

FAMILIES = pytest.mark.parametrize("family", ["llama", HYBRID])


@pytest.fixture(params=["cpu", "cpu as a gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def fresh(request, saved):
    """Loads a model with empty caches. As a GPU, the CPU packs, pads and queues ahead."""

    def load(family="llama", **options):
        device = request.param.split()[0]
        model = LanguageModel.load(saved(family), lg.float32, device, **options)
        if request.param == "cpu as a gpu":
            model._engine._runner.is_async = model._engine._runner.packs = True
        return model

    return load


@functools.cache
def _expected(family, prompt, count):
    return peer_tokens(peer(family), list(prompt), count)


def expected(family, prompt, count):
    return _expected(family, tuple(prompt), count)


@pytest.fixture
def launches(monkeypatch):
    """The tokens of each prefill, and the rows of each decode launch."""
    seen = {"prefill": [], "decode": []}

    def spy(name, size):
        real = getattr(Runner, name)
        monkeypatch.setattr(
            Runner, name, lambda x, work: seen[name].append(size(work)) or real(x, work)
        )

    spy("prefill", lambda chunks: sum(x.length for x in chunks))
    spy("decode", len)
    return seen


def assert_all_came_back(model):
    model._engine.join()
    assert model._engine.used_blocks == 0


@FAMILIES
def test_rows_of_any_lengths_get_the_tokens_of_transformers(fresh, family):
    prompts = [TOKENS[n : n + size] for n, size in enumerate([1, 2, 31, 32, 33, 34, 64, 65, 100])]
    results = fresh(family).generate(prompts, 19)
    assert [x.tokens for x in results] == [expected(family, x, 19) for x in prompts]


@FAMILIES
def test_a_prefix_that_a_batch_shares_is_computed_once(fresh, family, launches):
    prompts = [TOKENS[:96] + TOKENS[n : n + 7] for n in (100, 110, 120, 120)]
    results = fresh(family).generate(prompts, 6)
    assert [x.tokens for x in results] == [expected(family, x, 6) for x in prompts]
    assert sum(launches["prefill"]) == 96 + 3 * 6
    assert launches["decode"] == [4]


@FAMILIES
def test_an_earlier_turn_and_a_repeated_prompt_are_not_computed_again(fresh, family, launches):
    model, first = fresh(family), TOKENS[:50]
    answer = model.generate(first, 21).tokens
    assert model.generate(first, 21).tokens == answer == expected(family, first, 21)
    assert launches["prefill"] == [49]
    second = first + answer + TOKENS[100:110]
    assert model.generate(second, 5).tokens == expected(family, second, 5)
    assert launches["prefill"] == [49, 10]


@pytest.mark.parametrize(("family", "second"), [("llama", 12), (HYBRID, 76)])
def test_a_system_prompt_is_kept_from_call_to_call(fresh, family, second, launches):
    """A recurrent state is kept only once prompts have been seen to part there."""
    model, costs = fresh(family), []
    for start in (100, 110, 120):
        prompt = TOKENS[:70] + TOKENS[start : start + 7]
        assert model.generate(prompt, 4).tokens == expected(family, prompt, 4)
        costs.append(sum(launches["prefill"]) - sum(costs))
    assert costs == [76, second, 12]


def finish(pieces):
    while True:
        try:
            next(pieces)
        except StopIteration as end:
            return end.value


def join_on_second_launch(monkeypatch, model, call):
    """Makes `call` from another thread, and holds the engine until it has come."""
    real, count, pool, futures = Runner.decode, [], ThreadPoolExecutor(1), []

    def decode(runner, rows):
        count.append(None)
        if len(count) == 2:
            futures.append(pool.submit(call))
            while not (model._engine._inbox or futures[0].done()):
                os.sched_yield()
        return real(runner, rows)

    monkeypatch.setattr(Runner, "decode", decode)
    return futures


@FAMILIES
def test_a_call_joins_a_running_batch(fresh, family, launches, monkeypatch):
    model, late = fresh(family), TOKENS[40:85]
    futures = join_on_second_launch(monkeypatch, model, lambda: model.generate(late, 11))
    assert model.generate(PROMPT, 60).tokens == expected(family, PROMPT, 60)
    assert futures[0].result().tokens == expected(family, late, 11)
    assert launches["decode"] == [1, 1, 2, 2, 1, 1, 1, 1]


def test_a_long_prompt_does_not_stall_a_running_row(fresh, monkeypatch):
    monkeypatch.setattr("legato.generation.engine._BUSY_PREFILL", 50)
    model, order, real = fresh(), [], Runner.prefill
    monkeypatch.setattr(Runner, "prefill", lambda x, work: order.append(running()) or real(x, work))
    running = lambda: model._engine._scheduler.running[0].generated  # noqa: E731
    futures = join_on_second_launch(monkeypatch, model, lambda: model.generate(TOKENS[20:], 3))
    model.generate(PROMPT, 80)
    assert futures[0].result().tokens == expected("llama", TOKENS[20:], 3)
    assert order == [0, 16, 24, 32, 40]


def test_on_the_cpu_a_short_prompt_passes_a_long_one(saved, monkeypatch):
    monkeypatch.setattr("legato.generation.engine._CPU_PREFILL_CHUNK", 20)
    model, short, real = LanguageModel.load(saved("llama"), lg.float32, "cpu"), [], Runner.prefill

    def prefill(runner, work):
        if not short:
            short.append(model.submit(PROMPT, lambda: ended.append(len(chunks)), max_tokens=1))
        chunks.append(work)
        return real(runner, work)

    chunks, ended = [], []
    monkeypatch.setattr(Runner, "prefill", prefill)
    assert model.generate(TOKENS[20:], 3).tokens == expected("llama", TOKENS[20:], 3)
    assert ended[0] <= 3 < len(chunks)


def test_rows_with_other_settings_share_a_batch_and_each_gets_its_own(fresh, monkeypatch):
    model = fresh()
    options = {"temperature": 0.9, "top_k": 7, "seed": 3, "repetition_penalty": 1.7, "logprobs": 2}
    alone = model.generate(TOKENS[:20], 30, **options)
    futures = join_on_second_launch(
        monkeypatch, model, lambda: model.generate(TOKENS[:20], 30, **options)
    )
    plain = model.generate(PROMPT, 60)
    assert (plain.tokens, plain.logprobs) == (expected("llama", PROMPT, 60), None)
    assert futures[0].result().tokens == alone.tokens
    penalized = peer_tokens(peer("llama"), PROMPT, 40, repetition_penalty=1.7)
    assert model.generate(PROMPT, 40, repetition_penalty=1.7).tokens == penalized


def test_nothing_is_traced_for_a_new_batch_size_length_or_top_k(fresh, monkeypatch):
    model = fresh()
    model.generate(PROMPT, 2, 1.0, top_k=3)
    monkeypatch.delattr("legato.models.language.model.CausalLM.__call__")
    for rows, top_k in [(1, None), (3, 200), (20, 1)]:
        prompts = [TOKENS[n : 3 * n + 5] for n in range(rows)]
        results = model.generate(prompts, 4, 1.0, top_k=top_k, stop=list(range(rows)))
    assert [x.tokens for x in results if x.cut_by] == [
        expected("llama", x, 4) for x, y in zip(prompts, results, strict=True) if y.cut_by
    ]


@FAMILIES
def test_requests_from_many_threads_in_a_short_pool_each_get_their_own_answer(fresh, family):
    """A greedy text is the continuation of each of its prefixes, so few texts give many prompts."""
    starts = [TOKENS[10 * n : 10 * n + 1 + n] for n in range(8)]
    texts = [x + expected(family, x, 130) for x in starts]
    model, count = fresh(family, kv_cache_tokens=12 * 32), 2000 if family == "llama" else 300
    decode = functools.partial(make_tokenizer().decode, skip_special_tokens=True)

    def request(seed):
        choose = random.Random(seed)
        number = choose.randrange(len(texts))
        text, length, most = texts[number], choose.randint(number + 1, 90), choose.randint(1, 40)
        wanted = text[length : length + most]
        if seed % 10:
            return model.generate(text[:length], most).tokens == wanted
        pieces = model.stream(text[:length], most)
        first = next(pieces, "")
        pieces.close()
        return decode(wanted).startswith(first)

    with ThreadPoolExecutor(32) as pool:
        assert all(pool.map(request, range(count)))
    assert_all_came_back(model)


def test_a_stream_that_is_not_read_pauses_and_holds_no_page(fresh, launches):
    model = fresh(kv_cache_tokens=224)
    pieces = model.stream(PROMPT, 200)
    next(pieces)
    assert_all_came_back(model)
    assert len(launches["decode"]) < 25
    assert model.generate(TOKENS[1:], 20).tokens == expected("llama", TOKENS[1:], 20)
    assert finish(pieces).tokens == expected("llama", PROMPT, 200)


def test_a_text_ends_where_the_kv_cache_does_and_a_longer_prompt_is_refused(fresh):
    model = fresh(kv_cache_tokens=64)
    results = model.generate([PROMPT, TOKENS[:64]])
    assert [x.tokens for x in results] == [
        expected("llama", PROMPT, 56),
        expected("llama", TOKENS[:64], 1),
    ]
    assert {x.cut_by for x in results} == {"kv_cache"}
    with pytest.raises(lg.ArgumentError, match="65 tokens are more than kv_cache_tokens, 64"):
        model.generate(TOKENS[:65])


def test_without_the_memory_a_text_is_cut_and_a_prompt_refused(fresh, monkeypatch):
    model = fresh()
    storage = model._engine._runner.kv
    monkeypatch.setattr(
        lg.extend, "free_memory", lambda _: (4 - storage.capacity) * storage.block_bytes
    )
    result = model.generate(PROMPT)
    assert (result.tokens, result.cut_by) == (expected("llama", PROMPT, 88), "kv_cache")
    with pytest.raises(lg.OutOfMemoryError, match="200 tokens of prompt"):
        model.generate(TOKENS)
    assert_all_came_back(model)


def test_a_large_pool_is_given_back_when_idle(fresh, monkeypatch):
    monkeypatch.setattr("legato.generation.runner._MIN_PAGES", 1)
    model = fresh()
    storage = model._engine._runner.kv
    monkeypatch.setattr(lg.extend, "free_memory", lambda _: 20 * storage.block_bytes)
    for _ in range(2):
        assert model.generate(TOKENS, 3).tokens == expected("llama", TOKENS, 3)
        model._engine.join()
        assert storage.arrays is None


@FAMILIES
def test_a_failed_launch_fails_its_calls_and_no_later_one(fresh, family, monkeypatch):
    model = fresh(family)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Runner, "decode", lambda *_: 1 / 0)
        model.generate(TOKENS[:40], 5)
    assert model.generate(TOKENS[:40], 5).tokens == expected(family, TOKENS[:40], 5)
    assert_all_came_back(model)


def test_a_prompt_with_no_memory_for_its_prefill_fails_alone(fresh, monkeypatch):
    model, real = fresh(), Runner.prefill

    def prefill(runner, chunks):
        if any(x.length > 150 for x in chunks):
            raise lg.OutOfMemoryError("no room for the arena")
        return real(runner, chunks)

    monkeypatch.setattr(Runner, "prefill", prefill)
    futures = join_on_second_launch(monkeypatch, model, lambda: model.generate(TOKENS[1:]))
    assert model.generate(PROMPT, 60).tokens == expected("llama", PROMPT, 60)
    assert isinstance(futures[0].exception(), lg.OutOfMemoryError)


LIFETIME = """
import atexit, os, sys, threading, legato
atexit.register(lambda: print(len(model.generate([1], 3).tokens)))
from legato.models import LanguageModel

model, started = LanguageModel.load(sys.argv[1], device="cpu"), threading.Barrier(4)

def work(count):
    model.generate([1], count)
    started.wait()
    while True:
        model.generate([1], count)

for count in (200, 130, 70):
    threading.Thread(target=work, args=[count], daemon=True).start()
started.wait()
pieces = model.stream("a")
next(pieces)
if not os.fork():
    try:
        list(pieces)
    finally:
        os._exit(len(model.generate([1], 2).tokens))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_fork_and_the_end_of_python_do_not_wait_for_other_threads_calls(saved):
    assert run_python("-c", LIFETIME, saved("llama")).stdout.split() == ["2", "3"]


def test_ctrl_c_cancels_the_call(fresh, launches, monkeypatch, request):
    model, real, raised = fresh(), Runner.decode, threading.Event()

    def decode(runner, rows):
        if len(launches["decode"]) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            raised.wait(60)
        return real(runner, rows)

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals need the main thread")
    # A shell starts a background job with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    monkeypatch.setattr(Runner, "decode", decode)
    with pytest.raises(KeyboardInterrupt):
        model.generate(PROMPT)
    raised.set()
    assert_all_came_back(model)
    assert len(launches["decode"]) == 2
    assert model.generate(PROMPT, 9).tokens == expected("llama", PROMPT, 9)


def test_a_model_that_is_dropped_takes_its_pools_along(fresh):
    model = fresh()
    model.generate(PROMPT, 3)
    model._engine.join()
    pool = weakref.ref(model._engine._runner.kv)
    del model
    gc.collect()
    assert pool() is None


def test_a_seed_draws_the_same_alone_in_a_batch_and_after_preemption(fresh):
    prompts = [TOKENS[n : n + 30] for n in range(0, 120, 20)]
    generate = functools.partial(
        LanguageModel.generate, max_tokens=50, temperature=1.0, top_p=0.9, seed=5
    )
    roomy = fresh()
    alone = [generate(roomy, x).tokens for x in prompts]
    assert [x.tokens for x in generate(fresh(kv_cache_tokens=224), prompts)] == alone
    assert len(set(map(tuple, alone))) == len(prompts)
