"""Whisper from waveform to a fixed number of tokens, with real shapes and random weights."""

import copy
import dataclasses
import tempfile

import numpy as np
import tokenizers
import torch
import transformers

import legato as lg
from benchmarks.models.whisper_peer import Decoder, log_mel_function
from benchmarks.timing import COMPILED, DEVICE, Row, Work, graphed, wall, weights_of
from legato.models import Whisper
from legato.models.whisper.config import Config
from legato.models.whisper.model import Encoder

#: Width, heads and layers.
SIZES = {"tiny": (384, 6, 4), "small": (768, 12, 12)}
VOCABULARY = 51865
END, START, ENGLISH, TRANSCRIBE, NO_TIMESTAMPS = 50257, 50258, 50259, 50359, 50363
PROMPT = [START, ENGLISH, TRANSCRIBE, NO_TIMESTAMPS]
AUDIO = np.random.default_rng(0).uniform(-0.5, 0.5, 480000).astype(np.float32)


def random_peer(dtype, device, width, heads, layers, decoder_layers=None, mels=80):
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    halves = {
        f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in sizes.items()
    }
    halves["decoder_layers"] = decoder_layers or layers
    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.WhisperConfig(
            vocab_size=VOCABULARY, d_model=width, num_mel_bins=mels, **halves
        )
        peer = transformers.WhisperForConditionalGeneration(config).eval().to(getattr(torch, dtype))
    peer.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=START,
        eos_token_id=END,
        pad_token_id=END,
        use_cache=True,
        no_timestamps_token_id=NO_TIMESTAMPS,
        lang_to_id={"<|en|>": ENGLISH},
        task_to_id={"transcribe": TRANSCRIBE},
        # Six, as the published turbo has.
        alignment_heads=[[halves["decoder_layers"] - 1, head] for head in range(6)],
    )
    return peer


def save(peer, folder):
    peer.save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0")
    tokenizers.Tokenizer(words).save(f"{folder}/tokenizer.json")


def models(size, dtype, device):
    """The same random weights in transformers and in legato."""
    peer = random_peer(dtype, device, *SIZES[size])
    with tempfile.TemporaryDirectory() as folder:
        save(peer, folder)
        return peer, Whisper.load(folder, getattr(lg, dtype), device)


def require_greedy(who, peer, features, tokens, count):
    """Stop unless each token is the likeliest by transformers in float32, to within rounding.

    Random weights give near ties, so comparing the token lists themselves would prove less.
    """
    inputs = torch.tensor([PROMPT + tokens[:-1]], device=peer.device)
    logits = copy.deepcopy(peer).float()(features.float(), decoder_input_ids=inputs).logits
    logits = logits[0, len(PROMPT) - 1 :]
    logits[:, END] = -torch.inf
    shortfall = logits.amax(-1) - logits[range(len(tokens)), tokens]
    if len(tokens) != count or not shortfall.max() <= 0.01:
        raise SystemExit(
            f"{who} gave {len(tokens)} tokens, up to {shortfall.max():.3g} from the best"
        )


def exactly(count):
    """Random weights repeat themselves, which must not start a second attempt. No peer has a
    detector, and the audio is noise.
    """
    lengths = {"min_tokens": count, "max_tokens": count}
    return {"language": "en", "timestamps": False, "temperature": 0, "vad": False, **lengths}


def transcribe(model, count):
    return model.transcribe(AUDIO, **exactly(count))


def time_legato(model, peer, features, count, repeats):
    require_greedy("legato", peer, features, transcribe(model, count).segments[0].tokens, count)
    return wall(lambda: transcribe(model, count), repeats=repeats, warmups=1)


def time_step(model, few=20, many=120):
    """What one more token adds to the time of `transcribe`."""
    short, long = (wall(lambda n=n: transcribe(model, n), warmups=1) for n in (few, many))
    return (long - short) / (many - few)


def encoder_work(size, peer):
    settings = {x.name: getattr(peer.config, x.name) for x in dataclasses.fields(Config)}
    encoder = lg.nn.skip_init(Encoder, Config(**settings))
    encoder = encoder.load_state_dict(weights_of(peer.model.encoder), assign=True)
    return Work(f"Whisper {size}, encoder, float16", encoder, [half_features()])


def half_features():
    return log_mel_function(DEVICE)(torch.from_numpy(AUDIO).to(DEVICE)[None]).half()


