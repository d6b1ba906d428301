"""The interface of ONNX Runtime."""
