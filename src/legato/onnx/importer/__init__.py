"""From an ONNX graph to a trace. The ops themselves are in `onnx/ops`."""