def time_generate(peer, features, count, repeats):
    prompt = torch.tensor([PROMPT], device=peer.device)
    options = {"decoder_input_ids": prompt, "min_new_tokens": count, "max_new_tokens": count}

    def run():
        return transformers.GenerationMixin.generate(peer, features, **options)[0].tolist()

    require_greedy("generate", peer, features, run()[len(PROMPT) :], count)
    return wall(run, repeats=repeats, warmups=1)


def time_tuned(peer, encoder, count):
    """Log-mel, the encoder and `count` steps, each through torch.compile and replayed from a graph.

    Gives the time of it all, and of one step. The upload, the prompt and the projection of the
    encoder's output are left out.
    """
    audio, decoder = torch.from_numpy(AUDIO).to(DEVICE)[None], Decoder(peer)
    log_mel, step = (
        torch.compile(function, dynamic=False)
        for function in (log_mel_function(DEVICE), decoder.step)
    )
    front, encoded = graphed(lambda: encoder(log_mel(audio).half())[0])
    steps, _ = graphed(step)
    front.replay()
    decoder.listen(encoded)
    tokens = decoder.generate(steps.replay, PROMPT, count)
    require_greedy("tuned PyTorch", peer, log_mel(audio), tokens, count)

    def decode():
        decoder.position.zero_()
        for _ in range(count):
            steps.replay()

    def run():
        front.replay()
        decode()

    return wall(run, torch.cuda.synchronize), wall(decode, torch.cuda.synchronize) / count


def time_eager(peer, count):
    """The tuned model without torch.compile or graphs, from the waveform."""
    audio, decoder, log_mel = torch.from_numpy(AUDIO)[None], Decoder(peer), log_mel_function("cpu")

    def run():
        decoder.listen(peer.model.encoder(log_mel(audio))[0])
        return decoder.generate(decoder.step, PROMPT, count)

    require_greedy("tuned PyTorch", peer, log_mel(audio), run(), count)
    return wall(run, repeats=5, warmups=1)


def size_rows(size):
    features, (peer, model) = half_features(), models(size, "float16", DEVICE)
    encoder = torch.compile(peer.model.encoder, dynamic=False)
    yield encoder_work(size, peer).against(
        COMPILED, lambda x: encoder(x)[0], target=1.3, tolerance=1e-2
    )

    ours, (tuned, step) = (
        time_legato(model, peer, features, 100, 15),
        time_tuned(peer, encoder, 100),
    )
    yield Row(f"Whisper {size}, decoder step, float16", COMPILED, time_step(model), step, 2)
    work = f"Whisper {size}, 100 tokens, float16"
    yield Row(work, "transformers' generate", ours, time_generate(peer, features, 100, 3), 8)
    yield Row(work, "tuned PyTorch", ours, tuned, 2)


def batch_rows(clips=64, count=100):
    peer, model = models("small", "float16", DEVICE)
    audios = np.random.default_rng(1).uniform(-0.5, 0.5, (clips, AUDIO.size)).astype(np.float32)
    features = log_mel_function(DEVICE)(torch.from_numpy(audios).to(DEVICE)).half()
    prompts = torch.tensor([PROMPT] * clips, device=DEVICE)
    options = {"decoder_input_ids": prompts, "min_new_tokens": count, "max_new_tokens": count}

    def ours():
        results = model.transcribe_many(audios, clips, **exactly(count))
        return [result.segments[0].tokens for result in results]

    def theirs():
        return transformers.GenerationMixin.generate(peer, features, **options)[:, 4:].tolist()

    for who, tokens in (("legato", ours()), ("generate", theirs())):
        for n in (0, clips // 2, clips - 1):
            require_greedy(who, peer, features[n : n + 1], tokens[n], count)
    times = (wall(side, repeats=3, warmups=1) for side in (ours, theirs))
    work = f"Whisper small, {clips} clips of {count} tokens, float16"
    yield Row(work, "transformers' batched generate", *times, 4)


def cpu_rows():
    features = log_mel_function("cpu")(torch.from_numpy(AUDIO)[None])
    peer, model = models("tiny", "float32", "cpu")
    for count in (25, 100):
        work, ours = (
            f"Whisper tiny, {count} tokens, CPU",
            time_legato(model, peer, features, count, 5),
        )
        yield Row(
            work, "transformers' generate", ours, time_generate(peer, features, count, 5), 1 / 1.5
        )
        yield Row(work, "tuned PyTorch, eager", ours, time_eager(peer, count), 1 / 1.5)
