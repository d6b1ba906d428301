"""Small ONNX files that ask for too much. Each takes one input, `x`, of the shape [1, 1, 4].

`python -m tests.onnx.oversized` loads and runs them with its memory capped, and prints
what became of each, as JSON.
"""

import json
import resource

import numpy as np
import onnx
from onnx import helper, numpy_helper

import legato as lg
import legato.onnx

HUGE = 10**12
CONSTANTS = {
    "huge": np.array([HUGE]),
    "count": np.int64(HUGE),
    "billion": np.array([10**9]),
    "square": np.array([10**6, 10**6]),
    "long": np.array([1, 1, HUGE]),
    "pads": np.array([0, 0, 0, 0, 0, HUGE]),
    "zero": np.int64(0),
    "one": np.int64(1),
    "thousand": np.int64(1000),
    "yes": np.array(True),
    "unit": np.float32(1),
    "tiny": np.float32(1e-12),
    "two": np.float32([0, 1]),
    "cube": np.ones((1, 1, 1), np.float32),
    "scales": np.float32([1, 1, HUGE]),
    "first": np.array([0]),
}


def model(body, functions="", shape="1, 1, 4", **constants):
    parsed = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20, "own": 1]> g (float[{shape}] x) => (y) '
        f"{{ {body} }} {functions}"
    )
    used = {name: x for name, x in (CONSTANTS | constants).items() if name in body}
    parsed.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in used.items())
    return parsed


def chain(step, length, first):
    """`v0` is `first`, and `step` makes each later one of the one before, `@`."""
    steps = (f"v{n + 1} = {step.replace('@', f'v{n}')}" for n in range(length))
    return f"v0 = {first} {' '.join(steps)} last = Identity(v{length})"


def functions(depth, step, leaf="w = Neg(v)", attributes=""):
    head = '<domain: "own", opset_import: ["": 20, "own": 1]>'
    bodies = [leaf, *(step.replace("#", f"own.F{n}") for n in range(depth))]
    return " ".join(f"{head} F{n} {attributes} (v) => (w) {{ {x} }}" for n, x in enumerate(bodies))


def loops(depth, trips, inner="Neg(v0)", extra="", start=""):
    """Loops inside each other, which never end early. Each may carry an `extra` value."""
    for n in range(depth):
        given = "x" if n == depth - 1 else f"v{n + 1}"
        more, work = (f", e{n}", f"f{n} = {extra.replace('@', f'e{n}')}") if extra else ("", "")
        body = f"(int64 i{n}, bool go{n}, v{n}{more}) => (on{n}, w{n}{more.replace('e', 'f')})"
        results = f"w{n}{f', unused{n}' * bool(extra and n)}"
        work += f" on{n} = Identity(go{n}) {results} = {inner}"
        inner = f"Loop<body = b{n} {body} {{ {work} }}>({trips}, yes, {given}{start})"
    return f"y{', unused' * bool(extra)} = {inner}"


def declared(dims, kind=onnx.TensorProto.FLOAT):
    found = model("y = Cast<to=1>(w)")
    found.graph.initializer.add(name="w", dims=dims, data_type=kind, raw_data=bytes(4))
    return found


def sparse(dims, count=1):
    found = model("y = Neg(w0)")
    for n in range(count):
        values = numpy_helper.from_array(np.float32([1]), f"w{n}")
        places = numpy_helper.from_array(np.array([0]))
        found.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, dims))
    return found


