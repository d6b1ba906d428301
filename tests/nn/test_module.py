import copy
import dataclasses
import functools
import pickle
import types
from collections.abc import Callable

import numpy as np
import pytest
import safetensors.numpy

import legato as lg
from legato import nn
from tests.support import assert_close, normal


class MLP(nn.Module):
    def __init__(self, sizes, key, activation=nn.relu):
        keys = lg.random.split(key, len(sizes) - 1)
        self.layers = [nn.Linear(*sizes[n : n + 2], key=keys[n]) for n in range(len(sizes) - 1)]
        self.activation = activation

    def __call__(self, x):
        for layer in self.layers[:-1]:
            x = self.activation(layer(x))
        return self.layers[-1](x)


class Scaled(nn.Module):
    parts: dict
    factor: float = 2
    finish: Callable = lg.negative

    def __call__(self, x):
        return self.finish(x * self.factor)


X = normal(6, 3)
NAMES = ["layers.0.weight", "layers.0.bias", "layers.1.weight", "layers.1.bias"]


@pytest.fixture
def model():
    with lg.default_device("reference"):
        yield MLP((3, 8, 2), lg.random.key(0))


def by_numpy(state):
    w0, b0, w1, b1 = (np.asarray(state[name]) for name in NAMES)
    return np.maximum(X @ w0.T + b0, 0) @ w1.T + b1


def test_a_module_is_an_argument_a_result_or_the_function_of_jit(device):
    model = MLP((3, 8, 2), lg.random.key(0))
    expected = by_numpy(model.state_dict())
    result, same = lg.jit(lambda m, x: (m(x), m))(model, X)
    for found in (result, same(X), lg.jit(model)(X)):
        assert_close(found, expected, 1e-5)


def test_jit_traces_again_for_another_static_value_and_not_for_other_weights(model):
    traces = []
    f = lg.jit(lambda m, x: traces.append(m.factor) or m(x))
    for factor, weight in ((2, 0.0), (2, 1.0), (2.0, 1.0), (3, 1.0)):
        assert f(Scaled({"w": lg.asarray(weight)}, factor), 1).item() == -factor
    assert repr(traces) == "[2, 2.0, 3]"


def test_a_compiled_program_refuses_a_module_with_other_static_fields(model):
    program = lg.jit(lambda m, x: m(x)).compile(model, X)
    with pytest.raises(lg.DTypeError, match=r"takes the arguments.*relu.*not.*silu"):
        program(model.replace(activation=nn.silu), X)


def test_an_optimizer_trains_a_module(model):
    optimizer = lg.optim.adamw(0.05)

    @lg.jit(donate_argnames=("model", "state"))
    def step(model, state):
        loss, gradients = lg.value_and_grad(lambda m: nn.mse_loss(m(X), X[:, :2]))(model)
        updates, state = optimizer.update(gradients, state, model)
        return lg.optim.apply_updates(model, updates), state, loss

    state, losses = optimizer.init(model), []
    for _ in range(40):
        model, state, loss = step(model, state)
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10


def test_vmap_makes_and_runs_an_ensemble(model):
    keys = lg.random.split(lg.random.key(1), 3)
    ensemble = lg.vmap(lambda key: MLP((3, 8, 2), key))(keys)
    expected = [by_numpy(MLP((3, 8, 2), key).state_dict()) for key in keys]
    assert_close(lg.vmap(lambda m: m(X))(ensemble), np.stack(expected), 1e-5)


def test_the_structure_outlives_leaves_that_are_not_arrays(model):
    ranks = lg.tree.map(lambda x: x.ndim, model)
    assert lg.tree.named_leaves(ranks) == list(zip(NAMES, [2, 1, 2, 1], strict=True))
    assert lg.tree.structure(ranks) == lg.tree.structure(model)
    assert lg.tree.leaves(ranks.layers[0].replace(bias=None)) == [2]


def test_a_module_is_a_frozen_dataclass_that_prints_its_shapes(model):
    scaled = Scaled({"b": model.layers[1], "a": lg.zeros(3)}, finish=None)
    assert dataclasses.replace(scaled, factor=5).factor == 5
    assert "Linear(weight=float32[2, 8], bias=float32[2], in_features=8" in repr(scaled)
    with pytest.raises(dataclasses.FrozenInstanceError, match=r"replace\(factor="):
        scaled.factor = 3
    with pytest.raises(lg.ArgumentError, match="no field 'factr'"):
        scaled.replace(factr=3)
    assert_close(pickle.loads(pickle.dumps(model))(X), by_numpy(model.state_dict()), 1e-5)


