"""Windows, experts and states without a KV cache, through the engine's batches and caches."""

import numpy as np
import pytest
import torch

from legato.generation.scheduler import Scheduler
from tests.generation.test_engine import assert_all_came_back, fresh, launches
from tests.models.test_language import TOKENS, peer
from tests.models.tiny_language import peer_logits
from tests.support import assert_close

__all__ = ["fresh", "launches"]


def assert_greedy(family, prompts, results):
    """Random weights may repeat one token, so a wrong state shows better in its probability."""
    for prompt, result in zip(prompts, results, strict=True):
        logits = peer_logits(peer(family), prompt + result.tokens)[len(prompt) - 1 : -1]
        best = torch.tensor(logits).log_softmax(-1).max(-1)
        assert result.tokens == best.indices.tolist()
        assert_close(np.float32([x.logprob for x in result.logprobs]), best.values.numpy(), 1e-4)


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "mamba2", pytest.param("mamba", marks=pytest.mark.slow)]
)
def test_chunks_shared_prefixes_and_preemption_change_nothing(fresh, family, launches, monkeypatch):
    monkeypatch.setattr("legato.generation.engine._PREFILL_CHUNK", 45)
    model = fresh(family, kv_cache_tokens=12 * 32)
    prompts = [TOKENS[:96] + TOKENS[n : n + 7] for n in (100, 110, 110)]
    results = model.generate(prompts, 6, logprobs=0)
    assert_greedy(family, prompts, results)
    assert sum(launches["prefill"]) == 96 + 2 * 6

    later = [prompts[0] + results[0].tokens + TOKENS[:10]]
    assert_greedy(family, later, model.generate(later, 3, logprobs=0))
    assert sum(launches["prefill"]) == 96 + 2 * 6 + 10

    unfinished, real = [], Scheduler._take_off
    monkeypatch.setattr(
        Scheduler, "_take_off", lambda x, row: unfinished.append(not row.is_done) or real(x, row)
    )
    prompts = [TOKENS[n + 1 : n + 1 + size] for n, size in enumerate([1, 2, 3, 31, 33, 65])]
    assert_greedy(family, prompts, model.generate(prompts, 70, logprobs=0))
    assert any(unfinished)
    assert_all_came_back(model)
