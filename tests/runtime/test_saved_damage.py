"""Files that are cut short, altered, too new or too greedy each give one clear error."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import legato as lg
from legato.backends.cpu.backend import CpuBackend
from legato.backends.cuda.backend import CudaBackend
from legato.backends.cuda.target import Target
from legato.compiler.pipeline import build_plan
from legato.compiler.plan import runs
from legato.ops.core.definition import REGISTRY
from legato.runtime.saved import container, decoding, encoding, limits
from tests.ops.test_samples import all_samples, inputs_of
from tests.support import ROOT

KEPT = ROOT / "tests" / "data" / "program-v1.legato"
GOOD = KEPT.read_bytes()
HEADER_END = 8 + int.from_bytes(GOOD[:8], "little")
PLACES = st.integers(0, HEADER_END) | st.integers(0, len(GOOD) - 1)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("damage") / "bad.legato"


def refusal(path, data=None):
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(lg.FileError) as caught:
        lg.load(path, device="reference")
    message = caught.value.message
    assert message.startswith(f"cannot load {path}: ")
    assert "\n" not in message
    return message


@given(PLACES)
def test_a_file_cut_short_is_refused(path, end):
    assert "cut short" in refusal(path, GOOD[:end])


@settings(max_examples=400)
@given(PLACES, st.integers(0, 3), st.binary(max_size=3))
def test_an_altered_file_is_refused(path, place, removed, added):
    data = GOOD[:place] + added + GOOD[place + removed :]
    if data != GOOD:
        refusal(path, data)


@given(st.integers(2, 10**30))
def test_a_file_of_a_later_version_is_refused(path, version):
    header = json.dumps({"__metadata__": {"legato_program": str(version)}, "new": 1}).encode()
    message = refusal(path, len(header).to_bytes(8, "little") + header)
    assert f"format version {version}, and this legato reads up to 1; upgrade legato" in message


def test_other_kinds_of_file_are_refused(path):
    lg.save_arrays(path, {"x": np.ones(3)})
    assert "not a program that legato saved" in refusal(path)
    assert "not a program that legato saved" in refusal(path, pickle.dumps([print] * 9))
    assert "folder" in refusal(path.parent)
    assert "no such file" in refusal(path.with_name("gone"))
    with pytest.raises(lg.DTypeError, match="takes a path"):
        lg.load(GOOD)


def forge(path, change):
    """The kept file with its JSON changed, under a checksum that fits."""
    parts = container.read(KEPT, lambda name, data: data.tobytes())
    document = json.loads(parts["program"])
    text = change(document)
    parts["program"] = text if isinstance(text, bytes) else json.dumps(document).encode()
    container.write(path, {name: container.Tensor.of_bytes(x) for name, x in parts.items()})
    return path


def places_in(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places_in(node[key])


JUNK = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 2, 7, 2**40, 2**70, 0.5, "", "max", "add", "x y"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["size", "float", "dtype", "graph", "tuple"]), inner)
    ),
    max_leaves=4,
)


@settings(max_examples=400)
@given(st.integers(0, 10**6), JUNK, st.booleans())
def test_any_change_to_the_graph_loads_or_is_refused_clearly(path, number, junk, remove):
    def change(document):
        places = list(places_in(document))
        node, key = places[number % len(places)]
        node.pop(key) if remove else node.__setitem__(key, junk)

    try:
        program = lg.load(forge(path, change), device="reference")
    except lg.FileError:
        refusal(path)
    else:
        assert str(program).startswith("graph(")


def nested(depth):
    graph = {"inputs": [], "nodes": [], "outputs": [], "guards": []}
    for _ in range(depth):
        graph = graph | {"nodes": [["while", [], [], {"body": {"graph": graph}}, None]]}
    return graph


def add_type(shape):
    return lambda document: document["types"].append(["float32", shape])


def sums_of_names(document):
    first = len(document["sizes"])
    document["sizes"] += [[[1], [1, ["name", f"s{n}", 0, None, 1]]] for n in range(60)]
    add_type([{"size": first + n} for n in range(60)])(document)


def unrolled(document):
    document["graph"]["nodes"] += [["scan", [], [], {"unroll": 10**9, "body": EMPTY}, None]]


EMPTY = {"graph": nested(0)}


@pytest.mark.parametrize(
    ("change", "limit"),
    [
        (lambda d: d["graph"].update(nodes=[0] * 1_000_001), limits.NODES),
        (unrolled, limits.NODES),
        (lambda d: d.update(graph=nested(33)), limits.GRAPH_DEPTH),
        (lambda d: b"[" * 100_000, limits.JSON_DEPTH),
        (add_type([1] * 65), limits.RANK),
        (add_type([2**20, 2**20]), limits.TENSOR),
        (add_type([0, 2**50]), limits.TENSOR),
        (add_type([10**30]), limits.INTEGER),
        (lambda d: d["sizes"].append([[1, *[["name", "n", 0, None, 1]] * 2000]]), limits.ATOMS),
        (sums_of_names, limits.TERMS),
    ],
)
def test_a_file_that_asks_for_too_much_is_refused(path, change, limit):
    assert f"beyond the limit of {limit.most:,} {limit.what}" in refusal(forge(path, change))


def test_a_huge_header_is_refused_unread_and_an_unknown_op_by_name(path):
    path.write_bytes((1 << 30).to_bytes(8, "little") + b"{")
    with path.open("r+b") as file:
        file.truncate(2 << 30)
    assert limits.HEADER.what in refusal(path)
    forge(path, lambda document: document["graph"]["nodes"][0].__setitem__(0, "teleport"))
    assert "the op 'teleport', which is unknown; upgrade legato" in refusal(path)


def test_no_text_among_an_ops_parameters_reaches_generated_code():
    marker, tried = "smuggled", set()
    for op in REGISTRY.values():
        traced = lg.jit(all_samples(op), device="reference").compile(inputs_of(op))._traced
        document, constants = encoding.encode(traced)
        tensors = {name: data.to_host() for name, data in constants.items()}
        for name, _, _, params, _ in document["graph"]["nodes"]:
            for key, text in params.items():
                if isinstance(text, str) and (name, key) not in tried:
                    tried.add((name, key))
                    params[key] = marker
                    assert marker not in generated(json.dumps(document).encode(), tensors)
                    params[key] = text
    assert {("reduce", "kind"), ("within", "message"), ("pad", "mode")} <= tried


def generated(text, tensors):
    """The C and CUDA of a program, or "" if it is refused."""
    try:
        graph = decoding.decode(text, tensors, kernels=False).graph
        plans = [
            build_plan(graph, backend) for backend in (CpuBackend(), CudaBackend(Target.of(90)))
        ]
    except (lg.Error, KeyError, ValueError, AssertionError, AttributeError, StopIteration):
        return ""
    return "".join(repr(run.call) for plan in plans for run in runs(plan.steps))
