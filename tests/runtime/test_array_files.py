import json
import os
import stat
import sys
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import legato as lg
from legato.ir import dtypes
from tests.support import ROOT, assert_close, normal, run_python

Layer = namedtuple("Layer", "w b")
X, Y = normal(2, 3), normal(4)


@pytest.fixture
def path(tmp_path):
    with lg.default_device("reference"):
        yield tmp_path / "arrays.safetensors"


def round_trip(path, nest, **options):
    lg.save_arrays(path, nest)
    return lg.load_arrays(path, **options)


def shown(nest):
    """Text that tells apart classes, key orders, dtypes and values."""
    return repr(lg.tree.map(lambda x: np.asarray(x) if isinstance(x, lg.Array) else x, nest))


def test_every_dtype_and_layout_keeps_its_bits(path, device):
    arrays = []
    for dtype in dtypes.ALL:
        high = 2 if dtype == lg.bool else 256
        bits = np.random.default_rng(0).integers(high, size=(4, 6 * dtype.itemsize), dtype="u1")
        x = bits.view(dtype)
        arrays += [x, x.T, x[::-1, ::2], x[0, 0], x[:0], np.broadcast_to(x[0, :1], (3,))]
    loaded = round_trip(path, arrays)
    for result in (loaded, round_trip(path, loaded)):
        for a, b in zip(result, arrays, strict=True):
            assert (a.shape, a.dtype, a.device) == (b.shape, b.dtype, device)
            assert np.asarray(a).tobytes() == b.tobytes()


def test_big_endian_values_are_kept(path):
    assert_close(round_trip(path, X.astype(">f4")), X)


@pytest.mark.parametrize(
    "nest",
    [
        X,
        None,
        {},
        [(), [], {}, None, namedtuple("Nothing", "")()],
        {"z": X, "a": {3: Y, "3": X, -1: (Y,)}, "": Y, "é/ü": X},
        [True, 2**80, -0.0, 0.1, float("inf"), float("nan"), complex(1, float("-inf"))],
        {"layers": [Layer(X, None), Layer(X, Y)]},
        {"a": {"b": X}, "a.b": Y, "a.b#2": -Y, "__metadata__": -X},
    ],
)
def test_a_pytree_comes_back_as_it_was(path, nest):
    assert shown(round_trip(path, nest)) == shown(nest)


def test_other_tools_see_dotted_names(path):
    nest = {
        "a": {"b": X},
        "a.b": Y,
        0: X,
        "0": Y,
        "net": [Layer(X, 1)],
        "z": np.complex64([1 + 2j]),
    }
    lg.save_arrays(path, nest)
    wanted = {"a.b": Y, "a.b#2": X, "0": Y, "0#2": X, "net.0.w": X, "z": np.float32([[1, 2]])}
    assert_close(safetensors.torch.load_file(path), wanted, tolerance=0)


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_a_foreign_file_is_a_flat_dict(path, metadata):
    tensors = {"a.b": torch.tensor(X), "h": torch.tensor([1.5], dtype=torch.bfloat16)}
    safetensors.torch.save_file(tensors, path, metadata)
    assert_close(lg.load_arrays(path), {"a.b": X, "h": np.array([1.5], lg.bfloat16)}, tolerance=0)


def test_a_file_of_version_1_loads(path):
    loaded = lg.load_arrays(ROOT / "tests" / "data" / "arrays-v1.safetensors")
    state = lg.optim.sgd(1).init(None)._replace(count=np.array(3, np.int32))
    wanted = {
        "w": [np.array([1.5, -2], lg.bfloat16), np.array(1 + 2j, np.complex64)],
        7: (True, 5, 0.1, 2j, Layer(None, {})),
        "state": state,
    }
    assert shown(loaded) == shown(wanted)
    assert type(loaded["state"]) is type(state)


def test_training_resumes_from_a_loaded_state(path):
    optim = lg.optim
    optimizer = optim.chain(optim.clip_by_global_norm(1), optim.adamw(0.1), optim.sgd(1, 0.9))
    params = {"w": X, "b": Y}
    _, state = optimizer.update(params, optimizer.init(params), params)
    loaded = round_trip(path, state)
    assert_close(lg.tree.map(lg.add, loaded, optimizer.init(params)), state, tolerance=0)
    assert_close(*(optimizer.update(params, s, params) for s in (loaded, state)), tolerance=0)


def test_a_users_named_tuple_is_never_taken_for_another_class(path):
    loaded = round_trip(path, namedtuple("AdamState", "count mu nu")(1, 2, 3))
    assert type(loaded) is type(lg.load_arrays(path))
    assert type(loaded) is not type(lg.optim.adam(1).init(None))


def test_like_gives_its_classes_and_devices(path):
    lg.save_arrays(path, {"step": 7, "layer": Layer(X, Y)})
    like = OrderedDict(layer=Layer(lg.Spec(["n", 3]), lg.asarray(Y * 0, device="cpu")), step=0)
    loaded = lg.load_arrays(path, like=like)
    assert_close(loaded, OrderedDict(layer=Layer(X, Y), step=7), tolerance=0)
    assert [x.device for x in loaded["layer"]] == ["reference", "cpu"]
    assert lg.load_arrays(path, like=like, device="reference")["layer"].b.device == "reference"
    assert like["step"] == 0


