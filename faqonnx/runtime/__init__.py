"""onnxruntime: exact sessions, datasets and metrics."""
