"""Random ops: which draws are equal and which differ, as in ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import legato as lg
import legato.onnx
from tests.onnx.support import model_of, peer

X = np.full((8, 16), 0.5, np.float32)
CONSTANTS = {"half": np.float32(0.5), "yes": np.array(True), "three": np.int64(3)}
LOOP = """Loop<body = b (int64 i, bool go{}) => (on{}, r) {{
    on = Identity(go)   r = RandomUniformLike<{}>(x)   {}
}}>(three, yes{})"""
BODIES = {
    "Multinomial": "y = Multinomial<sample_size=8>(x)",
    "Bernoulli": "y = Bernoulli(x)",
    "Dropout": "y = Dropout(x, half, yes)",
    "RandomNormal": "y = RandomNormal<shape=[9]>()",
    "RandomUniformLike": "y = RandomUniformLike(x)",
    "If": """t = ReduceSum(x)   c = Greater(t, half)
        y = If<then_branch = a () => (u) { u = RandomNormalLike(x) },
               else_branch = b () => (v) { v = Neg(x) }>(c)""",
    "function": "y = own.Noise(x)",
}
NOISE = '<domain: "own", opset_import: ["": 18]> Noise (v) => (w) { w = RandomNormalLike(v) }'


def random_model(body, outputs="y"):
    used = {name: x for name, x in CONSTANTS.items() if name in body}
    text = f"g (float[n, 16] x) => ({outputs}) {{ {body} }} {NOISE}"
    return model_of(text, imports=', "own": 1', **used)


def equalities(draws):
    """For each draw, the number of the first that equals it."""
    texts = [np.asarray(x).tobytes() for x in draws]
    return [texts.index(text) for text in texts]


def draws_of(session, calls=3):
    return [y for _ in range(calls) for y in session.run(None, {"x": X})]


@pytest.mark.parametrize("kind", BODIES)
def test_each_call_draws_afresh_and_a_seed_fixes_the_sequence(device, kind):
    model = random_model(BODIES[kind])
    first, again, other = (legato.onnx.InferenceSession(model, seed=n) for n in (1, 1, 2))
    ours = draws_of(first, 12)
    assert equalities(ours) == equalities(draws_of(peer(model), 12)) == list(range(12))
    assert equalities([*ours[:2], *draws_of(again, 2), *draws_of(other, 1)]) == [0, 1, 0, 1, 4]
    assert len(first._model._traces) == 1


def test_a_nodes_own_seed_gives_one_sequence_in_every_session():
    body = """a = RandomUniformLike<seed=1.0>(x)   b = RandomUniformLike<seed=1.0>(x)
        c = RandomUniformLike<seed=2.0>(x)"""
    model = random_model(body, "a, b, c")
    sessions = (legato.onnx.InferenceSession(model, device="reference", seed=n) for n in (None, 5))
    ours = [y for session in sessions for y in draws_of(session)]
    assert equalities(ours) == equalities([*draws_of(peer(model)), *draws_of(peer(model))])


@pytest.mark.parametrize("seed", ["low=0.0", "seed=1.0"])
@pytest.mark.parametrize(
    "body",
    [
        "y = " + LOOP.format("", "", "SEED", "", ""),
        "z, y = " + LOOP.format(", v", ", w", "SEED", "w = Concat<axis=0>(v, x)", ", x"),
        "y = Scan<num_scan_inputs=1, body = b (v) => (r) { r = RandomUniformLike<SEED>(v) }>(x)",
    ],
    ids=["Loop", "unrolled", "Scan"],
)
def test_each_trip_of_a_loop_draws_afresh(device, body, seed):
    model = random_model(body.replace("SEED", seed))
    ours, theirs = (
        [row for y in draws_of(session) for row in y]
        for session in (legato.onnx.InferenceSession(model), peer(model))
    )
    assert equalities(ours) == equalities(theirs) == list(range(len(theirs)))


def test_a_loop_that_a_draw_ends_stacks_the_draws_that_decided_it(device):
    body = """y = Loop<body = b (int64 i, bool go) => (on, r) {
        u = RandomUniform<shape=[1]>()   on = Less(u, half)   r = Identity(u)
    }>(, yes)"""
    model = random_model(body)
    for session in (peer(model), legato.onnx.InferenceSession(model, seed=0)):
        for y in draws_of(session, 20):
            assert (y.ravel() < 0.5).tolist() == [True] * (len(y) - 1) + [False]


def test_draws_have_their_distributions_and_differ_between_nodes():
    body = """a = RandomNormalLike<mean=3.0, scale=2.0>(x)   c = RandomUniformLike<low=-1.0>(x)
        b = RandomNormalLike<mean=3.0, scale=2.0>(x)"""
    model = legato.onnx.load(random_model(body, "a, b, c"), "reference", seed=0)
    a, b, c = map(np.asarray, model(np.zeros((2000, 16), np.float32)))
    np.testing.assert_allclose([a.mean(), a.std(), c.min(), c.max()], [3, 2, -1, 1], atol=0.05)
    assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.05


def test_map_threads_and_compiled_programs_share_one_sequence(device):
    model = random_model(BODIES["RandomUniformLike"])
    plain, mixed = (legato.onnx.load(model, seed=3) for _ in range(2))
    wanted = [np.asarray(plain(X)).tobytes() for _ in range(14)]
    with pytest.raises(lg.ShapeError):
        mixed.compile()(X[:, :2])
    ours = [mixed(X), *mixed.map([X] * 3), *map(mixed.compile(), [lg.asarray(X)] * 2)]
    assert [np.asarray(y).tobytes() for y in ours] == wanted[:6]
    with ThreadPoolExecutor(4) as pool:
        assert {np.asarray(y).tobytes() for y in pool.map(mixed, [X] * 8)} == set(wanted[6:])


@pytest.mark.parametrize("seed", [None, 7])
def test_a_saved_program_draws_afresh_and_starts_a_seeded_sequence_again(device, tmp_path, seed):
    model = legato.onnx.load(random_model(BODIES["Multinomial"]), seed=seed)
    draws = [model(X), model(X)]
    model.save(tmp_path / "m.legato")
    lg.load(tmp_path / "m.legato").save(tmp_path / "copy.legato")
    for name in ("m", "copy"):
        program = lg.load(tmp_path / f"{name}.legato")
        assert list(program.inputs) == ["x"]
        draws += [program(X), program(x=X)]
    assert equalities(draws) == (list(range(6)) if seed is None else [0, 1] * 3)


def test_each_run_of_a_command_draws_afresh(command, cpu):
    onnx.save(random_model(BODIES["Multinomial"]), "m.onnx")
    np.save("x.npy", X)
    assert command("compile", "m.onnx", "-o", "m.legato")[1] == "m.legato: (x) -> (y)\n"
    runs = [command("run", name, "-i", "x=x.npy") for name in ("m.onnx", "m.legato") * 2]
    assert ({status for status, _, _ in runs}, len({out for _, out, _ in runs})) == ({0}, 4)
    for name in ("explain", "profile"):
        assert command(name, "m.legato", "--size", "n=2")[0] == 0


def test_a_dropout_that_is_not_training_needs_no_random_state():
    model = model_of(
        "g (float[n] x) => (y) { y = Dropout(x, half, no) }",
        half=np.float32(0.5),
        no=np.array(False),
    )
    assert len(legato.onnx.load(model, "reference")._latest()._traced.graph.inputs) == 1
