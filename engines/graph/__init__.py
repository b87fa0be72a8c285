"""ONNX graph transformations that produce the interface and precision that each runtime needs."""
