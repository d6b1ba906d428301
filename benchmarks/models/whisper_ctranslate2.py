"""Whisper in float16 against CTranslate2, the engine of faster-whisper, which must be installed.

Each clip gets 100 tokens. The peer starts from features on the GPU, and legato from samples on the
host. The peer's wheel opens libcublas.so.12, for which a link to cuBLAS 13 on LD_LIBRARY_PATH
serves. It has no sm_90 code, so the driver compiles its PTX.
"""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers

from benchmarks.models import whisper
from benchmarks.release import WHISPERS
from benchmarks.timing import DEVICE, Row, in_turns, nothing
from legato.models import Whisper

TOKENS = 100
#: Clips and beams.
WORK = (1, 1), (1, 5), (16, 1), (64, 1)
#: CTranslate2 finds these by their text.
SPECIAL = {
    "": whisper.END - 1,
    "<|endoftext|>": whisper.END,
    "<|startoftranscript|>": whisper.START,
    "<|nospeech|>": whisper.NO_TIMESTAMPS - 1,
    "<|notimestamps|>": whisper.NO_TIMESTAMPS,
}


def converted(peer, folder, dtype):
    import ctranslate2
    from ctranslate2.converters.transformers import WhisperLoader

    names = {number: name for name, number in SPECIAL.items()}
    vocabulary = {names.get(n, str(n)): n for n in range(whisper.VOCABULARY)}
    spec = WhisperLoader()(peer, SimpleNamespace(get_vocab=lambda: vocabulary))
    spec.validate()
    spec.optimize(quantization=dtype)
    folder.mkdir()
    spec.save(str(folder))
    return ctranslate2.models.Whisper(str(folder), device=DEVICE, compute_type=dtype)


def rows(name, dtype="float16"):
    from ctranslate2 import StorageView

    peer = whisper.random_peer(dtype, DEVICE, **WHISPERS[name])
    extract = transformers.WhisperFeatureExtractor(peer.config.num_mel_bins)
    features = extract(whisper.AUDIO, sampling_rate=16000, return_tensors="pt").input_features
    features = features.to(DEVICE, peer.dtype)
    with tempfile.TemporaryDirectory() as folder:
        whisper.save(peer, folder)
        model, engine = Whisper.load(folder), converted(peer.cpu(), Path(folder, "ct2"), dtype)
    peer.to(DEVICE)

    for clips, beams in WORK:
        audio, batch = np.tile(whisper.AUDIO, (clips, 1)), features.repeat(clips, 1, 1)
        given = StorageView.from_array(batch if batch.is_cuda else batch.numpy())

        def ours(audio=audio, beams=beams):
            options = whisper.exactly(TOKENS) | {"beam_size": beams}
            found = list(model.transcribe_many(audio, len(audio), **options))
            return [token for segment in found[0].segments for token in segment.tokens]

        def theirs(given=given, prompts=[whisper.PROMPT] * clips, beams=beams):
            # It gives at most half of `max_length`.
            options = {"max_length": 2 * TOKENS, "suppress_tokens": [whisper.END]}
            found = engine.generate(given, prompts, beam_size=beams, **options)
            return found[0].sequences_ids[0]

        for who, side in (("legato", ours), ("CTranslate2", theirs)):
            if (clips, beams) == (1, 1):
                whisper.require_greedy(who, peer, features, side(), TOKENS)
            elif len(side()) != TOKENS:
                raise SystemExit(f"{who} did not give {TOKENS} tokens")
        torch.cuda.empty_cache()
        times = in_turns([(ours, nothing), (theirs, nothing)], rounds=3, repeats=1)
        yield Row(f"Whisper {name}, batch {clips}, beam size {beams}", "CTranslate2", *times, 1)
