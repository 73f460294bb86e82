"""The ONNX file: loading and saving, finding and writing weights, channel groups, provenance."""
