"""Whole ONNX models: loading, partitioning, sessions and the adapters to other frameworks."""
