"""Whether an artifact may ship on one chip."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from faqonnx.base.errors import InputError
from faqonnx.base.files import PathLike
from faqonnx.base.options import public, require_unused
from faqonnx.base.progress import Progress, silent
from faqonnx.base.results import Result
from faqonnx.base.selection import literal_pattern
from faqonnx.chip.chip import Chip
from faqonnx.chip.faultmap import FaultMap
from faqonnx.chip.mapping.mapping import Mapping
from faqonnx.chip.unknown import UnknownFaults
from faqonnx.data.options import DataOptions
from faqonnx.evaluation.options import TaskOptions
from faqonnx.graph.model import Model, ModelSource
from faqonnx.graph.records.provenance import Provenance
from faqonnx.graph.weights.network import Network, find_network
from faqonnx.release.artifact import check_artifact, check_outputs
from faqonnx.release.checks import Check, LayerCheck, Status, problems_of, status_of
from faqonnx.release.gate_settings import GateSettings
from faqonnx.release.image_checks import image_notes, load_image
from faqonnx.release.limits import Limits

if TYPE_CHECKING:  # the static check starts faster without onnxruntime
    from faqonnx.data.dataset import DataSource
    from faqonnx.evaluation.scores import Scores


@dataclass(frozen=True)
class Verdict(Result):
    """What the gate found. `passed` is true only if every check was shown to hold."""

    checks: list[Check]
    layers: list[LayerCheck] = field(repr=False)
    protected: list[str]
    network: Network = field(repr=False)
    chip: Chip = field(repr=False)
    samples: int = 0
    data_sha256: str | None = None
    reference_sha256: str | None = None
    image_sha256: str | None = None
    accuracy_checked: bool = False  # whether any limit was judged on data
    notes: list[str] = field(default_factory=list)
    scores: "Scores | None" = field(default=None, repr=False)
    limits: Limits = field(default_factory=Limits, repr=False)
    reference_name: str = field(default="", repr=False)
    data_name: str = field(default="", repr=False)

    @property
    def status(self) -> Status:
        return status_of(self.checks)

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def problems(self) -> str:
        return problems_of(self.checks)

    def json_keys(self) -> dict[str, Any]:
        faultmap, mapping = self.chip.faultmap, self.chip.mapping
        digests = {"model": self.network.model.file_digest(), "faultmap": faultmap.digest, "mapping": mapping.digest}
        digests |= {"image": self.image_sha256} if self.image_sha256 else {}
        return self.named("passed", "status", "accuracy_checked", "checks", "samples", "protected", "notes") | {
            "weights": sum(weight.size for weight in self.network.weights),
            "weights_checked": sum(layer.weights for layer in self.layers),
            "float_layers": self.network.float_layers,
            "task": self.scores.task.name if self.scores else None,
            "figures": self.scores.values if self.scores else {},
            "chip": faultmap.name,
            "mapping": mapping.name,
            "digests": digests | {"data": self.data_sha256, "reference": self.reference_sha256},
        }


@public(Limits, DataOptions, TaskOptions, UnknownFaults)
def gate(
    model: ModelSource,
    faultmap: FaultMap | PathLike,
    *,
    mapping: Mapping | PathLike | None = None,
    protect: str | Sequence[str] | None = None,
    protect_budget: str | int | None = None,
    reference: ModelSource | None = None,
    data: "DataSource | None" = None,
    image: PathLike | None = None,
    section: str | None = None,
    compile: str | None = None,
    timeout: float = 600,
    config: PathLike | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Verdict:
    """Check that an artifact may ship on one chip.

    The further `options` are those of `Limits`, `DataOptions`, `TaskOptions` and `UnknownFaults`. The hardware comes from the
    arguments or `config`, never from the artifact. Only within a `protect_budget` may the artifact say what is protected.

    `image` is the compiled file that ships, and `section` the part of it that is loaded, if it is an ELF file.
    With `compile` and `timeout`, as for `learn_mapping`, the image is also compared with a new one.

    A check that fails, or that the data leaves undecided, is a result. Input that cannot be judged raises InputError.
    """
    settings = GateSettings.load(config, mapping, protect, options | {"protect_budget": protect_budget})
    wanted = settings.limits
    wanted.require_inputs(data=data is not None, reference=reference is not None)
    if reference is not None and data is None:
        raise InputError("--reference cannot be compared without --data. Add that, or drop the reference.")
    if data is None:
        require_unused(DataOptions.among(options), settings.judging, because="there is no --data")
    chip, network = Chip.load(faultmap, settings.mapping, settings.protect), find_network(Model.load(model))
    record = Provenance.read(network.model)
    if settings.budget and record:
        chip = replace(chip, protect=(*chip.protect, *map(literal_pattern, record.protected)))
    compiled = load_image(image, network.model, chip.mapping, section=section, compile=compile, timeout=timeout)
    static, notes = check_artifact(network, chip, settings, compiled), chip.mapping.notes
    if not record or not record.contents_sha256:
        notes.append("The model records no digest of its contents, so a change to its biases or scales cannot be seen.")
    notes += image_notes(chip.mapping, "--image", checked=bool(compiled))
    verdict = Verdict(
        image_sha256=compiled.sha256 if compiled else None,
        checks=static.checks,
        layers=static.layers,
        protected=static.protected,
        network=network,
        chip=chip,
        notes=notes,
    )
    if data is None:
        return verdict

    from faqonnx.data.dataset import Dataset
    from faqonnx.evaluation.evaluator import Evaluator
    from faqonnx.evaluation.on_chip import score_draws
    from faqonnx.runtime.session import Session

    original = None if reference is None else Model.load(reference)
    if original and Provenance.read(original):
        raise InputError(
            f"The reference, {original.name}, is a converted model, which hides the loss. Give the original."
        )
    dataset = Dataset.open(data, DataOptions.among(options))
    evaluator = Evaluator(network.model, dataset, Session.exact(original) if original else None, settings.judging)
    if original and settings.judging.metric:
        wanted.require_met_by_original(evaluator.score_reference())
    draws = score_draws(evaluator, network, chip, settings.unknown, progress=progress, digest=True)
    scores = draws[0]
    return replace(
        verdict,
        checks=static.checks + check_outputs(draws, network, chip, settings, evaluator),
        samples=scores.samples,
        scores=scores,
        limits=wanted,
        reference_name=original.name if original else "",
        data_name=dataset.name,
        data_sha256=evaluator.digest,
        reference_sha256=original.file_digest() if original else None,
        accuracy_checked=bool(wanted.requirements),
        notes=notes + settings.unknown.notes + scores.notes + evaluator.dataset.notes,
    )
