"""One contrib op against ONNX Runtime."""

import numpy as np

import legato as lg
import legato.onnx
from tests.onnx.support import assert_same, node_model, peer, relative_error

#: The lengths that the tests keep for dynamic axes.
BATCH, TOKENS, PAST, TOTAL = 2, 5, 7, 12
DYNAMIC = {BATCH: "batch", TOKENS: "tokens", PAST: "past", TOTAL: "total"}


def int32(*values):
    return np.array(values, np.int32)


def model_for(op, *operands, **options):
    domain = "" if op == "SimplifiedLayerNormalization" else "com.microsoft."
    return node_model(domain + op, operands, **{"dynamic": DYNAMIC, **options})


def agrees(op, *operands, device="reference", tolerance=1e-5, **options):
    """Gives the loaded model."""
    model, feed = model_for(op, *operands, **options)
    loaded = legato.onnx.load(model, device)
    assert_same(loaded, peer(model), feed, tolerance)
    return loaded


def agrees_in_fp16(op, *operands, **options):
    """As a model of fp16, and as one narrowed at load, on the default device."""
    model, feed = model_for(op, *operands, **options)
    wanted = peer(model).run(None, feed)

    def halved(x):
        array = getattr(x, "value", x)
        if array is None or array.dtype != np.float32:
            return x
        return array.astype(np.float16) if array is x else type(x)(array.astype(np.float16))

    half, half_feed = model_for(op, *map(halved, operands), **options)
    own = lg.tree.leaves(legato.onnx.load(half)(**half_feed))
    narrowed = lg.tree.leaves(legato.onnx.load(model, dtype=lg.float16)(**feed))
    assert own[0].dtype == np.float16
    for results in (own, narrowed):
        for ours, theirs in zip(results, wanted, strict=True):
            assert relative_error(np.asarray(ours).astype(theirs.dtype), theirs) <= 4e-3
