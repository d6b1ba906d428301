"""A new process that gives BERT's first result. Each side imports only what it needs."""

import json
import sys
from pathlib import Path

import numpy as np

from benchmarks.exclusive import clock


def traced(folder, tokens):
    import legato as lg
    from benchmarks.bert import Bert

    config = json.loads((folder / "config.json").read_text())
    weights = lg.load_arrays(folder / "model.safetensors")
    model = Bert(weights, config["num_hidden_layers"], config["num_attention_heads"])
    return np.asarray(lg.jit(model)(tokens))


def saved(folder, tokens):
    import legato as lg

    result = np.asarray(lg.load(folder / "bert.legato")(tokens))
    assert lg.compile_count() == 0
    return result


def peer(folder, tokens):
    import torch
    from transformers import BertModel, logging

    logging.disable_progress_bar()
    model = BertModel.from_pretrained(folder, add_pooling_layer=False, dtype=torch.float16).cuda()
    with torch.no_grad():
        compiled = torch.compile(lambda tokens: model(tokens)[0], dynamic=False)
        return compiled(torch.from_numpy(tokens).cuda()).cpu().numpy()


if __name__ == "__main__":
    side, folder = {"traced": traced, "saved": saved, "peer": peer}[sys.argv[1]], Path(sys.argv[2])
    result = side(folder, np.load(folder / "tokens.npy"))
    print(clock())
    np.save(folder / "result.npy", result)
