"""Everything that an artifact must show to pass. `gate` and `fleet` both take their checks from here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from faqonnx.base.errors import InputError, listing
from faqonnx.chip.chip import Chip
from faqonnx.chip.compiled import CompiledImage
from faqonnx.chip.placed import PlacedModel
from faqonnx.graph.records.provenance import Provenance
from faqonnx.graph.weights.network import Network
from faqonnx.release.checks import (
    Check,
    LayerCheck,
    check_budget,
    check_contents,
    check_faultmap,
    check_hardware,
    check_weights,
    undecided,
    worst_of,
)
from faqonnx.release.gate_settings import GateSettings
from faqonnx.release.image_checks import check_image, check_without_image

if TYPE_CHECKING:  # a gate without data starts faster without onnxruntime
    from faqonnx.evaluation.evaluator import Evaluator
    from faqonnx.evaluation.scores import Scores


@dataclass(frozen=True)
class ArtifactChecks:
    """The checks, the layers in the faulty memory, and the names of those that are protected."""

    checks: list[Check]
    layers: list[LayerCheck]
    protected: list[str]


def check_artifact(network: Network, chip: Chip, settings: GateSettings, image: CompiledImage | None) -> ArtifactChecks:
    """Check the artifact's weights, its record, the chip's fault map and the compiled image, if there is one."""
    if settings.unknown.count and image and not chip.mapping.weights_only:
        raise InputError(
            "All of the image lies in the faulty memory, but --unknown-rate draws faults only in the weights. Leave it"
            " out, or use a mapping for weights only if the scales, biases and headers lie in fault-free memory."
        )
    record = Provenance.read(network.model)
    network.require_weights()
    placed = PlacedModel.of(network.weights, chip)
    read_back, layers = check_weights(network, placed)
    checks = [read_back]
    if settings.budget:
        checks.append(check_budget(settings.budget, placed, record))
    if record:
        checks += check_hardware(record, placed)
    if record and record.contents_sha256 and read_back.passed:  # otherwise it has failed already
        checks.append(check_contents(record, network.model))
    if not settings.limits.requirements:  # otherwise the data decides
        checks += check_fidelity(record)
    checks += check_faultmap(chip)
    checks += check_image(image, network, placed) if image else check_without_image(network, chip)
    return ArtifactChecks(checks, layers, placed.protected)


def check_fidelity(record: Provenance | None) -> list[Check]:
    """Without data, an artifact may not pass if its own conversion found it far from the original."""
    if not record or not record.far_from_original:
        return []
    problem = (
        "its conversion found its outputs far from the original's, so it is probably of no use. Judge it with --data,"
        " --reference and a limit, or convert it again with --data or --protect"
    )
    return [undecided("recorded outputs", "far from the original's", problem, "close")]


def check_outputs(
    draws: Sequence["Scores"], network: Network, chip: Chip, settings: GateSettings, evaluator: "Evaluator"
) -> list[Check]:
    """Check the limits on each of the evaluator's `draws`, and that those limits cover every layer on the chip."""
    checks = worst_of([[_of_branch(check, each.branch) for check in settings.limits.check(each)] for each in draws])
    outputs = settings.limits.judged_outputs(draws[0])
    if outputs or (settings.limits.requirements and all(check.passed for check in checks)):
        checks.append(check_coverage(evaluator, outputs, list(PlacedModel.of(network.weights, chip).placements)))
    return checks


def check_coverage(evaluator: "Evaluator", outputs: set[str], layers: list[str]) -> Check:
    """Check that each of these layers ran on the data, and had a say in the judged `outputs`."""
    coverage, judged = evaluator.coverage(outputs), listing(sorted(outputs)) or "none"
    missed = [name for name in layers if name not in coverage.judged]
    problems = []
    if unread := [name for name in missed if name in coverage.unread]:
        problems.append(
            f"the limits judge only the output {judged}, and the layers {listing(unread)} have weights that do not feed"
            " it. Add a limit that reads the other outputs and that a constant answer would miss, such as --min-cosine"
            " or one on your own --metric"
        )
    if idle := [name for name in missed if name not in coverage.unread]:
        problems.append(
            f"the layers {listing(idle)} did not run on this data, or had no effect on {judged}. Add samples that use them"
        )
    return Check(
        name="layers judged",
        passed=not missed,
        undecided=bool(missed),
        figure=f"{len(layers) - len(missed):,} of {len(layers):,} ran and fed a judged output",
        limit="all must",
        value=len(missed),
        problem="; ".join(f"{problem}, or --protect them if they lie in fault-free memory" for problem in problems),
    )


def _of_branch(check: Check, branch: str) -> Check:
    return replace(check, problem=f"{branch}, {check.problem}") if branch and check.problem else check
