"""All that needs torch."""

from faqonnx.errors import require_extra

require_extra("torch", "train")
