"""The summary of `mapping learn`."""

from faqonnx.base.errors import listing
from faqonnx.compiler.learn import Learning
from faqonnx.report.document import Document


def describe_learning(result: Learning) -> Document:
    derived = (
        f"{result.derived_bytes:,} other bytes vary with the model in no known form, so the gate needs --compile to"
        " compare them"
    )
    linked = "" if result.load_address is None else f" at {result.load_address:#x}"
    regular, floats = result.layers - result.irregular_layers, listing(result.stored_as_floats)
    absent = listing(result.absent_layers)
    in_memory = "only the weights" if result.mapping.weights_only else "the whole image"
    facts = [
        ("Image", f"{result.image_bytes:,} bytes{linked}, of which {result.weight_bytes:,} hold weights"),
        ("Stored as", "; ".join(result.forms)),
        ("Addresses", f"loops for {regular:,} of the layers, and tables for {result.irregular_layers:,}"),
        ("Constants", f"{result.constants:,} tensors were found, such as scales and biases"),
        ("Derived", derived if result.derived_bytes else ""),
        ("Absent", absent and f"{absent} (taken to lie in fault-free memory)"),
        ("Stored as floats", floats and f"{floats} (a stuck bit that changes those floats fails the gate)"),
        ("Float layers", listing(result.float_layers)),
        ("In faulty memory", f"{in_memory}, with the image's first byte at address {result.mapping.image_base:,}"),
        ("Written to", ", ".join(map(str, [result.output, *result.mapping.address_files]))),
    ]
    verdict = (
        f"Every bit of {result.layers:,} layer{'s' * (result.layers > 1)} was found in {result.compilations} compilations,"
        " and confirmed on the real model."
        " Check each image that ships with `faqonnx gate --image`."
    )
    return Document("Mapping", facts, verdict=verdict)