@pytest.mark.parametrize(
    ("like", "error", "message"),
    [
        ({"a": [X.T]}, lg.ShapeError, r"like\['a'\]\[0\] has shape \[3, 2\], .* has \[2, 3\]"),
        ({"a": [X[0]]}, lg.ShapeError, "has shape"),
        ({"a": [X.astype("f8")]}, lg.DTypeError, "float64, but the file has an array of float32"),
        ({"a": [X, X]}, lg.DTypeError, "a list of 2, but the file has a list of 1"),
        ({"a": Layer(X, X)}, lg.DTypeError, r"named tuple of \(w, b\)"),
        ({"a": [None]}, lg.DTypeError, "is None"),
        ({"a": [X], "b": X}, lg.DTypeError, "has the key 'b', which the file lacks"),
        ({}, lg.DTypeError, "lacks the key 'a'"),
    ],
)
def test_like_must_match(path, like, error, message):
    with pytest.raises(error, match=message):
        round_trip(path, {"a": [X]}, like=like)


def version_1(node):
    return json.dumps({"version": 1, "nest": node})


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ('{"version": 2}', "version 2.* upgrade"),
        ("{", "not JSON"),
        ("null", "lacks a version"),
        ('{"version": 1}', "lacks a version or a pytree"),
        ("[" * 100_000, "recursion"),
        (version_1({"array": "y"}), "'y', which is not there"),
        (version_1({"complex_array": "x"}), "not part of a pytree"),
        (version_1({"set": []}), "not part of a pytree"),
        (version_1({"dict": [[[], 1]]}), "not part of a pytree"),
        (version_1({"float": "many"}), "many"),
        (version_1({"namedtuple": [], "name": "a.b"}), "identifiers"),
    ],
    ids=range(11),
)
def test_bad_metadata_is_a_file_error(path, metadata, message):
    safetensors.numpy.save_file({"x": X}, path, {"legato": metadata})
    with pytest.raises(lg.FileError, match=f"cannot load .*arrays.safetensors: .*{message}"):
        lg.load_arrays(path)


def test_a_class_that_a_file_names_is_not_imported(path):
    node = {"namedtuple": [["a", 1]], "name": "Turtle", "known_as": "turtle.Turtle"}
    safetensors.numpy.save_file({}, path, {"legato": version_1(node)})
    assert repr(lg.load_arrays(path)) == "Turtle(a=1)"
    assert "turtle" not in sys.modules


def test_a_file_that_is_cut_short_or_of_another_kind_is_a_file_error(path):
    lg.save_arrays(path, X)
    whole = path.read_bytes()
    for content in (b"", whole[:5], whole[:30], whole[:-1], b"just some text in a file"):
        path.write_bytes(content)
        with pytest.raises(lg.FileError, match="cut short, or not a safetensors file"):
            lg.load_arrays(path)


def test_an_unsupported_dtype_in_a_file_is_named(path):
    safetensors.torch.save_file({"q": torch.zeros(2, dtype=torch.float8_e8m0fnu)}, path)
    with pytest.raises(lg.FileError, match="'q' has the unsupported dtype F8_E8M0"):
        lg.load_arrays(path)


@pytest.mark.parametrize("call", [lg.load_arrays, lambda path: lg.save_arrays(path, X)])
def test_a_path_that_cannot_be_a_file_is_refused(path, call):
    os.mkfifo(path)
    for bad, error, message in [
        (path.parent / "absent" / "file", lg.MissingFileError, "no such file"),
        (path.parent, lg.FileError, "it is a folder"),
        (path, lg.FileError, "not a regular file"),
        (path / "file", lg.FileError, "not a directory"),
        ({"a": X}, lg.DTypeError, "takes a path first"),
    ]:
        with pytest.raises(error, match=message):
            call(bad)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anywhere")
def test_a_read_only_file_or_folder_is_left_alone(path):
    lg.save_arrays(path, X)
    for locked in (path, path.parent):
        locked.chmod(0o500)
        with pytest.raises(lg.FileError, match=r"read-only|permission denied"):
            lg.save_arrays(path, Y)
        locked.chmod(0o700)
    assert_close(lg.load_arrays(path), X)


@pytest.mark.parametrize(
    ("nest", "message"),
    [
        ({"a": ["text"]}, r"nest\['a'\]\[0\] is a str"),
        ({(1, 2): X}, r"the key \(1, 2\)"),
        ({"a": np.array(["text"])}, r"nest\['a'\]"),
    ],
)
def test_what_cannot_be_saved_is_named(path, nest, message):
    with pytest.raises(lg.DTypeError, match=message):
        lg.save_arrays(path, nest)
    assert not list(path.parent.iterdir())


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(path):
    lg.save_arrays(path, X)
    code = (
        "import resource, sys, numpy, legato\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))\n"
        "legato.save_arrays(sys.argv[1], numpy.zeros(10_000))"
    )
    assert "FileError: cannot save" in run_python("-c", code, path).stderr
    assert list(path.parent.iterdir()) == [path]
    assert_close(lg.load_arrays(path), X)


def test_a_new_file_has_the_usual_permissions_and_an_old_one_keeps_its_own(path):
    usual = path.with_name("usual")
    usual.touch()
    lg.save_arrays(path, X)
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(0o640)
    lg.save_arrays(path, Y)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_saving_through_a_link_keeps_the_link(path):
    link = path.with_name("latest")
    link.symlink_to(path)
    lg.save_arrays(link, X)
    assert link.is_symlink()
    assert_close(lg.load_arrays(path), X)


def test_loaded_arrays_do_not_depend_on_the_file(path, device):
    loaded = round_trip(path, X)
    path.write_bytes(bytes(path.stat().st_size))
    assert_close(loaded, X, tolerance=0)
