"""PyTorch's models in legato, and legato's functions in PyTorch."""

import importlib.util

import legato as lg

if importlib.util.find_spec("torch") is None:
    raise lg.DependencyError('this needs PyTorch; install legato with its extra "torch"')

from legato.torch.dynamo import capture
from legato.torch.export.checking import check
from legato.torch.export.exported import load
from legato.torch.functions import gated_delta_rule, log_mel, mel_loss
from legato.torch.wrapping import wrap

capture.install()

__all__ = ["check", "gated_delta_rule", "load", "log_mel", "mel_loss", "wrap"]
