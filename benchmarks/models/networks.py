"""BERT and ResNet with real shapes and random weights, against torch.compile.

The peers are transformers' `BertModel` without its pooler, and torchvision's ResNet-50 in
channels-last. legato is called from Python, with NCHW images.
"""

import torch
import transformers

from benchmarks.bert import Bert
from benchmarks.resnet import ResNet
from benchmarks.timing import COMPILED, DEVICE, Work, noise, weights_of

LENGTH = 128
#: The target for each batch size.
BERT_TARGETS = {1: 1.5, 32: 1.2}
TOLERANCE = 1e-2


def randomized(module):
    """`module` for inference, with norms and biases that do something: new ones are 0 or 1."""
    for name, tensor in module.state_dict().items():
        if name.endswith(("bias", "running_mean")):
            tensor.normal_(0, 0.1)
        elif tensor.ndim == 1:
            tensor.uniform_(0.5, 1.25)
    return module.eval()


def bert_peer():
    with torch.device(DEVICE):
        peer = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)
    return randomized(peer).half()


def resnet_peer():
    import torchvision  # The other groups run without it.

    with torch.device(DEVICE):
        peer = torchvision.models.resnet50()
    return randomized(peer).to(torch.float16, memory_format=torch.channels_last)


def bert_work(peer, batch):
    config = peer.config
    model = Bert(weights_of(peer), config.num_hidden_layers, config.num_attention_heads)
    tokens = torch.randint(config.vocab_size, (batch, LENGTH), device=DEVICE)
    return Work(f"BERT-base, float16 {batch}×{LENGTH}", model, [tokens])  # noqa: RUF001


def resnet_work(peer):
    images = noise(1, 3, 224, 224, dtype=torch.float16).to(memory_format=torch.channels_last)
    return Work("ResNet-50, float16, batch 1", ResNet(weights_of(peer), (3, 4, 6, 3)), [images])


def bert_rows():
    torch.manual_seed(0)
    peer = bert_peer()
    compiled = torch.compile(lambda tokens: peer(tokens)[0], dynamic=False)
    for batch, target in BERT_TARGETS.items():
        yield bert_work(peer, batch).against(COMPILED, compiled, target=target, tolerance=TOLERANCE)


def resnet_rows():
    torch.manual_seed(0)
    peer = resnet_peer()
    compiled = torch.compile(peer, dynamic=False)
    yield resnet_work(peer).against(COMPILED, compiled, target=1, tolerance=TOLERANCE)
