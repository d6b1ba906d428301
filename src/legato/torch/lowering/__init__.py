"""From a graph of ATen ops to a trace. The ops themselves are in `torch/ops`."""