@pytest.mark.parametrize(
    ("parts", "message"),
    [([1, 2], "must be hashable"), ([np.zeros(2), nn.relu], "mixes arrays or modules with a")],
)
def test_a_field_that_is_neither_arrays_nor_static_is_refused(parts, message):
    with pytest.raises(lg.DTypeError, match=f"Scaled.parts.*{message}"):
        Scaled(parts)


def test_weights_are_loaded_by_name_into_a_new_module(model):
    scaled = Scaled({"b": lg.zeros(2), "a": lg.zeros(2, lg.float16)})
    state = {"parts.a": np.ones(2), "parts.b": np.full(2, 2.0)}
    loaded = scaled.load_state_dict(state).parts
    assert [(loaded[k].tolist(), loaded[k].dtype) for k in "ab"] == [
        ([1, 1], lg.float16),
        ([2, 2], lg.float32),
    ]
    assert scaled.parts["a"].tolist() == [0, 0]
    assert scaled.load_state_dict(state, assign=True).parts["a"].dtype == lg.float64
    partial = scaled.load_state_dict({"parts.a": np.ones(2), "other": X}, strict=False).parts
    assert (partial["a"].tolist(), partial["b"].tolist()) == ([1, 1], [0, 0])


def test_missing_unexpected_and_misshapen_weights_are_named(model):
    state = model.state_dict()
    with pytest.raises(lg.ShapeError, match=r"layers.0.bias is \[6, 3\], not \[8\]"):
        model.load_state_dict(state | {"layers.0.bias": X})
    state["head"] = state.pop("layers.1.bias")
    with pytest.raises(lg.ArgumentError, match=r"missing weights layers.1.bias; unexpected.* head"):
        model.load_state_dict(state)


def test_skip_init_gives_shapes_without_allocating(model):
    huge = nn.skip_init(MLP, (2**30, 2**30), lg.random.key(0))
    assert huge.state_dict()["layers.0.weight"] == lg.Spec([2**30, 2**30])
    assert nn.skip_init(nn.LayerNorm, 2**50).weight == lg.Spec([2**50])


def test_saved_arrays_have_the_weights_names_and_load_as_a_module(model, tmp_path):
    path, expected = tmp_path / "model.safetensors", by_numpy(model.state_dict())
    lg.save_arrays(path, model)
    assert sorted(safetensors.numpy.load_file(path)) == sorted(NAMES)
    empty = nn.skip_init(MLP, (3, 8, 2), lg.random.key(0))
    for loaded in (lg.load_arrays(path, like=empty), empty.load_state_dict(lg.load_arrays(path))):
        assert_close(loaded(X), expected, 1e-5)
    with pytest.raises(lg.ShapeError, match="but the file has"):
        lg.load_arrays(path, like=MLP((3, 9, 2), lg.random.key(0)))


def test_a_program_is_saved_with_the_module_that_it_closes_over(model, tmp_path):
    path = tmp_path / "model.legato"
    lg.jit(model).compile(X).save(path)
    assert_close(lg.load(path)(X), by_numpy(model.state_dict()), 1e-5)
    with pytest.raises(lg.DTypeError, match=r"MLP among the arguments.*close over a module"):
        lg.jit(lambda m, x: m(x)).compile(model, X).save(path)


def test_any_mapping_is_a_state_dict_and_nothing_else_is(model):
    zeros = types.MappingProxyType({name: x * 0 for name, x in model.state_dict().items()})
    assert not np.asarray(model.load_state_dict(zeros, strict=False)(X)).any()
    with pytest.raises(lg.DTypeError, match="takes a dict of arrays, not a str"):
        model.load_state_dict("weights.npz", strict=False)


@pytest.mark.parametrize("wrap", [lambda m: m.__call__, functools.partial, lg.jit, lg.checkpoint])
def test_a_function_that_would_hide_weights_is_refused(model, wrap):
    with pytest.raises(lg.DTypeError, match="finish is a function around a module"):
        Scaled({}, finish=wrap(model))


def test_a_deep_copy_has_the_same_structure(model):
    scaled = Scaled({"inner": model}, finish=functools.partial(nn.gelu, approximate="tanh"))
    differences = lg.tree.map(lg.subtract, scaled, copy.deepcopy(scaled))
    assert [np.asarray(x).any() for x in lg.tree.leaves(differences)] == [False] * 4


def test_a_subclass_with_an_inherited_init_has_its_own_defaults():
    class Gained(nn.LayerNorm):
        gain: float = 2.0
        notes: tuple = dataclasses.field(default_factory=tuple)

    changed = Gained(3).replace(gain=3.0)
    assert (changed.gain, changed.notes) == (3, ())


def test_a_cached_property_is_refused():
    with pytest.raises(lg.DTypeError, match="use a property"):
        type("Cached", (nn.Module,), {"twice": functools.cached_property(lambda self: 2)})