def refused():
    bodies = {
        "ConstantOfShape": "y = ConstantOfShape(huge)",
        "ConstantOfShape, summed": "c = ConstantOfShape(square)  y = ReduceSum(c)",
        "Range": "y = Range(zero, count, one)",
        "Range of floats": "z = Sub(unit, unit)  y = Range(z, unit, tiny)",
        "Expand": "y = Expand(cube, long)",
        "Tile": "y = Tile(x, long)",
        "Pad": "y = Pad(x, pads)",
        "Pad of a constant": 'y = Pad<mode="edge">(cube, pads)',
        "Pad that reflects": 'y = Pad<mode="reflect">(x, pads)',
        "EyeLike": "c = ConstantOfShape(square)  y = EyeLike(c)",
        "OneHot": "y = OneHot(first, count, two)",
        "Resize to sizes": "y = Resize(x, , , long)",
        "Resize by scales": 'y = Resize<mode="linear">(x, , scales)',
        "HannWindow": "y = HannWindow(count)",
        "MelWeightMatrix": "y = MelWeightMatrix(count, thousand, thousand, tiny, unit)",
        "DFT": "u = Transpose<perm=[0, 2, 1]>(x)  y = DFT(u, count)",
        "RandomNormal": f"y = RandomNormal<shape=[{HUGE}]>()",
        "Multinomial": f"f = Flatten(x)  y = Multinomial<sample_size={HUGE}>(f)",
        "MaxPool": f"y = MaxPool<kernel_shape=[{10**9}], pads=[{10**9 - 1}, 0]>(x)",
        "Conv": f"y = Conv<pads=[{HUGE}, 0], strides=[{HUGE}]>(x, cube)",
        "ConvTranspose": f"y = ConvTranspose<strides=[{HUGE}]>(x, cube)",
        "LRN": f"y = LRN<size={HUGE}>(x)",
        "SplitToSequence": "c = ConstantOfShape(billion)  s = SplitToSequence(c)"
        "  y = SequenceAt(s, zero)",
        "axes": "y = Unsqueeze(x, many)",
        "doubled constants": f"{chain('Concat<axis=0>(@, @)', 40, 'Identity(two)')} y = Neg(last)",
        "doubled sizes": f"{chain('Concat<axis=0>(@, @)', 40, 'Shape(x)')} y = Neg(last)",
        "broadcast constants": "y = Sum(a0, a1, a2, a3)",
        "Loop": loops(1, "count"),
        "Loop with no end": loops(1, ""),
        "nested Loops": loops(4, "thousand"),
        "unrolled Loops": loops(3, "thousand", "Identity(v0)", "Concat<axis=0>(@, two)", ", two"),
        "deep Loops": loops(9, "one"),
    }
    extras = {f"a{n}": np.ones((1000, *[1] * n), np.float32) for n in range(4)}
    extras |= {"many": np.arange(100)}
    found = {name: model(body, **extras) for name, body in bodies.items()}
    branch = "If<then_branch: graph = @b, else_branch: graph = @b>(v)"
    passed = f"w = #<b = t () => (u) {{ u = {branch} }}>(v)"
    return found | {
        "doubled sizes": model(bodies["doubled sizes"], shape="1, 1, n"),
        "initializer": declared([10**6, 10**6]),
        "initializer of int4": declared([HUGE], onnx.TensorProto.INT4),
        "sparse initializer": sparse([10**6, 10**6]),
        "sparse initializers": sparse([2**28], 100),
        "doubled functions": model("y = own.F40(x)", functions(40, "u = #(v)  w = #(u)")),
        "doubled graphs": model(
            "y = own.F25<b = t () => (u) { u = Neg(x) }>(yes)",
            functions(25, passed, f"w = {branch}", "<b>"),
        ),
        "deep functions": model("y = own.F2000(x)", functions(2000, "w = #(v)")),
        "recursive function": model("y = own.F0(x)", functions(0, "", "w = own.F0(v)")),
    }


def allowed():
    """These are within the limits. Computing each constant at import would take gigabytes."""
    corner = "y = Slice(last, first, ones, first)"
    casts = " ".join(f"d{n} = Cast<to=11>(s{n})  s{n + 1} = Cast<to=1>(d{n})" for n in range(300))
    bodies = {
        "large Pad": f"last = Pad(two, wide)  {corner}",
        "large ConstantOfShape": f"last = ConstantOfShape(billion)  {corner}",
        "large Range": f"n = Squeeze(billion)  last = Range(zero, n, one)  {corner}",
        "large broadcast": "s = Sum(a0, a1, a2)  y = Shape(s)",
        "large Concat": f"{chain('Concat<axis=0>(@, @)', 30, 'Identity(two)')} y = Shape(last)",
        "large empty": "y0 = ReduceSum(empty, first)  y = Shape(y0)",
        "many operands": f"s = Sum({', '.join(['x'] * 3000)})  y = Shape(s)",
        "many copies": f"s0 = Identity(weight)  {casts}  y = Shape(s300)",
        "antialiased Resize": 'r = Resize<mode="linear">(x, , , larger)'
        '  y = Resize<mode="cubic", antialias=1>(r, , , smaller)',
    }
    extras = {f"a{n}": np.ones((1000, *[1] * n), np.float32) for n in range(3)} | {
        "wide": np.array([0, 10**9]),
        "ones": np.array([1]),
        "empty": np.zeros((0, 10**9), np.float32),
        "weight": np.ones(2**20, np.float32),
        "larger": np.array([1, 1, 50_000]),
        "smaller": np.array([1, 1, 2]),
    }
    found = {name: model(body, **extras) for name, body in bodies.items()}
    sums = "s = Shape(x)  t = ReduceSum(s)  z = Mul(t, zero)"
    powers = f"{sums} {chain('Mul(@, @)', 60, 'Identity(t)')} y = Mul(last, z)"
    return found | {"powers of sizes": model(powers, shape="a, b, c")}


def outcome(source):
    try:
        legato.onnx.load(source, "cpu")(np.ones((1, 1, 4), np.float32))
    except lg.Error as error:
        return error.message
    return "ran"


if __name__ == "__main__":
    cases = refused() | allowed()
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
    print(json.dumps({name: outcome(source) for name, source in cases.items()}))
