"""LSTM and GRU layers against cuDNN, and a user's own cell against torch.compile."""

import functools

import torch
from torch.nn import functional

import legato as lg
from benchmarks.sweep.problem import FP16, FP32, Peer, Problem, by, normal, weight

#: Silero VAD, RNNoise, Kokoro, EnCodec, Parakeet's predictor, DeepSpeech and Tacotron.
WIDTHS = [64, 96, 128, 256, 320, 384, 512, 640, 800, 1024]


def layer(cell, dtype, batch, steps, width, *, ways=1, backward=False):
    def ours(x, *weights):
        function = getattr(lg.nn, cell)
        ys = [function(x, *weights[4 * n :][:4], reverse=bool(n))[0] for n in range(ways)]
        return lg.concat(ys, axis=-1)

    def theirs(x, *weights):
        h = x.new_zeros(ways, batch, width)
        state = (h, h) if cell == "lstm" else h
        return getattr(torch, cell)(x, state, weights, True, 1, 0.0, backward, ways > 1, True)[0]

    def without_cudnn(*operands):
        with torch.backends.cudnn.flags(enabled=False):
            return theirs(*operands)

    def as_cudnn_likes(x, *weights):
        """Time is outermost, and the weights are in one buffer."""
        options = {"bidirectional": ways > 1, "device": x.device, "dtype": x.dtype}
        module = getattr(torch.nn, cell.upper())(width, width, **options)
        module.load_state_dict(dict(zip(module.state_dict(), weights, strict=True)))
        return x.transpose(0, 1).contiguous().transpose(0, 1), *module.state_dict().values()

    gates = (4 if cell == "lstm" else 3) * width
    matrix, bias = weight(gates, width, scale=0.5 * width**-0.5), weight(gates, scale=0.1)
    return Problem(
        f"{'bidirectional ' * (ways > 1)}{cell.upper()} {by(batch, steps, width)}",
        dtype,
        [normal(batch, steps, width), *[matrix, matrix, bias, bias] * ways],
        ours,
        [Peer("cuDNN", theirs, as_cudnn_likes)],
        backward,
        reference=without_cudnn,
        flops=4 * ways * batch * steps * gates * width,
        elements=ways * batch * steps * gates,
    )


def layer_norm_lstm(dtype, batch, steps, width):
    """That of Ba, Kiros and Hinton (2016), written out on both sides."""

    def ours(x, w_ih, w_hh, x_gain, x_bias, h_gain, h_bias, c_gain, c_bias):
        def step(state, own):
            h, c = state
            gates = own + lg.nn.layer_norm(h @ w_hh.T, 4 * width, h_gain, h_bias)
            i, f, g, o = lg.unstack(gates.reshape(batch, 4, width), axis=1)
            c = lg.nn.sigmoid(f) * c + lg.nn.sigmoid(i) * lg.tanh(g)
            h = lg.nn.sigmoid(o) * lg.tanh(lg.nn.layer_norm(c, width, c_gain, c_bias))
            return (h, c), h

        start = lg.zeros((batch, width), x.dtype)
        inputs = lg.nn.layer_norm(x @ w_ih.T, 4 * width, x_gain, x_bias)
        return lg.scan(step, (start, start), inputs)[1]

    def cell(own, h, c, w_hh, h_gain, h_bias, c_gain, c_bias):
        gates = own + functional.layer_norm(h @ w_hh.T, [4 * width], h_gain, h_bias)
        i, f, g, o = gates.chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * functional.layer_norm(c, [width], c_gain, c_bias).tanh(), c

    def theirs(step, x, w_ih, w_hh, x_gain, x_bias, *rest):
        (h, c), ys = (x.new_zeros(batch, width) for _ in "hc"), []
        for own in functional.layer_norm(x @ w_ih.T, [4 * width], x_gain, x_bias):
            h, c = step(own, h, c, w_hh, *rest)
            ys.append(h)
        return torch.stack(ys)

    @functools.cache
    def compiled_cell():
        """Nothing fuses across a step's matmul, so unrolling the loop would only cost minutes."""
        torch.compiler.reset()
        return torch.compile(cell, dynamic=False, fullgraph=True)

    def compiled(x, *weights):
        return theirs(compiled_cell() if x.is_cuda else cell, x, *weights)

    def norm(size, gain):
        return weight(size, mean=gain, scale=0.1 * gain), weight(size, scale=0.1)

    # With a gain of 1 on `h`, random weights make the recurrence chaotic, and no two runs agree.
    matrix = weight(4 * width, width, scale=width**-0.5)
    norms = *norm(4 * width, 1.0), *norm(4 * width, 0.3), *norm(width, 1.0)
    return Problem(
        f"layer-norm LSTM {by(batch, steps, width)}",
        dtype,
        [normal(steps, batch, width), matrix, matrix, *norms],
        ours,
        [Peer("eager", functools.partial(theirs, cell)), Peer("compiled", compiled)],
        flops=16 * batch * steps * width**2,
        elements=4 * batch * steps * width,
    )


def _dtype(pick):
    """PyTorch does not give bf16 to cuDNN's RNNs in every version."""
    return FP32 if pick.chance(0.3) else FP16


def _draw_layer(cell, pick, ways=1):
    sizes = pick.batch(), pick.size(32, 1000), pick.choice(WIDTHS)
    return layer(cell, _dtype(pick), *sizes, ways=ways, backward=pick.backward())


def draw_lstm(pick):
    return _draw_layer("lstm", pick)


def draw_gru(pick):
    return _draw_layer("gru", pick)


def draw_bidirectional(pick):
    return _draw_layer(pick.choice(["lstm", "gru"]), pick, ways=2)


def draw_own_cell(pick):
    return layer_norm_lstm(_dtype(pick), pick.batch(), pick.size(32, 300), pick.choice(WIDTHS[:7]))


KINDS = [draw_lstm, draw_gru, draw_bidirectional, draw_own_cell]
