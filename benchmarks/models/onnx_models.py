"""BERT-base imported from ONNX, against the one that is written in legato's API."""

import io
import warnings

import torch

import legato as lg
import legato.onnx
from benchmarks.models.networks import BERT_TARGETS, TOLERANCE, bert_peer, bert_work
from benchmarks.timing import BATCH, Row, require_agreement, wall


class Hidden(torch.nn.Module):
    def __init__(self, bert):
        super().__init__()
        self.bert = bert

    def forward(self, *inputs):
        return self.bert(*inputs)[0]


def exported(bert, names=("input_ids",)):
    """The bytes of transformers' `bert` in ONNX, with dynamic axes and its norms spelled out."""
    file, example = io.BytesIO(), torch.ones(2, 9, dtype=torch.int64, device=bert.device)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Hidden(bert).eval(),
            (example,) * len(names),
            file,
            input_names=list(names),
            dynamic_axes={name: {0: "batch", 1: "tokens"} for name in names},
            opset_version=14,
            dynamo=False,
        )
    return file.getvalue()


def rows():
    torch.manual_seed(0)
    peer = bert_peer()
    works = [bert_work(peer, batch) for batch in BERT_TARGETS]
    model = legato.onnx.load(exported(peer.float()), dtype=lg.float16)
    for work in works:
        require_agreement(work.name, model(*work.arrays), peer(*work.tensors)[0], TOLERANCE)
        seconds = wall(lambda w=work: model(*w.arrays), lg.synchronize, batch=BATCH, repeats=7)
        yield Row(f"{work.name}, from ONNX", "legato's API", seconds, work.seconds, 1 / 1.1)
