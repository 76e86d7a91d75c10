"""`save`, `load` and ONNX files."""
