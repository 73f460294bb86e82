"""Everything that an artifact must show without data. `gate` and `fleet` both take their checks from here."""

from dataclasses import dataclass

from faqonnx.chip.chip import Chip
from faqonnx.chip.compiled import CompiledImage
from faqonnx.graph.records.provenance import Provenance
from faqonnx.graph.weights.network import Network
from faqonnx.release.checks import Check, LayerCheck, check_budget, check_contents, check_hardware, check_weights
from faqonnx.release.gate_settings import GateSettings
from faqonnx.release.image_checks import check_image, check_without_image
from faqonnx.release.map_checks import check_faultmap


@dataclass(frozen=True)
class ArtifactChecks:
    """The checks, the layers in the faulty memory, and the names of those that are protected."""

    checks: list[Check]
    layers: list[LayerCheck]
    protected: list[str]


def check_artifact(network: Network, chip: Chip, settings: GateSettings, image: CompiledImage | None) -> ArtifactChecks:
    """Check the artifact's weights, its record, the chip's fault map and the compiled image, if there is one."""
    record = Provenance.read(network.model)
    read_back, layers = check_weights(network, chip)
    checked = {layer.name for layer in layers}
    protected = [layer.name for layer in network.layers if layer.name not in checked]
    checks = [read_back]
    if settings.budget:
        checks.append(check_budget(settings.budget, network, protected, record))
    if record:
        checks += check_hardware(record, chip, protected)
    if record and record.contents_sha256 and read_back.passed:  # otherwise it has failed already
        checks.append(check_contents(record.contents_sha256, network.model))
    checks += check_faultmap(chip)
    checks += check_image(image, network, chip) if image else check_without_image(network, chip)
    return ArtifactChecks(checks, layers, protected)
