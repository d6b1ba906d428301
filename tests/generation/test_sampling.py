"""What is drawn, and the log-probabilities beside it."""

import numpy as np
import pytest
import torch
import transformers

import legato as lg
from legato.generation.sampling import Sampler, SamplingParams
from tests.models.test_language import PROMPT, load, peer
from tests.models.tiny_language import peer_logits
from tests.support import normal

VOCABULARY = 1000
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.7},
    {"temperature": 1.5, "min_p": 0.1},
    {"temperature": 1.5, "top_k": 5},
    {"temperature": 1.5, "top_k": 40, "top_p": 0.7, "min_p": 0.2},
    {"temperature": 3.0, "top_k": 300},
    {"temperature": 1.0, "top_p": 0.8},
]


@lg.jit(dynamic={name: {0: "rows"} for name in ("logits", "sampler", "count")})
def _sample(logits, sampler, count):
    return sampler.sample(logits, count)


def sample(logits, params, count=0):
    floats = (np.array([getattr(x, n) for x in params], np.float32) for n in Sampler._fields[:3])
    candidates = np.array([x.candidates(VOCABULARY) for x in params], np.int32)
    sampler = Sampler(*floats, candidates, np.array([x.seed for x in params]))
    return _sample(logits, sampler, np.full(len(params), count, np.int32)).tolist()


def warped(logits, params):
    """The scores that transformers would draw from."""
    scores = torch.tensor(logits[None]) / params.temperature
    scores = transformers.TopKLogitsWarper(params.top_k or VOCABULARY)(None, scores)
    scores = transformers.TopPLogitsWarper(params.top_p)(None, scores)
    return transformers.MinPLogitsWarper(params.min_p)(None, scores)[0].numpy()


def drawn_alone(logits, params, count):
    """A seed's meaning: its noise goes by a token's id, or by its rank if there is a top-k or p."""
    if not params.temperature:
        return logits.argmax()
    scores, order = warped(logits, params), np.arange(VOCABULARY)
    if params.top_k or params.top_p < 1:
        order = np.argsort(-logits, kind="stable")[: params.top_k]
    key = lg.random.fold_in(lg.random.key(params.seed), count)
    return order[lg.random.categorical(key, scores[order]).item()]


@pytest.mark.parametrize("kinds", [3, 5, 7], ids=["unranked", "selected", "sorted"])
def test_each_row_draws_by_its_own_settings_and_seed(kinds, compiled_device):
    params = [SamplingParams(**SETTINGS[n % kinds], seed=2**62 + n) for n in range(42)]
    logits = 2 * normal(len(params), VOCABULARY)
    with lg.default_device("reference"):
        wanted = [drawn_alone(*row, 3) for row in zip(logits, params, strict=True)]
    assert sample(logits, params, 3) == wanted


@pytest.mark.parametrize("settings", SETTINGS[2:5], ids=str)
def test_draws_have_the_distribution_of_transformers(settings, compiled_device):
    logits, count = 3 * normal(VOCABULARY), 3000
    params = [SamplingParams(**settings, seed=n) for n in range(count)]
    shares = np.bincount(sample(np.tile(logits, (count, 1)), params), minlength=VOCABULARY) / count
    wanted = torch.tensor(warped(logits, params[0])).softmax(-1).numpy()
    assert (shares > 0).tolist() == (wanted > 0).tolist()
    assert np.abs(shares - wanted).max() < 0.03


def test_a_greedy_row_takes_the_first_of_equal_tokens_beside_one_that_draws(compiled_device):
    params = [SamplingParams(), SamplingParams(temperature=1, top_k=2)]
    assert sample(np.tile(np.arange(VOCABULARY, dtype=np.float32) % 7, (2, 1)), params)[0] == 6


@pytest.mark.parametrize("options", [{}, {"temperature": 2, "seed": 1, "repetition_penalty": 2}])
def test_logprobs_are_the_models_own_whatever_is_drawn(saved, compiled_device, options):
    model = load(saved("llama"), compiled_device)
    for result, prompt in zip(
        model.generate([PROMPT, [5]], 11, logprobs=3, **options), [PROMPT, [5]], strict=True
    ):
        logits = peer_logits(peer("llama"), prompt + result.tokens)[len(prompt) - 1 : -1]
        assert [x.token for x in result.logprobs] == result.tokens
        for found, wanted in zip(
            result.logprobs, torch.tensor(logits).log_softmax(-1), strict=True
        ):
            assert found.logprob == pytest.approx(wanted[found.token].item(), abs=1e-4)
            assert list(found.top) == wanted.topk(3).indices.tolist()
            assert list(found.top.values()) == pytest.approx(
                wanted.topk(3).values.tolist(), abs=1e-4
            )
    assert model.generate(PROMPT, 1, logprobs=0, **options).logprobs[0].top == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_p": 1.5}, "min_p must be from 0 to 1"),
        ({"logprobs": 21}, "logprobs must be at most 20"),
        ({"logprobs": -1}, "logprobs must be an integer"),
    ],
)
def test_a_bad_setting_is_refused(saved, options, message):
    with pytest.raises(lg.ArgumentError, match=message):
        load(saved("llama"), "reference").generate(PROMPT, **options)
