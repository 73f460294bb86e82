"""The conversion methods, as functions on arrays, and the pipeline that applies them."""
