"""gpufsa as a plugin execution provider of stock ONNX Runtime."""
